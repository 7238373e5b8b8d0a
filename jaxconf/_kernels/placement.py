"""Moving arrays between the layouts that users bring and those that the kernels need."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._kernels.tracing import is_tracer

P = ParamSpec("P")
T = TypeVar("T")


def gathered(tree: T) -> T:
    """Replicate the arrays that an Explicit mesh has split: JAX will not sort or scatter across one."""
    return jax.tree.map(lambda x: _gather_from(0, x) if isinstance(x, Array) else x, tree)


def whole_rows(x: Array) -> Array:
    """`x` with its last axis `gathered`. The examples stay on their devices."""
    return _gather_from(x.ndim - 1, x)


def _gather_from(axis: int, x: Array) -> Array:
    spec = tuple(jax.typeof(x).sharding.spec)
    if not any(spec[axis:]):
        return x
    sharding: Any = (jax.typeof(x) if is_tracer(x) else x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec[:axis])))


def on_whole_arrays(kernel: Callable[P, T]) -> Callable[P, T]:
    """`kernel`, on its `gathered` arguments. It goes beneath `jax.jit`."""

    @functools.wraps(kernel)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        return kernel(*gathered(args), **gathered(kwargs))

    return wrapped


def varying_as(start: T, *inputs: Any) -> T:
    """The `start` of a loop over `inputs`, with the type that its steps will have. No value changes.

    It takes on their mesh, which `vmap` needs, and inside `shard_map` it varies by device wherever they do.
    """
    on_mesh = [x for x in jax.tree.leaves((start, inputs)) if not jax.typeof(x).sharding.mesh.empty]
    if not on_mesh:
        return start
    zero = jnp.stack([jnp.zeros_like(x, jnp.int32).sum() for x in on_mesh]).sum()

    def retyped(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jnp.where(zero > 0, x, x)
        return x | (zero > 0) if x.dtype == bool else x - zero.astype(x.dtype)  # a sum would lose -0.0

    return jax.tree.map(retyped, start)


def placed(tree: T, sharding: jax.NamedSharding) -> T:
    """Move the arrays that already have a home to `sharding`. `jit` places the others by itself."""

    def place(x: Any) -> Any:
        # A tracer is never split here: under vmap, device_put would split its batch axis instead.
        moves = sharding.is_fully_replicated if is_tracer(x) else getattr(x, "committed", False)
        return jax.device_put(x, sharding) if moves else x

    return jax.tree.map(place, tree)
