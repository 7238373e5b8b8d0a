"""The scores that need no ranking of the labels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.label_ranks import first_true
from jaxconf._kernels.placement import whole_rows
from jaxconf.scores._guard import guard

LOGITS = values.Requirement(
    lambda logits: values.FINITE.holds(logits.max(axis=-1)),
    "have a finite largest entry in each row",
    "A row with a +inf logit or only -inf logits has no softmax.",
)


def lac(probs: ArrayLike) -> Array:
    """`1 - p_y`, which gives the smallest sets on average if the probabilities are right.

    In float32 every p below 3e-8 scores exactly 1, so a threshold of 1 admits all those labels. `calibrate`,
    `Calibrator` and `compare` keep them apart under the built-in rules that select a score. So does `nll`.

    Sadinle, Lei and Wasserman (2019),
    [Least Ambiguous Set-Valued Classifiers with Bounded Error Levels](https://arxiv.org/abs/1609.00451).

    Calibrated on exchangeable examples, its sets cover at least `1 - alpha`.

    >>> print(jc.scores.lac([0.5, 0.25, 0.25]))
    [0.5  0.75 0.75]
    """
    return _lac(arguments.probabilities(probs, "probs"))


@jax.jit
def _lac(probs: Array) -> Array:
    probs = at_least_float32(probs)
    return guard(probs, 1 - probs)


def nll(logits: ArrayLike) -> Array:
    """`-log_softmax(logits)`: the order of `lac`, kept where `1 - p` would round to 0 or 1.

    A logit of `-inf` scores `+inf`. A row needs a finite largest logit. The labels must exclude each other:
    for a mask, or labels of which several can be true, use `sigmoid_nll`.

    The sets are those of Sadinle, Lei and Wasserman (2019),
    [Least Ambiguous Set-Valued Classifiers with Bounded Error Levels](https://arxiv.org/abs/1609.00451).

    Calibrated on exchangeable examples, its sets cover at least `1 - alpha`.

    >>> print(jc.scores.nll([0.0, -200.0, -300.0]))
    [  0. 200. 300.]
    """
    logits = arguments.per_label(logits, "logits")
    if logits.shape[-1] == 1:
        raise ValueError(
            f"logits has shape {logits.shape}, and the softmax of one logit is always 1. For the sigmoid "
            "logits of a mask, use scores.sigmoid_nll. For a binary classifier's logit z, stack [0 * z, z] "
            "on the last axis."
        )
    LOGITS.check(logits, "logits")
    return _nll(logits)


@jax.jit
def _nll(logits: Array) -> Array:
    logits = at_least_float32(whole_rows(logits))
    largest = logits.max(axis=-1, keepdims=True)
    top = first_true(logits == largest)

    def others(start: int, stop: int) -> Array:
        """Leaving the largest term out of the sum lets log1p tell confident rows apart."""
        is_top = jax.nn.one_hot(top - start, stop - start, dtype=logits.dtype)
        return jnp.exp(logits[..., start:stop] - largest) - is_top

    return (largest - logits) + jnp.log1p(_sum_pairs(others, logits.shape[-1]))


def _sum_pairs(terms: Callable[[int, int], Array], size: int) -> Array:
    """The sum of `terms(0, size)` in a fixed tree, where XLA's own order would depend on the batch's shape.

    Asking for each half separately keeps the whole out of memory.
    """
    half = size // 2
    first, second = terms(0, size - half), terms(half, size)
    if size % 2:  # both hold the middle term
        first = jnp.where(jnp.broadcast_to(jnp.arange(size - half) < half, first.shape), first, 0)
    pairs = first + second
    return pairs if size <= 2 else _sum_pairs(lambda start, stop: pairs[..., start:stop], size - half)


def sigmoid_nll(logits: ArrayLike) -> Array:
    """`-log_sigmoid(logits)`, for the pixels of a mask or for labels of which several can be true.

    Each entry is scored by itself, in the order that `lac` gives `sigmoid(logits)`. That order is kept where
    the sigmoid would round to 0 or 1. For a binary classifier's one logit z, give `[0 * z, z]` to `nll`.

    Calibrated on exchangeable examples, its sets hold all the true entries with probability at least
    `1 - alpha`. With `rules.MissRate` they miss at most a share `alpha` of them on average.

    >>> print(jc.scores.sigmoid_nll([jnp.inf, -200.0, -300.0]))
    [  0. 200. 300.]
    """
    return _sigmoid_nll(values.NUMBER.check(arguments.per_label(logits, "logits"), "logits"))


@jax.jit
def _sigmoid_nll(logits: Array) -> Array:
    logits = at_least_float32(logits)
    return guard(logits, jax.nn.softplus(-logits), values.NUMBER)


def margin(probs: ArrayLike) -> Array:
    """The largest other probability, minus `p_y`.

    Löfström et al. (2015), Bias Reduction through Conditional Conformal Prediction.

    Calibrated on exchangeable examples, its sets cover at least `1 - alpha`.

    >>> print(jc.scores.margin([0.625, 0.25, 0.125]))
    [-0.375  0.375  0.5  ]
    """
    return _margin(arguments.probabilities(probs, "probs"))


@jax.jit
def _margin(probs: Array) -> Array:
    probs = at_least_float32(whole_rows(probs))
    top = jax.nn.one_hot(probs.argmax(axis=-1), probs.shape[-1], dtype=bool)
    second = jnp.where(top, 0, probs).max(axis=-1, keepdims=True)
    return guard(probs, jnp.where(top, second, probs.max(axis=-1, keepdims=True)) - probs)


KERNELS: dict[object, Callable[[Array], Array]] = {lac: _lac, nll: _nll, margin: _margin}
