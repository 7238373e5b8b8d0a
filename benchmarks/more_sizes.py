"""Calibration sets of five more sizes after a first: `python more_sizes.py RESULT.npz SCALE HOW`.

HOW is `padded`, for eager calls, or `exact`. That puts `calibrate` under `jit`, where it does not pad.
"""

import sys
import time

import jax
import numpy as np
import sweep

import jaxconf as jc

SIZES = 100, 200, 300, 500, 700, 1000


def threshold(probs, labels):
    return jc.calibrate(probs, labels, 0.1).threshold


if __name__ == "__main__":
    file, scale, how = sys.argv[1:]
    first, *others = (max(int(size * float(scale)), 1) for size in SIZES)
    _, probs, labels = sweep.simulated_pool(others[-1], 10)
    call = threshold if how == "padded" else jax.jit(threshold)
    jax.block_until_ready(call(probs[:first], labels[:first]))
    start = time.perf_counter()
    result = np.array([call(probs[:m], labels[:m]) for m in others])
    np.savez(file, seconds=time.perf_counter() - start, result=result)
