"""The settings of a simulation: every combination of the values of some named axes."""

import itertools
import math
import numbers
import operator
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._kernels.tracing import is_tracer

Value = Any  # whatever the user puts on an axis
Axes = dict[str, tuple[Value, ...]]

_MOST_CELLS = 10**6
_RESERVED = "method", "trial", "key"


class Cell(NamedTuple):
    """One combination of the axes' values."""

    values: dict[str, Value]  # for the trial
    labels: dict[str, Value]  # for tables, figures and files


class Grid(NamedTuple):
    """Each axis's values, and their labels: the names that a dictionary gave them, or else themselves."""

    values: Axes
    labels: Axes

    def cells(self) -> list[Cell]:
        return [
            Cell(*cell) for cell in zip(combinations(self.values), combinations(self.labels), strict=True)
        ]


def combinations(axes: Mapping[str, Iterable[Value]]) -> list[dict[str, Value]]:
    """With the last axis changing fastest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def shape_of(axes: Axes) -> tuple[int, ...]:
    return tuple(len(values) for values in axes.values())


def read_grid(grid: object) -> Grid:
    if grid is None:
        grid = {}
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise TypeError(
            f'grid must be a dictionary from names to lists, as in {{"n": [100, 200]}}, got {grid!r}.'
        )

    values = {}
    labels = {}
    for name, given in grid.items():
        if name in _RESERVED:
            raise ValueError(f"grid has the name {name!r}, which compare_trials uses itself; choose another.")
        if isinstance(given, Mapping):
            values[name] = _read_axis(list(given.values()), name)
            labels[name] = tuple(given)
        else:
            values[name] = labels[name] = _read_axis(given, name)
    _check_size(math.prod(shape_of(values)))
    return Grid(values, labels)


def _read_axis(given: Any, name: str) -> tuple[Value, ...]:
    is_ordered = isinstance(given, Iterable) and not isinstance(given, str | bytes | Set)
    if not is_ordered or getattr(given, "ndim", 1) == 0:
        raise TypeError(f"grid[{name!r}] must be a list of values, got {given!r}. For one, write [value].")
    _check_size(operator.length_hint(given))
    if isinstance(given, Array) and not is_tracer(given):
        given = np.asarray(given)

    values = tuple(
        itertools.islice(cast(Iterable[Value], given), _MOST_CELLS + 1)
    )  # a generator need not end
    if any(map(is_tracer, values)):
        raise TypeError(f"grid[{name!r}] is traced, but tables need its values; let the trial close over it.")
    if not values:
        raise ValueError(f"grid[{name!r}] is empty; give it at least one value.")
    return tuple(np.asarray(x)[()] if _is_jax_number(x) else x for x in values)


def _check_size(num_cells: int) -> None:
    if num_cells > _MOST_CELLS:
        raise ValueError(
            f"The grid has {num_cells:,} cells, and the limit is {_MOST_CELLS:,}. Every combination of the "
            "axes' values is a cell; to run chosen combinations only, put them on one axis."
        )


def _is_jax_number(x: object) -> bool:
    return isinstance(x, Array) and x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.number)


def all_floats(values: Iterable[Value]) -> bool:
    return all(isinstance(x, float | np.floating) for x in values)


def as_decimal(x: float | np.floating) -> float:
    """The Python float that it prints as, so that a float32 0.1 is 0.1."""
    return float(str(x))


def as_column(values: tuple[Value, ...]) -> np.ndarray:
    """An array of numbers, booleans or text if the values are of one such kind, and of objects otherwise."""
    is_boolean = [isinstance(x, bool | np.bool_) for x in values]
    all_numbers = all(isinstance(x, numbers.Real) for x in values) and not any(is_boolean)
    all_text = all(isinstance(x, str) for x in values)
    if all_numbers or all_text or all(is_boolean):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def as_text(value: Value) -> str:
    """A value on one line of a table. A function goes by its name."""
    if isinstance(value, float):
        return repr(float(f"{value:.12g}"))
    return getattr(value, "__name__", None) or " ".join(str(value).split())


def distinct_texts(values: tuple[Value, ...]) -> list[str]:
    """An axis's values as text. Those that print alike, such as two lambdas, are numbered."""
    texts = [as_text(value) for value in values]
    totals = Counter(texts)
    seen = Counter()
    for i, text in enumerate(texts):
        seen[text] += 1
        if totals[text] > 1:
            texts[i] = f"{text} ({seen[text]})"
    return texts


def describe(labels: dict[str, Value]) -> str:
    """As in " of the cell n=4", to follow "trial 3". Without a grid it is empty."""
    if not labels:
        return ""
    return " of the cell " + ", ".join(f"{name}={as_text(label)}" for name, label in labels.items())


def is_plain(value: Value) -> bool:
    """Whether a file can hold it as it is."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | np.bool_ | np.integer | np.floating)


def to_json(value: Value) -> Value:
    """A plain value in Python's own types. Any other becomes text that is the same in every process."""
    if isinstance(value, tuple):
        return [to_json(x) for x in value]
    if isinstance(value, np.floating):
        return as_decimal(value)
    if isinstance(value, np.bool_ | np.integer):
        return value.item()
    if is_plain(value):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", as_text(value))


def from_json(value: Value) -> Value:
    if isinstance(value, list):
        return tuple(from_json(x) for x in value)
    return value


def same_label(a: Value, b: Value) -> bool:
    """Whether two runs mean the same value. One may have been through a pickle or a store."""
    if isinstance(a, str) or isinstance(b, str):
        return to_json(a) == to_json(b)
    if hasattr(a, "__array__") or hasattr(b, "__array__"):
        return a is b or np.array_equal(a, b) or (is_plain((a, b)) and to_json(a) == to_json(b))
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(same_label, a, b))
    return repr(a) == repr(b) or a == b
