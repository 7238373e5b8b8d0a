"""Running a job's numbered trials or splits: on one device, on every core of a CPU, or over a mesh.

A job is a callable pytree from the numbers of some trials to their results, each of which depends on its
number alone. It is always called on a *block* of one size, and the last block may overrun. A *step* is one
block on every device, and a *part* is as many steps as run before the host sees their results.

An eager study runs part by part and joins the results on the host, so memory does not grow with the number
of trials and one program serves any number. Under a caller's transform they make one loop.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, as_completed, wait
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, Sharding
from threadpoolctl import threadpool_limits

from jaxconf._inputs import convert
from jaxconf._kernels.blocks import cached_count
from jaxconf._kernels.jaxprs import calls_lapack, calls_python
from jaxconf._kernels.placement import placed
from jaxconf._kernels.retrace import PyTree, retrace, trace, transformed
from jaxconf._kernels.tracing import is_tracer

Job = Callable[[Array], PyTree]
Step = Callable[[Array], PyTree]  # from a step's number to the results of one device's block

_PART_SECONDS = 0.1  # long enough to hide the cost of a call, and short enough for Ctrl-C
_PARTS_ACROSS_HOSTS = 20


class Jobs(NamedTuple):
    """Jobs that differ only in the values of their leaves, and so share a program."""

    each: list[Job]
    block: int


def run_in_blocks(
    job: Job, total: int, block: int, mesh: Mesh | None, progress: bool, arrange: Callable[[PyTree], PyTree]
) -> PyTree:
    """`arrange(job(arange(total)))`, for a job that jits its own parts.

    Unless they are traced, `arrange` gets the results as NumPy arrays.
    """

    def run_block(first: int) -> PyTree:
        return job(np.arange(first, first + block, dtype=np.int32))  # pyright: ignore[reportArgumentType]

    def parts(results: PyTree) -> Iterator[Part]:
        for first in range(0, total, block):
            stop = min(first + block, total)
            following = run_block(stop) if stop < total else None  # JAX runs it while these are copied
            yield Part(0, range(first, stop), results)
            results = following

    if mesh is None and not transformed(job):
        head = run_block(0)
        if not convert.traced(head):  # a job may also close over a tracer, which only its results show
            results, home = _join(parts(head), total, progress)
            return _put(arrange(results), home)
    return run_compiled(job, total, block, mesh, progress, arrange=arrange)


def run_compiled(
    job: Job,
    total: int,
    block: int,
    mesh: Mesh | None,
    progress: bool,
    *,
    threads: int | None = None,
    arrange: Callable[[PyTree], PyTree] = lambda results: results,
) -> PyTree:
    """`arrange(job(arange(total)))`, with the job compiled into a loop."""
    mesh = None if mesh is None else convert.mesh(mesh)
    if not transformed(job):
        loop = Loop(Jobs([job], block), mesh)
        if not transformed(loop.traced.consts):
            with Programs([loop], threads) as programs:
                results, home = _join(programs.run([[range(total)]]), total, progress)
            return _put(arrange(results), home)
    return _put(arrange(in_one_loop(job, range(total), block, mesh, progress)), None)


# Compiled loops


class Loop:
    """Jobs in a loop that takes its number of steps as an argument."""

    def __init__(self, jobs: Jobs, mesh: Mesh | None) -> None:
        def program(job: Job, first: Array, steps: Array) -> PyTree:
            return _walk(_any_number_of_steps, job, first, steps, jobs.block, mesh)

        self.jobs: list[Job] = _on_devices(jobs.each, mesh)
        self.trials_per_step = jobs.block * _num_devices(mesh)
        traced = trace(program, self.jobs[0], np.int32(0), np.int32(0))
        self.traced = traced._replace(consts=_on_devices(traced.consts, mesh))

    def lower(self) -> jax.stages.Lowered:
        return self.traced.lower(self.jobs[0], np.int32(0), np.int32(0))

    def run(self, program: jax.stages.Compiled, job: Job, numbers: range) -> PyTree:
        steps = _divide_up(len(numbers), self.trials_per_step)
        return jax.block_until_ready(self.traced.call(program, job, np.int32(numbers.start), np.int32(steps)))

    def part_size(self, wanted: int) -> int:
        """About `wanted` trials, in whole steps for whose results the program has room."""
        steps = max(1, _divide_up(wanted, self.trials_per_step))
        rooms = [len(x) for x in jax.tree.leaves(self.traced.shapes)]
        return min([steps * self.trials_per_step, *rooms])


class Programs(contextlib.ExitStack):
    """Loops that are compiled side by side. On a CPU, each of up to `threads` cores then runs a part."""

    def __init__(self, loops: Iterable[Loop], threads: int | None = None) -> None:
        super().__init__()
        self._loops = loops
        self._threads = min(_num_cores(), threads or _num_cores())
        self._compiled: list[tuple[Loop, jax.stages.Compiled]] = []
        self._pool = ThreadPoolExecutor(self._threads)
        self.callback(self._pool.shutdown, cancel_futures=True)

    def run(self, numbers: Sequence[Sequence[range]]) -> Generator["Part", None, None]:
        """The results of each job, counted through all the loops, on its `numbers`. They come in order."""
        if not self._compiled:
            # Tracing and lowering read the caller's settings, so only the compiling goes to other threads.
            compiling = [(loop, self._pool.submit(loop.lower().compile)) for loop in self._loops]
            self._compiled = [(loop, future.result()) for loop, future in compiling]

        jobs = [(loop, program, job) for loop, program in self._compiled for job in loop.jobs]
        tasks = [self._task(*job, own) for job, own in zip(jobs, numbers, strict=True)]
        with contextlib.ExitStack() as stack:
            pool = None
            if self._threads > 1 and all(_can_share_cores(*compiled) for compiled in self._compiled):
                pool = self._pool
                if any(calls_lapack(loop.traced.computation) for loop, _ in self._compiled):
                    stack.enter_context(_ONE_BLAS_THREAD.held())  # its threads would compete with the trials
            yield from run_parts(tasks, pool, queued=2 * self._threads, in_order=True)

    def _task(self, loop: Loop, program: jax.stages.Compiled, job: Job, numbers: Sequence[range]) -> "Task":
        run = partial(loop.run, program, job)
        total = sum(map(len, numbers))
        if len({device.process_index for device in _devices(program)}) > 1:
            # The hosts must cut the same parts, so their clocks get no say.
            size = loop.part_size(total // _PARTS_ACROSS_HOSTS)
            return Task(run, numbers, smallest_part=size, largest_part=size)
        fair_share = loop.part_size(total // (4 * self._threads))
        return Task(run, numbers, smallest_part=loop.trials_per_step, largest_part=fair_share)


def in_one_loop(job: Job, numbers: range, block: int, mesh: Mesh | None, progress: bool) -> PyTree:
    """All the results, for a caller's transform. It may differentiate them, so the steps are fixed."""
    if progress:
        raise ValueError("progress=True cannot report from inside jit or vmap; leave it out there.")
    trials_per_device = _divide_up(len(numbers), _num_devices(mesh))
    steps = _divide_up(trials_per_device, block)
    even_block = _divide_up(trials_per_device, steps)

    def fixed_steps(step: Step, _: Array) -> PyTree:
        return lax.map(step, jnp.arange(steps, dtype=jnp.int32))

    def program(job: Job) -> PyTree:
        results = _walk(fixed_steps, job, jnp.int32(numbers.start), jnp.int32(steps), even_block, mesh)
        return jax.tree.map(lambda x: x[: len(numbers)], results)

    job = _on_devices(job, mesh)
    return retrace(program, job)(job)


def _any_number_of_steps(step: Step, steps: Array) -> PyTree:
    """The results of that many steps, at the start of arrays that a cache can hold."""
    traced_step = trace(step, steps)
    room = cached_count(sum(x.size for x in jax.tree.leaves(traced_step.shapes)))

    def write(i: Array, results: PyTree) -> PyTree:
        return jax.tree.map(
            lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, i, 0), results, traced_step(i)
        )

    blank = jax.tree.map(lambda x: lax.broadcast(jnp.zeros_like(x), (room,)), traced_step.shapes)
    return lax.fori_loop(np.int32(0), steps, write, blank)


def _walk(
    loop: Callable[[Step, Array], PyTree], job: Job, first: Array, steps: Array, block: int, mesh: Mesh | None
) -> PyTree:
    """The results from trial `first` on, in order. `loop(step, steps)` stacks the results of the steps."""
    leaves, structure = jax.tree.flatten(job)  # JAX's caches would keep a function that came as an argument

    def on_one_device(leaves: list[Array], first: Array, steps: Array) -> PyTree:
        job = structure.unflatten(leaves)
        device = 0 if mesh is None else lax.axis_index(mesh.axis_names)

        def step(i: Array) -> PyTree:
            blocks_before = i * _num_devices(mesh) + device
            return job(first + blocks_before * block + jnp.arange(block, dtype=jnp.int32))

        def in_order(x: Array) -> Array:
            if mesh is not None:
                x = lax.all_gather(x, mesh.axis_names, axis=1, tiled=True)
            return lax.collapse(x, 0, 2)

        return jax.tree.map(in_order, loop(step, steps))

    if mesh is None:
        return on_one_device(leaves, first, steps)
    spread = jax.shard_map(on_one_device, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    return spread(leaves, first, steps)


def platform_of(mesh: Mesh | None, *inputs: PyTree) -> str:
    """Where JAX will run a program on these inputs."""
    if mesh is not None:
        return mesh.devices.flat[0].platform
    for x in jax.tree.leaves(inputs):
        if isinstance(x, Array) and not is_tracer(x) and x.committed:
            return next(iter(x.devices())).platform
    default = jax.config.values["jax_default_device"] or jax.default_backend()
    return default if isinstance(default, str) else default.platform


def _on_devices(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """The arrays, moved once to where every part of a run reads them."""
    tree = jax.tree.map(lambda x: x if isinstance(x, Array) else jax.device_put(x), tree)
    if mesh is None:
        return tree
    return placed(tree, jax.NamedSharding(mesh, jax.P()))


def _devices(program: jax.stages.Compiled) -> set[jax.Device]:  # pyright: ignore[reportInvalidTypeForm]
    return {device for x in jax.tree.leaves(program.input_shardings) for device in x.device_set}


def _can_share_cores(loop: Loop, program: jax.stages.Compiled) -> bool:
    """Whether several threads may run it at once. Collectives and a user's callbacks need one order."""
    on_one_cpu = [device.platform for device in _devices(program)] == ["cpu"]
    return on_one_cpu and not calls_python(loop.traced.computation)


def _num_devices(mesh: Mesh | None) -> int:
    return 1 if mesh is None else mesh.size


def _num_cores() -> int:
    """Those that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _divide_up(count: int, size: int) -> int:
    return (count + size - 1) // size


class _BlasLimit:
    """One thread for BLAS. The limit is the whole process's, so the last study to end lifts it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limit = contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if self._holders == 0:
                self._limit.enter_context(threadpool_limits(1, "blas"))
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._holders == 0:
                    self._limit.close()


_ONE_BLAS_THREAD = _BlasLimit()


# Parts


class Task(NamedTuple):
    """One cell of a study. `run(numbers)` gives the results of those trials and maybe of more, or `CutShort`.

    Its first part is the smallest. Later ones are multiples of that, sized by how long the last one took.
    """

    run: Callable[[range], PyTree]
    numbers: Sequence[range]
    smallest_part: int  # in trials
    largest_part: int


class CutShort(NamedTuple):
    """The results of a part's first trials, and the error that stopped the next."""

    count_finished: int
    results: PyTree
    error: BaseException


class Part(NamedTuple):
    """Some finished trials of one task."""

    task: int
    numbers: range
    results: PyTree
    seconds: float = 0.0
    error: BaseException | None = None  # that cut it short


def run_parts(
    tasks: Sequence[Task], executor: Executor | None, *, queued: int, in_order: bool, salvage: bool = False
) -> Generator[Part, None, None]:
    """The tasks' results, with up to `queued` parts on the executor at once. Closing this cancels the rest.

    Parts come as they end, or else `in_order` of their start. An error always waits for the parts before it,
    so it is the first of its task. With `salvage`, an error or Ctrl-C also waits for those that have begun.
    """
    sizes = [task.smallest_part for task in tasks]
    x64 = jax.config.values["jax_enable_x64"]
    calls = (partial(_run_part, tasks[i].run, i, numbers, x64) for i, numbers in _take_turns(tasks, sizes))
    if executor is None:
        parts = (part for call in calls for part in _then_its_error(call()))
    else:
        parts = _on_executor(calls, executor, queued, in_order, salvage)

    with contextlib.closing(parts):
        for part in parts:
            sizes[part.task] = _next_size(tasks[part.task], part)
            yield part


def _take_turns(tasks: Sequence[Task], sizes: list[int]) -> Iterator[tuple[int, range]]:
    """A part of each task in turn, so that an error in the last one shows early. `sizes` may change."""
    waiting = deque((i, deque(task.numbers)) for i, task in enumerate(tasks) if task.numbers)
    while waiting:
        i, ranges = waiting.popleft()
        numbers = ranges.popleft()
        part = numbers[: sizes[i]]
        if len(part) < len(numbers):
            ranges.appendleft(numbers[len(part) :])
        if ranges:
            waiting.append((i, ranges))
        yield i, part


def _next_size(task: Task, last: Part) -> int:
    affordable = int(len(last.numbers) * _PART_SECONDS / max(last.seconds, 1e-6))
    size = affordable - affordable % task.smallest_part
    return max(task.smallest_part, min(size, task.largest_part))


def _run_part(run: Callable[[range], PyTree], task: int, numbers: range, x64: bool) -> Part:
    start = time.perf_counter()
    with jax.enable_x64(x64):  # another thread or process does not share the caller's setting
        results = run(numbers)
    seconds = time.perf_counter() - start
    if isinstance(results, CutShort):
        return Part(task, numbers[: results.count_finished], results.results, seconds, results.error)
    return Part(task, numbers, results, seconds)


def _then_its_error(part: Part) -> Iterator[Part]:
    yield part
    if part.error is not None:
        raise part.error


def _has_failed(future: Future[Part]) -> bool:
    return future.done() and (future.exception() is not None or future.result().error is not None)


def _on_executor(
    calls: Iterator[Callable[[], Part]], executor: Executor, queued: int, in_order: bool, salvage: bool
) -> Generator[Part, None, None]:
    started: list[Future[Part]] = []  # and not yet handed on, oldest first
    try:
        while True:
            running = [future for future in started if not future.done()]
            has_error = any(map(_has_failed, started))
            while not has_error and len(running) < queued and (call := next(calls, None)):
                running.append(executor.submit(call))
                started.append(running[-1])
            if not started:
                return
            if not started[0].done():
                wait(running, return_when=FIRST_COMPLETED)

            for future in list(started):
                if not future.done():
                    continue
                may_overtake = not in_order and not _has_failed(future)
                if future is started[0] or may_overtake:
                    started.remove(future)
                    yield from _then_its_error(future.result())
    except (Exception, KeyboardInterrupt):
        if salvage:
            begun = [future for future in started if not future.cancel()]
            for future in as_completed(begun):
                if future.exception() is None:
                    yield future.result()
        raise
    finally:
        for future in started:
            future.cancel()


@contextlib.contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    """A function that counts finished trials."""
    if not shown:
        yield lambda count: None
        return
    from tqdm.auto import tqdm  # the `progress` extra

    with tqdm(total=total) as bar:
        yield bar.update


# Joining the results


def _join(parts: Iterable[Part], total: int, progress: bool) -> tuple[PyTree, Sharding | None]:
    """One task's results as NumPy arrays, and the devices that computed them if they were tied to those."""
    wholes: list[np.ndarray] = []
    latest = None
    with progress_bar(total, progress) as advance:
        for part in parts:
            numbers = part.numbers
            latest = part.results
            leaves = [np.asarray(_key_data(x)) for x in jax.tree.leaves(latest)]
            if not wholes:
                wholes = [np.empty((total, *x.shape[1:]), x.dtype) for x in leaves]
            for whole, x in zip(wholes, leaves, strict=True):
                whole[numbers.start : numbers.stop] = x[: len(numbers)]
            advance(len(numbers))

    models, structure = jax.tree.flatten(latest)
    results = structure.unflatten(map(_typed_like, models, wholes))
    return results, _home(models[0]) if models else None


def _is_key(x: np.ndarray | Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _key_data(x: Array) -> Array:
    """The numbers of random keys, which NumPy cannot hold. Any other array is left as it is."""
    return jax.random.key_data(x) if _is_key(x) else x


def _typed_like(model: Array, whole: np.ndarray) -> np.ndarray | Array:
    if _is_key(model):
        return jax.random.wrap_key_data(jnp.asarray(whole), impl=jax.random.key_impl(model))
    return whole


def _home(x: Array) -> Sharding | None:
    """The devices that hold `x`, if it is tied to them, for a replicated array of any shape."""
    if isinstance(x.sharding, jax.NamedSharding):
        return x.sharding.update(spec=jax.P())
    return x.sharding if x.committed else None


def _put(results: PyTree, home: Sharding | None) -> PyTree:
    """The results as JAX arrays, back on the devices that computed them."""

    def put(x: np.ndarray | Array) -> Array:
        if home is None:
            return x if isinstance(x, Array) else jax.device_put(x)
        if _is_key(x):
            return jax.device_put(x, home)
        # Across processes `device_put` compares their copies, and finds a NaN or a rounded float64 unequal.
        values = np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
        return jax.make_array_from_callback(values.shape, home, lambda _: values)

    return jax.tree.map(put, results)
