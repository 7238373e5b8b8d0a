"""Pickles name public paths only, and so outlive any change to the private files."""

import copy
import inspect
import pickle

import numpy as np
from numpy.testing import assert_array_equal
from public import public_objects
from reference import classifier

import jaxconf as jc
from jaxconf import regression, rules

PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)
SPLITS = {"num_calibration": 40, "num_splits": 4}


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
