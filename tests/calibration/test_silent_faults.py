"""Input that once lost coverage without an error, or crashed without a remedy."""

import copy
import dataclasses
import inspect
import multiprocessing
import pickle
import threading
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from public import public_objects
from reference import classifier
from scipy import sparse

import jaxconf as jc
from jaxconf import regression, rules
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


class Scaled:
    def __init__(self):
        self.options, self.lock = {"factor": np.ones(3, "f4")}, threading.Lock()

    def __call__(self, probs):
        return 1 - np.asarray(probs) * self.options["factor"]

    def method(self, probs):
        return self(probs)


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x.method, lambda x: partial(Scaled.method, x)])
def test_a_calibration_owns_a_plain_object(use):
    score = Scaled()
    first, second = (jc.calibrate(PROBS, LABELS, 0.1, score=use(score)) for _ in range(2))
    calibrator = jc.Calibrator(60, score=use(score))
    score.options["factor"] /= 2
    expected = jc.calibrate(PROBS, LABELS, 0.1).predict(PROBS)
    assert_array_equal(first.predict(PROBS), expected)
    assert_array_equal(calibrator.update(PROBS, LABELS).calibrate(0.1).predict(PROBS), expected)
    changed = jc.calibrate(PROBS, LABELS, 0.1, score=use(score))
    assert jax.tree.structure(first) == jax.tree.structure(second) != jax.tree.structure(changed)


class Delegating:
    def __init__(self):
        self.model, self.lock = Scaled(), multiprocessing.Lock()

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, probs):
        return self.method(probs)


def test_an_object_that_python_cannot_copy_still_works():
    assert (
        jc.calibrate(PROBS, LABELS, 0.1, score=Delegating()).threshold
        == jc.calibrate(PROBS, LABELS, 0.1).threshold
    )


def test_a_box_is_predicted_for_examples_on_any_axes():
    calibration = jc.calibrate(PROBS[:, :2], PROBS[:, 1:], 0.1, score=Joint())
    upper = np.asarray(calibration.predict(PROBS[:, :2]).upper)
    assert_array_equal(calibration.predict(PROBS[0, :2]).upper, upper[0])
    assert_array_equal(calibration.predict(PROBS[:, :2].reshape(6, 10, 2)).upper, upper.reshape(6, 10, 2))


SETTINGS = {}


@dataclasses.dataclass(eq=False)
class Stretched:
    """A rule, and also a regression score, that reads an attribute and a global."""

    factor: float = 1.0

    def fit(self, examples, alpha):
        return jc.quantile_threshold(examples.scores, alpha, where=examples.where)

    def thresholds(self, state, features):
        return state[..., None, None] * self.factor * SETTINGS["factor"]

    def score(self, pred, y):
        return regression.absolute_score(pred, y)

    def interval(self, pred, q):
        return regression.absolute_interval(pred, q * self.factor * SETTINGS["factor"])


@pytest.mark.parametrize("role", ["rule", "score", "base", "jit"])
def test_compare_runs_the_users_code_as_it_is_now(key, role):
    mine, y = Stretched(), PROBS[:, :1] if role == "base" else PROBS[:, 0]

    def function(key, calibrates, alpha):
        half = np.full(60, mine.factor * SETTINGS["factor"], "f4")
        return jax.jit(lambda: (0 * jnp.asarray(half), jnp.asarray(half)))()

    options = {
        "rule": {"score": Residual(), "rule": mine},
        "score": {"score": mine},
        "base": {"score": Joint(mine)},
    }
    method = function if role == "jit" else jc.Method(0 * y, **options[role])

    def size(alpha=0.1):
        return np.asarray(jc.compare(key, {"x": method}, y, alpha, **SPLITS).size["x"])

    SETTINGS["factor"] = 1.0
    first = size()
    mine.factor = 0.5
    assert_array_equal(size(), first / 2)
    SETTINGS["factor"] = 0.5
    assert_array_equal(size(), first / 4)


def test_a_study_of_probabilities_warns(key):
    two, y = classifier(np.random.default_rng(0), 60, 2)
    for probs, labels in ((PROBS, LABELS), (two, y)):
        with pytest.warns(UserWarning, match=r"scores\.lac"):
            jc.coverage_study(key, probs, labels, 0.1, **SPLITS)
        with warnings.catch_warnings(action="error"):
            jc.coverage_study(key, 1 - probs, labels, 0.1, **SPLITS)


def test_a_pickled_key_names_no_private_module(key):
    calibrator = jc.Calibrator(200, score=jc.scores.aps, key=key).update(PROBS, LABELS)
    blob = pickle.dumps(calibrator)
    assert b"jax._src" not in blob
    assert b"jaxlib" not in blob
    thresholds = (x.update(PROBS, LABELS).calibrate(0.1).threshold for x in (calibrator, pickle.loads(blob)))
    assert_array_equal(*thresholds)
    state = jc.monitor.online_pvalues_init(key, 5)
    assert b"prng" not in pickle.dumps(state)
    assert pickle.loads(pickle.dumps(state)).key == key


def test_every_public_class_shows_its_source_and_still_copies():
    for name, item in public_objects():
        assert f" {name.rpartition('.')[2]}" in inspect.getsource(item)
    for item in (rules.PAC(0.1), regression.Interval(1, 2)):
        assert b"jaxconf._" not in pickle.dumps(item)
        assert b"._b" not in pickle.dumps(item)
        assert item == copy.copy(item) == copy.deepcopy(item) == pickle.loads(pickle.dumps(item))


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
    "Predict under vmap": lambda: vmapped().predict(PROBS, features=PROBS[:, 0]),
}


@pytest.mark.parametrize(("message", "call"), REFUSED.items(), ids=REFUSED)
def test_errors_name_the_remedy(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
