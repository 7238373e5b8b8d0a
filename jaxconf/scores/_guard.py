"""What a traced row that is not valid scores."""

import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import values
from jaxconf._kernels.blocks import int_sum


def guard(outputs: Array, scores: Array, rule: values.Requirement = values.PROBABILITY) -> Array:
    """`scores`, with NaN throughout each row of `outputs` in which an entry breaks the rule."""
    is_broken = int_sum(~rule.holds(outputs)) > 0
    return jnp.where(is_broken[..., None], jnp.nan, scores)
