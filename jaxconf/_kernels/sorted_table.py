"""Searching a sorted table. Every method that does so calls this.

`jnp.searchsorted` halves the table, with a pass over all the queries for each halving. But comparing a query
with a short row of neighbouring entries takes little more time than reading one of them. So the table is cut
into rows, and the same search finds the right row among the rows' last entries. On a CPU that is about four
times as fast, and it has no loop.

Nothing is below, or at most, a NaN. A table may end in NaNs.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxconf._kernels.blocks import int_sum, reduce_together, size_or_inf
from jaxconf._kernels.loops import bit_length, bounded_while
from jaxconf._kernels.placement import varying_as

Comparison = Callable[[Array, Array], Array]

_ROW = 16  # entries: a cache line of int32
_SHORT_TABLE = 64  # up to this length, each query is compared with every entry
_FEW_QUERIES = 64  # and so it is for this many queries, which compiles sooner


def count_below(table: Array, wanted: Array) -> Array:
    """How many entries of a sorted table are below each wanted value, as int32."""
    return _count(table, wanted, [jnp.less])[0]


def count_at_most(table: Array, wanted: Array) -> Array:
    """How many entries of a sorted table are at most each wanted value, as int32."""
    return _count(table, wanted, [jnp.less_equal])[0]


def count_below_and_at_most(table: Array, wanted: Array) -> tuple[Array, Array]:
    """Both counts, in the same passes."""
    below, at_most = _count(table, wanted, [jnp.less, jnp.less_equal])
    return below, at_most


def count_in_stretch(table: Array, start: Array, stop: Array, wanted: Array, passes: Comparison) -> Array:
    """How many entries of the sorted stretch `table[start:stop]` pass against each wanted value.

    `passes` is `jnp.less` or `jnp.less_equal`. The ends are scalars, or have the shape of `wanted`. A stretch
    may start anywhere, so it cannot be cut into rows beforehand, and this search halves.
    """
    size = stop - start
    table = jnp.pad(table, (0, 1))  # an empty table cannot be indexed

    def halve(search: tuple[Array, Array]) -> tuple[Array, Array]:
        count, step = search
        trial = count + step
        entry = table.at[start + trial - 1].get(mode="clip", wrap_negative_indices=False)
        return jnp.where((trial <= size) & passes(entry, wanted), trial, count), step // 2

    # The largest power of two that fits in the longest stretch, or 0 if they are all empty.
    first_step = lax.shift_right_logical(jnp.int32(2**30), lax.clz(size.max(initial=0)) - 1)
    search = varying_as((jnp.zeros_like(wanted, jnp.int32), first_step), table, size)
    return bounded_while(lambda search: search[1] > 0, halve, search, bit_length(table.size))[0]


def needs_sorting(table: Array, wanted: Array) -> bool:
    """False where a search compares every pair, so that the table may be in any order."""
    return size_or_inf(table.size) > _SHORT_TABLE and size_or_inf(wanted.size) > _FEW_QUERIES


def _count(table: Array, wanted: Array, comparisons: Sequence[Comparison]) -> list[Array]:
    """For each comparison, how many entries pass it against each wanted value.

    A `vmap` over the queries alone makes one search. Taken one by one, each would read the whole table.
    """
    one_table = partial(_count_in_one_table, comparisons)
    search = custom_vmap(one_table)

    @search.def_vmap
    def rule(_: int, batched: list[bool], table: Array, wanted: Array) -> tuple[list[Array], list[bool]]:
        if batched[0]:
            counts = jax.vmap(one_table, [0 if flag else None for flag in batched])(table, wanted)
        else:
            counts = search(table, wanted)
        return counts, [True for _ in counts]

    return search(*lax.stop_gradient((table, wanted)))


def _count_in_one_table(comparisons: Sequence[Comparison], table: Array, wanted: Array) -> list[Array]:
    if size_or_inf(wanted.size) <= _FEW_QUERIES:
        entries, queries = jnp.broadcast_arrays(table, wanted[..., None])
        return _sums([passes(entries, queries) for passes in comparisons], axis=-1)
    # XLA vectorises these loops well only if the queries have one axis.
    return [count.reshape(wanted.shape) for count in _descend(table, wanted.ravel(), comparisons)]


def _descend(table: Array, queries: Array, comparisons: Sequence[Comparison]) -> list[Array]:
    if jax.export.is_symbolic_dim(table.size):  # the number of levels is not known
        size = jnp.asarray(table.size, jnp.int32)
        return [count_in_stretch(table, jnp.int32(0), size, queries, passes) for passes in comparisons]
    if len(table) <= _SHORT_TABLE:
        return _sums([passes(table[:, None], queries[None]) for passes in comparisons], axis=0)

    last = jnp.nan if jnp.issubdtype(table.dtype, jnp.floating) else jnp.iinfo(table.dtype).max
    padded = jnp.pad(table, (0, -len(table) % _ROW), constant_values=jnp.array(last, table.dtype))
    rows = padded.reshape(-1, _ROW)
    whole_rows = _descend(rows[:-1, -1], queries, comparisons)  # how many rows pass from end to end
    flags = []
    for passes, row in zip(comparisons, whole_rows, strict=True):
        entries = rows.at[row].get(mode="promise_in_bounds", wrap_negative_indices=False)
        flags.append(passes(entries, queries[:, None]))
    in_next_row = _sums(flags, axis=-1)
    # A query that is the largest integer would count the padding too.
    return [
        jnp.minimum(row * _ROW + rest, len(table)) for row, rest in zip(whole_rows, in_next_row, strict=True)
    ]


def _sums(flags: list[Array], axis: int) -> list[Array]:
    """How many of each array's flags are raised, from one pass."""
    if len(flags) == 1:
        return [int_sum(flags[0], (axis,))]
    return list(reduce_together(*((lax.add, 0, x.astype(jnp.int32)) for x in flags), axes=(axis,)))
