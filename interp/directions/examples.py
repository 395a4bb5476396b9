"""`top_examples`: the contexts that most excite some units, streamed over a corpus."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from interp.directions.corpus import Window, batches, windows
from interp.directions.display import TopExamples, context_texts
from interp.directions.keeping import Largest
from interp.directions.units import Units
from interp.errors import InterpError, check_count, warn
from interp.experiments import Experiment, Read, origin_of
from interp.model import Model
from interp.model.derived import AnySite
from interp.model.memory import check_memory
from interp.progress import progress
from interp.prompts import Prompts
from interp.results import stamp

_WINDOW = 256
_CPU_TOKENS, _GPU_TOKENS = 3072, 65_536  # run between two updates of what is kept
_MOST_FLOATS = 1 << 22  # of those tokens' activations
_LEAST_SAMPLED = 200
_PROMOTED = 10


def top_examples(
    model: Model,
    texts: Any,
    site: AnySite,
    *,
    layer: int | None = None,
    unit: Any = None,
    head: Any = None,
    k: int = 20,
    largest: bool = True,
    one_per_window: bool = False,
    quantiles: Sequence[float] = (0.99, 0.9, 0.5),
    samples: int = 3,
    at: Any = "all",
    window: int | None = None,
    overlap: int = 0,
    context: tuple[int, int] = (14, 4),
    seed: int = 0,
) -> TopExamples:
    """The `k` tokens of `texts` at which a unit is largest, with samples from lower down, since the top alone misleads.

        ip.top_examples(model, ip.read_texts("book.txt"), "neuron", layer=5, unit=[131, 2070])

    `texts` is a string, Prompts, or any iterable of strings; it is read once, and memory does not grow with it. `unit`
    is one index, or several, which add the dimension `unit` and share the pass. For a feature or a direction, the site
    is `features(...)`. At a head site, `head` or `unit` alone names whole heads, whose activation is the norm of their
    vector, and both together name units within a head.

    Returns `example` (the text's number), `position` (in the whole text, with any BOS as 0) and `activation` by `rank`,
    largest first; `to_dataframe()` lists them, and a notebook shows them as coloured tokens. `token` and
    `token_activation` add `context` tokens before and after, by `offset`. Each also comes as `control_…`, for `samples`
    tokens near each of the `quantiles` of the activations that are not zero, and `density` is the share of those.
    `promoted` and `suppressed` are the tokens whose logits the unit raises and lowers most by the direct path alone.

    Only tokens of the anchor `at` count, and a BOS never does. `one_per_window` counts only each window's best token,
    and `largest=False` seeks the smallest. A text longer than `window` tokens is cut, and a later window sees only
    `overlap` tokens of what came before, so its first tokens may act unusually. The default is 256 for strings, and
    the model's whole context for Prompts.
    """
    if window is None:
        window = model.n_ctx if isinstance(texts, Prompts) else min(_WINDOW, model.n_ctx)
    _check_options(model, k, quantiles, samples, window, overlap, context, seed)
    units = Units.of(model, site, layer, unit, head)
    n, reads = len(units.indices), {name: Read(where, pool=None) for name, where in units.reads.items()}
    # Enough are sampled that twice as many as are shown lie beyond the most extreme quantile.
    sampled = max((round(2 * samples / min(share, 1 - share)) for share in quantiles), default=0)
    sampled = sampled and max(sampled, _LEAST_SAMPLED)
    check_memory(16 * n * (k + sampled) * (sum(context) + 5), "These examples", "choose fewer units, or samples=0")

    top, sample, rng = Largest(n, k), Largest(n, max(1, sampled)), np.random.default_rng(seed)
    counted, active = 0, np.zeros(n)
    size = min(_CPU_TOKENS if model.device.type == "cpu" else _GPU_TOKENS, _MOST_FLOATS // n)
    with progress("top examples, in windows", 0):
        for some in batches(windows(model, texts, at, window, overlap), size):
            outcomes = Experiment(model, [one.tokens for one in some], reads=reads).outcomes()
            batch = _Batch(some, [outcome.reads for outcome in outcomes], context)
            top.offer(batch.keys(largest, one_per_window), batch.with_vectors)
            is_active = batch.counted[:, None] & (batch.values != 0)
            counted, active = counted + int(batch.counted.sum()), active + is_active.sum(0)
            if sampled:
                draws = np.zeros(len(is_active))
                draws[batch.counted] = rng.random(batch.counted.sum())
                sample.offer(np.where(is_active, draws[:, None], -np.inf), batch.described)
    if not counted:
        raise InterpError("There is no token to read: give texts with something in them. A generator serves only once.")

    best = top.kept()
    best = {name: values[:, best["example"][0] >= 0] for name, values in best.items()}
    _warn_if_first_tokens(best, at)
    result = xr.Dataset(
        _variables(model, best, context[0], ("unit", "rank"), "") | {"density": ("unit", active / counted)}
    )
    result = result.assign_coords(unit=list(units.indices), rank=np.arange(result.sizes["rank"]))
    result = result.assign_coords(offset=np.arange(-context[0], context[1] + 1))
    if sampled:
        near = _near_quantiles(sample.kept(), quantiles, samples)
        result = result.assign(_variables(model, near, context[0], ("unit", "quantile", "sample"), "control_"))
        result = result.assign_coords(quantile=list(quantiles))
    if tokens := units.tokens(best["vectors"].mean(1) if "vectors" in best else None, _PROMOTED):
        result = result.assign(promoted=(("unit", "place"), tokens[0]), suppressed=(("unit", "place"), tokens[1]))
    chosen = head if unit is None and units.whole_heads else unit
    if isinstance(chosen, numbers.Integral) or (chosen is None and n == 1):
        result = result.isel(unit=0)

    settings = {"site": str(site), "layer": units.layer, "head": units.head, "whole_heads": units.whole_heads}
    settings |= {"at": at, "largest": largest, "one_per_window": one_per_window, "window": window, "overlap": overlap}
    found = TopExamples(result.data_vars, result.coords)
    stamp(found, "top_examples", origin_of(model, texts, quick=True), seed=seed, tokens=counted, **settings)
    return found


class _Batch:
    """Some windows end to end, with a gap of `context` around each, so that every token has a context of one width."""

    def __init__(self, some: Sequence[Window], reads: Sequence[dict[str, np.ndarray]], context: tuple[int, int]):
        self.before, self.width = context[0], sum(context) + 1
        self.starts = max(context) + np.cumsum([0, *(len(one.tokens) + max(context) for one in some)])

        def joined(parts: Sequence[np.ndarray], gap: Any) -> np.ndarray:
            whole = np.full((self.starts[-1], *parts[0].shape[1:]), gap, parts[0].dtype)
            for start, part in zip(self.starts, parts, strict=False):
                whole[start : start + len(part)] = part
            return whole

        self.ids = joined([one.tokens.ids.astype(np.int32) for one in some], -1)
        self.counted = joined([one.counted for one in some], False)
        self.examples = joined([np.full(len(one.tokens), one.example) for one in some], -1)
        self.positions = joined([one.start + np.arange(len(one.tokens)) for one in some], -1)
        self.values = joined([one["values"].reshape(one["values"].shape[1], -1) for one in reads], np.nan)
        self.values[~self.counted] = np.nan
        self.vectors = joined([one["vectors"][0] for one in reads], np.nan) if "vectors" in reads[0] else None

    def keys(self, largest: bool, one_per_window: bool) -> np.ndarray:
        keys = np.where(self.counted[:, None], self.values if largest else -self.values, -np.inf)
        for part in np.split(keys, self.starts[1:-1]) if one_per_window else ():
            part[np.arange(len(part))[:, None] != part.argmax(0)] = -np.inf
        return keys

    def described(self, tokens: np.ndarray, units: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "example": self.examples[tokens],
            "position": self.positions[tokens],
            "activation": self.values[tokens, units],
            "token": sliding_window_view(self.ids, self.width)[tokens - self.before],
            "token_activation": sliding_window_view(self.values, self.width, axis=0)[tokens - self.before, units],
        }

    def with_vectors(self, tokens: np.ndarray, units: np.ndarray) -> dict[str, np.ndarray]:
        return self.described(tokens, units) | (
            {} if self.vectors is None else {"vectors": self.vectors[tokens, units]}
        )


def _warn_if_first_tokens(best: dict[str, np.ndarray], at: Any) -> None:
    """Without a BOS, a text's own first token takes the huge activations that a BOS would have had."""
    at_first = ((best["position"] == 0) & (best["activation"] != 0)).mean(1) > 0.5
    if isinstance(at, str) and at == "all" and at_first.any():
        warn(
            f"For {at_first.sum()} of {len(at_first)} units, most top examples are the first token of a text, which a "
            "model treats like no other: leave those out with at='all[1:]'."
        )


def _near_quantiles(kept: dict[str, np.ndarray], quantiles: Sequence[float], samples: int) -> dict[str, np.ndarray]:
    """`(unit, quantile, sample, ...)`: the neighbours of each quantile in each unit's uniform sample, falling."""
    falling = np.argsort(-kept["activation"], axis=1, kind="stable")  # empty places come last
    counts = (kept["example"] >= 0).sum(1, keepdims=True)
    firsts = np.round((1 - np.array(quantiles)) * counts - samples / 2).clip(0, (counts - samples).clip(0)).astype(int)
    units = np.arange(len(counts))[:, None, None]
    chosen = falling[units, firsts[..., None] + np.arange(samples)]
    return {name: values[units, chosen] for name, values in kept.items()}


def _variables(
    model: Model, kept: dict[str, np.ndarray], before: int, dims: tuple[str, ...], prefix: str
) -> dict[str, Any]:
    found = {name: (dims, kept[name]) for name in ("example", "position", "activation")}
    found["token"] = ((*dims, "offset"), context_texts(kept["token"], before, model.tokenizer))
    found["token_activation"] = ((*dims, "offset"), kept["token_activation"])
    return {prefix + name: variable for name, variable in found.items()}


def _check_options(
    model: Model, k: int, quantiles: Any, samples: int, window: int, overlap: int, context: Any, seed: int
) -> None:
    if np.shape(context) != (2,):
        raise InterpError(f"context is how many tokens to keep before and after, such as (14, 4), not {context!r}.")
    least = {"k": (k, 1), "samples": (samples, 0), "window": (window, 2), "overlap": (overlap, 0), "seed": (seed, 0)}
    for name, (value, minimum) in (*least.items(), *(("context", (side, 0)) for side in context)):
        check_count(name, value, minimum)
    if not overlap + 1 < window <= model.n_ctx:
        raise InterpError(f"window must be from overlap + 2 to the context of {model.n_ctx} tokens, not {window}.")
    if np.ndim(quantiles) != 1 or not all(isinstance(one, float) and 0 < one < 1 for one in quantiles):
        raise InterpError(f"quantiles must be a list of shares between 0 and 1, such as [0.9, 0.5], not {quantiles!r}.")
