"""`noise`: a counterfactual made by adding noise to an anchor's embeddings (causal tracing, Meng et al. 2022)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from interp.engine.jobs import Change, Op
from interp.errors import InterpError, check_count
from interp.model import Examples, Model
from interp.prompts import Anchor, Tokens


@dataclass(frozen=True)
class Noised:
    """Prompts whose embeddings at an anchor carry noise. It serves as the `base` or the `source` of `patch`."""

    prompts: Examples
    at: Anchor | Sequence[Anchor]
    scale: float
    seed: int


def noise(prompts: Examples, at: Anchor | Sequence[Anchor], *, scale: float = 3.0, seed: int = 0) -> Noised:
    """The same prompts, with Gaussian noise added to the embeddings of `at`.

        ip.patch(model, base=ip.noise(prompts, "subject"), source=prompts, target=" Paris")

    The noise has `scale` times the standard deviation of the model's token embeddings. Each example gets one draw,
    which depends on `seed` and its own tokens alone. Noise takes the model off its training distribution: where a
    swapped subject is possible, `Prompts.swap` is the safer counterfactual.
    """
    check_count("seed", seed, 0)
    if not isinstance(scale, int | float) or not 0 <= scale < math.inf:
        raise InterpError(f"scale must be a number of standard deviations, 0 or more, not {scale!r}.")
    return Noised(prompts, at, float(scale), seed)


class Run:
    """One side of a patch: its examples, and the ops that each of them runs with."""

    def __init__(self, model: Model, given: Examples | Noised) -> None:
        self.prompts = given.prompts if isinstance(given, Noised) else given
        self.examples = model.encode(self.prompts)
        self.ops: Callable[[Tokens], list[Op]] = lambda example: []
        self.noise: dict[str, Any] | None = None
        if isinstance(given, Noised):
            for example in self.examples:
                example.at(given.at)
            self.noise = {"at": given.at, "scale": given.scale, "seed": given.seed}
            spread = float(model.embed(range(0, model.d_vocab, model.d_vocab // 8192 + 1)).float().std())
            self.ops = lambda example: [_noise_op(example, given, spread, model.d_model)]


def _noise_op(example: Tokens, noised: Noised, spread: float, width: int) -> Change:
    positions = example.at(noised.at)
    drawn = torch.from_numpy(example.rng(noised.seed).normal(0, noised.scale * spread, (len(positions), width)))
    return Change("resid_pre", (0,), positions, lambda x, _: x + drawn.to(x.dtype).to(x.device))
