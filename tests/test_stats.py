import numpy as np
import scipy.stats

from interp import mean_interval


def test_the_interval_is_scipys_percentile_bootstrap():
    values = np.random.default_rng(0).exponential(size=60)
    mean, low, high = mean_interval(values, resamples=20_000)
    expected = scipy.stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    np.testing.assert_allclose([mean, low, high], [values.mean(), *expected], atol=0.01)


def test_nan_is_an_absent_example():
    mean, low, _ = mean_interval([[1, 5, np.nan], [3, np.nan, np.nan]])
    np.testing.assert_array_equal([mean, low], [[2, 5, np.nan], [1, np.nan, np.nan]])
