"""From what users pass to arrays of the right dtype.

Host data stays on the host until a kernel takes it, so an `Array` here may still be a NumPy one. It is always
a private copy: JAX reads its arguments after the call has returned, when the caller may have reused them.
"""

import datetime
import math
import numbers
import operator
import sys
import typing
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing
from jax import Array
from jax.typing import DTypeLike

from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.tracing import is_tracer

MAX_EXAMPLES = 2**31 - 2
MAX_ALLOCATED = 2**27  # entries in an array whose size comes from an option, and not from the data

_StoredKey = typing.TypeVar("_StoredKey", Array, None)

if typing.TYPE_CHECKING:
    ArrayLike = jax.typing.ArrayLike | numpy.typing.ArrayLike
else:  # `help` would spell the union out, in a thousand characters for each argument
    ArrayLike = typing.TypeVar("ArrayLike")


def traced(*values: object) -> bool:
    """Whether any array in these pytrees is traced, so that its numbers cannot be seen."""
    return any(is_tracer(leaf) for leaf in jax.tree.leaves(values))


def is_floating(x: Array) -> bool:
    # NumPy's answer is quick, but it does not know bfloat16.
    return x.dtype.kind == "f" or jnp.issubdtype(x.dtype, jnp.floating)


def is_null(cell: object) -> bool:
    """Whether a Python value is None or pandas' NA."""
    return cell is None or type(cell).__name__ == "NAType"


def view(x: object, name: str) -> Array:
    """A real or boolean array, with NaN for missing values. It may share the caller's memory: only look."""
    if isinstance(x, Array):
        values = x
    else:
        refuse_other_containers(x, name)
        is_traced_list = isinstance(x, list | tuple) and traced(x)
        values = jnp.asarray(x) if is_traced_list else typing.cast(Array, _on_host(x, name))

    if not _holds_real_numbers(values):
        raise TypeError(f"{name} must hold real numbers, {_what_it_holds(values)}")
    if is_traced_and_narrow(values):
        return at_least_float32(values).astype(values.dtype)  # which rounds it as it is rounded outside `jit`
    return values


def is_traced_and_narrow(x: object) -> typing.TypeGuard[Array]:
    """Whether `x` is a traced array of 16-bit floats, or narrower ones."""
    return isinstance(x, Array) and is_tracer(x) and is_floating(x) and x.dtype.itemsize < 4


def refuse_other_containers(x: object, name: str) -> None:
    """Raise for a container that NumPy would misread."""
    if _has_masked_array(x):
        raise TypeError(
            f"{name} is or holds a masked array, whose mask would be lost. Pass its data, and its valid "
            "entries as where=."
        )
    if hasattr(type(x), "toarray"):
        raise TypeError(f"{name} is a sparse matrix; make it dense with toarray().")
    if isinstance(x, Mapping):
        raise TypeError(
            f"{name} must be an array, got a dictionary with the keys {list(x)[:10]}. Pass the entry that "
            "you mean, or a list of its values in order."
        )


def _has_masked_array(x: object) -> bool:
    if not isinstance(x, list | tuple):
        return isinstance(x, np.ma.MaskedArray)
    # A long list has few types, and collecting them is much quicker than asking each entry.
    kinds = set(map(type, x))
    if any(issubclass(kind, np.ma.MaskedArray | list | tuple) for kind in kinds):
        return any(_has_masked_array(part) for part in x)
    return False


def _what_it_holds(x: Array) -> str:
    """The rest of the message for an array that does not hold real numbers."""
    kind = getattr(x.dtype, "kind", "?")
    if kind == "M":
        return "got dates. Subtract an origin from them."
    if kind in "SUT":
        return (
            "got text. Number labels or groups with jaxconf.encode(values, classes); for labels, calibrate "
            "and Calibrator also take classes=. Convert numerals with astype(float)."
        )
    return f"got dtype {x.dtype}."


def _holds_real_numbers(x: Array) -> bool:
    kind = getattr(x.dtype, "kind", "?")  # the dtype of a random key has none
    return kind in "fiub" or jnp.issubdtype(x.dtype, jnp.floating)


def _on_host(x: object, name: str) -> np.ndarray:
    values = _stacked(x, name) if isinstance(x, list | tuple) else np.asarray(x)
    if values.dtype == object:
        values = _unboxed(values, name)
    is_duration = values.dtype.kind == "m"
    if is_duration:
        values = np.where(np.isnat(values), np.nan, values.astype(np.int64))
    return values


def _stacked(rows: Sequence[object], name: str) -> np.ndarray:
    try:
        return np.array(rows)
    except ValueError as error:
        raise ValueError(
            f"{name} has rows or cells of different lengths. Pad them to one length, and fill the missing "
            "entries or mask them out with where=."
        ) from error


def _unboxed(x: np.ndarray, name: str) -> np.ndarray:
    """The numbers in an array of objects: a frame of mixed or nullable columns, or a column of vectors."""
    cells = [math.nan if is_null(cell) else cell for cell in x.flat]
    refuse_other_containers(cells, name)
    stacked = _stacked(cells, name)
    if stacked.dtype == object:
        raise TypeError(_not_numbers(stacked, name))
    return stacked.reshape(x.shape + stacked.shape[1:])


def _not_numbers(cells: np.ndarray, name: str) -> str:
    """The message for Python objects that NumPy does not read as numbers."""
    others = (cell for cell in cells.flat if not isinstance(cell, int | float))
    cell = next(others, cells.flat[0])
    kind = type(cell).__name__
    if isinstance(cell, numbers.Number):
        return (
            f"{name} holds {kind} objects, such as {cell!r}, which no array's dtype can hold. Convert them "
            "with np.asarray(x, dtype=float)."
        )
    if isinstance(cell, datetime.date):
        return f"{name} must hold real numbers, got dates. Subtract an origin, and take total_seconds()."
    if hasattr(cell, "predict"):
        return (
            f"{name} must be an array, got a {kind}. Pass what its predict returns, or an attribute such as "
            "threshold."
        )
    return f"{name} must be an array of numbers, got a {kind}."


def cast(x: Array, dtype: DTypeLike) -> Array:
    """`x` in `dtype`, where the caller can no longer change it."""
    if isinstance(x, Array):
        return x if x.dtype == dtype else x.astype(dtype)
    is_earlier_copy = x.flags.owndata and not x.flags.writeable
    if is_earlier_copy and x.dtype == dtype:
        return x
    copy = np.array(x, dtype)
    copy.flags.writeable = False
    return typing.cast(Array, copy)


def array(x: object, name: str) -> Array:
    """A real or boolean array in its own dtype, from an array, a number, a list or a data frame.

    Integers too large for JAX's, which `jit` would wrap around, become floats.
    """
    values = view(x, name)
    if _would_wrap_around(values):
        return cast(values, float)
    return cast(values, values.dtype.type)


def _would_wrap_around(x: Array) -> bool:
    """Whether `x` holds integers that do not fit the dtype that JAX would give it."""
    if x.dtype.kind not in "iu" or traced(x):
        return False
    narrow = jax.dtypes.canonicalize_dtype(x.dtype)
    if narrow == x.dtype:
        return False
    limits = np.iinfo(narrow)
    return bool(x.min(initial=0) < limits.min or x.max(initial=0) > limits.max)


def float_dtype(x: Array) -> np.dtype:
    """The floating dtype that JAX gives `x`. Integers take the default one."""
    return jax.dtypes.canonicalize_dtype(x.dtype.type if is_floating(x) else float)


def floats(x: object, name: str) -> Array:
    """An array in the floating dtype that JAX gives it."""
    if isinstance(x, Array) and x.dtype == np.float32:
        return x
    values = view(x, name)
    return cast(values, float_dtype(values))


def time_unit(x: object) -> str | None:
    """For durations, the name of their dtype, such as `timedelta64[s]`."""
    if isinstance(x, Array | float | int):
        return None
    if not isinstance(x, np.ndarray) and traced(x):
        return None
    dtype = np.asarray(x).dtype
    return dtype.name if dtype.kind == "m" else None


def same_unit(**values: object) -> None:
    """Raise if the durations among these differ in their unit."""
    units = {}
    for name, x in values.items():
        unit = time_unit(x)
        if unit is not None:
            units[name] = unit
    if len(set(units.values())) > 1:
        found = " and ".join(f"{name} is {unit}" for name, unit in units.items())
        raise TypeError(f"{found}. Put durations in one unit: divide each by np.timedelta64(1, 's').")


def comparable(**values: object) -> tuple[Array, ...]:
    """Scores that will be compared, in one floating dtype. Lists, Python numbers and integers adapt."""
    arrays = {name: view(x, name) for name, x in values.items()}
    same_unit(**values)
    dtypes = {name: float_dtype(x) for name, x in arrays.items() if _has_own_precision(values[name], x)}
    if len(set(dtypes.values())) > 1:
        found = " and ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(
            f"{found}. Scores rounded differently lose coverage; compute both the same way, in one dtype."
        )
    default = jax.dtypes.canonicalize_dtype(float)
    dtype = next(iter(dtypes.values()), default)
    return tuple(cast(x, dtype) for x in arrays.values())


def _has_own_precision(given: object, values: Array) -> bool:
    """Whether the user chose the floating dtype of `values`, which were read from `given`."""
    is_python = type(given) in (float, list, tuple)
    is_weak = getattr(values, "weak_type", False)
    return is_floating(values) and not is_python and not is_weak


def mask(x: object, name: str) -> Array:
    """A boolean array."""
    values = view(x, name)
    # An empty list has no dtype of its own, and NumPy makes it float.
    if values.dtype != bool and values.size:
        raise TypeError(
            f"{name} must be boolean, got dtype {values.dtype}; fill any missing values, and convert it "
            "with astype(bool)."
        )
    return cast(values, bool)


def integer(x: object, name: str, least: int, most: int = MAX_EXAMPLES) -> int:
    """A size, which fixes shapes and so cannot be traced."""
    try:
        size = operator.index(typing.cast(int, x))
    except TypeError:
        raise TypeError(f"{name} must be a Python integer (static under jit), got {x!r}.") from None
    if not least <= size <= most:
        raise ValueError(f"{name} must lie in {least:,}..{most:,}, got {size:,}.")
    return size


def length(x: object, name: str, least: int = 1, *, copies: int = 1, given: int = 0) -> int:
    """An option that sets the length of `copies` arrays which the library allocates.

    XLA can abort the process when memory runs out, so a mistyped size is refused before that. Any length up
    to `given`, which is that of the user's own data, is allowed.
    """
    size = integer(x, name, least, most=sys.maxsize)
    if jax.export.is_symbolic_dim(copies):
        copies = 1
    most = max(MAX_ALLOCATED // max(copies, 1), given)
    if size > most:
        raise ValueError(
            f"{name} is {size:,}, past the limit of {most:,} for this call: it would allocate more than "
            "2**27 entries. Pass a smaller one."
        )
    return size


def option(x: str, name: str, choices: tuple[str, ...]) -> str:
    if x not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {x!r}.")
    return x


def key(x: object) -> Array:
    """One typed key, from a typed or a legacy one."""
    is_legacy_key = isinstance(x, Array | np.ndarray) and x.dtype == np.uint32 and x.ndim > 0
    if is_legacy_key:
        x = jax.random.wrap_key_data(array(x, "key"))
    if not (isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)):
        raise TypeError(f"key must be a JAX random key such as jax.random.key(0), got {type(x).__name__}.")
    if x.ndim:
        raise ValueError(f"key must be a single key, got shape {x.shape}; use jax.vmap for several.")
    return x


def optional_key(x: object) -> Array | None:
    return None if x is None else key(x)


def key_to_host(key: Array) -> tuple[np.ndarray, str]:
    """A key's numbers and the name of its kind. A pickle of the key itself names private JAX modules."""
    return np.asarray(jax.random.key_data(key)), str(jax.random.key_impl(key))


def key_from_host(stored: tuple[np.ndarray, str] | _StoredKey) -> Array | _StoredKey:
    """The inverse of `key_to_host`. Format 2 holds the key itself, and an object without a key holds None."""
    if not isinstance(stored, tuple):
        return stored
    bits, kind = stored
    return jax.random.wrap_key_data(typing.cast(Array, bits), impl=kind)


def mesh(x: object) -> jax.sharding.Mesh:
    if not isinstance(x, jax.sharding.Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh from jax.make_mesh, got {type(x).__name__}.")
    return x
