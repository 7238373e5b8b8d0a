"""Taking steps: one, a batch, or a whole stream whose labels come late."""

from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.blocks import size_or_inf
from jaxconf._kernels.placement import on_whole_arrays, varying_as
from jaxconf.online._contract import State, Step
from jaxconf.online._schedule import unroll
from jaxconf.online._window import History, in_order

S = TypeVar("S", bound=State)

_DELAY = values.Requirement(
    lambda delay: (delay >= 0) & (delay % 1 == 0),
    "be a non-negative whole number of steps",
    "It is the horizon less 1: with delay=0, each label comes before the next prediction.",
)


def update(
    state: S, x: ArrayLike, *, issued: ArrayLike | S | None = None, where: ArrayLike | None = None
) -> tuple[S, Any]:
    """One step of any online method or monitor, with the guarantee that the method states.

    Args:
        state: From an `_init` function of `online` or `monitor`, or from an earlier update.
        x: The scalar score; for a monitor, what its `_init` function names.
        issued: The threshold that was used for this example, or the state that it came from. Always pass it
            when labels come late: the default is `state.threshold`, which has moved on since. If at most h
            labels are pending at once, the bounds for `delay = h - 1` hold, in whatever order they come.
        where: False for a step without a label, which changes nothing.

    Returns:
        The next state, and an `Info` (`ACIInfo` or `QuantileTrackingInfo` for those methods).

    >>> state = jc.online.quantile_tracking_init(0.25, step_size=1.0, initial=5.0)
    >>> state, info = jc.online.update(state, 4.5, issued=4.0)
    >>> print(info.miscovered, state.threshold)
    True 5.75
    """
    return _advance(state, x, issued, where, whole=False)


def run(
    state: S, stream: ArrayLike, *, issued: ArrayLike | S | None = None, where: ArrayLike | None = None
) -> tuple[S, Any]:
    """`update` for each entry of `stream` in turn, with the same guarantee, in one compiled loop.

    It is faster than your own `scan` over `update`, because it keeps a window sorted instead of searching it.

    Args:
        state: As for `update`.
        stream: `(T,)` scores, or for a monitor its inputs along a first axis.
        issued: The thresholds that were used, of shape `alpha.shape + (T,)`. If one threshold served the
            whole batch, pass that, or the state that it came from. By default, each score meets the
            threshold that the scores before it have left.
        where: Mask of the entries that count, in the shape of `stream`.

    Returns:
        The last state, and the info of every step along a last axis.

    >>> state = jc.online.quantile_tracking_init(0.25, step_size=1.0)
    >>> state, info = jc.online.run(state, [0.5, 0.5], issued=state.threshold)
    >>> print(info.miscovered, state.threshold)
    [ True  True] 1.5
    """
    return _advance(state, stream, issued, where, whole=True)


def _advance(state: Any, x: object, issued: Any, where: object, whole: bool) -> tuple[Any, Any]:
    if not hasattr(state, "_step"):
        raise TypeError(
            f"state must come from an _init function of online or monitor, got {type(state).__name__}."
        )
    labelled.same_order(stream=x, issued=issued, where=where)
    steps = state._accept(x, where, whole)
    source, thresholds = _issued(state, issued, steps)
    state, steps, reschedule = unroll(state, steps)
    state, info = (_run if whole else _update)(state, steps, source, thresholds)
    return reschedule(state), info


def _issued(state: Any, issued: Any, steps: Step) -> tuple[Any, Array | None]:
    """`issued=` as either a state, or thresholds of shape `alpha.shape + steps.x.shape`."""
    if issued is None:
        return None, None
    if not hasattr(state, "threshold"):
        raise TypeError("issued= is for a state that has a threshold, and a monitor has none.")
    if isinstance(issued, type(state)):
        shapes.same(**{"state.threshold": state.threshold, "issued.threshold": issued.threshold})
        return replace(issued, step_size=None) if hasattr(issued, "step_size") else issued, None
    if hasattr(state, "experts"):
        raise TypeError(
            "DtACI judges each of its experts: pass as issued= the state that gave the threshold."
        )
    q, one = convert.floats(issued, "issued"), state.threshold.shape
    each = one + steps.x.shape
    if q.shape not in (one, each):
        raise ValueError(
            f"issued must have shape {each}, a threshold per alpha and score, got shape {q.shape}. "
            "Keep state.threshold from the time of each prediction, not the interval that it gave."
        )
    xp: Any = jnp if convert.traced(q, steps.where) else np
    q = xp.broadcast_to(xp.asarray(q) if q.shape == each else xp.asarray(q)[..., None], each)
    mask = None if steps.where is None else xp.broadcast_to(steps.where, each)
    return None, values.NUMBER.check(q, "issued", where=mask)


def _step(state: Any, step: Step, source: Any, threshold: Array | None) -> tuple[Any, Any]:
    if step.where is not None:  # a masked NaN must not reach a gradient either
        step = step._replace(x=jnp.where(step.where, step.x, jnp.ones_like(step.x)))
    if threshold is not None:
        source = replace(state, threshold=threshold.astype(state.threshold.dtype))
    return state._step(step, state if source is None else source)


_update = jax.jit(on_whole_arrays(_step))


@jax.jit
@on_whole_arrays
def _run(state: Any, steps: Step, source: Any, thresholds: Array | None) -> tuple[Any, Any]:
    state, steps, history = _sorted(state, steps)
    thresholds = None if thresholds is None else jnp.moveaxis(thresholds, -1, 0)
    state, info = _scan(lambda state, x: _step(state, x[0], source, x[1]), state, (steps, thresholds), source)
    return state if history is None else replace(state, window=history.window(-1)), info


def replay(state: Any, stream: object, delay: object, where: object, forecast: object = None) -> Any:
    """The info of a whole stream in which each label comes `delay` steps late."""
    labelled.same_order(stream=stream, forecast=forecast, where=where)
    state, steps, _ = unroll(state, state._accept(stream, where, True))
    if forecast is not None:
        forecast = convert.floats(forecast, "forecast")
        if forecast.shape != steps.x.shape:
            raise ValueError(f"forecast must have the stream's shape {steps.x.shape}, got {forecast.shape}.")
        forecast = values.FINITE.require(forecast, "forecast", where=steps.where)
    delay = arguments.scalar(delay, "delay", _DELAY)
    if convert.traced(delay):
        return _replay(state, steps, delay, forecast, None)
    longest = int(min(float(delay), size_or_inf(steps.x.shape[0])))
    # Rings come in few sizes, so that most delays share one compiled loop.
    return _replay(state, steps, delay, forecast, 1 << max(longest.bit_length(), 6) if longest else 1)


@jax.jit(static_argnames="ring_size")
@on_whole_arrays
def _replay(state: Any, steps: Step, delay: Array, forecast: Array | None, ring_size: int | None) -> Any:
    """Step t is judged against the state as it was `delay` steps before. A ring keeps those states."""
    state, steps, history = _sorted(state, steps)
    length = steps.x.shape[0]
    size, lag = ring_size or length + 1, jnp.minimum(delay, length).astype(jnp.int32)

    def brief(state: Any) -> Any:
        return state if history is None else replace(state, window=None)

    def one(carry: tuple[Any, Any], x: tuple[Array, Step, Array | None]) -> tuple[tuple[Any, Any], Any]:
        (state, ring), (t, step, forecast) = carry, x
        source = state
        if ring_size != 1:
            then = jnp.maximum(t - lag, 0)
            ring = jax.tree.map(lambda past, now: past.at[t % size].set(now), ring, brief(state))
            source = jax.tree.map(lambda past: past[then % size], ring)
            source = source if history is None else replace(source, window=history.window(then))
        q = (
            source.threshold
            if forecast is None
            else source.threshold + forecast.astype(state.threshold.dtype)
        )
        source = replace(source, threshold=jnp.where(jnp.isnan(delay), jnp.nan, q))
        state, info = _step(state, step, source, None)
        return (state, ring), info

    ring = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), brief(state))
    return _scan(one, (state, ring), (jnp.arange(length, dtype=jnp.int32), steps, forecast), delay)[1]


def _sorted(state: Any, steps: Step) -> tuple[Any, Step, History | None]:
    """A state and its steps as a loop takes them: with any window sorted, if its order is free."""
    if not hasattr(state, "window"):
        return state, steps, None
    history = History.of(state.window, steps)
    if getattr(state, "_by_age", False):
        return state, steps, history
    return replace(state, window=in_order(state.window)), steps._replace(leaving=history.leaving()), history


def _scan(step: Any, carry: Any, xs: Any, constants: Any) -> tuple[Any, Any]:
    """`lax.scan`, with the steps on the last axis of its results."""
    carry, ys = lax.scan(step, varying_as(carry, xs, constants), xs)
    return carry, jax.tree.map(lambda y: jnp.moveaxis(y, 0, -1), ys)
