"""Thresholds that hold their coverage under every tilt in the span of some features."""

import dataclasses
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._core.draws import example_uniform
from jaxconf._core.rank import ExactAlpha, read_alpha
from jaxconf._inputs import arguments, convert, labelled, values
from jaxconf._inputs import features as covariates
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels import simplex
from jaxconf._kernels.blocks import block_size
from jaxconf._kernels.elimination import Span
from jaxconf._kernels.order import any_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.rows import map_leading
from jaxconf._methods.span import span_of

FINITE_SCORE = dataclasses.replace(
    values.FINITE, remedy="A regression cannot fit an infinite score: clip all scores at one large value."
)


@overload
def conditional_threshold(
    scores: ArrayLike,
    alpha: ArrayLike,
    *,
    features: ArrayLike,
    test_features: ArrayLike,
    key: Array | None = None,
    where: ArrayLike | None = None,
    max_steps: int | None = None,
    return_converged: Literal[False] = False,
) -> Array: ...
@overload
def conditional_threshold(
    scores: ArrayLike,
    alpha: ArrayLike,
    *,
    features: ArrayLike,
    test_features: ArrayLike,
    key: Array | None = None,
    where: ArrayLike | None = None,
    max_steps: int | None = None,
    return_converged: Literal[True],
) -> tuple[Array, Array]: ...
def conditional_threshold(
    scores: ArrayLike,
    alpha: ArrayLike,
    *,
    features: ArrayLike,
    test_features: ArrayLike,
    key: Array | None = None,
    where: ArrayLike | None = None,
    max_steps: int | None = None,
    return_converged: bool = False,
) -> Array | tuple[Array, Array]:
    """A threshold per test example that covers within overlapping groups, and under tilts by any features.

    It is the quantile regression of the scores on a constant and the features, with the test example taking
    part (Gibbs, Cherian and Candès 2025, <https://arxiv.org/abs/2305.12616>). If the examples are
    exchangeable and the features and score were fixed without them, coverage is at least `1 - alpha` with the
    examples weighted by any non-negative function in that span. So it holds over all the examples, and in
    each group that has a 0-1 column.

    A constant alone gives `quantile_threshold`, and a partition gives `group_thresholds`. The threshold is
    `+inf` for a rare or unseen group and for a far outlier. It is rounded up, so a score that ties with the
    exact threshold is covered. The solver works in float64 if x64 is on.

    In float32 it is usually within 1e-4 of its size, but may be that of an alpha which is lower by rounding.
    That shows where rows of fractional features repeat, as shares do, and a group of m such examples makes
    `(m + 1) * alpha` whole: it gets the next score up, or `+inf`. Whole-number features keep the exact rank.

    Only the span of the features matters. They may have any scale and offset, and may depend on each other,
    exactly or up to rounding, as shares that add up to one do. If rounding hides whether they do, as for the
    cubes of years in float32, that is an error. Concrete float64 and integer features are read in float64.

    Args:
        scores: `(m,)` finite calibration scores.
        alpha: Miscoverage levels in (0, 1).
        features: `(m, d)` finite features of the calibration examples, on any scale.
        test_features: `(n, d)` features of the test examples, or `(n, K, d)` if they depend on the label.
        key: Draws one U per test example, which makes the coverage exactly `1 - alpha` for scores without
            ties. These thresholds are never higher than the plain ones, and may be `-inf`.
        where: `(m,)` mask of the calibration examples that count.
        max_steps: The most simplex steps for the shared fit, and again for each test example. A solve that
            needs more gives `+inf`. The default, `200 + 50 * d`, is several times the usual need.
        return_converged: Also return a mask that is false where `+inf` only means that a solve gave up.

    Returns:
        Thresholds of shape `alpha.shape + test_features.shape[:-1]`. NaN for traced bad input, and for
        traced features whose rank cannot be told.

    >>> i = jnp.arange(12)
    >>> groups = jnp.stack([i <= 6, (4 <= i) & (i <= 9)], axis=1)
    >>> scores = [1, 4, 2, 7, 3, 9, 5, 12, 6, 15, 8, 11]
    >>> print(jc.conditional_threshold(scores, 0.3, features=groups, test_features=[[1, 0], [0, 1]]))
    [ 7. 15.]
    """
    labelled.same_rows(scores=scores, features=features, where=where)
    scores, where = arguments.masked_vector(scores, "scores", where, FINITE_SCORE)
    exact_alpha = read_alpha(alpha)
    key = convert.optional_key(key)
    covariates.matrix(features, len(scores), where)
    test = covariates.of_test_examples(test_features, features)
    steps = 200 + 50 * test.shape[-1] if max_steps is None else convert.integer(max_steps, "max_steps", 1)
    span = span_of(features, test_features, where)
    # Drawing U here lets the plain and the randomized form share one long compilation.
    draws = example_uniform(key, test.shape[:-1])
    q, converged = _conditional_threshold(scores, exact_alpha, span, test, draws, where, np.int32(steps))
    return (q, converged) if return_converged else q


@jax.jit
@on_whole_arrays
def _conditional_threshold(
    scores: Array,
    exact_alpha: ExactAlpha,
    span: Span,
    test: Array,
    draws: Array,
    where: Array | None,
    max_steps: Array,
) -> tuple[Array, Array]:
    bad = any_unmasked(~FINITE_SCORE.holds(scores), where) | ~span.rank_is_clear
    # Masked examples become zeros, which no constraint sees. The solver wants one such example at the end.
    counted = ~bad if where is None else ~bad & where
    targets = jnp.pad(jnp.where(counted, scores, 0), (0, 1)).astype(float)
    in_basis = span.test.T.reshape(*draws.shape, len(span.test))
    rows = test, in_basis, span.spanned.reshape(draws.shape), draws.astype(float)

    def at_level(level: Array) -> tuple[Array, Array]:
        program = simplex.Program.of(span, targets, level)
        fixed = lax.stop_gradient(program)
        start = simplex.fit(fixed, span.pivots, jnp.where(bad, 0, max_steps))

        @jax.jit  # so that it is traced once for the block sizes of all platforms
        def one(example: tuple[Array, ...]) -> tuple[Array, Array]:
            given, row, spanned, draw = example
            valid = ~bad & (level.sum() > 0) & covariates.FINITE.holds(given).all()
            u = draw - level.sum()
            fitted = valid & (start.status == simplex.OPTIMAL)
            end = simplex.solve(fixed, start, row, u, jnp.where(fitted & spanned, max_steps, 0))
            q = simplex.upper_value(program, end, row)
            unbounded = (end.status == simplex.INFEASIBLE) | ~spanned
            converged = fitted & (unbounded | (end.status == simplex.OPTIMAL) & jnp.isfinite(q))
            q = jnp.where(unbounded, jnp.where(u < 0, -jnp.inf, jnp.inf), q)
            return jnp.where(converged, q, jnp.where(valid, jnp.inf, jnp.nan)), converged

        return map_leading(one, rows, draws.ndim, block_size(len(targets), 2**14))

    q, converged = map_leading(at_level, _level(exact_alpha), exact_alpha.value.ndim)
    q = exact_alpha.guard(_rounded_up(q, scores.dtype))
    return q, converged & ~jnp.isnan(q)


def _level(exact_alpha: ExactAlpha) -> Array:
    """Alpha as the ranks read it, in two floats: its first digit, and the others. A bad alpha is 0."""
    digits = exact_alpha.digits.astype(float)
    scales = 65536.0 ** -np.arange(1, digits.shape[-1] + 1)
    terms = digits * jnp.broadcast_to(scales.astype(digits.dtype), digits.shape)
    return jnp.stack([terms[..., 0], terms[..., 1:].sum(axis=-1)], axis=-1)


def _rounded_up(q: Array, dtype: np.dtype) -> Array:
    near = q.astype(dtype)
    if dtype == q.dtype:
        return near
    fixed = lax.stop_gradient(near)
    return jnp.where(
        fixed.astype(q.dtype) < q, near + (jnp.nextafter(fixed, jnp.array(jnp.inf, dtype)) - fixed), near
    )
