"""Estimating how the classes' frequencies have changed, from a model's predicted labels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap

from jaxconf._inputs import arguments, convert, labelled, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.blocks import size_or_inf
from jaxconf._kernels.placement import on_whole_arrays


def label_shift_weights(
    cal_pred: ArrayLike,
    cal_labels: ArrayLike,
    test_pred: ArrayLike,
    *,
    num_labels: int,
    where: ArrayLike | None = None,
) -> Array:
    """Each class's frequency in unlabelled test data over that in labelled data (Lipton et al. 2018).

    It solves `C w = mu` and clips at 0. `C[j, k]` is the share of the labelled rows that are predicted j and
    have label k, and `mu[j]` the share of the test rows that are predicted j. If the inputs of each class
    have kept their law, the estimate tends to the true weights as both sets grow. So the coverage of
    `rules.LabelShift` with it is approximate.

    Paper: <https://arxiv.org/abs/1802.03916>

    Args:
        cal_pred: `(m,)` predicted labels, such as `probs.argmax(axis=-1)`, on rows not trained on.
        cal_labels: `(m,)` their true labels.
        test_pred: `(n,)` the same model's predicted labels on the test data.
        num_labels: K; static under `jit`.
        where: `(m,)` mask of the labelled rows that count.

    Returns:
        `(K,)` weights. If C is singular that is an error, or NaN for traced input.

    >>> labels, pred = [0] * 5 + [1] * 5, [0, 0, 0, 0, 1, 0, 1, 1, 1, 1]
    >>> weights = jc.label_shift_weights(pred, labels, [0] * 7 + [1] * 13, num_labels=2)
    >>> print(f"{weights[0]:.3f} {weights[1]:.3f}")
    0.500 1.500
    """
    labelled.same_order(cal_pred=cal_pred, cal_labels=cal_labels, where=where)
    size = convert.integer(num_labels, "num_labels", 1, 2**15)
    shape = shapes.of(shapes.vector(cal_labels, "cal_labels"), "cal_labels")
    where, test_shape = arguments.where(where, shape), shapes.of(test_pred, "test_pred")[:1]
    if not test_shape or size_or_inf(test_shape[0]) == 0:
        raise ValueError("test_pred is empty; pass the predicted label of each test example.")
    labels = arguments.indices(cal_labels, "cal_labels", shape, size, where)
    predicted = arguments.indices(cal_pred, "cal_pred", shape, size, where)
    weights, counts = _weights(
        predicted, labels, arguments.indices(test_pred, "test_pred", test_shape, size), where, size
    )
    if not convert.traced(weights) and np.isnan(weights).any():
        raise ValueError(f"The weights cannot be estimated: {_why_singular(np.asarray(counts))}")
    return weights


def _why_singular(counts: np.ndarray) -> str:
    remedy = "Add labelled rows, merge classes, or use rules.ByClass, which needs no weights."
    for axis, fault in enumerate(("is absent from cal_labels", "is never predicted in cal_pred")):
        if len(missing := np.flatnonzero(counts.sum(axis) == 0)):
            return f"class {missing[0]} {fault}. {remedy}"
    k = abs(np.linalg.svd(counts / counts.sum(0))[2][-1]).argmax()
    return f"the predictions do not tell class {k} from a mix of the others. {remedy}"


@jax.jit(static_argnums=4)
@on_whole_arrays
def _weights(
    predicted: Array, labels: Array, test: Array, where: Array | None, size: int
) -> tuple[Array, Array]:
    counted = jnp.ones_like(labels, bool) if where is None else where
    counts = jnp.zeros((size, size), jnp.int32).at[predicted, labels].add(counted.astype(jnp.int32))
    mu = jnp.zeros(size, jnp.int32).at[test].add(1).astype(float) / test.shape[0]
    # With each column divided by its class's share, a rare class does not make C look singular.
    per_class = counts.sum(axis=0).astype(float)
    confusion = counts.astype(float) / jnp.maximum(per_class, 1)[None]
    # Two batched LAPACK calls at once can wait for each other for ever.
    test_shares, _, rank, _ = sequential_vmap(jnp.linalg.lstsq)(confusion, mu)
    bad = (rank < size) | (counted & ((predicted < 0) | (labels < 0))).any() | (test < 0).any()
    return jnp.where(bad, jnp.nan, jnp.maximum(test_shares, 0) * per_class.sum() / per_class), counts
