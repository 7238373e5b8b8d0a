"""The engine for any method. In each split it predicts for every row, and adds up the test rows' outcomes.

A split is a mask over the whole pool, so one program serves every calibration size.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._calibration.keys import OWN_METHOD
from jaxconf._calibration.partition import NO_SCORE
from jaxconf._calibration.recipe import Recipe
from jaxconf._calibration.regions import as_region
from jaxconf._calibration.scorer import (
    AnyPrediction,
    Labelled,
    OutputArrays,
    Scorer,
    SetForm,
    Thresholds,
    Truth,
)
from jaxconf._calibration.sets import SetScorer
from jaxconf._calibration.validity import nan_unless, require
from jaxconf._core.thresholds import within
from jaxconf._inputs import convert
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.blocks import block_size, int_sum, map_blocks
from jaxconf._kernels.checks import retrace_with_checks
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._study.pool import Alphas
from jaxconf._study.scorecard import Scorecard, Totals
from jaxconf._study.study import FEW_LABELS, Block, Masks, splits_per_block
from jaxconf.metrics._outcomes import Outcomes
from jaxconf.rules import Examples
from jaxconf.rules._protocol import Traits

T = TypeVar("T")

_CACHED_ENTRIES = 2**18  # in the predictions of the splits that run side by side on a CPU


class SplitScores(NamedTuple):
    """What a rule's predictions in one split are made from.

    Attributes:
        outputs: A regression model's outputs; or a classifier's scores, as `(K, n)` if it `goes_by_column`.
        true_scores: Those of the rows' labels or targets.
    """

    outputs: OutputArrays
    true_scores: Thresholds


def goes_by_column(scorer: Scorer, truth: Truth, examples: Examples) -> bool:
    """Whether sets are built one label at a time. For few labels that takes half the time."""
    has_single_labels = type(scorer) is SetScorer and truth.values.ndim == 1
    return has_single_labels and examples.num_labels is not None and examples.num_labels <= FEW_LABELS


@jax.jit(static_argnums=2)
@on_whole_arrays
def split_scores(outputs: OutputArrays, examples: Examples, by_column: bool) -> SplitScores:
    def all_or_nothing(scores: Array) -> Array:
        """One traced NaN spoils every split, and not only those that calibrate on it."""
        is_bad = jnp.isnan(scores)
        if examples.where is not None:
            is_bad &= examples.where
        num_bad = int_sum(is_bad, tuple(range(is_bad.ndim)))
        return jnp.where(num_bad > 0, jnp.nan, scores)

    if by_column:
        outputs = outputs.T
    return SplitScores(outputs, jax.tree.map(all_or_nothing, examples.scores))


@pytree_dataclass
@dataclass(frozen=True)
class RandomScores:
    """A classifier's scores, which each split draws afresh.

    Attributes:
        scorer: It holds the random score.
        outputs: The classifier's.
        truth: The pool's labels.
        source: Methods with one score of the same outputs have the same number here.
    """

    scorer: SetScorer
    outputs: Array
    truth: Truth
    source: int = field(metadata=STATIC)


@on_whole_arrays
def _draw_scores(scorer: SetScorer, data: Labelled, keys: Array) -> SplitScores:
    def of_one_split(key: Array) -> SplitScores:
        matrix = scorer.labelled_scores(data, key)
        examples = scorer.with_score(NO_SCORE).true_scores(data._replace(outputs=matrix), None)
        return split_scores(matrix, examples, goes_by_column(scorer, data.truth, examples))

    # Only U depends on the key, so ranks and masses are computed once for all these splits.
    return jax.vmap(of_one_split)(keys)


class Predictor(Protocol):
    """A method in one split. It is a pytree."""

    @property
    def built_in(self) -> bool:
        """Whether all the code that it runs is the library's."""
        ...

    def predict(
        self, scores: SplitScores | None, key: Array, calibrates: Array
    ) -> tuple[AnyPrediction, Outcomes | None]:
        """Predictions for all rows, with a first axis of alphas; and their outcomes, if it has those."""
        ...


@pytree_dataclass
@dataclass(frozen=True)
class RulePredictor:
    """The `Predictor` of a `Method`. It does what `calibrate` with a mask and then `predict` do.

    Attributes:
        recipe: The scorer and the rule.
        examples: The whole pool as the rule sees it, without the scores.
        features: Those that the user gave.
        alphas: The miscoverage levels.
        by_column: From `goes_by_column`.
        honours_mask: Whether the rule does, if the answer was traced and so could not raise.
    """

    recipe: Recipe
    examples: Examples
    features: Array | None
    alphas: Alphas
    by_column: bool = field(metadata=STATIC)
    honours_mask: Array | None = None

    @property
    def built_in(self) -> bool:
        return self.recipe.rule.built_in and self.recipe.scorer.score.built_in

    def predict(
        self, scores: SplitScores | None, key: Array, calibrates: Array
    ) -> tuple[AnyPrediction, Outcomes | None]:
        assert scores is not None
        key_or_none = key if self.recipe.randomized else None
        q = self._thresholds(self._examples_of_split(scores, calibrates), scores, key_or_none)
        if self.honours_mask is not None:
            q = nan_unless(self.honours_mask, q)
        if self.by_column:
            return _sets_by_column(scores, jnp.asarray(self.examples.labels), jnp.asarray(q))
        signature = self.recipe.signature
        return self.recipe.scorer.predict(scores.outputs, q, key_or_none, signature, SetForm()), None

    def unless_it_ignores_mask(self, scores: SplitScores, key: Array, n: int) -> "RulePredictor":
        """Refuse a rule that reads what `examples.where` leaves out, which includes the test rows."""
        honours_mask = require(
            self._honours_mask(scores, key if self.recipe.randomized else None, n),
            f"{self.recipe.rule.cls.__name__} reads examples that examples.where leaves out, and here those "
            "are the test rows. Apply that mask in fit, as in quantile_threshold(..., where=examples.where).",
        )
        if isinstance(honours_mask, bool):
            return self
        return replace(self, honours_mask=honours_mask)

    @on_whole_arrays
    def _honours_mask(self, scores: SplitScores, key: Array | None, n: int) -> Array:
        """Whether a split has the same thresholds with low scores in its masked rows as with high ones."""

        def thresholds(use_high: Array, calibrates: Array) -> Thresholds:
            examples = _with_masked_rows_changed(self._examples_of_split(scores, calibrates), use_high)
            return self._thresholds(examples, scores, key)

        # The mask is mapped too, so that it is traced as in a real split.
        every_other_row = jnp.tile(jnp.arange(n) % 2 == 0, (2, 1))
        q = jax.vmap(thresholds)(jnp.arange(2) == 1, every_other_row)
        agree = jnp.bool_(True)
        for with_low, with_high in jax.tree.leaves(q):  # one pair for each tail
            agree &= jnp.isclose(with_low, with_high, rtol=1e-4, atol=1e-6, equal_nan=True).all()
        return agree

    def _examples_of_split(self, scores: SplitScores, calibrates: Array) -> Examples:
        """The whole pool, with a mask that keeps the calibration rows."""
        where = calibrates
        if self.examples.where is not None:
            where = self.examples.where & append_axes(calibrates, self.examples.where.ndim - 1)
        return self.examples._replace(scores=scores.true_scores, where=where)

    def _thresholds(self, examples: Examples, scores: SplitScores, key: Array | None) -> Thresholds:
        """Those of every row, from the rule fitted on these examples."""
        alpha = self.alphas.for_rule()
        if self.by_column:
            example_shape = scores.outputs.shape[1:]
        else:
            example_shape = self.recipe.signature.example_shape(scores.outputs)
        state = self.recipe.fit(examples, alpha, key)
        return self.recipe.thresholds(state, alpha.shape, example_shape, self.features, key)


def _with_masked_rows_changed(examples: Examples, use_high: Array) -> Examples:
    """The masked rows get a low score and the first label, or a high score and the last label."""
    is_kept = cast(Array, examples.where)

    def changed(scores: Array) -> Array:
        finite = jnp.where(jnp.isfinite(scores), scores, 0)
        low = finite.min() - abs(finite.min()) / 2  # of the same sign, on which a rule may rely
        high = finite.max() + abs(finite.max()) + 1
        return jnp.where(is_kept, scores, jnp.where(use_high, high, low))

    examples = examples._replace(scores=jax.tree.map(changed, examples.scores))
    if examples.labels is None or examples.num_labels is None:
        return examples
    other_label = jnp.where(use_high, examples.num_labels - 1, 0)
    return examples._replace(labels=jnp.where(is_kept, examples.labels, other_label))


def _sets_by_column(scores: SplitScores, labels: Array, q: Array) -> tuple[Array, Outcomes]:
    """Sets and their outcomes. Unless a metric looks at the sets, the compiler never builds them."""
    num_thresholds = q.shape[-1]  # one for each label, or one for all
    columns = []
    for label, column in enumerate(scores.outputs):
        columns.append(within(column, q[..., label if num_thresholds > 1 else 0]))
    size = functools.reduce(operator.add, [column.astype(jnp.int32) for column in columns])

    q_of_true_label = q[..., 0]
    for label in range(1, num_thresholds):  # this vectorises, and a gather does not
        q_of_true_label = jnp.where(labels[None] == label, q[..., label], q_of_true_label)
    covered = within(cast(Array, scores.true_scores), q_of_true_label)
    return jnp.stack(columns, axis=-1), Outcomes(covered, size, empty=size == 0)


@pytree_dataclass
@dataclass(frozen=True)
class OwnPredictor:
    """The `Predictor` of a function `(key, calibrates, alpha)` of the user's own.

    Attributes:
        function: That function.
        alphas: The miscoverage levels.
        counted: `(n,)` mask of the rows that have a truth, or None for all.
        bad_labels: `(n,)` mask of the class numbers that are masked, or traced and out of range; or None.
        gives_regions: False if it gives sets.
    """

    function: Callable[..., AnyPrediction] = field(metadata=STATIC)
    alphas: Alphas
    counted: Array | None
    bad_labels: Array | None
    gives_regions: bool = field(metadata=STATIC)

    built_in = False

    def predict(
        self, scores: SplitScores | None, key: Array, calibrates: Array
    ) -> tuple[AnyPrediction, None]:
        own_key = jax.random.fold_in(key, OWN_METHOD)
        if self.counted is not None:
            calibrates = calibrates & self.counted

        def at_alpha(alpha: Array | float) -> AnyPrediction:
            prediction = self.function(own_key, calibrates, alpha)
            if self.gives_regions:
                return as_region(prediction)
            return prediction | self._has_bad_label()  # which makes the sets full

        if self.alphas.unrounded is None:
            return jax.vmap(at_alpha)(self.alphas.exact.value), None
        each_alpha = [at_alpha(alpha) for alpha in self.alphas.unrounded]
        return jax.tree.map(lambda *each: jnp.stack(each), *each_alpha), None

    def _has_bad_label(self) -> Array | bool:
        if self.bad_labels is None:
            return False
        if self.counted is None:
            return self.bad_labels.any()
        return (self.bad_labels & self.counted).any()


@pytree_dataclass
@dataclass(frozen=True)
class _Job:
    """All that measuring a block takes, but for its masks and random scores. Equal jobs share a program.

    Attributes:
        predictor: From a split to predictions.
        scorecard: From those to totals.
        fixed_scores: What the predictor takes, if that is the same in every split.
        splits_at_once: How many splits of a block run side by side.
    """

    predictor: Predictor
    scorecard: Scorecard
    fixed_scores: SplitScores | None
    splits_at_once: int = field(metadata=STATIC)


@on_whole_arrays
def _measure_block(job: _Job, drawn: SplitScores | None, masks: Masks) -> Totals:
    @jax.jit  # so that it is traced once, although `measure_if_wanted` also asks for its shapes
    @jax.vmap
    def measure(drawn: SplitScores | None, split: Masks) -> Totals:
        scores = job.fixed_scores if drawn is None else drawn
        predictions, outcomes = job.predictor.predict(scores, split.keys, split.calibrates)
        if outcomes is None:
            outcomes = job.scorecard.outcomes(predictions)
        return job.scorecard.totals(predictions, outcomes, split.tests, split.packed_tests)

    def measure_if_wanted(part: tuple[SplitScores | None, Masks]) -> Totals:
        # A block has a fixed length, and a method may be too slow to run for nothing.
        drawn, splits = part
        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(measure, drawn, splits))
        return lax.cond(splits.is_wanted[0], lambda: measure(drawn, splits), lambda: blank)

    return map_blocks(measure_if_wanted, (drawn, masks), job.splits_at_once)


# JAX keeps these programs and their static arguments for good, so they must run none of the user's code.
_measure_built_in = jax.jit(_measure_block)
_draw_built_in = jax.jit(_draw_scores)


class _Retraced(Generic[T]):
    """A function that runs the user's code. It is compiled at its first call, and lasts for one `compare`."""

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._program: Callable[..., T] | None = None

    def __call__(self, *args: object) -> T:
        if convert.traced(args):  # the program that is being traced will hold it
            return self._function(*args)
        if self._program is None:
            self._program = retrace_with_checks(self._function, *args)
        return self._program(*args)


@pytree_dataclass
@dataclass(frozen=True)
class GeneralEngine:
    """An `Engine`, made by `make_general_engine`.

    Attributes:
        job: What to measure.
        random: The scores, if each split draws its own.
        entries_per_row: How many numbers a block holds for each row of each split.
        splits_on_accelerator: It takes the place of the job's `splits_at_once` there.
        measure_block: `_measure_block`, compiled.
        draw_scores: `_draw_scores`, compiled.
    """

    job: _Job
    random: RandomScores | None
    entries_per_row: int = field(metadata=STATIC)
    splits_on_accelerator: int = field(metadata=STATIC)
    measure_block: Callable[..., Totals] = field(metadata=STATIC)
    draw_scores: Callable[..., SplitScores] = field(metadata=STATIC)

    @property
    def reports_volume(self) -> bool:
        return self.job.scorecard.reports_volume

    def block_size(self, num_splits: int, on_cpu: bool) -> int:
        scorecard = self.job.scorecard
        return splits_per_block(scorecard.n, scorecard.alphas.size, on_cpu, self.entries_per_row)

    def measure(self, block: Block) -> list[Totals]:
        drawn = self._drawn_scores(block)
        job = self.job if block.on_cpu else replace(self.job, splits_at_once=self.splits_on_accelerator)
        return [self.measure_block(job, drawn, masks) for masks in block.masks]

    def _drawn_scores(self, block: Block) -> SplitScores | None:
        if self.random is None:
            return None
        scorer = self.random.scorer
        data = Labelled(self.random.outputs, self.random.truth, None)
        keys = block.masks[0].keys  # they are the same at every calibration size
        # Scorers of two classes lay the same scores out in different ways.
        name = (self.random.source, type(scorer))
        return block.shared(name, lambda: self.draw_scores(scorer, data, keys))


def make_general_engine(
    predictor: Predictor,
    scorecard: Scorecard,
    scores: SplitScores | RandomScores | None,
    *,
    num_entries: int,
    traits: Traits,
) -> GeneralEngine:
    """`num_entries` is about the size of all rows' predictions at one alpha. `traits` are the rule's."""
    random = scores if isinstance(scores, RandomScores) else None
    fixed_scores = None if isinstance(scores, RandomScores) else scores

    budget = _CACHED_ENTRIES
    if random is not None and traits.quantile_within is not None:
        budget *= 32  # drawn scores are in memory already, and slicing them costs as much as so quick a rule
    limit = block_size(num_entries * scorecard.alphas.size, budget)
    splits_on_cpu = int(limit)
    splits_on_accelerator = limit.elsewhere
    if traits.is_slow:  # no split may run in vain
        splits_on_cpu = 1
        splits_on_accelerator = 1

    measure_block = _measure_built_in
    if scorecard.metrics or not predictor.built_in:
        measure_block = _Retraced(_measure_block)
        splits_on_accelerator = splits_on_cpu  # the memory that the user's code takes is not known
    draw_scores = _draw_built_in
    if random is not None and not random.scorer.score.built_in:
        draw_scores = _Retraced(_draw_scores)

    return GeneralEngine(
        job=_Job(predictor, scorecard, fixed_scores, splits_on_cpu),
        random=random,
        entries_per_row=1 if random is None else num_entries // scorecard.n,
        splits_on_accelerator=splits_on_accelerator,
        measure_block=measure_block,
        draw_scores=draw_scores,
    )
