"""A calibration notices a score, a rule or outputs that are not those it was made with, by every route."""

import dataclasses
import io
import multiprocessing
import pickle
import threading
import zlib
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from numpy.testing import assert_array_equal
from reference import classifier

import jaxconf as jc
from jaxconf import regression, rules, scores

PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)
LOGITS = np.log(PROBS)
predict = jax.jit(jc.Calibration.predict)


def calibrated(outputs=PROBS, labels=LABELS, **options):
    return jc.calibrate(outputs, labels, 0.2, **options)


def by_equinox(saved, template, request):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    return eqx.tree_deserialise_leaves(file, template)


def by_flax_bytes(saved, template, request):
    leaves, structure = jax.tree.flatten(template)
    return structure.unflatten(
        serialization.from_bytes(leaves, serialization.to_bytes(jax.tree.leaves(saved)))
    )


def by_orbax(saved, template, request):
    path = request.getfixturevalue("tmp_path") / "run"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, saved, force=True)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, jax.device_get(template))


def by_nnx_merge(saved, template, request):
    nnx = request.getfixturevalue("nnx")
    return nnx.merge(nnx.split(template)[0], nnx.split(saved)[1])


@pytest.fixture(params=[by_equinox, by_flax_bytes, by_orbax])
def restore(request):
    return partial(request.param, request=request)


def assert_refused(calibration, outputs, message):
    with pytest.raises(ValueError, match=message):
        calibration.predict(outputs)
    assert jax.jit(lambda c, outputs: c.predict(outputs))(calibration, outputs).all()


@pytest.mark.parametrize("route", [by_equinox, by_flax_bytes, by_nnx_merge])
def test_a_template_with_another_score_is_refused(route, request):
    saved = calibrated()
    assert_array_equal(route(saved, calibrated(PROBS[:0], []), request).predict(PROBS), saved.predict(PROBS))
    assert_refused(route(saved, calibrated(PROBS[:0], [], score=scores.aps), request), PROBS, "another score")


UNLIKE = {
    "number of labels": {"outputs": np.zeros((0, 7), "f4")},
    "list of classes": {"classes": ["b", "a", "c"]},
}


@pytest.mark.parametrize(("aspect", "other"), UNLIKE.items(), ids=UNLIKE)
def test_a_template_with_other_labels_is_refused(restore, aspect, other):
    classes = {"classes": ["a", "b", "c"]} if "classes" in other else {}
    options = {"outputs": PROBS[:0], "labels": []} | other
    restored = restore(calibrated(**classes), calibrated(**options))
    assert_refused(restored, np.full((2, options["outputs"].shape[1]), 0.1, "f4"), aspect)


def test_the_fingerprint_never_changes():
    calibration = calibrated(score=partial(scores.raps, penalty=0.1, k_reg=1), rule=rules.PAC(0.1))
    texts = ["raps k_reg=1 penalty=0.1", "PAC", "False", "null", "3", '["float32", null, null, null]']
    assert calibration._checks.fingerprint.tolist() == [zlib.crc32(x.encode()) | 1 for x in texts] + [0]


def tempered(temperature):
    return lambda logits: scores.nll(logits / temperature)


def test_a_template_with_another_closure_is_refused(restore):
    saved = calibrated(LOGITS, score=tempered(2.0))
    same = restore(saved, calibrated(LOGITS[:0], [], score=tempered(2.0)))
    assert_array_equal(predict(same, LOGITS), saved.predict(LOGITS))
    assert_refused(restore(saved, calibrated(LOGITS[:0], [], score=tempered(2.2))), LOGITS, "no longer gives")


class Scaled:
    """A score that is no pytree, and that Python cannot copy."""

    def __init__(self):
        self.factor = np.ones(3, "f4")
        self.locks = threading.Lock(), multiprocessing.Lock()

    def __call__(self, probs):
        return 1 - probs * self.factor[None]

    def method(self, probs):
        return self(probs)


@pytest.mark.parametrize("use", [lambda x: x, lambda x: x.method, lambda x: partial(Scaled.method, x)])
def test_a_changed_attribute_is_refused_until_it_is_put_back(use):
    score = Scaled()
    calibration = calibrated(score=use(score))
    calibrator = jc.Calibrator(200, score=use(score)).update(PROBS[:0], []).update(PROBS, LABELS)
    score.factor /= 2
    assert_refused(calibration, PROBS, "no longer gives")
    for call in (lambda: calibrator.update(PROBS, LABELS), lambda: calibrator.calibrate(0.2)):
        with pytest.raises(ValueError, match="no longer gives"):
            call()
    spoiled = jax.jit(lambda calibrator: calibrator.update(PROBS, LABELS))(calibrator)
    score.factor *= 2
    assert_array_equal(calibration.predict(PROBS), calibrated().predict(PROBS))
    with pytest.raises(ValueError, match="bad input under jit"):
        spoiled.calibrate(0.2)


@dataclasses.dataclass
class Stretched:
    """A rule, and also a regression score, that has no hash."""

    factor: float = 1.0

    def fit(self, examples, alpha):
        return jc.quantile_threshold(examples.scores, alpha, where=examples.where)

    def thresholds(self, state, features):
        return state[..., None, None] * self.factor

    def score(self, pred, y):
        return regression.absolute_score(pred * SETTINGS["factor"], y)

    def interval(self, pred, q):
        return regression.absolute_interval(pred * SETTINGS["factor"], q)


SETTINGS = {"factor": 1.0}


def test_a_rule_that_gives_nan_is_refused():
    assert_refused(calibrated(rule=Stretched(np.nan)), PROBS, "Stretched.thresholds gave NaN")


def test_a_changed_rule_is_refused():
    rule = Stretched()
    calibration = calibrated(rule=rule)
    rule.factor = 0.5
    assert_refused(calibration, PROBS, "another rule")


def test_a_regression_score_that_reads_a_changed_global_is_refused(monkeypatch):
    counts = np.arange(60) >= 20  # the masked rows, which come first, show nothing
    pred = np.where(counts, PROBS[:, 0], np.nan)
    calibration = jax.jit(partial(calibrated, score=Stretched()))(pred, PROBS[:, 1], where=counts)
    assert np.isfinite(calibration.predict(PROBS[:, 0])).all()
    monkeypatch.setitem(SETTINGS, "factor", 2.0)
    with pytest.raises(ValueError, match="no longer gives"):
        calibration.predict(PROBS[:, 0])
    assert np.isinf(predict(calibration, PROBS[:, 0])).all()


def test_shards_with_different_closures_do_not_merge():
    def shard(temperature):
        return jc.Calibrator(60, score=tempered(temperature)).update(LOGITS, LABELS)

    assert shard(2.0).merge(shard(2.0)).calibrate(0.2).num_calibration == 120
    with pytest.raises(ValueError, match="same score"):
        shard(2.0).merge(shard(3.0))


def test_a_small_change_shows_in_the_tiny_scores_of_a_confident_model(monkeypatch):
    logits = 9 * np.eye(3, dtype="f4")[LABELS] + PROBS
    calibration = calibrated(logits, score=lambda z: 1 - jax.nn.softmax(z / SETTINGS["factor"]))
    assert not predict(calibration, logits).all()
    monkeypatch.setitem(SETTINGS, "factor", 1.03)
    assert_refused(calibration, logits, "no longer gives")


class SkipsNaN(Stretched):
    def fit(self, examples, alpha):
        return jnp.nanmin(examples.scores)


def test_bad_input_that_a_rule_hides_still_gives_full_sets():
    probs = np.where(np.arange(60)[:, None] < 5, np.nan, PROBS)
    assert_refused(jax.jit(partial(calibrated, rule=SkipsNaN()))(probs), PROBS, "bad input under jit")


class IgnoresTheMask(Stretched):
    def fit(self, examples, alpha):
        return jc.quantile_threshold(examples.scores, alpha)


def test_unused_rows_never_lower_the_threshold_of_a_rule_that_ignores_the_mask():
    calibrator = jc.Calibrator(200, rule=IgnoresTheMask()).update(PROBS, LABELS)
    right = calibrated().threshold
    assert calibrator.calibrate(0.2).threshold == right
    assert jax.jit(lambda calibrator: calibrator.calibrate(0.2))(calibrator).threshold >= right


def test_scores_are_not_followed_by_probabilities():
    assert_refused(calibrated(1 - PROBS, score=None), PROBS, "probabilities on one side")
    mostly_zeros = np.where(np.arange(60)[:, None] == 1, [0, 0.25, 0.75], 0)
    assert calibrated(mostly_zeros, score=None).threshold == 0


def test_rounding_and_randomness_raise_no_alarm(key):
    def in_bfloat16(logits):
        return scores.nll((logits.astype(jnp.bfloat16) / 1.3).astype(jnp.float32))

    def jittered(probs):
        return 1 - probs + np.random.default_rng().integers(0, 2, probs.shape)

    assert not predict(calibrated(LOGITS, score=in_bfloat16), LOGITS).all()
    assert calibrated(score=jittered).predict(PROBS).any()
    keyed = calibrated(score=lambda probs, key: scores.aps(probs, key=key), key=key)
    assert_array_equal(
        predict(keyed, PROBS, key=key), calibrated(score=scores.aps, key=key).predict(PROBS, key=key)
    )


def test_a_score_that_gives_another_dtype_under_x64_is_refused():
    calibration = calibrated(score=lambda probs: 1 - probs * np.ones((1, 3)))
    with jax.enable_x64(True), pytest.raises(ValueError, match="JAX_ENABLE_X64"):
        calibration.predict(PROBS)


def test_a_score_may_hold_an_open_file(tmp_path):
    class FromFile:
        def __init__(self, file):
            self.file = file

        def __call__(self, probs):
            return 1 - probs * self.file["weights"][None]

    np.savez(tmp_path / "w.npz", weights=np.ones(3, "f4"))
    with np.load(tmp_path / "w.npz") as file:
        assert_array_equal(calibrated(score=FromFile(file)).predict(PROBS), calibrated().predict(PROBS))
        assert file["weights"].shape == (3,)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("before", "after"), [(LOGITS, PROBS), (PROBS, LOGITS)], ids=["logits", "probs"])
def test_nll_takes_one_kind_of_outputs(before, after, dtype):
    before, after = (x.astype(jnp.dtype(dtype)) for x in (before, after))
    eager = calibrated(before, score=scores.nll)
    assert not predict(eager, before).all()
    assert_refused(eager, after, "probabilities on one side")
    assert_refused(jax.jit(partial(calibrated, score=scores.nll))(before), after, "probabilities on one side")
    with pytest.raises(ValueError, match="probabilities on one side"):
        jc.Calibrator(200, score=scores.nll).update(before, LABELS).update(after, LABELS)


def test_one_row_of_logits_is_not_mistaken_for_probabilities():
    calibration = calibrated(LOGITS, score=scores.nll)
    for row in ([0.3, 0.31, 0.4], [1.0, 0.0, 0.0], [0.0, 0.0, 0.0]):
        assert calibration.predict(row).any()
    with pytest.raises(ValueError, match="probabilities on one side"):
        calibration.predict([0.25, 0.25, 0.5])


def test_every_part_of_the_outputs_keeps_its_dtype():
    outputs = PROBS[:, 0], np.full(60, 0.7)
    calibration = calibrated(outputs, np.full(60, 0.1), score=regression.Residual())
    with jax.enable_x64(True), pytest.raises(TypeError, match="part of outputs is float64"):
        pickle.loads(pickle.dumps(calibration)).predict(outputs)


def test_a_calibrator_with_a_key_travels_by_every_route(restore, key):
    def start(rows, score=scores.aps):
        return jc.Calibrator(100, score=score, key=key).update(PROBS[:rows], LABELS[:rows])

    def finish(calibrator):
        return calibrator.update(PROBS[30:], LABELS[30:]).calibrate(0.2).threshold

    assert finish(restore(start(30), start(0))) == finish(start(30))
    with pytest.raises(ValueError, match=r"another score|examples for a threshold of topk"):
        finish(restore(start(30), start(0, scores.topk)))


def test_it_says_what_it_was_made_from():
    raps = partial(scores.raps, penalty=0.1, k_reg=1)
    calibration = calibrated(score=raps, rule=rules.PAC(0.1), where=np.arange(60) < 50)
    assert (calibration.num_calibration, calibration.rule, calibration.classes) == (50, rules.PAC(0.1), None)
    assert (calibration.score.func, calibration.score.keywords) == (scores.raps, raps.keywords)
    assert (calibrated().score, calibrated().rule) == (scores.lac, rules.Plain())
    texts = jc.Calibrator(60, rule=rules.MissRate()).update(PROBS.reshape(20, 3, 3), LABELS.reshape(20, 3))
    assert texts.calibrate(0.2).num_calibration == 20
