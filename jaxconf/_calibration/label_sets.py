"""Sets of labels, for classifiers. Outputs are `(..., C)`, with the examples on any axes before the last."""

import functools
import operator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf import scores
from jaxconf._calibration import long_rows
from jaxconf._calibration.keys import PREDICTING, SCORING, keyed
from jaxconf._calibration.kind import Batch, Inputs, Kind, Truth, same_labels
from jaxconf._calibration.owned import Owned
from jaxconf._calibration.program import Evidence
from jaxconf._core.thresholds import within
from jaxconf._inputs import arguments, convert, shapes, values
from jaxconf._inputs.arguments import BINARY_REMEDY
from jaxconf._kernels.arithmetic import append_axes, at_least_float32
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf.metrics._outcomes import Outcomes, of_sets
from jaxconf.scores._ordinal import mode

FEW_LABELS = 16  # up to here, code that goes label by label vectorises across the examples

_REMEDY = f"{BINARY_REMEDY}; for regression, pass score=regression.Residual()."
_ONE_COLUMN = replace(values.INDEX, remedy=f"outputs has one column. {_REMEDY} For masks, drop that axis.")
MULTI_HOT = replace(
    values.BINARY,
    remedy=f"Labels in the outputs' shape say which are true; class numbers have one axis less. {_REMEDY}",
)


class TopLabels(NamedTuple):
    """Prediction sets as lists of labels, from `Calibration.predict_labels`.

    Attributes:
        labels: `(..., max_size)` labels of each set, best score first, padded with -1.
        size: `(...)` the number of labels in the whole set. Above `max_size`, the list is cut short and
            has no guarantee.
    """

    labels: Array
    size: Array


jax.export.register_namedtuple_serialization(TopLabels, serialized_name="jaxconf.TopLabels")


def true_scores(score: Owned, outputs: Array, truth: Truth, key: Array | None) -> tuple[Batch, Evidence]:
    """Each example's score at its label, or at the worst of its true labels."""
    labels, where = truth
    if labels.shape == outputs.shape:
        matrix = all_scores(score, outputs, key, SCORING, where)
        batch = _worst_labels(matrix, labels, where)
    else:
        batch = at_labels(score, outputs, truth, key)
    return jax.tree.map(lambda x: x.ravel(), batch), (
        batch.scores,
        other_evidence(score, outputs, where),
    )


def prediction(
    score: Owned,
    outputs: Array,
    q: Array,
    key: Array | None,
    seen: Inputs,
    nonempty: bool = False,
    max_size: int | None = None,
) -> tuple[Array | TopLabels, Evidence]:
    """The labels whose score is not above `q`: as a mask, or as lists of `max_size`."""
    function, options = score.unbound()
    deferred = long_rows.deferred(function, outputs, options, key, PREDICTING, None)
    if deferred is None:
        evidence = matrix = all_scores(score, outputs, key, PREDICTING)
        same_labels(seen.num_labels or matrix.shape[-1], matrix.shape[-1], "calibration")
        best = mode(outputs) if nonempty and function is scores.ordinal else None
        result = _sets(matrix, q, nonempty, best) if max_size is None else _top_labels(matrix, q, max_size)
    else:
        same_labels(seen.num_labels or outputs.shape[-1], outputs.shape[-1], "calibration")
        if max_size is None:
            result, evidence = long_rows.sets(_sets, deferred, q, nonempty)
        else:
            fields, evidence = long_rows.top_labels(_top_labels, deferred, q, max_size)
            result = TopLabels(*fields)
        long_rows.check(function, outputs, evidence, values.NOT_OFFERED)
    return result, (evidence, other_evidence(score, outputs, None))


def outcomes(sets: Array, truth: Truth) -> Outcomes:
    labels, where = truth
    if labels.ndim > 1:
        true = labels.astype(bool) if labels.shape == sets.shape else labels
        return of_sets(sets, true, None if where is None else spread(where, labels.shape))
    if sets.shape[1] > FEW_LABELS:
        return of_sets(sets, labels)
    columns = [sets[:, k] for k in range(sets.shape[1])]
    size = functools.reduce(operator.add, (x.astype(jnp.int32) for x in columns))
    covered = functools.reduce(operator.or_, (x & (labels == k) for k, x in enumerate(columns)), labels < 0)
    return Outcomes(covered, size, size == 0)


def spread(where: Array, shape: tuple[int, ...]) -> Array:
    """A mask of the first axes, for every entry of `shape`."""
    xp: Any = jnp if isinstance(where, Array) else np
    return xp.broadcast_to(append_axes(where, len(shape) - where.ndim), shape)


def all_scores(
    score: Owned, outputs: Array, key: Array | None, stage: Any, where: values.Where = values.NOT_OFFERED
) -> Array:
    """The `(..., K)` scores of all labels. `where` masks rows of the outputs."""
    function, options = score.unbound()
    outputs = outputs if where is values.NOT_OFFERED else values.filled(outputs, where, 0)
    matrix = outputs if function is None else function(outputs, **options, **keyed(function, key, stage))
    matrix = arguments.per_label(matrix, "score(outputs)")
    if matrix.shape[:-1] != outputs.shape[:-1]:
        raise ValueError(
            f"score must map outputs of shape {outputs.shape} to (..., K), got shape {matrix.shape}."
        )
    return values.NUMBER.check(matrix, "score(outputs)", where=where)


def at_labels(score: Owned, outputs: Array, truth: Truth, key: Array | None) -> Batch:
    """The scores of class numbers, in their shape."""
    (function, options), (labels, where) = score.unbound(), truth
    deferred = long_rows.deferred(function, outputs, options, key, SCORING, where)
    if deferred is None:
        matrix = all_scores(score, outputs, key, SCORING, where)
        labels = class_numbers(labels, matrix.shape, where)  # the user's own score may change K
        return Batch(scores.at_labels(matrix, labels, where=where), labels, None, where, matrix.shape[-1])
    own, valid = long_rows.true_scores(deferred, labels, where)
    long_rows.check(function, outputs, valid, where)
    return Batch(own, labels, None, where, outputs.shape[-1])


@jax.jit
def _worst_labels(matrix: Array, labels: Array, where: Array | None) -> Batch:
    """An example without a true label is left out, or it would pass for a success."""
    shapes.same(labels=labels, scores=matrix)
    true, bad = labels == jnp.ones((), labels.dtype), is_bad(labels, matrix).any(axis=-1)
    count, label = int_sum(true), true.argmax(axis=-1).astype(jnp.int32)
    counted = ((count > 0) | bad) & (True if where is None else where)
    worst = jnp.where(bad, jnp.nan, jnp.where(true, matrix, -jnp.inf).max(axis=-1))
    return Batch(
        jnp.where(counted, worst, 0), jnp.where(count == 1, label, -1), None, counted, true.shape[-1]
    )


def is_bad(multi_hot: Array, matrix: Array) -> Array:
    """Which entries are traced bad input."""
    return jnp.isnan(matrix) | (False if multi_hot.dtype == bool else ~MULTI_HOT.holds(multi_hot))


def other_evidence(score: Owned, outputs: Array, where: Array | None) -> Evidence:
    """In a program, what the true scores do not show: NaN at another label, and what `nll` would warn of."""
    if not convert.traced(outputs) or score.body not in (None, scores.nll):
        return ()
    if score.body is None:
        return values.filled(outputs, where, 0)
    some = outputs if any(jax.typeof(outputs).sharding.spec[-1:]) else outputs[..., :64]
    return ~values.PROBABILITY.holds(values.filled(some, where, 0)).all()


@jax.jit(static_argnums=2)
def _sets(test_scores: Array, q: Array, nonempty: bool, best: Array | None = None) -> Array:
    sets = within(test_scores, q)
    if not nonempty:
        return sets
    best = test_scores.argmin(axis=-1) if best is None else best
    added = jax.nn.one_hot(best, test_scores.shape[-1], dtype=bool)
    return sets | (jnp.broadcast_to(added, sets.shape) & ~sets.any(axis=-1, keepdims=True))


@jax.jit(static_argnums=2)
@on_whole_arrays
def _top_labels(test_scores: Array, q: Array, max_size: int) -> TopLabels:
    sets = within(test_scores, q)
    # Finite, so that a member with an infinite or NaN score still comes before the others. Zeros tie.
    merit = jnp.nan_to_num(jnp.where(test_scores == 0, 0, -at_least_float32(test_scores)))
    listed = min(max_size, sets.shape[-1])
    best, labels = lax.top_k(jnp.where(sets, jnp.broadcast_to(merit, sets.shape), -jnp.inf), listed)
    padding = [(0, 0)] * (sets.ndim - 1) + [(0, max_size - listed)]
    return TopLabels(
        jnp.pad(jnp.where(best > -jnp.inf, labels, -1), padding, constant_values=-1), int_sum(sets)
    )


def read_outputs(outputs: object, seen: Inputs | None) -> tuple[Array, Inputs]:
    """Lists adapt to the dtype that calibration saw. The number of labels shows only in the scores."""
    if seen and isinstance(outputs, list | tuple) and not seen.dtype.startswith("timedelta"):
        outputs = convert.cast(convert.view(outputs, "outputs"), seen.dtype)
    matrix = arguments.per_label(outputs, "outputs")
    if seen is None and matrix.ndim < 2:
        raise ValueError(f"outputs must have shape (m, K), got shape {matrix.shape}. {_REMEDY}")
    return matrix, Inputs(convert.time_unit(outputs) or matrix.dtype.name, seen and seen.num_labels)


def read_truth(score: Owned, outputs: Array, labels: object, where: object) -> Truth:
    where = arguments.where(where, outputs.shape[:-1])
    if shapes.of(labels, "labels") != outputs.shape:
        return read_class_numbers(score, outputs, labels, where)
    if outputs.ndim != 2 or outputs.shape[1] < 2:
        raise ValueError(
            f"Labels in the outputs' shape must be (m, K) with K of at least 2, got shape {outputs.shape}. "
            f"For the pixels of images, pass rule=rules.MissRate(). {_REMEDY}"
        )
    return Truth(read_multi_hot(labels, where), where)


def read_class_numbers(score: Owned, outputs: Array, labels: object, where: Array | None) -> Truth:
    if not score.built_in:
        return Truth(convert.array(labels, "labels"), where)
    return Truth(class_numbers(labels, outputs.shape, where), where)


def read_multi_hot(labels: object, where: Array | None) -> Array:
    """As booleans, unless they are traced and may be bad."""
    labels = convert.view(labels, "labels")
    if labels.dtype == bool or convert.traced(labels, where):
        return convert.array(labels, "labels")
    return MULTI_HOT.check(labels, "labels", where=where) == 1


def class_numbers(labels: object, shape: tuple[int, ...], where: Array | None) -> Array:
    """The labels of scores of this shape."""
    found = shapes.of(labels, "labels")
    if found == shape[1:] != shape[:-1] and shape[0] <= 3:  # a tuple such as (pred, scale)
        raise ValueError(f"outputs must have shape (m, K), got shape {shape}. {_REMEDY}")
    if shape[-1] == 1 and found == shape[:-1]:
        _ONE_COLUMN.check(convert.view(labels, "labels"), "labels", 0, where=where)
    return arguments.indices(labels, "labels", shape[:-1], shape[-1], where)


LABEL_SETS = Kind(read_outputs, read_truth, true_scores, prediction, outcomes)
