"""Filtering the claims of a generated answer, so that those which are kept are right."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32, ratio
from jaxconf._kernels.blocks import block_size, map_blocks, reduce_together
from jaxconf._kernels.counting import from_key, to_key
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf.risk._column_sort import falling_columns

_CACHED = 2**13  # claims that are sorted together
_FEW_WRONG = 4  # up to this max_wrong, a pass for each is faster than a sort

_WRONG = replace(
    values.BINARY,
    remedy="Mark each wrong claim with True or 1, and leave out padding and unmarked claims with where=.",
)
_PRECISION = values.Requirement(
    lambda share: (share >= 0) & (share <= 1),
    "lie in [0, 1]",
    "It is a share: 0.8 asks for 80% right claims.",
)


def claim_scores(
    confidence: ArrayLike,
    wrong: ArrayLike,
    *,
    max_wrong: int = 0,
    min_precision: ArrayLike | None = None,
    lowest: ArrayLike = -math.inf,
    where: ArrayLike | None = None,
) -> Array:
    """Each answer's score: its largest confidence t at which the claims of confidence at least t fail.

    Claims fail if more than `max_wrong` of them are wrong, or else if the share of right ones is below
    `min_precision`. Take any threshold q of all m scores, and pass it to `keep_claims`. For exchangeable
    answers and `q = quantile_threshold(scores, alpha)`, the claims that a new answer keeps do not fail, with
    probability at least `1 - alpha`. The claims of one answer may depend on each other in any way.

    Args:
        confidence: `(m, C)` numbers, one for each claim of each answer. A larger one is more confident.
        wrong: `(m, C)` booleans: whether each claim is wrong.
        max_wrong: How many wrong claims an answer may keep; static under `jit`.
        min_precision: In its place, the least share of the kept claims that must be right.
        lowest: The score of an answer that never fails, and a floor for the others. `conditional_threshold`
            needs a finite one, such as a number just below every confidence.
        where: `(m, C)` mask of the claims that exist. The others may hold anything.

    Returns:
        `(m,)` scores. That of an answer with traced bad input is NaN.

    References:
        Mohri and Hashimoto (2024),
        [Language Models with Conformal Factuality Guarantees](https://arxiv.org/abs/2402.10978).
        Cherian, Gibbs and Candès (2024),
        [Large language model validity via enhanced conformal prediction methods](https://arxiv.org/abs/2406.09714).

    >>> confidence, wrong = [[0.75, 0.5, 0.25], [1.0, 0.5, 0.0]], [[0, 1, 1], [0, 0, 0]]
    >>> print(jc.risk.claim_scores(confidence, wrong))
    [ 0.5 -inf]
    """
    labelled.same_order(confidence=confidence, wrong=wrong, where=where)
    confidence = convert.floats(confidence, "confidence")
    where = _claims_that_exist(confidence, where)
    wrong = convert.array(wrong, "wrong")
    shapes.same(confidence=confidence, wrong=wrong)
    values.NUMBER.check(confidence, "confidence", where=where)
    if wrong.dtype != bool:
        _WRONG.check(wrong, "wrong", where=where)

    max_wrong = convert.integer(max_wrong, "max_wrong", 0)
    if min_precision is not None:
        if max_wrong > 0:
            raise ValueError(
                "Pass max_wrong or min_precision, not both. To ask for both, take the jnp.maximum of the "
                "scores of two calls."
            )
        min_precision = arguments.scalar(min_precision, "min_precision", _PRECISION)
    return _claim_scores(
        confidence, wrong, where, max_wrong, min_precision, arguments.scalar(lowest, "lowest")
    )


def _claims_that_exist(confidence: Array, where: ArrayLike | None) -> Array | None:
    """The mask of a table of claims, whose shape this checks too."""
    if confidence.ndim != 2:
        raise ValueError(
            f"confidence must have shape (n, C), the claims of each answer, got shape {confidence.shape}. "
            "Write confidence[None] for one answer, and use jax.vmap for a batch of experiments."
        )
    if where is not None and shapes.of(where, "where") != confidence.shape:
        raise ValueError(
            f"where must have shape {confidence.shape}, one entry per claim, got shape "
            f"{shapes.of(where, 'where')}. To leave out whole answers, pass their mask to the threshold."
        )
    return arguments.where(where, confidence.shape)


@jax.jit(static_argnames="max_wrong")
@on_whole_arrays
def _claim_scores(
    confidence: Array,
    wrong: Array,
    where: Array | None,
    max_wrong: int,
    min_precision: Array | None,
    lowest: Array,
) -> Array:
    def of_block(block: tuple[Array, Array, Array | None]) -> Array:
        return _largest_failing(*block, max_wrong, min_precision)

    min_precision = lax.stop_gradient(min_precision)
    answers = lax.stop_gradient(confidence), wrong, where
    scores = map_blocks(of_block, answers, block_size(confidence.shape[1], _CACHED))
    scores = _as_confidence(scores, confidence, where)
    scores = jnp.maximum(scores, lowest.astype(scores.dtype))
    if min_precision is None:
        return scores
    return jnp.where(jnp.isnan(min_precision), jnp.nan, scores)


def _largest_failing(
    confidence: Array, wrong: Array, where: Array | None, max_wrong: int, min_precision: Array | None
) -> Array:
    """The scores before their floor. The work is done on integer keys, which XLA compares much faster."""
    num_claims = confidence.shape[1]
    never_kept = to_key(jnp.array(-jnp.inf, confidence.dtype))
    keys = to_key(confidence)
    bad = jnp.isnan(confidence)
    if wrong.dtype != bool:
        bad |= ~_WRONG.holds(wrong)
    if where is not None:
        keys = jnp.where(where, keys, never_kept)
        bad &= where
    wrong_keys = jnp.where(wrong.astype(bool), keys, never_kept)

    # One pass finds both the most confident wrong claim and the bad input.
    failing, num_bad = reduce_together(
        (lax.max, jnp.iinfo(keys.dtype).min, wrong_keys), (lax.add, 0, bad.astype(jnp.int32))
    )
    if max_wrong >= num_claims:
        failing = jnp.full_like(failing, never_kept)
    elif min_precision is not None:
        failing = _largest_imprecise(keys, wrong_keys, min_precision, never_kept)
    elif max_wrong > _FEW_WRONG:
        failing = falling_columns(wrong_keys.T)[max_wrong]
    else:
        for _ in range(max_wrong):
            failing = _step_down(failing, wrong_keys, max_wrong, never_kept)
    return jnp.where(num_bad > 0, jnp.nan, from_key(failing, confidence.dtype))


def _step_down(level: Array, wrong_keys: Array, max_wrong: int, never_kept: Array) -> Array:
    """The next lower confidence of a wrong claim, for each answer that does not yet fail at its `level`."""
    kept = wrong_keys >= level[:, None]
    lower, num_wrong = reduce_together(
        (lax.max, jnp.iinfo(level.dtype).min, jnp.where(kept, never_kept, wrong_keys)),
        (lax.add, 0, kept.astype(jnp.int32)),
    )
    return jnp.where(num_wrong > max_wrong, level, lower)


def _largest_imprecise(keys: Array, wrong_keys: Array, min_precision: Array, never_kept: Array) -> Array:
    """The j most confident claims, of which a may be wrong, fail if they include wrong claim a + 1."""
    num_claims = keys.shape[1]
    falling = falling_columns(keys.T)
    allowed = _most_wrong(num_claims, min_precision)
    one_too_many = falling_columns(wrong_keys.T).at[allowed].get(mode="clip")
    fails = (one_too_many >= falling) & (allowed < num_claims)[:, None]
    # Claims of equal confidence are kept together, so only the last of them is judged.
    following = jnp.concatenate([falling[1:], jnp.full_like(falling[:1], never_kept)])
    return jnp.where(fails & (falling > following), falling, never_kept).max(axis=0)


def _most_wrong(num_claims: int, min_precision: Array) -> Array:
    """How many of 1, 2, ..., C claims may be wrong."""
    min_precision = at_least_float32(min_precision)
    total = jnp.arange(1, num_claims + 1, dtype=jnp.int32)
    right = jnp.round(min_precision * total.astype(min_precision.dtype)).astype(jnp.int32)
    # The correctly rounded quotient decides, so that 3 of 5 meet a precision of 0.6.
    too_few = ratio(right, total, min_precision.dtype) < min_precision
    return total - jnp.where(too_few, right + 1, right)


@jax.custom_jvp
def _as_confidence(scores: Array, confidence: Array, where: Array | None) -> Array:
    """`scores`, each with the derivative of the first confidence in its row that it equals."""
    return scores


@_as_confidence.defjvp
def _as_confidence_jvp(
    primals: tuple[Array, Array, Array | None], tangents: tuple[Array, Array, object]
) -> tuple[Array, Array]:
    scores, confidence, where = primals
    equal = confidence == scores[:, None]
    if where is not None:
        equal &= where
    is_first = equal & (equal.cumsum(axis=1, dtype=jnp.int32) == 1)
    return _as_confidence(*primals), jnp.where(is_first, tangents[1], 0).sum(axis=1)


def keep_claims(confidence: ArrayLike, q: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """The claims whose confidence is strictly above `q`. A NaN on either side keeps nothing.

    With `q` from the `claim_scores` of calibration answers, the kept claims meet that criterion whenever the
    answer's own score is at most `q`. So they have the guarantee of the function that gave the threshold.

    Args:
        confidence: `(n, C)` confidences of new answers, in the dtype of the calibration ones.
        q: One threshold, or `(n,)` with one for each answer. For several alphas write `q[:, None, None]`,
            or `q[..., None]` if each answer has its own.
        where: `(n, C)` mask of the claims that exist. The others are never kept.

    >>> print(jc.risk.keep_claims([[0.75, 0.5, 0.25]], 0.5))
    [[ True False False]]
    """
    labelled.same_order(confidence=confidence, q=q, where=where)
    confidence, q = convert.comparable(confidence=confidence, q=q)
    where = _claims_that_exist(confidence, where)
    n = confidence.shape[0]
    if q.shape == (n,):
        q = q[:, None]
    if q.ndim > 0 and q.shape[-2:] not in ((1, 1), (n, 1)):
        raise ValueError(
            f"q must be a scalar or have shape ({n},), one threshold per answer, got shape {q.shape}. Write "
            "q[groups] for thresholds by group, and q[:, None, None] for several alphas."
        )
    return _keep_claims(confidence, q, where)


@jax.jit
def _keep_claims(confidence: Array, q: Array, where: Array | None) -> Array:
    if where is not None:
        confidence = jnp.where(where, confidence, -jnp.inf)
    return jnp.greater(*jnp.broadcast_arrays(confidence, q))
