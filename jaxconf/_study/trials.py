"""The result of `compare_trials`."""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert
from jaxconf._study.grid import Grid, as_column, as_text
from jaxconf._study.table import Axis, Column, Table, counted, summary_names

_SHARES = "coverage", "empty", "unbounded", "miss_rate", "output_coverage", "fdp", "power"


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """The outcome of `compare_trials`. Printing it gives a table of means, and counts any NaN results.

    Attributes:
        values: `values[method][quantity]` is a NumPy array with the grid's axes in their order, then one of
            trials, then the quantity's own if it is a vector. It is NaN where a cell does not report it.
        numbers: Each trial's number i, in rising order. Its key was `jax.random.fold_in(key, i)`.
        grid: For each axis, its values as they were given.
    """

    values: dict[str, dict[str, np.ndarray]]
    numbers: np.ndarray
    _reported: dict[str, dict[str, np.ndarray]]  # like `values`, without the trials' axis
    _axes: tuple[tuple[str, tuple[Any, ...]], ...] = field(metadata={"static": True})

    @property
    def grid(self) -> Grid:
        return dict(self._axes)

    def columns(self) -> dict[str, np.ndarray]:
        """A row for each method, cell and trial, as pandas and polars take it.

        The columns are `method`, the grid's axes, `trial`, and the quantities. A vector gives `<name>_0`
        and so on. A quantity that a method does not report is NaN. Where `size` is a mean width for one
        method and a volume for another, every table leaves it out and has `volume`.
        """
        return as_table(self).columns()

    def summary(self, *, baseline: str | None = None) -> dict[str, np.ndarray]:
        """A row for each method and cell: means over the trials, with their Monte Carlo errors.

        Each quantity of `columns` gives its mean, the standard error `<name>_se`, and `<name>_nan`, the
        number of trials in which it was NaN. The mean leaves those out, and for `size` and `volume` also the
        infinite ones. With `group_coverage`, `group_coverage_worst` is the lowest of the groups' means.

        Args:
            baseline: A method's name. Adds `<name>_diff` and `<name>_diff_se`, for each method's value
                minus that one's in the same trial.
        """
        return as_table(self).summary(baseline)

    def table(self) -> dict[str, list[str]]:
        """The printed table as columns of text: `pandas.DataFrame(result.table()).to_latex(escape=True)`."""
        return as_table(self).cells()

    def merge(self, other: "Trials") -> "Trials":
        """The trials of both, in the order of their numbers: two parts of one study, run with `start=`.

        They need the same grid, methods and quantities, and no trial number in common.
        """
        if not isinstance(other, Trials):
            raise TypeError(f"merge takes the result of compare_trials, got {type(other).__name__}.")
        if not _same_grid(self.grid, other.grid):
            raise ValueError(f"Only trials on one grid can be merged, got {self.grid} and {other.grid}.")
        if (mine := _layout(self)) != (theirs := _layout(other)):
            odd = sorted({name for name, _ in mine.items() ^ theirs.items()})
            raise ValueError(f"Only trials with the same methods and quantities can be merged; {odd} differ.")
        if (both := np.intersect1d(self.numbers, other.numbers)).size:
            raise ValueError(
                f"The two runs overlap in {counted(len(both), 'trial')}, from number {both[0]}. Run the "
                f"second with start={np.max(self.numbers) + 1}."
            )
        numbers, axis = np.concatenate([self.numbers, other.numbers]), len(self._axes)
        order = np.argsort(numbers)

        def each(join: Any, mine: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
            return OrderedDict(
                (method, OrderedDict((name, join(x, theirs[method][name])) for name, x in own.items()))
                for method, own in mine.items()
            )

        values = each(lambda *xs: np.concatenate(xs, axis).take(order, axis), self.values, other.values)
        reported = each(np.logical_or, self._reported, other._reported)
        return replace(self, values=values, numbers=numbers[order], _reported=reported)

    def __repr__(self) -> str:
        title, leaves = f"Trials of {counted(len(self.values), 'method')}", jax.tree.leaves(self)
        plain = leaves and all(isinstance(x, Array | np.ndarray) for x in leaves)
        if not plain or convert.traced(leaves) or self.numbers.ndim != 1:
            return title
        title += (
            f", {counted(len(self.numbers), 'trial')}{' a cell' * bool(self._axes)}: mean ± standard error"
        )
        return "\n".join([title, *as_table(self).lines()])


def _layout(result: Trials) -> dict[tuple[str, str], tuple[int, ...]]:
    return {(method, name): x.shape for method, own in result._reported.items() for name, x in own.items()}


def _same_grid(a: Grid, b: Grid) -> bool:
    """Objects that went through a pickle need not compare equal, so those that print alike count too."""

    def same(x: Any, y: Any) -> bool:
        if isinstance(x, Array | np.ndarray) or isinstance(y, Array | np.ndarray):
            return np.array_equal(x, y)
        return repr(x) == repr(y) or x == y

    return list(a) == list(b) and all(len(a[k]) == len(b[k]) and all(map(same, a[k], b[k])) for k in a)


def column_names(quantity: str, shapes: Iterable[tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The columns of a quantity that comes in these shapes, each with its index in the quantity."""
    return {quantity + "".join(f"_{i}" for i in index): index for x in shapes for index in np.ndindex(x)}


def as_table(result: Trials) -> Table:
    if np.ndim(result.numbers) != 1:
        raise ValueError("This is a batch of results; pick one with jax.tree.map(lambda x: x[i], result).")
    grid = result.grid
    shape, columns = (len(result.values), *map(len, grid.values())), {}
    for row, (method, own) in enumerate(result.values.items()):
        for quantity, x in own.items():
            for name, index in column_names(quantity, [x.shape[len(shape) :]]).items():
                if name not in columns:
                    blank = np.full((*shape, len(result.numbers)), np.nan)
                    columns[name] = Column(quantity, blank, np.zeros(shape, bool), True, quantity in _SHARES)
                columns[name].values[row] = np.asarray(x)[..., *index]
                columns[name].reported[row] = np.asarray(result._reported[method][quantity])[..., *index]
    axes = {name: Axis(as_column(values), name, list(map(as_text, values))) for name, values in grid.items()}
    return Table(list(result.values), axes, "trial", np.asarray(result.numbers), columns, counts_skips=True)


Report = OrderedDict[tuple[str, str], Any]  # by method and quantity; JAX would sort a plain dictionary


def read_report(returned: object) -> Report:
    """A trial's `{method: {quantity: number}}`."""
    form = 'A trial must return {method: {quantity: number}}, as in {"split": {"coverage": 0.9}}'
    if not _named(returned):
        raise TypeError(f"{form}, got {_brief(returned)}.")
    report = OrderedDict()
    for method, quantities in returned.items():  # pyright: ignore[reportAttributeAccessIssue]
        if not _named(quantities):
            raise TypeError(f"{form}, but {method!r} has {_brief(quantities)}.")
        for quantity, value in quantities.items():
            name = f"{quantity!r} of {method!r}"
            if value is None or isinstance(value, str | Mapping):
                raise TypeError(f"{name} must be a number, got {_brief(value)}. Leave it out, or give NaN.")
            report[method, quantity] = x = convert.view(value, name)
            if x.ndim > 1:
                raise ValueError(
                    f"{name} must be a number or a short vector, got shape {x.shape}. Take its mean, or put "
                    "an axis such as alpha in the grid."
                )
    return report


def _named(x: object) -> bool:
    return isinstance(x, Mapping) and len(x) > 0 and all(isinstance(name, str) for name in x)


def _brief(x: object) -> str:
    return f"a dictionary with the keys {list(x)}" if isinstance(x, Mapping) else type(x).__name__


def check_names(quantities: Iterable[tuple[str, tuple[int, ...]]], grid: Grid) -> None:
    """Refuse quantities, each with its shape, that would share a column with another or with the grid."""
    columns = {(quantity, name) for quantity, shape in quantities for name in column_names(quantity, [shape])}
    vectors = {quantity for quantity, name in columns if (quantity, quantity) not in columns}
    names = ["method", "trial", *grid, *vectors, *summary_names(name for _, name in columns)]
    names += ["group_coverage_worst"] * ("group_coverage" in vectors)
    if clashes := sorted(name for name, count in Counter(names).items() if count > 1):
        raise ValueError(
            f"The tables would have two columns named {clashes[0]!r}. Rename that "
            f"{'grid axis or that ' * (clashes[0] in grid)}quantity: the tables use method, trial, the "
            "grid's names, and each quantity's name, alone or with _se, _diff, _nan or an entry's number."
        )


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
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


def on_the_grid(reports: list[Report], grid: Grid, numbers: range) -> Trials:
    """From each cell's report, whose arrays have a first axis of trials. What a cell lacks becomes NaN."""
    xp, axes = jnp if convert.traced(reports) else np, tuple(map(len, grid.values()))
    values, reported = OrderedDict(), OrderedDict()
    for method, quantity in dict.fromkeys(name for report in reports for name in report):
        each = [report.get((method, quantity)) for report in reports]
        shapes = {x.shape[1:] for x in each if x is not None}
        if () in shapes and len(shapes) > 1:
            raise ValueError(f"{quantity!r} of {method!r} is a number in one cell and a vector in another.")
        shape = max(shapes)
        has, padded = np.zeros((len(each), *shape), bool), []
        for cell, x in enumerate(each):
            if x is None:
                padded.append(xp.full((len(numbers), *shape), np.nan, float))
                continue
            has[cell, *map(slice, x.shape[1:])] = True
            ends = [(0, whole - own) for whole, own in zip((len(x), *shape), x.shape, strict=True)]
            padded.append(xp.pad(x.astype(float), ends, constant_values=np.nan))
        values.setdefault(method, OrderedDict())[quantity] = xp.stack(padded).reshape(
            *axes, len(numbers), *shape
        )
        reported.setdefault(method, OrderedDict())[quantity] = has.reshape(axes + shape)
    return Trials(values, np.arange(numbers.start, numbers.stop), reported, tuple(grid.items()))
