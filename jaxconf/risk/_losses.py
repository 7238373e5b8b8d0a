"""Reading a table of losses, examples by settings."""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.values import Requirement
from jaxconf._kernels.arithmetic import append_axes, at_least_float32

WOBBLE = 1e-6  # rounding may carry a loss this far, relative to its size, past its bound or its neighbour

IN_UNIT_RANGE = Requirement(
    lambda losses: (losses >= -WOBBLE) & (losses <= 1 + WOBBLE), "lie in [0, 1]", "Rescale them and alpha."
)
INCREASING = Requirement(
    lambda lambdas: (lambdas[1:] >= lambdas[:-1]).all() & values.NUMBER.holds(lambdas).all(),
    "be in increasing order",
    "Sort them, and the columns of losses with them.",
)


def matrix(losses: ArrayLike, where: ArrayLike | None) -> tuple[Array, Array | None]:
    """Losses with one row per example. Examples may lie on several axes if a mask says so."""
    labelled.same_order(losses=losses, where=where)
    shape = shapes.of(losses, "losses")
    if len(shape) < 2 or shape[-1] == 0 or (len(shape) > 2 and where is None):
        raise ValueError(
            f"losses must have shape (m, L), examples by settings, got shape {shape}. Examples on several "
            "axes need a where= of their shape; a batch of experiments needs jax.vmap."
        )
    shapes.within_size_limit(m := math.prod(shape[:-1]), "len(losses)")
    mask = arguments.where(where, shape[:-1])
    return convert.floats(losses, "losses").reshape(m, shape[-1]), None if mask is None else mask.ravel()


def refuse_nan(losses: Array, where: Array | None) -> None:
    """Explain the likeliest NaN, which is that of an empty mask."""
    if values.everywhere(values.NUMBER.holds, losses, where=where) is False:
        raise ValueError(
            "losses contains NaN or missing values; repair those examples, or mask them out with where=. "
            "false_negative_rate gives NaN for an example without positives: to leave those out, pass "
            "where=targets.reshape(len(targets), -1).any(axis=1)."
        )


def unit_losses(losses: ArrayLike, where: ArrayLike | None) -> tuple[Array, Array | None]:
    losses, where = matrix(losses, where)
    refuse_nan(losses, where)
    return IN_UNIT_RANGE.check(losses, "losses", where=where), where


def conditional_losses(losses: ArrayLike, where: ArrayLike | None) -> tuple[Array, Array | None]:
    """`unit_losses`, with a mask that may also be `(m, L)`: the examples that count under each setting."""
    shape = shapes.of(losses, "losses")
    if shapes.mask_rank(where) < max(len(shape), 2):
        return unit_losses(losses, where)
    labelled.same_order(losses=losses, where=where)
    table, _ = matrix(losses, np.ones(shape[:-1], bool))
    mask = cast(Array, arguments.where(where, shape)).reshape(table.shape)
    refuse_nan(table, mask)
    return IN_UNIT_RANGE.check(table, "losses", where=mask), mask


def increasing(lambdas: ArrayLike) -> Array:
    return INCREASING.check(arguments.vector(lambdas, "lambdas"), "lambdas")


def zero_masked(losses: Array, where: Array | None) -> Array:
    losses = jax.lax.stop_gradient(at_least_float32(losses))
    return losses if where is None else jnp.where(append_axes(where, 2 - where.ndim), losses, 0)
