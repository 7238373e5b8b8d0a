import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import assert_rate_at_most, every_way
from scipy import stats

import jaxconf as jc
from jaxconf.outliers import benjamini_hochberg


def test_matches_scipy_with_a_mask(rng):
    p, where, alphas = rng.random(200) ** 4, rng.random(200) < 0.7, np.array([0.01, 0.1, 0.5])
    expected = np.zeros((3, 200), bool)
    expected[:, where] = stats.false_discovery_control(p[where]) <= alphas[:, None]
    for rejected in every_way(
        lambda p, w: benjamini_hochberg(p, alphas, where=w), np.where(where, p, np.nan), where
    ):
        assert_array_equal(rejected, expected)
    assert benjamini_hochberg([], 0.1).shape == (0,)


def test_equality_counts_on_rational_pvalues(rng):
    counts, percent = np.sort(rng.integers(1, 40, (300, 10))), np.arange(1, 50)
    passes = 10 * counts[:, None] <= np.arange(1, 11) * percent[:, None]
    rejected = jax.vmap(lambda p: benjamini_hochberg(p, percent / 100))(counts / 100)
    assert_array_equal(rejected, np.maximum.accumulate(passes[..., ::-1], axis=-1)[..., ::-1])


def test_traced_bad_input_rejects_nothing():
    p = jnp.array([[0.0, 0.0], [0, jnp.nan], [0, -1], [0, 0]])
    assert jax.vmap(benjamini_hochberg)(p, jnp.array([0.1, 0.1, 0.1, 2])).sum(axis=1).tolist() == [2, 0, 0, 0]


def test_false_discoveries_are_controlled_and_outliers_found(key):
    def trial(key):
        scores = jax.random.uniform(key, (59,))
        shifted = scores[49:] + 1
        inliers = benjamini_hochberg(jc.pvalues(scores[:49], scores[49:]), 0.1)
        return inliers.any(), benjamini_hochberg(jc.pvalues(scores[:49], shifted), 0.1).all()

    false_alarm, found = jc.simulate(key, trial, num_trials=20_000)
    assert_rate_at_most(false_alarm, 0.1)  # p-values without the candidate's own count give at least 10 / 59
    assert found.all()


@pytest.mark.parametrize(("p", "expected"), [([], []), ([0.06, 1, 0.06], [True, False, True])])
def test_tied_and_empty_under_every_transform(p, expected):
    for rejected in every_way(benjamini_hochberg, np.array(p), 0.1):
        assert rejected.tolist() == expected
