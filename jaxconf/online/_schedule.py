"""Step sizes: a positive number, or a schedule that maps the number of updates so far to one.

Kernels are handed a schedule's values and never the function, so a new schedule compiles no new loop.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import arguments, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.online._contract import Step

StepSize = ArrayLike | Callable[[Array], ArrayLike]

STEP = replace(
    values.POSITIVE,
    remedy="Try 0.01 for a level, and a hundredth of the scores' range for a threshold. For a threshold that "
    "never moves, use quantile_threshold.",
)
_SCHEDULED = replace(
    values.POSITIVE,
    remedy="A schedule counts from 0 and must never reach 0: write lambda t: (t + 1) ** -0.6, for example.",
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class Schedule:
    """The `step_size` of a state that was given a schedule. The state pickles only if the function does.

    Attributes:
        count: The number of updates so far. A checkpoint stores this, and its template gives the function.
        function: The schedule.
    """

    count: Array
    function: Callable[[Array], Any] = field(metadata=STATIC)


def first_step(step_size: StepSize) -> Array:
    if callable(step_size):
        return arguments.scalar(_evaluate(step_size, jnp.int32(0)), "step_size(0)", _SCHEDULED)
    return arguments.scalar(step_size, "step_size", STEP)


def _evaluate(schedule: Callable[[Array], Any], count: Array) -> Any:
    """A schedule makes a real number of an integer, which strict promotion would forbid."""
    with jax.numpy_dtype_promotion("standard"):
        return schedule(count)


def scheduled(state: Any, step_size: StepSize) -> Any:
    """A new `state`, with `step_size` in the place of its first step if that is a schedule."""
    return replace(state, step_size=Schedule(jnp.int32(0), step_size)) if callable(step_size) else state


def unroll(state: Any, steps: Step) -> tuple[Any, Step, Callable[[Any], Any]]:
    """`state` without its schedule, `steps` with their sizes, and a function that puts the schedule back."""
    schedule = getattr(state, "step_size", None)
    if not isinstance(schedule, Schedule):
        return state, steps, lambda state: state
    counts, total = _counts(schedule.count, steps)
    sizes = _evaluate(jnp.vectorize(schedule.function), counts).astype(state.alpha.dtype)
    sizes = _SCHEDULED.require(sizes, "step_size", where=steps.where)
    later = replace(schedule, count=total)
    return replace(state, step_size=None), steps._replace(size=sizes), lambda s: replace(s, step_size=later)


@jax.jit
@on_whole_arrays
def _counts(count: Array, steps: Step) -> tuple[Array, Array]:
    """The number of updates before each step, and after the last."""
    taken = jnp.ones_like(steps.x, np.int32) if steps.where is None else steps.where.astype(np.int32)
    before = taken.cumsum(dtype=np.int32).reshape(taken.shape) - taken
    return count + before, count + taken.sum(dtype=np.int32)


def size_of(step: Step, constant: Array) -> Array:
    return constant if step.size is None else step.size
