"""`Conditional`, `Localized` and `Clustered` as rules, and the abalone table."""

import pickle
from functools import partial

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import uci
from numpy.testing import assert_allclose, assert_array_equal
from reference import classifier
from scipy.special import softmax

import jaxconf as jc
from jaxconf import rules
from jaxconf._calibration.keys import FITTING, THRESHOLDING
from jaxconf.regression import Residual

M, N, KEY = 120, 8, jax.random.key(0)  # the shapes of tests/methods/test_conditional.py, to share its program
RNG = np.random.default_rng(0)
PROBS, LABELS = classifier(RNG, M, 3)
X, WHERE = np.c_[np.ones(M), RNG.normal(size=(M, 5))].astype("f4"), RNG.random(M) < 0.9
SCORES = 1 - PROBS[np.arange(M), LABELS]
WIDTHS = [1.0, 2.0, 3.0, 9.0, 9.0, 9.0]
FIT, DRAW = (jax.random.fold_in(KEY, stage) for stage in (FITTING, THRESHOLDING))
ARRAYS = {"features": X, "test_features": X[:N], "where": WHERE}

# A rule, a template's rule, the features, and the (examples, labels) thresholds of the array function.
RULES = {
    "conditional": (
        rules.Conditional(),
        rules.Conditional(),
        X,
        lambda: jc.conditional_threshold(SCORES, 0.2, key=DRAW, **ARRAYS)[:, None],
    ),
    "localized": (
        rules.Localized(WIDTHS, kernel="box"),
        rules.Localized([1.0] * 6, kernel="box"),
        X,
        lambda: jc.localized_threshold(DRAW, SCORES, 0.2, bandwidth=WIDTHS, kernel="box", **ARRAYS)[:, None],
    ),
    "clustered": (
        rules.Clustered(2, clustering_share=0.3),
        rules.Clustered(2, clustering_share=0.5),
        None,
        lambda: jc.clustered_thresholds(
            FIT, SCORES, LABELS, 0.2, num_labels=3, num_clusters=2, clustering_share=0.3, where=WHERE
        )[0][None],
    ),
}


def rows(x, part):
    return None if x is None else x[part]


@pytest.mark.parametrize(("rule", "blank", "features", "thresholds"), RULES.values(), ids=RULES)
@pytest.mark.thorough
def test_a_rule_gives_its_functions_sets_however_it_is_made_or_stored(
    rule, blank, features, thresholds, tmp_path
):
    hidden = None if features is None else np.where(WHERE[:, None], features, np.nan)
    saved = jc.calibrate(PROBS, LABELS, 0.2, rule=rule, features=hidden, key=KEY, where=WHERE)
    blob = pickle.dumps(saved)
    assert b"jaxconf._" not in blob
    template = jc.calibrate(
        PROBS[:0], LABELS[:0], 0.2, rule=blank, features=rows(features, slice(0)), key=KEY
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", jax.device_get(template))
    expected = np.asarray(thresholds()) >= 1 - PROBS[:N]
    assert 0 < expected.mean() < 1
    for calibration in (saved, pickle.loads(blob), restored):
        assert_array_equal(
            calibration.predict(PROBS[:N], features=rows(features, slice(N)), key=KEY), expected
        )

    calibrator = jc.Calibrator(M, rule=rule, key=KEY)
    for part in (slice(50), slice(50, 100)):
        calibrator = calibrator.update(PROBS[part], LABELS[part], features=rows(features, part))
    at_once = jc.calibrate(
        PROBS, LABELS, 0.2, rule=rule, features=features, key=KEY, where=np.arange(M) < 100
    )
    sets = (
        c.predict(PROBS[:N], features=rows(features, slice(N)), key=KEY)
        for c in (calibrator.calibrate(0.2), at_once)
    )
    assert_array_equal(*sets)


def test_a_solve_that_gives_up_fills_the_set_and_shows_in_the_state():
    calibration = jc.calibrate(PROBS, LABELS, 0.2, rule=rules.Conditional(max_steps=1), features=X)
    assert calibration.predict(PROBS[:N], features=X[:N]).all()
    options = {"test_features": X[:N], "max_steps": 1, "return_converged": True}
    assert not jc.conditional_threshold(**calibration.threshold, **options)[1].any()


@pytest.mark.thorough
def test_features_that_name_the_label_give_class_conditional_sets():
    features, alphas = np.tile(np.eye(3), (M, 1, 1)), [0.01, 0.2]
    conditional = jc.calibrate(PROBS, LABELS, alphas, rule=rules.Conditional(), features=features)
    by_class = jc.calibrate(PROBS, LABELS, alphas, rule=rules.ByClass())
    assert_array_equal(conditional.predict(PROBS, features=features), by_class.predict(PROBS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": rules.Conditional()}, "needs features="),
        ({"rule": rules.Conditional(), "features": X[:, 1]}, r"x\[:, None\]"),
        ({"rule": rules.Conditional(), "features": X * np.inf}, "features must be finite"),
        ({"rule": rules.Localized(1.0), "features": X}, "is random; pass key="),
        ({"rule": rules.Localized(-1.0), "features": X, "key": KEY}, "bandwidth must be positive"),
        ({"rule": rules.Clustered(2)}, "is random; pass key="),
        ({"rule": rules.Clustered(2), "features": X, "key": KEY}, "does not look at them"),
    ],
)
def test_bad_input_is_refused_at_calibration(options, message):
    with pytest.raises(ValueError, match=message):
        jc.calibrate(PROBS, LABELS, 0.2, **options)


def upper_ends(y, x, new_x, calibrator=False):
    pred, options = jax.numpy.zeros(len(y)), {"score": Residual(), "rule": rules.Conditional()}
    if calibrator:
        calibration = jc.Calibrator(len(y), **options).update(pred, y, features=x).calibrate(0.1)
    else:
        calibration = jc.calibrate(pred, y, 0.1, features=x, **options)
    return calibration.predict(np.zeros(len(new_x), "f4"), features=new_x).upper


@pytest.mark.thorough
def test_features_as_people_build_them_give_the_thresholds_of_their_span(rng):
    def check(y, x, new_x, expected):
        """Columns of zeros give every case one shape."""
        x, new_x = (np.pad(z, ((0, 0), (0, 11 - z.shape[1]))) for z in (x, new_x))
        for run in (upper_ends, partial(upper_ends, calibrator=True), traced):
            assert_allclose(run(y, x, new_x), expected, rtol=5e-5)

    traced = jax.jit(upper_ends, compiler_options={"xla_backend_optimization_level": 0})
    years = np.arange(2020, 2025)
    t = np.repeat(years, 41)
    y = np.float32(np.tile(np.arange(1, 42), 5) * (1 + (t - 2022) ** 2) / 10)
    check(y, np.vander(t, 3), np.vander(years, 3), [19, 7.6, 3.8, 7.6, 19])

    x = np.c_[np.ones(210), softmax(np.float32(3 * rng.normal(size=(210, 10))), axis=1)]
    without = x * (np.arange(11) > 0)
    check(y, x[:205], x[205:], upper_ends(y, without[:205], without[205:]))

    groups = rng.permutation(np.repeat(np.arange(10), [49, 39, 30, 24, 19, 15, 10, 9, 8, 2]))
    dummies, new = np.eye(10)[groups], np.array([0, 1, 3, 7, 8])
    x, new_x = (
        np.c_[np.ones(len(z)), (z - dummies.mean(0)) / dummies.std(0)] for z in (dummies, np.eye(10)[new])
    )
    check(y, x, new_x, jc.group_thresholds(y, groups, 0.1, num_groups=10)[new])


@pytest.mark.thorough
def test_compare_sees_the_span_of_raw_years(rng):
    t = rng.integers(-2, 3, 24)
    y, options = np.float32(rng.random(24) * (1 + t**2)), {"score": Residual(), "rule": rules.Conditional()}
    methods = ({"m": jc.Method(0 * y, features=np.vander(x, 3), **options)} for x in (t + 2022, t))
    raw, centered = (jc.compare(KEY, m, y, 0.4, num_calibration=19, num_splits=50).columns() for m in methods)
    assert np.isfinite(raw["size"]).mean() > 0.9
    assert_allclose(raw["size"], centered["size"], rtol=5e-5)
    assert_array_equal(raw["coverage"], centered["coverage"])


@pytest.mark.float32
def test_features_that_float32_would_spoil_stay_in_float64(rng):
    t, u, y = rng.integers(-2, 3, M), rng.random(M), np.float32(rng.random(M))
    pred, options = np.zeros(M, "f4"), {"score": Residual(), "rule": rules.Conditional()}
    for raw, centered in [
        (np.c_[np.vander(t + 2022, 4), X[:, 4:]], np.c_[np.vander(t, 4), X[:, 4:]]),
        (np.c_[X[:, :5], 1.7e9 + 20 * u], np.c_[X[:, :5], u]),
    ]:
        plain = jc.calibrate(pred, y, 0.1, features=centered, **options)
        assert set(plain.threshold) == {"scores", "alpha", "features", "where"}
        calibration = pickle.loads(pickle.dumps(jc.calibrate(pred, y, 0.1, features=raw, **options)))
        predict = partial(calibration.predict, pred[:N])
        assert_allclose(predict(features=raw[:N]), plain.predict(pred[:N], features=centered[:N]), rtol=5e-5)
        for call, x in [(predict, np.float32(raw[:N])), (jax.jit(predict), raw[:N])]:
            with pytest.raises(ValueError, match="need float64"):
                call(features=x)
    with pytest.raises(ValueError, match="rank of the features cannot be told"):
        jc.calibrate(pred, y, 0.1, features=np.float32(np.vander(t + 2022, 4)), **options)


@pytest.mark.thorough
def test_abalone(data, rng):
    """Hore and Barber's setting: coverage for females, males and infants."""
    x, rings = uci.load("abalone")
    sex, features = x[:, 0].astype(int), x[:, :5]
    design = np.c_[np.eye(3)[sex], x[:, 1:5]]
    localized = rules.Localized(0.05, kernel="box", smoothed=True)

    @jax.jit
    def covered(key, pred, y, features):
        (pred, new_pred), (y, new_y), (features, new_features) = (
            (z[:1392], z[1392:]) for z in (pred, y, features)
        )
        plain = jc.calibrate(pred, y, 0.1, score=Residual()).predict(new_pred)
        local = jc.calibrate(pred, y, 0.1, score=Residual(), rule=localized, features=features, key=key)
        return [
            jc.metrics.covered(p, new_y)
            for p in (plain, local.predict(new_pred, features=new_features, key=key))
        ]

    coverage = []
    for seed in range(150):
        train, rest = np.split(rng.permutation(len(x)), [1393])
        pred = design[rest] @ np.linalg.lstsq(design[train], rings[train])[0]
        hits = np.array(covered(jax.random.key(seed), pred, rings[rest] * 1.0, features[rest]))
        coverage.append([hits[:, sex[rest[1392:]] == s].mean(axis=1) for s in range(3)])
    plain, local = np.mean(coverage, axis=0).T
    assert plain == pytest.approx([0.869, 0.881, 0.952], abs=0.006)
    assert local == pytest.approx([0.900, 0.902, 0.900], abs=0.006)
    assert local == pytest.approx([0.898, 0.898, 0.900], abs=0.006)
