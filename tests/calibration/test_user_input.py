"""Input as users bring it gives the clean result, or an error with a remedy."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from reference import classifier
from scipy import sparse

import jaxconf as jc
from jaxconf import rules
from jaxconf.regression import CQR, Joint, PerOutput, Residual

PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)
LOGITS = np.log(PROBS)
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


@pytest.mark.parametrize("score", [Joint(), Joint(Residual()), PerOutput(Residual())], ids=repr)
def test_a_box_is_predicted_for_examples_on_any_axes(score):
    calibration = jc.calibrate(PROBS[:, :2], PROBS[:, 1:], 0.1, score=score)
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


def weighted_by_order(probs, *, weight):
    return 1 - probs * jnp.stack(list(weight.values()))[None]


@pytest.mark.parametrize(
    "bind", [lambda w: partial(weighted_by_order, weight=w), lambda w: partial(partial_in_order, w)]
)
def test_a_dictionary_of_options_keeps_its_order(bind):
    calibration = jc.calibrate(PROBS, LABELS, 0.1, score=bind({"dog": 1.0, "cat": 0.5, "bird": 0.1}))
    expected = jc.calibrate(1 - PROBS * np.float32([1, 0.5, 0.1]), LABELS, 0.1, score=None)
    for kept in (calibration, pickle.loads(pickle.dumps(calibration)), jax.jit(lambda c: c)(calibration)):
        assert_array_equal(kept.predict(PROBS), expected.predict(1 - PROBS * np.float32([1, 0.5, 0.1])))


def partial_in_order(weight, probs):
    return weighted_by_order(probs, weight=weight)


def test_a_list_of_strings_is_an_option():
    def score(probs, *, steps):
        return 1 - probs if "flip" in steps else probs

    start = jc.Calibrator(60, score=partial(score, steps=["clip", "flip"]))
    calibration = jax.jit(jc.Calibrator.update)(start, PROBS, LABELS).calibrate(0.1)
    assert calibration.threshold == jc.calibrate(PROBS, LABELS, 0.1).threshold


def test_a_subclass_of_pac_fits_each_tail_itself():
    class Doubled(rules.PAC):
        def fit(self, examples, alpha):
            return 2 * super().fit(examples, alpha)

    def thresholds(rule):
        score = Residual(two_tailed=True)
        return np.array(jc.calibrate(PROBS[:, 0], PROBS[:, 1], 0.4, score=score, rule=rule).threshold)

    assert_array_equal(thresholds(Doubled(0.2)), 2 * thresholds(rules.PAC(0.2)))


@pytest.mark.parametrize("score", [jc.scores.lac, jc.scores.aps])
@pytest.mark.parametrize("num_labels", [3, pytest.param(400, marks=pytest.mark.thorough)])
def test_lists_of_labels_can_be_nonempty(score, num_labels):
    probs, labels = classifier(np.random.default_rng(0), 60, num_labels, sharpness=4)
    calibration = jc.calibrate(probs, labels, 0.7, score=score)
    is_empty = np.asarray(calibration.predict_labels(probs, max_size=2).size) == 0
    top = calibration.predict_labels(probs, max_size=2, nonempty=True)
    assert is_empty.any()
    assert_array_equal(top.size, calibration.predict(probs, nonempty=True).sum(axis=1))
    assert_array_equal(top.labels[is_empty], np.c_[probs.argmax(axis=1), np.full(60, -1)][is_empty])


def test_nll_takes_one_hot_labels():
    thresholds = (
        jc.calibrate(LOGITS, y, 0.1, score=jc.scores.nll).threshold for y in (LABELS, np.eye(3)[LABELS])
    )
    assert_array_equal(*thresholds)


TRACED_MISTAKES = {
    "probabilities as scores": (PROBS, LABELS, None),
    "a softmax over several true labels": (LOGITS, PROBS > 0.2, jc.scores.nll),
}


@pytest.mark.parametrize(("outputs", "labels", "score"), TRACED_MISTAKES.values(), ids=TRACED_MISTAKES)
def test_traced_mistakes_give_nan(outputs, labels, score):
    assert np.isnan(jax.jit(partial(jc.calibrate, alpha=0.1, score=score))(outputs, labels).threshold)


@pytest.mark.parametrize("num_labels", [3, 400])
@pytest.mark.parametrize("score", [jc.scores.lac, jc.scores.aps])
def test_bfloat16_outputs_are_rounded_under_one_jit_with_their_model(score, num_labels):
    def model(probs):
        return probs.astype(jnp.bfloat16)

    probs = jnp.full((60, num_labels), 1e-5).at[:, 0].set(0.9985 if score is jc.scores.lac else 0.997)
    calibration = jc.calibrate(model(probs), np.zeros(60, int), 0.1, score=score)
    for predict in (
        lambda x: calibration.predict(model(x)),
        jax.jit(lambda x: calibration.predict(model(x))),
    ):
        assert_array_equal(predict(probs), np.broadcast_to(np.arange(num_labels) == 0, probs.shape))


def miss_rate(outputs, labels, **options):
    return jc.calibrate(outputs, labels, 0.1, rule=rules.MissRate(), **options)


def vmapped():
    def one(weights):
        return jc.calibrate(PROBS, LABELS, 0.1, rule=rules.Weighted(), features=weights)

    return jax.vmap(one)(PROBS.T)


CUSTOMERS = LABELS + 10**9
REFUSED = {
    "are probabilities.*scores.lac": lambda: jc.calibrate(PROBS, LABELS, 0.1, score=None),
    "several labels.*sigmoid_nll": lambda: jc.calibrate(LOGITS, PROBS > 0.2, 0.1, score=jc.scores.nll),
    "of a mask.*sigmoid_nll": lambda: miss_rate(
        LOGITS.reshape(6, 10, 3), PROBS.reshape(6, 10, 3) > 0.2, score=jc.scores.nll
    ),
    "one column.*sigmoid_nll": lambda: jc.calibrate(LOGITS[:, :1], LABELS > 0, 0.1, score=jc.scores.nll),
    "2 labels, but calibration saw 3": lambda: miss_rate(PROBS, PROBS > 0.2).predict(PROBS[:, :2]),
    "classes on axis 1": lambda: miss_rate(
        np.ones((4, 3, 6, 7)), np.zeros((4, 6, 7), int), where=np.ones((4, 6, 7), bool)
    ),
    r"reshape\(10, -1\)": lambda: jc.calibrate(*[PROBS[:20].reshape(10, 3, 2)] * 2, 0.1, score=Residual()),
    r"got shape \(60,\)": lambda: jc.calibrate(PROBS[:, 0], PROBS[:, 1], 0.1, score=Joint()),
    "max_size is 1,000,000,000": lambda: jc.calibrate(PROBS, LABELS, 0.1).predict_labels(
        PROBS, max_size=10**9
    ),
    r"weights.loc\[classes\]": lambda: rules.LabelShift(pd.Series({1: 0.75, 0: 2.0})),
    "same index in different orders": lambda: jc.calibrate(pd.DataFrame(PROBS), pd.Series(LABELS)[::-1], 0.1),
    "where has the columns": lambda: miss_rate(
        pd.DataFrame(PROBS, columns=list("abc")),
        PROBS > 0.2,
        where=pd.DataFrame(PROBS > 0, columns=list("bac")),
    ),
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
