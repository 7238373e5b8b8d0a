"""How a calibration is made: a scorer joined with a rule, and the steps that take both."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import jax
from jax import Array

from jaxconf import scores
from jaxconf._calibration.keys import FITTING, THRESHOLDING, key_argument, requires, takes_key
from jaxconf._calibration.partition import Arrays, Partitioned, is_array, is_pytree, partition
from jaxconf._calibration.regions import RegionScorer, makes_regions
from jaxconf._calibration.scorer import (
    AnyPrediction,
    InputSignature,
    OutputArrays,
    Scorer,
    SetForm,
    Thresholds,
)
from jaxconf._calibration.sets import EntryScorer, SetScorer
from jaxconf._inputs import convert
from jaxconf._inputs.classes import Classes, read_classes
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.regression import Interval
from jaxconf.rules import Examples, LabelShift, MissRate, Plain, Rule
from jaxconf.rules._protocol import traits_of, with_single_labels

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    PredictionT = TypeVar("PredictionT", covariant=True, default=Array)
else:  # before Python 3.13, a type variable has no default
    from typing import TypeVar

    PredictionT = TypeVar("PredictionT", covariant=True)

RuleState = Any  # the pytree of arrays that a rule's `fit` returns

_PLAIN = partition(Plain())


class ClassScore(Protocol):
    """A function from a classifier's outputs to `(..., K)` scores, with any options bound."""

    def __call__(self, outputs: Any, /, *args: Any, **kwargs: Any) -> Any: ...


class IntervalScore(Protocol[PredictionT]):
    def interval(self, outputs: Any, q: Any, /) -> PredictionT: ...


class RegionScore(Protocol[PredictionT]):
    def region(self, outputs: Any, q: Any, /) -> PredictionT: ...


ScoreFor = ClassScore | RegionScore[PredictionT] | IntervalScore[PredictionT] | None
AnyScore = ScoreFor[Array | Interval | Any]


@pytree_dataclass
@dataclass(frozen=True)
class Recipe:
    """All of a `Calibration` but what was fitted. Equal recipes share compiled programs.

    Attributes:
        scorer: The score, and what it predicts.
        rule: The rule.
        randomized: Whether the calibration was given a key.
        classes: The names of the labels, if the user gave them.
        seen: What the calibration data were like; None before there were any.
    """

    scorer: Scorer
    rule: Partitioned
    randomized: bool = field(metadata=STATIC)
    classes: Classes | None = field(default=None, metadata=STATIC)
    seen: InputSignature | None = field(default=None, metadata=STATIC)

    def fit(self, examples: Examples, alpha: Array, key: Array | None) -> RuleState:
        """The rule's state."""
        rule = self.scorer.wrap(self.rule.combined(), self.signature)
        return rule.fit(with_single_labels(examples), alpha, **key_argument(rule.fit, key, FITTING))

    def predict(
        self,
        state: RuleState,
        alpha_shape: tuple[int, ...],
        outputs: OutputArrays,
        features: Array | None,
        key: Array | None,
    ) -> AnyPrediction:
        """The sets or regions of test examples, for a caller that has just fitted `state` itself."""
        q = self.thresholds(state, alpha_shape, self.signature.example_shape(outputs), features, key)
        return self.scorer.predict(outputs, q, key, self.signature, SetForm())

    def thresholds(
        self,
        state: RuleState,
        alpha_shape: tuple[int, ...],
        example_shape: tuple[int, ...],
        features: Array | None,
        key: Array | None,
    ) -> Thresholds:
        """Thresholds that broadcast to alpha's axes, then the examples', then one of labels or outputs."""
        rule = self.scorer.wrap(self.rule.combined(), self.signature)
        q = rule.thresholds(state, features, **key_argument(rule.thresholds, key, THRESHOLDING))
        if self.signature.tails is None:
            return self._on_example_axes(q, alpha_shape, example_shape)
        return tuple(self._on_example_axes(tail, alpha_shape, example_shape) for tail in q)

    def _on_example_axes(
        self, q: Array, alpha_shape: tuple[int, ...], example_shape: tuple[int, ...]
    ) -> Array:
        """A rule sees the test examples along one axis. This gives its thresholds the examples' own axes."""
        q = convert.floats(q, "thresholds")
        n = math.prod(example_shape)
        width = self.scorer.num_thresholds(self.signature)
        is_right = q.ndim >= 2 and q.shape[:-2] == alpha_shape
        if not (is_right and q.shape[-2] in (1, n) and q.shape[-1] in (1, width)):
            raise ValueError(
                f"{self.rule.cls.__name__}.thresholds must have shape {(*alpha_shape, n, width)}: alpha's "
                f"axes, then examples and labels, where 1 stands for all. Got shape {q.shape}."
            )
        if q.shape[-2] != n:
            example_shape = (1,) * len(example_shape)
        return q.reshape(*alpha_shape, *example_shape, q.shape[-1])

    @property
    def signature(self) -> InputSignature:
        """`seen`, once there is one."""
        assert self.seen is not None
        return self.seen

    @property
    def score_is_random(self) -> bool:
        function, _ = self.scorer.score.function_and_keywords()
        return self.randomized and takes_key(function)

    @property
    def is_negated(self) -> bool:
        """Whether scores and thresholds are kept as `-p`, and shown as `1 - p`."""
        return isinstance(self.scorer, SetScorer) and self.scorer.negates

    def map_scores(self, function: Callable[[Any], Any], state: RuleState) -> RuleState:
        """The state of a rule that selects scores, with `function` applied to those."""
        entry = traits_of(self.rule.cls).scores_entry
        if entry is None:
            return function(state)
        return state | {entry: function(state[entry])}

    def having_scored(self, signature: InputSignature, examples: Examples) -> "Recipe":
        """The recipe once it has seen these examples too."""
        signature = signature.with_scores(examples)
        self.check_classes(signature.num_labels or signature.num_columns)
        if self.seen is not None:
            signature = self.seen.joined(signature, "the first batch")
        return replace(self, seen=signature)

    def check_classes(self, num_labels: int | None) -> None:
        if self.classes is not None and num_labels not in (None, len(self.classes)):
            raise ValueError(
                f"classes has {len(self.classes):,} names, but there are {num_labels:,} labels. List every "
                "class of the model, in the order of its outputs, as model.classes_ does."
            )

    def with_arrays(self, score_arrays: Arrays, rule_arrays: Arrays) -> "Recipe":
        score = self.scorer.score.with_arrays(score_arrays)
        return replace(self, scorer=self.scorer.with_score(score), rule=self.rule.with_arrays(rule_arrays))

    @functools.cached_property
    def without_arrays(self) -> "Recipe":
        """The static part. Every call of a jitted function asks for it."""
        return self.with_arrays({}, {})


def make_recipe(score: object, rule: Rule | None, randomized: bool, classes: object = None) -> Recipe:
    """Check that a score and a rule can work together, and pick the scorer."""
    if rule is None:
        rule = Plain()
    _check_score(score)
    _check_rule(rule)

    partitioned = partition(score)
    if makes_regions(score):
        if isinstance(rule, MissRate):
            raise ValueError(
                "rules.MissRate is for labels. For several real outputs, use regression.PerOutput."
            )
        if classes is not None:
            raise ValueError("classes names a classifier's labels; leave it out for a regression score.")
        scorer = RegionScorer(partitioned)
    else:
        negates = partitioned.body is scores.lac and traits_of(type(rule)).selects
        scorer_class = EntryScorer if isinstance(rule, MissRate) else SetScorer
        scorer = scorer_class(partitioned, negates=negates)
    recipe = Recipe(
        scorer=scorer,
        rule=_PLAIN if type(rule) is Plain else partition(rule),
        randomized=randomized,
        classes=None if classes is None else read_classes(classes),
    )

    if recipe.classes is not None and isinstance(rule, LabelShift):
        rule._check_classes(recipe.classes)
    if randomized and not (recipe.score_is_random or takes_key(rule.fit) or takes_key(rule.thresholds)):
        raise TypeError(f"score {score!r} takes no key, nor does the rule; leave key out, or use scores.aps.")
    if not randomized and (requires(rule.fit, "key") or requires(rule.thresholds, "key")):
        raise ValueError(f"{type(rule).__name__} is random; pass key=, or randomized=True to a Method.")
    return recipe


def _check_score(score: object) -> None:
    is_score = score is None or callable(score) or makes_regions(score)
    if isinstance(score, type) or not is_score:
        raise TypeError(
            f"score must be a function such as scores.aps, or an object such as regression.Residual(), "
            f"with the parentheses, got {score!r}."
        )
    if makes_regions(score):
        _check_arrays_are_leaves(score, "score")


def _check_rule(rule: object) -> None:
    is_rule = hasattr(rule, "fit") and hasattr(rule, "thresholds")
    if isinstance(rule, type) or not is_rule:
        raise TypeError(
            f"rule must be an object such as rules.ByClass(), with the parentheses, got {rule!r}."
        )
    _check_arrays_are_leaves(rule, "rule")


def _check_arrays_are_leaves(part: object, name: str) -> None:
    attributes = jax.tree.leaves(getattr(part, "__dict__", {}))
    if not is_pytree(part) and any(map(is_array, attributes)):
        raise TypeError(
            f"{name} holds arrays but is not a pytree, so a checkpoint would lose them; decorate "
            f"{type(part).__name__} with jax.tree_util.register_dataclass."
        )
