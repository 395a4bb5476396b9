"""The statistics of paired differences."""

import numpy as np
from numpy.typing import ArrayLike

from interp.stats import Floats, mean_interval

_EXACT_UP_TO, _FLIPS, _BLOCK = 13, 9999, 101


def difference(without: Floats, with_: Floats) -> Floats:
    """`with_ - without`, as 0 where float32 rounding explains it: a test would find even that, if it is systematic."""
    change = with_ - without
    return np.where(np.abs(change) <= 1e-6 * np.abs(without), 0.0, change)


def sign_flip_p(differences: ArrayLike, *, seed: int = 0) -> Floats:
    """The two-sided permutation p-value for a mean of 0 over the first axis. NaN marks an absent example.

    Swapping an example's two conditions flips the sign of its difference. Up to 13 examples every set of swaps is
    tried; beyond, 9,999 random ones, so the least p is 0.0001.
    """
    data = np.asarray(differences, dtype=np.float64)
    shape, data = data.shape[1:], data.reshape(len(data), -1)
    absent = np.isnan(data)
    data = np.where(absent, 0.0, data)[~absent.all(1)]
    n, observed = len(data), np.abs(data.sum(0)) - 1e-12 * np.abs(data).sum(0)

    def as_extreme(swapped: np.ndarray) -> Floats:
        return (np.abs((1.0 - 2 * swapped) @ data) >= observed).sum(0)

    if n <= _EXACT_UP_TO:
        p = as_extreme((np.arange(2**n)[:, None] >> np.arange(n)) & 1) / 2**n
    else:
        rng = np.random.default_rng(seed)
        count = sum(as_extreme(rng.integers(0, 2, (_BLOCK, n), dtype=np.int8)) for _ in range(_FLIPS // _BLOCK))
        p = np.asarray(count + 1) / (_FLIPS + 1)
    return np.where(absent.all(0), np.nan, p).reshape(shape)


def paired(differences: Floats, seed: int) -> tuple[Floats, Floats, Floats, Floats]:
    """The mean over the first axis, the ends of its 95% bootstrap interval, and its p-value."""
    return *mean_interval(differences, seed=seed), sign_flip_p(differences, seed=seed)
