import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_array_equal
from reference import awkward_rows, classifier, every_way

import jaxconf as jc

pytestmark = pytest.mark.thorough

MESHES = {
    "explicit": ((4,), ("x",), (AxisType.Explicit,)),
    "auto 2x2": ((2, 2), ("x", "y"), (AxisType.Auto,) * 2),
}


@pytest.fixture(params=MESHES.values(), ids=MESHES)
def mesh(request):
    return jax.make_mesh(*request.param, devices=jax.devices("cpu"))


def shard(x, mesh):
    return jax.device_put(x, jax.NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


@pytest.mark.parametrize("num_trials", [1, 203])
def test_simulate_equals_one_device(key, mesh, num_trials):
    def trial(key):
        return jc.quantile_threshold(jax.random.uniform(key, (30,)), [0.1, 0.5], method="select")

    expected = jc.simulate(key, trial, num_trials=num_trials)
    assert_array_equal(
        jc.simulate(key, trial, num_trials=num_trials, mesh=mesh, progress=num_trials > 1), expected
    )


def test_study_equals_one_device(rng, key, mesh):
    p, y = classifier(rng, 300, 4)
    options = {"num_calibration": 100, "num_splits": 41, "per_class": True}
    expected = jc.coverage_study(key, 1 - p, y, [0.1, 0.3], **options)
    for scores in (1 - p, shard(1 - p, mesh), jax.device_put(1 - p, jax.devices()[0])):
        jax.tree.map(
            assert_array_equal, jc.coverage_study(key, scores, y, [0.1, 0.3], mesh=mesh, **options), expected
        )


def test_sharded_threshold_matches_numpy(rng, mesh):
    alphas = [0.001, 0.1, 0.9]
    for scores in awkward_rows(rng, 12, 400):
        where = (rng.random(400) < rng.choice([0, 0.5, 1])) & (np.arange(400) >= 100)  # one device has none
        expected = [reference.threshold(scores[where], a) for a in alphas]
        for place in (np.asarray, lambda x: shard(x, mesh)):
            assert_array_equal(
                jc.sharded_threshold(
                    place(np.where(where, scores, np.nan)), alphas, mesh=mesh, where=place(where)
                ),
                expected,
            )
    assert jc.sharded_threshold([], 0.1, mesh=mesh) == np.inf


def test_sharded_threshold_sends_only_counts_and_fails_safe(mesh):
    scores = shard(jnp.arange(400.0).at[7].set(jnp.nan), mesh)
    run = jax.jit(lambda s: jc.sharded_threshold(s, 0.1, mesh=mesh))
    program = run.lower(scores).compile().as_text()
    assert "all-reduce" in program
    assert not re.search(r"all-gather|all-to-all|collective-permute|\[400\]", program)
    assert np.isnan(run(scores))
    with pytest.raises(ValueError, match="NaN"):
        jc.sharded_threshold(scores, 0.1, mesh=mesh)
    with pytest.raises(ValueError, match="pad it"):
        jc.sharded_threshold(np.ones(7), 0.1, mesh=mesh)


def test_data_parallel_outputs_calibrate_and_predict(rng, key, mesh):
    p, y = classifier(rng, 400, 4)

    def run(p, y):
        sets = jc.calibrate(p, y, 0.1, score=jc.scores.aps, key=key).predict(p, key=key)
        return [
            sets,
            jc.metrics.coverage(sets, y),
            jc.metrics.class_coverage(sets, y),
            jc.quantile_threshold(p[:, 0], 0.1, where=y > 0),
            jc.group_thresholds(p[:, 0], y, 0.1, num_groups=200),
            jc.pvalues(p[:, 0], p),
        ]

    jax.tree.map(assert_array_equal, run(shard(p, mesh), shard(y, mesh)), run(p, y))


@pytest.mark.parametrize(("axis_type", "num_labels"), [(AxisType.Explicit, 386), (AxisType.Auto, 6)])
def test_a_sharded_label_axis_changes_no_bit(rng, axis_type, num_labels):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    p, y = classifier(rng, 12, num_labels)

    @jax.jit
    def run(p, logits):
        matrices = jc.scores.aps(p), jc.scores.nll(logits), jc.scores.margin(p)
        return matrices, jc.scores.at_labels(p, y), jc.calibrate(p, y, 0.3, score=jc.scores.aps).threshold

    expected = run(p, np.log(p))
    with jax.set_mesh(mesh):
        found = run(*jax.device_put((p, np.log(p)), PartitionSpec("data", "model")))
    jax.tree.map(assert_array_equal, found, expected)


def test_vmap_over_a_sharded_batch(rng, mesh):
    scores = rng.random((200, 1000), "f4")
    q = jax.vmap(lambda s: jc.quantile_threshold(s, 0.1, method="select"))(shard(scores, mesh))
    assert_array_equal(q, np.sort(scores)[:, 900])


def test_cv_plus_takes_predictions_sharded_by_model(rng, mesh):
    residuals, preds = rng.random(40, "f4"), rng.random((40, 8), "f4")
    expected = [[sign * reference.threshold(sign * c + residuals, 0.1) for c in preds.T] for sign in (-1, 1)]
    for run in (jc.regression.cv_plus, jax.jit(jc.regression.cv_plus)):
        reference.assert_just_wider(run(residuals, shard(preds, mesh), 0.1), expected)


def test_two_processes_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    worker = Path(__file__).with_name("cluster_worker.py")
    processes = [
        subprocess.Popen(
            [sys.executable, worker, address, str(i)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for i in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)
    assert all("agreed on 4 devices" in output for output in outputs)


@pytest.mark.parametrize("m", [0, 40])
def test_sharded_threshold_under_every_transform(rng, mesh, m):
    scores, alphas = rng.integers(0, 5, m).astype("f4"), [0.01, 0.5]
    for q in every_way(lambda s: jc.sharded_threshold(s, alphas, mesh=mesh), scores):
        assert_array_equal(q, [reference.threshold(scores, a) for a in alphas])


def test_vmap_of_sharded_threshold_over_rows_that_are_each_sharded(rng, mesh):
    scores, where = rng.random((3, 40), "f4"), rng.random((3, 40)) < 0.7
    batch = jax.device_put((scores, where), jax.NamedSharding(mesh, PartitionSpec(None, mesh.axis_names)))
    run = jax.vmap(lambda s, w: jc.sharded_threshold(s, 0.2, mesh=mesh, where=w))
    expected = [reference.threshold(s[w], 0.2) for s, w in zip(scores, where, strict=True)]
    assert_array_equal([run(*batch), jax.jit(run)(*batch)], [expected] * 2)
