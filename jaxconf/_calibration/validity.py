"""Conditions that raise if they are concrete. If they are traced, the caller gives the safe answer."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import convert
from jaxconf._kernels import checks

T = TypeVar("T")
Validity = Array | bool  # an array if the condition was traced, and so could not raise


def require(holds: Validity, message: str) -> Validity:
    """Raise if a concrete condition is false. Return a traced one."""
    if convert.traced(holds):
        if checks.are_wanted():  # in a compiled trial, which then fails
            checks.declare(jnp.asarray(holds), lambda _: message, evidence=())
        return holds
    if not holds:
        raise ValueError(message)
    return True


def nan_unless(is_valid: Validity, tree: T) -> T:
    """The arrays, or NaN throughout if a traced condition is false."""
    if is_valid is True:
        return tree
    return jax.tree.map(lambda x: jnp.where(is_valid, x, jnp.nan), tree)
