"""The result of `compare`, as columns, a summary and a printed table."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxconf as jc

N = 203
SIZES = [0, 30, 150]


@pytest.fixture
def table(rng):
    def field(*groups):
        return {name: rng.random((2, 3, 4, *groups), "f4") for name in ("b", "a")}

    sizes = np.array(SIZES)
    own = {"mine": field()}
    return jc.Comparison(
        *(field() for _ in range(4)), field(2), own, np.float32([0.1, 0.7]), sizes, N - sizes
    )


def test_columns_and_summary_agree_with_pandas(table):
    table.group_coverage["a"][0, 1, 2, 1] = np.nan
    table.size["a"][0, 0, 1] = table.size["a"][1, 1] = np.inf
    rows, summary = pd.DataFrame(table.columns()), pd.DataFrame(table.summary(baseline="b"))
    assert pl.DataFrame(table.columns()).shape == rows.shape == (48, 11)
    assert pl.DataFrame(table.summary()).shape == (12, 18)
    row = rows.query("method == 'a' and alpha == 0.7 and num_calibration == 150 and split == 3")
    assert row[["group_coverage_1", "mine"]].values.tolist() == [
        [table.group_coverage["a"][1, 2, 3, 1], table.metrics["mine"]["a"][1, 2, 3]]
    ]
    settings = ["method", "alpha", "num_calibration"]
    rows, summary = rows.replace(np.inf, np.nan).set_index([*settings, "split"]), summary.set_index(settings)
    assert summary.loc[("a", 0.7, 30), "size"] == np.inf
    for suffix, values in {
        "": rows,
        "_diff": pd.concat({x: rows.loc[x] - rows.loc["b"] for x in "ba"}),
    }.items():
        grouped = values.groupby(level=[0, 1, 2], sort=False)
        assert_allclose(summary[rows.columns + suffix].replace(np.inf, np.nan), grouped.mean(), atol=1e-12)
        assert_allclose(summary[rows.columns + suffix + "_se"], grouped.sem(), atol=1e-12)
    with pytest.raises(ValueError, match="baseline must be one of 'b', 'a'"):
        table.summary(baseline="c")


def test_the_printed_table(table):
    header, first, second, *others = table.to_text(baseline="b").splitlines()[1:]
    a, b, coverage = table.size["a"][0, 0], table.size["b"][0, 0], table.coverage["a"][0, 0]
    assert (first.split()[:3], len(others)) == (["b", "0.1", "0"], 10)
    assert "size - b" in header
    shown = [float(x) for x in second.replace("±", "").split()[3:]]
    pairs = [f(x) for x in (coverage, a, a - b) for f in (np.mean, stats.sem)]
    rest = [table.empty["a"][0, 0].mean(), table.unbounded["a"][0, 0].mean()]
    assert shown[:9] == pytest.approx(
        [*pairs, *rest, table.group_coverage["a"][0, 0].mean(0).min()], abs=1e-4
    )
    batch = jax.tree.map(lambda x: np.stack([x, x]), table)
    assert repr(batch) == "Comparison of 2 methods"
    with pytest.raises(ValueError, match="batch of comparisons"):
        batch.summary()
