import jax
import numpy as np
import pytest
import reference
from mapie.classification import CrossConformalClassifier
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate, assert_rate_at_most, rounded
from sklearn.model_selection import KFold
from sklearn.naive_bayes import GaussianNB

import jaxconf as jc

nan = np.nan


def test_a_worked_case():
    cal, test = [0.1, 0.4, 0.2, 0.7, 0.3, 0.9], [[[0.15, 0.8]], [[0.25, 0.6]], [[0.3, 0.95]]]
    assert_array_equal(jc.cross_pvalues(cal, test, folds=[0, 0, 1, 1, 2, 2]), rounded([[5 / 7, 2 / 7]]))


def test_the_definition_with_ties_masks_and_empty_folds(rng, key):
    nothing, test = np.zeros(37, bool), np.zeros((5, 4, 2), "f4")
    u = np.asarray(jc.cross_pvalues(np.zeros(37, "f4"), test, folds=np.zeros(37), key=key, where=nothing))
    for row in reference.awkward_rows(rng, 60, 77):
        cal, test = row[:37], row[37:].reshape(5, 4, 2)
        folds, where = (
            rng.choice(5, 37, p=rng.dirichlet([0.3] * 5)),
            rng.random(37) < rng.choice([0.1, 0.8, 1]),
        )
        own, others = cal[where, None, None], test[folds[where]]
        above, ties, n = (own > others).sum(axis=0), (own == others).sum(axis=0) + 1, where.sum() + 1
        data = {"cal": np.where(where, cal, nan), "folds": np.where(where, folds, -7), "where": where}
        assert_array_equal(jc.cross_pvalues(test_scores=test, **data), np.float32((above + ties) / n))
        assert_allclose(
            jc.cross_pvalues(test_scores=test, key=key, **data), (above + u * ties) / n, rtol=1e-6
        )


@pytest.mark.parametrize("m", [33, pytest.param(10**6, marks=pytest.mark.thorough)])
def test_one_fold_gives_pvalues(rng, key, m):
    cal, test = np.round(rng.normal(size=m), 1), np.round(rng.normal(size=(50, 3)), 1)
    assert_array_equal(jc.cross_pvalues(cal, test[None], folds=np.zeros(m)), jc.pvalues(cal, test))
    smoothed = jc.cross_pvalues(cal, test[None], folds=np.zeros(m), key=key)
    assert_allclose(smoothed, jc.randomized_pvalues(key, cal, test), rtol=3e-7)


def test_no_calibration_examples():
    assert jc.cross_pvalues([], [[[1.0]]], folds=[]) == 1


def test_coverage(rng):
    """Models that ignore the data cover 9 in 11 exactly, and would cover 8 without the test example's 1."""
    y, folds = rng.normal(size=(4000, 11)), np.arange(10) % 5
    means = np.stack([y[:, 1:][:, folds != k].mean(axis=1) for k in range(5)], axis=1)
    candidates = np.c_[y[:, 0], np.full(4000, 4.0)]
    run = jax.jit(jax.vmap(lambda cal, test: jc.cross_pvalues(cal, test, folds=folds)[0] > 0.2))
    fixed, fitted = (
        np.asarray(run(abs(y[:, 1:] - mu[:, folds]), abs(candidates[:, None, None] - mu[..., None, None])))
        for mu in (0 * means, means)
    )
    assert_rate(fixed[:, 0], 9 / 11)
    assert_rate_at_most(~fitted[:, 0], 2 * 0.2)
    assert fitted[:, 1].mean() < 0.01


def test_sets_match_mapie_at_its_cut_off(rng):
    """MAPIE keeps a label that `alpha * (m - 1)` scores reach; we ask for `floor(alpha * (m + 1))`."""
    y, m, cv = rng.integers(0, 3, 300), 100, KFold(5)
    x = y[:, None] + rng.normal(size=(300, 2))
    cal, folds, test = np.empty(m), np.empty(m, int), []
    for fold, (train, rest) in enumerate(cv.split(x[:m])):
        model = GaussianNB().fit(x[train], y[train])
        cal[rest], folds[rest] = 1 - model.predict_proba(x[rest])[np.arange(len(rest)), y[rest]], fold
        test.append(1 - model.predict_proba(x[m:]))
    peer = CrossConformalClassifier(GaussianNB(), confidence_level=[0.9, 0.875], cv=cv)
    sets = peer.fit_conformalize(x[:m], y[:m]).predict_set(x[m:], agg_scores="crossval")[1]
    p = jc.cross_pvalues(cal, test, folds=folds)
    assert_array_equal(jc.pvalue_mask(p, [0.1, 13 / 101]), np.moveaxis(sets, -1, 0))


def test_traced_bad_input_gives_nan():
    run = jax.jit(lambda cal, test, folds: jc.cross_pvalues(cal, test[:, None], folds=folds)[0])
    cal, test, folds = np.float32([1, 2, 3]), np.float32([[0, 0], [9, nan]]), np.array([0, 0, 1])
    assert_array_equal(run(cal, test, folds), [0.75, nan])
    assert np.isnan([run(cal * np.float32([1, nan, 1]), test, folds), run(cal, test, folds + 1)]).all()


@pytest.mark.parametrize(
    ("cal", "test", "folds", "message"),
    [
        ([1, 2], [[1, 2]], [0, 0], r"\(num_folds, n, K\).*Stack"),
        ([1, 2], np.ones((2, 1, 1)), [1, 2], "1-based"),
        ([1, 2], np.ones((2, 1, 1)), [0], "folds must have shape"),
        ([1, nan], np.ones((2, 1, 1)), [0, 1], "cal contains NaN.*where="),
        ([1, 2], [[[nan]]], [0, 0], "test_scores contains NaN"),
        (np.float16([1, 2]), np.ones((1, 1, 1)), [0, 0], "rounded differently"),
    ],
)
def test_bad_input(cal, test, folds, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.cross_pvalues(cal, test, folds=folds)
