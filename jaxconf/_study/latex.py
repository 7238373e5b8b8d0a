"""A study's table in LaTeX."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxconf._core.rank import read_probability
from jaxconf._inputs import convert
from jaxconf._kernels.text import latex_escaped
from jaxconf._study.places import check_settings, choices, place_of
from jaxconf._study.table import SIZES, WORST_GROUP, Axis, Column, Table

_ROUNDING = 1e-6  # a coverage of exactly the target may have been rounded down to float32


class _Block(NamedTuple):
    """The LaTeX of one quantity for every method and cell."""

    heading: str
    texts: np.ndarray  # (methods, *axes)


def to_latex(
    table: Table,
    quantities: Sequence[str] | str,
    *,
    columns: str | None,
    best: str | None,
    target: float | None,
    at: Mapping[str, object] | None,
) -> str:
    """`Comparison.to_latex` and `Trials.to_latex`."""
    quantities = [quantities] if isinstance(quantities, str) else list(quantities)
    if not quantities:
        raise ValueError(f"quantities is empty; choose among {list(table.shown())}.")
    if best is not None:
        convert.option(best, "best", tuple(quantities))
    axes = {"method": Axis(np.array(table.methods), "method", table.methods)} | table.axes
    if columns is not None:
        convert.option(columns, "columns", tuple(axes))
    places = _chosen_places(table, at or {})

    blocks = []
    for name in quantities:
        column = table.column(name)
        bold = _best_methods(table, column, target) if name == best else np.zeros_like(column.reported)
        texts = np.vectorize(_in_math, [object])(table.mean_texts(column), bold)
        remarks = table.skip_texts(column).astype(object)
        if column.quantity in SIZES and "unbounded" not in quantities:
            remarks += _unbounded_texts(table)
        heading = "worst group" if name == WORST_GROUP else name
        blocks.append(_Block(latex_escaped(heading), np.where(column.reported, texts + remarks, "")))
    blocks += [_Block(heading, texts) for heading, texts in table.trial_count_texts().items()]

    comments = "".join(f"% {' '.join(note.split())}\n" for note in table.notes)
    return comments + _tabular(axes, places, blocks, columns)


def _chosen_places(table: Table, at: Mapping[str, object]) -> dict[str, Sequence[int]]:
    """The positions to show on the methods' axis and on each setting's."""
    check_settings(table, at)
    places: dict[str, Sequence[int]] = {"method": range(len(table.methods))}
    for name, axis in table.axes.items():
        places[name] = range(len(axis.values))
        if name in at:
            place = place_of(at[name], axis)
            if place is None:
                raise ValueError(f"at[{name!r}] must be one of {choices(axis)}.")
            places[name] = [place]
    return places


def _best_methods(table: Table, column: Column, target: float | None) -> np.ndarray:
    """In each cell, the methods with the least mean of those that cover and are never unbounded or NaN."""
    coverage, error = table.column("coverage").mean_and_error()
    covers = coverage + 2 * np.nan_to_num(error) >= _targets(table, target) - _ROUNDING
    means, _ = column.mean_and_error()
    eligible = covers & np.isfinite(means) & (table.count_nan(column) == 0)
    for name, other in table.measured.items():
        if name == "unbounded":
            eligible &= ~(other.values > 0).any(axis=-1)
        elif name in SIZES:
            eligible &= ~np.isinf(other.values).any(axis=-1)
    return eligible & (means == means.min(axis=0, initial=np.inf, where=eligible))


def _targets(table: Table, target: float | None) -> np.ndarray:
    """The coverage that each cell should reach, in a shape that broadcasts to (methods, *axes)."""
    if target is not None:
        return np.asarray(read_probability(target, "target").value, float)
    if "alpha" not in table.axes or not table.axes["alpha"].is_numeric:
        raise ValueError(
            "best= counts only the methods that cover, and the grid has no alpha. Pass the coverage that "
            "they should reach, as in target=0.9."
        )
    shape = [-1 if name == "alpha" else 1 for name in table.axes]
    return 1 - table.axes["alpha"].values.reshape(shape)


def _unbounded_texts(table: Table) -> np.ndarray | str:
    """A mean size is that of the bounded predictions, so the share of the others stands beside it."""
    if "unbounded" not in table.measured:
        return ""
    shares, _ = table.measured["unbounded"].mean_and_error()
    texts = np.char.mod(r" (%.3g\%% unbounded)", 100 * shares)
    return np.where((shares > 0) & (shares < 1), texts, "").astype(object)


def _in_math(printed: str, bold: bool) -> str:
    """From a mean and its error as they are printed."""
    if printed == "nan":
        return "NaN"
    formula = printed.replace("±", r"\pm").replace("inf", r"\infty")
    formula = re.sub(r"e([+-]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", formula)
    return rf"$\mathbf{{{formula}}}$" if bold else f"${formula}$"


def _tabular(
    axes: dict[str, Axis], places: dict[str, Sequence[int]], blocks: list[_Block], spread: str | None
) -> str:
    """A row for each combination of the axes, except that `spread` runs along the columns."""
    # Methods that share a setting go on adjacent rows.
    along_rows = [name for name in [*list(axes)[1:], "method"] if name != spread]
    rows = [
        dict(zip(along_rows, combination, strict=True))
        for combination in itertools.product(*(places[name] for name in along_rows))
    ]
    labelled = [name for name in along_rows if name == "method" or len(places[name]) > 1]

    headings = [("", latex_escaped(axes[name].heading)) for name in labelled]
    body = [_row_labels(axes[labelled[i]], labelled[: i + 1], rows) for i in range(len(labelled))]
    for place in [0] if spread is None else places[spread]:
        above = "" if spread is None else _spanning_heading(axes[spread], place)
        for block in blocks:
            headings.append((above, block.heading))
            body.append([block.texts[*(row.get(name, place) for name in axes)] for row in rows])
    return _styled(headings, body, num_labels=len(labelled), span=len(blocks))


def _row_labels(axis: Axis, names: list[str], rows: list[dict[str, int]]) -> list[str]:
    """The labels of the last of `names`. A row that repeats all of them from the row above gets a blank."""
    labels = []
    previous = None
    for row in rows:
        current = [row[name] for name in names]
        labels.append("" if current == previous else _value_text(axis, current[-1]))
        previous = current
    return labels


def _value_text(axis: Axis, place: int) -> str:
    if axis.is_numeric:
        return _in_math(axis.texts[place].replace(",", "{,}"), bold=False)
    return latex_escaped(axis.texts[place])


def _spanning_heading(axis: Axis, place: int) -> str:
    if axis.has_names:
        return _value_text(axis, place)
    return f"{latex_escaped(axis.heading)} = {_value_text(axis, place)}"


def _styled(headings: list[tuple[str, str]], body: list[list[str]], num_labels: int, span: int) -> str:
    """Each column has an upper and a lower heading. After the labels, `span` columns share an upper one."""
    try:
        import pandas as pd
        from pandas.io.formats.style import Styler
    except ImportError as error:
        raise ImportError("to_latex needs pandas and Jinja2: install jaxconf[tables].") from error

    frame = pd.DataFrame(dict(enumerate(body)))
    # pandas gets numbers in place of the headings, since it would merge two that print alike.
    firsts = [0] * num_labels + [i - (i - num_labels) % span for i in range(num_labels, len(body))]
    frame.columns = pd.MultiIndex.from_arrays([firsts, range(len(body))])
    styler = Styler(frame).hide(axis="index")
    styler.format_index(lambda i: headings[i][0], axis="columns", level=0)
    styler.format_index(lambda i: headings[i][1], axis="columns", level=1)
    if not any(upper for upper, _ in headings):
        styler.hide(axis="columns", level=0)
    return styler.to_latex(
        column_format="l" * num_labels + "c" * (len(body) - num_labels),
        hrules=True,
        sparse_columns=True,
        multicol_align="c",
    )
