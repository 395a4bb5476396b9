"""What the engine is asked to do: a token sequence, the changes made to it, and what to read from it.

Everything here is in positions and layers. Anchors and user-facing edits are resolved before they get this far.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from interp.model.sites import SCORES
from interp.prompts.tokens import Ints


@dataclass(frozen=True, eq=False)
class Change:
    """Replace the activations `(token, ...)` at `positions` by `fn(activations, layer)`.

    At `pattern` they are `(query, head, key position)`, and weights written to later positions are dropped.
    """

    site: str
    layers: tuple[int, ...]
    positions: Ints
    fn: Callable[[Tensor, int], Tensor]


@dataclass(frozen=True, eq=False)
class Block:
    """Stop the queries at `positions` from attending to `keys`, before the softmax. `heads` of None is all."""

    layers: tuple[int, ...]
    positions: Ints
    keys: Ints
    heads: tuple[int, ...] | None = None
    site: ClassVar[str] = SCORES


Op = Change | Block


@dataclass(frozen=True, eq=False)
class Read:
    """Keep the activations `(token, ...)` at `positions`, after any change there, passed through a pure `reduce`."""

    site: str
    layers: tuple[int, ...]
    positions: Ints
    reduce: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class Score:
    """Keep `reduce(logits)` for the float32 logits `(token, vocab)` at `positions`."""

    positions: Ints
    reduce: Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Job:
    """One run of the model. Jobs that start with the same tokens share the work on those."""

    ids: Ints
    ops: Sequence[Op] = ()
    reads: Sequence[Read] = ()
    score: Score | None = None
    position_ids: Ints | None = None
    parent: "Job | None" = None

    def branch(self, ops: Sequence[Op], *, reads: Sequence[Read] | None = None, scored: bool = True) -> "Job":
        """This job with more ops. It recomputes only the layers and positions that those can reach."""
        return replace(
            self,
            ops=(*self.ops, *ops),
            reads=self.reads if reads is None else reads,
            score=self.score if scored else None,
            parent=self.parent or self,
        )

    @property
    def own_ops(self) -> Sequence[Op]:
        """The ops that the parent lacks."""
        return self.ops if self.parent is None else self.ops[len(self.parent.ops) :]

    @property
    def told_positions(self) -> Ints:
        return np.arange(len(self.ids)) if self.position_ids is None else self.position_ids

    def depth(self, n_layers: int) -> int:
        """How many blocks have to run."""
        return n_layers if self.score else max(max(read.layers) for read in self.reads) + 1


@dataclass(frozen=True)
class Output:
    """What a job gave, in float32 on the CPU: `(layer, ...)` for each read, and the reduced logits."""

    reads: list[Tensor]
    score: Tensor | None
