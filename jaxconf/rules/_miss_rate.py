"""The rule for examples that have many entries: the tokens of a text, or an image's pixels or labels."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.bounds import hoeffding_bentkus
from jaxconf._core.rank import ExactAlpha, allowance, read_alpha
from jaxconf._inputs import arguments, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf._kernels.weighted_search import smallest_passing, weighted_total
from jaxconf.rules._basic import Plain
from jaxconf.rules._protocol import Examples, Traits


@pytree_dataclass
@dataclass(frozen=True)
class MissRate:
    """One threshold that bounds the share of an example's entries that are missed (Angelopoulos et al. 2024).

    The first axis holds the examples, such as texts or images, and the other axes their entries. An entry is
    an unmasked token or pixel with a class number, or a 1 in labels that have the outputs' shape. An example
    without entries is left out. With `L_i(q)` the share of example i's entries whose score is above q, the
    threshold is the smallest score with `(sum(L_i(q)) + 1) / (m + 1) <= alpha`, or `+inf`.

    If the examples are exchangeable, a new one that has entries misses an expected share of at most alpha.
    Its entries may depend on each other in any way. For tokens this holds given the true prefix, and not for
    generated text.

    Paper: <https://arxiv.org/abs/2208.02814>

    Attributes:
        delta: If given, the expected share is at most alpha for all but this fraction of calibration sets,
            by the Hoeffding-Bentkus bound. The examples must be independent and identically distributed.

    >>> scores, true = [[1, 2, 3], [4, 5, 0], [6, 0, 0]], [[1, 1, 1], [1, 1, 0], [1, 0, 0]]
    >>> print(jc.calibrate(scores, true, [0.5, 0.75], score=None, rule=jc.rules.MissRate()).threshold)
    [5. 3.]
    """

    delta: float | Array | None = None

    _traits = Traits(selects=True)

    def fit(self, examples: Examples, alpha: ArrayLike) -> Array:
        """Each row holds entries of one example. Its feature is 1 over the number that the example has."""
        if examples.features is None or examples.where is None:
            raise ValueError("rules.MissRate fits weighted entries; call it through calibrate.")
        delta = None if self.delta is None else arguments.scalar(self.delta, "delta", _DELTA)
        return _threshold(examples.scores, examples.features, examples.where, read_alpha(alpha), delta)

    def thresholds(self, state: Array, features: Array | None) -> Array:
        return Plain().thresholds(state, features)


_DELTA = values.Requirement(
    lambda delta: values.ERROR_RATE.holds(delta, 1), "lie strictly between 0 and 1", values.ERROR_RATE.remedy
)


@jax.jit
@on_whole_arrays
def _threshold(scores: Array, weights: Array, where: Array, alpha: ExactAlpha, delta: Array | None) -> Array:
    scores, where = (append_axes(x, 2 - x.ndim) for x in (scores, where))
    weights, alpha, delta = lax.stop_gradient((weights, alpha, delta))
    m = jnp.round(weighted_total(int_sum(where), weights))

    def one(alpha: ExactAlpha) -> Array:
        def passes(missed: Array) -> Array:
            if delta is None:
                return missed + 1 <= allowance(m + 1, alpha)
            p = hoeffding_bentkus(missed, m.astype(jnp.int32), len(scores), alpha)
            return p <= delta.astype(p.dtype)

        return smallest_passing(scores, weights, where, passes)

    q = lax.map(one, alpha.flattened()).reshape(alpha.value.shape)
    bad = (int_sum(jnp.isnan(scores) & where) > 0).any() | (False if delta is None else jnp.isnan(delta))
    return alpha.guard(jnp.where(bad, jnp.nan, q))
