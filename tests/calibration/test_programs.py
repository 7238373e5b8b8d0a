"""How many programs a call compiles. Each one costs a first call a tenth of a second or more."""

from functools import partial

import numpy as np
from reference import classifier, compilations

import jaxconf as jc
from jaxconf import scores

# A number of labels that no other test has, so that nothing is compiled yet.
PROBS, LABELS = classifier(np.random.default_rng(0), 37, 13)


def test_tuning_a_score_compiles_nothing():
    def threshold(weight):
        calibration = jc.calibrate(PROBS, LABELS, 0.2, score=partial(scores.saps, weight=weight))
        return calibration.threshold, calibration.predict(PROBS)

    with compilations() as first:
        low = threshold(0.1)[0]
    with compilations() as later:
        high = threshold(0.5)[0]
    assert first
    assert not later
    assert np.asarray(low) < np.asarray(high)
