"""An alarm for a mean loss that has risen above its level."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.rank import read_probability
from jaxconf._inputs import values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.monitor import _betting
from jaxconf.online._contract import Info, Step

_LOSS = replace(values.P_VALUE, remedy="Divide the losses and the level by the largest possible loss.")


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class RiskState:
    """What the risk alarm carries from batch to batch.

    Attributes:
        alarm: Whether it has gone off.
        log_martingale: The evidence so far. The alarm goes off at `log(1 / delta)`.
        log_bets: The logarithm of each bet's capital.
        count: The number of batches so far.
        level: The highest mean loss that is acceptable.
        delta: The chance of a false alarm.
    """

    alarm: Array
    log_martingale: Array
    log_bets: Array
    count: Array
    level: Array
    delta: Array

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return _betting.read_batches(x, "losses", _LOSS, where, whole)

    def _step(self, step: Step, issued: object) -> tuple["RiskState", Info]:
        losses, counts = _betting.flattened(step)
        excess = jnp.where(counts, (losses.astype(self.level.dtype) - self.level) / self.level, 0)
        log_gains = jnp.log1p(jnp.outer(_betting.shares(self.level), excess)).sum(axis=1)
        return _betting.settle(self, log_gains, step, limit=1 / self.delta)


def risk_init(level: ArrayLike, *, delta: ArrayLike) -> RiskState:
    """An alarm for a mean loss above `level`. `online.update` then takes a batch of losses in [0, 1].

    If each loss has a mean of at most `level` given those before it, the chance that the alarm **ever** goes
    off is at most `delta` (Ville's inequality; Podkopaev and Ramdas 2022). Once on, it stays on.

    To watch a `rules.MissRate` calibration, pass each example's `metrics.miss_rate`. The risk of one
    calibration can exceed alpha by chance, so calibrate with `MissRate(delta=d)`. With `level=alpha`, a false
    alarm then has a chance of at most `d + delta`.

    Paper: <https://arxiv.org/abs/2110.06177>

    Args:
        level: The highest mean loss that is acceptable, in (0, 1).
        delta: The chance of a false alarm, in (0, 1).

    >>> state = jc.monitor.risk_init(0.1, delta=0.01)
    >>> state, calm = jc.online.update(state, jnp.full(50, 0.08))
    >>> state, worse = jc.online.update(state, jnp.full(50, 0.2))
    >>> print(calm.alarm, worse.alarm)
    False True
    """
    return _init(read_probability(level, "level").value, read_probability(delta, "delta").value)


@jax.jit
def _init(level: Array, delta: Array) -> RiskState:
    level = level.astype(float)
    delta = jnp.where(jnp.isnan(level), jnp.nan, delta.astype(float))
    bad = jnp.isnan(delta)
    return RiskState(
        alarm=bad,
        log_martingale=0 * delta,
        log_bets=_betting.no_capital(bad, delta.dtype),
        count=jnp.int32(0),
        level=level,
        delta=delta,
    )
