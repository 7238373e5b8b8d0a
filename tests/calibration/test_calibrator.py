import functools
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import assert_rate, classifier, every_way

import jaxconf as jc
from jaxconf import rules

RNG = np.random.default_rng(0)
PROBS, LABELS = classifier(RNG, 60, 3)
WHERE, WEIGHTS, Y = RNG.random(60) < 0.8, RNG.uniform(0.5, 2, 60), np.round(RNG.normal(size=60), 1)
SETUPS = {
    "plain": (PROBS, LABELS, None, {}),
    "classes": (PROBS, LABELS, None, {"score": jc.scores.aps, "rule": rules.ByClass()}),
    "weighted": (PROBS, LABELS, WEIGHTS, {"rule": rules.Weighted()}),
    "two tails": (
        WEIGHTS,
        Y,
        LABELS,
        {"score": jc.regression.Residual(two_tailed=True), "rule": rules.ByGroup(3)},
    ),
}


@pytest.mark.parametrize(("outputs", "labels", "features", "options"), SETUPS.values(), ids=SETUPS)
def test_batches_end_in_the_calibration_of_one_call(outputs, labels, features, options):
    calibrator = jc.Calibrator(WHERE.sum(), **options)  # masked examples take no room
    for rows in np.split(np.arange(60), 3):
        known = None if features is None else features[rows]
        calibrator = calibrator.update(outputs[rows], labels[rows], features=known, where=WHERE[rows])
    whole = jc.calibrate(outputs, labels, [0.2, 0.4], features=features, where=WHERE, **options)
    calibration = calibrator.calibrate([0.2, 0.4])
    assert jax.tree.structure(calibration) == jax.tree.structure(whole)
    assert_array_equal(*(c.predict(outputs, features=features) for c in (calibration, whole)))


def scanned(calibrator, probs, labels):
    """The calibrator after batches of 20."""
    calibrator = calibrator.update(probs[:0], labels[:0])
    batches = probs.reshape(-1, 20, probs.shape[1]), labels.reshape(-1, 20)
    return jax.lax.scan(lambda c, batch: (c.update(*batch), None), calibrator, batches)[0]


def test_it_holds_one_score_per_example_and_works_in_a_scan():
    calibrator = scanned(jc.Calibrator(1000), PROBS, LABELS)
    assert sum(x.nbytes for x in jax.tree.leaves(calibrator)) < 4 * 1000 + 64
    assert calibrator.calibrate(0.2).threshold == jc.calibrate(PROBS, LABELS, 0.2).threshold
    assert pickle.loads(pickle.dumps(calibrator.calibrate(0.2))).predict(PROBS).shape == (60, 3)


def test_a_step_may_donate_it_without_taking_the_callers_key(key):
    step = jax.jit(jc.Calibrator.update, donate_argnums=0)
    calibrator = step(step(jc.Calibrator(200, score=jc.scores.aps, key=key), PROBS, LABELS), PROBS, LABELS)
    assert 0.6 < calibrator.calibrate(0.2).predict(PROBS, key=key)[np.arange(60), LABELS].mean() < 1


def test_every_batch_draws_afresh(key):
    def trial(key):  # with one U for both batches, the larger of the two would cover half the time
        calibrator = jc.Calibrator(2, score=jc.scores.aps, key=key).update([[1.0]], [0]).update([[1.0]], [0])
        return calibrator.calibrate(0.4).predict([1.0], key=key)

    assert_rate(jc.simulate(key, trial, num_trials=4000), 2 / 3)


def test_going_past_the_capacity():
    with pytest.raises(ValueError, match="capacity of 59"):
        jc.Calibrator(59).update(PROBS, LABELS)
    full = scanned(jc.Calibrator(59), PROBS, LABELS)
    with pytest.raises(ValueError, match="capacity of 59"):
        full.calibrate(0.2)
    assert np.isnan(jax.jit(partial(jc.Calibrator.calibrate, alpha=0.2))(full).threshold)


def test_batches_must_be_alike():
    calibrator = jc.Calibrator(1000).update(PROBS, LABELS)
    with pytest.raises(TypeError, match="first batch saw float32"):
        calibrator.update(jnp.asarray(PROBS, jnp.bfloat16), LABELS)
    with pytest.raises(ValueError, match="first batch saw 3"):
        calibrator.update(PROBS[:, :2], LABELS % 2)
    with pytest.raises(ValueError, match="seen no batch"):
        jc.Calibrator(10).calibrate(0.1)


def test_faults_under_jit_are_named_at_the_end():
    update = jax.jit(lambda calibrator, probs: calibrator.update(probs, np.zeros(4, int)))
    with pytest.raises(ValueError, match="outside jit"):
        update(jc.Calibrator(4), np.full((4, 2), 3.0)).calibrate(0.5)
    with pytest.raises(ValueError, match="capacity of 4, got 12"):
        functools.reduce(update, np.full((3, 4, 2), 0.5), jc.Calibrator(4)).calibrate(0.5)


@pytest.mark.parametrize(("outputs", "labels", "features", "options"), SETUPS.values(), ids=SETUPS)
def test_shards_merge_into_the_calibration_of_one_call(outputs, labels, features, options):
    def shard(rows, device):
        given = {"features": None if features is None else features[rows], "where": WHERE[rows]}
        calibrator = jc.Calibrator(30, **options).update(outputs[rows], labels[rows], **given)
        return jax.device_put(calibrator, jax.devices()[device])

    whole = jc.calibrate(outputs, labels, [0.2, 0.4], features=features, where=WHERE, **options)
    left, right = shard(slice(30), 0), shard(slice(30, 60), 1)
    for merged in (left.merge(right), jax.jit(jc.Calibrator.merge)(*jax.device_get((left, right)))):
        assert repr(merged).endswith(f"{WHERE.sum()} of 60 examples)")
        assert_array_equal(
            *(c.predict(outputs, features=features) for c in (merged.calibrate([0.2, 0.4]), whole))
        )


def test_merging_remembers_the_keys_of_all_shards(key):
    def shard(number):
        return jc.Calibrator(60, score=jc.scores.aps, key=jax.random.fold_in(key, number)).update(
            PROBS, LABELS
        )

    both = pickle.loads(pickle.dumps(shard(0).merge(shard(1))))
    assert both.merge(shard(2)).calibrate(0.2).num_calibration == 180
    for merge in (lambda: both.merge(shard(1)), lambda: shard(1).merge(both)):
        with pytest.raises(ValueError, match="same key"):
            merge()
    with pytest.raises(ValueError, match="bad input under jit"):
        jax.jit(jc.Calibrator.merge)(both, shard(1)).calibrate(0.2)


def test_shards_merge_whether_or_not_they_went_through_jit():
    start = jc.Calibrator(60, rule=rules.PAC(0.1))
    merged = start.update(PROBS, LABELS).merge(jax.jit(jc.Calibrator.update)(start, PROBS, LABELS))
    twice = jc.calibrate(np.tile(PROBS, (2, 1)), np.tile(LABELS, 2), 0.2, rule=rules.PAC(0.1))
    assert merged.calibrate(0.2).threshold == twice.threshold


class FeaturesSeen:
    """A rule that ignores the mask."""

    def fit(self, examples, alpha):
        return examples.features

    def thresholds(self, state, features):
        raise NotImplementedError


def test_a_rule_sees_whole_numbers_unrounded_and_no_unused_row():
    groups = np.array([2**24, 2**24 + 1])
    calibrator = jc.Calibrator(9, rule=FeaturesSeen()).update(PROBS[:2], LABELS[:2], features=groups)
    assert_array_equal(calibrator.calibrate(0.5).threshold, groups)
    with pytest.raises(ValueError, match="every batch one dtype"):
        calibrator.update(PROBS[:2], LABELS[:2], features=[0.5, 1.5])
    small = jc.Calibrator(9, rule=FeaturesSeen()).update(PROBS[:2], LABELS[:2], features=[1, 2])
    mixed = small.update(PROBS[:2], LABELS[:2], features=[0.5, 1.5])
    assert_array_equal(mixed.calibrate(0.5).threshold, [1, 2, 0.5, 1.5])


def test_merging_refuses_what_would_lose_coverage(key):
    def shard(key, penalty=0.1):
        score = partial(jc.scores.raps, penalty=np.array(penalty, "f4"), k_reg=1)
        return jc.Calibrator(60, score=score, key=key).update(PROBS, LABELS)

    first, other_key = shard(key), jax.random.fold_in(key, 1)
    assert repr(jc.Calibrator(1).merge(jc.Calibrator(60).update(PROBS, LABELS))).endswith(
        "60 of 61 examples)"
    )
    traced = jax.jit(lambda other: first.merge(other).calibrate(0.2).threshold)
    assert np.isfinite(traced(shard(other_key)))
    for message, other in {"fold_in": shard(key), "same score": shard(other_key, 0.2)}.items():
        with pytest.raises(ValueError, match=message):
            first.merge(other)
        assert np.isnan(traced(other))
    with pytest.raises(ValueError, match="same score and rule"):
        jc.Calibrator(5).merge(jc.Calibrator(5, rule=rules.ByClass()))


@pytest.mark.parametrize("rule", [None, rules.ByClass(), rules.ByGroup(4)], ids=repr)
def test_pvalues_count_within_the_class_or_group(rule):
    probs, groups = np.round(PROBS, 1), np.arange(60) % 3  # with ties, and a group that is absent
    features, new = (groups, np.arange(60) % 4) if isinstance(rule, rules.ByGroup) else (None, None)
    own, alike = 1 - probs[np.arange(60), LABELS], np.ones((60, 3, 60), bool)
    if rule is not None:
        alike &= np.arange(3)[:, None] == LABELS if features is None else groups == new[:, None, None]
    alike &= WHERE
    expected = (1 + (alike & (own >= 1 - probs[..., None])).sum(-1)) / (1 + alike.sum(-1))
    calibrator = jc.Calibrator(64, rule=rule).update(probs, LABELS, features=features, where=WHERE)
    for p in every_way(lambda probs: calibrator.pvalues(probs, features=new), probs):
        assert_array_equal(p, expected.astype("f4"))
    assert_array_equal(jc.pvalue_mask(p, 0.2), calibrator.calibrate(0.2).predict(probs, features=new))


def test_randomized_pvalues_give_the_sets_of_the_same_key(key):
    calibrator = jc.Calibrator(60, score=jc.scores.aps, key=key).update(PROBS, LABELS)
    sets = calibrator.calibrate(0.2).predict(PROBS, key=key)
    assert_array_equal(jc.pvalue_mask(calibrator.pvalues(PROBS, key=key), 0.2), sets)
    with pytest.raises(ValueError, match="pass key="):
        calibrator.pvalues(PROBS)
    with pytest.raises(ValueError, match="Plain, ByClass or ByGroup"):
        jc.Calibrator(60, rule=rules.PAC(0.1)).update(PROBS, LABELS).pvalues(PROBS)
