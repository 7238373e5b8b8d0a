"""`classes=` takes labels by name."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal
from reference import classifier

import jaxconf as jc
from jaxconf import rules

PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)
LABELS = np.where(LABELS == 1, 2, LABELS)  # one class is absent
CLASSES = ["dog", "cat", "bird"]
NAMES = np.array(CLASSES)[LABELS]
CONTAINERS = {
    "list": list,
    "objects": lambda x: x.astype(object),
    "pandas": pd.Series,
    "categorical": lambda x: pd.Series(x, dtype="category"),
    "polars": lambda x: pl.Series(x, dtype=pl.Categorical),
    "positions": lambda x: LABELS,
}


def thresholds(labels, **options):
    return jc.calibrate(PROBS, labels, 0.2, rule=rules.ByClass(), **options).threshold


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_names_give_what_positions_do(container):
    assert_array_equal(thresholds(container(NAMES), classes=CLASSES), thresholds(LABELS))


def test_numeric_classes_are_matched_by_value():
    classes = np.array([2, 1, 0])
    for run in (thresholds, jax.jit(thresholds, static_argnames="classes")):
        assert_array_equal(run(classes[LABELS], classes=(2, 1, 0)), thresholds(LABELS))


def test_a_calibrator_keeps_them_and_masked_labels_may_be_missing():
    counts = np.arange(60) < 50
    names = np.where(counts, NAMES.astype(object), None)
    calibrator = jc.Calibrator(60, classes=CLASSES).update(PROBS, names, where=counts)
    calibration = pickle.loads(pickle.dumps(jax.jit(lambda c: c.calibrate(0.2))(calibrator)))
    assert calibration.classes == tuple(CLASSES)
    assert calibration.threshold == jc.calibrate(PROBS[:50], LABELS[:50], 0.2).threshold


def test_ones_in_the_outputs_shape_are_not_names():
    several = (PROBS > 0.3).astype(int)
    named = jc.calibrate(PROBS, several, 0.2, classes=[5, 6, 7])
    assert named.threshold == jc.calibrate(PROBS, several, 0.2).threshold


REFUSED = {
    "classes=": lambda: thresholds(NAMES),
    "'bird'": lambda: thresholds(NAMES, classes=["dog", "cat", "fish"]),
    "2 names, but there are 3": lambda: thresholds(NAMES, classes=["dog", "bird"]),
    "4 names, but there are 3": lambda: thresholds(NAMES, classes=[*CLASSES, "eel"], score=lambda p: 1 - p),
    "leave it out for a regression": lambda: jc.calibrate(
        PROBS[:, 0], LABELS, 0.2, score=jc.regression.Residual(), classes=CLASSES
    ),
    "Select them in that order": lambda: jc.calibrate(PROBS, NAMES, 0.2, classes=CLASSES).predict(
        pd.DataFrame(PROBS, columns=sorted(CLASSES))
    ),
    "labels has the columns": lambda: thresholds(pd.get_dummies(np.resize(CLASSES, 60)), classes=CLASSES),
    r"weights.loc\[classes\]": lambda: jc.calibrate(
        PROBS, NAMES, 0.2, classes=CLASSES, rule=rules.LabelShift(pd.Series([1.0, 1, 8], sorted(CLASSES)))
    ),
    "their classes": lambda: jc.Calibrator(9, classes=CLASSES).merge(jc.Calibrator(9, classes=CLASSES[::-1])),
}


@pytest.mark.parametrize(("message", "call"), REFUSED.items(), ids=REFUSED)
def test_errors_name_the_remedy(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
