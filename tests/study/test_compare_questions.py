"""What `compare` can ask: weighted test rows, named groups, and metrics that see alpha."""

import math
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc
from jaxconf import regression, rules

N, ALPHAS, SPLITS = 70, [0.1, 0.4], {"num_calibration": 30, "num_splits": 3}
RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X = RNG.normal(size=N)
Y, WEIGHTS, KEEP = np.float32(np.exp(X) * RNG.normal(size=N)), np.exp(X), RNG.random(N) < 0.9
METHODS = {"plain": jc.Method(0 * Y, score=regression.Residual())}
GROUPS = {"low": X < 0, "far": abs(X) > 1}


def each_split():
    for i, calibrates in enumerate(np.asarray(jc.random_splits(KEY, N, **SPLITS))):
        for a, alpha in enumerate(ALPHAS):
            yield (a, i), ~calibrates & KEEP, alpha, reference.threshold(abs(Y)[calibrates & KEEP], alpha)


@pytest.mark.parametrize("weights", [None, 1e50 * WEIGHTS], ids=["plain", "weighted"])
def test_every_mean_is_weighted_and_metrics_see_alpha(weights):
    def reach(interval, y, alpha):
        return alpha * interval.upper

    metrics = {"winkler": jc.metrics.interval_score, "reach": reach, "bound": partial(reach, alpha=2.0)}
    options = {"groups": GROUPS, "metrics": metrics, "where": KEEP, "test_weights": weights}
    result = jc.compare(KEY, METHODS, np.where(KEEP, Y, np.nan), ALPHAS, **options, **SPLITS)
    assert {"group_coverage_low", "group_coverage_far"} <= set(result.columns())
    fields = [result.coverage, result.size, *result.metrics.values()]
    for place, tests, alpha, q in each_split():
        w = tests * (1 if weights is None else WEIGHTS)
        values = [abs(Y) <= q, 2 * q, 2 * q + 2 / alpha * (abs(Y) - q).clip(0), alpha * q, 2 * q]
        expected = [np.average(np.broadcast_to(x, N), weights=w) for x in values]
        assert_allclose([np.asarray(x["plain"])[place] for x in fields], expected, rtol=1e-5)
        by_group = [np.average(abs(Y) <= q, weights=w * mask) for mask in GROUPS.values()]
        assert_allclose(np.asarray(result.group_coverage["plain"])[place], by_group, rtol=1e-5)


@pytest.mark.thorough
def test_the_airfoil_table_under_its_shift(data):
    """Tibshirani, Barber, Candès and Ramdas (2019) found 0.822 unweighted and 0.909 weighted."""
    table = np.loadtxt(data / "airfoil.tsv")
    x, y = np.c_[np.log(table[:, 0]), table[:, 1:4], np.log(table[:, 4]), np.ones(len(table))], table[:, 5]
    rng, found = np.random.default_rng(0), []
    for key in jax.random.split(KEY, 40):
        train, pool = np.split(rng.permutation(len(y)), [376])
        pred, w = x[pool] @ np.linalg.lstsq(x[train], y[train])[0], np.exp(x[pool, 4] - x[pool, 0])
        method = partial(jc.Method, pred, score=regression.Residual())
        methods = {"plain": method(), "weighted": method(rule=rules.Weighted(), features=w)}
        result = jc.compare(key, methods, y[pool], 0.1, num_calibration=376, num_splits=50, test_weights=w)
        found.append(result.summary()["coverage"])
    errors = np.std(found, axis=0, ddof=1) / 40**0.5
    assert (abs(np.mean(found, axis=0) - [0.822, 0.909]) < 4 * errors + 0.002).all()


def test_one_column_of_groups_is_the_plain_array():
    run = partial(jc.compare, KEY, METHODS, Y, ALPHAS, **SPLITS)
    numbers = (X > 0).astype(int)
    assert_array_equal(*(run(groups=x).group_coverage["plain"] for x in (numbers, numbers[:, None])))


def test_a_metric_may_have_any_free_name_and_index_its_labels():
    def ranked(interval, y):
        return y[jax.numpy.argsort(interval.upper)]

    metrics = {"threshold": ranked, "group_coverage": ranked}
    result = jc.compare(KEY, METHODS, X, ALPHAS, groups=GROUPS, metrics=metrics, **SPLITS)
    tests = ~np.asarray(jc.random_splits(KEY, N, **SPLITS))
    for name in metrics:
        assert_allclose(result.metrics[name]["plain"][0], [X[rows].mean() for rows in tests], atol=1e-6)
    assert result.group_coverage["plain"].shape == (2, 3, 2)


def test_masked_rows_may_hold_anything():
    def run(side):
        methods = {"x": jc.Method(0 * Y, score=regression.Residual(), rule=rules.ByGroup(2), features=side)}
        return jc.compare(KEY, methods, Y, ALPHAS, groups=side, where=KEEP, **SPLITS)

    jax.tree.map(assert_array_equal, run(np.where(KEEP, X > 0, np.nan)), run(np.where(KEEP, X > 0, -1)))


PROBS = RNG.dirichlet(np.ones(3), (N, 4)).astype("f4")
TOKENS = np.where(np.arange(4) < RNG.integers(1, 5, (N, 1)), RNG.integers(0, 3, (N, 4)), -100)


def test_a_metric_gets_the_mask_of_the_entries():
    run = partial(
        jc.compare, KEY, {"x": jc.Method(PROBS, rule=rules.MissRate())}, TOKENS, 0.3, where=TOKENS >= 0
    )
    result = run(metrics={"mine": jc.metrics.miss_rate}, **SPLITS)
    assert_allclose(result.metrics["mine"]["x"], result.metrics["miss_rate"]["x"], rtol=1e-6)
    with pytest.raises(ValueError, match="needs a parameter where"):
        run(metrics={"mine": lambda sets, labels: sets.sum(axis=(1, 2))}, **SPLITS)


def ellipses(key, calibrates, alpha):
    return regression.Mahalanobis().region((np.zeros((N, 2)), np.eye(2)), 1.0)


MASKED = {
    "exactly one true label": (jc.Method(PROBS[:, 0], rule=rules.ByClass()), PROBS[:, 0] > 0.2, None),
    "look like logits": (
        jc.Method(jax.device_put(np.log(PROBS[:, 0])), score=jc.scores.aps, randomized=True),
        TOKENS[:, 0],
        KEEP,
    ),
    "must be non-negative": (jc.Method(PROBS[:, 0], rule=rules.Weighted(), features=X), TOKENS[:, 0], KEEP),
    r"where.all\(axis=1\)": (ellipses, np.c_[X, Y], np.c_[KEEP, ~KEEP]),
}


@pytest.mark.parametrize(("message", "given"), MASKED.items(), ids=MASKED)
def test_a_mask_hides_no_fault(message, given):
    with pytest.raises(ValueError, match=message):
        jc.compare(KEY, {"x": given[0]}, given[1], 0.1, where=given[2], **SPLITS)


REFUSED = {
    "worst": {"groups": {"worst": KEEP}},
    r"test_weights must have shape \(70,\)": {"test_weights": WEIGHTS[1:]},
    "test_weights must be non-negative": {"test_weights": X},
    "not be all zero": {"test_weights": 0 * X},
    "map names to masks": {"groups": {"a": KEEP[1:]}},
    r"groups\['a'\] must be boolean": {"groups": {"a": X}},
    r"where must have shape \(70,\)": {"where": KEEP[1:]},
}


@pytest.mark.parametrize(("message", "options"), REFUSED.items(), ids=REFUSED)
def test_bad_questions_are_refused(message, options):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.compare(KEY, METHODS, Y, 0.1, **options, **SPLITS)


@pytest.mark.parametrize("names", [("low", "worst"), ("low", "low_se")])
def test_a_clashing_group_name_is_refused_before_any_method_runs(names):
    def never(key, calibrates, alpha):
        pytest.fail("the method ran")

    with pytest.raises(ValueError, match=f"name '{names[1]}'"):
        jc.compare(KEY, {"x": never}, Y, 0.1, groups=dict.fromkeys(names, KEEP), **SPLITS)


def test_a_metric_of_a_whole_test_set_gets_each_splits_test_rows():
    p, y = reference.classifier(np.random.default_rng(1), N, 3)

    def largest_set(sets, labels, where):
        return jax.numpy.where(where, sets.sum(axis=1), 0).max()

    metrics = {"gap": jc.metrics.class_coverage_gap, "mean": jc.metrics.coverage, "largest": largest_set}
    result = jc.compare(KEY, {"x": jc.Method(p)}, y, ALPHAS, metrics=metrics, where=KEEP, **SPLITS)
    assert_array_equal(result.metrics["mean"]["x"], result.coverage["x"])
    for i, calibrates in enumerate(np.asarray(jc.random_splits(KEY, N, **SPLITS))):
        tests = ~calibrates & KEEP
        for a, alpha in enumerate(ALPHAS):
            sets = -p <= reference.threshold(-p[np.arange(N), y][calibrates & KEEP], alpha)
            by_class = np.array([sets[tests & (y == k), k].mean() for k in np.unique(y[tests])])
            gap = abs(by_class - (1 - alpha)).mean()
            assert_allclose(np.asarray(result.metrics["gap"]["x"])[a, i], gap, atol=1e-6)
            assert np.asarray(result.metrics["largest"]["x"])[a, i] == sets[tests].sum(axis=1).max()


def test_a_metric_of_a_whole_test_set_gets_the_entries_of_its_rows():
    methods = {"x": jc.Method(PROBS, rule=rules.MissRate())}
    metrics = {"tokens": lambda sets, labels, where: where.sum()}
    result = jc.compare(KEY, methods, TOKENS, 0.3, where=TOKENS >= 0, metrics=metrics, **SPLITS)
    tests = ~np.asarray(jc.random_splits(KEY, N, **SPLITS))
    assert_array_equal(result.metrics["tokens"]["x"], tests @ (TOKENS >= 0).sum(axis=1))


def test_named_groups_keep_their_names():
    def run(groups):
        return jc.compare(KEY, METHODS, Y, ALPHAS, groups=groups, **SPLITS)

    expected = np.asarray(run(GROUPS).group_coverage["plain"])
    for result in (run(pd.DataFrame(GROUPS)), run(pl.DataFrame(GROUPS)), jax.jit(run)(GROUPS)):
        columns = result.columns()
        for g, name in enumerate(GROUPS):
            assert_array_equal(columns[f"group_coverage_{name}"], expected[..., g].ravel())


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_volumes_beyond_float32_are_kept_as_logarithms(weights):
    """Alpha picks the width: 24 outputs that are 50 wide have a volume of 6.0e40, and 0.01 wide of 1e-48."""
    stretch = np.where(X > 0, 1.0, 1.1)

    def radius(alpha):
        return jax.numpy.where(alpha < 0.2, 25, 0.005)

    def boxes(key, calibrates, alpha):
        half = jax.numpy.full((N, 24), radius(alpha)) * stretch[:, None]
        return -half, half

    def balls(key, calibrates, alpha):
        return regression.Mahalanobis().region((np.zeros((N, 24)), np.eye(24)), radius(alpha) * 4 * stretch)

    def everything(key, calibrates, alpha):
        return boxes(key, calibrates, alpha)[0], jax.numpy.full((N, 24), np.inf)

    methods = {"boxes": boxes, "balls": balls, "everything": everything}
    result = jc.compare(KEY, methods, np.zeros((N, 24)), ALPHAS, test_weights=weights, **SPLITS)

    tests = ~np.asarray(jc.random_splits(KEY, N, **SPLITS)) * (1 if weights is None else weights)
    mean_stretch = tests @ stretch**24 / tests.sum(axis=1)
    of_boxes = np.outer(np.array([50, 0.01]) ** 24, mean_stretch)
    of_balls = of_boxes * 2.0**24 * np.pi**12 / math.factorial(12)
    assert_allclose(result.metrics["log_volume"]["boxes"], np.log(of_boxes), rtol=1e-5)
    assert_allclose(result.metrics["log_volume"]["balls"], np.log(of_balls), rtol=1e-5)
    assert_array_equal(result.size["balls"], result.metrics["volume"]["balls"])
    expected = np.concatenate([of_boxes.ravel(), of_balls.ravel(), np.full(6, np.inf)])
    assert_allclose(result.columns()["volume"], expected, rtol=1e-3)
