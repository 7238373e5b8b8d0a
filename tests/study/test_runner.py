"""The runner behind `simulate` and `compare_trials`: any results, today's code, and no hang."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info, threadpool_limits

import jaxconf as jc
from jaxconf._kernels import jaxprs
from jaxconf._kernels.retrace import trace
from jaxconf._study import runner
from jaxconf._study.simulate import trial_jobs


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


def test_overlapping_studies_leave_blas_as_they_found_it():
    def blas_threads():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        first = runner._ONE_BLAS_THREAD.held()
        second = runner._ONE_BLAS_THREAD.held()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() == {1}
        second.__exit__(None, None, None)
        assert blas_threads() == {2}


@pytest.mark.parametrize(("seconds_a_trial", "later_size"), [(0.011, 8), (1e-6, 2000), (60, 4)])
def test_parts_last_a_tenth_of_a_second_so_that_ctrl_c_is_prompt(monkeypatch, seconds_a_trial, later_size):
    clock = [0.0]
    monkeypatch.setattr(runner.time, "perf_counter", lambda: clock[0])

    def run(numbers):
        clock[0] += seconds_a_trial * len(numbers)

    task = runner.Task(run, [range(9000), range(9500, 9503)], smallest_part=4, largest_part=2000)
    parts = [part.numbers for part in runner.run_parts([task], None, queued=1, in_order=True)]
    assert [len(part) for part in parts[:3]] == [4, later_size, later_size]
    assert [i for part in parts for i in part] == [*range(9000), 9500, 9501, 9502]


def test_a_slow_part_holds_back_a_later_error_but_no_result():
    may_end = threading.Event()

    def run(numbers):
        if numbers[0] == 0:
            assert may_end.wait(60)
        if numbers[0] == 2:
            raise KeyError(2)

    with ThreadPoolExecutor(2) as pool:
        parts = runner.run_parts([runner.Task(run, [range(3)], 1, 1)], pool, queued=9, in_order=False)
        assert next(parts).numbers == range(1, 2)
        may_end.set()
        assert next(parts).numbers == range(1)
        with pytest.raises(KeyError):
            next(parts)


def test_blocks_are_sized_for_the_device_that_holds_the_arrays(key, monkeypatch):
    def block(key):
        def trial(key, _):
            return number(key)

        return trial_jobs(trial, trace(trial, key, None), key, [None], None).block

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert block(key) > 64
    assert block(jax.device_put(key, jax.devices("cpu")[0])) == 64
    with jax.default_device(jax.devices("cpu")[0]):
        assert block(key) == 64
