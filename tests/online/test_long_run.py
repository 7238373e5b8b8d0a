"""The long-run bounds at every time, counted on the thresholds that were issued."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_rate, assert_rate_at_most

from jaxconf import online

ALPHA, STEP, DELAYS = 0.1, 0.01, np.array([0, 5, 23])
CAL = np.arange(1, 20, dtype="f4") / 20


def decaying(t):
    return 0.3 * (t + 1) ** -0.6


# Each method's options, and its bound on |misses - alpha * t| at horizon h for scores in [0, 1].
METHODS = {
    "aci": ((CAL,), {"step_size": STEP}, lambda t, h: (1 - ALPHA + h * STEP) / STEP),
    "quantile_tracking": ((), {"step_size": STEP}, lambda t, h: (1 + h * STEP) / STEP),
    "quantile_tracking, decaying": (
        (),
        {"step_size": decaying},
        lambda t, h: (1 + h * 0.3) / decaying(t - 1),
    ),
    "scale_free": ((), {"scale": 1}, lambda t, h: (np.sqrt(3) + h) * np.sqrt(t)),
    "pid": (
        (),
        {"step_size": 1e-6, "gain": 0.1, "saturation": 0.05},
        lambda t, h: np.pi / 2 * 0.05 * t / np.log(t) + h + 1,
    ),
}
every_method = pytest.mark.parametrize("name", METHODS)


def assert_within_bound(name, scores, thresholds):
    """For arrays of shape (delays, streams, T)."""
    t = np.arange(1.0, scores.shape[-1] + 1)
    excess = np.cumsum(np.asarray(scores) > np.asarray(thresholds), axis=-1) - ALPHA * t
    excess = excess if name == "scale_free" else np.abs(excess)  # it misses fewer where scores are 0
    assert (excess[..., 3:] <= METHODS[name][2](t[3:], DELAYS[:, None, None] + 1)).all()


@pytest.mark.thorough
@every_method
def test_adversaries_that_see_the_issued_threshold(name):
    cal, options, _ = METHODS[name]
    state = getattr(online, name.split(",")[0] + "_init")(*cal, ALPHA, **options)

    def play(delay, adversary):
        def step(carry, t):
            state, pending = carry
            q = pending[delay]
            moves = [q + 1e-4, q, t / 3000, t // 300 % 2 * 0.9 + 0.05 * jnp.sin(t) ** 2, 1 - 1 / (t + 2)]
            score = jnp.clip(jnp.stack(moves)[adversary], 0, 1)
            state, _ = online.update(state, score, issued=q)
            return (state, jnp.append(state.threshold, pending[:-1])), (score, q)

        return jax.lax.scan(step, (state, jnp.full(24, state.threshold)), jnp.arange(3000.0))[1]

    assert_within_bound(name, *jax.jit(jax.vmap(jax.vmap(play, (None, 0)), (0, None)))(DELAYS, np.arange(5)))


@pytest.mark.thorough
@every_method
def test_a_million_steps_in_float32(name, rng):
    cal, options, _ = METHODS[name]
    t = np.arange(10**6)
    # The first stream drifts and jumps; the second rises for ever, so that every window lies below it.
    streams = np.float32(
        [rng.random(len(t)) * (0.3 + 0.3 * np.sin(t / 5e4) ** 2) + t // 7000 % 2 * 0.4, t / 1e6]
    )
    method = getattr(online, name.split(",")[0])
    run = jax.jit(jax.vmap(lambda s, d: method(*cal, s, ALPHA, delay=d, **options).threshold, (0, None)))
    assert_within_bound(name, streams[None], [run(streams, delay) for delay in DELAYS])


def test_late_labels_are_judged_against_the_issued_threshold(rng):
    """Judged against the newest one, which has seen the score's neighbours, these would cover too little."""
    noise = np.convolve(rng.normal(size=20_206), np.ones(7), "valid")
    cal, stream = np.split(np.abs(noise).astype("f4"), [200])

    def step(carry, score):
        state, pending = carry
        state, info = online.update(state, score, issued=pending[0])
        return (state, jnp.append(pending[1:], state.threshold)), (pending[0], info.miscovered)

    state = online.aci_init(cal, ALPHA, step_size=0.05)
    issued, reported = jax.lax.scan(step, (state, jnp.full(7, state.threshold)), stream)[1]
    assert (reported == (stream > issued)).all()
    assert abs(np.mean(stream > issued) - ALPHA) <= (0.9 + 7 * 0.05) / (0.05 * len(stream))
    newest = online.aci(cal, stream, ALPHA, step_size=0.05).threshold
    assert np.mean(stream[6:] > newest[:-6]) > 0.11


def test_decaying_steps_converge_and_constant_ones_do_not(rng):
    stream = rng.random(50_000)
    settled, moving = (
        online.quantile_tracking(stream, ALPHA, step_size=s).threshold for s in (decaying, 0.03)
    )
    assert_allclose(settled[-1000:], 0.9, atol=0.02)
    assert np.ptp(moving[-1000:]) > 0.1


def test_a_rolling_window_covers_exchangeable_scores(rng):
    last = jax.vmap(lambda s: online.rolling_window(s[:3], s[3:], ALPHA, window=19, delay=2))(
        rng.random((20_000, 30))
    )
    assert_rate(last.miscovered[:, -1], 2 / 20)
    assert np.mean(last.threshold[:, -1]) == pytest.approx(0.9, abs=0.003)  # 6 standard errors of Beta(18, 2)


@pytest.mark.thorough
def test_decay_covers_exchangeable_scores_and_forgets_a_change(rng):
    scores = rng.random((4000, 170)) * np.repeat([1, 3], [130, 40])
    run = jax.jit(jax.vmap(lambda s, d: online.rolling_window(s[:129], s[129:], ALPHA, decay=d), (0, None)))
    fading, plain = run(scores, 0.97), run(scores, 1.0)
    assert_rate_at_most(fading.miscovered[:, 0], ALPHA)
    assert np.mean(fading.threshold[:, 0]) < 0.9 + 1 / 33  # one test weight above the true quantile
    assert np.mean(fading.miscovered[:, -1]) < 0.14 < 0.25 < np.mean(plain.miscovered[:, -1])


def test_scale_free_finds_the_quantile_at_any_scale(rng):
    stream = rng.random(50_000)
    for scale in (1e-6, 1e6):
        info = online.scale_free(scale * stream, ALPHA, scale=scale)
        assert np.mean(info.miscovered) == pytest.approx(ALPHA, abs=(np.sqrt(3) + 1) / np.sqrt(50_000))
        assert np.mean(info.threshold[-10_000:]) == pytest.approx(0.9 * scale, rel=0.01)


def test_dtaci_follows_a_shift(rng):
    stream = rng.random(6000) * np.repeat([1, 3, 1], 2000)
    info = online.dtaci(rng.random(200), stream, ALPHA)
    assert_allclose(np.reshape(info.miscovered, (3, -1)).mean(axis=1), ALPHA, atol=0.02)
    assert_allclose(np.median(np.reshape(info.threshold, (3, -1)), axis=1), [0.9, 2.7, 0.9], rtol=0.03)
