"""The part of a result that one figure shows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxconf._study import comparison, trials
from jaxconf._study.comparison import Comparison
from jaxconf._study.coverage_study import CoverageStudy
from jaxconf._study.grid import as_text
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
        shown = self.table.shown()
        if name in self.table.measured and name not in shown:
            raise ValueError(
                "size is a mean width for some of these methods and a volume for others. Plot 'volume' with "
                "quantity_vs_setting, or compare methods of one kind."
            )
        if name not in shown:
            raise ValueError(f"The result has no quantity {name!r}; it has {list(shown)}.")
        return self.picked(shown[name])

    def picked(self, x: Column) -> Column:
        values, reported = x.values, x.reported
        for axis, place in reversed(list(enumerate(self.places.values(), 1))):
            values, reported = values.take(place, axis), reported.take(place, axis)
        return x._replace(values=values, reported=reported)

    def values(self, name: str) -> np.ndarray:
        """Those of `column`, with NaN where a mean leaves one out."""
        x = self.column(name)
        return np.where(x.skipped(), np.nan, x.values)

    def size_labels(self, separator: str = " ") -> list[str]:
        """The names, each with the share of intervals that its width leaves out."""
        if "unbounded" not in self.table.measured:
            return self.names
        shares = np.nan_to_num(means(self.values("unbounded"))).reshape(len(self.names), -1)
        lead = "up to " * (shares.shape[1] > 1)
        return [
            f"{name}{separator}({lead}{100 * share:.3g}% unbounded)" if share else name
            for name, share in zip(self.names, shares.max(axis=1), strict=True)
        ]


def select(result: Result, at: Settings, label: str = "observed", **named: Any) -> Series:
    """A setting with only one value may be left out. `label` names a `CoverageStudy`'s method."""
    table = _as_table(result, label)
    wanted = dict(at or {}) | {name: x for name, x in named.items() if x is not None}
    alpha = (
        wanted.pop("alpha", None) if "alpha" not in table.axes and wanted.get("alpha") is not ALL else None
    )
    if unknown := [name for name in wanted if name not in table.axes]:
        raise ValueError(f"The result has no setting {unknown[0]!r}; it has {list(table.axes)}.")
    places = {}
    for name, axis in table.axes.items():
        if (place := _place(axis, wanted, name)) is None:
            how = f"{name}=" if name in named else f"at={{{name!r}: ...}}"
            raise ValueError(f"This figure shows one {name}; pass {how} with one of {axis.values.tolist()}.")
        places[name] = place
    if "alpha" in table.axes and is_numeric(table.axes["alpha"]):
        alpha = table.axes["alpha"].values[places["alpha"]]
    return Series(table, places, alpha)


def is_numeric(axis: Axis) -> bool:
    return axis.values.dtype.kind in "fiu"


def _place(axis: Axis, wanted: dict[str, Any], name: str) -> Any:
    if name not in wanted:
        return 0 if len(axis.values) == 1 else None
    if (value := wanted[name]) is ALL:
        return np.argsort(axis.values) if is_numeric(axis) else np.arange(len(axis.values))
    if not is_numeric(axis):
        return axis.texts.index(as_text(value)) if as_text(value) in axis.texts else None
    if np.size(value) != 1 or isinstance(value, str | None):
        return None
    close = np.isclose(axis.values, number := float(np.ravel(value)[0]), rtol=2e-7, atol=0)  # as in float32
    return np.where(close, abs(np.nan_to_num(axis.values) - number), np.inf).argmin() if close.any() else None


def _as_table(result: Result, label: str) -> Table:
    if isinstance(result, CoverageStudy):
        zeros = np.zeros(result.coverage.shape)
        arrays = result.coverage, result.set_size, zeros, zeros, result.class_coverage
        fields: list[Any] = [None if x is None else {label: x} for x in arrays]
        fields += {}, result.alpha, result.num_calibration, result.num_test
        result = Comparison(*fields)
    if isinstance(result, Comparison):
        return comparison.as_table(result)
    if isinstance(result, Trials):
        return trials.as_table(result)
    raise TypeError(
        f"Expected the result of compare, compare_trials or coverage_study, got {type(result).__name__}."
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
