"""`monitor.risk_init` against its definition, and its false alarms and delay by simulation."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate_at_most

import jaxconf as jc
from jaxconf import monitor, online


def test_it_matches_its_definition(rng, x64):
    losses = rng.beta(1, np.repeat([12, 3, 20], 10)[:, None], (30, 20))
    where = (rng.random((30, 20)) < 0.8) & (np.arange(30) != 4)[:, None]
    stakes = 2.0 ** -np.arange(1, 7) / 0.1
    bets = np.zeros(6)
    batches = 0
    wanted = []
    for row, mask in zip(losses, where, strict=True):
        if mask.any():
            batches += 1
            bets += 1 / (6 * batches * (batches + 1))
            bets *= np.prod(1 + np.outer(stakes, row[mask] - 0.1), axis=1)
        wanted.append(bets.sum() + 1 / (batches + 1))

    state = monitor.risk_init(0.1, delta=0.05)
    gaps = np.where(where, losses, np.nan)
    _, info = online.run(state, gaps, where=where)
    assert_allclose(info.log_martingale, np.log(wanted), atol=1e-11 if x64 else 2e-4)
    assert_array_equal(info.alarm, np.maximum.accumulate(wanted) >= 20)
    assert info.alarm[-1] and not info.alarm[9]
    for t in range(30):
        state, step = online.update(state, gaps[t], where=where[t])
        assert_allclose(step.log_martingale, info.log_martingale[t], atol=1e-4)
    assert online.update(state, np.zeros(0))[0].count == state.count == 29


def test_on_misses_it_is_the_coverage_alarm(rng):
    covered = rng.random((30, 20)) < 0.8
    coverage = monitor.coverage_init(1000, 0.1, delta=0.02)
    risk = monitor.risk_init(coverage.miss_rate, delta=0.01)
    wanted = online.run(coverage, covered)[1]
    found = online.run(risk, ~covered)[1]
    assert_allclose(found.log_martingale, wanted.log_martingale, atol=1e-4)
    assert_array_equal(found.alarm, wanted.alarm)


def alarms(state, losses):
    """For `(streams, batches, examples)` losses, whether each stream's alarm is on after each batch."""
    return np.asarray(jax.vmap(lambda stream: online.run(state, stream)[1].alarm)(losses.astype("f4")))


@pytest.mark.parametrize("level", [0.1, 0.01])
def test_false_alarms_are_rare_when_the_mean_is_the_level(rng, level):
    state = monitor.risk_init(level, delta=0.2)
    shape = 2000, 50, 10
    assert_rate_at_most(alarms(state, rng.random(shape) < level)[:, -1], 0.2)
    assert_rate_at_most(alarms(state, rng.beta(level, 1 - level, shape))[:, -1], 0.2)
    assert not alarms(state, np.full(shape, level)).any()


@pytest.mark.thorough
def test_the_delay_after_a_long_calm(rng):
    """Losses with mean 0.1 for 100 batches of 50, and then with a higher one."""
    state = monitor.risk_init(0.1, delta=0.01)
    for later in 0.2, 0.13:
        mean = np.repeat([0.1, later], [100, 30])[:, None]
        losses = rng.beta(5 * mean, 5 * (1 - mean), (500, 130, 50))
        rung = alarms(state, losses)
        assert_rate_at_most(rung[:, 99], 0.01)
        assert rung[:, -1].all()
        # By Wald's identity, the best bet needs this long to grow batch 101's fresh capital to 1 / delta.
        growth = max(np.log1p(2.0**-i * (losses[:, 100:] - 0.1) / 0.1).mean() for i in range(1, 7))
        needed = np.log(6 * 101 * 102 / 0.01) / growth
        waits = 50 * (1 + (~rung[:, 100:]).sum(axis=1))
        assert needed / 2 <= waits.mean() <= needed + 50  # it looks only after a whole batch


@pytest.mark.thorough
def test_it_watches_a_miss_rate_calibration(key):
    def masks(key, n, signal):
        labels_key, noise_key = jax.random.split(key)
        labels = jax.random.bernoulli(labels_key, 0.4, (n, 16)).at[:, 0].set(True)
        return jax.nn.sigmoid(signal * labels + jax.random.normal(noise_key, (n, 16))), labels

    def rings(key, signal):
        calibration_key, stream_key = jax.random.split(key)
        calibration = jc.calibrate(*masks(calibration_key, 400, 2.0), 0.1, rule=jc.rules.MissRate(delta=0.05))
        probs, labels = masks(stream_key, 2000, signal)
        losses = jc.metrics.miss_rate(calibration.predict(probs), labels)
        return online.run(monitor.risk_init(0.1, delta=0.05), losses.reshape(40, 50))[0].alarm

    watch = jax.jit(jax.vmap(rings, (0, None)))
    assert_rate_at_most(watch(jax.random.split(key, 100), 2.0), 0.05 + 0.05)
    assert watch(jax.random.split(key, 100), 1.3).all()


def test_jit_tells_its_state_from_the_coverage_alarms():
    """Their arrays are alike, and a jitted function chooses its program by structure."""
    risk = jax.tree.structure(monitor.risk_init(0.1, delta=0.01))
    assert risk != jax.tree.structure(monitor.coverage_init(1000, 0.1, delta=0.01))
