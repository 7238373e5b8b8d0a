"""Figures of a stream."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxconf._core.rank import read_probability
from jaxconf._inputs import arguments, convert, labelled, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf.plot._style import TARGET, as_label, finish, start, target_line


def rolling_coverage(
    miscovered: ArrayLike,
    alpha: ArrayLike,
    *,
    window: int = 100,
    where: ArrayLike | None = None,
    label: str = "observed",
    ax: Axes | None = None,
) -> Axes:
    """Coverage over the latest `window` steps of a `(T,)` stream of misses.

    Pass the stream's `where`, or the steps without a label count as covered.
    """
    labelled.same_order(miscovered=miscovered, where=where)
    misses = np.asarray(convert.mask(shapes.vector(miscovered, "miscovered"), "miscovered"))
    window = convert.integer(window, "window", 1, len(misses))
    target, name = target_line(alpha)
    ax, colour, _ = start(ax)
    mask = arguments.where(where, misses.shape)
    has_label = np.ones_like(misses) if mask is None else np.asarray(mask)
    hits = np.convolve(has_label & ~misses, np.ones(window), "valid")
    counts = np.convolve(has_label, np.ones(window), "valid")
    rate = hits / np.where(counts > 0, counts, np.nan)
    ax.plot(np.arange(window, len(misses) + 1), rate, color=colour, linewidth=1.2, label=as_label(label))
    ax.axhline(target, label=name, **TARGET)
    return finish(ax, "Step", f"Coverage over the last {window} steps")


def martingale(
    log_martingale: ArrayLike, *, delta: ArrayLike, label: str = "evidence", ax: Axes | None = None
) -> Axes:
    """A monitor's `(T,)` evidence on a log scale, the limit `1 / delta`, and a mark at the first alarm.

    The coverage alarm spends half of its delta on the calibration set, so pass `delta / 2` for that one.
    For `cusum`, pass `1 / run_length`.
    """
    path = np.asarray(convert.view(shapes.vector(log_martingale, "log_martingale"), "log_martingale"), float)
    path = path / np.log(10)  # the capital itself can overflow, so the ticks undo the logarithm
    odds = 1 / float(read_probability(delta, "delta").value)
    ax, colour, marker = start(ax)
    ax.plot(np.arange(1, len(path) + 1), path, color=colour, linewidth=1.2, label=as_label(label))
    ax.axhline(np.log10(odds), label=f"alarm at {odds:,.4g}", **TARGET)
    alarms = np.flatnonzero(~(path < np.log10(odds)))
    if len(alarms):
        ax.plot(alarms[0] + 1, np.log10(odds), marker, color=colour)
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(lambda exponent, _: _power_of_ten(exponent))
    return finish(ax, "Step", "Martingale")


def _power_of_ten(exponent: float) -> str:
    if abs(exponent) <= 3:
        return f"{10.0**exponent:,.4g}"
    return f"$10^{{{exponent:g}}}$"
