"""Random calibration/test splits that can be read at any row, in any order, without a sort.

Each split scrambles the row numbers into tickets: four rounds of MurmurHash3's 32-bit finaliser, each keyed
by a word from `jax.random`. Every step is invertible, so tickets never tie, and the rows with the m smallest
are a pseudo-random subset of exactly m. A ticket costs under a nanosecond; `jax.random.permutation` sorts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._core.draws import batch_safe
from jaxconf._inputs import convert
from jaxconf._kernels.blocks import block_size, int_sum, map_blocks
from jaxconf._kernels.counting import bisect
from jaxconf._kernels.placement import varying_as

_NUM_ROUNDS = 4
_CACHED_TICKETS = 2**18


def random_splits(key: Array, n: int, *, num_calibration: int, num_splits: int) -> Array:
    """Independent random splits of `n` rows into calibration rows (True) and test rows (False).

    Split i depends only on `key`, `n`, `num_calibration` and i, and is the one that `compare` and
    `coverage_study` use. A larger `num_calibration` adds rows to it. Pass a row of the result as `where=`.

    Returns:
        `(num_splits, n)` booleans, with exactly `num_calibration` True in each row.

    >>> print(jc.random_splits(jax.random.key(0), 10, num_calibration=4, num_splits=3).sum(axis=1))
    [4 4 4]
    """
    n = convert.integer(n, "n", 1)
    m = convert.integer(num_calibration, "num_calibration", 0, n)
    num_splits = convert.integer(num_splits, "num_splits", 1)
    return _random_splits(convert.key(key), n, np.int32(m), num_splits)


@jax.jit(static_argnums=(1, 3))
def _random_splits(key: Array, n: int, m: Array, num_splits: int) -> Array:
    subsets = draw_subsets(key, jnp.arange(num_splits), n, m)
    return subsets.contain(jnp.arange(n, dtype=jnp.int32))


class Subsets(NamedTuple):
    """For each of several splits, the rows that have the m smallest tickets.

    Attributes:
        round_keys: `(splits, 4)` words, from which the tickets follow.
        last_ticket: `(splits,)`. A row is in the subset if its ticket is at most this.
        nonempty: `(splits,)`, False if m is 0, since any int32 may be a ticket.
    """

    round_keys: Array
    last_ticket: Array
    nonempty: Array

    def contain(self, rows: Array) -> Array:
        """A mask of shape `(splits, rows)`."""
        is_drawn = _tickets(self.round_keys, rows) <= self.last_ticket[:, None]
        return is_drawn & self.nonempty[:, None]


class Splits(NamedTuple):
    """The calibration rows and the test rows of several splits.

    Attributes:
        calibration: The rows that calibrate.
        untested: Those rows and some more; or None if all the others are tested.
    """

    calibration: Subsets
    untested: Subsets | None = None

    def calibrates(self, rows: Array) -> Array:
        """A mask of shape `(splits, rows)`."""
        return self.calibration.contain(rows)

    def tests(self, rows: Array) -> Array:
        """A mask of shape `(splits, rows)`."""
        if self.untested is None:
            return ~self.calibration.contain(rows)
        return ~self.untested.contain(rows)

    def keys(self) -> Array:
        """A key for each split, the same at every size. Fold something into it before drawing."""
        return jax.random.wrap_key_data(self.calibration.round_keys[:, :2], impl="threefry2x32")


@jax.jit(static_argnums=2)
def draw_subsets(key: Array, numbers: Array, n: int, m: Array) -> Subsets:
    """The m rows out of n that the splits with these numbers choose. A larger m adds rows to them."""
    round_keys = _round_keys(batch_safe(key), numbers)
    rows = jnp.arange(n, dtype=jnp.int32)
    limit = block_size(n, _CACHED_TICKETS)

    def on_cpu(round_keys: Array, m: Array) -> Array:
        return map_blocks(lambda some: _last_ticket(_tickets(some, rows), m), round_keys, int(limit))

    def elsewhere(round_keys: Array, m: Array) -> Array:
        return map_blocks(lambda some: _mth_ticket(_tickets(some, rows), m), round_keys, limit.elsewhere)

    last_ticket = lax.platform_dependent(round_keys, m, cpu=on_cpu, default=elsewhere)
    return Subsets(round_keys, last_ticket, nonempty=jnp.broadcast_to(m > 0, last_ticket.shape))


def _round_keys(key: Array, numbers: Array) -> Array:
    """Split i takes two words from each of the keys `fold_in(key, 2 * i)` and `fold_in(key, 2 * i + 1)`."""
    folded_in = 2 * numbers.astype(jnp.uint32)[:, None] + jnp.arange(2, dtype=jnp.uint32)[None]
    words = jax.vmap(lambda i: jax.random.key_data(jax.random.fold_in(key, i)))(folded_in.ravel())
    return words[:, -2:].reshape(len(numbers), _NUM_ROUNDS)


def _tickets(round_keys: Array, rows: Array) -> Array:
    """For each split, a distinct int32 for each of the distinct `rows`."""
    x = rows.astype(jnp.uint32)[None]
    for i in range(_NUM_ROUNDS):
        x += round_keys[:, i, None]
        x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
        x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
        x ^= x >> 16
    return lax.bitcast_convert_type(x, jnp.int32)


def _mth_ticket(tickets: Array, m: Array) -> Array:
    """`_last_ticket` in a fixed number of passes, so that an accelerator need not wait for its host."""
    lowest = varying_as(lax.full_like(tickets[:, 0], -(2**31)), m)
    return bisect(lambda trial: int_sum(tickets < trial[:, None]), m, lowest)


class _Search(NamedTuple):
    """For each split, the number to try next and the range that is left. It is over once that is a point."""

    guess: Array
    low: Array
    high: Array


def _last_ticket(tickets: Array, m: Array) -> Array:
    """For each row of tickets, a number that exactly m of them do not exceed; any number for m = 0.

    Tickets are uniform and distinct, so a count that is off by j calls for a step of j mean gaps. That takes
    half the time of the search for an order statistic, both to compile and to run.
    """
    mean_gap = np.float32(2**32 / tickets.shape[1])

    def is_unfinished(search: _Search) -> Array:
        return int_sum(search.low < search.high) > 0

    def narrow(search: _Search) -> _Search:
        missing = m - int_sum(tickets <= search.guess[:, None])
        low = lax.select(missing >= 0, search.guess, search.low)
        high = lax.select(missing <= 0, search.guess, search.high)
        stepped = search.guess + (missing.astype(np.float32) * mean_gap).astype(np.int32)
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, and with no overflow
        is_inside = (low < stepped) & (stepped < high)
        return _Search(lax.select(is_inside, stepped, middle), low, high)

    lowest = lax.full_like(tickets[:, 0], -(2**31))
    highest = lax.full_like(tickets[:, 0], 2**31 - 1)
    start = varying_as(_Search(guess=lowest, low=lowest, high=highest), m)
    return lax.while_loop(is_unfinished, narrow, start).guess
