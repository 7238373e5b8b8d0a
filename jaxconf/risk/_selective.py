"""Abstaining below a cutoff of confidence, so that few of the accepted predictions are wrong."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core import multiple_tests
from jaxconf._core.rank import ExactAlpha, read_alpha, read_probability
from jaxconf._inputs import arguments, convert, labelled, rounding, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels import binomial
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.blocks import block_size, map_blocks, map_entries
from jaxconf._kernels.order import any_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_below
from jaxconf.risk._learn_then_test import METHODS, Method
from jaxconf.risk._monotone import RiskControl, chosen

_WRONG = replace(
    values.BINARY,
    remedy="Pass predicted != labels. For a loss between 0 and 1, use ltt with an (m, L) mask as where=.",
)
_BELOW_INFINITY = values.Requirement(
    lambda confidence: confidence < math.inf,
    "be below +inf, which is the cutoff that accepts nothing",
    "Clip it, here and for new examples, as np.minimum(confidence, 1e30) does.",
)


def selective(
    confidence: ArrayLike,
    wrong: ArrayLike,
    cutoffs: ArrayLike,
    alpha: ArrayLike,
    *,
    delta: ArrayLike,
    method: Method = "holm",
    where: ArrayLike | None = None,
) -> RiskControl:
    """The lowest cutoff at which the error rate among accepted examples is shown to be at most `alpha`.

    Accept an example if `confidence >= result.value`. For independent, identically distributed examples and
    cutoffs fixed without them, the chance of returning a cutoff whose error rate exceeds `alpha` is at most
    `delta` (Angelopoulos et al. 2021). A cutoff that accepts n examples, k of them wrong, has the p-value
    `P(Binomial(n, alpha) <= k)`. The error rate need not fall as the cutoff rises.

    For a precision of `1 - alpha`, pass the positive class's score and `wrong = labels == 0`.

    Paper: <https://arxiv.org/abs/2110.01052>

    Args:
        confidence: `(m,)` numbers below `+inf`, of which a larger one is more confident. With x64 off they
            are compared in float32, which tells logits apart better than probabilities near 1.
        wrong: `(m,)` booleans: whether each prediction is an error.
        cutoffs: `(L,)` candidates, in any order. Each one that you add makes the test a little stricter.
        alpha: Target error rates in (0, 1).
        delta: The scalar failure probability, in (0, 1).
        method: As for `ltt`. `"fixed_sequence"` goes down from the highest cutoff and stops at the first
            failure, so the highest must accept enough examples to pass.
        where: `(m,)` mask of the examples that count.

    Returns:
        The cutoff as `value`. If none passes it is `+inf`, which accepts nothing, and `index` is L.

    >>> confidence = jnp.arange(100.0)
    >>> print(jc.risk.selective(confidence, confidence < 40, [0, 25, 50, 75], 0.1, delta=0.1).value)
    50.0
    """
    convert.option(method, "method", METHODS)
    if len(shape := shapes.of(cutoffs, "cutoffs")) != 1 or shape == (0,):
        raise ValueError(
            f"cutoffs must list one or more candidates, such as np.linspace(0.5, 1, 51), got shape {shape}."
        )
    labelled.same_order(confidence=confidence, wrong=wrong, where=where)
    confidence, where = arguments.masked_vector(confidence, "confidence", where)
    _BELOW_INFINITY.check(confidence, "confidence", where=where)
    wrong = convert.floats(wrong, "wrong")
    shapes.same(confidence=confidence, wrong=wrong)
    _WRONG.check(wrong, "wrong", where=where)
    arguments.vector(cutoffs, "cutoffs")
    # Rounded up, a float64 cutoff would turn away the float64 confidences that tie with it.
    rounded_down, _ = rounding.bracket(convert.view(cutoffs, "cutoffs"))
    failure = read_probability(delta, "delta")
    return _selective(confidence, wrong, rounded_down, read_alpha(alpha), failure.value, where, method)


@jax.jit(static_argnames="method")
@on_whole_arrays
def _selective(
    confidence: Array,
    wrong: Array,
    cutoffs: Array,
    exact_alpha: ExactAlpha,
    delta: Array,
    where: Array | None,
    method: str,
) -> RiskControl:
    m = len(confidence)
    size = len(cutoffs)
    confidence = at_least_float32(confidence)
    cutoffs = cutoffs.astype(confidence.dtype)
    order = jnp.argsort(-cutoffs).astype(jnp.int32)  # the highest first
    accepted_from = count_below(-cutoffs[order], -confidence)
    cell = 2 * accepted_from + (wrong == 1).astype(accepted_from.dtype)
    counts = jnp.ones_like(wrong, jnp.int32) if where is None else where.astype(jnp.int32)
    right, errors = jax.ops.segment_sum(counts, cell, 2 * size).reshape(size, 2).cumsum(0, jnp.int32).T

    def pvalues(alpha: Array) -> Array:
        one = jax.vmap(lambda counts: binomial.cdf(counts[0], counts[1], alpha, m))
        return map_blocks(one, (errors, right + errors), block_size(16 * math.isqrt(m)))

    p = map_entries(pvalues, lax.stop_gradient(exact_alpha.value))
    passes = getattr(multiple_tests, method)(p, delta.astype(p.dtype))
    bad = any_unmasked(~(_BELOW_INFINITY.holds(confidence) & _WRONG.holds(wrong)), where)
    bad |= jnp.isnan(cutoffs).any() | jnp.isnan(exact_alpha.value) | jnp.isnan(delta)
    lowest_passing = order[size - 1 - jnp.argmax(passes[..., ::-1], axis=-1)]
    return chosen(cutoffs, jnp.where(passes.any(axis=-1), lowest_passing, size), bad)
