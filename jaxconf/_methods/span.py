"""From a user's features to a good basis of their span, which is all that a conditional threshold depends on.

Concrete features are eliminated by NumPy in float64, before they are rounded, and nothing is compiled for it.
Traced ones are eliminated by JAX in its own floats.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._inputs import convert
from jaxconf._kernels import elimination
from jaxconf._kernels.elimination import Span
from jaxconf._kernels.placement import on_whole_arrays

_REMEDY = (
    "Subtract a typical value from years or timestamps before taking powers or products, use orthogonal "
    "polynomials for a high degree, or leave out the columns that others nearly determine."
)


def span_of(features: object, test: object, where: Array | None) -> Span:
    """The span of a constant and the `(m, d)` features, with `(..., d)` test features in its basis."""
    pair = convert.view(features, "features"), convert.view(test, "test_features")
    narrow = any(convert.is_floating(x) and x.dtype.itemsize < 8 for x in pair)
    if narrow or not on_host(pair, where):  # equal examples must stay equal, so both are rounded or neither
        pair = convert.floats(pair[0], "features"), convert.floats(pair[1], "test_features")
    if not on_host(pair, where):
        return _traced_span(*pair, where, narrow)
    span = _host_span(*pair, where, narrow)
    if not span.rank_is_clear:
        raise ValueError(
            f"The rank of the features cannot be told in {'float32' if narrow else 'float64'}: some column "
            f"is within a few roundings of a combination of the others, but may not be one. {_REMEDY}"
        )
    return _without_a_dropped_feature(span)


def _without_a_dropped_feature(span: Span) -> Span:
    """Most features span a constant already, and the solver should not pay for the one that was added.

    Only one is removed, so that features of one shape compile two programs at most.
    """
    dropped = np.flatnonzero(~span.features.any(axis=1))[-1:]
    fields = ("features", "test", "pivots", "whole")
    return span._replace(**{name: np.delete(getattr(span, name), dropped, axis=0) for name in fields})


def survives_rounding(features: Array, where: Array | None) -> bool:
    """Whether concrete features keep their rank, and keep it clear, in JAX's floats."""
    features = jax.device_get(features)
    given, rounded = span_of(features, features[:0], where), convert.floats(features, "features")
    if rounded.dtype == features.dtype:
        return True
    left = _host_span(rounded, rounded[:0], where, rounded.dtype.itemsize < 8)
    return bool(left.rank_is_clear and left.features.any(axis=1).sum() >= given.features.any(axis=1).sum())


def on_host(*arrays: object) -> bool:
    """Whether NumPy can read them."""
    leaves = jax.tree.leaves(arrays)
    return not convert.traced(leaves) and all(getattr(x, "is_fully_addressable", True) for x in leaves)


@np.errstate(all="ignore")
def _host_span(features: Array, test: Array, where: Array | None, narrow: bool) -> Span:
    """`narrow` says that the features have been rounded to float32."""
    arrays = np.asarray(features, float), np.asarray(test, float), jax.device_get(where)
    return _span(*arrays, narrow, np)


@jax.jit(static_argnames="narrow")
@on_whole_arrays
@jax.default_matmul_precision("highest")
def _traced_span(features: Array, test: Array, where: Array | None, narrow: bool) -> Span:
    features, test = lax.stop_gradient((features.astype(float), test.astype(float)))
    return _span(features, test, where, narrow, jnp)


def _span(features: Any, test: Any, where: Any, narrow: bool, xp: Any) -> Span:
    test = test.reshape(math.prod(test.shape[:-1]), test.shape[-1])
    # Without a constant the guarantee is only for tilts, and centred features have no positive one.
    features, test = (xp.pad(x, ((0, 0), (1, 0)), constant_values=1) for x in (features, test))
    counted = features if where is None else xp.where(where[:, None], features, 0)
    finite = xp.isfinite(counted).all()
    span = elimination.span(
        xp.pad(xp.where(finite, counted, 0).T, ((0, 0), (0, 1))).copy(),
        test.T.copy(),
        np.dtype(np.float32) if narrow else features.dtype,
        jax.dtypes.canonicalize_dtype(float),
        xp,
    )
    return span._replace(rank_is_clear=span.rank_is_clear & finite)
