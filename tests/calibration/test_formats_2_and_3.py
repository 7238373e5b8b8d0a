"""What releases c036456 and df39cf6 stored opens, and their calls give what they gave."""

import functools
import pickle
from functools import partial
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import stored_cases_2
import stored_cases_3
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_just_wider
from stored_cases_3 import CASES, start

import jaxconf as jc

WRITERS = {2: stored_cases_2, 3: stored_cases_3}
QUICK = {2: ("lac", "module", "cqr"), 3: ("saps", "confident", "lac-weighted", "joint", "object")}


def folder(number):
    return Path(stored_cases_2.__file__).parent / "stored" / f"format-{number}"


@functools.cache
def expected(number):
    return dict(np.load(folder(number) / "expected.npz"))


@functools.cache
def pickled(number):
    return pickle.loads((folder(number) / "all.pickle").read_bytes())


@functools.cache
def restored(number, name):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder(number) / name)


def each(group):
    return [
        pytest.param(number, name, marks=[] if name in QUICK[number] else pytest.mark.thorough)
        for number, writer in WRITERS.items()
        for name in getattr(writer, group)
    ]


def assert_predicts(found, number, name):
    then = expected(number)[name]
    if "conditional" in name:  # its thresholds are computed, not selected, and allow for rounding
        assert_allclose(found, then, atol=1e-3)
    elif found.dtype == bool:
        assert_array_equal(found, then)
    elif isinstance(CASES[name.removeprefix("batched-")], stored_cases_3.RegionCase):
        assert_allclose(found, then, rtol=1e-6, atol=1e-5)
    else:
        assert_just_wider(found, then)


def assert_differs_only_where_lac_saturated(found, number, name):
    """Today's sets leave out labels that were there only because `1 - p` rounded to the threshold."""
    then = expected(number)[name]
    assert (found <= then).all()
    lac = np.broadcast_to(1 - stored_cases_3.CONFIDENT, then.shape)
    for found_sets, old_sets, scores in zip(found, then, lac, strict=True):
        assert (scores[found_sets != old_sets] == scores[old_sets].max()).all()


@pytest.mark.parametrize(("number", "name"), each("CASES"))
def test_calibrations_predict_what_they_did(number, name):
    case = CASES[name]
    template = case.calibrate(rows=0)
    upgraded = jc.upgrade(restored(number, "calibrations")[name], like=template)
    is_same_tree = jax.tree.structure(upgraded) == jax.tree.structure(template)
    assert is_same_tree == (name != "density")  # which keeps the order that its bins had
    for calibration in (pickled(number)["calibrations"][name], upgraded):
        assert_predicts(case.predict(calibration), number, name)

    if name == "confident":
        assert_differs_only_where_lac_saturated(case.predict(case.calibrate()), number, name)
    elif name != "given":  # its scores are probabilities, on which no new calibration is made
        assert_predicts(case.predict(case.calibrate()), number, name)


@pytest.mark.parametrize(("number", "name"), each("BATCHED"))
def test_calibrators_go_on(number, name):
    upgraded = jc.upgrade(restored(number, "calibrators")[name], like=start(name, rows=0))
    check = assert_differs_only_where_lac_saturated if name == "confident" else assert_predicts
    for calibrator in (pickled(number)["calibrators"][name], upgraded, start(name)):
        check(CASES[name].finish(calibrator), number, f"batched-{name}")


def test_a_stored_threshold_of_lac_reads_as_it_did():
    for name in ("lac", "confident", "lac-classes"):
        (then,) = (x for path, x in restored(3, "calibrations")[name].items() if path.startswith("threshold"))
        assert_array_equal(pickled(3)["calibrations"][name].threshold, then, strict=True)


def test_a_pickle_keeps_the_names_of_its_columns():
    reordered = CASES["frame"].rows(slice(5))["outputs"].iloc[:, ::-1]
    with pytest.raises(ValueError, match="Select them in that order"):
        pickled(3)["calibrations"]["frame"].predict(reordered)


REFUSED = {
    "like= is made for 'threshold of margin'": lambda tree: (tree["lac"], CASES["margin"].calibrate(rows=0)),
    "like= has 'other'": lambda tree: ({"a": tree["lac"]}, {"a": CASES["lac"].calibrate(rows=0), "other": 1}),
    "The checkpoint has 'aps": lambda tree: (tree, {"lac": CASES["lac"].calibrate(rows=0)}),
    "has no threshold of": lambda tree: (tree, CASES["lac"].calibrate(rows=0)),
}


@pytest.mark.parametrize(("message", "arguments"), REFUSED.items(), ids=REFUSED)
def test_upgrade_refuses_another_template(message, arguments):
    stored, like = arguments(restored(3, "calibrations"))
    with pytest.raises(ValueError, match=message):
        jc.upgrade(stored, like=like)


@pytest.mark.thorough
@pytest.mark.parametrize(("number", "writer"), WRITERS.items(), ids=WRITERS)
def test_the_states_of_streams_go_on(number, writer):
    template = {name: begin() for name, (begin, _) in writer.STREAMS.items()}
    with ocp.StandardCheckpointer() as checkpointer:
        directly = checkpointer.restore(folder(number) / "states", template)
    for states in (
        pickled(number)["states"],
        directly,
        jc.upgrade(restored(number, "states"), like=template),
    ):
        for name, state in states.items():
            assert_allclose(
                writer.go_on(name, state), expected(number)[f"later-{name}"], 1e-5, 1e-6, err_msg=name
            )


@pytest.mark.thorough
@pytest.mark.parametrize(("number", "writer"), WRITERS.items(), ids=WRITERS)
def test_results_open_and_repeat(number, writer):
    today = writer.results()
    for stored in (pickled(number)["results"], jc.upgrade(restored(number, "results"), like=today)):
        for name, result in today.items():
            assert type(stored[name]) is type(result)
            if name == "slab":  # it now standardizes the features, and so searches other directions
                assert jax.tree.structure(stored[name]) == jax.tree.structure(result)
                continue
            # Sums of floats depend on the compiler, and the ends of intervals allow for rounding.
            atol = 1e-5 if name in ("bands", "boxes", "cv-plus", "interval", "samples", "trials") else 0
            close = partial(
                assert_allclose, rtol=1e-4 if name == "ridge" else 2e-6, atol=atol, err_msg=name, strict=True
            )
            pair = (stored[name].values, result.values) if name == "trials" else (stored[name], result)
            jax.tree.map(close, *pair)
        name = "sets" if number == 2 else "named"
        assert str(stored[name]) == str(today[name])


def test_results_without_the_logarithm_of_their_volumes_are_upgraded(key):
    case = CASES["ellipsoid"]
    methods = {"x": jc.Method(case.outputs, score=case.score)}
    comparison = jc.compare(key, methods, case.labels, 0.4, num_calibration=19, num_splits=2)
    stored = vars(comparison) | {"metrics": {"volume": comparison.metrics["volume"]}}
    assert "log_volume" in comparison.metrics
    assert list(jc.upgrade(stored, like=comparison).metrics) == ["volume"]

    trials = jc.compare_trials(
        key, lambda key: {"x": {"volume": 1.0, "log_volume": 0.0}}, num_trials=2, jit=False
    )
    stored = {"numbers": trials.numbers, "values": {"x": {"volume": np.array([2.0, 4.0])}}}
    stored["_reported"] = {"x": {"volume": np.array(True)}}
    assert jc.upgrade(stored, like=trials).summary()["volume"].tolist() == [3]
