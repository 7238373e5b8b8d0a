"""The `Outcomes` of any prediction as users pass it. The first axis of the truth holds the examples."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, rounding, shapes, values
from jaxconf.metrics._outcomes import Extent, Outcomes, extent_of, of_parts, of_sets
from jaxconf.metrics._values import (
    Prediction,
    Values,
    entry_mask,
    interval_hits,
    is_interval,
    is_multi_hot,
    is_region,
    region_hits,
    region_sizes,
)

_MULTI_HOT = replace(
    values.BINARY,
    remedy="Labels in the shape of the sets are multi-hot. Leave out ignored entries with where=.",
)


class Judged(NamedTuple):
    """The outcomes, whose axes are the prediction's leading ones and then the examples'."""

    outcomes: Outcomes
    counted: Array  # (n,): the examples that have an entry which counts
    bad: Array  # traced input that is not valid
    parts: Values | None = None  # for a box, whether it covers each output

    def hits(self) -> Values:
        return Values(self.outcomes.covered, self.counted, self.bad)


def judge(prediction: Prediction, truth: object, where: object) -> Judged:
    labelled.same_order(prediction=prediction, labels=truth, where=where)
    shape = shapes.of(truth, "labels")
    if not shape:
        raise ValueError("labels must have a row for each example, got a scalar; write labels[None] for one.")
    if is_region(prediction):
        hits = region_hits(prediction, truth, where)
        extent = extent_of(prediction, region_sizes(prediction, None).value)
        shapes.same(contains=hits.value, size=extent.size)
        return _judge_regions(hits, extent, several_outputs=len(shape) > 1)
    kept = entry_mask(where, shape)
    if is_interval(prediction):
        hits = interval_hits(prediction, truth, kept)
        lower, upper = arguments.interval(prediction)
        extent = Extent(size=rounding.excess(upper, lower), empty=~rounding.at_most(lower, upper))
        return _judge_regions(hits, extent, several_outputs=len(shape) > 1)
    sets = arguments.sets(prediction)
    if is_multi_hot(sets, truth):
        labels = _MULTI_HOT.check(convert.array(truth, "labels"), "labels", where=kept)
        return _judge_sets(sets, labels, kept, multi_hot=True)
    labels = arguments.indices(truth, "labels", sets.shape[-len(shape) - 1 : -1], sets.shape[-1], kept)
    return _judge_sets(sets, labels, kept, multi_hot=False)


def _over_leading(fn: Callable[..., Outcomes], ndim: int) -> Callable[..., Outcomes]:
    return fn if ndim == 0 else jax.vmap(_over_leading(fn, ndim - 1))


def _judged(outcomes: Outcomes, entries: Array, bad: Array, parts: Values | None = None) -> Judged:
    """`entries` and `bad` end in the axes of the truth, which this reduces to that of the examples."""
    if axes := tuple(range(1 - entries.ndim, 0)):
        entries, bad = entries.any(axes), bad.any(axes)
    bad = jnp.broadcast_to(bad, outcomes.covered.shape)
    return Judged(outcomes._replace(covered=outcomes.covered & ~bad), entries, bad, parts)


@jax.jit(static_argnames="multi_hot")
def _judge_sets(sets: Array, labels: Array, where: Array | None, multi_hot: bool) -> Judged:
    kept = jnp.ones_like(labels, bool) if where is None else where
    if multi_hot:
        bad, labels = ~values.BINARY.holds(labels.astype(float)), labels.astype(bool)
    else:
        bad = labels < 0
    leading = sets.ndim - labels.ndim - (not multi_hot)
    outcomes = _over_leading(partial(of_sets, labels=labels, where=where), leading)(sets)
    return _judged(outcomes, labels & kept if multi_hot else kept, bad & kept)


@jax.jit(static_argnames="several_outputs")
def _judge_regions(hits: Values, extent: Extent, several_outputs: bool) -> Judged:
    inside, kept, bad = hits
    one = partial(of_parts, where=kept, several_outputs=several_outputs)
    outcomes = _over_leading(one, inside.ndim - kept.ndim)(inside, extent)
    bad = jnp.logical_and(*jnp.broadcast_arrays(bad, kept))
    return _judged(outcomes, kept, bad, hits if kept.ndim > 1 else None)
