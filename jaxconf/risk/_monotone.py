"""Choosing the smallest safe lambda, for a loss that never grows with it."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.rank import ExactAlpha, allowance, read_alpha, read_probability
from jaxconf._inputs import arguments, convert, rounding, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.values import Requirement
from jaxconf._kernels.arithmetic import add_exactly_then_round
from jaxconf._kernels.order import count_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.risk._learn_then_test import BOUNDS, Bound, pvalues
from jaxconf.risk._losses import INCREASING, WOBBLE, increasing, matrix, refuse_nan, unit_losses, zero_masked

_BOUNDED = Requirement(
    lambda losses, bound: (losses > -math.inf) & (losses <= bound * (1 + WOBBLE)),
    "be finite and at most max_loss = {:g}",
    "Pass the true bound as max_loss.",
)
_NOT_GROWING = Requirement(
    lambda losses: ~(losses[:, 1:] > losses[:, :-1] + WOBBLE * abs(losses[:, :1])),
    "not grow with lambda: a larger lambda means a larger, more cautious set",
    "Use 1 - lambda and reverse the columns, or use ltt, which needs no order.",
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class RiskControl:
    """The chosen lambda, or the cutoff that `selective` chose. Each field has the shape of alpha.

    Attributes:
        value: The smallest of the L candidates that meets the target, or `+inf` if none does. NaN for traced
            bad input.
        index: Its position among the candidates, or L if there is none.
        feasible: Whether the data show that the target is met. The guarantees are over all calibration
            sets, and do not hold given that this is True.
    """

    value: Array
    index: Array
    feasible: Array


def _monotone(losses: Array, lambdas: ArrayLike, where: Array | None) -> Array:
    """Validate the lambdas, and the way that the losses run along them."""
    size = len(increasing(lambdas))
    if size != losses.shape[1]:
        raise ValueError(f"lambdas has length {size}, but losses has {losses.shape[1]} columns.")
    _NOT_GROWING.check(losses, "losses", where=where)
    # Rounded down, a float64 lambda would miss the scores that tie with it.
    _, rounded_up = rounding.bracket(convert.view(lambdas, "lambdas"))
    return rounded_up


def _in_order(losses: Array, lambdas: Array) -> Array:
    return _NOT_GROWING.holds(losses).all() & INCREASING.holds(lambdas)


def _choose(passes: Array, lambdas: Array, bad: Array) -> RiskControl:
    """The smallest lambda from which all the larger ones pass."""
    position = jax.lax.broadcasted_iota(jnp.int32, passes.shape, passes.ndim - 1)
    last_failure = jnp.where(passes, -1, position).max(axis=-1)
    return chosen(lambdas, last_failure + 1, bad)


def chosen(candidates: Array, index: Array, bad: Array) -> RiskControl:
    """The result for the candidate at `index`, which is one past the last if none meets the target."""
    index = jnp.where(bad, len(candidates), index)
    value = jnp.append(candidates, jnp.inf)[index]
    return RiskControl(jnp.where(bad, jnp.nan, value), index, index < len(candidates))


def crc(
    losses: ArrayLike,
    lambdas: ArrayLike,
    alpha: ArrayLike,
    *,
    max_loss: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> RiskControl:
    """Conformal risk control: the smallest lambda with `(sum(losses) + max_loss) / (m + 1) <= alpha`.

    If no lambda is enough it is `+inf`, which stands for a prediction that has no loss, such as a full set.
    For exchangeable examples, the expected test loss is at most `alpha` (Angelopoulos et al. 2024). The
    miscoverage loss gives `quantile_threshold` exactly. Other sums forgive a small relative error, as
    those of `weighted_threshold` do.

    Paper: <https://arxiv.org/abs/2208.02814>

    Args:
        losses: `(m, L)` losses of at most `max_loss` that do not grow along a row.
        lambdas: `(L,)` increasing settings.
        alpha: Target risks, on the loss's scale, in (0, max_loss).
        max_loss: A bound that the loss of any example respects, not only of those seen.
        where: `(m,)` mask of the examples that count.

    >>> result = jc.risk.crc([[1, 1, 0], [1, 0, 0], [1, 0, 0]], [0.0, 0.5, 1.0], 0.5)
    >>> print(result.value, result.index, result.feasible)
    0.5 1 True
    """
    losses, where = matrix(losses, where)
    bound = arguments.scalar(max_loss, "max_loss", values.POSITIVE)
    refuse_nan(losses, where)
    _BOUNDED.check(losses, "losses", bound, where=where)
    return _crc(losses, _monotone(losses, lambdas, where), read_alpha(alpha, bound=bound), bound, where)


@jax.jit
@on_whole_arrays
def _crc(
    losses: Array, lambdas: Array, exact_alpha: ExactAlpha, bound: Array, where: Array | None
) -> RiskControl:
    losses, (exact_alpha, bound) = zero_masked(losses, where), jax.lax.stop_gradient((exact_alpha, bound))
    bound = bound.astype(losses.dtype)
    allowed = allowance((count_unmasked(losses, where) + 1).astype(losses.dtype), exact_alpha)
    total = add_exactly_then_round(jnp.sum, losses) + bound
    passes = jnp.less_equal(*jnp.broadcast_arrays(total, allowed[..., None]))
    valid = _BOUNDED.holds(losses, bound).all() & _in_order(losses, lambdas)
    return _choose(passes, lambdas, ~valid | jnp.isnan(exact_alpha.value))


def rcps(
    losses: ArrayLike,
    lambdas: ArrayLike,
    alpha: ArrayLike,
    *,
    delta: ArrayLike,
    bound: Bound = "hoeffding_bentkus",
    where: ArrayLike | None = None,
) -> RiskControl:
    """Risk-controlling prediction sets: the smallest lambda from which every p-value is at most delta.

    For independent, identically distributed examples, the chance of calling a lambda feasible when its
    risk exceeds `alpha` is at most `delta` (Bates et al. 2021). If no lambda is enough it is `+inf`.

    Paper: <https://arxiv.org/abs/2101.02703>

    Args:
        losses: `(m, L)` losses in [0, 1] that do not grow along a row.
        lambdas: `(L,)` increasing settings.
        alpha: Target risks in (0, 1).
        delta: The scalar failure probability, in (0, 1).
        bound: As for `ltt`. `"wsr"` needs the rows in random order.
        where: `(m,)` mask of the examples that count.

    >>> print(jc.risk.rcps(jnp.zeros((30, 2)).at[:, 0].set(1), [0.0, 1.0], 0.1, delta=0.1).value)
    1.0
    """
    convert.option(bound, "bound", BOUNDS)
    losses, where = unit_losses(losses, where)
    lambdas = _monotone(losses, lambdas, where)
    return _rcps(losses, where, lambdas, read_alpha(alpha), read_probability(delta, "delta").value, bound)


@jax.jit(static_argnames="bound")
@on_whole_arrays
def _rcps(
    losses: Array, where: Array | None, lambdas: Array, exact_alpha: ExactAlpha, delta: Array, bound: str
) -> RiskControl:
    p = pvalues(losses, where, exact_alpha, delta, bound)
    bad = jnp.isnan(p[..., 0]) | jnp.isnan(delta) | ~_in_order(zero_masked(losses, where), lambdas)
    return _choose(p <= delta.astype(p.dtype), lambdas, bad)
