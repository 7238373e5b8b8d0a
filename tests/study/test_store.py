"""A store loses nothing that has finished, and gives the result of one unbroken run."""

import itertools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stored_trials
from numpy.testing import assert_array_equal
from stored_trials import GRID, trial

import jaxconf as jc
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


def test_failures_are_kept_until_they_raise_or_are_mended(tmp_path):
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
    assert len(calls) == 2 * NUM_CELLS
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
    run(applied, grid={"model": [np.mean, len]}, store=tmp_path)
    loaded = load_store(tmp_path)
    assert loaded.grid == {"model": ("../low", "a & b", "mean", "len")}
    assert loaded.summary()["x"].tolist() == [0, 3, 1.5, 4]


def test_an_empty_folder_and_a_callers_jit_are_refused(tmp_path, key):
    with pytest.raises(FileNotFoundError, match="no finished trials"):
        load_store(tmp_path)
    with pytest.raises(ValueError, match="not work under jit"):
        jax.jit(lambda: run(store=tmp_path, jit=True, grid=GRID | {"n": [1]}))()
