"""Figures of the coverage within classes, set sizes and groups."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxconf import metrics
from jaxconf._inputs.convert import ArrayLike
from jaxconf._study.comparison import Comparison
from jaxconf._study.trials import Trials
from jaxconf.diagnostics._report import Report, breakdowns, clopper_pearson
from jaxconf.plot import _style
from jaxconf.plot._series import Result, Series, Settings, means, middle, select

_EXACT_BARS = "95% interval"
_MANY_GROUPS = 50  # beyond this, markers and bars get thinner


def report(report: Report) -> Figure:
    """A `diagnostics.report`: the coverage in the exact law's range, and that of each class, size and group.

    The bars are 95% Clopper-Pearson intervals, so a class with few examples has a long one.
    """
    if not isinstance(report, Report):
        raise TypeError(f"Expected the result of diagnostics.report, got {type(report).__name__}.")
    panels = breakdowns(report)
    widths = [1.2, *(np.clip(0.45 * len(columns["name"]), 1.5, 5) for columns in panels.values())]
    figure, grid = plt.subplots(
        ncols=len(widths),
        squeeze=False,
        width_ratios=widths,
        figsize=(max(sum(widths) + 0.6 * len(widths), 4), 3.6),
        layout="constrained",
    )
    overall, *others = grid[0]

    law = _style.as_typed("95% range of the plain rule")
    overall.fill_between([-0.3, 0.3], *report.expected, color="grey", alpha=0.3, linewidth=0, label=law)
    overall.margins(y=0.3)
    overall.plot(0, report.coverage, "o", color=_style.COLOURS[0])
    overall.set(
        xlim=(-0.5, 0.5), xticks=[], xlabel=f"All examples\np = {report.pvalue:.2g}", ylabel="Coverage"
    )
    for ax, (heading, columns) in zip(others, panels.items(), strict=True):
        _draw_series(ax, columns["coverage"], np.array([columns["lower"], columns["upper"]]), None)
        _style.explain_bars(ax, _EXACT_BARS)
        _style.name_ticks(ax, columns["name"].tolist())
        ax.set(xlim=(-0.5, len(columns["name"]) - 0.5), xlabel=heading.capitalize())
    for ax in grid[0]:
        _style.draw_target(ax, report.alpha)
    _style.fitted_legend(figure, _style.legend_entries(grid[0]), loc="outside upper center")
    return figure


def class_coverage(
    coverage: metrics.GroupCoverage | Result | ArrayLike,
    alpha: ArrayLike,
    *,
    names: Sequence[str] | None = None,
    label: str = "observed",
    ax: Axes | None = None,
) -> Axes:
    """Coverage per class, from `metrics.class_coverage`, a `(K,)` or `(splits, K)` array, or a study.

    The bars of one `metrics.class_coverage` are 95% Clopper-Pearson intervals. Those of many splits span the
    middle 90% of them. For a result with several calibration sizes or other settings, use `group_coverage`.
    """
    if isinstance(coverage, Result):
        return _of_a_study(select(coverage, None, label, alpha=alpha), names, "Class", ax)
    has_counts = isinstance(coverage, metrics.GroupCoverage)
    shares = np.asarray(coverage.coverage if has_counts else coverage, float)
    if shares.ndim not in (1, 2):
        raise ValueError(
            f"coverage must have shape (K,) or (splits, K), got shape {shares.shape}; pick one alpha, "
            "and run a study with per_class=True."
        )
    ticks = _tick_names(names, range(shares.shape[-1]), "classes")
    ax = _style.axes(ax)
    if shares.ndim == 2:
        _draw_series(ax, means(shares.T), middle(shares.T), label)
        _style.explain_bars(ax, "middle 90% of splits")
    elif has_counts:
        count = np.asarray(coverage.count)
        _draw_series(ax, shares, np.array(clopper_pearson(np.rint(shares * count), count)), label)
        _style.explain_bars(ax, _EXACT_BARS)
    else:
        _draw_series(ax, shares, None, label)
    return _finish(ax, alpha, ticks, "Class")


def group_coverage(
    result: Comparison | Trials,
    *,
    alpha: float | None = None,
    num_calibration: int | None = None,
    names: Sequence[str] | None = None,
    at: Settings = None,
    ax: Axes | None = None,
) -> Axes:
    """Each method's mean coverage within each of the `groups` that `compare` or `evaluate` was given.

    The bars span the middle 90% of the splits or trials. `names` labels the groups. `alpha`,
    `num_calibration` and `at` pick a setting, if the result has several.
    """
    return _of_a_study(select(result, at, alpha=alpha, num_calibration=num_calibration), names, "Group", ax)


def _of_a_study(shown: Series, names: Sequence[str] | None, xlabel: str, ax: Axes | None) -> Axes:
    groups = shown.table.groups()
    if not groups:
        raise ValueError(
            "The result has no groups; pass groups= to compare or metrics.evaluate, or per_class=True to "
            "coverage_study."
        )
    ticks = _tick_names(names, list(groups), "classes" if xlabel == "Class" else "groups")
    shares = np.stack([shown.picked(column).values for column in groups.values()], axis=1)
    ax = _style.axes(ax)
    for turn, (method, own) in enumerate(zip(shown.names, shares, strict=True)):
        _draw_series(ax, means(own), middle(own), method, turn, len(shown.names))
    _style.explain_bars(ax, shown.spread_label)
    return _finish(ax, shown.alpha, ticks, xlabel)


def _tick_names(names: Sequence[str] | None, default: Sequence[object], what: str) -> list[object]:
    if names is None:
        return list(default)
    if len(names) != len(default):
        raise ValueError(f"names has length {len(names)}, but there are {len(default)} {what}.")
    return list(names)


def _draw_series(
    ax: Axes, coverage: np.ndarray, ends: np.ndarray | None, name: str | None, turn: int = 0, count: int = 1
) -> None:
    """A marker for each group, on a bar between its `(2, groups)` ends. It is series `turn` of `count`."""
    _, colour, marker = _style.start(ax)
    places = np.arange(len(coverage))
    thickness = 1 if len(coverage) <= _MANY_GROUPS else 0.4
    label = None if name is None else _style.as_label(name)
    drawn: list = ax.plot(places, coverage, marker, color=colour, markersize=5 * thickness, label=label)
    if ends is not None:
        lower, upper = np.where(np.isnan(coverage), np.nan, ends)
        drawn.append(ax.vlines(places, lower, upper, color=colour, linewidth=1.5 * thickness, alpha=0.7))
    for artist in drawn:
        artist.set_transform(_style.side_by_side(ax, turn, count))


def _finish(ax: Axes, alpha: ArrayLike | None, ticks: list[object], xlabel: str) -> Axes:
    _style.draw_target(ax, alpha)
    _style.name_ticks(ax, ticks)
    ax.update_datalim([(-0.4, 0), (len(ticks) - 0.6, 0)], updatey=False)
    ax.autoscale_view(scaley=False)
    return _style.finish(ax, xlabel, "Coverage")
