import numpy as np
import pytest
import scipy.stats

from interp.sparsity.paired import difference, sign_flip_p


@pytest.mark.parametrize(("n", "tolerance"), [(2, 1e-12), (9, 1e-12), (15, 0.015)])
def test_the_p_value_is_scipys(n, tolerance):
    x = np.random.default_rng(n).normal(0.3, size=n)
    exact = scipy.stats.permutation_test((x,), np.mean, permutation_type="samples", n_resamples=np.inf)
    assert sign_flip_p(x) == pytest.approx(exact.pvalue, abs=tolerance)


def test_noise_is_significant_one_time_in_twenty():
    assert (sign_flip_p(np.random.default_rng(0).normal(size=(30, 2000))) < 0.05).mean() == pytest.approx(
        0.05, abs=0.015
    )


def test_no_change_a_certain_change_and_no_data():
    np.testing.assert_array_equal(sign_flip_p(np.tile([0, 1, np.nan], (40, 1))), [1, 1e-4, np.nan])


def test_rounding_is_no_difference():
    np.testing.assert_array_equal(difference(np.array([8.0, 8.0]), np.array([8.000001, 8.5])), [0, 0.5])
