"""Conformal PID control."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online import _tracking
from jaxconf.online._contract import Info, Step, one_per_step
from jaxconf.online._runner import replay
from jaxconf.online._schedule import StepSize, scheduled, size_of

_GAIN = replace(values.NON_NEGATIVE, remedy="Try the range of the scores, or 0 for no integral term.")
_SATURATION = replace(values.POSITIVE, remedy="Try 0.1. For no integral term, pass gain=0.")


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class PIDState:
    """What PID control carries from step to step.

    Attributes:
        threshold: The threshold for the next score, before any forecast is added.
        tracked: Its quantile-tracking part, which stays finite when the threshold does not.
        misses: The number of misses so far.
        count: The number of updates so far.
        alpha: The target.
        step_size: How far an outcome moves `tracked`, or a `Schedule`.
        gain: The scale of the integral term.
        saturation: How large a miss rate the integral term tolerates.
    """

    threshold: Array
    tracked: Array
    misses: Array
    count: Array
    alpha: Array
    step_size: Any
    gain: Array
    saturation: Array

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole)

    def _step(self, step: Step, issued: "PIDState") -> tuple["PIDState", Info]:
        dtype = self.alpha.dtype
        missed, bad = step.judge(issued.threshold)
        tracked = self.tracked + size_of(step, self.step_size) * (missed.astype(dtype) - self.alpha)
        tracked = jnp.where(bad, jnp.nan, tracked)
        misses, count = self.misses + missed.astype(jnp.int32), self.count + 1
        t = count.astype(dtype)
        angle = (misses.astype(dtype) - self.alpha * t) * jnp.log(t) / (self.saturation * t)
        saturated = (jnp.abs(angle) >= math.pi / 2) & (self.gain > 0)
        integral = jnp.where(saturated, jnp.where(angle > 0, jnp.inf, -jnp.inf), self.gain * jnp.tan(angle))
        after = replace(self, threshold=tracked + integral, tracked=tracked, misses=misses, count=count)
        return step.taken(after, self), Info(issued.threshold, missed)


def pid(
    stream: ArrayLike,
    alpha: ArrayLike,
    *,
    step_size: StepSize,
    gain: ArrayLike,
    saturation: ArrayLike,
    forecast: ArrayLike | None = None,
    initial: ArrayLike = 0.0,
    delay: ArrayLike = 0,
    where: ArrayLike | None = None,
) -> Info:
    """[Conformal PID control](https://arxiv.org/abs/2307.16895) (Angelopoulos, Candès and Tibshirani 2023).

    The threshold is the forecast, plus that of `quantile_tracking`, plus
    `gain * tan(E * log(t) / (saturation * t))`, where E is the number of misses in t steps less `alpha * t`.
    The tangent is `+inf` from pi/2 up and `-inf` from -pi/2 down. For a positive gain and any `T >= 4` finite
    scores and forecasts, `|mean(miscovered) - alpha| <= (pi / 2) * saturation / log(T) + (delay + 2) / T`.

    Args:
        stream: `(T,)` true-label scores, in the order of their predictions.
        alpha: Miscoverage levels in (0, 1).
        step_size: As for `quantile_tracking`. The authors take a tenth of the range of the scores.
        gain: A scalar on the scale of the scores, the paper's `K_I`. With 0, only tracking is left.
        saturation: A positive scalar, the paper's `C_sat`. To be within about `tolerance` of alpha at step
            T, take `(2 / pi) * tolerance * log(T)`.
        forecast: `(T,)` predictions of the scores, each made from what was known at its step.
        initial: Where the tracked part starts: a finite scalar, or one per alpha.
        delay: As for `aci`.
        where: As for `aci`.

    Returns:
        The `threshold` and `miscovered` of every step.

    >>> print(jc.online.pid([1.0, 3.0, 2.0], 0.2, step_size=0.5, gain=2, saturation=0.15).threshold)
    [0.  0.4 inf]
    """
    labelled.same_order(stream=stream, forecast=forecast, where=where)
    stream = convert.floats(stream, "stream")
    state = _start(alpha, step_size, gain, saturation, initial, stream)
    return replay(state, stream, delay, where, forecast)


def pid_init(
    alpha: ArrayLike, *, step_size: StepSize, gain: ArrayLike, saturation: ArrayLike, initial: ArrayLike = 0.0
) -> PIDState:
    """The first state of a live `pid`, with the same bound, for `update` and `run`.

    To use a forecast, predict with `state.threshold + forecast`, and pass that sum as `issued=`.
    """
    return _start(alpha, step_size, gain, saturation, initial, None)


def _start(
    alpha: ArrayLike,
    step_size: StepSize,
    gain: ArrayLike,
    saturation: ArrayLike,
    initial: ArrayLike,
    like: Array | None,
) -> PIDState:
    gain = arguments.scalar(gain, "gain", _GAIN)
    saturation = arguments.scalar(saturation, "saturation", _SATURATION)
    return scheduled(_init(_tracking.start(alpha, step_size, initial, like), gain, saturation), step_size)


@jax.jit
def _init(tracker: _tracking.QuantileTrackingState, gain: Array, saturation: Array) -> PIDState:
    q = jnp.where(jnp.isnan(gain + saturation), jnp.nan, tracker.threshold)
    misses, count = jnp.zeros(q.shape, jnp.int32), jnp.int32(0)
    gain, saturation = gain.astype(q.dtype), saturation.astype(q.dtype)
    return PIDState(q, q, misses, count, tracker.alpha, tracker.step_size, gain, saturation)
