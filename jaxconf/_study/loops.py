"""A job in a compiled loop. In each step, every device runs one block of trials.

A job is a callable pytree from the numbers of some trials to their results, each of which depends on its
number alone. It is always called on blocks of one size, and the last may overrun.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxconf._kernels.blocks import cached_count
from jaxconf._kernels.placement import placed
from jaxconf._kernels.retrace import Traced, retrace, trace

Job = Callable[[Array], Any]
Step = Callable[[Array], Any]  # from a step's number to the results of one device's block


class Loop(NamedTuple):
    """A loop that takes its number of steps as an argument, so one program serves any number of trials."""

    traced: Traced
    mesh: Mesh | None
    stride: int  # trials in a step

    @classmethod
    def of(cls, job: Job, block: int, mesh: Mesh | None) -> "Loop":
        def program(job: Job, first: Array, steps: Array) -> Any:
            return _walk(_up_to, job, first, steps, block, mesh)

        traced = trace(program, job, np.int32(0), np.int32(0))
        return cls(traced._replace(consts=on_devices(traced.consts, mesh)), mesh, block * _size(mesh))

    def lowered(self, job: Job) -> Callable[[], jax.stages.Compiled]:
        return self.traced.lower(job, np.int32(0), np.int32(0)).compile

    def part_size(self, wanted: int) -> int:
        """About `wanted` trials, in whole steps for whose results the program has room."""
        rooms = [len(x) for x in jax.tree.leaves(self.traced.shapes)]
        return min([-(-wanted // self.stride) * self.stride, *rooms])

    def run(self, program: jax.stages.Compiled, job: Job, first: int, count: int) -> Any:
        steps = np.int32(-(-count // self.stride))
        return jax.block_until_ready(self.traced.call(program, job, np.int32(first), steps))


def _up_to(step: Step, steps: Array) -> Any:
    """The results of that many steps, at the start of arrays that a cache can hold."""
    step = trace(step, steps)
    room = cached_count(sum(x.size for x in jax.tree.leaves(step.shapes)))

    def write(i: Array, results: Any) -> Any:
        return jax.tree.map(lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, i, 0), results, step(i))

    blank = jax.tree.map(lambda x: lax.broadcast(jnp.zeros_like(x), (room,)), step.shapes)
    return lax.fori_loop(np.int32(0), steps, write, blank)


def in_one_loop(job: Job, numbers: range, block: int, mesh: Mesh | None) -> Any:
    """All the results, for a caller's transform. It may differentiate them, so the steps are fixed."""
    share = -(-len(numbers) // _size(mesh))
    steps = -(-share // block)

    def loop(step: Step, _: Array) -> Any:
        return lax.map(step, jnp.arange(steps, dtype=jnp.int32))

    def program(job: Job) -> Any:
        results = _walk(loop, job, jnp.int32(numbers.start), jnp.int32(steps), -(-share // steps), mesh)
        return jax.tree.map(lambda x: x[: len(numbers)], results)

    return retrace(program, job)(job)


def _walk(
    loop: Callable[[Step, Array], Any], job: Job, first: Array, steps: Array, block: int, mesh: Mesh | None
) -> Any:
    """The results from trial `first` on, in order. `loop(step, steps)` stacks the results of the steps."""

    def on_device(job: Job, first: Array, steps: Array) -> Any:
        device = 0 if mesh is None else lax.axis_index(mesh.axis_names)

        def step(i: Array) -> Any:
            return job(first + (i * _size(mesh) + device) * block + jnp.arange(block, dtype=jnp.int32))

        def in_order(x: Array) -> Array:
            if mesh is not None:
                x = lax.all_gather(x, mesh.axis_names, axis=1, tiled=True)
            return lax.collapse(x, 0, 2)

        return jax.tree.map(in_order, loop(step, steps))

    if mesh is None:
        return on_device(job, first, steps)
    leaves, structure = jax.tree.flatten((job, first, steps))  # JAX's caches would keep the job's function

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def on_each_device(leaves: list[Array]) -> Any:
        return on_device(*structure.unflatten(leaves))

    return on_each_device(leaves)


def _size(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def on_devices(tree: Any, mesh: Mesh | None) -> Any:
    """The arrays, moved once to where every part of a run reads them."""
    tree = jax.tree.map(lambda x: x if isinstance(x, Array) else jax.device_put(x), tree)
    return tree if mesh is None else placed(tree, jax.NamedSharding(mesh, jax.P()))
