"""Monte Carlo over any function of a key, and how such a trial becomes a job for the runner."""

import zlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.tree_util import Partial

from jaxconf._inputs import convert
from jaxconf._kernels import checks, jaxprs
from jaxconf._kernels.blocks import block_size
from jaxconf._kernels.retrace import PyTree, Traced, trace, transformed
from jaxconf._kernels.tracing import is_tracer
from jaxconf._study.runner import Jobs, platform_of, run_compiled

Trial = Callable[[Array, PyTree], PyTree]  # of a key and one more argument

_CPU_BATCH = 64  # more trials at once gain nothing on a CPU
_CACHED_ELEMENTS = 2**18  # in the largest array of a CPU's batch
_KEYS_TO_TELL_APART = 8  # two traces can agree on a count by chance


def simulate(
    key: Array,
    trial: Callable[[Array], PyTree],
    *,
    num_trials: int,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> PyTree:
    """Run independent trials in batches, so that memory does not grow with their number.

    Trial i gets `jax.random.fold_in(key, i)` whatever the batch size or mesh. `trial` must be pure JAX. Each
    call traces and compiles it afresh. For a table of methods over a
    grid of settings, use `compare_trials`.

    On a CPU every core runs trials, and those that solve linear systems run one at a time on each. BLAS is
    held to one thread meanwhile; for a build on OpenMP, set `OMP_NUM_THREADS=1` yourself. The last bits of a
    float result can depend on the batch size.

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
    key = convert.key(key)
    total = convert.integer(num_trials, "num_trials", 1)
    if batch_size is not None:
        batch_size = convert.integer(batch_size, "batch_size", 1)
    if mesh is not None:
        mesh = convert.mesh(mesh)
    if not isinstance(trial, Partial):
        trial = Partial(trial)

    def call(key: Array, trial: Partial) -> PyTree:
        return trial(key)

    traced = trace_twice(call, key, trial, remedy="Draw from the key instead.")
    (job,), block = trial_jobs(call, traced, key, [trial], mesh, batch_size=batch_size, most_at_once=total)
    threads = None if batch_size is None else batch_size // block
    return run_compiled(job, total, block, mesh, progress, threads=threads)


def trial_jobs(
    trial: Trial,
    traced: Traced,
    key: Array,
    arguments: Sequence[PyTree],
    mesh: Mesh | None,
    *,
    batch_size: int | None = None,
    most_at_once: int = convert.MAX_EXAMPLES,
) -> Jobs:
    """A job of `trial(fold_in(key, i), argument)` for each of the `arguments`.

    Those are pytrees that differ only in the values of their leaves, and `traced` is the trial on the first.
    """
    on_cpu = platform_of(mesh, key, arguments[0], traced.consts) == "cpu"
    solves = jaxprs.calls_lapack(traced.computation)

    def job(key: Array, argument: PyTree, numbers: Array) -> PyTree:
        # The arrays of a mesh's devices have types of their own, so a trial is traced there again.
        one_trial = traced if mesh is None else trace(trial, key, argument)

        def together(numbers: Array) -> PyTree:
            return jax.vmap(lambda i: one_trial(jax.random.fold_in(key, i), argument))(numbers)

        def in_turn(numbers: Array) -> PyTree:
            looped = one_trial.never_hanging()
            return lax.map(lambda i: looped(jax.random.fold_in(key, i), argument), numbers)

        if not solves:
            return together(numbers)
        # LAPACK takes the matrices of a batch one by one anyway, and a loop compiles sooner.
        if on_cpu:
            return in_turn(numbers)
        return lax.platform_dependent(numbers, cpu=in_turn, default=together)

    fitting = block_size(jaxprs.largest_array(traced.computation), _CACHED_ELEMENTS)
    if on_cpu and solves:
        block = 1
    elif batch_size is not None:
        block = batch_size
    elif on_cpu:
        block = min(fitting, _CPU_BATCH)
    else:
        block = fitting.elsewhere
    return Jobs([Partial(job, key, argument) for argument in arguments], min(block, most_at_once))


def trace_twice(trial: Trial, key: Array, argument: PyTree, *, remedy: str) -> Traced:
    """The traced trial, unless its Python gives other numbers the second time, as `np.random` does."""
    first = trace(trial, key, argument)
    before = _constants_now(first)
    second = trace(trial, key, argument)
    after = _constants_now(second)
    if len(before) == len(after) and all(map(_same_constant, before, after)):
        return first

    changed_in_place = not all(map(_same_constant, before, _constants_now(first)))
    if changed_in_place or not _same_results(first, second, key, argument):
        raise ValueError(
            "The trial gives other numbers each time that it is traced, as np.random or a clock would. A "
            f"compiled trial runs its Python only then, so all trials would share them. {remedy}"
        )
    return first


def _constants_now(traced: Traced) -> list[Array | int]:
    """Its JAX arrays, which cannot change, and a checksum of each number and NumPy array."""
    return [
        x if isinstance(x, Array) else zlib.crc32(np.asarray(x).tobytes())
        for x in jaxprs.constants(traced.computation)
    ]


def _same_constant(a: Array | int, b: Array | int) -> bool:
    if a is b:
        return True
    if is_tracer(a) or is_tracer(b):  # a caller's transform has no values to compare
        return True
    if isinstance(a, Array) and isinstance(b, Array):
        return _same_array(a, b)
    return isinstance(a, int) and isinstance(b, int) and a == b


def _same_array(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    with jax.ensure_compile_time_eval():
        return bool(jnp.all((a == b) | ((a != a) & (b != b))))


def _same_results(first: Traced, second: Traced, key: Array, argument: PyTree) -> bool:
    """Whether two traces that differ still compute the same. Checkify, for one, numbers what it traces."""
    if transformed(key, argument, first.consts, second.consts):
        return False
    if jax.tree.structure(first.shapes) != jax.tree.structure(second.shapes):
        return False
    programs = []
    for traced in (first, second):
        if checks.can_be_carried_out(traced.computation):  # a user's own checks cannot run as they are
            traced = checks.carried_out(traced, (key, argument), checks.has_failed)
        programs.append((traced, traced.never_hanging().program()))
    for trial_key in jax.random.split(key, _KEYS_TO_TELL_APART):
        a, b = (jax.tree.leaves(traced.call(program, trial_key, argument)) for traced, program in programs)
        if not all(map(_same_array, a, b)):
            return False
    return True
