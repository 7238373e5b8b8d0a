"""`clustered_thresholds`, and bins."""

from functools import partial

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from reference import assert_rate

import jaxconf as jc


def test_similar_classes_share_the_threshold_of_the_examples_that_did_not_cluster_them(rng, key):
    labels = rng.choice(12, 3000, p=np.r_[[0.109] * 9, 0.015, 0.004, 0])
    where, alphas = rng.random(3000) < 0.9, [0.01, 0.1, 0.3]
    describes = np.asarray(jax.random.uniform(jax.random.split(key)[0], (3000,), "f4")) < 0.3
    counts, rest = np.bincount(labels[where & describes], minlength=12), where & ~describes
    for scale in (1, 1e30, 1e-30):
        scores = np.float32(scale * (rng.random(3000) + 3 * (labels % 3)))
        hidden = np.where(where, scores, np.nan), np.where(where, labels, -100)
        options = {"num_labels": 12, "num_clusters": 3, "clustering_share": 0.3, "where": where}
        for alpha, q, clusters in zip(
            alphas, *jc.clustered_thresholds(key, *hidden, alphas, **options), strict=True
        ):
            clusters, clustered = np.asarray(clusters), counts >= 1 / alpha - 1
            assert_array_equal(clusters >= 0, clustered)
            found, kinds = clusters[clustered], np.arange(12)[clustered] % 3
            if alpha > 0.01:
                assert_array_equal(found[:, None] == found, kinds[:, None] == kinds)
            pools = [rest & ((clusters[labels] == c) | (c < 0)) for c in clusters]
            assert_array_equal(q, [reference.threshold(scores[pool], alpha) for pool in pools])


def test_the_default_share_counts_only_classes_with_enough_examples(rng, key):
    chances = 1 / np.arange(1, 1001)
    labels = rng.choice(1000, 3000, p=chances / chances.sum())
    scores = np.float32(rng.random(3000) + labels % 3)
    run = partial(jc.clustered_thresholds, key, scores, labels, num_labels=1000, num_clusters=10)
    assert np.isinf(run(0.1, clustering_share=1000 / 1075)[0]).any()
    alphas = [0.001, 0.1, 0.3]
    thresholds, clusters = run(alphas)
    assert np.isfinite(thresholds).all()
    assert (thresholds[0] == reference.threshold(scores, 0.001)).all()  # no class has enough
    for i in (1, 2):
        enough = (np.bincount(labels) >= 1 / alphas[i] - 1).sum()
        assert_array_equal(
            run(alphas[i], clustering_share=enough / (enough + 75)), [thresholds[i], clusters[i]]
        )


def miss_rate(sizes, alpha):
    """The mean chance of a miss, for groups of these sizes with the test example counted."""
    return np.mean([1 - reference.rank(n - 1, alpha) / n for n in sizes.tolist()])


@pytest.mark.thorough
def test_coverage_within_each_cluster(rng, key):
    """About six examples calibrate a cluster, so that a rank too low would show."""
    labels = rng.integers(0, 6, (6000, 41))
    scores = np.float32(rng.random(labels.shape) + 0.05 * labels)

    def trial(key, scores, labels):
        options = {"num_labels": 6, "num_clusters": 2, "clustering_share": 0.7}
        q, clusters = jc.clustered_thresholds(key, scores[1:], labels[1:], 0.3, **options)
        calibrates, own = jax.random.uniform(jax.random.split(key)[0], (40,)) >= 0.7, clusters[labels[0]]
        return scores[0] > q[labels[0]], own, 1 + (calibrates & (clusters[labels[1:]] == own)).sum()

    keys = jax.random.split(key, len(labels))
    missed, cluster, sizes = map(np.asarray, jax.jit(jax.vmap(trial))(keys, scores, labels))
    for members in (cluster == 0, cluster == 1):
        assert members.mean() > 0.3
        assert_rate(missed[members], miss_rate(sizes[members], 0.3))


def test_few_examples_infinite_scores_and_traced_bad_input(key):
    run = jax.jit(
        lambda s, y, a, share: jc.clustered_thresholds(
            key, s, y, a, num_labels=2, num_clusters=5, clustering_share=share
        )
    )
    labels = np.arange(80) % 2
    scores = np.where(labels, np.inf, 1).astype("f4")
    q, clusters = run(scores, labels, 0.25, 0.5)
    assert q.tolist() == [1, np.inf]
    assert sorted(clusters.tolist()) == [0, 1]
    for bad in [
        (scores * np.nan, labels, 0.25, 0.5),
        (scores, labels + 1, 0.25, 0.5),
        (scores, labels, 1.5, 0.5),
        (scores, labels, 0.25, 1.0),
    ]:
        q, clusters = run(*bad)
        assert np.isnan(q).all()
        assert clusters.tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_clusters": 0}, "num_clusters must lie"),
        ({"clustering_share": 1}, "clustering_share must lie strictly"),
        ({"num_labels": 1}, "labels must lie in 0..0"),
    ],
)
def test_refusals(key, change, message):
    with pytest.raises(ValueError, match=message):
        jc.clustered_thresholds(key, [1, 2], [0, 1], 0.5, **{"num_labels": 2, "num_clusters": 2} | change)


def test_the_worked_bins():
    values = [1, 1, 1, 1, 1, 1, 2, 3, 4, 5, 5, 5]
    edges = jc.bin_edges(values, num_bins=4)
    assert edges.tolist() == [1, 1, 4]
    assert jc.assign_bins(values, edges).tolist() == [0, 0, 0, 0, 0, 0, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(("n", "num_bins"), [(30, 1), (100_000, 2**16)])
def test_bins_against_their_definition(rng, n, num_bins):
    for values, share in zip(reference.awkward_rows(rng, 6, n), [1, 0.65, 0.1, 0, 0.5, 1], strict=True):
        values[abs(values) < np.finfo("f4").tiny] = 0  # XLA compares denormals as zero
        where = rng.random(n) < share
        ordered, hidden = np.r_[-np.inf, np.sort(values[where])], np.where(where, values, np.nan)
        edges = jc.bin_edges(hidden, num_bins=num_bins, where=where)
        assert_array_equal(edges, ordered[-(-np.arange(1, num_bins) * where.sum() // num_bins)])
        expected = np.where(where, np.searchsorted(np.asarray(edges), values), -1)
        assert_array_equal(jc.assign_bins(hidden, edges, where=where), expected)


def test_coverage_within_bins_of_tied_values(rng):
    """Each bin's own count fixes its rank, so the miss rate given that count is known exactly."""
    edges, x = jc.bin_edges(rng.poisson(2, 500), num_bins=3), rng.poisson(2, (20_000, 31))
    bins, scores = np.asarray(jc.assign_bins(x, edges)), np.float32(rng.random(x.shape) * (1 + x))

    def threshold(scores, bins):
        return jc.group_thresholds(scores[1:], bins[1:], 0.2, num_groups=3)[bins[0]]

    missed = scores[:, 0] > np.asarray(jax.jit(jax.vmap(threshold))(scores, bins))
    for b in range(3):
        members = bins[:, 0] == b
        assert_rate(missed[members], miss_rate((bins[members] == b).sum(axis=1), 0.2))


def test_nan_gets_no_bin():
    with pytest.raises(ValueError, match="values contains NaN"):
        jc.assign_bins([np.nan], [0.0])
    with pytest.raises(ValueError, match="num_bins must lie"):
        jc.bin_edges([0.0], num_bins=0)
    values = np.array([np.nan, 1.0])
    assert jax.jit(jc.assign_bins)(values, np.zeros(1)).tolist() == [-1, 1]
    assert jax.jit(lambda v: jc.assign_bins(v, jc.bin_edges(v, num_bins=2)))(values).tolist() == [-1, -1]
