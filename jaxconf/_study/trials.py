"""The result of `compare_trials`: gathering each cell's trials, laying them out on the grid, and merging."""

import json
import zlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._files.tensor_file import Description
from jaxconf._inputs import convert
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._study import grid as grids
from jaxconf._study.grid import Axes, Value
from jaxconf._study.latex import to_latex
from jaxconf._study.table import Axis, Column, Table, counted, summary_names

# What became of a trial. An older format, which did not record it, is read as zeros.
SUCCEEDED = 0
FAILED = 1
MISSING = -1

_SHARES = "coverage", "empty", "unbounded", "miss_rate", "output_coverage", "fdp", "power"
_NO_MESSAGE = "Its message was not kept. Run this trial by hand, outside jit, to see it."
_UNCHECKED = (
    "unchecked: the trial calls jaxconf inside a vmapped while_loop or a custom_vmap, where bad values give "
    "full sets and do not fail it."
)

ByMethod = dict[str, dict[str, np.ndarray]]  # and then by quantity


class Reported(NamedTuple):
    """The name of one number or vector that a trial returns."""

    method: str
    quantity: str
    entry: str | None = None  # where the quantity is a dictionary, as the coverage of named groups is


Report = OrderedDict[Reported, Any]  # of arrays; JAX would sort a plain dictionary


@dataclass
class CellResults:
    """Some trials of one cell."""

    numbers: np.ndarray  # rising
    status: np.ndarray
    report: Report  # each array has a first axis of trials, and is NaN unless the trial succeeded
    errors: dict[int, str]  # by the trial's number

    @classmethod
    def blank(cls, numbers: np.ndarray) -> "CellResults":
        return cls(numbers, np.full(len(numbers), MISSING, np.int8), OrderedDict(), {})

    def succeed(self, rows: np.ndarray | int, report: Report) -> None:
        """Write the results of the trials in these rows. What they leave out stays NaN."""
        for name, x in report.items():
            shape = x.shape[np.ndim(rows) :]
            if name not in self.report:
                self.report[name] = np.full((len(self.numbers), *shape), np.nan)
            earlier = self.report[name].shape[1:]
            if shape != earlier:
                raise ValueError(
                    f"{name.quantity!r} of {name.method!r} has shape {shape}, but had shape {earlier} "
                    "before. Keep its length fixed; for coverage by group, pass num_groups=."
                )
            self.report[name][rows] = x
        self.status[rows] = SUCCEEDED

    def fail(self, row: int, message: str) -> None:
        """A trial fails for every method, which keeps them paired."""
        for x in self.report.values():
            x[row] = np.nan
        self.status[row] = FAILED
        self.errors[int(self.numbers[row])] = message

    def add(self, other: "CellResults") -> None:
        """Take over those of its finished trials that belong here. A failure does not undo a success."""
        rows = np.minimum(np.searchsorted(self.numbers, other.numbers), len(self.numbers) - 1)
        belongs = self.numbers[rows] == other.numbers
        if not belongs.any():
            return
        succeeded = belongs & (other.status == SUCCEEDED)
        self.succeed(rows[succeeded], OrderedDict((name, x[succeeded]) for name, x in other.report.items()))
        failed = belongs & (other.status == FAILED) & (self.status[rows] != SUCCEEDED)
        for row in rows[failed]:
            self.fail(row, other.errors.get(int(self.numbers[row]), _NO_MESSAGE))

    def head(self, count: int) -> "CellResults":
        """The first `count` trials."""
        first = CellResults.blank(self.numbers[:count])
        first.add(self)
        return first

    def shapes(self) -> list[tuple[Reported, tuple[int, ...]]]:
        """Each quantity, with its shape in one trial."""
        return [(name, x.shape[1:]) for name, x in self.report.items()]

    def failures(self) -> dict[int, str]:
        """The message of each trial that has failed, by its number."""
        numbers = self.numbers[self.status == FAILED].tolist()
        return {number: self.errors.get(number, _NO_MESSAGE) for number in numbers}


@pytree_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """The outcome of `compare_trials`. Printing it gives a table of means, and counts failures and NaN.

    Attributes:
        values: `values[method][quantity]` is a NumPy array with the grid's axes in their order, then one of
            trials, then the quantity's own if it is a vector or a dictionary. It is NaN where a cell does
            not report it, and where the trial failed.
        numbers: Each trial's number i, in rising order. Its key was `jax.random.fold_in(key, i)`.
        grid: For each axis, its values as they were given, or their names if a dictionary gave them any.
    """

    values: ByMethod
    numbers: np.ndarray
    _reported: ByMethod  # like `values`, without the trials' axis
    # In the next three, zeros stand for what an older format did not record.
    _status: np.ndarray  # with the grid's axes, then one of trials
    _key: np.ndarray  # a 1, then the key's data
    _stamp: np.ndarray  # `_checksum` as a leaf, which a checkpoint carries into its template
    _axes: tuple[tuple[str, tuple[Value, ...]], ...] = field(metadata=STATIC)
    _checksum: int = field(metadata=STATIC)  # of the names of everything
    _entries: tuple[tuple[str, tuple[str, ...]], ...] = field(default=(), metadata=STATIC)  # by quantity
    _errors: tuple[tuple[int, int, str], ...] = field(default=(), metadata=STATIC)  # cell, trial, message
    _checked: bool = field(default=True, metadata=STATIC)

    def __post_init__(self) -> None:
        if _read_stamp(self._stamp) not in (None, self._checksum):
            raise ValueError(
                f"These trials were run on another grid than {self.grid}, or with other methods or "
                "quantities. Restore them into a template of their own study, or use jaxconf.save and "
                "jaxconf.load, which need none."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_status" not in state:  # format 3
            axes = dict(state["_axes"])
            state["_status"] = np.zeros((*grids.shape_of(axes), len(state["numbers"])), np.int8)
            state["_key"] = np.zeros(3, np.uint32)
            state["_checksum"] = _checksum_of_names(axes, state["values"], {})
            state["_stamp"] = _stamp(state["_checksum"])
        self.__dict__.update(state)

    @property
    def grid(self) -> Axes:
        return dict(self._axes)

    @property
    def failures(self) -> dict[str, np.ndarray]:
        """A row for each trial that failed under `on_error="record"`: the grid's axes, `trial` and `error`.

        If the grid has an axis named `error`, the messages are under `error_message`.
        """
        _refuse_batch(self)
        failed = np.asarray(self._status) == FAILED
        cells, rows = np.nonzero(failed.reshape(-1, len(self.numbers)))
        numbers = np.asarray(self.numbers)[rows]
        messages = {(cell, number): message for cell, number, message in self._errors}
        trials = zip(cells.tolist(), numbers.tolist(), strict=True)
        errors = [messages.get(trial, _NO_MESSAGE) for trial in trials]

        *positions, _ = np.nonzero(failed)
        columns = {
            name: grids.as_column(labels)[own]
            for (name, labels), own in zip(self._axes, positions, strict=True)
        }
        columns["trial"] = numbers
        columns["error_message" if "error" in columns else "error"] = np.array(errors, object)
        return columns

    def columns(self) -> dict[str, np.ndarray]:
        """A row for each method, cell and trial, as pandas and polars take it.

        The columns are `method`, the grid's axes, `trial`, and the quantities. A vector gives `<name>_0`
        and so on, and a dictionary `<name>_<key>`. A quantity that a method does not report is NaN. Where
        `size` is a mean width for one method and a volume for another, every table leaves it out and has
        `volume`.
        """
        return as_table(self).columns()

    def summary(self, *, baseline: str | None = None) -> dict[str, np.ndarray]:
        """A row for each method and cell: means over the trials, with their Monte Carlo errors.

        Each quantity of `columns` gives its mean, the standard error `<name>_se`, and `<name>_nan`, the
        number of trials in which it was NaN. The mean leaves those out, and for `size` and `volume` also the
        infinite ones. With `group_coverage`, `group_coverage_worst` is the lowest of the groups' means.
        If any trial failed, `trials_failed` counts them.

        Args:
            baseline: A method's name. Adds `<name>_diff` and `<name>_diff_se`, for each method's value
                minus that one's in the same trial.
        """
        return as_table(self).summary(baseline)

    def table(self, *, baseline: str | None = None) -> dict[str, list[str]]:
        """The printed table as columns of text. A `baseline` adds each size minus that method's."""
        return as_table(self).cells(baseline)

    def to_text(self, *, baseline: str | None = None) -> str:
        """What `print` shows. A `baseline` adds each size minus that method's."""
        _refuse_batch(self)
        trials = counted(len(self.numbers), "trial")
        if (np.asarray(self._status) == MISSING).any():
            trials = f"up to {trials}"
        if self._axes:
            trials += " a cell"
        if not self.values:
            return f"{trials}, of which none succeeded.\n{_first_failure(self)}"
        title = f"Trials of {counted(len(self.values), 'method')}, {trials}: mean ± standard error"
        return "\n".join([title, *as_table(self).lines(baseline)])

    def to_latex(
        self,
        quantities: str | Sequence[str] = ("coverage", "size"),
        *,
        columns: str | None = None,
        best: str | None = None,
        target: float | None = None,
        at: Mapping[str, object] | None = None,
    ) -> str:
        """A LaTeX table of means and standard errors, as `Comparison.to_latex` writes it."""
        return to_latex(as_table(self), quantities, columns=columns, best=best, target=target, at=at)

    def merge(self, other: "Trials") -> "Trials":
        """One study from two runs with one key: of more trials, more values of one axis, or more methods.

        The runs must agree in the other two. Where methods are merged, a trial that failed in either run has
        failed for all of them.
        """
        if not isinstance(other, Trials):
            raise TypeError(f"merge takes the result of compare_trials, got {type(other).__name__}.")
        return _merge(self, other)

    def __repr__(self) -> str:
        # JAX also builds it from tracers, shapes and placeholders.
        leaves = jax.tree.leaves(self)
        holds_arrays = bool(leaves) and all(isinstance(x, Array | np.ndarray) for x in leaves)
        if not holds_arrays or convert.traced(leaves) or self.numbers.ndim != 1:
            return f"Trials of {counted(len(self.values), 'method')}"
        return self.to_text()


def _refuse_batch(result: Trials) -> None:
    if np.ndim(result.numbers) != 1:
        raise ValueError("This is a batch of results; pick one with jax.tree.map(lambda x: x[i], result).")


def _first_failure(result: Trials) -> str:
    *labels, number, message = (column[0] for column in result.failures.values())
    cell = grids.describe(dict(zip(result.grid, labels, strict=True)))
    return f"The first failure is trial {number}{cell}: {message.splitlines()[0]}"


def _checksum_of_names(axes: Axes, values: ByMethod, entries: Mapping[str, Sequence[str]]) -> int:
    labels = {name: grids.to_json(own) for name, own in axes.items()}
    quantities = {method: list(own) for method, own in values.items()}
    return zlib.crc32(json.dumps([labels, quantities, entries]).encode())


def _stamp(checksum: int) -> np.ndarray:
    """The checksum and a scrambled copy, which tells a stamp from what `tree.map` may put in its place."""
    return np.array([checksum, zlib.crc32(str(checksum).encode())], np.uint32)


def _read_stamp(leaf: object) -> int | None:
    if not isinstance(leaf, Array | np.ndarray) or convert.traced(leaf) or leaf.shape != (2,):
        return None
    if leaf.dtype != np.uint32:
        return None
    stamp = np.asarray(leaf)
    checksum = int(stamp[0])
    return checksum if np.array_equal(stamp, _stamp(checksum)) else None


def key_record(key: Array) -> np.ndarray:
    """A key as `Trials` keeps it. The leading 1 sets `jax.random.key(0)` apart from no record."""
    xp: Any = jnp if convert.traced(data := jax.random.key_data(key)) else np
    return xp.concatenate([np.ones(1, np.uint32), data])


# Laying the cells out on the grid


def on_the_grid(cells: Sequence[CellResults], axes: Axes, key: np.ndarray, checked: bool) -> Trials:
    """From every cell's results for the same numbers. What a cell lacks becomes NaN."""
    _check_names({shape for cell in cells for shape in cell.shapes()}, axes)
    names = list(dict.fromkeys(name for cell in cells for name in cell.report))
    entries: dict[str, dict[str, None]] = {}  # each quantity's, as an ordered set
    for name in names:
        if name.entry is not None:
            entries.setdefault(name.quantity, {})[name.entry] = None

    numbers = cells[0].numbers
    shape = grids.shape_of(axes)
    is_traced = convert.traced([(cell.report, cell.status) for cell in cells])
    xp: Any = jnp if is_traced else np
    values: ByMethod = OrderedDict()
    reported: ByMethod = OrderedDict()
    for method, quantity in dict.fromkeys(name[:2] for name in names):
        if quantity in entries:
            each = [_stacked(cells, Reported(method, quantity, entry), xp) for entry in entries[quantity]]
            stacked = xp.stack([x for x, _ in each], axis=-1)
            has = np.stack([has for _, has in each], axis=-1)
        else:
            stacked, has = _stacked(cells, Reported(method, quantity), xp)
        values.setdefault(method, OrderedDict())[quantity] = stacked.reshape(shape + stacked.shape[1:])
        reported.setdefault(method, OrderedDict())[quantity] = has.reshape(shape + has.shape[1:])

    errors = []
    if not is_traced:
        errors = [(i, *failure) for i, cell in enumerate(cells) for failure in cell.failures().items()]
    entry_names = {quantity: tuple(own) for quantity, own in entries.items()}
    checksum = _checksum_of_names(axes, values, entry_names)
    return Trials(
        values=values,
        numbers=numbers,
        _reported=reported,
        _status=xp.stack([cell.status for cell in cells]).reshape(*shape, len(numbers)),
        _key=key,
        _stamp=_stamp(checksum),
        _axes=tuple(axes.items()),
        _checksum=checksum,
        _entries=tuple(entry_names.items()),
        _errors=tuple(errors),
        _checked=checked,
    )


def _stacked(cells: Sequence[CellResults], name: Reported, xp: Any) -> tuple[np.ndarray, np.ndarray]:
    """One quantity of every cell, padded with NaN to the longest; and which entries each cell reports."""
    each = [cell.report.get(name) for cell in cells]
    shapes = {x.shape[1:] for x in each if x is not None}
    longest = max(shapes, default=())

    has = np.zeros((len(cells), *longest), bool)
    padded = []
    for i, x in enumerate(each):
        if x is None:
            x = xp.full((len(cells[i].numbers), *longest), np.nan, float)
        elif x.shape[1:] == longest:
            has[i] = True
        else:
            has[i, : x.shape[1]] = True
            x = xp.pad(x, [(0, 0), (0, has.shape[-1] - x.shape[1])], constant_values=np.nan)
        padded.append(x)
    return xp.stack(padded), has


def _cells_of(result: Trials) -> list[CellResults]:
    """The inverse of `on_the_grid`."""
    _refuse_batch(result)
    numbers = np.asarray(result.numbers)
    entries = dict(result._entries)
    cells = []
    for place in np.ndindex(grids.shape_of(result.grid)):
        report: Report = OrderedDict()
        for method, own in result.values.items():
            for quantity, everywhere in own.items():
                x = np.asarray(everywhere)[place]
                has = np.asarray(result._reported[method][quantity])[place]
                if quantity in entries:
                    for i in np.flatnonzero(has):
                        report[Reported(method, quantity, entries[quantity][i])] = x[:, i]
                elif has.any():
                    report[Reported(method, quantity)] = x[:, has] if has.ndim else x
        cells.append(CellResults(numbers, np.asarray(result._status)[place], report, {}))
    for cell, number, message in result._errors:
        cells[cell].errors[number] = message
    return cells


class NameCheck:
    """Refuses clashing names as soon as a cell reports them, rather than when the study ends."""

    def __init__(self, axes: Iterable[str]) -> None:
        self._axes = list(axes)
        self._seen: set[tuple[Reported, tuple[int, ...]]] = set()

    def add(self, shapes: Iterable[tuple[Reported, tuple[int, ...]]]) -> None:
        if new := set(shapes) - self._seen:
            self._seen |= new
            _check_names(self._seen, self._axes)


def _check_names(shapes: Iterable[tuple[Reported, tuple[int, ...]]], axes: Iterable[str]) -> None:
    """Refuse quantities, each with its shape, that would share a column with another or with the grid."""
    columns = set()  # with the quantity of each
    named = set()
    unnamed = set()
    ranks: dict[Reported, int] = {}
    for name, shape in shapes:
        method, quantity, entry = name
        if ranks.setdefault(name, len(shape)) != len(shape):
            raise ValueError(f"{quantity!r} of {method!r} is a number in one cell and a vector in another.")
        if entry is None:
            unnamed.add(quantity)
            columns.update((quantity, column) for column in _column_names(quantity, shape))
        else:
            named.add(quantity)
            columns.add((quantity, f"{quantity}_{entry}"))
    for quantity in named & unnamed:
        raise ValueError(f"{quantity!r} is a dictionary in one place and not in another; give it one form.")

    vectors = {quantity for quantity, _ in columns if (quantity, quantity) not in columns}
    taken = Counter(
        [
            "method",
            "trial",
            "trials_run",
            "trials_failed",
            *axes,
            *vectors,
            *summary_names(column for _, column in columns),
        ]
    )
    if "group_coverage" in vectors:
        taken["group_coverage_worst"] += 1
    for clash in sorted(name for name, count in taken.items() if count > 1):
        culprit = "grid axis or that quantity" if clash in axes else "quantity"
        raise ValueError(
            f"The tables would have two columns named {clash!r}. Rename that {culprit}: the tables use "
            "method, trial, the grid's names, and each quantity's name, alone or with _se, _diff, _nan or "
            "an entry's name or number."
        )


def _column_names(
    quantity: str, shape: tuple[int, ...], entries: Sequence[str] | None = None
) -> dict[str, tuple[int, ...]]:
    """The columns of a quantity, each with its index in the quantity."""
    if not shape:
        return {quantity: ()}
    return {f"{quantity}_{entry}": (i,) for i, entry in enumerate(entries or range(shape[0]))}


def as_table(result: Trials) -> Table:
    _refuse_batch(result)
    if not result.values:
        raise ValueError(f"No trial succeeded, so there is no table. {_first_failure(result)}")
    shape = (len(result.values), *grids.shape_of(result.grid))
    entries = dict(result._entries)
    columns: dict[str, Column] = {}
    for row, (method, own) in enumerate(result.values.items()):
        for quantity, x in own.items():
            x = np.asarray(x)
            reported = np.asarray(result._reported[method][quantity])
            for name, index in _column_names(quantity, x.shape[len(shape) :], entries.get(quantity)).items():
                if name not in columns:
                    columns[name] = Column(
                        quantity,
                        values=np.full((*shape, len(result.numbers)), np.nan),
                        reported=np.zeros(shape, bool),
                        skips_nan=True,
                        is_share=quantity in _SHARES,
                    )
                columns[name].values[row] = x[..., *index]
                columns[name].reported[row] = reported[..., *index]

    status = np.asarray(result._status)
    notes = []
    if (status == FAILED).any():
        notes.append(_first_failure(result))
    if not result._checked:
        notes.append(_UNCHECKED)
    return Table(
        methods=list(result.values),
        axes={name: Axis(grids.as_column(x), name, grids.distinct_texts(x)) for name, x in result._axes},
        repeat="trial",
        numbers=np.asarray(result.numbers),
        measured=columns,
        counts_skips=True,
        failed=status == FAILED,
        missing=status == MISSING,
        notes=tuple(notes),
    )


# Merging


def _merge(a: Trials, b: Trials) -> Trials:
    mine = _cells_of(a)
    theirs = _cells_of(b)
    key = _shared_key(a, b)
    axes, positions = _joined_axes(a.grid, b.grid)
    adds_methods = _what_it_adds(a, b, axes) == "methods"

    numbers = np.union1d(a.numbers, b.numbers)
    merged = {place: CellResults.blank(numbers) for place in np.ndindex(grids.shape_of(axes))}
    places = [*np.ndindex(grids.shape_of(a.grid))]
    places += [tuple(own[name] for name in axes) for own in grids.combinations(positions)]
    parts = list(zip(places, mine + theirs, strict=True))
    for place, part in parts:
        merged[place].add(part)
    if adds_methods:  # the methods stay paired
        for place, part in parts:
            for row in np.flatnonzero(part.status != SUCCEEDED).tolist():
                merged[place].fail(row, part.errors.get(int(numbers[row]), _NO_MESSAGE))
                merged[place].status[row] = part.status[row]
    return on_the_grid(list(merged.values()), axes, key, checked=a._checked and b._checked)


def _shared_key(a: Trials, b: Trials) -> np.ndarray:
    recorded = [np.asarray(result._key) for result in (a, b) if np.any(result._key)]
    if len(recorded) == 2 and not np.array_equal(recorded[0], recorded[1]):
        raise ValueError(
            "The two runs have different keys, so their trials are not paired and their numbers do not name "
            "them. Use one key for both, with start= for more trials."
        )
    return recorded[0] if recorded else np.asarray(a._key)


def _joined_axes(mine: Axes, theirs: Axes) -> tuple[Axes, dict[str, list[int]]]:
    """The first grid with the new values of the second, and where each of the second's values lies in it."""
    if set(mine) != set(theirs):
        raise ValueError(f"Only runs with the same axes can be merged, got {list(mine)} and {list(theirs)}.")
    axes = dict(mine)
    positions: dict[str, list[int]] = {}
    for name, labels in theirs.items():
        positions[name] = []
        for label in labels:
            free = (i for i in range(len(mine[name])) if i not in positions[name])
            position = next((i for i in free if grids.same_label(mine[name][i], label)), None)
            if position is None:
                position = len(axes[name])
                axes[name] += (label,)
            positions[name].append(position)
    return axes, positions


def _what_it_adds(a: Trials, b: Trials, joined: Axes) -> str:
    """Whether `b` has more "cells", "trials" or "methods". Runs that overlap or leave gaps are refused."""
    same_numbers = np.array_equal(a.numbers, b.numbers)
    changed = [name for name, x in joined.items() if not len(x) == len(a.grid[name]) == len(b.grid[name])]
    if changed:
        axis, *more = changed
        if more or not same_numbers:
            differences = [repr(name) for name in changed] + ([] if same_numbers else ["their trials"])
            raise ValueError(
                f"The two runs differ in {' and '.join(differences)}, so some cells would lack trials. Merge "
                "runs on one grid, or runs of the same trials that differ in one axis."
            )
        if len(joined[axis]) < len(a.grid[axis]) + len(b.grid[axis]):
            raise ValueError(f"The two runs overlap in {axis!r}. Give the second only the new values.")
        return "cells"

    if same_numbers and not a.values.keys() & b.values.keys():
        return "methods"
    if (both := np.intersect1d(a.numbers, b.numbers)).size:
        raise ValueError(
            f"The two runs overlap in {counted(len(both), 'trial')}, from number {both[0]}. Run the second "
            f"with start={np.max(a.numbers) + 1}, or with the same trials and only new methods."
        )
    if a.values.keys() != b.values.keys() and _has_results(a) and _has_results(b):
        odd = sorted(a.values.keys() ^ b.values.keys())
        raise ValueError(f"More trials must have the same methods, but only one of the runs has {odd}.")
    return "trials"


def _has_results(result: Trials) -> bool:
    return not all(np.isnan(x).all() for x in jax.tree.leaves(result.values))


# Files


def describe_trials(result: Trials) -> tuple[Description, dict[str, np.ndarray]]:
    """What a file holds of it: a description for JSON, and arrays."""
    _refuse_batch(result)
    for name, labels in result.grid.items():
        for label in labels:
            if not grids.is_plain(label):
                raise TypeError(
                    f"grid[{name!r}] holds a {type(label).__name__}, which a file cannot describe. Name the "
                    f'axis\'s values with a dictionary, as in {{{name!r}: {{"first": ...}}}}, or use pickle.'
                )
    description = {
        "axes": {name: grids.to_json(labels) for name, labels in result.grid.items()},
        "quantities": {method: list(own) for method, own in result.values.items()},
        "entries": dict(result._entries),
        "errors": result._errors,
        "checked": result._checked,
    }
    arrays = {"numbers": result.numbers, "status": result._status, "key": result._key}
    for i, (method, own) in enumerate(result.values.items()):
        for j, (quantity, x) in enumerate(own.items()):
            arrays[f"values.{i}.{j}"] = x
            arrays[f"reported.{i}.{j}"] = result._reported[method][quantity]
    return description, {name: np.asarray(x) for name, x in arrays.items()}


def rebuild_trials(description: Description, arrays: Mapping[str, np.ndarray]) -> Trials:
    """The inverse of `describe_trials`."""

    def by_method(kind: str) -> ByMethod:
        return OrderedDict(
            (method, OrderedDict((quantity, arrays[f"{kind}.{i}.{j}"]) for j, quantity in enumerate(own)))
            for i, (method, own) in enumerate(description["quantities"].items())
        )

    values = by_method("values")
    axes = {name: grids.from_json(labels) for name, labels in description["axes"].items()}
    entries = {quantity: tuple(own) for quantity, own in description["entries"].items()}
    checksum = _checksum_of_names(axes, values, entries)
    return Trials(
        values=values,
        numbers=arrays["numbers"],
        _reported=by_method("reported"),
        _status=arrays["status"],
        _key=arrays["key"],
        _stamp=_stamp(checksum),
        _axes=tuple(axes.items()),
        _checksum=checksum,
        _entries=tuple(entries.items()),
        _errors=tuple(tuple(error) for error in description["errors"]),
        _checked=description["checked"],
    )
