"""Figures of one batch of sets, intervals or other regions."""

from typing import Any

import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.container import BarContainer
from matplotlib.ticker import MaxNLocator

from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf.plot._style import COLOURS, as_label, as_typed, finish, start
from jaxconf.regression import Ellipsoid, IntervalUnion

_SIZE_BAR = "jaxconf-size"
_INTERVAL_COLOUR = "#B3DCF5"  # pale and opaque, so that crowded intervals do not darken behind their targets


def set_sizes(sets: ArrayLike, *, label: str = "observed", ax: Axes | None = None) -> Axes:
    """The share of `(n, K)` sets of each size."""
    masks = np.asarray(arguments.sets(sets))
    if masks.ndim != 2:
        raise ValueError(f"sets must have shape (n, K), got shape {masks.shape}; pick one alpha.")
    shares = np.bincount(masks.sum(axis=1)) / len(masks)
    ax, colour, _ = start(ax)
    ax.bar(range(len(shares)), shares, color=colour, label=as_label(label), gid=_SIZE_BAR)
    ours = [
        bars
        for bars in ax.containers
        if isinstance(bars, BarContainer) and any(bar.get_gid() == _SIZE_BAR for bar in bars)
    ]
    width = 0.8 / max(len(ours), 1)
    for turn, bars in enumerate(ours):  # the bars of all calls stand side by side
        for size, bar in enumerate(bars):
            bar.set(x=size - 0.4 + turn * width, width=width)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, "Set size", "Share of examples")


def intervals(interval: Any, y: ArrayLike, *, x: ArrayLike | None = None, ax: Axes | None = None) -> Axes:
    """n intervals or unions of them, and their targets, against `x` or else in the order of their midpoints.

    An unbounded interval runs to the edge of the data, and an empty one is not drawn. An `Ellipsoid` of two
    outputs is drawn in their plane, with its `(n, 2)` targets; one that is unbounded is not drawn.
    """
    labelled.same_rows(interval=interval, y=y, x=x)
    targets = values.NUMBER.check(convert.view(y, "y"), "y")
    if isinstance(interval, Ellipsoid):
        if x is not None:
            raise ValueError("Ellipses are drawn in the plane of their two outputs, so leave out x.")
        return _ellipses(interval, targets, ax)
    shapes.vector(targets, "y")
    if x is not None and np.shape(x) != targets.shape:
        raise ValueError(
            f"x must have shape {targets.shape}, one entry per example, got shape {np.shape(x)}."
        )
    if isinstance(interval, IntervalUnion):
        lower, upper = np.asarray(interval.lower, float), np.asarray(interval.upper, float)
    else:
        lower, upper = (np.asarray(end, float)[..., None] for end in arguments.interval(interval))
    shapes.same(interval=lower[..., 0], y=targets)  # pyright: ignore[reportArgumentType]
    y = np.asarray(targets, float)
    drawn = lower <= upper
    missed = ((lower <= y[:, None]) & (y[:, None] <= upper)).sum(axis=1) == 0
    finite = np.concatenate([numbers[np.isfinite(numbers)] for numbers in (lower, upper, y)])
    edges = (finite.min(), finite.max()) if finite.size else (0, 0)
    low, high = np.clip([lower, upper], *edges)
    if x is None:
        midpoints = (low.min(axis=1) + high.max(axis=1)) / 2
        places = np.argsort(np.argsort(midpoints))
    else:
        places = np.asarray(x)
    ax, _, _ = start(ax)
    ax.vlines(places[drawn.nonzero()[0]], low[drawn], high[drawn], color=_INTERVAL_COLOUR, label="interval")
    _mark_targets(ax, places, y, missed)
    return finish(ax, "Examples, by interval midpoint" if x is None else "x", "Target")


def _ellipses(region: Ellipsoid, y: Array, ax: Axes | None) -> Axes:
    center, radius = np.asarray(region.center, float), np.asarray(region.radius, float)
    if center.shape[1:] != (2,) or y.shape != center.shape:
        raise ValueError(
            f"The ellipsoids' centers and y must both have shape (n, 2), got shapes {center.shape} and "
            f"{y.shape}; pick one alpha."
        )
    angles = np.linspace(0, 2 * np.pi, 65)
    outlines = np.linalg.cholesky(np.asarray(region.covariance, float)) @ [np.cos(angles), np.sin(angles)]
    drawn = (radius >= 0) & (radius < np.inf)
    outlines = center[..., None] + np.where(drawn, radius, 0)[:, None, None] * outlines
    ax, _, _ = start(ax)
    ax.add_collection(LineCollection(list(outlines[drawn].mT), color=COLOURS[5], alpha=0.6, label="ellipse"))
    _mark_targets(ax, *np.asarray(y, float).T, missed=~np.asarray(region.contains(y)))
    ax.autoscale_view()
    return finish(ax, "First output", "Second output")


def _mark_targets(ax: Axes, x: np.ndarray, y: np.ndarray, missed: np.ndarray) -> None:
    share = f" ({1 - missed.mean():.1%})" if len(missed) else ""
    # Both marks take about as much ink, and shrink as they crowd, so that the misses look like their share.
    size = float(np.clip(80 / np.sqrt(max(len(missed), 1)), 2.5, 5))
    covered_label = as_typed(f"covered{share}")
    ax.plot(
        x[~missed], y[~missed], "o", color=COLOURS[0], markersize=size, markeredgewidth=0, label=covered_label
    )
    ax.plot(
        x[missed],
        y[missed],
        "x",
        color=COLOURS[1],
        markersize=size,
        markeredgewidth=size / 3.5,
        label="missed",
    )
