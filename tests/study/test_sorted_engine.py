"""Studies on both sides of the number of labels at which set sizes come from a pivot."""

import jax
import numpy as np
import pytest
import reference
from numpy.testing import assert_array_equal

import jaxconf as jc
from jaxconf._study.study import FEW_LABELS

ALPHAS = [0.001, 0.3]


@pytest.mark.parametrize(
    ("num_labels", "by_class"), [(FEW_LABELS, True), (FEW_LABELS + 1, False), (FEW_LABELS + 1, True)]
)
def test_each_split_equals_numpy(rng, key, num_labels, by_class):
    p, y = reference.classifier(rng, 1101, num_labels)
    classes = np.arange(num_labels) * by_class
    # Few calibration rows leave a wide band of scores around the pivot, and many a narrow one.
    for scores, m in [(1 - p, 1000), (1 - p, 5), (np.round(1 - p, 1), 500), (1 - p, 0)]:
        sizes = {"num_calibration": m, "num_splits": 4}
        with jax.numpy_dtype_promotion("strict"):
            study = jc.coverage_study(key, scores, y, ALPHAS, class_conditional=by_class, **sizes)
        true = scores[np.arange(len(y)), y]
        for i, cal in enumerate(np.asarray(jc.random_splits(key, len(y), **sizes))):
            members = [true[cal & (classes[y] == c)] for c in classes]
            q = np.array([[reference.threshold(x, alpha) for x in members] for alpha in ALPHAS])
            sets = scores[~cal] <= q[:, None]
            assert_array_equal(np.asarray(study.threshold)[:, i], q if by_class else q[:, 0])
            assert_array_equal(
                np.asarray(study.coverage)[:, i], (true <= q[:, y])[:, ~cal].mean(1).astype("f4")
            )
            assert_array_equal(np.asarray(study.set_size)[:, i], sets.sum(2).mean(1).astype("f4"))
