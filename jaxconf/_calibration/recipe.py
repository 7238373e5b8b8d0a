"""How a calibration is made: its score and rule, their kind of prediction, and what they were given."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import jax
from jax import Array

from jaxconf._calibration.entries import ENTRIES
from jaxconf._calibration.keys import requires, takes_key
from jaxconf._calibration.kind import Batch, Inputs, Kind
from jaxconf._calibration.label_sets import LABEL_SETS
from jaxconf._calibration.owned import Arrays, Owned, is_array, is_node
from jaxconf._calibration.regions import REGIONS, makes_regions
from jaxconf.regression import Interval
from jaxconf.rules import MissRate, Plain, Rule

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Prediction = TypeVar("Prediction", covariant=True, default=Array)
else:  # before Python 3.13, a type variable has no default
    from typing import TypeVar

    Prediction = TypeVar("Prediction", covariant=True)

_STATIC = {"static": True}
_PLAIN = Owned.of(Plain())


class ClassScore(Protocol):
    """A function from a classifier's outputs to `(..., K)` scores, with any options bound."""

    def __call__(self, outputs: Any, /, *args: Any, **kwargs: Any) -> Any: ...


class IntervalScore(Protocol[Prediction]):
    def interval(self, outputs: Any, q: Any, /) -> Prediction: ...


class RegionScore(Protocol[Prediction]):
    def region(self, outputs: Any, q: Any, /) -> Prediction: ...


Score = ClassScore | RegionScore[Prediction] | IntervalScore[Prediction] | None
AnyScore = Score[Array | Interval | Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recipe:
    """All of a `Calibration` but what was fitted. Equal recipes share one compilation."""

    score: Owned
    rule: Owned
    kind: Kind
    randomized: bool = field(metadata=_STATIC)
    inputs: Inputs | None = field(default=None, metadata=_STATIC)  # until examples have been seen

    @classmethod
    def of(cls, score: object, rule: Rule | None, randomized: bool) -> "Recipe":
        """Private copies of a score and a rule that can work together."""
        rule, regions = Plain() if rule is None else rule, makes_regions(score)
        _check_score(score, regions)
        _check_rule(rule, regions)
        kind = REGIONS if regions else ENTRIES if isinstance(rule, MissRate) else LABEL_SETS
        recipe = cls(Owned.of(score), _PLAIN if type(rule) is Plain else Owned.of(rule), kind, randomized)
        if randomized and not (recipe.score_draws or takes_key(rule.fit) or takes_key(rule.thresholds)):
            raise TypeError(
                f"score {score!r} takes no key, nor does the rule; leave key out, or use scores.aps."
            )
        if not randomized and (requires(rule.fit, "key") or requires(rule.thresholds, "key")):
            raise ValueError(f"{type(rule).__name__} is random; pass key=, or randomized=True to a Method.")
        return recipe

    @property
    def score_draws(self) -> bool:
        return self.randomized and takes_key(self.score.unbound()[0])

    @property
    def seen(self) -> Inputs:
        assert self.inputs is not None
        return self.inputs

    def having_seen(self, inputs: Inputs, batch: Batch | None = None) -> "Recipe":
        """The numbers of labels and of tails show only in a scored `batch`."""
        if batch is not None:
            tails = len(batch.scores) if isinstance(batch.scores, tuple) else None
            inputs = inputs._replace(num_labels=batch.num_labels, tails=tails)
        return Recipe(self.score, self.rule, self.kind, self.randomized, inputs)

    def holding(self, score_arrays: Arrays, rule_arrays: Arrays) -> "Recipe":
        score, rule = self.score.holding(score_arrays), self.rule.holding(rule_arrays)
        return Recipe(score, rule, self.kind, self.randomized, self.inputs)


def _check_score(score: object, regions: bool) -> None:
    if isinstance(score, type) or not (score is None or callable(score) or regions):
        raise TypeError(
            f"score must be a function such as scores.aps, or an object such as regression.Residual(), "
            f"with the parentheses, got {score!r}."
        )
    if regions:
        _check_visible(score, "score")


def _check_rule(rule: object, regions: bool) -> None:
    if isinstance(rule, type) or not (hasattr(rule, "fit") and hasattr(rule, "thresholds")):
        raise TypeError(
            f"rule must be an object such as rules.ByClass(), with the parentheses, got {rule!r}."
        )
    if regions and isinstance(rule, MissRate):
        raise ValueError("rules.MissRate is for labels. For several real outputs, use regression.PerOutput.")
    _check_visible(rule, "rule")


def _check_visible(part: object, name: str) -> None:
    if not is_node(part) and any(map(is_array, jax.tree.leaves(getattr(part, "__dict__", {})))):
        raise TypeError(
            f"{name} holds arrays but is not a pytree, so a checkpoint would lose them; decorate "
            f"{type(part).__name__} with jax.tree_util.register_dataclass."
        )
