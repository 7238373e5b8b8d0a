"""From the names of classes to their positions on the label axis, and back."""

import math
import numbers
import typing
from collections import Counter
from collections.abc import Mapping, Set

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert, labelled
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_below

ClassName = str | int | float | bool
Classes = tuple[ClassName, ...]

_UNKNOWN = -1  # the position of a value that is masked, or that is traced and not a class
_NAMES_SHOWN = 10


def encode(values: ArrayLike, classes: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The position of each value in `classes`, as int32, for labels or groups that have names.

    The positions depend on `classes` alone, so they stay right when a batch lacks some class. A value that is
    missing or is not a class is an error. Traced, it gives -1, which other functions treat as bad input.

    Args:
        values: Text, numbers or booleans, of any shape: a list, an array, or a pandas or polars column.
        classes: The distinct names, in the order of the model's outputs, such as `model.classes_`.
        where: A mask in the shape of `values`. The entries that it leaves out may hold anything, and give -1.

    >>> print(jc.encode(["dog", "bird", "dog"], ["bird", "cat", "dog"]))
    [2 0 2]
    """
    labelled.same_order(values=values, where=where)
    names = read_classes(classes)
    return jnp.asarray(_positions(values, "values", names, where))


def decode(sets: ArrayLike, classes: ArrayLike) -> list:
    """The names in each prediction set, in the order of `classes`.

    Args:
        sets: `(..., K)` booleans. They must be concrete, so decode after `jit` has returned.
        classes: The K names, in the order of the model's outputs.

    Returns:
        A list of names for each set, nested like the leading axes of `sets`.

    >>> jc.decode([[True, False, True], [False, False, False]], ["bird", "cat", "dog"])
    [['bird', 'dog'], []]
    """
    names = read_classes(classes)
    if convert.traced(sets):
        raise TypeError(
            "sets is traced, and names cannot be. Return the sets from jit, and decode them there."
        )
    labelled.same_places(tuple(map(str, names)), labelled.column_names(sets), "sets", "classes")
    members = np.asarray(convert.mask(sets, "sets"))
    if members.shape[-1:] != (len(names),):
        raise ValueError(
            f"sets must have shape (..., {len(names)}), one entry for each of the classes, got shape "
            f"{members.shape}."
        )
    return _names_in(members, np.array(names, dtype=object))


def _names_in(members: np.ndarray, names: np.ndarray) -> list:
    if members.ndim == 1:
        return names[members].tolist()
    return [_names_in(part, names) for part in members]


def read_classes(classes: object) -> Classes:
    """The names of the classes as a tuple of Python values, which can be hashed and written as JSON."""
    if _is_dictionary_view(classes):
        classes = list(typing.cast(Set, classes))
    if convert.traced(classes):
        raise TypeError("classes is traced. Close over it, or pass it to jit as a static tuple.")
    if isinstance(classes, str | Mapping | Set):
        raise TypeError(
            f"classes must be a list, in the order of the model's outputs, got a {type(classes).__name__}."
        )
    cells = _cells(classes, "classes")
    if cells.ndim != 1 or cells.size == 0:
        raise ValueError(
            f"classes must list one name for each label, as model.classes_ does, got shape {cells.shape}."
        )

    names = tuple(_class_name(cell) for cell in cells)
    if len({isinstance(name, str) for name in names}) > 1:
        raise TypeError(f"classes must be all text or all numbers, got {_listed(names)}.")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(
            f"classes has {repeated[0]!r} more than once. List each class once, in the order of the model's "
            "outputs."
        )
    return names


def _is_dictionary_view(x: object) -> bool:
    """The keys or values of a dictionary have an order, but NumPy does not read them as a sequence."""
    return isinstance(x, type({}.keys()) | type({}.values()))


def _class_name(cell: object) -> ClassName:
    if _is_missing(cell):
        raise ValueError("classes contains a missing value. Drop it, and mask such examples out with where=.")
    if isinstance(cell, str | bytes):
        return _text(cell)
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    if isinstance(cell, numbers.Integral) and not isinstance(cell, np.timedelta64):
        return int(cell)
    if isinstance(cell, float | np.floating) and math.isfinite(cell):
        return float(cell)
    raise TypeError(f"classes must be text, finite numbers or booleans, got {cell!r}. Name them with str().")


def _is_missing(cell: object) -> bool:
    is_nan = isinstance(cell, float | np.floating) and math.isnan(cell)
    return is_nan or convert.is_null(cell)


def _text(cell: str | bytes) -> str:
    """HDF5 files and TensorFlow datasets hold their text as bytes."""
    return cell.decode() if isinstance(cell, bytes) else str(cell)


def class_positions(labels: object, classes: Classes, where: object = None) -> Array:
    """The labels of a calibration that has `classes`, as positions in them.

    Beside text classes, labels that are numbers are positions already. They come back as they are, for the
    caller to check like any others. `where` has the shape of the labels, or of their first axes.
    """
    if not isinstance(classes[0], str):
        return _positions(labels, "labels", classes, where)
    if convert.traced(labels) or isinstance(labels, Array):
        return convert.view(labels, "labels")

    cells = _cells(labels, "labels")
    if cells.dtype == object:
        counted = _counted(where, cells.shape)
        if counted is not None and not convert.traced(counted):
            cells = np.where(counted, cells, _UNKNOWN)
        is_text = any(isinstance(cell, str | bytes) for cell in cells.flat)
    else:
        is_text = cells.dtype.kind in "SUT"
    if is_text:
        return _positions(cells, "labels", classes, where)
    return convert.view(cells, "labels")


def _positions(values: object, name: str, classes: Classes, where: object) -> Array:
    """Each value's position in `classes`, or -1. A concrete value that counts must be a class."""
    if convert.traced(values):
        given = convert.view(values, name)
        return _search_traced(given, name, classes, _counted(where, given.shape))

    cells = _cells(values, name)
    positions = _search_on_host(cells, name, classes)
    counted = _counted(where, cells.shape)
    if counted is not None and convert.traced(counted):
        return jnp.where(counted, positions, _UNKNOWN)

    unknown = positions == _UNKNOWN
    if counted is not None:
        unknown = unknown & np.asarray(counted)
        positions = np.where(counted, positions, _UNKNOWN)
    if unknown.any():
        raise _not_a_class(cells[unknown][:1].tolist()[0], name, classes)
    return typing.cast(Array, positions)


def _cells(x: object, name: str) -> np.ndarray:
    """`x` as a NumPy array of any dtype."""
    convert.refuse_other_containers(x, name)
    if isinstance(x, list | tuple):
        cells = np.array(x, dtype=object)
        # In a list with text, NumPy would spell out the numbers and NaN as text too.
        if any(isinstance(cell, str | bytes) for cell in cells.flat):
            return cells
    return np.asarray(x)


def _counted(where: object, shape: tuple[int, ...]) -> Array | None:
    """`where`, spread over the axes that it lacks."""
    if where is None:
        return None
    mask = convert.mask(where, "where")
    if mask.shape != shape[: mask.ndim]:
        raise ValueError(f"where must have shape {shape}, one entry per example, got shape {mask.shape}.")
    mask = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
    if convert.traced(mask):
        return jnp.broadcast_to(mask, shape)
    return typing.cast(Array, np.broadcast_to(mask, shape))


def _search_on_host(cells: np.ndarray, name: str, classes: Classes) -> np.ndarray:
    keys = classes
    if jnp.issubdtype(cells.dtype, jnp.floating) and not isinstance(classes[0], str):
        keys = _rounded_classes(classes, cells.dtype, name).tolist()
    position_of = {key: position for position, key in enumerate(keys)}

    def look_up(cell: object) -> int:
        if isinstance(cell, str | bytes):
            return position_of.get(_text(cell), _UNKNOWN)
        if isinstance(cell, numbers.Real | np.bool_):
            return position_of.get(typing.cast(float, cell), _UNKNOWN)
        return _UNKNOWN

    if cells.dtype.kind in "biuf":
        # A mask of pixels has millions of labels, but few different ones.
        distinct, inverse = np.unique(cells.ravel(), return_inverse=True)
        positions = np.array([look_up(cell) for cell in distinct.tolist()], np.int32)[inverse]
    else:
        positions = np.array([look_up(cell) for cell in cells.ravel().tolist()], np.int32)
    return positions.reshape(cells.shape)


def _search_traced(values: Array, name: str, classes: Classes, counted: Array | None) -> Array:
    if isinstance(classes[0], str):
        raise TypeError(
            f"{name} is traced, so it holds numbers, but the classes are text. Encode before jit."
        )
    if not convert.is_floating(values):
        whole = all(float(number).is_integer() for number in classes)
        values = values.astype(int if whole else float)
    table = _rounded_classes(classes, values.dtype, name)
    order = np.argsort(table).astype(np.int32)
    return _search_sorted(table[order], order, values, counted)


@jax.jit
@on_whole_arrays
def _search_sorted(table: Array, positions: Array, values: Array, counted: Array | None) -> Array:
    place = jnp.minimum(count_below(table, values), len(table) - 1)
    found = table[place] == values
    if counted is not None:
        found = found & counted
    return jnp.where(found, positions[place], _UNKNOWN)


def _rounded_classes(classes: Classes, dtype: np.dtype, name: str) -> np.ndarray:
    """Numeric classes in the dtype of the values, so that a float32 0.1 is the class 0.1."""
    exact = np.array(classes)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = exact.astype(dtype)
    wrapped = dtype.kind == "i" and (rounded != exact).any()
    if wrapped or len(set(rounded.tolist())) < len(classes):
        raise ValueError(
            f"{name} is {dtype}, which cannot tell the classes {_listed(classes)} apart. Pass the original "
            "values to jaxconf.encode, outside jit."
        )
    return rounded


def _not_a_class(value: object, name: str, classes: Classes) -> ValueError:
    if _is_missing(value):
        return ValueError(
            f"{name} contains missing values; repair those examples, or mask them out with where=."
        )
    if isinstance(value, str | bytes) == isinstance(classes[0], str):
        remedy = "Correct it, or mask those examples out with where=."
    else:
        remedy = "Text never equals a number: convert one side with astype."
    return ValueError(
        f"{name} contains {value!r}, which is not one of the classes {_listed(classes)}. {remedy}"
    )


def _listed(names: Classes) -> str:
    shown = [repr(name) for name in names[:_NAMES_SHOWN]]
    if len(names) > _NAMES_SHOWN:
        shown.append("...")
    return f"[{', '.join(shown)}]"
