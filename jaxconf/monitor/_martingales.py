"""Betting against p-values being independent and uniform."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from jaxconf._core.rank import read_probability
from jaxconf._inputs import arguments, labelled, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online._contract import Info, State, Step, one_per_step
from jaxconf.online._runner import run

_JUMP = replace(values.P_VALUE, remedy="It is the share of the capital that is spread evenly at each step.")


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class MartingaleState:
    """What a martingale carries from step to step.

    A p-value multiplies each bet by `(1 + slope * (p - 1/2)) * power * p ** (power - 1)`. The jumper's bets
    have power 1, and the mixture's have slope 0.

    Attributes:
        alarm: Whether it has gone off.
        log_martingale: The logarithm of the capital. The alarm goes off at `log(1 / delta)`.
        log_shares: The logarithm of each bet's share of the capital.
        slopes: Each bet's slope.
        powers: Each bet's power.
        jump: The share of the capital that is spread evenly before each step.
        delta: The chance of a false alarm.
    """

    alarm: Array
    log_martingale: Array
    log_shares: Array
    slopes: Array
    powers: Array
    jump: Array
    delta: Array

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole, "p", values.P_VALUE)

    def _step(self, step: Step, issued: object) -> tuple["MartingaleState", Info]:
        growth, log_shares = bet(step.x, self.log_shares, self.jump, self.slopes, self.powers)
        evidence = self.log_martingale + growth
        alarm = self.alarm | ~(evidence < -jnp.log(self.delta))
        after = replace(self, alarm=alarm, log_martingale=evidence, log_shares=log_shares)
        after = step.taken(after, self)
        return after, Info(log_martingale=after.log_martingale, alarm=after.alarm)


def bet(
    p: Array, log_shares: Array, jump: Array, slopes: Array, powers: Array | float
) -> tuple[Array, Array]:
    """The logarithms of the factor by which `p` multiplies the capital, and of each bet's share after it."""
    p = jnp.maximum(p.astype(jump.dtype), jnp.finfo(jump.dtype).tiny)
    kept, spread = log_shares + jnp.log1p(-jump), jnp.log(jump / len(slopes))
    gains = jnp.log((1 + slopes * (p - 0.5)) * powers) + (powers - 1) * jnp.log(p)
    log_bets = jnp.logaddexp(kept, spread) + gains
    growth = logsumexp(log_bets)
    return growth, log_bets - growth


def simple_jumper(p: ArrayLike, *, jump: ArrayLike = 0.01, where: ArrayLike | None = None) -> Array:
    """The logarithm of the simple jumper martingale (Vovk et al. 2021) after each of T p-values.

    Three bets gain `1 + slope * (p - 1/2)`, for slopes -1, 0 and 1, so it notices scores that rise or fall.
    For independent uniform p-values, the chance that the result **ever** reaches `log(1 / delta)` is at most
    `delta`. It loses capital during a calm, so a change after a long one takes longer to show; see
    `cusum`.

    Paper: <https://arxiv.org/abs/2102.10439>

    Args:
        p: `(T,)` p-values from `online_pvalues`. Those against a fixed calibration set or a sliding window
            depend on each other, and give false alarms.
        jump: The share of the capital that is spread evenly over the bets before each step, in [0, 1].
        where: `(T,)` mask of the p-values that count.

    Returns:
        `(T,)` logarithms. From a traced bad value on they are NaN, so test `~(result < limit)`.

    >>> print(f"{jnp.exp(jc.monitor.simple_jumper([0.0, 0.0], jump=0.0)[-1]):.3f}")
    1.167
    """
    labelled.same_order(p=p, where=where)
    return path(simple_jumper_init(delta=0.5, jump=jump), p, where)


def simple_jumper_init(*, delta: ArrayLike, jump: ArrayLike = 0.01) -> MartingaleState:
    """A live `simple_jumper`, whose chance of a false alarm is `delta`. Pass p-values to `online.update`."""
    jump = arguments.scalar(jump, "jump", _JUMP)
    return _init(np.array([-1.0, 0.0, 1.0]), np.ones(3), jump, read_probability(delta, "delta").value)


def power_mixture(p: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The logarithm of the power mixture martingale (Vovk, Nouretdinov and Gammerman 2003).

    It is the mean over 256 powers e in (0, 1) of the product of `e * p ** (e - 1)`, so it notices only scores
    that rise. The guarantee, the arguments and the result are those of `simple_jumper`.

    >>> print(f"{jnp.exp(jc.monitor.power_mixture([0.5, 0.25])[-1]):.3f}")
    0.614
    """
    labelled.same_order(p=p, where=where)
    return path(power_mixture_init(delta=0.5), p, where)


def power_mixture_init(*, delta: ArrayLike) -> MartingaleState:
    """A live `power_mixture`, whose chance of a false alarm is `delta`. Pass p-values to `online.update`."""
    return _init(
        np.zeros(256), (np.arange(256) + 0.5) / 256, np.zeros(()), read_probability(delta, "delta").value
    )


@jax.jit
def _init(slopes: Array, powers: Array, jump: Array, delta: Array) -> MartingaleState:
    jump, delta = jump.astype(slopes.dtype), delta.astype(slopes.dtype)
    evidence = 0 * (jump + delta)
    log_shares = jnp.full_like(slopes, -np.log(len(slopes)))
    return MartingaleState(jnp.isnan(evidence), evidence, log_shares, slopes, powers, jump, delta)


def path(state: State, p: ArrayLike, where: ArrayLike | None) -> Array:
    """The evidence after each step, which does not depend on the limit at which the state rings."""
    p, where = arguments.masked_vector(p, "p", where, values.P_VALUE)
    return run(state, p, where=where)[1].log_martingale
