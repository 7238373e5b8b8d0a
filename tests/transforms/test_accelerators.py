"""What an accelerator is given: programs are lowered for CUDA, then read, or compiled and run on this CPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from numpy.testing import assert_array_equal
from reference import awkward_rows

import jaxconf as jc
from jaxconf._kernels import row_sort
from jaxconf._kernels.blocks import block_size, map_blocks
from jaxconf.diagnostics._slab import least_covered
from jaxconf.full._ridge import _last_kept

ALPHAS = [0.01, 0.2, 0.9]


def spec(*shape, dtype="f4"):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered(platform, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def as_on_cuda(fn, *args):
    """`fn` with the choices that it makes for CUDA, as a function that any device can run."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(fn), platforms=["cuda"], disabled_checks=anywhere)(*args)
    # For a GPU alone, `cumsum` becomes XLA's scan operation. On JAX 0.12 the CPU's compiler aborts on its own
    # rewriting of a long one. Without that pass it runs the scan as a loop.
    return jax.jit(exported.call, compiler_options={"xla_disable_hlo_passes": "associative-scan-rewriter"})


def trip_counts(program):
    """Each loop's number of trips, or None if its condition is more than a counter below a constant."""
    counted = (
        r"\s*\S+ = stablehlo.constant dense<(\d+)>.*\n\s*\S+ = stablehlo.compare +LT.*\n\s*stablehlo.return"
    )
    matches = (re.match(counted, rest) for rest in program.split(" cond {\n")[1:])
    return [match and int(match[1]) for match in matches]


def thresholds(scores, groups, where):
    return [
        *(jc.quantile_threshold(scores, ALPHAS, where=where, method=method) for method in (None, "select")),
        *(jc.group_thresholds(scores, groups, ALPHAS, num_groups=size, where=where) for size in (3, 13)),
    ]


def everything(scores, groups, where):
    def total(scores):
        return sum(q.sum() for q in thresholds(scores, groups, where))

    return [
        jax.value_and_grad(total)(scores),
        jc.pac_threshold(scores, 0.2, delta=0.1, where=where),
        jc.pvalues(scores, scores, where=where),
    ]


def test_the_cpu_search_is_seen_to_depend_on_the_data():
    assert None in trip_counts(
        lowered("cpu", partial(jc.quantile_threshold, alpha=0.1, method="select"), spec(2**15 + 1))
    )


def test_no_loop_depends_on_the_data_inside_a_scan_or_a_map():
    batches = spec(7, 2, 99), spec(7, 2, 99, dtype="i4"), spec(7, 2, 99, dtype=bool)
    trips = trip_counts(lowered("cuda", lambda *x: lax.map(lambda x: jax.vmap(everything)(*x), x), *batches))
    assert 7 in trips
    assert None not in trips


def test_the_accelerator_paths_match_numpy(rng):
    scores, groups, where = (
        awkward_rows(rng, 12, 99),
        rng.integers(0, 3, 99, "i4"),
        rng.random((12, 99)) < 0.8,
    )
    where[0], where[1, 0], scores[1, 0] = False, True, np.nan
    arguments = np.where(where, scores, np.nan), groups, where
    default, select, few, many = as_on_cuda(jax.vmap(thresholds, (0, None, 0)), *arguments)(*arguments)

    def expected(members):
        q = np.array(
            [[reference.threshold(s[w], a) for a in ALPHAS] for s, w in zip(scores, members, strict=True)]
        )
        q[1] = np.nan
        return q

    assert_array_equal([default, select], [expected(where)] * 2)
    by_group = np.stack([expected(where & (groups == g)) for g in range(13)], axis=-1)
    assert_array_equal(few, by_group[..., :3])
    assert_array_equal(many, by_group)


@pytest.mark.parametrize("size", [385, 12_001])
def test_rows_sort_alike_on_any_platform_and_under_shard_map(rng, size):
    keys, mesh = (
        rng.integers(-9, 9, (2, size), "i4"),
        jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)),
    )
    order = np.argsort(keys, kind="stable")
    assert_array_equal(as_on_cuda(row_sort.argsort, keys)(keys), [order, np.argsort(order)])
    mapped = jax.shard_map(row_sort.argsort, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert_array_equal(jax.jit(mapped)(keys)[0], order)


def test_a_sharded_threshold_takes_a_fixed_number_of_passes(rng):
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    scores, where = awkward_rows(rng, 7, 99), rng.random(99) < 0.8
    where[0], scores[6, 0] = True, np.nan
    run = partial(lax.map, lambda s: jc.sharded_threshold(s, ALPHAS, mesh=mesh, where=where))
    assert sorted(trip_counts(lowered("cuda", run, scores))) == [7, 32]
    expected = [[reference.threshold(s[where], a) for a in ALPHAS] for s in scores[:6]]
    assert_array_equal(as_on_cuda(run, scores)(scores), [*expected, [np.nan] * 3])


def sorted_operands(fn, *args):
    return [
        found.count("%") for found in re.findall(r'stablehlo.sort"?\((.*?)\)', lowered("cuda", fn, *args))
    ]


def test_a_long_vector_is_sorted_with_no_more_operands_than_a_radix_sort_takes(rng):
    default = partial(jc.quantile_threshold, alpha=ALPHAS)
    assert sorted_operands(default, spec(2**14 + 1)) == [2]
    assert sorted_operands(default, spec(2**14)) == [3]
    assert sorted_operands(partial(default, method="lexsort"), spec(2**14 + 1)) == [3]
    scores = rng.choice([-1, -0.0, 0.0, 1], 2**14 + 1, p=[0.05, 0.45, 0.45, 0.05]).astype("f4")
    expected = np.sort(scores, kind="stable")[[reference.rank(len(scores), a) - 1 for a in ALPHAS]]
    assert np.asarray(as_on_cuda(default, scores)(scores)).tobytes() == expected.tobytes()


def assert_same_with_loops_of_fixed_length(fn, *args):
    """The CPU's results are checked against independent ones in each method's own tests."""
    assert None not in trip_counts(lowered("cuda", fn, *args))
    jax.tree.map(assert_array_equal, as_on_cuda(fn, *args)(*args), jax.jit(fn)(*args))


@pytest.mark.thorough
def test_the_sets_of_many_labels_take_a_fixed_number_of_passes(rng):
    probs = rng.dirichlet(np.full(385, 0.3), 40).astype("f4")
    probs[10:20] = rng.multinomial(64, np.full(385, 1 / 385), 10) / 64  # ties, and zeros
    probs[20] = 1 / 385
    probs[21] = np.arange(385) == 7
    labels = np.array([rng.choice(385, p=p / p.sum()) for p in probs.astype(float)])
    calibration = jc.calibrate(probs, labels, [0.01, 0.1, 0.5, 0.97], score=jc.scores.aps)
    assert None not in trip_counts(lowered("cuda", calibration.predict, probs))
    expected = np.asarray(jc.scores.aps(probs)) <= np.asarray(calibration.threshold)[:, None, None]
    assert_array_equal(as_on_cuda(calibration.predict, probs)(probs), expected)


@pytest.mark.thorough
def test_venn_abers_takes_a_fixed_number_of_passes(rng):
    scores = rng.random((4, 255), "f4")
    labels = rng.random((4, 255)) < scores
    # Blocks whose shares of ones rise through the fractions give the hull as many corners as it can have.
    shares = sorted({(ones / size, size) for size in range(1, 11) for ones in range(size + 1)})
    blocks = [np.arange(size) < round(share * size) for share, size in shares]
    labels[0] = np.concatenate(blocks)[:255]
    scores[0] = np.linspace(0, 1, 255)
    scores[1] = scores[1].round(1)
    assert_same_with_loops_of_fixed_length(jax.vmap(jc.predictive.venn_abers), scores, labels, scores)


def test_cross_pvalues_take_a_fixed_number_of_passes(rng, key):
    cal = rng.integers(0, 20, 64).astype("f4")
    test_scores = rng.integers(-1, 21, (3, 30, 2)).astype("f4")
    folds = np.array([np.zeros(64), np.arange(64) % 3], "i4")  # one fold may hold every example
    run = jax.vmap(lambda folds: jc.cross_pvalues(cal, test_scores, folds=folds, key=key))
    assert_same_with_loops_of_fixed_length(run, folds)


@pytest.mark.thorough
def test_the_end_of_a_ridge_interval_is_found_without_a_loop(rng):
    start, stop = rng.choice([-np.inf, np.inf, *range(12)], (2, 200, 70)).astype("f4")
    k = rng.integers(1, 40, 200, "i4")
    assert_same_with_loops_of_fixed_length(jax.vmap(_last_kept), start, stop, k)
    ridge = partial(jc.full.ridge_interval, alpha=0.1, penalty=1.0)
    assert None not in trip_counts(lowered("cuda", ridge, spec(99, 3), spec(99), spec(7, 3)))


@pytest.mark.thorough
def test_the_worst_slab_takes_a_fixed_number_of_steps(rng, key):
    slab = partial(jc.diagnostics.worst_slab, key)
    assert None not in trip_counts(lowered("cuda", slab, spec(500, 3), spec(500, dtype=bool)))
    # The positions are given, because two programs may round a projection differently.
    positions = rng.random((20, 500), "f4")
    search = jax.vmap(partial(least_covered, where=np.ones(500, bool), min_share=np.float32(0.1)))
    assert_same_with_loops_of_fixed_length(search, positions, rng.random((20, 500)) < positions)


def test_online_pvalues_take_a_fixed_number_of_passes(key):
    assert None not in trip_counts(lowered("cuda", jc.monitor.online_pvalues, key, spec(500)))


def test_blocks_follow_the_platform_that_runs_them():
    def trips(platform, limit):
        return trip_counts(lowered(platform, lambda x: map_blocks(jnp.sort, x, limit), spec(2**16, 2**10)))

    assert trips("cpu", block_size(2**10)) == [1024]
    assert trips("cuda", block_size(2**10)) == [4]
    assert trips("cpu", 2**12) == trips("cuda", 2**12) == [16]


@pytest.mark.parametrize("rows", [1, 3, 5, 13])
def test_blocks_cover_every_row_once(rng, rows):
    x = rng.random((rows, 4), "f4")

    def run(x):
        return map_blocks(jnp.sort, x, block_size(2**22))  # one row on CPU, and four elsewhere

    assert_array_equal([jax.jit(run)(x), as_on_cuda(run, x)(x)], [np.sort(x)] * 2)


def scratch_bytes(fn, *args):
    return as_on_cuda(fn, *args).lower(*args).compile().memory_analysis().temp_size_in_bytes


def test_scratch_memory_does_not_grow_with_the_number_of_alphas():
    def scratch(num_alphas):
        def run(scores, groups, alphas):
            select = jc.quantile_threshold(scores, alphas, method="select")
            return select, jc.group_thresholds(scores, groups, alphas, num_groups=10)

        return scratch_bytes(
            jax.vmap(run, (0, None, None)), spec(100, 50_000), spec(50_000, dtype="i4"), spec(num_alphas)
        )

    assert scratch(100) < 1.1 * scratch(1)


@pytest.mark.parametrize("num_groups", [10, 1000])
def test_scratch_memory_does_not_grow_with_the_number_of_masks(num_groups):
    def run(scores, groups, where):
        return jc.group_thresholds(scores, groups, ALPHAS, num_groups=num_groups, where=where)

    data = spec(200_000), spec(200_000, dtype="i4"), spec(4000, 200_000, dtype=bool)
    assert scratch_bytes(jax.vmap(run, (None, None, 0)), *data) < 2**29  # an int32 for each entry is 3.2 GB
