"""The table behind `Trials` and `Comparison`, against pandas, and the figures of `Trials`."""

import dataclasses
import re

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxconf as jc
from jaxconf import plot


def trials(trial, num_trials=6, **grid):
    return jc.compare_trials(jax.random.key(0), trial, num_trials=num_trials, grid=grid, jit=False)


@pytest.fixture
def result(rng):
    def trial(key, **cell):
        def shared():
            return {"coverage": rng.integers(80, 100) / 100, "size": rng.random(), "empty": 0}

        return {"b": shared() | {"group_coverage": rng.random(2)}, "a_1": shared() | {"power": rng.random()}}

    result = trials(trial, n=[1000, 10, 100], model=["x", "y"], alpha=[0.1])
    result.values["a_1"]["power"][0, 0, 0, :2] = np.nan
    result.values["a_1"]["size"][0, 0, 0, 3] = np.inf
    yield result
    plt.close("all")


def test_columns_and_summary_agree_with_pandas(result):
    rows, summary = pd.DataFrame(result.columns()), pd.DataFrame(result.summary(baseline="b"))
    settings = ["method", "n", "model", "alpha"]
    quantities = ["coverage", "size", "empty", "group_coverage_0", "group_coverage_1", "power"]
    assert list(rows) == [*settings, "trial", *quantities]
    assert pl.DataFrame(result.columns()).shape == (72, 11)
    row = rows.query("method == 'b' and n == 10 and model == 'y' and alpha == 0.1 and trial == 4")
    assert row.group_coverage_1.item() == result.values["b"]["group_coverage"][1, 1, 0, 4, 1]
    assert row.power.isna().item()
    rows = rows.replace(np.inf, np.nan).set_index([*settings, "trial"])
    differences = pd.concat({x: rows.loc[x] - rows.loc["b"] for x in ("b", "a_1")})
    for suffix, values in {"": rows, "_diff": differences}.items():
        grouped = values.groupby(level=[0, 1, 2, 3], sort=False)
        assert_allclose(summary[rows.columns + suffix], grouped.mean(), atol=1e-12)
        assert_allclose(summary[rows.columns + suffix + "_se"], grouped.sem(), atol=1e-12)
    assert summary.power_nan.tolist() == [0] * 6 + [2] + [0] * 5
    assert_array_equal(summary.group_coverage_worst, summary[quantities[3:5]].min(axis=1))


def test_the_printed_cells(result):
    table, power = result.table(), result.values["a_1"]["power"][0, 0, 0, 2:]
    assert list(table) == ["method", *result.grid, "coverage", "size", "worst group", "power"]
    first, second = ({name: cells[i] for name, cells in table.items()} for i in (0, 1))
    assert list(second.values())[:4] == ["a_1", "1000", "x", "0.1"]
    assert second["power"] == f"{power.mean():.4f} ± {stats.sem(power):.4f} (2 NaN)"
    assert second["size"].endswith(" (1 inf)")
    assert first["power"] == second["worst group"] == ""
    printed = [re.split(r"\s\s+", line) for line in str(result).splitlines()[1:]]
    assert printed == [list(table), *([x for x in row if x] for row in zip(*table.values(), strict=True))]
    assert r"a\_1 & 1000 & x & 0.1" in pd.DataFrame(table).to_latex(escape=True, index=False)
    batch = jax.tree.map(lambda x: np.stack([x, x]), result)
    assert repr(batch) == "Trials of 2 methods"
    with pytest.raises(ValueError, match="batch"):
        batch.summary()


def comparison(size, metrics):
    def field(value, *groups):
        return {name: np.full((4, *groups), value) for name in size}

    settings = np.float32(0.1), np.int32(9), np.int32(5)
    return jc.Comparison(field(0.9), size, field(0), field(0), field([0.8, 0.7], 2), metrics, *settings)


@pytest.mark.parametrize("kind", ["Comparison", "Trials"])
def test_a_width_never_stands_beside_a_volume(kind):
    widths, volumes = np.array([2, 2, 2, np.inf]), np.array([4, 4, 4, np.inf])
    shapes = {"box": (widths, volumes), "ball": (volumes, volumes), "all": (np.inf * widths,) * 2}

    def of(*names):
        size, volume = ({name: shapes[name][i] for name in names} for i in (0, 1))
        if kind == "Comparison":
            return comparison(size, {"volume": volume})
        i = iter(range(4))
        return trials(
            lambda key: {x: {"size": size[x][j], "volume": volume[x][j]} for j in [next(i)] for x in names}, 4
        )

    mixed = of("box", "ball")
    for table in mixed.columns(), mixed.summary(), mixed.table(), str(mixed).split():
        assert "size" not in table
    assert mixed.summary()["volume"].tolist() == [4, 4]
    assert "volume" in mixed.table()
    with pytest.raises(ValueError, match="Ask for 'volume'"):
        plot.size_by_method(mixed)
    assert of("box", "all").summary()["size"].tolist() == [2, np.inf]
    assert of("ball", "all").summary()["size"].tolist() == [4, np.inf]


def test_a_comparison_names_its_groups_and_leaves_a_meaningless_rate_blank():
    ones = np.ones(4)
    numbered = comparison({"x": ones, "y": ones}, {"miss_rate": {"x": ones / 8, "y": ones * np.nan}})
    named = dataclasses.replace(numbered, group_names=("young", "old"))
    assert len(jax.tree.leaves(named)) == len(jax.tree.leaves(numbered))
    summary = jax.tree.map(np.array, named).summary()
    assert [summary[f"group_coverage_{x}"][0] for x in ("young", "old", "worst")] == [0.8, 0.7, 0.7]
    assert named.table() == numbered.table()
    for names in ("young", "worst"), ("old", "old_se"):
        with pytest.raises(ValueError, match=f"name '{names[1]}'"):
            dataclasses.replace(numbered, group_names=names)
    assert named.table()["miss_rate"] == ["0.12500 ± 0.00000", ""]
    assert [x.get_text() for x in plot.group_coverage(named).get_xticklabels()] == ["young", "old"]
    plt.close("all")


def test_a_quantity_against_a_setting(result):
    ax = plot.quantity_vs_setting(result, "coverage", "n", at={"model": "y"})
    for bars, (name, values) in zip(ax.containers, result.values.items(), strict=True):
        x = values["coverage"][[1, 2, 0], 1, 0]
        assert bars.get_label() == name
        assert_allclose(np.array(bars[0].get_xydata()).T, [[10, 100, 1000], x.mean(axis=1)])
        assert_allclose(np.ptp(bars[2][0].get_segments(), axis=1)[:, 1], 4 * stats.sem(x, axis=1))
    assert (ax.get_xscale(), ax.lines[-1].get_label()) == ("log", "target 0.9")
    ax = plot.quantity_vs_setting(result, "power", "model", at={"n": 1000})
    assert [x.get_text() for x in ax.get_legend().get_texts()] == ["a_1 (2 NaN)", "± 2 standard errors"]
    assert [x.get_text() for x in ax.get_xticklabels()] == ["x", "y"]
    ax.figure.canvas.draw()
    for arguments, at, message in [
        (("size", "n"), None, r"at=\{'model': ...\} with one of \['x', 'y'\]"),
        (("size", "model"), {"n": 7}, r"one of \[1000, 10, 100\]"),
        (("size", "d"), None, "no setting 'd'"),
        (("size", "n"), {"n": 10}, "leave it out"),
        (("width", "n"), {"model": "x"}, "no quantity 'width'"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot.quantity_vs_setting(result, *arguments, at=at)


def test_the_figures_of_a_comparison_take_trials(result):
    at, b = {"n": 10, "model": "x"}, {name: x[1, 0, 0] for name, x in result.values["b"].items()}
    for figure, expected in [
        (plot.coverage_by_method, b["coverage"].mean()),
        (plot.size_by_method, b["size"].mean()),
        (plot.coverage_vs_alpha, b["coverage"].mean()),
        (plot.set_size_vs_alpha, b["size"].mean()),
        (plot.group_coverage, b["group_coverage"].mean(axis=0)),
    ]:
        assert_allclose(figure(result, at=at).lines[0].get_ydata(), expected)
    bars = plot.coverage_histogram(result, at=at).containers[0]
    mean = sum(bar.get_center()[0] * bar.get_height() * bar.get_width() for bar in bars)
    assert mean == pytest.approx(b["coverage"].mean())
    sizes = trials(
        lambda key, num_calibration: {"x": {"coverage": 1 / num_calibration}}, num_calibration=[4, 2]
    )
    assert plot.coverage_vs_calibration(sizes).lines[0].get_xydata().tolist() == [[2, 0.5], [4, 0.25]]
    assert plot.coverage_vs_calibration(sizes, alpha=0.2).lines[-1].get_label() == "target 0.8"
