"""Counting and locating the True entries of a long mask.

A running total over every entry is slow in XLA. Packed 32 to a word, the mask needs one over the words only.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.sorted_table import count_below


def pack(mask: Array) -> Array:
    """`(..., n)` booleans as `(..., ceil(n / 32))` words, lowest bit first.

    On a batch of masks this is four times as fast as `jnp.packbits` on CPU.
    """
    *lead, n = mask.shape
    words = -(-n // 32)
    bits = jnp.pad(mask, [(0, 0)] * len(lead) + [(0, 32 * words - n)]).reshape(*lead, words, 32)
    return jnp.where(bits, 1 << np.arange(32, dtype=np.int32), 0).sum(axis=-1, dtype=jnp.int32)


class Bitset(NamedTuple):
    words: Array
    through: Array  # the number of set bits up to and including each word

    @classmethod
    def of(cls, words: Array) -> "Bitset":
        words = jnp.pad(words, (0, 1))  # so that the position after the last bit is in range
        return cls(words, jnp.cumsum(lax.population_count(words), dtype=jnp.int32))

    def count_before(self, position: Array) -> Array:
        """The number of set bits at positions below `position`."""
        word, bit = position >> 5, position & 31
        return self.through[word] - lax.population_count(lax.shift_right_logical(self.words[word], bit))

    def position(self, k: Array) -> Array:
        """Where the k-th set bit is, counting from 1. Arbitrary if there are fewer."""
        word = jnp.minimum(count_below(self.through, k), len(self.words) - 1)
        bits, later = self.words[word][..., None], (self.through[word] - k)[..., None]
        shifts = lax.broadcasted_iota(jnp.int32, (*k.shape, 32), k.ndim)
        return 32 * word + int_sum(lax.population_count(lax.shift_right_logical(bits, shifts)) > later) - 1
