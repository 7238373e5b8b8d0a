"""`scores.lac` without its rounding.

In float32, `1 - p` is 1 for every p below 3e-8, and a threshold of 1 admits all those labels. `-p` puts the
labels in the same order and rounds nothing. So a rule that only selects a score is given `-p`, and its
threshold is shown to the user as `1 - p`.
"""

import jax
import numpy as np
from jax import Array

from jaxconf._inputs import arguments
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf.scores._guard import guard


def negated(probs: ArrayLike) -> Array:
    """The score `-p`."""
    return negated_kernel(arguments.probabilities(probs, "probs"))


@jax.jit
def negated_kernel(probs: Array) -> Array:
    probs = at_least_float32(probs)
    return guard(probs, -probs)


def to_lac(negated_scores: Array) -> Array:
    """The scores that `lac` gives, to the bit."""
    return 1 + negated_scores


def from_lac(lac_scores: ArrayLike) -> np.ndarray:
    """For each stored `1 - p`, the largest `-p` that rounds to it, so that no label leaves a set."""
    rounded = np.asarray(lac_scores)
    infinity = rounded.dtype.type(np.inf)
    with np.errstate(invalid="ignore"):
        # Halfway to the next float is where the rounding changes. That point itself may round either way.
        half_step = (np.nextafter(rounded, infinity) - rounded) / 2
        largest = (rounded - 1) + half_step
        rounds_too_high = 1 + largest > rounded
    largest = np.where(rounds_too_high, np.nextafter(largest, -infinity), largest)
    return np.where(np.isfinite(rounded), largest, rounded)
