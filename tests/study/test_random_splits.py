"""The splits and the trials that a key gives."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import assert_rate
from scipy import stats

import jaxconf as jc


def test_every_subset_is_equally_likely_and_splits_are_independent(key):
    masks = np.asarray(jc.random_splits(key, 10, num_calibration=4, num_splits=400_000))
    subsets, ids, counts = np.unique(masks @ 2 ** np.arange(10), return_inverse=True, return_counts=True)
    assert (masks.sum(axis=1) == 4).all()
    assert len(subsets) == 210
    assert stats.chisquare(counts).pvalue > 1e-6
    assert stats.chisquare(np.bincount(210 * ids[::2] + ids[1::2], minlength=210**2)).pvalue > 1e-6


def test_rows_at_any_distance_are_chosen_independently(key):
    n, m = 2**17, 2**16
    masks = np.asarray(jc.random_splits(key, n, num_calibration=m, num_splits=40))
    assert (masks.sum(axis=1) == m).all()
    for flip in (1, 2, 3, 256, 2**15, 2**16, 2**16 + 1):
        partner = np.arange(n) ^ flip
        assert_rate((masks == masks[:, partner])[:, partner > np.arange(n)], (m - 1) / (n - 1))


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"batch_size": 10}, {"progress": True}])
def test_simulate_is_a_vmap_over_split_keys(key, options):
    def trial(key):
        return {"x": jax.random.bits(key, (2,)), "constant": 1.0}

    results = jc.simulate(key, trial, num_trials=67, **options)
    jax.tree.map(assert_array_equal, results, jax.vmap(trial)(jax.random.split(key, 67)))
