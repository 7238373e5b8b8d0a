"""The rules that each hand their examples to one threshold function."""

import copy
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._core.pvalues import pvalues
from jaxconf._core.thresholds import group_thresholds, pac_threshold, quantile_threshold
from jaxconf._inputs import arguments, convert, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._methods.grouped_pvalues import pvalues_by_group
from jaxconf._methods.weighted import checked_weights, weighted_threshold
from jaxconf.rules._protocol import Examples, Rule, Traits, class_labels, needed, unneeded, with_single_labels


@pytree_dataclass
@dataclass(frozen=True)
class Plain:
    """One `quantile_threshold` for every example and label, which is what `rule=None` means.

    For exchangeable examples, coverage is at least `1 - alpha`.

    >>> print(jc.calibrate([[0.75, 0.25]] * 3, [0, 0, 1], 0.5, rule=jc.rules.Plain()).threshold)
    0.25
    """

    _traits = Traits(
        ignores_padding=True, reads_labels=False, gives_pvalues=True, selects=True, quantile_within="all"
    )

    def fit(self, examples: Examples, alpha: ArrayLike) -> Array:
        unneeded(examples.features)
        return quantile_threshold(examples.scores, alpha, where=examples.where, method="select")

    def thresholds(self, state: Array, features: Array | None) -> Array:
        return state.reshape(*state.shape, 1, 1)

    def _pvalues(self, examples: Examples, test_scores: Array, test_features: Array | None) -> Array:
        return pvalues(examples.scores, test_scores, where=examples.where)


@pytree_dataclass
@dataclass(frozen=True)
class ByClass:
    """A threshold for each class, from `group_thresholds` (Vovk 2012).

    Coverage is at least `1 - alpha` within every class whose examples are exchangeable. A class with fewer
    than `1 / alpha - 1` of them is in every set.

    Paper: <https://arxiv.org/abs/1209.2673>

    >>> print(jc.calibrate([[0.75, 0.25]] * 3, [0, 0, 0], 0.25, rule=jc.rules.ByClass()).threshold)
    [0.25  inf]
    """

    _traits = Traits(ignores_padding=True, gives_pvalues=True, selects=True, quantile_within="class")

    def fit(self, examples: Examples, alpha: ArrayLike) -> Array:
        unneeded(examples.features)
        labels, num_labels = class_labels(examples, self)
        return group_thresholds(examples.scores, labels, alpha, num_groups=num_labels, where=examples.where)

    def thresholds(self, state: Array, features: Array | None) -> Array:
        return state.reshape(*state.shape[:-1], 1, state.shape[-1])

    def _pvalues(self, examples: Examples, test_scores: Array, test_features: Array | None) -> Array:
        labels, num_labels = class_labels(with_single_labels(examples), self)
        test_labels = np.arange(num_labels, dtype=np.int32).reshape(*[1] * (test_scores.ndim - 1), -1)
        return pvalues_by_group(examples.scores, labels, examples.where, test_scores, test_labels, num_labels)


@pytree_dataclass
@dataclass(frozen=True)
class ByGroup:
    """A threshold for each group, from `group_thresholds` (Vovk, Gammerman and Shafer 2005).

    `features` are group numbers. Coverage is at least `1 - alpha` within every group whose examples are
    exchangeable, if the groups were fixed without them.

    Attributes:
        num_groups: The groups are numbered 0..num_groups-1.

    >>> rule, score = jc.rules.ByGroup(2), jc.regression.Residual()
    >>> calibration = jc.calibrate([0.0, 0.0], [1.0, 5.0], 0.5, score=score, rule=rule, features=[0, 1])
    >>> lower, upper = calibration.predict([10.0], features=[1])
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    5.0 15.0
    """

    num_groups: int = field(metadata=STATIC)

    _traits = Traits(ignores_padding=True, gives_pvalues=True, selects=True)

    def fit(self, examples: Examples, alpha: ArrayLike) -> Array:
        groups = needed(examples.features, self, "a group number")
        return group_thresholds(
            examples.scores, groups, alpha, num_groups=self.num_groups, where=examples.where
        )

    def thresholds(self, state: Array, features: Array | None) -> Array:
        return _of_groups(state, self._read_groups(features))

    def _pvalues(self, examples: Examples, test_scores: Array, test_features: Array | None) -> Array:
        test_groups = self._read_groups(test_features).reshape(*test_scores.shape[:-1], 1)
        groups = self._read_groups(examples.features, examples.where)
        return pvalues_by_group(
            examples.scores, groups, examples.where, test_scores, test_groups, self.num_groups
        )

    def _read_groups(self, features: Array | None, where: values.Where = values.NOT_OFFERED) -> Array:
        groups = needed(features, self, "a group number")
        return arguments.groups(groups, groups.shape[:1], self.num_groups, where, "features")


@jax.jit
@on_whole_arrays
def _of_groups(thresholds: Array, groups: Array) -> Array:
    own = jnp.take(thresholds, groups, axis=-1, mode="clip")
    return jnp.where(jnp.broadcast_to(groups < 0, own.shape), jnp.nan, own)[..., None]


@pytree_dataclass
@dataclass(frozen=True)
class PAC:
    """One threshold, from `pac_threshold` (Vovk 2012).

    For independent, identically distributed examples, it covers at least `1 - alpha` for all but a fraction
    `delta` of calibration sets. The tails of a two-tailed score get half of `delta` each.

    Paper: <https://arxiv.org/abs/1209.2673>

    Attributes:
        delta: The probability, in (0, 1), of drawing a calibration set that falls short.
    """

    delta: float | Array

    _traits = Traits(ignores_padding=True, selects=True)

    def fit(self, examples: Examples, alpha: ArrayLike) -> Array:
        unneeded(examples.features)
        return pac_threshold(examples.scores, alpha, delta=self.delta, where=examples.where)

    def thresholds(self, state: Array, features: Array | None) -> Array:
        return Plain().thresholds(state, features)


def for_one_tail(rule: Rule, num_tails: int) -> Rule:
    """The rule that each tail needs so that, together, they keep `rule`'s promise."""
    if not isinstance(rule, PAC):
        return rule
    delta = values.ERROR_RATE.require(convert.array(rule.delta, "delta"), "delta", 1.0)
    one_tail = copy.copy(rule)  # of the user's subclass, if it is one
    object.__setattr__(one_tail, "delta", delta / num_tails)
    return one_tail


@pytree_dataclass
@dataclass(frozen=True)
class Weighted:
    """A threshold for each test example, from `weighted_threshold` (Tibshirani et al. 2019).

    `features` are weights, on one scale at both stages. Under covariate shift, coverage is at least
    `1 - alpha` if they are the true ratio of test to calibration density. The state holds every score.

    Paper: <https://arxiv.org/abs/1904.06019>
    """

    _traits = Traits(selects=True, scores_entry="scores")

    def fit(self, examples: Examples, alpha: ArrayLike) -> dict[str, Array]:
        weights = convert.floats(
            shapes.vector(needed(examples.features, self, "a weight"), "features"), "features"
        )
        checked_weights(weights, 0.0, examples.scores, examples.where)
        where = convert.mask(
            np.ones(weights.shape, bool) if examples.where is None else examples.where, "where"
        )
        return {
            "scores": examples.scores,
            "weights": weights,
            "where": where,
            "alpha": convert.floats(alpha, "alpha"),
        }

    def thresholds(self, state: dict[str, Array], features: Array | None) -> Array:
        return weighted_threshold(test_weights=needed(features, self, "a weight")[:, None], **state)
