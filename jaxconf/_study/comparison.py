"""The result of `compare`, and its tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array

from jaxconf._inputs import convert
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._study import latex
from jaxconf._study.table import Axis, Column, Table, counted, decimals, summary_names

_SETTINGS = "method", "alpha", "num_calibration", "split"
_HEADINGS = "calibration", "worst group"  # of the printed table
_RATES = "coverage", "size", "empty", "unbounded"
_SHARES = "coverage", "empty", "unbounded"
_OF_SOME_METHODS = "miss_rate", "volume", "log_volume"  # NaN for a method whose predictions have none


@pytree_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The outcome of `compare`. Printing it gives a table of means.

    Each dictionary maps the methods' names, in their order, to an array with alpha's axes, then those of
    `num_calibration`, then one of splits. An entry is a mean over the test rows of one split.

    Attributes:
        coverage: The share of sets or intervals that hold the truth.
        size: The labels in a set, or the width of the intervals that are bounded; `inf` if none is. With
            several outputs, a row's width is the mean of theirs. Read it beside `unbounded`.
        empty: The share of empty sets or intervals. Their size is 0.
        unbounded: The share of intervals with an infinite end.
        group_coverage: `coverage` with a last axis of groups, NaN for a group without test rows; or None.
        metrics: One more such dictionary for each of the user's metrics.
        alpha: The miscoverage levels.
        num_calibration: Calibration rows per split.
        num_test: Test rows per split, in the shape of `num_calibration`.
        group_names: The names of the groups, or None if they have only numbers.
    """

    coverage: dict[str, Array]
    size: dict[str, Array]
    empty: dict[str, Array]
    unbounded: dict[str, Array]
    group_coverage: dict[str, Array] | None
    metrics: dict[str, dict[str, Array]]
    alpha: Array
    num_calibration: Array
    num_test: Array
    group_names: tuple[str, ...] | None = field(default=None, metadata=STATIC)

    def __post_init__(self) -> None:
        check_group_names(self.group_names or ())

    def columns(self) -> dict[str, np.ndarray]:
        """A row for each method, alpha, calibration size and split, as pandas and polars take it.

        The columns are `method`, `alpha`, `num_calibration` and `split`; then `coverage`, `size`, `empty`,
        `unbounded`, `group_coverage_<group>` for each group's name or number, and the metrics. Where `size`
        is a mean width for one method and a volume for another, every table leaves it out and has `volume`.
        """
        return as_table(self).columns()

    def summary(self, *, baseline: str | None = None) -> dict[str, np.ndarray]:
        """A row for each method, alpha and calibration size: means over the splits, with standard errors.

        Each quantity of `columns` gives its mean and `<name>_se`. Splits in which it has no value (a group
        without test rows, no bounded interval) are left out. The errors measure how the mean would vary with
        another key, on this pool. They shrink to 0 with more splits, and say nothing about new data.
        With groups, `group_coverage_worst` is the lowest of their means.

        Args:
            baseline: A method's name. Adds `<name>_diff` and `<name>_diff_se`, for each method's value
                minus that one's in the same split.
        """
        return as_table(self).summary(baseline)

    def table(self, *, baseline: str | None = None) -> dict[str, list[str]]:
        """The cells of `to_text`, as columns of text."""
        return as_table(self).cells(baseline)

    def to_text(self, *, baseline: str | None = None) -> str:
        """The printed table. With a method's name as `baseline`, it also pairs each size with that one's."""
        table = as_table(self)
        title = f"{_title(self)} on {counted(len(table.numbers), 'split')}: mean ± standard error"
        return "\n".join([title, *table.lines(baseline)])

    def to_latex(
        self,
        quantities: Sequence[str] = ("coverage", "size"),
        *,
        columns: str | None = None,
        best: str | None = None,
        target: float | None = None,
        at: Mapping[str, object] | None = None,
    ) -> str:
        """A `tabular` of means and standard errors. It needs the `tables` extra, and LaTeX's `booktabs`.

        There is a row for each setting and method. A setting with only one value is left for your caption.
        Names are escaped, so they appear as you typed them.

        Args:
            quantities: Names in `columns()`, or `"group_coverage_worst"`.
            columns: A setting to spread over the columns, such as `"alpha"`; or `"method"`.
            best: One of `quantities`. Its smallest mean at each setting is bold, among the methods that are
                always bounded and whose coverage is above the target or within two standard errors of it.
            target: That coverage. By default it is `1 - alpha`.
            at: Keep one value of some settings, as in `{"alpha": 0.1}`.
        """
        return latex.to_latex(as_table(self), quantities, columns=columns, best=best, target=target, at=at)

    def __repr__(self) -> str:
        if not _holds_concrete_arrays(self) or _is_batch(self):
            return _title(self)
        return self.to_text()


def _title(result: Comparison) -> str:
    return f"Comparison of {counted(len(result.coverage), 'method')}"


def _holds_concrete_arrays(result: Comparison) -> bool:
    """JAX also builds it from tracers, shapes and placeholders."""
    leaves = jax.tree.leaves(result)
    if not leaves or convert.traced(leaves):
        return False
    return all(isinstance(leaf, Array | np.ndarray | np.generic) for leaf in leaves)


def _num_setting_axes(result: Comparison) -> int:
    return np.ndim(result.alpha) + np.ndim(result.num_calibration)


def _is_batch(result: Comparison) -> bool:
    coverage = next(iter(result.coverage.values()))
    return np.ndim(coverage) != _num_setting_axes(result) + 1


def as_table(result: Comparison) -> Table:
    if _is_batch(result):
        raise ValueError(
            "This is a batch of comparisons; pick one with jax.tree.map(lambda x: x[i], result)."
        )
    alphas = decimals(result.alpha)
    sizes = np.ravel(result.num_calibration).astype(int)

    def stacked(by_method: dict[str, Array]) -> np.ndarray:
        """With the axes (methods, alphas, sizes, splits), and then any of groups."""
        values = np.array([np.asarray(own) for own in by_method.values()], float)
        last_axes = values.shape[1 + _num_setting_axes(result) :]
        return values.reshape(len(by_method), len(alphas), len(sizes), *last_axes)

    columns = {name: _column(name, stacked(getattr(result, name))) for name in _RATES}
    if result.group_coverage is not None:
        by_group = np.moveaxis(stacked(result.group_coverage), -1, 0)
        for name, values in zip(result.group_names or range(len(by_group)), by_group, strict=True):
            # A group is NaN in a split that tests none of its rows.
            columns[f"group_coverage_{name}"] = _column("group_coverage", values, skips_nan=True)
    for name, by_method in result.metrics.items():
        columns[name] = _column(name, stacked(by_method))
    axes = {
        "alpha": Axis(alphas, "alpha", [f"{alpha:.4g}" for alpha in alphas]),
        "num_calibration": Axis(sizes, "calibration", [f"{size:,}" for size in sizes]),
    }
    return Table(
        methods=list(result.coverage),
        axes=axes,
        repeat="split",
        numbers=np.arange(columns["coverage"].values.shape[-1]),
        measured=columns,
        counts_skips=False,
    )


def _column(quantity: str, values: np.ndarray, *, skips_nan: bool = False) -> Column:
    reported = np.ones(values.shape[:-1], bool)
    if quantity in _OF_SOME_METHODS:
        reported = np.asarray(~np.isnan(values).all(axis=-1))
    return Column(quantity, values, reported, skips_nan=skips_nan, is_share=quantity in _SHARES)


def check_group_names(names: tuple[str, ...]) -> None:
    uses = Counter(["worst", *summary_names(names)])
    for name in names:
        if uses[name] > 1:
            raise ValueError(f"groups has the name {name!r}, which the tables use; choose another.")


def check_metric_name(name: str) -> None:
    is_column = name in (*_SETTINGS, *_HEADINGS, *_RATES, *_OF_SOME_METHODS)
    is_derived = name.startswith("group_coverage_") or name.endswith(("_se", "_diff"))
    if is_column or is_derived:
        raise ValueError(f"metrics has the name {name!r}, which the result's tables use; choose another.")
