"""`scores.lac` gives the sets of `1 - p` in exact arithmetic, however small p is."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import every_way
from sklearn.datasets import load_digits
from sklearn.naive_bayes import GaussianNB
from sklearn.utils import shuffle

import jaxconf as jc
from jaxconf import rules
from jaxconf._calibration.unsaturated import from_lac, to_lac

ROWS = np.float32([[1, 1e-10, 1e-20]] * 9)
LABELS = np.ones(9, int)
RULES = {
    "plain": (None, None),
    "groups": (rules.ByGroup(1), np.zeros(9, int)),
    "pac": (rules.PAC(0.5), None),
    "weighted": (rules.Weighted(), np.ones(9)),
    "label shift": (rules.LabelShift([1.0, 1.0, 1.0]), None),
    "miss rate": (rules.MissRate(), None),
}


@pytest.mark.parametrize(("rule", "features"), RULES.values(), ids=RULES)
def test_tiny_probabilities_stay_apart(rule, features):
    calibration = jc.calibrate(ROWS, LABELS, 0.1, rule=rule, features=features)
    batched = jc.Calibrator(9, rule=rule).update(ROWS, LABELS, features=features).calibrate(0.1)
    for made in (calibration, batched):
        assert made.predict(ROWS, features=features).tolist() == [[True, True, False]] * 9
        shown = made.threshold["scores"] if isinstance(made.threshold, dict) else made.threshold
        assert (shown == 1).all()


def test_under_transforms_and_in_pvalues(x64):
    for sets in every_way(lambda rows: jc.calibrate(rows, LABELS, 0.1).predict(rows[0]), ROWS):
        assert sets.tolist() == [True, True, False]
    assert_array_equal(
        jc.Calibrator(9).update(ROWS, LABELS).pvalues(ROWS[0]).round(3), np.float32([1, 1, 0.1])
    )


def test_a_rule_of_the_users_own_sees_one_minus_p():
    class Seen(rules.Plain):
        def fit(self, examples, alpha):
            return examples.scores

    assert_array_equal(jc.calibrate([[0.25, 0.75]], [0], 0.5, rule=Seen()).threshold, [0.75])


def test_naive_bayes_on_the_digits_matches_fractions():
    x, y = shuffle(*load_digits(return_X_y=True), random_state=0)
    probs = GaussianNB().fit(x[:600], y[:600]).predict_proba(x[600:]).astype("f4")
    probs[probs < np.finfo("f4").tiny] = 0  # XLA reads denormal numbers as zero
    exact = np.array([[1 - Fraction(float(p)) for p in row] for row in probs])
    threshold = sorted(exact[np.arange(599), y[600:1199]])[570 - 1]
    sets = jc.calibrate(probs[:599], y[600:1199], 0.05).predict(probs[599:])
    assert_array_equal(sets, exact[599:] <= threshold)
    assert sets.sum(axis=1).mean() < 5


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_stored_score_admits_exactly_the_labels_that_it_did(rng, dtype):
    probs = np.concatenate([10 ** rng.uniform(-20, 0, 2000), rng.random(2000), [0, 0.5, 1]]).astype(dtype)
    stored = np.append(1 - probs, np.inf).astype(dtype)
    migrated = from_lac(stored)
    assert_array_equal(to_lac(migrated), stored, strict=True)
    for edge in (-migrated[:-1], np.nextafter(-migrated[:-1], -np.ones((), dtype)), probs):
        assert_array_equal(-edge <= migrated[:-1], 1 - edge <= stored[:-1])
    assert np.isnan(from_lac(np.array(np.nan, dtype)))


def test_the_threshold_has_the_gradient_of_one_minus_p():
    probs = np.float32([[0.75, 0.25], [0.5, 0.5], [0.125, 0.875]])
    gradient = jax.grad(lambda probs: jc.calibrate(probs, [0, 1, 1], 0.25).threshold)(probs)
    assert_array_equal(gradient, [[0, 0], [0, -1], [0, 0]])
