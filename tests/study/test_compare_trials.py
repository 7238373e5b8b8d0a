"""`compare_trials` runs the trials that a loop by hand would, compiled or not."""

import itertools
import multiprocessing
import os
import pickle
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType
from numpy.testing import assert_allclose, assert_array_equal
from reference import compilations
from scipy import stats

import jaxconf as jc

GRID = {"scale": [0.5, 2.0], "n": [3, 2], "shift": [0.0, 1.0, -4.0]}
MODES = pytest.mark.parametrize("jit", [True, False], ids=["compiled", "plain"])


def trial(key, *, scale, n, shift):
    bits = jax.random.key_data(key)
    x = scale * (bits[1] % 64).astype(float) + shift
    report = {"z": {"x": x, "bits": bits[0], "each": x + jnp.arange(n, dtype=float)}, "a": {"high": x > 9}}
    return report | ({"small": {"count": n}} if n == 2 else {})


def assert_same(a, b):
    jax.tree.map(assert_array_equal, a, b)


@MODES
def test_trial_i_gets_its_key_in_every_cell(key, jit):
    result = jc.compare_trials(key, trial, num_trials=5, grid=GRID, start=7, jit=jit)
    bits = np.array([jax.random.key_data(jax.random.fold_in(key, i)) for i in range(7, 12)])
    assert [(name, list(x)) for name, x in result.values.items()] == [
        ("z", ["x", "bits", "each"]),
        ("a", ["high"]),
        ("small", ["count"]),
    ]
    for (i, scale), (j, n), (k, shift) in itertools.product(*map(enumerate, GRID.values())):
        x = scale * (bits[:, 1] % 64) + shift
        each = np.where(np.arange(3) < n, x[:, None] + np.arange(3), np.nan)
        expected = [x, bits[:, 0], each, x > 9, np.full(5, 2 if n == 2 else np.nan)]
        assert_same([values[i, j, k] for values in jax.tree.leaves(result.values)], expected)
    assert result.numbers.tolist() == [7, 8, 9, 10, 11]
    assert result.grid == {name: tuple(x) for name, x in GRID.items()}
    assert "NaN" not in str(result)  # what a cell leaves out is no failure


def test_parts_merge_into_the_whole_through_a_pickle(key):
    run = partial(jc.compare_trials, key, trial, grid=GRID, jit=False)
    whole, first, second = run(num_trials=3), run(num_trials=1), run(num_trials=2, start=1)
    stored = pickle.dumps(second)
    assert b"_study" not in stored
    assert b"jax." not in stored
    assert_same(pickle.loads(stored).merge(first), whole)
    with pytest.raises(ValueError, match=r"overlap in 2 trials.*start=3"):
        whole.merge(second)
    assert_same(first.merge(run(num_trials=2, start=1, grid=GRID | {"n": [2, 3]})), whole)
    with pytest.raises(ValueError, match="same methods"):
        first.merge(
            jc.compare_trials(
                key, lambda key, **_: {"z": {"x": 1}}, num_trials=1, start=1, grid=GRID, jit=False
            )
        )


def test_floats_are_traced_and_a_changed_trial_is_seen(key):
    seen, now = [], {"factor": 2.0}

    def recorded(key, *, alpha, share, mixed):
        seen.append((isinstance(alpha, jax.core.Tracer), share, mixed))
        return {"x": {"y": now["factor"] * alpha + 0.0 * jax.random.key_data(key)[0]}}

    def run(alphas, num_trials):
        grid = {"alpha": alphas, "share": [0.5], "mixed": [1, 2.5]}
        return jc.compare_trials(key, recorded, num_trials=num_trials, grid=grid, static=["share"])

    assert_allclose(run([0.1, 0.2], 64).summary()["y"], [0.2, 0.2, 0.4, 0.4])
    assert seen == 2 * [(True, 0.5, 1)] + 2 * [(True, 0.5, 2.5)]
    on_device = jax.device_put(np.float32([0.3]))
    assert_allclose(run(on_device, 5000).values["x"]["y"], np.full((1, 1, 2, 5000), 0.6))
    now["factor"] = 3.0
    assert_allclose(run([0.1], 64).summary()["y"], 0.3)


def test_plain_trials_get_the_values_as_they_are_and_may_skip_a_quantity(key):
    given, calls = [np.mean, None, (8, 8), np.eye(2)], []

    def plain(key, *, model):
        calls.append(model)
        return {"x": {"precise": 1 + 2**-40} | ({"sometimes": 1} if len(calls) > 4 else {})}

    result = jc.compare_trials(key, plain, num_trials=2, grid={"model": given}, jit=False)
    assert all(a is b for a, b in zip(calls, 2 * given, strict=True))
    assert all(a is b for a, b in zip(result.summary()["model"], given, strict=True))
    assert result.table()["model"] == ["mean", "None", "(8, 8)", "[[1. 0.] [0. 1.]]"]
    assert result.table()["sometimes"] == ["1.0000 (1 NaN)"] * 4
    assert_array_equal(result.values["x"]["precise"], 1 + 2**-40)


def test_a_trial_that_ignores_its_key_gets_a_warning(key):
    with pytest.warns(UserWarning, match="does not use its key") as caught:
        jc.compare_trials(key, lambda key: {"x": {"y": 2000**3, "z": np.int64(2**40)}}, num_trials=1)
    assert caught[0].filename == __file__


SHUFFLED = np.arange(100, dtype="f4")


def shuffled_in_place():
    np.random.shuffle(SHUFFLED)
    return jnp.asarray(SHUFFLED)[0]


@pytest.mark.parametrize(
    "noise",
    [
        np.random.rand,
        lambda: jnp.sum(np.random.normal(size=1000)),
        lambda: jnp.asarray(np.random.normal(size=3))[0],
        lambda: jax.lax.map(lambda x: x + np.random.rand(), jnp.ones(2))[0],
        shuffled_in_place,
    ],
)
def test_a_compiled_trial_that_draws_from_numpy_is_refused(key, noise):
    def mixed(key):
        return {"x": {"y": jax.random.key_data(key)[0] % 2 + noise()}}

    with pytest.raises(ValueError, match=r"np.random.*jit=False"):
        jc.compare_trials(key, mixed, num_trials=2)
    with pytest.raises(ValueError, match=r"np.random.*from the key"):
        jc.simulate(key, mixed, num_trials=2)


def test_traces_that_differ_but_compute_the_same_are_accepted(key):
    def with_own_checks(key):  # checkify numbers them as it traces
        x = jax.random.key_data(key)[0]
        checkify.check(x % 2 == 0, "{x} is odd", x=x)
        return {"x": {"y": x}}

    result = jc.compare_trials(key, with_own_checks, num_trials=6, on_error="record")
    bits = np.asarray(jax.random.key_data(jax.random.split(key, 6)))[:, 0]
    assert result.failures["error"].tolist() == [f"ValueError: {x} is odd" for x in bits if x % 2]


@MODES
def test_large_integers_do_not_wrap(key, jit):
    def counting(key):
        return {"x": {"key": jax.random.key_data(key)[0], "a": 2000**3, "b": np.array([2**40]), "c": 2**70}}

    values = jc.compare_trials(key, counting, num_trials=1, jit=jit).values["x"]
    assert [values[name].item() for name in "abc"] == [8e9, 2**40, 2**70]


@MODES
def test_a_dictionary_names_the_values_of_an_axis(key, jit):
    def scaled(key, *, data, noise):
        return {"x": {"y": data().sum() * noise + 0.0 * jax.random.key_data(key)[0]}}

    grid = {
        "data": {"two": lambda: np.ones(2), "five": lambda: np.ones(5)},
        "noise": {"low": 0.5, "high": 2.0},
    }
    result = pickle.loads(pickle.dumps(jc.compare_trials(key, scaled, num_trials=2, grid=grid, jit=jit)))
    assert result.grid == {"data": ("two", "five"), "noise": ("low", "high")}
    summary = result.summary()
    assert summary["data"].tolist() == ["two", "two", "five", "five"]
    assert summary["y"].tolist() == [1, 4, 2.5, 10]


@MODES
def test_groups_keep_their_names(key, jit):
    def by_group(key, *, n):
        y = jnp.arange(4.0) + 0.0 * jax.random.key_data(key)[0]
        groups = {"young": y < 2, "2019": y > 2} if n == 1 else {"old": y == 2, "young": y == 0}
        return {"x": jc.metrics.evaluate((np.zeros(4), np.zeros(4)), y, groups=groups)}

    result = jc.compare_trials(key, by_group, num_trials=2, grid={"n": [1, 2]}, jit=jit)
    assert_array_equal(result.values["x"]["group_coverage"][:, 0], [[0.5, 0, np.nan], [1, np.nan, 0]])
    summary = result.summary()
    assert summary["group_coverage_young"].tolist() == [0.5, 1]
    assert_array_equal(summary["group_coverage_2019"], [0, np.nan])
    assert "NaN" not in str(result)


def test_a_mistake_in_the_last_cell_shows_before_anything_compiles(key):
    def misshapen(key, *, n):
        return {"x": {"y": (jax.random.uniform(key, (n,)) + np.ones(3)).sum()}}

    with compilations() as compiled, pytest.raises(TypeError, match="cell n=2") as caught:
        jc.compare_trials(key, misshapen, num_trials=2, grid={"n": [1, 3, 2]})
    assert not [name for name in compiled if "lambda" in name]
    assert "jit=False" not in str(caught.value) + "".join(getattr(caught.value, "__notes__", []))


def returning(value):
    return lambda key, n: value


FINE = returning({"x": {"size": 1}})
REFUSALS = [
    (FINE, {"grid": {"n": []}}, r"grid\['n'\] is empty"),
    (FINE, {"grid": {"n": 5}}, r"write \[value\]"),
    (FINE, {"grid": {"n": "abc"}}, r"list of values, got 'abc'"),
    (FINE, {"grid": {"n": {1, 2}}}, r"list of values, got \{1"),
    (FINE, {"grid": [("n", [1])]}, "dictionary from names"),
    (FINE, {"grid": {"m": [1]}}, "unexpected keyword argument 'm'"),
    (FINE, {"grid": {}}, "missing a required argument: 'n'"),
    *((FINE, {"grid": {name: [1]}}, f"name '{name}'") for name in ("method", "trial", "key")),
    (FINE, {"grid": dict.fromkeys("abcde", range(100))}, "10,000,000,000 cells, and the limit is 1,000,000"),
    (FINE, {"grid": {"n": range(10**12)}}, "the limit is 1,000,000"),
    (FINE, {"grid": {"n": {}}}, "give it at least one"),
    (FINE, {"on_error": "ignore"}, "on_error must be one of"),
    (FINE, {"store": True}, "path of a folder"),
    (returning({"x": {"y": {"a": [1, 2]}}}), {}, "cell n=4.*'a' in 'y' of 'x' must be a number"),
    (returning({"x": {"y": {"a": 1}}, "z": {"y": 1}}), {}, "cell n=4.*one form"),
    (returning({"x": {"y": {"a": 1, "a_se": 1}}}), {}, "two columns named 'y_a_se'"),
    (FINE, {"static": ["m"]}, "static names 'm'"),
    (FINE, {"num_trials": 0}, "num_trials"),
    (FINE, {"start": -1}, "start must"),
    (FINE, {"start": 2**31 - 2}, "start must lie"),
    (FINE, {"executor": ThreadPoolExecutor, "jit": False}, "instance of"),
    (FINE, {"executor": "any", "jit": True}, "pass jit=False"),
    (FINE, {"mesh": "any", "jit": False}, "not on a mesh"),
    (5, {}, "must be a function"),
    (returning(0.9), {}, "cell n=4.*must return.*got float"),
    (returning({}), {}, r"cell n=4.*must return.*keys \[\]"),
    (returning({"coverage": 0.9}), {}, "cell n=4.*'coverage' has float"),
    (returning({"x": {"y": None}}), {}, "cell n=4.*'y' of 'x' must be a number"),
    (returning({"x": {"y": 1j}}), {}, "cell n=4.*real numbers"),
    (returning({"x": {"y": np.eye(2)}}), {}, r"cell n=4.*shape \(2, 2\)"),
    (returning({"x": {"n": 1}}), {}, "cell n=4.*two columns named 'n'"),
    (returning({"x": {"n": [1, 2]}}), {}, "cell n=4.*two columns named 'n'. Rename that grid"),
    (returning({"x": {"trial": 1}}), {}, "two columns named 'trial'"),
    (returning({"x": {"y": 1}, "z": {"y_se": 1}}), {}, "two columns named 'y_se'"),
    (returning({"x": {"y": [1, 2], "y_1": 1}}), {}, "two columns named 'y_1'"),
]


@MODES
@pytest.mark.parametrize(("bad", "options", "message"), REFUSALS, ids=[x[-1] for x in REFUSALS])
def test_refusals(key, jit, bad, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jc.compare_trials(key, bad, **{"num_trials": 2, "grid": {"n": [4]}, "jit": jit} | options)


@pytest.mark.parametrize(
    "untraceable",
    [
        lambda key, share: np.random.default_rng(jax.random.key_data(key).tolist()),
        lambda key, share: np.random.default_rng(key),
        lambda key, share: np.linalg.norm(jnp.ones(2) * share),
        lambda key, share: int(10 * share),
    ],
)
def test_a_trial_that_cannot_be_traced_names_the_remedies(key, untraceable):
    with pytest.raises(TypeError, match=r"(?s)share=0.5.*jit=False.*\['share'\].*static="):
        jc.compare_trials(key, untraceable, num_trials=2, grid={"share": [0.5]})


def fails_once(key, *, n, error):
    if n == 2 and key == jax.random.fold_in(jax.random.key(0), 13):
        raise error("no fit")
    return {"x": {"y": 1}}


@pytest.mark.parametrize("error", [ValueError, np.linalg.LinAlgError])
def test_an_error_keeps_its_type_and_names_the_cell_and_the_trial(key, error):
    run = partial(jc.compare_trials, key, partial(fails_once, error=error), grid={"n": [1, 2]}, jit=False)
    with ThreadPoolExecutor(2) as pool:
        for executor in (None, pool):
            with pytest.raises(error, match="trial 13 of the cell n=2"):
                run(num_trials=5, start=10, executor=executor)


def test_a_vector_keeps_its_length_within_a_cell(key):
    lengths = itertools.count(1)
    with pytest.raises(ValueError, match=r"trial 1.*\(2,\).*num_groups"):
        jc.compare_trials(key, lambda key: {"x": {"y": np.ones(next(lengths))}}, num_trials=2, jit=False)


@MODES
def test_progress_counts_the_trials_of_all_cells(key, jit, capsys):
    jc.compare_trials(key, trial, num_trials=5, grid=GRID, jit=jit, progress=True)
    assert "60/60" in capsys.readouterr().err


def in_a_worker(key, **cell):
    return trial(key, **cell) | {
        "worker": {
            "elsewhere": os.getpid(),
            "x64": jax.config.jax_enable_x64,
            "cpu": jax.config.jax_platforms == "cpu",
        }
    }


def check_executor(key, executor):
    run = partial(jc.compare_trials, key, num_trials=4, grid=GRID | {"n": [2]}, jit=False)
    with jax.enable_x64(True):
        expected, result = run(trial), run(in_a_worker, executor=executor)
    worker = result.values.pop("worker")
    assert_same(result.values, expected.values)
    assert os.getpid() not in worker["elsewhere"]
    assert worker["x64"].all()
    assert worker["cpu"].all() or "JAX_PLATFORMS" in os.environ
    with pytest.raises(np.linalg.LinAlgError, match="trial 13 of the cell n=2"):
        run(partial(fails_once, error=np.linalg.LinAlgError), grid={"n": [2]}, start=12, executor=executor)


@pytest.mark.thorough
def test_a_process_pool(key):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        check_executor(key, pool)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_pool_is_refused_before_it_can_hang(key):
    pool = ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("fork"))
    with pool, pytest.raises(RuntimeError, match="spawn"):
        jc.compare_trials(key, trial, num_trials=1, grid=GRID, jit=False, executor=pool)


@pytest.mark.thorough
def test_a_dask_cluster_on_loopback(key):
    from dask.distributed import Client, LocalCluster

    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    # The scheduler serves HTTP even without a dashboard, by default on every interface.
    http = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, scheduler_kwargs=http, **local) as cluster, Client(cluster) as client:
        check_executor(key, client.get_executor())


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_a_mesh_changes_nothing(key, axis_type):
    shifts = jax.device_put(jnp.arange(3.0), jax.devices()[3])  # tied to a device outside the mesh

    def closure(key, *, scale):
        return trial(key, scale=scale, n=2, shift=shifts.sum())

    run = partial(jc.compare_trials, key, closure, num_trials=301, grid={"scale": [1.0, 2.0]}, start=5)
    assert_same(run(mesh=jax.make_mesh((3,), ("x",), (axis_type,), devices=jax.devices()[:3])), run())


@pytest.mark.thorough
def test_split_conformal_follows_its_exact_law(key):
    def split(key, *, m, alpha):
        y = jax.random.uniform(key, (m + 20,), minval=-1)
        interval = jc.regression.absolute_interval(jnp.zeros(20), jc.quantile_threshold(abs(y[:m]), alpha))
        return {"split": jc.metrics.evaluate(interval, y[m:])}

    table = jc.compare_trials(key, split, num_trials=20_000, grid={"m": [19], "alpha": [0.01, 0.1]}).summary()
    assert [table[name][0] for name in ("coverage", "size", "unbounded")] == [1, np.inf, 1]
    errors = np.array([stats.betabinom.std(20, 18, 2) / 20, 2 * stats.beta.std(18, 2)]) / 20_000**0.5
    assert (abs(np.array([table["coverage"][1], table["size"][1]]) - [0.9, 1.8]) < 5 * errors).all()
    assert_allclose([table["coverage_se"][1], table["size_se"][1]], errors, rtol=0.05)


@pytest.mark.thorough
def test_memory_grows_with_the_results_only(key):
    def peak(trial, num_trials, jit):
        tracemalloc.start()
        try:
            jc.compare_trials(key, trial, num_trials=num_trials, jit=jit)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def compiled(key):
        return {"x": {"y": jax.random.uniform(key, (100,)).max()}}

    def plain(key):
        return {"x": {"y": np.ones(10_000)[:1]}}  # a view, which must not keep its base alive

    for function, jit, many in (compiled, True, 200_000), (plain, False, 3000):
        jc.compare_trials(key, function, num_trials=64, jit=jit)
        assert peak(function, many, jit) < 64 * many + 2**20
