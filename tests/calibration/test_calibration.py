import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal
from reference import assert_rate, classifier, every_way

import jaxconf as jc


def tempered(logits, *, temperature, sign="minus"):
    return {"minus": -1}[sign] * jax.nn.log_softmax(logits / temperature)


@pytest.mark.parametrize("class_conditional", [False, True])
def test_matches_numpy_with_a_mask_and_several_alphas(rng, class_conditional):
    (p, y), alphas = classifier(rng, 150, 3), [0.01, 0.1, 0.4]
    where = rng.random(150) < 0.6
    groups = [where & (y == c) if class_conditional else where for c in range(3)]
    q = np.array([[reference.threshold(1 - p[g, y[g]], a) for g in groups] for a in alphas])

    def run(outputs, labels, where):
        return jc.calibrate(
            outputs, labels, alphas, where=where, rule=jc.rules.ByClass() if class_conditional else None
        ).predict(p)

    for sets in every_way(run, np.where(where[:, None], p, np.nan), np.where(where, y, -1), where):
        assert_array_equal(sets, 1 - p <= q[:, None])


@pytest.mark.thorough
def test_saturated_aps(key):
    one_hot, labels = np.eye(3)[np.arange(9) % 3], np.arange(9) % 3
    plain = jc.calibrate(one_hot, labels, 0.2, score=jc.scores.aps)
    assert plain.threshold == 1
    assert plain.predict(one_hot).all()

    def trial(key):  # the same key and the same row on both sides
        return jc.calibrate(one_hot, labels, 0.2, score=jc.scores.aps, key=key).predict(one_hot, key=key)[0]

    sets = jc.simulate(key, trial, num_trials=20_000)
    assert_rate(sets[:, 0], 0.8)
    assert not sets[:, 1:].any()


def test_the_stages_draw_independently_from_one_key(key):
    def trial(key):
        calibration = jc.calibrate([[1.0]], [0], 0.5, score=jc.scores.aps, key=key)
        return calibration.predict([[1.0]], key=key)

    assert_rate(jc.simulate(key, trial, num_trials=2000), 0.5)


def test_empty_set_and_nonempty():
    calibration = jc.calibrate([[0.75, 0.125, 0.125]] * 8, [0] * 8, 0.25)
    assert not calibration.predict([0.5, 0.25, 0.25]).any()
    sets = calibration.predict([[0.5, 0.25, 0.25], [0, 1, 0]], nonempty=True)
    assert sets.tolist() == [[True, False, False], [False, True, False]]


def test_an_absent_class_is_always_in_the_set():
    probs = [[0.75, 0.25, 0]] * 4 + [[0.25, 0.75, 0]] * 4
    calibration = jc.calibrate(probs, [0] * 4 + [1] * 4, 0.25, rule=jc.rules.ByClass())
    assert calibration.threshold.tolist() == [0.25, 0.25, np.inf]
    assert calibration.predict([1.0, 0, 0]).tolist() == [True, False, True]
    assert jc.calibrate(np.zeros((0, 3)), [], 0.1).predict([1.0, 0, 0]).all()


@pytest.mark.parametrize(
    "spoil", [lambda p, y: (5 * p, y), lambda p, y: (p, y + 1)], ids=["logits", "labels"]
)
def test_traced_bad_input_gives_full_sets_and_is_refused_outside_jit(rng, spoil):
    p, y = classifier(rng, 50, 3)
    calibration = jax.jit(jc.calibrate)(*spoil(p, y), 0.5)
    assert np.isnan(calibration.threshold)
    assert jax.jit(jc.Calibration.predict)(calibration, p).all()
    for use in (lambda: calibration.predict(p), lambda: pickle.dumps(calibration)):
        with pytest.raises(ValueError, match="bad input under jit"):
            use()


def test_fresh_partials_and_new_alphas_do_not_recompile(rng):
    (p, y), traces = classifier(rng, 50, 3), []

    @jax.jit
    def predict(calibration):
        traces.append(None)
        return calibration.predict(p)

    for alpha in (0.1, 0.2):
        predict(jc.calibrate(p, y, alpha, score=partial(jc.scores.raps, penalty=0.1, k_reg=1)))
    assert len(traces) == 1


def test_array_options_are_leaves(rng):
    p, y = classifier(rng, 50, 3)

    def make(t):
        return jc.calibrate(p, y, 0.2, score=partial(tempered, temperature=t, sign="minus"))

    sets = jax.vmap(lambda c: c.predict(p))(jax.vmap(make)(jnp.array([0.5, 4.0])))
    assert_array_equal(sets, [make(t).predict(p) for t in (0.5, 4.0)])
