"""Weighted k-means."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._kernels.placement import varying_as

_MOST_STEPS = 50


def kmeans(key: Array, points: Array, weights: Array, num_clusters: int) -> Array:
    """The cluster of each of the `(n, d)` points, by Lloyd's steps from a k-means++ start."""

    def distances(centre: Array) -> Array:
        return ((points - centre[None]) ** 2).sum(axis=1)

    def nearest(centres: Array) -> Array:
        return jnp.argmin(jax.vmap(distances)(centres), axis=0).astype(jnp.int32)

    def draw(gaps: Array, key: Array) -> tuple[Array, Array]:
        """Draw a centre from the points, preferring those far from the earlier centres."""
        odds = jnp.log(weights * jnp.where(gaps < jnp.inf, gaps, 1))
        # Under vmap, JAX's check for reused keys takes the transposed keys of a scan for used ones.
        noise = jax.random.gumbel(jax.random.clone(key), odds.shape, jnp.float32)
        centre = points[jnp.argmax(odds + noise.astype(odds.dtype))]
        return jnp.minimum(gaps, distances(centre)), centre

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        centres, clusters, steps = state
        mass = jax.ops.segment_sum(weights, clusters, num_clusters)[:, None]
        sums = jax.ops.segment_sum(weights[:, None] * points, clusters, num_clusters)
        centres = jnp.where(mass > 0, sums / mass, centres)
        moved = nearest(centres)
        return centres, moved, jnp.where((moved == clusters).all(), _MOST_STEPS, steps + 1)

    gaps = varying_as(jnp.full_like(weights, jnp.inf), key, points)
    _, centres = lax.scan(draw, gaps, jax.random.split(key, num_clusters))
    start = varying_as((centres, nearest(centres), jnp.int32(0)))
    return lax.while_loop(lambda s: s[2] < _MOST_STEPS, step, start)[1]
