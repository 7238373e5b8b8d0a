"""A first call on over a million entries: `python first_large_call.py RESULT.npz SCALE NAME MASK`.

MASK is `none`, or `ones` for a mask that keeps every entry.
"""

import sys
import time

import jax
import numpy as np

import jaxconf as jc


def miss_rate(probs, labels, where):
    return jc.calibrate(probs, labels, 0.1, rule=jc.rules.MissRate(), where=where).threshold


def evaluate(probs, labels, where):
    return jc.metrics.evaluate(probs > 0.3, labels, where=where)["size"]


def per_output(probs, labels, where):
    score = jc.regression.PerOutput(jc.regression.Residual())
    return jc.calibrate(probs[..., 1], labels.astype("f4"), 0.1, score=score, where=where).threshold


CALLS = {"MissRate": miss_rate, "evaluate": evaluate, "PerOutput": per_output}


def shape_at(scale):
    return max(int(1100 * scale), 20), 1000


if __name__ == "__main__":
    file, scale, name, mask = sys.argv[1:]
    rng = np.random.default_rng(0)
    chance = rng.random(shape_at(float(scale)), "f4")
    probs = np.stack([1 - chance, chance], axis=-1)
    labels = (rng.random(chance.shape) < chance).astype("i4")
    where = np.ones(labels.shape, bool) if mask == "ones" else None
    jax.block_until_ready(jax.random.key(0))  # starting the backend is not the call's work
    start = time.perf_counter()
    result = np.asarray(CALLS[name](probs, labels, where))
    np.savez(file, seconds=time.perf_counter() - start, result=result)
