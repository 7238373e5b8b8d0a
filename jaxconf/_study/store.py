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
from jaxconf._study.grid import Axes, Cell, Grid, Value
from jaxconf._study.same_trial import Finished, Run, StoredTrial, check_same_trial
from jaxconf._study.trials import (
    FAILED,
    MISSING,
    SUCCEEDED,
    CellResults,
    NameCheck,
    Reported,
    Trials,
    on_the_grid,
)

_FORMAT = 1
_FILES = "trials-*.safetensors"
_SAMPLED_PARTS = 20  # of each cell: enough to show how large its numbers are

RunIn = Callable[[Cell], contextlib.AbstractContextManager[Run]]  # runs the trial on a grid of that one cell


class _Part(NamedTuple):
    identity: str  # of its cell
    values: dict[str, Value]  # the cell's, on those axes where its label is more than a name
    results: CellResults


class _File(NamedTuple):
    key: np.ndarray
    axes: Axes  # the whole grid of the call that wrote it
    checked: bool
    parts: list[_Part]


class Store:
    """The folder, for one call of `compare_trials`. Leaving its `with` block writes whatever still waits.

    Parts that end within `delay` seconds of the last file share the next one.
    """

    def __init__(self, folder: PathLike, key: np.ndarray, grid: Grid, checked: bool, delay: float) -> None:
        self._folder = Path(folder)
        self._key = key
        self._grid = grid
        self._cells = grid.cells()
        self._names = NameCheck(grid.labels)  # of the whole store, which must load as one study
        self._delay = delay
        self._waiting: list[Finished] = []
        self._written_at = time.monotonic()
        self._checked = checked
        self.all_checked = checked  # the stored trials too
        self._folder.mkdir(parents=True, exist_ok=True)

    def resume(self, cells: Sequence[CellResults], run: Run, run_in: RunIn) -> None:
        """Fill the cells with their stored successes, once the trial has shown that it is still the same."""
        indices = {_identity(cell.labels): i for i, cell in enumerate(self._cells)}
        samples: dict[str, list[_Part]] = {}  # some parts with a success, of every stored cell
        for file in _read_files(self._folder, set_aside_damaged=True):
            _check_same_study(self._folder, file, self._key, self._grid.labels)
            for part in file.parts:
                self._names.add(part.results.shapes())
                if part.identity in indices:
                    cells[indices[part.identity]].add(part.results)
                    self.all_checked &= file.checked
                if (part.results.status == SUCCEEDED).any():
                    sample = samples.setdefault(part.identity, [])
                    if len(sample) < _SAMPLED_PARTS:
                        sample.append(part)

        shared = {indices[identity]: sample for identity, sample in samples.items() if identity in indices}
        if shared:
            stored = {i: self._stored_trial(self._cells[i], sample) for i, sample in shared.items()}
            check_same_trial(stored, len(cells), run)
        elif samples:
            cell, sample = self._cell_that_can_run(list(samples.values()))
            with run_in(cell) as run_there:
                check_same_trial({0: self._stored_trial(cell, sample)}, 1, run_there)

        # Any failure may have had a cause that is mended now, whatever became of the others.
        for results in cells:
            results.status[results.status == FAILED] = MISSING

    def _stored_trial(self, cell: Cell, sample: list[_Part]) -> StoredTrial:
        return StoredTrial(_joined_whole([part.results for part in sample]), cell.labels, self._folder)

    def _cell_that_can_run(self, samples: list[list[_Part]]) -> tuple[Cell, list[_Part]]:
        """A stored cell whose values are all known, from the store or from this call's grid."""
        given = {
            name: dict(zip(map(_as_json, labels), self._grid.values[name], strict=True))
            for name, labels in self._grid.labels.items()
        }
        unknown: list[dict[str, Value]] = []
        for sample in samples:
            labels = _labels_of(sample[0].identity)
            values = dict(sample[0].values)
            for name, label in labels.items():
                if _as_json(label) in given[name]:
                    values[name] = given[name][_as_json(label)]
            if len(values) == len(labels):
                return Cell(values, labels), sample
            unknown.append({name: label for name, label in labels.items() if name not in values})

        wanted = " and ".join(f"{label!r} in grid[{name!r}]" for name, label in min(unknown, key=len).items())
        raise ValueError(
            f"The store {self._folder} must run one of its cells again to see that the trial is the same, "
            f"but knows their values only by name. Include {wanted}, or use another folder and merge the "
            "results."
        )

    def add(self, finished: Finished) -> None:
        self._names.add(finished.results.shapes())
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
            joined = _joined_whole(parts)
            described.append(
                {
                    "cell": _identity(self._cells[cell].labels),
                    "values": _values_for_a_file(self._cells[cell]),
                    "names": list(joined.report),
                    "errors": list(joined.failures().items()),
                }
            )
            arrays[f"{i}.numbers"] = joined.numbers
            arrays[f"{i}.status"] = joined.status
            arrays |= {f"{i}.{j}": x for j, x in enumerate(joined.report.values())}
        description = {
            "store format": _FORMAT,
            "axes": {name: grids.to_json(labels) for name, labels in self._grid.labels.items()},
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
        for part in file.parts:
            parts.setdefault(part.identity, []).append(part.results)

    # The largest grid sets the order, since a study that has grown lists all its values.
    grids_by_size = sorted((file.axes for file in files), key=lambda axes: -sum(grids.shape_of(axes)))
    finished_cells = [_labels_of(identity) for identity in parts]
    axes = {}
    for name in grids_by_size[0]:
        listed: dict[str, Value] = {}
        for own in grids_by_size:
            for label in own[name]:
                listed.setdefault(_as_json(label), label)
        present = {_as_json(cell[name]) for cell in finished_cells}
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
            values = {name: grids.from_json(value) for name, value in part["values"].items()}
            parts.append(_Part(part["cell"], values, results))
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


def _filed_as(label: Value) -> Value:
    """A label for JSON, in which equal numbers such as 1 and 1.0 are alike."""
    if isinstance(label, tuple):
        return [_filed_as(x) for x in label]
    plain = grids.to_json(label)
    if isinstance(plain, float) and plain.is_integer():
        return int(plain)
    return plain


def _as_json(label: Value) -> str:
    return json.dumps(_filed_as(label))


def _identity(labels: dict[str, Value]) -> str:
    """What a cell is filed under. It does not depend on the order of the axes or of their values."""
    return json.dumps({name: _filed_as(label) for name, label in labels.items()}, sort_keys=True)


def _labels_of(identity: str) -> dict[str, Value]:
    return {name: grids.from_json(label) for name, label in json.loads(identity).items()}


def _values_for_a_file(cell: Cell) -> dict[str, Value]:
    """Those that are their own labels, and that a later call can give to the trial again."""
    return {
        name: grids.to_json(value)
        for name, value in cell.values.items()
        if value is cell.labels[name] and _survives_json(value)
    }


def _survives_json(value: Value) -> bool:
    """A named tuple or a member of an enumeration would come back as a bare one."""
    if type(value) is tuple:
        return all(map(_survives_json, value))
    if isinstance(value, np.generic):
        return grids.is_plain(value)
    return value is None or type(value) in (bool, int, float, str)


def _joined(parts: Iterable[CellResults], numbers: np.ndarray) -> CellResults:
    joined = CellResults.blank(numbers)
    for part in parts:
        joined.add(part)
    return joined


def _joined_whole(parts: Sequence[CellResults]) -> CellResults:
    return _joined(parts, np.unique(np.concatenate([part.numbers for part in parts])))
