from fractions import Fraction
from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate
from scipy import stats

from jaxconf import diagnostics
from jaxconf.diagnostics._slab import least_covered

nan = np.nan
search = jax.jit(jax.vmap(least_covered))
worst_slab = partial(diagnostics.worst_slab, num_directions=50)


def least_by_enumeration(position, covered, share):
    cuts = np.unique(position)
    slabs = [(a <= position) & (position <= b) for a in cuts for b in cuts]
    return min(covered[s].mean() for s in slabs if s.sum() >= Fraction(str(share)) * len(position))


def test_the_search_on_a_worked_case():
    position, covered = np.arange(10, dtype="f4"), np.array([[1, 1, 0, 1, 0, 0, 1, 1, 1, 1]] * 2, bool)
    found, lower, upper = search(
        np.stack([position, position // 3]), covered, np.ones((2, 10), bool), np.float32([0.4, 0.4])
    )
    assert_allclose(found, [0.25, 0.5])
    assert position[(lower[0] <= position) & (position <= upper[0])].tolist() == [2, 3, 4, 5]


def test_the_search_finds_the_least_covered_slab_with_ties_and_masks(rng):
    position = np.round(rng.normal(size=(60, 30)) * rng.choice([0.1, 1, 30], (60, 1))).astype("f4")
    covered, where = rng.random((2, 60, 30)) < 0.8
    share = rng.choice([0.01, 0.1, 0.3, 0.8, 1], 60)
    results = search(np.where(where, position, nan), covered, where, share.astype("f4"))
    for x, c, w, s, found, lower, upper in zip(
        position, covered, where, share, *jax.device_get(results), strict=True
    ):
        inside = w & (lower <= x) & (x <= upper)
        assert_allclose([found, c[inside].mean()], least_by_enumeration(x[w], c[w], s), atol=1e-6)


def test_a_million_examples(rng, key):
    x = rng.random(10**6, "f4")
    covered = rng.random(10**6) < np.where(abs(x - 0.5) < 0.05, 0.6, 0.95)
    slab = diagnostics.worst_slab(key, x, covered, num_directions=1)
    assert_allclose(sorted(abs(np.array([slab.lower, slab.upper]))), [0.45, 0.55], atol=2e-3)
    assert_allclose([slab.coverage, slab.count / 500_000], [0.6, 0.1], atol=0.012)


def test_held_out_coverage_is_unbiased_and_finds_a_real_fault(rng, key):
    x, u = rng.normal(size=(100, 400, 2)).astype("f4"), rng.random((100, 400))
    covered = np.stack([u < 0.9, u < np.where(x.sum(axis=2) > 1.2, 0.5, 1)], axis=1)
    slab = jax.device_get(jax.vmap(worst_slab)(jax.random.split(key, 100), x, covered))
    hits = np.rint(np.nansum(slab.coverage * slab.count, axis=0))
    assert_rate(np.arange(slab.count[:, 0].sum()) < hits[0], 0.9)  # the searched minimum is near 0.65
    assert np.nanmean(slab.coverage[:, 1]) < 0.65
    assert abs(slab.direction[:, 1].sum(axis=1)).mean() > 1.3
    assert_allclose(np.linalg.norm(slab.direction, axis=-1), 1, rtol=1e-6)


def test_the_slab_is_the_same_in_any_units(rng, key, x64):
    x = np.c_[rng.normal(size=(4000, 2)), np.full(4000, 0.1)]
    covered = rng.random(4000) < np.where(x[:, 0] > 1, 0.5, 0.97)
    plain = worst_slab(key, x, covered)
    assert plain.coverage == pytest.approx(0.5, abs=3 * np.sqrt(0.25 / int(plain.count)))
    inside = []
    for scale, origin in (1, 0), ([10, 30_000, 7], [2000, 50_000, 0]), ([1e-25, 1e-10, 1], 0), (1e30, 0):
        features = x * scale + origin
        slab = jax.device_get(worst_slab(key, features, covered))
        assert (slab.coverage, slab.count) == (plain.coverage, plain.count)
        assert np.linalg.norm(slab.direction) == pytest.approx(1)
        position = features @ slab.direction
        inside.append((slab.lower <= position) & (position <= slab.upper))
    assert (inside == inside[0]).all()
    assert covered[inside[0]].mean() < 0.6
    constant = worst_slab(key, np.ones_like(x), covered)
    assert (constant.count, constant.lower, constant.upper) == (2000, -np.inf, np.inf)


def test_masked_rows_may_hold_anything_and_traced_bad_input_gives_nan(rng, key):
    x, covered, where = rng.integers(0, 2, (80, 2)).astype("f4"), rng.random(80) < 0.7, np.arange(80) > 9
    run = jax.jit(lambda x, covered, share: worst_slab(key, x, covered, min_share=share, where=where))
    clean, broken = run(x, covered, 0.1), np.where(where[:, None], x, nan)
    assert clean.count > 0
    for a, b in zip(*map(jax.tree.leaves, (clean, run(broken, covered ^ ~where, 0.1))), strict=True):
        assert_array_equal(a, b)
    assert np.isnan([run(broken[::-1], covered, 0.1).coverage, run(x, covered, 1.5).coverage]).all()


def test_no_examples(key):
    none = np.zeros(0, bool)
    slab = worst_slab(key, np.zeros((0, 2)), none)
    assert slab.count == 0
    gap = diagnostics.coverage_gap(none, np.zeros((0, 2), bool), 0.1)
    assert np.isnan(
        [slab.coverage, gap.gap, gap.noise_floor, diagnostics.excess_risk(none, [], 0.1).l1]
    ).all()


@pytest.mark.parametrize("weighted", [False, True])
def test_the_gap_of_partitions_and_of_overlapping_groups(rng, weighted):
    covered, where, alpha = rng.random((2, 50)) < 0.8, rng.random(50) < 0.8, np.array([0.1, 0.3])
    numbers, overlapping = rng.integers(0, 3, 50), rng.random((50, 4)) < [0.5, 0.2, 0.9, 0]
    for groups, members in [
        (np.where(where, numbers, -1), np.eye(4, dtype=bool)[numbers]),
        (overlapping, overlapping),
    ]:
        result = diagnostics.coverage_gap(
            covered, groups, alpha, num_groups=4, weighted=weighted, where=where
        )
        members = (members & where[:, None])[:, :3]
        count = members.sum(axis=0)
        coverage, weights = covered @ members.astype(int) / count, count if weighted else None
        assert_allclose(result.coverage, np.c_[coverage, [nan, nan]], rtol=1e-6)
        assert_array_equal(result.count, [[*count, 0]] * 2)
        assert_allclose(result.gap, np.average(abs(coverage.T - 1 + alpha), 0, weights), atol=1e-6)
        floors = [[mean_deviation(n, a) for a in alpha] for n in count]
        assert_allclose(result.noise_floor, np.average(floors, 0, weights), rtol=1e-4)


def mean_deviation(n, p):
    k = np.arange(n + 1)
    return stats.binom.pmf(k, n, p) @ abs(k / n - p)


def test_the_noise_floor_is_the_binomial_mean_deviation_at_every_size():
    alpha, rows = np.array([1e-5, 0.01, 0.1, 0.5, 0.97]), np.arange(10**6)
    for n in (1, 10, 799, 801, 2200, 2250, 20_000, 10**6):
        result = diagnostics.coverage_gap(np.ones((5, 10**6), bool), (rows < n)[:, None], alpha)
        assert_allclose(result.noise_floor, [mean_deviation(n, a) for a in alpha], rtol=2e-3)


def test_excess_risk_on_a_worked_case(x64):
    covered, h = np.array([1, 1, 0, 1, 0, 1, 0], bool), np.array([0.9, 0.95, 0.5, 0.7, 0.6, 0.8, nan])
    run = partial(diagnostics.excess_risk, covered, where=h == h)
    terms = np.array([[0.2, 0.2, 0.8, -0.2, 0.8, 0], ((covered - 0.8) ** 2 - (covered - h) ** 2)[:6]])
    for risk in (run(h, 0.2), jax.jit(run)(h, 0.2)):
        assert_allclose(jax.tree.leaves(risk), [0.3, 0.114583, *stats.sem(terms, axis=1)], atol=1e-6)
    assert np.isnan(jax.tree.leaves(jax.jit(run)(h + 1, 0.2))).all()


def test_excess_risk_reaches_the_true_distance_and_is_zero_without_one(rng):
    c = rng.choice([0.6, 1.0], 10**5)
    covered = rng.random((2, 10**5)) < [c, np.full_like(c, 0.8)]
    risk = diagnostics.excess_risk(covered, [c, c], 0.2)
    assert (abs(risk.l1 - np.array([0.2, 0])) < 5 * risk.l1_error).all()
    assert (abs(risk.l2 - np.array([0.04, -0.04])) < 5 * risk.l2_error).all()


KEY, FLAGS = jax.random.key(0), [True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: worst_slab(KEY, [1, np.inf], FLAGS), "features must be finite"),
        (lambda: worst_slab(KEY, [1, nan], FLAGS), "features contains NaN.*where="),
        (lambda: worst_slab(KEY, [1, 2, 3], FLAGS), "one row per example"),
        (lambda: worst_slab(KEY, np.ones((2, 2, 2)), FLAGS), "reshape"),
        (lambda: worst_slab(KEY, [1, 2], [0.5, 1]), "covered must be boolean"),
        (lambda: worst_slab(KEY, [1, 2], FLAGS, min_share=10), "min_share must lie in"),
        (lambda: worst_slab(KEY, [1, 2], FLAGS, num_directions=0), "num_directions must lie in"),
        (lambda: diagnostics.coverage_gap(True, [0], 0.1), "metrics.covered"),
        (lambda: diagnostics.coverage_gap(FLAGS, [0, 1], 0.1), "Pass num_groups"),
        (lambda: diagnostics.coverage_gap(FLAGS, [0, 2], 0.1, num_groups=2), "groups must lie in 0..1"),
        (lambda: diagnostics.coverage_gap(FLAGS, [FLAGS], 0.1), "one row per example"),
        (lambda: diagnostics.coverage_gap(FLAGS, np.eye(2), 0.1), "groups must be boolean"),
        (lambda: diagnostics.coverage_gap(FLAGS, [FLAGS] * 2, [0.1, 0.2]), "leading axes"),
        (lambda: diagnostics.excess_risk(FLAGS, [2.0, -1], 0.1), "sigmoid"),
        (lambda: diagnostics.excess_risk(FLAGS, [[0.5], [0.5]], 0.1), "Shapes and lengths must match"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
