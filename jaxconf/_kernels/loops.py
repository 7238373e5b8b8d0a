"""Loops whose number of trips depends on the data.

A CPU stops such a loop as soon as it can. An accelerator would have to ask its host at every trip whether to
go on, so there the loop takes the most trips that it could need.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array, lax

State = TypeVar("State")


def bit_length(size: int) -> int:
    """The number of bits in an array's size, or in any int32 if `jax.export` has left the size symbolic."""
    return 31 if jax.export.is_symbolic_dim(size) else size.bit_length()


def bounded_while(
    unfinished: Callable[[State], Array], step: Callable[[State], State], start: State, most_trips: int
) -> State:
    """`lax.while_loop`, for a loop that ends within `most_trips` and whose further steps change nothing."""
    step = jax.jit(step, inline=True)  # so that both loops share one trace
    return lax.platform_dependent(
        start,
        cpu=lambda start: lax.while_loop(unfinished, step, start),
        default=lambda start: lax.fori_loop(0, most_trips, lambda _, state: step(state), start),
    )
