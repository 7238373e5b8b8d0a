"""Means over prediction intervals."""

import jax
from jax import Array

from jaxconf._inputs import rounding, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes
from jaxconf.metrics._means import leading_alpha, mean
from jaxconf.metrics._values import Ends, interval_and_targets, widths


def _one_output(y: ArrayLike, where: ArrayLike | None) -> None:
    shape = shapes.of(y, "y")
    if len(shape) != shapes.mask_rank(where):
        raise ValueError(
            f"y must be 1-D, or have the shape of where=, got shape {shape}. Flatten a column with ravel(). "
            "For several outputs, use jax.vmap over them."
        )


def interval_width(interval: Ends, *, where: ArrayLike | None = None) -> Array:
    """The mean width along the last axis. An empty interval counts 0, and an unbounded one makes it `inf`.

    >>> print(jc.metrics.interval_width(([0.0, 5.0], [1.0, -1.0])))
    0.5
    """
    return mean(widths(interval, where))


def interval_score(
    interval: Ends, y: ArrayLike, alpha: ArrayLike, *, where: ArrayLike | None = None
) -> Array:
    """The mean of `width + (2 / alpha) * distance outside`; smaller is better (Gneiting and Raftery 2007).

    An empty interval has width 0 and pays for each end that `y` is beyond. `alpha` is a scalar or has the
    shape of the interval's leading axes.

    >>> print(jc.metrics.interval_score(([0.0], [1.0]), [2.0], 0.5))
    5.0
    """
    _one_output(y, where)
    lower, upper, y, mask = interval_and_targets(interval, y, where)
    width, outside = widths((lower, upper), mask), rounding.excess(lower, y) + rounding.excess(y, upper)
    alpha = leading_alpha(alpha, lower.shape[: lower.ndim - y.ndim])
    return mean(width._replace(value=_penalised(width.value, outside, alpha)))


@jax.jit
def _penalised(width: Array, outside: Array, alpha: Array) -> Array:
    return width + 2 / append_axes(alpha, width.ndim - alpha.ndim).astype(outside.dtype) * outside
