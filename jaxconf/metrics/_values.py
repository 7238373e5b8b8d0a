"""From each kind of prediction and its truth, as users pass them, to a value for each example."""

from typing import NamedTuple, Protocol, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, rounding, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, at_least_float32, take_labels
from jaxconf._kernels.blocks import int_sum


class Region(Protocol):
    """A region for each example, of any shape."""

    def contains(self, y: Array, /) -> Array: ...

    def size(self) -> Array: ...


Ends = tuple[ArrayLike, ArrayLike]
Prediction = ArrayLike | Ends | Region


class Values(NamedTuple):
    """A value for each example. The last axes, those of `where`, are the examples'."""

    value: Array
    where: Array
    bad: Array  # traced input that is not valid


def is_region(prediction: object) -> TypeGuard[Region]:
    """Ask this first, since a region that is a named pair would pass for the ends of intervals."""
    return hasattr(prediction, "contains")


def is_sets(prediction: object) -> bool:
    return not (is_region(prediction) or is_interval(prediction))


def is_interval(prediction: object) -> bool:
    """Sets are boolean, so a pair of anything else is the ends of intervals."""
    pair = isinstance(prediction, tuple | list) and len(prediction) == 2
    return pair and convert.view(prediction[0], "prediction").dtype != bool  # pyright: ignore[reportIndexIssue]


def _mask(where: object, shape: tuple[int, ...]) -> Array:
    mask = arguments.where(where, shape)
    return jnp.ones(shape, bool) if mask is None else mask


def entry_mask(where: object, shape: tuple[int, ...]) -> Array | None:
    """A mask of whole examples or of their entries, in the entries' shape."""
    mask = arguments.where(where, shape[: shapes.mask_rank(where)])
    for size in () if mask is None else shape[mask.ndim :]:
        mask = append_axes(mask, 1).repeat(size, axis=-1)  # pyright: ignore[reportArgumentType]
    return mask


def _last_axes(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    return shape[-max(count, 1) :]


def is_multi_hot(sets: object, labels: object) -> bool:
    """Whether the labels have the shape of one alpha's sets. If both readings fit, the dtype decides."""
    shape, truth = shapes.of(sets, "sets"), convert.view(labels, "labels")
    if truth.ndim < 2 or truth.shape != shape[-truth.ndim :]:
        return False
    return truth.shape != shape[-truth.ndim - 1 : -1] or (truth.dtype == bool and shape[-1] > 2)


def set_hits(sets: object, labels: object, where: object) -> Values:
    members, numbers, mask = labelled_sets(sets, labels, where)
    return Values(_holds_label(members, numbers), _mask(mask, numbers.shape), numbers < 0)


def labelled_sets(sets: object, labels: object, where: object) -> tuple[Array, Array, Array | None]:
    labelled.same_order(sets=sets, labels=labels, where=where)
    members, found = arguments.sets(sets), shapes.of(labels, "labels")
    one_hot = found == members.shape[-len(found) :] != members.shape[-len(found) - 1 : -1]
    shape = _last_axes(members.shape[:-1], len(found) - one_hot)
    mask = arguments.where(where, shape)
    return members, arguments.indices(labels, "labels", shape, members.shape[-1], mask), mask


@jax.jit
def _holds_label(sets: Array, labels: Array) -> Array:
    return take_labels(sets, labels) & jnp.broadcast_to(labels >= 0, sets.shape[:-1])


def set_sizes(sets: object, where: object) -> Values:
    labelled.same_order(sets=sets, where=where)
    members = arguments.sets(sets)
    mask = _mask(where, _last_axes(members.shape[:-1], shapes.mask_rank(where)))
    return Values(_count_labels(members), mask, jnp.bool_(False))


_count_labels = jax.jit(int_sum)


def checked_ends(interval: object, where: Array | None) -> tuple[Array, Array]:
    """The ends, which may hold NaN only where they are masked."""
    lower, upper = arguments.interval(interval)
    if where is not None and where.ndim < lower.ndim:  # one mask serves every alpha
        spread = jnp.broadcast_to if isinstance(where, Array) else np.broadcast_to
        where = cast(Array, spread(where, lower.shape))
    values.NUMBER.check(lower, "interval", where=where)
    values.NUMBER.check(upper, "interval", where=where)
    return lower, upper


def interval_and_targets(
    interval: object, y: object, where: object
) -> tuple[Array, Array, Array, Array | None]:
    labelled.same_order(interval=interval, y=y, where=where)
    targets, shape = convert.array(y, "y"), arguments.interval(interval)[0].shape
    if shape[len(shape) - targets.ndim :] != targets.shape:
        raise ValueError(
            f"y must have the last axes of the interval's shape {shape}, got shape {targets.shape}. "
            "Flatten a column with ravel(). For intervals of shape (n, outputs), pass all the targets to "
            "coverage, or to covered for the coverage of each output."
        )
    convert.same_unit(interval=interval[0], y=y)  # pyright: ignore[reportIndexIssue]
    mask = arguments.where(where, targets.shape)
    return *checked_ends(interval, mask), values.NUMBER.check(targets, "y", where=mask), mask


def interval_hits(interval: object, y: object, where: object) -> Values:
    lower, upper, targets, mask = interval_and_targets(interval, y, where)
    above, below = rounding.at_most(lower, targets), rounding.at_most(targets, upper)
    return _hits(above, below, (lower, upper, targets), _mask(mask, targets.shape))


@jax.jit
def _hits(above: Array, below: Array, numbers: tuple[Array, ...], where: Array) -> Values:
    lower, upper, y = map(jnp.isnan, jnp.broadcast_arrays(*numbers))
    return Values(above & below, where, lower | upper | y)


def widths(interval: object, where: object) -> Values:
    labelled.same_order(interval=interval, where=where)
    shape = _last_axes(arguments.interval(interval)[0].shape, shapes.mask_rank(where))
    mask = arguments.where(where, shape)
    lower, upper = checked_ends(interval, mask)
    return Values(rounding.excess(upper, lower), _mask(mask, shape), jnp.bool_(False))


def region_hits(region: Region, y: object, where: object) -> Values:
    """A value for each example, or for each of its outputs if the region has a part for each."""
    labelled.same_order(y=y, where=where)
    targets = convert.view(y, "y")
    mask = arguments.where(where, targets.shape[: shapes.mask_rank(where)])
    below, above = rounding.bracket(values.filled(values.NUMBER.check(targets, "y", where=mask), mask, 1))
    inside = region.contains(below) if above is below else region.contains(below) & region.contains(above)
    most = targets.ndim - getattr(region, "_target_ndim", 0)
    ndim = next((i for i in range(most, 0, -1) if inside.shape[-i:] == targets.shape[:i]), 0)
    if ndim == 0:
        raise ValueError(
            f"y of shape {targets.shape} must have a row for each region, but contains(y) has shape "
            f"{inside.shape}."
        )
    if mask is not None and mask.ndim > ndim:
        raise ValueError(
            f"where must have shape {targets.shape[:ndim]}, got shape {mask.shape}: this region judges all "
            "the outputs together. Keep the complete rows with where.all(axis=1)."
        )
    shape = targets.shape[:ndim]
    return _numbers_inside(inside, below, _mask(entry_mask(mask, shape), shape))


@jax.jit
def _numbers_inside(inside: Array, y: Array, where: Array) -> Values:
    bad = jnp.isnan(y).any(axis=tuple(range(where.ndim, y.ndim)))
    return Values(inside & jnp.broadcast_to(~bad, inside.shape), where, bad)


def region_sizes(region: Region, where: object) -> Values:
    size = at_least_float32(convert.floats(region.size(), "size()"))
    return Values(size, _mask(where, _last_axes(size.shape, shapes.mask_rank(where))), jnp.bool_(False))
