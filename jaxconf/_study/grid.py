"""The settings of a simulation: every combination of the values of some named axes."""

import itertools
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._kernels.tracing import is_tracer

Grid = dict[str, tuple[Any, ...]]
Cell = dict[str, Any]


def read_grid(grid: object) -> Grid:
    grid = {} if grid is None else grid
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise TypeError(
            f'grid must be a dictionary from names to lists, as in {{"n": [100, 200]}}, got {grid!r}.'
        )
    for name in {"method", "trial", "key"} & grid.keys():
        raise ValueError(f"grid has the name {name!r}, which compare_trials uses itself; choose another.")
    return {name: _read_axis(values, name) for name, values in grid.items()}


def _read_axis(values: Any, name: str) -> tuple[Any, ...]:
    ordered = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | Set)
    if not ordered or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"grid[{name!r}] must be a list of values, got {values!r}. For one, write [value].")
    axis = tuple(values if is_tracer(values) or not isinstance(values, Array) else np.asarray(values))
    if any(is_tracer(x) for x in axis):
        raise TypeError(f"grid[{name!r}] is traced, but tables need its values; let the trial close over it.")
    if not axis:
        raise ValueError(f"grid[{name!r}] is empty; give it at least one value.")
    return tuple(np.asarray(x)[()] if _is_jax_number(x) else x for x in axis)


def _is_jax_number(x: object) -> bool:
    return isinstance(x, Array) and x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.number)


def cells(grid: Grid) -> list[Cell]:
    """With the last axis changing fastest."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def all_floats(values: Iterable[Any]) -> bool:
    return all(isinstance(x, float | np.floating) for x in values)


def as_column(values: tuple[Any, ...]) -> np.ndarray:
    """An array of numbers, booleans or text if the values are of one such kind, and of objects otherwise."""
    flags = [isinstance(x, bool | np.bool_) for x in values]
    numeric = all(isinstance(x, numbers.Real) for x in values) and not any(flags)
    if numeric or all(flags) or all(isinstance(x, str) for x in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def as_text(value: Any) -> str:
    """A value on one line of a table. A function goes by its name."""
    if isinstance(value, float):
        return repr(float(f"{value:.12g}"))
    return getattr(value, "__name__", None) or " ".join(str(value).split())


def describe(cell: Cell) -> str:
    return ", ".join(f"{name}={as_text(value)}" for name, value in cell.items())
