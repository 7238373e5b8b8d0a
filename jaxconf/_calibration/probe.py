"""A few calibration examples with their scores, which show later whether the user's score has changed.

Nothing else can: the score may read a closure, a global or an attribute that no pytree shows.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._calibration.first_rows import NUM_ROWS
from jaxconf._calibration.recipe import Recipe
from jaxconf._calibration.scorer import Labelled, OutputArrays, Thresholds
from jaxconf._inputs import convert, values
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.pytrees import pytree_dataclass

# Relative to the size of the scores. It must pass a score that has a step in bfloat16, which an eager call
# rounds and a compiled one may not.
_TOLERANCE = 2.0**-7


@pytree_dataclass
@dataclass(frozen=True)
class Probe:
    """`NUM_ROWS` examples and their scores.

    Attributes:
        outputs: The model's outputs for them.
        targets: Their real targets; None for a classifier.
        scores: What the score gave them. All NaN if there were none, or if it did not give the same twice.
    """

    outputs: OutputArrays
    targets: Array | None
    scores: Thresholds

    @classmethod
    def record(cls, recipe: Recipe, data: Labelled) -> "Probe":
        outputs, targets, has_examples = recipe.scorer.first_examples(data)
        is_empty = jax.tree.leaves(data.outputs)[0].size == 0
        if is_empty:  # a template, whose score may refuse the rows that stand in for examples
            no_scores = _score(recipe, data.outputs, None if targets is None else targets[:0])
            blank = jax.tree.map(lambda x: np.full((NUM_ROWS, *x.shape[1:]), np.nan, x.dtype), no_scores)
            return cls(outputs, targets, blank)
        first = cls(outputs, targets, _score(recipe, outputs, targets))
        return _kept_if_repeated(first, _score(recipe, outputs, targets), has_examples)

    def holds_for(self, recipe: Recipe) -> Array | bool:
        """Whether the recipe's score still gives these scores."""
        if self.is_seen_to_be_blank():
            return True
        now = _score(recipe, self.outputs, self.targets)
        if _shapes_and_dtypes(now) != _shapes_and_dtypes(self.scores):
            return False
        return _agrees(self, now, _TOLERANCE)

    def is_seen_to_be_blank(self) -> bool:
        """Whether it is concrete, and holds no score."""
        return all(values.everywhere(_is_nan, x) for x in jax.tree.leaves(self.scores))

    def blank(self) -> "Probe":
        """One of the same form that checks nothing."""
        return replace(self, scores=jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), self.scores))

    def or_if_blank(self, recipe: Recipe, data: Labelled) -> "Probe":
        """This one, or if the batches before had no examples, that of `data`."""
        if self.is_seen_to_be_blank():
            return Probe.record(recipe, data)
        if not convert.traced(self):
            return self
        new = Probe.record(recipe, data)
        if _shapes_and_dtypes(new) != _shapes_and_dtypes(self):  # as for images of another size
            return self
        is_blank = jnp.isnan(jax.tree.leaves(self.scores)[0]).all()
        return jax.tree.map(lambda old, new: jnp.where(is_blank, new, old), self, new)


def _score(recipe: Recipe, outputs: OutputArrays, targets: Array | None) -> Thresholds:
    key = jax.random.key(0, impl="threefry2x32") if recipe.randomized else None
    try:
        found = recipe.scorer.raw_scores(outputs, targets, key)
    except Exception as error:
        error.add_note(
            f"jaxconf scores {NUM_ROWS} calibration examples again, to notice if the score changes. A score "
            "must treat each example by itself, and take any number of them."
        )
        raise
    return jax.tree.map(lambda x: convert.floats(x, "score(outputs)"), found)


@jax.jit
def _kept_if_repeated(first: Probe, again: Thresholds, has_examples: Array) -> Probe:
    is_usable = has_examples & _agrees(first, again, _TOLERANCE / 4)
    scores = jax.tree.map(lambda x: jnp.where(is_usable, x, jnp.nan), first.scores)
    return lax.stop_gradient(replace(first, scores=scores))


@jax.jit(static_argnums=2)
@jax.numpy_dtype_promotion("standard")
def _agrees(probe: Probe, now: Thresholds, tolerance: float) -> Array:
    if any(x.dtype.itemsize < 4 for x in jax.tree.leaves(probe.outputs)):
        tolerance *= 4

    def is_near(then: Array, now: Array) -> Array:
        rounding = 8 * float(jnp.finfo(then.dtype).eps)
        then = at_least_float32(then)
        size = jnp.where(jnp.isfinite(then), abs(then), 0)
        # A confident model's threshold lies among its tiny scores, whose changes the others would dwarf.
        smallest = size.reshape(NUM_ROWS, -1).min(axis=1).mean()
        scale = jnp.minimum(size + size.mean(), 8 * (size + smallest))
        allowed = tolerance * scale + rounding * size.mean()
        return (jnp.isnan(then) | (now == then) | (abs(now - then) <= allowed)).all()

    return jnp.stack(jax.tree.leaves(jax.tree.map(is_near, probe.scores, now))).all()


def _is_nan(x: Array) -> Array:
    return x != x


def _shapes_and_dtypes(tree: object) -> object:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)
