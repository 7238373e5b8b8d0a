"""What became of each example: the definitions that `compare` and `evaluate` share.

These are kernels. They take validated arrays for one alpha, whose first axis is the examples'.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxconf._kernels.arithmetic import at_least_float32, take_labels
from jaxconf._kernels.blocks import int_sum


class Outcomes(NamedTuple):
    """A value for each example."""

    covered: Array
    size: Array  # infinite if unbounded
    empty: Array
    volume: Array | None = None  # for targets with several outputs
    missed: Array | None = None  # for examples with several entries: the share that their sets miss
    log_volume: Array | None = None  # beside `volume`, which is clipped to the range of its dtype


class Extent(NamedTuple):
    """How large each region is, or each part of a box."""

    size: Array
    empty: Array  # a single point has size 0, but is not empty
    log_size: Array | None = None  # from a region whose size may be past the range of its dtype


def of_sets(sets: Array, labels: Array, where: Array | None = None) -> Outcomes:
    """For class numbers in the shape of all the sets' axes but the last, or booleans in the sets' shape.

    An example with several entries is covered if all that `where`, in the labels' shape, keeps are. Its size
    is its number of labels or pixels, or for class numbers the mean size of its entries' sets.
    """
    if labels.ndim == 1:
        size = int_sum(sets)
        return Outcomes(take_labels(sets, labels), size, size == 0)
    axes, kept = tuple(range(1, labels.ndim)), jnp.ones_like(labels, bool) if where is None else where
    if labels.shape == sets.shape:
        entries, hits, size = labels & kept, sets, int_sum(sets & kept, axes)
    else:
        entries, hits = kept, take_labels(sets, labels)
        size = _share(int_sum(jnp.where(kept, int_sum(sets), 0), axes), int_sum(kept, axes))
    misses = int_sum(entries & ~hits, axes)
    return Outcomes(misses == 0, size, size == 0, missed=_share(misses, int_sum(entries, axes)))


def _share(part: Array, whole: Array) -> Array:
    return part.astype(float) / jnp.maximum(whole, 1).astype(float)


def of_regions(region: Any, targets: tuple[Array, Array], where: Array | None = None) -> Outcomes:
    """For an `Interval`, or anything with `contains` and `size`, and the `bracket` of the targets.

    A region that has a part for each output is a box. It covers if all the parts that `where`, in the
    targets' shape, keeps do. Its size is their mean, and its volume their product.
    """
    below, above = targets
    if hasattr(region, "contains"):
        hits = region.contains(below) & region.contains(above)
        extent = extent_of(region, at_least_float32(region.size()))
    else:
        lower, upper = map(at_least_float32, region)
        hits = (lower <= at_least_float32(below)) & (at_least_float32(above) <= upper)
        extent = Extent(size=jnp.where(upper > lower, upper - lower, 0), empty=lower > upper)
    return of_parts(hits, extent, where, several_outputs=below.ndim > 1)


def extent_of(region: Any, size: Array) -> Extent:
    """That of a region with this `size()`. Its methods `is_empty` and `log_size` are optional."""
    empty = region.is_empty() if hasattr(region, "is_empty") else size == 0
    log_size = region.log_size() if hasattr(region, "log_size") else None
    return Extent(size, empty, log_size)


def of_parts(hits: Array, extent: Extent, where: Array | None, several_outputs: bool) -> Outcomes:
    """`of_regions`, from what is known of each region, or of each part of a box."""
    size, empty, log_size = extent
    if hits.ndim == 1 and not several_outputs:
        return Outcomes(hits, size, empty)
    if log_size is None:
        log_size = _log(size)
    if hits.ndim == 1:
        return Outcomes(hits, size, empty, volume=size, log_volume=log_size)

    axes = tuple(range(1, hits.ndim))
    kept = jnp.ones_like(hits) if where is None else where
    is_empty = (empty & kept).any(axes)
    num_parts = jnp.maximum(int_sum(kept, axes), 1).astype(size.dtype)
    mean_size = jnp.where(kept, size, 0).sum(axes) / num_parts

    # One part of size 0 makes the box flat, even if another is unbounded.
    is_flat = ((size == 0) & kept).any(axes)
    log_volume = jnp.where(is_flat, -jnp.inf, jnp.where(kept, log_size, 0).sum(axes))
    product = jnp.where(kept, size, 1).prod(axes)
    return Outcomes(
        covered=(hits | ~kept).all(axes),
        size=jnp.where(is_empty, 0, mean_size),
        empty=is_empty,
        volume=volume_from(log_volume, product),
        log_volume=log_volume,
    )


def _log(size: Array) -> Array:
    """`log(size)`, with a gradient of 0 rather than NaN at a size of 0."""
    is_zero = size == 0
    return jnp.where(is_zero, -jnp.inf, jnp.log(jnp.where(is_zero, 1, size)))


def volume_from(log_volume: Array, direct: Array) -> Array:
    """`exp(log_volume)`, which is 0 only for a flat region and `inf` only for an unbounded one.

    `direct` is the same volume from plain products and sums. It has more correct digits, unless one of them
    left the range of its dtype, and so it is taken wherever the two agree.
    """
    info = jnp.finfo(log_volume.dtype)
    is_finite = jnp.isfinite(log_volume)
    in_range = jnp.clip(log_volume, math.log(info.tiny), math.log(info.max) - 1e-4)
    volume = jnp.where(is_finite, jnp.maximum(jnp.exp(in_range), info.tiny), jnp.maximum(log_volume, 0))
    agree = is_finite & (abs(direct - volume) < 1e-3 * volume)
    return jnp.where(agree, direct, volume)
