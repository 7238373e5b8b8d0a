"""The arrays inside a score or rule are copied, traced, stored and restored."""

import dataclasses
import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.tree_util import Partial
from numpy.testing import assert_array_equal
from reference import classifier
from stored_cases import Tempered, tempered, tempered_by

import jaxconf as jc
from jaxconf import rules
from jaxconf.regression import CQR, Residual

PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)


class Head(eqx.Module):
    temperature: jax.Array
    power: int = 1

    def __call__(self, probs):
        return tempered(self.temperature**self.power, probs)

    def other(self, probs):
        return self(probs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Comparable:
    temperature: jax.Array

    def scores(self, probs):
        return tempered(self.temperature, probs)


def with_param(probs, *, temperature):
    return tempered(temperature[...], probs)


def nnx_head(nnx, temperature, power=1):
    class Scaled(nnx.Module):
        def __init__(self):
            self.temperature, self.power = nnx.Param(temperature), power

        def __call__(self, probs):
            return tempered(self.temperature[...] ** self.power, probs)

    return nnx.Sequential(Scaled())


HOLDERS = {
    "keyword": lambda t: partial(tempered_by, temperature=t),
    "tuple": lambda t: partial(tempered_by, temperature=(t, 0.1)),
    "positional": lambda t: partial(tempered, t),
    "Partial": lambda t: Partial(tempered, t),
    "dataclass": Tempered,
    "bound method": lambda t: Comparable(t).scores,
    "Equinox": Head,
    "Equinox method": lambda t: Head(t).other,
}


@pytest.fixture(params=[*HOLDERS, "NNX", "NNX keyword"])
def holder(request):
    if request.param in HOLDERS:
        return HOLDERS[request.param]
    nnx = request.getfixturevalue("nnx")
    if request.param == "NNX":
        return partial(nnx_head, nnx)
    return lambda t: partial(with_param, temperature=nnx.Param(t))


def round_trip(path, saved, template):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "run", saved, force=True)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "run", jax.device_get(template))


def calibrated(score=jc.scores.lac, rows=60, features=None, **options):
    features = None if features is None else features[:rows]
    return jc.calibrate(PROBS[:rows], LABELS[:rows], 0.2, score=score, features=features, **options)


def test_arrays_inside_a_score(holder, tmp_path):
    temperature = np.array(2, "f4")
    calibration, expected = calibrated(holder(temperature)), calibrated().predict(PROBS)
    temperature *= 2
    assert_array_equal(calibration.predict(PROBS), expected)
    assert_array_equal(jax.jit(lambda c: c.predict(PROBS))(calibration), expected)
    restored = round_trip(tmp_path, calibration, calibrated(holder(jnp.float32(0.5)), rows=0))
    assert_array_equal(restored.predict(PROBS), expected)
    both = jax.vmap(lambda t: calibrated(holder(t)))(jnp.array([0.5, 2.0]))
    assert_array_equal(jax.vmap(lambda c: c.predict(PROBS))(both), [expected] * 2)


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_pickles_keep_them_and_name_nothing_private(holder):
    temperature = jnp.array(2.0)
    calibration = calibrated(holder(temperature))
    temperature.delete()  # as donating it to a training step does
    blob = pickle.dumps(calibration)
    assert b"jaxconf._" not in blob
    assert_array_equal(pickle.loads(blob).predict(PROBS), calibrated().predict(PROBS))


def test_floats_that_are_leaves_are_restored(tmp_path):
    saved = calibrated(Partial(tempered, 2.0))
    restored = round_trip(tmp_path, saved, calibrated(Partial(tempered, 0.5), rows=0))
    assert_array_equal(restored.predict(PROBS), saved.predict(PROBS))


def banded(score, outputs=PROBS[:, :2]):
    return jc.calibrate(outputs, PROBS[:, 2], 0.2, score=score)


UNLIKE = {
    "a bound float": lambda: (calibrated(partial(tempered, 2.0)), calibrated(partial(tempered, 3.0))),
    "a field": lambda: (calibrated(Head(jnp.array(2.0))), calibrated(Head(jnp.array(2.0), 2))),
    "a rule": lambda: (calibrated(rule=rules.PAC(0.1)), calibrated()),
    "groups and classes": lambda: (
        calibrated(rule=rules.ByGroup(3), features=LABELS),
        calibrated(rule=rules.ByClass()),
    ),
    "an option": lambda: (banded(CQR(scaled=True)), banded(CQR())),
    "a scale": lambda: (banded(Residual(), tuple(PROBS.T[:2])), banded(Residual(), PROBS[:, 0])),
}


@pytest.mark.parametrize("pair", UNLIKE.values(), ids=UNLIKE)
def test_a_template_that_was_made_differently_is_refused(pair, tmp_path):
    with pytest.raises(ValueError, match="threshold of"):
        round_trip(tmp_path, *pair())


def test_an_nnx_attribute_is_part_of_the_template(nnx, tmp_path):
    with pytest.raises(ValueError, match="power=2"):
        round_trip(tmp_path, *(calibrated(nnx_head(nnx, jnp.array(2.0), power)) for power in (1, 2)))


RULES = {
    "groups": {"rule": rules.ByGroup(3), "features": LABELS},
    "pac": {"rule": rules.PAC(0.1)},
    "weighted": {"rule": rules.Weighted(), "features": PROBS[:, 0]},
}


@pytest.mark.parametrize("options", RULES.values(), ids=RULES)
def test_every_rule_restores_without_calibration_data(options, tmp_path):
    saved, features = calibrated(**options), options.get("features")
    restored = round_trip(tmp_path, saved, calibrated(rows=0, **options))
    assert_array_equal(restored.predict(PROBS, features=features), saved.predict(PROBS, features=features))
    assert b"jaxconf._" not in pickle.dumps(saved)


def names(tree):
    return [
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)
    ]


def test_the_names_of_the_leaves_stay_the_same():
    checks = ["fingerprint", "output_kind", "probe/outputs", "probe/scores", "num_examples", "is_sound"]
    assert names(calibrated(Head(jnp.array(2.0), 2), rule=rules.PAC(0.1))) == [
        "threshold of Head(power=2) by PAC K=3 features=None",
        "alpha",
        "score_arrays/__self__/temperature",
        "rule_arrays/__self__/delta",
        *(f"checks/{name}" for name in checks),
    ]
    assert names(calibrated())[0] == "threshold of lac as -p"
    assert names(banded(CQR(two_tailed=True)))[0] == "threshold of CQR(two_tailed=True) on an array (2)/0"
    raps = partial(jc.scores.raps, penalty=np.array(0.5, "f4"), k_reg=1)
    assert names(calibrated(raps, rule=rules.ByClass()))[:3] == [
        "threshold of raps k_reg=1 class-conditional",
        "alpha",
        "score_arrays/penalty",
    ]
    score = partial(lambda p, **_: p, a=np.float32(0.1), b=(2.0, None), c=True, d="x", e=jnp.exp)
    calibration = jc.calibrate(np.zeros((0, 2), "f2"), [], 0.1, score=score)
    assert names(calibration)[0] == "threshold of <lambda> a=0.1 b=(2,None) c=True d=x e=exp float16"


@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_a_pickle_made_with_x64_asks_for_it(dtype):
    pred = PROBS[:, 0].astype(dtype)
    with jax.enable_x64(True):
        blob = pickle.dumps(jc.calibrate(pred, PROBS[:, 1].astype("f8"), 0.2, score=Residual()))
    with pytest.raises(TypeError, match="X64"):
        pickle.loads(blob).predict(pred)


def half_full(rows=30, capacity=100, score=jc.scores.aps, **options):
    calibrator = jc.Calibrator(capacity, score=score, key=jax.random.key(0), **options)
    return calibrator.update(PROBS[:rows], LABELS[:rows])


def test_a_calibrator_is_stored_half_way_and_goes_on(tmp_path):
    saved, blob = half_full(), pickle.dumps(half_full())
    assert b"jaxconf._" not in blob
    expected = saved.update(PROBS[30:], LABELS[30:]).calibrate(0.2).threshold
    for restored in (pickle.loads(blob), round_trip(tmp_path, saved, half_full(rows=0))):
        assert repr(restored) == "Calibrator(aps, 30 of 100 examples)"
        assert restored.update(PROBS[30:], LABELS[30:]).calibrate(0.2).threshold == expected
    for other in ({"capacity": 200}, {"score": jc.scores.topk}, {"rule": rules.ByClass()}):
        with pytest.raises(ValueError, match="examples for a threshold"):
            round_trip(tmp_path, saved, half_full(rows=0, **other))
