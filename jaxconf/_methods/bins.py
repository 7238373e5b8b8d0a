"""Groups from a real value, such as a prediction or a difficulty, for `group_thresholds`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.values import NUMBER
from jaxconf._kernels.order import count_unmasked, order_statistic
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_below

_MOST_BINS = 2**16  # the product of two smaller numbers fits in uint32


def bin_edges(values: ArrayLike, *, num_bins: int, where: ArrayLike | None = None) -> Array:
    """The edges of bins with equal counts, ties allowing: edge j is the `ceil(j * n / num_bins)`-th smallest.

    Give them to `assign_bins` at calibration and at test time, and its groups to `group_thresholds` or
    `rules.ByGroup` (Boström and Johansson 2020). **Take the edges from training data, or other separate
    data**: coverage within each bin is guaranteed only if they were fixed without the calibration examples.

    Args:
        values: `(n,)` reference values.
        num_bins: The number of bins, up to 65,536; static under `jit`. Ties repeat an edge, which leaves a
            bin that no value can fall in.
        where: `(n,)` mask of the values that count.

    Returns:
        `(num_bins - 1,)` edges that never fall; `-inf` if there are no values. NaN for traced bad input.

    >>> print(jc.bin_edges([1, 1, 1, 1, 1, 1, 2, 3, 4, 5, 5, 5], num_bins=4))
    [1. 1. 4.]
    """
    values, where = arguments.masked_vector(values, "values", where)
    return _bin_edges(values, where, convert.integer(num_bins, "num_bins", 1, _MOST_BINS))


@jax.jit(static_argnames="num_bins")
@on_whole_arrays
def _bin_edges(values: Array, where: Array | None, num_bins: int) -> Array:
    j = jnp.arange(1, num_bins, dtype=jnp.uint32)
    each, rest = jnp.divmod(count_unmasked(values, where).astype(jnp.uint32), num_bins)
    ranks = j * each + (j * rest + num_bins - 1) // num_bins
    return order_statistic(values, ranks.astype(jnp.int32), where, "lexsort")


def assign_bins(values: ArrayLike, edges: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The bin of each value, which is the number of edges below it. Equal values always share a bin.

    The outer bins are unbounded, and a value on an edge goes to the lower bin.

    Args:
        values: Values of any shape, in the dtype of `edges`.
        edges: `(num_bins - 1,)` edges, as from `bin_edges`. Their order does not matter.
        where: Mask of the values that count, in their shape.

    Returns:
        int32 group numbers in 0..num_bins-1. A masked value, or traced bad input, gets -1, which a function
        that takes groups treats as bad input unless it is masked there too.

    >>> print(jc.assign_bins([0, 1, 2, 4, 9], [1, 1, 4]))
    [0 0 2 2 3]
    """
    labelled.same_order(values=values, where=where)
    if len(shapes.of(edges, "edges")) != 1:
        raise ValueError(
            f"edges must be 1-D, as bin_edges gives them, got shape {shapes.of(edges, 'edges')}."
        )
    values, edges = convert.comparable(values=values, edges=edges)
    where = arguments.where(where, values.shape)
    return _assign_bins(NUMBER.check(values, "values", where=where), NUMBER.check(edges, "edges"), where)


@jax.jit
@on_whole_arrays
def _assign_bins(values: Array, edges: Array, where: Array | None) -> Array:
    valid = ~jnp.isnan(values) & ~jnp.isnan(edges).any() & (True if where is None else where)
    return jnp.where(valid, count_below(jnp.sort(edges), values), -1)
