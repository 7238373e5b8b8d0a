from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import classifier, every_way, ranks_and_mass_before
from scipy.special import log_softmax

import jaxconf as jc
from jaxconf import scores

RANKED = {
    "aps": scores.aps,
    "raps": partial(scores.raps, penalty=0.07, k_reg=2),
    "saps": partial(scores.saps, weight=0.3),
    "topk": scores.topk,
}
ALL = RANKED | {"lac": scores.lac, "nll": scores.nll, "margin": scores.margin, "ordinal": scores.ordinal}


def votes(rng, n, num_labels):
    return (rng.multinomial(30, rng.dirichlet(np.ones(num_labels), n)) / 30).astype("f4")


@pytest.mark.parametrize("num_labels", [1, 3, 23, 384, 385, 8200])
def test_ranked_scores_match_their_definitions(rng, key, num_labels):
    nearly_flat = (1 + 1e-5 * rng.random((2, num_labels))).astype("f4") / num_labels
    p = np.concatenate([classifier(rng, 5, num_labels)[0], votes(rng, 5, num_labels), nearly_flat])
    r, before = ranks_and_mass_before(p)
    largest = p.max(axis=1, keepdims=True)
    for k in (None, key):
        u = 1 if k is None else np.asarray(jc.randomized_pvalues(key, [], p))
        expected = {
            "aps": before + u * p,
            "raps": before + u * p + 0.07 * np.maximum(r - 2, 0),
            "saps": np.where(r == 1, u * largest, largest + 0.3 * (r - 2 + u)),
            "topk": r - 1 + u,
        }
        for name in RANKED if num_labels == 23 else ("aps", "topk"):
            assert_allclose(RANKED[name](p, key=k), expected[name], rtol=3e-6, atol=2e-7, err_msg=name)
    assert (np.diff(np.take_along_axis(np.asarray(scores.aps(p)), np.argsort(r), 1)) >= 0).all()


def test_other_scores_match_their_definitions(rng, x64):
    p = votes(rng, 40, 5).astype("f8" if x64 else "f4").reshape(2, 20, 5)
    others = np.stack([np.delete(p, y, -1).max(-1) for y in range(5)], -1)
    for lac, margin, nll in every_way(
        lambda p, z: (scores.lac(p), scores.margin(p), scores.nll(z)), p, 9 * p
    ):
        assert_array_equal(lac, 1 - p)
        assert_array_equal(margin, others - p)
        assert_allclose(nll, -log_softmax((9 * p).astype(float), axis=-1), rtol=1e-5)


def test_nll_does_not_saturate():
    assert_allclose(
        scores.nll([[0.0, -30.0], [0.0, -40.0]]), [[np.exp(-30), 30], [np.exp(-40), 40]], rtol=1e-5
    )
    assert scores.nll([0.0, -np.inf]).tolist() == [0, np.inf]


@pytest.mark.parametrize(("name", "num_labels"), [*((name, 10) for name in ALL), ("aps", 400), ("nll", 400)])
def test_a_row_gets_the_same_bits_in_any_program(rng, name, num_labels):
    score, p = ALL[name], votes(rng, 7001 if num_labels == 10 else 211, num_labels)
    whole = np.asarray(score(p))
    assert_array_equal(score(p[-1]), whole[-1])
    assert_array_equal(jax.jit(score)(p[:13]), whole[:13])
    assert_array_equal(jax.jit(jax.vmap(score))(p[:64]), whole[:64])
    assert_array_equal(jax.jit(lambda: score(p[:5]))(), whole[:5])


@pytest.mark.parametrize("name", ALL)
def test_narrow_input_is_lifted_and_bad_rows_are_nan(rng, name):
    p = jnp.asarray(votes(rng, 4, 3), jnp.bfloat16)
    clean = ALL[name](p.astype("f4"))
    assert_array_equal(ALL[name](p), clean)
    spoiled = jax.jit(ALL[name])(p.at[1, 0].set(jnp.nan if name in ("nll", "topk") else 3.0))
    assert_array_equal(spoiled, clean.at[1].set(jnp.nan))
    assert ALL[name](np.zeros((0, 3))).shape == (0, 3)


def test_a_bad_traced_option_is_nan():
    assert np.isnan(jax.jit(lambda x: scores.raps([0.5, 0.5], penalty=x, k_reg=1))(-1.0)).all()


@pytest.mark.parametrize("num_labels", [4, 400])
def test_aps_gradient_counts_the_labels_at_or_after_each(rng, num_labels):
    p = classifier(rng, 2, num_labels)[0]
    assert_array_equal(
        jax.grad(lambda p: scores.aps(p).sum())(p), num_labels + 1 - ranks_and_mass_before(p)[0]
    )


def test_the_gradient_does_not_store_every_comparison():
    probs = jax.ShapeDtypeStruct((10_000, 384), "f4")
    compiled = jax.jit(jax.grad(lambda p: (scores.aps(p) ** 2).sum())).lower(probs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * probs.size


def test_nll_gradient(rng):
    logits = rng.normal(size=5).astype("f4")
    assert_allclose(jax.jacrev(scores.nll)(logits), -jax.jacrev(jax.nn.log_softmax)(logits), atol=1e-6)


def test_at_labels_neither_wraps_nor_clamps():
    values = np.arange(8.0).reshape(4, 2)
    assert_array_equal(jax.jit(scores.at_labels)(values, np.array([1, -1, 2, 0])), [1, np.nan, np.nan, 6])
