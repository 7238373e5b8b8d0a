"""Thresholds and p-values under a known shift of distribution."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._core.draws import row_uniform
from jaxconf._core.rank import ExactAlpha, allowance, read_alpha, slack
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.values import Requirement
from jaxconf._inputs.weights import near_one
from jaxconf._kernels.arithmetic import add_exactly_then_round, at_least_float32, ratio
from jaxconf._kernels.counting import to_key
from jaxconf._kernels.order import any_unmasked, at_rank, count_unmasked, sort_order
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_at_most, count_below

_TEST_WEIGHT = Requirement(lambda w: w >= 0, "be non-negative", "Exponentiate log weights.")
_SOME_WEIGHT = Requirement(
    lambda w, counted: ((w > 0) & counted).any() | ~counted.any(),
    "not be all zero",
    "At least one calibration example needs a positive weight.",
)


def weighted_threshold(
    scores: ArrayLike,
    alpha: ArrayLike,
    *,
    weights: ArrayLike,
    test_weights: ArrayLike,
    where: ArrayLike | None = None,
) -> Array:
    """The smallest score t with `sum(weights[scores <= t]) >= (1 - alpha) * (sum(weights) + test_weight)`.

    It is `+inf` if there is none. Coverage is at least `1 - alpha` under covariate shift when the weights
    are the true ratio of test to calibration density (Tibshirani et al. 2019), and under label shift when
    they are the true ratio of label frequencies. Estimated weights give only approximate coverage.
    Equal weights give `quantile_threshold` exactly, and a common factor changes nothing.

    The sums forgive a relative error of 1e-6 in float32, or 2e-15 if alpha and the data are float64, so that
    an equality survives rounding. Equal weights get no such allowance, for m below 2**24 - 1 in float32.

    Paper: <https://arxiv.org/abs/1904.06019>

    Args:
        scores: `(m,)` calibration scores.
        alpha: Miscoverage levels in (0, 1).
        weights: `(m,)` finite, non-negative weights of the calibration examples, not all zero.
        test_weights: Non-negative weights on the same scale, of any shape: one per test example under
            covariate shift, one per label under label shift.
        where: `(m,)` mask of the examples that count.

    Returns:
        Thresholds of shape `alpha.shape + test_weights.shape`. NaN for traced bad input.

    >>> print(jc.weighted_threshold([1, 2, 3, 4], 0.45, weights=[6, 1, 1, 1], test_weights=[1, 30]))
    [ 1. inf]
    """
    labelled.same_order(scores=scores, weights=weights, where=where)
    scores, where = arguments.masked_vector(scores, "scores", where)
    weights, test_weights = checked_weights(weights, test_weights, scores, where)
    return _weighted_threshold(scores, read_alpha(alpha), weights, test_weights, where)


def weighted_pvalues(
    cal: ArrayLike,
    test_scores: ArrayLike,
    *,
    weights: ArrayLike,
    test_weights: ArrayLike,
    key: Array | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """P-values `(sum(weights[cal >= s]) + w) / (sum(weights) + w)` for a test score s of weight w.

    For independent examples, with weights that are the true ratio of test to calibration density, the true
    label's p-value is at most `alpha` with probability at most `alpha` (Tibshirani et al. 2019). That does
    not make Benjamini-Hochberg on them control the false discovery rate.

    Equal weights give `pvalues` exactly. Others give p-values that are low by 5e-7 of their size in float32,
    so that one which equals alpha is not rounded above it, and `pvalue_mask` gives the sets of
    `weighted_threshold`. If all the weights are zero, or w is infinite, the p-value is 1.

    Paper: <https://arxiv.org/abs/1904.06019>

    Args:
        cal: `(m,)` calibration scores.
        test_scores: Scores of any shape, in the dtype of `cal`.
        weights: `(m,)` finite, non-negative weights of the calibration examples.
        test_weights: Non-negative weights on the same scale: a scalar, or an array with the axes of
            `test_scores`, such as `w[:, None]` for one per example or `w[None, :]` for one per label.
        key: Counts w and the tied scores with a factor U, which makes the p-value exactly uniform. The last
            axis shares one U, as in `randomized_pvalues`; pass `scores[:, None]` for one score per example.
        where: `(m,)` mask of the calibration examples that count.

    Returns:
        P-values in the shape of `test_scores`. NaN for traced bad input.

    >>> p = jc.weighted_pvalues([1, 2, 2, 4], [2, 5], weights=[1, 2, 3, 4], test_weights=2)
    >>> print(f"{12 * p[0]:.3f} {12 * p[1]:.3f}")
    11.000 2.000
    """
    labelled.same_order(cal=cal, weights=weights, where=where)
    labelled.same_order(test_scores=test_scores, test_weights=test_weights)
    cal, test_scores = convert.comparable(cal=shapes.vector(cal, "cal"), test_scores=test_scores)
    cal, where = arguments.masked_vector(cal, "cal", where)
    values.NUMBER.check(test_scores, "test_scores")
    weights, test_weights = _as_weights(weights, test_weights, cal, where)
    found, wanted = test_weights.shape, test_scores.shape
    if found and (
        len(found) != len(wanted) or any(a not in (1, b) for a, b in zip(found, wanted, strict=True))
    ):
        raise ValueError(
            f"test_weights must be a scalar or have the axes of test_scores, {wanted}, got shape {found}. "
            "Write test_weights[:, None] for one per example, or test_weights[None, :] for one per label."
        )
    return _weighted_pvalues(convert.optional_key(key), cal, test_scores, weights, test_weights, where)


def checked_weights(
    weights: ArrayLike, test_weights: ArrayLike, scores: Array, where: Array | None
) -> tuple[Array, Array]:
    """Validate weights, of which at least one must be positive."""
    own, test = _as_weights(weights, test_weights, scores, where)
    _SOME_WEIGHT.check(own, "weights", cast(Array, np.ones(own.shape, bool) if where is None else where))
    return own, test


def _as_weights(
    weights: ArrayLike, test_weights: ArrayLike, scores: Array, where: Array | None
) -> tuple[Array, Array]:
    """Validate weights, and shift concrete ones by a power of two so that float32 can hold them."""
    own, test = convert.view(weights, "weights"), convert.view(test_weights, "test_weights")
    shapes.same(scores=scores, weights=own)
    values.NON_NEGATIVE.check(own, "weights", where=where)
    _TEST_WEIGHT.check(test, "test_weights")
    own, test = near_one(own, test, where=where)
    with np.errstate(over="ignore"):  # a test weight past float32 is as good as infinite
        return convert.floats(own, "weights"), convert.floats(test, "test_weights")


def _relative(where: Array | None, weights: Array, *others: Array) -> tuple[Array, list[Array]]:
    """Whether the weights are bad, and all of them over the largest, which makes equal ones exactly 1."""
    dtype = jnp.result_type(*(at_least_float32(x) for x in (weights, *others)))
    counted = jnp.ones_like(weights, bool) if where is None else where
    weights = jnp.where(counted, weights, 0)
    largest = weights.max(initial=0).astype(dtype)
    bad = ~(values.NON_NEGATIVE.holds(weights).all() & _SOME_WEIGHT.holds(weights, counted))
    mantissa, exponent = jnp.frexp(jnp.where(largest > 0, largest, 1))
    scaled = (jnp.ldexp(x.astype(dtype), -exponent) for x in (weights, *others))
    return bad, [jnp.where(x == mantissa, 1, x / mantissa) for x in scaled]


def _weight_of_largest(weights: Array, order: Array) -> Array:
    """For j in 0..m, the weight of the j largest scores. Adding from the top keeps small tails accurate."""
    return lax.cummax(add_exactly_then_round(jnp.cumsum, jnp.pad(weights[order][::-1], (1, 0))))


@jax.jit
@on_whole_arrays
def _weighted_threshold(
    scores: Array, exact_alpha: ExactAlpha, weights: Array, test_weights: Array, where: Array | None
) -> Array:
    bad, (weights, test) = _relative(where, *lax.stop_gradient((weights, test_weights)))
    order = sort_order(scores, where)
    heaviest = _weight_of_largest(weights, order)  # the test point's share may leave some of it uncovered
    spare = allowance(heaviest[-1] + test, lax.stop_gradient(exact_alpha))
    test, spare = jnp.broadcast_arrays(test, spare)
    spare = jnp.where(jnp.isinf(test), -1, spare - test)
    k = len(scores) + 1 - count_at_most(heaviest, spare)
    q = at_rank(scores, order, jnp.maximum(k, 1), count_unmasked(scores, where))
    bad |= any_unmasked(jnp.isnan(scores), where)
    return exact_alpha.guard(jnp.where(bad | ~_TEST_WEIGHT.holds(test), jnp.nan, q))


@jax.jit
@on_whole_arrays
def _weighted_pvalues(
    key: Array | None,
    cal: Array,
    test_scores: Array,
    weights: Array,
    test_weights: Array,
    where: Array | None,
) -> Array:
    bad = any_unmasked(jnp.isnan(cal) | ~values.NON_NEGATIVE.holds(weights), where)
    bad |= jnp.isnan(test_scores) | ~_TEST_WEIGHT.holds(test_weights)
    dtype = at_least_float32(cal).dtype
    weights = weights.astype(jnp.result_type(weights, dtype))
    _, (weights, own) = _relative(where, *lax.stop_gradient((weights, test_weights)))
    order = sort_order(cal, where)
    heaviest, table, wanted = (
        _weight_of_largest(weights, order),
        _key(cal, where)[order],
        _key(test_scores, None),
    )
    at_least, total = heaviest[len(cal) - count_below(table, wanted)], heaviest[-1] + own
    defined = (total > 0) & (total < jnp.inf)
    p = jnp.where(defined, _share(at_least + own, total, dtype), 1)
    if key is not None:
        above, u = heaviest[len(cal) - count_at_most(table, wanted)], row_uniform(key, p)
        p = jnp.minimum(
            jnp.where(defined, (above + u * (at_least - above + own)) / total, u).astype(dtype), p
        )
    return jnp.where(bad, jnp.nan, p)


def _key(scores: Array, where: Array | None) -> Array:
    """Integers in the order of the scores, which tie wherever `set_mask` would find the scores equal."""
    return to_key(at_least_float32(jnp.where(scores == 0, 0, scores)), where)


def _share(part: Array, total: Array, dtype: np.dtype) -> Array:
    """`part / total`: correctly rounded for whole numbers, and otherwise lowered by half of the slack."""
    whole = (part == jnp.floor(part)) & (total == jnp.floor(total)) & (total < 2.0**31)
    count, out_of = (jnp.where(whole, x, 1).astype(jnp.int32) for x in (part, total))
    real = jnp.where(part == total, 1, part / total * (1 - slack(total) / 2))
    return jnp.where(whole, ratio(count, out_of, dtype), real.astype(dtype))


def effective_sample_size(weights: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """`sum(w)**2 / sum(w**2)`: how many equally weighted examples the weighted ones are worth.

    The coverage of `weighted_threshold` varies about as much as it would with this many examples.
    It is 0 for no examples, and NaN for traced bad weights.

    >>> print(jc.effective_sample_size([2.0, 2.0, 0.0]))
    2.0
    """
    labelled.same_order(weights=weights, where=where)
    own = convert.view(shapes.vector(weights, "weights"), "weights")
    where = arguments.where(where, own.shape)
    return _effective_sample_size(checked_weights(own, 0.0, own, where)[0], where)


@jax.jit
def _effective_sample_size(weights: Array, where: Array | None) -> Array:
    bad, (weights,) = _relative(where, weights)
    return jnp.where(bad, jnp.nan, weights.sum() ** 2 / jnp.maximum((weights**2).sum(), 1))
