import itertools
from fractions import Fraction
from math import comb

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import stats

from jaxconf import theory


def test_count_law_matches_enumeration_of_all_splits():
    m, t, alpha = 6, 4, 0.3
    counts = [
        sum(x <= reference.threshold(cal, alpha) for x in range(m + t) if x not in cal)
        for cal in itertools.combinations(range(m + t), m)
    ]
    assert_allclose(theory.count_pmf(range(t + 1), m, alpha, num_test=t), np.bincount(counts) / len(counts))
    assert_allclose(theory.coverage_mean(m, alpha), np.mean(counts) / t)
    assert_allclose(theory.coverage_std(m, alpha, num_test=t), np.std(counts) / t)


def test_beta_law_matches_the_binomial_sum():
    x = Fraction(4, 5)
    exact = float(sum(comb(19, j) * x**j * (1 - x) ** (19 - j) for j in (18, 19)))
    assert_allclose(theory.coverage_cdf(0.8, 19, 0.1), exact)
    assert_allclose(theory.coverage_quantile(exact, 19, 0.1), 0.8)
    assert_allclose(theory.coverage_std(19, 0.1), stats.beta.std(18, 2))


def test_too_few_scores_is_a_point_mass():
    assert theory.coverage_mean([[0], [5]], [0.1, 0.01]).tolist() == [[1, 1], [1, 1]]
    assert theory.coverage_cdf([0.999, 1], 5, 0.1).tolist() == [0, 1]
    assert theory.coverage_quantile(0.01, 5, 0.1) == 1
    assert theory.coverage_std(5, 0.1) == 0
    assert theory.count_pmf([2, 3], 5, 0.1, num_test=3).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("percent", "tolerance"), [(10, 0.1), (10, 0.01), (10, 0.002), (50, 0.005), (1, 0.001)]
)
def test_calibration_size_is_the_first_that_suffices(percent, tolerance):
    n = np.arange(100 // percent, 80_000)
    law, target = stats.beta(n - n * percent // 100, n * percent // 100), 1 - percent / 100
    first = n[np.argmax(law.cdf(target + tolerance) - law.cdf(target - tolerance) >= 0.9)] - 1
    assert theory.calibration_size(percent / 100, tolerance=tolerance, delta=0.1) == first
