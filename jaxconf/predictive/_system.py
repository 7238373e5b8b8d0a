"""Split conformal predictive systems."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._core.pvalues import pvalues, randomized_pvalues
from jaxconf._core.rank import FLOAT64_MARGIN, ExactAlpha, floor_times, read_alpha
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.order import any_unmasked, at_rank, count_unmasked, order_statistic, sort_order
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_below
from jaxconf.regression._band import Interval, interval, upper_bound

_LEVEL = values.Requirement(
    lambda p: (p > 0) & (p < 1), "lie strictly between 0 and 1", "The median is level 0.5."
)


def cdf(
    residuals: ArrayLike,
    pred: ArrayLike,
    y: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    key: Array | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The predictive distribution function at `y`: `(#{atoms < y} + U * (1 + #{atoms = y})) / (m + 1)`.

    If the calibration and test examples are exchangeable, its value at the true target is exactly uniform
    with a key, ties included (Vovk et al. 2020). Without one U is 1, and the value is at most p with
    probability at most p.

    Args:
        residuals: `(m,)` signed residuals. Compute them as `(y - pred) / scale`, from the same kind of arrays
            as you pass here: the test examples go through that expression too, so equal ones tie.
        pred: Predictions.
        y: Targets in the shape of `pred`. For whole curves pass `pred[:, None]` and `grid[None, :]`.
        scale: Positive scales in the shape of `pred`, if the residuals had them.
        key: A random key, independent of the data. There is one U per example, and so per curve.
        where: `(m,)` mask of the residuals that count.

    >>> print(jc.predictive.cdf([-2, -1, 0, 0, 1, 3, 4], 10, [5, 10, 13, 20], scale=2))
    [0.125 0.625 0.75  1.   ]
    """
    labelled.same_order(pred=pred, y=y, scale=scale)
    convert.same_unit(residuals=residuals, pred=pred, y=y)
    residuals, where = _residuals(residuals, where)
    z, _ = _standardized(pred, y, scale, residuals.dtype, values.NUMBER)
    if key is None:
        return pvalues(-residuals, -z, where=where)
    shape = shapes.of(pred, "pred")
    if len(shape) > 1 and shape[-1] == 1:
        return randomized_pvalues(key, -residuals, -z, where=where)
    return randomized_pvalues(key, -residuals, -z[..., None], where=where)[..., 0]


def quantiles(
    residuals: ArrayLike,
    pred: ArrayLike,
    levels: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Interval:
    """Bounds on the predictive quantiles: the atoms of rank `floor(p * (m + 1))` and `ceil(p * (m + 1))`.

    If the calibration and test examples are exchangeable, the target is below `lower` with probability at
    most p, and above `upper` with probability at most `1 - p`. So `lower` at `alpha / 2` and `upper` at
    `1 - alpha / 2` cover at least `1 - alpha`. Both move outward by a few units in the last place, so that
    they hold the real target behind a tied residual. A rank outside 1..m gives an infinite bound.

    Args:
        residuals: `(m,)` signed residuals `(y - pred) / scale`.
        pred: Predictions of any shape.
        levels: The probabilities p, in (0, 1).
        scale: Positive scales in the shape of `pred`, if the residuals had them.
        where: `(m,)` mask of the residuals that count.

    Returns:
        Bounds of shape `levels.shape + pred.shape`. The whole line for traced bad input.

    >>> lower, upper = jc.predictive.quantiles([-2, -1, 0, 0, 1, 3, 4], 10, [0.1, 0.3, 0.9], scale=2)
    >>> print(*(f"({a:.1f}, {b:.1f})" for a, b in zip(lower, upper)))
    (-inf, 6.0) (8.0, 10.0) (18.0, inf)
    """
    labelled.same_order(pred=pred, scale=scale)
    convert.same_unit(residuals=residuals, pred=pred)
    residuals, where = _residuals(residuals, where)
    pred = values.FINITE.require(convert.floats(pred, "pred"), "pred")
    scale = _scale(scale, pred.shape)
    exact_alpha = read_alpha(_LEVEL.check(convert.view(levels, "levels"), "levels"), "levels")
    return _quantiles(
        residuals, pred, scale, exact_alpha, read_alpha(_just_below(exact_alpha.value), "levels"), where
    )


def _just_below(p: Array) -> Array:
    """A level below all that round to p, so that `ceil(n * p)` is one more than the floor at that level."""
    xp: Any = jnp if convert.traced(p) else np
    if p.dtype == np.float32:
        return xp.nextafter(lax.stop_gradient(p) if convert.traced(p) else p, np.float32(0))
    return xp.maximum(p - 2 * FLOAT64_MARGIN, p / 2)


@jax.jit
@on_whole_arrays
def _quantiles(
    residuals: Array,
    pred: Array,
    scale: Array | None,
    exact_alpha: ExactAlpha,
    below: ExactAlpha,
    where: Array | None,
) -> Interval:
    n = count_unmasked(residuals, where) + 1
    ranks = jnp.stack([floor_times(n, exact_alpha), floor_times(n, below) + 1])
    lower, upper = append_axes(order_statistic(residuals, ranks, where), pred.ndim)
    return interval(-upper_bound(-pred, -lower, scale), exact_alpha.guard(upper_bound(pred, upper, scale)))


def crps(
    residuals: ArrayLike,
    pred: ArrayLike,
    y: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Each example's continuous ranked probability score, in the units of `y`. Smaller is better.

    It is the integral of `(F(t) - [y <= t])**2`, where F gives each atom the mass `1 / m`; that of `cdf`
    itself is infinite. It compares models, and has no guarantee. The arguments are those of `cdf`. With no
    residuals it is NaN.

    >>> print(jc.predictive.crps([-1, 1], 10, [10, 14]))
    [0.5 3.5]
    """
    labelled.same_order(pred=pred, y=y, scale=scale)
    convert.same_unit(residuals=residuals, pred=pred, y=y)
    residuals, where = _residuals(residuals, where)
    z, scale = _standardized(pred, y, scale, residuals.dtype, values.FINITE)
    return _crps(residuals, z, scale, where)


@jax.jit
@on_whole_arrays
@jax.numpy_dtype_promotion("standard")
def _crps(residuals: Array, z: Array, scale: Array | None, where: Array | None) -> Array:
    # Between neighbouring atoms F is constant, so the integral is a sum in which nothing cancels.
    m, ranks = count_unmasked(residuals, where), jnp.arange(residuals.shape[0] + 2, dtype=jnp.int32)
    atoms = at_rank(residuals, sort_order(residuals, where), jnp.clip(ranks, 1, m), m)
    size = m.astype(z.dtype)
    below = (jnp.minimum(ranks, m).astype(z.dtype) / size)[:-1]  # F from atom j to atom j + 1
    above = (jnp.maximum(m - ranks, 0).astype(z.dtype) / size)[:-1]
    gaps = jnp.diff(atoms)
    before = jnp.pad(jnp.cumsum(below**2 * gaps), (1, 0))
    after = jnp.pad(lax.cumsum(above**2 * gaps, reverse=True), (0, 1))
    j = jnp.minimum(count_below(atoms[1:], z), m)
    total = before[j] + below[j] ** 2 * (z - atoms[j]) + above[j] ** 2 * (atoms[j + 1] - z) + after[j + 1]
    total = total if scale is None else total * scale
    return jnp.where(any_unmasked(jnp.isnan(residuals), where), jnp.nan, total)


def _residuals(residuals: ArrayLike, where: ArrayLike | None) -> tuple[Array, Array | None]:
    checked, mask = arguments.masked_vector(residuals, "residuals", where, values.FINITE)
    if checked.dtype.itemsize < 4:
        raise TypeError(
            f"residuals must be float32 or wider, got {checked.dtype}, which loses their ties. Convert the "
            "predictions and targets with astype('float32') before subtracting."
        )
    return checked, mask


def _scale(scale: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if scale is None:
        return None
    checked = values.POSITIVE.require(convert.floats(scale, "scale"), "scale")
    if checked.shape not in ((), shape):
        raise ValueError(f"scale must be a scalar or have pred's shape {shape}, got shape {checked.shape}.")
    return checked


def _standardized(
    pred: ArrayLike, y: ArrayLike, scale: ArrayLike | None, dtype: jnp.dtype, rule: values.Requirement
) -> tuple[Array, Array | None]:
    """`(y - pred) / scale` as the caller's own line would round it, in float64 for float64 NumPy arrays."""
    shape, y_shape = shapes.of(pred, "pred"), shapes.of(y, "y")
    fits = all(a == b or 1 in (a, b) for a, b in zip(shape, y_shape, strict=False))
    if shape and y_shape and not (fits and len(shape) == len(y_shape)):
        raise ValueError(
            f"y must have pred's shape {shape}, got shape {y_shape}. Flatten a column with ravel(); for "
            "whole curves pass pred[:, None] and grid[None, :]."
        )
    spread = _scale(scale, shape or y_shape)
    with jax.numpy_dtype_promotion("standard"):
        z = _operand(y, "y", rule) - _operand(pred, "pred", values.FINITE)
        z = z if scale is None else z / _operand(scale, "scale", values.POSITIVE)
    return convert.cast(convert.view(z, "y"), dtype), spread


def _operand(given: ArrayLike, name: str, rule: values.Requirement) -> Any:
    """A Python number adapts to the other operand. Integers stay exact unless they could wrap round."""
    x = convert.view(given, name)
    if type(given) in (int, float):
        return rule.check(x, name).item()
    if x.dtype.kind == "i" and x.dtype.itemsize >= 4 and rule is not values.POSITIVE:
        return x
    return rule.require(x if convert.is_floating(x) else x.astype(float), name)
