"""The part of a result that one figure shows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxconf._study import comparison, trials
from jaxconf._study.comparison import Comparison
from jaxconf._study.coverage_study import CoverageStudy
from jaxconf._study.places import check_settings, choices, place_of
from jaxconf._study.table import Axis, Column, Table
from jaxconf._study.trials import Trials

Result = CoverageStudy | Comparison | Trials
Settings = Mapping[str, Any] | None
ALL: Any = object()  # in place of a setting's value: keep its axis, with numbers in rising order


class Series(NamedTuple):
    """A table at one value of each setting but at most one."""

    table: Table
    places: dict[str, Any]  # on each axis
    alpha: Any  # None if neither the result nor the caller has one

    @property
    def names(self) -> list[str]:
        return self.table.methods

    @property
    def spread_label(self) -> str:
        """What the bars and bands of `middle` span."""
        return f"middle 90% of {self.table.repeat}s"

    def setting(self, name: str) -> Any:
        return self.table.axes[name].values[self.places[name]]

    def column(self, name: str) -> Column:
        """With an axis of methods, then the setting that was kept, if any, then splits or trials."""
        return self.picked(self.table.column(name))

    def picked(self, column: Column) -> Column:
        return column._replace(values=self.pick(column.values), reported=self.pick(column.reported))

    def pick(self, array: np.ndarray) -> np.ndarray:
        """From an array whose axes begin with the methods' and the settings'."""
        for axis, place in reversed(list(enumerate(self.places.values(), 1))):
            array = array.take(place, axis)
        return array

    def values(self, name: str) -> np.ndarray:
        """Those of `column`, with NaN where a mean leaves one out."""
        column = self.column(name)
        return np.where(column.skipped(), np.nan, column.values)

    def unbounded_remarks(self) -> list[str]:
        """For each method, the share of intervals that its width leaves out; empty if there are none."""
        if "unbounded" not in self.table.measured:
            return [""] * len(self.names)
        shares = np.nan_to_num(means(self.values("unbounded"))).reshape(len(self.names), -1)
        lead = "up to " if shares.shape[1] > 1 else ""
        return [f"({lead}{100 * share:.3g}% unbounded)" if share else "" for share in shares.max(axis=1)]

    def size_labels(self, separator: str = " ") -> list[str]:
        """The names, each with its remark on unbounded intervals."""
        pairs = zip(self.names, self.unbounded_remarks(), strict=True)
        return [name + separator + remark if remark else name for name, remark in pairs]


def select(result: Result, at: Settings, label: str = "observed", **keywords: Any) -> Series:
    """The settings come from `at`, or from the figure's own `keywords`. `label` names a lone method."""
    return select_in(as_table(result, label), at, **keywords)


def select_in(table: Table, at: Settings, **keywords: Any) -> Series:
    """A setting with only one value may be left out."""
    wanted = dict(at or {}) | {name: value for name, value in keywords.items() if value is not None}
    alpha = None
    if "alpha" not in table.axes and wanted.get("alpha") is not ALL:
        alpha = wanted.pop("alpha", None)  # it only places the target
    check_settings(table, wanted)
    places = {}
    for name, axis in table.axes.items():
        places[name] = _place(axis, wanted, name)
        if places[name] is None:
            how = f"{name}=" if name in keywords else f"at={{{name!r}: ...}}"
            raise ValueError(f"This figure shows one {name}; pass {how} with one of {choices(axis)}.")
    if "alpha" in table.axes and table.axes["alpha"].is_numeric:
        alpha = table.axes["alpha"].values[places["alpha"]]
    return Series(table, places, alpha)


def _place(axis: Axis, wanted: dict[str, Any], name: str) -> int | np.ndarray | None:
    if name not in wanted:
        return 0 if len(axis.values) == 1 else None
    if wanted[name] is not ALL:
        return place_of(wanted[name], axis)
    return np.argsort(axis.values) if axis.is_numeric else np.arange(len(axis.values))


def as_table(result: Result, label: str = "observed") -> Table:
    if isinstance(result, CoverageStudy):
        result = _as_comparison(result, label)
    if isinstance(result, Comparison):
        return comparison.as_table(result)
    if isinstance(result, Trials):
        return trials.as_table(result)
    raise TypeError(
        f"Expected the result of compare, compare_trials or coverage_study, got {type(result).__name__}."
    )


def _as_comparison(study: CoverageStudy, label: str) -> Comparison:
    zeros: Any = np.zeros(study.coverage.shape)
    return Comparison(
        coverage={label: study.coverage},
        size={label: study.set_size},
        empty={label: zeros},
        unbounded={label: zeros},
        group_coverage=None if study.class_coverage is None else {label: study.class_coverage},
        metrics={},
        alpha=study.alpha,
        num_calibration=study.num_calibration,  # pyright: ignore[reportArgumentType]
        num_test=study.num_test,  # pyright: ignore[reportArgumentType]
    )


def means(x: np.ndarray) -> np.ndarray:
    """Along the last axis, leaving out NaN."""
    return np.ma.masked_invalid(x).mean(axis=-1, keepdims=True).filled(np.nan)[..., 0]


def middle(x: np.ndarray) -> np.ndarray:
    """The two ends of the middle 90% along the last axis, leaving out NaN."""
    missing = np.asarray(np.isnan(x).all(axis=-1))
    return np.where(
        missing, np.nan, np.nanquantile(np.where(missing[..., None], 0, x), [0.05, 0.95], axis=-1)
    )
