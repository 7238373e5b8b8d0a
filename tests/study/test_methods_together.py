"""What must hold between the methods of one comparison or choice."""

import jax
import numpy as np
import pandas as pd
import pytest
from reference import classifier

import jaxconf as jc

PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)
FRAME = pd.DataFrame(PROBS, columns=["dog", "cat", "bird"])
CALLS = {
    "compare": lambda key, methods: jc.compare(key, methods, LABELS, 0.2, num_calibration=30, num_splits=2),
    "choose": lambda key, methods: jc.choose(key, methods, LABELS, 0.2),
}
REORDERED = {"same index in different orders": FRAME[::-1], "has the columns": FRAME[sorted(FRAME)]}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(("message", "other"), REORDERED.items(), ids=["rows", "columns"])
def test_their_outputs_are_in_one_order(key, call, message, other):
    with pytest.raises(ValueError, match=message):
        call(key, {"a": jc.Method(FRAME), "b": jc.Method(other)})


def test_a_method_that_gave_nan_is_not_the_best(key):
    def trial(key):
        size = 1.0 if jax.random.bernoulli(key) else np.nan
        return {"lucky": {"coverage": 0.9, "size": size}, "steady": {"coverage": 0.9, "size": 2.0}}

    result = jc.compare_trials(key, trial, num_trials=10, jit=False)
    bold = [
        line
        for line in result.to_latex(best="size", target=0.9).splitlines()
        if "bf" in line or "bold" in line
    ]
    assert [line.split()[0] for line in bold] == ["steady"]
