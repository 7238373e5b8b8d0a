"""An alarm for a deployed threshold that has stopped covering."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.rank import ExactAlpha, floor_times, read_probability
from jaxconf._inputs import arguments, convert, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.binomial import cdf_table
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.placement import varying_as
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.monitor import _betting
from jaxconf.online._contract import Info, Step
from jaxconf.online._runner import update


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class CoverageState:
    """What the coverage alarm carries from batch to batch.

    Attributes:
        alarm: Whether it has gone off.
        log_martingale: The evidence so far. The alarm goes off at `log(2 / delta)`.
        log_bets: The logarithm of each bet's capital.
        count: The number of batches so far.
        miss_rate: The highest miss rate that an unlucky calibration set explains.
        delta: The chance of a false alarm.
    """

    alarm: Array
    log_martingale: Array
    log_bets: Array
    count: Array
    miss_rate: Array
    delta: Array

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return _betting.read_batches(x, "covered", values.BINARY, where, whole)

    def _step(self, step: Step, issued: object) -> tuple["CoverageState", Info]:
        covered, counts = _betting.flattened(step)
        rate = self.miss_rate
        hits = int_sum(counts & (covered == 1)).astype(rate.dtype)
        misses = int_sum(counts & (covered == 0)).astype(rate.dtype)
        shares = _betting.shares(rate)
        # The rate is 0 for an infinite threshold, and then a miss gains infinitely much.
        won = jnp.where(misses > 0, misses * jnp.log1p(shares * (1 - rate) / rate), 0)
        lost = hits * jnp.log1p(-shares)
        return _betting.settle(self, won + lost, step, limit=2 / self.delta)


def coverage_init(num_calibration: ArrayLike, alpha: ArrayLike, *, delta: ArrayLike) -> CoverageState:
    """An alarm for the plain threshold of `num_calibration` scores at level `alpha`.

    If calibration and later examples are i.i.d., the chance that it **ever** goes off is at most `delta`
    (Ville's inequality; compare Podkopaev and Ramdas 2022). Half of delta allows for an unlucky calibration
    set: it tests against the miss rate `1 - theory.coverage_quantile(delta / 2, m, alpha)`, not alpha. It
    bets on six higher rates, from at most 1.25 times that one up to about a half. The bets get fresh capital
    at every batch, so it still reacts after a long calm.

    Too few calibration scores give a threshold of `+inf`, which never misses and so never sets it off.

    Related paper: <https://arxiv.org/abs/2110.06177>

    Args:
        num_calibration: m, the number of calibration examples behind the threshold.
        alpha: The threshold's miscoverage level, a scalar.
        delta: The chance of a false alarm, in (0, 1).

    >>> state = jc.monitor.coverage_init(1000, 0.1, delta=0.01)
    >>> print(f"{state.miss_rate:.3f}")
    0.126
    """
    arguments.scalar(num_calibration, "num_calibration")
    m = arguments.sizes(num_calibration)
    capacity = convert.MAX_EXAMPLES
    if not convert.traced(m):  # the next power of 16, so that most sizes share one program
        capacity = 16 ** math.ceil(int(m).bit_length() / 4)
    return _init(m, read_probability(alpha, "alpha"), read_probability(delta, "delta").value, capacity)


@jax.jit(static_argnums=3)
def _init(m: Array, exact_alpha: ExactAlpha, delta: Array, capacity: int) -> CoverageState:
    delta = jnp.where((m < 0) | jnp.isnan(exact_alpha.value), jnp.nan, delta).astype(float)
    miss_rate = _highest_miss_rate(m, floor_times(m + 1, exact_alpha), delta / 2, capacity)
    bad = jnp.isnan(delta)
    return CoverageState(
        alarm=bad,
        log_martingale=0 * delta,
        log_bets=_betting.no_capital(bad, delta.dtype),
        count=jnp.int32(0),
        miss_rate=jnp.where(bad, jnp.nan, miss_rate),
        delta=delta,
    )


def _highest_miss_rate(m: Array, allowed: Array, chance: Array, capacity: int) -> Array:
    """The p with `P(Binomial(m, p) < allowed) = chance`, an upper quantile of the threshold's miss rate."""

    def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = jnp.sqrt(low * high)
        counts, cdf = cdf_table(m, middle, capacity)
        enough = jnp.where(counts < allowed, cdf, 0).max() <= chance
        return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    ends = varying_as((jnp.full_like(chance, 2.0**-40), jnp.ones_like(chance)), allowed)
    high = lax.fori_loop(0, jnp.finfo(chance.dtype).nmant + 6, halve, ends)[1]
    return jnp.where(allowed > 0, high, 0)


def coverage_update(
    state: CoverageState, covered: ArrayLike, *, where: ArrayLike | None = None
) -> tuple[CoverageState, Info]:
    """Take one batch of labelled examples into the alarm. It fits inside a jitted evaluation step.

    Looking after every batch keeps the guarantee of `coverage_init`.

    Args:
        state: From `coverage_init` or an earlier update.
        covered: A scalar or `(n,)` flags, as from `metrics.covered`, of independent examples.
        where: Mask of the examples that count, in the shape of `covered`.

    Returns:
        The next state, and an `online.Info` with `alarm` and `log_martingale`. Once on, the alarm stays on.

    >>> state = jc.monitor.coverage_init(1000, 0.1, delta=0.01)
    >>> state, info = jc.monitor.coverage_update(state, jnp.arange(100) < 60)
    >>> print(info.alarm)
    True
    """
    return update(state, covered, where=where)
