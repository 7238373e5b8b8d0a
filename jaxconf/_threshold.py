"""Conformal thresholds, and the sets that they define."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf import _checks, _rank, _select
from jaxconf._checks import ArrayLike
from jaxconf._placement import gathered
from jaxconf._rank import Level

_FEW_GROUPS = 48  # up to here, one vectorised search per group beats a joint search that scatters


def conformal_rank(m: ArrayLike, alpha: ArrayLike) -> Array:
    """The rank `k = ceil((m + 1) * (1 - alpha))` of the threshold, in exact integer arithmetic.

    Args:
        m: Numbers of calibration examples, with `0 <= m` and `m + 1 < 2**31`. May be traced.
        alpha: Miscoverage levels in (0, 1).

    Returns:
        int32 ranks in 1..m+1, of shape `alpha.shape + m.shape`. Rank m + 1 means `+inf`; a bad traced
        alpha gets it too, and a bad traced m gets 2**31 - 1.

    >>> print(jc.conformal_rank(9, [0.1, 0.7, 0.05]))
    [ 9  3 10]
    """
    return _conformal_rank(sizes(m), _rank.level(alpha))


def sizes(m: ArrayLike) -> _checks.Data:
    """Validate numbers of calibration examples."""
    counts = _checks.array(m, "m")
    low, high = _checks.extent(counts)
    _checks.within_size_limit(high, "m")
    if not jnp.issubdtype(counts.dtype, jnp.integer):
        raise TypeError(f"m must be an integer count of examples, got dtype {counts.dtype}.")
    if low < 0:
        raise ValueError(f"m must be a non-negative count of examples, got {low:g}.")
    if counts.dtype.itemsize > 4:
        counts = counts.clip(-1 if counts.dtype.kind == "i" else 0, _checks.MAX_EXAMPLES + 1)
    return _checks.cast(counts, np.int32)


@jax.jit
def _conformal_rank(m: Array, level: Level) -> Array:
    k = _rank.rank(m, level)
    valid = jnp.broadcast_to((m >= 0) & (m <= _checks.MAX_EXAMPLES), k.shape)
    return jnp.where(valid, k, _checks.MAX_EXAMPLES + 1)


def quantile_threshold(
    scores: ArrayLike,
    alpha: ArrayLike,
    *,
    where: ArrayLike | None = None,
    method: Literal["lexsort", "select"] = "lexsort",
) -> Array:
    """The split-conformal threshold: the `conformal_rank`-th smallest score, or `+inf` if there are too few.

    If the calibration and test examples are exchangeable and the score function was fixed without them,
    a test score is at most the threshold with probability at least `1 - alpha`, and exactly `k / (m + 1)`
    without ties (Lei et al. 2018). The gradient is one-hot at the chosen score, and zero at the sentinel.

    Args:
        scores: `(m,)` scores of the calibration examples' true labels. Larger is worse.
        alpha: Miscoverage levels in (0, 1).
        where: `(m,)` mask of the scores that count. The others may hold anything.
        method: `"lexsort"` sorts by (score, index). `"select"` finds the same element by counting, which
            is much faster on CPU.

    Returns:
        Thresholds in the shape of `alpha` and the dtype of `scores`. NaN for traced bad input.

    >>> print(jc.quantile_threshold(jnp.arange(1.0, 11.0), [0.3, 0.1, 0.05]))
    [ 8. 10. inf]
    """
    scores, where = _checks.calibration_scores(scores, "scores", where)
    return threshold(
        scores, _rank.level(alpha), where, _checks.option(method, "method", ("lexsort", "select"))
    )


@jax.jit(static_argnames="method")
def threshold(scores: Array, level: Level, where: Array | None = None, method: str = "select") -> Array:
    """The kernel of `quantile_threshold`."""
    k = _rank.rank(_select.count(scores, where), level)
    return level.guard(_select.order_statistic(scores, k, where, method))


def set_mask(test_scores: ArrayLike, q: ArrayLike) -> Array:
    """The prediction sets `test_scores <= q`. A NaN on either side keeps the label in the set.

    With `q` from `quantile_threshold`, a set holds its true label with probability at least `1 - alpha`
    under that function's hypothesis.

    Args:
        test_scores: Scores of any shape, usually `(n, K)`, in the dtype of the calibration scores.
        q: A scalar, or an array with at least as many axes as `test_scores`: `q[:, None, None]` for
            several alphas, `q[None, :]` for one threshold per label, `q[:, None]` for one per example.

    >>> print(jc.set_mask([[0.2, 0.5, 0.9]], 0.5))
    [[ True  True False]]
    """
    test_scores, q = _checks.comparable(test_scores=test_scores, q=q)
    _checks.threshold(q, "q", test_scores, "test_scores")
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

    >>> print(jc.group_thresholds([1, 2, 3, 7], [0, 0, 0, 1], 0.25, num_groups=2))
    [ 3. inf]
    """
    scores, where = _checks.calibration_scores(scores, "scores", where)
    num_groups = _checks.integer(num_groups, "num_groups", 1)
    groups = _checks.indices(groups, "groups", scores.shape, num_groups, where)
    return _group_thresholds(scores, gathered(groups), _rank.level(alpha), where, num_groups)


@jax.jit(static_argnames="num_groups")
def _group_thresholds(
    scores: Array, groups: Array, level: Level, where: Array | None, num_groups: int
) -> Array:
    where = jnp.ones_like(groups, bool) if where is None else where
    if num_groups <= _FEW_GROUPS or len(scores) == 0:
        each = jnp.arange(num_groups, dtype=jnp.int32)
        q = jnp.moveaxis(jax.lax.map(lambda g: threshold(scores, level, where & (groups == g)), each), 0, -1)
    else:
        members = jnp.where(where, groups, num_groups)
        q = level.guard(_select.group_statistics(scores, members, num_groups, lambda m: _rank.rank(m, level)))
    bad = jnp.isnan(scores) | (groups < 0) | (groups >= num_groups)
    return jnp.where(_select.any_unmasked(bad, where), jnp.nan, q)


def pac_threshold(
    scores: ArrayLike, alpha: ArrayLike, *, delta: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """A threshold that covers at least `1 - alpha` for all but a fraction `delta` of calibration sets.

    Its rank is the smallest k with `P(Binomial(m, 1 - alpha) <= k - 1) >= 1 - delta` (Vovk 2012). The
    examples must be independent and identically distributed. When `alpha`, `delta` or `where` is traced,
    the probability is computed in alpha's dtype, and a call too close to decide gets the higher rank.

    Args:
        scores: `(m,)` calibration scores.
        alpha: Miscoverage levels in (0, 1).
        delta: The scalar probability, in (0, 1), of drawing a calibration set that falls short.
        where: `(m,)` mask of the scores that count.

    Returns:
        Thresholds in the shape of `alpha`; `+inf` if there are too few scores.

    >>> print(jc.pac_threshold(jnp.arange(1.0, 1001.0), 0.1, delta=0.1))
    913.0
    """
    scores, where = _checks.calibration_scores(scores, "scores", where)
    level, failure = _rank.level(alpha), scalar_level(delta, "delta")
    m = len(scores) if where is None else where.sum(dtype=np.int32)
    k = _rank.pac_rank(m, len(scores), level.alpha, failure.alpha)
    return _pac_threshold(scores, k, level, failure, where)


def scalar_level(value: ArrayLike, name: str) -> Level:
    """Validate one probability in (0, 1)."""
    _checks.scalar(value, name)
    return _rank.level(value, name)


@jax.jit
def _pac_threshold(scores: Array, k: Array, level: Level, failure: Level, where: Array | None) -> Array:
    return failure.guard(level.guard(_select.order_statistic(scores, k.astype(jnp.int32), where)))
