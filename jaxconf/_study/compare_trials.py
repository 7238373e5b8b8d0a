"""Any methods on freshly drawn data, over a grid of settings."""

import contextlib
import inspect
import os
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxconf._inputs import convert
from jaxconf._kernels.retrace import Traced
from jaxconf._study.grid import Cell, Grid, all_floats, cells, describe, read_grid
from jaxconf._study.runner import Jobs, Task, run_compiled, run_parts
from jaxconf._study.simulate import trial_jobs
from jaxconf._study.trials import Report, Trials, check_names, naming, on_the_grid, read_report

Trial = Callable[..., Mapping[str, Mapping[str, Any]]]


def compare_trials(
    key: Array,
    trial: Trial,
    *,
    num_trials: int,
    grid: Mapping[str, Iterable[Any]] | None = None,
    static: Iterable[str] = (),
    start: int = 0,
    jit: bool = True,
    executor: Executor | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Trials:
    """Run a simulation in every cell of a grid, and tabulate its methods with Monte Carlo errors.

    Trial i gets `jax.random.fold_in(key, i)` in every cell, so cells and methods are paired, and one trial
    can be run again by hand. If the trials draw everything from their keys, they are independent, and the
    errors measure how a mean would change with new data and refitted models.

    Args:
        key: A random key of JAX's default kind.
        trial: A function `(key, **cell)` that returns `{method: {quantity: number}}`, such as
            `{"split": metrics.evaluate(intervals, test_y)}`. A quantity may be a short vector, and methods
            need not report the same ones.
        num_trials: How many trials to run in each cell.
        grid: For each of the trial's settings, a list of values. Every combination is a cell. An axis of
            floats is traced, so its values share a program. Each value of any other axis compiles its own.
        static: Axes of floats that the trial needs as Python numbers, for a shape or an `if`.
        start: The number of the first trial, to cut a study into jobs or extend it; see `Trials.merge`.
        jit: If False, the trial is plain Python, such as scikit-learn, and gets the grid's values as they
            are. `np.random.default_rng(jax.random.key_data(key).tolist())` gives it a NumPy generator.
        executor: With `jit=False`, any `concurrent.futures.Executor` to run the trials on, such as a process
            pool or a Dask client's `get_executor()`.
        mesh: Devices to spread compiled trials over. Without one, a CPU runs them on all its cores.
        progress: Show a tqdm bar. Not available under `jax.jit`.

    >>> def trial(key, *, m, alpha):
    ...     scores = jax.random.uniform(key, (m,))
    ...     return {"split": {"coverage": jc.quantile_threshold(scores, alpha)}}
    >>> grid = {"m": [19], "alpha": [0.1, 0.2]}
    >>> result = jc.compare_trials(jax.random.key(0), trial, num_trials=2000, grid=grid)
    >>> print(result.values["split"]["coverage"].shape, result.summary()["coverage"].round(2))
    (1, 2, 2000) [0.9 0.8]
    """
    key, grid, total = convert.key(key), read_grid(grid), convert.integer(num_trials, "num_trials", 1)
    first = convert.integer(start, "start", 0, convert.MAX_EXAMPLES - total)
    numbers, fixed = range(first, first + total), [static] if isinstance(static, str) else list(static)
    _check_trial(trial, grid)
    if unknown := [name for name in fixed if name not in grid]:
        raise ValueError(f"static names {unknown[0]!r}, which is not one of the grid's axes {list(grid)}.")
    if jit:
        if executor is not None:
            raise ValueError(
                "An executor runs plain Python: pass jit=False. The trial may jit its own parts."
            )
        traced = [name for name, values in grid.items() if all_floats(values) and name not in fixed]
        return on_the_grid(_run_traced(key, trial, grid, traced, numbers, mesh, progress), grid, numbers)
    if mesh is not None or convert.traced(key):
        raise ValueError("jit=False runs plain Python, so not on a mesh or under jit; use executor= instead.")
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise TypeError(f"executor must be an instance of concurrent.futures.Executor, got {executor!r}.")
    return on_the_grid(run_plain(key, trial, grid, numbers, executor, progress), grid, numbers)


def _check_trial(trial: Trial, grid: Grid) -> None:
    if not callable(trial):
        raise TypeError(f"trial must be a function (key, **cell), got {type(trial).__name__}.")
    signature = inspect.signature(trial)
    try:
        signature.bind_partial(None, **grid)  # so that a misspelt name is blamed before the missing one
        signature.bind(None, **grid)
    except TypeError as error:
        raise TypeError(
            f"The trial must take a key and the grid's names {list(grid)}, but takes "
            f"({', '.join(signature.parameters)}): {error}."
        ) from None


def _run_traced(
    key: Array, trial: Trial, grid: Grid, traced: list[str], numbers: range, mesh: Mesh | None, progress: bool
) -> list[Report]:
    """Each cell's report. Cells that differ only in the `traced` axes share a program."""
    static = {name: values for name, values in grid.items() if name not in traced}
    floats = cells({name: tuple(float(str(x)) for x in grid[name]) for name in traced})
    seen = set()

    def report(cell: Cell, key: Array, floats: Cell) -> Report:
        with _explained(traced):
            returned = trial(key, **cell, **floats)
        return read_report(returned)

    def work() -> Iterator[Jobs]:
        for cell in cells(static):
            first = {name: values[0] for name, values in grid.items()} | cell
            with naming(f"every trial{f' of the cell {describe(first)}' * bool(first)}"):
                jobs, one = trial_jobs(key, partial(report, cell), floats, len(numbers), None, mesh)
                seen.update((name, x.shape) for (_, name), x in one.shapes.items())
                check_names(seen, grid)
            _check_random(one)
            yield jobs

    reports = [joined.results for joined in run_compiled(work(), numbers, mesh, progress)]
    as_run = [*static, *traced]
    places = np.arange(len(reports)).reshape([len(grid[name]) for name in as_run])
    return [reports[i] for i in places.transpose([as_run.index(name) for name in grid]).flat]


@contextlib.contextmanager
def _explained(traced: list[str]) -> Iterator[None]:
    """Name the remedies for a trial that cannot be traced. NumPy and others raise errors of their own."""
    remedy = "If the trial uses NumPy, scikit-learn or other plain Python, pass jit=False to compare_trials."
    if traced:
        remedy += f" If it needs one of {traced} as a Python number, name that in static=."
    try:
        yield
    except jax.errors.JAXTypeError as error:
        raise TypeError(f"The trial needs concrete values, so JAX cannot trace it. {remedy}") from error
    except Exception as error:
        error.add_note(remedy)
        raise


def _check_random(trial: Traced) -> None:
    key = trial.computation.invars[0]
    if not any(x is key for equation in trial.computation.eqns for x in equation.invars):
        warnings.warn(
            "The trial does not use its key, so all its trials are the same. Compiled trials draw from "
            "np.random only once: draw from the key, or pass jit=False.",
            stacklevel=6,
        )


_PARTS = 1000  # of a whole study: enough for a cluster, and few enough that sending them costs little
_IMPORT = uuid.uuid4(), os.getpid()  # a forked process inherits this, and any other makes its own


def run_plain(
    key: Array,
    trial: Callable[..., Any],
    grid: Grid,
    numbers: range,
    executor: Executor | None,
    progress: bool,
) -> list[Report]:
    """Each cell's report, with a first axis of trials. A quantity that a trial leaves out is NaN there."""
    each = cells(grid)
    count = min(-(-len(numbers) * len(each) // _PARTS), _PARTS)
    tasks = [Task(_Cell(trial, cell, convert.key_to_host(key), _IMPORT).run, count) for cell in each]
    reports: list[Report] = [OrderedDict() for _ in each]
    seen = set()
    with contextlib.closing(run_parts(tasks, numbers, progress, executor)) as parts:
        for cell, rows, results in parts:
            for row, report in zip(rows, results, strict=True):
                with naming(_place(numbers[row], each[cell])):
                    if new := {(name, x.shape) for (_, name), x in report.items()} - seen:
                        check_names(seen := seen | new, grid)
                    _write(reports[cell], row, report, len(numbers))
    return reports


def _write(whole: Report, row: int, report: Report, total: int) -> None:
    for name, x in report.items():
        if name not in whole:
            whole[name] = np.full((total, *x.shape), np.nan)
        if x.shape != (earlier := whole[name].shape[1:]):
            raise ValueError(
                f"{name[1]!r} of {name[0]!r} has shape {x.shape}, but had shape {earlier} before. "
                "Keep its length fixed; for coverage by group, pass num_groups=."
            )
        whole[name][row] = x


def _place(number: int, cell: Cell) -> str:
    return f"trial {number}" + f" of the cell {describe(cell)}" * bool(cell)


@dataclass(frozen=True)
class _Cell:
    """What a worker needs. It holds no JAX array, so it pickles without touching a device."""

    trial: Callable[..., Any]
    settings: Cell
    key: tuple[np.ndarray, str]
    caller: tuple[uuid.UUID, int]

    def run(self, first: int, count: int) -> list[Report]:
        if self.caller == _IMPORT and os.getpid() != _IMPORT[1]:
            raise RuntimeError(
                "The executor forked its workers, and JAX can hang in a forked process. Make the pool with "
                'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")).'
            )
        key, reports = convert.key_from_host(self.key), []
        for i in range(first, first + count):
            with naming(_place(i, self.settings)):
                report = read_report(self.trial(jax.random.fold_in(key, i), **self.settings))
            reports.append(OrderedDict((name, np.array(x, float)) for name, x in report.items()))
        return reports
