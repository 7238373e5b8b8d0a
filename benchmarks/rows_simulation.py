"""A simulation that refits its models."""

from functools import partial

import jax
import numpy as np
import simulation
from case import ColdCase, fresh_process
from numpy.testing import assert_allclose


def check(scale, result, _):
    """The first trial of the first and the last cell, against NumPy on the same draws."""
    grid, key = simulation.settings(scale)[0], jax.random.fold_in(jax.random.key(0), 0)
    for i in (0, -1):
        drawn = simulation.jax_data(key, *(values[i] for values in grid.values()))
        expected = simulation.numpy_trial(*(np.asarray(x, float) for x in drawn))
        assert_allclose(result["table"][:, :, i, i, i, 0], expected, rtol=5e-3)


def title(scale):
    grid, num_trials = simulation.settings(scale)
    return f"Simulation with refits, {np.prod([len(x) for x in grid.values()])} x {num_trials:,} trials"


def running(scale):
    ours, numpy = (partial(fresh_process, "simulation.py", x, "running", scale) for x in ("jaxconf", "numpy"))
    return ColdCase(f"{title(scale)}, running time", ours, partial(check, scale), numpy, compiling="left out")


def cold(scale):
    ours, numpy, floor = (
        partial(fresh_process, "simulation.py", how, "whole", scale) for how in ("jaxconf", "numpy", "floor")
    )
    more = {f"{title(scale)}, cold; against the same trials with no conformal step": floor}
    return ColdCase(f"{title(scale)}, cold", ours, partial(check, scale), numpy, more)


def stored(scale):
    ours, bare = (partial(fresh_process, "simulation.py", x, "running", scale) for x in ("stored", "jaxconf"))
    work = f"{title(scale)}, running time with a store; against the same without"
    return ColdCase(work, ours, partial(check, scale), bare, compiling="left out")


CASES = {"simulation": running, "simulation-cold": cold, "simulation-store": stored}
