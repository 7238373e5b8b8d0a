from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_just_wider, assert_rate, every_way

import jaxconf as jc
from jaxconf import metrics, regression
from jaxconf.regression._cv_plus import SHORT

inf = np.inf


def test_scores_and_intervals_match_their_formulas(rng):
    pred, y, spread = rng.normal(size=(3, 40, 2)).astype("f4")
    scale, q = np.abs(spread), np.float32([0.5, 2])[:, None, None]

    def run(pred, y, scale, q):
        return [
            regression.absolute_score(pred, y, scale=scale),
            regression.joint_score(pred, y, scale=scale[0]),
            regression.cqr_score(pred - 1, pred + 1, y),
            regression.asymmetric_scores(pred - 1, pred + 1, y),
            regression.absolute_interval(pred, q, scale=scale),
            regression.cqr_interval(pred - 1, pred + 1, q),
            regression.asymmetric_interval(pred, pred, q, 3.0),
        ]

    expected = [
        abs(y - pred) / scale,
        (abs(y - pred) / scale[0]).max(axis=1),
        abs(y - pred) - 1,
        (pred - 1 - y, y - pred - 1),
        (pred - q * scale, pred + q * scale),
        (pred - 1 - q, pred + 1 + q),
        (pred - q, pred + 3 + 0 * q),
    ]
    for results in every_way(run, pred, y, scale, q):
        for result, formula in zip(results, expected, strict=True):
            assert_allclose(result, formula, rtol=1e-6, atol=3e-6)  # 4 eps of a margin of up to 6


@pytest.mark.parametrize("compiled", [False, True])
def test_a_target_on_the_threshold_is_inside_its_interval(rng, compiled):
    pred, y = np.round(rng.normal(size=(2, 100_000)), 1).astype("f4")
    assert (pred + abs(y - pred) < y).any()  # the plain formulas lose some
    wrap = jax.jit if compiled else lambda f: f
    for scale in (None, np.float32(0.7), rng.lognormal(size=100_000).astype("f4")):
        q = regression.absolute_score(pred, y, scale=scale)
        assert metrics.coverage(wrap(regression.absolute_interval)(pred, q, scale=scale), y) == 1
    q = regression.cqr_score(pred - 0.3, pred + 0.4, y)
    assert metrics.coverage(wrap(regression.cqr_interval)(pred - 0.3, pred + 0.4, q), y) == 1


def test_series_in_different_orders_are_refused():
    x = pd.Series([1.0, 2.0, 3.0])
    for call in (
        lambda other: regression.absolute_score(x, other),
        lambda other: regression.cqr_score(x, x, x, upper_scale=other),
        lambda other: regression.absolute_interval(x, 1.0, scale=other),
        lambda other: regression.CQR().score(x.to_frame().assign(upper=4.0), other),
    ):
        with pytest.raises(ValueError, match="order"):
            call(x[::-1])


def test_score_gradient():
    assert jax.grad(lambda p: regression.absolute_score(p, [0.3, -2.0], scale=2.0).sum())(
        jnp.full(2, 0.1)
    ).tolist() == [-0.5, 0.5]


def test_two_tails_with_too_few_scores():
    q = [jc.quantile_threshold(s, 0.05) for s in regression.asymmetric_scores(0, 0, np.arange(1, 16))]
    assert regression.asymmetric_interval(0, 0, *q) == (-inf, inf)


def test_crossed_cqr_bounds_are_empty():
    q = jc.quantile_threshold(regression.cqr_score([-5] * 9, [5] * 9, [0] * 9), 0.2)
    interval = regression.cqr_interval([0] * 13, [4] * 13, q)
    assert q == -5
    assert metrics.interval_width(interval) == 0
    assert metrics.coverage(interval, np.arange(-4, 9)) == 0


def test_traced_bad_input_gives_the_whole_line():
    for scale in (-1.0, 0.0, inf):
        assert np.isnan(jax.jit(regression.absolute_score)(0.0, 1.0, scale=scale))
        assert jax.jit(regression.absolute_interval)(0.0, 1.0, scale=scale) == (-inf, inf)
    assert regression.cqr_interval(0.0, 1.0, np.nan) == (-inf, inf)
    for residuals, folds in [([1.0, 2], [0, 2]), ([1, np.nan], [0, 1]), ([1.0, -2], [0, 1])]:
        interval = jax.jit(regression.cv_plus)(
            np.array(residuals), np.zeros((2, 1)), 0.5, folds=np.array(folds)
        )
        assert_array_equal(interval, [[-inf], [inf]])


@pytest.mark.parametrize(
    ("m", "n", "folds"), [(0, 3, None), (29, 5, None), (SHORT, 71, 4), (SHORT + 1, 3, 4)]
)
def test_cv_plus_matches_numpy(rng, m, n, folds):
    residuals, preds = rng.integers(0, 40, m) / 4, rng.integers(-99, 99, (folds or m, n)) / 8
    folds, alphas = rng.integers(0, folds, m) if folds else None, [0.002, 0.1, 0.6]
    columns = (preds if folds is None else preds[folds]).T
    expected = [
        [[sign * reference.threshold(sign * c + residuals, a) for c in columns] for a in alphas]
        for sign in (-1, 1)
    ]
    ways = every_way(lambda r, p, f: regression.cv_plus(r, p, alphas, folds=f), residuals, preds, folds)
    for interval in ways if m < SHORT else [next(ways)]:
        assert_just_wider(interval, expected)


def test_minmax_worked_case():
    def run(residuals, preds):
        return regression.cv_plus(residuals, preds, [0.5, 0.2], minmax=True)

    for interval in every_way(run, np.float32([1, 2, 3]), np.float32([[0], [0], [10]])):
        assert_just_wider(interval, [[[-2], [-inf]], [[12], [inf]]])
    assert_array_equal(run([], np.zeros((0, 1))), [[[-inf]] * 2, [[inf]] * 2])


@pytest.mark.parametrize("by_fold", [False, True])
def test_cv_plus_leaves_masked_examples_and_their_models_out(rng, by_fold):
    residuals, folds = rng.integers(0, 9, 20) / 4, np.arange(20) // 5 if by_fold else np.arange(20)
    preds, where = rng.integers(-99, 99, (folds[-1] + 1, 6)) / 8, (np.arange(20) > 4) & (rng.random(20) < 0.8)
    preds[0] = 1e6 if by_fold else np.nan
    r, mu = residuals[where], preds[folds[where]]
    q = reference.threshold(r, 0.2)
    plus = [[sign * reference.threshold(sign * column + r, 0.2) for column in mu.T] for sign in (-1, 1)]

    def run(residuals, preds):
        options = {"folds": np.where(where, folds, -1) if by_fold else None, "where": where}
        return [regression.cv_plus(residuals, preds, 0.2, minmax=x, **options) for x in (False, True)]

    masked, compiled = np.where(where, residuals, np.nan), jax.jit(run)
    for result in (run(masked, preds), compiled(masked, preds)):
        assert_just_wider(result[0], plus)
        assert_just_wider(result[1], [mu.min(axis=0) - q, mu.max(axis=0) + q])
    assert np.isinf(compiled(-masked, preds)).all()
    preds[folds[where][0], 0] = np.nan
    assert (np.isinf(compiled(masked, preds)) == (np.arange(6) == 0)).all()


def test_minmax_covers_with_an_unstable_fit(rng):
    """Least squares with as many features as it has rows, whose leave-one-out models disagree wildly."""
    trials, m, alpha = 2000, 9, 0.3
    x = rng.normal(size=(trials, m + 1, m - 1))
    y, others = x.sum(axis=2) + rng.normal(size=(trials, m + 1)), [np.delete(range(m), i) for i in range(m)]
    coefficients = np.linalg.solve(x[:, others], y[:, others, None])[..., 0]
    residuals, preds = abs(y[:, :m] - (x[:, :m] * coefficients).sum(axis=2)), coefficients @ x[:, m, :, None]
    plus, minmax = (
        np.array(jax.vmap(partial(regression.cv_plus, alpha=alpha, minmax=x))(residuals, preds))[..., 0]
        for x in (False, True)
    )
    reference.assert_rate_at_most((y[:, m] < minmax[0]) | (y[:, m] > minmax[1]), alpha)
    assert ((minmax[0] <= plus[0]) & (plus[1] <= minmax[1])).all()
    assert_allclose(
        minmax[1] - minmax[0], np.ptp(preds, axis=(1, 2)) + 2 * np.sort(residuals)[:, 6], rtol=1e-4
    )


def test_cv_plus_with_no_test_points():
    assert regression.cv_plus([1.0, 2], np.zeros((2, 0)), [0.1, 0.5]).lower.shape == (2, 0)


def test_each_interval_covers_at_the_exact_rate(key):
    def trial(key):
        y = jax.random.uniform(key, (12, 2), minval=-1)
        cal, new = y[:11, 0], y[11:, 0]
        zero = jnp.zeros(1)
        q = jc.quantile_threshold(regression.absolute_score(0, cal), 0.2)
        tails = [jc.quantile_threshold(s, 0.1) for s in regression.asymmetric_scores(0, 0, cal)]
        intervals = [
            regression.absolute_interval(zero, q),
            regression.cqr_interval(
                zero - 0.3, zero + 0.5, jc.quantile_threshold(regression.cqr_score(-0.3, 0.5, cal), 0.2)
            ),
            regression.asymmetric_interval(zero, zero, *tails),
            regression.cv_plus(abs(cal), jnp.zeros((11, 1)), 0.2),
            regression.cv_plus(abs(cal), jnp.zeros((11, 1)), 0.2, minmax=True),
        ]
        joint = regression.absolute_interval(
            0 * y[11:], jc.quantile_threshold(regression.joint_score(0, y[:11]), 0.2)
        )
        covered = [metrics.coverage(i, new) for i in intervals] + [metrics.coverage(joint, y[11:])]
        return covered, metrics.interval_width(intervals[0])

    covered, width = jc.simulate(key, trial, num_trials=20_000)
    for flags in covered:
        assert_rate(flags, 10 / 12)  # without the correction the rank is 9, not 10
    assert abs(width.mean() / 2 - 10 / 12) < 5 * jc.theory.coverage_std(11, 0.2) / 20_000**0.5


@pytest.mark.parametrize(("m", "q"), [(0, inf), (3, inf), (9, 2)])
def test_ties_and_the_sentinel_under_every_transform(m, q):
    def run(y):
        zero = jnp.zeros_like(y)
        scores = [
            regression.absolute_score(zero, y),
            regression.joint_score(zero[:, None], y[:, None]),
            regression.cqr_score(zero, zero, y),
            *regression.asymmetric_scores(zero, zero, y),
        ]
        absolute, joint, cqr, *tails = (jc.quantile_threshold(s, 0.2) for s in scores)
        return [
            regression.absolute_interval(5.0, absolute),
            regression.absolute_interval(5.0, joint),
            regression.cqr_interval(5.0, 5.0, cqr),
            regression.asymmetric_interval(5.0, 5.0, *tails),
        ]

    for intervals in every_way(run, np.resize([-2.0, 2.0], m)):
        assert_just_wider(np.transpose(intervals), [[5 - q] * 4, [5 + q] * 4])


def test_scores_leave_masked_examples_alone():
    pred, y, scale = np.array([[1.0, np.nan, 3.0], [2.0, np.nan, 0.0], [0.5, -1.0, 2.0]])
    where, scales = np.array([True, False, True]), {"lower_scale": scale, "upper_scale": 1.0}
    assert_array_equal(regression.absolute_score(pred, y, scale=scale, where=where), [2, 0, 1.5])
    assert_array_equal(regression.joint_score(np.c_[pred, pred], np.c_[y, 2 * y], where=where), [3, 0, 3])
    assert_array_equal(regression.cqr_score(pred, pred + 2, y, where=where, **scales), [-1, 0, 1.5])
    assert_array_equal(regression.asymmetric_scores(pred, pred, y, where=where), [[-1, 0, 3], [1, 0, -3]])
    gradient = jax.grad(lambda pred: regression.absolute_score(pred, y, where=where).sum())(pred)
    assert_array_equal(gradient, [-1, 0, 1])
