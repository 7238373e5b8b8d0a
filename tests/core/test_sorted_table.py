"""The search that every method shares, against NumPy's, on both sides of each size that changes its path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc
from jaxconf._kernels import sorted_table
from jaxconf._kernels.row_sort import sort_keys


@jax.jit
def every_count(table, wanted):
    alone = sorted_table.count_below(table, wanted), sorted_table.count_at_most(table, wanted)
    return alone, sorted_table.count_below_and_at_most(table, wanted)


def numpy_counts(table, wanted):
    return [np.searchsorted(table, wanted, side) for side in ("left", "right")]


# A table gains a level above 64 entries and above 65 rows of 16. One of 80 needs no padding.
@pytest.mark.parametrize(
    ("size", "num_queries"), [(0, 65), (64, 65), (65, 64), (65, 65), (80, 99), (1040, 2000), (1041, 2000)]
)
def test_counts_match_numpy_with_ties_and_extremes(rng, size, num_queries):
    extremes = [-(2**31), 2**31 - 1]
    for spread in (2, size + 1):
        table = np.sort(rng.choice([*range(spread), *extremes], size)).astype("i4")
        wanted = np.append(extremes, rng.integers(-1, spread + 1, num_queries - 2)).astype("i4")[:, None]
        assert_array_equal(every_count(table, wanted), [numpy_counts(table, wanted)] * 2)


def test_infinities_count_and_nans_do_not(rng, x64):
    awkward = [-np.inf, -0.0, 0.0, np.inf, np.nan, *range(1, 20)]
    table = np.sort(rng.choice(awkward, 300)).astype("f8" if x64 else "f4")
    wanted = np.tile(awkward, 3).astype(table.dtype)
    expected = (table < wanted[:, None]).sum(axis=1), (table <= wanted[:, None]).sum(axis=1)
    assert_array_equal(every_count(table, wanted), [expected] * 2)


def test_a_vmap_over_queries_does_not_compare_every_pair(rng):
    table = np.sort(rng.integers(0, 99, 500, "i4"))
    wanted = rng.integers(0, 99, 300, "i4")
    mapped = jax.jit(jax.vmap(every_count, (None, 0)))
    assert "300x500" not in mapped.lower(table, wanted).as_text()
    assert_array_equal(mapped(table, wanted), [numpy_counts(table, wanted)] * 2)


def test_a_table_of_symbolic_length_is_searched(rng):
    shapes = [jax.ShapeDtypeStruct(jax.export.symbolic_shape("m"), "i4"), jax.ShapeDtypeStruct((70,), "i4")]
    table = np.sort(rng.integers(0, 40, 128, "i4"))
    wanted = np.arange(-1, 69, dtype="i4")
    found = jax.export.export(every_count)(*shapes).call(table, wanted)
    assert_array_equal(found, [numpy_counts(table, wanted)] * 2)


def test_each_query_searches_its_own_stretch(rng):
    sizes = [0, 1, 2, 31, 32, 33, 0]
    stretches = [np.sort(rng.integers(0, 9, size, "i4")) for size in sizes]
    ends = np.cumsum([0, *sizes], dtype="i4")
    which, wanted = np.mgrid[:7, -1:10].astype("i4")
    for side, passes in [("left", jnp.less), ("right", jnp.less_equal)]:
        search = jax.jit(sorted_table.count_in_stretch, static_argnames="passes")
        found = search(np.concatenate(stretches), ends[which], ends[which + 1], wanted, passes)
        assert_array_equal(found, [np.searchsorted(x, wanted[0], side) for x in stretches])


@pytest.mark.parametrize(("m", "n"), [(64, 65), (65, 64), (65, 65), (65, 66)])
def test_pvalues_are_the_same_whether_or_not_they_sort_and_tabulate(rng, key, m, n):
    cal = rng.integers(0, 20, (3, m)).astype("f4")
    test = rng.integers(-1, 21, (3, n, 1)).astype("f4")
    where = rng.random((3, m)) < [[0], [0.5], [1]]
    above = (where[:, None] & (cal[:, None] > test)).sum(axis=-1, keepdims=True)
    tied = 1 + (where[:, None] & (cal[:, None] == test)).sum(axis=-1, keepdims=True)
    total = 1 + where.sum(axis=1)[:, None, None]

    def both(cal, test, where):
        return jc.pvalues(cal, test, where=where), jc.randomized_pvalues(key, cal, test, where=where)

    plain, smoothed = jax.jit(jax.vmap(both))(cal, test, where)
    u = 1 - np.asarray(jax.random.uniform(key, (n, 1), "f4"))
    assert_array_equal(plain, ((above + tied) / total).astype("f4"))
    assert_allclose(smoothed, (above + u * tied) / total, rtol=1e-6)


@pytest.mark.parametrize("size", [65, 12_000, 12_001])
def test_a_batch_of_tables_is_sorted_by_the_network_or_by_xla(rng, size):
    keys = rng.choice([-(2**31), 2**31 - 1, *range(-size, size)], (3, size)).astype("i4")
    assert_array_equal(jax.jit(jax.vmap(sort_keys))(keys), np.sort(keys))


def test_a_batch_that_needs_several_blocks_gives_each_experiment_its_own_pvalues(rng, key):
    cal = rng.integers(0, 50, (7, 99)).astype("f4")
    test = rng.integers(-1, 51, (7, 40_000, 1)).astype("f4")
    keys = jax.random.split(key, 7)
    below, at_most = np.stack([numpy_counts(np.sort(x), y) for x, y in zip(cal, test, strict=True)], axis=1)
    u = 1 - np.asarray(jax.vmap(lambda key: jax.random.uniform(key, (40_000, 1), "f4"))(keys))
    p = jax.jit(jax.vmap(jc.randomized_pvalues))(keys, cal, test)
    assert_allclose(p, (99 - at_most + u * (1 + at_most - below)) / 100, rtol=1e-6)


def test_a_batch_of_keys_alone_shares_its_scores(key):
    keys = jax.random.split(key, 3)
    p = jax.vmap(lambda key: jc.randomized_pvalues(key, [1.0, 2, 2], [[2.0, 3.0]]))(keys)
    u = 1 - np.asarray(jax.vmap(lambda key: jax.random.uniform(key, (1, 1), "f4"))(keys))
    assert_allclose(p, u * [3, 1] / 4, rtol=1e-6)
