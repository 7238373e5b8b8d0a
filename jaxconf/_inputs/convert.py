"""From what users pass to arrays of the right dtype.

Host data stays on the host until a kernel takes it, so an `Array` here may still be a NumPy one. It is always
a private copy: JAX reads its arguments after the call has returned, when the caller may have reused them.
"""

import math
import operator
import typing

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing
from jax import Array
from jax.typing import DTypeLike

from jaxconf._kernels.tracing import is_tracer

MAX_EXAMPLES = 2**31 - 2

if typing.TYPE_CHECKING:
    ArrayLike = jax.typing.ArrayLike | numpy.typing.ArrayLike
else:  # `help` would spell the union out, in a thousand characters for each argument
    ArrayLike = typing.TypeVar("ArrayLike")


def traced(*values: object) -> bool:
    return any(is_tracer(leaf) for leaf in jax.tree.leaves(values))


def is_floating(x: Array) -> bool:
    return x.dtype.kind == "f" or jnp.issubdtype(x.dtype, jnp.floating)


def view(x: object, name: str) -> Array:
    """A real or boolean array, with NaN for missing values. It may share the caller's memory: only look."""
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass its data, and its valid entries as where=.")
    if hasattr(x, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; make it dense with toarray().")
    if isinstance(x, list | tuple) and traced(x):
        x = jnp.asarray(x)
    elif not isinstance(x, Array):
        x = np.asarray(x)
        x = _unboxed(x, name) if x.dtype == object else x
        if x.dtype.kind == "m":
            x = np.where(np.isnat(x), np.nan, x.astype(np.int64))
    values = typing.cast(Array, x)
    if not (getattr(values.dtype, "kind", "?") in "fiub" or jnp.issubdtype(values.dtype, jnp.floating)):
        raise TypeError(
            f"{name} must hold real numbers, got dtype {values.dtype}. Number text labels with "
            "np.unique(labels, return_inverse=True), and subtract an origin from dates."
        )
    return values


def _unboxed(x: np.ndarray, name: str) -> np.ndarray:
    """A frame of mixed or nullable columns, or a column whose cells are vectors."""
    cells = [math.nan if type(cell).__name__ in ("NoneType", "NAType") else cell for cell in x.flat]
    try:
        stacked = np.array(cells)
    except ValueError:
        raise ValueError(
            f"{name} has cells of different lengths. Pad them to one length, and fill the missing ones."
        ) from None
    return stacked.reshape(x.shape + stacked.shape[1:])


def cast(x: Array, dtype: DTypeLike) -> Array:
    """`x` in `dtype`, where the caller can no longer change it."""
    if isinstance(x, Array):
        return x if x.dtype == dtype else x.astype(dtype)
    if x.dtype == dtype and x.flags.owndata and not x.flags.writeable:
        return x  # a copy from an earlier pass through here
    copy = np.array(x, dtype)
    copy.flags.writeable = False
    return typing.cast(Array, copy)


def array(x: object, name: str) -> Array:
    """A real or boolean array in its own dtype, from an array, a number, a list or a data frame.

    Integers too large for JAX's, which `jit` would wrap around, become floats.
    """
    values = view(x, name)
    if values.dtype.kind in "iu" and (narrow := jax.dtypes.canonicalize_dtype(values.dtype)) != values.dtype:
        limits = np.iinfo(narrow)
        if not traced(values) and (values.min(initial=0) < limits.min or values.max(initial=0) > limits.max):
            return cast(values, float)
    return cast(values, values.dtype.type)


def float_dtype(x: Array) -> np.dtype:
    """The floating dtype that JAX gives `x`. Integers take the default one."""
    return jax.dtypes.canonicalize_dtype(x.dtype.type if is_floating(x) else float)


def floats(x: object, name: str) -> Array:
    if isinstance(x, Array) and x.dtype == np.float32:
        return x
    values = view(x, name)
    return cast(values, float_dtype(values))


def time_unit(x: object) -> str | None:
    """For durations, the name of their dtype, such as `timedelta64[s]`."""
    if isinstance(x, Array | float | int) or (not isinstance(x, np.ndarray) and traced(x)):
        return None
    dtype = np.asarray(x).dtype
    return dtype.name if dtype.kind == "m" else None


def same_unit(**values: object) -> None:
    units = {name: unit for name, x in values.items() if (unit := time_unit(x))}
    if len(set(units.values())) > 1:
        found = " and ".join(f"{name} is {unit}" for name, unit in units.items())
        raise TypeError(f"{found}. Put durations in one unit: divide each by np.timedelta64(1, 's').")


def comparable(**values: object) -> tuple[Array, ...]:
    """Scores that will be compared, in one floating dtype. Lists, Python numbers and integers adapt."""
    same_unit(**values)
    arrays = {name: view(x, name) for name, x in values.items()}
    dtypes = {
        name: float_dtype(x)
        for name, x in arrays.items()
        if is_floating(x)
        and type(values[name]) not in (float, list, tuple)
        and not getattr(x, "weak_type", False)
    }
    if len(set(dtypes.values())) > 1:
        found = " and ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(
            f"{found}. Scores rounded differently lose coverage; compute both the same way, in one dtype."
        )
    dtype = next(iter(dtypes.values()), jax.dtypes.canonicalize_dtype(float))
    return tuple(cast(x, dtype) for x in arrays.values())


def mask(x: object, name: str) -> Array:
    values = view(x, name)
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


def option(x: str, name: str, choices: tuple[str, ...]) -> str:
    if x not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {x!r}.")
    return x


def key(x: object) -> Array:
    """One typed key, from a typed or a legacy one."""
    if isinstance(x, Array | np.ndarray) and x.dtype == np.uint32 and x.ndim:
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


def key_from_host(stored: typing.Any) -> typing.Any:
    """The inverse of `key_to_host`. Format 2 holds the key itself."""
    return jax.random.wrap_key_data(stored[0], impl=stored[1]) if isinstance(stored, tuple) else stored


def mesh(x: object) -> jax.sharding.Mesh:
    if not isinstance(x, jax.sharding.Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh from jax.make_mesh, got {type(x).__name__}.")
    return x
