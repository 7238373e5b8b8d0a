"""Prediction intervals and regions. Pass a score to `calibrate`, or use the array functions.

`Residual` and `CQR` give intervals, `Density` and `Samples` unions of them, and `Mahalanobis` ellipsoids.
`Joint` and `PerOutput` extend a score for one output to several.

Except for `cv_plus`, the guarantees need a model that was fitted without the calibration and test examples.

Every interval moves outward by a few units in the last place. So it holds each real target whose residual
ties with the threshold, also a float64 one that JAX cannot represent, and a plain `abs(y - pred)` will do as
the score. The scores here are rounded up, so a `pred + q` of your own holds those targets too. A NaN
threshold or prediction, which is what traced bad input becomes, gives `(-inf, inf)`.

An example that a score function's `where` leaves out may hold anything, such as a missing target. Its score
means nothing, so pass the same mask on.
"""

from jaxconf._public import publish
from jaxconf.regression._arrays import (
    absolute_interval,
    absolute_score,
    asymmetric_interval,
    asymmetric_scores,
    cqr_interval,
    cqr_score,
    joint_score,
)
from jaxconf.regression._band import Interval
from jaxconf.regression._bootstrap import jackknife_after_bootstrap
from jaxconf.regression._cv_plus import cv_plus
from jaxconf.regression._density import Density
from jaxconf.regression._ellipsoid import Ellipsoid, Mahalanobis
from jaxconf.regression._outputs import Joint, PerOutput
from jaxconf.regression._protocol import Score
from jaxconf.regression._samples import Samples
from jaxconf.regression._scores import CQR, Residual
from jaxconf.regression._union import IntervalUnion

__all__ = [
    "CQR",
    "Density",
    "Ellipsoid",
    "Interval",
    "IntervalUnion",
    "Joint",
    "Mahalanobis",
    "PerOutput",
    "Residual",
    "Samples",
    "Score",
    "absolute_interval",
    "absolute_score",
    "asymmetric_interval",
    "asymmetric_scores",
    "cqr_interval",
    "cqr_score",
    "cv_plus",
    "jackknife_after_bootstrap",
    "joint_score",
]

publish(__name__)
