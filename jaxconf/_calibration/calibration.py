"""From a model's outputs to prediction sets or intervals in two calls."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf import scores
from jaxconf._calibration import stored
from jaxconf._calibration.keys import takes_key
from jaxconf._calibration.partition import is_array
from jaxconf._calibration.reading import padded, read_calibration_data, read_test_data
from jaxconf._calibration.recipe import PredictionT, Recipe, RuleState, ScoreFor, make_recipe
from jaxconf._calibration.scorer import AnyPrediction, SetForm
from jaxconf._calibration.sets import TopLabels
from jaxconf._core.rank import read_alpha
from jaxconf._inputs import convert
from jaxconf._inputs.convert import ArrayLike
from jaxconf.rules import Plain, Rule

ModelOutputs = ArrayLike | tuple[ArrayLike, ...] | Mapping[str, ArrayLike]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calibration(Generic[PredictionT]):
    """A fitted rule together with its score, as returned by `calibrate`.

    It is a pytree, so it passes through `jit` and `vmap` and into checkpoints, with the arrays of its score
    and rule. It can be pickled if they can. It owns copies of both, so changing yours changes nothing in it.

    Attributes:
        threshold: What the rule fitted: `alpha.shape` thresholds, with an axis of classes or groups if each
            has its own, or the state of a rule that computes one for each test example. `PerOutput` adds a
            last axis of outputs, and a two-tailed score has a pair.
        alpha: The miscoverage levels.
    """

    threshold: Any
    alpha: Array
    _recipe: Recipe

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
    ) -> TopLabels:
        """The sets of `predict` as short lists of labels, for when K is large.

        Args:
            outputs: As for `predict`.
            max_size: How many labels to list for each example; static under `jit`.
            features: As for `predict`.
            key: As for `predict`.

        >>> calibration = jc.calibrate([[0.25, 0.5, 0.25]], [0], 0.5)
        >>> print(*calibration.predict_labels([0.125, 0.25, 0.625], max_size=3))
        [ 2  1 -1] 2
        """
        form = SetForm(max_size=convert.integer(max_size, "max_size", 1))
        return self._predict(outputs, features, key, form)

    def _predict(
        self, outputs: ModelOutputs, features: ArrayLike | None, key: Array | None, form: SetForm
    ) -> AnyPrediction:
        key = matching_key(self._recipe, key, "Calibration", "predict")
        arrays, feature_rows = read_test_data(self._recipe, outputs, features, "calibration")
        require_x64_for(self.threshold, "Calibration")
        return self._recipe.predict(self.threshold, jnp.shape(self.alpha), arrays, feature_rows, key, form)

    @staticmethod
    def from_format_1(stored_tree: Mapping[str, Any], *, like: "Calibration") -> "Calibration":
        """Upgrade a `Calibration` from a format 1 checkpoint.

        It puts back the arrays of a score object, which that format left out. For `aps` and `raps` on more
        than 384 labels it raises the threshold by a bound on how their rounding differs, so that no label
        leaves a set.

        Args:
            stored_tree: The dictionary that Orbax gives for it when restoring without a template.
            like: A calibration made on no examples with the same options, and with a score that holds the
                arrays that it held then.
        """
        return Calibration(*stored.from_format_1_checkpoint(stored_tree, like._recipe))

    def __repr__(self) -> str:
        recipe = self._recipe
        words = [stored.spell(recipe.scorer.score, False)] + ["randomized"] * recipe.randomized
        words += [] if recipe.rule.cls is Plain else [stored.spell(recipe.rule, False)]
        fitted = f", threshold={self.threshold!s}" if is_array(self.threshold) else ""
        return f"Calibration({' '.join(words)}, alpha={self.alpha!s}{fitted})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Recipe]:
        children, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.DictKey, stored.leaf_names(static)), children, strict=True)), static

    def tree_flatten(self) -> tuple[tuple[Any, ...], Recipe]:
        recipe = self._recipe
        children = self.threshold, self.alpha, recipe.scorer.score.arrays, recipe.rule.arrays
        return children[: 3 + stored.has_rule_arrays(recipe)], recipe.without_arrays

    @classmethod
    def tree_unflatten(cls, recipe: Recipe, children: Any) -> "Calibration[PredictionT]":
        threshold, alpha, score_arrays, *rule_arrays = children
        return cls(threshold, alpha, recipe.with_arrays(score_arrays, rule_arrays[0] if rule_arrays else {}))

    def __getstate__(self) -> dict[str, Any]:
        return stored.to_pickle(self._recipe, threshold=self.threshold, alpha=self.alpha)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = stored.upgraded(state)
        vars(self).update(threshold=state["threshold"], alpha=state["alpha"], _recipe=stored.recipe_of(state))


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
        key: Randomizes the score and the rule, if they take a key. `predict` then needs one too, which may
            be the same.
        where: Mask of the examples that count, in their shape. The others may hold anything. `Joint` and
            `PerOutput` also take an `(m, d)` mask of the targets that were observed.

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
    recipe = make_recipe(score, rule, randomized=key is not None)
    data, signature = read_calibration_data(recipe, outputs, labels, features, where)
    examples = recipe.scorer.true_scores(padded(recipe, data, signature, key), key)
    recipe = dataclasses.replace(recipe, seen=signature.with_scores(examples))
    state = recipe.fit(examples, levels, key)
    return on_device(state, levels, recipe)


def on_device(state: RuleState, alpha: Array, recipe: Recipe) -> Calibration[Any]:
    """A `Calibration` whose arrays are JAX's, so that no call has to move them again."""
    state, alpha = jax.tree.map(lambda x: x if isinstance(x, Array) else jax.device_put(x), (state, alpha))
    return Calibration(state, alpha, recipe)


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
