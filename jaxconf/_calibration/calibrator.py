"""Calibrating batch by batch."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf import scores
from jaxconf._calibration import spelling, stored
from jaxconf._calibration.calibration import (
    Calibration,
    ModelOutputs,
    fit,
    matching_key,
    require_x64_for,
)
from jaxconf._calibration.checks import Checks, unsound
from jaxconf._calibration.host import array_module, on_device, on_host_if_concrete
from jaxconf._calibration.keys import PREDICTING, SCORING
from jaxconf._calibration.partition import arrays_by_name
from jaxconf._calibration.reading import read_calibration_data, read_test_data
from jaxconf._calibration.recipe import PredictionT, Recipe, ScoreFor, make_recipe
from jaxconf._calibration.regions import counted_rows
from jaxconf._calibration.scorer import same_labels
from jaxconf._calibration.sets import SetScorer
from jaxconf._calibration.validity import Validity, nan_unless, require
from jaxconf._core.rank import read_alpha
from jaxconf._inputs import convert, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, widest
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.rules import Examples, Rule
from jaxconf.rules._protocol import traits_of

_MAX_CAPACITY = 2**30
_STORED_FIELDS = "scores", "labels", "features", "where"
_ROOM = values.Requirement(
    lambda count, capacity: count <= capacity,
    "not exceed its capacity of {:,}",
    "Make the Calibrator with a larger capacity. Under rules.MissRate, each token or true pixel counts.",
)
_NOT_ALIKE = (
    "The two Calibrators differ in their score, their rule, the arrays in those, their classes or the use "
    "of a key, so their scores are not comparable. Make both from the same score and rule."
)


@jax.tree_util.register_pytree_with_keys_class
class Calibrator(Generic[PredictionT]):
    """`calibrate` for a calibration set that comes in batches. It keeps one score for each example.

    With a rule it also keeps their labels and features. It is an immutable pytree, so it goes into and out
    of a jitted step. The first batch fixes its structure: update it once, if only with no examples, before
    carrying it through `scan` or using it as a checkpoint's template. A later batch in a wider dtype widens
    what it keeps, which `scan` refuses, so keep one dtype there.

    Args:
        capacity: The most examples that it can hold, up to 2**30; for `rules.MissRate`, the most entries.
            Those that `where` leaves out take no room.
        score: As for `calibrate`.
        rule: As for `calibrate`.
        key: As for `calibrate`. Every batch gets fresh draws from it.
        classes: As for `calibrate`.

    >>> calibrator = jc.Calibrator(capacity=100)
    >>> for probs, labels in [([[0.75, 0.25], [0.5, 0.5]], [0, 1]), ([[0.125, 0.875]], [1])]:
    ...     calibrator = calibrator.update(probs, labels)
    >>> calibrator.calibrate(0.25)
    Calibration(lac, alpha=0.25, threshold=0.5)
    """

    def __init__(
        self,
        capacity: int,
        *,
        score: ScoreFor[PredictionT] = scores.lac,
        rule: Rule | None = None,
        key: Array | None = None,
        classes: ArrayLike | None = None,
    ) -> None:
        self._buffer = Buffer.empty(capacity)
        self._keys = None if key is None else ShardKeys.of(convert.key(key))
        self._recipe = make_recipe(score, rule, randomized=key is not None, classes=classes)
        self._checks = on_device(Checks.of_no_examples(self._recipe))

    def update(
        self,
        outputs: ModelOutputs,
        labels: ArrayLike,
        *,
        features: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> "Calibrator[PredictionT]":
        """A `Calibrator` that holds this batch too. The arguments are those of `calibrate`.

        Going past the capacity is an error. Under `jit` it shows at `calibrate`: as that error, or if that
        is traced too as a NaN threshold.
        """
        is_valid = self._verify()
        data, signature = read_calibration_data(self._recipe, outputs, labels, features, where)
        examples = self._recipe.scorer.true_scores(data, self._key_of_next_batch())
        recipe = self._recipe.having_scored(signature, examples)

        rows = recipe.scorer.rows_to_keep(examples)
        if not traits_of(recipe.rule.cls).reads_labels:
            rows = rows._replace(labels=None)
        is_valid = is_valid & self._buffer.keeps_features_exact(rows)
        checks = self._checks.with_batch(recipe, data, examples).and_valid(is_valid)
        buffer = self._buffer.appended(rows)
        buffer.check_room()
        return self._assemble(buffer, self._keys, recipe, on_device(checks))

    def _key_of_next_batch(self) -> Array | None:
        if self._keys is None:
            return None
        return jax.random.fold_in(jax.random.fold_in(self._keys.own(), SCORING), self._buffer.batches)

    def merge(self, other: "Calibrator[PredictionT]") -> "Calibrator[PredictionT]":
        """A `Calibrator` with the examples and the capacity of both, as from two shards or hosts.

        They need equal scores and rules, arrays included, and different examples. If they are randomized,
        give each its own key, such as `jax.random.fold_in(key, shard)`. The result goes on with this one's.

        >>> left = jc.Calibrator(2).update([[0.75, 0.25], [0.5, 0.5]], [0, 1])
        >>> left.merge(jc.Calibrator(1).update([[0.125, 0.875]], [1])).calibrate(0.25)
        Calibration(lac, alpha=0.25, threshold=0.5)
        """
        if not isinstance(other, Calibrator):
            raise TypeError(f"other must be a Calibrator, got {type(other).__name__}.")
        recipe = self._recipe
        if recipe.seen is None:
            recipe = replace(recipe, seen=other._recipe.seen)
        elif other._recipe.seen is not None:
            recipe = replace(recipe, seen=recipe.seen.joined(other._recipe.seen, "the first Calibrator"))

        is_valid = self._verify() & other._verify() & _are_alike(self._recipe, other._recipe)
        if other._checks.probe is not None:  # the two scores may read different closures
            is_valid = is_valid & require(other._checks.probe.holds_for(self._recipe), _NOT_ALIKE)
        keys = None
        if self._keys is not None and other._keys is not None:
            is_valid = is_valid & self._keys.differ_from(other._keys)
            keys = self._keys.joined(other._keys)

        checks = self._checks.joined(other._checks, "the first Calibrator").and_valid(is_valid)
        return self._assemble(self._buffer.merged(other._buffer), keys, recipe, on_device(checks))

    def calibrate(self, alpha: ArrayLike) -> Calibration[PredictionT]:
        """The `Calibration` of all the examples so far, at miscoverage levels `alpha`."""
        examples = self._examples()
        if not self._recipe.rule.built_in:
            examples = self._buffer.safe_without_mask(examples)
        key = None if self._keys is None else self._keys.own()
        return fit(self._recipe, examples, read_alpha(alpha).value, key, self._checks)

    def pvalues(
        self, outputs: ArrayLike, *, features: ArrayLike | None = None, key: Array | None = None
    ) -> Array:
        """The `(..., K)` p-value of every label, for a classifier under `Plain`, `ByClass` or `ByGroup`.

        For exchangeable examples, the true label's is at most alpha with probability at most alpha, within
        each class or group if the rule has them. `pvalue_mask` of them gives the sets of `calibrate(alpha)`.

        Args:
            outputs: As for `Calibration.predict`.
            features: As for `Calibration.predict`.
            key: As for `Calibration.predict`. It randomizes the score.

        >>> calibrator = jc.Calibrator(3).update([[0.75, 0.25], [0.5, 0.5], [0.125, 0.875]], [0, 1, 1])
        >>> print(calibrator.pvalues([0.75, 0.25]))
        [0.75 0.25]
        """
        examples = self._examples()
        recipe = self._recipe
        if not (isinstance(recipe.scorer, SetScorer) and traits_of(recipe.rule.cls).gives_pvalues):
            raise ValueError(
                "pvalues is for a classifier under rules.Plain, ByClass or ByGroup. For other scores and "
                "rules, use jaxconf.pvalues or weighted_pvalues on the scores."
            )
        key = matching_key(recipe, key, "Calibrator", "pvalues")
        arrays, feature_rows = read_test_data(recipe, outputs, features, "the first batch")
        matrix = recipe.scorer.all_scores(arrays, key, PREDICTING)
        same_labels(examples.num_labels, matrix.shape[-1], "the first batch")
        matrix = nan_unless(self._checks.verify_outputs(recipe, arrays), matrix)
        return recipe.rule.combined()._pvalues(examples, matrix, feature_rows)

    def _examples(self) -> Examples:
        """All the examples so far. It raises for any fault that a traced batch has left behind."""
        if self._buffer.kept is None:
            raise ValueError(
                "This Calibrator has seen no batch; keep what update returns, as in c = c.update(...)."
            )
        is_valid = self._verify()
        self._buffer.check_room()
        is_valid = is_valid & self._checks.verify_sound("Calibrator")
        if self._buffer.has_nan():
            raise unsound("Calibrator")
        return self._buffer.examples(self._recipe.signature.num_labels, is_valid)

    def _verify(self) -> Validity:
        """Raise unless the scores so far are those of its score. If traced, return whether they are."""
        require_x64_for(self._buffer, "Calibrator")
        return self._checks.verify(self._recipe, "Calibrator")

    @classmethod
    def _assemble(cls, buffer: "Buffer", keys: "ShardKeys | None", recipe: Recipe, checks: Checks) -> Self:
        self = cls.__new__(cls)
        self._buffer = buffer
        self._keys = keys
        self._recipe = recipe
        self._checks = checks
        return self

    def __repr__(self) -> str:
        scorer = self._recipe.scorer
        score = spelling.of_part(scorer.score)
        return f"Calibrator({score}, {self._buffer.count} of {self._buffer.capacity} {scorer.unit})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int, Recipe]]:
        buffer = self._buffer
        recipe = self._recipe
        arrays = recipe.scorer.score.arrays, recipe.rule.arrays
        children = buffer.kept, buffer.count, buffer.batches, self._keys, *arrays, self._checks
        return children, (buffer.capacity, recipe.without_arrays)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[int, Recipe]]:
        children, static = self.tree_flatten()
        names = (
            spelling.examples_name(*static),
            "count",
            "batches",
            "keys",
            "score_arrays",
            "rule_arrays",
            "checks",
        )
        return list(zip(map(jax.tree_util.DictKey, names), children, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: tuple[int, Recipe], children: Any) -> Self:
        capacity, recipe = static
        kept, count, batches, keys, score_arrays, rule_arrays, checks = children
        buffer = Buffer(kept, count, batches, capacity)
        return cls._assemble(buffer, keys, recipe.with_arrays(score_arrays, rule_arrays), checks)

    def __getstate__(self) -> stored.State:
        buffer, keys = jax.device_get((self._buffer, self._keys))
        kept = None
        if buffer.kept is not None:
            kept = {name: getattr(buffer.kept, name) for name in _STORED_FIELDS}
        return stored.common_state(self._recipe, self._checks) | {
            "kept": kept,
            "count": buffer.count,
            "batches": buffer.batches,
            "capacity": buffer.capacity,
            "keys": None if keys is None else keys.words,
            "key_impl": None if keys is None else keys.impl,
        }

    def __setstate__(self, state: stored.State) -> None:
        state = stored.upgraded(state)
        kept = None if state["kept"] is None else Examples(**state["kept"], num_labels=None)
        self._buffer = Buffer(kept, state["count"], state["batches"], state["capacity"])
        self._keys = None if state["keys"] is None else ShardKeys(state["keys"], state["key_impl"])
        self._recipe = stored.recipe_of(state)
        self._checks = stored.checks_of(state)


def _are_alike(mine: Recipe, theirs: Recipe) -> Validity:
    """Raise unless the scores, rules and classes are equal. For traced arrays, return whether they are."""

    def in_words(recipe: Recipe) -> tuple[object, ...]:
        return spelling.of_score(recipe), spelling.of_rule(recipe), recipe.randomized, recipe.classes

    def arrays(recipe: Recipe) -> dict[str, Array]:
        """In JAX's dtypes, as they would be after passing through `jit`."""
        named = arrays_by_name({"score": recipe.scorer.score.arrays, "rule": recipe.rule.arrays})
        return {name: convert.floats(x, name) for name, x in named.items()}

    my_arrays = arrays(mine)
    their_arrays = arrays(theirs)
    require(in_words(mine) == in_words(theirs) and my_arrays.keys() == their_arrays.keys(), _NOT_ALIKE)
    if not my_arrays:
        return True
    xp = array_module(my_arrays, their_arrays)
    each = [xp.array_equal(x, their_arrays[name]) for name, x in my_arrays.items()]
    return require(xp.all(xp.array(each)), _NOT_ALIKE)


@pytree_dataclass
@dataclass(frozen=True)
class ShardKeys:
    """The keys of a `Calibrator` and of all that were merged into it, as numbers that any format stores.

    Attributes:
        words: A row for each key. The first is the one that it draws from.
        impl: The name of their kind.
    """

    words: Array
    impl: str = field(metadata=STATIC)

    @classmethod
    def of(cls, key: Array) -> "ShardKeys":
        return cls(jax.random.key_data(key)[None], str(jax.random.key_impl(key)))

    def own(self) -> Array:
        return jax.random.wrap_key_data(self.words[0], impl=self.impl)

    def differ_from(self, other: "ShardKeys") -> Validity:
        require(self.impl == other.impl, "The two Calibrators have keys of different kinds; use one kind.")
        mine, theirs = on_host_if_concrete((self.words, other.words))
        is_shared = (mine[:, None] == theirs[None]).all(axis=-1)
        return require(
            ~is_shared.any(),
            "Two shards have the same key, so they share their random draws, which loses coverage. Give each "
            "its own, as in key=jax.random.fold_in(key, shard).",
        )

    def joined(self, other: "ShardKeys") -> "ShardKeys":
        return replace(self, words=jnp.concatenate(on_host_if_concrete((self.words, other.words))))


@pytree_dataclass
@dataclass(frozen=True)
class Buffer:
    """The scored examples that a `Calibrator` holds, in arrays of a fixed length.

    Attributes:
        kept: `capacity` rows, or None until the first batch. They keep only a mask for each output.
        count: The rows that were added, including any for which there was no room.
        batches: The batches that were added.
        capacity: The rows for which there is room.
    """

    kept: Examples | None
    count: Array
    batches: Array
    capacity: int = field(metadata=STATIC)

    @classmethod
    def empty(cls, capacity: object) -> "Buffer":
        capacity = convert.integer(capacity, "capacity", 1, 2**63)
        if capacity > _MAX_CAPACITY:
            raise ValueError(
                f"A capacity of {capacity:,} is past the limit of 2**30. Its scores alone would need "
                f"{4 * capacity / 1e9:,.0f} GB of memory, and twice that in an update. Calibrate on a random "
                "subsample, and make room only for that."
            )
        return cls(None, jax.device_put(np.int32(0)), jax.device_put(np.uint32(0)), capacity)

    @jax.jit
    @on_whole_arrays
    def appended(self, batch: Examples) -> "Buffer":
        """With the rows of `batch` that count. Past the capacity they are dropped, and still counted."""
        first_tail = jax.tree.leaves(batch.scores)[0]
        counts = counted_rows(batch.where)
        if counts is None:
            counts = jnp.ones(first_tail.shape[0], bool)
        ends = jnp.minimum(self.count, self.capacity) + jnp.cumsum(counts, dtype=jnp.int32)
        places = jnp.where(counts, ends - 1, self.capacity)

        masks_each_output = first_tail.ndim > 1
        where = batch.where if masks_each_output else None
        rows = Examples(batch.scores, batch.labels, batch.features, where, None)

        def write(old: Array, new: Array) -> Array:
            dtype = widest(old.dtype, new.dtype)  # an early batch must not round later ones
            return old.astype(dtype).at[places].set(new.astype(dtype), mode="drop")

        kept = self.kept
        if kept is None:
            kept = jax.tree.map(lambda x: jnp.zeros((self.capacity, *x.shape[1:]), x.dtype), rows)
        num_added = jnp.minimum(counts.sum(dtype=jnp.int32), np.int32(2**31 - 1) - self.count)
        return Buffer(
            jax.tree.map(write, kept, rows), self.count + num_added, self.batches + 1, self.capacity
        )

    def keeps_features_exact(self, batch: Examples) -> Validity:
        """Raise if whole numbers would be rounded, because another batch has had floats as features."""
        if self.kept is None or self.kept.features is None or batch.features is None:
            return True
        if convert.is_floating(self.kept.features) == convert.is_floating(batch.features):
            return True
        whole, fractional = sorted((self.kept.features, batch.features), key=convert.is_floating)
        if whole is batch.features:
            whole = values.filled(whole, counted_rows(batch.where), 0)
        limit = 2.0 ** (jnp.finfo(convert.float_dtype(fractional)).nmant + 1)
        return require(
            (abs(whole.astype(float)) < limit).all(),
            "features are floats in one batch, and in another integers too large for those to hold. Give "
            "every batch one dtype, an empty first one too.",
        )

    def merged(self, other: "Buffer") -> "Buffer":
        """With the examples of both."""
        merged = Buffer.empty(self.capacity + other.capacity)
        for part in (self, other):
            part.check_room()
            if part.kept is not None:
                merged = merged.appended(on_host_if_concrete(part).examples(None))
        return replace(merged, batches=self.batches)

    def safe_without_mask(self, examples: Examples) -> Examples:
        """Its `examples`, for a rule that may ignore their mask and take unused rows for perfect ones."""
        if not convert.traced(self.count):
            return jax.tree.map(lambda x: x[: int(self.count)], examples)

        def with_worst_in_unused_rows(scores: Array) -> Array:
            assert examples.where is not None
            worst = jnp.where(examples.where, scores, -jnp.inf).max(axis=0, keepdims=True)
            return jnp.where(examples.where, scores, jnp.where(worst == -jnp.inf, 0, worst))

        return examples._replace(scores=jax.tree.map(with_worst_in_unused_rows, examples.scores))

    @jax.jit(static_argnums=1)
    def examples(self, num_labels: int | None, is_valid: Validity = True) -> Examples:
        """All the rows, with the unused ones masked. If they overflowed, the scores are NaN."""
        kept = self.kept
        assert kept is not None
        is_valid = is_valid & _ROOM.holds(self.count, self.capacity)
        where = jnp.arange(self.capacity, dtype=jnp.int32) < self.count
        if kept.where is not None:
            where = kept.where & append_axes(where, 1)
        return Examples(nan_unless(is_valid, kept.scores), kept.labels, kept.features, where, num_labels)

    def check_room(self) -> None:
        _ROOM.check(self.count, "The number of examples", self.capacity)

    def has_nan(self) -> bool:
        """Whether a concrete score is NaN, which traced bad input leaves behind."""
        assert self.kept is not None
        for tail in jax.tree.leaves(self.kept.scores):
            if values.everywhere(values.NUMBER.holds, tail, where=self.kept.where) is False:
                return True
        return False
