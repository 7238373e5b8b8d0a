"""The definitions in plain NumPy and exact fractions, and helpers that the tests share."""

import contextlib
import math
from fractions import Fraction

import jax
import numpy as np
from scipy import stats

AWKWARD = np.array([-np.inf, -3e38, -1, -0.0, 0.0, 1e-30, 0.5, 1, 1 + 2**-23, 3e38, np.inf], np.float32)


def rank(m, alpha):
    return math.ceil((m + 1) * (1 - Fraction(str(alpha))))


def threshold(scores, alpha):
    return np.append(np.sort(scores), np.inf)[rank(len(scores), alpha) - 1]


def pvalue(scores, score):
    return Fraction(1 + int((scores >= score).sum()), len(scores) + 1)


def weighted_threshold(scores, weights, test_weight, alpha):
    """For whole weights. The test example's own sits at +inf."""
    needed = (1 - Fraction(str(alpha))) * (int(weights.sum()) + int(test_weight))
    return min((s for s in scores if int(weights[scores <= s].sum()) >= needed), default=np.inf)


def pac_rank(m, alpha, delta):
    return next((k for k in range(1, m + 1) if stats.binom.sf(k - 1, m, 1 - alpha) <= delta), m + 1)


def holds(region, y):
    """Whether an interval, a union or an ellipsoid holds `y`, in float64 and without the library."""
    if hasattr(region, "covariance"):
        center, cov, radius = (np.asarray(x, float) for x in jax.tree.leaves(region))
        r = y - center
        return np.sqrt((r * np.linalg.solve(cov, r[..., None])[..., 0]).sum(axis=-1)) <= radius
    lower, upper = np.asarray(region.lower, float), np.asarray(region.upper, float)
    if isinstance(region, tuple):
        return (lower <= y) & (y <= upper)
    return ((lower <= y[..., None]) & (y[..., None] <= upper)).any(axis=-1)


def ranks_and_mass_before(probs):
    order = np.argsort(-probs, axis=-1, kind="stable")
    place = np.argsort(order, axis=-1)
    through = np.cumsum(np.take_along_axis(probs.astype(float), order, -1), -1)
    return place + 1, np.take_along_axis(through, place, -1) - probs


def awkward_rows(rng, rows, m):
    """Smooth, skewed, tied, sorted, constant and extreme rows in turn."""
    kinds = [
        lambda: rng.normal(size=m),
        lambda: np.exp(20 * rng.normal(size=m)).clip(0, 1e38),
        lambda: rng.integers(0, 3, m),
        lambda: np.sort(rng.random(m)),
        lambda: np.full(m, 0.25),
        lambda: rng.choice(AWKWARD, m),
    ]
    return np.array([kinds[i % len(kinds)]() for i in range(rows)], np.float32)


def awkward_targets(rng, n):
    """Predictions and targets: decimal, tied, mostly exact, on a large offset, whole, and tiny."""
    noise, exact = rng.normal(size=n), rng.random(n)
    decimal, prices = np.round(rng.normal(size=n), 1), rng.integers(1, 30, n) - 0.01
    times = 1.7e9 + rng.uniform(0, 1e5, n)
    yield decimal, np.round(decimal + noise, 1)
    yield np.full(n, 0.5), np.full(n, 0.7)
    yield prices, np.where(exact < 0.95, prices, prices + 1)
    yield times, np.where(exact < 0.6, times, times + 5 * noise)
    yield times, times + 300 * noise
    yield times.astype(int), (times + 5 * noise).astype(int)
    yield np.zeros(n), 1e-50 * noise


def classifier(rng, n, num_labels, sharpness=2.0):
    """Calibrated probabilities, and labels drawn from them."""
    logits = sharpness * rng.normal(size=(n, num_labels))
    probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    return probs.astype(np.float32), (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def rounded(x):
    """Exact values in JAX's default float, which is float64 with x64 on."""
    return np.asarray(x, jax.dtypes.canonicalize_dtype(float))


def assert_just_wider(interval, exact, atol=1e-5):
    """An interval holds the exact `(lower, upper)`, and is wider by rounding only."""
    found, exact = np.asarray(interval, float), np.asarray(exact, float)
    np.testing.assert_allclose(found, exact, rtol=1e-6, atol=atol)
    assert (found[0] <= exact[0]).all() and (exact[1] <= found[1]).all()


def every_way(fn, *args):
    """`fn`'s result eagerly, under jit, and under vmap."""
    yield fn(*args)
    yield jax.jit(fn)(*args)
    yield jax.tree.map(lambda x: x[1], jax.vmap(fn)(*jax.tree.map(lambda x: jax.numpy.stack([x, x]), args)))


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program compiled inside the block."""
    compiled = []

    def listen(event, *_, **details):
        if "backend_compile" in event:
            compiled.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def assert_rate(flags, p):
    """Independent flags are as frequent as Binomial(n, p) allows, but for one run in a million."""
    low, high = stats.binom.interval(1 - 1e-6, np.size(flags), p)
    assert low <= np.sum(flags) <= high, f"rate {np.mean(flags)}, expected {p}"


def assert_rate_at_most(flags, p):
    assert np.sum(flags) <= stats.binom.isf(1e-6, np.size(flags), p), f"rate {np.mean(flags)}, limit {p}"
