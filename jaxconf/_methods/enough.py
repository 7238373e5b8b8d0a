"""Refusing too few examples, in the functions for which an infinite threshold would be no answer."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._core.rank import ExactAlpha, floor_times
from jaxconf._inputs import convert
from jaxconf._inputs.values import Requirement


def fewest_examples(exact_alpha: ExactAlpha) -> Array:
    """The smallest m whose threshold is finite at every alpha."""
    return smallest_whole(1, exact_alpha).max(initial=1) - 1


def smallest_whole(part: Array | int, share: ExactAlpha) -> Array:
    """The smallest n with `floor(n * share) >= part`, up to about 2**29."""
    xp: Any = jnp if convert.traced(part, share) else np
    quotient = xp.asarray(part, convert.float_dtype(share.value)) / share.value
    n = xp.floor(xp.minimum(quotient, 2.0**29)).astype(np.int32)
    return xp.where(floor_times(n, share) >= part, n, n + 1)


def require_rows(needed: Array, total: int, where: Array | None, name: str, remedy: str) -> None:
    """Raise if fewer than `needed` of `total` rows count. The kernel must give NaN if that is traced."""
    rule = Requirement(lambda count, least: count >= least, "be at least {} for this alpha", remedy)
    rule.check(np.array(total), name, needed)  # pyright: ignore[reportArgumentType]
    if where is not None:
        rule.check(where.sum(dtype=np.int32), f"{name} that where= keeps", needed)
