"""Bad input to `compare`: what it refuses, and what it gives when it cannot refuse."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import classifier

import jaxconf as jc
from jaxconf import Method, rules
from jaxconf.regression import Residual

N = 203
ALPHAS = [0.02, 0.3]
SPLITS = 5
RESIDUAL = Residual()
P, Y = np.full((8, 2), 0.5, "f4"), np.arange(8) % 2


REFUSALS = [
    ({}, {}, "methods is empty"),
    ([Method(P)], {}, "dictionary"),
    ({"x": P}, {}, r"'x'.*Method\(outputs\)"),
    ({"x": Method(P[:7])}, {}, r"'x'.*shape \(8, K\), got shape \(7, 2\)"),
    ({"x": Method(P[:7, 0], score=RESIDUAL)}, {}, "'x'.*a row for each example"),
    ({"x": Method(P[:, 0])}, {}, "'x'.*regression.Residual"),
    ({"x": Method(P + 1, score=jc.scores.aps, randomized=True)}, {}, "'x'.*logits"),
    ({"x": Method(P * np.nan, score=None)}, {}, "'x'.*NaN"),
    ({"x": Method(P[:, :1])}, {}, r"'x'.*labels must lie in 0..0"),
    ({"x": Method(P, randomized=True)}, {}, "'x'.*takes no key"),
    ({"x": Method(P, rule=rules.Clustered(2))}, {}, "'x'.*randomized=True"),
    ({"x": Method(P, features=Y)}, {}, "'x'.*does not look at them"),
    ({"x": Method(P, rule=rules.ByGroup(2))}, {}, "'x'.*needs features"),
    ({"x": Method(P, rule=rules.ByGroup(2), features=Y + 1)}, {}, r"'x'.*must lie in 0..1"),
    ({"x": Method(P, rule=rules.PAC(2.0))}, {}, "'x'.*delta"),
    ({"x": lambda key, calibrates, alpha: calibrates}, {}, r"'x'.*shape \(8, K\).*Got bool\[8\]"),
    ({"x": lambda key, calibrates, alpha: (P[:4, 0], P[:4, 0])}, {}, r"'x'.*ends have shape \(8,\)"),
    ({"x": lambda key, calibrates, alpha: P}, {}, "'x'.*boolean"),
    ({"x": Method(P)}, {"num_calibration": [4, 8]}, "at least 1 left to test"),
    ({"x": Method(P)}, {"num_test": 5}, r"5 left to test\) must lie in 0..3"),
    ({"x": Method(P)}, {"num_calibration": 0.5}, "Python integer"),
    ({"x": Method(P)}, {"groups": Y - 1}, "groups must lie in"),
    ({"x": Method(P)}, {"groups": P}, "groups must be boolean"),
    ({"x": Method(P)}, {"num_groups": 2}, "without groups"),
    ({"x": Method(P)}, {"metrics": {"size": jc.metrics.covered}}, "choose another"),
    ({"x": Method(P)}, {"metrics": {"mean": jc.metrics.coverage}}, "'mean'.*one value for each"),
]


@pytest.mark.parametrize(("methods", "options", "message"), REFUSALS, ids=[x[-1] for x in REFUSALS])
def test_refusals_name_the_method_and_the_cause(key, methods, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.compare(key, methods, Y, 0.1, **{"num_calibration": 4, "num_splits": 2} | options)


@pytest.mark.thorough
def test_traced_bad_input_spoils_one_method_only(rng, key):
    p, y = classifier(rng, N, 4)
    bad = np.where(np.arange(N)[:, None] == 3, np.nan, p)

    def run(other, groups):
        methods = {
            "good": Method(p),
            "bad": Method(other),
            "random": Method(other, score=jc.scores.topk, randomized=True),
        }
        return jc.compare(
            key, methods, y, ALPHAS, groups=groups, num_groups=4, num_calibration=150, num_splits=SPLITS
        )

    result = jax.jit(run)(bad, y + 1)
    expected = jc.coverage_study(
        key, 1 - p, y, ALPHAS, num_calibration=150, num_splits=SPLITS, per_class=True
    )
    assert_array_equal(result.size["good"], expected.set_size)
    assert_array_equal([result.size["bad"], result.size["random"]], 4)
    assert np.isnan(result.group_coverage["good"]).all()
