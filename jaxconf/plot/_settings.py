"""Any quantity against any setting."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure

from jaxconf._study.places import check_settings
from jaxconf._study.table import SIZES, WORST_GROUP, Axis
from jaxconf.plot import _style
from jaxconf.plot._series import ALL, Result, Series, Settings, as_table, select_in

_LABELS = {  # of the library's own quantities; the user's are shown as typed
    "coverage": "Coverage",
    "size": "Size",
    "volume": "Volume",
    "empty": "Empty",
    "unbounded": "Unbounded",
    "miss_rate": "Miss rate",
    "fdp": "FDR",
    "power": "Power",
    WORST_GROUP: "Worst group's coverage",
}
_ERROR_RATES = "fdp", "miss_rate"
_MOST_TICKS = 10


def quantity_vs_setting(
    result: Result, quantity: str, setting: str, *, at: Settings = None, ax: Axes | None = None
) -> Axes:
    """A line for each method: its mean of a quantity along one axis of the grid, ± 2 standard errors.

    The legend counts the results that a mean leaves out. If the result has alphas, a coverage gets the
    target `1 - alpha`, and `fdp` and `miss_rate` get alpha.

    Args:
        result: The result of `compare_trials`, `compare` or `coverage_study`.
        quantity: A name in its `columns()`, such as `"coverage"`, `"power"` or `"group_coverage_0"`.
        setting: An axis of the grid. Those of `compare` are `"alpha"` and `"num_calibration"`.
        at: A value for each other axis that has several, as in `{"d": 5}`. If the grid has no alpha,
            `{"alpha": 0.1}` places the target.
        ax: The axes to draw on.
    """
    _check_not_picked(setting, at)
    shown = select_in(as_table(result), {**(at or {}), setting: ALL})
    remarks = _remarks(shown, quantity)
    ax = _style.axes(ax)
    for row, bars in _draw(ax, shown, quantity, setting).items():
        bars.set_label(_style.as_label(shown.names[row] + remarks[row]))
    return _style.finish(ax, setting, _LABELS.get(quantity, quantity))


def facets(
    result: Result, quantities: Sequence[str], *, x: str, columns: str | None = None, at: Settings = None
) -> Figure:
    """A grid of `quantity_vs_setting`: a row for each quantity, and a column for each value of a setting.

    A row of coverages or other shares has one scale. Sizes may be in other units in each column, so each of
    their panels has its own.

    Args:
        result: The result of `compare_trials`, `compare` or `coverage_study`.
        quantities: Names in its `columns()`, or `"group_coverage_worst"`.
        x: The setting that runs along each panel.
        columns: The setting that changes from column to column.
        at: A value for each other setting that has several. If the grid has no alpha, `{"alpha": 0.1}`
            places the target.
    """
    quantities = [quantities] if isinstance(quantities, str) else list(quantities)
    table = as_table(result)
    if not quantities:
        raise ValueError(f"quantities is empty; choose among {list(table.shown())}.")
    share_scale = [table.column(quantity).is_share for quantity in quantities]
    _check_not_picked(x, at)
    wanted = {**(at or {}), x: ALL}
    if columns is None:
        panels = [select_in(table, wanted)]
    else:
        check_settings(table, [columns])
        _check_not_picked(columns, wanted)
        panels = [select_in(table, wanted | {columns: value}) for value in table.axes[columns].values]

    size = max(2.8 * len(panels) + 0.6, 4.5), 2.2 * len(quantities) + 0.8
    figure, grid = plt.subplots(
        len(quantities), len(panels), sharex=True, squeeze=False, figsize=size, layout="constrained"
    )
    methods = {}
    for row, quantity, shares in zip(grid, quantities, share_scale, strict=True):
        if shares:
            for ax in row[1:]:
                ax.sharey(row[0])
                ax.tick_params(labelleft=False)
        lines = [_draw(ax, shown, quantity, x) for ax, shown in zip(row, panels, strict=True)]
        for ax, shown, drawn in zip(row, panels, lines, strict=True):
            methods |= drawn
            _remark_in_panel(ax, shown, quantity, drawn)
        row[0].set_ylabel(_style.as_typed(_LABELS.get(quantity, quantity)))
    for ax in grid[-1]:
        ax.set_xlabel(_style.as_typed(x))
    if columns is not None:
        axis = table.axes[columns]
        for ax, text in zip(grid[0], axis.texts, strict=True):
            title = text if axis.has_names else f"{axis.heading} = {text}"
            ax.set_title(_style.as_typed(title), fontsize="medium")

    entries = {_style.as_label(table.methods[row]): methods[row] for row in sorted(methods)}
    _style.fitted_legend(figure, entries | _style.legend_entries(figure.axes), loc="outside upper center")
    return figure


def _check_not_picked(setting: str, at: Settings) -> None:
    if setting in (at or {}):
        raise ValueError(f"{setting!r} runs along the figure, so leave it out of the other arguments.")


def _draw(ax: Axes, shown: Series, quantity: str, setting: str) -> dict[int, ErrorbarContainer]:
    """The target, the ticks, and a line without a label for each method that reports the quantity."""
    column = shown.column(quantity)
    axis = shown.table.axes[setting]
    places = shown.places[setting]
    is_scale = axis.is_numeric and np.isfinite(axis.values).all()
    x = axis.values[places] if is_scale else np.arange(len(places))
    means, errors = column.mean_and_error()
    means = np.where(np.isfinite(means), means, np.nan)

    lines = {}
    for row in range(len(shown.names)):
        _, colour, marker = _style.start(ax)  # also without a line, so that a method keeps its colour
        if column.reported[row].any():
            lines[row] = ax.errorbar(
                x, means[row], 2 * errors[row], color=colour, marker=marker, markersize=4
            )
            for artist in lines[row].get_children():
                artist.set_transform(_style.side_by_side(ax, row, len(shown.names)))
    _style.explain_bars(ax, "± 2 standard errors")
    if column.quantity.endswith("coverage") or quantity == WORST_GROUP:
        _draw_coverage_target(ax, x, shown.alpha)
    elif quantity in _ERROR_RATES:
        _draw_error_target(ax, x, shown.alpha)
    _set_ticks(ax, x, axis, places)
    ax.set_xmargin(0.08)  # for the bars that stand aside
    return lines


def _draw_coverage_target(ax: Axes, x: np.ndarray, alpha: np.ndarray | None) -> None:
    if alpha is not None and np.ndim(alpha):
        ax.plot(x, 1 - alpha, label="target 1 - alpha", **_style.TARGET)
    else:
        _style.draw_target(ax, alpha)


def _draw_error_target(ax: Axes, x: np.ndarray, alpha: np.ndarray | None) -> None:
    if alpha is None:
        return
    if np.ndim(alpha):
        ax.plot(x, alpha, label="target alpha", **_style.TARGET)
    else:
        ax.axhline(float(alpha), label=f"target {float(alpha):.4g}", **_style.TARGET)


def _set_ticks(ax: Axes, x: np.ndarray, axis: Axis, places: np.ndarray) -> None:
    texts = [axis.texts[place] for place in places]
    if not axis.is_numeric:
        _style.name_ticks(ax, texts)
        return
    if _is_more_even_on_a_log_scale(x):
        ax.set_xscale("log")
        ax.minorticks_off()
    if len(x) <= _MOST_TICKS or not np.isfinite(axis.values).all():
        ax.set_xticks(x, texts)


def _is_more_even_on_a_log_scale(x: np.ndarray) -> bool:
    if len(x) <= 2 or x.min() <= 0:
        return False
    return np.ptp(np.diff(np.log(x))) < np.ptp(np.diff(x)) / x.mean() / 2


def _remarks(shown: Series, quantity: str) -> list[str]:
    """For each method, what its means leave out, as text to follow its name."""
    column = shown.table.column(quantity)
    counts = {"NaN": shown.table.count_nan(column)}
    if "trials_failed" in shown.table.trial_counts():
        counts["failed"] = shown.table.trial_counts()["trials_failed"]
    remarks = [""] * len(shown.names)
    if column.quantity in SIZES:
        remarks = [f" {remark}" if remark else "" for remark in shown.unbounded_remarks()]
    for what, by_cell in counts.items():
        for row, count in enumerate(shown.pick(by_cell).sum(axis=1)):
            if count:
                remarks[row] += f" ({count:,} {what})"
    return remarks


def _remark_in_panel(ax: Axes, shown: Series, quantity: str, lines: dict[int, ErrorbarContainer]) -> None:
    """The figure's legend serves every panel, so a panel lists only the methods that need a remark."""
    remarks = _remarks(shown, quantity)
    entries = {_style.as_label(shown.names[row] + remarks[row]): lines[row] for row in lines if remarks[row]}
    _style.legend_above_data(ax, entries)
