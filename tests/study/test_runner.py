"""The runner behind `simulate` and `compare_trials`: any results, today's code, and no hang."""

import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc
from jaxconf._kernels import jaxprs
from jaxconf._kernels.retrace import trace


def number(key):
    return (jax.random.key_data(key)[0] % 1024).astype(float)


def numbers(key, count):
    return np.asarray(jax.random.key_data(jax.random.split(key, count)))[:, 0] % 1024


def test_results_may_be_keys_or_nothing_or_fill_a_part(key):
    def trial(key):
        return {"key": key, "none": None, "large": jnp.full(2**15, number(key), jnp.bfloat16)[None]}

    result = jc.simulate(key, trial, num_trials=21)
    assert (result["key"] == jax.random.split(key, 21)).all()
    assert result["none"] is None
    assert_array_equal(result["large"][:, 0, -1], numbers(key, 21).astype(jnp.bfloat16))
    assert jc.simulate(key, lambda key: (), num_trials=3) == ()


def test_a_changed_trial_is_seen(key, x64):
    now = {"offset": np.array([1 + 2**-40])}

    def trial(scale, key):
        return scale * number(key) + jnp.asarray(now["offset"])[0]

    jc.simulate(key, Partial(trial, 1.0), num_trials=100)
    now["offset"] = now["offset"] + 1
    result = jc.simulate(key, Partial(trial, 3.0), num_trials=1999)
    assert_array_equal(result, 3 * numbers(key, 1999) + 2 + x64 * 2**-40)


def test_a_trial_may_close_over_a_tracer(key):
    def total(scale, progress=False):
        return jc.simulate(key, lambda key: scale * number(key), num_trials=67, progress=progress).sum()

    assert jax.grad(total)(1.0) == numbers(key, 67).sum()
    with pytest.raises(ValueError, match="progress=True"):
        jax.jit(lambda: total(1.0, progress=True))()
    assert jax.eval_shape(lambda: jc.simulate(key, number, num_trials=10**9)).shape == (10**9,)


def test_a_trial_that_calls_python_is_never_entered_twice_at_once(key):
    lock = threading.Lock()

    def alone(_):
        free = lock.acquire(blocking=False)
        threading.Event().wait(0.002)
        if free:
            lock.release()
        return np.bool_(free)

    def trial(key):
        return io_callback(alone, jax.ShapeDtypeStruct((), bool), jnp.zeros(2**18).at[0].set(number(key)))

    assert jc.simulate(key, trial, num_trials=20).all()


def test_no_lapack_call_keeps_a_batch(rng, monkeypatch):
    monkeypatch.setattr(jaxprs, "_BATCHES_CAN_HANG", True)
    x = rng.normal(size=(2, 3, 4, 4)).astype("f4")
    a = x @ x.mT + np.eye(4, dtype="f4")

    def fn(a):
        inner = jax.lax.cond(a[0, 0, 0, 0] > 0, jnp.linalg.cholesky, jnp.zeros_like, a)
        return jnp.linalg.solve(a, x), inner, jnp.linalg.eigvalsh(a), jnp.linalg.qr(a, "r")

    traced = trace(fn, a)
    looped = traced._replace(computation=jaxprs.one_matrix_at_a_time(traced.computation))
    text = (lowered := jax.jit(lambda a: looped(a)).lower(a)).as_text()
    calls = [line for line in text.splitlines() if "custom_call @lapack" in line]
    assert len(calls) >= 5
    assert not any("x4x4x" in line for line in calls)
    expected = np.linalg.solve(a, x), np.linalg.cholesky(a), np.linalg.eigvalsh(a), np.linalg.qr(a, "r")
    for found, wanted in zip(lowered.compile()(a), expected, strict=True):
        assert_allclose(found, wanted, atol=1e-4)


def test_trials_that_solve_linear_systems_finish_on_two_cores():
    script = Path(__file__).with_name("solving_trials.py")
    assert subprocess.check_output([sys.executable, script], text=True, timeout=200).strip() == "finished"
