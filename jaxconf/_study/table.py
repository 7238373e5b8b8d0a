"""The one table behind `Comparison` and `Trials`: tidy columns, means with errors, and printed cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxconf._inputs import convert
from jaxconf._kernels.text import aligned
from jaxconf._study.digits import decimal_places, with_error

SIZES = "size", "volume"  # an infinite one is left out of its mean
WORST_GROUP = "group_coverage_worst"

_SUMMARY_SUFFIXES = "", "_se", "_diff", "_diff_se", "_nan"
_FAULTS = "empty", "unbounded"  # printed only if they occur


class Axis(NamedTuple):
    """A setting that the study varies."""

    values: np.ndarray
    heading: str  # in print
    texts: list[str]  # each value in print

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind in "fiu"

    @property
    def has_names(self) -> bool:
        """A name speaks for itself in a title, where other values need the axis's heading."""
        return self.values.dtype.kind == "U"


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
        if self.quantity in SIZES:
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


@dataclass(frozen=True)
class Table:
    """Every number of a study, by method, setting and repeat."""

    methods: list[str]
    axes: dict[str, Axis]
    repeat: str  # "split" or "trial"
    numbers: np.ndarray  # of the repeats
    measured: dict[str, Column]
    counts_skips: bool  # whether the summary and the printed cells count what a mean leaves out
    failed: np.ndarray | None = (
        None  # (*axes, repeats): the trials that failed, which are NaN in every column
    )
    missing: np.ndarray | None = None  # likewise, those that have not run
    notes: tuple[str, ...] = ()  # printed under the table

    def shown(self) -> dict[str, Column]:
        """The columns, without `size` if it would set one method's width beside another's volume."""
        shown = dict(self.measured)
        if "volume" not in shown:
            return shown
        if "size" in shown and _mixes_widths_and_volumes(shown["size"], shown["volume"]):
            del shown["size"]
        if "log_volume" in shown:
            for name in shown.keys() & SIZES:
                shown[name] = _unclipped(shown[name], shown["log_volume"])
        return shown

    def column(self, name: str) -> Column:
        """The quantity that a caller asks for."""
        shown = self.shown()
        if name in shown:
            return shown[name]
        if name == WORST_GROUP and self.groups():
            return self.worst_group()
        if name in self.measured:
            raise ValueError(
                "size is a mean width for some of these methods and a volume for others. Ask for 'volume', "
                "which plot.quantity_vs_setting can draw, or compare methods of one kind."
            )
        raise ValueError(f"The result has no quantity {name!r}; it has {list(shown)}.")

    def groups(self) -> dict[str, Column]:
        """The columns of `group_coverage`, by the groups' names."""
        return {
            name.removeprefix("group_coverage_"): column
            for name, column in self.measured.items()
            if _is_one_group(name, column)
        }

    def worst_group(self) -> Column:
        """For each method and cell, the coverage of the group whose mean is lowest."""
        groups = list(self.groups().values())
        means = np.array([group.mean_and_error()[0] for group in groups])
        worst = np.nan_to_num(means, nan=np.inf).argmin(axis=0, keepdims=True)
        values = np.take_along_axis(np.array([group.values for group in groups]), worst[..., None], axis=0)
        reported = np.any([group.reported for group in groups], axis=0)
        return Column(WORST_GROUP, values[0], reported, skips_nan=True, is_share=True)

    def count_nan(self, column: Column) -> np.ndarray:
        """For each method and cell, the repeats that finished and gave NaN."""
        is_nan = np.isnan(column.values)
        for unfinished in self.failed, self.missing:
            if unfinished is not None:
                is_nan &= ~unfinished
        return np.where(column.reported, is_nan.sum(axis=-1), 0)

    def trial_counts(self) -> dict[str, np.ndarray]:
        """For each method and cell, the trials that ran, unless all did, and any that failed."""
        counts = {}
        if self.missing is not None and self.missing.any():
            counts["trials_run"] = (~self.missing).sum(axis=-1)
        if self.failed is not None and self.failed.any():
            counts["trials_failed"] = self.failed.sum(axis=-1)
        return {name: np.broadcast_to(x, (len(self.methods), *np.shape(x))) for name, x in counts.items()}

    def columns(self) -> dict[str, np.ndarray]:
        """A row for each method, cell and repeat."""
        columns = _every_combination(self._settings() | {self.repeat: self.numbers})
        for name, column in self.shown().items():
            columns[name] = column.values.ravel()
        if self.missing is None:
            return columns
        has_run = np.tile(~self.missing.ravel(), len(self.methods))
        return {name: values[has_run] for name, values in columns.items()}

    def summary(self, baseline: str | None) -> dict[str, np.ndarray]:
        """A row for each method and cell."""
        row = self._row_of(baseline)
        summary = {}
        for name, column in self.shown().items():
            summary[name], summary[f"{name}_se"] = column.mean_and_error()
            if row is not None:
                summary[f"{name}_diff"], summary[f"{name}_diff_se"] = column.difference_and_error(row)
            if self.counts_skips:
                summary[f"{name}_nan"] = self.count_nan(column)
        if self.groups():
            summary[WORST_GROUP], _ = self.worst_group().mean_and_error()
        summary |= self.trial_counts()
        return _every_combination(self._settings()) | {name: x.ravel() for name, x in summary.items()}

    def _row_of(self, baseline: str | None) -> int | None:
        if baseline is None:
            return None
        return self.methods.index(convert.option(baseline, "baseline", tuple(self.methods)))

    def _settings(self) -> dict[str, np.ndarray]:
        return {"method": np.array(self.methods)} | {name: axis.values for name, axis in self.axes.items()}

    def cells(self, baseline: str | None = None) -> dict[str, list[str]]:
        """The printed text under each heading. Methods that share a setting go on adjacent rows."""
        row = self._row_of(baseline)
        settings = {axis.heading: np.array(axis.texts) for axis in self.axes.values()}
        cells = _every_combination({"method": np.array(self.methods)} | settings)
        printed = self._printed_columns()
        compared = printed.keys() & SIZES or printed.keys()
        for heading, column in printed.items():
            cells[heading] = np.where(column.reported, self.mean_texts(column) + self.skip_texts(column), "")
            if row is not None and heading in compared:
                cells[f"{heading} - {baseline}"] = _difference_texts(column, row)
        cells |= self.trial_count_texts()
        return {
            name: texts.reshape(len(self.methods), -1).T.ravel().tolist() for name, texts in cells.items()
        }

    def lines(self, baseline: str | None = None) -> list[str]:
        return [*aligned(self.cells(baseline)), *self.notes]

    def _printed_columns(self) -> dict[str, Column]:
        """By their headings. Of the groups only the worst is printed."""
        shown = self.shown()
        printed = {}
        for name, column in shown.items():
            never_occurs = name in _FAULTS and not self._occurs(column)
            repeats_volume = name == "log_volume" and "volume" in shown
            if _is_one_group(name, column):
                if "worst group" not in printed:
                    printed["worst group"] = self.worst_group()
            elif not (never_occurs or repeats_volume):
                printed[name] = column
        return printed

    def _occurs(self, fault: Column) -> bool:
        return bool((fault.values > 0).any() or self.count_nan(fault).any())

    def mean_texts(self, column: Column) -> np.ndarray:
        """Each method's and cell's `mean ± error`."""
        means, errors = column.mean_and_error()
        places = decimal_places(means, errors, column.is_share)
        if column.quantity in _FAULTS or column.quantity == WORST_GROUP:
            errors = np.full_like(errors, np.nan)
        return np.vectorize(with_error, [str])(means, errors, places)

    def skip_texts(self, column: Column) -> np.ndarray:
        """What each mean leaves out, as in " (2 NaN)"."""
        if not self.counts_skips or column.quantity == WORST_GROUP:
            return np.full(column.reported.shape, "")
        means, _ = column.mean_and_error()
        infinite = np.where(np.isfinite(means), np.isinf(column.values).sum(axis=-1), 0)
        return _counts_in_brackets(self.count_nan(column), "NaN") + _counts_in_brackets(infinite, "inf")

    def trial_count_texts(self) -> dict[str, np.ndarray]:
        return {name.replace("_", " "): counts.astype(str) for name, counts in self.trial_counts().items()}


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


def _unclipped(column: Column, log_volume: Column) -> Column:
    """Sizes or volumes, with those that were clipped to the range of float32 taken from their logarithms."""
    limits = np.finfo(np.float32)
    is_clipped = np.zeros(column.values.shape, bool)
    for limit in float(limits.tiny), float(limits.max):
        is_clipped |= np.isclose(column.values, limit, rtol=1e-3, atol=0)
    in_float64 = np.exp(np.clip(log_volume.values, -708, 709))
    return column._replace(values=np.where(is_clipped, in_float64, column.values))


def _every_combination(axes: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For each axis, its value in every combination, with the last axis changing fastest."""
    places = np.indices([len(values) for values in axes.values()])
    return {name: values[own.ravel()] for (name, values), own in zip(axes.items(), places, strict=True)}


def _mean_and_error(values: np.ndarray, skipped: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean along the last axis and its standard error, without the skipped entries unless all are."""
    kept = ~skipped | skipped.all(axis=-1, keepdims=True)
    count = kept.sum(axis=-1)
    # Volumes can be so large or small that their squares leave float64. A power of two scales them exactly.
    _, exponent = np.frexp(abs(values).max(axis=-1, initial=0, where=np.isfinite(values)))
    scaled = np.ldexp(values, -exponent[..., None])
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = scaled.sum(axis=-1, where=kept) / count
        variance = np.square(scaled - mean[..., None]).sum(axis=-1, where=kept) / (count - 1)
        return np.ldexp(mean, exponent), np.ldexp(np.sqrt(variance / count), exponent)


def _difference_texts(column: Column, baseline: int) -> np.ndarray:
    places = decimal_places(*column.mean_and_error(), column.is_share)
    texts = np.vectorize(with_error, [str])(*column.difference_and_error(baseline), places, "+")
    texts[baseline] = ""
    return np.where(column.reported & column.reported[baseline], texts, "")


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
