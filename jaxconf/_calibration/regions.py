"""The scorer for real targets, which predicts an `Interval`, or any pytree with `contains` and `size`.

The score makes the region, so nothing here knows its shape.
"""

import inspect
from collections.abc import Callable, Sized
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._calibration.first_rows import find_first_rows
from jaxconf._calibration.host import broadcast_to
from jaxconf._calibration.keys import key_argument
from jaxconf._calibration.partition import Partitioned, PyTreeDef
from jaxconf._calibration.scorer import (
    AnyPrediction,
    InputSignature,
    Labelled,
    OutputArrays,
    SetForm,
    Thresholds,
    Truth,
)
from jaxconf._inputs import arguments, convert, rounding, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf._public import is_built_in
from jaxconf.metrics._outcomes import Outcomes, of_regions
from jaxconf.regression import Joint, PerOutput
from jaxconf.regression._band import interval as whole_line_if_nan
from jaxconf.regression._regions import region_of_batch
from jaxconf.rules import Examples, Rule
from jaxconf.rules._basic import for_one_tail

_ONE_PART = jax.tree.structure(0)


def makes_regions(score: object) -> bool:
    return hasattr(score, "score") and (hasattr(score, "interval") or hasattr(score, "region"))


@pytree_dataclass
@dataclass(frozen=True)
class RegionScorer:
    """The `Scorer` for a score with the methods of `regression.Score`."""

    score: Partitioned

    unit = "examples"

    def with_score(self, score: Partitioned) -> Self:
        return replace(self, score=score)

    @property
    def _is_per_output(self) -> bool:
        """Whether each output has a score and a threshold of its own."""
        return issubclass(self.score.cls, PerOutput)

    def read_outputs(
        self, outputs: object, seen: InputSignature | None
    ) -> tuple[OutputArrays, InputSignature]:
        """Floats, in the container that they came in."""
        parts, container = given_parts(outputs)
        if not parts:
            raise ValueError("outputs is empty; pass the model's predictions.")
        if len(parts) > 1:
            convert.same_unit(**{f"outputs[{i}]": x for i, x in enumerate(parts)})
        if seen is not None:
            for i, dtype in enumerate((seen.dtype, *seen.later_dtypes)[: len(parts)]):
                has_no_dtype = isinstance(parts[i], list | float | int)
                if has_no_dtype and not dtype.startswith("timedelta"):
                    parts[i] = convert.cast(convert.view(parts[i], "outputs"), dtype)
        arrays = [convert.floats(x, "outputs") for x in parts]
        dtypes = [convert.time_unit(part) or x.dtype.name for part, x in zip(parts, arrays, strict=True)]

        num_example_axes = len(seen.example_shape(arrays)) if seen else 1
        signature = InputSignature(
            dtype=dtypes[0],
            later_dtypes=tuple(dtypes[1:]),
            layout=(_container_in_words(outputs, len(parts)), arrays[0].shape[num_example_axes:]),
            tails=seen.tails if seen else None,
        )
        return container.unflatten(arrays), signature

    def read_truth(self, outputs: OutputArrays, labels: object, where: object) -> Truth:
        """One array of targets if JAX holds them exactly, and else the floats below and above them."""
        first_part = jax.tree.leaves(outputs)[0]
        targets = convert.view(labels, "labels")
        if targets.ndim == 0 or first_part.shape[:1] != targets.shape[:1]:
            message = (
                f"outputs of shape {first_part.shape} and targets of shape {targets.shape} must have a row "
                "for each example."
            )
            if first_part.ndim > targets.ndim:
                message += " Pass several parts as a tuple, as in (pred, scale)."
            raise ValueError(message)
        mask_rank = 2 if shapes.mask_rank(where) == 2 else 1
        mask = arguments.where(where, targets.shape[:mask_rank])
        values.NUMBER.check(targets, "labels", where=mask)
        below, above = rounding.bracket(values.filled(targets, mask, 1))
        if above is below:
            return Truth((below,), mask)
        return Truth((below, above), mask)

    def true_scores(self, data: Labelled, key: Array | None) -> Examples:
        score = self.score.combined()
        targets, where = data.truth
        target_shape = targets[0].shape
        rows = counted_rows(where)
        where = _mask_for(score, where, target_shape)
        outputs = _without_garbage(score, data.outputs, target_shape, rows)

        options = {}
        if where is not None and is_built_in(score) and "where" in inspect.signature(score.score).parameters:
            options["where"] = where  # it masks what a row of ones does not make harmless, as a covariance
        true_scores = score.score(outputs, targets[0], **options)
        if len(targets) == 2:
            # A region holds a target that lies between two floats if it holds both.
            true_scores = _larger(true_scores, score.score(outputs, targets[1], **options))

        score_shape = target_shape[:1]
        if self._is_per_output:
            score_shape = target_shape
            rows = jnp.ones(target_shape, bool) if where is None else where
        for tail in jax.tree.leaves(true_scores):
            if tail.shape != score_shape:
                raise _not_one_score_each(target_shape, tail.shape)
            values.NUMBER.check(tail, "score(outputs, labels)", where=rows)
        return Examples(true_scores, None, data.features, rows, None)

    def whole_rows(self, data: Labelled) -> Array | None:
        where = data.truth.where
        if where is None or where.ndim == 1:
            return where
        return where.all(axis=1)

    def first_examples(self, data: Labelled) -> tuple[OutputArrays, Array, Array]:
        targets = data.truth.values[0]
        first = find_first_rows(targets.shape[:1], self.whole_rows(data))
        has_examples = first.is_real.any()

        def take(part: Array, has_rows: bool = True) -> Array:
            return values.filled(first.of(part), has_examples, 1) if has_rows else part

        has_rows = _parts_with_rows(self.score.combined(), data.outputs, targets.shape)
        return jax.tree.map(take, data.outputs, has_rows), take(targets), has_examples

    def raw_scores(self, outputs: OutputArrays, targets: Array | None, key: Array | None) -> Thresholds:
        return self.score.combined().score(outputs, targets)

    def rows_to_keep(self, examples: Examples) -> Examples:
        return examples

    def wrap(self, rule: Rule, signature: InputSignature) -> Rule:
        if signature.tails is not None:
            rule = for_one_tail(rule, signature.tails)
        if self._is_per_output:
            rule = EachOutput(rule)
        if signature.tails is not None:
            rule = EachTail(rule)
        return rule

    def num_thresholds(self, signature: InputSignature) -> int:
        if not self._is_per_output:
            return 1
        assert signature.layout is not None
        _, prediction_shape = signature.layout
        return prediction_shape[0]

    def predict(
        self,
        outputs: OutputArrays,
        q: Thresholds,
        key: Array | None,
        signature: InputSignature,
        form: SetForm,
    ) -> AnyPrediction:
        """The score sees one alpha at a time, and a threshold for each example."""
        if form.max_size is not None:
            raise ValueError("predict_labels lists class labels; for a regression score, use predict.")
        if form.nonempty:
            raise ValueError("nonempty is for prediction sets; leave it out for a regression score.")
        score = self.score.combined()
        example_shape = signature.example_shape(outputs)

        def region_at(q: Thresholds) -> AnyPrediction:
            has_alpha_axis = jax.tree.leaves(q)[0].ndim > len(example_shape) + 1
            if has_alpha_axis:
                return jax.vmap(region_at)(q)
            q = _for_each_example(q, example_shape, self._is_per_output)
            if hasattr(score, "interval") and not isinstance(score, Joint):
                return as_region(score.interval(outputs, q))
            return as_region(region_of_batch(score, outputs, q, example_shape))

        return region_at(q)

    def outcomes(self, prediction: AnyPrediction, truth: Truth) -> Outcomes:
        targets, where = truth
        if where is not None and where.ndim == 1:  # whole rows are the caller's to leave out
            where = None
        return of_regions(prediction, (targets[0], targets[-1]), where)


@dataclass(frozen=True)
class EachTail:
    """A rule for each tail of a score that gives a tuple. The tails share alpha equally."""

    rule: Rule

    def fit(self, examples: Examples, alpha: ArrayLike, *, key: Array | None = None) -> tuple[Any, ...]:
        share = convert.view(alpha, "alpha") / len(examples.scores)
        fit = self.rule.fit
        return tuple(
            fit(examples._replace(scores=x), share, **key_argument(fit, key)) for x in examples.scores
        )

    def thresholds(self, state: tuple[Any, ...], features: Array | None, *, key: Array | None = None) -> Any:
        thresholds = self.rule.thresholds
        return tuple(thresholds(tail, features, **key_argument(thresholds, key)) for tail in state)


@dataclass(frozen=True)
class EachOutput:
    """A rule for each output. Scores, masks, states and thresholds have a last axis of outputs."""

    rule: Rule

    def fit(self, examples: Examples, alpha: ArrayLike, *, key: Array | None = None) -> Any:
        def fit_one(scores: Array, where: Array | None) -> Any:
            options = key_argument(self.rule.fit, key)
            return self.rule.fit(examples._replace(scores=scores, where=where), alpha, **options)

        return _map_last_axis(fit_one, examples.scores, examples.where)

    def thresholds(self, state: Any, features: Array | None, *, key: Array | None = None) -> Array:
        def of_one(state: Any) -> Array:
            options = key_argument(self.rule.thresholds, key)
            return jnp.asarray(self.rule.thresholds(state, features, **options))

        q = _map_last_axis(of_one, state)
        return jax.lax.collapse(q, max(q.ndim - 2, 0))  # the outputs take the place of the labels


def _map_last_axis(function: Callable[..., Any], *args: object) -> Any:
    """`jax.vmap` over the last axis. On concrete input it is a loop, so that a rule can raise or be NumPy."""
    if convert.traced(args):
        return jax.vmap(function, -1, -1)(*args)
    args = jax.device_get(args)
    results = []
    for j in range(jax.tree.leaves(args)[0].shape[-1]):
        columns = jax.tree.map(lambda x, j=j: x[..., j], args)
        results.append(function(*columns))
    return jax.tree.map(lambda *each: jnp.stack(each, axis=-1), *results)


def given_parts(outputs: object) -> tuple[list[Any], PyTreeDef]:
    """The arrays, lists or frames in the user's tuple or dictionary, and that container."""
    if not isinstance(outputs, tuple | dict):
        return [outputs], _ONE_PART
    return jax.tree.flatten(outputs, is_leaf=lambda x: not isinstance(x, tuple | dict))


def _container_in_words(outputs: object, num_parts: int) -> str:
    if isinstance(outputs, tuple):
        return f"a tuple of {num_parts}"
    if isinstance(outputs, dict):
        return f"a dict of {','.join(sorted(outputs))}"
    return "an array"


def counted_rows(where: Array | None) -> Array | None:
    """The mask of the examples of which anything was observed."""
    if where is None or where.ndim == 1:
        return where
    if isinstance(where, Array):
        return _any_in_row(where)
    return where.any(axis=tuple(range(1, where.ndim)))


@jax.jit
def _any_in_row(where: Array) -> Array:
    """XLA's own `any` takes three times as long as the whole calibration of a set of images."""
    return int_sum(where, tuple(range(1, where.ndim))) > 0


def _not_one_score_each(target_shape: tuple[int, ...], score_shape: tuple[int, ...]) -> ValueError:
    m = target_shape[0]
    message = f"score must give one value for each of the {m} examples, got shape {score_shape}."
    if len(target_shape) > 2:
        message += f" Put the outputs and targets of each on one axis, with reshape({m}, -1)."
    return ValueError(
        f"{message} To cover several outputs at once use regression.Joint(); for each, PerOutput or jax.vmap."
    )


def _mask_for(score: object, where: Array | None, target_shape: tuple[int, ...]) -> Array | None:
    """The mask as `score` takes it: of single outputs if it has several, and otherwise of rows."""
    if where is None:
        return None
    if isinstance(score, Joint | PerOutput) and len(target_shape) == 2:
        if where.ndim == 2:
            return where
        return where[:, None].repeat(target_shape[1], axis=1)
    if where.ndim > 1:
        raise ValueError(
            f"where must have shape {target_shape[:1]}, one entry per example, got shape {where.shape}. Only "
            "Joint and PerOutput take a mask for each output; pass where.all(axis=1)."
        )
    return where


def _without_garbage(
    score: Any, outputs: OutputArrays, target_shape: tuple[int, ...], rows: Array | None
) -> OutputArrays:
    """The outputs with ones in the rows that are masked."""
    if rows is None:
        return outputs

    def fill(part: Array, has_rows: bool) -> Array:
        return values.filled(part, rows, 1) if has_rows else part

    return jax.tree.map(fill, outputs, _parts_with_rows(score, outputs, target_shape))


def _parts_with_rows(score: Any, outputs: OutputArrays, target_shape: tuple[int, ...]) -> Any:
    """For each part of the outputs, whether it has a row for every example. The others are shared by all."""

    def has_rows(part: Array) -> bool:
        return part.ndim >= len(target_shape) and part.shape[0] == target_shape[0]

    if is_built_in(score) and hasattr(score, "shared"):
        return jax.tree.map(lambda x, shared: has_rows(x) and not shared, outputs, score.shared(outputs))
    return jax.tree.map(has_rows, outputs)


@jax.jit
def _larger(a: Thresholds, b: Thresholds) -> Thresholds:
    return jax.tree.map(jnp.maximum, a, b)


def _for_each_example(q: Thresholds, example_shape: tuple[int, ...], per_output: bool) -> Thresholds:
    def broadcast(q: Array) -> Array:
        if per_output:
            return broadcast_to(q, (*example_shape, q.shape[-1]))
        return broadcast_to(q[..., 0], example_shape)

    return jax.tree.map(broadcast, q)


def as_region(result: object) -> AnyPrediction:
    """A pair of ends becomes an `Interval`, which is the whole line where one is NaN."""
    if hasattr(result, "contains"):
        return result
    if not (isinstance(result, Sized) and len(result) == 2):
        raise TypeError(
            f"A region must be an Interval, or a pytree with contains and size, got {type(result).__name__}."
        )
    return whole_line_if_nan(*result)  # pyright: ignore[reportGeneralTypeIssues]
