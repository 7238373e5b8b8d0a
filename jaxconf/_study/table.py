"""The one table behind `Comparison` and `Trials`: tidy columns, means with errors, and printed cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxconf._inputs import convert
from jaxconf._kernels.text import aligned

_SUMMARY_SUFFIXES = "", "_se", "_diff", "_diff_se", "_nan"
_SIZES = "size", "volume"  # an infinite one is left out of its mean
_FAULTS = "empty", "unbounded"  # printed only if they occur


class Axis(NamedTuple):
    """A setting that the study varies."""

    values: np.ndarray
    heading: str  # in print
    texts: list[str]  # each value in print


class Column(NamedTuple):
    """One number of each method, cell and repeat. A quantity that is a vector has a column for each entry."""

    quantity: str
    values: np.ndarray  # (methods, *axes, repeats)
    reported: np.ndarray  # (methods, *axes); elsewhere the values are NaN, and nothing has failed
    skips_nan: bool  # whether a mean leaves NaN out
    is_share: bool  # printed with four decimals

    def skipped(self) -> np.ndarray:
        """The repeats that its means leave out."""
        skipped = np.zeros(self.values.shape, bool)
        if self.quantity in _SIZES:
            skipped |= np.isinf(self.values)
        if self.skips_nan:
            skipped |= np.isnan(self.values)
        return skipped

    def mean_and_error(self) -> tuple[np.ndarray, np.ndarray]:
        return _mean_and_error(self.values, self.skipped())

    def difference_and_error(self, baseline: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean difference from one method's value in the same repeat, and its standard error."""
        skipped = self.skipped()
        with np.errstate(invalid="ignore"):
            differences = self.values - self.values[baseline]
        return _mean_and_error(differences, skipped | skipped[baseline])

    def count_nan(self) -> np.ndarray:
        return np.where(self.reported, np.isnan(self.values).sum(axis=-1), 0)


@dataclass(frozen=True)
class Table:
    """Every number of a study, by method, setting and repeat."""

    methods: list[str]
    axes: dict[str, Axis]
    repeat: str  # "split" or "trial"
    numbers: np.ndarray  # of the repeats
    measured: dict[str, Column]
    counts_skips: bool  # whether the summary and the printed cells count what a mean leaves out

    def shown(self) -> dict[str, Column]:
        """The columns, without `size` if it would set one method's width beside another's volume."""
        shown = dict(self.measured)
        if (
            "size" in shown
            and "volume" in shown
            and _mixes_widths_and_volumes(shown["size"], shown["volume"])
        ):
            del shown["size"]
        return shown

    def groups(self) -> dict[str, Column]:
        """The columns of `group_coverage`, by the groups' names."""
        return {
            name.removeprefix("group_coverage_"): column
            for name, column in self.measured.items()
            if _is_one_group(name, column)
        }

    def worst_group(self) -> np.ndarray:
        """The lowest of the groups' mean coverages."""
        return np.fmin.reduce([column.mean_and_error()[0] for column in self.groups().values()])

    def columns(self) -> dict[str, np.ndarray]:
        """A row for each method, cell and repeat."""
        columns = _every_combination(self._settings() | {self.repeat: self.numbers})
        for name, column in self.shown().items():
            columns[name] = column.values.ravel()
        return columns

    def summary(self, baseline: str | None) -> dict[str, np.ndarray]:
        """A row for each method and cell."""
        if baseline is not None:
            convert.option(baseline, "baseline", tuple(self.methods))
        summary = {}
        for name, column in self.shown().items():
            summary[name], summary[f"{name}_se"] = column.mean_and_error()
            if baseline is not None:
                difference = column.difference_and_error(self.methods.index(baseline))
                summary[f"{name}_diff"], summary[f"{name}_diff_se"] = difference
            if self.counts_skips:
                summary[f"{name}_nan"] = column.count_nan()
        if self.groups():
            summary["group_coverage_worst"] = self.worst_group()
        return _every_combination(self._settings()) | {name: x.ravel() for name, x in summary.items()}

    def _settings(self) -> dict[str, np.ndarray]:
        return {"method": np.array(self.methods)} | {name: axis.values for name, axis in self.axes.items()}

    def cells(self) -> dict[str, list[str]]:
        """The printed text under each heading. Methods that share a setting go on adjacent rows."""
        settings = {axis.heading: np.array(axis.texts) for axis in self.axes.values()}
        cells = _every_combination({"method": np.array(self.methods)} | settings)
        shown = self.shown()
        compared = "size" if "size" in shown else "volume"
        for name, column in shown.items():
            if _is_one_group(name, column):
                cells["worst group"] = self._worst_group_cells()
            elif name not in _FAULTS or column.values[column.reported].any():
                cells[name] = self._mean_cells(column)
            if name == compared and column.reported[0].any() and column.reported[1:].any():
                cells[f"{name} - {self.methods[0]}"] = _difference_cells(column, 0)
        return {
            name: texts.reshape(len(self.methods), -1).T.ravel().tolist() for name, texts in cells.items()
        }

    def _worst_group_cells(self) -> np.ndarray:
        reported = np.any([column.reported for column in self.groups().values()], axis=0)
        return np.where(reported, np.char.mod("%.4f", self.worst_group()), "")

    def _mean_cells(self, column: Column) -> np.ndarray:
        means, errors = column.mean_and_error()
        texts = _with_errors(column, means, errors, sign="")
        if self.counts_skips:
            infinite = np.where(np.isfinite(means), np.isinf(column.values).sum(axis=-1), 0)
            texts = (
                texts + _counts_in_brackets(column.count_nan(), "NaN") + _counts_in_brackets(infinite, "inf")
            )
        return np.where(column.reported, texts, "")

    def lines(self) -> list[str]:
        return aligned(self.cells())


def _is_one_group(name: str, column: Column) -> bool:
    is_entry_of_vector = name != column.quantity
    return column.quantity == "group_coverage" and is_entry_of_vector


def _mixes_widths_and_volumes(size: Column, volume: Column) -> bool:
    """Whether `size` is the volume for some methods and not for others."""
    is_volume = set()
    for sizes, volumes in zip(size.values, volume.values, strict=True):
        telling = np.isfinite(sizes) & (sizes > 0)  # at 0 and infinity the two always agree
        if telling.any():
            is_volume.add(np.array_equal(sizes[telling], volumes[telling]))
    return len(is_volume) > 1


def _every_combination(axes: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each axis, its value in every combination, with the last axis changing fastest."""
    places = np.indices([len(values) for values in axes.values()])
    return {name: values[own.ravel()] for (name, values), own in zip(axes.items(), places, strict=True)}


def _mean_and_error(values: np.ndarray, skipped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean along the last axis and its standard error, without the skipped entries unless all are."""
    kept = ~skipped | skipped.all(axis=-1, keepdims=True)
    count = kept.sum(axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = values.sum(axis=-1, where=kept) / count
        variance = np.square(values - mean[..., None]).sum(axis=-1, where=kept) / (count - 1)
        return mean, np.sqrt(variance / count)


def _difference_cells(column: Column, baseline: int) -> np.ndarray:
    texts = _with_errors(column, *column.difference_and_error(baseline), sign="+")
    texts[baseline] = ""
    return np.where(column.reported & column.reported[baseline], texts, "")


def _with_errors(column: Column, means: np.ndarray, errors: np.ndarray, sign: str) -> np.ndarray:
    places = _decimal_places(column)
    texts = np.char.mod(f"%{sign}.{places}f", means)
    if column.quantity in _FAULTS:
        return texts
    return texts + np.where(np.isfinite(errors), np.char.mod(f" ± %.{places}f", errors), "")


def _decimal_places(column: Column) -> int:
    """Enough for five digits of the largest mean."""
    if column.is_share:
        return 4
    means, _ = column.mean_and_error()
    largest = abs(means[np.isfinite(means)]).max(initial=0) or 1
    return max(0, 4 - int(np.floor(np.log10(largest))))


def _counts_in_brackets(counts: np.ndarray, what: str) -> np.ndarray:
    return np.where(counts, np.char.mod(f" (%d {what})", counts), "")


def summary_names(columns: Iterable[str]) -> list[str]:
    """Every name that a summary may derive from these columns."""
    return [name + suffix for name in columns for suffix in _SUMMARY_SUFFIXES]


def decimals(values: Array | Sequence[float]) -> np.ndarray:
    """Floats as the float64 numbers that they print as, so that a table's 0.1 equals 0.1."""
    return np.array([float(str(value)) for value in np.ravel(np.asarray(values))])


def counted(count: int, noun: str) -> str:
    """As in "1 trial" and "1,000 trials"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
