"""The first few rows of a model's outputs, and whether they are probabilities."""

import math
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
        return _traced_kind(lax.stop_gradient(rows), first.is_real)
    with np.errstate(all="ignore"):
        return _kind(*jax.device_get((rows, first.is_real)))


def _kind(rows: Array, is_real: Array) -> Array:
    """This uses methods and operators only, so that it runs on NumPy and JAX arrays alike."""
    rows = rows.astype(np.float32)
    total, num_entries, num_negative = _sums(rows, rows != 0, rows < 0)
    is_blank = is_real & (num_entries == 0)  # padding, or scores that are all zero
    is_filled = is_real & (num_entries > 0)
    is_near = (num_negative == 0) & (abs(total - 1) < _LOOSE)
    is_exact = abs(total - 1) < _TIGHT
    num_blank, num_far, num_inexact, num_fractional, num_all_entries = _sums(
        is_blank,
        is_filled & ~is_near,
        is_filled & ~is_exact,
        is_real & (num_entries > 1),
        num_entries * is_real.astype(np.float32),
    )

    # One short row of logits can come near a sum of 1 by chance. Many entries do not, nor do exact fractions.
    is_no_chance = (num_all_entries >= NUM_ROWS) | ((num_inexact == 0) & (num_fractional > 0))
    could_be = num_far == 0
    is_clear = could_be & (num_blank == 0) & is_no_chance
    kind = PROBABILITIES * is_clear.astype(np.int32) + NOT_PROBABILITIES * (~could_be).astype(np.int32)
    return kind.astype(np.int32)


def _sums(*arrays: Array) -> list[Array]:
    """The sum of each along the last axis, in one kernel. One for each slows a small jitted `predict`."""
    floats = [x.astype(np.float32) for x in arrays]
    if not convert.traced(floats):
        return [x.sum(axis=-1) for x in floats]
    zeros = [np.float32(0)] * len(floats)
    return lax.reduce(floats, zeros, lambda a, b: list(map(lax.add, a, b)), [floats[0].ndim - 1])


_traced_kind = jax.jit(_kind)
