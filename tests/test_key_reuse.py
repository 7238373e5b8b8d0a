"""Under `jax_debug_key_reuse`, no function uses its key twice. A user who turns it on sees only their own."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from public import public_objects
from reference import classifier

import jaxconf as jc
from jaxconf import monitor, online, rules, scores
from jaxconf import regression as R

M, ALPHAS = 12, [0.2, 0.4]
PROBS, LABELS = classifier(np.random.default_rng(0), M, 3)
S, X = PROBS[:, 0], PROBS[:, :2]
NEAR = {"features": X, "test_features": X}
SPLITS = {"num_calibration": 6, "num_splits": 2}
LONG = np.full((M, 400), 1 / 400, "f4")


def calibrated(outputs, labels, features=None, **options):
    """One key serves `calibrate` and `predict`, which derive different keys from it."""

    def run(key):
        calibration = jc.calibrate(outputs, labels, ALPHAS, features=features, key=key, **options)
        return calibration.predict(outputs, features=features, key=key)

    return run


def in_batches(key):
    shards = [jc.Calibrator(4 * M, score=scores.aps, key=jax.random.fold_in(key, i)) for i in range(2)]
    merged = shards[0].update(PROBS, LABELS).update(PROBS, LABELS).merge(shards[1].update(PROBS, LABELS))
    return merged.pvalues(PROBS, key=key), merged.calibrate(0.2).predict_labels(PROBS, max_size=2, key=key)


def in_a_stream(key):
    state, _ = online.update(monitor.online_pvalues_init(key, 4 * M), 0.5)
    return online.run(online.run(state, S)[0], S)[1]


def compared(key):
    methods = {
        "lac": jc.Method(PROBS),
        "aps": jc.Method(PROBS, score=scores.aps, randomized=True),
        "topk": jc.Method(PROBS, score=scores.topk, rule=rules.ByClass(), randomized=True),
        "clustered": jc.Method(PROBS, rule=rules.Clustered(2), randomized=True),
        "own": lambda key, calibrates, alpha: scores.aps(PROBS, key=key) < 1 - alpha,
    }
    return jc.compare(key, methods, LABELS, ALPHAS, num_test=3, **(SPLITS | {"num_calibration": [5, 6]}))


def chosen(key):
    methods = {"lac": jc.Method(PROBS), "aps": jc.Method(PROBS, score=scores.aps, randomized=True)}
    return jc.choose(key, methods, LABELS, 0.4).predict({"lac": PROBS, "aps": PROBS}, key=key)


def trial(key, n):
    return {"uniform": {"mean": jax.random.uniform(key, (n,)).mean()}}


TAILS = R.Residual(two_tailed=True)
# Each title starts with the public names that the call exercises.
CALLS = {
    "randomized_pvalues": lambda key: jc.randomized_pvalues(key, S, PROBS),
    "weighted_pvalues": lambda key: jc.weighted_pvalues(S, PROBS, weights=S, test_weights=1.0, key=key),
    "cross_pvalues": lambda key: jc.cross_pvalues(S, np.stack([PROBS] * 3), folds=LABELS, key=key),
    "conditional_threshold": lambda key: jc.conditional_threshold(S, ALPHAS, key=key, **NEAR),
    "localized_threshold": lambda key: jc.localized_threshold(
        key, S, ALPHAS, bandwidth=1, smoothed=True, **NEAR
    ),
    "clustered_thresholds": lambda key: jc.clustered_thresholds(
        key, S, LABELS, ALPHAS, num_labels=3, num_clusters=2
    ),
    "scores.aps": lambda key: scores.aps(PROBS, key=key),
    "scores.aps: many labels": lambda key: scores.aps(LONG, key=key),
    "scores.raps": lambda key: scores.raps(PROBS, penalty=0.1, k_reg=1, key=key),
    "scores.saps": lambda key: scores.saps(PROBS, weight=0.1, key=key),
    "scores.topk": lambda key: scores.topk(PROBS, key=key),
    "scores.ordinal": lambda key: scores.ordinal(PROBS, key=key),
    "vote": lambda key: jc.vote([PROBS > 0.2, PROBS > 0.3], key=key),
    "vote: intervals": lambda key: jc.vote([R.Interval(S, S + 1), R.Interval(-S, S)], key=key),
    "predictive.cdf": lambda key: jc.predictive.cdf(S, S, S, key=key),
    "diagnostics.worst_slab": lambda key: jc.diagnostics.worst_slab(key, X, S > 0.3, num_directions=2),
    "full.pvalues": lambda key: jc.full.pvalues(
        lambda x, y: x[:, 0] * y, X, LABELS, X, jnp.arange(3), key=key
    ),
    "monitor.online_pvalues": lambda key: monitor.online_pvalues(key, S),
    "monitor.online_pvalues_init": in_a_stream,
    "random_splits": lambda key: jc.random_splits(key, M, **SPLITS),
    "simulate": lambda key: jc.simulate(key, jax.random.uniform, num_trials=5, batch_size=2),
    "coverage_study": lambda key: jc.coverage_study(key, 1 - PROBS, LABELS, ALPHAS, **SPLITS),
    "compare_trials": lambda key: jc.compare_trials(key, trial, num_trials=3, grid={"n": [1, 2]}, static="n"),
    "compare": compared,
    "choose, Choice.predict": chosen,
    "calibrate, Calibration.predict": calibrated(PROBS, LABELS, score=scores.aps),
    "calibrate: many labels": calibrated(LONG, LABELS, score=scores.aps),
    "rules.Clustered.fit": calibrated(PROBS, LABELS, score=scores.aps, rule=rules.Clustered(2)),
    "rules.Conditional.thresholds": calibrated(S, S, X, score=TAILS, rule=rules.Conditional()),
    "rules.Localized.thresholds": calibrated(X, X, X, score=R.PerOutput(TAILS), rule=rules.Localized(1.0)),
    "Calibrator.pvalues, Calibration.predict_labels": in_batches,
}


def test_every_function_that_takes_a_key_is_called():
    functions = {name: x for name, x in public_objects() if inspect.isfunction(x)}
    keyed = {name for name, x in functions.items() if "key" in inspect.signature(x).parameters}
    assert keyed == {f"jaxconf.{name}" for title in CALLS for name in title.split(":")[0].split(", ")}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.thorough
def test_traced(call):
    """JAX checks each program as it traces it, so nothing is compiled."""
    with jax.debug_key_reuse(True):
        assert jax.jit(call).trace(jax.random.key(0)).out_info


@pytest.mark.parametrize("title", ["rules.Localized.thresholds", "monitor.online_pvalues_init"])
@pytest.mark.thorough
def test_eager(title):
    """These loop in Python where the traced call has a `vmap` or a `scan`."""
    with jax.debug_key_reuse(True):
        assert jax.tree.leaves(CALLS[title](jax.random.key(0)))


def test_a_key_that_the_caller_uses_twice_is_reported():
    def twice(key):
        return jc.randomized_pvalues(key, S, PROBS), scores.aps(PROBS, key=key)

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(twice).trace(jax.random.key(0))
