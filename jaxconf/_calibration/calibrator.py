"""Calibrating batch by batch."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf import scores
from jaxconf._calibration import stored
from jaxconf._calibration.calibration import (
    Calibration,
    ModelOutputs,
    matching_key,
    on_device,
    require_x64_for,
)
from jaxconf._calibration.keys import PREDICTING, SCORING
from jaxconf._calibration.reading import read_calibration_data, read_test_data
from jaxconf._calibration.recipe import PredictionT, Recipe, ScoreFor, make_recipe
from jaxconf._calibration.regions import counted_rows
from jaxconf._calibration.scorer import same_labels
from jaxconf._calibration.sets import SetScorer
from jaxconf._core.rank import read_alpha
from jaxconf._inputs import convert, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, widest
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.rules import Examples, Rule
from jaxconf.rules._protocol import traits_of

_MAX_CAPACITY = 2**30
_STORED_FIELDS = "scores", "labels", "features", "where"
_ROOM = values.Requirement(
    lambda count, capacity: count <= capacity,
    "not exceed its capacity of {:,}",
    "Make the Calibrator with a larger capacity. Under rules.MissRate, each token or true pixel counts.",
)


@jax.tree_util.register_pytree_with_keys_class
class Calibrator(Generic[PredictionT]):
    """`calibrate` for a calibration set that comes in batches. It keeps one score for each example.

    With a rule it also keeps their labels and features. It is an immutable pytree, so it goes into and out
    of a jitted step. The first batch fixes its structure: update it once, if only with no examples, before
    carrying it through `scan` or using it as a checkpoint's template.

    Args:
        capacity: The most examples that it can hold, up to 2**30; for `rules.MissRate`, the most entries.
            Those that `where` leaves out take no room.
        score: As for `calibrate`.
        rule: As for `calibrate`.
        key: As for `calibrate`. Every batch gets fresh draws from it.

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
    ) -> None:
        self._buffer = Buffer.empty(capacity)
        self._key = None if key is None else jnp.copy(convert.key(key))  # a step may donate the Calibrator
        self._recipe = make_recipe(score, rule, randomized=key is not None)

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
        require_x64_for(self._buffer, "Calibrator")
        recipe = self._recipe
        data, signature = read_calibration_data(recipe, outputs, labels, features, where)
        examples = recipe.scorer.true_scores(data, self._key_of_next_batch())
        signature = signature.with_scores(examples)
        if recipe.seen is not None:
            signature = recipe.seen.joined(signature, "the first batch")

        rows = recipe.scorer.rows_to_keep(examples)
        if not traits_of(recipe.rule.cls).reads_labels:
            rows = rows._replace(labels=None)
        return self._with(self._buffer.appended(rows), replace(recipe, seen=signature))

    def _key_of_next_batch(self) -> Array | None:
        if self._key is None:
            return None
        return jax.random.fold_in(jax.random.fold_in(self._key, SCORING), self._buffer.batches)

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
        require_x64_for((self._buffer, other._buffer), "Calibrator")
        is_valid = _are_alike(self._recipe, other._recipe) & _are_independent(self._key, other._key)
        return self._with(self._buffer.merged(other._buffer, is_valid), recipe)

    def calibrate(self, alpha: ArrayLike) -> Calibration[PredictionT]:
        """The `Calibration` of all the examples so far, at miscoverage levels `alpha`."""
        examples = self._examples()
        levels = read_alpha(alpha).value
        state = self._recipe.fit(examples, levels, self._key)
        return on_device(state, levels, self._recipe)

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
        return recipe.rule.combined()._pvalues(examples, matrix, feature_rows)

    def _examples(self) -> Examples:
        """All the examples so far. It raises for any fault that a traced batch has left behind."""
        if self._buffer.kept is None:
            raise ValueError(
                "This Calibrator has seen no batch; keep what update returns, as in c = c.update(...)."
            )
        require_x64_for(self._buffer, "Calibrator")
        self._buffer.check_room()
        if self._buffer.has_nan():
            raise ValueError(
                "A batch that was added under jit had bad input, such as logits where probabilities belong, "
                "NaN, or an ignore label with no where=. To see which, call update and merge outside jit."
            )
        return self._buffer.examples(self._recipe.signature.num_labels)

    def _with(self, buffer: "Buffer", recipe: Recipe) -> "Calibrator[PredictionT]":
        buffer.check_room()
        new = type(self).__new__(type(self))
        new._buffer = buffer
        new._recipe = recipe
        new._key = self._key
        return new

    def __repr__(self) -> str:
        scorer = self._recipe.scorer
        score = stored.spell(scorer.score, False)
        return f"Calibrator({score}, {self._buffer.count} of {self._buffer.capacity} {scorer.unit})"

    def __getstate__(self) -> dict[str, Any]:
        buffer = self._buffer
        kept = None
        if buffer.kept is not None:
            kept = {name: getattr(buffer.kept, name) for name in _STORED_FIELDS}
        state = stored.to_pickle(self._recipe, kept=kept, count=buffer.count, batches=buffer.batches)
        state["capacity"] = buffer.capacity
        state["key"] = None if self._key is None else convert.key_to_host(self._key)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = stored.upgraded(state)
        kept = None if state["kept"] is None else Examples(**state["kept"], num_labels=None)
        self._buffer = Buffer(kept, state["count"], state["batches"], state["capacity"])
        self._recipe = stored.recipe_of(state)
        self._key = convert.key_from_host(state["key"])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[int, Recipe]]:
        children, static = self.tree_flatten()
        names = map(jax.tree_util.DictKey, stored.calibrator_leaf_names(*static))
        return list(zip(names, children, strict=True)), static

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[int, Recipe]]:
        buffer = self._buffer
        recipe = self._recipe
        arrays = recipe.scorer.score.arrays, recipe.rule.arrays
        children = buffer.kept, buffer.count, buffer.batches, self._key, *arrays
        return children, (buffer.capacity, recipe.without_arrays)

    @classmethod
    def tree_unflatten(cls, static: tuple[int, Recipe], children: Any) -> "Calibrator[PredictionT]":
        capacity, recipe = static
        kept, count, batches, key, score_arrays, rule_arrays = children
        self = cls.__new__(cls)
        self._buffer = Buffer(kept, count, batches, capacity)
        self._recipe = recipe.with_arrays(score_arrays, rule_arrays)
        self._key = key
        return self


def _are_alike(mine: Recipe, theirs: Recipe) -> Array | bool:
    """Raise unless the scores and rules are equal. For traced arrays, return whether they are."""
    my_arrays = mine.scorer.score.arrays, mine.rule.arrays
    their_arrays = theirs.scorer.score.arrays, theirs.rule.arrays
    same_static = replace(mine, seen=None) == replace(theirs, seen=None)
    if same_static and jax.tree.structure(my_arrays) == jax.tree.structure(their_arrays):
        if convert.traced(my_arrays, their_arrays):
            equal = jax.tree.map(jnp.array_equal, my_arrays, their_arrays)
            return jnp.stack(jax.tree.leaves(equal)).all()
        if jax.tree.all(jax.tree.map(np.array_equal, my_arrays, their_arrays)):
            return True
    raise ValueError(
        "The two Calibrators differ in their score, their rule, the arrays in those, or the use of a key, so "
        "their scores are not comparable. Make both from the same score and rule."
    )


def _are_independent(mine: Array | None, theirs: Array | None) -> Array | bool:
    """Raise if two keys are equal. For traced ones, return whether they differ."""
    if mine is None or theirs is None:
        return True
    words = jax.random.key_data(mine), jax.random.key_data(theirs)
    if convert.traced(words):
        return ~jnp.array_equal(*words)
    if np.array_equal(*words):
        raise ValueError(
            "The two Calibrators have the same key, so they share their random draws, which loses coverage. "
            "Give each its own, as in key=jax.random.fold_in(key, shard)."
        )
    return True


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
    capacity: int = field(metadata={"static": True})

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

        features = batch.features
        if features is not None and not convert.is_floating(features):
            features = features.astype(float)  # or fractions in a later batch would be cut
        masks_each_output = first_tail.ndim > 1
        where = batch.where if masks_each_output else None
        rows = Examples(batch.scores, batch.labels, features, where, None)

        def write(old: Array, new: Array) -> Array:
            dtype = widest(old.dtype, new.dtype)  # an early batch of float32 must not round later ones
            return old.astype(dtype).at[places].set(new.astype(dtype), mode="drop")

        kept = self.kept
        if kept is None:
            kept = jax.tree.map(lambda x: jnp.zeros((self.capacity, *x.shape[1:]), x.dtype), rows)
        num_added = jnp.minimum(counts.sum(dtype=jnp.int32), np.int32(2**31 - 1) - self.count)
        return Buffer(
            jax.tree.map(write, kept, rows), self.count + num_added, self.batches + 1, self.capacity
        )

    def merged(self, other: "Buffer", is_valid: Array | bool) -> "Buffer":
        """With the examples of both, whose scores become NaN unless the merge `is_valid`."""
        merged = Buffer.empty(self.capacity + other.capacity)
        for part in (self, other):
            part.check_room()
            if part.kept is None:
                continue
            if not convert.traced(part):
                part = jax.device_get(part)  # the two may lie on different devices
            merged = merged.appended(part.examples(None, is_valid))
        return replace(merged, batches=self.batches)

    @jax.jit(static_argnums=1)
    def examples(self, num_labels: int | None, is_valid: Array | bool = True) -> Examples:
        """All the rows, with the unused ones masked. If they overflowed, the scores are NaN."""
        kept = self.kept
        assert kept is not None
        is_valid = is_valid & _ROOM.holds(self.count, self.capacity)
        where = jnp.arange(self.capacity, dtype=jnp.int32) < self.count
        if kept.where is not None:
            where = kept.where & append_axes(where, 1)
        true_scores = jax.tree.map(lambda x: jnp.where(is_valid, x, jnp.nan), kept.scores)
        return Examples(true_scores, kept.labels, kept.features, where, num_labels)

    def check_room(self) -> None:
        _ROOM.check(self.count, "The number of examples", self.capacity)

    def has_nan(self) -> bool:
        """Whether a concrete score is NaN, which traced bad input leaves behind."""
        assert self.kept is not None
        for tail in jax.tree.leaves(self.kept.scores):
            if values.everywhere(values.NUMBER.holds, tail, where=self.kept.where) is False:
                return True
        return False
