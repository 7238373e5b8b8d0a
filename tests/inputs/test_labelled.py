"""Input with labels of its own is matched by position, and refused where the labels contradict that."""

import inspect
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from public import public_objects

import jaxconf as jc
from jaxconf import metrics, online, regression, rules

KEY = jax.random.key(0)
N = 12
INDEX = pd.Index(np.arange(N) * 7 + 100)
NUMBER = pd.Series(np.linspace(0.1, 0.9, N, dtype="f4"), INDEX)
CLASS = pd.Series(np.arange(N) % 2, INDEX)
FLAG = pd.Series(np.arange(N) % 5 > 0, INDEX)
TABLE = pd.DataFrame({"a": NUMBER, "b": 1 - NUMBER})
FLAGS = TABLE > 0.3
LOSSES = pd.DataFrame({"a": NUMBER, "b": 0 * NUMBER})
ENDS = NUMBER - 1, NUMBER + 1
ROWS = np.ones((3, 2), "f4")

# For each public name: the arguments that hold the same examples, and the others.
CALLS = {}


def case(names, matched, **others):
    for name in names.split():
        CALLS.setdefault(name, []).append((matched, others))


def masked(**matched):
    return matched | {"where": FLAG}


case("quantile_threshold", masked(scores=NUMBER), alpha=0.3)
case("pac_threshold", masked(scores=NUMBER), alpha=0.3, delta=0.1)
case("sharded_threshold", masked(scores=NUMBER), alpha=0.3, mesh=None)
case("smooth.quantile_threshold", masked(scores=NUMBER), alpha=0.3, temperature=1)
case("pvalues outliers.evalues", masked(cal=NUMBER), test_scores=[1])
case("randomized_pvalues", masked(cal=NUMBER), key=KEY, test_scores=[1])
case("group_thresholds", masked(scores=NUMBER, groups=CLASS), alpha=0.3, num_groups=2)
case("set_mask", {"test_scores": NUMBER, "q": NUMBER})
case("smooth.set_mask", {"test_scores": NUMBER, "q": NUMBER}, temperature=1)
case("encode", masked(values=CLASS), classes=[0, 1])
case("bin_edges", masked(values=NUMBER), num_bins=2)
case("assign_bins", masked(values=NUMBER), edges=[0.5])
case("effective_sample_size", masked(weights=NUMBER))
case("weighted_threshold", masked(scores=NUMBER, weights=NUMBER), alpha=0.3, test_weights=1)
case("weighted_pvalues", masked(cal=NUMBER, weights=NUMBER), test_scores=1, test_weights=1)
case("weighted_pvalues", {"test_scores": NUMBER, "test_weights": NUMBER}, cal=[1], weights=[1])
case("label_shift_weights", masked(cal_pred=CLASS, cal_labels=CLASS), test_pred=[0], num_labels=2)
case("cross_pvalues", masked(cal=NUMBER, folds=CLASS), test_scores=[ROWS, ROWS])
case("cross_fit", {"x": TABLE, "y": NUMBER}, fit_and_predict=max, test_x=ROWS, num_folds=2)
case("conditional_threshold", masked(scores=NUMBER, features=TABLE), alpha=0.3, test_features=ROWS)
case(
    "localized_threshold",
    masked(scores=NUMBER, features=TABLE),
    key=KEY,
    alpha=0.3,
    test_features=ROWS,
    bandwidth=1,
)
case(
    "clustered_thresholds",
    masked(scores=NUMBER, labels=CLASS),
    key=KEY,
    alpha=0.3,
    num_labels=2,
    num_clusters=1,
)
case("scores.at_labels", masked(scores=TABLE, labels=CLASS))
case("smooth.conformal_training_loss", masked(scores=TABLE, labels=CLASS), alpha=0.3, temperature=1)

case("calibrate", masked(outputs=TABLE, labels=CLASS, features=CLASS), alpha=0.3, rule=rules.ByGroup(2))
case("calibrate", masked(outputs=ENDS, labels=NUMBER), alpha=0.3, score=regression.CQR())
case(
    "Calibrator.update",
    masked(outputs=TABLE, labels=CLASS, features=CLASS),
    self=jc.Calibrator(N, rule=rules.ByGroup(2)),
)
case(
    "coverage_study", {"scores": TABLE, "labels": CLASS}, key=KEY, alpha=0.3, num_calibration=6, num_splits=1
)
case(
    "compare",
    masked(methods={"a": jc.Method(TABLE)}, labels=CLASS, groups=CLASS, test_weights=NUMBER),
    key=KEY,
    alpha=0.3,
    num_calibration=6,
    num_splits=1,
)

case("choose", masked(methods={"a": jc.Method(TABLE)}, labels=CLASS), key=KEY, alpha=0.5)

case("metrics.coverage metrics.miss_rate", masked(sets=FLAGS, labels=CLASS))
case("metrics.class_coverage metrics.size_stratified_coverage", masked(sets=FLAGS, labels=CLASS))
case("metrics.class_coverage_gap", masked(sets=FLAGS, labels=CLASS), alpha=0.3)
case("metrics.group_coverage", masked(sets=FLAGS, labels=CLASS, groups=CLASS), num_groups=2)
case("metrics.set_size metrics.empty_rate metrics.singleton_rate", masked(sets=FLAGS))
case("metrics.covered", masked(prediction=ENDS, labels=NUMBER))
case("metrics.size", masked(prediction=ENDS))
case("metrics.evaluate", masked(prediction=ENDS, labels=NUMBER, groups={"a": FLAG}, weights=NUMBER))
case("metrics.interval_width", masked(interval=ENDS))
case("metrics.interval_score", masked(interval=ENDS, y=NUMBER), alpha=0.3)
case("metrics.discoveries", masked(rejected=FLAG, non_null=FLAG))
case("diagnostics.coverage_gap", masked(covered=FLAG, groups=CLASS), alpha=0.3)
case("diagnostics.excess_risk", masked(covered=FLAG, predicted=NUMBER), alpha=0.3)
case("diagnostics.worst_slab", masked(covered=FLAG, features=TABLE), key=KEY)
case("diagnostics.report", masked(prediction=FLAGS, labels=CLASS, groups=CLASS), alpha=0.3, num_calibration=9)
case("plot.intervals", {"interval": ENDS, "y": NUMBER, "x": NUMBER})
case("plot.rolling_coverage", masked(miscovered=FLAG), alpha=0.3, window=2)

case("online.aci", masked(stream=NUMBER), cal=[1], alpha=0.3, step_size=0.1)
case("online.dtaci online.rolling_window", masked(stream=NUMBER), cal=[1], alpha=0.3)
case("online.quantile_tracking", masked(stream=NUMBER), alpha=0.3, step_size=0.1)
case("online.scale_free", masked(stream=NUMBER), alpha=0.3, scale=1)
case("online.pid", masked(stream=NUMBER, forecast=NUMBER), alpha=0.3, step_size=1, gain=1, saturation=1)
case("online.run", masked(stream=NUMBER, issued=NUMBER), state=online.scale_free_init(0.3, scale=1))
case("monitor.cusum monitor.power_mixture monitor.simple_jumper", masked(p=NUMBER))
case("monitor.online_pvalues", masked(stream=NUMBER), key=KEY)

case("outliers.benjamini_hochberg", masked(p=NUMBER), alpha=0.3)
case("outliers.storey", masked(p=NUMBER), alpha=0.3, num_calibration=9)
case("outliers.e_benjamini_hochberg", masked(e=NUMBER), alpha=0.3)
case("outliers.threshold_evalues", masked(cal=NUMBER), test_scores=[1], alpha=0.3)
case("outliers.select", masked(cal_pred=NUMBER, cal_y=NUMBER), test_pred=[1], alpha=0.3, cutoff=0)
case("predictive.cdf predictive.crps", masked(residuals=NUMBER), pred=0, y=0)
case("predictive.cdf predictive.crps", {"pred": NUMBER, "y": NUMBER, "scale": NUMBER}, residuals=[1])
case("predictive.quantiles", masked(residuals=NUMBER), pred=0, levels=0.5)
case("predictive.quantiles", {"pred": NUMBER, "scale": NUMBER}, residuals=[1], levels=0.5)
case("predictive.venn_abers predictive.probabilities", masked(scores=NUMBER, labels=CLASS), test_scores=[1])
case("full.ridge_interval", masked(x=TABLE, y=NUMBER), test_x=ROWS, alpha=0.3, penalty=1)
case("full.pvalues", {"x": TABLE, "y": NUMBER}, fit_and_score=max, test_x=ROWS, candidates=[1])

BAND = {"lower": NUMBER, "upper": NUMBER, "lower_scale": NUMBER, "upper_scale": NUMBER}
case("regression.absolute_score", masked(pred=NUMBER, y=NUMBER, scale=NUMBER))
case("regression.joint_score", masked(pred=TABLE, y=TABLE, scale=TABLE))
case("regression.absolute_interval", {"pred": NUMBER, "q": NUMBER, "scale": NUMBER})
case("regression.cqr_score regression.asymmetric_scores", masked(**BAND, y=NUMBER))
case("regression.cqr_interval", BAND | {"q": NUMBER})
case("regression.asymmetric_interval", BAND | {"q_lower": NUMBER, "q_upper": NUMBER})
case("regression.cv_plus", masked(residuals=NUMBER, folds=CLASS), test_preds=ROWS, alpha=0.3)
case(
    "regression.jackknife_after_bootstrap",
    masked(y=NUMBER),
    preds=np.ones((3, N)),
    test_preds=ROWS,
    alpha=0.3,
    in_bag=np.eye(3, N, dtype=bool),
)
case("regression.Residual.score", {"outputs": NUMBER, "y": NUMBER}, self=regression.Residual())
case("regression.CQR.score", {"outputs": ENDS, "y": NUMBER}, self=regression.CQR())
case("regression.Samples.score", {"outputs": TABLE, "y": NUMBER}, self=regression.Samples())
case("regression.Joint.score", masked(outputs=TABLE, y=TABLE), self=regression.Joint(regression.Residual()))
case(
    "regression.PerOutput.score",
    masked(outputs=TABLE, y=TABLE),
    self=regression.PerOutput(regression.Residual()),
)
case(
    "regression.Mahalanobis.score", masked(outputs=(TABLE, np.eye(2)), y=TABLE), self=regression.Mahalanobis()
)

case("risk.crc", masked(losses=LOSSES), lambdas=[0, 1], alpha=0.3)
case("risk.rcps", masked(losses=LOSSES), lambdas=[0, 1], alpha=0.3, delta=0.1)
case("risk.ltt", masked(losses=LOSSES), alpha=0.3, delta=0.1)
case("risk.hoeffding_bentkus", masked(losses=LOSSES), alpha=0.3)
case("risk.false_negative_rate", masked(probs=TABLE, targets=FLAGS), lambdas=[0, 1])
case("risk.selective", masked(confidence=NUMBER, wrong=FLAG), cutoffs=[0.5], alpha=0.3, delta=0.1)
case("risk.claim_scores", {"confidence": TABLE, "wrong": FLAGS, "where": FLAGS})
case("risk.keep_claims", {"confidence": TABLE, "q": NUMBER, "where": FLAGS})

PUBLIC = {name.removeprefix("jaxconf."): item for name, item in public_objects()}


def test_the_table_has_every_function_that_takes_a_mask():
    functions = {name: item for name, item in PUBLIC.items() if inspect.isfunction(item)}
    with_mask = {name for name, item in functions.items() if "where" in inspect.signature(item).parameters}
    one_step = {"online.update", "monitor.coverage_update"}  # these are checked where online.run is
    assert with_mask - one_step - set(CALLS) == set()


def backwards(x):
    if isinstance(x, jc.Method):
        return jc.Method(backwards(x.outputs))
    return x if isinstance(x, np.ndarray) else x.iloc[::-1]


@pytest.mark.parametrize("name", CALLS)
def test_any_one_argument_in_another_order_is_refused(name):
    for matched, others in CALLS[name]:
        for argument, value in matched.items():
            reordered = jax.tree.map(backwards, value, is_leaf=lambda x: isinstance(x, jc.Method))
            with pytest.raises(ValueError, match="same index in different orders"):
                PUBLIC[name](**(matched | {argument: reordered}), **others)


def test_the_remedies_work_and_unrelated_indexes_are_left_alone():
    expected = metrics.covered(FLAGS.to_numpy(), CLASS.to_numpy())
    shuffled = CLASS.iloc[::-1]
    with pytest.raises(ValueError, match=r"labels.loc\[sets.index\]"):
        metrics.covered(FLAGS, shuffled)
    assert_array_equal(metrics.covered(FLAGS, shuffled.loc[FLAGS.index]), expected)
    # Predictions with a fresh index, a shift in time, and an index that repeats.
    for index, other in [(range(N), np.arange(N)[::-1] * 2), (range(N), range(1, N + 1)), ([0, 1] * 6,) * 2]:
        assert_array_equal(metrics.covered(FLAGS.set_axis(index), CLASS.set_axis(other)), expected)


TABLES = {
    "pandas": pd.DataFrame,
    "polars": pl.DataFrame,
    "pyarrow": pa.table,
    "xarray": lambda columns: xr.DataArray(
        np.stack(list(columns.values()), axis=1), dims=("example", "output"), coords={"output": list(columns)}
    ),
}


def as_table(kind, frame):
    return kind({name: column.to_numpy() for name, column in frame.items()})


@pytest.mark.parametrize("kind", TABLES.values(), ids=TABLES)
def test_every_kind_of_table_works_and_reordered_columns_are_refused(kind):
    table = partial(as_table, kind)
    swapped = ["b", "a"]
    labels = CLASS.to_numpy()
    calibration = jc.calibrate(table(TABLE), labels, 0.3)
    expected = jc.calibrate(TABLE.to_numpy(), labels, 0.3).predict(TABLE.to_numpy())
    assert_array_equal(calibration.predict(table(TABLE)), expected)
    box = table(TABLE), table(TABLE + 1)
    assert metrics.evaluate(box, table(TABLE), where=table(FLAGS))["coverage"] == 1

    joint = {"score": regression.Joint(regression.Residual())}
    for call in (
        lambda: calibration.predict(table(TABLE[swapped])),
        lambda: jc.calibrate(table(TABLE), table(TABLE[swapped]), 0.3, **joint),
        lambda: jc.calibrate(table(TABLE), table(TABLE), 0.3, where=table(FLAGS[swapped]), **joint),
        lambda: metrics.evaluate(box, table(TABLE[swapped])),
        lambda: metrics.evaluate(box, table(TABLE), where=table(FLAGS[swapped])),
        lambda: metrics.evaluate((box[0], table(TABLE[swapped])), TABLE.to_numpy()),
        lambda: metrics.coverage(table(FLAGS), FLAGS[swapped]),
        lambda: jc.full.ridge_interval(table(TABLE), labels, table(TABLE[swapped]), 0.3, penalty=1),
        lambda: jc.full.ridge_interval(table(TABLE), labels, ROWS, 0.3, penalty=pd.Series({"b": 1, "a": 2})),
    ):
        with pytest.raises(ValueError, match=r"frame\[\['a', 'b'\]\]|reindex_like"):
            call()


def test_columns_that_are_only_numbered_name_nothing():
    by_horizon = FLAGS.set_axis([1, 2], axis=1)
    assert metrics.coverage(pd.DataFrame(FLAGS.to_numpy()), by_horizon) == 1
    with pytest.raises(ValueError, match="has the columns"):
        metrics.coverage(pd.DataFrame(FLAGS.to_numpy()), FLAGS.set_axis([1, 0], axis=1))


def test_transposed_axes_and_reordered_coordinates_are_refused():
    masks = xr.DataArray(np.tri(3, dtype=bool)[None], dims=("image", "y", "x"), coords={"y": [5, 6, 7]})
    assert metrics.coverage(masks, masks) == 1
    with pytest.raises(ValueError, match=r"dimensions.*transpose"):
        metrics.coverage(masks, masks.transpose("image", "x", "y"))
    with pytest.raises(ValueError, match=r"dimensions.*transpose"):
        jc.calibrate(0.9 * masks, masks.transpose("image", "x", "y"), 0.3, rule=rules.MissRate())
    flipped = masks.isel(y=[2, 1, 0])
    with pytest.raises(ValueError, match="coordinate 'y' in different orders"):
        metrics.coverage(masks, flipped)
    assert metrics.coverage(masks, flipped.reindex_like(masks)) == 1
    with pytest.raises(ValueError, match="Transpose"):
        metrics.coverage(FLAGS[:2], FLAGS[:2].T)


def test_a_weight_for_each_class_must_be_in_their_order():
    weights = pd.Series({1: 0.75, 0: 2.0})
    with pytest.raises(ValueError, match="index runs 1, 0"):
        rules.LabelShift(weights)
    scores = np.float32([9, 10, *range(1, 9)])[:, None].repeat(2, axis=1)
    rule = rules.LabelShift(weights.sort_index())
    assert_array_equal(jc.calibrate(scores, [0, 0] + [1] * 8, 0.3, score=None, rule=rule).threshold, [10, 9])


@pytest.mark.thorough
def test_the_library_imports_none_of_them():
    code = "import sys, jaxconf; print({'pandas', 'polars', 'pyarrow', 'xarray'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == "set()"
