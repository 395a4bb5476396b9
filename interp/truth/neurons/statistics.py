"""How well each unit separates two classes. Everything here works on plain arrays.

An AUROC is a sum of ranks, so once each unit is sorted, its AUROC under any number of labellings is one matrix product.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

_BLOCK = 1 << 18  # values handled at a time, few enough to stay in the processor's cache


class UnitStatistics(NamedTuple):
    auroc: Float[np.ndarray, " unit"]
    cohens_d: Float[np.ndarray, " unit"]
    correlation: Float[np.ndarray, " unit"]
    null: Float[np.ndarray, " permutation"]  # the largest |AUROC − 0.5| of any unit, under each shuffled labelling


def aurocs(values: Float[np.ndarray, "example unit"], labels: Bool[np.ndarray, " example"]) -> np.ndarray:
    """P(a true example has the larger value) + P(a tie) / 2 for each unit, as `roc_auc_score` gives it."""
    return 0.5 + np.concatenate([_excess(_ranks(block), labels[None])[:, 0] for block in _blocks(values)])


def unit_statistics(
    values: Float[np.ndarray, "example unit"],
    labels: Bool[np.ndarray, " example"],
    shuffled: Bool[np.ndarray, "permutation example"],
) -> UnitStatistics:
    """Each unit's AUROC, Cohen's d and Pearson correlation. The last two are NaN for a constant unit."""
    ranks: np.ndarray = np.empty(values.shape[::-1], _exact_type(len(labels)))
    effects, done = [], 0
    for block in _blocks(values):
        ranks[done : done + len(block)] = _ranks(block)
        effects.append(effect_sizes(block.T, labels))
        done += len(block)
    labellings = np.vstack([labels, shuffled])
    observed, null = [], np.zeros(len(shuffled))
    for start in range(0, len(ranks), 2048):
        excess = _excess(ranks[start : start + 2048], labellings)
        observed.append(0.5 + excess[:, 0])
        null = np.maximum(null, np.abs(excess[:, 1:]).max(0))
    cohens_d, correlation = np.concatenate(effects, axis=1)
    return UnitStatistics(np.concatenate(observed), cohens_d, correlation, null)


def effect_sizes(
    values: Float[np.ndarray, "example unit"], labels: Bool[np.ndarray, " example"]
) -> tuple[np.ndarray, np.ndarray]:
    """Cohen's d (true − false, over the pooled deviation) and the Pearson correlation with the label."""
    means, within = [], 0.0
    for members in (labels, ~labels):
        part = values.T.compress(members, axis=1).astype(np.float64)
        part -= values[0][:, None]  # a constant unit becomes exactly zero, however its mean would round
        means.append(part.mean(1))
        part -= means[-1][:, None]
        within += np.einsum("ue,ue->u", part, part)
    n, gap = len(labels), means[0] - means[1]
    balance = labels.sum() * (~labels).sum() / n
    with np.errstate(invalid="ignore", divide="ignore"):
        return gap / np.sqrt(within / (n - 2)), gap * np.sqrt(balance / (within + balance * gap**2))


def family_p_values(auroc: np.ndarray, null: Float[np.ndarray, " permutation"]) -> np.ndarray:
    """(1 + the shuffles whose best unit is as far from 0.5 as this one) / (1 + shuffles)."""
    below = np.searchsorted(np.sort(null), np.abs(auroc - 0.5) - 1e-12)  # a tie must not be lost to rounding
    return (1 + len(null) - below) / (1 + len(null))


def critical_auroc(null: Float[np.ndarray, " permutation"]) -> float:
    """The AUROC that a unit must exceed for a family-wise p-value of 0.05 or less; NaN with too few shuffles."""
    allowed = (len(null) + 1) // 20
    return 0.5 + float(np.sort(null)[-allowed]) if allowed else float("nan")


def resampled_aurocs(
    values: Float[np.ndarray, "example unit"],
    labels: Bool[np.ndarray, " example"],
    counts: Float[np.ndarray, "resample example"],
) -> tuple[Float[np.ndarray, " unit"], Float[np.ndarray, "resample unit"]]:
    """Each unit's AUROC, and its AUROC in each bootstrap resample to first order.

    An example's placement is the share of the other class that it is on the right side of (DeLong et al. 1988). The
    AUROC is the mean placement in either class, and a resample moves it by the sum of the moves of the two means. What
    that leaves out shrinks as 1/n, against a spread that shrinks as 1/√n, and it saves a sort for every resample.
    """
    true, false = (counts[:, members] / counts[:, members].sum(1, keepdims=True) for members in (labels, ~labels))
    weights = np.hstack([true / (2 * false.shape[1]), -false / (2 * true.shape[1])]).astype(np.float32)
    exact, resampled = [], []
    for block in _blocks(values):
        ranks = _ranks(block)
        excess = _excess(ranks, labels[None])[:, 0]
        placements = [ranks.compress(side, axis=1) - _ranks(block.compress(side, axis=1)) for side in (labels, ~labels)]
        exact.append(0.5 + excess)
        resampled.append((weights @ np.hstack(placements).T + (0.5 - excess)).astype(np.float32))
    return np.concatenate(exact), np.hstack(resampled)


def _blocks(values: Float[np.ndarray, "example unit"]) -> Iterator[Float[np.ndarray, "unit example"]]:
    step = max(1, _BLOCK // len(values))
    dtype = np.result_type(values.dtype, np.float32)
    for start in range(0, values.shape[1], step):
        # Gathering the columns first keeps the transposition within the cache.
        yield np.ascontiguousarray(np.ascontiguousarray(values[:, start : start + step]).T, dtype=dtype)


def _exact_type(n: int) -> type:
    """A type that holds every sum of `_ranks` exactly: they are whole numbers of at most n² / 4."""
    return np.float32 if n <= 8192 else np.float64


def _ranks(block: Float[np.ndarray, "unit example"]) -> Float[np.ndarray, "unit example"]:
    """For each value, how many in its row are smaller, less how many are larger: its mid-rank, centred and doubled."""
    units, n = block.shape
    order, ordered = _sorted(block)
    places = np.arange(n, dtype=np.int32)
    by_place = (2 * places - (n - 1)).astype(_exact_type(n))
    repeats = ordered[:, 1:] == ordered[:, :-1]
    if len(tied := np.flatnonzero(repeats.any(1))):
        first = np.maximum.accumulate(np.pad(~repeats[tied], ((0, 0), (1, 0))) * places, axis=1)
        from_end = np.maximum.accumulate(np.pad(~repeats[tied, ::-1], ((0, 0), (1, 0))) * places, axis=1)
        by_place = np.tile(by_place, (units, 1))
        by_place[tied] = first - from_end[:, ::-1]
    order += n * np.arange(units)[:, None]
    ranks = np.empty(units * n, by_place.dtype)
    ranks[order] = by_place
    return ranks.reshape(units, n)


def _sorted(block: Float[np.ndarray, "unit example"]) -> tuple[np.ndarray, np.ndarray]:
    """The order of each row, and keys in that order that are equal where the values are."""
    if block.dtype != np.float32:
        return np.argsort(block), np.sort(block)
    # A float32 leaves the low 29 bits of a float64 empty. With the position there, one plain sort does the work of
    # argsort and sort together, in less time than argsort alone. Adding zero turns −0 into 0.
    packed = np.add(block, 0.0, dtype=np.float64)
    bits, mask = packed.view(np.int64), (1 << 29) - 1
    bits |= np.arange(block.shape[1])
    bits += 1 << 52  # doubles every value, so that zero with a position is no subnormal number, which may be flushed
    packed.sort()
    order = bits & mask
    bits &= ~mask
    return order, bits


def _excess(
    ranks: Float[np.ndarray, "unit example"], labellings: Bool[np.ndarray, "labelling example"]
) -> Float[np.ndarray, "unit labelling"]:
    """AUROC − 0.5, for labellings that all have the same number of true examples."""
    true = int(labellings[0].sum())
    return np.divide(ranks @ labellings.T.astype(ranks.dtype), 2 * true * (ranks.shape[1] - true), dtype=np.float64)
