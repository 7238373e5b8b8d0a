"""Conformal p-values, and the sets that they define."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxconf._core.draws import row_uniform
from jaxconf._core.rank import FLOAT64_MARGIN, read_alpha
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, at_least_float32, ratio
from jaxconf._kernels.blocks import entrywise, size_or_inf
from jaxconf._kernels.counting import to_key
from jaxconf._kernels.order import any_unmasked, count_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.row_sort import sort_keys
from jaxconf._kernels.sorted_table import count_below, count_below_and_at_most, needs_sorting

_P_VALUE_OR_NAN = dataclasses.replace(values.P_VALUE, holds=lambda p: values.P_VALUE.holds(p) | (p != p))


def pvalues(cal: ArrayLike, test_scores: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Conformal p-values `(1 + #{cal >= s}) / (m + 1)`, correctly rounded.

    If the calibration and test examples are exchangeable and the score function was fixed without them,
    the true label's p-value is at most `alpha` with probability at most `alpha`.

    Args:
        cal: `(m,)` calibration scores.
        test_scores: Scores of any shape, in the dtype of `cal`.
        where: `(m,)` mask of the calibration scores that count.

    Returns:
        P-values in the shape of `test_scores`: float64 for float64 scores, else float32. NaN for traced
        bad input.

    References:
        Vovk, Gammerman and Shafer (2005), Algorithmic Learning in a Random World.

    >>> print(jc.pvalues([1, 2, 2, 3], [2.5, 2.0]))
    [0.4 0.8]
    """
    labelled.same_order(cal=cal, where=where)
    return _pvalues(None, *_validate(cal, test_scores, where))


def randomized_pvalues(
    key: Array, cal: ArrayLike, test_scores: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """Smoothed p-values `(#{cal > s} + U * (1 + #{cal = s})) / (m + 1)`.

    Under the hypothesis of `pvalues` the true label's p-value is exactly uniform, ties included, so the
    sets cover exactly `1 - alpha`. They are never larger than the plain sets.

    Args:
        key: A random key, independent of the data.
        cal: `(m,)` calibration scores.
        test_scores: `(..., K)` scores. The labels of one example share one U, so a 1-D array is one
            example; pass `scores[:, None]` for one score per example.
        where: `(m,)` mask of the calibration scores that count.

    References:
        Vovk, Gammerman and Shafer (2005), Algorithmic Learning in a Random World.

    >>> p = jc.randomized_pvalues(jax.random.key(0), [1, 2, 2, 3], [[2.5, 2.5]])
    >>> bool(0.2 < p[0, 0] == p[0, 1] <= 0.4)
    True
    """
    labelled.same_order(cal=cal, where=where)
    return _pvalues(convert.key(key), *_validate(cal, test_scores, where))


def _validate(
    cal: ArrayLike, test_scores: ArrayLike, where: ArrayLike | None
) -> tuple[Array, Array, Array | None]:
    cal, test_scores = convert.comparable(cal=shapes.vector(cal, "cal"), test_scores=test_scores)
    cal, where = arguments.masked_vector(cal, "cal", where)
    values.NUMBER.check(test_scores, "test_scores")
    return cal, test_scores, where


class _Table(NamedTuple):
    """Calibration scores, ready to be looked up."""

    keys: Array  # in any order; those of masked scores are the largest
    m: Array
    has_nan: Array


@jax.jit
@on_whole_arrays
def _pvalues(key: Array | None, cal: Array, test_scores: Array, where: Array | None) -> Array:
    cal = at_least_float32(cal)
    test_scores = lax.stop_gradient(at_least_float32(test_scores))
    table = _Table(_key(cal, where), count_unmasked(cal, where), any_unmasked(jnp.isnan(cal), where))
    u = None if key is None else row_uniform(key, test_scores)
    return entrywise(_look_up)(table, test_scores, u)


def smoothed(u: Array, p: Array, above: Array, tied: Array, m: Array) -> Array:
    """`(above + u * tied) / (m + 1)`, which rounding must not lift over the plain `p`."""
    mass = above.astype(p.dtype) + u * tied.astype(p.dtype)
    return jnp.minimum(mass / (m + 1).astype(p.dtype), p)


def _look_up(table: _Table, test_scores: Array, u: Array | None) -> Array:
    """The p-values of the test scores, smoothed by `u` if it is given."""
    keys, m, has_nan = table
    wanted = _key(test_scores, None)
    if needs_sorting(keys, wanted):
        keys = sort_keys(keys)
    if u is None:
        p = _plain_pvalues(count_below(keys, wanted), m, len(keys), test_scores.dtype)
    else:
        below, at_most = count_below_and_at_most(keys, wanted)
        plain = _plain_pvalues(below, m, len(keys), test_scores.dtype)
        p = smoothed(u, plain, above=m - at_most, tied=1 + at_most - below, m=m)
    return jnp.where(has_nan | jnp.isnan(test_scores), jnp.nan, p)


def _plain_pvalues(below: Array, m: Array, capacity: int, dtype: DTypeLike) -> Array:
    """`(m + 1 - below) / (m + 1)`, for counts that are at most `capacity`."""
    if size_or_inf(below.size) <= capacity:
        return ratio(m + 1 - below, m + 1, dtype)
    # Exact division is slow, so with more queries than possible counts, each count is divided once.
    counts = jnp.arange(capacity + 1, dtype=jnp.int32)
    quotients = ratio(jnp.maximum(m + 1 - counts, 0), m + 1, dtype)
    return quotients.at[below].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _key(scores: Array, where: Array | None) -> Array:
    # Where the hardware compares denormals as zero, so that `set_mask` does, they must tie here too.
    return to_key(jnp.where(scores == 0, 0, scores), where)


def pvalue_mask(p: ArrayLike, alpha: ArrayLike) -> Array:
    """The prediction sets `p > alpha`. A NaN keeps the label in the set.

    On `pvalues` this gives the same sets, and so the same guarantee, as `set_mask` at the
    `quantile_threshold`.

    Args:
        p: P-values in [0, 1], of any shape.
        alpha: Miscoverage levels in (0, 1).

    Returns:
        Booleans of shape `alpha.shape + p.shape`.

    References:
        Vovk, Gammerman and Shafer (2005), Algorithmic Learning in a Random World.

    >>> print(jc.pvalue_mask([0.1, 0.4], 0.1))
    [False  True]
    """
    return _pvalue_mask(_P_VALUE_OR_NAN.require(convert.floats(p, "p"), "p"), read_alpha(alpha).value)


@jax.jit
def _pvalue_mask(p: Array, alpha: Array) -> Array:
    p = at_least_float32(p)
    if p.dtype == alpha.dtype == jnp.float64:
        alpha += FLOAT64_MARGIN
    else:
        p, alpha = p.astype(jnp.float32), alpha.astype(jnp.float32)
    alpha = jnp.minimum(alpha, 1 - jnp.finfo(alpha.dtype).epsneg)  # rounding must not reject p = 1
    return ~jnp.less_equal(*jnp.broadcast_arrays(p, append_axes(alpha, p.ndim)))
