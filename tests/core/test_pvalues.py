import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import AWKWARD, assert_rate, awkward_rows, every_way
from scipy import stats

import jaxconf as jc


def test_the_candidate_counts_in_its_own_tie_group(key):
    cal, test = np.array([1.0, 2, 2, 3]), np.array([[2.5, 2, 2]] * 5)
    u = jc.randomized_pvalues(key, [], test)  # with no calibration scores, p is U itself
    assert len(np.unique(u)) == 5
    for p in every_way(jc.pvalues, cal, test):
        assert_array_equal(p, np.asarray([[0.4, 0.8, 0.8]] * 5, p.dtype))
    for p in every_way(jc.randomized_pvalues, key, cal, test):
        assert_allclose(p, (1 + np.asarray(u) * [1, 3, 3]) / 5, rtol=1e-6)
        assert_array_equal(p[:, 1], p[:, 2])


@pytest.mark.parametrize("n", [3, 25, 200], ids=["scanned", "searched", "tabulated"])
def test_matches_numpy_on_awkward_scores(rng, key, n, x64):
    dtype = "f8" if x64 else "f4"
    for row in awkward_rows(rng, 12, 100).astype(dtype):
        where, test = rng.random(100) < rng.choice([0, 0.5, 1]), rng.choice(np.append(row, AWKWARD), (n, 3))
        cal, hidden = row[where], np.where(where, row, np.nan)
        above, tied = (cal > test[..., None]).sum(-1), 1 + (cal == test[..., None]).sum(-1)
        plain = jc.pvalues(hidden, test, where=where)
        assert_array_equal(plain, ((above + tied) / (len(cal) + 1)).astype(dtype))
        u, p = (
            np.asarray(jc.randomized_pvalues(key, [], test)),
            jc.randomized_pvalues(key, hidden, test, where=where),
        )
        assert_allclose(p, (above + u * tied) / (len(cal) + 1), rtol=1e-6)
        assert ((p > 0) & (p <= plain)).all()


def test_pvalues_and_thresholds_give_the_same_sets(rng, x64):
    cal = np.append(rng.integers(0, 60, 96), [1e-44, 2e-44, 0]).astype("f8" if x64 else "f4")
    test, masks = np.append(cal, [-1, 99]).astype(cal.dtype), np.arange(99)[::-1] < np.arange(100)[:, None]
    edges = np.float32([j / n for n in (7, 10, 33, 100) for j in range(1, n)])
    percent = np.arange(1, 100) / 100
    for alpha in [
        np.concatenate([edges, np.nextafter(edges, 0), np.nextafter(edges, 1)]),
        percent,
        1 - percent,
    ]:

        def agree(where, alpha=alpha):
            q = jc.quantile_threshold(cal, alpha, where=where)
            return jc.pvalue_mask(jc.pvalues(cal, test, where=where), alpha) == jc.set_mask(test, q[:, None])

        assert jax.vmap(agree)(masks).all()


def test_randomized_sets_are_exact_under_heavy_ties(key):
    def trial(key):
        draw, smooth = jax.random.split(key)
        scores = jax.random.bernoulli(draw, 0.3, (8,)).astype(float)
        return jc.randomized_pvalues(smooth, scores[:7], jnp.array([scores[7], 2.0]))

    p = jc.simulate(key, trial, num_trials=40_000)
    assert stats.kstest(p[:, 0], "uniform").pvalue > 1e-6
    sets = jc.pvalue_mask(p, 0.1)
    assert_rate(sets[:, 0], 0.9)
    assert_rate(sets[:, 1], 0.2)  # a label worse than any seen stays only when U / 8 > 0.1


def test_traced_nan_keeps_the_label(key):
    cal, test = np.array([[1, 2, np.nan], [1, 2, 3]]), np.array([9, np.nan])
    assert_array_equal(jax.vmap(jc.pvalues)(cal, np.stack([test, test])), [[np.nan] * 2, [0.25, np.nan]])
    assert jc.pvalue_mask(jax.jit(jc.randomized_pvalues)(key, cal[0], test), 0.9).all()
    assert jax.jit(jc.pvalue_mask)(jnp.zeros(2), 7.0).all()


def test_legacy_keys_match_typed_ones(key):
    assert jc.randomized_pvalues(jax.random.PRNGKey(0), [1.0], 1.0) == jc.randomized_pvalues(key, [1.0], 1.0)


def test_vmap_over_test_scores_gives_the_direct_result(rng):
    cal, test = rng.integers(0, 50, (2, 99)).astype("f4"), rng.integers(-1, 51, 300).astype("f4")
    keys = jax.random.split(jax.random.key(0), 300)
    above, tied = (cal[:, None] > test[:, None]).sum(-1), 1 + (cal[:, None] == test[:, None]).sum(-1)

    @jax.jit
    @jax.vmap
    def run(cal):
        plain = jax.vmap(jc.pvalues, (None, 0))(cal, test)
        return plain, jax.vmap(jc.randomized_pvalues, (0, None, 0))(keys, cal, test)

    plain, smoothed = run(cal)
    u = np.asarray(jax.vmap(lambda key: jc.randomized_pvalues(key, [], 0.0))(keys))
    assert_array_equal(plain, ((above + tied) / 100).astype("f4"))
    assert_allclose(smoothed, (above + u * tied) / 100, rtol=1e-6)


def test_pvalues_have_a_derivative_of_zero():
    gradients = jax.grad(lambda c, t: jc.pvalues(c, t).sum(), (0, 1))(jnp.arange(3.0), jnp.arange(3.0))
    assert_array_equal(gradients, np.zeros((2, 3)))
