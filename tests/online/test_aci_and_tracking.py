from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import every_way

from jaxconf import online

CAL = np.arange(1.0, 20, dtype="f4")


def test_the_level_leaves_the_unit_interval():
    info = online.aci(CAL, [99, 99], 0.1, step_size=0.2)
    assert_allclose(info.level, [0.1, -0.08], rtol=1e-6)
    assert info.threshold.tolist() == [18, np.inf]
    assert online.aci(CAL, [0, 0], 0.9, step_size=0.2).threshold.tolist() == [2, -np.inf]


def test_a_score_on_the_threshold_is_covered():
    state, info = online.update(online.aci_init(CAL, 0.1, step_size=0.05), 18)
    assert (info.threshold, info.miscovered) == (18, False)
    assert state.level == pytest.approx(0.105)


@pytest.mark.parametrize("m", [0, 15])
def test_aci_matches_exact_fractions(rng, m):
    scores = (rng.integers(0, 9, m + 300) + np.arange(m + 300) // 20).astype("f4")
    alphas, expected = [0.125, 0.75], []
    for alpha in map(Fraction, alphas):
        level = alpha
        for t in range(300):
            q = (
                np.inf
                if level <= 0
                else -np.inf
                if level >= 1
                else reference.threshold(scores[t : t + m], level)
            )
            expected.append((q, scores[t + m] > q, float(level)))
            level += (alpha - int(scores[t + m] > q)) / 2
    for info in every_way(lambda s: online.aci(s[:m], s[m:], alphas, step_size=0.5), scores):
        assert_array_equal(
            np.stack([info.threshold, info.miscovered, info.level], -1).reshape(-1, 3), expected
        )


def test_tracking_matches_a_loop_over_streams_and_step_sizes(rng):
    streams, steps = rng.integers(0, 8, (3, 100)) / 4, np.array([0.25, 1.0])
    info = jax.vmap(
        jax.vmap(lambda s, step: online.quantile_tracking(s, 0.25, step_size=step, initial=1), (None, 0)),
        (0, None),
    )(streams, steps)
    q = np.ones((3, 2))
    for t in range(100):
        missed = streams[:, t, None] > q
        assert_array_equal(info.threshold[..., t], q)
        assert_array_equal(info.miscovered[..., t], missed)
        q += steps * (missed - 0.25)


@pytest.mark.thorough  # for the usual compiler: unoptimized, a loop and a single step round differently
def test_live_updates_equal_the_whole_stream(rng, x64):
    stream = (20 * rng.random(30)).astype("f4")
    for state, whole in [
        (
            online.aci_init(CAL, 0.2, step_size=0.1),
            online.aci(CAL, stream, 0.2, step_size=0.1),
        ),
        (
            online.quantile_tracking_init(0.25, step_size=2),
            online.quantile_tracking(stream, 0.25, step_size=2),
        ),
    ]:
        assert_array_equal(jax.lax.scan(online.update, state, stream)[1].threshold, whole.threshold)
        for score, q in zip(stream, whole.threshold, strict=True):
            assert state.threshold == q
            state, _ = online.update(state, score)


ADVERSARIES = {
    "drift": lambda q, t: t / 3000,
    "jumps": lambda q, t: (t // 300 % 2) * 0.9 + 0.05 * jnp.sin(t) ** 2,
    "just above": lambda q, t: jnp.clip(q + 1e-4, 0, 1),
    "on the threshold": lambda q, t: jnp.clip(q, 0, 1),
    "ever higher": lambda q, t: 1 - 1 / (t + 2),
}


@pytest.mark.parametrize("adversary", ADVERSARIES.values(), ids=ADVERSARIES)
def test_bounds_hold_at_every_time(adversary):
    times, steps = np.arange(1.0, 3001), np.array([0.01, 0.3])

    def play(state):
        _, info = jax.lax.scan(lambda s, t: online.update(s, adversary(s.threshold, t)), state, times)
        return info.miscovered

    aci = jax.vmap(lambda step: play(online.aci_init(np.float64(CAL) / 20, 0.1, step_size=step)))
    tracking = jax.vmap(lambda step: play(online.quantile_tracking_init(0.1, step_size=step)))
    for run, reach in ((aci, 0.9), (tracking, 1)):
        gap = np.abs(np.cumsum(np.asarray(run(steps)), axis=1) / times - 0.1)
        assert (gap <= ((reach + steps) / steps)[:, None] / times).all()


def test_traced_bad_input_stays_visible():
    stream = np.ones((3, 40), "f4")
    stream[1, 2] = np.nan
    steps = np.array([0.1, 0.1, -0.1])
    for run in (
        lambda s, x: online.aci(CAL, s, 0.1, step_size=x),
        lambda s, x: online.quantile_tracking(s, 0.1, step_size=x),
    ):
        assert_array_equal(
            np.isnan(jax.vmap(run)(stream, steps).threshold), np.arange(40) >= np.array([[40], [3], [0]])
        )


@pytest.mark.parametrize("steps", [0, 4])
def test_tracking_ties_and_an_empty_stream_under_every_transform(steps):
    stream = np.array([1, 1, 0, 1.25])[:steps]
    for info in every_way(lambda s: online.quantile_tracking(s, 0.25, step_size=1, initial=1), stream):
        assert info.threshold.tolist() == [1, 0.75, 1.5, 1.25][:steps]
        assert info.miscovered.tolist() == [False, True, False, False][:steps]
