"""`diagnostics.report` and its figure, against SciPy and counts by hand."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate_at_most
from scipy import stats

import jaxconf as jc
from jaxconf import plot
from jaxconf.diagnostics import report

NAMES = ["cat", "$5 (5%) - $9", "_absent"]
ROWS = np.arange(200)
LABELS = (ROWS < 4).astype(int)  # the second class has four examples
COVERED = (ROWS > 0) & (ROWS <= 168)  # three of them, and 168 in all
SETS = np.eye(3, dtype=bool)[LABELS] & COVERED[:, None]
SETS[100:, 2] = True


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_the_worked_case(x64):
    result = report(SETS, LABELS, 0.1, num_calibration=99)
    assert (result.coverage, result.num_test) == (0.84, 200)
    assert result.pvalue == pytest.approx(0.069874, abs=5e-7)
    assert_allclose(result.expected, stats.betabinom.ppf([0.025, 0.975], 200, 90, 10) / 200)
    classes = pd.DataFrame(result.by_class)
    assert_allclose(classes.loc[1], [1, 4, 0.75, 0.19412, 0.99369], atol=5e-6)
    assert_array_equal(classes.loc[2], [2, 0, np.nan, 0, 1])
    assert result.by_size["name"].tolist() == [0, 1, 2]
    for size, count, coverage, *ends in pd.DataFrame(result.by_size).itertuples(index=False):
        hits = COVERED[SETS.sum(axis=1) == size]
        assert (count, coverage) == (len(hits), hits.mean())
        assert_allclose(ends, stats.binomtest(hits.sum(), count).proportion_ci(), atol=1e-9)
    assert result.size == pytest.approx(SETS.sum() / 200)


def test_the_printed_report():
    text = pd.Series(np.array(NAMES)[LABELS], dtype="category")
    lines = str(report(SETS, text, np.float32(0.1), num_calibration=99, names=NAMES)).splitlines()
    assert lines[:8] == [
        "Coverage 0.8400 on 200 test examples, for a target of 0.9",
        "With 99 calibration examples the plain rule gives 0.8200 to 0.9600, 95% of the time (p = 0.07)",
        "Mean size 1.34; 0.5% empty",
        "",
        "class         count  coverage      95% interval",
        "cat             196    0.8418  0.7831 to 0.8899",
        "$5 (5%) - $9      4    0.7500  0.1941 to 0.9937",
        "_absent           0",
    ]


def test_an_infinite_threshold():
    result = report(np.ones_like(SETS), LABELS, 0.1, num_calibration=8)
    assert (result.pvalue, result.expected) == (1, (1, 1))
    assert "infinite threshold" in str(result)


def test_groups_in_every_form_and_masked_rows():
    early = ROWS < 150
    where = ROWS % 10 > 0
    years = np.where(early, "2019", "2020").astype(object)
    years[~where] = None
    frame = pd.DataFrame({"2019": early, "2020": ~early})
    counts = [np.sum(early & where), np.sum(~early & where)]
    coverage = [COVERED[early & where].mean(), COVERED[~early & where].mean()]
    for groups in years, pl.Series(years.tolist()), 2020 - early, frame, dict(frame.items()):
        result = report(
            SETS, np.where(where, LABELS, -100), 0.1, num_calibration=99, groups=groups, where=where
        )
        assert [str(name) for name in result.by_group["name"]] == ["2019", "2020"]
        assert (result.by_group["count"].tolist(), result.by_group["coverage"].tolist()) == (counts, coverage)
        assert result.num_test == result.by_class["count"].sum() == 180


def test_intervals_and_boxes():
    lower = np.where(COVERED, -1.0, 0.5)
    upper = np.where(ROWS == 5, np.inf, 1.0)
    box = np.stack([lower, -np.ones(200)], axis=1), np.stack([upper, upper], axis=1)
    for prediction in (lower, upper), box:
        result = report(prediction, np.zeros(prediction[0].shape), 0.1, num_calibration=99)
        assert result.pvalue == pytest.approx(0.069874, abs=5e-7)
        assert result.by_class is result.by_size is result.by_group is None
        assert "0.5% unbounded" in str(result)
    assert len(plot.report(result).axes) == 1


def test_the_pvalue_keeps_its_level_and_notices_a_shift(rng):
    def pvalue(scale):
        threshold = np.sort(rng.random(49))[44]
        sets = scale * rng.random((200, 3)) <= threshold
        return report(sets, LABELS, 0.1, num_calibration=49).pvalue

    assert_rate_at_most(np.array([pvalue(1) for _ in range(200)]) <= 0.1, 0.1)
    assert max(pvalue(1.6) for _ in range(10)) < 0.01


def test_the_figure_draws_the_intervals():
    result = report(SETS, LABELS, 0.1, num_calibration=99, names=NAMES, groups=ROWS % 2)
    figure = plot.report(result)
    figure.canvas.draw()
    overall, *panels = figure.axes
    assert overall.lines[0].get_ydata() == 0.84
    assert_allclose(np.unique(overall.collections[0].get_paths()[0].vertices[:, 1]), result.expected)
    alone = plot.class_coverage(jc.metrics.class_coverage(SETS, LABELS), 0.1)
    shown = result.by_class, result.by_size, result.by_group, result.by_class
    for ax, columns in zip([*panels, alone], shown, strict=True):
        assert_allclose(ax.lines[0].get_ydata(), columns["coverage"], rtol=1e-6)
        bars = [segment[:, 1] for segment in ax.collections[0].get_segments() if len(segment)]
        assert_allclose(bars, np.c_[columns["lower"], columns["upper"]][columns["count"] > 0])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.stack([SETS, SETS]), LABELS, 0.1), {}, "for one alpha"),
        ((SETS, LABELS, [0.1, 0.2]), {}, "alpha"),
        ((SETS, LABELS, 0.1), {"names": NAMES[:2]}, "names has 2 classes"),
        ((SETS, ["dog"] * 200, 0.1), {"names": NAMES}, "dog"),
        ((SETS, ["cat"] * 200, 0.1), {}, "pass names="),
        (((ROWS, ROWS), ROWS, 0.1), {"names": NAMES}, "a region has none"),
        ((SETS, LABELS, 0.1), {"where": ROWS < 0}, "no test example"),
        ((SETS, LABELS, 0.1), {"groups": ROWS[1:]}, "groups must have shape"),
        ((SETS, LABELS, 0.1), {"groups": np.where(COVERED, 1, np.nan)}, "groups contains missing"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        report(*arguments, num_calibration=99, **options)


def test_it_is_refused_under_jit():
    with pytest.raises(TypeError, match="concrete"):
        jax.jit(lambda sets: report(sets, LABELS, 0.1, num_calibration=99))(SETS)
