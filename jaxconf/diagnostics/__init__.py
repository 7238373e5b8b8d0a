"""Whether coverage holds for every kind of example, and not only on average.

Start with `report`, which prints the coverage of one test set beside what chance allows.

The other functions take the booleans of `metrics.covered`, and so serve sets and intervals alike. These have
shape `(..., n)`, and results keep the leading axes, such as those of several alphas. Examples that `where`
leaves out may hold anything. Traced input that is not valid gives NaN.
"""

from jaxconf._public import publish
from jaxconf.diagnostics._excess_risk import ExcessRisk, excess_risk
from jaxconf.diagnostics._gap import CoverageGap, coverage_gap
from jaxconf.diagnostics._report import Report, report
from jaxconf.diagnostics._slab import WorstSlab, worst_slab

__all__ = [
    "CoverageGap",
    "ExcessRisk",
    "Report",
    "WorstSlab",
    "coverage_gap",
    "excess_risk",
    "report",
    "worst_slab",
]

publish(__name__)
