"""Real targets that lie between two floats of JAX's.

With x64 off JAX rounds 0.7 to 0.699999988, and an interval that ends there misses the real target. The floats
on either side of a number stand in for it exactly: a float32 interval holds the number if it holds both.
"""

import typing
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert
from jaxconf._kernels.arithmetic import widest


def is_exact(x: Array) -> bool:
    """Whether JAX computes in the dtype of `x`, and so rounds nothing on the way in."""
    return x.dtype == convert.float_dtype(x)


def bracket(x: Array) -> tuple[Array, Array]:
    """The nearest floats of JAX's at or below `x`, and at or above it."""
    dtype = convert.float_dtype(x)
    if is_exact(x):
        exact = convert.cast(x, dtype)
        return exact, exact

    # Host data is rounded by NumPy, since JAX would round it on the way in.
    xp: ModuleType = jnp
    if not isinstance(x, Array):
        xp = np
        x = x.astype(float)
    with np.errstate(over="ignore"):
        nearest = x.astype(dtype)
        widened = nearest.astype(x.dtype)
        below = xp.where(widened > x, xp.nextafter(nearest, dtype.type(-np.inf)), nearest)
        above = xp.where(widened < x, xp.nextafter(nearest, dtype.type(np.inf)), nearest)

    # Arithmetic reads a denormal number as zero, so the step from zero goes past them.
    smallest_normal = jnp.finfo(dtype).tiny
    is_denormal = (x != 0) & (abs(nearest) < smallest_normal)
    below = xp.where(is_denormal, -smallest_normal * (x < 0), below)
    above = xp.where(is_denormal, smallest_normal * (x > 0), above)
    return typing.cast(Array, below), typing.cast(Array, above)


def at_most(a: Array, b: Array) -> Array:
    """`a <= b` for the numbers as they were passed, in the shape that they broadcast to."""
    if isinstance(a, Array) or isinstance(b, Array):
        _, a_above = bracket(a)
        b_below, _ = bracket(b)
        return _at_most(a_above, b_below)
    return a <= b


@jax.jit
def _at_most(a: Array, b: Array) -> Array:
    return jnp.less_equal(*jnp.broadcast_arrays(a, b))


@jax.jit
def _excess(a: Array, b: Array) -> Array:
    a, b = jnp.broadcast_arrays(a, b)
    return jnp.where(a <= b, 0, a - b)


def excess(a: Array, b: Array) -> Array:
    """`max(a - b, 0)` in float32 or wider. Host arrays are subtracted before they are rounded."""
    dtype = widest(convert.float_dtype(a), convert.float_dtype(b), jnp.float32)
    if isinstance(a, Array) or isinstance(b, Array):
        _, a_above = bracket(a)
        b_below, _ = bracket(b)
        return _excess(a_above.astype(dtype), b_below.astype(dtype))
    with np.errstate(invalid="ignore"):
        difference = np.where(a <= b, 0, a.astype(float) - b.astype(float))
    return convert.cast(typing.cast(Array, difference), dtype)
