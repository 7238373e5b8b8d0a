"""The kinds of argument that many functions share, each converted and held to its rules in one call."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert, shapes, values
from jaxconf._inputs.values import Requirement, Where

BINARY_REMEDY = "For a binary classifier's p, stack [1 - p, p] on the last axis"
MAX_GROUPS = 2**27


def where(x: object, shape: tuple[int, ...]) -> Array | None:
    """The optional mask of the examples that count."""
    if x is None:
        return None
    mask = convert.mask(x, "where")
    if mask.shape != shape:
        raise ValueError(f"where must have shape {shape}, one entry per example, got shape {mask.shape}.")
    return mask


def vector(x: object, name: str, rule: Requirement = values.NUMBER) -> Array:
    """One float per example, for a function that has no `where=`."""
    return _held(convert.floats(shapes.vector(x, name), name), name, rule, values.NOT_OFFERED)


def masked_vector(
    x: object, name: str, mask: object, rule: Requirement = values.NUMBER
) -> tuple[Array, Array | None]:
    """One float per example, and the mask of those that count."""
    entries = convert.floats(shapes.vector(x, name), name)
    mask = where(mask, entries.shape)
    return _held(entries, name, rule, mask), mask


def _held(x: Array, name: str, rule: Requirement, mask: Where) -> Array:
    return (rule.check if rule is values.NUMBER else rule.require)(x, name, where=mask)


def scalar(x: object, name: str, rule: Requirement = values.NUMBER) -> Array:
    value = convert.floats(x, name)
    if value.ndim:
        raise ValueError(
            f"{name} must be a scalar, got shape {value.shape}; use jax.vmap for several values."
        )
    return rule.require(value, name)


def per_label(x: object, name: str) -> Array:
    """`(..., K)` floats."""
    return shapes.label_axis(convert.floats(x, name), name)


def probabilities(x: object, name: str) -> Array:
    """`(..., K)` probabilities. They are large, so the kernel applies the rule to traced ones as it goes."""
    return values.PROBABILITY.check(per_label(x, name), name)


def indices(
    x: object, name: str, shape: tuple[int, ...], size: int, mask: Where = values.NOT_OFFERED
) -> Array:
    """Labels, groups or folds in 0..size-1, as int32, with -1 for each masked or traced one that is not."""
    if size > MAX_GROUPS:
        raise ValueError(
            f"{name} would range over {size:,} numbers, past the limit of 2**27. Number those that occur "
            f"from 0, {values.RENUMBER}."
        )
    numbers = convert.view(x, name)
    if name != "labels" and numbers.shape == (*shape, 1):  # a frame's one column
        numbers = numbers.reshape(shape)
    if numbers.shape != shape:
        hint = " They look one-hot: pass argmax(axis=-1)." if numbers.shape == (*shape, size) else ""
        hint = f" {BINARY_REMEDY}." if name == "labels" and not shape else hint
        raise ValueError(f"{name} must have shape {shape}, one per example, got shape {numbers.shape}.{hint}")
    if numbers.dtype.itemsize < 4:
        numbers = numbers.astype(np.float32 if convert.is_floating(numbers) else np.int32)
    values.INDEX.check(numbers, name, size - 1, where=mask)
    if convert.traced(numbers) or not (mask is None or mask is values.NOT_OFFERED):
        with np.errstate(invalid="ignore"):
            valid, numbers = values.INDEX.holds(numbers, size - 1).astype(np.int32), numbers.astype(np.int32)
        numbers = numbers * valid + (valid - 1)  # arithmetic keeps a host array on the host
    return convert.cast(numbers, np.int32)


def groups(
    x: object, shape: tuple[int, ...], num_groups: int, mask: Where = values.NOT_OFFERED, name: str = "groups"
) -> Array:
    """The `indices` of groups that do not overlap."""
    found = shapes.of(x, name)
    if found[:-1] == shape and found[-1:] > (1,):
        raise ValueError(
            f"{name} must have shape {shape}, one group number per example, got shape {found}. For a matrix "
            "of groups that may overlap, use conditional_threshold or rules.Conditional with it as features."
        )
    return indices(x, name, shape, num_groups, mask)


def labelled_scores(scores: object, labels: object) -> tuple[Array, Array]:
    """An `(n, K)` matrix of scores and its labels."""
    matrix = per_label(scores, "scores")
    if matrix.ndim != 2:
        raise ValueError(
            f"scores must have shape (n, K), one score per example and label, got shape {matrix.shape}; "
            f"use jax.vmap for a batch of experiments. {BINARY_REMEDY}, and score that."
        )
    values.NUMBER.check(matrix, "scores")
    return matrix, indices(labels, "labels", matrix.shape[:1], matrix.shape[1])


def sizes(m: object) -> Array:
    """Numbers of calibration examples as int32, with -1 for each traced one that is not valid."""
    counts = convert.view(m, "m")
    if counts.dtype.kind not in "iu":
        raise TypeError(f"m must be an integer count of examples, got dtype {counts.dtype}.")
    counts = values.SIZE.check(counts.astype(np.int32) if counts.dtype.itemsize < 4 else counts, "m")
    if convert.traced(counts):
        return jnp.where(values.SIZE.holds(counts), counts.astype(np.int32), -1)
    return convert.cast(counts, np.int32)


def sets(x: object) -> Array:
    members = convert.mask(x, "sets")
    if members.ndim < 2:
        raise ValueError(
            f"sets must have shape (..., n, K), got shape {members.shape}; write sets[None] for one set."
        )
    return members


def interval(x: object) -> tuple[Array, Array]:
    """The ends of intervals, each still in its own dtype."""
    if not isinstance(x, tuple | list) or len(x) != 2:
        raise TypeError(f"interval must be a pair (lower, upper), got {type(x).__name__}.")
    convert.same_unit(lower=x[0], upper=x[1])
    lower, upper = convert.array(x[0], "interval.lower"), convert.array(x[1], "interval.upper")
    shapes.same(lower=lower, upper=upper)
    return lower, upper
