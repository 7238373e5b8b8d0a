"""Choosing a method: who wins, which rows calibrate the winner, and what that covers."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate, assert_rate_at_most, classifier

import jaxconf as jc
from jaxconf import Method, regression, rules

RESIDUAL = regression.Residual()
Y = np.arange(40, dtype="f4")
PROBS, LABELS = classifier(np.random.default_rng(0), 40, 3)


def off_by(**errors):
    return {name: Method(Y + error, score=RESIDUAL) for name, error in errors.items()}


@pytest.mark.thorough
def test_the_first_of_the_smallest_wins(key):
    methods = off_by(wide=5, z=1, a=1)

    def run(key):
        choice = jc.choose(key, methods, Y, 0.1)
        return choice.index, choice.predict({"a": [0.0], "z": [10.0], "wide": [20.0]}).upper

    for index, upper in run(key), jax.jit(run)(key):
        assert index == 1
        assert_allclose(upper, 11, rtol=1e-6)
    same = {"z": Method(PROBS), "a": Method(PROBS)}
    choice = pickle.loads(pickle.dumps(jc.choose(key, same, LABELS, 0.1)))
    assert (choice.index, choice.name, choice.names) == (0, "z", ("z", "a"))
    assert_array_equal(choice.predict({"z": PROBS}), choice.calibration.predict(PROBS))


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.thorough)], indirect=True)
def test_the_rows_that_tune_and_those_that_calibrate_divide_the_unmasked_ones(key, x64):
    seen = []

    class Recording(rules.Plain):
        def fit(self, examples, alpha):
            seen.append(np.asarray(examples.where))
            return super().fit(examples, alpha)

    where = np.arange(40) % 4 > 0
    errors = np.where(where, Y, np.nan)
    methods = {"only": Method(errors, score=RESIDUAL, rule=Recording())}
    choice = jc.choose(key, methods, 0 * errors, 0.2, share=0.7, where=where)
    tuning, rest = seen[0], seen[-1]
    assert (tuning.sum(), rest.sum()) == (21, 9)
    assert_array_equal(tuning | rest, where)
    assert choice.calibration.threshold == reference.threshold(Y[rest], 0.2)


def test_one_unbounded_prediction_loses_and_features_go_to_their_methods(key):
    groups = np.arange(40) % 8
    groups[:32] = 0  # the other groups are too small for a finite threshold
    by_group = Method(Y, score=RESIDUAL, rule=rules.ByGroup(8), features=groups)
    choice = jc.choose(key, {"by group": by_group} | off_by(plain=9), Y, 0.25, share=0.5)
    assert choice.name == "plain"
    outputs = dict.fromkeys(choice.names, Y)
    for features in groups, {"by group": groups}:
        assert_allclose(choice.predict(outputs, features).upper, Y + 9, rtol=1e-6)
        assert_allclose(jax.jit(jc.Choice.predict)(choice, outputs, features).upper, Y + 9, rtol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("tied", [False, True])
def test_the_best_of_nine_covers(rng, key, tied):
    """Nine equally good models, among which tuning on the calibration rows would find a lucky one."""
    pred = rng.normal(size=(4000, 9, 41)).astype("f4")
    pred = np.round(2 * pred) / 2 if tied else pred

    @jax.jit
    @jax.vmap
    def trial(key, pred):
        methods = {str(i): Method(pred[i, :40], score=RESIDUAL) for i in range(9)}
        choice = jc.choose(key, methods, jnp.zeros(40), 0.1)
        return choice.predict({str(i): pred[i, 40:] for i in range(9)})

    lower, upper = map(np.asarray, trial(jax.random.split(key, 4000), pred))
    missed = (lower > 0) | (upper < 0)
    if tied:
        assert_rate_at_most(missed, 2 / 29)
    else:
        assert_rate(missed, 2 / 29)  # 28 rows calibrate
        q = np.sort(abs(pred[..., :40]))[..., 36]
        assert (abs(pred[np.arange(4000), q.argmin(axis=1), 40]) > q.min(axis=1)).mean() > 0.13
    one_model = np.sort(abs(pred[:, 0, :28]))[:, 26]
    assert (upper - lower).mean() == pytest.approx(2 * one_model.mean(), rel=0.02)


@pytest.mark.thorough
def test_it_is_a_method_for_compare(rng, key):
    probs, labels = classifier(rng, 400, 5)
    methods = {
        "blind": Method(probs[::-1]),
        "APS": Method(probs, score=jc.scores.aps, randomized=True),
        "LAC": Method(probs),
    }
    outputs = {name: method.outputs for name, method in methods.items()}

    def chosen(key, calibrates, alpha):
        return jc.choose(key, methods, labels, alpha, where=calibrates).predict(outputs, key=key)

    result = jc.compare(
        key, methods | {"chosen": chosen}, labels, 0.1, num_calibration=[20, 141], num_splits=400
    )
    too_few, enough = np.asarray(result.coverage["chosen"], float)
    assert (too_few == 1).all()
    assert enough.mean() == pytest.approx(0.9, abs=5 * enough.std() / 20)  # 99 rows calibrate
    size = {name: sizes[1].mean() for name, sizes in result.size.items()}
    assert size["chosen"] < 1.05 * size["APS"] < size["blind"]


@pytest.mark.thorough
def test_unions_beside_intervals(rng, key):
    y = rng.choice([-5.0, 5.0], 40) + rng.normal(size=40)
    outputs = {"middle": np.zeros(40), "modes": np.tile([-5.0, 5.0], (40, 1))}
    scores = {"middle": RESIDUAL, "modes": regression.Samples()}
    choice = jc.choose(key, {name: Method(outputs[name], score=scores[name]) for name in outputs}, y, 0.1)
    assert choice.name == "modes"
    assert_allclose(jax.jit(jc.Choice.predict)(choice, outputs).size(), choice.predict(outputs).size())


@pytest.mark.thorough
def test_several_outputs_are_judged_by_volume(rng, key):
    cov = np.array([[1, 0.999], [0.999, 1]]) * 100
    y, where = rng.multivariate_normal([0, 0], cov, 60), np.arange(60) > 3
    pred = np.where(where[:, None], 0 * y, np.nan)
    methods = {
        "box": Method(pred, score=regression.Joint()),
        "ellipse": Method((pred, cov), score=regression.Mahalanobis()),
    }
    choice = jc.choose(key, methods, y, 0.1, where=where)
    assert choice.name == "ellipse"  # although its area is a larger number than the box's width
    outputs = {"box": y, "ellipse": (y, cov)}
    assert choice.predict(outputs).contains(y).all()
    with pytest.raises(ValueError, match="outside jit to choose between kinds of region"):
        jax.jit(jc.Choice.predict)(choice, outputs)


@pytest.mark.thorough
@pytest.mark.parametrize("padded", [False, True])
def test_whole_texts_tune_or_calibrate(rng, key, padded):
    probs, labels = classifier(rng, 200, 3, sharpness=4)
    probs, labels = probs.reshape(40, 5, 3), labels.reshape(40, 5)
    where = None
    if padded:
        where = np.arange(5)[None] < rng.integers(0, 6, (40, 1))
        probs, labels = np.where(where[..., None], probs, np.nan), np.where(where, labels, -100)
    method = partial(Method, rule=rules.MissRate())
    methods = {"shuffled": method(probs[..., ::-1]), "true": method(probs)}
    assert jc.choose(key, methods, labels, 0.25, where=where).name == "true"


@pytest.mark.thorough
def test_a_poor_model_is_allowed_and_a_traced_bad_one_loses(key):
    flat = np.full_like(PROBS, 1 / 3)
    assert jc.choose(key, {"flat": Method(flat)}, LABELS, 0.1).predict({"flat": flat}).all()

    @jax.jit
    def winner(first):
        return jc.choose(key, {"first": Method(first, score=RESIDUAL)} | off_by(other=9), Y, 0.1).index

    assert [winner(Y), winner(np.nan * Y)] == [0, 1]


def choice_of(methods, labels=Y, alpha=0.1, **options):
    return jc.choose(jax.random.key(0), methods, labels, alpha, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: choice_of({}), "methods is empty"),
        (lambda: choice_of([Method(PROBS)]), "dictionary whose keys are names"),
        (lambda: choice_of({"a": PROBS}), r"Method\(outputs\)"),
        (lambda: choice_of(off_by(a=1), alpha=[0.1, 0.2]), "alpha must be a scalar"),
        (lambda: choice_of(off_by(a=1), share=30), "0.3 tunes on 30%"),
        (lambda: choice_of(off_by(a=1), share=0.2), "rows must be at least 45 .* got 40.*larger share"),
        (lambda: choice_of(off_by(a=1), where=Y < 29), "where= keeps must be at least 30"),
        (lambda: choice_of(off_by(a=1), where=Y[1:] < 29), r"where must have shape \(40,\)"),
        (lambda: choice_of(off_by(a=1), pd.Series(Y), where=pd.Series(Y > 0)[::-1]), "different orders"),
        (lambda: choice_of({"a": Method(PROBS, rule=rules.ByClass())}, LABELS), "needs 30 rows.* in each"),
        (lambda: choice_of({"a": Method(Y, score=RESIDUAL, rule=rules.PAC(0.1))}), "unbounded or full"),
        (lambda: choice_of({"sets": Method(PROBS)} | off_by(a=1), LABELS), "only one kind"),
        (lambda: choice_of({"short": Method(PROBS[1:])}, LABELS), "Method 'short'"),
        (lambda: choice_of(off_by(a=1)).predict(Y), r"dict.fromkeys\(choice.names, outputs\)"),
        (lambda: jax.jit(lambda choice: choice.name)(choice_of(off_by(a=1))), "Use choice.index"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
