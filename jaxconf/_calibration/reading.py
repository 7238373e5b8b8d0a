"""Turning the user's examples into arrays, before any `jit` can round or wrap them, and padding those."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxconf._calibration.first_rows import PROBABILITIES, kind_of_rows
from jaxconf._calibration.recipe import Recipe
from jaxconf._calibration.regions import given_parts
from jaxconf._calibration.scorer import (
    ColumnNames,
    InputSignature,
    Labelled,
    OutputArrays,
    Truth,
)
from jaxconf._calibration.sets import EntryScorer
from jaxconf._calibration.validity import nan_unless, require
from jaxconf._inputs import convert, labelled
from jaxconf._inputs.classes import class_positions
from jaxconf._inputs.labelled import column_names, same_places
from jaxconf.rules import Examples
from jaxconf.rules._protocol import traits_of, unneeded

_MIN_PADDED_ENTRIES = 2**16
_MAX_PADDED_ENTRIES = 2**20  # beyond, a program's running time is no longer small beside its compiling


def read_calibration_data(
    recipe: Recipe, outputs: object, labels: object, features: object, where: object
) -> tuple[Labelled, InputSignature]:
    """Examples to calibrate on, and what they are like."""
    labelled.same_order(outputs=outputs, labels=labels, where=where)
    labelled.same_rows(outputs=outputs, labels=labels, features=features, where=where)
    arrays, signature = recipe.scorer.read_outputs(outputs, None)
    if recipe.classes is not None:
        labels = _read_class_names(recipe, arrays, labels, where)
    if signature.layout is not None:  # real targets, which may be durations
        first_part = given_parts(outputs)[0][0]
        convert.same_unit(outputs=first_part, labels=labels)
    if isinstance(recipe.scorer, EntryScorer):  # it passes the rule features of its own
        unneeded(features)
    truth = recipe.scorer.read_truth(arrays, labels, where)
    feature_rows = _read_features(features, signature.example_shape(arrays))
    signature = _with_columns(signature, outputs, features, feature_rows)
    _columns_follow_classes(recipe, signature.output_columns, "outputs")
    data = Labelled(arrays, truth, feature_rows)
    if recipe.scorer.score.body is None:
        data = data._replace(outputs=unless_probabilities(arrays, recipe.scorer.whole_rows(data)))
    return data, signature


def unless_probabilities(scores: Array, where: Array | None) -> Array:
    """Refuse softmax rows as scores. Those of two labels pass, since their `lac` scores sum to 1 too."""
    if scores.shape[-1] < 3:
        return scores
    is_valid = require(
        kind_of_rows(scores, where) != PROBABILITIES,
        "These scores are probabilities: they are non-negative, and each row sums to 1. Larger scores are "
        "worse, so the sets would hold the least likely labels. Score them with scores.lac.",
    )
    return nan_unless(is_valid, scores)


def read_test_data(
    recipe: Recipe, outputs: object, features: object, earlier: str
) -> tuple[OutputArrays, Array | None]:
    """The outputs and features of test examples, which must be like those that the recipe has seen."""
    labelled.same_order(outputs=outputs)
    labelled.same_rows(outputs=outputs, features=features)
    arrays, signature = recipe.scorer.read_outputs(outputs, recipe.signature)
    feature_rows = _read_features(features, signature.example_shape(arrays))
    signature = _with_columns(signature, outputs, features, feature_rows)
    recipe.signature.require_alike(signature, earlier)
    _columns_follow_classes(recipe, signature.output_columns, "outputs")
    return arrays, feature_rows


def _read_class_names(recipe: Recipe, outputs: Array, labels: Any, where: object) -> object:
    """The labels as positions among the classes. Zeros and ones in the outputs' shape stay as they are."""
    assert recipe.classes is not None
    if recipe.scorer.score.built_in:  # the user's own score may change the number of labels
        recipe.check_classes(outputs.shape[-1])
    if np.shape(labels) == outputs.shape:
        _columns_follow_classes(recipe, column_names(labels), "labels")
        return labels
    return class_positions(labels, recipe.classes, where)


def _columns_follow_classes(recipe: Recipe, columns: ColumnNames, name: str) -> None:
    if recipe.classes is not None and columns is not None:
        same_places(tuple(map(str, recipe.classes)), columns, name, "classes")


def _read_features(features: object, example_shape: tuple[int, ...]) -> Array | None:
    """With the examples along one axis."""
    if features is None:
        return None
    x = convert.array(features, "features")
    if x.shape[: len(example_shape)] != example_shape:
        raise ValueError(
            f"features must start with the examples' shape {example_shape}, got shape {x.shape}."
        )
    return x.reshape(math.prod(example_shape), *x.shape[len(example_shape) :])


def _with_columns(
    signature: InputSignature, outputs: object, features: object, feature_rows: Array | None
) -> InputSignature:
    return replace(
        signature,
        features=None if feature_rows is None else feature_rows.shape[1:],
        columns=column_names(features),
        output_columns=_output_columns(outputs),
    )


def _output_columns(outputs: object) -> ColumnNames:
    """Those of the frame, or of the first of several."""
    parts, _ = given_parts(outputs)
    return next(filter(None, map(column_names, parts)), None)


def score_with_padding(
    recipe: Recipe, data: Labelled, signature: InputSignature, key: Array | None
) -> Examples:
    """The true scores. Small concrete data are first padded with masked rows, to one of a few sizes.

    Compiling takes far longer than calibrating a small set, and this way sets of many sizes share programs.
    """
    if _ignores_padding(recipe, key) and _is_small_table(data, signature):
        # An error would quote the padded shapes. The call below raises it again, with the user's own.
        with contextlib.suppress(ValueError, TypeError):
            return recipe.scorer.true_scores(_padded(data), key)
    return recipe.scorer.true_scores(data, key)


def _padded(data: Labelled) -> Labelled:
    first_part = jax.tree.leaves(data.outputs)[0]
    m = len(first_part)
    min_rows = _MIN_PADDED_ENTRIES // max(first_part.size // m, 8)
    num_rows = _next_power_of_two(max(m, min_rows))

    def pad(x: Array) -> np.ndarray:
        longer = np.zeros((num_rows, *x.shape[1:]), x.dtype)
        longer[:m] = x
        return longer

    if data.truth.where is None:
        data = data._replace(truth=Truth(data.truth.values, convert.mask(np.ones(m, bool), "where")))
    return jax.tree.map(pad, data)


def _ignores_padding(recipe: Recipe, key: Array | None) -> bool:
    """Whether masked rows change no result. A score of the user's own might look across the rows."""
    if not (recipe.scorer.score.built_in and traits_of(recipe.rule.cls).ignores_padding):
        return False
    if key is None:
        return True
    # With other keys, a row's draw depends on how many rows follow it.
    return jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value


def _is_small_table(data: Labelled, signature: InputSignature) -> bool:
    """Whether the data are concrete, in this process, and have one row of outputs for each single label."""
    parts = jax.tree.leaves(data.outputs)
    columns = jax.tree.leaves((data.truth, data.features))
    shape = parts[0].shape
    rank = 2 if signature.layout is None else 1
    return (
        len(shape) == rank
        and not convert.traced(data)
        and 0 < parts[0].size <= _MAX_PADDED_ENTRIES
        and all(x.shape == shape for x in parts)
        and all(x.shape == shape[:1] for x in columns)
        and all(getattr(x, "is_fully_addressable", True) for x in parts + columns)
    )


def _next_power_of_two(n: int) -> int:
    return 2 ** (n - 1).bit_length()
