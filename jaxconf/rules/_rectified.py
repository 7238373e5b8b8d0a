"""The rule that corrects a prediction of each example's own threshold."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxconf._core.thresholds import quantile_threshold
from jaxconf._inputs import convert, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.values import Where
from jaxconf._kernels.arithmetic import wide_enough
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.regression._band import tail_scores
from jaxconf.rules._protocol import Examples, Traits, needed

_FINITE = replace(values.FINITE, remedy="Clip the predicted quantiles.")
_POSITIVE = replace(
    values.POSITIVE,
    remedy="Raise them to a small floor, as np.maximum(tau, 1e-6) does, or use Rectified(scaled=False).",
)


@pytree_dataclass
@dataclass(frozen=True)
class Rectified:
    """A threshold for each example, from a prediction of its score's quantile (Plassier et al. 2025).

    `features` are tau: for each example, a prediction of the `1 - alpha` quantile of its score, by a model
    fitted on other data. The threshold is `tau + quantile_threshold(scores - tau)`. For exchangeable examples
    coverage is at least `1 - alpha` whatever tau is. The better tau is, the more even it is across inputs.

    Paper: <https://arxiv.org/abs/2502.16336>

    Attributes:
        scaled: Use `tau * quantile_threshold(scores / tau)`, for positive tau.

    >>> scores, rule = jnp.array([[1.0], [4.0], [2.0], [8.0]]), jc.rules.Rectified()
    >>> calibration = jc.calibrate(scores, [0] * 4, 0.4, score=None, rule=rule, features=[1, 2, 1, 4])
    >>> print(calibration.threshold, calibration.predict([[5.0], [5.5]], features=[3, 3]).ravel())
    2.0 [ True False]
    """

    scaled: bool = field(default=False, metadata=STATIC)

    _traits = Traits(ignores_padding=True, reads_labels=False)

    def fit(self, examples: Examples, alpha: ArrayLike) -> Array:
        tau = self._tau(examples.features, wide_enough(examples.scores.dtype), examples.where)
        rectified = _rectified(examples.scores, tau, examples.where, self.scaled)
        return quantile_threshold(rectified, alpha, where=examples.where, method="select")

    def thresholds(self, state: Array, features: Array | None) -> Array:
        return _restored(state, self._tau(features, state.dtype, values.NOT_OFFERED), self.scaled)

    def _tau(self, features: Array | None, dtype: DTypeLike, where: Where) -> Array:
        tau = convert.cast(needed(features, self, "a predicted quantile of the score"), dtype)
        if tau.shape[1:] not in ((), (1,)):
            raise ValueError(
                f"rules.Rectified needs one number for each example, got features of shape {tau.shape}. "
                "Fit a quantile regression of the score on them, with other data, and pass its predictions."
            )
        rule = _POSITIVE if self.scaled else _FINITE
        return rule.require(tau.reshape(tau.shape[:1]), "features", where=where)


@jax.jit(static_argnames="scaled")
def _rectified(scores: Array, tau: Array, where: Array | None, scaled: bool) -> Array:
    """`scores - tau` or `scores / tau`, rounded up so that `_restored` gets back to each score."""
    scores = values.filled(scores, where, 0)
    # XLA would cancel a closed-over tau against itself, and so hide the rounding.
    tau = lax.optimization_barrier(values.filled(tau, where, 1))
    if scaled:
        origin = jnp.zeros_like(tau)
        _, above = tail_scores(origin, origin, (scores, scores), (tau, tau))
    else:
        _, above = tail_scores(tau, tau, (scores, scores), (None, None))
    return above


@jax.jit(static_argnames="scaled")
def _restored(q: Array, tau: Array, scaled: bool) -> Array:
    """The thresholds on the scores' own scale, of shape `q.shape + (n, 1)`."""
    q, tau = jnp.broadcast_arrays(q[..., None, None], tau[:, None])
    return tau * q if scaled else tau + q
