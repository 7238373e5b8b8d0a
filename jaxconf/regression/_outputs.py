"""Scores for several outputs, made from any score for one. That sees each output of each example as a row."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.regression._arrays import worst_output
from jaxconf.regression._band import Interval, interval
from jaxconf.regression._protocol import Score, Tails
from jaxconf.regression._regions import infinite_if_nan
from jaxconf.regression._scores import CQR, Residual


@pytree_dataclass
@dataclass(frozen=True)
class PerOutput:
    """A threshold for each of d outputs or horizons, each calibrated on the examples that observed it.

    The targets are `(m, d)`, and `where` may be too. Each part of the outputs is what `base` takes, with an
    axis of d outputs after that of the examples. A `(d,)` part, such as a scale, serves every example.

    Each output by itself is covered with probability at least `1 - alpha`, if the examples are exchangeable
    together with their gaps. To cover all of them at once, use `Joint`.

    Attributes:
        base: Any score for one output.

    >>> score = jc.regression.PerOutput(jc.regression.Residual())
    >>> lower, upper = score.region([[0.0, 0.0]], jnp.array([[1.0, 5.0]]))
    >>> print(*(f"({a:.1f}, {b:.1f})" for a, b in zip(lower[0], upper[0])))
    (-1.0, 1.0) (-5.0, 5.0)
    """

    base: Score

    def score(self, outputs: Any, y: ArrayLike, where: ArrayLike | None = None) -> Tails:
        """`(m, d)` scores, or a pair of them. Those that `where` leaves out mean nothing."""
        labelled.same_order(outputs=outputs, y=y, where=where)
        base = self._base()
        shape = shapes.of(y, "y")
        if len(shape) > 2:
            raise ValueError(
                f"Joint and PerOutput need targets of shape (m, d), got shape {shape}. Give the outputs "
                f"one axis: reshape the targets and predictions to ({shape[0]}, {math.prod(shape[1:])})."
            )
        if len(shape) < 2:
            raise ValueError(
                f"Joint and PerOutput need targets of shape (m, d), got shape {shape}; "
                f"{type(base).__name__} takes one output."
            )
        convert.same_unit(outputs=jax.tree.leaves(outputs, _is_part)[0], y=y)
        seen = _observed(where, shape)
        y = convert.view(y, "y")
        outputs, y = _as_rows((outputs, y), shape, None if seen is None else _flat(seen, shape))
        return _unflat(base.score(outputs, y), shape)

    def region(self, outputs: Any, q: Tails) -> Any:
        """What `base` predicts at the `(n, d)` thresholds, with a part for each output."""
        labelled.same_order(outputs=outputs, q=q)
        base = self._base()
        shape = max((shapes.of(x, "outputs") for x in jax.tree.leaves(outputs, _is_part)), key=len)[:2]
        if len(shape) != 2:
            raise ValueError(f"outputs must have shape (n, d), a row for each example, got shape {shape}.")
        outputs = _as_rows(outputs, shape, None)
        q = jax.tree.map(lambda q: _flat(_spread(q, shape), shape), q)
        if hasattr(base, "region"):
            return _unflat(base.region(outputs, infinite_if_nan(q)), shape)
        return _unflat(interval(*base.interval(outputs, q)), shape)

    def shared(self, outputs: Any) -> Any:
        """Which parts of the outputs belong to all the examples."""
        return jax.tree.map(lambda x: len(shapes.of(x, "outputs")) < 2, outputs, is_leaf=_is_part)

    def _base(self) -> Any:
        if isinstance(self.base, type | PerOutput | Joint) or not isinstance(self.base, Score):
            raise TypeError(
                f"base must be a score for one output, such as regression.CQR(), got {self.base!r}."
            )
        return self.base


@pytree_dataclass
@dataclass(frozen=True)
class Joint:
    """The largest score over d outputs, whose box covers them all at once.

    It takes the outputs and targets of `PerOutput`: by default `(m, d)` predictions, or a tuple
    `(pred, scale)` with a scale of that shape or `(d,)`. One threshold serves all the outputs, so give them
    scales if their errors differ in size.

    With an `(m, d)` mask, the box covers all of an example's observed outputs with probability at least
    `1 - alpha`, if the examples are exchangeable together with their gaps. For whole rows, pass
    `where=seen.all(axis=1)`.

    Attributes:
        base: Any score for one output. None means `Residual`.
        two_tailed: Calibrate the lower sides and the upper sides at half of alpha each.

    >>> print(jc.regression.Joint(jc.regression.CQR()).score(([[0, 0]], [[4, 4]]), [[1, 6]]))
    [2.]
    """

    base: Score | None = None
    two_tailed: bool = field(default=False, kw_only=True, metadata=STATIC)

    def score(self, outputs: Any, y: ArrayLike, where: ArrayLike | None = None) -> Tails:
        """`(m,)` scores, or a pair of them. That of an example with nothing observed means nothing."""
        labelled.same_order(outputs=outputs, y=y, where=where)
        each = self._each().score(outputs, y, where)
        seen = _observed(where, shapes.of(y, "y"))
        return jax.tree.map(lambda scores: _worst(scores, seen), each)

    def region(self, outputs: Any, q: Tails) -> Any:
        """What `base` predicts at the `(n,)` thresholds, with a part for each output."""
        labelled.same_order(outputs=outputs, q=q)
        return self._each().region(outputs, _for_all_outputs(q))

    def interval(self, outputs: Any, q: Tails) -> Interval:
        """The `region` of a base that gives intervals."""
        labelled.same_order(outputs=outputs, q=q)
        if self.base is None:
            return Residual().interval(outputs, _for_all_outputs(q))
        return self.region(outputs, q)

    def shared(self, outputs: Any) -> Any:
        """Which parts of the outputs belong to all the examples."""
        return self._each().shared(outputs)

    def _each(self) -> PerOutput:
        base = Residual() if self.base is None else self.base
        if not self.two_tailed:
            return PerOutput(base)
        if not isinstance(base, Residual | CQR):
            raise ValueError(
                "two_tailed needs Residual or CQR. A score of your own gives a pair of scores instead."
            )
        return PerOutput(replace(base, two_tailed=True))


@jax.jit
def _worst(scores: Array, seen: Array | None) -> Array:
    return worst_output(scores if seen is None else jnp.where(seen, scores, -jnp.inf))


def _for_all_outputs(q: Tails) -> Tails:
    return jax.tree.map(lambda q: jnp.asarray(q)[..., None], q)


def _is_part(x: object) -> bool:
    return not isinstance(x, tuple | dict)


def _as_rows(parts: Any, shape: tuple[int, ...], seen: Array | None) -> Any:
    """Each part with a row for each output of each example, and 1 in the rows that were not `seen`."""

    def rows(part: ArrayLike) -> ArrayLike:
        x = convert.view(part, "outputs")
        if x.ndim == 0:
            return part
        if x.shape[:2] not in (shape, shape[1:]):
            raise ValueError(
                f"Each part of the outputs must start with the shape {shape} of examples and outputs, or "
                f"have the shape {shape[1:]} of a scale for each output, got shape {x.shape}."
            )
        return values.filled(_flat(x if x.ndim > 1 else _spread(x, shape), shape), seen, 1)

    return jax.tree.map(rows, parts, is_leaf=_is_part)


def _observed(where: object, shape: tuple[int, ...]) -> Array | None:
    """An `(m,)` or `(m, d)` mask as `(m, d)`."""
    mask = arguments.where(where, shape[: shapes.mask_rank(where)])
    return mask if mask is None or mask.ndim == 2 else _spread(mask[:, None], shape)


def _spread(x: Array, shape: tuple[int, ...]) -> Array:
    """A host array stays on the host, where its values can be checked and float64 exists."""
    on_host = not isinstance(x, Array) and not jax.export.is_symbolic_dim(shape[0])
    return (np if on_host else jnp).broadcast_to(x, shape)  # pyright: ignore[reportReturnType]


def _flat(x: Array, shape: tuple[int, ...]) -> Array:
    return x.reshape(shape[0] * shape[1], *x.shape[2:])


def _unflat(tree: Any, shape: tuple[int, ...]) -> Any:
    rows = (shape[0] * shape[1],)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]) if np.shape(x)[:1] == rows else x, tree)
