"""The numbers that `compare` gives, against plain NumPy and exact laws."""

import dataclasses
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import classifier
from scipy import stats

import jaxconf as jc
from jaxconf import Method, regression, rules
from jaxconf._study.study import FEW_LABELS

N = 203
ALPHAS = [0.02, 0.3]
SIZES = [0, 30, 150]
SPLITS = 5
SWEEP = {"num_calibration": SIZES, "num_splits": SPLITS}
RESIDUAL = regression.Residual()


@cache
def masks(m):
    return np.asarray(jc.random_splits(jax.random.key(0), N, num_calibration=m, num_splits=SPLITS))


def mean(x):
    return x.mean() if len(x) else np.nan


def assert_equals_loop(result, name, predict, labels, members, num_test=None):
    """`predict(calibrates, alpha)` gives sets or the ends of intervals, in plain NumPy."""
    for a, j, i in np.ndindex(len(ALPHAS), len(SIZES), SPLITS):
        calibrates = masks(SIZES[j])[i]
        tests = ~(calibrates if num_test is None else masks(N - num_test)[i])
        prediction = predict(calibrates, ALPHAS[a])
        if isinstance(prediction, tuple):
            lower, upper = prediction
            covered, size, empty = (
                (lower <= labels) & (labels <= upper),
                (upper - lower).clip(0),
                lower > upper,
            )
        else:
            covered, size, empty = prediction[np.arange(N), labels], prediction.sum(1), ~prediction.any(1)
        bounded = tests & np.isfinite(size)
        for field, expected in {
            "coverage": covered[tests].mean(),
            "empty": empty[tests].mean(),
            "unbounded": np.isinf(size[tests]).mean(),
            "group_coverage": [mean(covered[tests & member]) for member in members.T],
        }.items():
            assert_array_equal(
                np.asarray(getattr(result, field)[name])[a, j, i], reference.rounded(expected), field
            )
        expected = size[bounded].mean() if bounded.any() else np.inf
        assert_allclose(np.asarray(result.size[name])[a, j, i], expected, rtol=1e-6)


def count_labels(sets, labels):
    return sets.sum(axis=1)


def by_group(scores, groups, num_groups, calibrates, alpha):
    return np.array(
        [reference.threshold(scores[calibrates & (groups == g)], alpha) for g in range(num_groups)]
    )


@pytest.mark.parametrize(
    ("num_labels", "present"), [(FEW_LABELS, 9), pytest.param(FEW_LABELS + 1, 3, marks=pytest.mark.thorough)]
)
def test_sets_equal_a_numpy_loop_on_both_paths(rng, key, num_labels, present):
    """Only the first few classes are present."""
    p, _ = classifier(rng, N, num_labels)
    scores, y, side = np.round(1 - p, 2), rng.permutation(N) % present, rng.integers(0, 2, N)
    scores[::10] += 1  # so that some sets are empty
    true, members = scores[np.arange(N), y], np.stack([y == 0, side == 1, y > 9], axis=1)
    expected = {
        "plain": lambda c, alpha: scores <= reference.threshold(true[c], alpha),
        "class": lambda c, alpha: scores <= by_group(true, y, num_labels, c, alpha),
        "group": lambda c, alpha: scores <= by_group(true, side, 2, c, alpha)[side, None],
    }
    methods = {
        "plain": Method(scores, score=None),
        "class": Method(scores, score=None, rule=rules.ByClass()),
    }
    result = jc.compare(key, methods, y, ALPHAS, groups=members, num_test=40, **SWEEP)
    assert result.empty["plain"].any()
    for name in methods:
        assert_equals_loop(result, name, expected[name], y, members, 40)

    # A metric needs the sets themselves, which only the general path builds.
    methods["plain"] = Method(scores, score=None, rule=rules.ByGroup(2), features=side)
    result = jc.compare(key, methods, y, ALPHAS, groups=members, metrics={"labels": count_labels}, **SWEEP)
    assert list(result.coverage) == ["plain", "class"]
    for name, kind in {"plain": "group", "class": "class"}.items():
        assert_equals_loop(result, name, expected[kind], y, members)
        assert_array_equal(result.metrics["labels"][name], result.size[name])


def test_fixed_scores_equal_coverage_study(rng, key):
    p, y = classifier(rng, N, 4)
    methods = {"False": Method(p), "True": Method(p, rule=rules.ByClass())}
    sizes = {"num_calibration": 150, "num_splits": SPLITS}
    result = jc.compare(key, methods, y, ALPHAS, groups=y, **sizes)
    for by_class in (False, True):
        study = jc.coverage_study(key, 1 - p, y, ALPHAS, class_conditional=by_class, per_class=True, **sizes)
        assert_array_equal(result.coverage[str(by_class)], study.coverage)
        assert_array_equal(result.size[str(by_class)], study.set_size)
        assert_array_equal(result.group_coverage[str(by_class)], study.class_coverage)


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg", "philox2x32"])
def test_other_kinds_of_key_give_the_splits_of_random_splits(rng, kind):
    (p, y), key = classifier(rng, N, 4), jax.random.key(3, impl=kind)
    sizes = {"num_calibration": 150, "num_splits": SPLITS}
    study = jc.coverage_study(key, 1 - p, y, ALPHAS, per_class=True, **sizes)
    true, chosen = 1 - p[np.arange(N), y], np.asarray(jc.random_splits(key, N, **sizes))
    assert len(np.unique(chosen, axis=0)) == SPLITS
    assert_array_equal(study.threshold[1], [reference.threshold(true[c], ALPHAS[1]) for c in chosen])


def test_intervals_and_own_functions_equal_a_numpy_loop(rng, key):
    # Eighths and powers of two, so that there are ties and nothing is rounded.
    pred, y = np.float32(rng.integers(-40, 40, (2, N)) / 8)
    scale, side = np.float32(2.0 ** rng.integers(-1, 2, N)), (rng.random(N) < 0.2).astype(int)
    half = np.float32(rng.choice([0, 12], N, p=[0.2, 0.8]))

    def band(lower, upper, scale, c, alpha):
        q = reference.threshold((np.maximum(lower - y, y - upper) / scale)[c], alpha)
        return lower - q * scale, upper + q * scale

    def tails(c, alpha):
        below, above = (reference.threshold((x / scale)[c], alpha / 2) for x in (pred - y, y - pred))
        return pred - below * scale, pred + above * scale

    def grouped(c, alpha):
        q = by_group(abs(y - pred), side, 2, c, alpha)[side]
        return pred - q, pred + q

    def mine(key, calibrates, alpha):
        q = jc.quantile_threshold(abs(y - pred), alpha, where=calibrates, method="select")
        return regression.Interval(pred - q, pred + q)

    cases = {
        "cqr": (
            Method((pred - half, pred + half), score=regression.CQR()),
            partial(band, pred - half, pred + half, 1),
        ),
        "tails": (Method((pred, scale), score=regression.Residual(two_tailed=True)), tails),
        "grouped": (Method(pred, score=RESIDUAL, rule=rules.ByGroup(2), features=side), grouped),
        "mine": (mine, partial(band, pred, pred, 1)),
    }
    result = jc.compare(
        key, {name: x[0] for name, x in cases.items()}, y, ALPHAS, groups=side, num_test=50, **SWEEP
    )
    for name, (_, predict) in cases.items():
        assert_equals_loop(result, name, predict, y, side[:, None] == np.arange(2)[None], 50)
    assert result.empty["cqr"].any()
    assert ((result.unbounded["grouped"] > 0) & np.isfinite(result.size["grouped"])).any()


@pytest.mark.float32
def test_real_targets_are_the_ones_counted(key):
    pred, y = np.full((N, 2), 0.5), np.full((N, 2), 0.7)
    methods = {
        "joint": Method(pred, score=regression.Joint()),
        "rounded": lambda key, calibrates, alpha: (jnp.zeros((N, 2)), jnp.full((N, 2), 0.7)),
    }
    result = jc.compare(key, methods, y, 0.1, num_calibration=30, num_splits=2)
    assert_array_equal([result.coverage["joint"], result.coverage["rounded"]], [[1, 1], [0, 0]])
    assert_allclose(result.size["joint"], 0.4, rtol=1e-6)


@pytest.mark.thorough
def test_a_python_alpha_keeps_its_rank_where_float32_would_not(key):
    alpha, y = 0.1 - 1e-10, np.arange(12, dtype="f4")  # float32 reads 0.1, for which nine scores are enough

    def mine(key, calibrates, alpha):
        q = jc.quantile_threshold(y, alpha, where=calibrates, method="select")
        return 0 * y - q, 0 * y + q

    methods = {"scored": Method(0 * y, score=RESIDUAL), "mine": mine}
    result = jc.compare(key, methods, y, [alpha, 0.1], num_calibration=9, num_splits=1)
    assert_array_equal(list(result.unbounded.values()), [[[1], [0]]] * 2)


def test_a_randomized_score_reports_the_spread_of_its_mean(rng):
    """On tied probabilities only U decides, so a U shared between splits would bias each class for good."""
    p, y, keys = np.full((60, 2), 0.5, "f4"), np.arange(60) // 10 % 2, 200
    methods = {"aps": Method(p, score=jc.scores.aps, randomized=True)}
    groups = np.arange(60)[:, None] < np.array([[6]])
    tables = pd.concat(
        pd.DataFrame(
            jc.compare(key, methods, y, 0.3, num_calibration=19, num_splits=250, groups=groups).summary()
        )
        for key in jax.random.split(jax.random.key(0), keys)
    )
    low, high = np.divide(stats.chi2.interval(1 - 1e-6, keys - 1), keys - 1)
    for name in ("coverage", "size", "group_coverage_0"):
        assert low < tables[name].var() / (tables[f"{name}_se"] ** 2).mean() < high
    error = stats.betabinom.std(41, 14, 6) / 41 / np.sqrt(250 * keys)
    assert abs(tables["coverage"].mean() - 0.7) < 5 * error


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coin:
    """A rule that needs a key: full sets with probability 1 - alpha."""

    def fit(self, examples, alpha, *, key):
        return jnp.where(jax.random.uniform(key) < alpha, -jnp.inf, jnp.inf)

    def thresholds(self, state, features):
        return state[..., None, None]


def test_rules_and_functions_get_a_key_for_each_split(rng, key):
    p, y = classifier(rng, 20, 2)

    def mine(key, calibrates, alpha):
        return jnp.full((20, 2), jax.random.uniform(key) >= alpha)

    methods = {"rule": Method(p, rule=Coin(), randomized=True), "mine": mine}
    result = jc.compare(key, methods, y, 0.3, num_calibration=5, num_splits=3000)
    reference.assert_rate(result.coverage["rule"], 0.7)
    reference.assert_rate(result.size["mine"] / 2, 0.7)
    reference.assert_rate(result.coverage["rule"] * result.coverage["mine"], 0.49)


@pytest.mark.parametrize("rule", [None, rules.PAC(0.9)], ids=["sorted engine", "general engine"])
def test_the_default_score_does_not_saturate(key, rule):
    """In float32, 1 - p is 1 for both small probabilities."""
    p = np.tile(np.float32([1, 1e-10, 1e-20]), (20, 1))
    result = jc.compare(
        key, {"x": Method(p, rule=rule)}, np.ones(20, int), 0.2, num_calibration=9, num_splits=2
    )
    assert_array_equal(result.coverage["x"], 1)
    assert_array_equal(result.size["x"], 2)
