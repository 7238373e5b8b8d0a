"""Working on a few concrete numbers on the host, where each new operation of JAX's would compile."""

from types import ModuleType
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert

T = TypeVar("T")


def on_host_if_concrete(tree: T) -> T:
    """As NumPy arrays, which also combine if they came from different devices."""
    return tree if convert.traced(tree) else jax.device_get(tree)


def array_module(*trees: object) -> ModuleType:
    """`jax.numpy` if anything is traced, and else NumPy."""
    return jnp if convert.traced(trees) else np


def broadcast_to(x: Array, shape: tuple[int, ...]) -> Array:
    """A host array stays on the host, unless `jax.export` has left the shape open."""
    if isinstance(x, Array) or any(map(jax.export.is_symbolic_dim, shape)):
        return jnp.broadcast_to(x, shape)
    return cast(Array, np.broadcast_to(x, shape))


def on_device(tree: T) -> T:
    """With JAX's arrays as leaves, so that no later call has to move them."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(_identity([x for x in leaves if not isinstance(x, Array)]))
    return structure.unflatten(x if isinstance(x, Array) else next(moved) for x in leaves)


@jax.jit
def _identity(arrays: list[Array]) -> list[Array]:
    """One call moves them all, in a tenth of the time that `jax.device_put` takes."""
    return arrays
