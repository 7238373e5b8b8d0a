import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import every_way, rounded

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
        assert_array_equal(plain, rounded([x.mean(axis=1) for x in (hits, sizes, sizes == 0, sizes == 1)]))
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


def interval_metrics(interval, y):
    return (
        metrics.coverage(interval, y),
        metrics.interval_width(interval),
        metrics.interval_score(interval, y, 0.5),
    )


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
    ],
)
def test_interval_metrics(lower, upper, y, covered, width, score):
    for result in every_way(interval_metrics, (np.float32([lower]), np.float32([upper])), np.float32([y])):
        assert_array_equal(result, [covered, width, score])


def test_a_nan_interval_never_counts_as_covering():
    ends, y = (np.float32([nan, 0]), np.float32([nan, 1])), np.float32([0, 0])
    for metric in (metrics.coverage, lambda ends, y: metrics.interval_width(ends)):
        assert np.isnan(jax.jit(metric)(ends, y))
        with pytest.raises(ValueError, match="interval contains NaN"):
            metric(ends, y)
    assert jax.jit(metrics.covered)(ends, y).tolist() == [False, True]


def test_masked_examples_on_several_axes_equal_the_others_in_a_row(rng):
    sets, labels, where = rng.random((2, 5, 6, 4)) < 0.4, rng.integers(0, 4, (5, 6)), rng.random((5, 6)) < 0.7
    lower, y = rng.normal(size=(2, 5, 6)), rng.normal(size=(5, 6))

    def run(sets, labels, lower, y, **where):
        ends = lower, lower + 1
        return [
            metrics.coverage(sets, labels, **where),
            *(
                metric(sets, **where)
                for metric in (metrics.set_size, metrics.empty_rate, metrics.singleton_rate)
            ),
            metrics.class_coverage(sets, labels, **where),
            metrics.size_stratified_coverage(sets, labels, **where),
            metrics.class_coverage_gap(sets, labels, 0.1, **where),
            metrics.group_coverage(ends, y, labels, num_groups=4, **where),
            metrics.interval_width(ends, **where),
            metrics.interval_score(ends, y, [0.1, 0.2], **where),
        ]

    padded = run(
        sets, np.where(where, labels, -100), *(np.where(where, x, nan) for x in (lower, y)), where=where
    )
    flat = run(sets[:, where], labels[where], lower[:, where], y[where])
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6), padded, flat)
    hits = np.take_along_axis(sets, labels[None, ..., None], -1)[..., 0]
    assert_array_equal(metrics.covered(sets, labels, where=where), hits & where)
    assert_array_equal(metrics.size(sets, where=where), sets.sum(axis=-1) * where)


def test_joint_coverage_needs_every_output():
    interval = np.zeros((3, 2, 2)), np.arange(3.0)[:, None, None] + np.zeros((2, 2))
    assert metrics.coverage(interval, [[0, 1], [2, 0]]).tolist() == [0, 0.5, 1]
