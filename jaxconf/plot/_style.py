"""What all the figures share: colours, names, legends and the target line."""

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import ScaledTranslation, Transform

from jaxconf._core.rank import read_probability
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.text import latex_escaped

COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"
TARGET: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}

_MARKERS = "os^DvPX"  # one more than the colours, so that pairs do not repeat
_SERIES = "jaxconf-series"  # marks one artist per call, so that the next call knows its turn
_INVISIBLE = "\N{ZERO WIDTH SPACE}"
_MOST_NAMED_TICKS = 40
_MOST_LEVEL_CHARACTERS = 16  # in the names under an axis, which are slanted if there are more


def start(ax: Axes | None) -> tuple[Axes, str, str]:
    """The axes, and the colour and marker of the next series on them."""
    ax = axes(ax)
    turn = sum(str(artist.get_gid()).startswith(_SERIES) for artist in ax.get_children())
    ax.add_artist(Artist()).set_gid(f"{_SERIES}-{turn}")
    return ax, COLOURS[turn % len(COLOURS)], _MARKERS[turn % len(_MARKERS)]


def axes(ax: Axes | None) -> Axes:
    """The caller's axes, or those of a new figure."""
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    return ax


def as_typed(name: object) -> str:
    """The user's text, escaped so that Matplotlib does not read a formula in it."""
    if plt.rcParams["text.usetex"]:
        return latex_escaped(str(name))
    if plt.rcParams["text.parse_math"]:
        return str(name).replace("$", r"\$")
    return str(name)


def as_label(name: object) -> str:
    """The user's text for a legend, which would leave out a label that starts with an underscore."""
    text = as_typed(name)
    return _INVISIBLE + text if text.startswith("_") else text


def name_ticks(ax: Axes, names: Sequence[object]) -> None:
    """Write the names under x = 0, 1, and so on. Of very many, it writes as many as can be read."""
    places = np.arange(len(names))
    if len(names) > _MOST_NAMED_TICKS:
        ticks = MaxNLocator(6, integer=True).tick_values(0, len(names) - 1)
        places = places[np.isin(places, ticks)]
    texts = [as_typed(names[place]) for place in places.tolist()]
    if all(text.isdigit() for text in texts) or sum(map(len, texts)) <= _MOST_LEVEL_CHARACTERS:
        ax.set_xticks(places, texts)
    else:
        ax.set_xticks(places, texts, rotation=30, ha="right", rotation_mode="anchor")


def side_by_side(ax: Axes, turn: int, count: int) -> Transform:
    """Moves one of several series sideways by a few points, so that bars do not hide each other."""
    figure = ax.get_figure()
    assert figure is not None
    points = min(4, 20 / count) * (turn - (count - 1) / 2)
    return ax.transData + ScaledTranslation(points / 72, 0, figure.dpi_scale_trans)


def finish(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    """Label the axes, and put the legend in a strip above the data."""
    ax.set(xlabel=as_typed(xlabel), ylabel=as_typed(ylabel))
    legend_above_data(ax, legend_entries([ax]))
    return ax


def legend_above_data(ax: Axes, entries: dict[str, Any]) -> None:
    if entries:
        _make_room(ax, fitted_legend(ax, entries, loc="upper right"))


def legend_entries(panels: Sequence[Axes]) -> dict[str, Any]:
    """The artist behind each label. A target that was drawn twice is listed once."""
    entries = {}
    for ax in panels:
        handles, labels = ax.get_legend_handles_labels()
        entries.update(zip(labels, handles, strict=True))
    # The series come first, and then the targets and the meaning of the bars.
    return dict(sorted(entries.items(), key=lambda entry: _is_explanation(entry[1])))


def _is_explanation(handle: object) -> bool:
    return isinstance(handle, Line2D) and handle.get_color() in ("black", "grey")


def fitted_legend(parent: Axes | Figure, entries: dict[str, Any], loc: Any) -> Legend:
    """A legend with as many columns as fit the width of its axes or figure."""
    num_columns = min(len(entries), 6)
    handles: list[Any] = list(entries.values())
    while True:
        legend = parent.legend(
            handles,
            list(entries),
            loc=loc,
            ncols=num_columns,
            fontsize="small",
            framealpha=1,
            columnspacing=1,
            handlelength=1.5,
            handletextpad=0.5,
            borderaxespad=0.1,
        )
        for text in legend.get_texts():
            text.set_text(text.get_text().removeprefix(_INVISIBLE))
        if num_columns == 1 or legend.get_window_extent().width <= parent.bbox.width:
            return legend
        legend.remove()
        num_columns -= 1


def _make_room(ax: Axes, legend: Legend) -> None:
    """Raise the top of the axes by the legend's height, unless the caller has fixed the limits."""
    if not ax.get_autoscaley_on():
        return
    ax.autoscale_view(scalex=False)  # undoes the room made by an earlier call
    # The layout can still shrink the axes, so leave a little to spare.
    share = min(1.15 * legend.get_window_extent().height / ax.bbox.height, 0.7)
    scale = ax.yaxis.get_transform()
    bottom, top = scale.transform(np.array(ax.get_ylim()))
    new_top = scale.inverted().transform(np.array([bottom + (top - bottom) / (1 - share)]))[0]
    ax.set_ylim(top=new_top, auto=True)


def target_line(alpha: ArrayLike) -> tuple[float, str]:
    """The coverage that alpha asks for, and its label."""
    coverage = 1 - float(read_probability(alpha, "alpha").value)
    return coverage, f"target {coverage:.4g}"


def draw_target(ax: Axes, alpha: ArrayLike | None) -> None:
    """A level line at the coverage that alpha asks for, if there is an alpha."""
    if alpha is not None:
        coverage, label = target_line(alpha)
        ax.axhline(coverage, label=label, **TARGET)


def explain_bars(ax: Axes, meaning: str) -> None:
    """Say in the legend what the vertical bars span."""
    ax.plot([], [], "|", color="grey", markersize=10, markeredgewidth=1.5, label=as_typed(meaning))


def explain_bands(ax: Axes, meaning: str) -> None:
    """Say in the legend what the shaded bands span."""
    ax.plot([], [], color="grey", alpha=0.3, linewidth=8, solid_capstyle="butt", label=as_typed(meaning))
