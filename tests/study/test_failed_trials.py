"""A compiled trial fails where the plain one does, and a failure raises or is recorded."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxconf as jc
from jaxconf import metrics, online, outliers

MODES = pytest.mark.parametrize("jit", [True, False], ids=["compiled", "plain"])
NUM_TRIALS = 12
RNG = np.random.default_rng(0)
SCORES = RNG.random(20, "f4")
FEATURES = np.stack([np.ones(20, "f4"), RNG.random(20, "f4")], axis=1)
PROBS = RNG.dirichlet(np.ones(3), 20).astype("f4")
LABELS = RNG.integers(3, size=20, dtype="i4")


def diverges(key):
    return jax.random.key_data(key)[..., 0] % 4 == 0


BAD = np.flatnonzero(diverges(jax.random.split(jax.random.key(0), NUM_TRIALS)))


def spoiled(x, bad, value=np.nan):
    """`x`, with `value` in its fourth row if the trial is a bad one."""
    x = jnp.asarray(x)
    return x.at[3].set(jnp.where(bad, value, x[3]))


def trial_of(call):
    return lambda key: {"one": {"y": jnp.mean(call(diverges(key)))}, "other": {"y": 1.0}}


def recorded(call, jit=True, **options):
    key = jax.random.key(0)
    return jc.compare_trials(
        key, trial_of(call), num_trials=NUM_TRIALS, on_error="record", jit=jit, **options
    )


def threshold(bad):
    return jc.quantile_threshold(spoiled(SCORES, bad), 0.2)


def conditional(bad):
    return jc.conditional_threshold(spoiled(SCORES, bad), 0.2, features=FEATURES, test_features=FEATURES[:2])


def own_method(bad):
    def method(key, calibrates, alpha):
        q = jc.quantile_threshold(spoiled(SCORES, bad), alpha)
        return jc.regression.absolute_interval(np.zeros(20, "f4"), q)

    key = jax.random.key(1)
    return jc.compare(key, {"own": method}, SCORES, 0.2, num_calibration=9, num_splits=2).size["own"]


def own_fit(bad):
    def fit(x, y, new_x):
        return new_x + jc.quantile_threshold(y, 0.2)

    return jc.cross_fit(fit, SCORES, spoiled(SCORES, bad), SCORES, num_folds=2)[0]


def slow(call):
    return pytest.param(call, marks=pytest.mark.thorough)


CALLS = {
    "threshold": threshold,
    "alpha": lambda bad: jc.quantile_threshold(SCORES, jnp.where(bad, 1.5, 0.2)),
    "label": lambda bad: jc.scores.at_labels(PROBS, spoiled(LABELS, bad, 3)),
    "calibrate": slow(lambda bad: jc.calibrate(spoiled(PROBS, bad), LABELS, 0.2).predict(PROBS)),
    "predict": slow(lambda bad: jc.calibrate(PROBS, LABELS, 0.2).predict(spoiled(PROBS, bad))),
    "logits": slow(
        lambda bad: jc.calibrate(spoiled(np.log(PROBS), bad), LABELS, 0.2, score=jc.scores.nll).threshold
    ),
    "outliers": slow(lambda bad: outliers.benjamini_hochberg(jc.pvalues(SCORES, spoiled(SCORES, bad)), 0.2)),
    "stream": slow(
        lambda bad: (
            online.run(online.aci_init(SCORES, 0.2, step_size=0.05), spoiled(SCORES, bad))[0].threshold
        )
    ),
    "cross_fit's own fit": slow(own_fit),
    "conditional": slow(conditional),
    "ridge": slow(
        lambda bad: jc.full.ridge_interval(FEATURES, spoiled(SCORES, bad), FEATURES, 0.2, penalty=1)[0]
    ),
    "interval": slow(lambda bad: metrics.evaluate((spoiled(SCORES, bad), SCORES + 1), SCORES)["coverage"]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_compiled_and_plain_trials_record_the_same_failures(call):
    compiled = recorded(call)
    plain = recorded(call, jit=False)
    assert_array_equal(compiled.failures["trial"], BAD)
    assert_array_equal(plain.failures["trial"], BAD)
    assert compiled.failures["error"].tolist() == plain.failures["error"].tolist()
    assert_array_equal(np.flatnonzero(np.isnan(compiled.values["other"]["y"])), BAD)
    assert_allclose(compiled.values["one"]["y"], plain.values["one"]["y"], rtol=1e-5)
    assert "unchecked" not in str(compiled)


@MODES
def test_the_first_failure_raises_with_its_cell_and_the_eager_message(key, jit):
    def trial(key, *, scale):
        return {"x": {"q": threshold(diverges(key) & (scale > 1))}}

    with pytest.raises(ValueError, match="scores contains NaN") as eager:
        threshold(True)
    with pytest.raises(ValueError, match="cell") as caught:
        jc.compare_trials(key, trial, num_trials=500, grid={"scale": [0.5, 2.0]}, jit=jit)
    assert str(caught.value) == f"In trial {BAD[0]} of the cell scale=2.0: {eager.value}"


def halvings(x):
    return lax.while_loop(lambda state: state[0] > 0.1, lambda state: (state[0] / 2, state[1] + 1), (x, 0))[1]


INSIDE = {
    "jit, vmap and scan": lambda bad: jax.jit(jax.vmap(partial(lax.map, threshold)))(
        jnp.eye(2, dtype=bool) & bad
    ),
    "beside a vmapped while": lambda bad: lax.map(
        lambda b: jax.vmap(halvings)(SCORES) + threshold(b), bad[None]
    ),
    "vmap over NumPy masks": lambda bad: jax.vmap(
        lambda where: jc.quantile_threshold(spoiled(SCORES, bad), 0.2, where=where)
    )(~np.eye(20, dtype=bool)[3:5]),
    "compare's own method": slow(own_method),
    "cond": slow(lambda bad: lax.cond(bad, lambda: threshold(bad), lambda: jnp.float32(0))),
    "while": slow(lambda bad: lax.while_loop(lambda x: x < 2, lambda x: x + threshold(bad), jnp.float32(0))),
    "grad": slow(lambda bad: jax.grad(lambda x: jc.quantile_threshold(spoiled(x, bad), 0.2))(SCORES)),
    "the library's loops in a scan": slow(lambda bad: lax.map(conditional, bad[None])),
}


@pytest.mark.parametrize("call", INSIDE.values(), ids=INSIDE)
def test_checks_hold_inside_the_trials_own_transforms(call):
    result = recorded(call)
    assert_array_equal(result.failures["trial"], BAD)
    assert all(error.startswith("ValueError: scores contains NaN") for error in result.failures["error"])
    assert "unchecked" not in str(result)


@pytest.mark.thorough
def test_an_own_method_of_compare_fails_a_plain_trial_too():
    failures = recorded(own_method, jit=False).failures
    assert_array_equal(failures["trial"], BAD)
    assert failures["error"][0].startswith("ValueError: Method 'own': scores contains NaN")


def test_masked_values_and_nan_results_are_no_failures():
    def call(bad):
        q = jc.quantile_threshold(spoiled(SCORES, bad), 0.2, where=np.arange(20) != 3)
        return jnp.where(bad, jnp.nan, q)

    result = recorded(call)
    assert len(result.failures["trial"]) == 0
    assert result.summary()["y_nan"].tolist() == [len(BAD), 0]


def test_a_study_that_cannot_be_checked_runs_and_says_so():
    def call(bad):
        def grow(x):
            return x + jc.quantile_threshold(x + SCORES, 0.2)

        return jax.vmap(lambda x: lax.while_loop(lambda x: x < 2, grow, x))(SCORES[:2] + bad)

    result = recorded(call)
    assert np.isfinite(result.values["one"]["y"]).all()
    assert "unchecked" in str(result)


def test_other_programs_get_no_checks_from_a_function_that_a_trial_has_used():
    step = jax.jit(threshold)
    assert not jax.make_jaxpr(step)(True).effects
    assert_array_equal(recorded(step).failures["trial"], BAD)
    assert not jax.make_jaxpr(step)(True).effects
    assert np.isnan(step(True))


@MODES
def test_a_cell_that_always_fails_is_recorded_and_counted(key, jit):
    def trial(key, *, error):
        q = jc.quantile_threshold(SCORES, 0.2 * error)
        return {"x": {"q": q + 0 * diverges(key)}}

    run = partial(jc.compare_trials, key, trial, num_trials=2, on_error="record", jit=jit)
    result = run(grid={"error": [1, 9]})
    assert [result.failures[name].tolist() for name in ("error", "trial")] == [[9, 9], [0, 1]]
    assert result.summary()["trials_failed"].tolist() == [0, 2]
    assert "trial 0 of the cell error=9: ValueError: alpha must" in str(result)

    nothing = run(grid={"error": [9]})
    assert "none succeeded" in str(nothing)
    with pytest.raises(ValueError, match=r"No trial succeeded.*alpha must"):
        nothing.summary()
    assert str(run(grid={"error": [1]}).merge(nothing)) == str(result)


@pytest.mark.thorough
def test_under_a_callers_jit_failures_are_recorded(key):
    result = jax.jit(lambda key: jc.compare_trials(key, trial_of(threshold), num_trials=NUM_TRIALS))(key)
    assert_array_equal(result.failures["trial"], BAD)
    assert_array_equal(np.flatnonzero(np.isnan(result.values["other"]["y"])), BAD)


@pytest.mark.thorough
def test_failures_on_a_mesh():
    result = recorded(threshold, mesh=jax.make_mesh((2,), ("x",), devices=jax.devices()[:2]))
    assert_array_equal(result.failures["trial"], BAD)
    assert "scores contains NaN" in result.failures["error"][0]


@pytest.mark.thorough
def test_diverged_models_do_not_inflate_coverage_or_size(key):
    def trial(key):
        logit_key, label_key = jax.random.split(key)
        logits = 2 * jax.random.normal(logit_key, (199, 5))
        labels = jax.random.categorical(label_key, logits)
        logits = jnp.where(diverges(key), jnp.nan, logits)
        sets = jc.calibrate(logits[:99], labels[:99], 0.2, score=jc.scores.nll).predict(logits[99:])
        return {"split": metrics.evaluate(sets, labels[99:])}

    summary = jc.compare_trials(key, trial, num_trials=400, on_error="record").summary()
    failed = diverges(jax.random.split(key, 400)).sum()
    assert summary["trials_failed"].tolist() == [failed]
    error = stats.betabinom.std(100, 80, 20) / 100 / np.sqrt(400 - failed)
    assert abs(summary["coverage"] - 0.8) < 5 * error
    assert summary["size"] < 2


def test_a_trial_may_hold_operations_that_jax_expands_before_lowering(key):
    @jax.jit
    def exponent(x):
        return jax.numpy.frexp(x)[1]

    def trial(key):
        scores = 4 + jax.random.uniform(key, (9,))
        return {"x": {"exponent": exponent(jc.quantile_threshold(scores, 0.5))}}

    assert jc.compare_trials(key, trial, num_trials=2).values["x"]["exponent"].tolist() == [3, 3]
