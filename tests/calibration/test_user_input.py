"""Input as users bring it gives the clean result, or an error with a remedy."""

import pickle
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from reference import classifier
from scipy import sparse

import jaxconf as jc
from jaxconf import rules
from jaxconf.regression import CQR, Joint, Residual

PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)
SPLITS = {"num_calibration": 40, "num_splits": 4}


def test_weights_past_int32_keep_their_order():
    weights, options = np.array([1, 1, 1, 1, 5]) * 10**9, {"score": Residual(), "rule": rules.Weighted()}
    calibrator = jc.Calibrator(5, **options).update(np.zeros(5), np.arange(1, 6), features=weights)
    assert calibrator.calibrate(0.3).predict([0.0], features=np.array([10**9])).upper.round(3) == 5


def test_integers_past_int32_inside_a_rule():
    scores, rule = np.arange(1.0, 7)[:, None].repeat(2, axis=1), rules.LabelShift(np.array([1, 5]) * 10**9)
    assert jc.calibrate(scores, np.repeat([0, 1], 3), 0.45, score=None, rule=rule).threshold.tolist() == [
        5,
        5,
    ]


def test_a_first_batch_of_float32_rounds_no_later_one():
    with jax.enable_x64(True):
        calibrator = jc.Calibrator(10, score=Residual()).update(np.zeros(1, "f4"), np.zeros(1, "f4"))
        assert calibrator.update(np.zeros(9, "f4"), np.full(9, 0.7)).calibrate(0.1).threshold >= 0.7


@pytest.mark.parametrize(
    "frame", [partial(pd.DataFrame, columns=list("abc")), partial(pl.DataFrame, schema=list("abc"))]
)
def test_columns_in_another_order_are_refused(frame):
    probs = frame(PROBS)
    moved, calibration = probs[list("bac")], jc.calibrate(probs, LABELS, 0.1)
    for call in (
        lambda: calibration.predict(moved),
        lambda: pickle.loads(pickle.dumps(calibration)).predict_labels(moved, max_size=2),
        lambda: jc.Calibrator(200).update(probs, LABELS).update(moved, LABELS),
        lambda: jc.Calibrator(99).update(PROBS[:0], []).update(probs, LABELS).calibrate(0.1).predict(moved),
        lambda: jc.calibrate(probs, frame(np.eye(3)[LABELS])[list("bac")], 0.1),
        lambda: jc.calibrate(probs, moved, 0.1, score=Joint()),
        lambda: jc.calibrate((probs, moved), PROBS, 0.1, score=Joint(CQR())),
    ):
        with pytest.raises(ValueError, match=r"columns \['b', 'a', 'c'\].*frame\[\['a', 'b', 'c'\]\]"):
            call()
    for other_names in (PROBS, pd.DataFrame(PROBS, columns=list("xyz"))):
        assert_array_equal(calibration.predict(other_names), calibration.predict(probs))


def test_a_box_is_predicted_for_examples_on_any_axes():
    calibration = jc.calibrate(PROBS[:, :2], PROBS[:, 1:], 0.1, score=Joint())
    upper = np.asarray(calibration.predict(PROBS[:, :2]).upper)
    assert_array_equal(calibration.predict(PROBS[0, :2]).upper, upper[0])
    assert_array_equal(calibration.predict(PROBS[:, :2].reshape(6, 10, 2)).upper, upper.reshape(6, 10, 2))


def test_columns_of_vectors_are_matrices():
    expected = jc.calibrate(PROBS, LABELS, 0.1).threshold
    for column in (
        pd.Series(list(PROBS)),
        pd.Series(PROBS.tolist()),
        pl.Series(PROBS.tolist()),
        pl.Series(PROBS),
    ):
        assert jc.calibrate(column, LABELS, 0.1).threshold == expected


def vmapped():
    def one(weights):
        return jc.calibrate(PROBS, LABELS, 0.1, rule=rules.Weighted(), features=weights)

    return jax.vmap(one)(PROBS.T)


CUSTOMERS = LABELS + 10**9
REFUSED = {
    "8 GB of memory": lambda: jc.Calibrator(2_000_000_000),
    "would be reported.*jaxconf.encode": lambda: jc.compare(
        jax.random.key(0), {"x": jc.Method(PROBS)}, LABELS, 0.1, groups=CUSTOMERS, **SPLITS
    ),
    "past the limit.*jaxconf.encode": lambda: jc.group_thresholds(
        LABELS, CUSTOMERS, 0.1, num_groups=10**9 + 3
    ),
    "must lie in 0..2.*jaxconf.encode": lambda: jc.calibrate(
        PROBS, LABELS, 0.1, rule=rules.ByGroup(3), features=CUSTOMERS
    ),
    "score.outputs. contains NaN": lambda: jc.calibrate(
        np.where(np.eye(3)[LABELS], PROBS, np.nan), LABELS, 0.1, score=None
    ),
    "toarray": lambda: jc.calibrate(PROBS, sparse.csr_array(np.eye(3)[LABELS]), 0.1),
    "different lengths": lambda: jc.calibrate(pd.Series([[1.0], [0.5, 0.5]]), [0, 0], 0.1),
    "jax.nn.sigmoid": lambda: jc.calibrate(np.log(PROBS), PROBS > 0.3, 0.1),
    r"saw 2.*stack \[1 - p, p\]": lambda: jc.calibrate(PROBS[:, :2], LABELS % 2, 0.1).predict(PROBS[:, 0]),
    r"labels must.*stack \[1 - p, p\]": lambda: jc.scores.at_labels(PROBS[:, 0], LABELS % 2),
    "Use it under vmap": lambda: vmapped().predict(PROBS, features=PROBS[:, 0]),
}


@pytest.mark.parametrize(("message", "call"), REFUSED.items(), ids=REFUSED)
def test_errors_name_the_remedy(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
