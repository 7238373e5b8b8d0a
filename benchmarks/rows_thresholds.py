"""Thresholds and p-values."""

from functools import partial

import baselines
import jax
import numpy as np
import peers
from case import Case, on_device
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc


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
    work = f"Threshold by {method or 'default'}, {rows:,} x {m:,} {kind}"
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


def eager_overhead(scale):
    """The baseline here is JAX itself, without the checks, the exact rank or the sentinel."""
    x, host = on_device(np.random.default_rng(0).random(int(100 * max(scale, 1)), "f4"))
    bare = jax.jit(lambda x: jax.numpy.sort(x)[baselines.rank(len(x), 10) - 1])
    return Case(
        f"One eager threshold of {len(x):,}, against a bare jitted sort",
        partial(jc.quantile_threshold, x, 0.1),
        lambda q: assert_array_equal([q, bare(x)], baselines.threshold(host)),
        partial(bare, x),
    )


def mapped_pvalues(scale):
    cal, host_cal = on_device(np.random.default_rng(0).random(int(100_000 * scale), "f4"))
    test, host_test = on_device(np.random.default_rng(1).random(len(cal), "f4"))

    def numpy():
        return (len(cal) + 1 - np.searchsorted(np.sort(host_cal), host_test)) / (len(cal) + 1)

    return Case(
        f"P-values under vmap, m = n = {len(cal):,}",
        partial(jax.jit(jax.vmap(jc.pvalues, (None, 0))), cal, test),
        lambda p: assert_array_equal(p, numpy().astype("f4")),
        numpy,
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


def groups(scale, num_groups, m=100_000):
    rng, m = np.random.default_rng(0), int(m * scale)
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


def masked_groups(scale):
    """The scores and groups are closed over, so the compile time shows any constant folding."""
    rng, m = np.random.default_rng(0), int(100_000 * scale)
    (x, host), (g, host_g) = on_device(rng.random(m, "f4")), on_device(rng.integers(0, 10, m, "i2"))
    masks, host_masks = on_device(rng.random((100, m), "f4") < 0.5)
    run = jax.jit(jax.vmap(lambda where: jc.group_thresholds(x, g, 0.1, num_groups=10, where=where)))

    def numpy():
        return [baselines.group_thresholds(host[i], host_g[i], 10) for i in map(np.flatnonzero, host_masks)]

    return Case(
        f"Group thresholds, 100 masks of {m:,} in 10 groups",
        partial(run, masks),
        lambda q: assert_array_equal(q, numpy()),
        numpy,
    )


def miss_rate(scale):
    """Eager `calibrate` on masks of discs, which cover a fifth of the pixels on average."""
    rng, m = np.random.default_rng(0), max(int(500 * scale), 20)
    masks = np.hypot(*np.mgrid[-64:64, -64:64])[None] < rng.uniform(10, 50, (m, 1, 1))
    logits = np.where(masks, np.float32(2), np.float32(-2)) + 2 * rng.standard_normal(masks.shape, "f4")
    ours, host = zip(on_device(1 / (1 + np.exp(-logits))), on_device(masks), strict=True)
    numpy = partial(baselines.miss_rate_threshold, *host, 0.1)
    return Case(
        f"`MissRate` calibrate, {m:,} masks of 128 x 128",
        lambda: jc.calibrate(*ours, 0.1, rule=jc.rules.MissRate()).threshold,
        lambda q: assert_allclose(q, numpy(), rtol=1e-5),
        numpy,
    )


BATCH = partial(threshold, rows=10_000, m=1000)
CASES = {
    "batch": BATCH,
    **{f"batch-{kind}": partial(BATCH, kind=kind) for kind in ("normal", "tied", "sorted", "constant")},
    "batch-default": partial(BATCH, method=None),
    "batch-lexsort": partial(BATCH, method="lexsort"),
    "long": partial(threshold, rows=100, m=100_000),
    "single": partial(threshold, rows=1, m=10_000_000),
    "single-default": partial(threshold, rows=1, m=1_000_000, method=None),
    "eager": eager,
    "eager-overhead": eager_overhead,
    "groups-10": partial(groups, num_groups=10),
    "groups-1000": partial(groups, num_groups=1000),
    "groups-10-long": partial(groups, num_groups=10, m=1_000_000),
    "groups-1000-long": partial(groups, num_groups=1000, m=1_000_000),
    "groups-masks": masked_groups,
    "pvalues": pvalues,
    "pvalues-vmap": mapped_pvalues,
    "miss-rate": miss_rate,
}
