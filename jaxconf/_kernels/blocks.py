"""Loops and sums arranged so that XLA's CPU backend stays in cache and vectorises."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

_LAUNCH = 2**24  # elements in a block on an accelerator: 64 MiB for each float32 temporary
_ENTRYWISE = 2**18  # elements in a block of `entrywise` on CPU


def size_or_inf(size: int) -> float:
    """`size`, or infinity where `jax.export` has left it symbolic, for choosing between paths."""
    return math.inf if jax.export.is_symbolic_dim(size) else size


class BlockSize(int):
    """The number of items in a block on CPU. It also tells `map_blocks` the number on other devices."""

    elsewhere: int


def cached_count(item_elements: int, cached_elements: int = 2**16) -> int:
    """How many items of this size fit in a budget of elements, by default a CPU's cache. At least one."""
    return int(max(1, cached_elements // max(1, size_or_inf(item_elements))))


def block_size(item_elements: int, cached_elements: int = 2**16) -> BlockSize:
    """How many items to work on at once: a cache's worth on CPU, and a bounded launch elsewhere."""
    size = BlockSize(cached_count(item_elements, cached_elements))
    size.elsewhere = cached_count(item_elements, _LAUNCH)
    return size


def map_entries(fn: Callable[[Array], Any], x: Array) -> Any:
    """Apply a function of one scalar to every entry of `x`, whose axes lead each result."""
    if x.ndim == 0:
        return fn(x)
    return jax.tree.map(lambda y: y.reshape(x.shape + y.shape[1:]), jax.vmap(fn)(x.ravel()))


def map_blocks(fn: Callable[[Any], Any], xs: Any, limit: int) -> Any:
    """`fn(xs)` for a function that treats rows alike, computed on at most `limit` rows at a time.

    A limit from `block_size` follows the platform that the program runs on; a plain integer holds on all.
    Where rows are left over, `lax.map(batch_size=)` would copy the input and compile `fn` a second time.
    """
    leaves = jax.tree.leaves(xs)
    n = leaves[0].shape[0]
    # A loop cannot walk an axis of symbolic length, or one that an Explicit mesh has split.
    if jax.export.is_symbolic_dim(n) or any(any(jax.typeof(x).sharding.spec[:1]) for x in leaves):
        return fn(xs)
    if n <= limit or not isinstance(limit, BlockSize):
        return _walk(fn, limit, xs)
    return lax.platform_dependent(
        xs, cpu=partial(_walk, fn, limit), default=partial(_walk, fn, limit.elsewhere)
    )


def _even_size(n: int, limit: int) -> int:
    """The rows in a block, with few or none left over. XLA may not vectorise two threads' unequal shares."""
    sizes = range(limit - limit % 2, limit // 2, -2) or [1]
    return min(sizes, key=lambda size: -n % size)


def _walk(fn: Callable[[Any], Any], limit: int, xs: Any) -> Any:
    n = jax.tree.leaves(xs)[0].shape[0]
    if n <= limit:
        return fn(xs)
    size = _even_size(n, limit)

    def block(start: Array) -> Any:
        return fn(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), xs))

    def join(blocks: Array) -> Array:
        rows = lax.collapse(blocks, 0, 2)
        # A last block that would overrun is moved back, so it repeats some rows.
        return jnp.concatenate([rows[: n - n % size], rows[len(rows) - n % size :]]) if n % size else rows

    return jax.tree.map(join, lax.map(block, jnp.arange(0, n, size)))


def map_rows(fn: Callable[..., Any], batched: Sequence[Any], args: Sequence[Any], limit: int) -> Any:
    """`fn` mapped over the arguments that a `custom_vmap` rule finds `batched`, `limit` rows at a time."""

    def one(row: dict[int, Any]) -> Any:
        return fn(*(row.get(i, arg) for i, arg in enumerate(args)))

    rows = {i: arg for i, arg in enumerate(args) if any(jax.tree.leaves(batched[i]))}
    return map_blocks(jax.vmap(one), rows, limit)


def vmap_in_blocks(fn: Callable[..., Any], elements: int, cpu_only: bool = False) -> Callable[..., Any]:
    """`fn`, with a `vmap` rule under which a block of rows finishes before the next starts.

    Code that is `cpu_only` is not traced a second time for an accelerator's larger blocks.
    """
    wrapped = custom_vmap(fn)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        def whole(*args: Any) -> Any:
            limit = block_size(elements)
            return map_rows(fn, batched, args, int(limit) if cpu_only else limit)

        out = vmap_in_blocks(whole, elements * size, cpu_only)(*args)
        return out, jax.tree.map(lambda _: True, out)

    return wrapped


def entrywise(fn: Callable[..., Array]) -> Callable[..., Array]:
    """`fn(shared, *xs)`, which treats alike the entries of some arrays that have one rank and broadcast.

    A `vmap` over the `xs` alone makes one call. A `vmap` over `shared` goes in blocks: temporaries for the
    whole batch would be fresh memory, whose pages cost a CPU a third of the time.
    """
    wrapped = custom_vmap(fn)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], shared: Any, *xs: Array | None) -> tuple[Array, bool]:
        if not any(jax.tree.leaves(batched[0])):
            aligned = jax.tree.map(lambda x, has_batch: x if has_batch else x[None], xs, tuple(batched[1:]))
            return wrapped(shared, *aligned), True
        leaves, structure = jax.tree.flatten((shared, *xs))
        has_batch = jax.tree.leaves(batched)
        elements = sum(math.prod(x.shape[flag:]) for x, flag in zip(leaves, has_batch, strict=True))

        def of_leaves(*leaves: Array) -> Array:
            return fn(*structure.unflatten(leaves))

        return map_rows(of_leaves, has_batch, leaves, block_size(elements, _ENTRYWISE)), True

    return wrapped


def reduce_together(*terms: tuple[Callable[[Array, Array], Array], Any, Array], axes: Any = (-1,)) -> Any:
    """Several `(operation, identity, integer array)` reductions in one pass.

    XLA's CPU backend fuses a reduction of several operands with the code that produces them and
    vectorises the loop. A reduction of one operand goes through memory and is up to ten times slower;
    so does one whose other results go unused.
    """
    operations, identities, arrays = zip(*terms, strict=True)
    starts = tuple(np.array(identity, x.dtype) for identity, x in zip(identities, arrays, strict=True))
    # Without the barrier, XLA would reduce a constant, such as a mask of ones, in its slow interpreter while
    # it compiles: ten seconds for a million entries.
    return lax.reduce(
        arrays,
        lax.optimization_barrier(starts),
        lambda a, b: tuple(op(x, y) for op, x, y in zip(operations, a, b, strict=True)),
        tuple(axis % arrays[0].ndim for axis in axes),
    )


def int_sum(x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    """The int32 sum of booleans or integers. Adding a sum of zeros to it selects the fused loop."""
    x = x.astype(jnp.int32)
    total, zero = reduce_together((lax.add, 0, x), (lax.add, 0, jnp.zeros_like(x)), axes=axes)
    return total + zero
