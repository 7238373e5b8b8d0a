"""The losses of multi-label outputs and segmentation masks."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf import scores
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, ratio
from jaxconf._kernels.blocks import block_size, int_sum, map_blocks
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_below
from jaxconf.risk._losses import INCREASING, increasing

_TARGETS = replace(values.BINARY, remedy="Threshold them, or leave an ignore label out with where=.")


def false_negative_rate(
    probs: ArrayLike, targets: ArrayLike, lambdas: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """The `(m, L)` losses for multi-label outputs or segmentation masks: the share of positives missed.

    The prediction at lambda is `set_mask(scores.lac(probs), lambda)`, all entries with `1 - p <= lambda`.
    The guarantee is that of the function that gets these losses. An example without positives has no such
    share, so its losses are NaN, and that function asks you to leave it out with its `where=`.

    Args:
        probs: `(m, ...)` probabilities, one per label or pixel.
        targets: The true masks, boolean or 0/1, in the same shape.
        lambdas: `(L,)` increasing settings.
        where: The entries that count, in the shape of `targets` or of its first axes. The others may hold
            anything.

    >>> print(jc.risk.false_negative_rate([[0.75, 0.25, 0.5]], [[1, 1, 0]], [0.0, 0.5, 1.0]))
    [[1.  0.5 0. ]]
    """
    labelled.same_order(probs=probs, targets=targets, where=where)
    probs = arguments.per_label(probs, "probs")
    targets = convert.array(targets, "targets")
    shapes.same(probs=probs, targets=targets)
    if probs.ndim < 2:
        raise ValueError(f"probs must have shape (m, ...), one row per example, got shape {probs.shape}.")
    where = arguments.where(where, probs.shape[: max(shapes.mask_rank(where), 1)])
    values.PROBABILITY.check(probs, "probs", where=where)
    if targets.dtype != bool:
        _TARGETS.check(targets, "targets", where=where)
    return _false_negative_rate(probs, targets, increasing(lambdas), where)


@jax.jit
@on_whole_arrays
def _false_negative_rate(probs: Array, targets: Array, lambdas: Array, where: Array | None) -> Array:
    def one(example: tuple[Array, Array, Array | None]) -> Array:
        p, target, mask = example
        target = target.astype(jnp.int8) if target.dtype == bool else target
        if mask is not None:
            p, target = (jnp.where(append_axes(mask, p.ndim - mask.ndim), x, 0) for x in (p, target))
        score, positive = scores.lac(p.ravel()), target.ravel() == 1
        found_from = count_below(lambdas.astype(score.dtype), score)
        found = jnp.cumsum(jax.ops.segment_sum(positive.astype(jnp.int32), found_from, len(lambdas)))
        loss = ratio(int_sum(positive) - found, int_sum(positive), score.dtype)  # NaN without positives
        valid = ~jnp.isnan(score[0]) & _TARGETS.holds(target).all() & INCREASING.holds(lambdas)
        return jnp.where(valid, loss, jnp.nan)

    return map_blocks(jax.vmap(one), (probs, targets, where), block_size(math.prod(probs.shape[1:])))
