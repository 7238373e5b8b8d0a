from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from reference import classifier, every_way
from scipy import optimize, special

import jaxconf as jc
from jaxconf import smooth


def root(scores, alpha, temperature):
    k = reference.rank(len(scores), alpha)
    return optimize.brentq(lambda q: special.expit((q - scores) / temperature).sum() - k + 0.5, -99, 99)


def test_threshold_and_loss_match_a_scipy_root(rng):
    p, y = classifier(rng, 81, 4)
    scores = 1 - p.astype(float)
    true = scores[np.arange(81), y]
    q = np.array([root(true[:40], alpha, 0.1) for alpha in (0.1, 0.5)])
    sizes = special.expit((q[:, None, None] - scores[40:]) / 0.1).sum(axis=-1)

    def run(true, scores):
        loss = smooth.conformal_training_loss(scores, y, [0.1, 0.5], temperature=0.1, target_size=0.5)
        return smooth.quantile_threshold(true[:40], [0.1, 0.5], temperature=0.1), loss

    for result in every_way(run, true, scores):
        assert_allclose(result, [q, np.maximum(sizes - 0.5, 0).mean(axis=1)], rtol=1e-5)


def test_gradients_match_finite_differences(rng):
    p, y = classifier(rng, 30, 3)
    with jax.enable_x64():
        scores, t = jnp.asarray(1 - p, float), jnp.asarray(0.2)
        check_grads(
            lambda s, t: smooth.quantile_threshold(s[:, 0], 0.2, temperature=t),
            (scores, t),
            order=2,
            eps=1e-5,
            modes=["rev"],
        )
        check_grads(
            lambda s, t: smooth.conformal_training_loss(s, y, 0.2, temperature=t),
            (scores, t),
            order=1,
            eps=1e-6,
        )


@pytest.mark.parametrize("temperature", [1e-1, 1e-3, 1e-6])
def test_tends_to_the_hard_threshold(rng, temperature):
    scores = np.round(rng.normal(size=99), 1)
    hard = jc.quantile_threshold(scores, [0.01, 0.1, 0.99])
    soft = smooth.quantile_threshold(scores, [0.01, 0.1, 0.99], temperature=temperature)
    assert_allclose(soft, hard, atol=temperature * np.log(200))
    assert_allclose(smooth.set_mask(scores, 0.05, temperature=1e-3), scores <= 0.05, atol=1e-6)


@pytest.mark.parametrize(("scores", "total"), [([1, np.inf, np.inf], 0), ([-np.inf, *range(8), np.inf], 1)])
def test_gradients_stay_finite_at_infinity(scores, total):
    def size(scores, temperature):
        q = smooth.quantile_threshold(scores, 0.25, temperature=temperature)
        return smooth.set_mask(jnp.array([1.0, jnp.inf]), q, temperature=temperature).sum()

    scores = jnp.array(scores, float)
    assert all(np.isfinite(g).all() for g in jax.grad(size, (0, 1))(scores, 0.5))
    assert jax.grad(smooth.quantile_threshold)(scores, 0.25, temperature=0.5).sum() == pytest.approx(total)


@pytest.mark.parametrize(
    ("alpha", "needed"), [(0.01, 99), (0.3, 3), (1 - 0.9, 9), ([0.5, 0.04], 24), (0.9, 1)]
)
def test_too_few_rows_for_a_gradient_are_refused(alpha, needed):
    def threshold(m):
        return smooth.quantile_threshold(jnp.zeros(m), alpha, temperature=1.0)

    def loss(n):
        return smooth.conformal_training_loss(jnp.zeros((n, 3)), np.zeros(n, int), alpha, temperature=1.0)

    for call, rows in (threshold, needed), (loss, 2 * needed):
        assert jax.eval_shape(partial(call, rows)).shape == np.shape(alpha)
        with pytest.raises(
            ValueError, match=f"at least {rows} for this alpha, got {rows - 1}.*larger batches"
        ):
            jax.jit(partial(call, rows - 1))()


def test_masked_rows_change_neither_the_loss_nor_its_gradient(rng):
    p, y = classifier(rng, 30, 3)
    where = rng.random(30) < 0.7
    padded, labels = np.where(where[:, None], 1 - p, np.nan), np.where(where, y, -100)

    def loss(scores, labels, where=None):
        return smooth.conformal_training_loss(scores, labels, 0.2, temperature=0.2, where=where)

    expected, slope = jax.value_and_grad(loss)((1 - p)[where], y[where])
    assert_allclose(loss(padded, labels, where), expected, rtol=1e-5)
    compiled = jax.jit(jax.value_and_grad(loss))
    value, gradient = compiled(padded, labels, where)
    assert_allclose(value, expected, rtol=1e-5)
    assert_allclose(gradient[where], slope, atol=1e-6)
    assert not gradient[~where].any()
    q = smooth.quantile_threshold(padded[:, 0], 0.2, temperature=0.2, where=where)
    assert_allclose(q, root(padded[where, 0], 0.2, 0.2), rtol=1e-5)

    seven = where & (where.cumsum() <= 7)
    assert np.isnan(compiled(padded, labels, seven)[0])
    with pytest.raises(ValueError, match="where= keeps must be at least 8"):
        loss(padded, labels, seven)


def test_traced_bad_input_is_nan(rng):
    p, y = classifier(rng, 20, 3)
    assert np.isnan(jax.jit(smooth.quantile_threshold)(p[:, 0], 0.2, temperature=-1.0))
    assert np.isnan(jax.jit(smooth.conformal_training_loss)(p, y + 1, 0.2, temperature=1.0))


def test_an_optax_loop_shrinks_the_hard_sets(rng):
    p, y = classifier(rng, 400, 5)
    features, optimizer = np.log(p), optax.adam(0.05)

    def loss(w):
        return smooth.conformal_training_loss(jc.scores.nll(features @ w), y, 0.1, temperature=0.3)

    def step(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    def size(w):
        return jc.metrics.set_size(
            jc.calibrate(features[:200] @ w, y[:200], 0.1, score=jc.scores.nll).predict(features[200:] @ w)
        )

    start = jnp.asarray(0.1 * rng.normal(size=(5, 5)))
    (trained, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), length=100)
    assert size(trained) < 3 < 4 < size(start)


@pytest.mark.parametrize("m", [4, 30])
def test_ties_under_every_transform(rng, m):
    scores, test = rng.integers(0, 3, m).astype(float), np.array([0.0, 2.0])
    q = root(scores, 0.2, 0.5)

    def run(scores):
        q = smooth.quantile_threshold(scores, 0.2, temperature=0.5)
        return jnp.append(smooth.set_mask(test, q, temperature=0.5), q)

    for result in every_way(run, scores):
        assert_allclose(result, [*special.expit((q - test) / 0.5), q], rtol=1e-5)
