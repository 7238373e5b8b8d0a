"""The majority vote of several predictions for the same examples."""

from collections.abc import Sequence
from typing import overload

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._inputs import arguments, convert, labelled, rounding, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf.metrics._values import is_interval, is_region
from jaxconf.regression import Interval, IntervalUnion
from jaxconf.regression._regions import in_one_dtype
from jaxconf.regression._union import rising


@overload
def vote(predictions: Sequence[Interval], *, key: Array | None = None) -> IntervalUnion: ...  # pyright: ignore[reportOverlappingOverload]
@overload
def vote(predictions: Sequence[ArrayLike], *, key: Array | None = None) -> Array: ...
def vote(
    predictions: Sequence[Interval] | Sequence[ArrayLike], *, key: Array | None = None
) -> IntervalUnion | Array:
    """The labels or targets that more than half of the predictions hold.

    If each prediction misses with probability at most alpha, the vote covers at least `1 - 2 * alpha`,
    however they depend on each other. So **calibrate each voter at half the alpha that you want.** They may
    all use the same calibration examples.

    Args:
        predictions: A list of M boolean sets of one shape `(..., n, K)`, or of M `Interval`s of one shape.
        key: Ask for more than a share `(1 + U) / 2` of the votes, with one uniform U for each of the n
            examples. The guarantee is the same, and the result is never larger.

    Returns:
        Sets in the voters' shape, or for intervals an `IntervalUnion` of at most M pieces.

    References:
        Gasparin and Ramdas (2024),
        [Merging uncertainty sets via majority vote](https://arxiv.org/abs/2401.09379).

    >>> union = jc.vote([jc.regression.Interval(*ends) for ends in [(0, 2), (1, 5), (4, 6)]])
    >>> print(union.lower, union.upper)
    [1. 4.] [2. 5.]
    """
    _check_voters(predictions)
    labelled.same_order(predictions=predictions)
    key = convert.optional_key(key)
    if not is_interval(predictions[0]):
        sets = [arguments.sets(voter) for voter in predictions]
        _check_shapes(sets)
        return _vote_on_sets(sets, key)

    lowers, uppers = zip(*(_outer_ends(voter) for voter in predictions), strict=True)
    _check_shapes(lowers)
    if key is not None and lowers[0].ndim > 1:
        raise ValueError(
            f"With a key the intervals must have shape (n,), since in shape {lowers[0].shape} either axis "
            "could be the examples'. Use jax.vmap over the alphas or the outputs, with the same key for all."
        )
    return _vote_on_intervals(lowers, uppers, key)


def _check_voters(predictions: object) -> None:
    if not isinstance(predictions, list | tuple) or isinstance(predictions, Interval):
        raise TypeError(
            f"predictions must be a list of sets or of Intervals, got {type(predictions).__name__}. Pass "
            "list(stacked) for voters on an array's first axis, or list(named.values()) for a dictionary."
        )
    if not predictions:
        raise ValueError("predictions is empty; pass a list of one or more, as in [sets_a, sets_b, sets_c].")
    if any(is_region(voter) for voter in predictions):
        raise TypeError(
            "vote takes sets or Intervals, and no other regions. Vote on a grid of targets instead: each "
            "region's contains() gives its sets."
        )
    if len({is_interval(voter) for voter in predictions}) > 1:
        raise TypeError("predictions holds both sets and intervals; vote on each kind by itself.")


def _check_shapes(voters: Sequence[Array]) -> None:
    for position, voter in enumerate(voters):
        if voter.shape != voters[0].shape:
            raise ValueError(
                f"predictions[{position}] has shape {voter.shape}, but predictions[0] has {voters[0].shape}. "
                "Every voter must predict the same examples, with the same labels and alphas."
            )


def _outer_ends(interval: object) -> tuple[Array, Array]:
    """The ends in JAX's floats, rounded outward."""
    lower, upper = arguments.interval(interval)
    lower, _ = rounding.bracket(values.NUMBER.check(lower, "interval.lower"))
    _, upper = rounding.bracket(values.NUMBER.check(upper, "interval.upper"))
    return lower, upper


def _votes_needed(num_voters: int, key: Array | None, shape: tuple[int, ...]) -> Array:
    """For each example, the least count above `M / 2`, or with a key above `(M + U * M) / 2`."""
    if key is None:
        return jnp.full(shape, num_voters // 2 + 1, jnp.int32)
    # Counts are whole, so only the whole part of U * M matters.
    extra = jax.random.randint(key, shape, 0, num_voters, jnp.int32)
    return (num_voters + extra) // 2 + 1


@jax.jit
def _vote_on_sets(sets: list[Array], key: Array | None) -> Array:
    votes = sum(voter.astype(jnp.int32) for voter in sets)
    needed = _votes_needed(len(sets), key, (sets[0].shape[-2], 1))
    return votes >= jnp.broadcast_to(needed, sets[0].shape)


@jax.jit
@on_whole_arrays
def _vote_on_intervals(lowers: Sequence[Array], uppers: Sequence[Array], key: Array | None) -> IntervalUnion:
    """With both ends sorted, the points that have c votes are the pieces `[lower[i + c - 1], upper[i]]`."""
    num_voters = len(lowers)
    ends = in_one_dtype(*lowers, *uppers)
    lower = jnp.stack(ends[:num_voters], axis=-1)
    upper = jnp.stack(ends[num_voters:], axis=-1)
    bad = (jnp.isnan(lower) | jnp.isnan(upper)).any(axis=-1, keepdims=True)

    # Empty voters sort last, where no piece reaches them.
    nonempty = lower <= upper
    lower = rising(jnp.where(nonempty, lower, jnp.inf))
    upper = rising(jnp.where(nonempty, upper, jnp.inf))

    num_pieces = num_voters - num_voters // 2
    upper = upper[..., :num_pieces]
    needed = _votes_needed(num_voters, key, upper.shape[:-1])[..., None]
    start = lax.broadcasted_iota(jnp.int32, upper.shape, upper.ndim - 1) + needed - 1
    lower = jnp.take_along_axis(lower, start, axis=-1, mode="clip")

    exists = start < nonempty.sum(axis=-1, keepdims=True, dtype=jnp.int32)
    lower = jnp.where(exists, lower, jnp.inf)
    upper = jnp.where(exists, upper, -jnp.inf)
    return IntervalUnion(jnp.where(bad, -jnp.inf, lower), jnp.where(bad, jnp.inf, upper))
