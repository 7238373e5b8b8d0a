"""Full conformal prediction by refitting with each candidate."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxconf._inputs import convert, features, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.blocks import block_size, int_sum, map_blocks
from jaxconf._kernels.jaxprs import can_hang_on_cpu
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.retrace import PyTree, retrace, trace
from jaxconf._methods.cross import from_counts

Fit = Callable[[Array, Array], Array]

_FITS_INT32 = values.Requirement(
    lambda x: abs(x) < 2**31, "fit in 32 bits while x64 is off", "Subtract an offset, or pass floats."
)


def pvalues(
    fit_and_score: Fit,
    x: ArrayLike,
    y: ArrayLike,
    test_x: ArrayLike,
    candidates: ArrayLike,
    *,
    key: Array | None = None,
) -> Array:
    """Full conformal p-values, from one fit per test example and candidate (Vovk, Gammerman and Shafer 2005).

    If the examples are exchangeable and the fit ignores their order, `pvalue_mask` keeps the true label with
    probability at least `1 - alpha`, and exactly that with a key. All preprocessing and tuning that looks at
    these examples belongs inside the fit. Only the candidates are judged: for real targets, round `y` to the
    grid of candidates and report the cells of those that are kept, the outer two unbounded.

    Args:
        fit_and_score: Fits a model to the m + 1 rows of `(x, y)` and returns a score for each; larger is
            worse. Equal rows must score alike, up to rounding. Each call traces and compiles it as it is
            now, so put repeated calls under your own `jit`.
        x: `(m, ...)` features.
        y: `(m, ...)` labels or targets.
        test_x: `(n, ...)` features.
        candidates: `(K, ...)` labels or targets to try for every test example.
        key: A random key to break ties as `randomized_pvalues` does, with one U per example.

    Returns:
        `(n, K)` p-values. NaN, which keeps the candidate, where a score is NaN and for traced bad input.

    >>> def distance_from_mean(x, y):
    ...     return jnp.abs(y - y.mean())
    >>> print(jc.full.pvalues(distance_from_mean, jnp.zeros(3), [1, 2, 3], jnp.zeros(1), [2, 9]))
    [[1.   0.25]]
    """
    labelled.same_rows(x=x, y=y)
    if not callable(fit_and_score):
        raise TypeError(f"fit_and_score must be a function of (x, y), got {type(fit_and_score).__name__}.")
    features.same_columns(features.column_names(x), features.column_names(test_x))
    x, test_x = _stackable(x=x, test_x=test_x)
    y, candidates = _stackable(y=y, candidates=candidates)
    if x.shape[0] != y.shape[0]:
        raise ValueError(f"x and y must have one row per example, got shapes {x.shape} and {y.shape}.")
    shapes.within_size_limit(x.shape[0], "len(x)")
    args = convert.optional_key(key), jax.tree.map(_static, fit_and_score), x, y, test_x, candidates
    traced = trace(_pvalues, *args)
    if not can_hang_on_cpu(traced.computation):
        return traced.call(traced.program(), *args)
    looped = traced.never_hanging()

    def on_any_device(*args: PyTree) -> Array:
        return lax.platform_dependent(cpu=lambda: looped(*args), default=lambda: traced(*args))

    return retrace(on_any_device, *args)(*args)


def _static(leaf: Any) -> Any:
    """A function as an argument that `jit` takes. One that cannot be hashed is known by its identity."""
    if not callable(leaf):
        return leaf
    return Partial(leaf if isinstance(leaf, Hashable) else leaf.__call__)


def _stackable(**inputs: ArrayLike) -> list[Array]:
    """Finite arrays whose rows have one shape and are rounded alike. Integers stay integers if all are."""
    arrays = {name: convert.view(x, name) for name, x in inputs.items()}
    if any(map(convert.is_floating, arrays.values())):
        arrays = dict(zip(inputs, convert.comparable(**inputs), strict=True))
    if any(x.ndim == 0 for x in arrays.values()) or len({x.shape[1:] for x in arrays.values()}) > 1:
        found = " and ".join(str(x.shape) for x in arrays.values())
        raise ValueError(
            f"{' and '.join(arrays)} must be arrays of rows of one shape, got shapes {found}. "
            "Add a leading axis to a single row."
        )
    for name, x in arrays.items():
        if convert.is_floating(x):
            values.FINITE.check(x, name)
        elif x.dtype != jax.dtypes.canonicalize_dtype(x.dtype):
            _FITS_INT32.check(x, name)
    return [convert.array(x, name) for name, x in arrays.items()]


@on_whole_arrays
def _pvalues(key: Array | None, fit: Fit, x: Array, y: Array, test_x: Array, candidates: Array) -> Array:
    m = x.shape[0]

    def compare(row: Array, candidate: Array) -> tuple[Array, Array, Array]:
        rows, labels = _appended(x, row), _appended(y, candidate)
        scores = fit(rows, labels)
        if getattr(scores, "shape", None) != (m + 1,):
            raise ValueError(
                f"fit_and_score must return one score for each row that it is given, shape ({m + 1},), "
                f"got {getattr(scores, 'shape', type(scores).__name__)}."
            )
        # A matrix product can round the last row differently from an equal one, and so break their tie.
        copies = _equals_last(rows) & _equals_last(labels)
        scores, own = jnp.where(copies, scores[-1], scores), scores[-1]
        bad = jnp.isnan(scores).any() | ~(jnp.isfinite(rows).all() & jnp.isfinite(labels).all())
        return int_sum(scores[:-1] >= own), int_sum(scores[:-1] > own), bad

    def each_candidate(row: Array) -> tuple[Array, Array, Array]:
        return map_blocks(jax.vmap(lambda y: compare(row, y)), candidates, block_size(x.size))

    at_least, above, bad = map_blocks(
        jax.vmap(each_candidate), test_x, block_size(x.size * candidates.shape[0])
    )
    return jnp.where(bad, jnp.nan, from_counts(key, at_least, above, jnp.int32(m), jnp.result_type(float)))


@jax.numpy_dtype_promotion("standard")
def _appended(rows: Array, row: Array) -> Array:
    return jnp.concatenate([rows, row[None]])


def _equals_last(rows: Array) -> Array:
    return (rows == rows[-1:]).all(axis=tuple(range(1, rows.ndim)))
