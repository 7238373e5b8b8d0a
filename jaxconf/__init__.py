"""Conformal prediction as pure, jit-compiled JAX functions."""

import importlib
from types import ModuleType

from jaxconf import (
    diagnostics,
    full,
    metrics,
    monitor,
    online,
    outliers,
    predictive,
    regression,
    risk,
    rules,
    scores,
    smooth,
    theory,
)
from jaxconf._calibration.calibration import Calibration, calibrate
from jaxconf._calibration.calibrator import Calibrator
from jaxconf._calibration.sets import TopLabels
from jaxconf._choices.choose import Choice, choose
from jaxconf._choices.vote import vote
from jaxconf._core.pvalues import pvalue_mask, pvalues, randomized_pvalues
from jaxconf._core.thresholds import (
    conformal_rank,
    group_thresholds,
    pac_threshold,
    quantile_threshold,
    set_mask,
)
from jaxconf._inputs.classes import decode, encode
from jaxconf._methods.bins import assign_bins, bin_edges
from jaxconf._methods.clustered import clustered_thresholds
from jaxconf._methods.conditional import conditional_threshold
from jaxconf._methods.cross import cross_pvalues
from jaxconf._methods.folds import cross_fit
from jaxconf._methods.label_shift import label_shift_weights
from jaxconf._methods.localized import localized_threshold
from jaxconf._methods.sharded import sharded_threshold
from jaxconf._methods.weighted import effective_sample_size, weighted_pvalues, weighted_threshold
from jaxconf._public import publish
from jaxconf._storage.files import load, save
from jaxconf._storage.upgrade import upgrade
from jaxconf._study.compare import compare
from jaxconf._study.compare_trials import compare_trials
from jaxconf._study.comparison import Comparison
from jaxconf._study.coverage_study import CoverageStudy, coverage_study
from jaxconf._study.method import Method
from jaxconf._study.simulate import simulate
from jaxconf._study.splits import random_splits
from jaxconf._study.trials import Trials

__version__ = "0.4.0"

__all__ = [
    "Calibration",
    "Calibrator",
    "Choice",
    "Comparison",
    "CoverageStudy",
    "Method",
    "TopLabels",
    "Trials",
    "assign_bins",
    "bin_edges",
    "calibrate",
    "choose",
    "clustered_thresholds",
    "compare",
    "compare_trials",
    "conditional_threshold",
    "conformal_rank",
    "coverage_study",
    "cross_fit",
    "cross_pvalues",
    "decode",
    "diagnostics",
    "effective_sample_size",
    "encode",
    "full",
    "group_thresholds",
    "label_shift_weights",
    "load",
    "localized_threshold",
    "metrics",
    "monitor",
    "online",
    "outliers",
    "pac_threshold",
    "predictive",
    "pvalue_mask",
    "pvalues",
    "quantile_threshold",
    "random_splits",
    "randomized_pvalues",
    "regression",
    "risk",
    "rules",
    "save",
    "scores",
    "set_mask",
    "sharded_threshold",
    "simulate",
    "smooth",
    "theory",
    "upgrade",
    "vote",
    "weighted_pvalues",
    "weighted_threshold",
]

publish(__name__)


def __getattr__(name: str) -> ModuleType:
    """`plot` is imported when it is first used, since it needs Matplotlib."""
    if name == "plot":
        return importlib.import_module("jaxconf.plot")
    raise AttributeError(f"module 'jaxconf' has no attribute {name!r}")
