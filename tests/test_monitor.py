import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate_at_most, awkward_rows
from scipy import special, stats

import jaxconf as jc
from jaxconf import monitor, online, plot

P = np.array([1 / 2, 1 / 4, 1 / 3, 5 / 8, 1 / 10, 1 / 12])


def draws(key, length):
    """Each step's U, which is the p-value itself when all scores tie."""
    return np.asarray(monitor.online_pvalues(key, np.zeros(length)))


def test_worked_pvalues(key):
    p, u = monitor.online_pvalues(key, [1, 3, 3, 2, 5, 6]), draws(key, 6)
    assert_allclose(p + (0.5 - u) * np.array([1, 1, 2, 1, 1, 1]) / np.arange(1, 7), P, rtol=1e-5)


@pytest.mark.parametrize("length", [0, 1, 64, 101])
def test_pvalues_match_their_definition(key, rng, length):
    rows, u = awkward_rows(rng, 6, length), draws(key, length)
    p = jax.vmap(monitor.online_pvalues, (None, 0))(key, rows)
    for s, actual in zip(rows, p, strict=True):
        wanted = [(np.sum(s[:t] > s[t]) + u[t] * np.sum(s[: t + 1] == s[t])) / (t + 1) for t in range(length)]
        assert_allclose(actual, wanted, rtol=1e-5)


def test_live_pvalues_equal_the_whole_stream_and_skip_masked_steps(key, rng, x64):
    cal, stream, where = rng.integers(0, 9, 5), rng.integers(0, 9, 40), rng.random(40) < 0.7
    wanted, gaps = np.full(40, np.nan), np.where(where, stream, np.nan)
    wanted[where] = monitor.online_pvalues(key, np.append(cal, stream[where]))[5:]
    assert_allclose(monitor.online_pvalues(key, gaps, cal=cal, where=where), wanted, rtol=1e-6)
    state, info = online.run(monitor.online_pvalues_init(key, 5 + where.sum(), cal=cal), gaps, where=where)
    assert_allclose(info.pvalue, wanted, rtol=1e-6)
    with pytest.raises(ValueError, match="history is full"):
        online.update(state, 1.0)
    assert np.isnan(jax.jit(online.update)(state, 1.0)[1].pvalue)


def test_worked_martingales(x64):
    jumper, mixture = np.exp(monitor.simple_jumper(P, jump=0.1)), np.exp(monitor.power_mixture(P))
    assert_allclose(jumper, [1, 1, 1.025, 0.995625, 1.049138, 1.198559], rtol=2e-6)
    assert_allclose(mixture, [0.638674, 0.613573, 0.554190, 0.431871, 0.567033, 0.804364], rtol=2e-5)
    assert_allclose(
        np.exp(monitor.cusum(P, jump=0.1)), [1, 1, 1.025, 0.995625, 1.053748, 1.203825], rtol=2e-6
    )
    t = np.arange(1, 7)
    assert_allclose(mixture, special.hyp1f1(1, t + 2, -np.log(P).cumsum()) / (t + 1), rtol=2e-5)


def test_martingales_neither_overflow_nor_drift_in_float32(rng):
    p = np.append(rng.random(20_000), rng.random(2000) ** 4).astype("f4")
    powers, t = (np.arange(256)[:, None] + 0.5) / 256, np.arange(1, len(p) + 1)
    logs = t * np.log(powers) + (powers - 1) * np.log(p, dtype=float).cumsum()
    assert_allclose(monitor.power_mixture(p), special.logsumexp(logs, 0, 1 / 256), rtol=1e-4, atol=0.01)
    capital, wanted = np.full(3, 1 / 3), []
    for value in p.astype(float):
        capital = (0.99 * capital + 0.01 * capital.mean()) * (1 + np.array([-1, 0, 1]) * (value - 0.5))
        wanted.append(np.log(capital.sum()))
    assert_allclose(monitor.simple_jumper(p), wanted, rtol=1e-4, atol=0.01)
    lowest = np.minimum.accumulate([0, *wanted[:-1]])
    assert_allclose(monitor.cusum(p), wanted - lowest, rtol=1e-5, atol=1e-4)


def test_a_live_cusum_skips_masked_steps_and_stays_on(rng):
    p, where = np.r_[rng.random(20), np.full(30, 0.01), rng.random(950)], np.arange(1000) % 3 > 0
    wanted = np.asarray(monitor.cusum(p[where]))
    state, info = online.run(monitor.cusum_init(run_length=50), np.where(where, p, np.nan), where=where)
    assert_allclose(info.log_martingale[where], wanted, atol=1e-5)
    assert_array_equal(info.alarm[where], np.maximum.accumulate(wanted) >= np.log(50))
    assert state.alarm and state.log_martingale < np.log(50)


@pytest.mark.thorough
def test_cusum_waits_its_run_length_and_is_quick_after_a_long_calm(rng):
    alarm = jax.vmap(lambda p: online.run(monitor.cusum_init(run_length=20), p)[1].alarm)
    rung = np.asarray(alarm(rng.random((2000, 400))))
    assert_rate_at_most(rung[:, 9], 10 / 20)
    assert (~rung).sum(axis=1).mean() >= 20  # cutting the waits off at 400 only lowers this
    assert rung.any()

    p = np.c_[rng.random((5, 100_000)), rng.random((5, 5000)) ** 2]
    jumper, cusum = (
        np.asarray(jax.vmap(f)(p)) >= np.log(1e6) for f in (monitor.simple_jumper, monitor.cusum)
    )
    assert not cusum[:, :100_000].any()
    assert cusum[:, 100_400].all()
    assert not jumper[:, :102_000].any()


@pytest.mark.thorough
def test_martingales_keep_their_level_under_repeated_looks_and_notice_a_shift(key, rng):
    calm = rng.integers(0, 5, (1500, 150)).astype("f4")  # heavy ties
    shifted = calm[:50] + 5 * (np.arange(150) >= 100) * np.arange(150)

    @jax.jit
    @jax.vmap
    def watch(key, stream):
        p = monitor.online_pvalues(key, stream)
        states = monitor.simple_jumper_init(delta=0.05), monitor.power_mixture_init(delta=0.05)
        return p, jnp.stack([online.run(state, p)[0].alarm for state in states])

    p, alarms = map(np.asarray, watch(jax.random.split(key, 1550), np.vstack([calm, shifted])))
    assert stats.kstest(p[:1500].ravel(), "uniform").pvalue > 1e-6
    for false_alarms in alarms[:1500].T:
        assert_rate_at_most(false_alarms, 0.05)
    assert alarms[1500:].all()


@pytest.mark.parametrize(
    ("m", "alpha", "delta"),
    [
        (9, 0.1, 0.5),
        (15, 0.9, 1e-6),
        (16, 0.1, 0.01),
        (1000, 0.1, 0.01),
        (4000, 0.001, 1e-9),
        (10**7, 0.1, 0.01),
    ],
)
def test_the_alarm_allows_for_an_unlucky_calibration_set(m, alpha, delta):
    wanted = 1 - jc.theory.coverage_quantile(delta / 2, m, alpha)
    assert monitor.coverage_init(m, alpha, delta=delta).miss_rate == pytest.approx(wanted, rel=2e-6)


def test_the_coverage_alarm_matches_its_definition(rng, x64):
    covered = rng.random((30, 20)) < np.repeat([0.9, 0.4, 1], 10)[:, None]
    where = (rng.random((30, 20)) < 0.8) & (np.arange(30) != 4)[:, None]
    p = 1 - jc.theory.coverage_quantile(0.025, 200, 0.1)
    rates, bets, b, wanted = p + (1 - p) * 2.0 ** -np.arange(1, 7), 0, 0, []
    for hits in (row[mask] for row, mask in zip(covered, where, strict=True)):
        if len(hits):
            b += 1
            bets += 1 / (6 * b * (b + 1))
            bets *= (rates / p) ** np.sum(~hits) * ((1 - rates) / (1 - p)) ** np.sum(hits)
        wanted.append(bets.sum() + 1 / (b + 1))
    state, gaps = monitor.coverage_init(200, 0.1, delta=0.05), np.where(where, covered, np.nan)
    info = online.run(state, gaps, where=where)[1]
    assert_allclose(info.log_martingale, np.log(wanted), atol=2e-4)
    assert_array_equal(info.alarm, np.maximum.accumulate(wanted) >= 40)
    for t in range(30):
        state, step = monitor.coverage_update(state, gaps[t], where=where[t])
        assert step.alarm == info.alarm[t]
    assert monitor.coverage_update(state, np.ones(5000, bool))[1].alarm  # it stays on


def alarms(key, coverage):
    """For each row of true coverages, the alarm after each batch of 100."""
    state = monitor.coverage_init(1000, 0.1, delta=0.01)

    def watch(key, coverage):
        return online.run(state, jax.random.uniform(key, (len(coverage), 100)) < coverage[:, None])[1].alarm

    return np.asarray(jax.jit(jax.vmap(watch))(jax.random.split(key, len(coverage)), coverage))


@pytest.mark.thorough
def test_the_coverage_alarm_is_quiet_in_a_calm_and_quick_after_it(key, rng):
    coverage = np.repeat(rng.beta(901, 100, (2000, 1)), 240, axis=1)
    coverage[::2, 200:], coverage[1::2, 200:] = 0.77, 0.82
    rung = alarms(key, coverage)
    assert_rate_at_most(rung[:, 199], 0.01)
    waits = 100 * (1 + (~rung[:, 200:]).sum(axis=1))
    assert 400 <= np.median(waits[::2]) <= 600
    assert 1200 <= np.median(waits[1::2]) <= 1600


@pytest.mark.parametrize("alpha", [0.1, 0.01])
def test_the_coverage_alarm_keeps_its_level_at_the_highest_miss_rate_that_it_allows(rng, alpha):
    state = monitor.coverage_init(100, alpha, delta=0.2)
    covered = rng.random((4000, 50, 10)) >= np.repeat([state.miss_rate, 0.4], [3900, 100])[:, None, None]
    rung = jax.vmap(lambda flags: online.run(state, flags)[0].alarm)(covered)
    assert_rate_at_most(rung[:3900], 0.1)
    assert rung[3900:].all()


@jax.jit
def rings(state, period):
    """Whether the alarm is on after 300 batches of 100,000 examples, with one miss in each period."""

    def watch(batch, state):
        return monitor.coverage_update(state, (batch * 10**5 + jnp.arange(10**5) + 1) % period != 0)[0]

    return jax.lax.fori_loop(0, 300, watch, state).alarm


@pytest.mark.parametrize(("m", "alpha"), [(50_000, 0.001), (10**7, 1e-5), (10_000, 0.01), (1000, 0.1)])
def test_the_alarm_notices_a_multiple_of_any_miss_rate_and_not_the_rate_itself(m, alpha):
    state = monitor.coverage_init(m, alpha, delta=0.01)
    assert not rings(state, int(np.ceil(1 / state.miss_rate)))
    assert rings(state, int(1 / (1.5 * state.miss_rate)))


def test_the_alarm_notices_three_misses_in_a_thousand_one_example_at_a_time():
    state = monitor.coverage_init(50_000, 0.001, delta=0.01)
    alarm = online.run(state, np.arange(10**6) % 333 != 332)[1].alarm
    assert alarm[40_000] and not alarm[5000]


def test_hits_too_small_to_round_still_cost_the_bets():
    """In float32 a bet that gained by every miss, and lost nothing by a hit, would ring in the end."""
    state = monitor.coverage_init(10**8, 1e-6, delta=0.01)
    state = dataclasses.replace(state, log_bets=jnp.full(6, -17.0), count=jnp.int32(10**9))
    later = online.run(state, np.ones(10**6, bool))[0]
    kept, fresh = np.exp(-17 - 10**6 * float(state.miss_rate) / 4), 10**6 / (6 * 10**18)
    assert later.log_bets[-1] <= np.log(kept + fresh)


def test_an_infinite_threshold_never_sets_the_alarm_off():
    info = online.run(monitor.coverage_init(5, 0.1, delta=0.01), np.ones(50, bool))[1]
    assert not info.alarm.any()
    assert (info.log_martingale <= 0).all()


def test_traced_bad_values_set_the_alarm_off(key):
    @jax.jit
    @jax.vmap
    def watch(bad, delta, m):
        stream = jnp.array([1, bad, 1])
        p = online.run(monitor.online_pvalues_init(key, 3), jnp.sqrt(stream))[1].pvalue
        return [
            online.run(monitor.coverage_init(m, 0.1, delta=delta), stream)[1],
            online.run(monitor.risk_init(0.9, delta=delta), stream)[1],
            online.run(monitor.simple_jumper_init(delta=delta), stream)[1],
            online.run(monitor.power_mixture_init(delta=delta), p)[1],
            online.run(monitor.cusum_init(run_length=1 / delta), stream)[1],
        ]

    infos = watch(np.array([1, np.nan, -2, 1]), np.array([0.1, 0.1, 0.1, 2]), np.full(4, 100))
    for info in infos:
        assert info.alarm.astype(int).tolist() == [[0, 0, 0], [0, 1, 1], [0, 1, 1], [1, 1, 1]]
        assert_array_equal(np.isnan(info.log_martingale), info.alarm)


def test_states_are_stored_under_public_names(key, tmp_path):
    states = [
        monitor.coverage_init(1000, 0.1, delta=0.01),
        monitor.simple_jumper_init(delta=0.01),
        monitor.online_pvalues_init(key, 3),
        monitor.cusum_init(run_length=100),
        monitor.risk_init(0.1, delta=0.01),
    ]
    later = [online.update(state, 0.0)[0] for state in states]
    assert b"monitor._" not in pickle.dumps(later)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "states", later)
        restored = checkpointer.restore(tmp_path / "states", states)
    for copies in (restored, pickle.loads(pickle.dumps(later))):
        for copy, state in zip(copies, later, strict=True):
            jax.tree.map(assert_array_equal, online.update(copy, 1.0)[1], online.update(state, 1.0)[1])


def test_the_plot_marks_the_first_alarm():
    ax = plot.martingale(np.log([1, 10, 1000, 10]), delta=0.01)
    path, limit, mark = ax.lines
    assert_allclose(path.get_ydata(), [0, 1, 3, 1])
    assert_allclose(limit.get_ydata(), 2)
    assert list(mark.get_xdata()) == [3]
    assert len(plot.martingale([0, 1], delta=0.01).lines) == 2


def alarm():
    return monitor.coverage_init(1000, 0.1, delta=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: monitor.simple_jumper([0.5, 1.5]), r"p must lie in \[0, 1\]"),
        (lambda: monitor.power_mixture([np.nan]), "p contains NaN"),
        (lambda: monitor.simple_jumper(P, jump=2), "jump must lie"),
        (lambda: monitor.cusum_init(run_length=0.01), "run_length must be.*T / delta"),
        (lambda: online.update(monitor.simple_jumper_init(delta=0.1), -0.1), "p must lie"),
        (lambda: online.update(alarm(), True, issued=1.0), "a monitor has none"),
        (lambda: monitor.coverage_update(alarm(), [0.9]), "covered must be boolean"),
        (lambda: monitor.coverage_update(alarm(), np.ones((2, 3), bool)), "one value for each input"),
        (lambda: monitor.risk_init(10, delta=0.1), "level must lie"),
        (lambda: online.update(monitor.risk_init(0.1, delta=0.1), [0.5, 2]), "largest possible loss"),
        (lambda: online.update(monitor.risk_init(0.1, delta=0.1), [np.nan]), "losses contains NaN.*where="),
        (lambda: monitor.coverage_init(-1, 0.1, delta=0.1), "non-negative count"),
        (lambda: monitor.coverage_init(100, 0.1, delta=1), "delta must lie"),
        (lambda: monitor.online_pvalues_init(jax.random.key(0), 2, cal=P), "capacity must lie"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
