"""The kinds of argument that many functions share, each converted and held to its rules in one call."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert, labelled, shapes, values
from jaxconf._inputs.values import NOT_OFFERED, Requirement, Where

BINARY_REMEDY = "For a binary classifier's p, stack [1 - p, p] on the last axis"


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
    entries = convert.floats(shapes.vector(x, name), name)
    return _checked(entries, name, rule, NOT_OFFERED)


def masked_vector(
    x: object, name: str, mask: object, rule: Requirement = values.NUMBER
) -> tuple[Array, Array | None]:
    """One float per example, and the mask of those that count."""
    labelled.same_order(**{name: x}, where=mask)
    entries = convert.floats(shapes.vector(x, name), name)
    mask = where(mask, entries.shape)
    return _checked(entries, name, rule, mask), mask


def _checked(x: Array, name: str, rule: Requirement, mask: Where) -> Array:
    if rule is values.NUMBER:
        # A traced entry that breaks this rule is NaN already.
        return rule.check(x, name, where=mask)
    return rule.require(x, name, where=mask)


def scalar(x: object, name: str, rule: Requirement = values.NUMBER) -> Array:
    """One float."""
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


def indices(x: object, name: str, shape: tuple[int, ...], size: int, mask: Where = NOT_OFFERED) -> Array:
    """Labels, groups or folds in 0..size-1, as int32, with -1 for each masked or traced one that is not."""
    if size > convert.MAX_ALLOCATED:
        raise ValueError(
            f"{name} would range over {size:,} numbers, past the limit of 2**27. Number those that occur "
            f"from 0 {values.RENUMBER}."
        )
    numbers = convert.view(x, name)
    is_one_column = numbers.shape == (*shape, 1)
    if is_one_column and name != "labels":
        numbers = numbers.reshape(shape)
    if numbers.shape != shape:
        hint = _shape_hint(name, numbers.shape, shape, size)
        raise ValueError(f"{name} must have shape {shape}, one per example, got shape {numbers.shape}.{hint}")

    numbers = _at_least_32_bits(numbers)
    last = size - 1
    values.INDEX.check(numbers, name, last, where=mask)
    all_were_checked = values.mask_of(mask) is None and not convert.traced(numbers)
    if not all_were_checked:
        numbers = _minus_one_unless_valid(numbers, last)
    return convert.cast(numbers, np.int32)


def _shape_hint(name: str, found: tuple[int, ...], wanted: tuple[int, ...], size: int) -> str:
    # Labels are wanted as a scalar only if the outputs are 1-D, and so were read as one example's.
    if name == "labels" and not wanted:
        return f" {BINARY_REMEDY}."
    if found == (*wanted, size):
        return " They look one-hot: pass argmax(axis=-1)."
    has_classes_on_axis_1 = len(wanted) > 1 and found == (wanted[0], *wanted[2:], size)
    if name == "labels" and has_classes_on_axis_1:
        return " The classes seem to be on axis 1, but must be on the last: use moveaxis(outputs, 1, -1)."
    return ""


def _at_least_32_bits(x: Array) -> Array:
    """`x` in a dtype that can hold the bounds that it will be compared with."""
    if x.dtype.itemsize >= 4:
        return x
    return x.astype(np.float32 if convert.is_floating(x) else np.int32)


@np.errstate(invalid="ignore")
def _minus_one_unless_valid(numbers: Array, last: int) -> Array:
    valid = values.INDEX.holds(numbers, last).astype(np.int32)
    # Arithmetic, unlike jnp.where, keeps a host array on the host.
    return numbers.astype(np.int32) * valid + (valid - 1)


def groups(
    x: object, shape: tuple[int, ...], num_groups: int, mask: Where = NOT_OFFERED, name: str = "groups"
) -> Array:
    """The `indices` of groups that do not overlap."""
    found = shapes.of(x, name)
    has_several_columns = len(found) == len(shape) + 1 and found[:-1] == shape and found[-1] > 1
    if has_several_columns:
        raise ValueError(
            f"{name} must have shape {shape}, one group number per example, got shape {found}. For a matrix "
            "of groups that may overlap, use conditional_threshold or rules.Conditional with it as features."
        )
    return indices(x, name, shape, num_groups, mask)


def labelled_scores(scores: object, labels: object) -> tuple[Array, Array]:
    """An `(n, K)` matrix of scores and its labels."""
    labelled.same_order(scores=scores, labels=labels)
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
    counts = values.SIZE.check(_at_least_32_bits(counts), "m")
    if convert.traced(counts):
        return jnp.where(values.SIZE.holds(counts), counts.astype(np.int32), -1)
    return convert.cast(counts, np.int32)


def sets(x: object) -> Array:
    """`(..., n, K)` booleans."""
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
    labelled.same_order(lower=x[0], upper=x[1])
    convert.same_unit(lower=x[0], upper=x[1])
    lower = convert.array(x[0], "interval.lower")
    upper = convert.array(x[1], "interval.upper")
    shapes.same(lower=lower, upper=upper)
    return lower, upper
