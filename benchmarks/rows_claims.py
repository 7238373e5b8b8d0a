"""Claim scores and votes."""

from functools import partial

import jax
import numpy as np
from case import Case, on_device
from numpy.testing import assert_array_equal

import jaxconf as jc

BLOCK = 2**16  # entries that NumPy works on at once, so that its temporaries stay in cache


def in_blocks(function, *arrays):
    step = BLOCK // arrays[0].shape[1]
    starts = range(0, len(arrays[0]), step)
    return np.concatenate([function(*(x[start : start + step] for x in arrays)) for start in starts])


def numpy_no_wrong(confidence, wrong):
    """Confidences are positive, so a product masks them. NumPy's maximum is faster down columns."""
    largest = np.ascontiguousarray((confidence * wrong).T).max(axis=0)
    return np.where(largest > 0, largest, -np.inf)


def numpy_two_wrong(confidence, wrong):
    third = np.sort(confidence * wrong, axis=1)[:, -3]
    return np.where(third > 0, third, -np.inf)


def numpy_precision(confidence, wrong):
    """One sort of integers, with the mark in the lowest bit. At least 4 in 5 claims must be right."""
    packed = np.sort(confidence.view("u4") << 1 | wrong, axis=1).T[::-1].copy()
    falling = (packed >> 1).view("f4")
    allowed = np.arange(1, len(packed) + 1, dtype="u4")[:, None] // 5
    fails = (packed & 1).cumsum(axis=0, dtype="u4") > allowed
    fails[:-1] &= falling[:-1] > falling[1:]
    largest = (falling * fails).max(axis=0)
    return np.where(largest > 0, largest, -np.inf)


def claims(scale, baseline, title="", **criterion):
    rng = np.random.default_rng(0)
    confidence = 1 - rng.random((int(100_000 * scale), 32), "f4")
    wrong = rng.random(confidence.shape) > confidence**0.25
    ours, host = zip(on_device(confidence), on_device(wrong), strict=True)
    numpy = partial(in_blocks, baseline, *host)
    return Case(
        f"Claim scores, {len(confidence):,} x 32{title}",
        partial(jax.jit(partial(jc.risk.claim_scores, **criterion)), *ours),
        lambda scores: assert_array_equal(scores, numpy()),
        numpy,
    )


def numpy_vote(*sets):
    votes = sets[0].astype("u1")
    for voter in sets[1:]:
        votes += voter.view("u1")
    return votes > len(sets) // 2


def vote(scale):
    rng = np.random.default_rng(0)
    n = int(100_000 * scale)
    ours, host = zip(*(on_device(rng.random((n, 100), "f4") < 0.5) for _ in range(10)), strict=True)
    numpy = partial(in_blocks, numpy_vote, *host)
    return Case(
        f"Vote of ten sets, {n:,} x 100",
        partial(jax.jit(jc.vote), ours),
        lambda sets: assert_array_equal(sets, numpy()),
        numpy,
    )


CASES = {
    "claims": partial(claims, baseline=numpy_no_wrong),
    "claims-two-wrong": partial(claims, baseline=numpy_two_wrong, title=", two may be wrong", max_wrong=2),
    "claims-precision": partial(claims, baseline=numpy_precision, title=", precision 0.8", min_precision=0.8),
    "vote": vote,
}
