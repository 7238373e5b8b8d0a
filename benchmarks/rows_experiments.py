"""Whole experiments with the three functions, against a parallel numba loop."""

from functools import partial

import baselines
import jax
import numpy as np
from case import Case, on_device
from numpy.testing import assert_allclose

import jaxconf as jc


def experiment(key, cal, test):
    sets = jc.set_mask(test, jc.quantile_threshold(cal, 0.1))
    return sets.mean(), jc.randomized_pvalues(key, cal, test).mean()


def experiments(scale, count, m, n, num_labels, overlapped=False):
    """numba is handed the uniform draws, which jaxconf makes in the time that is measured."""
    import numba_loops  # here, so that the other rows run without numba

    count = max(int(count * scale), 2)
    rng = np.random.default_rng(0)
    cal, host_cal = on_device(rng.random((count, m), "f4"))
    test, host_test = on_device(rng.random((count, n, num_labels), "f4"))
    keys = jax.random.split(jax.random.key(0), count)
    u = 1 - np.asarray(jax.vmap(lambda key: jax.random.uniform(key, (n,), "f4"))(keys))
    loop = partial(numba_loops.experiments, host_cal, host_test, u, baselines.rank(m, 10), overlapped)
    baseline = "numba with overlapped searches" if overlapped else "numba"
    return Case(
        f"{count:,} experiments, m = {m:,}, {n:,} x {num_labels} test scores; against {baseline}",
        partial(jax.jit(jax.vmap(experiment)), keys, cal, test),
        lambda means: assert_allclose(means, loop(), rtol=1e-5),
        loop,
    )


CASES = {
    "experiments-small": partial(experiments, count=20_000, m=24, n=100, num_labels=1),
    "experiments": partial(experiments, count=4000, m=500, n=100, num_labels=10),
    "experiments-large": partial(experiments, count=400, m=5000, n=1000, num_labels=10),
    "experiments-overlapped": partial(experiments, count=4000, m=500, n=100, num_labels=10, overlapped=True),
}
