"""Betting that losses in [0, 1] have a mean above some level: the coverage alarm and the risk alarm.

A bet multiplies its capital by `1 + share * (loss - level) / level`, so a loss of 0 costs it that share.
"""

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from jaxconf._inputs import arguments, convert, values
from jaxconf.online._contract import Info, Step

if TYPE_CHECKING:
    from jaxconf.monitor._coverage import CoverageState
    from jaxconf.monitor._risk import RiskState

Alarm = TypeVar("Alarm", "CoverageState", "RiskState")

_NUM_BETS = 6  # stored states hold this many


def shares(level: Array) -> Array:
    """The share of its capital that each bet stakes.

    They fall by equal factors from 1/2 to 1/64. For a low level they fall further, so that the last one suits
    a miss rate of at most 1.25 times the level.
    """
    steps = np.arange(_NUM_BETS, dtype=level.dtype)
    return jnp.clip(16 * level, 2.0**-40, 1) ** (steps / (_NUM_BETS - 1)) * 0.5 ** (steps + 1)


def no_capital(bad: Array, dtype: np.dtype) -> Array:
    """The `log_bets` of a new alarm."""
    return jnp.where(bad, jnp.nan, jnp.full(_NUM_BETS, -jnp.inf, dtype))


def read_batches(x: object, name: str, rule: values.Requirement, where: object, whole: bool) -> Step:
    """One batch with a value for each example, or a `whole` stream of batches."""
    batches = convert.floats(x, name)
    if batches.ndim - whole not in (0, 1):
        wanted = "(T,) or (T, n)" if whole else "() or (n,)"
        raise ValueError(
            f"{name} must have shape {wanted}, got shape {batches.shape}. "
            "The tokens or pixels of one input are not independent: pass one value for each input. For "
            "several batches at once, use online.run."
        )
    mask = arguments.where(where, batches.shape)
    return Step(rule.require(batches, name, where=mask), mask)


def flattened(step: Step) -> tuple[Array, Array]:
    """A batch as a vector, and the mask of its examples that count."""
    batch = step.x.ravel()
    if step.where is None:
        return batch, jnp.ones_like(batch, bool)
    return batch, step.where.ravel()


def settle(state: Alarm, log_gains: Array, step: Step, limit: Array) -> tuple[Alarm, Info]:
    """The state after each bet has gained `log_gains` on a batch. It rings when the capital reaches `limit`.

    Batch b hands the bets `1 / (b (b + 1))` of fresh capital. That sums to 1, so the total is a
    supermartingale from 1, and yet the bets can react after a long calm.
    """
    batch, counts = flattened(step)
    number = state.count.astype(log_gains.dtype) + 1
    fresh = -jnp.log(number * (number + 1) * _NUM_BETS)
    unspent = -jnp.log(number + 1)
    log_bets = _add_downward(jnp.logaddexp(state.log_bets, fresh), log_gains)
    log_bets = jnp.where(jnp.isnan(batch).any(), jnp.nan, log_bets)
    evidence = jnp.logaddexp(logsumexp(log_bets), unspent)
    alarm = state.alarm | ~(evidence < jnp.log(limit))  # NaN rings too
    after = replace(state, alarm=alarm, log_martingale=evidence, log_bets=log_bets, count=state.count + 1)
    after = step._replace(where=counts).taken(after, state)
    return after, Info(log_martingale=after.log_martingale, alarm=after.alarm)


def _add_downward(x: Array, y: Array) -> Array:
    """`x + y`, not rounded up. One hit costs a small bet less than a rounding, and must still be paid for."""
    total = x + y
    return jnp.where(total - x > y, total - jnp.finfo(x.dtype).eps * jnp.abs(total), total)
