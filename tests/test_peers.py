"""Agreement with MAPIE, crepes and venn-abers, wherever their definitions are the same."""

import crepes
import jax
import numpy as np
import pytest
from mapie.regression import ConformalizedQuantileRegressor, CrossConformalRegressor, SplitConformalRegressor
from mapie.risk_control import BinaryClassificationController
from numpy.testing import assert_allclose, assert_array_equal
from reference import classifier
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import KFold, train_test_split

import jaxconf as jc
from jaxconf import regression


@pytest.fixture
def concrete(data):
    table = np.loadtxt(data / "concrete.csv", delimiter=",", skiprows=1)
    with jax.enable_x64():
        yield train_test_split(table[:, :-1], table[:, -1], test_size=200, random_state=0)


def test_cqr_matches_mapie(concrete):
    x, x_test, y, _ = concrete
    models = [
        GradientBoostingRegressor(loss="quantile", alpha=a, n_estimators=40, random_state=0).fit(
            x[:500], y[:500]
        )
        for a in (0.05, 0.95, 0.5)
    ]
    peer = ConformalizedQuantileRegressor(models, confidence_level=0.9, prefit=True).conformalize(
        x[500:], y[500:]
    )
    band, test_band = ([model.predict(rows) for model in models[:2]] for rows in (x[500:], x_test))

    symmetric = regression.cqr_interval(
        *test_band, jc.quantile_threshold(regression.cqr_score(*band, y[500:]), 0.1)
    )
    assert_allclose(
        symmetric, peer.predict_interval(x_test, symmetric_correction=True)[1][..., 0].T, rtol=1e-12
    )
    calibration = jc.calibrate(tuple(band), y[500:], 0.1, score=regression.CQR(two_tailed=True))
    assert_allclose(
        calibration.predict(tuple(test_band)), peer.predict_interval(x_test)[1][..., 0].T, rtol=1e-12
    )


def test_residual_intervals_match_mapie_and_crepes(rng):
    x, bins, scale = rng.normal(size=(300, 2)), rng.integers(0, 3, 300), rng.uniform(0.5, 2, 300)
    y = x[:, 0] + scale * rng.normal(size=300)
    model = LinearRegression().fit(x[:50], y[:50])
    pred, cal, new, score = model.predict(x), slice(50, 250), slice(250, None), regression.Residual()

    peer = SplitConformalRegressor(model, confidence_level=0.9).conformalize(x[cal], y[cal])
    ours = jc.calibrate(pred[cal], y[cal], 0.1, score=score).predict(pred[new])
    assert_allclose(ours, peer.predict_interval(x[new])[1][..., 0].T, atol=1e-5)

    peer = crepes.ConformalRegressor().fit((y - pred)[cal], sigmas=scale[cal], bins=bins[cal])
    options = {"score": score, "rule": jc.rules.ByGroup(3), "features": bins[cal]}
    ours = jc.calibrate((pred[cal], scale[cal]), y[cal], 0.125, **options)
    assert_allclose(
        ours.predict((pred[new], scale[new]), features=bins[new]),
        peer.predict_int(pred[new], sigmas=scale[new], bins=bins[new], confidence=0.875).T,
        atol=1e-5,
    )


def test_cv_plus_matches_mapie(concrete):
    x, x_test, y, _ = concrete
    cv, folds, held_out, test_preds = KFold(10), np.empty(len(y), int), np.empty(len(y)), []
    for fold, (train, rest) in enumerate(cv.split(x)):
        model = LinearRegression().fit(x[train], y[train])
        folds[rest], held_out[rest] = fold, model.predict(x[rest])
        test_preds.append(model.predict(x_test))
    peer = CrossConformalRegressor(
        LinearRegression(), confidence_level=[0.8, 0.9, 0.95], cv=cv
    ).fit_conformalize(x, y)
    interval = regression.cv_plus(
        regression.absolute_score(held_out, y), test_preds, [0.2, 0.1, 0.05], folds=folds
    )
    assert_allclose(interval, peer.predict_interval(x_test)[1].transpose(1, 2, 0), rtol=1e-9)


def test_pvalues_and_class_conditional_sets_match_crepes(rng):
    p, y = classifier(rng, 700, 4)
    p = np.round(p, 2)  # for ties
    cal, test, y = (1 - p)[np.arange(500), y[:500]], 1 - p[500:], y[:500]
    plain = crepes.ConformalClassifier().fit(cal).predict_p(test, smoothing=False)
    assert_array_equal(jc.pvalues(cal, test), plain.astype("f4"))

    peer = crepes.ConformalClassifier().fit(cal, bins=y)
    by_class = np.stack(
        [peer.predict_p(test, bins=np.full(200, c), smoothing=False)[:, c] for c in range(4)], axis=1
    )
    assert_array_equal(
        jax.vmap(lambda c, s: jc.pvalues(cal, s, where=c == y), (0, 1), 1)(np.arange(4), test),
        by_class.astype("f4"),
    )
    assert_array_equal(
        jc.calibrate(p[:500], y, 0.1, rule=jc.rules.ByClass()).predict(p[500:]), by_class > 0.1
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning:venn_abers")
def test_venn_abers_of_several_classes_matches_the_venn_abers_package(rng):
    """Its default sets each pair of classes against each other, which gives other numbers."""
    with np.errstate():  # importing it changes NumPy's settings
        from venn_abers import VennAbersCalibrator

        probs, labels = classifier(rng, 49, 4)
        probs = np.round(probs, 1)
        merged, pairs = VennAbersCalibrator().predict_proba(
            p_cal=probs[:40], y_cal=labels[:40], p_test=probs[40:], p0_p1_output=True, va_type="one_vs_all"
        )
    arguments, where = (probs[:40], labels[:40], probs[40:]), np.ones(40, bool)
    assert_allclose(jc.predictive.venn_abers(*arguments, where=where), np.transpose(pairs), rtol=1e-6)
    assert_allclose(jc.predictive.probabilities(*arguments, where=where), merged, rtol=1e-6)


def test_precision_and_recall_control_match_mapie(rng):
    """For 0-1 losses MAPIE takes the binomial tail, as `selective` does. `ltt` allows for any loss.

    MAPIE gets the number of errors back from their rate, rounding up, and so at times counts one too many.
    """
    cutoffs = np.arange(32) / 32

    def peer(risks, levels):
        controller = BinaryClassificationController(
            lambda p: np.c_[1 - p, p], risks, levels, confidence_level=0.9, list_predict_params=cutoffs
        )
        return np.isin(cutoffs, controller.calibrate(probs, labels).valid_predict_params)

    steps_lower = []
    for _ in range(10):
        probs = rng.beta(0.5, 0.5, 2000)
        labels = (rng.random(2000) < probs).astype(int)
        chosen = jc.risk.selective(probs, labels == 0, cutoffs, 0.15, delta=0.1).value
        steps_lower.append(32 * (cutoffs[peer("precision", 0.85)].min() - float(chosen)))

        flagged, positive = probs[:, None] >= cutoffs, np.tile(labels[:, None] == 1, 32)
        ours = jc.risk.ltt(
            {"precision": ~positive, "recall": ~flagged},
            {"precision": 0.25, "recall": 0.3},
            delta=0.1,
            where={"precision": flagged, "recall": positive},
        )
        theirs = peer(["precision", "recall"], [0.75, 0.7])
        assert not (ours & ~theirs).any()
        assert 0 < theirs.sum() - 2 <= ours.sum()
    assert sorted(steps_lower) == [0] * 9 + [1]
