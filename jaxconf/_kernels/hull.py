"""The lower convex hull of a path of int32 points that never moves left or down, in exact arithmetic."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._kernels.loops import bit_length, bounded_while


def cross(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, Array]:
    """`a * b - c * d` for non-negative int32, as a signed high word and an unsigned low one."""

    def product(a: Array, b: Array) -> tuple[Array, Array]:
        a, b = a.astype(jnp.uint32), b.astype(jnp.uint32)
        middle = (a >> 16) * (b & 0xFFFF) + (a & 0xFFFF) * (b >> 16) + ((a & 0xFFFF) * (b & 0xFFFF) >> 16)
        return ((a >> 16) * (b >> 16) + (middle >> 16)).astype(jnp.int32), a * b

    (high, low), (other_high, other_low) = product(a, b), product(c, d)
    return high - other_high - (low < other_low).astype(jnp.int32), low - other_low


def lower_corners(x: Array, y: Array) -> Array:
    """A mask of points on the hull that includes both ends and every corner.

    Each round adds the lowest point under every edge (Quickhull). The area in which more can lie then shrinks
    fourfold, and a lattice triangle has at least 1/2. No coordinate may exceed the number of points, m, so
    the area starts below m * m / 2, and there are no more rounds than m has bits.
    """
    size = x.shape[0]
    index = jnp.arange(size, dtype=jnp.int32)

    def split(state: tuple[Array, Array]) -> tuple[Array, Array]:
        corners, _ = state
        left = lax.cummax(jnp.where(corners, index, 0))
        right = lax.cummin(jnp.where(corners, index, size - 1), reverse=True)
        height = cross(y - y[left], x[right] - x[left], y[right] - y[left], x - x[left])
        lowest = height[0] < 0
        for word in height:
            word = jnp.where(lowest, word, word.dtype.type(jnp.iinfo(word.dtype).max))
            lowest &= word == jax.ops.segment_min(word, left, size, indices_are_sorted=True)[left]
        return corners | lowest, lowest.any()

    ends = (index == 0) | (index == size - 1) | (y < 0)  # no y is negative; this adds its sharding
    return bounded_while(lambda state: state[1], split, (ends, ends[0]), bit_length(size))[0]


def tangents(x: Array, y: Array, corners: Array) -> tuple[Array, Array]:
    """For each point a, the rise and run of the least slope from `a - (1, 1)` to a corner at or after a."""
    before = jnp.cumsum(corners, dtype=jnp.int32) - corners.astype(jnp.int32)
    slot = jnp.where(corners, before, x.shape[0])
    corner_x, corner_y = (jnp.zeros_like(v).at[slot].set(v, mode="drop") for v in (x, y))
    edge_x, edge_y = jnp.roll(corner_x, -1) - corner_x, jnp.roll(corner_y, -1) - corner_y

    def slope(b: Array) -> tuple[Array, Array]:
        return corner_y[b] - y + 1, corner_x[b] - x + 1

    def halve(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        b = low + (high - low) // 2
        rise, run = slope(b)
        falls = (low < high) & (cross(edge_y[b], run, rise, edge_x[b])[0] < 0)  # the next edge is flatter
        return jnp.where(falls, b + 1, low), jnp.where(falls, high, b)

    start = before, jnp.broadcast_to(before[-1], before.shape)
    low, _ = bounded_while(lambda bounds: (bounds[0] < bounds[1]).any(), halve, start, bit_length(x.size))
    return slope(low)
