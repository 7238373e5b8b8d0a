"""What the methods of one comparison share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._calibration.regions import counted_rows
from jaxconf._calibration.scorer import Scorer, Truth
from jaxconf._core.rank import ExactAlpha, floor_times, read_alpha
from jaxconf._inputs import arguments, convert, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._study import scorecard
from jaxconf._study.scorecard import Metric, Scorecard


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Alphas:
    """A vector of alphas. They enter a program as data, unless rounding them would move a rank."""

    exact: ExactAlpha
    unrounded: tuple[float, ...] | None = field(default=None, metadata={"static": True})

    def read(self) -> ExactAlpha:
        return self.exact if self.unrounded is None else read_alpha(self.unrounded)


def rows_kept(where: object, n: int) -> Array | None:
    """The rows of which a mask, of any number of axes, keeps anything."""
    if where is None:
        return None
    return counted_rows(arguments.where(where, (n, *shapes.of(where, "where")[1:])))


@dataclass(frozen=True)
class Pool:
    """The arguments of `compare` that all methods share. Each kind reads the labels in its own way."""

    key: Array
    n: int
    labels: ArrayLike
    where: ArrayLike | None
    alpha: ExactAlpha  # a vector
    groups: Array | None  # numbers or masks
    num_groups: int
    weights: Array | None
    metrics: dict[str, Metric]

    def scorecard(self, scorer: Scorer, truth: Truth, counted: Array | None, prediction: Any) -> Scorecard:
        """`prediction` need only have the form of one."""
        alphas = convert.floats(self.alpha.value, "alpha")
        metrics = tuple(
            (name, scorecard.bound(name, x, self.labels, truth.where)) for name, x in self.metrics.items()
        )
        size_is_volume = hasattr(prediction, "contains") and truth.values[0].ndim > 1
        return Scorecard(
            scorer, truth, counted, alphas, self._members, self.weights, metrics, self.n, size_is_volume
        )

    def without_garbage(self, features: Array | None) -> Array | None:
        """All rows get a prediction, so those that `where` leaves out borrow another's features."""
        rows = rows_kept(self.where, self.n)
        if features is None or rows is None:
            return features
        xp: Any = jnp if convert.traced(features, rows) else np
        return xp.asarray(features)[xp.where(rows, xp.arange(self.n), rows.argmax())]

    @cached_property
    def alphas(self) -> Alphas:
        exact = self.alpha
        if convert.traced(exact) or exact.value.dtype == convert.float_dtype(exact.value):
            return Alphas(exact)
        rounded, sizes = (
            convert.floats(exact.value, "alpha"),
            convert.array(np.arange(1, self.n + 1)[None], "n"),
        )
        if ((rounded > 0) & (rounded < 1)).all():
            before, after = (floor_times(sizes, x.append_axes(1)) for x in (exact, read_alpha(rounded)))
            if (before == after).all():
                return Alphas(exact)
        return Alphas(exact, tuple(exact.value.tolist()))

    @cached_property
    def _members(self) -> Array:
        return scorecard.members(self.groups, self.num_groups, self.n, self.weights is not None)
