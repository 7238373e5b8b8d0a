"""One rule for input that carries labels of its own: pandas, polars, pyarrow and xarray.

Rows, columns and axes are matched by position. Where the labels show that two arguments are in different
orders, that would pair the wrong entries, so it is refused. None of those libraries is imported.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

Names = tuple[str, ...]

_MOST_COMPARED = 16  # more than any function has labelled arguments


class Index(Protocol):
    """What is used of a pandas index, which xarray has too."""

    is_monotonic_increasing: bool

    def __len__(self) -> int: ...

    def equals(self, other: "Index", /) -> bool: ...

    def tolist(self) -> list[Any]: ...


class _Labels(NamedTuple):
    """The labels of one argument. Each kind of container has only some of them."""

    name: str
    rows: Index | None = None
    columns: Names | None = None
    dimensions: Names = ()
    coordinates: Mapping[str, Index] | None = None  # by dimension


def same_order(**arguments: object) -> None:
    """Raise if the labels of two arguments, whose entries are matched by position, are in different orders.

    Pass the arguments as the user gave them. A tuple, list or dictionary stands for its parts.
    """
    for first, second in _pairs(arguments):
        _same_dimensions(first, second)
        _same_rows(first, second)
        same_places(first.columns, second.columns, second.name, first.name)


def same_rows(**arguments: object) -> None:
    """`same_order` for arguments that hold the same examples, but whose columns are different things."""
    for first, second in _pairs(arguments):
        _same_dimensions(first, second)
        _same_rows(first, second)


def one_per_column(x: object, name: str, table: object, table_name: str) -> None:
    """Raise if `x`, which has a value for each column of `table`, names them in another order."""
    for labels in _labels_in(x, name):
        if labels.rows is not None:
            same_places(column_names(table), _as_names(labels.rows), name, table_name)


def same_places(earlier: Names | None, now: Names | None, name: str, when: str) -> None:
    """Raise if a column name that two frames share is at different places in them."""
    if not earlier or not now or earlier == now:
        return
    known = set(earlier)
    moved = any(new != old and new in known for old, new in zip(earlier, now, strict=False))
    # A frame made from a bare array numbers its columns, and those numbers name nothing.
    only_numbered = known != set(now) and (_is_numbering(earlier) or _is_numbering(now))
    if moved and not only_numbered:
        raise ValueError(
            f"{name} has the columns {list(now)}, but {when} had {list(earlier)}. Select them in that order, "
            f"as in frame[{list(earlier)}]."
        )


def in_class_order(x: object, name: str) -> None:
    """Raise if a value for each class comes as a Series whose index is not sorted, as from `value_counts`."""
    for labels in _labels_in(x, name):
        if labels.rows is not None and not labels.rows.is_monotonic_increasing:
            classes = _first_few(labels.rows.tolist())
            raise ValueError(
                f"{name} is read by position, but its index runs {classes}. Put it in the order "
                f"of the model's outputs, as in {name}.loc[classes].to_numpy()."
            )


def row_names(x: object) -> Names | None:
    """The index of a Series or a frame. None if it has none."""
    for labels in _labels_in(x, ""):
        if labels.rows is not None:
            return _as_names(labels.rows)
    return None


def column_names(x: object) -> Names | None:
    """The names of a table's columns, or of the last axis of a labelled array. None if it has none."""
    # Ask the class, since pandas answers for an instance with any column or row of that name.
    kind = type(x)
    table: Any = x
    if hasattr(kind, "column_names"):  # pyarrow, whose `columns` are the data
        names = table.column_names
    elif hasattr(kind, "columns"):
        names = table.columns
    elif _is_data_array(x) and table.ndim > 1 and table.dims[-1] in table.indexes:
        names = table.indexes[table.dims[-1]]
    else:
        return None
    return tuple(str(name) for name in names)


def _is_data_array(x: object) -> bool:
    kind = type(x)
    return hasattr(kind, "dims") and hasattr(kind, "indexes") and hasattr(kind, "ndim")


def _labels_in(x: object, name: str) -> Iterator[_Labels]:
    """The labels of `x`, or of each of its parts that has some."""
    if x is None or isinstance(x, Array | np.ndarray):
        return
    container: Any = x
    if _is_data_array(x):
        coordinates = {str(dimension): index for dimension, index in container.indexes.items()}
        dimensions = tuple(str(dimension) for dimension in container.dims)
        rows = coordinates.get(dimensions[0]) if dimensions else None
        yield _Labels(name, rows, column_names(x), dimensions, coordinates)
    elif isinstance(x, Mapping):
        for key, part in x.items():
            yield from _labels_in(part, f"{name}[{key!r}]")
    elif isinstance(x, list | tuple):
        is_plain_numbers = len(x) > 0 and np.isscalar(x[0]) and np.isscalar(x[-1])
        if not is_plain_numbers:
            for position, part in enumerate(x):
                yield from _labels_in(part, f"{name}[{position}]")
    elif hasattr(type(x), "iloc"):
        yield _Labels(name, container.index, column_names(x))
    elif column_names(x) is not None:
        yield _Labels(name, columns=column_names(x))


def _pairs(arguments: Mapping[str, object]) -> Iterator[tuple[_Labels, _Labels]]:
    """The pairs of labelled arguments. Of a long list of rows, each is compared with the first few."""
    labelled = [labels for name, x in arguments.items() for labels in _labels_in(x, name)]
    for position, first in enumerate(labelled[:_MOST_COMPARED]):
        for second in labelled[position + 1 :]:
            yield first, second


def _same_rows(first: _Labels, second: _Labels) -> None:
    """Different labels say nothing, since predictions often have a fresh index. The same ones must agree."""
    if first.rows is None or second.rows is None:
        return
    if _is_reordered(first.rows, second.rows):
        raise ValueError(
            f"{first.name} and {second.name} have the same index in different orders, and rows are matched "
            f"by position. Align them, as in {second.name}.loc[{first.name}.index], or pass to_numpy() of "
            "each if the rows do match."
        )
    if _is_transposed(first, second):
        raise ValueError(
            f"The rows of {first.name} are the columns of {second.name}, and axes are matched by position. "
            "Transpose the one whose rows are not the examples."
        )


def _is_reordered(first: Index, second: Index) -> bool:
    if len(first) != len(second) or first.equals(second):
        return False
    first_labels = first.tolist()
    second_labels = second.tolist()
    return first_labels != second_labels and set(first_labels) == set(second_labels)


def _is_transposed(first: _Labels, second: _Labels) -> bool:
    if first.rows is None or second.rows is None or first.columns is None or second.columns is None:
        return False
    if first.columns == second.columns or len(first.rows) != len(second.columns):
        return False
    return _as_names(first.rows) == second.columns and _as_names(second.rows) == first.columns


def _same_dimensions(first: _Labels, second: _Labels) -> None:
    """The dimensions that two labelled arrays share must be in one order, and so must their coordinates."""
    shared = [dimension for dimension in first.dimensions if dimension in second.dimensions]
    if shared != [dimension for dimension in second.dimensions if dimension in shared]:
        raise ValueError(
            f"{first.name} has the dimensions {first.dimensions} and {second.name} has {second.dimensions}, "
            "but axes are matched by position. Put them in one order with transpose()."
        )
    first_coordinates = first.coordinates or {}
    second_coordinates = second.coordinates or {}
    for dimension in shared:
        both_have_it = dimension in first_coordinates and dimension in second_coordinates
        if both_have_it and _is_reordered(first_coordinates[dimension], second_coordinates[dimension]):
            raise ValueError(
                f"{first.name} and {second.name} have the coordinate {dimension!r} in different orders, and "
                f"entries are matched by position. Align them with {second.name}.reindex_like({first.name})."
            )


def _is_numbering(names: Names) -> bool:
    return names == tuple(str(position) for position in range(len(names)))


def _as_names(index: Index) -> Names:
    return tuple(str(label) for label in index.tolist())


def _first_few(labels: Sequence[object]) -> str:
    shown = [repr(label) for label in labels[:5]]
    if len(labels) > len(shown):
        shown.append("...")
    return ", ".join(shown)
