"""Memory stays in bounds, and whole pipelines run inside `shard_map`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec
from numpy.testing import assert_allclose
from reference import classifier

import jaxconf as jc
from jaxconf import metrics, online, regression, risk, scores, smooth

pytestmark = pytest.mark.thorough


def core(p, y, alpha, key):
    s, where = scores.at_labels(scores.lac(p), y), y > 0
    sets = jc.calibrate(p, y, alpha, score=scores.aps, key=key, rule=jc.rules.ByClass()).predict(p, key=key)
    return [
        jc.quantile_threshold(s, alpha, where=where),
        jax.grad(lambda s: jc.quantile_threshold(s, alpha, method="select"))(s),
        jc.group_thresholds(s, y, alpha, num_groups=50),
        jc.pac_threshold(s, alpha, delta=0.5, where=where),
        jc.pvalue_mask(jc.randomized_pvalues(key, s, p), alpha),
        metrics.class_coverage_gap(sets, y, alpha),
    ]


def extensions(p, y, alpha, key):
    s, lambdas = p[:, 0], jnp.linspace(0, 1, 9)
    losses = risk.false_negative_rate(p, p > 0.2, lambdas)
    return [
        jc.weighted_threshold(s, alpha, weights=p[:, 1], test_weights=p[:3, 1]),
        *regression.cv_plus(s, p[:3], alpha, folds=y),
        risk.crc(losses, lambdas, alpha).value,
        risk.rcps(losses, lambdas, alpha, delta=0.3).value,
        online.aci(np.arange(9) / 9, s, alpha, step_size=0.125).threshold,
        online.quantile_tracking(s, 0.25, step_size=alpha).threshold,
        jc.outliers.benjamini_hochberg(s, alpha),
        jax.grad(smooth.conformal_training_loss)(p, y, alpha, temperature=0.5),
    ]


def study(p, y, alpha, key):
    result = jc.coverage_study(key, 1 - p, y, alpha, num_calibration=20, num_splits=5)
    return [result.threshold, result.coverage, result.set_size]


@pytest.mark.parametrize("methods", [core, extensions, study])
def test_shard_map(rng, key, methods):
    p, y = classifier(rng, 160, 3)
    batch = (
        p.reshape(4, 40, 3),
        y.reshape(4, 40).astype("i4"),
        np.float32([0.13, 0.23, 0.33, 0.43]),
        jax.random.split(key, 4),
    )
    expected = [methods(*jax.tree.map(lambda x, i=i: x[i], batch)) for i in range(4)]
    mesh, spec = jax.make_mesh((2,), ("x",), (AxisType.Explicit,)), PartitionSpec("x")
    run = jax.jit(jax.shard_map(jax.vmap(methods), mesh=mesh, in_specs=spec, out_specs=spec))
    for result, *wanted in zip(
        run(*jax.device_put(batch, jax.NamedSharding(mesh, spec))), *expected, strict=True
    ):
        assert_allclose(result, np.stack(wanted), rtol=1e-5, atol=1e-6)


def scratch_bytes(fn, *shapes):
    return (
        jax.jit(fn)
        .lower(*map(lambda shape: jax.ShapeDtypeStruct(shape, "f4"), shapes))
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
    )


def test_nothing_builds_an_m_by_n_array(key):
    m, test = (50_000,), (50_000, 10)
    limit = 32 * 2**20  # an m-by-n array of booleans would take 2.5 GB or more
    assert scratch_bytes(lambda c, t: jc.randomized_pvalues(key, c, t), m, test) < limit
    assert (
        scratch_bytes(lambda c, t: jc.weighted_threshold(c, 0.1, weights=c, test_weights=t), m, test) < limit
    )
    assert (
        scratch_bytes(lambda r, t: regression.cv_plus(r, t.T, 0.1, folds=np.arange(50_000) % 10), m, test)
        < limit
    )


def test_vmap_over_test_scores_compares_no_pairs():
    mapped = jax.jit(jax.vmap(jc.pvalues, (None, 0))).lower(np.ones(5000, "f4"), np.ones(3000, "f4"))
    assert not re.search(r"3000x500[01]|500[01]x3000", mapped.as_text())


def test_a_gradient_over_many_alphas_builds_no_row_for_each():
    def total(scores, alphas):
        mapped = jax.vmap(jc.quantile_threshold, (None, 0))(scores, alphas)
        return (mapped + jc.quantile_threshold(scores, alphas, method="select")).sum()

    assert scratch_bytes(jax.grad(total), (50_000,), (5000,)) < 4 * 2**20


def test_pvalues_at_fifty_thousand_by_fifty_thousand(rng):
    cal, test = rng.random(50_000, "f4"), rng.random((50_000, 10), "f4")
    assert_allclose(jc.pvalues(cal, test), 1 - np.searchsorted(np.sort(cal), test) / 50_001, rtol=1e-7)


def test_memory_grows_with_the_outputs_only(key):
    def splits(count):
        labels = np.zeros(5000, int)
        return scratch_bytes(
            lambda s: jc.coverage_study(key, s, labels, 0.1, num_calibration=99, num_splits=count), (5000, 4)
        )

    def trials(count):
        return scratch_bytes(
            lambda x: jc.simulate(
                key, lambda k: jnp.sort(jax.random.uniform(k, (5000,)))[9] + x, num_trials=count
            ),
            (),
        )

    for measure in (splits, trials):
        assert measure(2**20) - measure(2**12) < 32 * 2**20  # bytes a trial, where each handles 5,000 rows
