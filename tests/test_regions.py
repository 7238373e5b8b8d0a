"""The scores whose predictions are not intervals, and those for several outputs, by themselves."""

import math
import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import every_way, holds
from scipy.special import gamma

import jaxconf as jc
from jaxconf import metrics
from jaxconf import regression as R
from jaxconf.regression._regions import region_of_batch

inf, nan = np.inf, np.nan
COV = np.float32([[2, 1], [1, 2]])


def test_density_worked_cases(x64):
    masses, score = np.tile(np.float32([0.05, 0.35, 0.1, 0.3, 0.2]), (9, 1)), R.Density(range(6))
    y = np.float32([0, 1, 2, 3, 4, 5, 1.9999999, -1e-30, 5.000001])

    def run(score, masses, y):
        region = score.region(masses, 0.7)
        return score.score(masses, y), region.contains(y), region.size()

    for scores, inside, size in every_way(run, score, masses, y):
        assert_allclose(scores, [1, 0.35, 0.95, 0.65, 0.85, 0.85, 0.35, inf, inf], rtol=1e-6)
        assert_array_equal(inside, scores <= 0.7)
        assert_allclose(size, 2, rtol=1e-6)
    assert_allclose(R.Density([0, 1, 5]).score([[0.3, 0.7]] * 2, [0.5, 3]), [0.3, 1])


@pytest.mark.parametrize("even", [True, False])
def test_density_matches_fractions_and_ties_enter_together(rng, even, x64):
    widths = np.ones(12, int) if even else 2 ** rng.integers(0, 3, 12)
    edges = (np.r_[0, widths.cumsum()] - 4) * (0.1 if even else 0.125)
    counts, bins = rng.multinomial(32, np.ones(12) / 12, 40), rng.integers(0, 12, 40)
    dense = np.array([[Fraction(int(c), int(w)) for c, w in zip(row, widths, strict=True)] for row in counts])
    every = np.array([[row[d >= x].sum() for x in d] for row, d in zip(counts, dense, strict=True)]) / 32
    score = R.Density(edges)
    q = score.score(counts / 32, edges[bins])  # float64 targets on the edges
    assert_array_equal(q, every[np.arange(40), bins])
    region, chosen = score.region(counts / 32, q), every <= np.asarray(q)[:, None]
    for y in (edges[:-1, None], (edges[:-1, None] + edges[1:, None]) / 2):
        assert_array_equal(holds(region, y).T, chosen)
    assert holds(region, edges[1:-1, None] - 1e-12).T[chosen[:, 1:] & chosen[:, :-1]].all()
    assert_allclose(region.size(), chosen @ np.diff(edges), rtol=1e-5)


def test_density_sums_masses_to_the_precision_of_their_dtype(rng, x64):
    masses, bins = rng.dirichlet(np.ones(12), 40).astype("f8" if x64 else "f4"), rng.integers(0, 12, 40)
    chosen = masses >= masses[np.arange(40), bins][:, None]
    exact = [math.fsum(row[kept]) for row, kept in zip(masses, chosen, strict=True)]

    def run(score, masses, y):
        q = score.score(masses, y)
        return q, score.region(masses, q).size()

    for q, size in every_way(run, R.Density(range(13)), masses, bins + 0.5):
        assert_allclose(q, exact, rtol=0, atol=2 * np.finfo(masses.dtype).eps)
        assert_allclose(size, chosen.sum(axis=1), rtol=1e-6)


@pytest.mark.parametrize("offset", [0, -0.4, 1000])
def test_equal_bins_tie_beside_a_bin_of_another_width(offset, x64):
    edges = offset + np.r_[np.arange(9) / 10, 5]
    masses, score = np.tile([1 / 8] * 8 + [0], (8, 1)), R.Density(edges)
    for scores in every_way(R.Density.score, score, masses, edges[:8] + 0.05):
        assert_array_equal(scores, 1)
    assert score.region(masses, 0.99).is_empty().all()


def test_a_distant_edge_does_not_make_narrow_bins_equal():
    masses = np.tile([0.25, 0.25, 0.25, 0.25], (3, 1))
    scores = R.Density([0, 0.01, 0.021, 0.033, 1e7]).score(masses, [0.005, 0.015, 0.025])
    assert_array_equal(scores, [0.25, 0.5, 0.75])


@pytest.mark.float32
def test_a_stored_density_keeps_the_order_of_bins_that_set_its_threshold():
    edges = R.Density(np.r_[np.arange(9) / 10, 5]).edges
    stored = object.__new__(R.Density)
    stored.__setstate__({"edges": edges})  # all that a pickle of format 3 holds
    widths = np.diff(edges)[:8]
    for score in (stored, jax.tree.map(jnp.asarray, stored), pickle.loads(pickle.dumps(stored))):
        scores = score.score(np.tile([1 / 8] * 8 + [0], (8, 1)), np.arange(8) / 10 + 0.05)
        assert_array_equal(scores, (widths[None] <= widths[:, None]).mean(axis=1))


def test_points_are_not_empty():
    union = R.IntervalUnion([[1, 5], [1, 5], [inf, inf]], [[1, 4], [0, 4], [-inf, -inf]])
    assert_array_equal([union.size(), union.is_empty()], [[0, 0, 0], [False, True, True]])
    assert not R.Samples().region([[0.0, 3.0]], 0.0).is_empty()
    ellipsoid = R.Ellipsoid(np.zeros((3, 2)), COV[None], np.array([0, -1, inf]))
    assert_array_equal(ellipsoid.is_empty(), [False, True, False])
    assert_array_equal([ellipsoid.size(), ellipsoid.log_size()], [[0, 0, inf], [-inf, -inf, inf]])


def test_the_logarithm_of_a_volume_that_float32_cannot_hold():
    radius = np.array([250, 0.005])
    balls = R.Ellipsoid(np.zeros((2, 24)), np.eye(24)[None], radius)
    assert_allclose(balls.log_size(), np.log(np.pi**12 / math.factorial(12) * radius**24), rtol=1e-6)


def test_samples_worked_case():
    def run(draws, y):
        region = R.Samples().region(draws, 0.7)
        return R.Samples().score(draws, y), region.size(), region.contains(y)

    for result in every_way(run, np.float32([[5, 0, 1]] * 2), np.float32([0.5, 3])):
        assert_allclose(result, [[0.5, 2], [3.8, 3.8], [1, 0]], rtol=1e-6)


def test_a_target_between_two_neighbouring_draws_is_covered():
    draws, y = np.float32([[2**30 + 128, 2**30]]), np.array([2.0**30 + 50])
    q = max(R.Samples().score(draws, end) for end in draws.T)  # how `calibrate` scores it
    assert q == 0
    assert holds(R.Samples().region(draws, q), y)


def test_a_unions_size_counts_overlaps_once(rng):
    lower, upper = rng.integers(0, 20, (2, 50, 4))
    cells = np.arange(20)[:, None, None] + 0.5
    expected = ((lower < cells) & (cells < upper)).any(axis=-1).sum(axis=0)
    assert_array_equal(R.IntervalUnion(lower, upper).size(), expected)
    odd = R.IntervalUnion([[-inf, 5], [inf, 0], [inf, 1]], [[0, 4], [-inf, inf], [inf, 1]])
    assert_array_equal(odd.size(), [inf, inf, 0])


def test_ellipsoid_worked_case():
    def run(y, cov):
        q = jc.quantile_threshold(R.Mahalanobis().score((0 * y, cov), y), 0.4)
        region = R.Mahalanobis().region((0 * y, cov), q)
        return q, region.size(), region.contains(y)

    for q, area, inside in every_way(run, np.float32([[1, 1], [1, -1], [2, 0], [0, 0.5]]), COV):
        assert_allclose(q, 2**0.5, rtol=1e-6)
        assert_allclose(area, 10.8828, rtol=1e-5)
        assert inside.tolist() == [True, True, False, True]


def test_mahalanobis_matches_numpy_and_holds_its_own_targets(rng, x64):
    """With as many examples as outputs, and correlations, scales and offsets that are hard on float32."""
    d, score = 5, R.Mahalanobis()
    for shared, offset in [(True, 0), (False, 0), (True, 1e6), (False, 1e6)] * 10:
        root = (rng.normal(size=(d, d, 2 * d)) + 10 * rng.normal(size=(d, 1, 1))) * 10.0 ** np.arange(-2, 3)[
            :, None
        ]
        cov, mean = root @ root.mT, offset + rng.normal(size=(d, d))
        cov, y = cov[0] if shared else cov, mean + (root @ rng.normal(size=(2 * d, 1)))[..., 0]
        q = score.score((mean, cov), y)
        region = score.region((mean, cov), q)
        assert holds(region, y).all()
        assert region.contains(y).all()
        assert score.shared((mean, cov)) == (False, shared)
        if not offset:
            distance = np.sqrt(
                ((y - mean) * np.linalg.solve(cov, (y - mean)[..., None])[..., 0]).sum(axis=-1)
            )
            volume = np.pi ** (d / 2) / gamma(d / 2 + 1) * distance**d * np.sqrt(np.linalg.det(cov))
            assert_allclose(q, distance, rtol=1e-10 if x64 else 3e-3)
            assert_allclose(region.size(), volume, rtol=1e-9 if x64 else 5e-2)


def test_a_volume_past_float32_is_neither_empty_nor_unbounded():
    size = R.Mahalanobis().region((np.zeros((2, 2)), COV), [1e-30, 1e30]).size()
    assert (size > 0).all()
    assert np.isfinite(size).all()


def test_mahalanobis_leaves_masked_rows_alone():
    mean, cov = np.float32([[0, 0], [nan, 1]]), np.stack([COV, np.ones((2, 2), "f4")])

    def first(mean, cov):
        return R.Mahalanobis().score((mean, cov), [[1, -1], [0, nan]], where=[True, False])[0]

    assert_allclose(first(mean, cov), 2**0.5, rtol=1e-6)
    assert all(np.isfinite(x).all() for x in jax.grad(first, (0, 1))(mean, cov))


GOOD = {
    "density": (R.Density([0, 1, 2]), np.float32([[0.25, 0.75]] * 4), np.ones(4, "f4")),
    "samples": (R.Samples(), np.float32([[0, 3]] * 4), np.ones(4, "f4")),
    "ellipsoid": (R.Mahalanobis(), (np.zeros((4, 2), "f4"), np.stack([COV] * 4)), np.ones((4, 2), "f4")),
}


@pytest.mark.parametrize("name", GOOD)
def test_extreme_thresholds_and_traced_bad_values(name):
    score, outputs, y = GOOD[name]

    @jax.jit
    def run(outputs, y, q):
        region = score.region(outputs, q)
        return score.score(outputs, y), region.size(), region.contains(y + 1e6), region.contains(y)

    _, size, far, near = run(outputs, y, np.float32([inf, nan, -1, -inf]))
    assert_array_equal([size, far, near], [[inf, inf, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0]])
    assert (run(outputs, inf * y, np.ones(4, "f4"))[0] == inf).all()
    assert np.isnan(run(outputs, nan * y, np.ones(4, "f4"))[0]).all()
    leaves, tree = jax.tree.flatten(outputs)
    for i in range(len(leaves)):
        for value in [nan, inf, -inf] + [-0.001] * (name == "density") + [0.5] * i:
            spoilt = [x.copy() for x in leaves]
            spoilt[i].flat[0] = value
            scores, size, far, _ = run(tree.unflatten(spoilt), y, np.full(4, 0.9, "f4"))
            assert_array_equal([np.isnan(scores), size == inf, far], [[1, 0, 0, 0]] * 3)
            for call in (score.score, lambda outputs, y: score.region(outputs, 0.9)):
                with pytest.raises(ValueError, match=r"outputs|mean|cov"):
                    call(tree.unflatten(spoilt), y)


@pytest.mark.parametrize("name", GOOD)
def test_no_examples(name):
    score, outputs, y = GOOD[name]
    outputs, y = jax.tree.map(lambda x: x[:0], (outputs, y))
    result = jax.jit(lambda: (score.score(outputs, y), metrics.covered(score.region(outputs, inf), y)))()
    assert_array_equal(result, np.zeros((2, 0)))


@pytest.mark.parametrize("name", GOOD)
def test_regions_are_stored_and_exported_by_public_names(name):
    score, outputs, y = GOOD[name]
    exported = jax.export.export(jax.jit(lambda x: score.region(x, 0.9)))(outputs)
    region = jax.export.deserialize(exported.serialize()).call(outputs)
    stored = pickle.dumps((score, jax.device_get(region)))
    assert b"regression._" not in stored
    assert_array_equal(holds(pickle.loads(stored)[1], y), pickle.loads(stored)[0].score(outputs, y) <= 0.9)


def test_a_density_owns_its_edges():
    edges = np.float32([0, 1, 2])
    scores = [R.Density(x) for x in (edges, edges.astype(float), edges.tolist(), jnp.array(edges))]
    edges[:] = 0
    for score in scores:
        assert_array_equal(jax.tree.leaves(score), [[0, 1, 2]])
    assert np.isnan(jax.jit(lambda edges: R.Density(edges).score([[0.5, 0.5]], [0.0]))(edges))


class Own:
    """A score for exactly one output."""

    def score(self, outputs, y):
        assert outputs["pred"].shape == y.shape == (len(y),)
        return R.absolute_score(outputs["pred"], y)

    def interval(self, outputs, q):
        return R.absolute_interval(outputs["pred"], q)


@pytest.mark.parametrize("name", ["scaled", "two tails", "band", "density", "samples", "own"])
def test_joint_and_per_output_are_their_base_on_each_column(rng, name):
    y, pred, seen = rng.random((3, 3)), rng.random((3, 3)), np.array([[1, 1, 1], [1, 0, 1], [0, 1, 0]], bool)
    base, outputs = {
        "scaled": (R.Residual(), (pred, np.array([1.0, 2, 4]))),
        "two tails": (R.Residual(two_tailed=True), pred),
        "band": (R.CQR(scaled=True), np.stack([pred - 0.1, pred + 0.2], axis=-1)),
        "density": (R.Density([0, 0.5, 1]), np.stack([pred, 1 - pred], axis=-1)),
        "samples": (R.Samples(), rng.random((3, 3, 3))),
        "own": (Own(), {"pred": pred}),
    }[name]

    def column(j):
        return jax.tree.map(lambda x: x[:, j] if x.ndim > 1 else x[j], outputs)

    def gaps(x):
        return np.where(seen.reshape(3, 3, *[1] * (x.ndim - 2)), x, nan) if x.ndim > 1 else x

    expected = np.stack([np.array(base.score(column(j), y[:, j])) for j in range(3)], axis=-1)
    each, joint = R.PerOutput(base), R.Joint(base)
    assert_array_equal(
        np.array(each.score(*jax.tree.map(gaps, (outputs, y)), seen))[..., seen], expected[..., seen]
    )
    worst = joint.score(*jax.tree.map(gaps, (outputs, y)), where=seen)
    assert_array_equal(worst, expected.max(axis=-1, where=seen, initial=-inf))
    assert_array_equal(joint.score(outputs, y, where=np.ones(3, bool)), expected.max(axis=-1))
    assert holds(each.region(outputs, each.score(outputs, y)), y).all()
    assert_array_equal(holds(joint.region(outputs, worst), y)[seen], True)
    assert jax.tree.leaves(joint.shared(outputs)) == [x.ndim == 1 for x in jax.tree.leaves(outputs)]


class OwnRegion:
    """Its region has no guard against a NaN threshold."""

    def score(self, outputs, y):
        return abs(y - outputs)

    def region(self, outputs, q):
        return R.IntervalUnion((outputs - q)[:, None], (outputs + q)[:, None])


@pytest.mark.parametrize("wrapper", [R.Joint, R.PerOutput])
def test_a_traced_nan_target_gives_the_whole_space_with_a_region_of_the_users_own(wrapper):
    @jax.jit
    def run(y):
        return jc.calibrate(jnp.zeros((9, 2)), y, 0.3, score=wrapper(OwnRegion())).predict(jnp.zeros((1, 2)))

    y = np.ones((9, 2))
    assert not holds(run(y), np.full((1, 2), 1e30)).any()
    y[0] = nan
    assert holds(run(y), np.full((1, 2), 1e30)).all()


@pytest.mark.parametrize("name", [*GOOD, "shared covariance", "joint", "per output"])
def test_one_example_and_a_batch_get_the_regions_of_their_rows(rng, name):
    pairs = rng.random((4, 2), "f4")
    score, outputs, y = {
        "density": (GOOD["density"][0], np.c_[pairs[:, 0], 1 - pairs[:, 0]], GOOD["density"][2]),
        "samples": (R.Samples(), pairs, pairs[:, 0]),
        "ellipsoid": (R.Mahalanobis(), (pairs, (1 + pairs[:, :1, None]) * COV), pairs),
        "shared covariance": (R.Mahalanobis(), (pairs, COV), pairs),
        "joint": (R.Joint(R.Samples()), rng.random((4, 2, 3), "f4"), pairs),
        "per output": (R.PerOutput(R.Residual()), (pairs, np.float32([1, 2])), pairs),
    }[name]
    q = (pairs if name == "per output" else pairs[:, 1]) + 0.5
    region = score.region(outputs, q)
    for examples, pick in [((2, 2), lambda x: x.reshape(2, 2, *x.shape[1:])), ((), lambda x: x[3])]:
        given = jax.tree.map(lambda x, pick=pick: pick(x) if len(x) == 4 else x, outputs)
        found = region_of_batch(score, given, pick(q), examples)
        for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(region), strict=True):
            expected = pick(np.broadcast_to(theirs, (4, *theirs.shape[1:])))
            assert ours.ndim == expected.ndim
            assert_array_equal(np.broadcast_to(ours, expected.shape), expected)
        if hasattr(region, "contains"):
            assert_array_equal(found.contains(pick(y + 0.6)), pick(region.contains(y + 0.6)))
            assert_allclose(found.size(), pick(region.size()), rtol=1e-6)


def test_joint_gives_its_two_tails_to_its_base():
    band, y = ([[0.0, 0.0]], [[4.0, 4.0]]), [[1.0, 6.0]]
    assert_array_equal(R.Joint(R.CQR(), two_tailed=True).score(band, y), [[-1], [2]])


def test_isinstance_asks_for_one_second_method():
    assert all(isinstance(x, R.Score) for x in (Own(), R.CQR(), R.Samples(), R.PerOutput(R.CQR())))
    assert not any(isinstance(x, R.Score) for x in (jc.scores.lac, type("Model", (), {"score": print})()))


ZEROS = np.zeros((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: R.Density([0, 1, 1]), "np.unique"),
        pytest.param(lambda: R.Density(1.7e9 + np.arange(5)), "offset", marks=pytest.mark.float32),
        (lambda: R.Density([0, inf]), "finite"),
        (lambda: R.Density(10), r"\(B \+ 1,\)"),
        (lambda: R.Density([0, 1]).score(ZEROS, ZEROS[:, 0]), r"shape \(m, 1\)"),
        (lambda: R.Density([0, 1, 2]).score(ZEROS + 3, ZEROS[:, 0]), "widths"),
        (lambda: R.Samples().score(ZEROS, ZEROS[:, :1]), "ravel"),
        (lambda: R.Samples().score(ZEROS, [0, 0, nan]), "y contains NaN"),
        (lambda: R.Samples().score(ZEROS[None], [0]), "Joint or PerOutput"),
        (lambda: R.Samples().region(ZEROS, [1, 2]), "vmap"),
        (lambda: R.Mahalanobis().score(ZEROS, ZEROS), r"tuple \(mean, cov\)"),
        (lambda: R.Mahalanobis().score((ZEROS, ZEROS + 1), ZEROS), "variances alone"),
        (lambda: R.Mahalanobis().score((ZEROS, np.full((2, 2), 0.1)), ZEROS), "to its diagonal"),
        (lambda: R.Mahalanobis().score((ZEROS, np.linalg.cholesky(COV)), ZEROS), "L @ L.T"),
        (lambda: R.Mahalanobis().score((ZEROS, COV), ZEROS[:, 0]), r"shape \(3, 2\)"),
        (lambda: R.Joint(R.CQR).score(ZEROS, ZEROS), "score for one output"),
        (lambda: R.Joint(R.Samples(), two_tailed=True).score(ZEROS, ZEROS), "Residual or CQR"),
        (lambda: R.Joint().score((ZEROS, np.ones(3)), ZEROS), "scale for each output"),
        (lambda: R.PerOutput(R.CQR()).score(ZEROS, ZEROS[:, 0]), "CQR takes one output"),
        (lambda: R.Joint().score(*np.zeros((2, 50, 3, 2))), r"one axis: reshape.*\(50, 6\)"),
        (lambda: R.Mahalanobis().score((np.zeros((50, 3, 2)), COV), np.zeros((50, 3, 2))), "one axis"),
        (lambda: R.Joint().score(ZEROS + nan, ZEROS, where=ZEROS == 0), "NaN"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
