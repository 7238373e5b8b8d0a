"""Means over prediction sets, overall and within groups."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, ratio
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.metrics._examples import hits_of
from jaxconf.metrics._judged import judge
from jaxconf.metrics._means import leading_alpha, mean
from jaxconf.metrics._values import Prediction, Values, is_sets, labelled_sets, set_hits, set_sizes


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class GroupCoverage:
    """Coverage within groups. Both fields have shape `(..., num_groups)`.

    Attributes:
        coverage: The covered fraction of each group; NaN for an empty one.
        count: The number of examples in each group.
    """

    coverage: Array
    count: Array


def coverage(sets: Prediction, labels: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The fraction of sets, intervals or other regions that hold their example's truth.

    A region must hold all the outputs of `(n, d)` targets. A set must hold all of an example's multi-hot
    labels, and examples with none are left out.

    >>> print(jc.metrics.coverage([[True, False], [True, False]], [0, 1]))
    0.5
    """
    return mean(hits_of(sets, labels, where) if is_sets(sets) else judge(sets, labels, where).hits())


def set_size(sets: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The mean number of labels in a set.

    >>> print(jc.metrics.set_size([[True, True], [True, False]]))
    1.5
    """
    return mean(set_sizes(sets, where))


def empty_rate(sets: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The fraction of sets with no label."""
    return _size_rate(set_sizes(sets, where), 0)


def singleton_rate(sets: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The fraction of sets with exactly one label."""
    return _size_rate(set_sizes(sets, where), 1)


@jax.jit
def _size_rate(sizes: Values, size: int) -> Array:
    return mean(sizes._replace(value=sizes.value == size))


def group_coverage(
    sets: Prediction,
    labels: ArrayLike,
    groups: ArrayLike,
    *,
    num_groups: int,
    where: ArrayLike | None = None,
) -> GroupCoverage:
    """Coverage of sets, intervals or other regions within the examples' `groups`, numbered 0..num_groups-1.

    A region must hold all the outputs of `(n, d)` targets, as in `coverage`.

    >>> jc.metrics.group_coverage([[True], [False]], [0, 0], [0, 1], num_groups=3).coverage.tolist()
    [1.0, 0.0, nan]
    """
    labelled.same_rows(sets=sets, labels=labels, groups=groups, where=where)
    hits = _hits_to_group(sets, labels, groups, where)
    num_groups = convert.integer(num_groups, "num_groups", 1)
    mask = None if where is None else hits.where
    groups = arguments.indices(groups, "groups", hits.where.shape, num_groups, mask)
    return _by_group(hits, groups, num_groups)


def _hits_to_group(
    prediction: Prediction, labels: ArrayLike, groups: ArrayLike, where: ArrayLike | None
) -> Values:
    """A value for each entry of `groups`. That is each whole box, unless every output has a group."""
    each_has_a_group = shapes.of(groups, "groups") == shapes.of(labels, "labels")
    if is_sets(prediction) or each_has_a_group:
        return hits_of(prediction, labels, where)
    return judge(prediction, labels, where).hits()


def class_coverage(sets: ArrayLike, labels: ArrayLike, *, where: ArrayLike | None = None) -> GroupCoverage:
    """Coverage among the examples of each of the K classes."""
    sets, labels, where = labelled_sets(sets, labels, where)
    return _by_group(set_hits(sets, labels, where), labels, sets.shape[-1])


def size_stratified_coverage(
    sets: ArrayLike, labels: ArrayLike, *, where: ArrayLike | None = None
) -> GroupCoverage:
    """Coverage among the sets of each size 0..K. Adaptive scores keep it near `1 - alpha` at every size."""
    num_sizes = arguments.sets(sets).shape[-1] + 1
    return _by_group(set_hits(sets, labels, where), set_sizes(sets, None).value, num_sizes)


@jax.jit(static_argnums=2)
@on_whole_arrays
def _by_group(hits: Values, groups: Array, num_groups: int) -> GroupCoverage:
    leading = hits.value.shape[: hits.value.ndim - hits.where.ndim]
    inside, where, bad, groups = (
        jnp.broadcast_to(x, hits.value.shape).reshape(*leading, hits.where.size) for x in (*hits, groups)
    )

    def totals(flags: Array, groups: Array) -> Array:
        return jax.ops.segment_sum(flags.astype(jnp.int32), groups, num_groups)

    by_group = jnp.vectorize(totals, signature="(n),(n)->(g)")
    count, bad = by_group(where, groups), (where & (bad | (groups < 0))).any(axis=-1, keepdims=True)
    return GroupCoverage(jnp.where(bad, jnp.nan, ratio(by_group(inside & where, groups), count)), count)


def class_coverage_gap(
    sets: ArrayLike, labels: ArrayLike, alpha: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """The mean of `|class coverage - (1 - alpha)|` over the classes that occur (Ding et al. 2023).

    `alpha` is a scalar or has the shape of the sets' leading axes.

    Paper: <https://arxiv.org/abs/2306.09335>
    """
    by_class = class_coverage(sets, labels, where=where)
    return _gap(by_class, leading_alpha(alpha, by_class.count.shape[:-1]))


@jax.jit
def _gap(by_class: GroupCoverage, alpha: Array) -> Array:
    observed = by_class.coverage
    target = 1 - append_axes(alpha, observed.ndim - alpha.ndim).astype(observed.dtype)
    return jnp.abs(observed - target).mean(axis=-1, where=by_class.count > 0)
