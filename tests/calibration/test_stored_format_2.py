"""What release c036456 stored opens, and its calls give what they gave."""

import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import stored_cases_2
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_just_wider
from stored_cases_2 import BATCHED, CASES, STREAMS

FOLDER = Path(stored_cases_2.__file__).parent / "stored" / "format-2"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))
QUICK = "lac", "saps", "module", "cqr", "joint", "object"


def each(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.thorough) for name in names]


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((FOLDER / "all.pickle").read_bytes())


def restore(name, template):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / name, template)


def blank(make):
    """A template, made without compiling."""

    def zeros(x):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jax.random.key(0) if is_key else np.zeros(x.shape, x.dtype)

    return jax.tree.map(zeros, jax.eval_shape(make))


@pytest.fixture(scope="module")
def calibrations():
    return restore("calibrations", {name: blank(partial(x.calibrate, rows=0)) for name, x in CASES.items()})


@pytest.fixture(scope="module")
def calibrators():
    return restore("calibrators", {name: blank(partial(CASES[name].start, rows=0)) for name in BATCHED})


def assert_predicts(found, name):
    if "conditional" in name:  # its thresholds are computed, not selected, and allow for rounding
        assert_allclose(found, EXPECTED[name], atol=1e-3)
    elif found.dtype == bool:
        assert_array_equal(found, EXPECTED[name])
    else:
        assert_just_wider(found, EXPECTED[name])


@pytest.mark.parametrize("name", each(CASES))
def test_calibrations_predict_what_they_did(pickled, calibrations, name):
    for calibration in (pickled["calibrations"][name], calibrations[name], CASES[name].calibrate()):
        assert_predicts(CASES[name].predict(calibration), name)


@pytest.mark.parametrize("name", each(BATCHED))
def test_calibrators_go_on(pickled, calibrators, name):
    for calibrator in (pickled["calibrators"][name], calibrators[name], CASES[name].start()):
        assert_predicts(CASES[name].finish(calibrator), f"batched-{name}")


@pytest.mark.thorough
def test_the_states_of_streams_go_on(pickled):
    template = {name: start() for name, (start, _) in STREAMS.items()}
    for states in (pickled["states"], restore("states", template)):
        for name, state in states.items():
            assert_allclose(
                stored_cases_2.go_on(name, state), EXPECTED[f"later-{name}"], 1e-5, 1e-6, err_msg=name
            )


@pytest.mark.thorough
def test_results_open_and_repeat(pickled):
    today = stored_cases_2.results()
    for stored in (pickled["results"], restore("results", jax.tree.map(jax.numpy.zeros_like, today))):
        for name, result in today.items():
            # Sums of floats depend on the compiler, and ridge's ends carry an allowance for rounding.
            close = partial(
                assert_allclose, rtol=1e-4 if name == "ridge" else 2e-6, err_msg=name, strict=True
            )
            jax.tree.map(close, stored[name], result)
    assert str(pickled["results"]["sets"]) == str(today["sets"])
