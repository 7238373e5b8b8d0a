"""The numbers that a study reports for one method on one test set."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.reported_groups import read_groups
from jaxconf._inputs.weights import near_one
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf.metrics._judged import Judged, judge
from jaxconf.metrics._outcomes import volume_from
from jaxconf.metrics._values import Prediction

_STRETCH = 1024  # rows whose terms are added one at a time
_NON_NULL = replace(values.BINARY, remedy="Where -1 marks an outlier, pass labels == -1.")


def evaluate(
    prediction: Prediction,
    labels: ArrayLike,
    *,
    groups: ArrayLike | Mapping[str, ArrayLike] | None = None,
    num_groups: int | None = None,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> dict[str, Any]:
    """The coverage and size of any prediction on n test examples, as `compare` defines them.

    The first axis of `labels` holds the examples. One with several tokens, labels, pixels or outputs is
    covered if all of them are, and is left out if it has none.

    Args:
        prediction: Sets, an `Interval`, or any region with `contains` and `size`.
        labels: Class numbers, multi-hot labels in the shape of the sets, or real targets.
        groups: `(n,)` numbers from 0; or groups that may overlap, as an `(n, G)` boolean matrix or a
            dictionary of `(n,)` masks.
        num_groups: How many numbers `groups` can take. Needed only if they are traced or the last is absent.
        weights: `(n,)` non-negative weights for every mean, such as the likelihood ratio of a shift.
        where: A mask of the examples, or one in the shape of `labels`.

    Returns:
        Means with the prediction's leading axes, in an order that JAX's transforms keep: `coverage`; `size`,
        over the bounded predictions and `inf` if none is; and the shares that are `empty` and `unbounded`.
        Examples with several entries add `miss_rate`. Several outputs add `volume` and its logarithm
        `log_volume`. A volume past the range of float32 comes as a NumPy float64; under `jit` it is clipped,
        and only `log_volume` has it. A box, whose `size` is its mean width, adds `output_coverage`. Groups
        add `group_coverage`, which is NaN for an empty one, and is a dictionary if they came as one.

    >>> result = jc.metrics.evaluate(([0.0, 0.0], [2.0, jnp.inf]), [3.0, 3.0])
    >>> {name: float(value) for name, value in result.items()}
    {'coverage': 0.5, 'size': 2.0, 'empty': 0.0, 'unbounded': 0.5}
    """
    labelled.same_rows(prediction=prediction, labels=labels, groups=groups, weights=weights, where=where)
    judged = judge(prediction, labels, where)
    counted = None if where is None else judged.counted
    if weights is not None:
        weights = _read_weights(weights, judged.counted, counted)
    members, num_groups = read_groups(groups, num_groups, judged.counted.shape[0], counted)
    size_is_volume = judged.outcomes.volume is not None and judged.parts is None

    result = _evaluate(judged, weights, members, num_groups, size_is_volume)

    if "volume" in result and not convert.traced(result):
        result["volume"] = _unclipped(result["volume"], result["log_volume"])
        if size_is_volume:
            result["size"] = result["volume"]
    if isinstance(groups, Mapping):
        by_group = jnp.unstack(result["group_coverage"], axis=-1)
        result["group_coverage"] = OrderedDict(zip(groups, by_group, strict=True))
    return result


def _read_weights(weights: ArrayLike, examples: Array, where: Array | None) -> Array:
    given = convert.view(weights, "weights")
    shapes.same(labels=examples, weights=given)
    values.NON_NEGATIVE.check(given, "weights", where=where)
    (given,) = near_one(given, where=where)
    with np.errstate(over="ignore"):  # a masked weight may be anything
        return convert.floats(given, "weights")


def _unclipped(volume: Array, log_volume: Array) -> Array | np.ndarray:
    """A concrete volume, as a NumPy float64 if it is past the range of its own dtype."""
    logarithm = np.asarray(log_volume, np.float64)
    own = np.finfo(volume.dtype)
    is_clipped = np.isfinite(logarithm) & ((logarithm < np.log(own.tiny)) | (logarithm > np.log(own.max)))
    if not is_clipped.any():
        return volume
    wide = np.finfo(np.float64)
    with np.errstate(over="ignore"):
        unclipped = np.clip(np.exp(logarithm), wide.tiny, wide.max)
    return np.where(is_clipped, unclipped, np.asarray(volume, np.float64))


@jax.jit(static_argnames=("num_groups", "size_is_volume"))
@on_whole_arrays
def _evaluate(
    judged: Judged, weights: Array | None, groups: Array | None, num_groups: int, size_is_volume: bool
) -> dict[str, Any]:
    outcomes, counted, bad, parts = judged
    weights = counted.astype(float) if weights is None else _at_most_one(weights.astype(float), counted)
    weights = jnp.where(bad, jnp.nan, jnp.broadcast_to(weights, bad.shape))
    unbounded = jnp.isinf(outcomes.size)
    bounded_weights = weights * (~unbounded).astype(float)

    terms = {
        "coverage": _weighted(outcomes.covered, weights),
        "size": _weighted(outcomes.size, bounded_weights),
        "empty": _weighted(outcomes.empty, weights),
        "unbounded": _weighted(unbounded, weights),
    }
    if outcomes.missed is not None:
        terms["miss_rate"] = _weighted(outcomes.missed, weights)
    if outcomes.volume is not None:
        terms["volume"] = _weighted(outcomes.volume, bounded_weights)
    # One sum of all the terms compiles much sooner than a sum of each.
    total, total_bounded, *sums = jnp.stack([weights, bounded_weights, *terms.values()]).sum(axis=-1)
    none_is_bounded = (total_bounded == 0) & (total > 0)

    result = OrderedDict()
    for name, term_sum in zip(terms, sums, strict=True):
        if name in ("size", "volume"):
            result[name] = jnp.where(none_is_bounded, jnp.inf, _divide(term_sum, total_bounded))
        else:
            result[name] = _divide(term_sum, total)

    if outcomes.log_volume is not None:
        log_mean = _log_mean(outcomes.log_volume.astype(float), bounded_weights, total_bounded)
        log_mean = jnp.where(none_is_bounded, jnp.inf, log_mean)
        result["volume"] = volume_from(log_mean, result["volume"])
        result["log_volume"] = log_mean
        if size_is_volume:
            result["size"] = result["volume"]
    if parts is not None:
        axis = -parts.where.ndim
        observed = jnp.where(parts.where, append_axes(weights, parts.where.ndim - 1), 0)
        result["output_coverage"] = _divide(_weighted(parts.value, observed).sum(axis), observed.sum(axis))
    if groups is not None:
        result["group_coverage"] = _by_group(jnp.stack([terms["coverage"], weights]), groups, num_groups)
    return result


def _at_most_one(weights: Array, counted: Array) -> Array:
    """The weights over a power of two, so that their sum cannot overflow. NaN if a traced one is bad."""
    weights = jnp.where(counted, weights, 0)
    weights = jnp.where(values.NON_NEGATIVE.holds(weights), weights, jnp.nan)
    _, exponent = jnp.frexp(lax.stop_gradient(weights).max(initial=0))
    # In two steps, since the reciprocal of 1e38 is a denormal number, which XLA reads as zero.
    half = exponent // 2
    one = jnp.ones((), weights.dtype)
    return weights * jnp.ldexp(one, -half) * jnp.ldexp(one, half - exponent)


def _log_mean(logarithms: Array, weights: Array, total: Array) -> Array:
    """The logarithm of the weighted mean of some numbers, from their logarithms."""
    logarithms = jnp.where(weights == 0, -jnp.inf, logarithms)
    largest = lax.stop_gradient(logarithms).max(axis=-1, initial=-jnp.inf)
    shift = jnp.where(jnp.isfinite(largest), largest, 0)
    shifted_sum = (weights * jnp.exp(logarithms - shift[..., None])).sum(axis=-1)
    return shift + jnp.log(shifted_sum / total)


def _weighted(x: Array, weights: Array) -> Array:
    """Entries of weight 0 may hold anything."""
    return jnp.where(weights == 0, 0, x.astype(float)) * weights


def _divide(total: Array, count: Array) -> Array:
    """A true division. By the reciprocal of a constant count, as XLA would, 41 / 41 is less than 1."""
    return total / jnp.where(jnp.isnan(total), jnp.nan, count)


def _by_group(terms: Array, groups: Array, num_groups: int) -> Array:
    """The sum of `terms[0]` over that of `terms[1]`, within each group."""
    if groups.ndim == 2:
        covered, total = _sums_by_mask(terms, groups)
        return _divide(covered, total)
    covered, total = _sums_by_number(terms, groups, num_groups)
    weights = terms[1]
    bad = jnp.isnan(weights) | ((weights > 0) & jnp.broadcast_to(groups < 0, weights.shape))
    return jnp.where(bad.any(axis=-1, keepdims=True), jnp.nan, _divide(covered, total))


def _sums_by_mask(terms: Array, groups: Array) -> Array:
    """`_sums_by_number` for `(n, G)` masks. A matrix product may add one term at a time too."""
    n, num_groups = groups.shape
    num_stretches = n // _STRETCH + 1
    padding = 0, num_stretches * _STRETCH - n
    members = jnp.pad(groups.astype(terms.dtype), [padding, (0, 0)])
    members = members.reshape(num_stretches, _STRETCH, num_groups)
    terms = jnp.pad(terms, [*[(0, 0)] * (terms.ndim - 1), padding])
    terms = terms.reshape(*terms.shape[:-1], num_stretches, _STRETCH)
    return jnp.einsum("...sr,srg->...sg", terms, members, precision="highest").sum(axis=-2)


def _sums_by_number(terms: Array, groups: Array, num_groups: int) -> Array:
    """`(..., num_groups)` sums of `(..., n)` terms.

    A scatter adds one term at a time, and a float32 total stops growing at 2**24 times the term. So each
    stretch of rows has totals of its own, which are then added pairwise.
    """
    n = groups.shape[0]
    stretch = max(_STRETCH, num_groups)  # which keeps the totals no larger than the terms
    totals = jnp.zeros((n // stretch + 1, num_groups, *terms.shape[:-1]), terms.dtype)
    places = totals.at[jnp.arange(n, dtype=jnp.int32) // stretch, groups]
    totals = places.add(jnp.moveaxis(terms, -1, 0), mode="drop", wrap_negative_indices=False)
    return jnp.moveaxis(totals.sum(axis=0), 0, -1)


def discoveries(
    rejected: ArrayLike, non_null: ArrayLike, *, where: ArrayLike | None = None
) -> dict[str, Array]:
    """The false discovery proportion and the power of one multiple test. The mean of `fdp` is the FDR.

    Args:
        rejected: `(..., n)` booleans, such as those of `outliers.benjamini_hochberg`.
        non_null: `(n,)` booleans or 0/1, true for the real outliers.
        where: `(n,)` mask of the tests that count.

    Returns:
        `fdp`, the share of the rejections that are null, or 0 if there are none; and `power`, the share of
        the non-nulls that are rejected, or NaN if all are null.

    >>> result = jc.metrics.discoveries([True, True, False, False], [True, False, True, False])
    >>> print(result["fdp"], result["power"])
    0.5 0.5
    """
    labelled.same_order(rejected=rejected, non_null=non_null, where=where)
    found = convert.mask(rejected, "rejected")
    real = convert.floats(shapes.vector(non_null, "non_null"), "non_null")
    if found.shape[-1:] != real.shape:
        raise ValueError(
            f"rejected must have shape (..., {len(real)}), one entry for each of non_null, got {found.shape}."
        )
    where = arguments.where(where, real.shape)
    return _discoveries(found, _NON_NULL.require(real, "non_null", where=where), where)


@jax.jit
def _discoveries(rejected: Array, non_null: Array, where: Array | None) -> dict[str, Array]:
    found, real = rejected.astype(float), non_null.astype(float)
    real, null = (x if where is None else jnp.where(where, x, 0) for x in (real, 1 - real))
    true, false = ((found * jnp.broadcast_to(x, found.shape)).sum(axis=-1) for x in (real, null))
    return OrderedDict(fdp=_divide(false, jnp.maximum(true + false, 1)), power=_divide(true, real.sum()))
