"""16-bit outputs have the same values inside the model's `jit` as outside it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxconf as jc


def confident(rng, n):
    """Logits whose softmax rounds to 1 in 16 bits at the top label, which is right 96% of the time."""
    top = rng.integers(0, 4, n)
    logits = np.float32(11 * np.eye(4)[top] + 0.3 * rng.normal(size=(n, 4)))
    return logits, np.where(rng.random(n) < 0.96, top, (top + 1) % 4)


MODELS = {
    "bfloat16 cast": lambda z: jax.nn.softmax(z).astype(jnp.bfloat16),
    "bfloat16 softmax": lambda z: jax.nn.softmax(z.astype(jnp.bfloat16)),
    "float16 cast": lambda z: jax.nn.softmax(z).astype(jnp.float16),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_confident_model_keeps_its_sets_under_one_jit(rng, model):
    logits, labels = confident(rng, 20_000)
    calibration = jc.calibrate(model(logits), labels, 0.1)
    expected = logits == logits.max(axis=1, keepdims=True)
    assert_array_equal(calibration.predict(model(logits)), expected)
    assert_array_equal(jax.jit(lambda z: calibration.predict(model(z)))(logits), expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_array_functions_see_the_rounded_values(rng, dtype):
    # Many of these are denormal in float16.
    x = np.float32(10 ** rng.uniform(-7, 0, (4000, 2)))

    def run(x):
        narrow = (x / 3).astype(dtype)
        cal = narrow[:, 0]
        return jc.scores.lac(narrow), jc.pvalues(cal, cal), jc.quantile_threshold(cal, 0.9).astype("f4")

    for jitted, eager in zip(jax.jit(run)(x), run(jnp.asarray(x)), strict=True):
        assert_array_equal(jitted, eager)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_gradients_pass_through_the_rounding(dtype):
    gradient = jax.grad(lambda p: 2.0**-20 * jc.scores.lac(p.astype(dtype))[0])(np.float32([0.3, 0.7]))
    assert_allclose(gradient, [-(2.0**-20), 0])
