"""The scores whose predictions are intervals. Each hands a model's outputs to the array functions."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import convert, labelled, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.regression._arrays import (
    absolute_score,
    asymmetric_interval,
    asymmetric_scores,
    cqr_score,
)
from jaxconf.regression._band import Interval
from jaxconf.regression._protocol import Outputs, Tails

_NARROWEST = 1e-6  # the scale of a band that is empty or crossed


def _tails(q: Tails) -> tuple[Array, Array]:
    return q if isinstance(q, tuple) else (q, q)


def _centred(outputs: Outputs, score: object) -> tuple[ArrayLike, ArrayLike | None]:
    if not isinstance(outputs, tuple):
        return outputs, None
    if len(outputs) != 2:
        raise ValueError(
            f"{type(score).__name__} takes predictions or a pair (pred, scale), got {len(outputs)} parts. "
            "For a band of quantiles, use CQR."
        )
    return outputs[0], outputs[1]


@pytree_dataclass
@dataclass(frozen=True, kw_only=True)
class Residual:
    """`|y - pred| / scale`, whose intervals are `pred ± q * scale` (Lei et al. 2018).

    The outputs are `pred`, or a tuple `(pred, scale)` with a positive scale that predicts the error. For
    exchangeable examples, coverage is at least `1 - alpha`.

    Paper: <https://arxiv.org/abs/1604.04173>

    Attributes:
        two_tailed: Calibrate the signed residuals on each side at half of alpha, for skewed errors.

    >>> calibration = jc.calibrate([1.0, 2.0, 3.0], [2.0, 4.0, 6.0], 0.25, score=jc.regression.Residual())
    >>> lower, upper = calibration.predict([1.0])
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    -2.0 4.0
    """

    two_tailed: bool = field(default=False, metadata=STATIC)

    def score(self, outputs: Outputs, y: ArrayLike) -> Tails:
        pred, scale = _centred(outputs, self)
        if self.two_tailed:
            return asymmetric_scores(pred, pred, y, lower_scale=scale, upper_scale=scale)
        return absolute_score(pred, y, scale=scale)

    def interval(self, outputs: Outputs, q: Tails) -> Interval:
        pred, scale = _centred(outputs, self)
        return asymmetric_interval(pred, pred, *_tails(q), lower_scale=scale, upper_scale=scale)


@pytree_dataclass
@dataclass(frozen=True, kw_only=True)
class CQR:
    """Conformalized quantile regression, which moves the ends of a band (Romano, Patterson and Candès 2019).

    The outputs are a tuple `(lower, upper)` of predicted quantiles, or an `(m, 2)` array of them. For
    exchangeable examples, coverage is at least `1 - alpha`, however poor the quantiles are.

    Paper: <https://arxiv.org/abs/1905.03222>

    Attributes:
        two_tailed: Calibrate each end by itself, at half of alpha.
        scaled: Move the ends in proportion to the band's width (CQR-r; Sesia and Candès 2020). With outputs
            `(lower, median, upper)`, each moves in proportion to its distance from the median (CQR-m). A
            width or distance below 1e-6 counts as that.

    >>> calibration = jc.calibrate(([0.0], [4.0]), [6.0], 0.5, score=jc.regression.CQR(scaled=True))
    >>> lower, upper = calibration.predict(([0.0], [2.0]))
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    -1.0 3.0
    """

    two_tailed: bool = field(default=False, metadata=STATIC)
    scaled: bool = field(default=False, metadata=STATIC)

    def score(self, outputs: Outputs, y: ArrayLike) -> Tails:
        labelled.same_order(outputs=outputs, y=y)
        lower, upper, scales = self._band(outputs)
        return (asymmetric_scores if self.two_tailed else cqr_score)(lower, upper, y, **scales)

    def interval(self, outputs: Outputs, q: Tails) -> Interval:
        labelled.same_order(outputs=outputs, q=q)
        lower, upper, scales = self._band(outputs)
        return asymmetric_interval(lower, upper, *_tails(q), **scales)

    def _band(self, outputs: Outputs) -> tuple[ArrayLike, ArrayLike, dict[str, Array]]:
        outputs = outputs if isinstance(outputs, tuple) else _columns(outputs)
        if not 2 <= len(outputs) <= 2 + self.scaled:
            raise ValueError(
                "CQR takes a tuple (lower, upper) or an (m, 2) array, and CQR(scaled=True) also takes "
                "(lower, median, upper). For point predictions, use Residual."
            )
        if not self.scaled:
            return outputs[0], outputs[-1], {}
        quantiles = [convert.floats(x, "outputs") for x in outputs]
        shapes.same(lower=quantiles[0], median=quantiles[1], upper=quantiles[-1])
        return outputs[0], outputs[-1], _gaps(quantiles)


def _columns(outputs: ArrayLike) -> tuple[ArrayLike, ...]:
    matrix = convert.view(outputs, "outputs")
    return tuple(matrix[..., i] for i in range(min(matrix.shape[-1], 4) if matrix.ndim > 1 else 0))


@jax.jit
def _gaps(quantiles: list[Array]) -> dict[str, Array]:
    q = [at_least_float32(x) for x in quantiles]
    gaps = {"lower_scale": q[1] - q[0], "upper_scale": q[-1] - q[-2]}
    return {side: jnp.maximum(gap, _NARROWEST) for side, gap in gaps.items()}
