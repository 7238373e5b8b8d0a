"""Running a job's numbered trials or splits: on one device, on every core of a CPU, or over a mesh.

An eager study runs them part by part and joins the results on the host, so memory does not grow with their
number and its programs serve any number. Under a caller's transform they make one loop.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from threadpoolctl import threadpool_limits

from jaxconf._inputs import convert
from jaxconf._kernels.blocks import cached_count
from jaxconf._kernels.jaxprs import calls_lapack, calls_python
from jaxconf._kernels.placement import placed
from jaxconf._kernels.retrace import Traced, retrace, trace, transformed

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


_QUEUED = 1024  # parts that an executor holds at once


class Task(NamedTuple):
    """One cell of a study. `run(first, count)` gives the results of that many trials, and maybe of more."""

    run: Callable[[int, int], Any]
    part_size: int  # in trials


class Part(NamedTuple):
    task: int
    rows: range  # among the task's trials
    results: Any


def run_parts(
    tasks: Sequence[Task], numbers: range, progress: bool, executor: Executor | None = None
) -> Generator[Part, None, None]:
    """The tasks take turns, so that an error in the last one shows early. Closing this cancels the rest."""
    pending: deque[tuple[int, range, Future]] = deque()
    submit, ahead = (_run_now, 1) if executor is None else (executor.submit, _QUEUED)
    x64 = jax.config.values["jax_enable_x64"]

    with _progress_bar(len(tasks) * len(numbers)) if progress else contextlib.nullcontext() as bar:

        def oldest() -> Part:
            task, rows, future = pending.popleft()
            results = future.result()
            if bar is not None:
                jax.block_until_ready(results)
                bar.update(len(rows))
            return Part(task, rows, results)

        try:
            for turn in range(-(-len(numbers) // min(task.part_size for task in tasks))):
                for i, (run, count) in enumerate(tasks):
                    if rows := range(len(numbers))[turn * count : (turn + 1) * count]:
                        pending.append((i, rows, submit(_run, run, numbers[rows.start], len(rows), x64)))
                    if len(pending) > ahead:  # JAX runs the newer part while the caller reads the older
                        yield oldest()
            while pending:
                yield oldest()
        finally:
            for *_, future in pending:
                future.cancel()


def _run(run: Callable[[int, int], Any], first: int, count: int, x64: bool) -> Any:
    with jax.enable_x64(x64):  # another thread or process does not share the caller's setting
        return run(first, count)


def _run_now(fn: Callable[..., Any], *args: Any) -> Future:
    future = Future()
    future.set_result(fn(*args))
    return future


def _progress_bar(total: int) -> Any:
    from tqdm.auto import tqdm  # the `progress` extra

    return tqdm(total=total)


class Joined(NamedTuple):
    """A task's results as NumPy arrays, and the devices that computed them if they were tied to those."""

    results: Any
    home: jax.sharding.Sharding | None = None

    def on_device(self) -> Any:
        return jax.tree.map(self._put, self.results)

    def _put(self, x: np.ndarray | Array) -> Array:
        if self.home is None:
            return x if isinstance(x, Array) else jax.device_put(x)
        if _is_key(x):
            return jax.device_put(x, self.home)
        # Across processes `device_put` compares their copies, and finds a NaN or a rounded float64 unequal.
        values = np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
        return jax.make_array_from_callback(values.shape, self.home, lambda _: values)


def join(parts: Iterable[Part], total: int) -> list[Joined]:
    """For each task, the results of all its trials. A part is copied into place as soon as it is ready."""

    def allocate(x: Array) -> np.ndarray:
        x = _plain(x)
        return np.empty((total, *x.shape[1:]), x.dtype)

    def typed(whole: Any, x: Array) -> Any:
        return jax.random.wrap_key_data(whole, impl=jax.random.key_impl(x)) if _is_key(x) else whole

    arrays: dict[int, list[np.ndarray]] = {}
    joined: dict[int, Joined] = {}
    for task, rows, results in parts:
        leaves, structure = jax.tree.flatten(results)
        if task not in arrays:
            arrays[task] = list(map(allocate, leaves))
        for whole, x in zip(arrays[task], leaves, strict=True):
            whole[rows.start : rows.stop] = np.asarray(_plain(x))[: len(rows)]
        if rows.stop == total:
            joined[task] = Joined(structure.unflatten(map(typed, arrays[task], leaves)), _home(leaves))
    return [joined[task] for task in sorted(joined)]


def _is_key(x: np.ndarray | Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _plain(x: Array) -> Array:
    return jax.random.key_data(x) if _is_key(x) else x


def _home(leaves: list[Array]) -> jax.sharding.Sharding | None:
    """The devices that hold the arrays, if they are tied to them, for a replicated array of any shape."""
    for x in leaves[:1]:
        if isinstance(x.sharding, jax.NamedSharding):
            return x.sharding.update(spec=jax.P())
        if x.committed:
            return x.sharding
    return None


_PARTS = 20  # into which a compiled job is cut, for the progress bar and for Ctrl-C


def run_in_blocks(
    job: Job, total: int, block: int, mesh: Mesh | None, progress: bool, arrange: Callable[[Any], Any]
) -> Any:
    """`arrange(job(arange(total)))`, for a job that jits its own parts.

    Unless they are traced, `arrange` gets the results as NumPy arrays.
    """

    def run(first: int) -> Any:
        return job(np.arange(first, first + block, dtype=np.int32))  # pyright: ignore[reportArgumentType]

    # A job may also close over a tracer, which only its results show.
    if mesh is None and not transformed(job) and not convert.traced(head := run(0)):
        task = Task(lambda first, _: run(first) if first else head, block)
        (joined,) = join(run_parts([task], range(total), progress), total)
    else:
        (joined,) = run_compiled([Jobs([job], block)], range(total), mesh, progress)
    return joined._replace(results=arrange(joined.results)).on_device()


class Jobs(NamedTuple):
    """Jobs that differ only in the values of their leaves, and so share a program."""

    each: list[Job]
    block: int


def run_compiled(
    work: Iterable[Jobs], numbers: range, mesh: Mesh | None, progress: bool, threads: int | None = None
) -> list[Joined]:
    """The results of every job on `numbers`. On a CPU, each of up to `threads` cores runs a block at a time.

    The user's code is traced on the caller's thread, while other threads compile the programs before it.
    """
    mesh, threads = None if mesh is None else convert.mesh(mesh), min(_cores(), threads or _cores())
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        groups, compiling = [], []
        for each, block in work:
            groups.append(Jobs(jobs := on_devices(each, mesh), block))
            if not transformed(jobs) and not transformed(
                (loop := Loop.of(jobs[0], block, mesh)).traced.consts
            ):
                compiling.append((jobs, loop, pool.submit(loop.lowered(jobs[0]))))

        if len(compiling) < len(groups):
            if progress:
                raise ValueError("progress=True cannot report from inside jit or vmap; leave it out there.")
            return [Joined(in_one_loop(job, numbers, block, mesh)) for jobs, block in groups for job in jobs]

        tasks, count = [], -(-len(numbers) // max(_PARTS, 4 * threads))
        for jobs, loop, program in compiling:
            tasks += [Task(partial(loop.run, program.result(), job), loop.part_size(count)) for job in jobs]
        shared = threads > 1 and all(_shares_cores(loop, program.result()) for _, loop, program in compiling)
        if shared and any(calls_lapack(loop.traced.computation) for _, loop, _ in compiling):
            stack.enter_context(threadpool_limits(1, "blas"))  # its threads would compete with the trials
        return join(run_parts(tasks, numbers, progress, pool if shared else None), len(numbers))


def _cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _shares_cores(loop: Loop, program: jax.stages.Compiled) -> bool:
    """Whether several threads may run it at once. Collectives and a user's callbacks need one order."""
    devices = {device for x in jax.tree.leaves(program.input_shardings) for device in x.device_set}
    return [device.platform for device in devices] == ["cpu"] and not calls_python(loop.traced.computation)
