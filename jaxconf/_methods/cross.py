"""P-values from models that each held one fold out."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.draws import row_uniform
from jaxconf._core.pvalues import smoothed
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32, ratio
from jaxconf._kernels.order import SortedGroups, any_unmasked, count_unmasked
from jaxconf._kernels.placement import on_whole_arrays, varying_as
from jaxconf._kernels.sorted_table import count_in_stretch


def cross_pvalues(
    cal: ArrayLike,
    test_scores: ArrayLike,
    *,
    folds: ArrayLike,
    key: Array | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Cross-conformal p-values, which need no separate calibration set (Vovk 2015).

    Each example's score is compared with the test score of the model that held that example out:
    `(1 + #{i: cal[i] >= test_scores[folds[i]]}) / (m + 1)`. With one fold this is `pvalues`. For exchangeable
    examples, equal folds and a fit that ignores the examples' order, `pvalue_mask` covers at least
    `1 - 2 * alpha - sqrt(2 / m)` (Barber et al. 2021); in practice it is near `1 - alpha`.

    Paper: <https://arxiv.org/abs/1208.0806>

    Args:
        cal: `(m,)` true-label scores, each from the model that held its example out.
        test_scores: `(num_folds, n, K)` scores of each of those models. Give a randomized score the same key
            for all of them.
        folds: `(m,)` integers in 0..num_folds-1, the fold that held each example out.
        key: A random key to break ties as `randomized_pvalues` does, with one U per example.
        where: `(m,)` mask of the examples that count.

    Returns:
        `(n, K)` p-values. NaN for traced bad input.

    >>> print(jc.cross_pvalues([1, 2, 5], [[[1.5, 3.0]], [[4.0, 6.0]]], folds=[0, 0, 1]))
    [[0.75 0.25]]
    """
    labelled.same_rows(cal=cal, folds=folds, where=where)
    labelled.same_order(test_scores=test_scores)
    cal, test_scores = convert.comparable(cal=shapes.vector(cal, "cal"), test_scores=test_scores)
    cal, where = arguments.masked_vector(cal, "cal", where)
    if test_scores.ndim < 3 or test_scores.shape[0] == 0:
        raise ValueError(
            f"test_scores must have shape (num_folds, n, K), got shape {test_scores.shape}. Stack the scores "
            "of the folds' models, and write test_scores[..., None] for one score per example."
        )
    values.NUMBER.check(test_scores, "test_scores")
    folds = arguments.indices(folds, "folds", cal.shape, test_scores.shape[0], where)
    return _cross_pvalues(convert.optional_key(key), cal, test_scores, folds, where)


@jax.jit
@on_whole_arrays
def _cross_pvalues(
    key: Array | None, cal: Array, test_scores: Array, folds: Array, where: Array | None
) -> Array:
    cal, test_scores, num_folds = at_least_float32(cal), at_least_float32(test_scores), test_scores.shape[0]
    pool = SortedGroups.of(cal, folds if where is None else jnp.where(where, folds, num_folds), num_folds)
    # The first counts the scores below a test score. The second is needed only to break ties.
    comparisons = [jnp.less] if key is None else [jnp.less, jnp.less_equal]

    def add_fold(counts: Array, fold: tuple[Array, Array, Array]) -> tuple[Array, None]:
        start, stop, scores = fold
        found = [count_in_stretch(pool.scores, start, stop, scores, passes) for passes in comparisons]
        return counts + jnp.stack(found), None

    zero = varying_as(jnp.zeros_like(test_scores[0], jnp.int32), pool.scores, pool.starts)
    each_fold = pool.starts[:-1], pool.starts[1:], test_scores
    counts, _ = lax.scan(add_fold, jnp.stack([zero for _ in comparisons]), each_fold)
    m = count_unmasked(cal, where)
    p = from_counts(key, m - counts[0], m - counts[-1], m, cal.dtype)
    bad = any_unmasked(jnp.isnan(cal) | (folds < 0), where) | jnp.isnan(test_scores).any(axis=0)
    return jnp.where(bad, jnp.nan, p)


def from_counts(key: Array | None, at_least: Array, above: Array, m: Array, dtype: jnp.dtype) -> Array:
    """The p-values of `(..., K)` test scores, given how many of m others are at least, and above, each."""
    p = ratio(at_least + 1, m + 1, dtype)
    return p if key is None else smoothed(row_uniform(key, p), p, above, 1 + at_least - above, m)
