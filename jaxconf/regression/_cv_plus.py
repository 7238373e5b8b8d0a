"""Intervals from models that each left some examples out."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.rank import ExactAlpha, rank_among, read_alpha
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.blocks import block_size, map_blocks, size_or_inf
from jaxconf._kernels.order import any_unmasked, count_unmasked, order_statistic
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf.regression._band import Interval, interval, upper_bound, widen

SHORT = 1024
_ABSOLUTE = values.Requirement(lambda r: r >= 0, "be absolute residuals", "Pass abs(y - held_out).")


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
        residuals: `(m,)` values of `abs(y - pred)`, each from the model that left its example out.
        test_preds: The held-out models' predictions: `(num_folds, n)` with `folds`, else `(m, n)`.
        alpha: Miscoverage levels in (0, 1).
        folds: `(m,)` integers in 0..num_folds-1, the fold that held each example out.
        minmax: Go from the lowest `mu_i(x)` less the k-th smallest `R_i` to the highest plus it. That is
            wider, and with one model for each example covers at least `1 - alpha`.
        where: `(m,)` mask of the examples that count.

    Returns:
        Intervals of shape `alpha.shape + (n,)`.

    >>> lower, upper = jc.regression.cv_plus([1.0, 2.0, 3.0], [[0.0], [10.0]], 0.25, folds=[0, 0, 1])
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    -2.0 13.0
    """
    labelled.same_rows(residuals=residuals, folds=folds, where=where)
    convert.same_unit(residuals=residuals, test_preds=test_preds)
    residuals = convert.floats(shapes.vector(residuals, "residuals"), "residuals")
    preds = convert.floats(test_preds, "test_preds")
    if preds.ndim != 2 or (folds is None and len(preds) != len(residuals)):
        raise ValueError(
            f"test_preds must have shape ({len(residuals)}, n), or (num_folds, n) with folds=, "
            f"got shape {preds.shape}."
        )
    where = arguments.where(where, residuals.shape)
    _ABSOLUTE.check(residuals, "residuals", where=where)
    values.NUMBER.check(preds, "test_preds", where=where if folds is None else values.NOT_OFFERED)
    if folds is not None:
        folds = arguments.indices(folds, "folds", residuals.shape, len(preds), where)
    kernel = _minmax if minmax else _cv_plus
    return kernel(residuals, preds, read_alpha(alpha), folds, where)


def _any_bad(residuals: Array, folds: Array | None, where: Array | None) -> Array:
    bad = ~_ABSOLUTE.holds(residuals)
    if folds is not None:
        bad |= folds < 0
    return any_unmasked(bad, where)


@jax.jit
@on_whole_arrays
def _cv_plus(
    residuals: Array, preds: Array, exact_alpha: ExactAlpha, folds: Array | None, where: Array | None
) -> Interval:
    def reaches(column: Array) -> Array:
        signed = jnp.stack([-column, column])
        if folds is not None:
            signed = jnp.take_along_axis(signed, folds[None], axis=1, mode="clip")
        return upper_bound(signed, residuals[None])

    return plus_interval(reaches, preds, residuals, exact_alpha, where, _any_bad(residuals, folds, where))


@jax.jit
@on_whole_arrays
def _minmax(
    residuals: Array, preds: Array, exact_alpha: ExactAlpha, folds: Array | None, where: Array | None
) -> Interval:
    k = rank_among(count_unmasked(residuals, where), exact_alpha)
    q = exact_alpha.guard(_row_statistic(residuals, k, where))
    q = jnp.where(_any_bad(residuals, folds, where), jnp.nan, q)[..., None]
    used = jnp.ones(len(residuals), bool) if where is None else where  # the models that left an example out
    if folds is not None:
        used = jax.ops.segment_sum(used.astype(jnp.int32), folds, len(preds)) > 0

    def highest(preds: Array) -> Array:
        preds = jnp.where(used[:, None], preds, -jnp.inf)
        return jnp.where(jnp.isnan(preds).any(axis=0), jnp.nan, preds.max(axis=0, initial=-jnp.inf))

    return widen(-highest(-preds), highest(preds), (q, q), (None, None))


def plus_interval(
    reaches: Callable[[Array], Array],
    test_preds: Array,
    residuals: Array,
    exact_alpha: ExactAlpha,
    where: Array | None,
    bad: Array,
) -> Interval:
    """The jackknife+ intervals of the columns of `test_preds`, a few at a time.

    `reaches` maps a column to the `(2, m)` values of `-mu_i(x) + R_i` and `mu_i(x) + R_i`.
    """
    k = rank_among(count_unmasked(residuals, where), exact_alpha)
    if test_preds.shape[1] == 0:
        return Interval(*jnp.zeros((2, *k.shape, 0), at_least_float32(test_preds).dtype))

    def one(column: Array) -> Array:
        return jax.vmap(lambda x: _row_statistic(x, k, where))(reaches(column))

    @jax.jit
    def search() -> Array:
        return map_blocks(jax.vmap(one), test_preds.T, block_size(2 * len(residuals) * k.size))

    # The branch also keeps XLA from computing the residuals again for each test point.
    ends = jax.lax.cond(bad, lambda: jnp.full_like(jax.eval_shape(search), jnp.nan), search)
    minus_lower, upper = jnp.moveaxis(ends, 0, -1)
    return interval(-minus_lower, exact_alpha.guard(upper))


def _row_statistic(row: Array, k: Array, where: Array | None) -> Array:
    """On short rows, halving runs about as fast as interpolating, and compiles in half the time."""
    short = size_or_inf(len(row)) <= SHORT and size_or_inf(k.size) <= 16
    return order_statistic(row, k, where, "halve" if short else "select")
