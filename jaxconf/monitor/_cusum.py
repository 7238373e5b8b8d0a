"""An alarm that forgets what a martingale has lost, and so reacts as quickly after any length of calm."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, labelled, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.monitor._martingales import MartingaleState, bet, path, simple_jumper_init
from jaxconf.online._contract import Info, Step, one_per_step

_RUN_LENGTH = values.Requirement(
    lambda steps: (steps > 1) & (steps < math.inf),
    "be finite and above 1",
    "It is a number of steps: for a chance delta of a false alarm within T steps, pass T / delta.",
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class CusumState:
    """What the CUSUM alarm carries from step to step.

    Attributes:
        alarm: Whether it has gone off.
        log_martingale: The logarithm of the statistic. The alarm goes off at `log(run_length)`.
        log_shares: The logarithm of each bet's share of the jumper's capital.
        slopes: Each bet's slope.
        jump: The share of the capital that is spread evenly before each step.
        run_length: The least mean wait for a false alarm.
    """

    alarm: Array
    log_martingale: Array
    log_shares: Array
    slopes: Array
    jump: Array
    run_length: Array

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole, "p", values.P_VALUE)

    def _step(self, step: Step, issued: object) -> tuple["CusumState", Info]:
        growth, log_shares = bet(step.x, self.log_shares, self.jump, self.slopes, 1.0)
        evidence = jnp.maximum(self.log_martingale, 0) + growth
        alarm = self.alarm | ~(evidence < jnp.log(self.run_length))
        after = step.taken(replace(self, alarm=alarm, log_martingale=evidence, log_shares=log_shares), self)
        return after, Info(log_martingale=after.log_martingale, alarm=after.alarm)


def cusum(p: ArrayLike, *, jump: ArrayLike = 0.01, where: ArrayLike | None = None) -> Array:
    """The logarithm of the conformal CUSUM statistic (Vovk et al. 2021) after each of T p-values.

    It is the `simple_jumper` divided by its own lowest earlier value. For independent uniform p-values, the
    mean wait until it reaches `log(run_length)` is at least `run_length` steps, and the chance that it does
    within T steps is at most `T / run_length`. Unlike the jumper, it raises a false alarm **in the end**. In
    return, a long calm does not slow it down.

    Paper: <https://arxiv.org/abs/2102.10439>

    Args:
        p: `(T,)` p-values from `online_pvalues`.
        jump: As for `simple_jumper`. With 0, a long calm does slow it down.
        where: `(T,)` mask of the p-values that count.

    Returns:
        `(T,)` logarithms. From a traced bad value on they are NaN, so test `~(result < limit)`.

    >>> print(f"{jnp.exp(jc.monitor.cusum([1.0, 0.0, 0.0, 0.0], jump=0.0)[-1]):.3f}")
    1.150
    """
    labelled.same_order(p=p, where=where)
    return path(cusum_init(run_length=2, jump=jump), p, where)


def cusum_init(*, run_length: ArrayLike, jump: ArrayLike = 0.01) -> CusumState:
    """A live `cusum`, with at least `run_length` steps to a false alarm on average. It takes p-values.

    Once on, the alarm stays on. To go on watching, start a new one.
    """
    return _init(
        simple_jumper_init(delta=0.5, jump=jump), arguments.scalar(run_length, "run_length", _RUN_LENGTH)
    )


@jax.jit
def _init(jumper: MartingaleState, run_length: Array) -> CusumState:
    run_length = run_length.astype(jumper.jump.dtype)
    evidence = jumper.log_martingale + 0 * run_length
    return CusumState(
        jnp.isnan(evidence), evidence, jumper.log_shares, jumper.slopes, jumper.jump, run_length
    )
