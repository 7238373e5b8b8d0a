"""The arithmetic of a band `[lower - q * a, upper + q * b]`, and of its score.

Each formula is written for the upper end. The lower end is the upper end of the negated problem.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._kernels.arithmetic import at_least_float32

Scales = tuple[Array | None, Array | None]  # of the lower side and the upper one


class Interval(NamedTuple):
    """Closed intervals. Ends may be infinite, and `lower > upper` means empty."""

    lower: Array
    upper: Array


jax.export.register_namedtuple_serialization(Interval, serialized_name="jaxconf.regression.Interval")


@jax.jit
def interval(lower: Array, upper: Array) -> Interval:
    """The interval, or the whole line where an end is NaN."""
    bad = jnp.isnan(lower) | jnp.isnan(upper)
    return Interval(jnp.where(bad, -jnp.inf, lower), jnp.where(bad, jnp.inf, upper))


@jax.jit
def widen(lower: Array, upper: Array, q: tuple[Array, Array], scales: Scales) -> Interval:
    """The band with each side moved out by its own threshold."""
    lower = -upper_bound(-lower, q[0], scales[0])
    upper = upper_bound(upper, q[1], scales[1])
    return interval(*jnp.broadcast_arrays(lower, upper))


@jax.numpy_dtype_promotion("standard")
def upper_bound(pred: Array, q: Array, scale: Array | None = None) -> Array:
    """`pred + q * scale`, raised so that it holds every real `y` whose rounded residual is at most `q`.

    Every bound that comes from a residual is computed here. The caller's `(y - pred) / scale` may have
    rounded its operands first, as JAX does to float64 ones, or only its result, as NumPy does.
    """
    pred = at_least_float32(pred)
    coarsest = max(jnp.finfo(pred.dtype), jnp.finfo(q.dtype), key=lambda info: float(info.eps))
    eps = float(coarsest.eps)
    pred, margin = jnp.broadcast_arrays(pred, _margin(q, scale))

    # The subtraction rounded the residual. A scale is itself rounded, divides it and multiplies it back.
    roundings = 1 if scale is None else 4
    end = pred + _raised(margin, roundings * eps * abs(margin))

    # Half a unit in the last place is for that sum, and half for the target or the prediction. One quarter
    # more keeps the step whole where it passes a power of two.
    step = 1.25 * eps * _leading_bit(jnp.maximum(abs(pred), abs(end)))
    # A number below `tiny` is read as zero, be it an operand, their difference or the quotient.
    underflow = 2 * float(coarsest.tiny)
    if scale is not None:
        underflow *= 1 + jnp.broadcast_to(at_least_float32(scale), end.shape)
    return _raised(end, jnp.maximum(step, underflow))


def _raised(x: Array, step: Array) -> Array:
    """`x + step` with the derivative of `x`. The step is kept finite, so that `-inf` stays `-inf`."""
    return x + lax.stop_gradient(jnp.minimum(step, jnp.finfo(x.dtype).max))


def _leading_bit(x: Array) -> Array:
    """The largest power of two that is at most `x`."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{info.bits}")
    return lax.bitcast_convert_type(bits & -(1 << info.nmant), x.dtype)


def _margin(q: Array, scale: Array | None) -> Array:
    """`q * scale`, in float32 or wider."""
    if scale is None:
        return at_least_float32(q)
    q, scale = jnp.broadcast_arrays(at_least_float32(q), at_least_float32(scale))
    # copysign changes no value. It stops the compiler from fusing this product with the next sum in some
    # programs and not in others, which would round them differently. The zeros carry a sharding.
    return jnp.copysign(q * scale, q + jnp.zeros_like(scale))


@jax.jit
def tail_scores(lower: Array, upper: Array, y: tuple[Array, Array], scales: Scales) -> tuple[Array, Array]:
    """How far each side must move to hold `y`, which is the `bracket` of the targets."""
    lower, upper, below, above = jnp.broadcast_arrays(lower, upper, *y)
    return _excess(-lower, -below, scales[0]), _excess(upper, above, scales[1])


@jax.jit
def band_score(lower: Array, upper: Array, y: tuple[Array, Array], scales: Scales) -> Array:
    return jnp.maximum(*tail_scores(lower, upper, y, scales))


@jax.numpy_dtype_promotion("standard")
def _excess(end: Array, y: Array, scale: Array | None) -> Array:
    """`(y - end) / scale`, raised by units in the last place until `end + score * scale` gets to `y`.

    So that plain sum covers ties too, for a threshold that is used outside the library.
    """
    end, y = jnp.broadcast_arrays(at_least_float32(end), at_least_float32(y))
    score = y - end
    if scale is not None:
        score = jnp.divide(*jnp.broadcast_arrays(score, at_least_float32(scale)))
    end, y, plain = jnp.broadcast_arrays(end, y, lax.stop_gradient(score))
    raised = plain
    for _ in range(1 if scale is None else 4):
        falls_short = end + _margin(raised, scale) < y
        raised = jnp.where(falls_short, jnp.nextafter(raised, jnp.inf), raised)
    return score + jnp.where(jnp.isfinite(plain), raised - plain, 0)
