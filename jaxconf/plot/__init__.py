"""Matplotlib figures. They need the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes. Several calls can share one `ax`:
give each a `label` and it gets the next colour of Okabe and Ito's colour-blind-safe palette.
`report` and `facets` have several panels, and return a new figure. Names are shown as you typed them.

The result of `compare` or `compare_trials` is drawn as one series for each method, under its name. Where a
result has several alphas or calibration sizes and the figure shows one, pick it by value with `alpha=` or
`num_calibration=`. Pick the other settings of a grid with `at=`, as in `at={"n": 100}`.
"""

from jaxconf._public import publish
from jaxconf.plot._comparisons import (
    coverage_by_method,
    coverage_vs_calibration,
    size_by_method,
    size_vs_calibration,
)
from jaxconf.plot._groups import class_coverage, group_coverage, report
from jaxconf.plot._predictions import intervals, set_sizes
from jaxconf.plot._settings import facets, quantity_vs_setting
from jaxconf.plot._streams import martingale, rolling_coverage
from jaxconf.plot._studies import (
    coverage_histogram,
    coverage_vs_alpha,
    set_size_vs_alpha,
)

__all__ = [
    "class_coverage",
    "coverage_by_method",
    "coverage_histogram",
    "coverage_vs_alpha",
    "coverage_vs_calibration",
    "facets",
    "group_coverage",
    "intervals",
    "martingale",
    "quantity_vs_setting",
    "report",
    "rolling_coverage",
    "set_size_vs_alpha",
    "set_sizes",
    "size_by_method",
    "size_vs_calibration",
]

publish(__name__)
