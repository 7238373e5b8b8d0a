"""Input as users bring it: the same result as clean input, or an error that names the cause."""

from datetime import date
from decimal import Decimal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import jaxconf as jc
from jaxconf import metrics, online, regression, risk, scores, smooth, theory

nan = np.nan
KEY = jax.random.key(0)
S = np.arange(1.0, 5, dtype="f4")
P = np.float32([[0.75, 0.25], [0.5, 0.5], [0.25, 0.75], [1, 0]])
Y = np.array([0, 1, 1, 0])
LOSSES = np.float32([[1, 0], [1, 0]])
SPLITS = {"num_calibration": 2, "num_splits": 3}
HUGE = np.broadcast_to(np.float32(0), (2**31,))

BAD_VALUES = [
    (lambda: jc.quantile_threshold(S, 0), "alpha must lie strictly between 0 and 1, got 0"),
    (lambda: jc.quantile_threshold(S, [0.1, 90]), "got 90"),
    (lambda: jc.quantile_threshold(S, nan), "alpha"),
    (lambda: jc.quantile_threshold([*range(1, 8), nan, nan], 0.1), "scores contains NaN"),
    (lambda: jc.quantile_threshold(jnp.array([1, -nan], jnp.bfloat16), 0.1), "scores contains NaN"),
    (lambda: jc.quantile_threshold(jnp.array([1, nan]), 0.1, where=[False, True]), "scores contains NaN"),
    (lambda: jc.quantile_threshold(S[:, None], 0.1), r"1-D, got shape \(4, 1\).*vmap"),
    (lambda: jc.quantile_threshold(S, 0.1, where=[True]), "where must have shape"),
    (lambda: jc.quantile_threshold(S, 0.1, method="sort"), "method must be one of"),
    (lambda: jc.quantile_threshold(HUGE, 0.1), "past the limit"),
    (lambda: jc.pvalues(HUGE, 0.1), "past the limit"),
    (lambda: jc.conformal_rank(2**31 - 1, 0.1), "past the limit"),
    (lambda: jc.conformal_rank(-1, 0.1), "non-negative"),
    (lambda: jc.set_mask(np.ones((5, 3)), np.ones(3)), "ambiguous"),
    (lambda: jc.set_mask(np.ones(5), np.ones(3)), "does not broadcast"),
    (lambda: jc.pvalues([nan], S), "cal contains NaN"),
    (lambda: jc.pvalues(S, [nan]), "test_scores contains NaN"),
    (lambda: jc.randomized_pvalues(jax.random.split(KEY), S, S), "single key"),
    (lambda: jc.pac_threshold(S, 0.1, delta=1), "delta must lie"),
    (lambda: jc.group_thresholds(S, Y + 1, 0.1, num_groups=2), "groups must lie in 0..1"),
    (lambda: jc.calibrate(P, Y + 1, 0.1), "1-based"),
    (lambda: jc.calibrate(P, 2 * Y - 1, 0.1), "labels must lie in 0..1, got -1"),
    (lambda: jc.calibrate(P, Y + 2**32, 0.1), "labels must lie"),
    (lambda: jc.calibrate(P, 0.9 * np.eye(2)[Y], 0.1), "labels must be boolean or 0/1"),
    (lambda: jc.calibrate(P, Y[:3], 0.1), r"labels must have shape \(4,\)"),
    (lambda: jc.calibrate(4 * P - 2, Y, 0.1), "look like logits"),
    (lambda: jc.calibrate(P[:, 0], Y, 0.1), "binary classifier"),
    (lambda: jc.calibrate(P, Y, 0.1, score=lambda p: p[:, 0]), "score must map"),
    (lambda: jc.calibrate(P, Y, 0.1, score=partial(scores.aps, key=KEY)), "key bound"),
    (lambda: jc.calibrate(P, Y, 0.1, score=scores.aps, key=KEY).predict(P), "made with a key"),
    (lambda: jc.calibrate(P, Y, 0.1, score=scores.aps).predict(P, key=KEY), "made without a key"),
    (lambda: jc.calibrate(P, Y, 0.1).predict(P.T), "calibration saw 2"),
    (lambda: scores.nll([[-np.inf, -np.inf]]), "-inf logits"),
    (lambda: scores.raps(P, penalty=-1, k_reg=1), "penalty must be non-negative"),
    (lambda: jc.random_splits(KEY, 3, num_calibration=4, num_splits=1), "num_calibration must lie in 0..3"),
    (lambda: jc.coverage_study(KEY, P, Y, 0.1, num_calibration=4, num_splits=1), "num_calibration"),
    (lambda: jc.coverage_study(KEY, S, Y, 0.1, **SPLITS), r"shape \(n, K\)"),
    (lambda: jc.coverage_study(KEY, P * nan, Y, 0.1, **SPLITS), "contains NaN"),
    (lambda: jc.coverage_study(KEY, HUGE.reshape(-1, 64), Y, 0.1, **SPLITS), "past the limit"),
    (lambda: jc.simulate(KEY, jax.random.uniform, num_trials=0), "num_trials"),
    (lambda: jc.weighted_threshold(S, 0.1, weights=S - 2, test_weights=1), "weights must be non-negative"),
    (lambda: jc.weighted_threshold(S, 0.1, weights=S * nan, test_weights=1), "weights contains NaN"),
    (lambda: jc.weighted_threshold(S, 0.1, weights=0 * S, test_weights=1), "all zero"),
    (lambda: jc.calibrate(P, Y + 0.5, 0.1), "whole numbers"),
    (lambda: jc.calibrate(P, -100 * Y, 0.1), "got -100.*where="),
    (lambda: metrics.coverage(P > 0.5, 255 * Y.astype("u1")), "got 255.*where="),
    (lambda: jc.quantile_threshold([1, None], 0.1), "missing values.*where="),
    (lambda: jc.quantile_threshold(np.array([1, "NaT"], "m8[s]"), 0.1), "missing values"),
    (lambda: regression.absolute_score(S, S * nan), "repair those examples, or drop them"),
    (lambda: jc.group_thresholds(S, P > 0.2, 0.1, num_groups=2), "overlap, use conditional_threshold"),
    (lambda: jc.pvalue_mask([-3, 5], 0.1), r"p must lie in \[0, 1\], got -3"),
    (lambda: metrics.coverage((P, P), S), "coverage, or to covered"),
    (lambda: metrics.class_coverage(P > 0.5, np.eye(2)[Y]), "one-hot"),
    (lambda: risk.ltt(np.zeros((2, 3, 4)), 0.1, delta=0.1), "need a where="),
    (lambda: jc.weighted_threshold(S, 0.1, weights=S[:2], test_weights=1), "lengths must match"),
    (lambda: jc.weighted_threshold(S, 0.1, weights=S, test_weights=-1), "test_weights must be non-negative"),
    (lambda: regression.absolute_score(S, S, scale=-1), "scale must be positive"),
    (lambda: regression.absolute_interval(S, 1.0, scale=S - 1), "scale must be positive"),
    (lambda: regression.absolute_score(S[:, None], S), "must match"),
    (lambda: regression.cv_plus(S, P.T, 0.1, folds=Y + 1), "folds must lie in 0..1"),
    (lambda: regression.cv_plus(S, P.T, 0.1), "with folds="),
    (lambda: regression.cv_plus(-S, P, 0.1), "absolute residuals"),
    (lambda: risk.crc(2 * LOSSES, [0, 1], 0.1), "at most max_loss"),
    (lambda: risk.crc(1 - LOSSES, [0, 1], 0.1), "must not grow with lambda: a larger lambda"),
    (lambda: risk.rcps(jnp.asarray(1 - LOSSES), [0, 1], 0.1, delta=0.1), "must not grow"),
    (lambda: risk.crc(LOSSES, [1, 0], 0.1), "increasing order"),
    (lambda: risk.crc(LOSSES, [0, 1, 2], 0.1), "has 2 columns"),
    (lambda: risk.ltt(-LOSSES, 0.1, delta=0.1), r"losses must lie in \[0, 1\]"),
    (lambda: risk.false_negative_rate(P, 255 * (P > 0.5), [0, 1]), "boolean or 0/1"),
    (lambda: online.aci(S, [nan], 0.1, step_size=0.1), "stream contains NaN"),
    (lambda: online.aci(S, S, 0.1, step_size=0), "step_size must be positive"),
    (lambda: online.quantile_tracking(S, 0.1, step_size=1, initial=np.inf), "initial must be finite"),
    (lambda: jc.outliers.benjamini_hochberg(S, 0.1), "p must lie"),
    (lambda: smooth.set_mask(S, 1.0, temperature=0), "temperature must be positive"),
    (lambda: metrics.coverage((S, S), S[:, None]), "ravel"),
    (lambda: theory.calibration_size(0.1, tolerance=1e-7, delta=0.1), "past the limit"),
    (lambda: online.rolling_window(S, S, 0.1, window=2 * 10**9, decay=0.99), "limit of 134,217,728"),
    (lambda: online.rolling_window_init(S, 0.1, window=2**40), "window is 1,099,511,627,776, past the limit"),
    (lambda: jc.calibrate(np.full((40, 3, 6, 7), 1 / 3), np.zeros((40, 6, 7), int), 0.1), "on axis 1"),
    (lambda: metrics.coverage(np.ones((40, 3, 6, 7), bool), np.zeros((40, 6, 7), int)), "moveaxis"),
    (lambda: online.quantile_tracking(S + 1e7, 0.1, step_size=0.1, initial=1e7), "Steps would round away"),
    (lambda: online.quantile_tracking_init(0.1, step_size=0.1, initial=1e7), "for a step to move"),
    (lambda: scores.lac([[0.5, 0.5], [1.0]]), "probs has rows or cells of different lengths"),
]

BAD_TYPES = [
    (lambda: jc.quantile_threshold(S, np.float16(0.1)), "too coarse"),
    (lambda: jc.quantile_threshold(S, 0.1, where=Y), "where must be boolean"),
    (lambda: jc.quantile_threshold(np.ma.masked_less(S, 2), 0.1), "masked array"),
    (lambda: jc.pvalues(Y.astype("m8[s]"), Y.astype("m8[ns]")), "one unit"),
    (lambda: regression.absolute_score(pd.Series(Y.astype("m8[ms]")), Y.astype("m8[s]")), "one unit"),
    (lambda: jc.conformal_rank(9.5, 0.1), "integer"),
    (lambda: jc.set_mask(S, jc.quantile_threshold(jnp.asarray(S, jnp.bfloat16), 0.5)), "q is bfloat16"),
    (lambda: jc.pvalues(S.astype("f2"), S), "cal is float16 and test_scores is float32"),
    (lambda: jc.randomized_pvalues(0, S, S), "jax.random.key"),
    (lambda: jc.calibrate(P, list("abba"), 0.1), "jaxconf.encode"),
    (lambda: jc.calibrate(P, Y, 0.1, key=KEY), "takes no key"),
    (lambda: jc.calibrate(P, Y, 0.1, score="aps"), "must be a function"),
    (lambda: jc.calibrate(P.astype("f2"), Y, 0.1).predict(P), "calibration saw float16"),
    (lambda: jc.coverage_study(KEY, P, Y, 0.1, num_calibration=0.5, num_splits=1), "Python integer"),
    (lambda: jc.simulate(KEY, jax.random.uniform, num_trials=1, mesh=jax.devices()), "jax.make_mesh"),
    (lambda: metrics.set_size(P), "sets must be boolean"),
    (lambda: jax.jit(theory.coverage_mean)(9, 0.1), "concrete"),
    (lambda: jc.calibrate(list(np.ma.masked_less(P, 0.3)), Y, 0.1), "holds a masked array"),
    (lambda: jc.set_mask([list(np.ma.masked_less(P, 0.3))], 1.0), "test_scores is or holds a masked"),
    (lambda: jc.pvalues(S, list(np.ma.masked_less(S, 2))), "mask would be lost"),
    (lambda: scores.lac(pd.Series(list(np.ma.masked_less(P, 0.3)))), "probs is or holds a masked"),
    (lambda: jc.calibrate({"logits": P}, Y, 0.1), r"dictionary with the keys \['logits'\]"),
    (lambda: jax.jit(scores.lac)({"probs": P}), "got a dictionary"),
    (lambda: metrics.coverage(jc.calibrate(P, Y, 0.4), Y), "got a Calibration.*predict"),
    (lambda: jc.set_mask(S, jc.calibrate(P, Y, 0.4)), "got a Calibration.*threshold"),
    (lambda: jc.quantile_threshold([1.0, Decimal("0.5")], 0.1), "Decimal objects.*dtype=float"),
    (lambda: jc.quantile_threshold(S, Decimal("0.1")), "alpha holds Decimal"),
    (lambda: jc.quantile_threshold(pl.Series([Decimal("0.5")]), 0.1), "scores holds Decimal"),
    (lambda: jc.quantile_threshold([date(2020, 1, 1)], 0.1), "got dates"),
    (lambda: jc.quantile_threshold(Y.astype("M8[s]"), 0.1), "Subtract an origin"),
    (lambda: jc.group_thresholds(S, pd.Series(["a", "b", None, "a"]), 0.1, num_groups=2), "text.*encode"),
    (lambda: jc.set_mask({1.0, 2.0}, 1.0), "got a set"),
]


@pytest.mark.parametrize(
    ("call", "message", "error"),
    [pytest.param(*case, ValueError, id=case[1]) for case in BAD_VALUES]
    + [pytest.param(*case, TypeError, id=case[1]) for case in BAD_TYPES],
)
def test_bad_input_is_refused(call, message, error):
    with pytest.raises(error, match=message):
        call()


def test_a_traced_step_that_would_round_away_gives_nan():
    first = jax.vmap(lambda step: online.quantile_tracking_init(0.1, step_size=step, initial=1e7).threshold)
    assert_array_equal(first(np.float32([0.1, 100])), [nan, 1e7])


def test_large_device_arrays_are_checked_too():
    big = jnp.ones(2**18).at[5].set(-nan)
    assert jc.quantile_threshold(big, 0.1, where=~jnp.isnan(big), method="select") == 1
    for call, message in [
        (lambda: jc.quantile_threshold(big, 0.1), "NaN"),
        (lambda: jax.jit(lambda alpha: jc.quantile_threshold(big, alpha))(0.1), "NaN"),
        (lambda: scores.at_labels(jnp.ones((2**18, 2)), jnp.full(2**18, 2, jnp.uint8)), "1-based"),
        (lambda: risk.crc(jnp.tile(1 - LOSSES, (2**16, 1)), [0, 1], 0.1), "must not grow"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_shapes_dtypes_and_closed_over_values_are_checked_under_jit():
    with pytest.raises(ValueError, match="1-D"):
        jax.jit(jc.quantile_threshold)(P, 0.1)
    with pytest.raises(TypeError, match="too coarse"):
        jax.jit(jc.quantile_threshold)(S, jnp.bfloat16(0.1))
    spoiled = jnp.array([1, nan])
    with pytest.raises(ValueError, match="NaN"):
        jax.jit(lambda alpha: jc.quantile_threshold(spoiled, alpha))(0.1)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.tolist(),
        lambda x: tuple(x.tolist()),
        lambda x: x.astype(int),
        lambda x: x.astype("u1"),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(object),
        lambda x: x[::-1].copy()[::-1],
        lambda x: pd.Series(x, index=[9, 3, 1, 0]),
        lambda x: pd.Series(x).astype("Int64"),
        lambda x: jnp.asarray(x, int),
    ],
)
def test_scores_in_any_container(convert, x64):
    q = jc.quantile_threshold(convert(S), 0.4, method="select")
    assert jc.set_mask(convert(S), q).tolist() == [True, True, True, False]
    assert_array_equal(np.float32(jc.pvalues(convert(S), convert(S))), np.float32([1, 0.8, 0.6, 0.4]))


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "uint16", "uint32", "int64", "uint64", "Int32", "category", "f4", "f8"]
)
def test_labels_of_any_integer_type(dtype, x64):
    labels = pd.Series(Y).astype(dtype)
    for given in (labels, jnp.asarray(np.asarray(labels))):
        calibration = jc.calibrate(pd.DataFrame(P).astype("Float64"), given, 0.4, where=pd.Series([True] * 4))
        assert calibration.threshold == 0.25


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series([0, 1, None, 0], dtype="Int64"),
        pd.Series([False, True, None, False], dtype="boolean"),
        pl.Series([0, 1, None, 0]),
        pl.Series([False, True, None, False]),
    ],
)
def test_a_masked_missing_label_is_a_dropped_row(labels):
    where = np.arange(4) != 2
    assert (
        jc.calibrate(P, labels, 0.3, where=where).threshold == jc.calibrate(P[where], Y[where], 0.3).threshold
    )
    assert metrics.coverage(P > 0.6, labels, where=where) == np.float32(2 / 3)
    with pytest.raises(ValueError, match="missing values"):
        jc.calibrate(P, labels, 0.3)


def test_a_masked_missing_duration_is_a_dropped_row():
    waits = np.array([3, "NaT", 1, 2], "m8[s]")
    assert jc.quantile_threshold(waits, 0.5, where=~np.isnat(waits)) == 2


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "philox2x32"])
def test_studies_use_the_splits_of_any_kind_of_key(impl):
    key, pool = jax.random.key(1, impl=impl), np.arange(40.0)[:, None]
    sizes = {"num_calibration": 9, "num_splits": 20}
    study = jc.coverage_study(key, pool, np.zeros(40, int), 0.1, batch_size=3, **sizes)
    masks = np.asarray(jc.random_splits(key, 40, **sizes))
    assert_array_equal(study.threshold, [np.flatnonzero(mask).max() for mask in masks])
    assert_array_equal(jc.random_splits(key, 40, num_calibration=9, num_splits=3), masks[:3])
    assert len(np.unique(masks, axis=0)) == 20


def test_narrow_labels_with_many_classes_and_rounded_probabilities():
    assert scores.at_labels(np.arange(300.0)[None], jnp.array([255], jnp.uint8)) == 255
    assert np.isfinite(scores.aps([1 + 1e-6, -1e-7])).all()


def test_float32_and_float64_differ_only_when_jax_keeps_them_apart(x64):
    if x64:
        with pytest.raises(TypeError, match="float64"):
            jc.pvalues(S, S.astype(float))
    else:
        assert_array_equal(jc.pvalues(S, S.astype(float)), jc.pvalues(S, S))


def test_features_whose_columns_moved_are_refused():
    frame, y = pd.DataFrame({"one": np.ones(4), "age": np.arange(4.0)}), np.arange(4.0)
    moved, options = (
        frame[["age", "one"]],
        {"score": jc.regression.Residual(), "rule": jc.rules.Conditional()},
    )
    for call in (
        lambda: jc.calibrate(y, y, 0.5, features=frame, **options).predict(y, features=moved),
        lambda: jc.Calibrator(9, **options).update(y, y, features=frame).update(y, y, features=moved),
        lambda: jc.conditional_threshold(y, 0.5, features=frame, test_features=moved),
        lambda: jc.localized_threshold(
            jax.random.key(0), y, 0.5, features=frame, test_features=moved, bandwidth=1
        ),
        lambda: jc.full.ridge_interval(frame, y, moved, 0.5, penalty=1.0),
        lambda: jc.full.pvalues(lambda x, y: y, frame, y, moved, y),
    ):
        with pytest.raises(ValueError, match=r"frame\[\['one', 'age'\]\]"):
            call()
