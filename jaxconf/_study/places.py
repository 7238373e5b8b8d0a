"""Finding the value that a caller asks for on an axis of a study."""

from collections.abc import Iterable

import numpy as np
from jax import Array

from jaxconf._study.grid import as_text
from jaxconf._study.table import Axis, Table


def check_settings(table: Table, names: Iterable[str]) -> None:
    for name in names:
        if name not in table.axes:
            raise ValueError(f"The result has no setting {name!r}; it has {list(table.axes)}.")


def place_of(value: object, axis: Axis) -> int | None:
    """The position of `value` on an axis, or None if it is not there."""
    if axis.is_numeric:
        return _place_of_number(value, axis.values)
    for matches in _is_same, _is_equal:
        for place, own in enumerate(axis.values):
            if matches(value, own):
                return place
    # An object that went through a pickle is known only by its text. A long array's text leaves entries out.
    text = as_text(value)
    if axis.texts.count(text) == 1 and not isinstance(value, Array | np.ndarray):
        return axis.texts.index(text)
    return None


def choices(axis: Axis) -> list:
    """The values of an axis, for an error message."""
    return axis.texts if axis.values.dtype == object else axis.values.tolist()


def _place_of_number(value: object, numbers: np.ndarray) -> int | None:
    given = np.asarray(value)
    if given.size != 1 or given.dtype.kind not in "fiub":
        return None
    number = float(given.item())
    close = np.isclose(numbers, number, rtol=2e-7, atol=0)  # either may have been rounded to float32
    if not close.any():
        return None
    distances = abs(np.nan_to_num(numbers) - np.nan_to_num(number))
    return int(np.where(close, distances, np.inf).argmin())


def _is_same(a: object, b: object) -> bool:
    return a is b


def _is_equal(a: object, b: object) -> bool:
    if isinstance(a, Array | np.ndarray) or isinstance(b, Array | np.ndarray):
        return np.array_equal(a, b)  # pyright: ignore[reportArgumentType]
    try:
        return bool(a == b)
    except (TypeError, ValueError):  # data frames and tuples of arrays have no single answer
        return False
