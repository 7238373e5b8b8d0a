"""What every method on a stream provides, and the pieces of a step that they share."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, convert, shapes, values
from jaxconf._kernels.arithmetic import wide_enough
from jaxconf._kernels.pytrees import pytree_dataclass

T = TypeVar("T")


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class Info:
    """What happened at a step, or along the last axis at every step. A method leaves the rest as None.

    Attributes:
        threshold: The threshold that the score met.
        miscovered: Whether the score exceeded it. False at a masked step.
        level: DtACI's working level behind that threshold.
        pvalue: The score's online p-value. NaN at a masked step.
        log_martingale: A monitor's evidence so far. NaN after a traced bad value.
        alarm: Whether that evidence has ever reached the monitor's limit, or is NaN.
    """

    threshold: Any = None
    miscovered: Any = None
    level: Any = None
    pvalue: Any = None
    log_martingale: Any = None
    alarm: Any = None


class Step(NamedTuple):
    """What one update is given. In a loop, each array has a leading axis of steps."""

    x: Array  # a score, a p-value, or a batch of hits
    where: Array | None = None
    size: Array | None = None  # the step size, if it follows a schedule
    leaving: Array | None = None  # the window's oldest score, if a loop keeps the window sorted

    def taken(self, after: T, before: T) -> T:
        """`after`, unless this step is masked."""
        if (where := self.where) is None:
            return after
        return jax.tree.map(lambda new, old: jnp.where(where.any(), new, old), after, before)

    def judge(self, threshold: Array) -> tuple[Array, Array]:
        """Whether the score exceeds `threshold`, and whether either is NaN."""
        dtype = wide_enough(self.x.dtype, threshold.dtype)
        missed = self.x.astype(dtype) > threshold.astype(dtype)
        return self.taken(missed, jnp.zeros_like(missed)), jnp.isnan(self.x) | jnp.isnan(threshold)


class State(Protocol):
    """A frozen dataclass that is a pytree.

    The runner knows three fields by name, where a state has them: `threshold`, `window` and `step_size`.
    A loop keeps the window sorted, unless the class sets `_by_age`.
    """

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        """Validate the input of one step, or of a `whole` stream of them."""
        ...

    def _step(self, step: Step, issued: Any) -> tuple[Any, Any]:
        """The next state and the info. `issued` is the state whose threshold was used for this step."""
        ...


def one_per_step(
    x: object,
    where: object,
    whole: bool,
    name: str = "score",
    rule: values.Requirement = values.NUMBER,
    window: Array | None = None,
) -> Step:
    """A scalar, or a `whole` stream of them, in the dtype of the `window` that it will join."""
    name = "stream" if whole else name
    if whole:
        shapes.vector(x, name)
    elif shape := shapes.of(x, name):
        raise ValueError(
            f"{name} must be a scalar, got shape {shape}. To take a batch into one state, use "
            "online.run(state, batch); jax.vmap would fork the state, which suits only separate streams."
        )
    numbers = convert.floats(x, name) if window is None else convert.comparable(cal=window, **{name: x})[1]
    mask = arguments.where(where, numbers.shape)
    return Step(rule.require(numbers, name, where=mask), mask)
