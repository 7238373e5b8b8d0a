"""How well prediction sets, intervals and other regions did on test examples. Start with `evaluate`.

Sets are `(..., n, K)` booleans and interval ends are `(..., n)`. Each mean is over the n examples and keeps
the leading axes, such as those of several alphas. Examples may lie on several axes, such as (batch, time):
the shape of the labels, or else of `where`, says which. Examples that `where` leaves out may hold anything.

Targets are compared as you passed them, in float64 if they came so. Rates are correctly rounded, so 9 of 10
is 0.9. A traced label, group, target or interval that is not valid makes a mean NaN, and so does n = 0.
"""

from jaxconf._public import publish
from jaxconf.metrics._evaluate import discoveries, evaluate
from jaxconf.metrics._examples import covered, miss_rate, size
from jaxconf.metrics._intervals import (
    interval_score,
    interval_width,
)
from jaxconf.metrics._sets import (
    GroupCoverage,
    class_coverage,
    class_coverage_gap,
    coverage,
    empty_rate,
    group_coverage,
    set_size,
    singleton_rate,
    size_stratified_coverage,
)

__all__ = [
    "GroupCoverage",
    "class_coverage",
    "class_coverage_gap",
    "coverage",
    "covered",
    "discoveries",
    "empty_rate",
    "evaluate",
    "group_coverage",
    "interval_score",
    "interval_width",
    "miss_rate",
    "set_size",
    "singleton_rate",
    "size",
    "size_stratified_coverage",
]

publish(__name__)
