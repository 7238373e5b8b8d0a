"""Any quantity against any setting."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import offset_copy

from jaxconf.plot._series import ALL, Result, Settings, is_numeric, select
from jaxconf.plot._style import TARGET, finish, start, target_line


def quantity_vs_setting(
    result: Result, quantity: str, setting: str, *, at: Settings = None, ax: Axes | None = None
) -> Axes:
    """A line for each method: its mean of a quantity along one axis of the grid, ± 2 standard errors.

    The legend counts the NaN results that a mean leaves out. If the result has alphas, a coverage gets the
    target `1 - alpha`, and `fdp` and `miss_rate` get alpha.

    Args:
        result: The result of `compare_trials`, `compare` or `coverage_study`.
        quantity: A name in its `columns()`, such as `"coverage"`, `"power"` or `"group_coverage_0"`.
        setting: An axis of the grid. Those of `compare` are `"alpha"` and `"num_calibration"`.
        at: A value for each other axis that has several, as in `{"d": 5}`. If the grid has no alpha,
            `{"alpha": 0.1}` places the target.
        ax: The axes to draw on.
    """
    if setting in (at or {}):
        raise ValueError(f"{setting!r} runs along the figure, so leave it out of at=.")
    shown = select(result, {**(at or {}), setting: ALL})
    column, axis, places = shown.column(quantity), shown.table.axes[setting], shown.places[setting]
    x = axis.values[places] if is_numeric(axis) and np.isfinite(axis.values).all() else np.arange(len(places))
    names = shown.size_labels() if column.quantity in ("size", "volume") else shown.names
    lines = zip(names, *column.mean_and_error(), column.reported, column.count_nan(), strict=True)
    for turn, (name, means, errors, reported, nans) in enumerate(lines):
        ax, colour, marker = start(ax)  # also without a line, so that a method keeps its colour
        if reported.any():
            label = name + f" ({nans.sum():,} NaN)" * bool(nans.any())
            means = np.where(np.isfinite(means), means, np.nan)
            bars = ax.errorbar(x, means, 2 * errors, color=colour, marker=marker, markersize=4, label=label)
            # Bars that share a setting stand side by side. The data stay where they are.
            aside = offset_copy(ax.transData, ax.get_figure(), 2 * turn - len(names) + 1, units="points")  # pyright: ignore[reportArgumentType]
            for artist in bars.get_children():
                artist.set_transform(aside)
    assert ax is not None
    if shown.alpha is not None and (column.quantity.endswith("coverage") or quantity in ("fdp", "miss_rate")):
        _draw_target(ax, x, shown.alpha, column.quantity.endswith("coverage"))
    if len(x) > 2 and x.min() > 0 and np.ptp(np.diff(np.log(x))) < np.ptp(np.diff(x)) / x.mean() / 2:
        ax.set_xscale("log")  # the values are spaced more evenly on it
        ax.minorticks_off()
    if len(x) <= 10 or not is_numeric(axis):
        ax.set_xticks(x, [axis.texts[i] for i in places])
    return finish(ax, setting, "FDR" if quantity == "fdp" else quantity.replace("_", " ").capitalize())


def _draw_target(ax: Axes, x: np.ndarray, alpha: np.ndarray, covers: bool) -> None:
    if np.ndim(alpha):
        ax.plot(x, 1 - alpha if covers else alpha, label="target " + "1 - " * covers + "alpha", **TARGET)
    else:
        target, name = target_line(alpha) if covers else (float(alpha), f"target {float(alpha):.4g}")
        ax.axhline(target, label=name, **TARGET)
