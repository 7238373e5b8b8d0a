"""Sorting many short lists of integers at once."""

import jax.numpy as jnp
from jax import Array, lax


def falling_columns(keys: Array) -> Array:
    """Each column in falling order, by a bitonic network.

    A round exchanges whole rows, which vectorises. For 32 claims that halves the time of XLA's CPU sort.
    """
    size = len(keys)
    place = jnp.arange(size, dtype=jnp.int32)

    # In each round, a place is put in order with the one that differs from it in some bits. A merge of two
    # sorted runs first pairs each place with its mirror image, and then with ever nearer neighbours.
    flips = []
    for level in range((size - 1).bit_length()):
        flips.append(2 ** (level + 1) - 1)
        flips.extend(2**bit for bit in reversed(range(level)))

    def exchange(keys: Array, flip: Array) -> tuple[Array, None]:
        partner = jnp.where(place ^ flip < size, place ^ flip, place)
        others = keys.at[partner].get(mode="promise_in_bounds", wrap_negative_indices=False)
        is_first = (place < partner)[:, None]
        return jnp.where(is_first, jnp.maximum(keys, others), jnp.minimum(keys, others)), None

    return lax.scan(exchange, keys, jnp.array(flips, jnp.int32))[0]
