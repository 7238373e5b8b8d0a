"""Thresholds for many rare classes, which pool the classes whose scores look alike."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.rank import ExactAlpha, rank_among, read_alpha
from jaxconf._core.thresholds import threshold, thresholds_by_group
from jaxconf._inputs import arguments, convert, labelled
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.values import Requirement
from jaxconf._kernels.arithmetic import ratio
from jaxconf._kernels.kmeans import kmeans
from jaxconf._kernels.order import SortedGroups, any_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.rows import map_leading

_TAILS = [0.5, 0.4, 0.3, 0.2, 0.1]  # a class is described by the scores with these shares above them
_SHARE = Requirement(
    lambda x: (x > 0) & (x < 1), "lie strictly between 0 and 1", "The other examples set the thresholds."
)


def clustered_thresholds(
    key: Array,
    scores: ArrayLike,
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    num_labels: int,
    num_clusters: int,
    clustering_share: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """A threshold per class, shared by classes whose scores look alike: clustered conformal prediction.

    A random part of the examples clusters the classes, by k-means on the quantiles 0.5, 0.6, ..., 0.9 of
    their scores. The other examples give each cluster its threshold (Ding et al. 2023,
    <https://arxiv.org/abs/2306.09335>). For independent, identically distributed examples, coverage is at
    least `1 - alpha` within each cluster, however poor the clustering. One class can fall short by as much as
    its scores' distribution differs from the others' in its cluster.

    A class with fewer than `1 / alpha - 1` examples in the first part joins no cluster. It gets the threshold
    of all the other examples together, **and no guarantee**. A cluster with too few examples gets `+inf`.

    Args:
        key: A random key, independent of the data.
        scores: `(m,)` scores of the calibration examples' true labels.
        labels: `(m,)` classes in 0..num_labels-1.
        alpha: Miscoverage levels in (0, 1).
        num_labels: The number of classes, K; static under `jit`.
        num_clusters: The most clusters to form; static under `jit`. Leave each about 150 examples outside
            the first part.
        clustering_share: The chance, in (0, 1), that an example goes to the first part. The default is the
            authors' `C / (C + 75)`, where C counts the classes with at least `1 / alpha - 1` examples.
        where: `(m,)` mask of the examples that count.

    Returns:
        The thresholds and each class's cluster, -1 for none, both of shape `alpha.shape + (K,)`. They are NaN
        and -1 for traced bad input.

    >>> labels = jnp.arange(3000) % 3
    >>> scores, key = jnp.where(labels == 2, 5.0, 1.0), jax.random.key(0)
    >>> q, clusters = jc.clustered_thresholds(key, scores, labels, 0.1, num_labels=3, num_clusters=2)
    >>> print(q, clusters == clusters[0])
    [1. 1. 5.] [ True  True False]
    """
    labelled.same_rows(scores=scores, labels=labels, where=where)
    scores, where = arguments.masked_vector(scores, "scores", where)
    num_labels = convert.integer(num_labels, "num_labels", 1)
    num_clusters = min(convert.integer(num_clusters, "num_clusters", 1), num_labels)
    labels = arguments.indices(labels, "labels", scores.shape, num_labels, where)
    share = (
        None if clustering_share is None else arguments.scalar(clustering_share, "clustering_share", _SHARE)
    )
    return _clustered_thresholds(
        convert.key(key), scores, labels, read_alpha(alpha), share, where, num_labels, num_clusters
    )


@jax.jit(static_argnames=("num_labels", "num_clusters"))
@on_whole_arrays
def _clustered_thresholds(
    key: Array,
    scores: Array,
    labels: Array,
    exact_alpha: ExactAlpha,
    share: Array | None,
    where: Array | None,
    num_labels: int,
    num_clusters: int,
) -> tuple[Array, Array]:
    splitting, starting = jax.random.split(key)
    counted = jnp.ones_like(labels, bool) if where is None else where
    draws = jax.random.uniform(splitting, scores.shape, jnp.float32).astype(float)
    members = jnp.where(counted & (labels >= 0), labels, num_labels)
    bad = any_unmasked(jnp.isnan(scores) | (labels < 0), where)
    if share is not None:
        bad |= jnp.isnan(share)

    def at_level(exact_alpha: ExactAlpha) -> tuple[Array, Array]:
        cut = _default_share(members, num_labels, exact_alpha) if share is None else share.astype(float)
        describes = draws < cut
        calibrates = counted & ~describes
        counts, profiles = _profiles(
            lax.stop_gradient(scores), jnp.where(describes, members, num_labels), num_labels
        )
        clustered = rank_among(counts, exact_alpha) <= counts
        weights = jnp.where(clustered, jnp.sqrt(counts.astype(profiles.dtype)), 0)
        found = kmeans(jax.random.clone(starting), profiles, weights, num_clusters)  # alike for every alpha
        clusters = jnp.where(clustered & ~bad, found, -1)
        groups = clusters[labels]
        own = thresholds_by_group(scores, groups, exact_alpha, calibrates & (groups >= 0), num_clusters)
        q = jnp.where(clustered, own[clusters], threshold(scores, exact_alpha, calibrates))
        return jnp.where(bad, jnp.nan, q), clusters

    return map_leading(at_level, exact_alpha, exact_alpha.value.ndim)


def _default_share(members: Array, num_labels: int, exact_alpha: ExactAlpha) -> Array:
    """The authors' share, which grows with the number of classes that have enough examples to be clustered.

    It looks at the labels, but keeps the guarantee. A clustered class has enough examples in the first part
    alone, so the share is the same whichever classes of a cluster its calibration examples belong to.
    """
    counts = jax.ops.segment_sum(jnp.ones_like(members), members, num_labels)
    enough = (rank_among(counts, exact_alpha) <= counts).sum(dtype=jnp.int32)
    return ratio(enough, enough + 75)


def _profiles(scores: Array, members: Array, num_labels: int) -> tuple[Array, Array]:
    """Each class's count and its five quantiles, scaled so that the finite ones lie in [-1, 1]."""
    # One more example, of no class, leaves something to index when there is no other.
    pool = SortedGroups.of(jnp.pad(scores, (0, 1)), jnp.append(members, jnp.int32(num_labels)), num_labels)
    ranks = read_alpha(_TAILS)
    quantiles = pool.statistics(None, lambda m: rank_among(jnp.maximum(m - 1, 0), ranks)).T.astype(float)
    size = jnp.where(jnp.isfinite(quantiles), abs(quantiles), 0).max()
    return jnp.diff(pool.starts), jnp.clip(quantiles / jnp.where(size > 0, size, 1), -2, 2)
