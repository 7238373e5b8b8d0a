"""Monte Carlo over any function of a key."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxconf._inputs import convert
from jaxconf._kernels import jaxprs
from jaxconf._kernels.blocks import block_size
from jaxconf._kernels.retrace import Traced, trace
from jaxconf._study.runner import Jobs, run_compiled


def simulate(
    key: Array,
    trial: Callable[[Array], Any],
    *,
    num_trials: int,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Any:
    """Run independent trials in batches, so that memory does not grow with their number.

    Trial i gets `jax.random.fold_in(key, i)` whatever the batch size or mesh. `trial` must be pure JAX. Each
    call traces and compiles it afresh. For a table of methods over a
    grid of settings, use `compare_trials`.

    On a CPU every core runs trials, and those that solve linear systems run one at a time on each.

    Args:
        key: A random key of JAX's default kind. Draws from an `rbg` key depend on the batch size.
        trial: A function from a key to a pytree of arrays.
        num_trials: How many trials to run.
        batch_size: The most trials that one device runs at once. By default as many as suit the size of
            their arrays, and on a CPU at most 64 for each core.
        mesh: Devices to spread the trials over. The result is replicated on all of them.
        progress: Show a tqdm bar. Not available under `jit`.

    Returns:
        The trials' results, stacked along a new first axis.

    >>> def trial(key):
    ...     scores = jax.random.uniform(key, (20,))
    ...     return jc.set_mask(scores[19], jc.quantile_threshold(scores[:19], 0.1))
    >>> print(f"{jc.simulate(jax.random.key(0), trial, num_trials=2000).mean():.1f}")
    0.9
    """
    if not callable(trial):
        raise TypeError(f"trial must be a function of a key, got {type(trial).__name__}.")
    key, total = convert.key(key), convert.integer(num_trials, "num_trials", 1)
    limit = None if batch_size is None else convert.integer(batch_size, "batch_size", 1)
    trial = trial if isinstance(trial, Partial) else Partial(trial)
    jobs, _ = trial_jobs(key, lambda key, trial: trial(key), [trial], total, limit, mesh)
    threads = None if limit is None else limit // jobs.block
    (joined,) = run_compiled([jobs], range(total), mesh, progress, threads)
    return joined.on_device()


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
