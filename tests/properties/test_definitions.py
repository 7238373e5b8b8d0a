"""The three functions, the rules and the regions give what their definitions in `reference` give."""

from fractions import Fraction

import jax
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_just_wider, holds, threshold
from small_data import ALPHAS, K, N, column, data_sets, masks, seeded

import jaxconf as jc
from jaxconf import regression as R
from jaxconf import rules

SCORES = st.sampled_from(reference.AWKWARD.tolist())
QUARTERS = st.integers(0, 6).map(lambda i: i / 4)
traced_threshold = jax.jit(jc.quantile_threshold, static_argnames="method")


@seeded(100)
@given(column(SCORES, dtype="f4"), column(SCORES, K, dtype="f4"), masks(), ALPHAS)
def test_the_three_functions(cal, test, where, alpha):
    hidden = np.where(where, cal, np.nan)
    q = threshold(cal[where], alpha)
    for method in ("lexsort", "select"):
        assert jc.quantile_threshold(hidden, alpha, where=where, method=method) == q
        assert traced_threshold(hidden, alpha, where=where, method=method) == q
    assert_array_equal(jc.set_mask(test, np.float32(q)), test <= q)

    exact = np.array([[reference.pvalue(cal[where], score) for score in row] for row in test])
    p = np.asarray(jc.pvalues(hidden, test, where=where))
    assert_array_equal(p, exact.astype(p.dtype))
    assert_array_equal(jc.pvalue_mask(p, alpha), test <= q)

    # One U for each row puts its p-values at the same place between their two limits.
    m = where.sum()
    above = (cal[where] > test[..., None]).sum(axis=-1)
    tied = (cal[where] == test[..., None]).sum(axis=-1)
    smoothed = np.asarray(jc.randomized_pvalues(jax.random.key(m), hidden, test, where=where), float)
    u = (smoothed * (m + 1) - above) / (tied + 1)
    assert ((u > -1e-5) & (u < 1 + 1e-5)).all()
    assert np.ptp(u, axis=1).max() < 1e-5


def by_group(d, true, groups, count):
    return np.array([threshold(true[d.where & (groups == g)], d.alpha) for g in range(count)])


def weighted(d, true, weights, test_weights):
    return np.array(
        [reference.weighted_threshold(true[d.where], weights[d.where], w, d.alpha) for w in test_weights]
    )


def pac(d, true):
    return np.r_[np.sort(true[d.where]), np.inf][reference.pac_rank(d.where.sum(), d.alpha, 0.35) - 1]


SHIFT = np.array([1, 2, 5])
# A rule, the name of its features, and its thresholds in a shape that broadcasts to (N, K).
RULES = {
    "plain": (rules.Plain(), None, lambda d, true: threshold(true[d.where], d.alpha)),
    "by class": (rules.ByClass(), None, lambda d, true: by_group(d, true, d.labels, K)),
    "by group": (rules.ByGroup(2), "groups", lambda d, true: by_group(d, true, d.groups, 2)[d.groups, None]),
    "pac": (rules.PAC(0.35), None, pac),
    "weighted": (
        rules.Weighted(),
        "weights",
        lambda d, true: weighted(d, true, d.weights, d.weights)[:, None],
    ),
    "label shift": (rules.LabelShift(SHIFT), None, lambda d, true: weighted(d, true, SHIFT[d.labels], SHIFT)),
}


@pytest.mark.parametrize("name", RULES)
@seeded(30)
@given(data_sets(), column(QUARTERS, K))
def test_rules(name, d, scores):
    rule, feature, thresholds = RULES[name]
    scores = scores + 1  # so that no row looks like probabilities
    features = getattr(d, feature) if feature else None
    calibration = jc.calibrate(
        scores, d.labels, d.alpha, score=None, rule=rule, features=features, where=d.where
    )
    true = scores[np.arange(N), d.labels]
    assert_array_equal(calibration.predict(scores, features=features), scores <= thresholds(d, true))


def band(d, lower, upper, scale, two_tailed):
    tails = [x.reshape(N, -1).max(axis=1)[d.where] for x in ((lower - d.y) / scale, (d.y - upper) / scale)]
    if two_tailed:
        below, above = (threshold(tail, d.alpha / 2) for tail in tails)
    else:
        below = above = threshold(np.maximum(*tails), d.alpha)
    return lower - below * scale, upper + above * scale


@pytest.mark.parametrize("two_tailed", [False, True])
@seeded(30)
@given(data_sets())
def test_intervals(two_tailed, d):
    lower, upper = d.pred - d.scale, d.pred + 0.3
    for score, outputs, ends in [
        (R.Residual(two_tailed=two_tailed), (d.pred, d.scale), (d.pred, d.pred, d.scale)),
        (R.CQR(two_tailed=two_tailed), (lower, upper), (lower, upper, 1)),
    ]:
        interval = jc.calibrate(outputs, d.y, d.alpha, score=score, where=d.where).predict(outputs)
        assert_allclose(interval, band(d, *ends, two_tailed), rtol=1e-5, atol=1e-5)


@pytest.mark.thorough
@seeded(30)
@given(data_sets(), column(QUARTERS, 2), column(QUARTERS, 2))
def test_boxes(d, pred, y):
    errors = abs(y - pred)[d.where]
    for score, q in [
        (R.Joint(), threshold(errors.max(axis=1), d.alpha)),
        (R.PerOutput(R.Residual()), np.array([threshold(x, d.alpha) for x in errors.T])),
    ]:
        box = jc.calibrate(pred, y, d.alpha, score=score, where=d.where).predict(pred)
        assert_just_wider(box, [pred - q, pred + q])


@pytest.mark.thorough
@seeded(30)
@given(data_sets(), column(QUARTERS, 2), column(QUARTERS))
def test_unions_around_draws(d, draws, y):
    q = threshold(abs(y[:, None] - draws).min(axis=1)[d.where], d.alpha)
    union = jc.calibrate(draws, y, d.alpha, score=R.Samples(), where=d.where).predict(draws)
    for candidate in np.arange(-16, 32) / 8:
        assert_array_equal(holds(union, np.full(N, candidate)), abs(candidate - draws).min(axis=1) <= q)


TENTHS = np.array([1, 1, 1, 7])  # the widths of the bins


@pytest.mark.thorough
@seeded(30)
@given(data_sets(), column(st.integers(0, 4), 4, dtype=int), column(st.integers(0, 3), dtype=int))
def test_densest_bins(d, counts, bins):
    edges = np.r_[0, TENTHS.cumsum()] / 10
    dense = np.array([[Fraction(int(c), int(w)) for c, w in zip(row, TENTHS, strict=True)] for row in counts])
    scores = ((dense[:, None, :] >= dense[:, :, None]) * counts[:, None, :]).sum(axis=-1)
    q = threshold(scores[np.arange(N), bins][d.where], d.alpha)
    calibration = jc.calibrate(counts / 16, edges[bins], d.alpha, score=R.Density(edges), where=d.where)
    union = calibration.predict(counts / 16)
    assert_array_equal(holds(union, edges[:-1, None] + 0.05).T, scores <= q)


@pytest.mark.thorough
@seeded(30)
@given(data_sets(), column(QUARTERS, 2), column(QUARTERS, 2), st.sampled_from([0, 0.5, -0.9]))
def test_ellipsoids(d, mean, y, correlation):
    cov = np.array([[1, 2 * correlation], [2 * correlation, 4]])
    distance = np.sqrt(((y - mean) @ np.linalg.inv(cov) * (y - mean)).sum(axis=1))
    q = threshold(distance[d.where], d.alpha)
    calibration = jc.calibrate((mean, cov), y, d.alpha, score=R.Mahalanobis(), where=d.where)
    ellipsoid = calibration.predict((mean, cov))
    assert (ellipsoid.radius >= q * (1 - 1e-15)).all()
    assert_allclose(ellipsoid.radius, q, rtol=1e-5, atol=1e-5)
    assert_allclose(ellipsoid.size(), np.pi * q**2 * np.sqrt(np.linalg.det(cov)), rtol=1e-4, atol=1e-8)
