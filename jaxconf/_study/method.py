"""A method of `compare` as the user states it, and the engine that measures it.

Here each method is checked, and all that is the same in every split is computed once.
"""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeVar, cast

import jax
import numpy as np
from jax import Array

from jaxconf import scores
from jaxconf._calibration.calibration import ModelOutputs
from jaxconf._calibration.partition import NO_SCORE
from jaxconf._calibration.reading import read_calibration_data
from jaxconf._calibration.recipe import AnyScore, Recipe, make_recipe
from jaxconf._calibration.regions import RegionScorer, counted_rows, makes_regions
from jaxconf._calibration.scorer import AnyPrediction, Labelled, Scorer, Truth
from jaxconf._calibration.sets import EntryScorer, SetScorer
from jaxconf._inputs import convert, labelled, shapes
from jaxconf._inputs.arguments import BINARY_REMEDY
from jaxconf._inputs.convert import ArrayLike
from jaxconf._study.general_engine import (
    OwnPredictor,
    RandomScores,
    RulePredictor,
    SplitScores,
    goes_by_column,
    make_general_engine,
    split_scores,
)
from jaxconf._study.pool import Pool
from jaxconf._study.scorecard import described
from jaxconf._study.sorted_engine import check_size, sort_pool
from jaxconf._study.study import Engine, blaming
from jaxconf.rules import Rule
from jaxconf.rules._protocol import Traits, traits_of

T = TypeVar("T")

OwnMethod = Callable[[Array, Array, Array], AnyPrediction]  # of a key, a mask of calibration rows and alpha


@dataclass(frozen=True, eq=False, repr=False)
class Method:
    """One entry of `compare`: what `calibrate` would be given, for all n rows of the pool.

    It has the guarantee of its rule, if the model and the score were fixed without the pool.

    Attributes:
        outputs: The model's outputs: `(n, K)` for a classifier, or what a regression score takes.
        score: As for `calibrate`. None says that the outputs are scores already.
        rule: As for `calibrate`. One of your own is refused if it ignores `examples.where`.
        features: What the rule looks at, for each row.
        randomized: Give the score and the rule a new key in every split. A rule that needs one needs this.
    """

    outputs: ModelOutputs
    _: KW_ONLY
    score: AnyScore = scores.lac
    rule: Rule | None = None
    features: ArrayLike | None = None
    randomized: bool = False


def check_row_order(methods: Mapping[str, Method | OwnMethod], **shared: object) -> None:
    """Refuse labelled input in different orders. Plain labels would not show that two methods disagree."""
    parts = {}
    for name, method in methods.items():
        if isinstance(method, Method):
            parts[f"the outputs of {name!r}"] = method.outputs
            parts[f"the features of {name!r}"] = method.features
    labelled.same_rows(**shared, **parts)

    # The labels number the columns of every classifier alike.
    classifiers = [
        (f"the outputs of {name!r}", labelled.column_names(method.outputs))
        for name, method in methods.items()
        if isinstance(method, Method) and not makes_regions(method.score)
    ]
    for (first_name, first), (name, columns) in itertools.combinations(classifiers, 2):
        labelled.same_places(first, columns, name, first_name)


def pick_engines(methods: dict[str, Method | OwnMethod], pool: Pool) -> dict[str, Engine]:
    """An engine for each method, under its name."""
    engines = {}
    for name, method in methods.items():
        with blaming(name):
            if isinstance(method, Method):
                engines[name] = _engine_of_method(method, pool, _first_with_same_scores(method, methods))
            else:
                engines[name] = _engine_of_function(method, pool)
    return engines


def _first_with_same_scores(method: Method, methods: dict[str, Method | OwnMethod]) -> int:
    """The place of the first method with this very score of these very outputs. It may be this method."""
    return next(
        place
        for place, other in enumerate(methods.values())
        if isinstance(other, Method) and other.outputs is method.outputs and other.score is method.score
    )


def _engine_of_method(method: Method, pool: Pool, source: int) -> Engine:
    """Methods with one `source` may share their random scores."""
    recipe = make_recipe(method.score, method.rule, bool(method.randomized))
    scorer = recipe.scorer
    if isinstance(scorer, SetScorer):
        _check_output_shape(shapes.of(method.outputs, "outputs"), scorer, pool.n)
    data, signature = read_calibration_data(recipe, method.outputs, pool.labels, method.features, pool.where)
    data = data._replace(features=pool.without_masked_rows(data.features))
    # Names of columns would only keep methods from sharing programs.
    recipe = replace(recipe, seen=replace(signature, columns=None, output_columns=None))
    if not isinstance(scorer, SetScorer):
        return _engine_of_rule(recipe, data, pool)

    # A classifier's scores take the place of its outputs, so that methods with any score share programs.
    is_random = recipe.score_is_random
    matrix = _blank_scores(scorer, data, pool.key) if is_random else scorer.labelled_scores(data, None)
    check_size((pool.n, matrix.size // pool.n), "score(outputs)")
    recipe = replace(recipe, scorer=type(scorer)(NO_SCORE))
    truth = recipe.scorer.read_truth(matrix, pool.labels, pool.where)
    scored = Labelled(matrix, truth, data.features)

    if is_random:
        return _engine_of_rule(recipe, scored, pool, RandomScores(scorer, data.outputs, truth, source))
    traits = traits_of(recipe.rule.cls)
    if not _can_use_sorted_engine(traits, scored, pool):
        return _engine_of_rule(recipe, scored, pool)
    return sort_pool(
        matrix,
        truth.values,
        pool.alpha.flattened(),
        groups=pool.groups,
        num_groups=pool.num_groups,
        by_class=traits.quantile_within == "class",
        reports="empty sets",
    )


def _check_output_shape(shape: tuple[int, ...], scorer: SetScorer, n: int) -> None:
    has_right_rank = len(shape) == 2 or (len(shape) > 2 and isinstance(scorer, EntryScorer))
    if has_right_rank and shape[:1] == (n,):
        return
    if len(shape) > 2:
        remedy = "For the tokens of texts or the pixels of images, pass rule=rules.MissRate()."
    elif len(shape) < 2 or shape[1] == n:
        remedy = f"{BINARY_REMEDY}; for regression, pass score=regression.Residual() or CQR()."
    else:
        remedy = "Every method needs a row for each label."
    raise ValueError(f"outputs must have shape ({n}, K), got shape {shape}. {remedy}")


def _blank_scores(scorer: SetScorer, data: Labelled, key: Array) -> Array:
    """Ones in the shape of a random score's results. Tracing it checks the outputs, and compiles nothing."""
    concrete = _on_host(data)
    form = jax.eval_shape(lambda key: scorer.labelled_scores(concrete, key), key)
    return cast(Array, np.ones(form.shape, form.dtype))


def _can_use_sorted_engine(traits: Traits, data: Labelled, pool: Pool) -> bool:
    """It knows one rule, counts every row alike, and builds no sets that a metric could look at."""
    has_single_labels = data.truth.values.ndim == 1
    rows_are_alike = pool.where is None and pool.weights is None and data.features is None
    return traits.quantile_within is not None and has_single_labels and rows_are_alike and not pool.metrics


def _engine_of_rule(recipe: Recipe, data: Labelled, pool: Pool, random: RandomScores | None = None) -> Engine:
    """The general engine for a score and a rule. With `random` scores, those in `data` only give shapes."""
    examples = recipe.scorer.true_scores(data, None)
    recipe = replace(recipe, seen=recipe.signature.with_scores(examples))
    by_column = goes_by_column(recipe.scorer, data.truth, examples)
    pool_scores = split_scores(data.outputs, examples._replace(features=None), by_column)
    predictor = RulePredictor(recipe, examples._replace(scores=None), data.features, pool.alphas, by_column)

    form = None
    rule_has_data = bool(jax.tree.leaves((data.features, recipe.rule)))
    if rule_has_data or len(shapes.of(pool.labels, "labels")) > 1:
        form = _trace_on_concrete_data(predictor, pool_scores, pool)

    if not recipe.rule.built_in:
        predictor = predictor.unless_it_ignores_mask(pool_scores, pool.key, pool.n)

    return make_general_engine(
        predictor,
        pool.scorecard(recipe.scorer, data.truth, counted_rows(examples.where), form),
        pool_scores if random is None else random,
        num_entries=_largest_size(data.outputs),
        traits=traits_of(recipe.rule.cls),
    )


def _trace_on_concrete_data(predictor: RulePredictor, pool_scores: SplitScores, pool: Pool) -> AnyPrediction:
    """The form of the predictions. The rule can refuse bad input here, since later all of that is traced."""
    examples, features, alphas = _on_host((predictor.examples, predictor.features, predictor.alphas))
    concrete = replace(predictor, examples=examples, features=features, alphas=alphas)
    everyone = cast(Array, np.ones(pool.n, bool))
    predictions, _ = jax.eval_shape(lambda x, key: concrete.predict(x, key, everyone), pool_scores, pool.key)
    return predictions


def _on_host(tree: T) -> T:
    """The arrays as NumPy's, if they can be read. Inside a trace, only what NumPy computes stays concrete."""
    if convert.traced(tree):
        return tree
    if not all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(tree)):
        return tree
    return jax.device_get(tree)


def _largest_size(tree: object) -> int:
    return max(x.size for x in jax.tree.leaves(tree))


def _engine_of_function(function: OwnMethod, pool: Pool) -> Engine:
    """The general engine for a whole method of the user's own."""
    if not callable(function):
        raise TypeError(
            f"expected a Method or a function (key, calibrates, alpha), got {type(function).__name__}. "
            "Wrap a model's outputs as Method(outputs)."
        )
    # JAX would remember the trace of the user's function itself, so it gets a new one.
    form = jax.eval_shape(lambda *args: function(*args), pool.key, np.ones(pool.n, bool), 0.5)

    label_shape = shapes.of(pool.labels, "labels")
    bad_labels = None
    if _is_sets(form, label_shape):
        scorer, truth, counted = _read_labels_of_sets(form, pool)
        if len(label_shape) == 1:
            bad_labels = truth.values < 0
    elif _is_regions(form, label_shape):
        scorer, truth, counted = _read_targets_of_regions(form, pool)
    else:
        raise ValueError(
            f"the function must return boolean sets of shape ({pool.n}, K), an Interval whose ends have "
            f"shape {label_shape}, or a region, for all the rows and one alpha. Got {described(form)}."
        )
    gives_regions = isinstance(scorer, RegionScorer)
    return make_general_engine(
        OwnPredictor(function, pool.alphas, counted, bad_labels, gives_regions),
        pool.scorecard(scorer, truth, counted, form),
        scores=None,
        num_entries=_largest_size(form),
        traits=Traits(),
    )


def _is_sets(form: AnyPrediction, label_shape: tuple[int, ...]) -> bool:
    if not isinstance(form, jax.ShapeDtypeStruct):
        return False
    return form.dtype == np.bool_ and form.ndim > 1 and label_shape in (form.shape, form.shape[:-1])


def _is_regions(form: AnyPrediction, target_shape: tuple[int, ...]) -> bool:
    is_pair_of_ends = [x.shape for x in jax.tree.leaves(form)] == [target_shape, target_shape]
    return is_pair_of_ends or hasattr(form, "contains")


def _read_labels_of_sets(form: jax.ShapeDtypeStruct, pool: Pool) -> tuple[Scorer, Truth, Array | None]:
    """The scorer that judges such sets, the labels as it reads them, and the rows that have any."""
    check_size((pool.n, form.size // pool.n), "the sets")
    scorer = EntryScorer(NO_SCORE)  # it reads labels and masks of any shape
    blank = cast(Array, np.zeros(form.shape, np.float32))
    truth = scorer.read_truth(blank, pool.labels, pool.where)
    if truth.values.ndim == 1:
        return scorer, truth, truth.where
    entries = scorer.true_scores(Labelled(blank, truth, None), None)
    return scorer, truth, counted_rows(entries.where)


def _read_targets_of_regions(form: AnyPrediction, pool: Pool) -> tuple[Scorer, Truth, Array | None]:
    """The scorer that judges such regions, the targets as it reads them, and the rows that have any."""
    scorer = RegionScorer(NO_SCORE)
    truth = scorer.read_truth(np.empty(pool.n), pool.labels, pool.where)
    masks_single_outputs = truth.where is not None and truth.where.ndim > 1
    if masks_single_outputs and hasattr(form, "contains"):
        sizes = jax.eval_shape(lambda region: region.size(), form)
        if sizes.ndim == 1:
            raise ValueError("these regions judge all the outputs together; pass where.all(axis=1).")
    return scorer, truth, counted_rows(truth.where)
