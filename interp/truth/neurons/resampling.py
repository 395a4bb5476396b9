"""Splits, shuffles and bootstrap resamples that keep the examples of a group together."""

import numbers
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from interp.errors import InterpError

FEWEST = 2  # examples of each class on each side of a split


def split(
    strata: Int[np.ndarray, " example"], groups: Int[np.ndarray, " example"], held_out: Any, rng: np.random.Generator
) -> Bool[np.ndarray, " example"]:
    """Which examples are held out: whole groups, as near the share `held_out` of each stratum as they allow.

    `held_out` may be that mask itself, which is then only checked.
    """
    sizes = np.zeros((groups.max() + 1, strata.max() + 1))
    np.add.at(sizes, (groups, strata), 1)
    totals = sizes.sum(0)

    def enough(mask: np.ndarray) -> bool:
        held = np.bincount(strata[mask], minlength=len(totals))
        return bool(np.minimum(held, totals - held).min() >= FEWEST)

    if not isinstance(held_out, numbers.Real):
        mask = np.asarray(held_out)
        if mask.dtype != bool or mask.shape != strata.shape:
            raise InterpError(f"held_out must be a share, or True or False for each of the {len(strata)} examples.")
        if np.isin(groups[mask], groups[~mask]).any():
            raise InterpError("held_out puts examples of one group on both sides: hold out whole groups.")
        if not enough(mask):
            raise InterpError(f"held_out must leave at least {FEWEST} true and {FEWEST} false examples on each side.")
        return mask.copy()
    if not 0 < float(held_out) < 1:
        raise InterpError(f"held_out must be a share between 0 and 1, not {held_out!r}.")
    for _ in range(20):
        wanted = np.clip(float(held_out) * totals, FEWEST, totals - FEWEST)
        chosen = np.zeros(len(sizes), dtype=bool)
        for group in rng.permutation(len(sizes)):
            if (sizes[group] / totals) @ ((2 * wanted - sizes[group]) / totals) > 0:  # it brings the shares nearer
                chosen[group], wanted = True, wanted - sizes[group]
        if enough(chosen[groups]):
            return chosen[groups]
    raise InterpError(
        f"These {len(sizes)} groups cannot be split with {FEWEST} true and {FEWEST} false examples on each side: "
        "use finer groups or more examples."
    )


def shuffles(
    labels: Bool[np.ndarray, " example"], groups: Int[np.ndarray, " example"], n: int, rng: np.random.Generator
) -> Bool[np.ndarray, "permutation example"]:
    """Labellings under the null. Groups of equal size trade their labels, which are also shuffled within each group.

    Shuffling single examples would treat the members of a group as independent, and give p-values that are too small.
    """
    shuffled = np.empty((n, len(labels)), dtype=bool)
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)[groups]
    for size in np.unique(sizes):
        members = order[sizes[order] == size].reshape(-1, size)
        donors = rng.permuted(np.tile(np.arange(len(members)), (n, 1)), axis=1)
        traded = labels[members][donors]
        shuffled[:, members] = traded if size == 1 else rng.permuted(traded, axis=2)
    return shuffled


def bootstrap(
    labels: Bool[np.ndarray, " example"], groups: Int[np.ndarray, " example"], n: int, rng: np.random.Generator
) -> Float[np.ndarray, "resample example"]:
    """How often each example is drawn in `n` resamples of whole groups. One that lacks a class is drawn again."""
    names, member_of = np.unique(groups, return_inverse=True)
    counts = np.empty((0, len(labels)))
    while len(counts) < n:
        drawn = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), size=n - len(counts))[:, member_of]
        counts = np.vstack([counts, drawn[drawn[:, labels].any(1) & drawn[:, ~labels].any(1)]])
    return counts
