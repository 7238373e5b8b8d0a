"""Thresholds from the calibration examples that lie near each test example."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.draws import example_uniform
from jaxconf._core.rank import ExactAlpha, allowance, read_alpha
from jaxconf._inputs import arguments, convert, labelled, values
from jaxconf._inputs import features as covariates
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.blocks import block_size, map_entries
from jaxconf._kernels.crossing import crossing
from jaxconf._kernels.order import any_unmasked, at_rank, count_unmasked, sort_order
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.rows import map_leading

Kernel = Literal["gaussian", "box"]

_BANDWIDTH = dataclasses.replace(values.POSITIVE, remedy="It is a distance, in the units of the features.")


def localized_threshold(
    key: Array,
    scores: ArrayLike,
    alpha: ArrayLike,
    *,
    features: ArrayLike,
    test_features: ArrayLike,
    bandwidth: ArrayLike,
    kernel: Kernel = "gaussian",
    smoothed: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """A threshold per test example from the calibration examples near it: randomly localized calibration.

    An anchor is drawn from the kernel around the test example. The result is the `weighted_threshold` in
    which every example, the test one too, is weighted by the kernel at that anchor (Hore and Barber 2025,
    <https://arxiv.org/abs/2310.07850>). If the examples are exchangeable, and the features and bandwidth were
    fixed without them, coverage is at least `1 - alpha` given the anchor, and so overall. Coverage within a
    region is approximate, and improves as the bandwidth shrinks.

    The threshold is `+inf` when the test example holds more than `alpha` of the weight, which is common for a
    small bandwidth or many features. A very large bandwidth gives `quantile_threshold`.

    Args:
        key: A random key, independent of the data. Use a fresh one for each batch.
        scores: `(m,)` calibration scores.
        alpha: Miscoverage levels in (0, 1).
        features: `(m, d)` finite features of the calibration examples.
        test_features: `(n, d)` features of the test examples.
        bandwidth: The Gaussian's standard deviation or the box's half-width: one, or one for each feature.
            With a box, a half-width below 0.5 matches a feature of whole numbers exactly.
        kernel: `"gaussian"` or `"box"`.
        smoothed: Give the sets of the smoothed `weighted_pvalues`, which cover exactly `1 - alpha`. These
            thresholds are never higher than the plain ones, and may be `-inf`.
        where: `(m,)` mask of the calibration examples that count.

    Returns:
        Thresholds of shape `alpha.shape + (n,)`. NaN for traced bad input.

    >>> x, key = jnp.array([[0.0], [0.0], [0.0], [9.0], [9.0], [9.0]]), jax.random.key(0)
    >>> near = {"features": x, "test_features": [[0.0], [9.0], [5.0]], "bandwidth": 1.0, "kernel": "box"}
    >>> print(jc.localized_threshold(key, [1, 2, 3, 10, 20, 30], 0.25, **near))
    [ 3. 30. inf]
    """
    labelled.same_rows(scores=scores, features=features, where=where)
    labelled.one_per_column(bandwidth, "bandwidth", features, "features")
    scores, where = arguments.masked_vector(scores, "scores", where)
    features, test = (
        covariates.matrix(features, len(scores), where),
        covariates.of_test_examples(test_features, features),
    )
    bandwidth = checked_bandwidth(bandwidth, kernel, features.shape[1])
    return _localized_threshold(
        convert.key(key), scores, read_alpha(alpha), features, test, bandwidth, where, kernel, bool(smoothed)
    )


def checked_bandwidth(bandwidth: ArrayLike, kernel: Kernel, d: int) -> Array:
    """Validate the kernel and its bandwidth for d features."""
    convert.option(kernel, "kernel", ("gaussian", "box"))
    widths = convert.floats(bandwidth, "bandwidth")
    if widths.shape not in ((), (d,)):
        raise ValueError(
            f"bandwidth must be a scalar or have shape ({d},), one per feature, got shape {widths.shape}."
        )
    return _BANDWIDTH.check(widths, "bandwidth")


@jax.jit(static_argnames=("kernel", "smoothed"))
@on_whole_arrays
def _localized_threshold(
    key: Array,
    scores: Array,
    exact_alpha: ExactAlpha,
    features: Array,
    test: Array,
    bandwidth: Array,
    where: Array | None,
    kernel: Kernel,
    smoothed: bool,
) -> Array:
    exact_alpha, features, test, bandwidth = lax.stop_gradient((exact_alpha, features, test, bandwidth))
    order, m = sort_order(scores, where), count_unmasked(scores, where)
    # From here on the examples run from the largest score to the smallest, after any that are masked.
    places, falling = jnp.arange(len(scores), dtype=jnp.int32), lax.stop_gradient(scores[order][::-1])
    columns, counted = features[order][::-1].T.astype(float), places >= len(scores) - m
    widths = jnp.broadcast_to(bandwidth, test.shape[-1:]).astype(float)

    def one(example: tuple[Array, Array, Array]) -> Array:
        x, step, u = example
        # The anchor is `x + step * widths`. It is never formed, because a large x would round the step away.
        near = _log_kernel((columns - x[:, None]) / widths[:, None] - step[:, None], kernel)
        near, own = jnp.where(counted, near, -jnp.inf), _log_kernel(step, kernel)
        largest = jnp.maximum(near.max(initial=-jnp.inf), own)
        weights, own = jnp.exp(near - largest), jnp.exp(own - largest)

        def leaving_out(spare: Array) -> Array:
            """The threshold that leaves at most `spare` of the weight above it."""
            k = len(scores) - crossing(places, weights, spare, len(scores).bit_length())
            q = at_rank(scores, order, jnp.where(spare < 0, m + 1, k if smoothed else jnp.maximum(k, 1)), m)
            if not smoothed:
                return q
            mass = jnp.where(falling == q, u * weights, jnp.where(falling > q, weights, 0)).sum()
            return jnp.where(jnp.isfinite(q) & (mass <= spare), _just_below(q), q)

        return map_entries(leaving_out, allowance(weights.sum() + own, exact_alpha) - u * own)

    anchoring, smoothing = jax.random.split(key)
    examples = test.shape[:-1]
    draws = example_uniform(smoothing if smoothed else None, examples).astype(float)
    rows = test.astype(float), _steps(anchoring, test.shape, kernel).astype(float), draws
    q = map_leading(one, rows, len(examples), block_size(columns.size))
    q = jnp.moveaxis(q, range(len(examples)), range(-len(examples), 0))
    bad = any_unmasked(jnp.isnan(scores) | ~covariates.FINITE.holds(features).all(axis=1), where)
    bad |= ~_BANDWIDTH.holds(bandwidth).all() | ~covariates.FINITE.holds(test).all(axis=-1)
    return exact_alpha.guard(jnp.where(jnp.broadcast_to(bad, q.shape), jnp.nan, q))


def _steps(key: Array, shape: tuple[int, ...], kernel: Kernel) -> Array:
    """Draws from the kernel of bandwidth 1."""
    if kernel == "box":
        return jax.random.uniform(key, shape, jnp.float32, -1, 1)
    return jax.random.normal(key, shape, jnp.float32)


def _log_kernel(z: Array, kernel: Kernel) -> Array:
    """Its log density up to a constant, for features on the first axis."""
    if kernel == "box":
        return jnp.where((abs(z) <= 1).all(axis=0), 0, -jnp.inf).astype(z.dtype)
    return -0.5 * (z**2).sum(axis=0)


def _just_below(q: Array) -> Array:
    """The threshold that leaves out the scores equal to a finite `q`, and keeps all that are smaller."""
    fixed = lax.stop_gradient(q)
    below = jnp.where(
        fixed == 0, -jnp.finfo(q.dtype).tiny, jnp.nextafter(fixed, jnp.array(-jnp.inf, q.dtype))
    )
    return q + (below - fixed)
