"""A bound that is computed from a residual holds every real target that ties with that residual."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxconf as jc
from jaxconf import predictive
from jaxconf import regression as R

N = 40_000


def inside(interval, y):
    lower, upper = np.asarray(interval, float)
    return (lower <= y) & (y <= upper)


@pytest.fixture(scope="module")
def rows():
    """Float64 predictions, targets and scales: decimal, equal, near powers of two, and of every size."""
    rng = np.random.default_rng(0)
    shape = 2, N // 4
    signs = rng.choice([-1, 1], shape)
    decimal = np.round(3 * rng.normal(size=shape), 1)
    near_a_power = signs * 2.0 ** rng.integers(-2, 3, shape) * (1 + 2e-7 * rng.uniform(-1, 1, shape))
    any_size = signs * 10 ** rng.uniform(-42, 30, shape)
    close = any_size[0] * (1 + signs * 10 ** rng.uniform(-18, 0, shape))
    pred, y = np.concatenate([decimal, near_a_power, any_size, close], axis=1)
    return pred, y, 10 ** rng.uniform(-3, 3, N)


# Where the caller's subtraction rounds: its result alone, or some of its operands too.
ARITHMETIC = {
    "numpy": lambda pred, y: (pred, y),
    "float32 predictions": lambda pred, y: (np.float32(pred), y),
    "float32": lambda pred, y: (np.float32(pred), np.float32(y)),
    "jax": lambda pred, y: (jnp.asarray(pred), jnp.asarray(y)),
}


@pytest.mark.parametrize("arithmetic", ARITHMETIC.values(), ids=ARITHMETIC)
def test_an_interval_at_a_plain_residual_holds_its_target(rows, arithmetic, x64):
    real_pred, real_y, scale = rows
    pred, y = arithmetic(real_pred, real_y)
    scale = scale.astype(pred.dtype)
    lower, upper = pred + 0.25, pred + 0.5

    def intervals(pred, lower, upper, scale, absolute, scaled, band, below, above):
        return [
            R.absolute_interval(pred, absolute),
            R.absolute_interval(pred, scaled, scale=scale),
            R.cqr_interval(lower, upper, band),
            R.asymmetric_interval(pred, pred, below, above, lower_scale=scale, upper_scale=scale),
            R.Residual().interval(pred, absolute),
            R.CQR().interval((lower, upper), band),
        ]

    scores = abs(y - pred), abs(y - pred) / scale, np.maximum(lower - y, y - upper)
    given = pred, lower, upper, scale, *scores, (pred - y) / scale, (y - pred) / scale
    eager = intervals(*given)
    assert inside(np.stack(eager, axis=1), real_y).all()
    assert_array_equal(jax.jit(intervals)(*given), eager)


def test_the_plain_sum_does_not(rows):
    pred, y = np.float32(rows[:2])
    assert inside((pred - abs(y - pred), pred + abs(y - pred)), rows[1]).mean() < 0.7


def test_an_end_moves_by_a_few_units_in_the_last_place(rows, x64):
    pred, q, scale = np.asarray(jnp.asarray(rows))
    eps, tiny = np.finfo(pred.dtype).eps, np.finfo(pred.dtype).tiny
    for margin, options, roundings in [(q, {}, 1.5), (q * scale, {"scale": scale}, 4.5)]:
        plain = pred + margin
        moved = R.absolute_interval(pred, q, **options).upper - plain
        allowed = 3 * np.spacing(np.maximum(abs(pred), abs(plain) * (1 + 8 * eps))) + roundings * eps * abs(
            margin
        )
        assert (moved <= allowed + 5 * tiny * (1 + scale)).all()


def test_thresholds_of_float32_residuals_hold_with_x64_on(rows):
    pred, y, scale = rows
    pred = np.float32(pred)
    q = np.asarray(abs(jnp.asarray(y) - pred) / scale)
    with jax.enable_x64(True):
        assert inside(R.absolute_interval(pred, q, scale=scale), y).all()


@pytest.mark.parametrize("share", [0.6, 0])
def test_cv_plus_with_a_median_model_covers_tied_decimals(share):
    def median(x, y, new_x):
        return jnp.full(len(new_x), jnp.median(y))

    y = np.where(np.arange(50) % 5 < 5 * share, 0.1, 0.7)
    held_out, test_preds, folds = jc.cross_fit(median, np.ones((50, 1)), y, np.ones((50, 1)), num_folds=5)
    for minmax in (False, True):
        interval = R.cv_plus(abs(y - held_out), test_preds, 0.1, folds=folds, minmax=minmax)
        assert inside(interval, y).all()
        assert np.allclose(interval.upper - interval.lower, 1.2 if share else 0, atol=1e-6)


def test_methods_that_select_a_residual_hold_a_target_that_all_examples_share(rows, x64):
    in_bag = np.arange(18).reshape(2, 9) % 2 == 0

    def intervals(pred, y):
        preds, residuals = jnp.full((9, 1), pred), jnp.full(9, y - pred)
        members = jnp.full((2, 9), pred)
        union = R.Samples().region(preds[:1], abs(y - pred))
        return jnp.stack(
            [
                jnp.stack(R.cv_plus(abs(residuals), preds, 0.2)),
                jnp.stack(R.cv_plus(abs(residuals), preds, 0.2, minmax=True)),
                jnp.stack(
                    R.jackknife_after_bootstrap(members, jnp.full(9, y), preds[:2], 0.2, in_bag=in_bag)
                ),
                jnp.stack(predictive.quantiles(residuals, preds[0], 0.5)),
                jnp.stack([union.lower[0], union.upper[0]]),
            ]
        )[..., 0]

    pred, y = rows[0][::10], rows[1][::10]
    assert inside(jax.jit(jax.vmap(intervals))(pred, y).T, y).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_cv_plus_allows_for_the_rounding_of_16_bit_residuals(rows, dtype):
    pred, y = jnp.asarray(rows[0][:1000], dtype), rows[1][:1000]
    residuals = abs(jnp.asarray(y, dtype) - pred)
    interval = jax.vmap(lambda r, pred: R.cv_plus(r[None], pred[None, None], 0.5))(residuals, pred)
    assert inside(np.asarray(interval)[..., 0], y).all()
