"""Venn-Abers probabilities, for every place that a test score can take at once.

The isotonic fit is the slope of the lower hull of the running count of label 1. With a label 1 inserted after
i examples, it is the largest of the hull's `tangents` from points 0..i. Label 0 is the mirror image.
"""

import math
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._inputs import arguments, convert, features, labelled, rounding, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32, ratio
from jaxconf._kernels.blocks import block_size, map_blocks
from jaxconf._kernels.counting import to_key
from jaxconf._kernels.hull import lower_corners, tangents
from jaxconf._kernels.order import any_unmasked, count_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_below_and_at_most
from jaxconf.regression._band import Interval

_LABEL = replace(
    values.BINARY,
    remedy="One score per example is for two classes: pass labels == positive_class, or (m, K) scores.",
)


def venn_abers(
    scores: ArrayLike, labels: ArrayLike, test_scores: ArrayLike, *, where: ArrayLike | None = None
) -> Interval:
    """Two probabilities of a label, `p0 < p1`, of which one is calibrated (Vovk and Petej 2014).

    They are the isotonic regression of the labels on the scores at the test score, after adding the test
    example with label 0 and with label 1. If the examples are exchangeable and the model was fitted without
    them, the one of the true label Y has `E[Y | p_Y] = p_Y`. The pair is no confidence interval for the true
    probability. For one number, use `probabilities`.

    With K classes, each is set against the rest, and its pair has that guarantee for the event that it is the
    true class. Only the order of the scores matters, and float64 ones keep theirs even with x64 off.

    Paper, by Vovk, Petej and Fedorova (2015): <https://arxiv.org/abs/1511.00213>

    Args:
        scores: `(m,)` outputs of a binary classifier, where a larger one favours label 1. Or `(m, K)`
            probabilities or log-probabilities of the classes.
        labels: `(m,)` booleans or zeros and ones; for K classes, integers in 0..K-1.
        test_scores: Outputs of any shape, or `(..., K)`, in the dtype of `scores`.
        where: `(m,)` mask of the examples that count.

    Returns:
        `Interval(p0, p1)` in the shape of `test_scores`, correctly rounded. NaN for traced bad input.

    >>> print(*jc.predictive.venn_abers([1, 2, 3, 4], [0, 1, 0, 1], [0, 5]))
    [0.  0.5] [0.5 1. ]
    """
    labelled.same_order(scores=scores, labels=labels, where=where)
    features.same_columns(labelled.column_names(scores), labelled.column_names(test_scores))
    scores, test_scores = _in_same_order(scores, test_scores)
    values.NUMBER.check(test_scores, "test_scores")
    if scores.ndim != 2 or scores.shape[1] < 2:
        scores, where = arguments.masked_vector(scores, "scores", where)
        labels = convert.floats(labels, "labels")
        shapes.same(scores=scores, labels=labels)
        return _binary(scores, _LABEL.check(labels, "labels", where=where), test_scores, where)
    m, num_labels = scores.shape
    if test_scores.shape[-1:] != (num_labels,):
        raise ValueError(
            f"test_scores must have shape (n, {num_labels}), a column per class as in scores, got shape "
            f"{test_scores.shape}. For one class against the rest, pass one column of each."
        )
    where = arguments.where(where, (m,))
    values.NUMBER.check(scores, "scores", where=where)
    return _by_class(scores, arguments.indices(labels, "labels", (m,), num_labels, where), test_scores, where)


def probabilities(
    scores: ArrayLike, labels: ArrayLike, test_scores: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """Each `venn_abers` pair merged into one probability, `p1 / (1 - p0 + p1)`. It takes the same arguments.

    For K classes the merged values are then scaled to sum to 1. None is 0, so their log loss is finite.
    Unlike the pairs, they have **no** guarantee.

    Returns:
        The probability of label 1, or of each class, in the shape of `test_scores`.

    >>> print(f"{jc.predictive.probabilities([1, 2, 3, 4], [0, 1, 0, 1], 5):.3f}")
    0.667
    """
    return _merge(
        *venn_abers(scores, labels, test_scores, where=where), len(shapes.of(scores, "scores")) == 2
    )


@jax.jit(static_argnums=2)
def _merge(p0: Array, p1: Array, by_class: bool) -> Array:
    merged = p1 / (1 - p0 + p1)
    return merged / merged.sum(axis=-1, keepdims=True) if by_class else merged


def _in_same_order(scores: ArrayLike, test_scores: ArrayLike) -> tuple[Array, ...]:
    """Both in one of JAX's floating dtypes. Where rounding could tie them, their ranks stand in for them."""
    convert.same_unit(scores=scores, test_scores=test_scores)
    cal, test = convert.view(scores, "scores"), convert.view(test_scores, "test_scores")
    wide = all(x.dtype.kind in "iu" or x.dtype == np.float64 for x in (cal, test))
    if not wide or convert.traced(cal, test) or (rounding.is_exact(cal) and rounding.is_exact(test)):
        return convert.comparable(scores=scores, test_scores=test_scores)
    both, dtype = np.append(cal, test), convert.float_dtype(cal)
    # Consecutive floats from the smallest normal one, because float32 cannot count past 2**24.
    ranks = np.unique(both, return_inverse=True)[1] + (1 << np.finfo(dtype).nmant)
    ranks = np.where(np.isnan(both), dtype.type(np.nan), ranks.astype(f"i{dtype.itemsize}").view(dtype))
    return cast(Array, ranks[: cal.size].reshape(cal.shape)), cast(
        Array, ranks[cal.size :].reshape(test.shape)
    )


@jax.jit
@on_whole_arrays
def _by_class(scores: Array, labels: Array, test_scores: Array, where: Array | None) -> Interval:
    def one(column: tuple[Array, Array, Array]) -> Interval:
        label, own, test = column
        return _binary(own, jnp.where(bad, jnp.nan, (labels == label).astype(jnp.float32)), test, where)

    bad = (labels < 0) | jnp.isnan(scores).any(axis=1)
    columns = jnp.arange(scores.shape[1], dtype=jnp.int32), scores.T, jnp.moveaxis(test_scores, -1, 0)
    pairs = map_blocks(
        jax.vmap(one), columns, block_size(scores.shape[0] + math.prod(test_scores.shape[:-1]))
    )
    return Interval(*(jnp.moveaxis(p, 0, -1) for p in pairs))


@jax.jit
@on_whole_arrays
def _binary(scores: Array, labels: Array, test_scores: Array, where: Array | None) -> Interval:
    scores, test_scores = at_least_float32(scores), at_least_float32(test_scores)
    m, dtype, wanted = count_unmasked(scores, where), scores.dtype, to_key(test_scores)
    # Among equal scores label 1 comes first. No corner can then fall between them, so they are pooled.
    table, is_zero = lax.sort((to_key(scores, where), labels != 1), num_keys=2, is_stable=False)
    x = jnp.minimum(jnp.arange(table.shape[0] + 1, dtype=jnp.int32), m)  # masked rows repeat the last point
    y = jnp.cumsum(jnp.pad(~is_zero, (1, 0)), dtype=jnp.int32)[x]
    corners = lower_corners(x, y)

    zeros = x - y
    mirrored = (m - x)[::-1], (zeros[-1] - zeros)[::-1], corners[::-1]
    rise, run = jax.vmap(tangents)(*map(jnp.stack, zip((x, y, corners), mirrored, strict=True)))
    slopes = ratio(jnp.stack([rise[0], run[1] - rise[1]]), run, dtype)
    p1, p0 = lax.cummax(slopes[0]), lax.cummin(slopes[1])[::-1]

    below, through = count_below_and_at_most(table, wanted)
    bad = any_unmasked(jnp.isnan(scores) | ~_LABEL.holds(labels), where) | jnp.isnan(test_scores)
    return Interval(jnp.where(bad, jnp.nan, p0[through]), jnp.where(bad, jnp.nan, p1[below]))
