"""Intervals from models that each left some examples out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.rank import ExactAlpha, rank_among, read_alpha
from jaxconf._inputs import arguments, convert, rounding, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.blocks import block_size, map_blocks, size_or_inf
from jaxconf._kernels.order import any_unmasked, count_unmasked, order_statistic
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf.regression._band import Interval, interval, reach, widen

SHORT = 1024
_ABSOLUTE = values.Requirement(lambda r: r >= 0, "be absolute residuals", "Use absolute_score.")


def cv_plus(
    residuals: ArrayLike,
    test_preds: ArrayLike,
    alpha: ArrayLike,
    *,
    folds: ArrayLike | None = None,
    minmax: bool = False,
    where: ArrayLike | None = None,
) -> Interval:
    """Jackknife+ and CV+ intervals, which need no separate calibration set (Barber et al. 2021).

    The upper end is the k-th smallest `mu_i(x) + R_i` and the lower end the k-th largest `mu_i(x) - R_i`.
    For exchangeable examples and a fit that ignores their order, coverage is at least `1 - 2 * alpha`,
    less `sqrt(2 / m)` for CV+ with equal folds; in practice it is near `1 - alpha`. Test points are
    handled a few at a time, so CV+ builds no m-by-n array.

    Paper: <https://arxiv.org/abs/1905.02928>

    Args:
        residuals: `(m,)` values of `absolute_score`, each from the model that left its example out.
        test_preds: The held-out models' predictions: `(num_folds, n)` with `folds`, else `(m, n)`.
        alpha: Miscoverage levels in (0, 1).
        folds: `(m,)` integers in 0..num_folds-1, the fold that held each example out.
        minmax: Go from the lowest `mu_i(x)` less the k-th smallest `R_i` to the highest plus it. That is
            wider, and with one model for each example covers at least `1 - alpha`.
        where: `(m,)` mask of the examples that count.

    Returns:
        Intervals of shape `alpha.shape + (n,)`.

    >>> print(*jc.regression.cv_plus([1.0, 2.0, 3.0], [[0.0], [10.0]], 0.25, folds=[0, 0, 1]))
    [-2.] [13.]
    """
    convert.same_unit(residuals=residuals, test_preds=test_preds)
    residuals, preds = (
        convert.view(shapes.vector(residuals, "residuals"), "residuals"),
        convert.view(test_preds, "test_preds"),
    )
    if preds.ndim != 2 or (folds is None and len(preds) != len(residuals)):
        raise ValueError(
            f"test_preds must have shape ({len(residuals)}, n), or (num_folds, n) with folds=, "
            f"got shape {preds.shape}."
        )
    where = arguments.where(where, residuals.shape)
    _ABSOLUTE.check(residuals, "residuals", where=where)
    values.NUMBER.check(preds, "test_preds", where=where if folds is None else values.NOT_OFFERED)
    folds = None if folds is None else arguments.indices(folds, "folds", residuals.shape, len(preds), where)
    outward = not (rounding.is_exact(residuals) and rounding.is_exact(preds))
    return (_minmax if minmax else _cv_plus)(
        rounding.bracket(residuals)[1], *rounding.bracket(preds), read_alpha(alpha), folds, where, outward
    )


def _any_bad(residuals: Array, folds: Array | None, where: Array | None) -> Array:
    return any_unmasked(~_ABSOLUTE.holds(residuals) | (False if folds is None else folds < 0), where)


@jax.jit(static_argnames="outward")
@on_whole_arrays
def _cv_plus(
    residuals: Array,
    below: Array,
    above: Array,
    exact_alpha: ExactAlpha,
    folds: Array | None,
    where: Array | None,
    outward: bool,
) -> Interval:
    def reaches(below: Array, above: Array) -> Array:
        preds = jnp.stack([-below, above])
        return reach(
            preds if folds is None else jnp.take_along_axis(preds, folds[None], 1, mode="clip"),
            residuals[None],
            round_up=outward,
        )

    return plus_interval(
        reaches, (below, above), residuals, exact_alpha, where, _any_bad(residuals, folds, where)
    )


@jax.jit(static_argnames="outward")
@on_whole_arrays
def _minmax(
    residuals: Array,
    below: Array,
    above: Array,
    exact_alpha: ExactAlpha,
    folds: Array | None,
    where: Array | None,
    outward: bool,
) -> Interval:
    q = _row_statistic(
        at_least_float32(residuals), rank_among(count_unmasked(residuals, where), exact_alpha), where
    )
    q = jnp.where(_any_bad(residuals, folds, where), jnp.nan, exact_alpha.guard(q))[..., None]
    used = jnp.ones(len(residuals), bool) if where is None else where  # the models that left an example out
    if folds is not None:
        used = jax.ops.segment_sum(used.astype(jnp.int32), folds, len(below)) > 0

    def highest(preds: Array) -> Array:
        preds = jnp.where(used[:, None], preds, -jnp.inf)
        return jnp.where(jnp.isnan(preds).any(axis=0), jnp.nan, preds.max(axis=0, initial=-jnp.inf))

    return widen(-highest(-below), highest(above), (q, q), (None, None), outward)


def plus_interval(
    reaches: Callable[..., Array],
    test_preds: tuple[Array, ...],
    residuals: Array,
    exact_alpha: ExactAlpha,
    where: Array | None,
    bad: Array,
) -> Interval:
    """The jackknife+ intervals of the columns of the matrices `test_preds`, a few at a time.

    `reaches` maps a column of each to the `(2, m)` values of `-mu_i(x) + R_i` and `mu_i(x) + R_i`.
    """
    k, n = rank_among(count_unmasked(residuals, where), exact_alpha), test_preds[0].shape[1]
    if n == 0:
        return Interval(*jnp.zeros((2, *k.shape, 0), at_least_float32(test_preds[0]).dtype))

    def one(columns: list[Array]) -> Array:
        return jax.vmap(lambda x: _row_statistic(x, k, where))(reaches(*columns))

    @jax.jit
    def search() -> Array:
        return map_blocks(jax.vmap(one), [x.T for x in test_preds], block_size(2 * len(residuals) * k.size))

    # The branch also keeps XLA from computing the residuals again for each test point.
    ends = jax.lax.cond(bad, lambda: jnp.full_like(jax.eval_shape(search), jnp.nan), search)
    minus_lower, upper = jnp.moveaxis(ends, 0, -1)
    return interval(-minus_lower, exact_alpha.guard(upper))


def _row_statistic(row: Array, k: Array, where: Array | None) -> Array:
    """On short rows, halving runs about as fast as interpolating, and compiles in half the time."""
    short = size_or_inf(len(row)) <= SHORT and size_or_inf(k.size) <= 16
    return order_statistic(row, k, where, "halve" if short else "select")
