"""From a model's outputs to prediction sets or intervals in two calls."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf import scores
from jaxconf._calibration import spelling, stored, unsaturated
from jaxconf._calibration.checks import UNKNOWN_COUNT, Checks, was_fitted_soundly
from jaxconf._calibration.host import on_device, on_host_if_concrete
from jaxconf._calibration.keys import takes_key
from jaxconf._calibration.partition import is_array
from jaxconf._calibration.reading import read_calibration_data, read_test_data, score_with_padding
from jaxconf._calibration.recipe import PredictionT, Recipe, RuleState, ScoreFor, make_recipe
from jaxconf._calibration.scorer import AnyPrediction, SetForm, Thresholds
from jaxconf._calibration.sets import TopLabels
from jaxconf._calibration.validity import Validity, nan_unless
from jaxconf._core.rank import read_alpha
from jaxconf._inputs import convert, values
from jaxconf._inputs.classes import Classes
from jaxconf._inputs.convert import ArrayLike
from jaxconf.rules import Examples, Plain, Rule

ModelOutputs = ArrayLike | tuple[ArrayLike, ...] | Mapping[str, ArrayLike]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration(Generic[PredictionT]):
    """A fitted rule together with its score, as returned by `calibrate`.

    It is a pytree, so it passes through `jit` and `vmap`, with copies of the arrays in its score and rule.
    `jaxconf.save` stores it. However it has travelled, it checks that its score is the one that it was made
    with: a mismatch is an error, or under `jit` gives full sets.

    Attributes:
        alpha: The miscoverage levels.
    """

    _state: RuleState
    alpha: Array
    _recipe: Recipe
    _checks: Checks

    @property
    def threshold(self) -> Any:
        """What the rule fitted.

        That is `alpha.shape` thresholds, with an axis of classes or groups if each has its own; or the state
        of a rule that computes one for each test example. `PerOutput` adds a last axis of outputs, and a
        two-tailed score has a pair. For `scores.lac` it is `1 - p` as rounded, while `predict` compares the
        probabilities themselves.
        """
        has_values = all(is_array(x) or np.isscalar(x) for x in jax.tree.leaves(self._state))
        if self._recipe.is_negated and has_values:
            return self._recipe.map_scores(unsaturated.to_lac, self._state)
        return self._state

    @property
    def classes(self) -> Classes | None:
        """The names of the labels, as given to `calibrate`."""
        return self._recipe.classes

    @property
    def num_calibration(self) -> Array | None:
        """How many examples counted in calibration. None if it was stored by a version that did not say."""
        count = self._checks.num_examples
        if values.everywhere(_is_unknown, count):
            return None
        return count

    @property
    def score(self) -> Any:
        """The score, with its options."""
        return self._recipe.scorer.score.combined()

    @property
    def rule(self) -> Rule:
        """The rule."""
        return self._recipe.rule.combined()

    def predict(
        self,
        outputs: ModelOutputs,
        *,
        features: ArrayLike | None = None,
        key: Array | None = None,
        nonempty: bool = False,
    ) -> PredictionT:
        """The prediction sets or regions of new examples, with the guarantee stated at `calibrate`.

        Args:
            outputs: Outputs of the same model, in the same form and dtype as in calibration. The examples
                may lie on any axes.
            features: What the rule looks at, for these examples.
            key: Required if `calibrate` had a key, and refused if not. Use a fresh one for each batch.
            nonempty: Put the best-scoring label into each empty set, which can only raise coverage.

        Returns:
            Booleans of shape `alpha.shape + (..., K)`; or for a regression score an `Interval` or another
            region, with alpha's axes and then the targets'.
        """
        return self._predict(outputs, features, key, SetForm(nonempty=bool(nonempty)))

    def predict_labels(
        self,
        outputs: ArrayLike,
        *,
        max_size: int,
        features: ArrayLike | None = None,
        key: Array | None = None,
        nonempty: bool = False,
    ) -> TopLabels:
        """The sets of `predict` as short lists of labels, for when K is large.

        Args:
            outputs: As for `predict`.
            max_size: How many labels to list for each example; static under `jit`.
            features: As for `predict`.
            key: As for `predict`.
            nonempty: As for `predict`.

        >>> calibration = jc.calibrate([[0.25, 0.5, 0.25]], [0], 0.5)
        >>> print(*calibration.predict_labels([0.125, 0.25, 0.625], max_size=3))
        [ 2  1 -1] 2
        """
        form = SetForm(bool(nonempty), convert.integer(max_size, "max_size", 1))
        return self._predict(outputs, features, key, form)

    def _predict(
        self, outputs: ModelOutputs, features: ArrayLike | None, key: Array | None, form: SetForm
    ) -> AnyPrediction:
        recipe = self._recipe
        key = matching_key(recipe, key, "Calibration", "predict")
        arrays, feature_rows = read_test_data(recipe, outputs, features, "calibration")
        is_valid = self._verify() & self._checks.verify_outputs(recipe, arrays)

        state = self._state
        if recipe.rule.built_in and is_array(state):
            state = on_host_if_concrete(state)  # reshaping a few thresholds there compiles nothing
        example_shape = recipe.signature.example_shape(arrays)
        q = recipe.thresholds(state, jnp.shape(self.alpha), example_shape, feature_rows, key)
        _refuse_nan(q, recipe)
        return recipe.scorer.predict(arrays, nan_unless(is_valid, q), key, recipe.signature, form)

    def _verify(self) -> Validity:
        """Raise unless the thresholds fit the score and the rule. If traced, return whether they do."""
        require_x64_for(self._state, "Calibration")
        return self._checks.verify(self._recipe, "Calibration") & self._checks.verify_sound("Calibration")

    def __repr__(self) -> str:
        recipe = self._recipe
        words = [spelling.of_part(recipe.scorer.score)]
        if recipe.randomized:
            words.append("randomized")
        if recipe.rule.cls is not Plain:
            words.append(spelling.of_part(recipe.rule))
        fields = [" ".join(words), f"alpha={self.alpha!s}"]
        if is_array(self._state):
            fields.append(f"threshold={self.threshold!s}")
        return f"Calibration({', '.join(fields)})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Recipe]:
        recipe = self._recipe
        children = self._state, self.alpha, recipe.scorer.score.arrays, recipe.rule.arrays, self._checks
        return children, recipe.without_arrays

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Recipe]:
        children, recipe = self.tree_flatten()
        names = spelling.threshold_name(recipe), "alpha", "score_arrays", "rule_arrays", "checks"
        return list(zip(map(jax.tree_util.DictKey, names), children, strict=True)), recipe

    @classmethod
    def tree_unflatten(cls, recipe: Recipe, children: Any) -> "Calibration[PredictionT]":
        state, alpha, score_arrays, rule_arrays, checks = children
        return cls(state, alpha, recipe.with_arrays(score_arrays, rule_arrays), checks)

    def __getstate__(self) -> stored.State:
        self._checks.verify_sound("Calibration")
        fitted = jax.device_get({"threshold": self._state, "alpha": self.alpha})
        return stored.common_state(self._recipe, self._checks) | fitted

    def __setstate__(self, state: stored.State) -> None:
        state = stored.upgraded(state)
        self.__init__(state["threshold"], state["alpha"], stored.recipe_of(state), stored.checks_of(state))


def _refuse_nan(q: Thresholds, recipe: Recipe) -> None:
    """A NaN threshold gives full sets, which pass for perfect coverage."""
    if any(values.everywhere(values.NUMBER.holds, tail) is False for tail in jax.tree.leaves(q)):
        raise ValueError(
            f"{recipe.rule.cls.__name__}.thresholds gave NaN. If this Calibration was made under jit, make "
            "it again outside jit to see which input was bad. A rule that has no bound should give +inf."
        )


def _is_unknown(count: Array) -> Array:
    return count == UNKNOWN_COUNT


def calibrate(
    outputs: ModelOutputs,
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    score: ScoreFor[PredictionT] = scores.lac,
    rule: Rule | None = None,
    features: ArrayLike | None = None,
    key: Array | None = None,
    where: ArrayLike | None = None,
    classes: ArrayLike | None = None,
) -> Calibration[PredictionT]:
    """Calibrate a classifier or a regressor on held-out examples (Vovk, Gammerman and Shafer 2005).

    If the calibration and test examples are exchangeable, and the model and score were fixed without them,
    what `Calibration.predict` gives holds the truth with probability at least `1 - alpha`. A rule states its
    own guarantee. The tokens of one text, or the pixels of one image, are not exchangeable examples: give
    those to `rules.MissRate`.

    Args:
        outputs: The model's outputs. For a classifier `(..., K)`, where the examples may lie on several axes;
            for a regression score, whatever it takes, such as `pred` or a tuple `(lower, upper)`.
        labels: Each example's class in 0..K-1, or its real target. Or `(m, K)` zeros and ones that mark all
            its true labels, which a set then holds at once; an example with none is left out.
        alpha: Miscoverage levels in (0, 1).
        score: A function from `jaxconf.scores`, a score from `jaxconf.regression`, or your own function or
            module from outputs to `(..., K)` scores. Bind options with `functools.partial`. None says that
            the outputs are scores already.
        rule: A rule from `jaxconf.rules`, or your own. By default there is one threshold.
        features: What the rule looks at, for each example: group numbers, weights or covariates.
        key: Randomizes the score and the rule, if they take a key. `predict` then needs one too: this
            one or any other for the first batch, and a fresh one for each further batch.
        where: Mask of the examples that count, in their shape. The others may hold anything. `Joint` and
            `PerOutput` also take an `(m, d)` mask of the targets that were observed.
        classes: The names of the K labels in the order of the outputs, such as `model.classes_`. Then
            `labels` may be those names. Beside text classes, integer labels are still positions.

    >>> probs = jnp.array([[0.75, 0.25], [0.5, 0.5], [0.125, 0.875]])
    >>> calibration = jc.calibrate(probs, [0, 1, 1], 0.25)
    >>> calibration
    Calibration(lac, alpha=0.25, threshold=0.5)
    >>> print(calibration.predict([[0.9, 0.1], [0.5, 0.5]]))
    [[ True False]
     [ True  True]]
    """
    levels = read_alpha(alpha).value
    key = convert.optional_key(key)
    recipe = make_recipe(score, rule, randomized=key is not None, classes=classes)
    data, signature = read_calibration_data(recipe, outputs, labels, features, where)
    examples = score_with_padding(recipe, data, signature, key)
    recipe = recipe.having_scored(signature, examples)
    return fit(recipe, examples, levels, key, Checks.of(recipe, data, examples))


def fit(
    recipe: Recipe, examples: Examples, alpha: Array, key: Array | None, checks: Checks
) -> Calibration[Any]:
    """Fit the rule to scored examples."""
    state = recipe.fit(examples, alpha, key)
    checks = checks.and_valid(was_fitted_soundly(recipe, examples, state))
    state, alpha, checks = on_device((state, alpha, checks))
    return Calibration(state, alpha, recipe, checks)


def matching_key(recipe: Recipe, key: Array | None, owner: str, method: str) -> Array | None:
    """Test examples need a key if and only if the calibration examples had one."""
    if key is not None and not recipe.randomized:
        raise ValueError(f"This {owner} was made without a key, and {method} must match: leave key out.")
    if key is None and recipe.randomized:
        draws_at_test_time = recipe.score_is_random or takes_key(recipe.rule.combined().thresholds)
        if draws_at_test_time:
            raise ValueError(f"This {owner} was made with a key, and {method} must match: pass key=.")
    return convert.optional_key(key)


def require_x64_for(stored_arrays: Any, owner: str) -> None:
    for x in filter(is_array, jax.tree.leaves(stored_arrays)):
        if x.dtype == "float64" and convert.float_dtype(x) != x.dtype:
            raise TypeError(f"This {owner} holds float64, which JAX would round; set JAX_ENABLE_X64=1.")
