"""Running a job's numbered trials or splits: on one device, on every core of a CPU, or over a mesh.

An eager study runs them part by part and joins the results on the host, so memory does not grow with their
number and its programs serve any number. Under a caller's transform they make one loop.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from threadpoolctl import threadpool_limits

from jaxconf._inputs import convert
from jaxconf._kernels.jaxprs import calls_lapack, calls_python
from jaxconf._kernels.retrace import transformed
from jaxconf._study.loops import Job, Loop, in_one_loop, on_devices
from jaxconf._study.parts import Joined, Task, join, run_parts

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
