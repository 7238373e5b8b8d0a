"""Bad input to `compare`: what it refuses, and what it gives when it cannot refuse."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from reference import classifier

import jaxconf as jc
from jaxconf import Method, rules
from jaxconf.regression import Residual

N = 203
ALPHAS = [0.02, 0.3]
SPLITS = 5
RESIDUAL = Residual()
P, Y = np.full((8, 2), 0.5, "f4"), np.arange(8) % 2


REFUSALS = [
    ({}, {}, "methods is empty"),
    ([Method(P)], {}, "dictionary"),
    ({"x": P}, {}, r"'x'.*Method\(outputs\)"),
    ({"x": Method(P[:7])}, {}, r"'x'.*shape \(8, K\), got shape \(7, 2\)"),
    ({"x": Method(P[:7, 0], score=RESIDUAL)}, {}, "'x'.*a row for each example"),
    ({"x": Method(P[:, 0])}, {}, "'x'.*regression.Residual"),
    ({"x": Method(P + 1, score=jc.scores.aps, randomized=True)}, {}, "'x'.*logits"),
    ({"x": Method(P * np.nan, score=None)}, {}, "'x'.*NaN"),
    ({"x": Method(P[:, :1])}, {}, r"'x'.*labels must lie in 0..0"),
    ({"x": Method(P, randomized=True)}, {}, "'x'.*takes no key"),
    ({"x": Method(P, rule=rules.Clustered(2))}, {}, "'x'.*randomized=True"),
    ({"x": Method(P, features=Y)}, {}, "'x'.*does not look at them"),
    ({"x": Method(P, rule=rules.ByGroup(2))}, {}, "'x'.*needs features"),
    ({"x": Method(P, rule=rules.ByGroup(2), features=Y + 1)}, {}, r"'x'.*must lie in 0..1"),
    ({"x": Method(P, rule=rules.PAC(2.0))}, {}, "'x'.*delta"),
    ({"x": lambda key, calibrates, alpha: calibrates}, {}, r"'x'.*shape \(8, K\).*Got bool\[8\]"),
    ({"x": lambda key, calibrates, alpha: (P[:4, 0], P[:4, 0])}, {}, r"'x'.*ends have shape \(8,\)"),
    ({"x": lambda key, calibrates, alpha: P}, {}, "'x'.*boolean"),
    ({"x": Method(P)}, {"num_calibration": [4, 8]}, "at least 1 left to test"),
    ({"x": Method(P)}, {"num_test": 5}, r"5 left to test\) must lie in 0..3"),
    ({"x": Method(P)}, {"num_calibration": 0.5}, "Python integer"),
    ({"x": Method(P)}, {"groups": Y - 1}, "groups must lie in"),
    ({"x": Method(P)}, {"groups": P}, "groups must be boolean"),
    ({"x": Method(P)}, {"num_groups": 2}, "without groups"),
    ({"x": Method(P)}, {"metrics": {"size": jc.metrics.covered}}, "choose another"),
    (
        {"x": Method(P)},
        {"metrics": {"mean": lambda sets, y: sets.mean()}},
        "'mean'.*or take where=",
    ),
    ({"x": Method(P)}, {"metrics": {"mean": jc.metrics.coverage}, "test_weights": Y}, "cannot weigh"),
    ({"x": Method(np.tile([0.5, 0.25, 0.25], (8, 1)), score=None)}, {}, "'x'.*are probabilities"),
]


@pytest.mark.parametrize(("methods", "options", "message"), REFUSALS, ids=[x[-1] for x in REFUSALS])
def test_refusals_name_the_method_and_the_cause(key, methods, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.compare(key, methods, Y, 0.1, **{"num_calibration": 4, "num_splits": 2} | options)


@pytest.mark.thorough
def test_traced_bad_input_spoils_one_method_only(rng, key):
    p, y = classifier(rng, N, 4)
    bad = np.where(np.arange(N)[:, None] == 3, np.nan, p)

    def run(other, groups):
        methods = {
            "good": Method(p),
            "bad": Method(other),
            "random": Method(other, score=jc.scores.topk, randomized=True),
        }
        return jc.compare(
            key, methods, y, ALPHAS, groups=groups, num_groups=4, num_calibration=150, num_splits=SPLITS
        )

    result = jax.jit(run)(bad, y + 1)
    expected = jc.coverage_study(
        key, 1 - p, y, ALPHAS, num_calibration=150, num_splits=SPLITS, per_class=True
    )
    assert_array_equal(result.size["good"], expected.set_size)
    assert_array_equal([result.size["bad"], result.size["random"]], 4)
    assert np.isnan(result.group_coverage["good"]).all()


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (np.array(["cat", "dog"])[Y], {}),
        (pd.Series(Y).map({0: "a", 1: "b"}), {}),
        (Y, {"groups": ["a", "b"] * 4}),
    ],
)
def test_text_gets_an_error_that_names_encode(key, labels, options):
    for method in (Method(P), lambda key, calibrates, alpha: P > 0):
        with pytest.raises((ValueError, TypeError), match=r"jaxconf\.encode"):
            jc.compare(key, {"x": method}, labels, 0.1, num_calibration=4, num_splits=1, **options)


LABELLED = {
    "a": pd.DataFrame(P),
    "b": pd.DataFrame(P),
    "features": pd.Series(Y),
    "labels": pd.Series(Y),
    "groups": pd.Series(Y),
    "test_weights": pd.Series(Y + 1.0),
    "where": pd.Series(Y >= 0),
}


@pytest.mark.parametrize("reversed_name", LABELLED)
@pytest.mark.parametrize("other_name", ["a", "labels", "groups"])
def test_any_two_arguments_in_different_orders_are_refused(key, reversed_name, other_name):
    if reversed_name == other_name:
        other_name = "test_weights"
    given = {name: x.to_numpy() for name, x in LABELLED.items()}
    given[other_name] = LABELLED[other_name]
    given[reversed_name] = LABELLED[reversed_name][::-1]
    methods = {
        "a": Method(given.pop("a")),
        "b": Method(given.pop("b"), rule=rules.ByGroup(2), features=given.pop("features")),
    }
    with pytest.raises(ValueError, match="order"):
        jc.compare(key, methods, alpha=0.1, num_calibration=4, num_splits=1, **given)


@dataclasses.dataclass(frozen=True)
class Quantile:
    """The plain rule, or one with a `flaw` that lets it see masked rows."""

    flaw: str | None = None

    def fit(self, examples, alpha):
        if self.flaw == "no mask":
            return jc.quantile_threshold(examples.scores, alpha)
        if self.flaw == "counts with the mask, sorts without":
            return jnp.quantile(examples.scores, (1 - alpha) * (1 + 1 / examples.where.sum()))
        q = jc.quantile_threshold(examples.scores, alpha, where=examples.where)
        if self.flaw == "all labels":
            return q + 0.1 * (examples.labels == 0).mean()
        return q

    def thresholds(self, state, features):
        return state[..., None, None]


@pytest.mark.parametrize("flaw", ["no mask", "counts with the mask, sorts without", "all labels"])
@pytest.mark.parametrize("alpha", [0.05, 0.9])
def test_a_rule_that_reads_the_test_rows_is_refused(rng, key, flaw, alpha):
    p, y = classifier(rng, N, 4)
    rule = Quantile(flaw)
    for method in (Method(p, rule=rule), Method(p, score=jc.scores.aps, rule=rule, randomized=True)):
        with pytest.raises(ValueError, match=r"'x'.*Quantile reads.*where=examples\.where"):
            jc.compare(key, {"x": method}, y, alpha, num_calibration=30, num_splits=SPLITS)


def test_a_rule_that_reads_one_tail_of_the_test_rows_is_refused(rng, key):
    y = rng.normal(size=N)
    method = Method(0 * y, score=Residual(two_tailed=True), rule=Quantile("no mask"))
    with pytest.raises(ValueError, match="Quantile reads"):
        jc.compare(key, {"x": method}, y, 0.1, num_calibration=30, num_splits=SPLITS)


@pytest.mark.thorough
def test_under_jit_a_rule_that_reads_the_test_rows_gets_full_sets(rng, key):
    p, y = classifier(rng, N, 4)

    def run(p):
        methods = {"good": Method(p, rule=Quantile()), "bad": Method(p, rule=Quantile("no mask"))}
        return jc.compare(key, methods, y, 0.3, num_calibration=30, num_splits=SPLITS).size

    sizes = jax.jit(run)(p)
    assert_array_equal(sizes["bad"], 4)
    plain = jc.coverage_study(key, 1 - p, y, 0.3, num_calibration=30, num_splits=SPLITS)
    assert_array_equal(sizes["good"], plain.set_size)


def test_cifar_with_a_rule_that_ignores_its_mask(key, data):
    """Reading the test labels, it once won with sets of 1.06 labels."""
    p = np.load(data / "cifar10_probs.npy")
    y = np.load(data / "cifar10_labels.npy")
    with pytest.raises(ValueError, match="Quantile reads"):
        jc.compare(key, {"x": Method(p, rule=Quantile("no mask"))}, y, 0.05, num_calibration=30, num_splits=9)


def spoiled(x, is_bad):
    return jnp.asarray(x).at[3].set(jnp.where(is_bad, jnp.nan, x[3]))


IN_A_TRIAL = {
    "sorted engine": lambda is_bad: Method(spoiled(P, is_bad)),
    "random score": lambda is_bad: Method(spoiled(P, is_bad), score=jc.scores.aps, randomized=True),
    "regression": lambda is_bad: Method(spoiled(P[:, 0], is_bad), score=RESIDUAL),
    "features": lambda is_bad: Method(P, rule=rules.Weighted(), features=spoiled(P[:, 0], is_bad)),
    "own rule": lambda is_bad: Method(spoiled(P, is_bad), rule=Quantile()),
}


@pytest.mark.thorough
@pytest.mark.parametrize("make_method", IN_A_TRIAL.values(), ids=IN_A_TRIAL)
def test_a_method_with_bad_values_fails_its_compiled_trial(key, make_method):
    def trial(key):
        methods = {"x": make_method(jax.random.bernoulli(key))}
        result = jc.compare(key, methods, Y, 0.3, num_calibration=4, num_splits=2)
        return {"x": {"coverage": result.coverage["x"].mean()}}

    result = jc.compare_trials(key, trial, num_trials=12, on_error="record")
    bad_trials = [i for i in range(12) if jax.random.bernoulli(jax.random.fold_in(key, i))]
    assert 0 < len(bad_trials) < 12
    assert list(result.failures["trial"]) == bad_trials
    assert all("NaN" in message for message in result.failures["error"])
