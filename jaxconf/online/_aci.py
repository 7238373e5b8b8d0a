"""Adaptive conformal inference."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.rank import ExactAlpha, read_alpha
from jaxconf._core.thresholds import threshold
from jaxconf._inputs import arguments, convert, labelled, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online._contract import Step, one_per_step
from jaxconf.online._runner import replay
from jaxconf.online._schedule import StepSize, first_step, scheduled, size_of
from jaxconf.online._window import rank_at, slide


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class ACIInfo:
    """What happened at a step, or along the last axis at every step.

    Attributes:
        threshold: The threshold that the score met.
        miscovered: Whether the score exceeded it. False at a masked step.
        level: The working level behind that threshold; the current one if `issued=` was a bare threshold.
    """

    threshold: Array
    miscovered: Array
    level: Array


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class ACIState:
    """What ACI carries from step to step.

    Attributes:
        threshold: The threshold for the next score.
        level: The working miscoverage level behind that threshold.
        window: The latest scores, oldest first.
        alpha: The target.
        step_size: How far an outcome moves the level, or a `Schedule`.
    """

    threshold: Array
    level: Array
    window: Array
    alpha: Array
    step_size: Any

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole, window=self.window)

    def _step(self, step: Step, issued: "ACIState") -> tuple["ACIState", ACIInfo]:
        missed, bad = step.judge(issued.threshold)
        level = self.level + size_of(step, self.step_size) * (self.alpha - missed.astype(self.alpha.dtype))
        level = jnp.where(bad, jnp.nan, level)
        window, q = slide(self.window, step, rank_at(level, len(self.window)))
        after = replace(self, threshold=jnp.where(jnp.isnan(level), jnp.nan, q), level=level, window=window)
        return step.taken(after, self), ACIInfo(issued.threshold, missed, issued.level)


def aci(
    cal: ArrayLike,
    stream: ArrayLike,
    alpha: ArrayLike,
    *,
    step_size: StepSize,
    delay: ArrayLike = 0,
    where: ArrayLike | None = None,
) -> ACIInfo:
    """[Adaptive conformal inference](https://arxiv.org/abs/2106.00170) (Gibbs and Candès 2021) on a stream.

    The level starts at `alpha` and moves by `step_size * (alpha - miscovered)`. The threshold is that
    of the latest `len(cal)` scores at the current level: `+inf` at or below 0, `-inf` at or above 1. For any
    T finite scores and a constant step, with `h = delay + 1`,
    `|mean(miscovered) - alpha| <= (max(alpha, 1 - alpha) + h * step_size) / (step_size * T)`.

    The level accumulates rounding, which can move the rank by one when `(m + 1) * level` is a whole number.

    Args:
        cal: `(m,)` scores that fill the first window, oldest first.
        stream: `(T,)` true-label scores, in the order of their predictions.
        alpha: Miscoverage levels in (0, 1).
        step_size: A positive scalar, or a schedule such as Optax's: a JAX function from the number of
            updates so far, starting at 0, to a positive scalar. Each call runs it as it is then, but inside
            your own `jit` or `scan` JAX may reuse an earlier trace of it.
        delay: How many more predictions are made before a label comes: the horizon less 1. Each score is
            judged against the threshold issued for it (Wang and Hyndman 2024). Long delays make the level
            swing, so shrink the step. May be traced, so that `vmap` runs several horizons at once.
        where: `(T,)` mask of the steps whose label ever comes. Only those count in the bound.

    >>> info = jc.online.aci(jnp.arange(19.0), [30.0, 0.0], 0.1, step_size=0.2)
    >>> print(info.threshold, info.miscovered)
    [17. inf] [ True False]
    """
    labelled.same_order(stream=stream, where=where)
    cal, stream = convert.comparable(cal=shapes.vector(cal, "cal"), stream=stream)
    return replay(aci_init(cal, alpha, step_size=step_size), stream, delay, where)


def aci_init(cal: ArrayLike, alpha: ArrayLike, *, step_size: StepSize) -> ACIState:
    """The first state of a live `aci`, with the same bound, for `update` and `run`."""
    return scheduled(_init(arguments.vector(cal, "cal"), read_alpha(alpha), first_step(step_size)), step_size)


@jax.jit
@on_whole_arrays
def _init(cal: Array, exact_alpha: ExactAlpha, step_size: Array) -> ACIState:
    q = jnp.where(~jnp.isnan(step_size), threshold(cal, exact_alpha), jnp.nan)
    alpha = exact_alpha.value
    return ACIState(q, jnp.where(jnp.isnan(q), jnp.nan, alpha), cal, alpha, step_size.astype(alpha.dtype))
