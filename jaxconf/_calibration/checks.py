"""What a `Calibration` or a `Calibrator` records in its leaves, to check that it is used as it was made.

A threshold is right only for the score and the inputs that it was made with. Those are static, so a
checkpoint takes them from a template. Leaves travel with the threshold by every route, and can be compared
under `jit`.
"""

import functools
import json
import zlib
from dataclasses import dataclass, replace
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf import scores
from jaxconf._calibration import spelling
from jaxconf._calibration.first_rows import NOT_PROBABILITIES, PROBABILITIES, UNDECIDED, kind_of_rows
from jaxconf._calibration.host import array_module, on_host_if_concrete
from jaxconf._calibration.partition import Partitioned
from jaxconf._calibration.probe import Probe
from jaxconf._calibration.recipe import Recipe, RuleState
from jaxconf._calibration.regions import counted_rows
from jaxconf._calibration.scorer import Labelled, OutputArrays
from jaxconf._calibration.validity import Validity, require
from jaxconf._inputs import convert
from jaxconf._inputs.classes import Classes
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.rules import Examples

UNKNOWN_COUNT = -1

_NOT_RECORDED = 0  # in a fingerprint
_ASPECTS = (
    "score",
    "rule",
    "use of a key",
    "list of classes",
    "number of labels",
    "form or dtype of outputs",
    "dtype of a later part of the outputs",
)
_SAME_TEMPLATE = "Restore it into a template that is made as it was, or use jaxconf.save and jaxconf.load."


@pytree_dataclass
@dataclass(frozen=True)
class Checks:
    """The record. The names of its fields are stored.

    Attributes:
        fingerprint: A hash for each of the `_ASPECTS`.
        output_kind: For `scores.nll` or no score, what `kind_of_rows` found the outputs to be.
        probe: For a score of the user's own, a few examples with their scores.
        num_examples: How many examples counted.
        is_sound: False if traced input was bad.
    """

    fingerprint: Array
    output_kind: Array
    probe: Probe | None
    num_examples: Array
    is_sound: Array

    @classmethod
    def of_no_examples(cls, recipe: Recipe) -> "Checks":
        return cls(
            fingerprint=_fingerprint(recipe),
            output_kind=cast(Array, np.array(UNDECIDED, np.int32)),
            probe=None,
            num_examples=cast(Array, np.array(0, np.int32)),
            is_sound=cast(Array, np.array(True)),
        )

    @classmethod
    def of(cls, recipe: Recipe, data: Labelled, examples: Examples, earlier: Probe | None = None) -> "Checks":
        """The record of these examples. The probe of an `earlier` batch is kept, if it has examples."""
        if recipe.scorer.score.built_in:
            probe = None
        elif earlier is None:
            probe = Probe.record(recipe, data)
        else:
            probe = earlier.or_if_blank(recipe, data)
        return cls(
            fingerprint=_fingerprint(recipe),
            output_kind=_output_kind(recipe, data),
            probe=probe,
            num_examples=_count(examples),
            is_sound=cast(Array, np.array(True)),
        )

    def with_batch(self, recipe: Recipe, data: Labelled, examples: Examples) -> "Checks":
        """The record once these examples are added."""
        batch = Checks.of(recipe, data, examples, self.probe)
        return replace(self.joined(batch, "the first batch"), probe=batch.probe)

    def joined(self, other: "Checks", earlier: str) -> "Checks":
        """The record of two sets of examples together."""
        first, second = on_host_if_concrete((self, other))
        xp = array_module(first, second)
        is_count_known = (first.num_examples >= 0) & (second.num_examples >= 0)
        joined = Checks(
            fingerprint=xp.where(first.fingerprint == _NOT_RECORDED, second.fingerprint, first.fingerprint),
            output_kind=xp.where(first.output_kind == UNDECIDED, second.output_kind, first.output_kind),
            probe=first.probe or second.probe,
            num_examples=xp.where(is_count_known, first.num_examples + second.num_examples, UNKNOWN_COUNT),
            is_sound=first.is_sound & second.is_sound,
        )
        return joined.and_valid(_same_kind(first.output_kind, second.output_kind, earlier))

    def and_valid(self, is_valid: Validity) -> "Checks":
        """The record, which remembers it if a traced check has failed."""
        if is_valid is True:
            return self
        return replace(self, is_sound=self.is_sound & is_valid)

    def verify(self, recipe: Recipe, owner: str) -> Validity:
        """Raise unless `recipe` is the one that was recorded. `owner` is the name of the class."""
        if np.ndim(self.is_sound) > 0:
            raise ValueError(
                f"This is a batch of {owner}s, made under vmap. Use it under vmap too, as in "
                "jax.vmap(lambda calibration: calibration.predict(outputs))(calibrations)."
            )
        is_valid = self._has_fingerprint(_fingerprint(recipe), owner)
        if self.probe is None:
            return is_valid
        return is_valid & require(
            self.probe.holds_for(recipe),
            f"The score no longer gives what it gave when this {owner} was made, so the thresholds do not "
            "fit it. Something that it reads has changed: a closure, a global, an attribute, a template or "
            "JAX_ENABLE_X64. Put that back, or calibrate again.",
        )

    def _has_fingerprint(self, now: Array, owner: str) -> Validity:
        if convert.traced(self.fingerprint):
            differs = _differs(self.fingerprint, now).any()
            return require(~differs, f"This {owner} was made with another score or rule. {_SAME_TEMPLATE}")
        differs = _differs(cast(Array, np.asarray(self.fingerprint)), now)
        if differs.any():
            aspect = _ASPECTS[differs.argmax()]
            raise ValueError(f"This {owner} was made with another {aspect} than it has now. {_SAME_TEMPLATE}")
        return True

    def verify_outputs(self, recipe: Recipe, outputs: OutputArrays) -> Validity:
        """Raise unless test outputs are of the kind that was recorded."""
        if not _kind_matters(recipe, outputs):
            return True
        return _same_kind(self.output_kind, kind_of_rows(outputs, None), "calibration")

    def verify_sound(self, owner: str) -> Validity:
        """Raise if traced input was bad. If that is still traced, return whether all was well."""
        if convert.traced(self.is_sound):
            return self.is_sound
        if not np.asarray(self.is_sound).all():
            raise unsound(owner)
        return True


def unsound(owner: str) -> ValueError:
    return ValueError(
        f"This {owner} got bad input under jit, such as NaN, logits where probabilities belong, an ignore "
        "label with no where=, or a score that had changed. To see which, make it again outside jit."
    )


def was_fitted_soundly(recipe: Recipe, examples: Examples, state: RuleState) -> Validity:
    """Whether traced input has left no NaN behind. Concrete input would have raised."""
    if not convert.traced(examples, state):
        return True
    # Other states may hold NaN for good reason, as in the masked rows of the features that they keep.
    is_thresholds = recipe.rule.built_in and not any(map(_is_dict, jax.tree.leaves(state, _is_dict)))
    return _has_no_nan(examples, state if is_thresholds else None)


@jax.jit
def _has_no_nan(examples: Examples, thresholds: RuleState) -> Array:
    masked = [(x, examples.where) for x in jax.tree.leaves(examples.scores)]
    if examples.features is not None:
        masked.append((examples.features, counted_rows(examples.where)))
    masked += [(x, None) for x in jax.tree.leaves(thresholds)]

    is_sound = jnp.array(True)
    for x, where in masked:
        is_nan = jnp.atleast_1d(x != x)
        if where is not None:
            is_nan &= append_axes(where, x.ndim - where.ndim)
        is_sound &= int_sum(is_nan, tuple(range(is_nan.ndim))) == 0
    return is_sound


def _is_dict(x: object) -> bool:
    return isinstance(x, dict)


def _count(examples: Examples) -> Array:
    rows = counted_rows(examples.where)
    if rows is not None:
        return on_host_if_concrete(rows).sum(dtype=np.int32)
    m = jax.tree.leaves(examples.scores)[0].shape[0]
    xp = jnp if jax.export.is_symbolic_dim(m) else np
    return cast(Array, xp.asarray(m, np.int32))


def _kind_matters(recipe: Recipe, outputs: OutputArrays) -> bool:
    """Whether the score takes probabilities as readily as the logits or the scores that it is meant for."""
    score = recipe.scorer.score.body
    return score is scores.nll or (score is None and outputs.shape[-1] > 2)


def _output_kind(recipe: Recipe, data: Labelled) -> Array:
    if _kind_matters(recipe, data.outputs):
        return kind_of_rows(data.outputs, recipe.scorer.whole_rows(data))
    return cast(Array, np.array(UNDECIDED, np.int32))


def _same_kind(then: Array, now: Array, earlier: str) -> Validity:
    then, now = on_host_if_concrete((then, now))
    is_one_of_each = then + now == PROBABILITIES + NOT_PROBABILITIES
    return require(
        ~is_one_of_each,
        f"The outputs are probabilities on one side and not on the other: in {earlier}, and now. Their "
        "scores do not compare. Pass logits to both for scores.nll, and scores to both for score=None.",
    )


def _differs(then: Array, now: Array) -> Array:
    return (then != now) & (then != _NOT_RECORDED) & (now != _NOT_RECORDED)


def _fingerprint(recipe: Recipe) -> Array:
    if recipe.scorer.score.built_in and recipe.rule.built_in:  # these cannot change
        return _remembered_fingerprint(recipe.without_arrays)
    return _compute_fingerprint(recipe)


def _compute_fingerprint(recipe: Recipe) -> Array:
    """The text that is hashed must never change, since the hashes are stored."""
    score = spelling.of_score(recipe)
    if recipe.is_negated:
        score += spelling.NEGATED
    texts = [
        _marked_if_own(score, recipe.scorer.score),
        _marked_if_own(spelling.of_rule(recipe), recipe.rule),
        str(recipe.randomized),
        json.dumps(_equal_numbers_alike(recipe.classes)),
    ]
    seen = recipe.seen
    if seen is not None:
        texts.append(str(seen.num_labels or seen.num_columns or ""))
        texts.append(json.dumps([seen.dtype, seen.layout, seen.features, seen.tails]))
        texts.append(" ".join(seen.later_dtypes))
    hashes = np.full(len(_ASPECTS), _NOT_RECORDED, np.uint32)
    for i, text in enumerate(texts):
        if text:
            hashes[i] = zlib.crc32(text.encode()) | 1  # which cannot be `_NOT_RECORDED`
    hashes.flags.writeable = False
    return cast(Array, hashes)


def _marked_if_own(text: str, part: Partitioned) -> str:
    """The user's code may have the name of ours."""
    return text if part.built_in else f"own {text}"


def _equal_numbers_alike(classes: Classes | None) -> list[str | float] | None:
    """`jit` takes the classes 0 and 1 for False and True, since they are equal."""
    if classes is None:
        return None
    return [name if isinstance(name, str) else float(name) for name in classes]


_remembered_fingerprint = functools.lru_cache(64)(_compute_fingerprint)
