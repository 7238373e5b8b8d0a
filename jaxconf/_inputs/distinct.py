"""Numbering the distinct values of a column on the host, for results that keep their names."""

import numpy as np

from jaxconf._inputs import convert


def number_distinct(
    x: object, name: str, n: int, counted: np.ndarray | None = None
) -> tuple[list, np.ndarray]:
    """The sorted distinct values among the n that count, and the position of each of those among them."""
    convert.refuse_other_containers(x, name)
    cells = np.asarray(x, dtype=object)
    if cells.shape not in ((n,), (n, 1)):  # or a frame's one column
        raise ValueError(f"{name} must have shape ({n},), one per example, got shape {cells.shape}.")
    cells = cells.ravel() if counted is None else cells.ravel()[counted]
    distinct = set(cells)
    if any(convert.is_null(cell) or cell != cell for cell in distinct):
        raise ValueError(f"{name} contains missing values; give them a name, or leave those examples out.")
    try:
        names = sorted(distinct)
    except TypeError:
        raise TypeError(f"{name} must be all text or all numbers; convert it with astype(str).") from None
    places = {value: place for place, value in enumerate(names)}
    return names, np.array([places[cell] for cell in cells], np.int32)
