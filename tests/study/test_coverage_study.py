"""`coverage_study`, against the array functions and the exact law."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from reference import assert_rate, classifier
from scipy import stats

import jaxconf as jc

ALPHAS = [0.001, 0.1, 0.5]


def pools(rng, n, num_labels):
    p, y = classifier(rng, n, num_labels)
    yield 1 - p, y
    yield np.round(1 - p, 1), y
    yield np.ones_like(p), y
    yield np.sort(1 - p, axis=0), y
    yield rng.choice(reference.AWKWARD, p.shape), y % 2
    yield np.where(p < 0.05, np.inf, 1 - p), y


@pytest.mark.parametrize("class_conditional", [False, True])
@pytest.mark.parametrize(("n", "num_labels"), [(203, 4), (2501, 37)])
@pytest.mark.thorough
def test_each_split_equals_the_plain_functions(rng, key, n, num_labels, class_conditional):
    @jax.jit
    def plain(scores, labels, mask):
        true = jc.scores.at_labels(scores, labels)
        if class_conditional:
            q = jc.group_thresholds(true, labels, ALPHAS, num_groups=num_labels, where=mask)
        else:
            q = jc.quantile_threshold(true, ALPHAS, where=mask)
        return q, jc.set_mask(scores, q.reshape(3, 1, -1))

    for (scores, labels), m in itertools.product(pools(rng, n, num_labels), (0, n // 2, n - 1)):
        sizes = {"num_calibration": m, "num_splits": 7}
        study = jc.coverage_study(
            key, scores, labels, ALPHAS, class_conditional=class_conditional, per_class=True, **sizes
        )
        for i, mask in enumerate(np.asarray(jc.random_splits(key, n, **sizes))):
            q, sets = plain(scores, labels, mask)
            sets, y = np.asarray(sets)[:, ~mask], labels[~mask]
            hits = sets[:, np.arange(len(y)), y]
            assert_array_equal(study.threshold[:, i], q)
            assert_array_equal(study.coverage[:, i], hits.mean(axis=1).astype("f4"))
            assert_array_equal(study.set_size[:, i], sets.sum(axis=2).mean(axis=1).astype("f4"))
            with np.errstate(invalid="ignore"):
                by_class = [
                    np.bincount(y, h, num_labels) / np.bincount(y, minlength=num_labels) for h in hits
                ]
            assert_array_equal(study.class_coverage[:, i], np.float32(by_class))


def test_results_depend_on_neither_batches_nor_the_number_of_splits(rng, key, capsys):
    p, y = classifier(rng, 300, 4)

    def run(**options):
        study = jc.coverage_study(key, 1 - p, y, 0.1, num_calibration=100, **options)
        return np.stack([study.threshold, study.coverage, study.set_size])[:, :45]

    expected = run(num_splits=2111)
    assert_array_equal(run(num_splits=45, batch_size=7), expected)
    assert_array_equal(run(num_splits=45, progress=True), expected)
    assert "45/45" in capsys.readouterr().err


def test_coverage_follows_the_beta_binomial_law(rng, key, x64):
    m, t, splits = 24, 30, 40_000
    true = rng.permutation(m + t).astype(float)
    scores = np.stack([true, np.full(m + t, 26.5)], axis=1)
    study = jc.coverage_study(key, scores, np.zeros(m + t, int), 0.4, num_calibration=m, num_splits=splits)
    observed = np.bincount(np.rint(np.asarray(study.coverage) * t).astype(int), minlength=t + 1)
    law = stats.betabinom(t, 15, 10)
    bins = np.clip(np.arange(t + 1), 5, 29) - 5  # pool the rare counts
    assert (
        stats.chisquare(
            np.bincount(bins, observed), splits * np.bincount(bins, law.pmf(np.arange(t + 1)))
        ).pvalue
        > 1e-6
    )
    # The second label is in the sets when fewer than 15 of the 27 lowest rows calibrate.
    assert_rate(study.set_size - study.coverage > 0.5, stats.hypergeom.cdf(14, m + t, 27, m))


def test_table_and_traced_bad_input(rng, key):
    p, y = classifier(rng, 60, 3)

    def run(scores, labels, alpha):
        return jc.coverage_study(key, scores, labels, alpha, num_calibration=15, num_splits=20)

    study = run(1 - p, y, 0.1)
    coverage = np.asarray(study.coverage, float)
    law_error = stats.betabinom.std(45, 15, 1) / 45 / 20**0.5
    expected = [0.1, coverage.mean(), stats.sem(coverage), 15 / 16, law_error, float(study.set_size.mean())]
    assert list(map(float, str(study).splitlines()[-1].split())) == pytest.approx(expected, rel=2e-3)
    scores, labels = np.stack([1 - p] * 4), np.stack([y, y, y + 1, y])
    scores[1, 0, 0] = np.nan
    many = jax.vmap(run)(scores, labels, jnp.array([0.1, 0.1, 0.1, 2.0]))
    assert_array_equal(many.set_size[0], study.set_size)
    assert np.isnan(many.threshold[1:]).all()
    assert (many.set_size[1:] == 3).all()


def test_probabilities_are_refused_as_scores(rng, key):
    p, y = classifier(rng, 60, 3)

    def run(scores, labels):
        return jc.coverage_study(key, scores, labels, 0.1, num_calibration=15, num_splits=20)

    with pytest.raises(ValueError, match=r"probabilities.*scores\.lac"):
        run(p, y)
    traced = jax.jit(run)(p, y)
    assert np.isnan(traced.threshold).all()
    assert_array_equal(traced.set_size, 3)

    # The `lac` scores of two labels sum to 1 as well, however poor the model is.
    two, y = classifier(rng, 60, 2)
    assert np.isfinite(run(1 - two, 1 - y).threshold).all()
