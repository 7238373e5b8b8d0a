"""Full conformal prediction for ridge regression, without refitting.

Write a candidate target as `pred + (1 + h) z`, where h is the test row's leverage. Refitted with it, the test
row has the residual z and row i has `e_i - g_i z`, where g_i is their cross leverage. Each formula is for the
upper end; the lower end is the upper end for the negated targets.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.scipy.linalg import solve_triangular

from jaxconf._core.rank import ExactAlpha, rank_among, read_alpha
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs import features as covariates
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.blocks import block_size, int_sum, map_blocks, map_entries, size_or_inf
from jaxconf._kernels.order import any_unmasked, count_unmasked, order_statistic
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_at_most, count_below
from jaxconf.regression._band import Interval, interval

_ONE_PENALTY = values.Requirement(
    values.POSITIVE.holds,
    values.POSITIVE.wanted,
    "To leave a column unpenalized, pass one penalty per column, with 0 for that one.",
)
_RESOLUTION = 32  # QR cannot tell columns apart that differ by fewer units in the last place than this


def ridge_interval(
    x: ArrayLike,
    y: ArrayLike,
    test_x: ArrayLike,
    alpha: ArrayLike,
    *,
    penalty: ArrayLike,
    two_tailed: bool = False,
    where: ArrayLike | None = None,
) -> Interval:
    """The full conformal interval of ridge regression (Nouretdinov, Melluish and Vovk 2001).

    Coverage is at least `1 - alpha` if the examples are exchangeable and the features and the penalty were
    fixed without them. The features may be the last hidden layer of a frozen network. Far from the data the
    set can have holes, which the interval spans, or be the whole line. It costs one fit, and `O(m d)` per
    test example.

    The ends move outward by a generous estimate of their rounding, so that tied targets stay covered. In
    float32 that is about a millionth of the targets' size: subtract a fixed offset from timestamps. With
    fewer examples than features and a tiny penalty, repeated examples or a far larger penalty on some columns
    make that estimate large; enable x64 there. It is an estimate, and no proof.

    Args:
        x: `(m, d)` features. For an intercept, add a column of ones; do not center with these rows.
        y: `(m,)` targets.
        test_x: `(n, d)` features.
        alpha: Miscoverage levels in (0, 1).
        penalty: The positive weight of the squared coefficients against the sum of squared residuals, or
            `(d,)` weights, of which some may be 0. In float32 each is at least 1.5e-11 of its column's sum of
            squares, so that columns may be collinear.
        two_tailed: Whether to score signed residuals and miss at most `alpha / 2` on each side (Burnaev and
            Vovk 2014), instead of absolute ones; static under `jit`.
        where: `(m,)` mask of the examples that count.

    Returns:
        Intervals of shape `alpha.shape + (n,)`. The whole line for traced bad input.

    >>> x = jnp.stack([jnp.ones(9), jnp.arange(-4.0, 5.0)], axis=1)
    >>> lower, upper = jc.full.ridge_interval(x, [-3, -4, -1, 0, 0, 3, 1, 4, 6], [[1, 2]], 0.2, penalty=1.0)
    >>> print(f"{lower[0]:.3f} {upper[0]:.3f}")
    1.047 4.320
    """
    labelled.same_rows(x=x, y=y, where=where)
    labelled.one_per_column(penalty, "penalty", x, "x")
    covariates.same_columns(labelled.column_names(x), labelled.column_names(test_x))
    x, test_x = covariates.rows(x, "x", where), covariates.rows(test_x, "test_x")
    y, where = convert.floats(shapes.vector(y, "y"), "y"), arguments.where(where, x.shape[:1])
    if y.shape != x.shape[:1]:
        raise ValueError(f"x and y must have one row per example, got shapes {x.shape} and {y.shape}.")
    if test_x.shape[1] != x.shape[1]:
        raise ValueError(
            f"test_x must have the {x.shape[1]} columns of x, got shape {test_x.shape}. Build both in the "
            "same way, and write test_x[None] for one example."
        )
    values.FINITE.check(y, "y", where=where)
    penalty = convert.floats(penalty, "penalty")
    if penalty.shape not in ((), x.shape[1:]):
        raise ValueError(f"penalty must be a scalar or have shape {x.shape[1:]}, got shape {penalty.shape}.")
    penalty = (values.NON_NEGATIVE if penalty.ndim else _ONE_PENALTY).require(penalty, "penalty")
    return _ridge_interval(x, y, test_x, read_alpha(alpha), penalty, where, two_tailed)


class _Ridge(NamedTuple):
    coefficients: Array
    whiten: Array  # its product with its own transpose is the inverse of X'X + penalty
    rows: Array  # X @ whiten
    residuals: Array
    unfitted: Array  # at most this share of a change in the targets reaches the residuals

    @classmethod
    def fit(cls, x: Array, y: Array, penalty: Array, where: Array | None) -> "_Ridge":
        """By QR, because X'X squares the condition number. Each repeat mends the rounding of the last.

        With fewer rows than features the residuals are as small as the penalty and the leverages as large as
        its reciprocal, so both need all their digits. `where` is None if the rows are sure to be enough.
        """
        info, d = jnp.finfo(x.dtype), x.shape[1]
        least = (_RESOLUTION * float(info.eps)) ** 2 * (x * x).sum(axis=0) + float(info.tiny) ** 0.5
        roots = jnp.sqrt(jnp.maximum(penalty.astype(x.dtype), lax.stop_gradient(least)))
        stacked, targets = jnp.concatenate([x, jnp.diag(roots)]), jnp.pad(y, (0, d))
        eye = jnp.eye(d, dtype=x.dtype)
        axes, turned = (eye, stacked) if where is None else _along_the_rows(stacked, where)
        rows, whiten = turned, eye
        for _ in range(2):
            whiten = whiten @ _inverse_factor(rows)
            rows = turned @ whiten
        whiten, coefficients = axes @ whiten, jnp.zeros(d, x.dtype)
        for _ in range(3):
            coefficients += whiten @ ((targets - stacked @ coefficients) @ rows)
        residuals, unfitted = targets - stacked @ coefficients, jnp.ones((), x.dtype)
        if where is not None:
            count = int_sum(where)
            for _ in range(2):
                residuals -= jnp.where(count < d, rows @ (residuals @ rows), 0)
            # A bound on the trace of 1 - H that involves no subtraction.
            trace = jnp.where(jnp.arange(d, dtype=jnp.int32) < count, (rows[-d:] ** 2).sum(axis=0), 0).sum()
            unfitted = jnp.where(count < d, trace, 1)
        return cls(coefficients, whiten, rows[:-d], residuals[:-d], unfitted)


def _along_the_rows(stacked: Array, where: Array) -> tuple[Array, Array]:
    """Axes of which the first span the examples, and `stacked` in them. With d or more examples, its own.

    On the other axes the examples are exactly zero. Rounding left there would be divided by the penalty.
    """
    d, count, fixed = stacked.shape[1], int_sum(where), lax.stop_gradient(stacked)
    counted = jnp.pad(where, (0, d))
    norms = jnp.linalg.norm(fixed, axis=0)
    first = fixed[lax.top_k(counted.astype(jnp.float32), d)[1]] / norms[None]
    rotation = _unbatched(lambda rows: jnp.linalg.qr(rows.T)[0], first)
    axes = jnp.where(count < d, rotation / norms[:, None], jnp.eye(d, dtype=stacked.dtype))
    turned, beyond = stacked @ axes, counted[:, None] & (jnp.arange(d, dtype=jnp.int32) >= count)[None]
    return axes, jnp.where(beyond, turned - lax.stop_gradient(turned), turned)


def _unbatched(lapack: Callable[[Array], Array], x: Array) -> Array:
    """Under `vmap` on a CPU, a loop. Two batched LAPACK calls can wait for each other's threads for ever."""
    return lax.platform_dependent(x, cpu=sequential_vmap(lapack), default=lapack)


@jax.custom_jvp
def _inverse_factor(rows: Array) -> Array:
    """The inverse of R, where `rows = Q R`."""
    d = rows.shape[1]
    return _unbatched(lambda a: solve_triangular(jnp.linalg.qr(a, mode="r"), jnp.eye(d, dtype=a.dtype)), rows)


@_inverse_factor.defjvp
def _inverse_factor_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse_factor(*primals)
    change = (primals[0] @ inverse).T @ (tangents[0] @ inverse)
    return inverse, -inverse @ (jnp.triu(change) + jnp.triu(change.T, 1))


@jax.jit(static_argnames="two_tailed")
@on_whole_arrays
@jax.default_matmul_precision("highest")
def _ridge_interval(
    x: Array,
    y: Array,
    test_x: Array,
    exact_alpha: ExactAlpha,
    penalty: Array,
    where: Array | None,
    two_tailed: bool,
) -> Interval:
    (m, d), dtype = x.shape, max(x.dtype, y.dtype, test_x.dtype, key=lambda t: t.itemsize)
    # The relative error of a sum of d products whose factors were rounded on the way in.
    error = (1 + math.sqrt(d) / 2) * max(float(jnp.finfo(a.dtype).eps) for a in (x, test_x))
    bad = any_unmasked(~(values.FINITE.holds(x).all(axis=1) & values.FINITE.holds(y)), where)
    count = count_unmasked(y, where)
    k = rank_among(count, exact_alpha)
    if two_tailed:  # floor(n * alpha / 2) is floor(n * alpha) // 2
        k = count + 1 - (count + 1 - k) // 2
    may_be_wide = where is not None or size_or_inf(m) < d
    where = jnp.ones(m, bool) if where is None else where
    x, y = jnp.where(where[:, None], x, 0).astype(dtype), jnp.where(where, y, 0).astype(dtype)

    ridge = _Ridge.fit(x, y, penalty, where if may_be_wide else None)
    e, blur = ridge.residuals, error * (jnp.abs(x) @ jnp.abs(ridge.coefficients) + jnp.abs(y))
    blur = jnp.minimum(blur, ridge.unfitted * blur.max(initial=0))
    pull = lax.stop_gradient(jnp.sqrt((e * e) @ (x * x)))  # on the fit, by relative errors in each column

    def one(row: Array) -> Array:
        v = row @ ridge.whiten
        pred, g, h = row @ ridge.coefficients, ridge.rows @ v, v @ v
        pred_blur = jnp.abs(row) @ jnp.abs(ridge.coefficients) + jnp.abs(ridge.whiten @ v) @ pull
        leverage_blur = 1 + h + 2 * (jnp.abs(row) @ jnp.abs(ridge.whiten)) @ jnp.abs(v)

        def upper_end(sign: Array) -> Array:
            # Row i scores at least as high as the test row while z (1 + g) <= e, or, for absolute residuals,
            # z (1 - g) <= -e. A signed row with g <= -1 is taken to do so everywhere.
            start, stop = _fails(1 + g, blur + sign * e)
            if two_tailed:
                z = order_statistic(jnp.where(where & (g > -1), start, jnp.inf), k)
            else:
                other = _fails(1 - g, blur - sign * e)
                start, stop = jnp.maximum(start, other[0]), jnp.minimum(stop, other[1])
                z = map_entries(lambda k: _last_kept(jnp.where(where, start, jnp.inf), stop, k), k)
            finite = jnp.where(jnp.isinf(z), 0, z)
            margin = error * (pred_blur + jnp.abs(finite) * leverage_blur)
            end = sign * pred + (1 + h) * finite + lax.stop_gradient(margin) + float(jnp.finfo(dtype).tiny)
            return jnp.where(jnp.isinf(z), jnp.inf, end)

        ends = jax.vmap(upper_end)(jnp.array([-1, 1], dtype))
        return jnp.where(jnp.isfinite(pred + h), ends, jnp.nan)

    ends = map_blocks(jax.vmap(one), test_x.astype(dtype), block_size(2 * m * k.size))
    minus_lower, upper = jnp.moveaxis(ends, 0, -1)
    return interval(-minus_lower, jnp.where(bad, jnp.nan, exact_alpha.guard(upper)))


def _fails(slope: Array, bound: Array) -> tuple[Array, Array]:
    """The ends of the open stretch of z on which `slope * z <= bound` is false."""
    root = bound / jnp.where(slope == 0, 1, slope)
    never = (slope == 0) & (bound >= 0)
    start = jnp.where(slope > 0, root, jnp.where(never, jnp.inf, -jnp.inf))
    return start, jnp.where(slope < 0, root, jnp.inf)


@jax.custom_jvp
def _last_kept(start: Array, stop: Array, k: Array) -> Array:
    """The largest z that lies in fewer than k of the stretches `(start, stop)`."""
    return lax.platform_dependent(start, stop, k, cpu=_last_kept_by_steps, default=_last_kept_by_sorting)


def _last_kept_by_sorting(start: Array, stop: Array, k: Array) -> Array:
    """The answer is infinity or some stretch's start, so this counts the stretches around each of those.

    It has no loop, at each trip of which an accelerator would wait for its host.
    """
    is_empty = start >= stop
    opens = jnp.sort(jnp.where(is_empty, jnp.inf, start))
    closes = jnp.sort(jnp.where(is_empty | (stop == jnp.inf), jnp.nan, stop))  # NaN is never counted
    candidates = jnp.append(start, jnp.full(1, jnp.inf, start.dtype))
    around = count_below(opens, candidates) - count_at_most(closes, candidates)
    return jnp.where(around < k, candidates, -jnp.inf).max()


def _last_kept_by_steps(start: Array, stop: Array, k: Array) -> Array:
    """This steps down from infinity.

    From a z that lies in k or more, none is kept down to the k-th smallest of their starts. One such step
    from infinity is enough unless some stretch is bounded.
    """

    def inside(z: Array) -> Array:
        return (start < z) & ((z < stop) | (stop == jnp.inf))

    def step(z: Array) -> Array:
        return order_statistic(start, k, inside(z))

    return lax.while_loop(lambda z: int_sum(inside(z)) >= k, step, jnp.inf + jnp.zeros_like(start, shape=()))


@_last_kept.defjvp
def _last_kept_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    z = _last_kept(*primals)
    chosen = primals[0] == z
    return z, jnp.where(chosen, tangents[0], 0).sum() / jnp.maximum(int_sum(chosen), 1).astype(z.dtype)
