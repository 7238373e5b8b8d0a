"""Any methods on freshly drawn data, over a grid of settings.

`compare_trials` reads its arguments, picks an engine for compiled or for plain trials, has it run whatever a
store does not hold already, and lays the results out on the grid.
"""

import contextlib
import inspect
import os
import re
import traceback
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxconf._files.tensor_file import PathLike
from jaxconf._inputs import convert
from jaxconf._kernels import checks
from jaxconf._kernels.retrace import trace, transformed
from jaxconf._study import grid as grids
from jaxconf._study.grid import Cell, Grid, Value
from jaxconf._study.runner import (
    CutShort,
    Jobs,
    Loop,
    Part,
    Programs,
    Task,
    in_one_loop,
    progress_bar,
    run_parts,
)
from jaxconf._study.same_trial import Finished, Run
from jaxconf._study.simulate import trace_twice, trial_jobs
from jaxconf._study.store import Store, check_labels
from jaxconf._study.trials import (
    FAILED,
    MISSING,
    SUCCEEDED,
    CellResults,
    NameCheck,
    Report,
    Reported,
    Trials,
    key_record,
    on_the_grid,
)

Trial = Callable[..., Mapping[str, Mapping[str, Any]]]
Wanted = Sequence[Sequence[range]]  # the numbers of the trials to run in each cell
Floats = dict[str, float]  # a cell's values on the traced axes

_PLAIN_PARTS = 1000  # of a whole study: enough for a cluster, and few enough that sending them costs little
_LARGEST_PLAIN_PART = 1000
_IMPORT = uuid.uuid4(), os.getpid()  # a forked process inherits this, and any other makes its own


def compare_trials(
    key: Array,
    trial: Trial,
    *,
    num_trials: int,
    grid: Mapping[str, Iterable[Value]] | None = None,
    static: Iterable[str] = (),
    start: int = 0,
    jit: bool = True,
    executor: Executor | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
    on_error: Literal["raise", "record"] = "raise",
    store: PathLike | None = None,
) -> Trials:
    """Run a simulation in every cell of a grid, and tabulate its methods with Monte Carlo errors.

    Trial i gets `jax.random.fold_in(key, i)` in every cell, so cells and methods are paired, and one trial
    can be run again by hand. If the trials draw everything from their keys, they are independent, and the
    errors measure how a mean would change with new data and refitted models.

    Args:
        key: A random key of JAX's default kind.
        trial: A function `(key, **cell)` that returns `{method: {quantity: number}}`, such as
            `{"split": metrics.evaluate(intervals, test_y)}`. A quantity may be a short vector or a
            dictionary of numbers, and methods need not report the same ones.
        num_trials: How many trials to run in each cell.
        grid: For each of the trial's settings, a list of values, or a dictionary that names them for tables,
            figures and files. Every combination is a cell. An axis of floats is traced, so its values share
            a program. Each value of any other axis compiles its own.
        static: Axes of floats that the trial needs as Python numbers, for a shape or an `if`.
        start: The number of the first trial, to cut a study into jobs or extend it; see `Trials.merge`.
        jit: If False, the trial is plain Python, such as scikit-learn, and gets the grid's values as they
            are. `np.random.default_rng(jax.random.key_data(key).tolist())` gives it a NumPy generator.
        executor: With `jit=False`, any `concurrent.futures.Executor` to run the trials on, such as a process
            pool or a Dask client's `get_executor()`. Its processes keep JAX on the CPU, unless
            `JAX_PLATFORMS` is set in them.
        mesh: Devices to spread compiled trials over. Without one, a CPU runs them on all its cores.
        progress: Show a tqdm bar. Not available under `jax.jit`.
        on_error: With "raise", the first failed trial raises, with its cell and its number. With "record" it
            is NaN for every method, and is listed in `Trials.failures`. A compiled trial fails wherever it
            gives jaxconf a value that would raise in a plain one. Under your own `jax.jit` it is recorded.
        store: A folder that keeps trials as they finish. A later call runs only the missing and the failed,
            and jobs can share it. It first runs one stored trial of each of its cells again, or else of
            another cell, and refuses the folder if the key, the methods or the numbers differ.

    >>> def trial(key, *, m, alpha):
    ...     scores = jax.random.uniform(key, (m,))
    ...     return {"split": {"coverage": jc.quantile_threshold(scores, alpha)}}
    >>> grid = {"m": [19], "alpha": [0.1, 0.2]}
    >>> result = jc.compare_trials(jax.random.key(0), trial, num_trials=2000, grid=grid)
    >>> print(result.values["split"]["coverage"].shape, result.summary()["coverage"].round(2))
    (1, 2, 2000) [0.9 0.8]
    """
    key = convert.key(key)
    settings = grids.read_grid(grid)
    total = convert.integer(num_trials, "num_trials", 1)
    first = convert.integer(start, "start", 0, convert.MAX_EXAMPLES - total)
    records = convert.option(on_error, "on_error", ("raise", "record")) == "record"
    _check_trial(trial, settings)
    traced_axes = _traced_axes(settings, static)
    _check_where_it_runs(key, jit, executor, mesh)
    if store is not None:
        _check_store(store, settings, mesh)
    study = _Study(key, trial, settings, range(first, first + total), records)

    if not jit:
        return _run(study, _PlainEngine(study, executor, salvage=store is not None), store, progress)

    # A batch's size can change its rounding, so with a store it does not depend on the number of trials.
    most_at_once = total if store is None else convert.MAX_EXAMPLES
    engine = _CompiledEngine(study, traced_axes, mesh, most_at_once)
    if engine.ignores_its_key():
        warnings.warn("The trial does not use its key, so all its trials are the same.", stacklevel=2)
    if engine.is_transformed():
        if store is not None:
            raise ValueError("A store needs concrete results, so it does not work under jit, vmap or grad.")
        return on_the_grid(engine.in_one_loop(progress), settings.labels, key_record(key), engine.checked)
    with engine.programs:
        return _run(study, engine, store, progress)


@dataclass(frozen=True)
class _Study:
    """What the user asked for."""

    key: Array
    trial: Trial
    grid: Grid
    numbers: range
    records_failures: bool

    @cached_property
    def cells(self) -> list[Cell]:
        return self.grid.cells()

    def only_in(self, cell: Cell) -> "_Study":
        """The study in a cell that its grid lacks. Nobody asked for that cell, so its errors do not raise."""
        values = {name: (cell.values[name],) for name in self.grid.values}
        labels = {name: (cell.labels[name],) for name in self.grid.labels}
        return replace(self, grid=Grid(values, labels), records_failures=True)


class _Engine(Protocol):
    """A way to run trials."""

    checked: bool  # whether bad values fail a trial
    store_delay: float  # the seconds for which finished trials may wait to share a file

    def run(self, wanted: Wanted) -> Generator[Finished, None, None]: ...

    def run_in(self, cell: Cell) -> contextlib.AbstractContextManager[Run]:
        """The same way to run them, on a grid of this one cell."""
        ...


def _run(study: _Study, engine: _Engine, folder: PathLike | None, progress: bool) -> Trials:
    numbers = np.arange(study.numbers.start, study.numbers.stop)
    cells = [CellResults.blank(numbers) for _ in study.cells]
    key = key_record(study.key)
    with contextlib.ExitStack() as stack:
        store = None
        if folder is not None:
            store = Store(folder, key, study.grid, engine.checked, engine.store_delay)
            stack.enter_context(store)
            store.resume(cells, engine.run, engine.run_in)

        missing = [_as_ranges(numbers[cell.status == MISSING]) for cell in cells]
        advance = stack.enter_context(progress_bar(_count(missing), progress))
        for finished in stack.enter_context(contextlib.closing(engine.run(missing))):
            with _naming(_place(finished.results.numbers[0], study.cells[finished.cell])):
                cells[finished.cell].add(finished.results)
                if store is not None:
                    store.add(finished)
            advance(len(finished.results.numbers))
    checked = engine.checked if store is None else store.all_checked
    return on_the_grid(cells, study.grid.labels, key, checked)


def _as_ranges(numbers: np.ndarray) -> list[range]:
    """Rising numbers, as runs without a gap."""
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1)
    return [range(run[0], run[-1] + 1) for run in runs if len(run)]


def _count(wanted: Wanted) -> int:
    return sum(len(numbers) for ranges in wanted for numbers in ranges)


# Reading the arguments


def _check_trial(trial: Trial, grid: Grid) -> None:
    if not callable(trial):
        raise TypeError(f"trial must be a function (key, **cell), got {type(trial).__name__}.")
    signature = inspect.signature(trial)
    try:
        signature.bind_partial(None, **grid.values)  # a misspelt name is blamed before the missing one
        signature.bind(None, **grid.values)
    except TypeError as error:
        raise TypeError(
            f"The trial must take a key and the grid's names {list(grid.values)}, but takes "
            f"({', '.join(signature.parameters)}): {error}."
        ) from None


def _traced_axes(grid: Grid, static: Iterable[str]) -> list[str]:
    static = [static] if isinstance(static, str) else list(static)
    for name in static:
        if name not in grid.values:
            raise ValueError(
                f"static names {name!r}, which is not one of the grid's axes {list(grid.values)}."
            )
    return [name for name, values in grid.values.items() if grids.all_floats(values) and name not in static]


def _check_where_it_runs(key: Array, jit: bool, executor: Executor | None, mesh: Mesh | None) -> None:
    if jit and executor is not None:
        raise ValueError("An executor runs plain Python: pass jit=False. The trial may jit its own parts.")
    if not jit and (mesh is not None or convert.traced(key)):
        raise ValueError("jit=False runs plain Python, so not on a mesh or under jit; use executor= instead.")
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise TypeError(f"executor must be an instance of concurrent.futures.Executor, got {executor!r}.")
    if mesh is not None:
        convert.mesh(mesh)


def _check_store(store: object, grid: Grid, mesh: Mesh | None) -> None:
    if not isinstance(store, str | os.PathLike):
        raise TypeError(f"store must be the path of a folder, got {store!r}.")
    if mesh is not None and mesh.is_multi_process:
        raise ValueError(
            "The hosts of a mesh must run the same trials, but could find different ones in a store. Give "
            "each host a mesh of its own devices and its own start=; they can share the folder."
        )
    check_labels(grid.labels)


# What a trial returns, and what it raises


def _read_report(returned: object) -> Report:
    """A trial's `{method: {quantity: number}}`."""
    form = 'A trial must return {method: {quantity: number}}, as in {"split": {"coverage": 0.9}}'
    if not _is_named(returned):
        raise TypeError(f"{form}, got {_brief(returned)}.")
    report: Report = OrderedDict()
    for method, quantities in returned.items():
        if not _is_named(quantities):
            raise TypeError(f"{form}, but {method!r} has {_brief(quantities)}.")
        for quantity, value in quantities.items():
            name = f"{quantity!r} of {method!r}"
            if not isinstance(value, Mapping):
                report[Reported(method, quantity)] = _read_value(value, name, may_be_vector=True)
                continue
            for entry, number in value.items():
                x = _read_value(number, f"{entry!r} in {name}", may_be_vector=False)
                report[Reported(method, quantity, str(entry))] = x
    return report


def _read_value(value: object, name: str, may_be_vector: bool) -> Array | np.ndarray:
    if value is None or isinstance(value, str | Mapping):
        raise TypeError(f"{name} must be a number, got {_brief(value)}. Leave it out, or give NaN.")
    x = convert.view(float(value) if isinstance(value, int) else value, name)
    if x.ndim > (1 if may_be_vector else 0):
        wanted = "a number or a short vector" if may_be_vector else "a number"
        raise ValueError(
            f"{name} must be {wanted}, got shape {x.shape}. Take its mean, or put an axis such as alpha in "
            "the grid."
        )
    # JAX would wrap a large integer around, and a view would keep its base alive.
    return x if isinstance(x, Array) else np.array(x, float)


def _is_named(x: object) -> TypeGuard[Mapping[str, Any]]:
    return isinstance(x, Mapping) and len(x) > 0 and all(isinstance(name, str) for name in x)


def _brief(x: object) -> str:
    if isinstance(x, Mapping):
        return f"a dictionary with the keys {list(x)}"
    return type(x).__name__


def _place(number: int, cell: Cell) -> str:
    return f"trial {number}{grids.describe(cell.labels)}"


@contextlib.contextmanager
def _naming(place: str) -> Iterator[None]:
    """Put a cell or a trial in the errors that it causes. They keep their type and their traceback."""
    try:
        yield
    except Exception as error:
        # Other errors format their message themselves, or another process could not rebuild them from it.
        if type(error) in (ValueError, TypeError, RuntimeError, ZeroDivisionError, AssertionError):
            error.args = (f"In {place}: {error}",)
        else:
            error.add_note(f"This happened in {place}.")
        raise


def _as_record(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


# Compiled trials


class _AlwaysFails(Exception):
    """The trial raised while it was traced, as each plain trial of its cell would. Its cause says why."""


class _TracedTrial:
    """The trial with fixed values on the static axes. The cells that have those share its program."""

    def __init__(self, study: _Study, cells: list[int], traced_axes: list[str]) -> None:
        self.cells = cells
        self._study = study
        self._traced_axes = traced_axes
        self._values = study.cells[cells[0]].values
        self.floats = [
            {name: grids.as_decimal(study.cells[i].values[name]) for name in traced_axes} for i in cells
        ]

        remedy = "Draw from the key, or pass jit=False."
        with checks.flagging():
            with_checks = trace_twice(self._report, study.key, self.floats[0], remedy=remedy)
        self.shapes = [(name, x.shape) for name, x in with_checks.shapes.items()]
        key, *_ = with_checks.computation.invars
        self.uses_key = any(x is key for equation in with_checks.computation.eqns for x in equation.invars)

        self._can_check = checks.can_be_carried_out(with_checks.computation)
        if self._can_check:
            self.traced = checks.carried_out(with_checks, (study.key, self.floats[0]), checks.has_failed)
        else:
            self.traced = trace(self.flagged, study.key, self.floats[0])
        self.checked = self._can_check and not checks.any_are_left(self.traced.computation)
        self._explain = checks.explainer(self._report, study.key, self.floats[0])

    def flagged(self, key: Array, floats: Floats) -> tuple[Array, Report]:
        """Whether the trial failed, and its report. This is what `traced` holds."""
        if not self._can_check:
            return jnp.zeros((), bool), self._report(key, floats)
        with checks.flagging():
            with_checks = trace(self._report, key, floats)
        return checks.carried_out(with_checks, (key, floats), checks.has_failed)(key, floats)

    def why_it_failed(self, number: int, cell: int) -> str:
        """The message that a plain trial would have raised."""
        key = jax.random.fold_in(self._study.key, number)
        return self._explain(key, self.floats[self.cells.index(cell)])

    def _report(self, key: Array, floats: Floats) -> Report:
        try:
            returned = self._study.trial(key, **(self._values | floats))
        except jax.errors.JAXTypeError as error:
            raise TypeError(
                f"The trial needs concrete values, so JAX cannot trace it. {self._remedy()}"
            ) from error
        except Exception as error:
            if _is_about_a_tracer(error):
                error.add_note(self._remedy())
            elif self._study.records_failures and not convert.traced(self._study.key):
                raise _AlwaysFails from error
            raise
        return _read_report(returned)

    def _remedy(self) -> str:
        remedy = (
            "If the trial uses NumPy, scikit-learn or other plain Python, pass jit=False to compare_trials."
        )
        if self._traced_axes:
            remedy += f" If it needs one of {self._traced_axes} as a Python number, name that in static=."
        return remedy


def _is_about_a_tracer(error: BaseException | None) -> bool:
    """NumPy and others raise errors of their own when they meet one."""
    while error is not None:
        if isinstance(error, jax.errors.JAXTypeError) or re.search(r"Tracer|\btraced\b", str(error)):
            return True
        error = error.__cause__
    return False


class _CompiledEngine:
    """Trials that JAX traces. All cells are traced before any is compiled, so that a mistake shows early."""

    store_delay = 1.0

    def __init__(self, study: _Study, traced_axes: list[str], mesh: Mesh | None, most_at_once: int) -> None:
        self._study = study
        self._traced_axes = traced_axes
        self._mesh = mesh
        self._most_at_once = most_at_once
        self._trials: list[_TracedTrial] = []
        self._always_failing: dict[int, str] = {}  # cells, with their messages

        names = NameCheck(study.grid.labels)
        for cells in _sharing_a_program(study.grid, traced_axes):
            try:
                with _naming(f"every trial{grids.describe(study.cells[cells[0]].labels)}"):
                    self._trials.append(_TracedTrial(study, cells, traced_axes))
                    names.add(self._trials[-1].shapes)
            except _AlwaysFails as error:
                self._always_failing |= dict.fromkeys(cells, _as_record(error.__cause__ or error))

        self.checked = all(trial.checked for trial in self._trials)
        self._cell_of_job = [(trial, cell) for trial in self._trials for cell in trial.cells]
        # A generator, so that one loop compiles while the next is being built.
        self.programs = Programs(Loop(self._jobs(trial), mesh) for trial in self._trials)

    def ignores_its_key(self) -> bool:
        return not all(trial.uses_key for trial in self._trials)

    def is_transformed(self) -> bool:
        return transformed(self._study.key, [trial.traced.consts for trial in self._trials])

    def _jobs(self, trial: _TracedTrial) -> Jobs:
        key = self._study.key
        return trial_jobs(
            trial.flagged, trial.traced, key, trial.floats, self._mesh, most_at_once=self._most_at_once
        )

    def run(self, wanted: Wanted) -> Generator[Finished, None, None]:
        for cell in self._always_failing:
            for numbers in wanted[cell]:
                yield Finished(cell, self._all_failed(cell, numbers))

        with contextlib.closing(self.programs.run([wanted[cell] for _, cell in self._cell_of_job])) as parts:
            for part in parts:
                yield from self._finished(part)

    @contextlib.contextmanager
    def run_in(self, cell: Cell) -> Iterator[Run]:
        traced_axes = [name for name in self._traced_axes if grids.all_floats([cell.values[name]])]
        engine = _CompiledEngine(self._study.only_in(cell), traced_axes, self._mesh, self._most_at_once)
        with engine.programs:
            yield engine.run

    def _finished(self, part: Part) -> Iterator[Finished]:
        trial, cell = self._cell_of_job[part.task]
        failed, report = jax.tree.map(lambda x: np.asarray(x)[: len(part.numbers)], part.results)
        results = CellResults.blank(np.array(part.numbers))
        results.succeed(np.arange(len(part.numbers)), report)

        for row in np.flatnonzero(failed).tolist():
            error = ValueError(trial.why_it_failed(part.numbers[row], cell))
            if self._study.records_failures:
                results.fail(row, _as_record(error))
                continue
            if row > 0:  # a store keeps the trials before it
                yield Finished(cell, results.head(row), part.seconds)
            with _naming(_place(part.numbers[row], self._study.cells[cell])):
                raise error
        yield Finished(cell, results, part.seconds)

    def _all_failed(self, cell: int, numbers: range) -> CellResults:
        results = CellResults.blank(np.array(numbers))
        for row in range(len(numbers)):
            results.fail(row, self._always_failing[cell])
        return results

    def in_one_loop(self, progress: bool) -> list[CellResults]:
        """Each cell's traced results. Nothing can raise here, so a failure is always recorded."""
        numbers = self._study.numbers
        cells = {cell: self._all_failed(cell, numbers) for cell in self._always_failing}
        for trial in self._trials:
            jobs, block = self._jobs(trial)
            for cell, job in zip(trial.cells, jobs, strict=True):
                failed, report = in_one_loop(job, numbers, block, self._mesh, progress)
                for name, x in report.items():
                    failed_rows = failed.reshape(-1, 1) if x.ndim == 2 else failed
                    report[name] = jnp.where(failed_rows, jnp.nan, x.astype(float))
                status: Any = jnp.where(failed, np.int8(FAILED), np.int8(SUCCEEDED))
                cells[cell] = CellResults(np.array(numbers), status, report, {})
        return [cells[cell] for cell in sorted(cells)]


def _sharing_a_program(grid: Grid, traced_axes: list[str]) -> list[list[int]]:
    """The cells' indices, in groups that differ only on the traced axes."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, place in enumerate(np.ndindex(grids.shape_of(grid.values))):
        static_place = tuple(i for name, i in zip(grid.values, place, strict=True) if name not in traced_axes)
        groups.setdefault(static_place, []).append(index)
    return list(groups.values())


# Plain trials


class _PlainEngine:
    """Trials that are plain Python, run here or on an executor's workers."""

    checked = True
    store_delay = 0.0

    def __init__(self, study: _Study, executor: Executor | None, salvage: bool) -> None:
        self._study = study
        self._executor = executor
        self._salvage = salvage  # whether an error waits for the running trials, which a store can keep
        self._names = NameCheck(study.grid.labels)

    def run(self, wanted: Wanted) -> Generator[Finished, None, None]:
        study = self._study
        size = min(max(1, _count(wanted) // _PLAIN_PARTS), _LARGEST_PLAIN_PART)
        key = convert.key_to_host(study.key)
        tasks = []
        for cell, numbers in zip(study.cells, wanted, strict=True):
            work = _PlainCell(study.trial, cell, key, study.records_failures, caller=_IMPORT)
            tasks.append(Task(work.run, numbers, smallest_part=size, largest_part=size))

        parts = run_parts(tasks, self._executor, queued=_PLAIN_PARTS, in_order=False, salvage=self._salvage)
        with contextlib.closing(parts):
            for part in parts:
                with _naming(_place(part.numbers[0], study.cells[part.task])):
                    self._names.add(part.results.shapes())
                yield Finished(part.task, part.results, part.seconds)

    @contextlib.contextmanager
    def run_in(self, cell: Cell) -> Iterator[Run]:
        yield _PlainEngine(self._study.only_in(cell), self._executor, salvage=False).run


@dataclass(frozen=True)
class _PlainCell:
    """What a worker needs. It holds no JAX array, so it pickles without touching a device."""

    trial: Trial
    cell: Cell
    key: tuple[np.ndarray, str]
    records_failures: bool
    caller: tuple[uuid.UUID, int]

    def run(self, numbers: range) -> CellResults | CutShort:
        self._prepare_process()
        key = convert.key_from_host(self.key)
        results = CellResults.blank(np.array(numbers))
        row = 0
        try:
            for row, number in enumerate(numbers):
                with _naming(_place(number, self.cell)), checks.in_plain_trial():
                    self._run_trial(jax.random.fold_in(key, number), results, row)
        except BaseException as error:  # Ctrl-C too
            if row == 0:
                raise
            if self.caller != _IMPORT:  # a pickle drops the traceback
                error.add_note("In the worker:\n" + "".join(traceback.format_tb(error.__traceback__)))
            return CutShort(row, results.head(row), error)
        return results

    def _run_trial(self, key: Array, results: CellResults, row: int) -> None:
        try:
            returned = self.trial(key, **self.cell.values)
        except Exception as error:
            if not self.records_failures:
                raise
            results.fail(row, _as_record(error))
        else:
            results.succeed(row, _read_report(returned))

    def _prepare_process(self) -> None:
        if self.caller != _IMPORT:
            # Each worker would claim most of an accelerator's memory. This does nothing once JAX has started.
            if not jax.config.values["jax_platforms"]:
                jax.config.update("jax_platforms", "cpu")
        elif os.getpid() != _IMPORT[1]:
            raise RuntimeError(
                "The executor forked its workers, and JAX can hang in a forked process. Make the pool with "
                'ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")).'
            )
