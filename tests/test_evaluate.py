"""`evaluate`, `discoveries` and `miss_rate` against loops over the examples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import every_way, rounded

from jaxconf import metrics

inf, nan = np.inf, np.nan


def assert_means(result, **expected):
    assert list(result) == list(expected)
    for name, value in expected.items():
        assert_allclose(result[name], value, rtol=2e-6, err_msg=name)


def test_sets_with_weights_groups_and_a_mask(rng):
    sets, labels, groups = rng.random((2, 30, 4)) < 0.3, rng.integers(0, 4, 30), rng.integers(0, 2, 30)
    weights, where = rng.random(30), rng.random(30) < 0.8
    hits, sizes, w = sets[:, np.arange(30), labels], sets.sum(axis=2), weights * where
    by_group = np.array([np.average(hits, 1, w * (groups == g)) for g in (0, 1)] + [[nan, nan]]).T

    def run(sets, labels, groups, weights, where):
        return [
            metrics.evaluate(sets, labels, groups=g, num_groups=3, weights=weights, where=where)
            for g in (groups, groups[:, None] == np.arange(3)[None], {3 - g: groups == g for g in range(3)})
        ]

    masked = np.where(where, labels, -100), np.where(where, groups, -1), np.where(where, weights, nan)
    results = run(sets, *masked, where)
    named = results[2]["group_coverage"]
    assert list(named) == [3, 2, 1]
    results[2]["group_coverage"] = np.stack(list(named.values()), axis=-1)
    for result in results:
        assert_means(
            result,
            coverage=np.average(hits, 1, w),
            size=np.average(sizes, 1, w),
            empty=np.average(sizes == 0, 1, w),
            unbounded=[0, 0],
            group_coverage=by_group,
        )


def test_rates_are_correctly_rounded_where_a_reciprocal_is_not():
    y, ends = 1.0 * (np.arange(41) >= np.arange(42)[:, None]), (np.zeros(41), np.zeros(41))
    result = jax.jit(jax.vmap(lambda y: metrics.evaluate(ends, y)))(y)
    assert_array_equal(result["coverage"], rounded(np.arange(42) / 41))
    assert jax.jit(metrics.evaluate)(ends, y[-1])["coverage"] == 1


def test_intervals_that_are_points_empty_or_unbounded():
    ends, y = (np.float32([0, 1, 5, -inf]), np.float32([3, 1, 4, 0])), np.float32([4, 1, 4.5, -1])
    for result in every_way(metrics.evaluate, ends, y):
        assert_means(result, coverage=0.5, size=1, empty=0.25, unbounded=0.25)
    assert_means(metrics.evaluate(ends, y, where=y < 0), coverage=1, size=inf, empty=0, unbounded=1)
    assert np.isnan(list(metrics.evaluate(ends, y, where=y > 9).values())).all()
    assert np.isnan(list(metrics.evaluate(([], []), []).values())).all()
    assert metrics.coverage(ends, y) == 0.5


def test_a_box_with_gaps():
    upper, y = (
        np.float32([[1, 2], [2, 4], [3, nan], [1, 1]]),
        np.float32([[0, 3], [1, 1], [2, nan], [nan, nan]]),
    )

    def run(upper, y):
        box, seen = (0 * upper, upper), y == y
        return metrics.evaluate(box, y, where=seen), metrics.coverage(box, y, where=seen)

    result, coverage = run(upper, y)
    assert_means(
        result,
        coverage=2 / 3,
        size=2.5,
        empty=0,
        unbounded=0,
        volume=13 / 3,
        log_volume=np.log(13 / 3),
        output_coverage=[1, 0.5],
    )
    assert coverage == rounded(2 / 3)


@pytest.mark.parametrize("kind", ["tokens", "labels", "pixels"])
def test_examples_with_several_entries(rng, kind):
    sets = rng.random((2, 9, 4) if kind == "labels" else (2, 9, 4, 3)) < 0.7
    labels = rng.integers(0, 3 if kind == "tokens" else 2, sets.shape[1 : 4 if kind == "pixels" else 3])
    where = rng.random(labels.shape) < 0.8
    where[0], labels[1] = False, 0
    if kind == "tokens":
        hits, entries = np.take_along_axis(sets, labels[None, ..., None], -1)[..., 0], where
    else:
        hits, entries = sets, where & (labels == 1)
    rows = [i for i in range(9) if entries[i].any()]
    missed = np.full((2, 9), nan)
    missed[:, rows] = np.array([1 - hits[:, i, entries[i]].mean(axis=1) for i in rows]).T
    kept = [sets[:, i, where[i]] for i in rows]
    sizes = np.array([x.sum(axis=-1).mean(axis=1) if kind == "tokens" else x.sum(axis=1) for x in kept])

    def run(sets, labels, where):
        calls = metrics.evaluate, metrics.miss_rate, metrics.covered, metrics.coverage
        return [call(sets, labels, where=where) for call in calls]

    result, each, covered, coverage = run(sets, np.where(where, labels, 255), where)
    assert_means(
        result,
        coverage=(missed[:, rows] == 0).mean(axis=1),
        size=sizes.mean(axis=0),
        empty=(sizes == 0).mean(axis=0),
        unbounded=[0, 0],
        miss_rate=np.nanmean(missed, axis=1),
    )
    assert_allclose(each, missed, rtol=1e-6)
    if kind != "tokens":
        assert_array_equal(covered, missed == 0)
        assert_array_equal(coverage, result["coverage"])


def test_one_hot_labels_are_their_class_numbers(rng):
    sets, labels = rng.random((3, 3, 3)) < 0.5, np.array([2, 0, 0])
    expected = metrics.covered(sets, labels)
    assert_array_equal(metrics.covered(sets, np.eye(3, dtype=bool)[labels]), expected)
    assert_array_equal(metrics.covered(sets[0], np.eye(3)[labels]), expected[0])
    assert_array_equal(metrics.miss_rate(sets, labels), ~expected)


class Ball(NamedTuple):
    """A named pair, which is not an interval."""

    center: jax.Array
    radius: jax.Array

    def contains(self, y):
        return jnp.linalg.norm(jnp.subtract(*jnp.broadcast_arrays(y, self.center)), axis=-1) <= self.radius

    def size(self):
        return np.pi * self.radius**2


def test_a_region_of_the_users_own():
    ball = Ball(np.zeros((2, 3, 2), "f4"), np.float32([[1, 5, 1], [0, inf, 1]]))
    y, where = np.float32([[0, 2], [3, 4], [nan, 0]]), np.array([True, True, False])

    def run(ball, y, where):
        return (
            metrics.evaluate(ball, y, where=where),
            metrics.covered(ball, y, where=where),
            metrics.size(ball, where=where),
            metrics.coverage(ball, y, where=where),
            metrics.group_coverage(ball, y, [0, 1, 1], num_groups=2, where=where).coverage,
        )

    for result, covered, size, coverage, by_group in (run(ball, y, where), jax.jit(run)(ball, y, where)):
        area = [13 * np.pi, 0]
        assert_allclose(result.pop("log_volume"), [np.log(area[0]), -inf], rtol=2e-6)
        assert_means(result, coverage=[0.5, 0.5], size=area, empty=[0, 0.5], unbounded=[0, 0.5], volume=area)
        assert_array_equal([covered, size > 0], [[[0, 1, 0]] * 2, [[1, 1, 0], [0, 1, 0]]])
        assert_array_equal([coverage, *by_group], [[0.5, 0.5], [0, 1], [0, 1]])
    with pytest.raises(ValueError, match=r"where.all\(axis=1\)"):
        metrics.evaluate(ball, y, where=y == y)


def test_integers_past_int32_are_compared_as_passed():
    y, ends = 3_000_000_000 + np.array([-1, 0, 256, 257]), np.float32([[3e9] * 4, [3e9 + 256] * 4])
    for interval in (tuple(ends), tuple(jnp.asarray(ends)), tuple(ends.astype(np.int64))):
        assert metrics.covered(interval, y).tolist() == [False, True, True, False]
        assert_means(metrics.evaluate(interval, y), coverage=0.5, size=256, empty=0, unbounded=0)


def test_traced_bad_input_gives_nan():
    sets, fine, ends = np.ones((2, 2), bool), np.array([0, 1]), (np.zeros(2), np.ones(2))
    evaluate = jax.jit(metrics.evaluate, static_argnames="num_groups")
    for result in (
        evaluate(sets, np.array([0, 2])),
        evaluate(sets, np.array([[0, 1], [0, 0.5]])),
        evaluate(ends, np.array([0, nan])),
        evaluate(sets, fine, weights=np.array([2.0, -1.0]), groups=fine, num_groups=2),
        {"groups": evaluate(sets, fine, groups=2 * fine, num_groups=2)["group_coverage"]},
        jax.jit(metrics.discoveries)(sets[0], np.array([1, -1])),
    ):
        assert all(np.isnan(x).all() for x in result.values())
    assert_array_equal(jax.jit(metrics.miss_rate)(sets, np.array([[0, 1], [0, 0.5]])), [0, nan])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sets: metrics.evaluate(sets, [0, 1, 2]), "must lie in 0..1"),
        (lambda sets: metrics.evaluate(sets, 0.5 * sets), "multi-hot"),
        (lambda sets: metrics.evaluate(sets, sets, weights=[1, 1, -1]), "non-negative"),
        (lambda sets: metrics.evaluate(sets, sets, weights=[1, 1]), "lengths must match"),
        (lambda sets: metrics.evaluate(sets, sets, groups=[0, 1, 10**9]), "jaxconf.encode"),
        (lambda sets: metrics.evaluate(sets, sets, num_groups=2), "without groups"),
        (lambda sets: jax.jit(metrics.evaluate)(sets, sets, groups=np.arange(3)), "num_groups="),
        (lambda sets: metrics.miss_rate(([0.0], [1.0]), [0.5]), "covered or evaluate"),
        (lambda sets: metrics.discoveries(sets[0], [1, -1]), "labels == -1"),
        (lambda sets: metrics.discoveries(sets, [1, 0, 0]), r"shape \(..., 3\)"),
        (lambda sets: metrics.discoveries([0.01, 0.2], [1, 0]), "must be boolean"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((3, 2), bool))


def test_discoveries():
    rejected, non_null = np.array([[1, 1, 1, 0, 1], [0, 0, 0, 0, 1]], bool), np.array([1, 0, 0, 1, nan])
    for result in every_way(lambda r, x: metrics.discoveries(r, x, where=x == x), rejected, non_null):
        assert_means(result, fdp=[2 / 3, 0], power=[0.5, 0])
    assert_means(metrics.discoveries([True, False], [False, False]), fdp=1, power=nan)
    assert_means(metrics.discoveries([], []), fdp=0, power=nan)
