"""`conditional_threshold` against SciPy's linear program, its reductions, and its guarantee.

Most tests mask one set of shapes down to the size that they need, because the solver is slow to compile.
"""

from functools import partial

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate, assert_rate_at_most
from scipy.optimize import linprog
from scipy.special import softmax

import jaxconf as jc
from jaxconf._core.draws import example_uniform
from jaxconf._kernels.jaxprs import calls_lapack
from jaxconf._methods.span import span_of

M, D, N = 120, 6, 8
KEY = jax.random.key(0)
EAGER = partial(jc.conditional_threshold, return_converged=True)
TRACED = jax.jit(EAGER, compiler_options={"xla_backend_optimization_level": 0})


def program(scores, alpha, features, row, draw):
    """The value at `row` of the lowest optimal plane, which a slightly smaller U makes the only one."""
    u = draw - alpha - 1e-7
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    result = linprog(-scores, A_eq=features.T, b_eq=-u * row, bounds=(-alpha, 1 - alpha), options=tight)
    return np.copysign(np.inf, u) if result.status == 2 else -row @ result.eqlin.marginals


def solve(scores, alpha, features, test, *, key=None, where=None, run=EAGER, dtype=float, **options):
    """The thresholds and flags, through the shared shapes. Masked rows hold NaN, and added columns 0."""
    m, n = len(scores), len(test)
    counted = np.pad(np.ones(m, bool) if where is None else where, (0, M - m))
    features, test = (
        np.pad(np.asarray(x, dtype), ((0, rows - len(x)), (0, D - np.shape(x)[1])))
        for x, rows in ((features, M), (test, N))
    )
    q, converged = run(
        np.where(counted, np.pad(scores, (0, M - m)), np.nan),
        alpha,
        features=np.where(counted[:, None], features, np.nan),
        test_features=test,
        key=key,
        where=counted,
        **options,
    )
    return np.asarray(q)[:n], np.asarray(converged)[:n]


def draws(key):
    return np.asarray(example_uniform(key, (N,)), float)


def assert_just_above(q, exact, tolerance):
    assert (q >= exact - 1e-9 * (1 + abs(np.nan_to_num(exact)))).all(), (q, exact)
    assert_allclose(q, exact, rtol=tolerance, atol=tolerance)


def seed_with_a_draw_near(u):
    first = jax.vmap(lambda seed: example_uniform(jax.random.key(seed), (N,))[0])(np.arange(5000))
    return int(np.argmin(abs(np.asarray(first) - u)))


ROW = np.arange(12)
CASES = [
    (
        np.c_[ROW >= 0, ROW],
        [[1, 0], [1, 5.5], [1, 11], [1, 30]],
        [4, 10, 17.75, np.inf],
        [2.75, 10, 52 / 3, 46.5],
    ),
    (
        np.c_[ROW >= 0, ROW <= 6, (ROW >= 4) & (ROW <= 9)],
        [[1, 1, 0], [1, 1, 1], [1, 0, 1], [1, 0, 0]],
        [7, 9, 15, 11],
        [5, 9, 15, 11],
    ),
    (np.c_[ROW >= 0, ROW < 0], [[1, 0], [1, 1]], [11, np.inf], [9, np.inf]),
]


def test_worked_cases():
    scores, key = [1, 4, 2, 7, 3, 9, 5, 12, 6, 15, 8, 11], jax.random.key(seed_with_a_draw_near(0.55))
    for features, test, plain, randomized in CASES:
        assert_just_above(solve(scores, 0.3, features, test)[0], np.array(plain), 1e-5)
        q = np.array([solve(scores, 0.3, features, [row], key=key)[0][0] for row in test])
        assert_just_above(q, np.array(randomized), 1e-5)


def standardized(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def columns(rng, kind):
    """Features that float32 holds exactly, and the same span as a user might bring it."""
    x = np.c_[np.ones(M + N), rng.normal(size=(M + N, D - 1)).astype("f4")]
    if kind == "rare groups":
        x[:, 1:] = rng.random((M + N, D - 1)) < [0.5, 0.3, 0.7, 0.1, 0.02]
    elif kind == "collinear":
        x = np.round(64 * x) / 64
        x[:, 3:] = np.c_[x[:, 1] - 2 * x[:, 2], x[:, 1] > 0, x[:, 1] <= 0]
    elif kind == "collinear up to rounding":
        x[:, 3] = 0.3 * x[:, 1] - 1.7 * x[:, 2]
    elif kind == "repeated rows":
        x[:, 1:] = rng.integers(0, 3, (M + N, D - 1))
    elif kind == "outliers":
        x[:, 1:] = rng.standard_cauchy((M + N, D - 1)).astype("f4")
    elif kind == "powers":
        x = (rng.uniform(0.05, 1, (M + N, 1)) ** np.arange(D)).astype("f4").astype(float)
    elif kind == "scales":
        scales = 10.0 ** np.array([-3, 9, -9, 4, 0, -20])
        given = (x * scales).astype("f4").astype(float)
        return given / scales, given
    elif kind == "offsets":
        x = np.round(8 * x) / 8
        return x, x + np.array([0, 2000, 1e5, 0, 0, -300])
    elif kind in ("years squared", "years cubed"):
        t, degree = rng.integers(-2, 3, (M + N, 1)), np.arange(3 + (kind == "years cubed"))
        others = x[:, len(degree) :]
        return np.c_[t**degree, others], np.c_[(t + 2022) ** degree, others]
    elif kind == "shares":
        x[:, 1:] = softmax(np.float32(3 * x[:, 1:]), axis=1)
        return x[:, :-1], x
    elif kind == "standardized dummies":
        dummies = np.eye(D - 1)[rng.choice(D - 1, M + N, p=[0.4, 0.3, 0.15, 0.1, 0.05])]
        return dummies, np.c_[x[:, 0], standardized(dummies)]
    return x, x


KINDS = (
    "normal",
    "rare groups",
    "collinear",
    "collinear up to rounding",
    "repeated rows",
    "outliers",
    "powers",
    "scales",
    "offsets",
    "years squared",
    "shares",
    "standardized dummies",
)


def check_against_scipy(rng, kind, key, tolerance, **options):
    for alpha, share, ties in [(0.1, 1, None), (0.25, 0.8, 0.3), (0.05, 0.8, 1), (0.9, 0.3, None)]:
        x, given = columns(rng, kind)
        scores, where = abs(rng.normal(size=M)) * (1 + abs(x[:M, 1])), rng.random(M) < share
        scores = (
            (scores if ties is None else np.minimum(scores // 1, 2 / ties**2) * ties)
            .astype("f4")
            .astype(float)
        )
        exact = [
            program(scores[where], alpha, x[:M][where], *row) for row in zip(x[M:], draws(key), strict=True)
        ]
        q, converged = solve(scores, alpha, given[:M], given[M:], key=key, where=where, **options)
        assert converged.all()
        assert_just_above(q, np.array(exact), tolerance)


@pytest.mark.parametrize(
    ("key", "run"), [(None, EAGER), (KEY, EAGER), (None, TRACED)], ids=["plain", "randomized", "traced"]
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.float32
def test_float32_is_just_above_scipy(rng, kind, key, run):
    check_against_scipy(rng, kind, key, 2e-4, run=run)


def test_float64_features_are_read_before_they_are_rounded(rng):
    check_against_scipy(rng, "years cubed", None, 2e-4)


@pytest.mark.float32
def test_a_rank_that_rounding_hides_is_an_error_or_nan(rng):
    u, scores = rng.random(M + N), rng.random(M)
    for x in (
        np.vander(2020 + 5 * u // 1, 4),
        np.vander(2020 + 4 * u // 1, 4),
        np.vander(2020 + 5 * u, 3),
        np.vander(2020 + u, 3),
        np.vander(1.7e9 + 500 * u, 2),
    ):
        assert np.isfinite(solve(scores, 0.3, x[:M], x[M:])[0]).all()
        with pytest.raises(ValueError, match=r"rank of the features cannot be told in float32.*Subtract"):
            solve(scores, 0.3, x[:M], x[M:], dtype="f4")
        q, converged = solve(scores, 0.3, x[:M], x[M:], run=TRACED)
        assert np.isnan(q).all() and not converged.any()


def test_a_year_that_the_calibration_years_do_not_span_is_infinite(rng):
    x, test = np.vander(2020 + np.arange(M) % 2, 3), np.vander([2020, 2021, 2022], 3)
    for run in (EAGER, TRACED):
        q, converged = solve(rng.random(M), 0.1, x, test, run=run)
        assert np.isfinite(q).tolist() == [True, True, False] and converged.all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_rank_of_wider_features(rng, dtype, x64):
    # Float32 shares that were rescaled in float64 no longer show that they were rounded. A float64 solver
    # takes what their sum misses for one more feature, and the guarantee holds in that larger span.
    rounding_is_a_feature = x64 and dtype == "f8"
    n = 600
    z, t = np.float32(rng.normal(size=(n, 40))), rng.integers(2020, 2025, (n, 1))
    dummies, date = np.eye(10)[rng.integers(0, 10, n)], rng.uniform(2020, 2025, (n, 1))
    for x, rank in [
        (z, 41),
        (softmax(z / 4, axis=1), 40),
        (softmax(30 * z[:, :10], axis=1), 10),
        (softmax(z[:, :10] - np.arange(0, 15, 1.5, "f4"), axis=1), 10),
        (standardized(softmax(3 * z[:, :10], axis=1).astype(float)), 10 + rounding_is_a_feature),
        (np.c_[t, t**2, softmax(z[:, :5], axis=1)], 7),
        (np.c_[dummies, t, t**2, dummies * t], 21),
        (np.c_[dummies, date, dummies * date], 20),
        (np.c_[10 * z[:, 0], 273.15 + 10 * z[:, 0]], 2),
        (z[:, :5] @ z[:5], 6),
        (standardized(z.T).T, 40),
    ]:
        x = np.c_[np.ones(n), x].astype(dtype)
        span = span_of(x[:400], x[400:], None)
        assert span.features.any(axis=1).sum() == rank and span.spanned.all()


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [kind for kind in (*KINDS, "years cubed") if kind != "shares"])
def test_float64_matches_scipy(rng, kind):
    with jax.enable_x64(True):
        check_against_scipy(rng, kind, None, 1e-9)


@pytest.mark.thorough
def test_float32_shares_are_dependent_in_float64_too(rng):
    """Which share is left out changes the span by their rounding, so SciPy may be on either side."""
    (x, given), scores = columns(rng, "shares"), rng.random(M)
    with jax.enable_x64(True):
        q = solve(scores, 0.1, given[:M], given[M:])[0]
    assert_allclose(q, [program(scores, 0.1, x[:M], row, 1) for row in x[M:]], rtol=1e-6)


def awkward_scores(rng, m):
    return [rng.normal(size=m), rng.integers(0, 3, m) * 0.1, np.exp(8 * rng.normal(size=m)), np.full(m, 1e9)]


@pytest.mark.parametrize("alpha", [0.1, 0.7, 0.25, 1 / 3, 0.01, 0.99])
def test_a_constant_gives_the_plain_threshold(rng, alpha):
    for m in (0, 1, 2, 8, 9, 10, 19, 29, 98, 99, 100, 119):
        for scores in map(np.float32, awkward_scores(rng, m)):
            ordered = np.r_[-np.inf, np.sort(scores), np.inf]
            features, test = np.full((m, 1), 0.3), np.full((N, 1), 0.3)
            rank = m + 1 - (m + 1) // 3 if alpha == 1 / 3 else reference.rank(m, alpha)
            assert_array_equal(solve(scores, alpha, features, test)[0], ordered[rank])
            ranks = np.ceil(m * (1 - alpha) + draws(KEY) - alpha).astype(int)
            assert_array_equal(solve(scores, alpha, features, test, key=KEY)[0], ordered[ranks])


@pytest.mark.parametrize("alpha", [0.1, 0.2, 0.5])
def test_a_partition_gives_each_group_its_own_threshold(rng, alpha):
    groups, one_hot = np.repeat(np.arange(5), [59, 39, 9, 4, 0]), np.eye(5)
    for scores in map(np.float32, awkward_scores(rng, len(groups))):
        expected = np.array([reference.threshold(scores[groups == g], alpha) for g in range(5)])
        assert_array_equal(jc.group_thresholds(scores, groups, alpha, num_groups=5), expected)
        assert_array_equal(solve(scores, alpha, one_hot[groups], one_hot)[0], expected)
        redundant = np.c_[np.ones(5), one_hot]
        assert_just_above(solve(scores, alpha, redundant[groups], redundant)[0], expected, 1e-5)


def test_a_solve_that_gives_up_is_infinite_and_flagged(rng):
    x, scores = columns(rng, "normal")[0], rng.normal(size=M)
    final, flagged = solve(scores, 0.1, x[:M], x[M:], key=KEY)[0], set()
    for max_steps in (1, 2, 5, 10, 20, 40, 80):
        q, converged = solve(scores, 0.1, x[:M], x[M:], key=KEY, max_steps=max_steps)
        assert_allclose(q, np.where(converged, final, np.inf), rtol=1e-4)
        flagged |= set(converged.tolist())
    assert flagged == {False, True}


def trial(rng, key, ties):
    """The misses of the threshold and of plain quantile regression, and what the test example belongs to."""
    x = np.c_[np.ones(25), rng.random((25, 2)) < 0.6, rng.random((25, 3))]
    scores = rng.exponential(size=25) * (1 + 3 * x[:, 1] + x[:, 3])
    scores = np.float32(np.minimum(scores // 2, 2) * 0.3 if ties else scores)
    q = solve(scores[1:], 0.2, x[1:, 1:], x[:1, 1:], key=key, run=TRACED if key is None else EAGER)[0][0]
    # At a draw of alpha the test example does not move the fit. One kind of run is enough to show that.
    plain = program(scores[1:], 0.2, x[1:], x[0], 0.2) if key is None and not ties else q
    # Keeping a test example with the probability x[3] tilts the distribution by that feature.
    return scores[0] > q, scores[0] > plain, q < np.inf, 1, *x[0, 1:3], rng.random() < x[0, 3]


@pytest.mark.parametrize(
    ("randomized", "ties"),
    [(True, False), (False, False), pytest.param(False, True, marks=pytest.mark.thorough)],
)
def test_coverage_in_overlapping_groups_and_under_a_tilt(rng, randomized, ties):
    keys = rng.integers(0, 2**32, (1500, 2), np.uint32) if randomized else [None] * 1500
    missed, uncorrected, finite, *groups = np.array([trial(rng, key, ties) for key in keys], bool).T
    assert finite.mean() > 0.9
    for members in groups:
        (assert_rate if randomized else assert_rate_at_most)(missed[members], 0.2)
    if not (randomized or ties):
        with pytest.raises(AssertionError):
            assert_rate_at_most(uncorrected, 0.2)


def test_traced_bad_input_gives_nan(rng, x64):
    x, scores = columns(rng, "normal")[0].astype("f4"), rng.normal(size=M).astype("f4")
    good = {"scores": scores, "alpha": 0.3, "features": x[:M], "test_features": x[M:]}

    def run(scores, alpha, **features):
        return TRACED(scores, float(alpha), key=None, where=np.ones(M, bool), **features)

    assert np.isfinite(run(**good)[0]).all()
    for name, value in good.items():
        for bad in (np.nan, np.inf):
            spoiled = np.array(value)
            spoiled.flat[0] = bad
            q, converged = run(**good | {name: spoiled})
            expected = np.arange(N) < (1 if name == "test_features" else N)
            assert_array_equal(np.isnan(q), expected)
            assert_array_equal(converged, ~expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scores": [1, np.inf]}, "scores must be finite.*clip"),
        ({"features": [[1], [np.nan]]}, "features contains NaN.*where="),
        ({"features": [[1], [np.inf]]}, "features must be finite"),
        ({"features": [0, 1]}, r"shape \(2, d\).*one_hot"),
        ({"test_features": [[1, 2]]}, "as wide as the calibration features"),
        ({"test_features": [[np.inf]]}, "test_features must be finite"),
        ({"max_steps": 0}, "max_steps must lie"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        jc.conditional_threshold(
            **{"scores": [1, 2], "alpha": 0.5, "features": [[1], [1]], "test_features": [[1]]} | change
        )


@pytest.mark.thorough
def test_a_million_examples(rng):
    m = 1_000_000
    groups, scores = rng.integers(0, 2, m), rng.normal(size=m).astype("f4")
    x = np.where(groups == 1, rng.integers(0, 2, m), 0) * np.float32(0.7)
    cells, rows = groups + (x > 0), np.array([[1, 0, 0], [1, 1, 0], [1, 1, 0.7]], "f4")
    q = jc.conditional_threshold(scores, 0.1, features=rows[cells], test_features=rows)
    assert_just_above(q, np.array([reference.threshold(scores[cells == c], 0.1) for c in range(3)]), 1e-5)


def test_no_lapack_call_is_there_for_vmap_to_batch():
    x = np.ones((M, D), "f4")
    traced = TRACED.trace(x[:, 0], 0.3, features=x, test_features=x[:N], key=None, where=x[:, 0] > 0)
    assert not calls_lapack(traced.jaxpr.jaxpr)


def test_a_constant_is_in_the_span_of_centred_features_and_of_groups_that_leave_rows_out(rng):
    scores = np.float32(rng.exponential(size=M))
    for x in (np.float32(rng.normal(size=(M + N, 2))), rng.random((M + N, 2)) < 0.3):
        x[-1] = 0
        with_constant = np.c_[np.ones(M + N), x]
        exact = [program(scores, 0.1, with_constant[:M], row, 1) for row in with_constant[M:]]
        assert np.isfinite(exact).all()
        for run in (EAGER, TRACED):
            assert_just_above(solve(scores, 0.1, x[:M], x[M:], run=run)[0], np.array(exact), 2e-5)


@pytest.mark.float32
def test_float32_gives_the_thresholds_of_an_alpha_that_is_lower_by_rounding_at_most(rng):
    """With 9, 19, 29 and 40 examples of four rows of shares, the first three sit on a step at alpha 0.1."""
    shares, groups = (
        softmax(np.float32(rng.normal(size=(4, 4))), axis=1),
        np.repeat(range(4), [9, 19, 29, 40]),
    )
    scores = np.float32(rng.exponential(size=len(groups)))
    q = solve(scores, 0.1, shares[groups], shares)[0]
    at_alpha, just_below = (
        np.array([reference.threshold(scores[groups == g], alpha) for g in range(4)])
        for alpha in (0.1, 0.0999999)
    )
    assert ((q == at_alpha) | (q == just_below)).all()
