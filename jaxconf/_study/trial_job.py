"""A user's trial as a job for the runner: which trials run together, and which one after another."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxconf._kernels import jaxprs
from jaxconf._kernels.blocks import block_size
from jaxconf._kernels.retrace import Traced, trace
from jaxconf._study.runner import Jobs

_CPU_BATCH = 64  # more trials at once gain nothing on a CPU


def trial_jobs(
    key: Array,
    trial: Callable[[Array, Any], Any],
    arguments: Sequence[Any],
    num_trials: int,
    batch_size: int | None,
    mesh: Mesh | None,
) -> tuple[Jobs, Traced]:
    """A job of `trial(fold_in(key, i), argument)` for each of the `arguments`, and the trial as traced.

    The arguments are pytrees that differ only in the values of their leaves.
    """
    traced = trace(trial, key, arguments[0])
    on_cpu, solves = jax.default_backend() == "cpu", jaxprs.calls_lapack(traced.computation)

    def job(key: Array, argument: Any, numbers: Array) -> Any:
        # The arrays of a mesh's devices have types of their own, so a trial is traced there again.
        one = traced if mesh is None else trace(trial, key, argument)

        def together(numbers: Array) -> Any:
            return jax.vmap(lambda i: one(jax.random.fold_in(key, i), argument))(numbers)

        def in_turn(numbers: Array) -> Any:
            safe = one._replace(computation=jaxprs.one_matrix_at_a_time(one.computation))
            return lax.map(lambda i: safe(jax.random.fold_in(key, i), argument), numbers)

        # LAPACK takes the matrices of a batch one by one anyway, and a loop compiles sooner.
        if not solves:
            return together(numbers)
        return in_turn(numbers) if on_cpu else lax.platform_dependent(numbers, cpu=in_turn, default=together)

    fitting = block_size(jaxprs.largest_array(traced.computation), 2**18)
    block = batch_size or (min(fitting, _CPU_BATCH) if on_cpu else fitting.elsewhere)
    jobs = [Partial(job, key, argument) for argument in arguments]
    return Jobs(list(jobs), 1 if on_cpu and solves else min(block, num_trials)), traced
