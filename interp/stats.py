"""Intervals that every analysis and figure shares."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating]


def mean_interval(
    values: ArrayLike, *, level: float = 0.95, resamples: int = 1000, seed: int = 0
) -> tuple[Floats, Floats, Floats]:
    """The mean over the first axis, with the ends of its percentile bootstrap interval.

        mean, low, high = mean_interval(result.delta_p)

    NaN marks an example that is absent from a cell. A cell with no example has a NaN mean, and one with a single
    example has no interval: its ends are NaN.
    """
    data = np.asarray(values, dtype=np.float64)
    n, shape = len(data), data.shape[1:]
    data = data.reshape(n, int(np.prod(shape)))
    present = ~np.isnan(data)
    filled = np.where(present, data, 0.0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = filled.sum(0) / present.sum(0)
        ends = np.full((2, data.shape[1]), np.nan)
        enough = present.sum(0) > 1
        if enough.any():
            # A resample is a vector of counts, so a block of resamples is one matrix product for all cells.
            rng = np.random.default_rng(seed)
            filled, weight = filled[:, enough], present[:, enough].astype(np.float64)
            means = []
            for done in range(0, resamples, 100):
                counts = rng.multinomial(n, np.full(n, 1 / n), size=min(100, resamples - done)).astype(np.float64)
                means.append(counts @ filled / (counts @ weight))
            ends[:, enough] = np.nanquantile(np.concatenate(means), [(1 - level) / 2, (1 + level) / 2], axis=0)
    return mean.reshape(shape), ends[0].reshape(shape), ends[1].reshape(shape)
