"""The scorers of classifiers, which predict sets of labels.

Outputs are `(..., C)`, with the examples on any axes before the last, and scores are `(..., K)`.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf import scores
from jaxconf._calibration import long_rows, unsaturated
from jaxconf._calibration.first_rows import NUM_ROWS, find_first_rows
from jaxconf._calibration.host import broadcast_to
from jaxconf._calibration.keys import PREDICTING, SCORING, Stage, key_argument
from jaxconf._calibration.partition import Partitioned
from jaxconf._calibration.scorer import InputSignature, Labelled, SetForm, Thresholds, Truth, same_labels
from jaxconf._calibration.validity import nan_unless, require
from jaxconf._core.thresholds import within
from jaxconf._inputs import arguments, convert, shapes, values
from jaxconf._inputs.arguments import BINARY_REMEDY
from jaxconf._kernels.arithmetic import append_axes, at_least_float32
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.metrics._outcomes import Outcomes, of_sets
from jaxconf.rules import Examples, Rule
from jaxconf.scores._ordinal import mode

_REMEDY = f"{BINARY_REMEDY}; for regression, pass score=regression.Residual()."
_ONE_COLUMN = replace(
    values.INDEX,
    remedy=f"outputs has one column. {_REMEDY} For one logit z, stack [0 * z, z] and use scores.nll. For "
    "masks, drop that axis, and give logits to scores.sigmoid_nll.",
)
_MULTI_HOT = replace(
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


@pytree_dataclass
@dataclass(frozen=True)
class SetScorer:
    """The `Scorer` for examples that each have a class number, or several true labels marked by ones.

    Attributes:
        score: A function from outputs to scores, or None if the outputs are scores already.
        unit: What one calibration score belongs to.
        negates: Whether `scores.lac` gives way to `unsaturated.negated`.
    """

    score: Partitioned
    unit: str = field(default="examples", metadata=STATIC)
    negates: bool = field(default=False, metadata=STATIC)

    def with_score(self, score: Partitioned) -> Self:
        return replace(self, score=score)

    def _function_and_options(self) -> tuple[Any, dict[str, Any]]:
        function, options = self.score.function_and_keywords()
        if self.negates and function is scores.lac:
            return unsaturated.negated, options
        return function, options

    def read_outputs(self, outputs: object, seen: InputSignature | None) -> tuple[Array, InputSignature]:
        if seen and isinstance(outputs, list | tuple) and not seen.dtype.startswith("timedelta"):
            outputs = convert.cast(convert.view(outputs, "outputs"), seen.dtype)  # lists have no dtype
        if self.score.built_in and self.score.body is not None and convert.is_traced_and_narrow(outputs):
            # Its kernels round each block as they widen it. Rounding here would copy all the outputs.
            matrix = shapes.label_axis(outputs, "outputs")
        else:
            matrix = arguments.per_label(outputs, "outputs")
        if seen is None and matrix.ndim < 2:
            raise ValueError(f"outputs must have shape (m, K), got shape {matrix.shape}. {_REMEDY}")
        dtype = convert.time_unit(outputs) or matrix.dtype.name
        # The number of labels shows only in the scores, so `predict` checks it.
        num_labels = seen.num_labels if seen else None
        return matrix, InputSignature(dtype, num_labels)

    def read_truth(self, outputs: Array, labels: object, where: object) -> Truth:
        label_shape = shapes.of(labels, "labels")
        _check_axis_of_labels(outputs.shape, label_shape)
        mask = arguments.where(where, outputs.shape[:-1])
        if label_shape != outputs.shape:
            return self._read_class_numbers(outputs, labels, mask)
        if outputs.ndim != 2 or outputs.shape[1] < 2:
            raise ValueError(
                f"Labels in the outputs' shape must be (m, K) with K of at least 2, got shape "
                f"{outputs.shape}. For the pixels of images, pass rule=rules.MissRate(). {_REMEDY}"
            )
        return self._read_multi_hot(labels, mask)

    def _read_multi_hot(self, labels: object, where: Array | None) -> Truth:
        """The labels become booleans, unless they are traced and may be bad."""
        marks = convert.view(labels, "labels")
        if marks.dtype != bool:
            _MULTI_HOT.check(marks, "labels", where=where)
        if self.score.body is scores.nll:
            marks = _unless_several_are_true(marks, where)
        if marks.dtype == bool or convert.traced(marks, where):
            return Truth(convert.array(marks, "labels"), where)
        return Truth(marks == 1, where)

    def _read_class_numbers(self, outputs: Array, labels: object, where: Array | None) -> Truth:
        if self.score.built_in:
            return Truth(_class_numbers(labels, outputs.shape, where), where)
        # The user's own score may change the number of labels, so they are checked after scoring.
        return Truth(convert.array(labels, "labels"), where)

    def true_scores(self, data: Labelled, key: Array | None) -> Examples:
        """Each example's score at its label, or at the worst of its true labels."""
        labels, where = data.truth
        if labels.shape == data.outputs.shape:
            matrix = self.labelled_scores(data, key)
            examples = _at_worst_labels(matrix, labels, where)
        else:
            examples = self._at_class_numbers(data, key)
        in_one_row = jax.tree.map(lambda x: x.reshape(math.prod(x.shape)), examples)
        return in_one_row._replace(features=data.features)

    def _at_class_numbers(self, data: Labelled, key: Array | None) -> Examples:
        """The scores of the true classes, in the labels' shape."""
        labels, where = data.truth
        function, options = self._function_and_options()
        deferred = long_rows.defer(function, options, data.outputs, key, SCORING)
        if deferred is not None:
            true_scores = long_rows.true_scores(deferred, labels, where)
            return Examples(true_scores, labels, None, where, data.outputs.shape[-1])
        matrix = self.all_scores(data.outputs, key, SCORING, where)
        labels = _class_numbers(labels, matrix.shape, where)
        true_scores = scores.at_labels(matrix, labels, where=where)
        return Examples(true_scores, labels, None, where, matrix.shape[-1])

    def labelled_scores(self, data: Labelled, key: Array | None) -> Array:
        """The scores of all the labels of calibration examples, whose masked outputs may hold anything."""
        return self.all_scores(data.outputs, key, SCORING, data.truth.where)

    def all_scores(
        self, outputs: Array, key: Array | None, stage: Stage, where: values.Where = values.NOT_OFFERED
    ) -> Array:
        """The scores of all labels. `where` masks rows of the outputs."""
        if where is not values.NOT_OFFERED:
            outputs = values.filled(outputs, where, 0)
        function, options = self._function_and_options()
        if function is None:
            return values.NUMBER.check(outputs, "score(outputs)", where=where)
        matrix = function(outputs, **options, **key_argument(function, key, stage))
        if self.score.built_in:  # it has checked the outputs
            return matrix
        matrix = arguments.per_label(matrix, "score(outputs)")
        if matrix.shape[:-1] != outputs.shape[:-1]:
            raise ValueError(
                f"score must map outputs of shape {outputs.shape} to (..., K), got shape {matrix.shape}."
            )
        return values.NUMBER.check(matrix, "score(outputs)", where=where)

    def whole_rows(self, data: Labelled) -> Array | None:
        where = data.truth.where
        if where is None:
            return None
        if where.ndim == data.outputs.ndim:
            return where.all(axis=-1)
        return _spread(where, data.outputs.shape[:-1])

    def first_examples(self, data: Labelled) -> tuple[Array, None, Array]:
        """The rows keep the outputs' number of axes, on which the user's score may rely."""
        first = find_first_rows(data.outputs.shape[:-1], self.whole_rows(data))
        has_examples = first.is_real.any()
        rows = values.filled(first.of(data.outputs), has_examples, 0)
        middle_axes = (1,) * (data.outputs.ndim - 2)
        return rows.reshape(NUM_ROWS, *middle_axes, rows.shape[-1]), None, has_examples

    def raw_scores(self, outputs: Array, targets: Array | None, key: Array | None) -> Array:
        function, options = self._function_and_options()
        matrix = arguments.per_label(function(outputs, **options, **key_argument(function, key)), "score")
        return matrix.reshape(-1, matrix.shape[-1])

    def rows_to_keep(self, examples: Examples) -> Examples:
        return examples

    def wrap(self, rule: Rule, signature: InputSignature) -> Rule:
        return rule

    def num_thresholds(self, signature: InputSignature) -> int:
        return signature.num_labels or 1

    def predict(
        self, outputs: Array, q: Thresholds, key: Array | None, signature: InputSignature, form: SetForm
    ) -> Array | TopLabels:
        """The labels whose score is not above `q`."""
        assert not isinstance(q, tuple)
        if form.max_size is not None:
            num_sets = math.prod(q.shape[: q.ndim - outputs.ndim]) * math.prod(outputs.shape[:-1])
            convert.length(form.max_size, "max_size", copies=num_sets, given=outputs.shape[-1])
        function, options = self._function_and_options()
        deferred = long_rows.defer(function, options, outputs, key, PREDICTING)
        if deferred is not None:
            _check_num_labels(signature, outputs)
            if form.max_size is None:
                return long_rows.sets(deferred, q, form.nonempty, _sets)
            return TopLabels(*long_rows.top_labels(deferred, q, form, _top_labels))

        matrix = self.all_scores(outputs, key, PREDICTING)
        _check_num_labels(signature, matrix)
        best_labels = None
        if form.nonempty and function is scores.ordinal:  # several labels can tie for its lowest score
            best_labels = mode(outputs)
        if form.max_size is None:
            return _sets(matrix, q, form.nonempty, best_labels)
        return _top_labels(matrix, q, form, best_labels)

    def outcomes(self, prediction: Array, truth: Truth) -> Outcomes:
        labels, where = truth
        if labels.ndim == 1:
            return of_sets(prediction, labels)
        if labels.shape == prediction.shape:
            labels = labels.astype(bool)
        if where is not None:
            where = _spread(where, labels.shape)
        return of_sets(prediction, labels, where)


@pytree_dataclass
@dataclass(frozen=True)
class EntryScorer(SetScorer):
    """The `Scorer` for `rules.MissRate`, whose examples lie on the first axis and have many entries each.

    An entry is a token, a pixel or a true label. The rule gets a row of entries for each example, whose
    feature is the weight of each of them.
    """

    unit: str = field(default="entries", metadata=STATIC)

    def read_outputs(self, outputs: object, seen: InputSignature | None) -> tuple[Array, InputSignature]:
        """Images may change in size, but a list of labels may not."""
        matrix, signature = super().read_outputs(outputs, seen)
        if matrix.ndim <= 2:
            signature = replace(signature, num_columns=matrix.shape[-1])
        return matrix, signature

    def read_truth(self, outputs: Array, labels: object, where: object) -> Truth:
        """The mask may have all the labels' axes, or only the first few."""
        given_shape = shapes.of(labels, "labels")
        _check_axis_of_labels(outputs.shape, given_shape)
        is_multi_hot = given_shape == outputs.shape
        label_shape = outputs.shape if is_multi_hot else outputs.shape[:-1]
        mask_rank = max(shapes.mask_rank(where), 1)
        mask = arguments.where(where, label_shape[:mask_rank])
        if is_multi_hot:
            return self._read_multi_hot(labels, mask)
        if mask is not None:
            mask = _spread(mask, label_shape)
        return self._read_class_numbers(outputs, labels, mask)

    def true_scores(self, data: Labelled, key: Array | None) -> Examples:
        labels, where = data.truth
        if labels.shape != data.outputs.shape:
            return _row_for_each_example(self._at_class_numbers(data, key))
        function, options = self._function_and_options()
        deferred = long_rows.defer(function, options, data.outputs, key, SCORING)
        if isinstance(deferred, long_rows.Unranked):
            deferred = replace(deferred, outputs=self._without_garbage(data))
            return long_rows.with_matrix(deferred, _rows_of_true_entries, labels, where)
        return _rows_of_true_entries(self.labelled_scores(data, key), labels, where)

    def labelled_scores(self, data: Labelled, key: Array | None) -> Array:
        if not _masks_single_outputs(data):
            return super().labelled_scores(data, key)
        return self.all_scores(self._without_garbage(data), key, SCORING, None)

    def _without_garbage(self, data: Labelled) -> Array:
        visible = data.truth.where
        looks_across_entries = self.score.body not in (None, scores.lac, scores.sigmoid_nll)
        if visible is not None and _masks_single_outputs(data) and looks_across_entries:
            # Such a score sees the masked entries that are numbers, as it will in `predict`.
            visible = visible | (jnp.isfinite(data.outputs) & visible.any(axis=-1, keepdims=True))
        return values.filled(data.outputs, visible, 0)

    def rows_to_keep(self, examples: Examples) -> Examples:
        """A row for each entry, which suits examples of any size."""
        assert examples.where is not None and examples.features is not None
        weights = jnp.broadcast_to(examples.features[:, None], examples.where.shape)
        return jax.tree.map(jnp.ravel, examples._replace(features=weights))


def _masks_single_outputs(data: Labelled) -> bool:
    labels, where = data.truth
    return where is not None and where.shape == labels.shape == data.outputs.shape


def _check_axis_of_labels(output_shape: tuple[int, ...], label_shape: tuple[int, ...]) -> None:
    without_axis_1 = output_shape[:1] + output_shape[2:]
    if len(output_shape) > 2 and label_shape == without_axis_1 and label_shape != output_shape[:-1]:
        raise ValueError(
            f"outputs of shape {output_shape} have their classes on axis 1, going by labels of shape "
            f"{label_shape}. Classes belong on the last axis: pass np.moveaxis(outputs, 1, -1)."
        )


def _unless_several_are_true(marks: Array, where: Array | None) -> Array:
    """Refuse rows with more than one true label, which cannot come from a softmax."""
    num_true = (values.filled(marks, where, 0) == 1).sum(axis=-1)
    is_valid = require(
        (num_true <= 1).all(),
        "scores.nll takes a softmax over the last axis, but here several labels along it are true. For the "
        "sigmoid logits of a mask, or of labels of which several can be true, use scores.sigmoid_nll.",
    )
    return marks if is_valid is True else nan_unless(is_valid, marks.astype(np.float32))


def _class_numbers(labels: object, score_shape: tuple[int, ...], where: Array | None) -> Array:
    """The labels for scores of this shape."""
    label_shape = shapes.of(labels, "labels")
    example_shape = score_shape[:-1]
    is_tuple_of_predictions = label_shape == score_shape[1:] and score_shape[0] <= 3  # as (pred, scale) is
    if label_shape != example_shape and is_tuple_of_predictions:
        raise ValueError(f"outputs must have shape (m, K), got shape {score_shape}. {_REMEDY}")
    if score_shape[-1] == 1 and label_shape == example_shape:
        _ONE_COLUMN.check(convert.view(labels, "labels"), "labels", 0, where=where)
    return arguments.indices(labels, "labels", example_shape, score_shape[-1], where)


def _check_num_labels(signature: InputSignature, matrix: Array) -> None:
    if signature.num_labels is not None:
        same_labels(signature.num_labels, matrix.shape[-1], "calibration")


def _spread(where: Array, shape: tuple[int, ...]) -> Array:
    """A mask of the first axes, for every entry of `shape`."""
    return broadcast_to(append_axes(where, len(shape) - where.ndim), shape)


def _is_bad(multi_hot: Array, matrix: Array) -> Array:
    """Which entries are traced bad input."""
    if multi_hot.dtype == bool:
        return jnp.isnan(matrix)
    return jnp.isnan(matrix) | ~_MULTI_HOT.holds(multi_hot)


@jax.jit
def _at_worst_labels(matrix: Array, multi_hot: Array, where: Array | None) -> Examples:
    shapes.same(labels=multi_hot, scores=matrix)
    is_true = multi_hot == jnp.ones((), multi_hot.dtype)
    is_bad = _is_bad(multi_hot, matrix).any(axis=-1)
    num_true = int_sum(is_true)
    counts = (num_true > 0) | is_bad  # an example without a true label would pass for a success
    if where is not None:
        counts &= where
    worst = jnp.where(is_true, matrix, -jnp.inf).max(axis=-1)
    worst = jnp.where(is_bad, jnp.nan, worst)
    only_label = jnp.where(num_true == 1, is_true.argmax(axis=-1).astype(jnp.int32), -1)
    return Examples(jnp.where(counts, worst, 0), only_label, None, counts, matrix.shape[-1])


@jax.jit
def _rows_of_true_entries(matrix: Array, multi_hot: Array, where: Array | None) -> Examples:
    shapes.same(labels=multi_hot, scores=matrix)
    is_bad = _is_bad(multi_hot, matrix)
    counts = (multi_hot == jnp.ones((), multi_hot.dtype)) | is_bad
    if where is not None:
        counts &= _spread(where, counts.shape)
    return _row_for_each_example(Examples(jnp.where(is_bad, jnp.nan, matrix), None, None, counts, None))


@jax.jit
@on_whole_arrays
def _row_for_each_example(entries: Examples) -> Examples:
    m, *entry_shape = entries.scores.shape
    rows = entries.scores.reshape(m, math.prod(entry_shape))
    where = jnp.ones_like(rows, bool) if entries.where is None else entries.where.reshape(rows.shape)
    weights = 1 / jnp.maximum(int_sum(where), 1).astype(float)
    return Examples(rows, None, weights, where, entries.num_labels)


@jax.jit(static_argnums=2)
def _sets(matrix: Array, q: Array, nonempty: bool, best_labels: Array | None = None) -> Array:
    sets = within(matrix, q)
    if not nonempty:
        return sets
    if best_labels is None:
        best_labels = matrix.argmin(axis=-1)
    is_best = jax.nn.one_hot(best_labels, matrix.shape[-1], dtype=bool)
    is_empty = ~sets.any(axis=-1, keepdims=True)
    return sets | (jnp.broadcast_to(is_best, sets.shape) & is_empty)


@jax.jit(static_argnums=2)
@on_whole_arrays
def _top_labels(matrix: Array, q: Array, form: SetForm, best_labels: Array | None = None) -> TopLabels:
    assert form.max_size is not None
    sets = _sets(matrix, q, form.nonempty, best_labels)
    # Finite, so that a member with an infinite or NaN score still comes before the others. Zeros tie.
    merit = jnp.nan_to_num(jnp.where(matrix == 0, 0, -at_least_float32(matrix)))
    merit = jnp.where(sets, jnp.broadcast_to(merit, sets.shape), -jnp.inf)
    num_listed = min(form.max_size, sets.shape[-1])
    best_merit, labels = lax.top_k(merit, num_listed)
    labels = jnp.where(best_merit > -jnp.inf, labels, -1)
    padding = [(0, 0)] * (sets.ndim - 1) + [(0, form.max_size - num_listed)]
    return TopLabels(jnp.pad(labels, padding, constant_values=-1), int_sum(sets))
