"""A method as the user states it, and how it becomes something that measures splits."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxconf import scores
from jaxconf._calibration.calibration import ModelOutputs
from jaxconf._calibration.partition import NO_SCORE
from jaxconf._calibration.reading import read_calibration_data
from jaxconf._calibration.recipe import AnyScore, Recipe, make_recipe
from jaxconf._calibration.regions import counted_rows
from jaxconf._calibration.scorer import Labelled, Scorer, Truth
from jaxconf._calibration.sets import EntryScorer, SetScorer
from jaxconf._core.thresholds import within
from jaxconf._inputs import convert, shapes
from jaxconf._inputs.arguments import BINARY_REMEDY
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._study.pool import Alphas, Pool
from jaxconf._study.sorted_pool import SortedPool, check_size, sort_pool
from jaxconf._study.splitwise import CACHED, Splitwise
from jaxconf.rules import ByClass, Conditional, Examples, Localized, MissRate, Plain, Rule

FEW_LABELS = 16  # up to here, code that goes label by label vectorises across the examples

Scores = tuple[Any, Any]  # what a prediction is made from, and the true scores


@dataclass(frozen=True, eq=False, repr=False)
class Method:
    """One entry of `compare`: what `calibrate` would be given, for all n rows of the pool.

    It has the guarantee of its rule, if the model and the score were fixed without the pool.

    Attributes:
        outputs: The model's outputs: `(n, K)` for a classifier, or what a regression score takes.
        score: As for `calibrate`. None says that the outputs are scores already.
        rule: As for `calibrate`.
        features: What the rule looks at, for each row.
        randomized: Give the score and the rule a new key in every split. A rule that needs one needs this.
    """

    outputs: ModelOutputs
    _: KW_ONLY
    score: AnyScore = scores.lac
    rule: Rule | None = None
    features: ArrayLike | None = None
    randomized: bool = False


def draw_alike(a: object, b: object) -> bool:
    """Whether two methods get the same scores in each split, being one score of the very same outputs."""
    if not (isinstance(a, Method) and isinstance(b, Method) and a.randomized and b.randomized):
        return a is b
    same_kind = isinstance(a.rule, MissRate) == isinstance(b.rule, MissRate)
    return a.outputs is b.outputs and a.score is b.score and same_kind


def engine(method: Method, pool: Pool) -> SortedPool | Splitwise:
    """Validate a method, and prepare all that is the same in every split."""
    recipe = make_recipe(method.score, method.rule, bool(method.randomized))
    if isinstance(recipe.scorer, SetScorer):
        _check_rows(shapes.of(method.outputs, "outputs"), recipe.scorer, pool.n)
    data, signature = read_calibration_data(recipe, method.outputs, pool.labels, method.features, pool.where)
    recipe = replace(recipe, seen=replace(signature, columns=None, output_columns=None))
    data = data._replace(features=pool.without_garbage(data.features))
    if isinstance(recipe.scorer, SetScorer):
        return _classifier(recipe, recipe.scorer, data, pool)
    return _splitwise(recipe, data, pool)


def _classifier(recipe: Recipe, scorer: SetScorer, data: Labelled, pool: Pool) -> SortedPool | Splitwise:
    """The scores take the outputs' place, so methods that differ only in them share programs."""
    if recipe.score_is_random:  # the score checks the outputs as it is traced, and nothing is compiled
        given = _on_host(data)
        form = jax.eval_shape(lambda key: scorer.labelled_scores(given, key), pool.key)
        matrix: Any = np.zeros(form.shape, form.dtype)
    else:
        matrix = scorer.labelled_scores(data, None)
    check_size((len(matrix), matrix.size // len(matrix)), "score(outputs)")
    of_scores = scorer.with_score(NO_SCORE)
    truth = of_scores.read_truth(matrix, pool.labels, pool.where)
    is_fixed = not recipe.score_is_random
    if is_fixed and recipe.rule.cls in (Plain, ByClass) and _asks_little(pool, truth, data.features):
        options = {"by_class": recipe.rule.cls is ByClass, "counts_empty": True}
        return sort_pool(matrix, truth.values, pool.alpha, pool.groups, pool.num_groups, **options)
    draw = None if is_fixed else Partial(_drawn_scores, scorer, data.outputs, truth)
    return _splitwise(replace(recipe, scorer=of_scores), Labelled(matrix, truth, data.features), pool, draw)


def _splitwise(recipe: Recipe, examples: Labelled, pool: Pool, draw: Partial | None = None) -> Splitwise:
    batch = recipe.scorer.true_scores(examples, None)
    recipe, form = replace(recipe, seen=recipe.signature.with_scores(batch)), None
    found = _found(
        _by_label(recipe.scorer, batch.num_labels), examples.outputs, batch._replace(features=None)
    )
    shared = batch._replace(scores=None), examples.features, pool.alphas
    if jax.tree.leaves((examples.features, recipe.rule)) or len(shapes.of(pool.labels, "labels")) > 1:
        # Later all is traced. Tracing the rule once while its input is concrete lets it refuse that.
        everyone: Any = np.ones(pool.n, bool)
        once = Partial(_one_split, recipe, *_on_host(shared), calibrates=everyone)
        form = jax.eval_shape(lambda *args: once(*args), found, pool.key)[0]

    predict = Partial(_one_split, recipe, *shared)
    if recipe.rule.cls in (Conditional, Localized):  # so slow that no split must run in vain
        budget = 1
    else:  # drawn scores are in memory already, and slicing them costs as much as a quick rule does
        budget = 32 * CACHED if draw and recipe.rule.cls in (Plain, ByClass) else CACHED
    return Splitwise.of(
        predict,
        pool.scorecard(recipe.scorer, examples.truth, counted_rows(batch.where), form),
        scores=None if draw else found,
        draw=draw,
        like=examples.outputs,
        built_in=recipe.rule.built_in and (draw.args[0] if draw else recipe.scorer).score.built_in,
        budget=budget,
    )


def _on_host(tree: Any) -> Any:
    """Inside a trace, only what NumPy computes stays concrete."""
    is_here = all(
        getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(tree) if not convert.traced(x)
    )
    return jax.device_get(tree) if is_here and not convert.traced(tree) else tree


def _one_split(
    recipe: Recipe,
    batch: Examples,
    features: Array | None,
    alphas: Alphas,
    found: Scores,
    key: Array,
    calibrates: Array,
) -> tuple[Any, Array | None]:
    """`calibrate` on the masked rows and `predict` for all. With few labels, also which rows are covered."""
    (outputs, true_scores), alpha, draws = found, alphas.read(), key if recipe.randomized else None
    where = calibrates if batch.where is None else batch.where & append_axes(calibrates, batch.where.ndim - 1)
    state = recipe.fit(batch._replace(scores=true_scores, where=where), alpha.value, draws)
    if not _by_label(recipe.scorer, batch.num_labels):
        return recipe.predict(state, alpha.value.shape, outputs, features, draws), None
    q = jnp.asarray(recipe.thresholds(state, alpha.value.shape, calibrates.shape, features, draws))
    # The outcomes take these columns apart again, so the compiler never builds the sets.
    sets = jnp.stack([within(row, q[..., min(k, q.shape[-1] - 1)]) for k, row in enumerate(outputs)], axis=-1)
    own = q[..., 0]
    for k in range(1, q.shape[-1]):  # this vectorises, and a gather does not
        own = jnp.where(jnp.asarray(batch.labels)[None] == k, q[..., k], own)
    return sets, within(true_scores, own)


def _drawn_scores(scorer: SetScorer, outputs: Array, truth: Truth, key: Array) -> Scores:
    matrix = scorer.labelled_scores(Labelled(outputs, truth, None), key)
    batch = scorer.with_score(NO_SCORE).true_scores(Labelled(matrix, truth, None), None)
    return _found(_by_label(scorer, batch.num_labels), matrix, batch)


def _by_label(scorer: Scorer, num_labels: int | None) -> bool:
    """Whether the scores are kept as `(K, n)`, which vectorises when the labels are few."""
    return type(scorer) is SetScorer and num_labels is not None and num_labels <= FEW_LABELS


@jax.jit(static_argnums=0)
@on_whole_arrays
def _found(by_label: bool, outputs: Any, batch: Examples) -> Scores:
    def all_or_nothing(x: Array) -> Array:
        """One traced NaN spoils every split, and not only those that calibrate on it."""
        bad = jnp.isnan(x) & (True if batch.where is None else batch.where)
        return jnp.where(int_sum(bad, tuple(range(bad.ndim))) > 0, jnp.nan, x)

    return outputs.T if by_label else outputs, jax.tree.map(all_or_nothing, batch.scores)


def _asks_little(pool: Pool, truth: Truth, features: Array | None) -> bool:
    """Whether a `SortedPool`, which builds no sets, can answer."""
    return (
        truth.values.ndim == 1
        and not pool.metrics
        and all(x is None for x in (pool.where, pool.weights, features))
    )


def _check_rows(shape: tuple[int, ...], scorer: SetScorer, n: int) -> None:
    if shape[:1] == (n,) and (len(shape) == 2 or (isinstance(scorer, EntryScorer) and len(shape) > 2)):
        return
    remedy = "Every method needs a row for each label."
    if len(shape) > 2:
        remedy = "For the tokens of texts or the pixels of images, pass rule=rules.MissRate()."
    elif len(shape) < 2 or shape[1] == n:
        remedy = f"{BINARY_REMEDY}; for regression, pass score=regression.Residual() or CQR()."
    raise ValueError(f"outputs must have shape ({n}, K), got shape {shape}. {remedy}")
