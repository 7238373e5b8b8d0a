"""Conformal thresholds, and the sets that they define."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._core.rank import ExactAlpha, known_rank, pac_rank, rank_among, read_alpha, read_probability
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.grouped import group_statistics
from jaxconf._kernels.order import any_unmasked, count_unmasked, order_statistic
from jaxconf._kernels.placement import on_whole_arrays


def conformal_rank(m: ArrayLike, alpha: ArrayLike) -> Array:
    """The rank `k = ceil((m + 1) * (1 - alpha))` of the threshold, in exact integer arithmetic.

    The float 0.7 is a little less than 7/10, so alpha stands for the largest number that it could have been
    rounded from. A Python float or float64 counts as `alpha + 2**-50`, which gives the rank that you meant at
    every m, also for `1 / 3` and `1 - 0.9`. A float32 counts as the largest `j / (m + 1)` that rounds to at
    most alpha. That is the rank that you meant up to m = 171,265 for two digits and 17,105 for three, and
    beyond it costs at most 6e-8 of coverage. A 16-bit alpha is refused.

    Args:
        m: Numbers of calibration examples, with `0 <= m` and `m + 1 < 2**31`. May be traced.
        alpha: Miscoverage levels in (0, 1).

    Returns:
        int32 ranks in 1..m+1, of shape `alpha.shape + m.shape`. Rank m + 1 means `+inf`; a bad traced
        alpha gets it too, and a bad traced m gets 2**31 - 1.

    References:
        Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018),
        [Distribution-Free Predictive Inference for Regression](https://arxiv.org/abs/1604.04173).

    >>> print(jc.conformal_rank(9, [0.1, 0.7, 0.05]))
    [ 9  3 10]
    """
    return _conformal_rank(arguments.sizes(m), read_alpha(alpha))


@jax.jit
def _conformal_rank(m: Array, exact_alpha: ExactAlpha) -> Array:
    k = rank_among(m, exact_alpha)
    valid = jnp.broadcast_to(m >= 0, k.shape)
    return jnp.where(valid, k, convert.MAX_EXAMPLES + 1)


def quantile_threshold(
    scores: ArrayLike,
    alpha: ArrayLike,
    *,
    where: ArrayLike | None = None,
    method: Literal["lexsort", "select"] | None = None,
) -> Array:
    """The split-conformal threshold: the `conformal_rank`-th smallest score, or `+inf` if there are too few.

    If the calibration and test examples are exchangeable and the score function was fixed without them,
    a test score is at most the threshold with probability at least `1 - alpha`, and exactly `k / (m + 1)`
    without ties. The gradient is one-hot at the chosen score, and zero at the sentinel.

    Args:
        scores: `(m,)` scores of the calibration examples' true labels. Larger is worse.
        alpha: Miscoverage levels in (0, 1).
        where: `(m,)` mask of the scores that count. The others may hold anything.
        method: By default the scores are sorted by (score, index). On CPU, the same element is found by
            counting under `vmap` and above 16,384 scores. `"lexsort"` always sorts, and `"select"` always
            counts on CPU. Values and gradients are equal in all three, and -0.0 ties with 0.0.

    Returns:
        Thresholds in the shape of `alpha` and the dtype of `scores`. NaN for traced bad input.

    References:
        Lei, G'Sell, Rinaldo, Tibshirani and Wasserman (2018),
        [Distribution-Free Predictive Inference for Regression](https://arxiv.org/abs/1604.04173).

    >>> print(jc.quantile_threshold(jnp.arange(1.0, 11.0), [0.3, 0.1, 0.05]))
    [ 8. 10. inf]
    """
    labelled.same_order(scores=scores, where=where)
    scores = convert.floats(shapes.vector(scores, "scores"), "scores")
    where = arguments.where(where, scores.shape)
    if method is not None:
        convert.option(method, "method", ("lexsort", "select"))
    k = known_rank(scores.shape[0], alpha) if where is None else None
    if k is None:
        q = threshold(scores, read_alpha(alpha), where, method)
    else:  # one rank reaches the device sooner than alpha's digits do
        q = _order_statistic(scores, k, None, method)
    values.NUMBER.check(scores, "scores", where=where)  # last, so that it runs while the kernel does
    return q


_order_statistic = jax.jit(on_whole_arrays(order_statistic), static_argnames="method")


@jax.jit(static_argnames="method")
@on_whole_arrays
def threshold(
    scores: Array, exact_alpha: ExactAlpha, where: Array | None = None, method: str | None = "select"
) -> Array:
    """The kernel of `quantile_threshold`."""
    k = rank_among(count_unmasked(scores, where), exact_alpha)
    return exact_alpha.guard(order_statistic(scores, k, where, method))


def set_mask(test_scores: ArrayLike, q: ArrayLike) -> Array:
    """The prediction sets `test_scores <= q`. A NaN on either side keeps the label in the set.

    With `q` from `quantile_threshold`, a set holds its true label with probability at least `1 - alpha`
    under that function's hypothesis.

    Args:
        test_scores: Scores of any shape, usually `(n, K)`, in the dtype of the calibration scores.
        q: A scalar, or an array with at least as many axes as `test_scores`: `q[:, None, None]` for
            several alphas, `q[None, :]` for one threshold per label, `q[:, None]` for one per example.
            Against one 1-D row, a 1-D `q` is read as one per label, so write `q[:, None]` for several alphas.

    References:
        Sadinle, Lei and Wasserman (2019), Least Ambiguous Set-Valued Classifiers with Bounded Error Levels.

    >>> print(jc.set_mask([[0.2, 0.5, 0.9]], 0.5))
    [[ True  True False]]
    """
    labelled.same_order(test_scores=test_scores, q=q)
    test_scores, q = convert.comparable(test_scores=test_scores, q=q)
    shapes.threshold(q, "q", test_scores, "test_scores")
    return within(test_scores, q)


@jax.jit
def within(scores: Array, q: Array) -> Array:
    """The kernel of `set_mask`."""
    return ~jnp.greater(*jnp.broadcast_arrays(scores, q))


def group_thresholds(
    scores: ArrayLike, groups: ArrayLike, alpha: ArrayLike, *, num_groups: int, where: ArrayLike | None = None
) -> Array:
    """One threshold per group, each from that group's own scores and count (Mondrian calibration).

    Coverage is at least `1 - alpha` within every group whose calibration and test examples are
    exchangeable. A group that is too small or absent gets `+inf`.

    Args:
        scores: `(m,)` calibration scores.
        groups: `(m,)` integers in 0..num_groups-1. The labels give class-conditional thresholds.
        alpha: Miscoverage levels in (0, 1).
        num_groups: The number of groups; static under `jit`.
        where: `(m,)` mask of the examples that count.

    Returns:
        Thresholds of shape `alpha.shape + (num_groups,)`. All are NaN for traced bad input.

    References:
        Vovk (2012),
        [Conditional Validity of Inductive Conformal Predictors](https://arxiv.org/abs/1209.2673).

    >>> print(jc.group_thresholds([1, 2, 3, 7], [0, 0, 0, 1], 0.25, num_groups=2))
    [ 3. inf]
    """
    labelled.same_rows(scores=scores, groups=groups, where=where)
    scores, where = arguments.masked_vector(scores, "scores", where)
    num_groups = convert.integer(num_groups, "num_groups", 1)
    groups = arguments.groups(groups, scores.shape, num_groups, where)
    return thresholds_by_group(scores, groups, read_alpha(alpha), where, num_groups)


@jax.jit(static_argnames="num_groups")
@on_whole_arrays
def thresholds_by_group(
    scores: Array, groups: Array, exact_alpha: ExactAlpha, where: Array | None, num_groups: int
) -> Array:
    """The kernel of `group_thresholds`."""
    # XLA would take seconds to fold a caller's closed-over arrays through the counts and sorts.
    scores, groups = lax.optimization_barrier(scores), lax.optimization_barrier(groups)
    where = jnp.ones_like(groups, bool) if where is None else where
    q = exact_alpha.guard(
        group_statistics(scores, groups, where, num_groups, lambda m: rank_among(m, exact_alpha))
    )
    bad = jnp.isnan(scores) | (groups < 0)
    return jnp.where(any_unmasked(bad, where), jnp.nan, q)


def pac_threshold(
    scores: ArrayLike, alpha: ArrayLike, *, delta: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """A threshold that covers at least `1 - alpha` for all but a fraction `delta` of calibration sets.

    Its rank is the smallest k with `P(Binomial(m, 1 - alpha) <= k - 1) >= 1 - delta`. The examples must
    be independent and identically distributed. When `alpha`, `delta` or `where` is traced, the
    probability is computed in alpha's dtype, and a call too close to decide gets the higher rank.

    Args:
        scores: `(m,)` calibration scores.
        alpha: Miscoverage levels in (0, 1).
        delta: The scalar probability, in (0, 1), of drawing a calibration set that falls short.
        where: `(m,)` mask of the scores that count.

    Returns:
        Thresholds in the shape of `alpha`; `+inf` if there are too few scores.

    References:
        Vovk (2012),
        [Conditional Validity of Inductive Conformal Predictors](https://arxiv.org/abs/1209.2673).

    >>> print(jc.pac_threshold(jnp.arange(1.0, 1001.0), 0.1, delta=0.1))
    913.0
    """
    scores, where = arguments.masked_vector(scores, "scores", where)
    exact_alpha, failure = read_alpha(alpha), read_probability(delta, "delta")
    m = len(scores) if where is None else where.sum(dtype=np.int32)
    k = pac_rank(m, len(scores), exact_alpha.value, failure.value)
    return _pac_threshold(scores, k, exact_alpha, failure, where)


@jax.jit
@on_whole_arrays
def _pac_threshold(
    scores: Array, k: Array, exact_alpha: ExactAlpha, failure: ExactAlpha, where: Array | None
) -> Array:
    return failure.guard(exact_alpha.guard(order_statistic(scores, k.astype(jnp.int32), where)))
