"""Dynamically tuned adaptive conformal inference."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.rank import ExactAlpha, read_alpha
from jaxconf._core.thresholds import threshold
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online._contract import Info, Step, one_per_step
from jaxconf.online._runner import replay
from jaxconf.online._schedule import STEP
from jaxconf.online._window import rank_at, slide

_STEP_SIZES = tuple(0.001 * 2**i for i in range(8))
_STRETCH = 500  # the authors tune eta and sigma for stretches of this many steps
_ETA = replace(values.POSITIVE, remedy="Leave it out for the paper's value.")
_SHARE = replace(values.P_VALUE, remedy="It is the share of the weight that is spread evenly at each step.")


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class DtACIState:
    """What DtACI carries from step to step.

    Attributes:
        threshold: The threshold for the next score.
        level: The working miscoverage level behind that threshold.
        experts: `alpha.shape + (K,)` levels, one for each step size.
        weights: Their weights, which sum to 1.
        window: The latest scores, oldest first.
        alpha: The target.
        step_sizes: `(K,)` steps of the experts.
        eta: How fast the weights follow the losses, in the shape of alpha.
        sigma: The share of the weight that is spread evenly at each step.
    """

    threshold: Array
    level: Array
    experts: Array
    weights: Array
    window: Array
    alpha: Array
    step_sizes: Array
    eta: Array
    sigma: Array

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        return one_per_step(x, where, whole, window=self.window)

    def _step(self, step: Step, issued: "DtACIState") -> tuple["DtACIState", Info]:
        m, alpha = len(self.window), self.alpha[..., None]
        missed, bad = step.judge(issued.threshold)
        below = int_sum(issued.window < step.x)
        gap = (m + 1 - below).astype(alpha.dtype) / (m + 1) - issued.experts  # the p-value less each level
        loss = alpha * gap - jnp.minimum(gap, 0)
        weights = jax.nn.softmax(jnp.log(self.weights) - self.eta[..., None] * loss)
        weights = (1 - self.sigma) * weights + self.sigma / len(self.step_sizes)
        misses = (below >= rank_at(issued.experts, m)).astype(alpha.dtype)
        experts = self.experts + jnp.broadcast_to(self.step_sizes, misses.shape) * (alpha - misses)
        experts = jnp.where(bad[..., None], jnp.nan, experts)
        level = (weights * experts).sum(axis=-1)
        window, q = slide(self.window, step, rank_at(level, m))
        q = jnp.where(jnp.isnan(level), jnp.nan, q)
        after = replace(self, threshold=q, level=level, experts=experts, weights=weights, window=window)
        return step.taken(after, self), Info(issued.threshold, missed, issued.level)


def dtaci(
    cal: ArrayLike,
    stream: ArrayLike,
    alpha: ArrayLike,
    *,
    step_sizes: ArrayLike = _STEP_SIZES,
    eta: ArrayLike | None = None,
    sigma: ArrayLike = 1 / (2 * _STRETCH),
    delay: ArrayLike = 0,
    where: ArrayLike | None = None,
) -> Info:
    """[DtACI](https://arxiv.org/abs/2208.08401) (Gibbs and Candès 2024): `aci` with no step size to choose.

    K experts each run ACI with a step of their own, and the level is their mean, weighted by their recent
    pinball loss. Without a delay, that loss is close to the best drifting level's on every stretch of about
    500 steps. There is **no** bound on the long-run miss rate; for one, use `aci` or `pid`.

    Args:
        cal: `(m,)` scores that fill the first window, oldest first.
        stream: `(T,)` true-label scores, in the order of their predictions.
        alpha: Miscoverage levels in (0, 1).
        step_sizes: `(K,)` positive steps, one for each expert.
        eta: How fast the weights follow the losses: a positive scalar. The default is the paper's
            `sqrt(3 * (log(500 * K) + 2) / 500) / (alpha * (1 - alpha))`, 2.76 at alpha 0.1.
        sigma: The share of the weight that is spread evenly at each step, in [0, 1].
        delay: As for `aci`. Each expert is judged on the level and window that it had for that step.
        where: As for `aci`.

    Returns:
        The `threshold`, `miscovered` and `level` of every step.

    >>> print(jc.online.dtaci(jnp.arange(19.0), [30.0, 0.0], 0.1).threshold)
    [17. 30.]
    """
    labelled.same_order(stream=stream, where=where)
    cal, stream = convert.comparable(cal=shapes.vector(cal, "cal"), stream=stream)
    return replay(dtaci_init(cal, alpha, step_sizes=step_sizes, eta=eta, sigma=sigma), stream, delay, where)


def dtaci_init(
    cal: ArrayLike,
    alpha: ArrayLike,
    *,
    step_sizes: ArrayLike = _STEP_SIZES,
    eta: ArrayLike | None = None,
    sigma: ArrayLike = 1 / (2 * _STRETCH),
) -> DtACIState:
    """The first state of a live `dtaci`, for `update` and `run`. It has no bound on the miss rate either.

    When labels come late, keep the state that gave each threshold, and pass that as `issued=`.
    """
    steps = convert.floats(step_sizes, "step_sizes")
    if steps.ndim != 1 or steps.size == 0:
        raise ValueError(f"step_sizes must list at least one step, one per expert, got shape {steps.shape}.")
    return _init(
        arguments.vector(cal, "cal"),
        read_alpha(alpha),
        STEP.require(steps, "step_sizes"),
        None if eta is None else arguments.scalar(eta, "eta", _ETA),
        arguments.scalar(sigma, "sigma", _SHARE),
    )


@jax.jit
@on_whole_arrays
def _init(
    cal: Array, exact_alpha: ExactAlpha, step_sizes: Array, eta: Array | None, sigma: Array
) -> DtACIState:
    alpha, k = exact_alpha.value, len(step_sizes)
    if eta is None:
        eta = math.sqrt(3 * (math.log(k * _STRETCH) + 2) / _STRETCH) / (alpha * (1 - alpha))
    step_sizes, eta, sigma = (x.astype(alpha.dtype) for x in (step_sizes, jnp.full_like(alpha, eta), sigma))
    q = jnp.where(jnp.isnan(step_sizes.sum() + eta + sigma), jnp.nan, threshold(cal, exact_alpha))
    level = jnp.where(jnp.isnan(q), jnp.nan, alpha)
    experts = jnp.repeat(level[..., None], k, axis=-1)
    return DtACIState(q, level, experts, jnp.full_like(experts, 1 / k), cal, alpha, step_sizes, eta, sigma)
