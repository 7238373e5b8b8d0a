"""Sorting and accumulating along the rows of a matrix, which XLA's CPU backend does not vectorise."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxconf._kernels.blocks import cached_count, map_blocks, size_or_inf
from jaxconf._kernels.placement import varying_as

Pair = tuple[Array, Array]
Arrays = tuple[Array, ...]

_NETWORK = 12_000  # entries that go through the network together. XLA would split many more between threads
_CUMULATIVE: dict[object, Callable[..., Array]] = {lax.add: lax.cumsum, lax.max: lax.cummax}


def running(operation: Callable[[Array, Array], Array], x: Array) -> Array:
    """The running sum or maximum of each row. On CPU a loop is five times faster than `cumsum`."""

    def loop(x: Array) -> Array:
        first = jnp.zeros_like(x[:, 0]) if operation is lax.add else x[:, 0]
        return lax.scan(lambda a, b: (total := operation(a, b), total), first, x.T)[1].T

    return lax.platform_dependent(x, cpu=loop, default=partial(_CUMULATIVE[operation], axis=1))


def take(x: Array, places: Array) -> Array:
    """`x[i, places[i, j]]`."""
    return jnp.take_along_axis(x, places, axis=1, mode="promise_in_bounds", wrap_negative_indices=False)


@custom_vmap
def sort_keys(keys: Array) -> Array:
    """A vector of integers, sorted. Under `vmap` a CPU uses the network, which is twice as fast."""
    return lax.sort(keys, is_stable=False)


@sort_keys.def_vmap
def _sort_rows(num_rows: int, batched: list[bool], keys: Array) -> tuple[Array, bool]:
    by_xla = partial(lax.sort, is_stable=False)
    size = keys.shape[1]
    if size_or_inf(size) > _NETWORK or jax.export.is_symbolic_dim(num_rows):
        return by_xla(keys), True
    by_network = partial(map_blocks, _sort_by_network, limit=cached_count(size, _NETWORK))
    return lax.platform_dependent(keys, cpu=by_network, default=by_xla), True


def argsort(keys: Array) -> Pair:
    """A stable argsort of each row of integers, and its inverse."""
    order = lax.platform_dependent(keys, cpu=_on_cpu, default=_by_xla)
    row, place = (lax.broadcasted_iota(jnp.int32, keys.shape, axis) for axis in (0, 1))
    return order, place.at[row, order].set(place, mode="promise_in_bounds", wrap_negative_indices=False)


def _by_xla(keys: Array) -> Array:
    return varying_as(jnp.argsort(keys, axis=1, dtype=jnp.int32), keys)


@custom_vmap
def _on_cpu(keys: Array) -> Array:
    n, size = keys.shape
    if size > _NETWORK or jax.export.is_symbolic_dim(n):
        return _by_digits(keys)
    return map_blocks(_argsort_by_network, keys, cached_count(size, _NETWORK))


@_on_cpu.def_vmap
def _as_more_rows(size: int, batched: list[bool], keys: Array) -> tuple[Array, bool]:
    return _on_cpu(lax.collapse(keys, 0, 2)).reshape(keys.shape), True


def _by_digits(keys: Array) -> Array:
    """An argsort from sorts of one operand: a part of each key, lowest first, with the place beside it."""
    width, bits = 8 * keys.dtype.itemsize, (keys.shape[1] - 1).bit_length()
    codes = (keys ^ jnp.iinfo(keys.dtype).min).view(f"uint{width}")
    order = place = lax.broadcasted_iota(jnp.int32, keys.shape, 1)
    for shift in range(0, width, width - bits):
        packed = (take(codes, order) >> shift << bits) | place.astype(codes.dtype)
        order = take(order, (lax.sort(packed, is_stable=False) % 2**bits).astype(jnp.int32))
    return order


def _sort_by_network(keys: Array) -> Array:
    return _merge_exchange(lambda first, own, other: (_in_order(first, own[0], other[0]),), keys)[0]


def _argsort_by_network(keys: Array) -> Array:
    def exchange(first: Array, own: Arrays, other: Arrays) -> Arrays:
        key, index = own
        other_key, other_index = other
        swap = first == ((other_key < key) | ((other_key == key) & (other_index < index)))
        return _in_order(first, key, other_key), lax.select(swap, other_index, index)

    # The indices are narrow, because the rounds wait for memory.
    index = jnp.zeros_like(keys, jnp.int16) + jnp.arange(keys.shape[1], dtype=jnp.int16)[None]
    return _merge_exchange(exchange, keys, index)[1].astype(jnp.int32)


def _in_order(first: Array, key: Array, other_key: Array) -> Array:
    return lax.select(first, lax.min(key, other_key), lax.max(key, other_key))


def _merge_exchange(exchange: Callable[[Array, Arrays, Arrays], Arrays], *matrices: Array) -> Arrays:
    """Batcher's sorting network (Knuth's algorithm 5.2.2M) along rows of integers, in vectorised rounds.

    In a round, each place with `place & bit == side` is the first of a pair with the one `distance` after it.
    `exchange(first, own, other)` gives what each place keeps, of its own entries and of its partner's.
    """
    shape = matrices[0].shape
    size = shape[1]
    bits = [1 << i for i in reversed(range((size - 1).bit_length()))]
    rounds = []  # of (distance, bit, side)
    for bit in bits:
        rounds.append((bit, bit, 0))
        rounds.extend((larger - bit, bit, bit) for larger in bits if larger > bit)
    margin = bits[0]
    place = jnp.arange(size, dtype=jnp.int32)[None]

    def between_margins(x: Array) -> Array:
        """Room for `x`, between extreme values that stand in for the places past either end."""
        extremes = np.array([jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max], x.dtype)
        return jnp.zeros_like(x[:, :1]) + np.repeat(extremes, [margin, size + margin])[None]

    def moved(x: Array, distance: Array | int) -> Array:
        return lax.dynamic_slice_in_dim(x, margin + distance, size, 1, allow_negative_indices=False)

    def one_round(state: tuple[Arrays, Arrays], setting: Array) -> tuple[tuple[Arrays, Arrays], None]:
        # A round's result is written back by the next one. Fused with that update, it would not vectorise.
        rooms = tuple(lax.dynamic_update_slice_in_dim(x, y, margin, 1) for x, y in zip(*state, strict=True))
        distance, bit, side = setting
        first = jnp.broadcast_to(place & bit == side, shape)
        own = tuple(moved(x, 0) for x in rooms)
        other = tuple(lax.select(first, moved(x, distance), moved(x, -distance)) for x in rooms)
        return (rooms, exchange(first, own, other)), None

    start = tuple(map(between_margins, matrices)), matrices
    (_, result), _ = lax.scan(one_round, start, jnp.array(rounds, jnp.int32))
    return result
