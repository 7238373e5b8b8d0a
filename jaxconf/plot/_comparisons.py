"""Figures that set the methods of a comparison against each other."""

import numpy as np
from matplotlib.axes import Axes

from jaxconf._study.comparison import Comparison
from jaxconf._study.trials import Trials
from jaxconf.plot._series import ALL, Series, Settings, means, middle, select
from jaxconf.plot._studies import SIZE_LABEL, curves
from jaxconf.plot._style import draw_target, explain_bars, finish, name_ticks, start


def coverage_by_method(
    result: Comparison | Trials,
    *,
    alpha: float | None = None,
    num_calibration: int | None = None,
    at: Settings = None,
    ax: Axes | None = None,
) -> Axes:
    """Each method's mean coverage, on a line that spans the middle 90% of the splits or trials."""
    shown = select(result, at, alpha=alpha, num_calibration=num_calibration)
    ax = _side_by_side(shown, shown.values("coverage"), shown.names, ax)
    draw_target(ax, shown.alpha)
    return finish(ax, "Method", "Coverage")


def size_by_method(
    result: Comparison | Trials,
    *,
    alpha: float | None = None,
    num_calibration: int | None = None,
    at: Settings = None,
    ax: Axes | None = None,
) -> Axes:
    """Each method's mean set size or width, on a line that spans the middle 90% of the splits or trials.

    Widths are those of the bounded intervals. The share of the others stands under the method's name.
    """
    shown = select(result, at, alpha=alpha, num_calibration=num_calibration)
    ax = _side_by_side(shown, shown.values("size"), shown.size_labels("\n"), ax)
    return finish(ax, "Method", SIZE_LABEL)


def coverage_vs_calibration(
    result: Comparison | Trials, *, alpha: float | None = None, at: Settings = None, ax: Axes | None = None
) -> Axes:
    """Mean coverage at each calibration size, in a band that holds the middle 90% of splits or trials."""
    shown = select(result, at, alpha=alpha, num_calibration=ALL)
    ax = _against_sizes(shown, shown.values("coverage"), shown.names, ax)
    draw_target(ax, shown.alpha)
    return finish(ax, "Calibration examples", "Coverage")


def size_vs_calibration(
    result: Comparison | Trials, *, alpha: float | None = None, at: Settings = None, ax: Axes | None = None
) -> Axes:
    """Mean size at each calibration size, in a band that holds the middle 90% of the splits or trials.

    Widths are those of the bounded intervals. The legend gives the largest share of the others.
    """
    shown = select(result, at, alpha=alpha, num_calibration=ALL)
    ax = _against_sizes(shown, shown.values("size"), shown.size_labels(), ax)
    return finish(ax, "Calibration examples", SIZE_LABEL)


def _side_by_side(shown: Series, values: np.ndarray, names: list[str], ax: Axes | None) -> Axes:
    for place, splits in enumerate(values):
        ax, colour, marker = start(ax)
        ax.vlines(place, *middle(splits), color=colour)
        ax.plot(place, means(splits), marker, color=colour)
    assert ax is not None
    explain_bars(ax, shown.spread_label)
    name_ticks(ax, names)
    ax.set_xlim(-0.5, len(names) - 0.5)
    return ax


def _against_sizes(shown: Series, values: np.ndarray, names: list[str], ax: Axes | None) -> Axes:
    ax = curves(shown, shown.setting("num_calibration"), values, names, ax)
    ax.set_xscale("log" if shown.setting("num_calibration").min() > 0 else "symlog")
    ax.minorticks_off()
    return ax
