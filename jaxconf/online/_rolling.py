"""The threshold of a rolling window."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.rank import ExactAlpha, rank_among, read_alpha
from jaxconf._core.thresholds import threshold
from jaxconf._inputs import arguments, convert, labelled, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online._contract import Info, Step, one_per_step
from jaxconf.online._decaying import DecayingWindowState, decayed_threshold, read_decay
from jaxconf.online._runner import replay
from jaxconf.online._window import slide


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class RollingWindowState:
    """What a rolling window carries from step to step.

    Attributes:
        threshold: The threshold for the next score.
        window: The latest scores, oldest first, after a `+inf` for each place that is still free.
        count: How many places are filled.
        alpha: The target.
    """

    threshold: Array
    window: Array
    count: Array
    alpha: Array
    _digits: Array  # of alpha as it was given, so that the rank stays exact

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole, window=self.window)

    def _step(self, step: Step, issued: "RollingWindowState") -> tuple["RollingWindowState", Info]:
        missed, bad = step.judge(issued.threshold)
        count = jnp.minimum(self.count + 1, len(self.window))
        window, q = slide(self.window, step, rank_among(count, ExactAlpha(self.alpha, self._digits)))
        q = jnp.where(bad | jnp.isnan(self.threshold), jnp.nan, q)
        after = replace(self, threshold=q, window=window, count=count)
        return step.taken(after, self), Info(issued.threshold, missed)


def rolling_window(
    cal: ArrayLike,
    stream: ArrayLike,
    alpha: ArrayLike,
    *,
    window: int | None = None,
    decay: ArrayLike | None = None,
    delay: ArrayLike = 0,
    where: ArrayLike | None = None,
) -> Info:
    """The `quantile_threshold` of the latest scores at every step, as in EnbPI (Xu and Xie 2021).

    A step is covered with probability at least `1 - alpha` if its score is exchangeable with the window.
    Under drift there is **no** bound: scores that keep rising are missed every time.

    With `decay`, it is their `weighted_threshold`: the newest score weighs `decay`, the one before it
    `decay**2`, and so on, and the test score 1. Exchangeable scores are still covered. Otherwise coverage
    falls short by at most a sum of total variation distances with those weights, so a change long ago costs
    little (Barber, Candès, Ramdas and Tibshirani 2023).

    Papers: <https://arxiv.org/abs/2010.09107>, <https://arxiv.org/abs/2202.13415>

    Args:
        cal: `(m,)` scores from before the stream, oldest first. There may be none; the threshold is `+inf`
            until there are `1 / alpha - 1`.
        stream: `(T,)` true-label scores, in the order of their predictions.
        alpha: Miscoverage levels in (0, 1).
        window: How many scores to keep: m by default, and at most that or 2**27.
        decay: A scalar in `(1 - alpha, 1]`. About `1 / (1 - decay)` scores count, so keep a few times as
            many. A score ages by one with each later label.
        delay: As for `aci`.
        where: As for `aci`.

    Returns:
        The `threshold` and `miscovered` of every step.

    >>> print(jc.online.rolling_window([], [5.0, 1.0, 2.0, 0.0], 0.4, window=2).threshold)
    [inf inf  5.  2.]
    """
    labelled.same_order(stream=stream, where=where)
    cal, stream = convert.comparable(cal=shapes.vector(cal, "cal"), stream=stream)
    return replay(rolling_window_init(cal, alpha, window=window, decay=decay), stream, delay, where)


def rolling_window_init(
    cal: ArrayLike, alpha: ArrayLike, *, window: int | None = None, decay: ArrayLike | None = None
) -> RollingWindowState | DecayingWindowState:
    """The first state of a live `rolling_window`, with the same guarantee, for `update` and `run`."""
    cal, exact_alpha = arguments.vector(cal, "cal"), read_alpha(alpha)
    if window is None and len(cal) == 0:
        raise ValueError("cal is empty, so pass window=, the number of scores to keep.")
    size = convert.length(len(cal) if window is None else window, "window", given=len(cal))
    return _init(cal, exact_alpha, None if decay is None else read_decay(decay, exact_alpha), size)


@jax.jit(static_argnames="size")
@on_whole_arrays
def _init(
    cal: Array, exact_alpha: ExactAlpha, decay: Array | None, size: int
) -> RollingWindowState | DecayingWindowState:
    kept = cal[-size:]
    window, count = jnp.pad(kept, (size - len(kept), 0), constant_values=jnp.inf), jnp.int32(len(kept))
    if decay is None:
        return RollingWindowState(threshold(kept, exact_alpha), window, count, *exact_alpha)
    decay = decay.astype(float)
    q = decayed_threshold(window, count, decay, exact_alpha)
    return DecayingWindowState(q, window, count, decay, *exact_alpha)
