"""A store loses nothing that has finished, and gives the result of one unbroken run."""

import itertools
import multiprocessing
import signal
import subprocess
import sys
import threading
from collections import namedtuple
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_trials
from numpy.testing import assert_array_equal
from stored_trials import GRID, failing_at, is_trial, trial

import jaxconf as jc
from jaxconf._study import runner
from jaxconf._study.store import load_store

NUM_CELLS = 4


def run(function=trial, *, seed=0, **options):
    options = {"num_trials": 5, "grid": GRID, "jit": False} | options
    return jc.compare_trials(jax.random.key(seed), function, **options)


def assert_same(a, b):
    jax.tree.map(assert_array_equal, a, b)
    assert str(a) == str(b)


def counting(calls, *, fatal=0, error=RuntimeError):
    def counted(key, **cell):
        calls.append(cell)
        if len(calls) == fatal:
            raise error
        return trial(key, **cell)

    return counted


def num_finished(folder):
    return np.isfinite(load_store(folder).values["z"]["x"]).sum()


def assert_resumes(folder, num_missing, **options):
    calls = []
    assert_same(run(counting(calls), store=folder, **options), run(**options))
    assert len(calls) == NUM_CELLS + num_missing
    assert_same(load_store(folder), run(**options))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_in_the_19th_of_20_trials_keeps_18(tmp_path, error):
    with pytest.raises(error):
        run(counting([], fatal=19, error=error), store=tmp_path / "new" / "folder")
    loaded = load_store(tmp_path / "new" / "folder")
    assert len(loaded.columns()["trial"]) == 2 * 18
    assert "up to 5 trials" in str(loaded)
    assert "NaN" not in str(loaded)
    assert_resumes(tmp_path / "new" / "folder", num_missing=2)


def test_ctrl_c_in_a_compiled_study_keeps_the_parts_that_wait_for_a_file(tmp_path, monkeypatch):
    from tqdm.auto import tqdm

    counts = []

    def interrupt(self, count):
        counts.append(count)
        if len(counts) == 3:
            signal.raise_signal(signal.SIGINT)

    options = {"num_trials": 300, "grid": GRID | {"n": [2]}, "jit": True}
    monkeypatch.setattr(tqdm, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(store=tmp_path, progress=True, **options)
    assert num_finished(tmp_path) == sum(counts) < 600
    counts[:] = [0, 0, 0, sum(counts)]
    assert_same(run(store=tmp_path, progress=True, **options), run(**options))
    assert sum(counts) == 600


def test_a_compiled_failure_keeps_the_trials_before_it(tmp_path):
    fatal = jax.random.key_data(jax.random.fold_in(jax.random.key(0), 18))[0]

    def failing(key):
        alpha = jnp.where(jax.random.key_data(key)[0] == fatal, 2.0, 0.5)
        return {"z": {"x": jc.conformal_rank(9, alpha)}}

    with pytest.raises(ValueError, match="trial 18: alpha"):
        run(failing, num_trials=20, grid=None, jit=True, store=tmp_path)
    assert num_finished(tmp_path) == 18
    result = run(failing, num_trials=20, grid=None, jit=True, store=tmp_path, on_error="record")
    assert result.failures["trial"].tolist() == [18]
    assert_same(load_store(tmp_path), result)


def script(*arguments, **options):
    return subprocess.Popen(
        [sys.executable, stored_trials.__file__, *map(str, arguments)], text=True, **options
    )


@pytest.mark.thorough
def test_a_killed_process(tmp_path):
    assert script(tmp_path, 0, 5, 19).wait(200) == -signal.SIGKILL
    assert num_finished(tmp_path) == 18
    assert_resumes(tmp_path, num_missing=2)


@pytest.mark.thorough
def test_two_processes_on_one_folder(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with script(tmp_path, 0, 30, 0, **pipes) as first, script(tmp_path, 20, 30, 0, **pipes) as second:
        assert first.stdout.readline() == second.stdout.readline() == "ready\n"
        for process in (first, second):
            print(file=process.stdin, flush=True)
        assert first.wait(200) == second.wait(200) == 0
    assert_resumes(tmp_path, num_missing=0, num_trials=50)


@pytest.mark.parametrize("keep", [0, 5, 200, -1])
def test_a_file_that_is_cut_short_costs_only_its_own_trials(tmp_path, keep):
    run(store=tmp_path)
    file = sorted(tmp_path.iterdir())[7]
    file.write_bytes(file.read_bytes()[:keep])
    (tmp_path / f".{file.name}.0.tmp").write_bytes(b"what a kill left half written")
    with pytest.warns(UserWarning, match="damaged"):
        assert num_finished(tmp_path) == 19
    with pytest.warns(UserWarning, match="damaged") as caught:
        assert_resumes(tmp_path, num_missing=1)
    assert len(caught) == 1


def test_a_study_grows_in_trials_and_values_and_can_be_read_in_part(tmp_path):
    run(store=tmp_path, num_trials=3)
    grown = {"scale": [0.25, 0.5, 2.0], "n": [1, 2]}
    assert_resumes(tmp_path, num_missing=6 * 5 - 4 * 3, grid=grown)
    part = {"grid": {"n": [2], "scale": [2.0]}, "start": 3, "num_trials": 1}
    calls = []
    assert_same(run(counting(calls), store=tmp_path, **part), run(**part))
    assert len(calls) == 1


def test_an_executor_fills_a_store(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        run(store=tmp_path, executor=pool)
    assert_resumes(tmp_path, num_missing=0)


def changed(change):
    def other(key, **cell):
        report = trial(key, **cell)
        if cell == {"n": 1, "scale": 2.0}:
            change(report)
        return report

    return other


OTHER_STUDIES = [
    ({"seed": 1}, "another key"),
    ({"function": partial(trial, n=2), "grid": {"scale": [0.5]}}, "on the axes"),
    ({"function": changed(lambda x: x["z"].update(x=1.001 * x["z"]["x"]))}, "n=1, scale=2.0, 'x' of 'z' was"),
    ({"function": changed(lambda x: x.update(more={"x": 1}))}, r"are now \['z', 'a', 'more'\].*merge"),
    ({"function": changed(lambda x: x.pop("a"))}, r"are now \['z'\]"),
    ({"function": changed(lambda x: x["z"].update(new=np.random.rand()))}, "was not reported"),
    ({"function": changed(lambda x: x["z"].update(each=np.ones(3)))}, "'each' of 'z' was"),
    ({"function": changed(lambda x: 1 / 0), "on_error": "record"}, "now the error 'ZeroDivision"),
]


@pytest.mark.parametrize(("options", "message"), OTHER_STUDIES)
def test_the_results_of_another_study_are_refused_and_left_alone(tmp_path, options, message):
    run(store=tmp_path, num_trials=1)
    files = sorted(tmp_path.iterdir())
    with pytest.raises(ValueError, match=message):
        run(store=tmp_path, start=1, **options)
    assert sorted(tmp_path.iterdir()) == files


def test_quantities_that_do_not_repeat_are_left_out_of_the_check(tmp_path):
    clock = itertools.count()

    def timed(key, *, shift=0, **cell):
        return {"z": {"seconds": next(clock), "x": trial(key, **cell)["z"]["x"] + shift}}

    first = run(timed, store=tmp_path)
    assert_same(run(timed, store=tmp_path), first)
    with pytest.raises(ValueError, match="'x' of 'z' was"):
        run(partial(timed, shift=9), store=tmp_path)


def test_failures_run_again_until_they_are_mended(tmp_path):
    calls = []

    def fragile(key, **cell):
        calls.append(cell)
        if jax.random.key_data(key)[0] % 2:
            raise np.linalg.LinAlgError("no fit")
        return trial(key, **cell)

    first = run(fragile, store=tmp_path, on_error="record", num_trials=9)
    assert NUM_CELLS < len(first.failures["trial"]) < 9 * NUM_CELLS
    calls.clear()
    assert_same(run(fragile, store=tmp_path, on_error="record", num_trials=9), first)
    assert len(calls) == NUM_CELLS + len(first.failures["trial"])
    with pytest.raises(np.linalg.LinAlgError):
        run(fragile, store=tmp_path, num_trials=9)
    assert_same(run(store=tmp_path, on_error="record", num_trials=9), run(num_trials=9))
    assert_same(load_store(tmp_path), run(num_trials=9))


def test_cells_are_filed_under_their_names(tmp_path):
    def applied(key, *, model):
        return {"z": {"x": model(np.arange(4.0))}}

    models = {"../low": lambda x: x.min(), "a & b": lambda x: x.max()}
    with pytest.raises(ValueError, match=r"2 values that a store would file under .*dictionary"):
        run(applied, grid={"model": list(models.values())}, store=tmp_path)
    run(applied, grid={"model": models}, store=tmp_path)
    with pytest.raises(ValueError, match="another trial"):
        run(applied, grid={"model": models | {"a & b": np.mean}}, store=tmp_path)
    run(applied, grid={"model": [np.mean, len]}, store=tmp_path / "functions")
    assert load_store(tmp_path / "functions").grid == {"model": ("mean", "len")}
    run(applied, grid={"model": {"a & b": np.max, "mean": np.mean}}, store=tmp_path)
    loaded = load_store(tmp_path)
    assert loaded.grid == {"model": ("../low", "a & b", "mean")}
    assert loaded.summary()["x"].tolist() == [0, 3, 1.5]


def test_an_empty_folder_and_a_callers_jit_are_refused(tmp_path, key):
    with pytest.raises(FileNotFoundError, match="no finished trials"):
        load_store(tmp_path)
    with pytest.raises(ValueError, match="not work under jit"):
        jax.jit(lambda: run(store=tmp_path, jit=True, grid=GRID | {"n": [1]}))()


# Calls that share no cell with the store


@pytest.mark.parametrize("jit", [False, True])
def test_a_call_with_only_new_cells_is_checked_on_a_stored_one(tmp_path, jit):
    def other(key, *, n, scale):
        return trial(key, n=n, scale=2 * scale)

    def job(function, scale):
        run(function, grid={"n": {"two": 2}, "scale": np.array([scale])}, store=tmp_path, jit=jit)

    job(trial, 0.5)
    with pytest.raises(ValueError, match=r"scale=0.5, '(x|each)' of 'z' was"):
        job(other, 2.0)
    with pytest.raises(ValueError, match=r"are now \['B'\]"):
        job(lambda key, n, scale: {"B": trial(key, n=n, scale=scale)["z"]}, 2.0)
    job(trial, 2.0)
    assert_same(load_store(tmp_path), run(grid={"n": {"two": 2}, "scale": [0.5, 2.0]}))


def test_a_cell_with_only_failures_does_not_stand_in_for_the_check(tmp_path):
    run(lambda key, n: {"z": {"x": 1 / n}}, grid={"n": [0, 1]}, store=tmp_path, on_error="record")
    with pytest.raises(ValueError, match="n=1, 'x' of 'z' was"):
        run(lambda key, n: {"z": {"x": 5}}, grid={"n": [0]}, store=tmp_path)


Pair = namedtuple("Pair", "a b")


@pytest.mark.parametrize(
    ("old", "new", "both"),
    [
        ({"a": 1}, {"b": 2}, {"a": 1, "b": 2}),
        ([min], [max], [min, max]),
        ([Pair(1, 2)], [3], [Pair(1, 2), 3]),
    ],
)
def test_a_stored_name_must_be_given_its_value_again(tmp_path, old, new, both):
    job = partial(run, lambda key, v: {"z": {"x": len(repr(v))}}, store=tmp_path)
    job(grid={"v": old})
    with pytest.raises(ValueError, match=r"only by name. Include .* in grid\['v'\]"):
        job(grid={"v": new})
    job(grid={"v": both})
    assert len(load_store(tmp_path).grid["v"]) == 2


# What the check accepts


def test_mended_failures_run_again_though_the_first_still_fails(tmp_path):
    def broken(key, **cell):
        failing_at(0, key, **cell)
        raise MemoryError

    options = {"on_error": "record", "store": tmp_path}
    assert len(run(broken, **options).failures["trial"]) == 5 * NUM_CELLS
    unbroken = run(partial(failing_at, 0), on_error="record")
    assert_same(run(partial(failing_at, 0), **options), unbroken)
    assert_same(load_store(tmp_path), unbroken)


def test_a_trial_of_which_nothing_repeats_is_refused(tmp_path):
    noise = itertools.count()
    job = partial(run, lambda key: {"z": {"x": next(noise), "none": np.nan}}, grid=None, store=tmp_path)
    job()
    with pytest.raises(ValueError, match=r"No quantity repeats.*from the key"):
        job()


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_the_tolerance_follows_the_size_of_the_stored_numbers(tmp_path, size):
    def job(first, others):
        run(lambda key: {"z": {"x": first if is_trial(0, key) else others}}, grid=None, store=tmp_path)

    job(0.0, size)
    job(1e-7 * size, size)  # rounding, in a number that cancels
    with pytest.raises(ValueError, match="'x' of 'z' was"):
        job(1e-3 * size, size)


@pytest.mark.parametrize("fatal", [1, 2])
def test_a_passing_error_neither_refuses_a_store_nor_hides_a_change(tmp_path, fatal):
    clock = itertools.count()

    def job(x, fatal):
        calls = itertools.count(1)

        def timed(key):
            if next(calls) == fatal:
                raise MemoryError
            return {"z": {"x": x, "seconds": next(clock)}}

        return run(timed, grid=None, store=tmp_path, on_error="record")

    first = job(1, fatal=None)
    assert_same(job(1, fatal), first)
    with pytest.raises(ValueError, match="'x' of 'z' was"):
        job(2, fatal)


def test_a_rounded_time_is_refused_with_a_remedy_that_works(tmp_path):
    def job(seconds):
        return run(lambda key: {"z": {"x": 1, "seconds": next(seconds)}}, grid=None, store=tmp_path)

    first = job(itertools.repeat(0.3))
    with pytest.raises(ValueError, match=r"'seconds' of 'z' was 0.3 and is now 0.0.*unrounded"):
        job(itertools.repeat(0.0))
    assert_same(job(iter([0.012, 0.011])), first)


def test_equal_numbers_are_one_cell(tmp_path):
    run(grid={"n": [2, 1], "scale": [1, 2]}, store=tmp_path)
    assert_resumes(tmp_path, num_missing=2 * 5, grid={"n": [2, 1], "scale": [0.5, 1.0, 2.0]})
    assert repr(load_store(tmp_path).grid["scale"]) == "(0.5, 1.0, 2.0)"


@pytest.mark.parametrize("grid", [[1, 2], [0, 2], [2]])
def test_a_number_that_becomes_a_vector_is_refused_before_it_is_stored(tmp_path, grid):
    calls = []

    def mixed(key, *, n):
        calls.append(n)
        return {"z": {"x": [np.nan, 1.0, np.ones(2)][n]} if n else {"y": 0}}

    run(mixed, grid={"n": [0, 1]}, num_trials=1, store=tmp_path)
    with pytest.raises(ValueError, match="a number in one cell and a vector in another"):
        run(mixed, grid={"n": grid}, store=tmp_path)
    assert calls.count(2) == 1
    assert load_store(tmp_path).grid == {"n": (0, 1)}


# What an error keeps


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("threads", [0, 1])
def test_a_part_that_is_cut_short_keeps_its_finished_trials(tmp_path, error, threads):
    def stopping(key):
        if is_trial(19, key):
            raise error
        return {"z": {"x": 1}}

    with ThreadPoolExecutor(1) as pool, pytest.raises(error):
        run(stopping, grid=None, num_trials=10_000, store=tmp_path, executor=pool if threads else None)
    numbers = load_store(tmp_path).numbers
    assert numbers[numbers < 20].tolist() == list(range(19))


def test_an_error_cancels_the_queued_trials_and_keeps_the_running_ones(tmp_path):
    all_running = threading.Barrier(4)
    cancelled = threading.Event()
    finished = []

    class Pool(ThreadPoolExecutor):
        def submit(self, call):
            future = super().submit(call)
            future.add_done_callback(lambda future: future.cancelled() and cancelled.set())
            return future

    def slow(key):
        if any(is_trial(i, key) for i in range(4)):
            all_running.wait(60)
        if is_trial(0, key):
            raise RuntimeError
        assert cancelled.wait(60)
        finished.append(key)
        return {"z": {"x": 1}}

    with Pool(4) as pool, pytest.raises(RuntimeError, match="trial 0"):
        run(slow, grid=None, num_trials=200, store=tmp_path, executor=pool)
    assert 3 <= num_finished(tmp_path) == len(finished) < 199


def test_ctrl_c_while_waiting_for_an_executor_keeps_the_running_trial(tmp_path, monkeypatch):
    running = threading.Event()
    interrupted = threading.Event()

    def slow(key):
        running.set()
        assert interrupted.wait(60)
        return {"z": {"x": 1}}

    def interrupt(*futures, **options):
        assert running.wait(60)
        interrupted.set()
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "wait", interrupt)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        run(slow, grid=None, num_trials=1, store=tmp_path, executor=pool)
    assert num_finished(tmp_path) == 1


@pytest.mark.thorough
def test_a_spawned_pool_fails_resumes_and_grows(tmp_path):
    grid = {"n": [1], "scale": [0.5]}
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        job = partial(run, store=tmp_path, executor=pool)
        with pytest.raises(np.linalg.LinAlgError, match=r"(?s)trial 7 of the cell.*in failing_at"):
            job(partial(failing_at, 7), grid=grid, num_trials=5000)
        assert load_store(tmp_path).numbers[:7].tolist() == list(range(7))
        assert_same(job(grid=grid, num_trials=20), run(grid=grid, num_trials=20))
        grid["scale"] = [2.0]
        assert_same(job(grid=grid), run(grid=grid))
