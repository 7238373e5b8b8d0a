"""Every method against its definition in NumPy: whole, live and in batches, with late and missing labels."""

import pickle
import re
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import reference
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal

from jaxconf import monitor, online, weighted_threshold

ALPHAS, T = np.array([0.125, 0.75]), 120
RNG = np.random.default_rng(0)
CAL = RNG.integers(0, 9, 14).astype("f4")
STREAM = (RNG.integers(0, 9, T) + np.arange(T) // 20).astype("f4")  # ties and a drift
WHERE = RNG.random(T) < 0.8
GAPS = np.where(WHERE, STREAM, np.nan)


def at_level(window, level):
    return np.inf if level <= 0 else -np.inf if level >= 1 else reference.threshold(window, Fraction(level))


# A definition yields what it issues, the threshold first, and is sent a score with what was issued for it.
def aci(alpha):
    level, window = alpha, list(CAL)
    while True:
        score, (q,) = yield (at_level(window, level),)
        level, window = level + (alpha - (score > q)) / 4, [*window[1:], score]


def tracking(alpha):
    threshold = 0
    for t in range(T + 1):
        score, (q,) = yield (threshold,)
        threshold += halving(t) * ((score > q) - alpha)


def halving(t):
    return 4 / 2 ** (t // 30)


def pid(alpha):
    threshold = excess = 0
    for t in range(1, T + 2):
        score, (q,) = yield (threshold,)
        excess += (score > q) - alpha
        angle = excess * np.log(t) / (0.5 * t)
        threshold = excess / 2 + (2 * np.tan(angle) if abs(angle) < np.pi / 2 else np.sign(angle) * np.inf)


def dtaci(alpha):
    levels, weights, window = np.full(2, alpha), np.full(2, 0.5), list(CAL)
    while True:
        score, (_, used, seen) = yield at_level(window, weights @ levels), levels, window
        p = (1 + np.sum(np.array(seen) >= score)) / (len(seen) + 1)
        weights = weights * np.exp(-2 * (alpha * (p - used) - np.minimum(p - used, 0)))
        weights = 0.9 * weights / weights.sum() + 0.1 / 2
        levels, window = levels + np.array([1 / 32, 1 / 4]) * (alpha - (p <= used)), [*window[1:], score]


def rolling_window(alpha):
    window = list(CAL)
    while True:
        score, _ = yield (reference.threshold(window, alpha),)
        window = [*window, score][-30:]


def decaying(alpha):
    window = list(CAL)
    while True:
        weights, scores = 0.95 ** np.arange(len(window), 0, -1), np.array(window)
        enough = [s for s in window if weights[scores <= s].sum() >= (1 - alpha) * (weights.sum() + 1)]
        score, _ = yield (min(enough, default=np.inf),)
        window = [*window, score][-30:]


def scale_free(alpha):
    threshold = squares = 0
    while True:
        score, (q,) = yield (threshold,)
        gradient = alpha - (score > q)
        squares += gradient**2
        threshold = max(0, threshold - 13 / np.sqrt(3) * gradient / np.sqrt(squares))


def method(definition, whole, init, *cal, **options):
    return pytest.param(
        definition, partial(whole, *cal, **options), partial(init, *cal, **options), id=definition.__name__
    )


every_method = pytest.mark.parametrize(
    ("definition", "whole", "init"),
    [
        method(aci, online.aci, online.aci_init, CAL, step_size=0.25),
        method(tracking, online.quantile_tracking, online.quantile_tracking_init, step_size=halving),
        method(pid, online.pid, online.pid_init, step_size=0.5, gain=2, saturation=0.5),
        method(dtaci, online.dtaci, online.dtaci_init, CAL, step_sizes=[1 / 32, 1 / 4], eta=2, sigma=0.1),
        method(rolling_window, online.rolling_window, online.rolling_window_init, CAL, window=30),
        method(decaying, online.rolling_window, online.rolling_window_init, CAL, window=30, decay=0.95),
        method(scale_free, online.scale_free, online.scale_free_init, scale=13),
    ],
)


def expected(definition, arrivals):
    """The thresholds that are issued when the labels `arrivals[t]` come after prediction t."""

    def one(alpha):
        steps, issued = definition(alpha), []
        latest = next(steps)
        for due in arrivals:
            issued.append(latest)
            for i in due:
                latest = steps.send((STREAM[i], issued[i])) if WHERE[i] else latest
        return [entry[0] for entry in issued]

    return np.array([one(alpha) for alpha in ALPHAS], float)


def after(delay):
    return [[t - delay] if t >= delay else [] for t in range(T)]


@every_method
def test_whole_streams_with_any_delay(definition, whole, init):
    for delay in (1, 5, 63):
        info, q = whole(GAPS, ALPHAS, delay=delay, where=WHERE), expected(definition, after(delay))
        assert_allclose(info.threshold, q, rtol=1e-4, atol=1e-5)  # steps of about 10 may cancel
        assert_array_equal(info.miscovered, q < GAPS)


@pytest.mark.thorough
@every_method
def test_horizons_under_vmap_and_traced_bad_input(definition, whole, init):
    delays, streams = np.array([0, 3, 64, 10**6, -1, 0]), np.tile(GAPS, (6, 1))
    broken = np.flatnonzero(WHERE)[9]
    streams[5, broken] = np.nan
    q = jax.vmap(lambda s, delay: whole(s, ALPHAS, delay=delay, where=WHERE).threshold)(streams, delays)
    for i in range(4):
        assert_allclose(q[i], expected(definition, after(delays[i])), rtol=1e-4)
    assert np.isnan(q[4]).all()
    assert_array_equal(np.isnan(q[5]), np.tile(np.arange(T) > broken, (2, 1)))


@pytest.mark.parametrize("delay", [64, 119, 10**9])
def test_delays_that_need_a_larger_ring(delay):
    info = online.quantile_tracking(GAPS, ALPHAS, step_size=halving, delay=delay, where=WHERE)
    assert_array_equal(info.threshold, expected(tracking, after(delay)))


@every_method
def test_live_labels_in_any_order(definition, whole, init, rng):
    due = np.arange(T) + rng.integers(0, 7, T)
    arrivals = [np.flatnonzero(due == t) for t in range(T)]
    state, states = init(ALPHAS), []
    for labels in arrivals:
        states.append(state)
        for i in labels:
            issued = states[i] if definition is dtaci else states[i].threshold
            before, (state, info) = state, online.update(state, GAPS[i], issued=issued, where=WHERE[i])
            assert_array_equal(info.miscovered, GAPS[i] > np.asarray(states[i].threshold))
            if not WHERE[i]:
                jax.tree.map(assert_array_equal, state, before)
    assert_allclose(np.stack([s.threshold for s in states], -1), expected(definition, arrivals), rtol=1e-4)


@every_method
def test_batches_go_on_from_a_stored_state(definition, whole, init, tmp_path):
    state, first = online.run(init(ALPHAS), GAPS[:60], where=WHERE[:60])
    stored = pickle.dumps(state)
    assert b"online._" not in stored
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        restored = checkpointer.restore(tmp_path / "state", init(ALPHAS))
    jax.tree.map(assert_array_equal, restored, state)
    state, second = online.run(pickle.loads(stored), GAPS[60:], where=WHERE[60:])
    assert_allclose(np.hstack([first.threshold, second.threshold]), expected(definition, after(0)), rtol=1e-4)
    if hasattr(state, "window"):
        assert_array_equal(state.window, STREAM[WHERE][-len(state.window) :])


def test_a_batch_is_judged_against_what_was_issued():
    state = online.quantile_tracking_init(ALPHAS, step_size=1, initial=[4, 8])
    for issued, q in [(state, [[4], [8]]), (state.threshold, [[4], [8]]), (np.stack([GAPS, GAPS - 1]),) * 2]:
        later, info = online.run(state, GAPS, issued=issued, where=WHERE)
        missed = np.asarray(q) < GAPS
        assert_array_equal(info.miscovered, missed)
        assert_array_equal(later.threshold, state.threshold + missed.sum(axis=1) - ALPHAS * WHERE.sum())


@pytest.mark.parametrize("m", [1, 40])
def test_a_sorted_window_takes_awkward_scores(rng, m):
    rows, alphas = reference.awkward_rows(rng, 12, m + 100), np.array([0.03, 0.5, 0.97])
    q = jax.vmap(lambda s: online.rolling_window(s[:m], s[m:], alphas).threshold)(rows)
    wanted = [[[reference.threshold(s[t : t + m], a) for t in range(100)] for a in alphas] for s in rows]
    assert_array_equal(q, wanted)


@pytest.mark.thorough
@pytest.mark.parametrize(("m", "dtype"), [(1, "f8"), (40, "f4")])
def test_a_decaying_window_is_the_weighted_threshold_of_awkward_scores(rng, m, dtype):
    rows, alphas = reference.awkward_rows(rng, 12, m + 50), np.array([0.1, 0.5, 0.97])
    with jax.enable_x64(dtype == "f8"):
        rows, decays = jnp.asarray(rows).astype(dtype), np.repeat([0.95, 1], 6)
        q = jax.vmap(lambda s, d: online.rolling_window(s[:m], s[m:], alphas, decay=d).threshold)(
            rows, decays
        )
        windows = np.lib.stride_tricks.sliding_window_view(np.asarray(rows)[:, :-1], m, axis=1)

        def weighted(window, weights):
            return weighted_threshold(window, alphas, weights=weights, test_weights=1.0)

        each = jax.vmap(jax.vmap(weighted, (0, None), -1))
        assert_array_equal(q, each(windows, decays[:, None] ** np.arange(m, 0, -1)))
    assert_array_equal(q[6:], [[[reference.threshold(w, a) for w in s] for a in alphas] for s in windows[6:]])


def test_loops_pass_the_type_check_of_shard_map_and_keep_no_window_per_step():
    def methods(stream):
        decayed = online.rolling_window(CAL, stream, 0.1, window=5000, decay=0.99, delay=stream[0]).threshold
        return decayed, online.scale_free(stream, 0.1, scale=1).threshold, monitor.cusum(stream)

    mesh, spec = jax.make_mesh((2,), ("x",), (AxisType.Auto,)), jax.P("x")
    run = jax.shard_map(jax.vmap(methods), mesh=mesh, in_specs=spec, out_specs=spec)
    shapes = re.findall(r"\[([\d,]+)\]", str(jax.make_jaxpr(run)(np.zeros((2, 3000), "f4"))))
    assert max(np.prod([int(n) for n in shape.split(",")]) for shape in shapes) < 10 * 3000


def test_optax_schedules_count_updates_from_zero():
    schedule = optax.exponential_decay(1.0, 1, 0.5)
    info = online.quantile_tracking(
        [9, np.nan, 9, 9], 0.5, step_size=schedule, where=[True, False, True, True]
    )
    assert info.threshold.tolist() == [0, 0.5, 0.5, 0.75]
    state = online.aci_init(CAL, 0.5, step_size=schedule)
    levels = jax.lax.scan(online.update, state, np.full(3, 99, "f4"))[1].level
    assert levels.tolist() == [0.5, 0, 0.25]
    traced = jax.jit(lambda c: online.quantile_tracking([9, 9, 9], 0.5, step_size=lambda t: c - t).threshold)
    assert_array_equal(traced(1.0), [0, 0.5, np.nan])


@every_method
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_no_method_mixes_dtypes(definition, whole, init, dtype):
    def run(stream):
        return whole.func(*[stream] * len(whole.args), stream, 0.125, **whole.keywords).threshold

    with jax.enable_x64(dtype != "bfloat16"), jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(run, jax.ShapeDtypeStruct((9,), dtype)).shape == (9,)


def test_a_schedule_runs_as_it_is_now():
    class Steps:
        size = 1.0

        def __call__(self, t):
            return self.size + 0 * t

    steps, stream = Steps(), [9, 9, 9]
    state = online.quantile_tracking_init(0.5, step_size=steps)
    for steps.size in (1.0, 4.0):
        assert online.update(state, 9)[0].threshold == steps.size / 2
        assert online.run(state, stream)[0].threshold == 3 * steps.size / 2
        assert online.quantile_tracking(stream, 0.5, step_size=steps).threshold[-1] == steps.size


def test_aci_on_a_stream_that_an_explicit_mesh_has_split():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,))
    cal, stream = jax.device_put((CAL, STREAM), jax.NamedSharding(mesh, jax.P("x")))
    wanted = online.aci(CAL, STREAM, 0.1, step_size=0.1).threshold
    assert_array_equal(online.aci(cal, stream, 0.1, step_size=0.1).threshold, wanted)
    with jax.set_mesh(mesh):
        assert_array_equal(online.aci(CAL, stream, 0.1, step_size=0.1).threshold, wanted)


def tracker():
    return online.quantile_tracking_init(0.1, step_size=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: online.aci(CAL, STREAM, 0.1, step_size=0.1, delay=-1), "delay must be a non-negative whole"),
        (lambda: online.rolling_window(CAL, STREAM, 0.1, delay=0.5), "delay must be a non-negative whole"),
        (lambda: online.quantile_tracking(STREAM, 0.1, step_size=lambda t: t**-0.6), "counts from 0"),
        (lambda: online.aci(CAL, STREAM, 0.1, step_size=optax.linear_schedule(1, 0, 9)), "must be positive"),
        (lambda: online.update(online.aci_init(CAL, 0.1, step_size=0.1), STREAM), r"online\.run"),
        (lambda: online.update(tracker(), STREAM), r"online\.run"),
        (lambda: online.run(tracker(), GAPS), "stream contains NaN.*where="),
        (lambda: online.run(tracker(), STREAM, issued=GAPS), "issued contains NaN"),
        (lambda: online.run(tracker(), STREAM, issued=CAL), r"issued must have shape \(120,\)"),
        (lambda: online.run(online.update, STREAM), "state must come from an _init"),
        (lambda: online.update(online.dtaci_init(CAL, 0.1), 1, issued=2), "the state that gave"),
        (lambda: online.run(online.dtaci_init(CAL, 0.1), jnp.ones(2, "f2")), "in one dtype"),
        (lambda: online.dtaci_init(CAL, 0.1, step_sizes=0.1), "one per expert"),
        (lambda: online.pid(STREAM, 0.1, step_size=1, gain=-1, saturation=1), "gain must be non-negative"),
        (lambda: online.pid(STREAM, 0.1, step_size=1, gain=1, saturation=1, forecast=CAL), "stream's shape"),
        (lambda: online.rolling_window_init([], 0.1), "pass window="),
        (lambda: online.aci_init(CAL, 0.1, step_size=0), "Try 0.01.*quantile_threshold"),
        (lambda: online.quantile_tracking_init(0.1, step_size=0), "Try 0.01.*quantile_threshold"),
        (lambda: online.pid_init(0.1, step_size=0, gain=1, saturation=1), "Try 0.01"),
        (lambda: online.pid_init(0.1, step_size=1, gain=1, saturation=0), "pass gain=0"),
        (lambda: online.dtaci_init(CAL, 0.1, step_sizes=[0, 0.1]), "Try 0.01"),
        (lambda: online.dtaci_init(CAL, 0.1, eta=0), "Leave it out"),
        (lambda: online.rolling_window_init(CAL, 0.1, decay=0.9), r"exceed 1 - alpha.*\+inf"),
        (lambda: online.rolling_window_init(CAL, [0.1, 0.01], decay=0.99), "exceed 1 - alpha"),
        (lambda: online.rolling_window_init(CAL, 0.1, decay=100), r"decay must lie in \(0, 1\]"),
        (lambda: online.scale_free([-1], 0.1, scale=1), "stream must be non-negative.*quantile_tracking"),
        (lambda: online.scale_free_init(0.1, scale=1, initial=-1), "initial must be non-negative"),
        (lambda: online.scale_free_init(0.1, scale=0), "scale must be positive.*largest score"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
