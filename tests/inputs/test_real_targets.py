"""The guarantee is for the float64 targets that were passed, and the metrics count those."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc
from jaxconf import metrics, regression

M = 19


def inside(interval, y):
    lower, upper = np.asarray(interval, float)
    return (lower <= y) & (y <= upper)


def threshold(scores, alpha=0.2):
    """Each example's threshold from the m others."""
    return jax.vmap(lambda others: jc.quantile_threshold(scores, alpha, where=others))(
        ~np.eye(M + 1, dtype=bool)
    )


def absolute(pred, y, scale=None):
    q = threshold(regression.absolute_score(pred, y, scale=scale))
    return inside(regression.absolute_interval(pred, q, scale=scale), y)


def cqr(pred, y, **scales):
    q = threshold(regression.cqr_score(pred - 0.1, pred + 0.3, y, **scales))
    return inside(regression.cqr_interval(pred - 0.1, pred + 0.3, q, **scales), y)


def asymmetric(pred, y):
    q = [threshold(s, 0.1) for s in regression.asymmetric_scores(pred, pred, y)]
    return inside(regression.asymmetric_interval(pred, pred, *q), y)


def joint(pred, y):
    pred, y = np.c_[pred, -pred], np.c_[y, -y]
    q = threshold(regression.joint_score(pred, y))
    return inside(regression.absolute_interval(pred, q[:, None]), y).all(axis=1)


def cv_plus(pred, y, residuals=regression.absolute_score):
    """With one fold, CV+ is split conformal."""
    scores, folds = np.asarray(residuals(pred, y)), np.zeros(M, int)
    ends = [
        regression.cv_plus(np.delete(scores, i), pred[None, i, None], 0.2, folds=folds) for i in range(M + 1)
    ]
    return inside(np.concatenate(ends, axis=1), y)


SCALE = np.linspace(0.3, 2.9, M + 1)
METHODS = {
    "absolute": absolute,
    "device predictions": lambda pred, y: absolute(jnp.asarray(pred, "f4"), y),
    "scaled": lambda pred, y: absolute(pred, y, SCALE),
    "cqr": cqr,
    "scaled cqr": lambda pred, y: cqr(pred, y, lower_scale=SCALE, upper_scale=SCALE[::-1]),
    "asymmetric": asymmetric,
    "joint": joint,
    "cv_plus": cv_plus,
    "cv_plus of NumPy's residuals": lambda pred, y: cv_plus(pred, y, lambda pred, y: abs(y - pred)),
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_holding_out_each_example_covers_at_least_k_real_targets(rng, method):
    for _ in range(5):
        for pred, y in reference.awkward_targets(rng, M + 1):
            assert method(pred, y).sum() >= reference.rank(M, 0.2)


def test_intervals_are_no_wider_than_rounding_needs_and_the_metrics_count_in_float64(rng):
    for pred, y in reference.awkward_targets(rng, 4000):
        q = jc.quantile_threshold(regression.absolute_score(pred, y), 0.1, method="select")
        interval, step = regression.absolute_interval(pred, q), np.spacing(np.float32(abs(y).max() + 1e-30))
        assert inside(interval, y).mean() >= 0.9
        assert q <= reference.threshold(abs(y - pred), 0.1) + 3 * step
        for ends in (interval, np.asarray(interval, float), (pred - 1e-7, pred + 2.0)):
            assert_array_equal(metrics.covered(tuple(ends), y), inside(ends, y))
            assert metrics.coverage(tuple(ends), y) == np.float32(inside(ends, y).mean())


def test_scores_computed_in_numpy_still_cover_timestamps(rng):
    pred = 1.7e9 + 1000 * rng.normal(size=999)
    y = pred + 10 * rng.normal(size=999)
    assert (
        inside(regression.absolute_interval(pred, jc.quantile_threshold(abs(y - pred), 0.1)), y).mean() >= 0.9
    )


def test_metrics_of_timestamps():
    ends, y = ([1.7e9], [1.7e9 + 1]), [1.7e9 + 30]
    assert metrics.coverage(ends, y) == 0
    assert metrics.coverage(tuple(jnp.asarray(ends)), y) == 0
    assert metrics.coverage(([1.7e9 + 1], [1.7e9 + 9]), jnp.asarray(y)) == 0
    assert metrics.interval_width(ends) == 1
    assert metrics.interval_score(ends, y, 0.5) == 1 + 4 * 29


def test_traced_whole_targets_past_float32s_range():
    y = jnp.array([2**24 + 1])
    assert jax.jit(regression.absolute_score)(jnp.float32([2**24]), y) == 2


def test_float32_predictions_with_float64_targets():
    with jax.enable_x64(True):
        pred = np.float32([1, 2, 3])
        q = jc.quantile_threshold(regression.absolute_score(pred, np.array([2.0, 4, 6])), 0.25)
        reference.assert_just_wider(regression.absolute_interval(pred[:1], q), [[-2], [4]])


def test_cv_plus_holds_its_float64_ends(rng):
    residuals, preds = 100 * rng.random(M), 1.7e9 + 300 * rng.normal(size=(M, 50))
    exact = [[sign * reference.threshold(sign * c + residuals, 0.2) for c in preds.T] for sign in (-1, 1)]
    interval = regression.cv_plus(residuals, preds, 0.2)
    assert inside(interval, np.array(exact)).all()
    assert_allclose(np.asarray(interval, float), exact, rtol=0, atol=2 * 128)
