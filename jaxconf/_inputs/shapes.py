"""Rules on shapes. Shapes are known under `jit` too, so these always raise."""

from typing import TypeVar

import jax
import numpy as np
from jax import Array

from jaxconf._inputs import convert

T = TypeVar("T")


def of(x: object, name: str) -> tuple[int, ...]:
    """The shape of `x`, without copying an array."""
    if isinstance(x, Array) or (isinstance(x, np.ndarray) and x.dtype != object):
        return x.shape
    return convert.view(x, name).shape


def mask_rank(where: object) -> int:
    """The number of axes of a `where=`, which says where the examples lie. Without one, they lie on one."""
    return 1 if where is None else len(of(where, "where"))


def vector(x: T, name: str) -> T:
    """One entry for each example of one experiment."""
    shape = of(x, name)
    if len(shape) != 1:
        raise ValueError(
            f"{name} must be 1-D, got shape {shape}. Flatten a column with ravel(), pick true-label "
            "scores with scores.at_labels, or use jax.vmap for a batch of experiments."
        )
    within_size_limit(shape[0], f"len({name})")
    return x


def within_size_limit(m: int, name: str) -> None:
    """Raise if m + 1 would not fit int32, in which ranks are computed."""
    if not jax.export.is_symbolic_dim(m) and m > convert.MAX_EXAMPLES:
        raise ValueError(f"{name} is {int(m):,}, past the limit of m + 1 < 2**31; use a random subsample.")


def same(**arrays: Array) -> None:
    """Raise unless these all have one shape."""
    if len({x.shape for x in arrays.values()}) > 1:
        found = ", ".join(f"{name} has shape {x.shape}" for name, x in arrays.items())
        raise ValueError(f"Shapes and lengths must match, one entry per example: {found}.")


def label_axis(x: Array, name: str) -> Array:
    """`x`, which must have a last axis with at least one label."""
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"{name} must have shape (..., K), one entry per label, got shape {x.shape}.")
    return x


def threshold(q: Array, name: str, other: Array, other_name: str) -> None:
    """Refuse a threshold whose axes could be read either as alphas or as labels or examples."""
    if 0 < q.ndim < other.ndim:
        raise ValueError(
            f"{name} of shape {q.shape} is ambiguous against {other_name} of shape {other.shape}: it must be "
            f"a scalar or have at least {other.ndim} axes. Write {name}[:, None, None] for several alphas, "
            f"{name}[None, :] for one threshold per label, or {name}[:, None] for one per example."
        )
    last_axes = zip(reversed(q.shape), reversed(other.shape), strict=False)
    broadcasts = all(a == b or 1 in (a, b) for a, b in last_axes)
    if not broadcasts:
        raise ValueError(
            f"{name} of shape {q.shape} does not broadcast against {other_name} of shape {other.shape}. "
            f"Give alphas axes of their own, as in {name}[:, None]."
        )
