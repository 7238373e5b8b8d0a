"""Rectified thresholds: their definition, their rounding, and their coverage overall and by input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate, assert_rate_at_most, classifier, every_way

import jaxconf as jc
from jaxconf.regression import Residual
from jaxconf.rules import Examples, Rectified

both_forms = pytest.mark.parametrize("rule", [Rectified(), Rectified(scaled=True)], ids=["shifted", "scaled"])


def thresholds(rule, scores, tau, alpha, new_tau, where=None):
    examples = Examples(scores=scores, labels=None, features=tau, where=where, num_labels=None)
    return rule.thresholds(rule.fit(examples, alpha), new_tau)[..., 0]


@both_forms
@pytest.mark.thorough
def test_worked_case(rule, x64):
    def run(scores, tau, new_tau):
        return thresholds(rule, scores, tau, np.array([0.4, 0.1]), new_tau)

    for q in every_way(run, jnp.array([1.0, 4, 2, 8]), jnp.array([1, 2, 1, 4]), jnp.array([3])):
        assert q.tolist() == [[6 if rule.scaled else 5], [np.inf]]
    assert run(jnp.zeros(0), jnp.ones(0), jnp.array([3])).tolist() == [[np.inf], [np.inf]]


@both_forms
@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.thorough)], indirect=True)
def test_the_deciding_example_is_covered(rng, rule, x64):
    scores, tau = jnp.asarray(np.exp(5 * rng.normal(size=(2, 5000, 1))))
    tau = tau if rule.scaled else tau * rng.choice([-1, 1], tau.shape)
    run = jax.vmap(lambda scores, tau: thresholds(rule, scores, tau, 0.5, tau))
    for q in run(scores, tau), jax.jit(run)(scores, tau), jax.jit(lambda scores: run(scores, tau))(scores):
        assert (np.asarray(scores) <= np.asarray(q)).all()
        assert (np.asarray(q) <= scores + 1e-6 * (scores + abs(tau))).all()


@both_forms
def test_sets_match_the_definition(rng, rule):
    probs, labels = classifier(rng, 200, 4)
    tau, where = rng.uniform(0.3, 1, 200), rng.random(200) < 0.5
    true = 1 - probs[np.arange(200), labels]
    q = reference.threshold((true / tau if rule.scaled else true - tau)[where], 0.2)
    calibration = jc.calibrate(
        probs, labels, 0.2, rule=rule, features=np.where(where, tau, np.nan), where=where
    )
    assert_allclose(calibration.threshold, q, atol=1e-6)
    limit = (tau * q if rule.scaled else tau + q)[:, None]
    sets = np.asarray(calibration.predict(probs, features=tau))
    assert ((sets == (1 - probs <= limit)) | (abs(1 - probs - limit) < 1e-6)).all()


@both_forms
@pytest.mark.thorough
def test_coverage_with_ties_and_within_groups(rng, rule):
    @jax.jit
    @jax.vmap
    def trial(y, tau):
        calibration = jc.calibrate(jnp.zeros(19), y[:19], 0.1, score=Residual(), rule=rule, features=tau[:19])
        return calibration.predict(jnp.zeros(1), features=tau[19:]).upper[0]

    # With a perfect tau, the rectified scores of both groups have one law.
    tau, noise = rng.choice(np.float32([1.1, 7.7]), (8000, 20)), rng.random((8000, 20), "f4")
    y = tau * noise if rule.scaled else tau + noise
    upper = np.asarray(trial(y, tau))
    for group in tau[:, 19] < 2, tau[:, 19] > 2:
        assert_rate((y[:, 19] <= upper)[group], 0.9)
    assert upper.mean() == pytest.approx(0.9 * 4.4 if rule.scaled else 0.9 + 4.4, rel=0.03)

    tied = np.where(noise < 0.6, np.float32(0.1), np.float32(0.7))  # and tau says nothing about them
    assert_rate_at_most(tied[:, 19] > trial(tied, tau), 0.1)


@pytest.mark.thorough
@both_forms
def test_it_goes_with_batches_files_two_tails_and_16_bits(rng, rule, tmp_path):
    probs, labels = classifier(rng, 60, 4)
    tau = rng.uniform(0.3, 1, 60)
    for outputs in probs, jnp.asarray(probs, jnp.bfloat16):
        sets = jc.calibrate(outputs, labels, 0.2, rule=rule, features=tau).predict(outputs, features=tau)
        assert np.asarray(sets)[np.arange(60), labels].sum() == reference.rank(60, 0.2)
        calibrator = jc.Calibrator(capacity=60, rule=rule)
        for rows in slice(30), slice(30, None):
            calibrator = calibrator.update(outputs[rows], labels[rows], features=tau[rows])
        jc.save(tmp_path / "file", calibrator.calibrate(0.2))
        assert_array_equal(jc.load(tmp_path / "file").predict(outputs, features=tau), sets)

    y, score = rng.normal(size=60), Residual(two_tailed=True)
    calibration = jc.calibrate(0 * y, y, 0.2, score=score, rule=rule, features=tau)
    lower, upper = map(np.asarray, calibration.predict(0 * y, features=tau))
    assert (y < lower).sum() == (y > upper).sum() == 60 - reference.rank(60, 0.1)


def test_bad_tau_is_refused_or_gives_full_sets():
    def sets(tau, new_tau, scaled=True):
        calibration = jc.calibrate([[0.9, 0.1]] * 2, [0, 0], 0.5, rule=Rectified(scaled), features=tau)
        return calibration.predict([[0.9, 0.1]] * 2, features=new_tau)

    ones, with_zero = np.ones(2), np.arange(2.0)
    for arguments, message in [
        ((with_zero, ones), "positive.*np.maximum"),
        ((ones, -ones), "positive.*scaled=False"),
        ((np.inf * ones, ones, False), "finite.*Clip"),
        ((np.eye(2), np.eye(2)), "one number for each example.*quantile regression"),
        ((None, None), "needs features="),
    ]:
        with pytest.raises(ValueError, match=message):
            sets(*arguments)
    assert jax.jit(sets)(with_zero, ones).all()
    assert jax.jit(sets)(ones, with_zero).tolist() == [[True, True], [True, False]]
