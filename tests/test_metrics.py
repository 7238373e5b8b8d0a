import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import every_way

from jaxconf import metrics

inf, nan = np.inf, np.nan


def test_set_metrics_match_numpy(rng):
    sets, labels, groups = rng.random((2, 70, 4)) < 0.4, rng.integers(0, 3, 70), rng.integers(0, 2, 70)
    hits, sizes = sets[:, np.arange(70), labels], sets.sum(axis=2)

    def run(sets, labels, groups):
        plain = [
            metrics.coverage(sets, labels),
            metrics.set_size(sets),
            metrics.empty_rate(sets),
            metrics.singleton_rate(sets),
        ]
        grouped = [
            metrics.group_coverage(sets, labels, groups, num_groups=3),
            metrics.class_coverage(sets, labels),
            metrics.size_stratified_coverage(sets, labels),
        ]
        return plain, grouped, metrics.class_coverage_gap(sets, labels, [0.1, 0.6])

    for plain, grouped, gap in every_way(run, sets, labels, groups):
        assert_array_equal(plain, np.float32([x.mean(axis=1) for x in (hits, sizes, sizes == 0, sizes == 1)]))
        for result, members, size in zip(
            grouped, ([groups] * 2, [labels] * 2, sizes), (3, 4, 5), strict=True
        ):
            inside = np.array(members)[..., None] == np.arange(size)
            assert_array_equal(result.count, inside.sum(axis=1))
            with np.errstate(invalid="ignore"):
                assert_allclose(result.coverage, (inside & hits[..., None]).sum(axis=1) / inside.sum(axis=1))
        assert_allclose(
            gap, np.abs(np.array(grouped[1].coverage)[:, :3] - [[0.9], [0.4]]).mean(axis=1), rtol=1e-5
        )


def test_traced_bad_labels_and_no_examples_give_nan():
    sets, labels = np.ones((2, 2), bool), np.array([0, 2])
    assert np.isnan(jax.jit(metrics.coverage)(sets, labels))
    assert np.isnan(jax.jit(metrics.class_coverage)(sets, labels).coverage).all()
    assert np.isnan(metrics.coverage(sets[:0], []))


@pytest.mark.parametrize(
    ("lower", "upper", "y", "covered", "width", "score"),
    [
        (0, 2, 2, 1, 2, 2),
        (0, 2, 3, 0, 2, 6),
        (0, 2, -2, 0, 2, 10),
        (1, 1, 1, 1, 0, 0),
        (5, -1, 0, 0, 0, 24),
        (-inf, inf, 7, 1, inf, inf),
        (-inf, 0, 1, 0, inf, inf),
        (inf, -inf, 0, 0, 0, inf),
        (inf, inf, 0, 0, 0, inf),
        (nan, nan, 0, 1, nan, nan),
    ],
)
def test_interval_metrics(lower, upper, y, covered, width, score):
    def run(interval, y):
        return (
            metrics.interval_coverage(interval, y),
            metrics.interval_width(interval),
            metrics.interval_score(interval, y, 0.5),
        )

    for result in every_way(run, (np.float32([lower]), np.float32([upper])), np.float32([y])):
        assert_array_equal(result, [covered, width, score])


def test_joint_coverage_needs_every_output():
    interval = np.zeros((3, 2, 2)), np.arange(3.0)[:, None, None] + np.zeros((2, 2))
    assert metrics.joint_interval_coverage(interval, [[0, 1], [2, 0]]).tolist() == [0, 0.5, 1]
