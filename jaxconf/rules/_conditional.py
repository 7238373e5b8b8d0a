"""The rules that aim at coverage given an example's features or class."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import arguments, convert
from jaxconf._inputs import features as covariates
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import take_labels
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._methods.clustered import clustered_thresholds
from jaxconf._methods.conditional import FINITE_SCORE, conditional_threshold
from jaxconf._methods.localized import Kernel, checked_bandwidth, localized_threshold
from jaxconf._methods.span import on_host, survives_rounding
from jaxconf.rules._protocol import Examples, Traits, class_labels, needed, unneeded

_ROW = "a row of covariates"
_UNROUNDED = "float64_features"  # as pairs of uint32, which JAX does not round


@pytree_dataclass
@dataclass(frozen=True, kw_only=True)
class Conditional:
    """A threshold for each test example, from `conditional_threshold` (Gibbs, Cherian and Candès 2025).

    `features` are `(m, d)` numbers, such as 0-1 columns for groups that may overlap, or `(m, K, d)` if they
    depend on the label. For exchangeable examples, coverage is at least `1 - alpha` overall, within each such
    group, and under weighting by any non-negative combination of a constant and the columns.
    A key, given to `calibrate`, makes it exact for scores without ties.

    The state holds every score and feature, under the names of that function's arguments. So
    `conditional_threshold(**calibration.threshold, test_features=x, return_converged=True)` shows any solve
    that gave up. Each call to `predict` repeats the shared fit, so give it large batches.

    The state is in JAX's floats. Where float32 would lose part of the features' span, as for the cubes of
    years, an eager `calibrate` adds their float64 values to it, and `predict` must then be eager too. A
    `Calibrator` and `compare` round first, so for them center such a variable before you take its powers.

    Paper: <https://arxiv.org/abs/2305.12616>

    Attributes:
        max_steps: As for `conditional_threshold`.

    >>> rule, score, x = jc.rules.Conditional(), jc.regression.Residual(), [[0], [1]]
    >>> calibration = jc.calibrate([0.0, 0.0], [1.0, 5.0], 0.5, score=score, rule=rule, features=x)
    >>> lower, upper = calibration.predict([10.0], features=[[1]])
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    5.0 15.0
    """

    max_steps: int | None = field(default=None, metadata=STATIC)

    _traits = Traits(is_slow=True)

    def fit(self, examples: Examples, alpha: ArrayLike) -> dict[str, Any]:
        features = needed(examples.features, self, _ROW)
        if examples.labels is not None and features.shape[1:-1] == (examples.num_labels,):
            features = _of_true_labels(features, examples.labels)
        if self.max_steps is not None:
            convert.integer(self.max_steps, "max_steps", 1)
        FINITE_SCORE.check(examples.scores, "scores", where=examples.where)
        state = _kept(examples, features, alpha)
        if on_host(features, examples.where) and not survives_rounding(features, examples.where):
            state[_UNROUNDED] = np.array(features, "<f8", order="C").view("<u4")
        return state

    def thresholds(self, state: dict[str, Any], features: Array | None, *, key: Array | None = None) -> Array:
        test = needed(features, self, _ROW)
        covariates.FINITE.check(test, "features")
        if _UNROUNDED in state:
            state = _unrounded(state, test)
        q = conditional_threshold(**state, test_features=test, key=key, max_steps=self.max_steps)
        return q if test.ndim == 3 else q[..., None]


def _of_true_labels(features: Array, labels: Array) -> Array:
    if on_host(features, labels):  # JAX would round them
        return jax.device_get(features)[np.arange(len(labels)), np.asarray(labels)]
    own = take_labels(jnp.moveaxis(features, -1, 0), labels).T.astype(convert.float_dtype(features))
    return jnp.where(labels[:, None] < 0, jnp.nan, own)  # traced multi-hot labels with several true ones


def _unrounded(state: dict[str, Any], test: Array) -> dict[str, Any]:
    """The arguments of `conditional_threshold`, with the calibration features in float64."""
    given = dict(state)
    if not on_host(state, test) or (convert.is_floating(test) and test.dtype.itemsize < 8):
        raise ValueError(
            "The calibration features need float64, so predict needs float64 or integer features, outside "
            "jit. Or center years and timestamps before taking their powers, and calibrate again."
        )
    given["features"] = np.array(given.pop(_UNROUNDED), "<u4", order="C").view("<f8")
    return given


@pytree_dataclass
@dataclass(frozen=True)
class Localized:
    """A threshold for each test example, from `localized_threshold` (Hore and Barber 2025).

    `features` are `(m, d)` covariates, the fewer the better. For exchangeable examples and a bandwidth fixed
    without them, coverage is at least `1 - alpha`, and close to that within any region much wider than the
    bandwidth. It needs a key. The state holds every score and feature.

    Paper: <https://arxiv.org/abs/2310.07850>

    Attributes:
        bandwidth: The Gaussian's standard deviation or the box's half-width: one, or one for each feature.
        kernel: `"gaussian"` or `"box"`.
        smoothed: Cover exactly `1 - alpha`, with sets that may be empty.

    >>> rule, key, x = jc.rules.Localized(1.0, kernel="box"), jax.random.key(0), [[0.0], [9.0]]
    >>> score = jc.regression.Residual()
    >>> calibration = jc.calibrate([0.0, 0.0], [1.0, 5.0], 0.5, score=score, rule=rule, features=x, key=key)
    >>> lower, upper = calibration.predict([10.0], features=[[9.0]], key=key)
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    5.0 15.0
    """

    bandwidth: ArrayLike
    _: KW_ONLY
    kernel: Kernel = field(default="gaussian", metadata=STATIC)
    smoothed: bool = field(default=False, metadata=STATIC)

    _traits = Traits(selects=True, scores_entry="scores", is_slow=True)

    def fit(self, examples: Examples, alpha: ArrayLike) -> dict[str, Any]:
        state = _kept(examples, needed(examples.features, self, _ROW), alpha)
        return state | {
            "bandwidth": checked_bandwidth(self.bandwidth, self.kernel, state["features"].shape[1])
        }

    def thresholds(self, state: dict[str, Any], features: Array | None, *, key: Array) -> Array:
        test = covariates.FINITE.check(needed(features, self, _ROW), "features")
        q = localized_threshold(key, **state, test_features=test, kernel=self.kernel, smoothed=self.smoothed)
        return q[..., None]


def _kept(examples: Examples, features: Array, alpha: ArrayLike) -> dict[str, Any]:
    """The calibration set itself, so that what is stored does not depend on how thresholds are found."""
    m = len(examples.scores)
    return {
        "scores": examples.scores,
        "alpha": convert.floats(alpha, "alpha"),
        "features": covariates.matrix(features, m, examples.where),
        "where": arguments.where(np.ones(m, bool) if examples.where is None else examples.where, (m,)),
    }


@pytree_dataclass
@dataclass(frozen=True)
class Clustered:
    """A threshold for each class, shared by similar classes, from `clustered_thresholds` (Ding et al. 2023).

    Use it when the classes are too many and too rare for `ByClass`. For independent, identically distributed
    examples, coverage is at least `1 - alpha` within each cluster. A class too rare to be clustered has no
    guarantee. It needs a key. The state holds `"thresholds"` and `"clusters"`, one of each for each class.

    Paper: <https://arxiv.org/abs/2306.09335>

    Attributes:
        num_clusters: The most clusters to form.
        clustering_share: The share of the examples that is spent on clustering. The default is that of
            `clustered_thresholds`.
    """

    num_clusters: int = field(metadata=STATIC)
    _: KW_ONLY
    clustering_share: float | Array | None = None

    _traits = Traits(selects=True, scores_entry="thresholds")

    def fit(self, examples: Examples, alpha: ArrayLike, *, key: Array) -> dict[str, Array]:
        unneeded(examples.features)
        labels, num_labels = class_labels(examples, self)
        thresholds, clusters = clustered_thresholds(
            key,
            examples.scores,
            labels,
            alpha,
            num_labels=num_labels,
            num_clusters=self.num_clusters,
            clustering_share=self.clustering_share,
            where=examples.where,
        )
        return {"thresholds": thresholds, "clusters": clusters}

    def thresholds(self, state: dict[str, Array], features: Array | None) -> Array:
        return state["thresholds"][..., None, :]
