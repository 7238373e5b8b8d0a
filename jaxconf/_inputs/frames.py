"""Joining data frames and taking their rows, for plain Python that should get them as frames.

A frame's library is imported only when the caller has passed one of its frames.
"""

from typing import Any

import numpy as np

Frame = Any  # of pandas, polars or pyarrow, whose types cannot be named without importing them


def library_of(x: object) -> str | None:
    """The name of a data frame's library, or None for anything else."""
    for kind in type(x).__mro__:
        library = kind.__module__.partition(".")[0]
        if (library, kind.__name__) in (
            ("pandas", "DataFrame"),
            ("polars", "DataFrame"),
            ("pyarrow", "Table"),
        ):
            return library
    return None


def take_rows(x: Frame | np.ndarray, rows: np.ndarray) -> Frame | np.ndarray:
    """The rows at these positions."""
    if library_of(x) in ("pandas", "pyarrow"):
        return x.take(rows)
    return x[rows]


def joined(first: Frame, second: Frame) -> Frame:
    """The rows of two frames of one library, which have the same columns."""
    if library_of(first) == "pandas":
        return _joined_in_pandas(first, second)
    if library_of(first) == "polars":
        import polars

        return polars.concat([first, second], how="vertical_relaxed")
    import pyarrow

    return pyarrow.concat_tables([first, second], promote_options="permissive")


def _joined_in_pandas(first: Frame, second: Frame) -> Frame:
    import pandas

    both: Frame = pandas.concat([first, second])
    # pandas makes a categorical column a plain one if the two frames list different categories.
    for place, dtype in enumerate(first.dtypes):
        if isinstance(dtype, pandas.CategoricalDtype) and both.dtypes.iloc[place] != dtype:
            column = both.iloc[:, place]
            categories = dtype.categories.append(pandas.Index(column.dropna())).unique()
            both.isetitem(place, pandas.Categorical(column, categories, dtype.ordered))
    return both
