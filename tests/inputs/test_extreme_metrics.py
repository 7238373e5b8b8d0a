"""Metrics stay right where float32 runs out: many rows, extreme weights and volumes in many dimensions."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import every_way

from jaxconf import metrics

SETS = np.array([[True], [False], [True], [True]])
LABELS = np.zeros(4, int)


@pytest.mark.thorough
def test_groups_of_more_rows_than_float32_can_count():
    n = 20_000_000
    sets = (np.arange(n, dtype="i4") % 10 > 0)[:, None]
    zeros = np.zeros(n, "i4")
    where = np.ones(n, bool)
    for groups, weights in [(zeros, None), (zeros, np.full(n, 0.3, "f4")), (where[:, None], None)]:
        result = metrics.evaluate(sets, zeros, groups=groups, weights=weights, where=where)
        assert_allclose([result["coverage"], *result["group_coverage"]], 0.9, rtol=1e-5)


@pytest.mark.parametrize("n", [1023, 1024, 1025, 3000])
def test_group_totals_across_stretches_of_rows(rng, n):
    hits = rng.random(n) < 0.7
    groups = rng.integers(0, 3, n)
    result = metrics.evaluate(hits[:, None], np.zeros(n, int), groups=groups)
    assert_array_equal(result["group_coverage"], np.float32([hits[groups == g].mean() for g in range(3)]))


@pytest.mark.parametrize(
    ("scale", "dtype"), [(1e-39, "f4"), (1e38, "f4"), (1e-39, "f8"), (1e-300, "f8"), (1e300, "f8")]
)
def test_only_the_ratios_of_weights_matter(scale, dtype, x64):
    weights = (scale * np.array([3, 1, 2, 2])).astype(dtype)

    def run(weights):
        result = metrics.evaluate(SETS, LABELS, weights=weights, groups=[0, 0, 1, 1])
        return [result["coverage"], result["size"], *result["group_coverage"]]

    results = [run(weights)]
    if dtype == "f4":
        results.append(run(jax.numpy.asarray(weights)))
    if scale == 1e38:
        results.append(jax.jit(run)(weights))
    for result in results:
        assert_allclose(result, [7 / 8, 7 / 8, 3 / 4, 1], rtol=1e-5)


def test_named_groups_keep_their_names_and_order():
    def run(young):
        return metrics.evaluate(SETS, LABELS, groups={"young": young, "2019": ~young, "all": young | ~young})

    for result in every_way(run, np.array([True, True, False, False])):
        by_name = [(name, float(value)) for name, value in result["group_coverage"].items()]
        assert by_name == [("young", 0.5), ("2019", 1), ("all", 0.75)]


def test_group_coverage_of_boxes_needs_every_output():
    y = np.float32([[0, 0], [0, 2], [0, 0], [np.nan, 0]])
    box = np.full((4, 2), -1, "f4"), np.ones((4, 2), "f4")

    def run(y, where):
        return metrics.group_coverage(box, y, [0, 0, 1, 1], num_groups=2, where=where)

    for result in every_way(run, y, np.array([True, True, True, False])):
        assert_array_equal(result.coverage, [0.5, 1])
        assert_array_equal(result.count, [2, 1])
    assert_array_equal(run(y, ~np.isnan(y)).count, [2, 2])
    by_output = metrics.group_coverage(box, np.nan_to_num(y), np.tile([0, 1], (4, 1)), num_groups=2)
    assert_array_equal(by_output.coverage, [1, 0.75])


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.thorough)], indirect=True)
@pytest.mark.parametrize("width", [50, 0.01, 2])
def test_the_volume_of_a_box_with_24_outputs(width, x64):
    upper = np.full((3, 24), width, "f4")
    upper[0, 0] *= 4
    exact = upper.astype(float).prod(axis=1).mean()

    def run(upper):
        return metrics.evaluate((0 * upper, upper), np.zeros((3, 24), "f4"))

    assert_allclose(run(upper)["volume"], exact, rtol=1e-4)
    for result in every_way(run, upper):
        assert_allclose(result["log_volume"], np.log(exact), rtol=1e-6)
        assert 0 < result["volume"] < np.inf
        assert result["unbounded"] == 0


def test_flat_and_unbounded_boxes():
    upper = np.float32([[[0, 2], [0, 1]], [[np.inf, 1], [1, np.inf]], [[np.inf, 1], [2, 3]]])
    result = metrics.evaluate((np.zeros_like(upper), upper), np.zeros((2, 2), "f4"))
    assert_array_equal(result["volume"], [0, np.inf, 6])
    assert_allclose(result["log_volume"], [-np.inf, np.inf, np.log(6)], rtol=1e-6)


class Cube(NamedTuple):
    """A region of the user's own with the optional methods. A negative side makes it empty."""

    side: jax.Array

    def contains(self, y):
        return abs(y).max(axis=-1) <= self.side / 2

    def size(self):
        return jax.numpy.exp(jax.numpy.minimum(self.log_size(), 88))

    def log_size(self):
        return 24 * jax.numpy.log(jax.numpy.maximum(self.side, 0))

    def is_empty(self):
        return self.side < 0


def test_a_region_says_what_is_empty_and_gives_the_logarithm_of_its_size():
    result = metrics.evaluate(Cube(np.float32([50, 50, 0, -1])), np.zeros((4, 24), "f4"))
    assert result["empty"] == 0.25
    assert_allclose([result["size"], result["volume"]], 50.0**24 / 2, rtol=1e-4)
