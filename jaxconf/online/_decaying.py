"""The threshold of a rolling window in which older scores weigh less."""

from dataclasses import dataclass, replace
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.rank import ExactAlpha, allowance
from jaxconf._inputs import arguments, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.blocks import map_entries
from jaxconf._kernels.counting import bisect, to_key
from jaxconf._kernels.order import any_unmasked
from jaxconf._kernels.placement import varying_as
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online._contract import Info, Step, one_per_step

_DECAY = values.Requirement(
    lambda decay: (decay > 0) & (decay <= 1),
    "lie in (0, 1]",
    "It is the weight that a score keeps at each step: 0.99 remembers about 100 scores.",
)
# The weights add up to less than 1 / (1 - decay), of which the test score's 1 must be at most a share alpha.
_SLOW_ENOUGH = values.Requirement(
    lambda decay, alpha: (decay == 1) | (alpha > 1 - decay + 1e-7).all(),  # so that 0.99 is 1 - 0.01
    "exceed 1 - alpha",
    "Every threshold would be +inf. Try 1 - alpha / 10.",
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class DecayingWindowState:
    """What a rolling window with a `decay` carries from step to step.

    Attributes:
        threshold: The threshold for the next score.
        window: The latest scores, oldest first, after a `+inf` for each place that is still free.
        count: How many places are filled.
        decay: The weight that a score keeps at each step.
        alpha: The target.
    """

    threshold: Array
    window: Array
    count: Array
    decay: Array
    alpha: Array
    _digits: Array  # of alpha as it was given, so that equal weights give the exact rank

    _by_age: ClassVar[bool] = True

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole, window=self.window)

    def _step(self, step: Step, issued: "DecayingWindowState") -> tuple["DecayingWindowState", Info]:
        missed, bad = step.judge(issued.threshold)
        window, count = jnp.append(self.window[1:], step.x), jnp.minimum(self.count + 1, len(self.window))
        q = decayed_threshold(window, count, self.decay, ExactAlpha(self.alpha, self._digits))
        q = jnp.where(bad | jnp.isnan(self.threshold), jnp.nan, q)
        after = replace(self, threshold=q, window=window, count=count)
        return step.taken(after, self), Info(issued.threshold, missed)


def read_decay(decay: ArrayLike, exact_alpha: ExactAlpha) -> Array:
    """A traced decay that is too quick is let through, and gives the `+inf` that it should."""
    return _SLOW_ENOUGH.check(arguments.scalar(decay, "decay", _DECAY), "decay", exact_alpha.value)


def decayed_threshold(window: Array, count: Array, decay: Array, exact_alpha: ExactAlpha) -> Array:
    """`weighted_threshold` of the last `count` scores, with weights `decay ** age` and no sort."""
    decay, exact_alpha = lax.stop_gradient((decay, exact_alpha))
    age = jnp.arange(len(window), 0, -1, dtype=jnp.int32)
    weights = jnp.where(age <= count, jnp.exp(age.astype(decay.dtype) * jnp.log(decay)), 0)
    keys = to_key(window)

    def leaving_out(spare: Array) -> Array:
        """The smallest score with at most `spare` of the weight above it."""
        start = varying_as(jnp.full_like(spare, jnp.iinfo(keys.dtype).min, keys.dtype), keys)
        key = bisect(lambda trial: -jnp.where(keys >= trial, weights, 0).sum(), -spare, start)
        return jnp.where(keys >= key, window, jnp.inf).min()

    q = map_entries(leaving_out, allowance(weights.sum() + 1, exact_alpha) - 1)
    return exact_alpha.guard(jnp.where(jnp.isnan(decay) | any_unmasked(jnp.isnan(window), None), jnp.nan, q))
