"""A user's code runs as it is now, with its data as it is now, and is then let go."""

import gc
import subprocess
import sys
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc
from jaxconf._kernels.retrace import retrace

X = np.arange(3, dtype="f4")
SIZE = 100_000  # JAX leaves arrays above a few hundred entries out of a module's text


# Each of these runs `value()` inside the user's code of one public function, and returns what it gave.


def through_compare_trials(value):
    def trial(key):
        return {"x": {"y": value() + 0.0 * jax.random.key_data(key)[0]}}

    return jc.compare_trials(jax.random.key(0), trial, num_trials=2).values["x"]["y"][0]


def through_simulate(value):
    return jc.simulate(jax.random.key(0), lambda key: value(), num_trials=2)[0]


def through_cross_fit(value):
    return jc.cross_fit(lambda x, y, new_x: 0 * new_x + value(), X[:2], X[:2], X, num_folds=2)[0][0]


def through_full_pvalues(value):
    """The candidates below the value are the ones that score higher than the only example."""
    p = jc.full.pvalues(lambda x, y: jnp.where(x > 0, value() - y, 0), [0.0], [0.0], [1.0], np.arange(128.0))
    return (np.asarray(p) < 1).sum()


def through_compare(value):
    def method(key, calibrates, alpha):
        return jnp.zeros(3), jnp.full(3, value())

    result = jc.compare(jax.random.key(0), {"x": method}, X, 0.1, num_calibration=1, num_splits=1)
    return result.size["x"][0]


EVERY_CALL = pytest.mark.parametrize(
    "through",
    [
        through_compare_trials,
        through_cross_fit,
        through_full_pvalues,
        pytest.param(through_simulate, marks=pytest.mark.thorough),
        pytest.param(through_compare, marks=pytest.mark.thorough),
    ],
)


@EVERY_CALL
def test_each_model_inside_a_jit_gives_its_own_results(through):
    def apply(params):
        return jnp.max(params)

    for level in (1, 9):
        model = jax.jit(partial(apply, jnp.full(SIZE, level, "f4")))
        assert through(model) == level


@EVERY_CALL
def test_arrays_that_change_in_place_are_seen(through):
    floats = np.zeros(SIZE, np.float64)
    integers = np.zeros(SIZE, np.int64)
    gc.disable()  # JAX reuses its 32-bit copy of an array for as long as anything holds that copy
    try:
        for level in (1, 10, 100):
            floats[:] = level
            integers[:] = level
            found = through(lambda: (jnp.max(floats) + jnp.asarray(integers)[-1]) / 2)
            assert_allclose(found, level)
    finally:
        gc.enable()


@EVERY_CALL
def test_the_data_is_freed(through):
    def study():
        on_host = np.ones(SIZE, "f4")
        on_device = jnp.ones(SIZE)
        assert through(lambda: jnp.max(on_host) + jax.jit(lambda: on_device.max())()) == 2
        return weakref.ref(on_host), weakref.ref(on_device)

    references = study()
    gc.collect()
    assert [reference() is None for reference in references] == [True, True]


def test_callbacks_are_told_apart():
    for factor in (2, 3):

        def fn(x, factor=factor):
            return jax.pure_callback(lambda x: factor * np.asarray(x), jax.ShapeDtypeStruct((3,), "f4"), x)

        assert_array_equal(retrace(fn, X)(X), factor * X)


def test_it_works_under_a_callers_transforms():
    def outer(scale):
        return retrace(lambda x: scale * x, X)(X).sum()

    assert_array_equal(jax.jit(jax.vmap(jax.grad(outer)))(jnp.ones(2)), [3, 3])


REPEATED_STUDY = """
import pathlib, sys, jax, numpy as np, jaxconf as jc
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
for level in (1, 2):
    data = np.full(1000, level, "f4")
    def trial(key):
        scores = data + 0 * jax.random.uniform(key, (1000,))
        return {"x": {"y": jc.quantile_threshold(scores, 0.1)}}
    result = jc.compare_trials(jax.random.key(level), trial, num_trials=64 * level)
    print(result.values["x"]["y"].mean(), len(list(pathlib.Path(sys.argv[1]).iterdir())))
"""


@pytest.mark.thorough
def test_the_persistent_cache_serves_a_study_with_new_data(tmp_path):
    printed = subprocess.check_output(
        [sys.executable, "-c", REPEATED_STUDY, tmp_path], text=True, timeout=200
    )
    first, programs, second, programs_after = map(float, printed.split())
    assert (first, second) == (1, 2)
    assert programs_after == programs > 0
