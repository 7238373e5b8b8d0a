"""Outlier detection and selection with a controlled false discovery rate."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._core.multiple_tests import count_hypotheses, passes, step_up
from jaxconf._core.pvalues import pvalues
from jaxconf._core.rank import read_alpha
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.blocks import int_sum, map_entries
from jaxconf._kernels.order import count_unmasked
from jaxconf._kernels.placement import on_whole_arrays

__all__ = ["benjamini_hochberg", "e_benjamini_hochberg", "evalues", "select", "storey", "threshold_evalues"]

_E_VALUE = values.Requirement(lambda e: e >= 0, "be non-negative", "Pass e-values, not their logarithms.")
_RATIO_SCORE = replace(values.NON_NEGATIVE, remedy="threshold_evalues takes any scores.")
_TWO_OR_MORE = values.Requirement(
    lambda m: (m >= 2) & (m % 1 == 0), "be a whole number, at least 2", "With fewer, use benjamini_hochberg."
)


def benjamini_hochberg(p: ArrayLike, alpha: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Reject the j smallest of t p-values, for the largest j with `p_(j) <= j * alpha / t`.

    On the `pvalues` of independent test examples against clean calibration scores, the expected share of
    inliers among the rejected is at most `alpha` (Bates et al. 2023). Equality counts even where rounding
    hides it, as it often does for conformal p-values: a relative 5e-7 is forgiven in float32.

    Paper: <https://arxiv.org/abs/2104.08279>

    Args:
        p: `(t,)` p-values in [0, 1].
        alpha: False discovery rates in (0, 1).
        where: `(t,)` mask of the hypotheses that count. The others are never rejected.

    Returns:
        Booleans of shape `alpha.shape + (t,)`, True for an outlier. Traced bad input rejects nothing.

    >>> print(jc.outliers.benjamini_hochberg([0.01, 0.5, 0.04, 0.2], 0.1))
    [ True False  True False]
    """
    p, where = arguments.masked_vector(p, "p", where, values.P_VALUE)
    return step_up(p, read_alpha(alpha).value, where)


def storey(
    p: ArrayLike, alpha: ArrayLike, *, num_calibration: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """Storey's adaptive procedure: `benjamini_hochberg` at `alpha` over an estimate of the inliers' share.

    The estimate is `(1 + #{p >= lam}) / (t * (1 - lam))`, with `lam = floor((m + 2) / 2) / (m + 1)`. It finds
    more when outliers are many, and a little less when they are rare. The false discovery rate is at most
    `alpha` for the plain `pvalues` of one calibration set, if the inliers are exchangeable with it given the
    outliers and scores do not tie (Bates et al. 2023; Marandon, Lei, Mary and Roquain 2024). Nothing is
    claimed for smoothed, weighted or selection p-values.

    Paper: <https://arxiv.org/abs/2104.08279>

    Args:
        p: `(t,)` p-values from `pvalues`.
        alpha: False discovery rates in (0, 1).
        num_calibration: m, the number of calibration scores behind them. At least 2.
        where: `(t,)` mask of the hypotheses that count. The others are never rejected.

    Returns:
        As `benjamini_hochberg`.

    >>> print(jc.outliers.storey(jnp.array([1, 1, 2, 3, 4, 5, 8, 16]) / 20, 0.2, num_calibration=19).sum())
    6
    """
    p, where = arguments.masked_vector(p, "p", where, values.P_VALUE)
    m = arguments.scalar(num_calibration, "num_calibration", _TWO_OR_MORE)
    return _storey(p, read_alpha(alpha).value, m, where)


@jax.jit
@on_whole_arrays
def _storey(p: Array, alpha: Array, m: Array, where: Array | None) -> Array:
    p = at_least_float32(p)
    m, t = m.astype(p.dtype), count_hypotheses(p, where).astype(p.dtype)
    rank = jnp.floor(m / 2) + 1
    large = p * (m + 1) >= rank - 0.5  # half a rank lower, so that the rounding of p cannot matter
    count = int_sum(large if where is None else large & where).astype(p.dtype)
    return step_up(p, alpha * (t * (m + 1 - rank) / ((1 + count) * (m + 1))).astype(alpha.dtype), where)


def evalues(cal: ArrayLike, test_scores: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Conformal e-values `(m + 1) * s / (sum(cal) + s)`, with 0 / 0 read as 1 (Vovk 2025).

    The e-value of an example that is exchangeable with the calibration set has mean 1. Means of e-values
    are e-values, so several splits or seeds can be merged; their maximum or product is not one. The set
    `e < 1 / alpha` is wider than that of `pvalues`.

    Args:
        cal: `(m,)` finite calibration scores, none negative.
        test_scores: Such scores of any shape, in the dtype of `cal`.
        where: `(m,)` mask of the calibration scores that count.

    Returns:
        E-values in the shape of `test_scores`. NaN for traced bad input.

    >>> print(jc.outliers.evalues([1, 1, 2], [4.0, 0.0]))
    [2. 0.]
    """
    labelled.same_order(cal=cal, where=where)
    cal, test_scores = convert.comparable(cal=shapes.vector(cal, "cal"), test_scores=test_scores)
    cal, where = arguments.masked_vector(cal, "cal", where, _RATIO_SCORE)
    return _evalues(cal, _RATIO_SCORE.require(test_scores, "test_scores"), where)


@jax.jit
@on_whole_arrays
def _evalues(cal: Array, s: Array, where: Array | None) -> Array:
    s, total = at_least_float32(s), at_least_float32(cal).sum(where=where)
    empty = total + s == 0
    share = s / jnp.where(empty, 1, total + s)
    return jnp.where(empty, 1, (count_unmasked(cal, where) + 1).astype(s.dtype) * share)


def threshold_evalues(
    cal: ArrayLike, test_scores: ArrayLike, alpha: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """All-or-nothing e-values for outlier detection (Bashari, Epstein, Romano and Sesia 2023).

    T is the least score of either kind at which `benjamini_hochberg` at `alpha` would pass. Test scores from
    T up get `(m + 1) / (1 + #{cal >= T})`, and the others 0. For inliers that are exchangeable with the
    calibration set, the mean is at most 1. Average over splits or seeds, then use `e_benjamini_hochberg`.

    Paper: <https://arxiv.org/abs/2302.07294>

    Args:
        cal: `(m,)` calibration scores of inliers.
        test_scores: `(t,)` scores, in the dtype of `cal`.
        alpha: Levels in (0, 1). Before averaging, take about half of the false discovery rate. With one split
            and the rate itself, the result is that of `benjamini_hochberg` on `pvalues`.
        where: `(m,)` mask of the calibration scores that count.

    Returns:
        E-values of shape `alpha.shape + (t,)`. NaN for traced bad input.

    >>> print(jc.outliers.threshold_evalues(jnp.arange(1.0, 20.0), [25, 19.5, 18.5, 17, 10, 3], 0.25))
    [10. 10. 10.  0.  0.  0.]
    """
    labelled.same_order(cal=cal, where=where)
    cal, test_scores = convert.comparable(cal=shapes.vector(cal, "cal"), test_scores=test_scores)
    cal, where = arguments.masked_vector(cal, "cal", where)
    return _threshold_evalues(
        cal, arguments.vector(test_scores, "test_scores"), read_alpha(alpha).value, where
    )


@jax.jit
@on_whole_arrays
def _threshold_evalues(cal: Array, s: Array, alpha: Array, where: Array | None) -> Array:
    pool = jnp.concatenate([s, cal if where is None else jnp.where(where, cal, jnp.inf)])
    p, t = pvalues(cal, pool, where=where), count_hypotheses(s, None)
    rising, is_test = lax.sort((p, jnp.arange(p.shape[0], dtype=jnp.int32) < t), num_keys=1)
    rejected = jnp.maximum(is_test.cumsum(), 1).astype(p.dtype)  # complete at the last of each tie

    def one(alpha: Array) -> Array:
        # P-values fall as scores rise, so T is the score with the largest p-value that passes.
        cut = jnp.where(passes(rising, rejected, t, alpha), rising, 0).max(initial=0)
        e = jnp.where(p[: s.shape[0]] <= cut, 1 / cut, 0)
        return jnp.where(jnp.isnan(p).any() | jnp.isnan(alpha), jnp.nan, e)

    return map_entries(one, alpha)


def e_benjamini_hochberg(e: ArrayLike, alpha: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Reject the j largest of t e-values, for the largest j whose j-th largest is `>= t / (alpha * j)`.

    If each inlier's e-value has mean at most 1, the false discovery rate is at most `alpha` under **any**
    dependence (Wang and Ramdas 2022). The reciprocal of a p-value is not an e-value.

    Paper: <https://arxiv.org/abs/2009.02824>

    Args:
        e: `(t,)` non-negative e-values. A 0 is never rejected.
        alpha: False discovery rates in (0, 1).
        where: `(t,)` mask of the hypotheses that count. The others are never rejected.

    Returns:
        As `benjamini_hochberg`.

    >>> print(jc.outliers.e_benjamini_hochberg([30, 2, 13, 9, 0, 1], 0.25))
    [ True False  True  True False False]
    """
    e, where = arguments.masked_vector(e, "e", where, _E_VALUE)
    return _e_step_up(e, read_alpha(alpha).value, where)


@jax.jit
def _e_step_up(e: Array, alpha: Array, where: Array | None) -> Array:
    return step_up(1 / jnp.abs(at_least_float32(e)), alpha, where)  # abs, for -0.0


def select(
    cal_pred: ArrayLike,
    cal_y: ArrayLike,
    test_pred: ArrayLike,
    alpha: ArrayLike,
    *,
    cutoff: ArrayLike,
    where: ArrayLike | None = None,
) -> Array:
    """[Conformal selection](https://arxiv.org/abs/2210.01408) (Jin and Candès 2023) of high targets.

    It is `benjamini_hochberg` on `(1 + #{cal_y <= cutoff and cal_pred >= pred}) / (m + 1)`. For i.i.d.
    examples and a model fixed without them, however poor, the expected share of the selected whose target
    is at most the cutoff is at most `alpha`.

    Args:
        cal_pred: `(m,)` predictions. Larger must mean more promising.
        cal_y: `(m,)` targets. Keep those above the cutoff: they add power.
        test_pred: `(t,)` predictions for the candidates, in the dtype of `cal_pred`.
        alpha: False discovery rates in (0, 1).
        cutoff: A scalar. For one per example, subtract it from predictions and targets, and pass 0.
        where: `(m,)` mask of the calibration examples that count.

    Returns:
        Booleans of shape `alpha.shape + (t,)`, True for the selected. Traced bad input selects nothing.

    >>> print(jc.outliers.select([1, 2, 3, 4], [0, 0, 1, 1], [3.5, 0.5], 0.4, cutoff=0))
    [ True False]
    """
    labelled.same_order(cal_pred=cal_pred, cal_y=cal_y, where=where)
    cal_pred, test_pred = convert.comparable(cal_pred=cal_pred, test_pred=test_pred)
    cal_pred, where = arguments.masked_vector(cal_pred, "cal_pred", where)
    convert.same_unit(cal_y=cal_y, cutoff=cutoff)
    y, limit = arguments.masked_vector(cal_y, "cal_y", where)[0], arguments.scalar(cutoff, "cutoff")
    shapes.same(cal_pred=cal_pred, cal_y=y)
    # Rounding both alike can only count more targets as poor. Those that are on the host need none.
    exact = convert.view(cal_y, "cal_y"), convert.view(cutoff, "cutoff")
    if all(isinstance(x, np.ndarray) for x in exact) and exact[0].dtype != y.dtype:
        above = np.where(np.isnan(y), np.nan, exact[0] > exact[1])
        y, limit = convert.floats(above, "cal_y"), convert.floats(0, "cutoff")
    return _select(
        cal_pred, y, arguments.vector(test_pred, "test_pred"), read_alpha(alpha).value, limit, where
    )


@jax.jit
@on_whole_arrays
def _select(
    pred: Array, y: Array, test_pred: Array, alpha: Array, cutoff: Array, where: Array | None
) -> Array:
    scores = jnp.where(y > cutoff.astype(y.dtype), -jnp.inf, pred)
    scores = jnp.where(jnp.isnan(pred) | jnp.isnan(y) | jnp.isnan(cutoff), jnp.nan, scores)
    return step_up(pvalues(scores, test_pred, where=where), alpha, None)
