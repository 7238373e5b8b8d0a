"""A study for the tests of the store. As a script: FOLDER START COUNT, and the call in which to be killed."""

import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxconf as jc

GRID = {"n": [2, 1], "scale": [0.5, 2.0]}


def trial(key, *, n, scale):
    x = scale * (jax.random.key_data(key)[1] % 4096).astype(float)
    return {"z": {"x": x, "each": x + jnp.arange(n, dtype=float)}, "a": {"by": {"old": x, "new": -x}}}


def is_trial(number, key):
    """In a study whose key has the seed 0."""
    return bool(key == jax.random.fold_in(jax.random.key(0), number))


def failing_at(number, key, **cell):
    if is_trial(number, key):
        raise np.linalg.LinAlgError("no fit")
    return trial(key, **cell)


if __name__ == "__main__":
    folder, start, count, fatal = sys.argv[1], *map(int, sys.argv[2:])
    calls = []

    def mortal(key, **cell):
        calls.append(cell)
        if len(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return trial(key, **cell)

    if not fatal:  # wait for the other process, so that both write at once
        print("ready", flush=True)
        input()
    jc.compare_trials(
        jax.random.key(0), mortal, num_trials=count, start=start, grid=GRID, jit=False, store=folder
    )
