"""Scale-free online gradient descent."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online import _tracking
from jaxconf.online._contract import Info, Step, one_per_step
from jaxconf.online._runner import replay

_SCALE = replace(values.POSITIVE, remedy="Pass the largest score that you expect.")
_NOT_NEGATIVE = values.Requirement(
    lambda x: x >= 0,
    "be non-negative",
    "This threshold never falls below 0. For scores that do, such as CQR's, use quantile_tracking.",
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class ScaleFreeState:
    """What scale-free gradient descent carries from step to step.

    Attributes:
        threshold: The threshold for the next score.
        misses: The number of misses so far.
        count: The number of updates so far.
        alpha: The target.
        scale: The bound on the scores.
    """

    threshold: Array
    misses: Array
    count: Array
    alpha: Array
    scale: Array

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole, rule=_NOT_NEGATIVE)

    def _step(self, step: Step, issued: "ScaleFreeState") -> tuple["ScaleFreeState", Info]:
        alpha, dtype = self.alpha, self.alpha.dtype
        missed, bad = step.judge(issued.threshold)
        misses, count = self.misses + missed.astype(jnp.int32), self.count + 1
        # From the counts, because a running sum of the squared gradients would stall in float32.
        squares = misses.astype(dtype) * (1 - alpha) ** 2 + (count - misses).astype(dtype) * alpha**2
        q = self.threshold + self.scale * (missed.astype(dtype) - alpha) / jnp.sqrt(3 * squares)
        after = replace(
            self, threshold=jnp.where(bad, jnp.nan, jnp.maximum(q, 0)), misses=misses, count=count
        )
        return step.taken(after, self), Info(issued.threshold, missed)


def scale_free(
    stream: ArrayLike,
    alpha: ArrayLike,
    *,
    scale: ArrayLike,
    initial: ArrayLike = 0.0,
    delay: ArrayLike = 0,
    where: ArrayLike | None = None,
) -> Info:
    """Scale-free online gradient descent (Bhatnagar, Wang, Xiong and Bai 2023), with no step size to tune.

    With `g = miscovered - alpha`, the threshold moves by `scale * g / sqrt(3 * sum(g**2))`, summed over the
    steps so far, and stops at 0. If T scores and `initial` lie in `[0, scale]`, then
    `mean(miscovered) <= alpha + (sqrt(3) + h) / sqrt(T)` with `h = delay + 1`. Scores of up to c times the
    scale put `c * sqrt(3)` there. The bound has one side: where many scores are 0, fewer are missed.

    The steps shrink like `1 / sqrt(T)`, so a late shift is followed slowly.

    Paper: <https://arxiv.org/abs/2302.07869>

    Args:
        stream: `(T,)` non-negative true-label scores, in the order of their predictions.
        alpha: Miscoverage levels in (0, 1).
        scale: The largest score that you expect, a positive scalar.
        initial: The first threshold: a non-negative scalar, or one per alpha.
        delay: As for `aci`.
        where: As for `aci`.

    Returns:
        The `threshold` and `miscovered` of every step.

    >>> print(*(f"{q:.3f}" for q in jc.online.scale_free([0.5, 0.2, 0.9, 0.4], 0.1, scale=1).threshold))
    0.000 0.577 0.514 0.921
    """
    labelled.same_order(stream=stream, where=where)
    stream = convert.floats(stream, "stream")
    return replay(_start(alpha, scale, initial, stream), stream, delay, where)


def scale_free_init(alpha: ArrayLike, *, scale: ArrayLike, initial: ArrayLike = 0.0) -> ScaleFreeState:
    """The first state of a live `scale_free`, with the same bound, in the dtype of `initial`."""
    return _start(alpha, scale, initial, None)


def _start(alpha: ArrayLike, scale: ArrayLike, initial: ArrayLike, like: Array | None) -> ScaleFreeState:
    initial = _NOT_NEGATIVE.require(convert.floats(initial, "initial"), "initial")
    return _init(_tracking.start(alpha, arguments.scalar(scale, "scale", _SCALE), initial, like))


@jax.jit
def _init(tracker: _tracking.QuantileTrackingState) -> ScaleFreeState:
    q = tracker.threshold
    return ScaleFreeState(q, jnp.zeros(q.shape, jnp.int32), jnp.int32(0), tracker.alpha, tracker.step_size)
