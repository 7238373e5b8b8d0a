"""Unions of intervals, the regions of targets whose law has several modes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._inputs import convert, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.counting import from_key, to_key
from jaxconf._kernels.placement import whole_rows
from jaxconf.regression._regions import exportable, in_one_dtype, targets


@exportable
@dataclass(frozen=True, eq=False)
class IntervalUnion:
    """For each example, a union of P closed pieces. They may overlap, and `lower > upper` means empty.

    `size` counts an overlap once.

    Attributes:
        lower: `(..., n, P)` lower ends, which may be infinite.
        upper: `(..., n, P)` upper ends.

    >>> union = jc.regression.IntervalUnion(jnp.array([0.0, 1.0, 5.0]), jnp.array([2.0, 3.0, 6.0]))
    >>> print(union.size(), union.contains([2.5, 4.0]))
    4.0 [ True False]
    """

    lower: Array
    upper: Array

    def contains(self, y: ArrayLike) -> Array:
        """Whether each union holds its target, as that was passed."""
        lower, upper = self._ends()
        return _contains(lower, upper, *targets(y, lower.shape[:-1]))

    def size(self) -> Array:
        """The total length of each union, in which an overlap counts once."""
        return _length(*self._ends())

    def is_empty(self) -> Array:
        """Whether each union holds nothing. One of single points has size 0, but is not empty."""
        return _is_empty(*self._ends())

    def _ends(self) -> tuple[Array, Array]:
        lower, upper = convert.floats(self.lower, "lower"), convert.floats(self.upper, "upper")
        shapes.same(lower=lower, upper=upper)
        return lower, upper


@jax.jit
def _contains(lower: Array, upper: Array, below: Array, above: Array) -> Array:
    lower, upper, below, above = jnp.broadcast_arrays(
        *in_one_dtype(lower, upper, below[..., None], above[..., None])
    )
    return ((lower <= below) & (above <= upper)).any(axis=-1)


@jax.jit
def _is_empty(lower: Array, upper: Array) -> Array:
    return jnp.greater(*in_one_dtype(lower, upper)).all(axis=-1)


@jax.jit
def _length(lower: Array, upper: Array) -> Array:
    """Pairing the i-th lowest ends with each other leaves the union as it is, and nests no piece."""
    lower, upper = (rising(jnp.where(lower <= upper, x, jnp.inf)) for x in in_one_dtype(lower, upper))
    start = jnp.maximum(lower, jnp.concatenate([lower[..., :1], upper[..., :-1]], axis=-1))
    return jnp.where(upper > start, upper - start, 0).sum(axis=-1)


@jax.custom_jvp
def _sort(x: Array) -> Array:
    return from_key(lax.sort(to_key(x), is_stable=False), x.dtype)


_sort.defjvp(lambda primals, tangents: jax.jvp(jnp.sort, primals, tangents))


def rising(x: Array) -> Array:
    """`x` sorted along its last axis. XLA sorts integers several times faster than floats."""
    return _sort(whole_rows(x))


def float_below(x: Array) -> Array:
    """The next lower float. Comparisons read a denormal number as zero, so the step goes past them."""
    x = lax.stop_gradient(x)
    return jnp.minimum(jnp.nextafter(x, -jnp.inf), x - jnp.finfo(x.dtype).tiny)


def union(lower: Array, upper: Array, whole_line: Array) -> IntervalUnion:
    """The union of rising pieces, or the whole line for the examples so flagged.

    Pieces with no float between them are joined, since a float64 target could lie in the crack.
    """
    following = jnp.concatenate([lower[..., 1:], upper[..., -1:]], axis=-1)
    upper = jnp.where(upper == float_below(following), following, upper)
    whole_line = whole_line[..., None]
    return IntervalUnion(jnp.where(whole_line, -jnp.inf, lower), jnp.where(whole_line, jnp.inf, upper))
