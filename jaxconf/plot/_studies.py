"""Figures of many splits or trials.

Each takes the result of `coverage_study`, `compare` or `compare_trials`, and draws a series for each method.
"""

import math

import numpy as np
from matplotlib.axes import Axes

from jaxconf import theory
from jaxconf._study.comparison import Comparison
from jaxconf._study.coverage_study import CoverageStudy
from jaxconf._study.trials import Trials
from jaxconf.plot._series import ALL, Result, Series, Settings, means, middle, select
from jaxconf.plot._style import TARGET, as_label, explain_bands, finish, start, target_line

SIZE_LABEL = "Mean set size or width"
_BINS = 40


def coverage_histogram(
    study: Result,
    *,
    alpha: float | None = None,
    num_calibration: int | None = None,
    label: str = "observed",
    at: Settings = None,
    ax: Axes | None = None,
) -> Axes:
    """The coverage of each split, under the exact law of one plain threshold on scores without ties.

    `Trials`, and a class-conditional `CoverageStudy`, are drawn without the law.
    """
    shown = select(study, at, label, alpha=alpha, num_calibration=num_calibration)
    coverage = shown.values("coverage")
    if isinstance(study, Trials):  # it does not say how many rows calibrated or were tested
        ax = _histograms(coverage, shown.names, _edges(np.unique(coverage[np.isfinite(coverage)])), ax)
    else:
        ax = _beside_the_law(study, shown, coverage, ax)
    if shown.alpha is not None:
        target, target_name = target_line(shown.alpha)
        ax.axvline(target, label=target_name, **TARGET)
    return finish(ax, f"Coverage of a {shown.table.repeat}", "Density")


def _beside_the_law(
    study: Comparison | CoverageStudy, shown: Series, coverage: np.ndarray, ax: Axes | None
) -> Axes:
    m = int(shown.setting("num_calibration"))
    num_test = int(np.ravel(study.num_test)[shown.places["num_calibration"]])
    counts = np.rint(coverage * num_test)
    # The figure spans the counts that occur, and four standard deviations of the law.
    mean = num_test * theory.coverage_mean(m, shown.alpha)
    reach = 4 * num_test * theory.coverage_std(m, shown.alpha, num_test=num_test)
    low = np.nanmin(counts, initial=int(mean - reach))
    high = np.nanmax(counts, initial=float(mean + reach))
    support = np.arange(max(0, low), min(num_test, high) + 1)
    ax = _histograms(counts / num_test, shown.names, _edges(support) / num_test, ax)

    label = "exact law of the plain rule"
    if isinstance(study, CoverageStudy):
        if study.class_conditional:
            return ax
        label = "exact law"
    density = num_test * theory.count_pmf(support, m, shown.alpha, num_test=num_test)
    ax.plot(support / num_test, density, ".-" if len(support) < _BINS else "-", color="black", label=label)
    return ax


def _edges(possible: np.ndarray) -> np.ndarray:
    """Bins that each hold the same whole number of steps between sorted values; others would alias."""
    if len(possible) < 2:
        return possible.sum() + np.array([-0.005, 0.005])
    step = max(np.diff(possible).min(), np.ptp(possible) * 1e-6)
    count = round(np.ptp(possible) / step) + 1
    width = count // _BINS + 1
    return possible[0] + step * (width * np.arange(math.ceil(count / width) + 1) - 0.5)


def _histograms(values: np.ndarray, names: list[str], edges: np.ndarray, ax: Axes | None) -> Axes:
    for name, own in zip(names, values, strict=True):
        ax, colour, _ = start(ax)
        if np.isfinite(own).any():
            ax.hist(own, bins=edges.tolist(), density=True, color=colour, alpha=0.6, label=as_label(name))
    assert ax is not None
    return ax


def curves(shown: Series, x: np.ndarray, values: np.ndarray, names: list[str], ax: Axes | None) -> Axes:
    """For `(methods, len(x), splits)` values, each method's means in the band of their middle 90%."""
    for name, rows in zip(names, values, strict=True):
        ax, colour, marker = start(ax)
        ax.plot(x, means(rows), color=colour, marker=marker, markersize=4, label=as_label(name))
        ax.fill_between(x, *middle(rows), color=colour, alpha=0.2, linewidth=0)
    assert ax is not None
    explain_bands(ax, shown.spread_label)
    return ax


def coverage_vs_alpha(
    study: Result,
    *,
    num_calibration: int | None = None,
    label: str = "observed",
    at: Settings = None,
    ax: Axes | None = None,
) -> Axes:
    """Mean coverage at each of a study's alphas, in a band that holds the middle 90% of the splits."""
    shown = select(study, at, label, alpha=ALL, num_calibration=num_calibration)
    ax = curves(shown, shown.alpha, shown.values("coverage"), shown.names, ax)
    ax.plot(shown.alpha, 1 - shown.alpha, label="target 1 - alpha", **TARGET)
    return finish(ax, "alpha", "Coverage")


def set_size_vs_alpha(
    study: Result,
    *,
    num_calibration: int | None = None,
    label: str = "observed",
    at: Settings = None,
    ax: Axes | None = None,
) -> Axes:
    """Mean set size or width at each alpha, in a band that holds the middle 90% of the splits."""
    shown = select(study, at, label, alpha=ALL, num_calibration=num_calibration)
    ax = curves(shown, shown.alpha, shown.values("size"), shown.size_labels(), ax)
    return finish(ax, "alpha", SIZE_LABEL if isinstance(study, Comparison | Trials) else "Mean set size")
