"""Differentiable stand-ins for the threshold and the sets, for conformal training (Stutz et al. 2022).

They guarantee nothing. After training, calibrate with the hard threshold on data that training never saw.
`temperature` is a positive scalar on the scale of the scores.

Paper: <https://arxiv.org/abs/2110.09192>
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.rank import ExactAlpha, rank_among, read_alpha
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.blocks import map_entries
from jaxconf._kernels.order import count_unmasked, order_statistic
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._methods.enough import fewest_examples, require_rows
from jaxconf.scores import at_labels

__all__ = ["conformal_training_loss", "quantile_threshold", "set_mask"]

_SATURATED = 1e3  # the sigmoid of this is exactly 1, and its derivative exactly 0
_MORE_ROWS = "With fewer, every set is full and the gradient is zero. Use larger batches, or a larger alpha."


def _headroom(scores: Array, q: Array, temperature: Array) -> Array:
    """`(q - scores) / temperature`, with finite derivatives where either is infinite or NaN."""
    scores, q = jnp.broadcast_arrays(scores, q)
    finite = jnp.isfinite(scores) & jnp.isfinite(q)
    gap = jnp.where(finite, q, 0) - jnp.where(finite, scores, 0)
    return jnp.where(
        finite, gap / temperature.astype(gap.dtype), jnp.where(scores > q, -_SATURATED, _SATURATED)
    )


def quantile_threshold(
    scores: ArrayLike, alpha: ArrayLike, *, temperature: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """The q that solves `sum(sigmoid((q - scores) / temperature)) = k - 1/2`, differentiated implicitly.

    It tends to `jaxconf.quantile_threshold` as the temperature falls. It guarantees no coverage.

    Args:
        scores: `(m,)` calibration scores, at least `1 / alpha - 1` of them.
        alpha: Miscoverage levels in (0, 1), whose shape the result has.
        temperature: The width of the smoothing.
        where: `(m,)` mask of the scores that count.

    >>> print(jc.smooth.quantile_threshold(jnp.arange(1.0, 11.0), 0.3, temperature=0.01).round(3))
    8.0
    """
    scores, where = arguments.masked_vector(scores, "scores", where)
    exact_alpha = read_alpha(alpha)
    temperature = arguments.scalar(temperature, "temperature", values.POSITIVE)
    require_rows(fewest_examples(exact_alpha), len(scores), where, "The number of scores", _MORE_ROWS)
    return _threshold(scores, exact_alpha, temperature, where)


@jax.jit
@on_whole_arrays
def _threshold(scores: Array, exact_alpha: ExactAlpha, temperature: Array, where: Array | None) -> Array:
    m = count_unmasked(scores, where)
    scores = at_least_float32(scores)
    if where is not None:
        scores = jnp.where(where, scores, jnp.inf)  # its sigmoid is 0, so it adds nothing to the sum
    temperature = temperature.astype(scores.dtype)
    reach = math.log(2 * len(scores) + 2)  # the root is within this many temperatures of the hard threshold

    def bisect(f: Callable[[Array], Array], start: Array) -> Array:
        def halve(z: Array, i: Array) -> tuple[Array, None]:
            return z - jnp.sign(f(z)) * reach * 0.5 ** i.astype(z.dtype), None

        return lax.scan(halve, start, jnp.arange(1, jnp.finfo(start.dtype).nmant + 6))[0]

    def one(k: Array) -> Array:
        hard = order_statistic(lax.stop_gradient(scores), k)
        headroom = _headroom(scores, hard, temperature)
        below = headroom > 0

        def surplus(z: Array) -> Array:
            # Summing each sigmoid's distance from 0 or 1 keeps the digits that k would swallow.
            soft = jnp.where(below, -jax.nn.sigmoid(-headroom - z), jax.nn.sigmoid(headroom + z))
            balance = soft.sum() + ((below.sum(dtype=jnp.int32) - k).astype(z.dtype) + 0.5)
            return jnp.where(jnp.isfinite(hard), balance, z)

        z = lax.custom_root(
            surplus, jnp.zeros_like(headroom).sum(), bisect, lambda g, y: y / g(jnp.ones_like(y))
        )
        return hard + temperature * z

    k = rank_among(m, exact_alpha)  # past m for too few scores, and for a bad alpha
    return jnp.where(k <= m, map_entries(one, k), jnp.nan)


def set_mask(test_scores: ArrayLike, q: ArrayLike, *, temperature: ArrayLike) -> Array:
    """Soft membership `sigmoid((q - test_scores) / temperature)`, with `q` shaped as for `jaxconf.set_mask`.

    A NaN score or threshold gives 1. Soft sets guarantee no coverage.

    >>> print(jc.smooth.set_mask([0.5, jnp.inf], 0.5, temperature=0.1))
    [0.5 0. ]
    """
    labelled.same_order(test_scores=test_scores, q=q)
    test_scores = convert.floats(test_scores, "test_scores")
    q = convert.floats(q, "q")
    shapes.threshold(q, "q", test_scores, "test_scores")
    return _set_mask(test_scores, q, arguments.scalar(temperature, "temperature", values.POSITIVE))


@jax.jit
def _set_mask(scores: Array, q: Array, temperature: Array) -> Array:
    return jnp.where(
        ~jnp.isnan(temperature),
        jax.nn.sigmoid(_headroom(at_least_float32(scores), at_least_float32(q), temperature)),
        1,
    )


def conformal_training_loss(
    scores: ArrayLike,
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    temperature: ArrayLike,
    target_size: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """The mean of `max(soft set size - target_size, 0)` on a batch, alone or beside a classification loss.

    This is the size term of Stutz et al. (2022) alone: they take the logarithm of it plus a coverage loss.
    The first half of the batch calibrates a smooth threshold and the second half gets soft sets, so shuffle
    the batches. Training guarantees no coverage: calibrate afterwards on data that it never saw.

    Args:
        scores: `(n, K)` scores of one batch, such as `scores.nll(logits)`, with n at least `2 / alpha - 2`.
        labels: `(n,)` integers in 0..K-1.
        alpha: Miscoverage levels in (0, 1), whose shape the result has.
        temperature: The width of the smoothing, of both the threshold and the sets.
        target_size: The set size, a non-negative scalar, that costs nothing.
        where: `(n,)` mask of the examples that count, such as those that are not padding.

    >>> scores = jnp.tile(jnp.array([0.0, 0.0, 9.0]), (4, 1))
    >>> print(jc.smooth.conformal_training_loss(scores, [0, 1, 0, 1], 0.5, temperature=0.1).round(3))
    0.5
    """
    labelled.same_order(scores=scores, labels=labels, where=where)
    scores = convert.floats(scores, "scores")
    if scores.ndim != 2:
        raise ValueError(
            f"scores must have shape (n, K), got shape {scores.shape}. For examples on several axes, flatten "
            f"them with reshape(-1, K). {arguments.BINARY_REMEDY}, and score that."
        )
    where = arguments.where(where, scores.shape[:1])
    values.NUMBER.check(scores, "scores", where=where)
    true_scores = at_labels(scores, labels, where=where)
    exact_alpha = read_alpha(alpha)
    temperature = arguments.scalar(temperature, "temperature", values.POSITIVE)
    target_size = arguments.scalar(target_size, "target_size", values.NON_NEGATIVE)
    require_rows(2 * fewest_examples(exact_alpha), len(scores), where, "The number of rows", _MORE_ROWS)
    return _loss(scores, true_scores, exact_alpha, temperature, target_size, where)


@jax.jit
@on_whole_arrays
def _loss(
    scores: Array,
    true_scores: Array,
    exact_alpha: ExactAlpha,
    temperature: Array,
    target_size: Array,
    where: Array | None,
) -> Array:
    scores = values.filled(scores, where, 0)
    if where is None:
        half = len(scores) // 2
        q = _threshold(true_scores[:half], exact_alpha, temperature, None)
        test_scores = scores[half:]
        tested = None
    else:
        first_half = where.cumsum(dtype=jnp.int32) <= count_unmasked(scores, where) // 2
        q = _threshold(true_scores, exact_alpha, temperature, where & first_half)
        test_scores = scores
        tested = jnp.broadcast_to(where & ~first_half, (*q.shape, len(where)))
    size = _set_mask(test_scores, q[..., None, None], temperature).sum(axis=-1)
    loss = jnp.maximum(size - target_size.astype(size.dtype), 0).mean(axis=-1, where=tested)
    return jnp.where(jnp.isnan(q) | jnp.isnan(scores).any(), jnp.nan, loss)
