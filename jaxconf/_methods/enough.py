"""Refusing too few examples, in the functions for which an infinite threshold would be no answer."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._core.rank import ExactAlpha, floor_times
from jaxconf._inputs import convert
from jaxconf._inputs.values import Requirement


def fewest_examples(exact_alpha: ExactAlpha) -> Array:
    """The smallest m whose threshold is finite at every alpha: the one with `floor((m + 1) * alpha) = 1`."""
    xp = jnp if convert.traced(exact_alpha) else np
    n = xp.floor(1 / xp.maximum(exact_alpha.value, 2.0**-29)).astype(np.int32)
    m = xp.where(floor_times(n, exact_alpha) >= 1, n - 1, n)  # pyright: ignore[reportArgumentType]
    return m.max(initial=0)  # pyright: ignore[reportReturnType]


def require_rows(needed: Array, total: int, where: Array | None, name: str, remedy: str) -> None:
    """Raise if fewer than `needed` of `total` rows count. The kernel must give NaN if that is traced."""
    rule = Requirement(lambda count, least: count >= least, "be at least {} for this alpha", remedy)
    rule.check(np.array(total), name, needed)  # pyright: ignore[reportArgumentType]
    if where is not None:
        rule.check(where.sum(dtype=np.int32), f"{name} that where= keeps", needed)
