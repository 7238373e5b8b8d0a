"""Regions around draws from a generative model."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import convert, labelled, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.regression._band import band_score, widen
from jaxconf.regression._regions import in_one_dtype, targets, thresholds
from jaxconf.regression._union import IntervalUnion, rising, union


@pytree_dataclass
@dataclass(frozen=True)
class Samples:
    """The distance to the nearest of S draws from the model, whose regions are the union of `draw ± q`.

    The outputs are `(m, S)` draws of each example's target. For exchangeable examples, coverage is at least
    `1 - alpha` with any sampler that treats calibration and test examples alike, and so gives them the same
    S (Wang, Gao, Yin, Zhou and Blei 2023).

    Paper: <https://arxiv.org/abs/2206.06584>

    >>> union = jc.regression.Samples().region([[0.0, 1.0, 5.0]], 0.75)
    >>> print(f"{union.size()[0]:.1f}", union.contains([3.0]))
    4.0 [False]
    """

    def score(self, outputs: ArrayLike, y: ArrayLike) -> Array:
        labelled.same_order(outputs=outputs, y=y)
        convert.same_unit(outputs=outputs, y=y)
        draws = _draws(outputs)
        return _nearest(draws, *targets(y, draws.shape[:1]))

    def region(self, outputs: ArrayLike, q: ArrayLike) -> IntervalUnion:
        labelled.same_order(outputs=outputs, q=q)
        convert.same_unit(outputs=outputs, q=q)
        draws = _draws(outputs)
        return _around(draws, thresholds(q, draws.shape[:1]))


def _draws(outputs: ArrayLike) -> Array:
    draws = convert.floats(outputs, "outputs")
    if isinstance(outputs, tuple) or draws.ndim != 2 or draws.shape[1] == 0:
        raise ValueError(
            f"Samples takes one array of shape (m, S), a row of draws for each example, got shape "
            f"{draws.shape}. For several outputs, give (m, d, S) draws to Joint or PerOutput of Samples()."
        )
    return values.FINITE.check(draws, "outputs")


@jax.jit
def _nearest(draws: Array, below: Array, above: Array) -> Array:
    draws, below, above = in_one_dtype(draws, below, above)
    distance = band_score(draws, draws, (below[..., None], above[..., None]), (None, None))
    bad = jnp.isnan(distance) | jnp.broadcast_to(~values.FINITE.holds(draws), distance.shape)
    return jnp.where(bad.any(axis=-1), jnp.nan, distance.min(axis=-1))


@jax.jit
def _around(draws: Array, q: Array) -> IntervalUnion:
    draws, q = in_one_dtype(draws, q)
    draws, q = rising(draws), q[..., None]
    lower, upper = widen(draws, draws, (q, q), (None, None))
    return union(lower, upper, whole_line=~values.FINITE.holds(draws).all(axis=-1))
