"""The first few rows of a model's outputs, and whether they are probabilities."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert
from jaxconf._kernels.placement import gathered

NUM_ROWS = 8

# What rows look like. These numbers are stored.
UNDECIDED = 0
PROBABILITIES = 1
NOT_PROBABILITIES = 2

_LOOSE = 0.02  # how far from 1 the sum of a bfloat16 softmax can be
_TIGHT = 1e-6


class FirstRows(NamedTuple):
    """Where the first `NUM_ROWS` unmasked examples are. If there are fewer, the first one fills the rest.

    Attributes:
        positions: Their numbers on each axis of examples.
        is_real: Which of the rows are unmasked examples that have not come before.
    """

    positions: tuple[Array, ...]
    is_real: Array

    def of(self, x: Array) -> Array:
        """Those rows of `x`, or ones if it has none."""
        example_shape = x.shape[: len(self.positions)]
        if 0 in example_shape:
            return cast(Array, np.ones((NUM_ROWS, *x.shape[len(self.positions) :]), x.dtype))
        if isinstance(x, np.ndarray) and not convert.traced(self):
            return x[jax.device_get(self.positions)]
        return _take(x, self.positions)


def find_first_rows(example_shape: tuple[int, ...], where: Array | None) -> FirstRows:
    """Host data are searched on the host, which compiles nothing."""
    is_symbolic = any(map(jax.export.is_symbolic_dim, example_shape))
    if is_symbolic or isinstance(where, Array):
        return _find_on_device(example_shape, where)
    if where is None:
        found = np.arange(min(math.prod(example_shape), NUM_ROWS))
    else:
        found = np.flatnonzero(where)[:NUM_ROWS]
    positions = np.full(NUM_ROWS, found[0] if found.size else 0)
    positions[: found.size] = found
    index = np.unravel_index(positions, np.maximum(example_shape, 1))
    return FirstRows(cast(tuple[Array, ...], index), cast(Array, np.arange(NUM_ROWS) < found.size))


@jax.jit(static_argnums=0)
def _find_on_device(example_shape: tuple[int, ...], where: Array | None) -> FirstRows:
    slots = jnp.arange(NUM_ROWS, dtype=jnp.int32)
    if where is None:
        positions = slots
        is_real = slots < math.prod(example_shape)
    else:
        num_seen = jnp.cumsum(gathered(where).ravel(), dtype=jnp.int32)
        positions = (num_seen[None] <= slots[:, None]).sum(axis=1, dtype=jnp.int32)
        is_real = positions < num_seen.size
    positions = jnp.where(is_real, positions, positions[0])
    return FirstRows(jnp.unravel_index(positions, example_shape), is_real)


@jax.jit
def _take(x: Array, index: tuple[Array, ...]) -> Array:
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):  # on an Explicit mesh only these rows travel
        return x.at[index].get(mode="clip", out_sharding=sharding.update(spec=jax.P()))
    return x.at[index].get(mode="clip")


def kind_of_rows(outputs: Array, where: Array | None) -> Array:
    """`PROBABILITIES`, `NOT_PROBABILITIES` or `UNDECIDED`, judged by the first rows of `(..., K)` outputs."""
    if outputs.ndim == 1:
        outputs = outputs[None]
    first = find_first_rows(outputs.shape[:-1], where)
    rows = first.of(outputs)
    if convert.traced(rows, first):
        return _traced_kind(rows, first.is_real)
    with np.errstate(all="ignore"):
        return _kind(*jax.device_get((rows, first.is_real)))


def _kind(rows: Array, is_real: Array) -> Array:
    """This uses methods and operators only, so that it runs on NumPy and JAX arrays alike."""
    rows = rows.astype(np.float32)
    is_entry = (rows != 0) & is_real[:, None]
    is_blank = ~is_entry.any(axis=-1)
    error = abs(rows.sum(axis=-1) - 1)
    could_be = (is_blank | ((rows >= 0).all(axis=-1) & (error < _LOOSE))).all()

    # One short row of logits can come near a sum of 1 by chance. Many entries do not, nor do exact fractions.
    has_many_entries = is_entry.sum() >= NUM_ROWS
    has_exact_fractions = (is_blank | (error < _TIGHT)).all() & (is_entry & (rows < 1)).any()
    has_padding = (is_blank & is_real).any()  # or scores that are all zero
    is_clear = could_be & ~has_padding & (has_many_entries | has_exact_fractions)
    kind = PROBABILITIES * is_clear.astype(np.int32) + NOT_PROBABILITIES * (~could_be).astype(np.int32)
    return kind.astype(np.int32)


_traced_kind = jax.jit(_kind)
