"""Runs merge into the study that one call would give, and a stored result keeps its own labels."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from stored_trials import GRID, trial

import jaxconf as jc
from jaxconf._study.trials import describe_trials, rebuild_trials


def fragile(key, *, methods, **cell):
    """Method "a" cannot be fitted in some trials."""
    if "a" in methods and jax.random.key_data(key)[0] % 3 == 0:
        raise ArithmeticError("no fit")
    return {method: own for method, own in trial(key, **cell).items() if method in methods}


def run(methods="za", *, seed=0, num_trials=6, start=0, **axes):
    def chosen(key, **cell):
        return fragile(key, methods=methods, **cell)

    options = {"num_trials": num_trials, "start": start, "jit": False, "on_error": "record"}
    return jc.compare_trials(jax.random.key(seed), chosen, grid=GRID | axes, **options)


def assert_same(a, b):
    jax.tree.map(assert_array_equal, a, b)
    assert str(a) == str(b)


def test_more_trials_values_or_methods():
    whole = run()
    assert 0 < len(whole.failures["trial"]) < 24
    assert_same(run(num_trials=4, start=2).merge(run(num_trials=2)), whole)
    assert_same(run(n=[2]).merge(run(n=[1])), whole)
    assert_same(run(scale=[0.5]).merge(run(scale=np.float32([2]))), whole)
    assert_same(run("z").merge(run("a")), whole)


def test_a_run_in_which_every_trial_failed_merges_with_any():
    whole = run()
    failed = int(whole.failures["trial"][0])
    merged = run(num_trials=1, start=failed)
    assert not merged.values
    for number in set(range(6)) - {failed}:
        merged = merged.merge(run(num_trials=1, start=number))
    assert_same(merged, whole)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"seed": 1, "start": 6}, "different keys"),
        ({"methods": "z"}, "overlap in 6 trials.*only new methods"),
        ({"methods": "z", "start": 6}, r"same methods.*\['a'\]"),
        ({"n": [1, 3]}, "overlap in 'n'"),
        ({"n": [3], "scale": [1.0]}, "differ in 'n' and 'scale'"),
        ({"n": [3], "num_trials": 2}, "differ in 'n' and their trials"),
    ],
)
def test_runs_that_make_no_single_study_are_refused(other, message):
    with pytest.raises(ValueError, match=message):
        run().merge(run(**other))


def test_a_description_rebuilds_the_result():
    result = run(n={"two": 2, "one": 1}, scale=np.float32([0.1, 2]))
    description, arrays = describe_trials(result)
    rebuilt = rebuild_trials(json.loads(json.dumps(description)), arrays)
    jax.tree.map(assert_array_equal, jax.tree.leaves(rebuilt), jax.tree.leaves(result))
    assert str(rebuilt) == str(result)
    assert rebuilt.grid == {"n": ("two", "one"), "scale": (0.1, 2.0)}
    assert len(rebuilt.merge(run(n={"two": 2, "one": 1}, scale=np.float32([0.1, 2]), start=6)).numbers) == 12

    functions = jc.compare_trials(
        jax.random.key(0), lambda key, f: {"x": {"y": 1}}, num_trials=1, grid={"f": [len]}, jit=False
    )
    with pytest.raises(TypeError, match=r"cannot describe.*dictionary"):
        describe_trials(functions)


def test_a_template_of_another_grid_is_refused(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    result = run(scale=[10.0, 20.0])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "trials", result)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "trials", jax.tree.map(np.ones_like, result)), result)
        with pytest.raises(ValueError, match="another grid"):
            checkpointer.restore(tmp_path / "trials", run(scale=[30.0, 40.0]))
    with pytest.raises(ValueError, match="another grid"):
        jax.tree.structure(run(scale=[30.0, 40.0])).unflatten(jax.tree.leaves(result))


def test_a_pickle_of_format_3_prints_and_merges(key):
    stored = pickle.loads((Path(__file__).parents[1] / "stored/format-3/all.pickle").read_bytes())
    old = stored["results"]["trials"]
    assert len(old.failures["trial"]) == 0
    assert "6 trials a cell" in str(old)

    def more(key, **cell):
        return {"more": {"size": 1}}

    merged = old.merge(jc.compare_trials(key, more, num_trials=6, start=3, grid=old.grid, jit=False))
    assert list(merged.values) == ["split", "rank", "more"]
    assert_array_equal(merged.values["split"]["group_coverage"], old.values["split"]["group_coverage"])
