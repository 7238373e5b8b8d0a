"""The pool of a comparison: the arguments of `compare` that all its methods share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._calibration.regions import counted_rows
from jaxconf._calibration.scorer import AnyPrediction, Scorer, Truth
from jaxconf._core.rank import ExactAlpha, floor_times, read_alpha
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.reported_groups import read_groups
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._study.comparison import check_group_names, check_metric_name
from jaxconf._study.scorecard import Metric, Scorecard, bind_metric, members_of_groups

T = TypeVar("T")

_NOT_ALL_ZERO = values.Requirement(
    lambda largest: largest > 0, "not be all zero", "Exponentiate log weights."
)


@pytree_dataclass
@dataclass(frozen=True)
class Alphas:
    """A vector of alphas, on its way into a program.

    A rule gets alpha's value and no more. As data that is a float32, so that a new alpha compiles nothing.

    Attributes:
        exact: The alphas as data.
        unrounded: The alphas as Python floats to compile in, if rounding them would move a rank.
    """

    exact: ExactAlpha
    unrounded: tuple[float, ...] | None = field(default=None, metadata=STATIC)

    def for_rule(self) -> Array:
        if self.unrounded is None:
            return self.exact.value
        return read_alpha(self.unrounded).value


@dataclass(frozen=True)
class Pool:
    """The n examples, and what is asked about them.

    Attributes:
        key: That of the splits.
        n: The number of rows.
        labels: As the user gave them, since each scorer reads them in its own way.
        where: Likewise.
        kept_rows: `(n,)` mask of the rows of which `where` keeps anything, or None.
        alpha: In the shape that the user gave it.
        groups: `(n,)` numbers or `(n, num_groups)` masks, within which coverage is reported; or None.
        num_groups: 0 without groups.
        group_names: None if the groups have only numbers.
        weights: `(n,)` weights of the test rows, or None.
        metrics: The user's metrics by name.
    """

    key: Array
    n: int
    labels: ArrayLike
    where: ArrayLike | None
    kept_rows: Array | None
    alpha: ExactAlpha
    groups: Array | None
    num_groups: int
    group_names: tuple[str, ...] | None
    weights: Array | None
    metrics: dict[str, Metric]

    def scorecard(
        self, scorer: Scorer, truth: Truth, counted: Array | None, form: AnyPrediction | None
    ) -> Scorecard:
        """That of one method. For targets with several outputs it needs the `form` of a prediction."""
        metrics = []
        for name, metric in self.metrics.items():
            metrics.append(bind_metric(name, metric, self.labels, truth.where))
        reports_volume = hasattr(form, "contains") and truth.values[0].ndim > 1
        return Scorecard(
            scorer=scorer,
            truth=truth,
            counted=counted,
            alphas=convert.floats(self.alpha.flattened().value, "alpha"),
            members=self._members,
            weights=self.weights,
            metrics=tuple(metrics),
            n=self.n,
            reports_volume=reports_volume,
        )

    def without_masked_rows(self, features: Array | None) -> Array | None:
        """All rows get a prediction, so those that `where` leaves out borrow a kept row's features."""
        kept = self.kept_rows
        if features is None or kept is None:
            return features
        if convert.traced(features, kept):
            return jnp.asarray(features)[jnp.where(kept, jnp.arange(self.n), kept.argmax())]
        return cast(Array, np.asarray(features)[np.where(kept, np.arange(self.n), kept.argmax())])

    @cached_property
    def alphas(self) -> Alphas:
        exact = self.alpha.flattened()
        if _rounding_moves_a_rank(exact, self.n):
            return Alphas(exact, unrounded=tuple(exact.value.tolist()))
        return Alphas(exact)

    @cached_property
    def _members(self) -> Array:
        return members_of_groups(self.groups, self.num_groups, self.n, self.weights is not None)


def read_pool(
    key: Array,
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    where: ArrayLike | None,
    groups: ArrayLike | Mapping[str, ArrayLike] | None,
    num_groups: int | None,
    test_weights: ArrayLike | None,
    metrics: Mapping[str, Metric] | None,
) -> Pool:
    """Check these arguments of `compare`."""
    labelled.same_rows(labels=labels, groups=groups, test_weights=test_weights, where=where)
    labelled.same_order(labels=labels, where=where)
    label_shape = shapes.of(labels, "labels")
    if not label_shape or label_shape[0] == 0:
        raise ValueError(f"labels must have a row for each example, got shape {label_shape}.")
    n = label_shape[0]

    kept_rows = _read_kept_rows(where, n)
    group_array, num_groups = _read_groups(groups, num_groups, n, kept_rows)
    return Pool(
        key=convert.key(key),
        n=n,
        labels=labels,
        where=where,
        kept_rows=kept_rows,
        alpha=read_alpha(alpha),
        groups=group_array,
        num_groups=num_groups,
        group_names=_read_group_names(groups, group_array),
        weights=_read_weights(test_weights, n, kept_rows),
        metrics=_read_metrics(metrics),
    )


def read_named(entries: Mapping[str, T], name: str) -> dict[str, T]:
    """A dictionary whose keys are names."""
    if not isinstance(entries, Mapping) or not all(isinstance(key, str) for key in entries):
        raise TypeError(f"{name} must be a dictionary whose keys are names, got {type(entries).__name__}.")
    return dict(entries)


def _read_kept_rows(where: object, n: int) -> Array | None:
    if where is None:
        return None
    entry_shape = shapes.of(where, "where")[1:]
    return counted_rows(arguments.where(where, (n, *entry_shape)))


def _read_group_names(groups: object, group_array: Array | None) -> tuple[str, ...] | None:
    names = None
    if isinstance(groups, Mapping):
        names = tuple(read_named(groups, "groups"))
    elif group_array is not None and group_array.ndim == 2:  # a column for each group
        names = labelled.column_names(groups)
    check_group_names(names or ())
    return names


def _read_groups(
    groups: object, num_groups: int | None, n: int, kept_rows: Array | None
) -> tuple[Array | None, int]:
    where = values.NOT_OFFERED if kept_rows is None else kept_rows
    group_array, num_groups = read_groups(groups, num_groups, n, where)
    if group_array is not None and group_array.ndim == 1 and convert.traced(group_array):
        # One traced number that is out of range empties every group, whose coverage is then NaN.
        has_bad_number = (values.filled(group_array, kept_rows, 0) < 0).any()
        group_array = jnp.where(has_bad_number, -1, group_array)
    return group_array, num_groups


def _read_weights(test_weights: object, n: int, kept_rows: Array | None) -> Array | None:
    """They are divided by the largest before they are rounded, so that float32 holds them and their sums."""
    if test_weights is None:
        return None
    weights = convert.view(test_weights, "test_weights")
    if weights.shape != (n,):
        raise ValueError(f"test_weights must have shape ({n},), one per row, got shape {weights.shape}.")
    weights = values.filled(weights, kept_rows, 0).astype(float)
    weights = values.NON_NEGATIVE.require(weights, "test_weights")
    largest = _NOT_ALL_ZERO.check(weights.max(), "test_weights")
    return convert.floats(weights / largest, "test_weights")


def _read_metrics(metrics: Mapping[str, Metric] | None) -> dict[str, Metric]:
    if metrics is None:
        return {}
    metrics = read_named(metrics, "metrics")
    for name, metric in metrics.items():
        check_metric_name(name)
        if not callable(metric):
            raise TypeError(f"metrics[{name!r}] must be a function (prediction, labels), got {metric!r}.")
    return metrics


def _rounding_moves_a_rank(exact: ExactAlpha, n: int) -> bool:
    """Whether, as JAX's floats, these alphas would give another rank at some size up to n."""
    if convert.traced(exact) or exact.value.dtype == convert.float_dtype(exact.value):
        return False
    rounded = convert.floats(exact.value, "alpha")
    if not ((rounded > 0) & (rounded < 1)).all():
        return True
    sizes = convert.array(np.arange(1, n + 1)[None], "n")
    before = floor_times(sizes, exact.append_axes(1))
    after = floor_times(sizes, read_alpha(rounded).append_axes(1))
    return bool((before != after).any())
