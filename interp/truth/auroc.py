"""AUROC with bootstrap intervals, for several scores of the same examples."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from interp.stats import Floats
from interp.truth.probes import Bools


def resampled_auroc(
    scores: ArrayLike, labels: Bools, groups: NDArray[Any], *, resamples: int = 1000, seed: int = 0
) -> tuple[Floats, Floats]:
    """The AUROC of each row of `scores` `(score, example)`, and the same on each resample `(resample, score)`.

    Whole groups are resampled, and all rows share the resamples, so differences between rows are paired. Ties count
    a half. A resample with one class only is NaN.
    """
    _, group_of = np.unique(groups, return_inverse=True)
    n_groups = group_of.max() + 1
    drawn = np.random.default_rng(seed).multinomial(n_groups, np.full(n_groups, 1 / n_groups), size=resamples)
    counts = np.ascontiguousarray(np.vstack([np.ones(n_groups), drawn]).T)
    found = []
    for row in np.atleast_2d(np.asarray(scores)):
        levels, level_of = np.unique(row, return_inverse=True)
        positive, negative = (
            csr_array((np.ones(mask.sum()), (level_of[mask], group_of[mask])), (len(levels), n_groups)) @ counts
            for mask in (labels, ~labels)
        )
        with np.errstate(invalid="ignore"):
            found.append((positive * (negative.cumsum(0) - negative / 2)).sum(0) / (positive.sum(0) * negative.sum(0)))
    values = np.stack(found, axis=1)
    return values[0], values[1:]


def auroc_variables(
    name: str, scores: ArrayLike, labels: Bools, groups: NDArray[Any], dims: tuple[str, ...], seed: int
) -> dict[str, Any]:
    """`name`, `name_low` and `name_high` (95%) for a Dataset, from `scores` of shape `(*dims, example)`."""
    rows = np.asarray(scores)
    value, samples = resampled_auroc(rows.reshape(-1, rows.shape[-1]), labels, groups, seed=seed)
    return interval_variables(name, value, samples, dims, rows.shape[:-1])


def interval_variables(
    name: str, value: Floats, samples: Floats, dims: tuple[str, ...], shape: tuple[int, ...]
) -> dict[str, Any]:
    low, high = np.nanquantile(samples, [0.025, 0.975], axis=0)
    parts = {name: value, f"{name}_low": low, f"{name}_high": high}
    return {key: (dims, part.reshape(shape)) for key, part in parts.items()}
