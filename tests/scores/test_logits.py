"""The scores that take logits."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import every_way
from scipy.special import log_expit

import jaxconf as jc
from jaxconf import scores


def ranks(logits):
    return np.argsort(np.argsort(-logits, axis=-1, kind="stable"), axis=-1) + 1


def awkward_logits(rng, size):
    logits = np.float32(rng.normal(size=(24, size)) * np.tile([1, 30, 1e30], 8)[:, None])
    logits[:6] = np.round(logits[:6])
    logits[6:12, ::3] = -np.inf
    logits[10:14, 1] = np.inf
    logits[14] = -np.inf
    logits[15] -= 1e6
    return logits


@pytest.mark.parametrize("size", [5, pytest.param(385, marks=pytest.mark.thorough)])
def test_topk_takes_any_numbers_that_rank_the_labels(rng, size):
    logits = awkward_logits(rng, size)
    labels = rng.integers(0, size, len(logits))
    expected = ranks(logits)
    assert_array_equal(scores.topk(logits), expected)

    alphas = np.array([0.01, 0.1, 0.5, 0.9])
    calibration = jc.calibrate(logits, labels, alphas, score=scores.topk)
    own = np.append(np.sort(expected[np.arange(24), labels]), np.inf)
    q = own[[24, 22, 12, 2]]
    assert_array_equal(calibration.threshold, q)
    assert_array_equal(calibration.predict(logits), expected[None] <= q[:, None, None])
    best = calibration.predict_labels(logits, max_size=3).labels[0]
    assert_array_equal(best, np.argsort(expected, axis=1)[:, :3])


def test_topk_still_refuses_nan():
    logits = np.float32([[-3, 7, 2], [1, np.nan, 0]])
    assert_array_equal(jax.jit(scores.topk)(logits), [[3, 1, 2], [np.nan] * 3])
    with pytest.raises(ValueError, match="NaN"):
        scores.topk(logits)


def test_sigmoid_nll_scores_each_entry_by_itself(x64):
    logits = np.float32([[-np.inf, -300, -20, -1], [0, 20, 40, np.inf]])
    eager, *others = every_way(scores.sigmoid_nll, logits)
    assert_allclose(eager, -log_expit(logits.astype(float)), rtol=1e-6)
    assert (np.diff(np.ravel(eager)) < 0).all()
    for other in others:
        assert_array_equal(other, eager)
    assert np.isnan(jax.jit(scores.sigmoid_nll)(np.float32([1, np.nan]))).all()
    with pytest.raises(ValueError, match="NaN"):
        scores.sigmoid_nll([1, np.nan])


@pytest.mark.thorough
def test_sigmoid_nll_gives_a_mask_the_sets_of_its_probabilities(rng):
    logits = np.float32(rng.integers(-40, 40, (30, 4, 4, 1)) / 8)
    masks = rng.random(logits.shape) < 1 / (1 + np.exp(-logits))
    rule = jc.rules.MissRate()
    sets = jc.calibrate(logits, masks, 0.2, score=scores.sigmoid_nll, rule=rule).predict(logits)
    probs = 1 / (1 + np.exp(-logits))
    assert_array_equal(sets, jc.calibrate(probs, masks, 0.2, rule=rule).predict(probs))
    assert 0.2 < np.mean(sets) < 0.7


def test_a_single_logit_is_refused_with_a_remedy():
    logits = np.float32([[-2], [3]])
    for call in (scores.nll, jax.jit(scores.nll)):
        with pytest.raises(ValueError, match=r"scores.sigmoid_nll.*\[0 \* z, z\]"):
            call(logits)
    both = scores.nll(np.hstack([0 * logits, logits]))
    assert_allclose(both, -log_expit(np.hstack([-logits, logits])), rtol=1e-6)
