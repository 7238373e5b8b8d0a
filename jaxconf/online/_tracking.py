"""Quantile tracking."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.rank import read_alpha
from jaxconf._inputs import convert, labelled, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import wide_enough
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online._contract import Step, one_per_step
from jaxconf.online._runner import replay
from jaxconf.online._schedule import StepSize, first_step, scheduled, size_of

_MOVABLE = values.Requirement(
    lambda initial, step_size, eps: abs(initial) * eps < step_size,
    "be small enough for a step to move it",
    "Steps would round away. Take a larger step_size, subtract an offset from the scores, or enable x64.",
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class QuantileTrackingInfo:
    """What happened at a step, or along the last axis at every step.

    Attributes:
        threshold: The threshold that the score met.
        miscovered: Whether the score exceeded it. False at a masked step.
    """

    threshold: Array
    miscovered: Array


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class QuantileTrackingState:
    """What quantile tracking carries from step to step.

    Attributes:
        threshold: The threshold for the next score.
        alpha: The target.
        step_size: How far an outcome moves the threshold, or a `Schedule`.
    """

    threshold: Array
    alpha: Array
    step_size: Any

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole)

    def _step(self, step: Step, issued: Any) -> tuple["QuantileTrackingState", QuantileTrackingInfo]:
        missed, bad = step.judge(issued.threshold)
        q = self.threshold + size_of(step, self.step_size) * (missed.astype(self.alpha.dtype) - self.alpha)
        after = replace(self, threshold=jnp.where(bad, jnp.nan, q))
        return step.taken(after, self), QuantileTrackingInfo(issued.threshold, missed)


def quantile_tracking(
    stream: ArrayLike,
    alpha: ArrayLike,
    *,
    step_size: StepSize,
    initial: ArrayLike = 0.0,
    delay: ArrayLike = 0,
    where: ArrayLike | None = None,
) -> QuantileTrackingInfo:
    """[Quantile tracking](https://arxiv.org/abs/2307.16895) (Angelopoulos, Candès and Tibshirani 2023).

    The threshold moves by `step_size * (miscovered - alpha)`. If T scores and `initial` lie in `[0, B]`,
    then `|mean(miscovered) - alpha| <= (B + h * step_size) / (step_size * T)` with `h = delay + 1`.

    With steps that never grow, the bound is `(B + h * first step) / (last step * T)`. Steps such as
    `lambda t: (t + 1) ** -0.6` also make the threshold converge on i.i.d. scores, which a constant step never
    does, but they follow a late shift slowly (Angelopoulos, Barber and Bates 2024).

    Rounding can add `spacing(B) / (2 * step)` to either bound: 6e-6 in float32 for B = 1 and a step of 0.01.

    Args:
        stream: `(T,)` true-label scores, in the order of their predictions.
        alpha: Miscoverage levels in (0, 1).
        step_size: A positive scalar on the scale of the scores, or a schedule as for `aci`.
        initial: The first threshold: a finite scalar, or one per alpha.
        delay: As for `aci`.
        where: As for `aci`.

    >>> print(jc.online.quantile_tracking([1.0, 0.0, 1.0], 0.25, step_size=1.0).threshold)
    [0.   0.75 0.5 ]
    """
    labelled.same_order(stream=stream, where=where)
    stream = convert.floats(stream, "stream")
    return replay(_first_state(alpha, step_size, initial, stream), stream, delay, where)


def quantile_tracking_init(
    alpha: ArrayLike, *, step_size: StepSize, initial: ArrayLike = 0.0
) -> QuantileTrackingState:
    """The first state of a live `quantile_tracking`, with the same bound, in the dtype of `initial`."""
    return _first_state(alpha, step_size, initial, None)


def _first_state(
    alpha: ArrayLike, step_size: StepSize, initial: ArrayLike, like: Array | None
) -> QuantileTrackingState:
    if not callable(step_size):  # a schedule may warm up from tiny steps
        initial = values.FINITE.require(convert.floats(initial, "initial"), "initial")
        dtype = wide_enough((initial if like is None else like).dtype)
        initial = _MOVABLE.require(initial, "initial", first_step(step_size), float(jnp.finfo(dtype).eps))
    return scheduled(start(alpha, step_size, initial, like), step_size)


def start(
    alpha: ArrayLike, step_size: StepSize, initial: ArrayLike, like: Array | None = None
) -> QuantileTrackingState:
    """The first state, in the dtype of `like` or else of `initial`, and at least float32."""
    target, q = read_alpha(alpha).value, convert.floats(initial, "initial")
    if q.shape not in ((), target.shape):
        raise ValueError(
            f"initial must be a scalar or have alpha's shape {target.shape}, got shape {q.shape}."
        )
    dtype = wide_enough((q if like is None else like).dtype)
    return _start(target, first_step(step_size), values.FINITE.require(q, "initial"), dtype)


@jax.jit(static_argnums=3)
def _start(alpha: Array, step_size: Array, q: Array, dtype: Any) -> QuantileTrackingState:
    q = jnp.where(~jnp.isnan(step_size) & ~jnp.isnan(alpha), q, jnp.nan)
    return QuantileTrackingState(q.astype(dtype), alpha.astype(dtype), step_size.astype(dtype))
