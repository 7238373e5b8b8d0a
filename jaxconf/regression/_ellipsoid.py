"""Ellipsoids, the regions of outputs whose errors are correlated."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.regression._protocol import Outputs
from jaxconf.regression._regions import exportable, in_one_dtype, targets, thresholds

_ASYMMETRY = 0.01  # as a correlation; bfloat16 can round the two triangles apart by 0.008


@exportable
@dataclass(frozen=True, eq=False)
class Ellipsoid:
    """For each example, the `y` with `(y - center)' inv(covariance) (y - center) <= radius**2`.

    Attributes:
        center: `(..., n, d)`.
        covariance: `(..., n, d, d)`, or `(..., 1, d, d)` if the examples share it.
        radius: `(..., n)`. It is infinite for the whole space, and negative for an empty region.
    """

    center: Array
    covariance: Array
    radius: Array

    _target_ndim = 1  # tells the metrics that the outputs are judged together

    def contains(self, y: ArrayLike) -> Array:
        """Whether each ellipsoid holds its `(d,)` target."""
        center, whitening, radius = self._parts()
        return _contains(_distance(center, whitening, _vectors(y, center)), radius)

    def size(self) -> Array:
        """The volume of each ellipsoid. One that its dtype cannot hold is clipped: use `log_size`."""
        return _volume(self.log_size())

    def log_size(self) -> Array:
        """The natural logarithm of each volume, which stays in range with any number of outputs."""
        _, whitening, radius = self._parts()
        return _log_volume(whitening, radius)

    def is_empty(self) -> Array:
        """Whether each ellipsoid holds nothing. One of radius 0 holds its center."""
        return jnp.less(convert.floats(self.radius, "radius"), 0)

    def _parts(self) -> tuple[Array, Array, Array]:
        whitening = _checked_whitening(convert.floats(self.covariance, "covariance"))
        return convert.floats(self.center, "center"), whitening, convert.floats(self.radius, "radius")


@pytree_dataclass
@dataclass(frozen=True)
class Mahalanobis:
    """`sqrt(r' inv(cov) r)` for `r = y - mean`, whose regions are ellipsoids (Johnstone and Cox 2021).

    The outputs are a tuple `(mean, cov)`: `(m, d)` predictions, and a positive definite `(d, d)` or
    `(m, d, d)` covariance. For exchangeable examples, all d outputs are covered at once with probability at
    least `1 - alpha`. The covariance must come from the model or its training data: estimating it from the
    calibration residuals breaks that.

    A region's radius is its threshold, raised by an estimate of the rounding errors, which is no proof. That
    margin grows with the mean's size against the spread, and as correlations near 1.

    Paper: <https://proceedings.mlr.press/v152/johnstone21a.html>

    >>> outputs = [[0.0, 0.0]], [[2.0, 1.0], [1.0, 2.0]]
    >>> ellipse = jc.regression.Mahalanobis().region(outputs, 1.0)
    >>> print(ellipse.contains([[1.0, 1.0]]), ellipse.contains([[1.0, -1.0]]), f"{ellipse.size()[0]:.2f}")
    [ True] [False] 5.44
    """

    def score(self, outputs: Outputs, y: ArrayLike, where: ArrayLike | None = None) -> Array:
        labelled.same_order(outputs=outputs, y=y, where=where)
        mean, cov, where = _mean_and_covariance(outputs, where)
        return _distance(mean, _checked_whitening(cov), _vectors(y, mean, where))

    def region(self, outputs: Outputs, q: ArrayLike) -> Ellipsoid:
        labelled.same_order(outputs=outputs, q=q)
        mean, cov, _ = _mean_and_covariance(outputs, None)
        return _ellipsoid(mean, cov, _checked_whitening(cov), thresholds(q, mean.shape[:1]))

    def shared(self, outputs: Outputs) -> tuple[bool, bool]:
        """Which parts of the outputs belong to all the examples."""
        return False, len(shapes.of(_pair(outputs)[1], "cov")) == 2


def _pair(outputs: Outputs) -> tuple[ArrayLike, ...]:
    if not isinstance(outputs, tuple) or len(outputs) != 2:
        raise ValueError("Mahalanobis takes a tuple (mean, cov). For a box around predictions, use Joint.")
    return outputs


def _mean_and_covariance(outputs: Outputs, where: object) -> tuple[Array, Array, Array | None]:
    """`(m, d)`, and `(m, d, d)` or `(1, d, d)`, with harmless values for the masked examples."""
    mean, cov = map(convert.floats, _pair(outputs), ("mean", "cov"))
    if mean.ndim > 2:
        raise ValueError(
            f"mean must have shape (m, d), got shape {mean.shape}. Give the outputs one axis: reshape the "
            "targets and means to (m, -1)."
        )
    d = mean.shape[-1] if mean.ndim == 2 else 0
    if d == 0 or cov.shape not in ((d, d), (*mean.shape, d)):
        raise ValueError(
            f"mean must have shape (m, d), and cov (d, d) or (m, d, d), got shapes {mean.shape} and "
            f"{cov.shape}. For variances alone, pass variances[..., None] * np.eye(d)."
        )
    mask = arguments.where(where, mean.shape[:1])
    mean = values.filled(values.FINITE.check(mean, "mean", where=mask), mask, 0)
    if cov.ndim == 2:
        return mean, cov[None], mask
    return mean, cov if mask is None else _identity_unless(mask, cov), mask


@jax.jit
def _identity_unless(keep: Array, cov: Array) -> Array:
    return jnp.where(keep[..., None, None], cov, jnp.eye(cov.shape[-1], dtype=cov.dtype))


def _vectors(y: object, center: Array, where: Array | None = None) -> tuple[Array, Array]:
    if not shapes.of(y, "y"):
        raise ValueError(f"y must have shape {center.shape}, one entry per output, got a scalar.")
    return targets(y, center.shape, where)


def _checked_whitening(cov: Array) -> Array:
    whitening = _whitening(cov)
    if values.everywhere(values.NUMBER.holds, whitening) is False:
        raise ValueError(
            "cov must be finite, symmetric and positive definite. If it is singular or nearly so, add a "
            "little to its diagonal, such as 1e-4 of it. For a Cholesky factor L, pass L @ L.T."
        )
    return whitening


@jax.jit
def _whitening(cov: Array) -> Array:
    """The inverse of each matrix's Cholesky factor, or NaN if it has none.

    This is a loop over the d columns because, on a CPU, two batched LAPACK calls can wait for each other.
    """
    cov, d = at_least_float32(cov), cov.shape[-1]
    row, column = (lax.broadcasted_iota(jnp.int32, cov.shape, cov.ndim - i) for i in (2, 1))
    variance = jnp.where(row == column, cov, 0).sum(axis=-1)

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, inverse = state
        top, found = (lax.dynamic_index_in_dim(x, j, -2) for x in state)
        pivot, whole = (
            lax.dynamic_index_in_dim(top, j, -1),
            lax.dynamic_index_in_dim(variance, j, -1)[..., None],
        )
        root = jnp.sqrt(jnp.where(pivot > d * jnp.finfo(cov.dtype).eps * whole, pivot, jnp.nan))
        top, found = top / root, found / root
        factor = jnp.where(row > j, top.mT, 0)
        return rest - factor * top, jnp.where(row == j, found, inverse - factor * found)

    start = cov / 2 + cov.mT / 2, jnp.zeros_like(cov) + (row == column).astype(cov.dtype)
    inverse, spread = lax.fori_loop(0, d, eliminate, start)[1], jnp.sqrt(variance)
    valid = (abs(cov - cov.mT) <= _ASYMMETRY * spread[..., None] * spread[..., None, :]) & jnp.isfinite(
        inverse
    )
    return jnp.where(valid.all(axis=(-2, -1), keepdims=True), inverse, jnp.nan)


def _norm(matrix: Array, vector: Array) -> Array:
    """`|matrix @ vector|`, whose derivative at 0 is 0."""
    square = jnp.square(jnp.einsum("...ij,...j->...i", matrix, vector, precision="highest")).sum(axis=-1)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


@jax.jit
def _distance(center: Array, whitening: Array, y: tuple[Array, Array]) -> Array:
    """The larger distance of the two ends of the targets' `bracket`. An infinite target is infinitely far."""

    def of(y: Array) -> Array:
        matrix, mean, y = in_one_dtype(whitening, center, y)
        y, mean = jnp.broadcast_arrays(y, jnp.where(values.FINITE.holds(mean), mean, jnp.nan))
        far = jnp.isinf(y - mean)
        return _norm(matrix, jnp.where(far, 0, y - mean)) + jnp.where(far.any(axis=-1), jnp.inf, 0)

    return jnp.maximum(*map(of, y))


@jax.jit
def _contains(distance: Array, radius: Array) -> Array:
    return jnp.less_equal(*jnp.broadcast_arrays(*in_one_dtype(distance, radius)))


@jax.jit
def _log_volume(whitening: Array, radius: Array) -> Array:
    whitening, radius = in_one_dtype(whitening, radius)
    d = whitening.shape[-1]
    unit_ball = d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)
    stretch = -jnp.log(jnp.diagonal(whitening, axis1=-2, axis2=-1)).sum(axis=-1)
    flat = radius <= 0
    return jnp.where(flat, -jnp.inf, unit_ball + d * jnp.log(jnp.where(flat, 1, radius)) + stretch)


@jax.jit
def _volume(log_volume: Array) -> Array:
    """Clipped, so that only a point or nothing has the volume 0, and only the whole space `inf`."""
    info = jnp.finfo(log_volume.dtype)
    infinite = jnp.isinf(log_volume)
    volume = jnp.clip(jnp.exp(jnp.where(infinite, 0, log_volume)), info.tiny, info.max)
    return jnp.where(infinite, jnp.maximum(log_volume, 0), volume)


@jax.jit
def _ellipsoid(mean: Array, cov: Array, whitening: Array, q: Array) -> Ellipsoid:
    eps = max(float(jnp.finfo(at_least_float32(x).dtype).eps) for x in (mean, cov))
    mean, cov, whitening, q = in_one_dtype(mean, cov, whitening, q)
    # The radius allows for float64 targets, which lie between floats of about the mean's size, and for the
    # rounding of the distance, which grows as the correlations near 1.
    spread = jnp.sqrt(jnp.diagonal(cov, axis1=-2, axis2=-1))
    offset, condition = _norm(abs(whitening), abs(mean)), _norm(abs(whitening), spread)
    margin = lax.stop_gradient(eps * (offset + abs(q) * condition * (condition + 2)))
    bad = jnp.isnan(q + offset) | ~values.FINITE.holds(mean).all(axis=-1)
    return Ellipsoid(
        jnp.where(bad[:, None], 0, mean),
        _identity_unless(~jnp.isnan(condition), cov),
        jnp.where(bad, jnp.inf, q + jnp.where(q < 0, 0, margin)),
    )
