"""What an accelerator is given by `compare` and `coverage_study`, lowered for CUDA and read or run here."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import classifier
from test_accelerators import as_on_cuda, lowered, spec, trip_counts

import jaxconf as jc
from jaxconf._study import study
from jaxconf._study.study import FEW_LABELS

KEY = jax.random.key(0)


@pytest.fixture
def on_gpu(monkeypatch):
    """The size of a block is chosen in Python, by the device that will run it."""
    return partial(monkeypatch.setattr, study, "platform_of", lambda *_: "gpu")


def large_study(probs, labels):
    return jc.coverage_study(KEY, 1 - probs, labels, 0.1, num_calibration=25_000, num_splits=10_000)


def comparison(probs, labels, sizes=(0, 150), num_splits=7):
    methods = {
        "plain": jc.Method(probs),
        "class": jc.Method(probs, rule=jc.rules.ByClass()),
        "random": jc.Method(probs, score=jc.scores.aps, randomized=True),
    }
    return jc.compare(KEY, methods, labels, [0.05, 0.3], num_calibration=sizes, num_splits=num_splits)


@pytest.mark.parametrize("num_labels", [10, 1000])
def test_a_large_study_runs_in_few_blocks_and_fixed_loops(on_gpu, num_labels):
    args = spec(50_000, num_labels), spec(50_000, dtype="i4")
    on_cpu = trip_counts(lowered("cpu", partial(large_study), *args))
    on_gpu()
    on_cuda = trip_counts(lowered("cuda", partial(large_study), *args))

    assert None in on_cpu
    assert None not in on_cuda
    if num_labels == 10:  # the loop over the blocks is the longest
        assert max(filter(None, on_cpu)) == 500
        assert max(on_cuda) == 40


def test_compare_has_no_loop_that_depends_on_the_data():
    program = lowered("cuda", comparison, spec(203, FEW_LABELS + 1), spec(203, dtype="i4"))
    assert None not in trip_counts(program)


@pytest.mark.parametrize("m", [0, 1, 40, 99])
def test_a_key_gives_the_same_splits_on_an_accelerator(m):
    def splits(words):
        return jc.random_splits(jax.random.wrap_key_data(words), 99, num_calibration=m, num_splits=50)

    words = np.asarray(jax.random.key_data(KEY))
    assert_array_equal(as_on_cuda(splits, words)(words), splits(words))


@pytest.mark.thorough
@pytest.mark.parametrize("num_labels", [FEW_LABELS, FEW_LABELS + 1])
def test_the_accelerators_program_gives_the_cpus_results(rng, on_gpu, num_labels):
    def run(probs, labels):
        return jax.tree.leaves(comparison(probs, labels))

    probs, labels = classifier(rng, 203, num_labels)
    args = probs.astype("f4"), labels.astype("i4")
    expected = run(*args)
    on_gpu()
    jax.tree.map(assert_array_equal, as_on_cuda(run, *args)(*args), expected)
