"""The default threshold on both sides of the length at which it stops sorting, and sums of constant masks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal

import jaxconf as jc
from jaxconf._kernels.blocks import int_sum

LONGEST_SORTED = 2**14


def sorts(fn, *args):
    return "stablehlo.sort" in jax.jit(fn).lower(*args).as_text()


def test_the_default_counts_a_long_vector_unless_it_needs_many_ranks():
    default = partial(jc.quantile_threshold, alpha=0.1)
    short = jax.ShapeDtypeStruct((LONGEST_SORTED,), "f4")
    long = jax.ShapeDtypeStruct((LONGEST_SORTED + 1,), "f4")
    assert sorts(default, short)
    assert not sorts(jax.value_and_grad(default), long)
    assert sorts(partial(default, method="lexsort"), long)
    by_alpha = jax.vmap(jc.quantile_threshold, (None, 0))
    assert not sorts(by_alpha, long, np.full(128, 0.1, "f4"))
    assert sorts(by_alpha, long, np.full(129, 0.1, "f4"))


@pytest.mark.parametrize("m", [LONGEST_SORTED, LONGEST_SORTED + 1])
def test_the_default_gives_the_bits_and_gradient_of_a_stable_sort(rng, m, x64):
    alphas = [0.01, 0.2, 0.45, 0.5, 0.55, 0.99]
    scores = rng.choice([-np.inf, -1, -0.0, 0.0, 2, np.inf], m).astype("f8" if x64 else "f4")
    where = rng.random(m) < 0.9
    order = np.flatnonzero(where)[np.argsort(scores[where], kind="stable")]
    chosen = order[[reference.rank(len(order), alpha) - 1 for alpha in alphas]]

    @jax.jit
    def run(scores, where):
        numbers = jnp.arange(m, dtype=scores.dtype)
        return jax.jvp(lambda s: jc.quantile_threshold(s, alphas, where=where), (scores,), (numbers,))

    q, index = run(np.where(where, scores, np.nan), where)
    assert np.asarray(q).tobytes() == scores[chosen].tobytes()
    assert_array_equal(index, chosen)
    assert_array_equal(run(scores, np.zeros_like(where))[0], np.inf)
    assert np.isnan(run(np.where(where, np.nan, scores), where)[0]).all()


def test_the_compiler_leaves_the_sum_of_a_constant_mask_to_the_program():
    """Working it out while compiling takes ten seconds for a million entries."""
    count = jax.jit(lambda: int_sum(jnp.ones((7, 1000), bool))).lower().compile()
    assert " reduce(" in count.as_text()
    assert_array_equal(count(), [1000] * 7)
