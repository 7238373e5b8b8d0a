"""The coverage of one test set, beside what chance allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jaxconf import metrics, theory
from jaxconf._core.rank import read_probability
from jaxconf._inputs import convert, labelled, shapes
from jaxconf._inputs.classes import class_positions, read_classes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.distinct import number_distinct
from jaxconf._inputs.reported_groups import read_groups
from jaxconf._kernels.text import aligned
from jaxconf.metrics._judged import judge
from jaxconf.metrics._values import Prediction, is_sets

Columns = dict[str, np.ndarray]
Groups = ArrayLike | Mapping[str, ArrayLike]

_TAIL = 0.025  # each side of a 95% range


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The outcome of `report`. Print it, or draw it with `plot.report`.

    `by_class`, `by_size` and `by_group` are columns, as pandas and polars take them, or None if they do not
    apply: `name`, `count`, `coverage`, and the ends `lower` and `upper` of a 95% Clopper-Pearson interval.

    Attributes:
        coverage: The share of the test examples that are covered.
        expected: The central 95% range of that share, under the exact law of the plain rule.
        pvalue: That law's chance of a coverage this low or lower; 1 if the threshold is infinite.
        size: The mean size of the predictions that are bounded.
        empty: The share of empty predictions.
        unbounded: The share of unbounded predictions.
        by_class: A row for each class. One without test examples has a coverage of NaN.
        by_size: A row for each set size that occurs.
        by_group: A row for each group.
        alpha: The miscoverage level.
        num_calibration: The number of calibration examples.
        num_test: The number of test examples.
    """

    coverage: float
    expected: tuple[float, float]
    pvalue: float
    size: float
    empty: float
    unbounded: float
    by_class: Columns | None
    by_size: Columns | None
    by_group: Columns | None
    alpha: float
    num_calibration: int
    num_test: int

    def __repr__(self) -> str:
        lines = [
            f"Coverage {self.coverage:.4f} on {self.num_test:,} test examples, for a target of "
            f"{1 - self.alpha:.6g}",
            _verdict(self),
            _sizes(self),
        ]
        for heading, columns in breakdowns(self).items():
            lines += ["", *aligned(_cells(heading, columns))]
        return "\n".join(lines)


def report(
    prediction: Prediction,
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    num_calibration: ArrayLike,
    groups: Groups | None = None,
    names: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Report:
    """The coverage on n test examples beside what chance allows, and that of each class, set size and group.

    If the examples are exchangeable and the rule is the plain one, the number covered is beta-binomial, and
    the chance of `pvalue <= p` is at most p. Ties only raise coverage. Other rules have other laws, so for
    them the range and the p-value are a rough guide. The plain rule promises nothing within a class, size or
    group: their intervals show how precisely the test set measures the coverage there.

    It runs on the host, so call it outside `jit`.

    Args:
        prediction: Sets, an `Interval` or another region, for one alpha.
        labels: The n examples' labels or targets, as for `metrics.evaluate`. With `names`, they may be names.
        alpha: The calibration's miscoverage level, a scalar.
        num_calibration: The number of examples that it was calibrated on.
        groups: `(n,)` names or numbers; or groups that may overlap, as an `(n, G)` boolean matrix or a
            dictionary of `(n,)` masks.
        names: The names of the classes, in the order of the sets' last axis.
        where: A mask of the examples that count, or one in the shape of `labels`.

    >>> sets = jnp.arange(200)[:, None] < jnp.array([[168, 20]])
    >>> report = jc.diagnostics.report(sets, ["cat"] * 200, 0.1, num_calibration=99, names=["cat", "dog"])
    >>> print(report.coverage, report.expected, round(report.pvalue, 3))
    0.84 (0.82, 0.96) 0.07
    """
    labelled.same_order(prediction=prediction, labels=labels, where=where)
    labelled.same_rows(prediction=prediction, labels=labels, groups=groups, where=where)
    if convert.traced(prediction, labels, alpha, num_calibration, groups, where):
        raise TypeError("report needs concrete values. Return the predictions from jit, and report on those.")
    read_probability(alpha, "alpha")
    m = convert.integer(num_calibration, "num_calibration", 0)
    classes = None
    if names is not None:
        classes = _class_names(names, prediction)
        labels = class_positions(labels, classes, where)
    elif np.size(labels) and isinstance(np.asarray(labels).flat[0], str):
        raise TypeError("labels are text; pass names=, with the classes in the order of the sets' last axis.")

    judged = judge(prediction, labels, where)
    covered = np.asarray(judged.outcomes.covered)
    counted = np.asarray(judged.counted)
    if covered.ndim != 1:
        raise ValueError(
            f"prediction has the leading axes {covered.shape[:-1]}, but a report is for one alpha. Pick one, "
            "as in jax.tree.map(lambda x: x[0], prediction)."
        )
    if not counted.any():
        raise ValueError("There is no test example to report on: labels is empty, or where= masks them all.")

    by_class = by_size = None
    if is_sets(prediction) and len(shapes.of(labels, "labels")) == 1:
        sets = np.asarray(convert.mask(prediction, "prediction"))[counted]
        true_classes = np.asarray(convert.view(labels, "labels"))[counted].astype(int)
        by_class = _by_number(classes or range(sets.shape[1]), true_classes, covered[counted])
        sizes, size_numbers = np.unique(sets.sum(axis=1), return_inverse=True)
        by_size = _by_number(sizes.tolist(), size_numbers, covered[counted])

    num_test = int(counted.sum())
    num_covered = int(covered[counted].sum())
    expected, pvalue = _under_the_law(num_covered, num_test, m, alpha)
    means = metrics.evaluate(prediction, labels, where=where)
    return Report(
        coverage=num_covered / num_test,
        expected=expected,
        pvalue=pvalue,
        size=float(means["size"]),
        empty=float(means["empty"]),
        unbounded=float(means["unbounded"]),
        by_class=by_class,
        by_size=by_size,
        by_group=None if groups is None else _by_group(groups, covered, counted),
        alpha=float(str(np.asarray(alpha))),  # a float32's 0.1 stays 0.1
        num_calibration=m,
        num_test=num_test,
    )


def _class_names(names: ArrayLike, prediction: Prediction) -> tuple:
    if not is_sets(prediction):
        raise ValueError("names are those of classes, and a region has none. Name groups through groups=.")
    classes = read_classes(names)
    shape = shapes.of(prediction, "prediction")
    if shape[-1:] != (len(classes),):
        raise ValueError(f"names has {len(classes)} classes, but the sets have shape {shape}.")
    return classes


def _under_the_law(
    num_covered: int, num_test: int, m: int, alpha: ArrayLike
) -> tuple[tuple[float, float], float]:
    """The central 95% range of the coverage, and the chance of at most `num_covered`."""
    if theory.coverage_mean(m, alpha) == 1:  # the threshold is infinite
        return (1.0, 1.0), 1.0
    cdf = np.cumsum(theory.count_pmf(np.arange(num_test + 1), m, alpha, num_test=num_test))
    cdf /= cdf[-1]  # so that rounding cannot carry it past 1
    low, high = np.searchsorted(cdf, [_TAIL, 1 - _TAIL]).tolist()
    return (low / num_test, high / num_test), float(cdf[num_covered])


def _by_group(groups: Groups, covered: np.ndarray, counted: np.ndarray) -> Columns:
    if isinstance(groups, Mapping):
        return _by_masks(list(groups), groups, covered, counted)
    shape = np.shape(groups)
    if len(shape) == 2 and shape[1] > 1:
        return _by_masks(labelled.column_names(groups) or range(shape[1]), groups, covered, counted)
    names, numbers = number_distinct(groups, "groups", len(counted), counted)
    return _by_number(names, numbers, covered[counted])


def _by_masks(names: Sequence, groups: Groups, covered: np.ndarray, counted: np.ndarray) -> Columns:
    masks, _ = read_groups(groups, None, len(counted))
    members = np.asarray(masks)[counted]
    return _columns(names, members[covered[counted]].sum(axis=0), members.sum(axis=0))


def _by_number(names: Sequence, numbers: np.ndarray, covered: np.ndarray) -> Columns:
    hits = np.bincount(numbers[covered], minlength=len(names))
    return _columns(names, hits, np.bincount(numbers, minlength=len(names)))


def _columns(names: Sequence, hits: np.ndarray, count: np.ndarray) -> Columns:
    lower, upper = clopper_pearson(hits, count)
    coverage = hits / np.where(count > 0, count, np.nan)
    return {"name": np.array(names), "count": count, "coverage": coverage, "lower": lower, "upper": upper}


def clopper_pearson(hits: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends of an exact 95% interval for each rate of hits. They are 0 and 1 if the count is 0."""
    from scipy.special import betaincinv  # slow to import, which `import jaxconf` should not pay

    misses = count - hits
    lower = np.where(hits > 0, betaincinv(hits, misses + 1, _TAIL), 0.0)
    upper = np.where(misses > 0, betaincinv(hits + 1, misses, 1 - _TAIL), 1.0)
    return lower, upper


def breakdowns(result: Report) -> dict[str, Columns]:
    """Those that a report has, under their headings."""
    found = {"class": result.by_class, "set size": result.by_size, "group": result.by_group}
    return {heading: columns for heading, columns in found.items() if columns is not None}


def _verdict(result: Report) -> str:
    law = f"With {result.num_calibration:,} calibration examples the plain rule"
    if theory.coverage_mean(result.num_calibration, result.alpha) == 1:
        return f"{law} has an infinite threshold, and covers everything"
    low, high = result.expected
    return f"{law} gives {low:.4f} to {high:.4f}, 95% of the time (p = {result.pvalue:.2g})"


def _sizes(result: Report) -> str:
    text = f"Mean size {result.size:.4g}"
    for name, share in ("empty", result.empty), ("unbounded", result.unbounded):
        if share > 0:
            text += f"; {100 * share:.3g}% {name}"
    return text


def _cells(heading: str, columns: Columns) -> dict[str, list[str]]:
    occurs = columns["count"] > 0
    intervals = np.char.mod("%.4f to ", columns["lower"]) + np.char.mod("%.4f", columns["upper"])
    return {
        heading: [str(name) for name in columns["name"]],
        "count": [f"{count:,}" for count in columns["count"]],
        "coverage": np.where(occurs, np.char.mod("%.4f", columns["coverage"]), "").tolist(),
        "95% interval": np.where(occurs, intervals, "").tolist(),
    }
