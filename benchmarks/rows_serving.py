"""What a calibration's checks of itself add to a compiled step."""

from functools import partial

import jax
import numpy as np
import sweep
from case import Case
from numpy.testing import assert_array_equal

import jaxconf as jc


@jax.jit
def checked(calibration, outputs):
    return calibration.predict(outputs)


@jax.jit
def unchecked(calibration, outputs):
    return calibration._recipe.predict(calibration._state, (), outputs, None, None)


def jitted_predict(scale, score):
    _, probs, labels = sweep.simulated_pool(int(10_000 * scale), 10)
    outputs = jax.device_put(np.log(probs) if score is jc.scores.nll else probs)
    calibration = jc.calibrate(outputs, labels, 0.1, score=score)
    baseline = partial(unchecked, calibration, outputs)
    return Case(
        f"Jitted `predict` with `{score.__name__}`, {len(labels):,} x 10; against no checks",
        partial(checked, calibration, outputs),
        lambda sets: assert_array_equal(sets, baseline()),
        baseline,
    )


CASES = {
    "checks-lac": partial(jitted_predict, score=jc.scores.lac),
    "checks-nll": partial(jitted_predict, score=jc.scores.nll),
}
