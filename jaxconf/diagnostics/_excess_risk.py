"""How much better than the constant `1 - alpha` a model can predict which examples are covered."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, at_least_float32
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.diagnostics._covered import covered_and_mask
from jaxconf.metrics._means import leading_alpha

_CHANCE = replace(
    values.PROBABILITY, remedy="Pass probabilities of being covered; for logits, their sigmoid."
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class ExcessRisk:
    """Estimates of lower bounds on how far the conditional coverage `c(X)` is from `t = 1 - alpha`.

    Attributes:
        l1: `mean(sign(predicted - t) * (covered - t))`, for `E|c(X) - t|`.
        l2: `mean((covered - t)**2 - (covered - predicted)**2)`, for `E(c(X) - t)**2`.
        l1_error: The standard error of `l1`. It is approximate if the predictions come from several folds.
        l2_error: That of `l2`.
    """

    l1: Array
    l2: Array
    l1_error: Array
    l2_error: Array


def excess_risk(
    covered: ArrayLike, predicted: ArrayLike, alpha: ArrayLike, *, where: ArrayLike | None = None
) -> ExcessRisk:
    """The excess risk of the target coverage, ERT (Braun, Holzmüller, Jordan and Bach 2025).

    Fit any classifier of `covered` on the features, never the labels, and pass its predictions for examples
    that it did not see. The expectations are then at most the distances that `ExcessRisk` names, and equal to
    them for a perfect classifier. A value well above its error shows that coverage depends on the features.
    One near or below zero may only mean a weak classifier. To measure undercoverage alone, pass
    `minimum(predicted, 1 - alpha)`. It is an estimate, with no guarantee for one test set.

    Paper: <https://arxiv.org/abs/2512.11779>

    Args:
        covered: `(..., n)` booleans.
        predicted: Each example's predicted probability of being covered, in the shape of `covered`.
        alpha: A miscoverage level in (0, 1), or one for each entry of the leading axes.
        where: `(n,)` mask of the examples that count.

    >>> risk = jc.diagnostics.excess_risk([True, True, False, True], [1.0, 1.0, 0.5, 0.5], 0.25)
    >>> print(risk.l1, risk.l2)
    0.25 0.0625
    """
    labelled.same_order(covered=covered, predicted=predicted, where=where)
    covered, where = covered_and_mask(covered, where)
    predicted = convert.floats(predicted, "predicted")
    shapes.same(covered=covered, predicted=predicted)
    _CHANCE.check(predicted.T, "predicted", where=where)
    return _excess_risk(covered, predicted, leading_alpha(alpha, covered.shape[:-1]), where)


@jax.jit
@on_whole_arrays
def _excess_risk(covered: Array, predicted: Array, alpha: Array, where: Array | None) -> ExcessRisk:
    where = jnp.broadcast_to(True if where is None else where, covered.shape)
    h = at_least_float32(jnp.where(where, predicted, 0))
    z, n = covered.astype(h.dtype), int_sum(where).astype(h.dtype)
    t = 1 - append_axes(alpha, h.ndim - alpha.ndim).astype(h.dtype)
    at_target = jnp.abs(h - t) <= float(jnp.finfo(jnp.float32).eps)  # 0.8 is 1 - 0.2, however rounded

    def mean_and_error(terms: Array) -> tuple[Array, Array]:
        terms = jnp.where(_CHANCE.holds(h), terms, jnp.nan)
        mean = terms.sum(axis=-1, where=where) / n
        squares = ((terms - mean[..., None]) ** 2).sum(axis=-1, where=where)
        return mean, jnp.sqrt(squares / (n * (n - 1)))

    l1, l1_error = mean_and_error(jnp.where(at_target, 0, jnp.sign(h - t)) * (z - t))
    l2, l2_error = mean_and_error((z - t) ** 2 - (z - h) ** 2)
    return ExcessRisk(l1, l2, l1_error, l2_error)
