import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import classifier
from scipy import stats

import jaxconf as jc
from jaxconf import plot


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    plt.close(figure)


def line(ax, label):
    (found,) = [artist for artist in ax.lines if artist.get_label() == label]
    return np.asarray(found.get_xydata())


def study(rng, key, alpha):
    p, y = classifier(rng, 300, 3)
    return jc.coverage_study(key, 1 - p, y, alpha, num_calibration=49, num_splits=200, per_class=True)


def test_histogram_and_law_are_densities(rng, key, ax):
    assert plot.coverage_histogram(study(rng, key, 0.1), ax=ax) is ax
    x, density = line(ax, "exact law").T
    assert_allclose(density, 251 * stats.betabinom.pmf(np.rint(251 * x), 251, 45, 5))
    assert sum(bar.get_height() * bar.get_width() for bar in ax.patches) == pytest.approx(1)
    assert line(ax, "target 0.9")[0, 0] == pytest.approx(0.9)


def test_set_sizes_leaves_other_bars_alone():
    ax = plt.subplots()[1]
    (own,) = ax.bar([5], [1], width=0.3, yerr=0.1)
    for _ in range(2):
        plot.set_sizes(np.eye(3, dtype=bool), ax=ax)
    assert (own.get_x(), own.get_width()) == pytest.approx((4.85, 0.3))
    assert ax.containers[-1][0].get_width() == pytest.approx(0.4)


def test_curves_against_alpha_and_class(rng, key, ax):
    result = study(rng, key, [0.3, 0.1])
    plot.coverage_vs_alpha(result, label="coverage", ax=ax)
    plot.set_size_vs_alpha(result, label="size", ax=ax)
    plot.class_coverage(result.class_coverage[1], 0.1, names=list("abc"), label="classes", ax=ax)
    assert_allclose(line(plot.class_coverage(result, 0.1), "observed"), line(ax, "classes"))
    assert_allclose(line(ax, "coverage").T, [[0.1, 0.3], result.coverage.mean(axis=1)[::-1]], rtol=1e-5)
    assert_allclose(line(ax, "size")[:, 1], result.set_size.mean(axis=1)[::-1], rtol=1e-5)
    assert_allclose(line(ax, "classes")[:, 1], result.class_coverage[1].mean(axis=0), rtol=1e-5)
    drawn = [artist for artist in ax.lines if len(artist.get_xdata())]
    assert len({artist.get_color() for artist in drawn}) == 4  # three series, and black
    with pytest.raises(ValueError, match="one alpha"):
        plot.coverage_histogram(result)


def test_set_sizes(ax):
    plot.set_sizes([[True, True], [False, False], [True, True], [True, False]], ax=ax)
    plot.set_sizes([[False, False]], label="other", ax=ax)
    assert_allclose([bar.get_center()[0] for bar in ax.patches], [-0.2, 0.8, 1.8, 0.2])
    assert [bar.get_height() for bar in ax.patches] == [0.25, 0.25, 0.5, 1]


def test_intervals_that_are_unbounded_or_empty(ax):
    plot.intervals(([0, -np.inf, 3], [1, np.inf, 2]), [0.5, 9, 2.5], x=[10, 20, 30], ax=ax)
    assert_array_equal(line(ax, "missed"), [[30, 2.5]])
    assert_array_equal(ax.collections[0].get_segments(), [[[10, 0], [10, 1]], [[20, 0], [20, 9]]])


def test_rolling_coverage(ax):
    plot.rolling_coverage([True, False, False, True], 0.2, window=2, ax=ax)
    assert_array_equal(line(ax, "observed"), [[2, 0.5], [3, 1], [4, 0.5]])
    where = [True, False, False, True]
    plot.rolling_coverage([True, False, False, False], 0.2, window=2, where=where, label="labelled", ax=ax)
    assert_array_equal(line(ax, "labelled"), [[2, 0], [3, np.nan], [4, 1]])


@pytest.fixture
def comparison(rng):
    """Two methods, alphas 0.3 and 0.1, three calibration sizes, 40 splits and two groups."""

    def field(*groups):
        return {name: rng.integers(0, 51, (2, 3, 40, *groups)) / 50 for name in "ba"}

    unbounded, size, groups = {name: np.zeros((2, 3, 40)) for name in "ba"}, field(), field(2)
    unbounded["a"][1, 0, :10], size["a"][1, 0, :10] = 1, np.inf
    unbounded["a"][1, 1], size["a"][1, 1] = 1, np.inf
    groups["a"][1, 0, :5, 1] = np.nan
    settings = np.float32([0.3, 0.1]), np.array([100, 5, 20]), np.full(3, 50)
    return jc.Comparison(field(), size, field(), unbounded, groups, {}, *settings)


def test_methods_side_by_side(comparison, ax):
    plot.coverage_by_method(comparison, alpha=0.1, num_calibration=100, ax=ax)
    plot.size_by_method(comparison, alpha=0.1, num_calibration=100, ax=ax)
    splits = [comparison.coverage[x][1, 0] for x in "ba"]
    splits += [comparison.size["b"][1, 0], comparison.size["a"][1, 0, 10:]]
    points = [
        x.get_xydata()[0] for x in ax.lines if x.get_label() not in ("target 0.9", "middle 90% of splits")
    ]
    assert_allclose(points, [[i % 2, x.mean()] for i, x in enumerate(splits)])
    spans = [x.get_segments()[0][:, 1] for x in ax.collections]
    assert_allclose(spans, [np.quantile(x, [0.05, 0.95]) for x in splits])
    assert [x.get_text() for x in ax.get_xticklabels()] == ["b", "a\n(25% unbounded)"]


def test_curves_against_calibration_size(comparison, ax):
    plot.coverage_vs_calibration(comparison, alpha=0.1, ax=ax)
    assert_allclose(line(ax, "a").T, [[5, 20, 100], comparison.coverage["a"][1, [1, 2, 0]].mean(axis=1)])
    plot.size_vs_calibration(comparison, alpha=0.1, ax=ax)
    size = comparison.size["a"][1]
    assert_allclose(line(ax, "a (up to 100% unbounded)")[:, 1], [np.nan, size[2].mean(), size[0, 10:].mean()])


def test_coverage_by_group(comparison, ax):
    plot.group_coverage(comparison, alpha=0.1, num_calibration=100, names=["young", "old"], ax=ax)
    assert_allclose(line(ax, "a")[:, 1], np.nanmean(comparison.group_coverage["a"][1, 0], axis=0))


def test_the_figures_of_a_study_take_a_comparison(comparison):
    ax = plot.coverage_vs_alpha(comparison, num_calibration=20)
    assert_allclose(line(ax, "b").T, [[0.1, 0.3], comparison.coverage["b"][::-1, 2].mean(axis=1)])
    ax = plot.set_size_vs_alpha(comparison, num_calibration=20)
    assert_allclose(line(ax, "a")[:, 1], comparison.size["a"][::-1, 2].mean(axis=1))
    ax = plot.coverage_histogram(comparison, alpha=0.3, num_calibration=20)
    x, density = line(ax, "exact law of the plain rule").T
    assert_allclose(density, 50 * stats.betabinom.pmf(np.rint(50 * x), 50, 15, 6))
    assert sum(bar.get_height() * bar.get_width() for bar in ax.patches) == pytest.approx(2)
    plt.close("all")


def test_a_figure_asks_for_the_setting_that_it_lacks(comparison):
    with pytest.raises(ValueError, match=r"num_calibration= with one of \[100, 5, 20\]"):
        plot.coverage_by_method(comparison, alpha=0.1)
    with pytest.raises(ValueError, match=r"alpha= with one of \[0.3, 0.1\]"):
        plot.size_vs_calibration(comparison, alpha=0.2)
    with pytest.raises(ValueError, match="groups="):
        plot.group_coverage(
            dataclasses.replace(comparison, group_coverage=None), alpha=0.1, num_calibration=5
        )
    with pytest.raises(TypeError, match="result of compare"):
        plot.size_by_method(comparison.summary())


def test_any_quantity_of_a_comparison_against_a_setting(comparison, ax):
    plot.quantity_vs_setting(comparison, "group_coverage_0", "alpha", at={"num_calibration": 20}, ax=ax)
    expected = comparison.group_coverage["b"][::-1, 2, :, 0].mean(axis=1)
    assert_allclose(np.array(ax.containers[0][0].get_xydata()).T, [[0.1, 0.3], expected])
    assert_allclose(line(ax, "target 1 - alpha"), [[0.1, 0.9], [0.3, 0.7]])
