"""One file holds an object, describes it and checks itself."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import stored_cases_3
from numpy.testing import assert_array_equal
from reference import classifier
from stored_cases import Tempered
from stored_cases_3 import BATCHED, CASES, STREAMS

import jaxconf as jc
from jaxconf._files import tensor_file

PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)
CLASSES = "dog", "cat", "bird"
QUICK = "lac", "module", "cqr", "saps", "object"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "item.safetensors"


def reopened(path, item, **code):
    jc.save(path, item)
    return jc.load(path, **code)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        assert np.all(a == b) or np.array_equal(a, b, equal_nan=True)


def own_code(name):
    case = CASES[name]
    return {"score": case.score, "rule": case.rule} if name in ("module", "partial", "object") else {}


def each(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.thorough) for name in names]


@pytest.mark.parametrize("name", each(sorted(set(CASES) - {"given"})))
def test_every_kind_of_calibration(path, name):
    calibration = CASES[name].calibrate()
    loaded = reopened(path, calibration, **own_code(name))
    assert_same(loaded, calibration)
    assert_array_equal(CASES[name].predict(loaded), CASES[name].predict(calibration))


@pytest.mark.parametrize("name", each(BATCHED))
def test_a_calibrator_goes_on(path, name):
    calibrator = stored_cases_3.start(name)
    loaded = reopened(path, calibrator, **own_code(name))
    assert_array_equal(CASES[name].finish(loaded), CASES[name].finish(calibrator))


def test_a_calibrator_that_has_seen_nothing(path):
    loaded = reopened(path, jc.Calibrator(60, classes=CLASSES))
    assert loaded.update(PROBS, LABELS).calibrate(0.1).classes == CLASSES


STATES = {name: begin for name, (begin, _) in STREAMS.items() if name != "scheduled"} | {
    "risk": lambda: jc.monitor.risk_init(0.1, delta=0.05),
    "an empty window": lambda: jc.online.aci_init([], 0.1, step_size=0.05),
}


@pytest.mark.thorough
@pytest.mark.parametrize("begin", STATES.values(), ids=STATES)
def test_the_state_of_a_stream(path, begin, x64):
    assert_same(reopened(path, begin()), begin())


def test_results(path, key):
    methods = {"z": jc.Method(PROBS), "a": jc.Method(1 - PROBS, score=None)}
    groups = {"young": LABELS > 0, "all": LABELS >= 0}
    comparison = jc.compare(key, methods, LABELS, 0.1, num_calibration=40, num_splits=4, groups=groups)

    def trial(key, *, n, noise):
        return {"z": {"size": n * noise}, "a": {"size": np.nan}}

    grid = {"n": [1, 2], "noise": {"low": 0.5, "high": 2.0}}
    for result in (comparison, jc.compare_trials(key, trial, num_trials=3, grid=grid, jit=False)):
        loaded = reopened(path, result)
        assert_same(loaded, result)
        assert str(loaded) == str(result)


SERVE = """
import json, pickle, sys
import jaxconf as jc

pickle.load = pickle.loads = pickle.Unpickler = None
calibration = jc.load(sys.argv[1])
jc.load(sys.argv[1] + ".localized")
print(json.dumps(jc.decode(calibration.predict(json.loads(sys.argv[2])), calibration.classes)))
"""


def test_a_fresh_process_needs_only_the_file(path):
    score = partial(jc.scores.raps, penalty=0.01, k_reg=1)
    calibration = jc.calibrate(PROBS, np.array(CLASSES)[LABELS], 0.3, score=score, classes=CLASSES)
    jc.save(path, calibration)
    near = {"rule": jc.rules.Localized(1.0), "features": PROBS, "key": jax.random.key(0)}
    jc.save(f"{path}.localized", jc.calibrate(PROBS, LABELS, 0.3, **near))
    command = [sys.executable, "-c", SERVE, path, json.dumps(PROBS.tolist())]
    served = json.loads(subprocess.check_output(command, cwd=path.parent, timeout=120))
    assert served == [[CLASSES[k] for k in np.flatnonzero(row)] for row in calibration.predict(PROBS)]


def test_any_safetensors_reader_finds_the_description(path):
    jc.save(path, jc.calibrate(PROBS, LABELS, 0.1, score=jc.scores.aps, classes=CLASSES))
    with safetensors.safe_open(path, "numpy") as file:
        text = file.metadata()["jaxconf"]
        assert file.get_tensor("Calibration/threshold").shape == ()
    description = json.loads(text, parse_constant=pytest.fail)
    assert (description["format"], description["kind"]) == (4, "jaxconf.Calibration")
    assert "jaxconf.scores.aps" in text
    assert "bird" in text


def test_a_file_cut_short_at_any_length_is_refused(path):
    jc.save(path, jc.calibrate(PROBS, LABELS, 0.1))
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        with pytest.raises(ValueError, match="cut short"):
            jc.load(path)


def test_a_changed_description_is_refused(path):
    jc.save(path, jc.calibrate(PROBS, LABELS, 0.1))
    path.write_bytes(path.read_bytes().replace(b"scores.lac", b"scores.aps"))
    with pytest.raises(ValueError, match="description or its arrays have changed"):
        jc.load(path)


REWRITTEN = {
    "another score": ("scores.lac", "scores.aps"),
    "format 5.*Upgrade": ('"format": 4', '"format": 5'),
    "has no os.system": ("jaxconf.Calibration", "os.system"),
    "does not know": ("jaxconf.scores.lac", "jaxconf.save"),
}


@pytest.mark.parametrize(("message", "change"), REWRITTEN.items(), ids=REWRITTEN)
def test_a_description_with_a_valid_checksum_still_chooses_no_code(path, message, change):
    jc.save(path, jc.calibrate(PROBS, LABELS, 0.1))
    description, arrays = tensor_file.read(path)
    tensor_file.write(path, json.loads(json.dumps(description).replace(*change)), arrays)
    with pytest.raises(ValueError, match=message):
        jc.load(path)


def test_other_files_are_refused(path):
    with pytest.raises(FileNotFoundError):
        jc.load(path)
    path.write_bytes(pickle.dumps(jc.calibrate(PROBS, LABELS, 0.1)))
    with pytest.raises(ValueError, match="not a safetensors file"):
        jc.load(path)
    safetensors.numpy.save_file({"weights": PROBS}, path)
    with pytest.raises(ValueError, match=r"not written by jaxconf\.save"):
        jc.load(path)


def test_code_of_the_users_own_is_asked_for_and_checked(path):
    def tempered(temperature):
        return lambda probs: 1 - probs / temperature

    jc.save(path, jc.calibrate(PROBS, LABELS, 0.1, score=tempered(2.0)))
    assert jc.load(path, score=tempered(2.0)).predict(PROBS).any()
    for message, score in {
        r"<lambda>.*load\(path, score=": None,
        "no longer gives": tempered(3.0),
        "another score": jc.scores.aps,
        "with the arrays": Tempered(jnp.array(2.0)),
    }.items():
        with pytest.raises(ValueError, match=message):
            jc.load(path, score=score)


def test_the_users_code_cannot_pass_for_ours(path):
    jc.save(path, jc.calibrate(PROBS, LABELS, 0.1))
    assert jc.load(path, score=jc.scores.lac).predict(PROBS).any()
    with pytest.raises(ValueError, match="another score"):
        jc.load(path, score=jax.jit(jc.scores.lac))


@dataclasses.dataclass
class Padded:
    margin: float | None = 0.25

    def fit(self, examples, alpha):
        return jc.quantile_threshold(examples.scores, alpha, where=examples.where)

    def thresholds(self, state, features):
        return state[..., None, None] + (self.margin or 0)


def test_options_are_compared_by_value(path):
    saved = jc.calibrate(PROBS, LABELS, 0.1, rule=Padded())
    for opened in (pickle.loads(pickle.dumps(saved)), reopened(path, saved, rule=Padded(float("0.25")))):
        assert_array_equal(opened.predict(PROBS), saved.predict(PROBS))
    with pytest.raises(ValueError, match="another rule"):
        jc.load(path, rule=Padded(None))


@pytest.mark.parametrize(
    ("margin", "spelled"), [(0.25, "Padded"), (0.25, "Padded(margin=0.25)"), (None, "Padded")]
)
def test_upgrade_knows_how_defaults_and_none_were_spelled(margin, spelled):
    stored = {f"threshold of lac by {spelled} K=3 features=None": np.float32(0.5), "alpha": 0.1}
    assert jc.upgrade(stored, like=jc.calibrate(PROBS[:0], [], 0.1, rule=Padded(margin))).threshold == 0.5
    with pytest.raises(ValueError, match="like= is made for"):
        jc.upgrade(stored, like=jc.calibrate(PROBS[:0], [], 0.1, rule=Padded(0.5)))


def test_the_arrays_of_the_users_score_come_from_the_file(path):
    saved = jc.calibrate(PROBS, LABELS, 0.1, score=Tempered(jnp.array(2.0)))
    assert reopened(path, saved, score=Tempered(jnp.array(7.0))).score.temperature == 2


def test_float64_needs_x64(path):
    with jax.enable_x64(True):
        items = (
            jc.calibrate(PROBS.astype("f8"), LABELS, 0.1),
            jc.online.quantile_tracking_init(0.1, step_size=1.0),
        )
    for item in items:
        with jax.enable_x64(True):
            jc.save(path, item)
        with pytest.raises(TypeError, match="X64"):
            jc.load(path)


UNSAVED = {
    "cannot describe.*function": lambda: STREAMS["scheduled"][0](),
    "one of jaxconf's objects": lambda: {"threshold": 0.5},
    "bad input under jit": lambda: jax.jit(jc.calibrate)(np.log(PROBS), LABELS, 0.1),
}


@pytest.mark.parametrize(("message", "make"), UNSAVED.items(), ids=UNSAVED)
def test_a_refused_save_leaves_the_old_file(path, message, make):
    jc.save(path, jc.calibrate(PROBS, LABELS, 0.1))
    before = path.read_bytes()
    with pytest.raises((TypeError, ValueError), match=message):
        jc.save(path, make())
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
