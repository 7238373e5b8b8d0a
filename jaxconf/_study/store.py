"""A folder of finished trials, from which a study resumes and grows.

Each file is written whole, once, under a name of its own, and says all that is needed to read it. So any
number of processes can share a folder without a lock, and a damaged file costs only its own trials.
"""

import contextlib
import json
import time
import uuid
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxconf._files import tensor_file
from jaxconf._files.tensor_file import PathLike
from jaxconf._study import grid as grids
from jaxconf._study.grid import Axes, Value
from jaxconf._study.trials import FAILED, MISSING, SUCCEEDED, CellResults, Reported, Trials, on_the_grid

_FORMAT = 1
_FILES = "trials-*.safetensors"
_ROUNDING = {"rtol": 1e-4, "atol": 1e-7}  # by which another machine or version may differ
_REPEATING = {"rtol": 1e-6, "atol": 0}  # by which threads that sum in another order may differ


class Finished(NamedTuple):
    """Some trials of one cell, as they end."""

    cell: int
    results: CellResults
    seconds: float = 0.0  # that they took


Run = Callable[[Sequence[Sequence[range]]], Iterable[Finished]]  # takes the numbers to run in each cell


class _File(NamedTuple):
    key: np.ndarray
    axes: Axes  # the whole grid of the call that wrote it
    checked: bool
    parts: list[tuple[str, CellResults]]  # each with its cell's identity


class Store:
    """The folder, for one call of `compare_trials`. Leaving its `with` block writes whatever still waits.

    Parts that end within `delay` seconds of the last file share the next one.
    """

    def __init__(self, folder: PathLike, key: np.ndarray, axes: Axes, checked: bool, delay: float) -> None:
        self._folder = Path(folder)
        self._key = key
        self._axes = axes
        self._labels = grids.combinations(axes)
        self._delay = delay
        self._waiting: list[Finished] = []
        self._written_at = time.monotonic()
        self._checked = checked
        self.all_checked = checked  # the stored trials too
        self._folder.mkdir(parents=True, exist_ok=True)

    def resume(self, cells: Sequence[CellResults], run: Run, keep_failures: bool) -> None:
        """Fill the cells with their stored trials, once the trial has shown that it is still the same."""
        indices = {_identity(labels): i for i, labels in enumerate(self._labels)}
        successes: dict[int, CellResults] = {}  # one trial of each cell
        failures: dict[int, int] = {}  # the number of one
        for file in _read_files(self._folder, set_aside_damaged=True):
            _check_same_study(self._folder, file, self._key, self._axes)
            for identity, part in file.parts:
                if (i := indices.get(identity)) is None:
                    continue
                cells[i].add(part)
                self.all_checked &= file.checked
                if i not in successes and (part.status == SUCCEEDED).any():
                    successes[i] = CellResults.blank(part.numbers[part.status == SUCCEEDED][:1])
                    successes[i].add(part)
        self._verify(successes, run)

        for i, cell in enumerate(cells):
            if failed := cell.failures():
                failures[i] = min(failed)
        # A failure may have had a cause that is mended now. If so, the cell's other failures run again too.
        again = self._run_again(failures, run) if keep_failures else {}
        for i in failures:
            if not keep_failures or again[i].status[0] == SUCCEEDED:
                cells[i].status[cells[i].status == FAILED] = MISSING

    def _verify(self, stored: dict[int, CellResults], run: Run) -> None:
        """Refuse the store unless these trials give their stored results again."""
        numbers = {i: int(trial.numbers[0]) for i, trial in stored.items()}
        now = self._run_again(numbers, run)
        differing = {i: numbers[i] for i in stored if _differences(stored[i], now[i], _ROUNDING)}
        # A quantity that changes from one run to the next, such as seconds, says nothing about the trial.
        once_more = self._run_again(differing, run)
        for i, number in differing.items():
            unsteady = _differences(now[i], once_more[i], _REPEATING)
            for name in _differences(stored[i], now[i], _ROUNDING):
                is_in_both = name in stored[i].report and name in now[i].report
                if name not in unsteady or not is_in_both:
                    raise ValueError(
                        f"The store {self._folder} holds the results of another trial. In trial {number}"
                        f"{grids.describe(self._labels[i])}, {_what_changed(name, stored[i], now[i])}. Use "
                        "another folder. To add a method, run it alone in one, and merge the two results."
                    )

    def _run_again(self, numbers: dict[int, int], run: Run) -> dict[int, CellResults]:
        if not numbers:
            return {}
        wanted: list[list[range]] = [[] for _ in self._labels]
        for i, number in numbers.items():
            wanted[i].append(range(number, number + 1))
        return {finished.cell: finished.results for finished in run(wanted)}

    def add(self, finished: Finished) -> None:
        self._waiting.append(finished)
        if max(finished.seconds, time.monotonic() - self._written_at) >= self._delay:
            self._write()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *error: object) -> None:
        if self._waiting:
            self._write()

    def _write(self) -> None:
        by_cell: dict[int, list[CellResults]] = {}
        for finished in self._waiting:
            by_cell.setdefault(finished.cell, []).append(finished.results)

        described = []
        arrays = {"key": self._key}
        for i, (cell, parts) in enumerate(by_cell.items()):
            joined = _joined(parts, np.concatenate([part.numbers for part in parts]))
            identity = _identity(self._labels[cell])
            errors = list(joined.failures().items())
            described.append({"cell": identity, "names": list(joined.report), "errors": errors})
            arrays[f"{i}.numbers"] = joined.numbers
            arrays[f"{i}.status"] = joined.status
            arrays |= {f"{i}.{j}": x for j, x in enumerate(joined.report.values())}
        description = {
            "store format": _FORMAT,
            "axes": {name: grids.to_json(labels) for name, labels in self._axes.items()},
            "checked": self._checked,
            "parts": described,
        }
        # The time puts the files in order, and the random part keeps processes apart.
        name = _FILES.replace("*", f"{time.time_ns()}-{uuid.uuid4().hex[:12]}")
        tensor_file.write(self._folder / name, description, arrays)
        self._waiting = []
        self._written_at = time.monotonic()


def check_labels(axes: Axes) -> None:
    """Refuse a grid whose cells a store could not tell apart."""
    for name, labels in axes.items():
        for text, count in Counter(map(_as_json, labels)).items():
            if count > 1:
                raise ValueError(
                    f"grid[{name!r}] has {count} values that a store would file under {text}. Name them with "
                    f'a dictionary, as in {{{name!r}: {{"first": ..., "second": ...}}}}.'
                )


def load_store(folder: PathLike) -> Trials:
    """Every finished trial in the folder, on a grid of all the values that have any."""
    files = list(_read_files(Path(folder), set_aside_damaged=False))
    if not files:
        raise FileNotFoundError(f"{folder} holds no finished trials. Pass it as store= to compare_trials.")
    parts: dict[str, list[CellResults]] = {}
    for file in files:
        _check_same_study(Path(folder), file, files[0].key, files[0].axes)
        for identity, part in file.parts:
            parts.setdefault(identity, []).append(part)

    # The largest grid sets the order, since a study that has grown lists all its values.
    grids_by_size = sorted((file.axes for file in files), key=lambda axes: -sum(grids.shape_of(axes)))
    finished_cells = [json.loads(identity) for identity in parts]
    axes = {}
    for name in grids_by_size[0]:
        listed = {_as_json(label): label for own in grids_by_size for label in own[name]}
        present = {_as_json(grids.from_json(cell[name])) for cell in finished_cells}
        axes[name] = tuple(label for text, label in listed.items() if text in present)

    numbers = np.unique(np.concatenate([part.numbers for own in parts.values() for part in own]))
    cells = [_joined(parts.get(_identity(labels), []), numbers) for labels in grids.combinations(axes)]
    return on_the_grid(cells, axes, files[0].key, checked=all(file.checked for file in files))


def _read_files(folder: Path, set_aside_damaged: bool) -> Iterator[_File]:
    for path in sorted(folder.glob(_FILES)):
        try:
            description, arrays = tensor_file.read(path)
        except FileNotFoundError:  # another process has just set it aside
            continue
        except tensor_file.DamagedFile:
            warnings.warn(f"{path} is damaged, so its trials count as not yet run.", stacklevel=5)
            if set_aside_damaged:
                with contextlib.suppress(FileNotFoundError):
                    path.rename(path.with_suffix(".damaged"))
            continue
        if description.get("store format") != _FORMAT:
            raise ValueError(f"{path} is not in the format of this version's stores; upgrade jaxconf.")

        parts = []
        for i, part in enumerate(description["parts"]):
            report = OrderedDict(
                (Reported(*name), arrays[f"{i}.{j}"]) for j, name in enumerate(part["names"])
            )
            results = CellResults(arrays[f"{i}.numbers"], arrays[f"{i}.status"], report, dict(part["errors"]))
            parts.append((part["cell"], results))
        axes = {name: grids.from_json(labels) for name, labels in description["axes"].items()}
        yield _File(arrays["key"], axes, description["checked"], parts)


def _check_same_study(folder: Path, file: _File, key: np.ndarray, axes: Axes) -> None:
    if not np.array_equal(file.key, key):
        raise ValueError(f"The store {folder} holds trials of another key. Give each key its own folder.")
    if set(file.axes) != set(axes):
        raise ValueError(
            f"The store {folder} holds trials on the axes {list(file.axes)}, not {list(axes)}. An axis can "
            "gain values; for other axes, use another folder."
        )


def _as_json(label: Value) -> str:
    return json.dumps(grids.to_json(label))


def _identity(labels: dict[str, Value]) -> str:
    """What a cell is filed under. It does not depend on the order of the axes or of their values."""
    return json.dumps({name: grids.to_json(label) for name, label in labels.items()}, sort_keys=True)


def _joined(parts: Iterable[CellResults], numbers: np.ndarray) -> CellResults:
    joined = CellResults.blank(np.sort(numbers))
    for part in parts:
        joined.add(part)
    return joined


def _differences(a: CellResults, b: CellResults, tolerance: dict[str, float]) -> list[Reported]:
    """The quantities in which two runs of one trial differ. One that is left out counts as NaN."""
    differing = []
    for name in dict.fromkeys([*a.report, *b.report]):
        if name in a.report and name in b.report:
            x = a.report[name]
            y = b.report[name]
            same = x.shape == y.shape and np.allclose(
                x, y, tolerance["rtol"], tolerance["atol"], equal_nan=True
            )
        else:
            same = np.isnan((a.report | b.report)[name]).all()
        if not same:
            differing.append(name)
    return differing


def _what_changed(name: Reported, stored: CellResults, now: CellResults) -> str:
    for message in now.failures().values():
        return f"which had succeeded, there is now the error {message!r}"
    methods_before = list(dict.fromkeys(own.method for own in stored.report))
    methods_now = list(dict.fromkeys(own.method for own in now.report))
    if set(methods_before) != set(methods_now):
        return f"the methods were {methods_before} and are now {methods_now}"
    before = stored.report[name][0] if name in stored.report else "not reported"
    after = now.report[name][0] if name in now.report else "not reported"
    return f"{name.quantity!r} of {name.method!r} was {before} and is now {after}"
