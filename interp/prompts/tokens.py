"""`Tokens`: one example as a model reads it."""

import numbers
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from interp.errors import InterpError

Ints = NDArray[np.int64]
Anchor = str | int

BUILT_IN_ANCHORS = ("first", "last", "all")


@dataclass(frozen=True, eq=False)
class Tokens:
    """The token ids of one example, and the positions that each of its anchors covers.

    `Model.encode` makes these, and whatever takes `Prompts` takes a list of them too. `position_ids` overrides the
    positions that the model is told, which are otherwise 0, 1, 2, ...
    """

    ids: Ints
    anchors: Mapping[str, Ints] = field(default_factory=dict)
    label: str = "an example"
    position_ids: Ints | None = None
    ambiguous: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def followed_by(self, ids: Sequence[int] | Ints) -> "Tokens":
        """This example with more tokens after it. Named anchors stay where they are."""
        told = self.position_ids
        if told is not None:
            told = np.concatenate([told, told[-1] + 1 + np.arange(len(ids))])
        return replace(self, ids=np.concatenate([self.ids, np.asarray(ids, dtype=np.int64)]), position_ids=told)

    def rng(self, seed: int) -> np.random.Generator:
        """Random numbers that depend on this example's own tokens, and not on its place among others."""
        return np.random.default_rng([seed, zlib.crc32(self.ids.tobytes())])

    def at(self, anchor: Anchor | Sequence[Anchor]) -> Ints:
        """The positions of an anchor, of a token index, or of several together, in order."""
        if isinstance(anchor, numbers.Integral):
            if not -len(self) <= int(anchor) < len(self):
                raise InterpError(f"There is no position {anchor} in {self.label}, which has {len(self)} tokens.")
            return np.array([int(anchor) % len(self)])
        if not isinstance(anchor, str):
            if not isinstance(anchor, Sequence | np.ndarray) or not len(anchor):
                raise InterpError(f"Expected an anchor's name, a token index or a list of them, not {anchor!r}.")
            return np.unique(np.concatenate([self.at(one) for one in anchor]))
        if anchor in BUILT_IN_ANCHORS:
            return np.arange(len(self)) if anchor == "all" else self.at(0 if anchor == "first" else -1)
        if anchor in self.ambiguous:
            raise InterpError(f"Anchor {anchor!r} is ambiguous in {self.label}: {self.ambiguous[anchor]}.")
        if anchor not in self.anchors:
            known = ", ".join([*self.anchors, *BUILT_IN_ANCHORS])
            raise InterpError(f"Anchor {anchor!r} is missing in {self.label}, which has {known}.")
        if not len(self.anchors[anchor]):
            raise InterpError(f"Anchor {anchor!r} covers no token in {self.label}.")
        return self.anchors[anchor]


def anchor_list(at: Anchor | Sequence[Anchor]) -> list[Anchor]:
    """`at` as a list, whether it names one anchor or several."""
    if isinstance(at, str | numbers.Integral):
        return [at]
    if not isinstance(at, Sequence | np.ndarray) or not len(at):
        raise InterpError(f"Expected an anchor's name, a token index or a list of them, not {at!r}.")
    return list(at)
