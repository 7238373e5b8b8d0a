"""The built-in scores on many labels, where the matrix of all scores would be slow to make and large to hold.

The kernels here give what that matrix would, and also whether all the rows that count were valid. So the
outputs need a second look, to name the fault, only when one was not.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf import scores
from jaxconf._calibration import unsaturated
from jaxconf._calibration.keys import SCORING, Stage, key_argument
from jaxconf._calibration.scorer import SetForm
from jaxconf._inputs import convert, values
from jaxconf._kernels.arithmetic import take_labels
from jaxconf._kernels.blocks import block_size, map_blocks
from jaxconf._kernels.label_ranks import PAIRWISE_LABELS
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.scores import _plain, _shortcuts
from jaxconf.scores._labels import pick
from jaxconf.scores._ranked import FORMULAS, Ranked, rule_of

T = TypeVar("T")
Option = TypeVar("Option")
FromMatrix = Callable[[Array, Array, Option], T]  # from a matrix of scores, thresholds and a static option

_BLOCK_ENTRIES = 2**18
_KERNELS = _plain.KERNELS | {unsaturated.negated: unsaturated.negated_kernel}


@pytree_dataclass
@dataclass(frozen=True)
class Unranked:
    """`lac`, `nll` or `margin` with its argument, not yet computed. The methods are those of `Ranked`."""

    score: Callable[[Array], Array] = field(metadata=STATIC)
    outputs: Array

    def rows(self) -> tuple[Array, None]:
        return self.outputs.reshape(-1, self.outputs.shape[-1]), None

    def of_rows(self, outputs: Array, u: None) -> Array:
        return _KERNELS[self.score](outputs)


Deferred = Ranked | Unranked


def defer(
    score: object,
    options: dict[str, Any],
    outputs: Array,
    key: Array | None,
    stage: Stage,
) -> Deferred | None:
    """`score(outputs, **options)`, not yet computed; or None if the kernels here do not apply to it."""
    if not inspect.isfunction(score):
        return None
    # However few the labels, the true label's score needs no matrix.
    if outputs.shape[-1] <= PAIRWISE_LABELS and stage != SCORING:
        return None
    if score in FORMULAS:
        inspect.signature(score).bind(outputs, **options)
        return Ranked.of(FORMULAS[score], outputs, **options, **key_argument(score, key, stage))
    is_on_mesh = jax.typeof(outputs).sharding.mesh.size > 1  # a loop over blocks would gather the outputs
    if score not in _KERNELS or options or is_on_mesh or outputs.shape[-1] == 1:
        return None
    return Unranked(score, outputs)


def true_scores(score: Deferred, labels: Array, where: Array | None) -> Array:
    """`scores.at_labels`, for labels that `arguments.indices` gave."""
    result, is_valid = _true_scores(score, labels, where)
    _check_outputs(score, is_valid, where)
    return result


def sets(score: Deferred, q: Array, nonempty: bool, from_matrix: FromMatrix[bool, Array]) -> Array:
    """What `from_matrix(scores, q, nonempty)` gives."""
    if isinstance(score, Ranked) and q.shape[-1] == 1:
        result, is_valid = _ranked_sets(score, q, nonempty)
    else:
        result, is_valid = _in_blocks(from_matrix, score, q, nonempty)
    _check_outputs(score, is_valid, values.NOT_OFFERED)
    return result


def top_labels(
    score: Deferred, q: Array, form: SetForm, from_matrix: FromMatrix[SetForm, tuple[Array, Array]]
) -> tuple[Array, Array]:
    """The labels and the sizes that `from_matrix(scores, q, form)` gives."""
    if isinstance(score, Ranked) and q.shape[-1] == 1:
        result, is_valid = _ranked_labels(score, q, form)
    else:
        result, is_valid = _in_blocks(from_matrix, score, q, form)
    _check_outputs(score, is_valid, values.NOT_OFFERED)
    return result


def with_matrix(score: Unranked, function: Callable[..., T], *args: Array | None) -> T:
    """`function(scores, *args)` in one program, which need not write the scores out."""
    result, is_valid = _with_matrix(function, score, args)
    _check_outputs(score, is_valid, None)
    return result


@jax.jit(static_argnums=0)
def _with_matrix(
    function: Callable[..., T], score: Unranked, args: tuple[Array | None, ...]
) -> tuple[T, Array]:
    matrix = score.of_rows(score.outputs, None)
    return function(matrix, *args), ~jnp.isnan(matrix[..., 0]).any()  # a bad row is NaN throughout


def _check_outputs(score: Deferred, is_valid: Array, where: values.Where) -> None:
    """Raise as the score itself would, unless a kernel found the outputs valid."""
    if not convert.traced(is_valid) and is_valid:
        return
    if isinstance(score, Ranked):
        rule_of(score.formula).check(score.outputs, "probs", where=where)
    elif score.score is scores.nll:
        _plain.LOGITS.check(score.outputs, "logits", where=where)
    else:
        values.PROBABILITY.check(score.outputs, "probs", where=where)


@jax.jit
def _true_scores(score: Deferred, labels: Array, where: Array | None) -> tuple[Array, Array]:
    if isinstance(score, Ranked):
        flat = _shortcuts.true_scores(score, labels.ravel())
    else:
        flat = _unranked_true_scores(score, labels.ravel(), where)
    # As a matrix of one label, so that `pick` applies the mask and marks the labels that are bad.
    result = pick(flat.reshape(*labels.shape, 1), jnp.minimum(labels, 0), where)
    return result, ~jnp.isnan(result).any()


def _unranked_true_scores(score: Unranked, labels: Array, where: Array | None) -> Array:
    @jax.checkpoint  # or a gradient would keep every block's scores
    def of_block(block: tuple[Array, Array, Array | None]) -> Array:
        rows, labels, where = block
        if where is not None:
            rows = jnp.where(where, rows, 0)
        return take_labels(score.of_rows(rows, None), labels)

    rows, _ = score.rows()
    if where is not None:
        where = where.reshape(-1, 1)
    return map_blocks(of_block, (rows, labels, where), block_size(rows.shape[1], _BLOCK_ENTRIES))


def _flat_thresholds(score: Deferred, q: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Thresholds as `(A, n, 1 or K)`, and a function that gives `(A, n, ...)` results their own axes back."""
    example_shape = score.outputs.shape[:-1]
    alpha_shape = q.shape[: q.ndim - score.outputs.ndim]
    q = jnp.broadcast_to(q, (*alpha_shape, *example_shape, q.shape[-1]))
    flat = q.reshape(math.prod(alpha_shape), math.prod(example_shape), q.shape[-1])

    def unflatten(x: Array) -> Array:
        return x.reshape(*alpha_shape, *example_shape, *x.shape[2:])

    return flat, unflatten


@jax.jit(static_argnums=2)
@on_whole_arrays
def _ranked_sets(score: Ranked, q: Array, nonempty: bool) -> tuple[Array, Array]:
    """The sets, for thresholds that all labels share."""
    q, unflatten = _flat_thresholds(score, q)
    sets, is_valid = _shortcuts.sets(score, q[..., 0].T, nonempty)
    return unflatten(sets), is_valid.all()


@jax.jit(static_argnums=2)
@on_whole_arrays
def _ranked_labels(score: Ranked, q: Array, form: SetForm) -> tuple[tuple[Array, Array], Array]:
    """The fields of `TopLabels`, for thresholds that all labels share."""
    max_size = form.max_size
    assert max_size is not None
    q, unflatten = _flat_thresholds(score, q)
    num_listed = min(max_size, score.outputs.shape[-1])
    (labels, sizes), is_valid = _shortcuts.best_labels(score, q[..., 0].T, num_listed)
    if form.nonempty:
        sizes = jnp.maximum(sizes, 1)
    labels = jnp.pad(labels, ((0, 0), (0, max_size - num_listed)))
    is_member = jnp.arange(max_size)[None, None] < sizes.T[..., None]
    labels = jnp.where(is_member, labels[None], -1)
    return (unflatten(labels), unflatten(sizes.T)), is_valid.all()


@jax.jit(static_argnums=(0, 3))
@on_whole_arrays
def _in_blocks(
    from_matrix: FromMatrix[Option, T], score: Deferred, q: Array, option: Option
) -> tuple[T, Array]:
    """`from_matrix(scores, q, option)`, from a few rows of scores at a time."""
    flat_q, unflatten = _flat_thresholds(score, q)
    num_alphas = len(flat_q)
    examples_share_q = all(size == 1 for size in q.shape[q.ndim - score.outputs.ndim : -1])

    def of_block(block: tuple[tuple[Array, Any], Array | None]) -> tuple[T, Array]:
        rows, own_q = block
        matrix = score.of_rows(*rows)
        block_q = q.reshape(num_alphas, 1, q.shape[-1]) if own_q is None else own_q.swapaxes(0, 1)
        result = from_matrix(matrix, block_q, option)
        examples_first = jax.tree.map(lambda x: x.swapaxes(0, 1), result)
        return examples_first, ~jnp.isnan(matrix[:, 0])

    own_q = None if examples_share_q else flat_q.swapaxes(0, 1)
    limit = block_size(num_alphas * score.outputs.shape[-1], _BLOCK_ENTRIES)
    result, is_valid = map_blocks(of_block, (score.rows(), own_q), limit)
    return jax.tree.map(lambda x: unflatten(x.swapaxes(0, 1)), result), is_valid.all()
