import dataclasses
import os
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from jax.tree_util import Partial
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate

import jaxconf as jc
from jaxconf import full

inf, nan = np.inf, np.nan
ROWS, TESTS = 20, 4


def line(t):
    return np.c_[np.ones(len(t)), t]


def ridge(x, y, test_x, alpha, penalty=1.0, two_tailed=False):
    """`(2, alphas, n)` ends. Masked rows of NaN pad every problem to one shape, which compiles once."""
    m, n = len(y), len(test_x)
    ends = full.ridge_interval(
        np.r_[x, np.full((ROWS - m, 2), nan)],
        np.r_[y, np.full(ROWS - m, nan)],
        np.resize(test_x, (TESTS, 2)),
        np.broadcast_to(alpha, 2),
        penalty=np.broadcast_to(penalty, 2),
        two_tailed=two_tailed,
        where=np.arange(ROWS) < m,
    )
    return np.asarray(ends, float)[:, : np.size(alpha), :n]


def pvalues_by_refitting(x, y, row, grid, penalty):
    rows, targets = np.r_[x, row[None]], np.r_[np.tile(y[:, None], len(grid)), grid[None]]
    fitted = rows @ np.linalg.solve(rows.T @ rows + penalty * np.eye(len(row)), rows.T @ targets)
    scores = abs(targets - fitted)
    return (scores >= scores[-1]).mean(axis=0)


def test_ridge_on_a_worked_case():
    data = line(range(-4, 5)), [-3, -4, -1, 0, 0, 3, 1, 4, 6]
    expected = [[1.047259, 5.706199, 2.298805, -inf], [4.320197, 16.476015, 33.550186, inf]]
    assert_allclose(ridge(*data, line([2, 10, 14, 30]), 0.2)[:, 0], expected, rtol=2e-5)
    expected = [[1.278232, 8.136625, -inf], [3.751269, 14.404669, inf]]
    assert_allclose(ridge(*data, line([2, 10, 30]), 0.4, two_tailed=True)[:, 0], expected, rtol=2e-5)


def test_ridge_is_the_hull_of_the_refitted_set_also_with_holes(rng):
    grid, alpha, holes = np.r_[-1e9, np.linspace(-150, 150, 15_001), 1e9], [0.2, 0.45], 0
    for _ in range(30):
        m = rng.integers(4, 13)
        x, y, test_x = (
            line(rng.standard_t(2, m)),
            rng.normal(size=m),
            line(rng.normal(size=4) * [1, 3, 6, 12]),
        )
        for row, ends in zip(test_x, ridge(x, y, test_x, alpha, 0.5).T, strict=True):
            p = pvalues_by_refitting(x, y, row, grid, 0.5)
            for a, (lower, upper) in zip(alpha, ends, strict=True):
                kept = np.flatnonzero(p > a)
                holes += np.diff(kept).max(initial=0) > 1
                assert lower <= grid[kept[0]] and grid[kept[-1]] <= upper
                for end in (end for end in (lower, upper) if abs(end) < 1e3):
                    near = end + np.linspace(-2e-3, 2e-3, 41) * (1 + abs(end))
                    assert (pvalues_by_refitting(x, y, row, near, 0.5) > a).any()
                assert np.isinf([lower, upper]).tolist() == (p[[0, -1]] > a).tolist()
    assert holes > 5


@pytest.mark.parametrize(("two_tailed", "coverage"), [(False, 8 / 11), (True, 9 / 11)])
def test_ridge_covers_k_in_m_plus_one(rng, two_tailed, coverage):
    """Ranks among the m rows alone would cover 7 in 11."""
    covered, widths = [], []
    for _ in range(1200):
        t = rng.uniform(-1, 1, 11)
        x, y = line(t), 3 * t + rng.normal(size=11)
        lower, upper = ridge(x[1:], y[1:], x[:1], 0.3, two_tailed=two_tailed).ravel()
        covered.append(lower <= y[0] <= upper)
        widths.append(upper - lower)
    assert_rate(covered, coverage)
    assert np.median(widths) < 4  # the targets alone need over 5


@pytest.mark.parametrize("two_tailed", [False, True])
def test_ridge_covers_k_real_targets_when_each_is_held_out(rng, two_tailed):
    for t, y in reference.awkward_targets(rng, ROWS):
        for x, penalty in [(line(t), [0, 1e-6]), (line(t - t[0]), 1.0), (np.ones((ROWS, 2)), 1e-12)]:
            ends = [
                ridge(np.delete(x, i, 0), np.delete(y, i), x[[i]], 0.2, penalty, two_tailed)
                for i in range(ROWS)
            ]
            lower, upper = np.reshape(ends, (ROWS, 2)).T
            assert ((lower <= y) & (y <= upper)).sum() >= reference.rank(ROWS - 1, 0.2)


def test_ridge_with_too_few_rows_or_an_unseen_group_is_the_whole_line():
    for m in (0, 3):
        assert_array_equal(ridge(line(range(m)), np.arange(m), line([1]), 0.2).ravel(), [-inf, inf])
    lower, upper = ridge(line(np.zeros(19)), np.arange(19), line([0, 1]), 0.2, [0, 0])[:, 0]
    assert upper[0] - lower[0] < 19 and upper[1] - lower[1] > 1e10


def ridge_in_float64(x, y, test_x, alpha, penalty):
    """For test rows whose cross leverages are below 1."""
    q, r = np.linalg.qr(np.r_[x, np.diag(np.sqrt(penalty))])
    q, v = q[: len(y)], np.linalg.solve(r.T, test_x.T).T
    e, g = y - q @ (q.T @ y), v @ q.T
    assert abs(g).max() < 1
    roots = np.array([e / (g + 1), e / (g - 1)])
    z = [[s * reference.threshold(row, alpha) for row in (s * roots).max(axis=0)] for s in (-1, 1)]
    return v @ (q.T @ y) + (1 + (v * v).sum(axis=1)) * np.array(z)


@pytest.mark.thorough
@pytest.mark.parametrize(("m", "d", "n"), [(1000, 32, 101), (10**6, 3, 2)])
def test_ridge_in_float32_holds_the_float64_interval(rng, m, d, n):
    plain = np.c_[np.ones(m + n), rng.normal(size=(m + n, d - 1))]
    y, penalty = plain.sum(axis=1) + rng.normal(size=m + n), np.r_[0, np.full(d - 1, 0.01)]
    for x, slack in [
        (plain, 1e-4),
        (plain * 10 ** rng.uniform(-3, 5, d), 1e-4),
        (plain[:, np.arange(d) // 2], 1e-2),
        (plain + 1000 * (np.arange(d) > 0), 0.1),
    ]:
        ends = full.ridge_interval(x[:m], y[:m], x[m:], 0.1, penalty=penalty)
        outward = (np.asarray(ends) - ridge_in_float64(x[:m], y[:m], x[m:], 0.1, penalty)) * [[-1], [1]]
        assert 0 <= outward.min() <= outward.max() < slack
    # Collinear columns with no penalty give the fit of one copy.
    ends = full.ridge_interval(
        plain[:m, np.arange(d) // 2], y[:m], plain[m:, np.arange(d) // 2], 0.1, penalty=0 * penalty
    )
    distinct = plain[:, : (d + 1) // 2]
    assert_allclose(
        ends, ridge_in_float64(distinct[:m], y[:m], distinct[m:], 0.1, np.zeros((d + 1) // 2)), atol=0.1
    )


def wide_ridge_in_float64(x, y, test_x, alpha, penalty):
    """By the m-by-m kernel, for test rows whose cross leverages are below 1."""
    x, test_x = x / np.sqrt(penalty), test_x / np.sqrt(penalty)
    inverse = np.linalg.inv(np.eye(len(y)) + x @ x.T)
    e, g = inverse @ y, test_x @ x.T @ inverse
    assert abs(g).max() < 1
    h = ((test_x - g @ x) ** 2).sum(axis=1) + (g**2).sum(axis=1)
    roots = np.array([e / (g + 1), e / (g - 1)])
    z = [[s * reference.threshold(row, alpha) for row in (s * roots).max(axis=0)] for s in (-1, 1)]
    return g @ y + (1 + h) * np.array(z)


@pytest.mark.parametrize("rows", [100, pytest.param(160, marks=pytest.mark.thorough)])
def test_ridge_with_more_features_than_examples(rng, rows):
    x, test_x = rng.normal(size=(rows, 150)), rng.normal(size=(10, 150))
    y, counted = x[:, :4].sum(axis=1) + rng.normal(size=rows), rng.permutation(rows) < 100
    for penalty in (100, 1, 1e-2, 1e-4, 1e-6):
        ends = full.ridge_interval(x, y, test_x, 0.1, penalty=penalty, where=counted if rows > 100 else None)
        exact = wide_ridge_in_float64(x[counted], y[counted], test_x, 0.1, penalty)
        outward = (np.asarray(ends) - exact) * [[-1], [1]] / (exact[1] - exact[0])
        assert 0 <= outward.min() <= outward.max() < 1e-3


@pytest.mark.thorough
def test_ridge_has_the_gradient_of_its_formula_in_the_features(rng):
    x, y, step = rng.normal(size=(14, 20)), rng.normal(size=12), 1e-6 * rng.normal(size=(14, 20))
    gradient = jax.jit(
        jax.grad(lambda x: full.ridge_interval(x[:12], y, x[12:], 0.2, penalty=20.0).upper.sum())
    )
    before, after = (wide_ridge_in_float64(z[:12], y, z[12:], 0.2, 20)[1].sum() for z in (x, x + step))
    assert (np.asarray(gradient(x)) * step).sum() == pytest.approx(after - before, rel=1e-3)


ON_TWO_CORES = """
import os

if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

import jax, jax.numpy as jnp, numpy as np
from jaxconf import full

def twice(x):
    return [full.ridge_interval(x[:200], x[:200, 0], x[200:], 0.1, penalty=p).upper for p in (1.0, 2.0)]

def two_solves(x, y):
    kernel = jnp.exp(-abs(x[:, None] - x[None]) - abs(y[:, None] - y[None]))
    return sum(jnp.linalg.solve(kernel + p * jnp.eye(len(x)), y) for p in (1.0, 2.0))

x = np.random.default_rng(0).normal(size=(100, 203, 40)).astype("f4")
print(np.isfinite(jax.jit(jax.vmap(twice))(x)).all())
print(np.isfinite(full.pvalues(two_solves, x[0, :150, 0], x[0, :150, 1], x[1, :2, 0], x[2, :50, 0])).all())
"""


def test_ridge_under_vmap_hands_lapack_one_matrix_at_a_time():
    """Whether a batch hangs depends on timing, so this looks for the cause."""
    run = jax.vmap(lambda x: full.ridge_interval(x, x[:, 0], x, 0.1, penalty=1.0))
    module = jax.jit(run).trace(np.ones((77, 3, 4), "f4")).lower(lowering_platforms=("cpu",)).as_text()
    calls = [line for line in module.splitlines() if "@lapack_" in line]
    assert calls and not any("tensor<77x" in line for line in calls)


def test_batches_of_linear_algebra_finish_on_two_cores():
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, "-c", ON_TWO_CORES], env=env, capture_output=True, timeout=120)
    assert result.stdout.split() == [b"True", b"True"], result.stderr


@pytest.mark.thorough
def test_ridge_in_float64(rng):
    x, y = line(rng.normal(size=60)), 1.7e9 + rng.normal(size=50)
    with jax.enable_x64():
        ends = full.ridge_interval(pd.DataFrame(x[:50]), pd.Series(y), x[50:].tolist(), 0.1, penalty=[0, 1])
    assert_allclose(ends, ridge_in_float64(x[:50], y, x[50:], 0.1, [0, 1]), rtol=0, atol=1e-5)


@pytest.mark.thorough
def test_traced_bad_input_to_ridge_gives_the_whole_line(rng):
    @jax.jit
    def run(x, y, test_x, alpha, penalty):
        return jnp.stack(full.ridge_interval(x, y, test_x, alpha, penalty=penalty))

    good = [*map(np.float32, (rng.normal(size=9), rng.normal(size=9), [0.5], 0.2, 1))]
    assert np.isfinite(run(*good)).all()
    for i, wrong in [(0, nan), (0, inf), (1, nan), (1, inf), (2, nan), (2, inf), (3, 1.5), (4, 0), (4, -1)]:
        broken = [np.array(x) for x in good]
        broken[i].flat[0] = wrong
        assert_array_equal(run(*broken), [[-inf], [inf]])


def ridge_residuals(penalty, x, y):
    return jnp.abs(y - x @ jnp.linalg.solve(x.T @ x + penalty * jnp.eye(x.shape[1]), x.T @ y))


def test_refitting_agrees_with_the_ridge_formula_on_a_grid(rng):
    x, y, test_x = line(rng.normal(size=ROWS)), rng.normal(size=ROWS), line([-1, 0, 0.5, 2])
    grid = np.linspace(-6, 6, 2003)  # more than one block of candidates, and of test rows
    for penalty in (0.5, 30.0):
        p = np.asarray(full.pvalues(Partial(ridge_residuals, penalty), x, y, test_x, grid))
        lower, upper = ridge(x, y, test_x, 0.2, penalty)[:, 0, :, None]
        clear = np.minimum(abs(grid - lower), abs(grid - upper)) > 1e-4
        assert_array_equal((p > 0.2)[clear], ((lower <= grid) & (grid <= upper))[clear])
        assert (
            np.isclose(p, [pvalues_by_refitting(x, y, row, grid, penalty) for row in test_x]).mean() > 0.999
        )


def distance_from_class_mean(x, y):
    same = (y[:, None] == y[None, :]).astype(x.dtype)
    return jnp.abs(x - same @ x / same.sum(axis=1))


def test_sets_cover_one_minus_alpha_exactly_with_a_key_and_at_least_without(rng, key):
    """Features tie often. Leaving the test row out of the count would cover about 0.7."""
    labels = rng.integers(0, 3, (6000, 11))
    x = 3 * labels + np.round(rng.normal(size=labels.shape))

    def trial(key, x, y):
        data = distance_from_class_mean, x[1:], y[1:], x[:1], jnp.arange(3)
        return jnp.concatenate([full.pvalues(*data), full.pvalues(*data, key=key)])

    p = np.asarray(jax.jit(jax.vmap(trial))(jax.random.split(key, 6000), x, labels))
    plain, smoothed = p[np.arange(6000), :, labels[:, 0]].T
    for alpha in (0.05, 0.25, 0.5):
        assert_rate(smoothed > alpha, 1 - alpha)
    assert (plain >= smoothed).all()
    assert (p[:, 0] > 0.25).sum(axis=1).mean() < 1.5


class Distance(eqx.Module):
    center: jax.Array

    def __call__(self, x, y):
        return jnp.sqrt(jnp.abs(x - y) - self.center)


def test_a_fixed_score_gives_the_split_pvalues_and_a_nan_keeps_the_candidate(rng, key):
    x, y, test_x, grid = rng.integers(5, 9, 30), rng.integers(0, 3, 30), np.array([5, 7, 9]), np.arange(6)
    expected = jc.randomized_pvalues(key, abs(x - y), abs(test_x[:, None] - grid))
    for center in (0.0, 1.5):
        p = full.pvalues(Distance(jnp.float32(center)), pd.Series(x), y.tolist(), test_x, grid, key=key)
        assert_allclose(p, np.where(abs(test_x[:, None] - grid) < center, nan, expected), rtol=1e-6)


@dataclasses.dataclass
class Unhashable:
    centers: np.ndarray

    def __call__(self, x, y):
        return abs(y - self.centers.sum())


def test_the_fit_may_be_any_callable():
    for center, expected in [(0, [1, 0.5]), (9, [0.5, 1])]:
        assert_array_equal(
            full.pvalues(Unhashable(np.array([center, 0])), [0], [4], [0], [0, 9])[0], expected
        )


def test_a_fit_that_has_changed_gives_its_new_pvalues():
    fit, settings = Unhashable(np.array([0, 0])), {"center": 0}

    def reads_a_global(x, y):
        return abs(y - settings["center"])

    for center, expected in [(0, [1, 0.5]), (9, [0.5, 1])]:
        fit.centers[0] = settings["center"] = center
        for function in (fit, fit.__call__, reads_a_global):
            assert_array_equal(full.pvalues(function, [0], [4], [0], [0, 9])[0], expected)


def test_copies_of_the_candidate_tie_with_it_and_traced_bad_input_gives_nan():
    def last_row_rounds_up(x, y):
        return jnp.nan_to_num(y).at[-1].mul(1 + 2e-7)

    run = jax.jit(lambda x, test_x: full.pvalues(last_row_rounds_up, x, [1.0, 1, 1], test_x, [1, 2]))
    assert_array_equal(run(np.zeros(3), np.array([0, nan])), [[1, 0.25], [nan, nan]])
    assert np.isnan(run(np.array([0, inf, 0]), np.zeros(2))).all()


def target(x, y):
    return y


@pytest.mark.parametrize(("m", "n"), [(0, 1), (2, 0), (10**6, 2)])
def test_refitting_at_extreme_sizes(m, n):
    p = full.pvalues(target, np.zeros(m), np.arange(m), np.zeros(n), [0, m // 2])
    assert_allclose(p, np.tile([1, (m - m // 2 + 1) / (m + 1)], (n, 1)))


X, Y = np.ones((2, 2)), [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: full.pvalues(lambda x, y: y[:-1], X, Y, X, Y),
            r"one score for each row.*\(3,\), got \(2,\)",
        ),
        (lambda: full.pvalues(lambda x, y: (y, y), X, Y, X, Y), "one score for each row.*tuple"),
        (lambda: full.pvalues(X, X, Y, X, Y), "must be a function"),
        (lambda: full.pvalues(target, X, Y, X[0], Y), "leading axis"),
        (lambda: full.pvalues(target, X, Y, X, 3), "y and candidates"),
        (lambda: full.pvalues(target, X, [0], X, Y), "one row per example"),
        (lambda: full.pvalues(target, X, Y, X * inf, Y), "test_x must be finite"),
        (lambda: full.pvalues(target, X, [0, nan], X, Y), "y contains NaN"),
        (lambda: full.pvalues(target, X.astype("f2"), Y, X, Y), "rounded differently"),
        pytest.param(
            lambda: full.pvalues(target, X, [0, 2**40], X, Y),
            "y must fit in 32 bits",
            marks=pytest.mark.float32,
        ),
        (lambda: full.ridge_interval(X, Y, X, 0.1, penalty=0), "penalty must be positive.*per column"),
        (lambda: full.ridge_interval(X, Y, X, 0.1, penalty=[1, -1]), "penalty must be non-negative"),
        (lambda: full.ridge_interval(X, Y, X, 0.1, penalty=[1, 1, 1]), "penalty must be a scalar or"),
        (lambda: full.ridge_interval(X, Y, X[0], 0.1, penalty=1), r"2 columns of x.*test_x\[None\]"),
        (lambda: full.ridge_interval(X * inf, Y, X, 0.1, penalty=1), "x must be finite"),
        (lambda: full.ridge_interval(X, [0, nan], X, 0.1, penalty=1), "y contains NaN.*where="),
        (lambda: full.ridge_interval(X, X, X, 0.1, penalty=1), "y must be 1-D"),
        (lambda: full.ridge_interval(X, [0], X, 0.1, penalty=1), "one row per example"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
