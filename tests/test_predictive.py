import itertools
import math
from fractions import Fraction

import crepes
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from mapie.calibration import VennAbersCalibrator
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate
from scipy.optimize import isotonic_regression
from sklearn.linear_model import LogisticRegression

from jaxconf import predictive
from jaxconf._kernels.hull import cross

inf, nan = np.inf, np.nan
ROWS = 40
FRAME = pd.DataFrame(np.eye(2), columns=["cat", "dog"])


def padded(*columns):
    """Columns of one length, which compiles once, and the mask that hides their padding of NaN."""
    m = len(columns[0])
    return *(np.r_[np.full(ROWS - m, nan), x] for x in columns), np.arange(ROWS) >= ROWS - m


def test_the_system_on_a_worked_case():
    r = [-2, -1, 0, 0, 1, 3, 4]
    assert_array_equal(predictive.cdf(r, 10, [5, 10, 13, 20], scale=2), np.array([1, 5, 6, 8]) / 8)
    ends = predictive.quantiles(r, 10, [0.1, 0.3, 0.9], scale=2)
    assert_allclose(ends, [[-inf, 8, 18], [6, 10, inf]], rtol=1e-6)
    assert_allclose(predictive.crps(r, 10, [13, 20], scale=2), [81 / 49, 312 / 49], rtol=1e-6)


def test_the_system_matches_crepes(rng):
    errors, (pred, y) = rng.normal(size=ROWS), rng.normal(size=(2, 100))
    sigmas, scale = rng.uniform(0.5, 2, ROWS), rng.uniform(0.5, 2, 100)
    peer, r = crepes.ConformalPredictiveSystem().fit(errors, sigmas=sigmas), errors / sigmas
    expected = peer.predict_p(pred, y, sigmas=scale, smoothing=False)
    assert_allclose(predictive.cdf(pd.Series(r), pred.tolist(), y, scale=scale), expected, rtol=1e-6)
    expected = peer.predict_percentiles(pred, scale, lower_percentiles=[5, 50], higher_percentiles=[5, 50])
    ends = predictive.quantiles(r, pred, [0.05, 0.5], scale=scale)
    assert_allclose(np.concatenate(ends), expected.T, atol=1e-5)


def test_quantiles_have_the_exact_ranks_for_concrete_and_traced_levels(x64):
    levels = np.arange(1, 100) / 100

    def run(r, levels, where):
        return predictive.quantiles(r, 0.0, levels, where=where)

    traced = jax.jit(run)
    for m in range(ROWS):
        r, where = padded(np.arange(m, 0, -1))
        atoms, exact = np.r_[-inf, 1 : m + 1, inf], [Fraction(p * (m + 1), 100) for p in range(1, 100)]
        expected = [atoms[[*map(rounded, exact)]] for rounded in (math.floor, math.ceil)]
        assert_allclose([run(r, levels, where), traced(r, levels, where)], [expected] * 2, rtol=1e-6)


def test_the_cdf_of_the_true_target_is_uniform_and_quantiles_cover(rng, key):
    """Dividing by m would put a sixth of the values at 0."""
    y = np.r_[rng.integers(0, 3, (4000, 6)), rng.exponential(size=(4000, 6))]

    def trial(key, y):
        ends = predictive.quantiles(y[1:], 0.0, [0.2, 0.8])
        return predictive.cdf(y[1:], 0.0, y[0], key=key), ends.lower[0], ends.upper[1]

    u, lower, upper = jax.device_get(jax.jit(jax.vmap(trial))(jax.random.split(key, 8000), y))
    for half, level in itertools.product(np.split(u, 2), (0.02, 0.3, 0.5, 0.95)):
        assert_rate(half <= level, level)
    assert_rate((y[:, 0] < lower)[4000:], 1 / 6)
    assert_rate((y[:, 0] > upper)[4000:], 1 / 6)


def test_a_curve_shares_one_u_and_examples_do_not(key):
    curves = np.asarray(predictive.cdf([0, 1], np.zeros((3, 1)), [[-2, -1, 0.5, 2]], key=key))
    u = 3 * curves[:, :1]
    assert_allclose(3 * curves, u + np.array([0, 0, 1, 2]), rtol=1e-6)
    assert len(np.unique(u)) == 3
    assert len(np.unique(predictive.cdf([0, 1], np.zeros(3), np.zeros(3), key=key))) == 3


@pytest.mark.parametrize("place", [np.asarray, jnp.asarray], ids=["host", "device"])
def test_an_example_ties_with_its_own_residual_and_lies_in_its_own_atom(rng, place):
    levels = (np.arange(ROWS + 1) + 0.5) / (ROWS + 1)
    for (pred, y), scale in itertools.product(
        reference.awkward_targets(rng, ROWS), (np.ones(ROWS), rng.uniform(0.3, 3, ROWS))
    ):
        r = (place(y) - place(pred)) / place(scale)
        at_most = (reference.rounded(r)[None, :] <= reference.rounded(r)[:, None]).sum(axis=1)
        found = predictive.cdf(r, place(pred), place(y), scale=place(scale))
        assert_allclose(found, (at_most + 1) / (ROWS + 1), rtol=1e-6)
        lower, upper = np.asarray(predictive.quantiles(r, place(pred), levels, scale=place(scale)), float)
        own = np.arange(ROWS)
        assert ((lower[at_most, own] <= y) & (y <= upper[at_most - 1, own])).all()


def test_integer_targets_neither_wrap_nor_round():
    assert predictive.cdf([-5, 0, 5], np.uint8([9]), np.uint8([1])) == 0.25
    assert predictive.cdf([-5, 0, 5], jnp.int32([1_700_000_006]), jnp.int32([1_700_000_000])) == 0.25


def crps_by_pairs(r, z):
    return abs(r - z[:, None]).mean(axis=1) - abs(r - r[:, None]).mean() / 2


def test_crps_is_that_of_the_atoms(rng):
    for m, offset in itertools.product((1, 2, 17, ROWS), (0, 10**6)):
        r, y = offset + np.round(4 * rng.normal(size=m)), offset + np.round(20 * rng.normal(size=100)) / 2
        residuals, where = padded(r)
        assert_allclose(predictive.crps(residuals, 0, y, where=where), crps_by_pairs(r, y), rtol=1e-5)
    assert np.isnan(predictive.crps(residuals, 0, y, where=~where)).all()


def test_traced_bad_input_to_the_system_fails_safe():
    @jax.jit
    def run(r, pred, scale, y, level):
        ends = predictive.quantiles(r, pred, level, scale=scale)
        return predictive.cdf(r, pred, y, scale=scale), predictive.crps(r, pred, y, scale=scale), *ends

    good = [*map(np.float32, ([1, 2, 3], 0, 1, 2, 0.5))]
    assert np.isfinite(run(*good)).all()
    for i, wrong in [(0, nan), (0, inf), (1, nan), (1, inf), (2, 0), (2, -1), (3, nan), (4, 1), (4, nan)]:
        broken = [np.array(x) for x in good]
        broken[i].flat[0] = wrong
        result = np.array(run(*broken))
        assert i == 4 or np.isnan(result[:2]).all()
        assert i == 3 or result[2:].tolist() == [-inf, inf]


def venn_abers(scores, labels, test_scores):
    scores, labels, where = padded(scores, labels)
    p = predictive.venn_abers(scores, labels, np.resize(np.float64(test_scores), 70), where=where)
    return np.asarray(p)[:, : len(test_scores)]


def by_isotonic_regression(scores, labels, test_scores):
    def refit(score, label):
        _, place, count = np.unique(np.r_[scores, score], return_inverse=True, return_counts=True)
        return isotonic_regression(np.bincount(place, np.r_[labels, label]) / count, weights=count).x[
            place[-1]
        ]

    return [[refit(score, label) for score in test_scores] for label in (0, 1)]


def test_venn_abers_on_a_worked_case():
    scores, labels = [0.1, 0.2, 0.3, 0.3, 0.5, 0.6, 0.8, 0.9], [0, 0, 1, 0, 1, 0, 1, 1]
    expected = [[0, 1 / 3, 1 / 3, 2 / 5, 1 / 2, 2 / 3], [1 / 3, 3 / 5, 2 / 3, 2 / 3, 1, 1]]
    assert_array_equal(
        venn_abers(scores, labels, [0.05, 0.3, 0.4, 0.6, 0.85, 0.95]), reference.rounded(expected)
    )


def test_venn_abers_is_the_isotonic_refit(rng):
    short = [(np.arange(m), y) for m in range(7) for y in itertools.product((0, 1), repeat=m)]
    tied = [rng.choice([-inf, *range(size), inf], ROWS) for size in (1, 3, 10, 30) * 10]
    random = [(s, rng.random(ROWS) < np.clip(s / 30, 0, 1) + rng.uniform(-0.2, 0.6)) for s in tied]
    for scores, labels in short + random:
        test = np.unique(np.r_[-inf, scores, scores + 0.5, inf])
        assert_allclose(venn_abers(scores, labels, test), by_isotonic_regression(scores, labels, test), 1e-6)


def test_the_probability_of_the_true_label_is_calibrated(rng):
    """Isotonic regression on the m rows alone often gives 0 to a label 1."""
    scores = rng.integers(0, 4, (3000, 6))
    labels = (rng.random(scores.shape) < (scores + 0.5) / 4).astype(int)
    p = np.stack(jax.vmap(predictive.venn_abers)(scores[:, 1:], labels[:, 1:], scores[:, 0]), axis=1)
    own = p[np.arange(3000), labels[:, 0]]
    for value in np.unique(own):
        assert_rate(labels[own == value, 0], float(value))
    assert (p[:, 0] < p[:, 1]).all()
    assert np.diff(p).mean() < 0.5


@pytest.mark.filterwarnings("ignore::RuntimeWarning:mapie")
def test_venn_abers_matches_mapie(rng):
    x = np.round(rng.normal(size=(200, 1)), 1)
    y = (x[:, 0] + rng.normal(size=200) > 0).astype(int)
    model = LogisticRegression().fit(x[100:], y[100:])
    peer = VennAbersCalibrator(model, cv="prefit").fit(x[:ROWS], y[:ROWS])
    merged, pair = peer.predict_proba(x[ROWS:100], p0_p1_output=True)
    scores = model.predict_proba(x)[:, 1]
    p0, p1 = venn_abers(scores[:ROWS], y[:ROWS], scores[ROWS:100])
    assert_allclose([p0, p1], np.reshape(pair, (-1, 2)).T, rtol=1e-6)
    rows, labels, where = padded(scores[:ROWS], y[:ROWS])
    assert_allclose(
        predictive.probabilities(rows, labels, scores[:70], where=where)[ROWS:], merged[:30, 1], 1e-6
    )


@pytest.mark.parametrize(
    "scores",
    [
        1 - np.arange(8, 0, -1) * 1e-9,
        np.arange(8) * 1e-60,
        (1 + np.arange(8)) * 1e60,
        2**60 + np.arange(8),
        jnp.int32(2**30) + jnp.arange(8),
    ],
    ids=["near 1", "tiny", "huge", "int64", "int32"],
)
def test_scores_that_float32_would_tie_keep_their_order(scores, x64):
    labels, ends = np.arange(8) >= 4, np.array([0, 7])
    for convert in (lambda x: x, lambda x: x.tolist(), lambda x: pd.Series(np.asarray(x))):
        pairs = predictive.venn_abers(convert(scores), labels, convert(scores[ends]))
        assert_allclose(pairs, [[0, 0.8], [0.2, 1]], rtol=1e-7)
        assert pairs.lower.dtype == ("f8" if x64 else "f4")


@pytest.mark.float32
def test_test_scores_that_were_rounded_meet_scores_rounded_alike():
    scores, labels = np.arange(1, 9) / 10, np.arange(8) >= 4
    test = scores[[3, 4]]
    assert_array_equal(*(predictive.venn_abers(scores, labels, x) for x in (test, np.float32(test))))


def classes(rng, n=ROWS + 9):
    """Tied probabilities of four classes, of which the last never occurs."""
    probs, labels = reference.classifier(rng, n, 4)
    return np.round(probs, 1), labels % 3


def test_each_class_is_set_against_the_rest(rng):
    (probs, labels), where = classes(rng), rng.random(ROWS) < 0.8
    cal, labels, test = probs[:ROWS], labels[:ROWS], probs[ROWS:]
    p0, p1 = np.stack(
        [by_isotonic_regression(cal[where, k], labels[where] == k, test[:, k]) for k in range(4)], axis=-1
    )
    merged = p1 / (1 - p0 + p1)

    def run(cal, labels, test, where):
        return [f(cal, labels, test, where=where) for f in (predictive.venn_abers, predictive.probabilities)]

    gaps = np.where(where[:, None], cal, nan), np.where(where, labels, -100)
    near_one = 1 - 1e-9 * (1 - gaps[0].astype(float)), gaps[1], 1 - 1e-9 * (1 - test.astype(float))
    assert_allclose(run(*gaps, test, np.zeros(ROWS, bool))[1], 0.25)
    for pairs, single in (run(*gaps, test, where), run(*near_one, where)):
        assert_allclose(pairs, [p0, p1], rtol=1e-6)
        assert_allclose(single, merged / merged.sum(axis=1, keepdims=True), rtol=1e-6)


@pytest.mark.thorough
def test_classes_in_blocks_mend_an_overconfident_model(rng):
    probs, labels = reference.classifier(rng, 30_000, 5)
    sharp = probs**3 / (probs**3).sum(axis=1, keepdims=True)
    cal, labels, test = sharp[2000:], labels[2000:], sharp[:2000]
    pairs = np.asarray(predictive.venn_abers(cal, labels, test))
    for k in range(5):
        assert_allclose(pairs[:, :2, k], by_isotonic_regression(cal[:, k], labels == k, test[:2, k]), 1e-6)
    merged = np.asarray(predictive.probabilities(cal, labels, test))
    assert np.abs(merged - probs[:2000]).mean() < np.abs(sharp - probs).mean() / 2


@pytest.mark.thorough
def test_the_pair_of_each_class_is_calibrated_and_traced_bad_input_gives_nan(rng):
    probs, labels = reference.classifier(rng, 4000 * 8, 3)
    x, y = probs.reshape(4000, 8, 3) ** 3, labels.reshape(4000, 8)
    x[0, 1, 0], y[1, 1] = nan, 3
    pairs = np.asarray(jax.vmap(predictive.venn_abers)(x[:, 1:], y[:, 1:], x[:, 0]))
    assert np.isnan(pairs[:, :2]).all()
    (p0, p1), truth = pairs[:, 2:], y[2:, 0]
    for k in range(3):
        own = np.where(truth == k, p1[:, k], p0[:, k])
        for value in np.unique(own):
            assert_rate(truth[own == value] == k, float(value))
    assert np.mean(p1 - p0) < 0.5


def test_traced_bad_input_to_venn_abers_gives_nan():
    run = jax.jit(lambda *x: jnp.stack(predictive.venn_abers(*x)))
    assert_array_equal(run(*np.float32([[1, 2], [0, 1], [3, nan]])), [[0.5, nan], [1, nan]])
    for scores, labels in [([1, nan], [0, 1]), ([1, 2], [0, 2]), ([1, 2], [nan, 1])]:
        assert np.isnan(run(*np.float32([scores, labels, [3, 3]]))).all()


def test_cross_products_are_exact_for_any_int32(rng):
    extremes = np.array([*itertools.product([0, 65535, 2**31 - 1], repeat=4)])
    terms = np.r_[rng.integers(0, 2**31, (999, 4)), extremes].T
    high, low = np.asarray(jax.device_get(jax.jit(cross)(*terms)), np.int64)
    assert_array_equal(2**32 * high + low, terms[0] * terms[1] - terms[2] * terms[3])


@pytest.mark.thorough
def test_no_calibration_examples():
    assert_array_equal(predictive.venn_abers([], [], [1.0]), [[0], [1]])
    assert_array_equal(predictive.quantiles([], 0, 0.5), [-inf, inf])
    assert predictive.cdf([], 0, 1) == 1
    assert np.isnan(predictive.crps([], 0, 1))


@pytest.mark.thorough
def test_a_million_examples(rng):
    m = 10**6
    scores, test = rng.random((2, m), "f4")
    labels = rng.random(m) < scores
    p = np.asarray(predictive.venn_abers(scores, labels, test))
    assert_allclose(p[:, :2], by_isotonic_regression(scores, labels, test[:2]), rtol=1e-6)
    assert abs(p - test).max() < 0.03

    r = np.sort(scores).astype(float)
    expected = abs(r - test[:3, None]).mean(axis=1) - (2 * np.arange(1, m + 1) - m - 1) @ r / m**2
    assert_allclose(np.asarray(predictive.crps(scores, 0, test))[:3], expected, rtol=1e-5)
    assert_allclose(predictive.quantiles(scores, 0, 0.9), r[[899_999, 900_000]], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: predictive.cdf([1, nan], 0, 0), "residuals contains NaN.*where="),
        (lambda: predictive.cdf([1, inf], 0, 0), "residuals must be finite"),
        (lambda: predictive.cdf(np.float16([1]), 0, 0), "float32 or wider"),
        (lambda: predictive.cdf([1], [[0], [0]], [0, 0]), "ravel"),
        (lambda: predictive.cdf([1], [0, 0], [0, 0, 0]), "y must have pred's shape"),
        (lambda: predictive.cdf([1], 0, nan), "y contains NaN"),
        (lambda: predictive.crps([1], inf, 0), "pred must be finite"),
        (lambda: predictive.crps([1], 0, 0, scale=0), "scale must be positive"),
        (lambda: predictive.quantiles([1], [0, 0], 0.5, scale=[[1], [1]]), "scale must be a scalar or"),
        (lambda: predictive.quantiles([1], 0, 95), "levels must lie.*median"),
        (lambda: predictive.venn_abers([1, 2], [-1, 1], 0), "labels must be boolean or 0/1.*two classes"),
        (lambda: predictive.venn_abers([1, 2], [0, 1, 1], 0), "Shapes and lengths must match"),
        (lambda: predictive.venn_abers([[1], [2]], [0, 1], 0), "scores must be 1-D.*ravel"),
        (lambda: predictive.venn_abers(np.eye(2), [0, 1], 0), r"test_scores must have shape \(n, 2\)"),
        (lambda: predictive.venn_abers(np.eye(2), [1, 2], [0, 1]), "1-based"),
        (lambda: predictive.venn_abers(np.eye(2), np.eye(2), [0, 1]), "one-hot"),
        (lambda: predictive.probabilities([[0, nan]], [0], [0, 1]), "scores contains NaN.*where="),
        (lambda: predictive.probabilities(FRAME, [0, 1], FRAME[["dog", "cat"]]), "in that order"),
        (lambda: predictive.venn_abers([1, 2], [0, 1], nan), "test_scores contains NaN"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
