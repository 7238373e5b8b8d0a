"""Online methods."""

from functools import partial

import baselines
import jax
import numpy as np
from case import Case, on_device
from numpy.testing import assert_array_equal

import jaxconf as jc


def aci(scale, against_numba=False):
    m, steps = 200, 1000
    x, host = on_device(np.random.default_rng(0).random((int(1000 * scale), m + steps), "f4"))
    # Powers of two keep the level exact, so that both sides take the same path.
    run = jax.jit(jax.vmap(lambda s: jc.online.aci(s[:m], s[m:], 2**-3, step_size=2**-6).threshold))
    work = f"ACI, {len(x):,} streams of {steps:,} steps, window {m}"
    baseline = partial(baselines.aci, host, m, 2**-3, 2**-6)
    if against_numba:
        import numba_loops  # here, so that the other rows run without numba

        work += "; against numba"
        baseline = partial(numba_loops.aci, host, m, 2**-3, 2**-6)
    return Case(work, partial(run, x), lambda q: assert_array_equal(q, baseline()), baseline)


CASES = {
    "aci": aci,
    "aci-numba": partial(aci, against_numba=True),
}
