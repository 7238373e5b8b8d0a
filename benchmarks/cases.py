"""The rows of the benchmark. Each builds its input at a scale and returns a `Case`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import baselines
import jax
import jax.numpy as jnp
import numpy as np
import peers
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc


@dataclass
class Case:
    work: str
    jaxconf: Callable
    check: Callable  # takes jaxconf's result, and raises unless NumPy agrees
    numpy: Callable
    share: float = 1  # the part of the work that `numpy` does; a slow loop is timed on a part and scaled
    peers: dict = field(
        default_factory=dict
    )  # name: a function that checks agreement, then gives (run, share)


def on_device(x):
    """A JAX copy of x, and a NumPy array of the same values (on CPU, of the same memory)."""
    x = jnp.asarray(x)
    return x, np.asarray(x)


def threshold(scale, rows, m, kind="uniform", method="select"):
    rows, m = (max(2, int(rows * scale)), m) if rows > 1 else (1, int(m * scale))
    rng = np.random.default_rng(0)
    draw = {
        "uniform": lambda: rng.random((rows, m), "f4"),
        "normal": lambda: rng.standard_normal((rows, m), "f4"),
        "tied": lambda: rng.integers(0, 10, (rows, m), "i1").astype("f4"),
        "sorted": lambda: np.sort(rng.random((rows, m), "f4")),
        "constant": lambda: np.ones((rows, m), "f4"),
    }
    x, host = on_device(draw[kind]().squeeze())
    one = partial(jc.quantile_threshold, alpha=0.1, method=method)
    run, numpy = jax.jit(jax.vmap(one) if rows > 1 else one), partial(baselines.threshold, host)
    work = f"Threshold by {method}, {rows:,} x {m:,} {kind}"
    others = (
        {"TorchCP": partial(peers.torchcp_threshold, host)} if (kind, method) == ("uniform", "select") else {}
    )
    return Case(work, partial(run, x), lambda q: assert_array_equal(q, numpy()), numpy, peers=others)


def eager(scale):
    x, host = on_device(np.random.default_rng(0).random(int(100 * max(scale, 1)), "f4"))
    run, numpy = partial(jc.quantile_threshold, x, 0.1), partial(baselines.threshold, host)
    others = {"TorchCP": partial(peers.torchcp_threshold, host)}
    return Case(
        f"One eager threshold of {len(x):,}",
        run,
        lambda q: assert_array_equal(q, numpy()),
        numpy,
        peers=others,
    )


def pvalues(scale):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    cal, host_cal = on_device(rng.random(int(10_000 * scale), "f4"))
    test, host_test = on_device(rng.random((int(100_000 * scale), 10), "f4"))

    def check(p):
        u = np.asarray(jc.randomized_pvalues(key, [], test[:, :1]))
        assert_allclose(p, baselines.randomized_pvalues(u, host_cal, host_test), rtol=1e-6)

    return Case(
        f"Randomized p-values, m = {len(cal):,}, {len(test):,} x 10",
        partial(jax.jit(jc.randomized_pvalues), key, cal, test),
        check,
        lambda: baselines.randomized_pvalues(rng.random((len(test), 1), "f4"), host_cal, host_test),
        peers={"crepes": partial(peers.crepes_pvalues, host_cal, host_test)},
    )


def aps(scale, n, num_labels):
    probs = np.random.default_rng(0).standard_exponential((int(n * scale), num_labels), "f4")
    probs /= probs.sum(axis=1, keepdims=True)
    probs, host = on_device(probs)
    return Case(
        f"APS, {len(probs):,} x {num_labels:,}",
        partial(jax.jit(jc.scores.aps), probs),
        lambda scores: assert_allclose(scores, baselines.aps(host, "stable"), rtol=1e-5),
        partial(baselines.aps, host),
        peers={"TorchCP": partial(peers.torchcp_aps, host)},
    )


def groups(scale, num_groups):
    rng, m = np.random.default_rng(0), int(100_000 * scale)
    (x, host), (g, host_g) = on_device(rng.random(m, "f4")), on_device(rng.integers(0, num_groups, m, "i2"))
    run, numpy = (
        jax.jit(partial(jc.group_thresholds, alpha=0.1, num_groups=num_groups)),
        partial(baselines.group_thresholds, host, host_g, num_groups),
    )
    return Case(
        f"Group thresholds, {m:,} in {num_groups:,} groups",
        partial(run, x, g),
        lambda q: assert_array_equal(q, numpy()),
        numpy,
    )


def simulated_pool(n, num_labels):
    """LAC scores of softmax(5 * normal), with labels drawn from those probabilities."""

    def row(key):
        a, b = jax.random.split(key)
        probs = jax.nn.softmax(5 * jax.random.normal(a, (num_labels,)))
        return jc.scores.lac(probs), jax.random.choice(b, num_labels, p=probs)

    return jc.simulate(jax.random.key(1), row, num_trials=n, batch_size=100)


def pool(name, scale):
    if name == "large":
        return "simulated", *simulated_pool(int(50_000 * scale), 1000)
    if "JAXCONF_DATA" not in os.environ:
        return "simulated", *simulated_pool(int(10_000 * scale), 10)
    probs, labels = (
        np.load(Path(os.environ["JAXCONF_DATA"]) / f"cifar10_{x}.npy") for x in ("probs", "labels")
    )
    rows = np.arange(int(10_000 * scale)) % 10_000
    return "CIFAR-10", jc.scores.lac(probs[rows]), jnp.asarray(labels[rows])


def study(scale, name, percents=(10,), class_conditional=False, tied=False):
    title, scores, labels = pool(name, scale)
    scores = scores.round(2) if tied else scores
    host, key, (n, num_labels) = (np.asarray(scores), np.asarray(labels)), jax.random.key(0), scores.shape
    splits, alpha = int(1000 * min(scale, 1)), [p / 100 for p in percents]
    timed = min(splits, max(2, 2 * 10**8 // (scores.size * len(percents))))
    options = {"num_calibration": n // 2, "num_splits": splits, "class_conditional": class_conditional}

    def check(result):
        expected = baselines.study(
            *host, baselines.jaxconf_splits(key, n, timed), percents, class_conditional
        )
        assert_array_equal(np.array([result.coverage, result.set_size]).T[:timed], expected.astype("f4"))

    variant = ", class-conditional" * class_conditional + ", ten alphas" * (len(alpha) > 1) + ", tied" * tied
    return Case(
        f"Study, {title} {n:,} x {num_labels:,}{variant}",
        partial(jc.coverage_study, key, scores, labels, alpha, **options),
        check,
        lambda: baselines.study(*host, baselines.permuted_splits(n, timed), percents, class_conditional),
        timed / splits,
        {} if variant else {peer: partial(peers.study, peer, *host, splits) for peer in peers.SETS},
    )


def aci(scale):
    m, steps = 200, 1000
    x, host = on_device(np.random.default_rng(0).random((int(1000 * scale), m + steps), "f4"))
    # Powers of two keep the level exact, so that both sides take the same path.
    run = jax.jit(jax.vmap(lambda s: jc.online.aci(s[:m], s[m:], 2**-3, step_size=2**-6).threshold))
    numpy = partial(baselines.aci, host, m, 2**-3, 2**-6)
    work = f"ACI, {len(x):,} streams of {steps:,} steps, window {m}"
    return Case(work, partial(run, x), lambda q: assert_array_equal(q, numpy()), numpy)


BATCH = partial(threshold, rows=10_000, m=1000)
CASES = {
    "batch": BATCH,
    **{f"batch-{kind}": partial(BATCH, kind=kind) for kind in ("normal", "tied", "sorted", "constant")},
    "batch-lexsort": partial(BATCH, method="lexsort"),
    "long": partial(threshold, rows=100, m=100_000),
    "single": partial(threshold, rows=1, m=10_000_000),
    "eager": eager,
    "groups-10": partial(groups, num_groups=10),
    "groups-1000": partial(groups, num_groups=1000),
    "pvalues": pvalues,
    "aps-10": partial(aps, n=500_000, num_labels=10),
    "aps-100": partial(aps, n=50_000, num_labels=100),
    "aps-1000": partial(aps, n=5000, num_labels=1000),
    "study": partial(study, name="cifar"),
    "study-classes": partial(study, name="cifar", class_conditional=True),
    "study-alphas": partial(study, name="cifar", percents=range(2, 21, 2)),
    "large": partial(study, name="large"),
    "large-tied": partial(study, name="large", tied=True),
    "large-classes": partial(study, name="large", class_conditional=True),
    "aci": aci,
}
