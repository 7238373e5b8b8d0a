"""From the scores of all labels to those of the true ones."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, labelled
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import take_labels


def at_labels(scores: ArrayLike, labels: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Each example's score at its own label: `(..., K)` and `(...)` give `(...)`.

    An example that `where`, in the labels' shape, leaves out may hold anything and gives 0. A traced label
    outside 0..K-1 gives NaN.

    >>> print(jc.scores.at_labels([[0.25, 0.75], [0.5, 0.125]], [0, 1]))
    [0.25  0.125]
    """
    labelled.same_order(scores=scores, labels=labels, where=where)
    scores = arguments.per_label(scores, "scores")
    where = arguments.where(where, scores.shape[:-1])
    labels = arguments.indices(labels, "labels", scores.shape[:-1], scores.shape[-1], where)
    return pick(scores, labels, where)


@jax.jit
def pick(scores: Array, labels: Array, where: Array | None) -> Array:
    """The kernel of `at_labels`."""
    picked = jnp.where(labels < 0, jnp.nan, take_labels(scores, labels))
    return picked if where is None else jnp.where(where, picked, 0)
