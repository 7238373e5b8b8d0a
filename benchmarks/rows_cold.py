"""Whole jobs, timed from the start of a process."""

from collections import ChainMap
from functools import partial
from statistics import geometric_mean

import jax
import numpy as np
import sweep
from case import ColdCase, fresh_process, unpacked
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc

LAST_RELEASE = "df39cf6"
CALLS = "lac", "aps", "residual"


def check_fixed_scores(scale, num_labels, result, _):
    """Exactly, with the same scores and on the same first splits. NumPy's own scores must be close."""
    (_, probs, labels), (sizes, _) = sweep.pool(scale, num_labels), sweep.settings(scale)
    matrices = np.array(sweep.scored_once(probs))
    u = np.asarray(jc.scores.topk(probs, key=jax.random.key(1))).min(axis=1)
    assert_allclose(sweep.numpy_scorer(probs)(u), matrices, atol=1e-5)
    masks = [jc.random_splits(jax.random.key(0), len(labels), num_calibration=m, num_splits=3) for m in sizes]
    for i, times_chosen in enumerate(np.sum(masks, axis=0)):
        expected = sweep.numpy_split(matrices, labels, np.argsort(-times_chosen), sizes)
        assert_array_equal(result["table"][..., i, :], expected)


def check_fresh_draws(scale, num_labels, result, _):
    """The two sides draw differently, so mean coverage must agree within six standard errors."""
    ours = result["table"][..., 1]
    _, probs, labels = sweep.pool(scale, num_labels)
    theirs = sweep.with_numpy(probs, labels, sweep.settings(scale)[0], 60, fresh=True)[..., 1]
    error = np.concatenate([ours, theirs], axis=-1).std(axis=-1) * np.sqrt(1 / ours.shape[-1] + 1 / 60)
    assert (abs(ours.mean(axis=-1) - theirs.mean(axis=-1)) <= 6 * error + 1e-6).all()


def cold_sweep(scale, how, draws, title, num_labels=10):
    return ColdCase(
        f"A paper's sweep of {sweep.pool(scale, num_labels)[0]} {title}, cold",
        partial(fresh_process, "sweep.py", how, draws, scale, num_labels),
        partial(check_fresh_draws if draws == "fresh" else check_fixed_scores, scale, num_labels),
        partial(fresh_process, "sweep.py", "numpy", draws, scale, num_labels),
    )


def against_release(work, run, rtol=0, compiling="included"):
    """`run(path=...)` with today's jaxconf and with the last release's, which must agree up to rounding."""

    def released():
        with unpacked(LAST_RELEASE) as path:
            return run(path=path)

    def check(ours, theirs):
        for name, expected in theirs.items():
            assert_allclose(ours[name], expected, rtol=rtol, atol=1e-5, err_msg=name)

    return ColdCase(f"{work}; against release {LAST_RELEASE}", run, check, released, compiling=compiling)


def first_study(scale):
    work = f"First study of {sweep.pool(scale)[0]}, with compilation"
    return against_release(work, partial(fresh_process, "first_study.py", scale))


def first_calls(scale):
    def run(path=None):
        answers = [fresh_process("first_calls.py", "first", scale, name, path=path) for name in CALLS]
        times, results = zip(*answers, strict=True)
        return geometric_mean(times), ChainMap(*results)

    return against_release(f"First {calls_title(scale)}", run)


def warm_calls(scale):
    run = partial(fresh_process, "first_calls.py", "warm", scale, *CALLS)
    return against_release(f"Warm {calls_title(scale)}", run, compiling="left out")


def calls_title(scale):
    return f"`calibrate` and `predict`, {int(1000 * scale):,} rows: geometric mean of LAC, APS and residuals"


def first_conditional(scale):
    run = partial(fresh_process, "first_calls.py", "first", scale, "conditional")
    return against_release("First conditional thresholds, with compilation", run, rtol=1e-4)


CASES = {
    "sweep": partial(cold_sweep, how="compare", draws="once", title="through `compare`"),
    "sweep-studies": partial(
        cold_sweep, how="studies", draws="once", title="as a loop over `coverage_study`"
    ),
    "sweep-20": partial(
        cold_sweep, how="studies", draws="once", title="as a loop over `coverage_study`", num_labels=20
    ),
    "sweep-fresh": partial(cold_sweep, how="compare", draws="fresh", title="with fresh U in every split"),
    "first-study": first_study,
    "first-calls": first_calls,
    "warm-calls": warm_calls,
    "first-conditional": first_conditional,
}
