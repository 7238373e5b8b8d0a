"""Division and sums whose rounding is known, where XLA's own would move a rank."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxconf._kernels.tracing import is_tracer


def at_least_float32(x: Array) -> Array:
    """`x`, in float32 if it is narrower, with the values that it would have outside `jit`.

    XLA computes 16-bit arrays in float32, and skips the rounding if the next step widens them again. A score
    would then miss a threshold with which it ties. XLA may not skip `reduce_precision`, which has a gradient.
    """
    if x.dtype.itemsize >= 4:
        return x
    wide = x.astype(jnp.float32)
    if not (is_tracer(x) and jnp.issubdtype(x.dtype, jnp.floating)):
        return wide
    # With its own number of exponent bits, float16 would lose its denormal numbers, which start at 6e-5.
    return lax.reduce_precision(wide, jnp.finfo(jnp.float32).nexp, jnp.finfo(x.dtype).nmant)


@jax.numpy_dtype_promotion("standard")
def widest(*dtypes: DTypeLike) -> jnp.dtype:
    """The dtype that these promote to, even where the caller has asked for strict promotion."""
    return functools.reduce(jnp.promote_types, dtypes[1:], jnp.dtype(dtypes[0]))


def wide_enough(*dtypes: jnp.dtype) -> jnp.dtype:
    """The widest of these floating dtypes and float32."""
    return max(jnp.dtype(jnp.float32), *dtypes, key=lambda dtype: dtype.itemsize)


def append_axes(x: Array, ndim: int) -> Array:
    """`x` with `ndim` trailing axes of length 1, so that its own axes lead a result."""
    return x.reshape(x.shape + (1,) * ndim)


def take_labels(x: Array, labels: Array) -> Array:
    """Each row's entry at its label, for labels in the shape of the axes just before the last."""
    index = jnp.broadcast_to(labels[..., None], (*x.shape[:-1], 1))
    if any(jax.typeof(x).sharding.spec) or any(jax.typeof(index).sharding.spec):
        # An Explicit mesh refuses a gather unless both sides are split alike.
        # So does `where`, unless it has a scalar to broadcast.
        chosen = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) == index
        return jnp.where(chosen, x, jnp.zeros((), x.dtype)).sum(axis=-1, dtype=x.dtype)
    return jnp.take_along_axis(x, index, axis=-1, mode="clip")[..., 0]


def ratio(count: ArrayLike, total: ArrayLike, dtype: DTypeLike = float) -> Array:
    """The correctly rounded `count / total` of integers in 0..2**31 - 1; NaN for a total of 0.

    XLA multiplies by a reciprocal instead, which makes 9/10 exceed 0.9. This is long division.
    """
    info = jnp.finfo(jnp.result_type(dtype))
    word = f"int{info.bits}"
    count, total = jnp.broadcast_arrays(jnp.asarray(count, jnp.uint32), jnp.asarray(total, jnp.uint32))
    top, divisor = count << (lax.clz(count) - 1), total << (lax.clz(total) - 1)
    small = top < divisor
    exponent = lax.clz(total).astype(word) - lax.clz(count).astype(word) - small.astype(word)

    def digit(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        mantissa, rest = state
        fits = rest >= divisor
        return 2 * mantissa + fits.astype(word), jnp.where(fits, rest - divisor, rest) << 1

    start = jnp.zeros_like(exponent), jnp.where(small, top << 1, top)
    mantissa, rest = lax.fori_loop(0, info.nmant + 1, digit, start)
    mantissa += ((rest > divisor) | ((rest == divisor) & (mantissa % 2 == 1))).astype(word)
    quotient = lax.bitcast_convert_type(((exponent - info.minexp) << info.nmant) + mantissa, info.dtype)
    return jnp.where(total == 0, jnp.nan, jnp.where(count == 0, 0, quotient))


def add_exactly_then_round(add_up: Callable[..., Array], x: Array) -> Array:
    """`add_up(x, axis=0)`, a sum or a running sum, good to about one rounding in whatever order XLA adds.

    Each term is split on a grid so coarse that the large parts add exactly; the small parts barely matter.
    """
    _, exponent = jnp.frexp(jnp.abs(x).sum(axis=0, keepdims=True))
    info = jnp.finfo(x.dtype)
    grid = jnp.ldexp(jnp.ones((), x.dtype), jnp.maximum(exponent - info.nmant, info.minexp))
    coarse = jnp.round(x / grid) * grid
    return add_up(coarse, axis=0) + add_up(x - coarse, axis=0)
