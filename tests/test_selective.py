"""Abstention, conditional and multiple risks, and the betting bound."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate, assert_rate_at_most, every_way
from scipy import stats
from test_risk import hoeffding_bentkus

from jaxconf import risk
from jaxconf._core import bounds
from jaxconf._core.rank import read_alpha

M, CUTOFFS = 150, np.array([2.0, 4.0, 1.0, 3.0])
# From the highest down, the cutoffs accept 30, 60, 100 and 150 rows, with 0, 2, 8 and 9 errors.
CONFIDENCE = np.repeat([4.0, 3.0, 2.0, 1.0], [30, 30, 40, 50])
WRONG = np.isin(np.arange(M), [30, 31, *range(60, 66), 100])


def passing(p, delta, method):
    if method == "holm":
        rising = np.argsort(p, kind="stable")
        return np.cumprod(p[rising] <= delta / np.arange(len(p), 0, -1))[np.argsort(rising)] == 1
    return p <= delta / len(p) if method == "bonferroni" else np.cumprod(p <= delta) == 1


def wsr(losses, alpha, delta):
    total, squares, capital, most = 0.5, 0.25, 1.0, 1.0
    for i, loss in enumerate(losses, 1):
        capital *= 1 - min(1, np.sqrt(2 * np.log(1 / delta) / (len(losses) * squares / i))) * (loss - alpha)
        total += loss
        squares += (loss - total / (1 + i)) ** 2
        most = max(most, capital)
    return 1 / most


def test_worked_selection():
    def chosen(delta, method="holm"):
        result = risk.selective(CONFIDENCE, WRONG, CUTOFFS, 0.1, delta=delta, method=method)
        return result.value, result.index, result.feasible

    assert chosen(0.1) == (np.inf, 4, False)
    assert chosen(0.2) == (1, 2, True)  # although the cutoff above it fails
    assert chosen(0.1, "fixed_sequence") == (3, 3, True)
    for p, below, above in [(0.04239, np.inf, 4), (0.05305, 4, 3), (0.32087, 3, 1)]:
        assert [chosen(p + step, "fixed_sequence")[0] for step in (-1e-5, 1e-5)] == [below, above]
    columns = pd.Series(CONFIDENCE.astype(int)), pd.Series(WRONG.astype(int)), CUTOFFS.tolist()
    assert risk.selective(*columns, 0.1, delta=0.2).value == 1


@pytest.mark.parametrize("method", ["holm", "bonferroni", "fixed_sequence"])
def test_selective_matches_its_definition(rng, method):
    alphas, found = np.array([0.2, 0.35]), set()
    for _ in range(60):
        levels = np.array([-np.inf, 0.1, 0.3, 0.5, 0.7, 0.9, 1e30])
        place, where, cutoffs = rng.integers(0, 7, M), rng.random(M) < 0.9, rng.choice(levels, 4)
        confidence, wrong = levels[place], rng.random(M) < rng.uniform(0, 0.35, 7)[place]
        gaps = (np.where(where, x, np.nan) for x in (confidence, wrong))
        result = risk.selective(*gaps, cutoffs, alphas, delta=0.2, method=method, where=where)
        falling = -np.sort(-cutoffs)
        accepted = confidence[where] >= falling[:, None]
        for alpha, value, index in zip(alphas, result.value, result.index, strict=True):
            p = stats.binom.cdf((accepted & wrong[where]).sum(axis=1), accepted.sum(axis=1), alpha)
            passes = passing(p, 0.2, method)
            lowest = falling[passes].min(initial=np.inf)
            assert_array_equal(levels >= float(value), levels >= lowest)  # in float64, ties included
            assert value == pytest.approx(lowest, rel=2**-23)
            assert cutoffs[index] == lowest if passes.any() else index == 4
            found.add(int(passes.sum()))
    assert found == {0, 1, 2, 3, 4}


@pytest.mark.thorough
def test_many_cutoffs_no_examples_and_traced_bad_input(rng):
    confidence = rng.random(40_000, "f4")
    wrong, cutoffs = rng.random(40_000) > confidence, np.linspace(0, 1, 501, dtype="f4")
    n, k = (len(x) - np.searchsorted(np.sort(x), cutoffs) for x in (confidence, confidence[wrong]))
    wanted = cutoffs[passing(stats.binom.cdf(k, n, 0.1), 0.1, "holm")].min()
    assert risk.selective(confidence, wrong, cutoffs, 0.1, delta=0.1).value == wanted

    for result in every_way(lambda x: risk.selective(x, x > 0, [0.0], 0.9, delta=0.9), np.zeros(0)):
        assert (result.value, result.feasible) == (np.inf, False)

    run = jax.jit(lambda *x: risk.selective(*x[:-1], delta=x[-1]))
    good = CONFIDENCE, 1.0 * WRONG, CUTOFFS, 0.1, 0.2
    assert run(*good).value == 1
    for i, bad in [(0, np.nan), (0, np.inf), (1, 0.5), (2, np.nan), (3, 1), (4, 0)]:
        broken = [np.array(x) for x in good]
        broken[i].flat[0] = bad
        result = run(*broken)
        assert np.isnan(result.value)
        assert (result.index, result.feasible) == (4, False)


def test_conditional_and_multiple_risks_match_their_definitions(rng):
    def pvalues(losses, mask, alpha):
        return hoeffding_bentkus(np.where(mask, losses, 0).sum(axis=0), mask.sum(axis=0).clip(1), alpha)

    found = set()
    for _ in range(30):
        first, second = (1.0 * (rng.random((M, 4)) < rng.uniform(0, 0.25, 4)) for _ in range(2))
        mask, rows = rng.random((M, 4)) < [0.9, 0.6, 0.3, 0], rng.random(M) < 0.9
        gaps = np.where(mask, first, np.nan)
        p = np.where(mask.any(axis=0), pvalues(first, mask, 0.3), 1)
        assert_allclose(risk.hoeffding_bentkus(gaps, 0.3, where=mask), p, rtol=1e-4)
        accepted = risk.ltt(
            {"error": gaps, "cost": second},
            {"cost": [0.2, 0.4], "error": 0.3},
            delta=0.2,
            where={"error": mask, "cost": rows},
        )
        for alpha, actual in zip((0.2, 0.4), accepted, strict=True):
            largest = np.maximum(p, pvalues(second, np.tile(rows[:, None], 4), alpha))
            assert_array_equal(actual, passing(largest, 0.2, "holm"))
            found.add(int(actual.sum()))
    assert found == {0, 1, 2, 3}


def test_worked_betting_bound(x64):
    losses = np.tile([0, 0.1, 0.2, 0.1], 5)
    p = jax.jit(bounds.betting)(losses, np.ones(20, bool), read_alpha([0.3, 0.2]), np.array(0.1))
    assert_allclose(p, [0.027262, 0.155989], atol=1e-6)
    result = risk.rcps(losses[:, None], [0], [0.224663, 0.224665], delta=0.1, bound="wsr")
    assert result.feasible.tolist() == [False, True]


def test_betting_skips_masked_rows_and_matches_its_definition(rng):
    alphas = np.linspace(0.2, 0.6, 41)
    for _ in range(5):
        losses, mask = (
            rng.beta([0.2, 2, 20, 1], [0.6, 6, 60, 3], (M, 4)),
            rng.random((M, 4)) < [1, 0.7, 0.2, 0],
        )
        accepted = risk.ltt(np.where(mask, losses, np.nan), alphas, delta=0.1, bound="wsr", where=mask)
        p = np.array([[wsr(x[w], a, 0.1) for x, w in zip(losses.T, mask.T, strict=True)] for a in alphas])
        assert_array_equal(accepted, [passing(row, 0.1, "holm") for row in p])
        assert accepted.any(axis=0).tolist() == [True, True, True, False]


@pytest.mark.thorough
def test_betting_on_long_columns_on_none_and_on_traced_bad_input(rng):
    losses, alphas = rng.beta(2, 6, (70_000, 3)), np.linspace(0.249, 0.254, 11)
    p = [[wsr(x, a, 0.1) for x in losses.T[:1]] for a in alphas]
    run = jax.jit(lambda x, a: risk.ltt(x, a, delta=0.1, bound="wsr", method="fixed_sequence"))
    assert_array_equal(run(losses, alphas)[:, :1], np.less_equal(p, 0.1))
    assert 0 < np.less_equal(p, 0.1).sum() < 11
    losses[5, 2] = 2
    assert not run(losses, alphas + 0.5).any()
    assert not run(losses[:0], 0.9).any()


@pytest.mark.thorough
def test_selection_keeps_its_level_and_accepts_what_it_can(key):
    cutoffs = np.arange(20, dtype="f4") / 20

    def trial(key):
        confidence, u = jax.random.uniform(key, (2, 1000))
        flat = risk.selective(confidence, u < 0.1001, cutoffs, 0.1, delta=0.1, method="fixed_sequence")
        sloped = risk.selective(confidence, u < 0.4 * (1 - confidence), cutoffs, 0.1, delta=0.1)
        return flat.feasible, sloped.value

    false, chosen = map(np.asarray, jax.jit(jax.vmap(trial))(jax.random.split(key, 4000)))
    n = np.arange(1, 150)  # what the highest cutoff accepts, and the most errors with which that passes
    most = stats.binom.ppf(0.1, n, 0.1) - 1
    assert_rate(false, stats.binom.pmf(n, 1000, 0.05) @ stats.binom.cdf(most, n, 0.1001))
    assert_rate_at_most(false, 0.1)
    assert_rate_at_most(chosen < 0.5, 0.1)  # the error rate above c is 0.2 * (1 - c)
    assert np.median(chosen) <= np.float32(0.75)


@pytest.mark.thorough
def test_betting_and_several_conditional_risks_keep_their_level_and_have_power(rng):
    means = np.array([0.2001, 0.17, 0.05])
    steady, coins = rng.beta(30 * means, 30 * (1 - means), (2000, 300, 3)), rng.random((2000, 300, 3)) < means
    kept = rng.random(coins.shape) < 0.5

    @jax.jit
    @jax.vmap
    def trial(steady, coins, kept):
        # Outside the mask the losses are 0, so that a test which ignored it would pass the first setting.
        several = {"kept": coins & kept, "all": steady[:, ::-1] / 4}
        return [
            risk.ltt(steady, 0.2, delta=0.1, bound="wsr"),
            risk.ltt(steady, 0.2, delta=0.1),
            risk.ltt(coins[:, :1], 0.2, delta=0.1, bound="wsr"),
            risk.ltt(several, {"kept": 0.2, "all": 0.2}, delta=0.1, where={"kept": kept, "all": None}),
        ]

    betting, plain, binary, several = map(np.asarray, trial(steady, coins, kept))
    for accepted in (betting, plain, binary, several):
        assert_rate_at_most(accepted[:, 0], 0.1)
    assert binary.mean() > 0.02  # the bound is not slack
    assert betting[:, 1].mean() > 0.99 > 0.01 > plain[:, 1].mean()
    assert several[:, 2].mean() > 0.99


ZEROS = np.zeros((5, 2))
FRAME = pd.DataFrame(ZEROS, columns=["a", "b"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: risk.selective(CONFIDENCE, CONFIDENCE, CUTOFFS, 0.1, delta=0.1), "predicted != labels"),
        (lambda: risk.selective(CONFIDENCE, WRONG[1:], CUTOFFS, 0.1, delta=0.1), "lengths must match"),
        (lambda: risk.selective(CONFIDENCE, WRONG, 0.5, 0.1, delta=0.1), "cutoffs must list"),
        (lambda: risk.selective(CONFIDENCE, WRONG, [], 0.1, delta=0.1), "cutoffs must list"),
        (lambda: risk.selective(CONFIDENCE, WRONG, [np.nan], 0.1, delta=0.1), "cutoffs contains NaN"),
        (lambda: risk.selective([np.nan], [0], [1], 0.1, delta=0.1), "confidence contains NaN.*where="),
        (lambda: risk.selective([np.inf], [1], [1], 0.1, delta=0.1), r"below \+inf.*np.minimum"),
        (lambda: risk.selective([1], [0], [1], 0.1, delta=0.1, method="bh"), "method must be one of"),
        (lambda: risk.ltt(ZEROS, 0.1, delta=0.1, bound="bernstein"), "bound must be one of"),
        (lambda: risk.rcps(ZEROS, [0, 1], 0.1, delta=0.1, bound="bernstein"), "bound must be one of"),
        (lambda: risk.ltt(ZEROS, 0.1, delta=0.1, where=ZEROS.T == 0), r"where must have shape \(5, 2\)"),
        (lambda: risk.ltt(ZEROS + 2, 0.1, delta=0.1, where=ZEROS == 0), r"lie in \[0, 1\]"),
        (lambda: risk.ltt({"a": ZEROS}, 0.1, delta=0.1), "same keys.*no dictionary for alpha"),
        (lambda: risk.ltt({"a": ZEROS}, {"b": 0.1}, delta=0.1), r"\['a'\] for losses, \['b'\] for alpha"),
        (lambda: risk.ltt(ZEROS, {"a": 0.1}, delta=0.1), "no dictionary for losses"),
        (lambda: risk.ltt({"a": ZEROS}, {"a": 0.1}, delta=0.1, where={}), "None for no mask"),
        (lambda: risk.ltt({1: ZEROS, 2: ZEROS[:, :1]}, {1: 0.1, 2: 0.1}, delta=0.1), "same L settings"),
        (lambda: risk.ltt({1: ZEROS, 2: ZEROS}, {1: [0.1], 2: [0.1, 0.2]}, delta=0.1), "have one shape"),
        (lambda: risk.ltt({1: FRAME, 2: FRAME[["b", "a"]]}, {1: 0.1, 2: 0.1}, delta=0.1), "in that order"),
        (lambda: risk.ltt(FRAME, 0.1, delta=0.1, where=FRAME[["b", "a"]] == 0), "in that order"),
        (lambda: risk.crc(FRAME, [0, 1], 0.1, where=FRAME.a[::-1] == 0), "different orders"),
        (lambda: risk.selective(FRAME.a, FRAME.b[::-1], [0], 0.1, delta=0.1), "different orders"),
        (lambda: risk.false_negative_rate(FRAME, FRAME[["b", "a"]], [0, 1]), "in that order"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
