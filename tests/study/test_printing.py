"""What a study's printed table, its LaTeX and its figures show."""

import dataclasses
import re
import shutil
import subprocess
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxconf as jc
from jaxconf import plot
from jaxconf._study import latex, table
from jaxconf._study.comparison import as_table

NAMES = ["_base", "AUC", "$5 (5%) - $9", "a & b", r"[x] \ ~^ <#|{}> --"]
NOISE = np.array([-3, -1, 1, 3]) / np.sqrt(20 / 3 / 4)  # its mean is 0 and its standard error 1


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def comparison(size, alpha=0.1, **fields):
    """Four splits, in which every method covers 0.9 unless `fields` says otherwise."""
    size = {name: np.broadcast_to(x, (*np.shape(alpha), 4)) for name, x in size.items()}
    constants = {"coverage": 0.9, "empty": 0.0, "unbounded": 0.0}
    defaults = {
        field: {name: np.full(x.shape, value) for name, x in size.items()}
        for field, value in constants.items()
    }
    defaults |= {"group_coverage": None, "metrics": {}}
    settings = {"alpha": np.float32(alpha), "num_calibration": np.int32(9), "num_test": np.int32(5)}
    return jc.Comparison(size=size, **defaults | fields, **settings)


def trials(trial, **grid):
    return jc.compare_trials(jax.random.key(0), trial, num_trials=3, grid=grid, jit=False)


def rows(text):
    """The cells of a `tabular`, headings included."""
    lines = [line.removesuffix(r"\\") for line in text.splitlines() if line.endswith(r"\\")]
    return [[cell.strip() for cell in re.split(r"(?<!\\)&", line)] for line in lines]


def test_differences_are_printed_only_when_asked():
    result = comparison({"a": 2 + NOISE / 10, "b": 3 + NOISE / 5})
    assert list(result.table()) == ["method", "alpha", "calibration", "coverage", "size"]
    assert str(result) == result.to_text()
    assert result.table(baseline="b")["size - b"] == ["-1.0000 ± 0.1000", ""]
    assert "+1.0000 ± 0.1000" in result.to_text(baseline="a")
    with pytest.raises(ValueError, match="baseline must be one of 'a', 'b'"):
        result.to_text(baseline="c")


def test_every_size_gets_digits_that_tell_it_apart():
    sizes = {
        "a": (1.2, 0.003),
        "b": (1.4, 0.1),
        "c": (30_000, 200),
        "d": (6e200, 3e198),
        "e": (1e-200, 2e-202),
    }
    result = comparison({name: mean + error * NOISE for name, (mean, error) in sizes.items()})
    assert result.table()["size"] == [
        "1.200 ± 0.003",
        "1.400 ± 0.100",
        "30000 ± 200",
        "6.0000e+200 ± 3.0e+198",
        "1.0000e-200 ± 2.0e-202",
    ]
    assert rows(result.to_latex(["size"]))[-1][1] == r"$1.0000 \times 10^{-200} \pm 2.0 \times 10^{-202}$"


@pytest.mark.parametrize(("width", "printed"), [(50, "5.96"), (0.01, "1.00")])
def test_a_volume_beyond_float32_comes_from_its_logarithm(width, printed):
    limits = np.finfo(np.float32)
    volume = float(width) ** 24
    clipped = {"ball": np.full(4, np.clip(volume, float(limits.tiny), float(limits.max)), np.float32)}
    logarithm = {"ball": np.full(4, np.log(volume))}
    result = comparison(clipped, metrics={"volume": clipped, "log_volume": logarithm})
    assert_allclose([result.summary()["size"], result.summary()["volume"]], volume)
    assert list(result.table())[-2:] == ["size", "volume"]
    assert re.match(rf"{printed}\d\de(\+40|-48) ", result.table()["volume"][0])


def test_printing_takes_each_groups_mean_once(rng, monkeypatch):
    groups = rng.random((4, 1000))
    result = comparison({"a": 1.0}, group_coverage={"a": groups})
    calls = []
    mean_and_error = table._mean_and_error
    monkeypatch.setattr(table, "_mean_and_error", lambda *x: calls.append(1) or mean_and_error(*x))
    assert str(result).endswith(f"{groups.mean(axis=0).min():.4f}")
    assert len(calls) < 1020


@pytest.mark.parametrize("name", ["miss_rate", "calibration", "volume", "worst group", "size_se", "split"])
def test_a_metric_cannot_take_a_columns_name(key, name):
    with pytest.raises(ValueError, match=f"name '{name}'"):
        jc.compare(
            key,
            {"a": jc.Method(np.eye(2))},
            [0, 1],
            0.1,
            num_calibration=1,
            num_splits=1,
            metrics={name: len},
        )


def test_failed_and_missing_trials_are_counted_apart_from_nan():
    size = np.array([2, np.nan, np.nan, np.nan])
    whole = as_table(comparison({"a": size, "b": size}))
    failed, missing = np.eye(4, dtype=bool)[1:3, None, None]
    whole = dataclasses.replace(
        whole, counts_skips=True, failed=failed, missing=missing, notes=("Unchecked.",)
    )
    summary = whole.summary(None)
    assert [summary[name].tolist() for name in ("size_nan", "trials_failed", "trials_run")] == [
        [1, 1],
        [1, 1],
        [3, 3],
    ]
    assert whole.columns()["split"].tolist() == [0, 1, 3] * 2
    assert whole.lines()[0].endswith("trials run  trials failed")
    assert whole.lines()[-1] == "Unchecked."
    text = latex.to_latex(whole, ["size"], columns=None, best=None, target=None, at=None)
    assert text.startswith("% Unchecked.\n")
    assert rows(text)[1] == ["a", "NaN (1 NaN)", "3", "1"]


def test_the_best_method_covers_and_is_always_bounded():
    sizes = {"low": 1.0, "open": 2.0, "near": 3.0, "tie": 3.0, "safe": 4.0, "all": np.inf}
    result = comparison(sizes, alpha=[0.1, 0.2])
    result.coverage["low"][:] = 0.879 + NOISE / 100
    result.coverage["near"][:] = 0.881 + NOISE / 100
    result.coverage["tie"][:] = np.float32(0.9)
    result.unbounded["open"][:, 0] = 0.1
    result.unbounded["all"][:] = 1

    def bold(**options):
        found = rows(result.to_latex(["size"], columns="alpha", best="size", **options))[2:]
        return [[row[0] for row in found if "mathbf" in row[i]] for i in (1, 2)]

    assert bold() == [["near", "tie"], ["low"]]
    assert bold(target=0.99) == [[], []]
    assert rows(result.to_latex(best="size", at={"alpha": 0.2})) == [
        ["method", "coverage", "size"],
        ["low", r"$0.8790 \pm 0.0100$", r"$\mathbf{1.0000 \pm 0.0000}$"],
        ["open", r"$0.9000 \pm 0.0000$", r"$2.0000 \pm 0.0000$ (2.5\% unbounded)"],
        ["near", r"$0.8810 \pm 0.0100$", r"$3.0000 \pm 0.0000$"],
        ["tie", r"$0.9000 \pm 0.0000$", r"$3.0000 \pm 0.0000$"],
        ["safe", r"$0.9000 \pm 0.0000$", r"$4.0000 \pm 0.0000$"],
        ["all", r"$0.9000 \pm 0.0000$", r"$\infty$"],
    ]


def test_an_axis_or_the_methods_spread_over_the_columns():
    result = comparison({"a": np.array([[1.0], [2.0]]), "b": np.array([[3.0], [4.0]])}, alpha=[0.1, 0.2])

    def laid_out(columns):
        text = result.to_latex(["size", "empty"], columns=columns)
        return rows(text.replace(r".0000 \pm 0.0000", "").replace(".0000", "").replace("$", ""))

    assert laid_out(None) == [
        ["alpha", "method", "size", "empty"],
        ["0.1", "a", "1", "0"],
        ["", "b", "3", "0"],
        ["0.2", "a", "2", "0"],
        ["", "b", "4", "0"],
    ]
    assert laid_out("alpha") == [
        ["", r"\multicolumn{2}{c}{alpha = 0.1}", r"\multicolumn{2}{c}{alpha = 0.2}"],
        ["method", "size", "empty", "size", "empty"],
        ["a", "1", "0", "2", "0"],
        ["b", "3", "0", "4", "0"],
    ]
    assert laid_out("method")[2:] == [["0.1", "1", "0", "3", "0"], ["0.2", "2", "0", "4", "0"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantities": ["width"]}, "no quantity 'width'"),
        ({"quantities": []}, "quantities is empty"),
        ({"best": "empty"}, "best must be one of 'coverage', 'size'"),
        ({"columns": "n"}, "columns must be one of 'method', 'alpha'"),
        ({"at": {"alpha": 0.3}}, r"one of \[0.1\]"),
        ({"best": "size", "target": 90}, "target must lie"),
    ],
)
def test_latex_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        comparison({"a": 1.0}).to_latex(**options)


def test_latex_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"jaxconf\[tables\]"):
        comparison({"a": 1.0}).to_latex()


def test_names_are_escaped_in_latex():
    found = rows(comparison(dict.fromkeys(NAMES[:4], 1.0)).to_latex())
    assert [row[0] for row in found[1:]] == [r"\_base", "AUC", r"\$5 (5\%) - \$9", r"a \& b"]


@pytest.mark.thorough
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX Live")
def test_latex_compiles_and_shows_the_names(tmp_path):
    body = comparison(dict.fromkeys(NAMES, 6e40), alpha=[0.1, 0.2]).to_latex(
        ["size"], columns="alpha", best="size"
    )
    start = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "table.tex").write_text(f"{start}\n{body}\\end{{document}}\n")
    for command in ["pdflatex", "-halt-on-error", "table.tex"], ["pdftotext", "table.pdf"]:
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, timeout=60)
    page = (tmp_path / "table.txt").read_text().replace(" ", "")
    assert all(text.replace(" ", "") in page for text in [*NAMES[1:4], "[x]", "<#|{}> --"])


def drawn_texts(figure):
    """What the renderer is asked to write, other than formulas."""
    texts = []
    renderer = figure.canvas.get_renderer()
    renderer.draw_text = lambda gc, x, y, text, prop, angle, ismath, mtext: texts.append(
        None if ismath else text
    )
    figure.draw(renderer)
    return texts


def test_names_are_shown_as_typed_in_figures():
    result = trials(
        lambda key, **cell: {name: dict.fromkeys(NAMES, 1.0) for name in NAMES}, x=NAMES, _c=NAMES[2:4]
    )
    texts = drawn_texts(plot.facets(result, NAMES[:3], x="x", columns="_c"))
    # In the legend and under two panels; as a row's label; as a column's title.
    assert [texts.count(name) for name in NAMES] == [4, 4, 5, 4, 3]
    groups = {name: np.full((4, 5), 0.9) for name in NAMES}
    result = comparison(dict.fromkeys(NAMES, 1.0), group_coverage=groups, group_names=tuple(NAMES))
    for figure in plot.group_coverage, plot.size_by_method, plot.coverage_vs_alpha, plot.coverage_histogram:
        assert set(NAMES) <= set(drawn_texts(figure(result).figure))


def test_groups_named_by_years_keep_their_names():
    result = comparison({"a": 1.0}, group_coverage={"a": np.ones((4, 2))}, group_names=("2020", "2019"))
    assert [label.get_text() for label in plot.group_coverage(result).get_xticklabels()] == ["2020", "2019"]


def test_at_picks_the_closure_or_array_that_was_asked_for():
    closures = [lambda i=i: i for i in (1, 2)]
    arrays = [np.insert(np.zeros(2000), 1000, i) for i in (10, 20, 30)]
    result = trials(lambda key, f, w, n: {"a": {"size": f() + w.sum()}}, f=closures, w=arrays[:2], n=[1])

    def drawn(**at):
        return plot.quantity_vs_setting(result, "size", "n", at=at).lines[0].get_ydata().item()

    assert [drawn(f=f, w=w.copy()) for f in closures for w in arrays[:2]] == [11, 21, 12, 22]
    for at in {"f": lambda: 3, "w": arrays[0]}, {"f": closures[0], "w": arrays[2]}:
        with pytest.raises(ValueError, match="This figure shows one"):
            drawn(**at)


def test_facets(rng):
    def trial(key, n, data, d):
        return {name: {"coverage": rng.random(), "size": n * rng.random()} for name in "ba"}

    result = trials(trial, n=[200, 50], data=["y", "x", "z"], d=[1, 2])
    result.values["a"]["size"][0, 1, 1, 0] = np.nan
    figure = plot.facets(result, ["coverage", "size"], x="n", columns="data", at={"d": 2, "alpha": 0.1})
    grid = np.reshape(figure.axes, (2, 3))
    assert [ax.get_title() for ax in grid[0]] == ["y", "x", "z"]
    for row, quantity in zip(grid, ["coverage", "size"], strict=True):
        for column, ax in enumerate(row):
            for bars, method in zip(ax.containers, "ba", strict=True):
                values = result.values[method][quantity][::-1, column, 1]
                assert_allclose(np.array(bars[0].get_xydata()).T, [[50, 200], np.nanmean(values, axis=1)])
                errors = stats.sem(values, axis=1, nan_policy="omit")
                assert_allclose(np.ptp(bars[2][0].get_segments(), axis=1)[:, 1], 4 * errors)
    assert [len({ax.get_ylim() for ax in row}) for row in grid] == [1, 3]
    legend = [text.get_text() for text in figure.legends[0].get_texts()]
    assert legend == ["b", "a", "± 2 standard errors", "target 0.9"]
    assert [text.get_text() for text in grid[1, 1].get_legend().get_texts()] == ["a (1 NaN)"]
    with pytest.raises(ValueError, match="shows one d; pass at="):
        plot.facets(result, ["size"], x="n", columns="data")
    with pytest.raises(ValueError, match="runs along the figure"):
        plot.facets(result, ["size"], x="n", columns="n")


@pytest.mark.parametrize("layout", [None, "constrained"])
def test_a_legend_hides_no_point(rng, layout):
    figure, ax = plt.subplots(figsize=(4, 3), layout=layout)
    y = rng.uniform(-1, 1, 500)
    for _ in range(2):
        plot.intervals((np.full(500, -0.9), np.full(500, 0.9)), y, ax=ax)
    figure.canvas.draw()
    assert ax.get_legend().get_window_extent().y0 > ax.transData.transform((0, y.max()))[1]
    assert ax.get_ylim()[1] < 2  # the second call made no more room
    ax.set_ylim(-3, 3)
    assert plot.intervals(([0], [1]), [0.5], ax=ax).get_ylim() == (-3, 3)


def test_the_alarms_axis_reads_in_the_units_of_its_limit():
    ax = plot.martingale(np.log([1, 10, 1000]), delta=0.01)
    assert [ax.yaxis.get_major_formatter()(y) for y in (-1, 2, 400)] == ["0.1", "100", "$10^{400}$"]
