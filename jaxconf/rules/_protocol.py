"""What a rule is, and the checks that rules share."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import jax
from jax import Array

from jaxconf._inputs import values
from jaxconf._inputs.convert import ArrayLike


class Examples(NamedTuple):
    """The m calibration examples, as a rule sees them. Read the fields by name: more may be added.

    Attributes:
        scores: `(m,)` scores of the true labels or targets.
        labels: `(m,)` class labels. None for a regression score, or if multi-hot labels give an example
            several; under `jit` that example has -1.
        features: `(m, ...)`, as passed to `calibrate`; None if there are none.
        where: `(m,)` mask of the examples that count, or None for all. A rule must honour it: `compare` and
            `Calibrator` leave examples out this way.
        num_labels: K; None for a regression score.
    """

    scores: Array
    labels: Array | None
    features: Array | None
    where: Array | None
    num_labels: int | None


def _flatten_examples(examples: Examples) -> tuple[list[tuple[object, Array | None]], int | None]:
    """The number of labels fixes shapes, so it stays a Python number under `jit`."""
    names = "scores", "labels", "features", "where"
    return [(jax.tree_util.GetAttrKey(name), getattr(examples, name)) for name in names], examples.num_labels


jax.tree_util.register_pytree_with_keys(
    Examples, _flatten_examples, lambda num_labels, arrays: Examples._make((*arrays, num_labels))
)


class Rule(Protocol):
    """Two pure methods, on an object that is a pytree if it holds arrays.

    A method that declares a keyword parameter `key` gets one of its own when `calibrate` is given a key.
    """

    def fit(self, examples: Examples, alpha: ArrayLike, *args: Any, **kwargs: Any) -> Any:
        """The state, a pytree of arrays, from the calibration examples. `alpha` may have any shape."""
        ...

    def thresholds(self, state: Any, features: Array | None, *args: Any, **kwargs: Any) -> Array:
        """Thresholds of shape `alpha.shape + (n, K)` for n test examples with `(n, ...)` features.

        Either of the last two axes has length 1 if all examples, or all labels, share a threshold.
        """
        ...


@dataclass(frozen=True)
class Traits:
    """What a built-in rule says of itself in its `_traits`, so that its callers can take a shorter way.

    Every rule works with the defaults.

    Attributes:
        ignores_padding: Masked rows at the end leave no trace in its state, and change none of its draws.
        reads_labels: It may look at the examples' labels.
        gives_pvalues: It has a method `_pvalues(examples, test_scores, test_features)`.
        selects: Each threshold is a calibration score or infinite, so shifting all scores shifts it alike.
            Such a rule gets and stores `-p` for `scores.lac`, so a released rule cannot gain or lose this
            without a migration.
        scores_entry: If it `selects` and its state is a dictionary, the entry with scores or thresholds.
        quantile_within: Its thresholds are the conformal quantile of all the scores, or of each class's.
        is_slow: It solves a problem for each test example, so none should run in vain.
    """

    ignores_padding: bool = False
    reads_labels: bool = True
    gives_pvalues: bool = False
    selects: bool = False
    scores_entry: str | None = None
    quantile_within: Literal["all", "class"] | None = None
    is_slow: bool = False


_DEFAULT_TRAITS = Traits()


def traits_of(rule_class: type) -> Traits:
    """A subclass inherits none, since it may override anything."""
    return vars(rule_class).get("_traits", _DEFAULT_TRAITS)


def with_single_labels(examples: Examples) -> Examples:
    """The examples as they are, or without their labels if one can be seen to have several."""
    if examples.labels is None:
        return examples
    if values.everywhere(_is_one_label, examples.labels, where=examples.where) is False:
        return examples._replace(labels=None)
    return examples


def _is_one_label(labels: Array) -> Array:
    return labels >= 0


def needed(features: Array | None, rule: object, what: str) -> Array:
    """The features of a rule that cannot do without them."""
    if features is None:
        raise ValueError(f"rules.{type(rule).__name__} needs features=, {what} for each example.")
    return features


def unneeded(features: object) -> None:
    if features is not None:
        raise ValueError(
            "features were given, but this rule does not look at them; leave them out, or pass a rule that "
            "does, such as rules.ByGroup."
        )


def class_labels(examples: Examples, rule: object) -> tuple[Array, int]:
    """The labels and their number, for a rule that works on classes."""
    if examples.labels is None and examples.num_labels is not None:
        raise ValueError(
            f"rules.{type(rule).__name__} looks at the class, so each example needs exactly one true label. "
            "For several, leave the rule out or use rules.MissRate()."
        )
    if examples.labels is None or examples.num_labels is None:
        raise ValueError(
            f"rules.{type(rule).__name__} needs class labels, and a regression score has none. For coverage "
            "within groups, use rules.ByGroup with the group numbers as features."
        )
    return examples.labels, examples.num_labels
