"""The stored forms of a `Calibration` and a `Calibrator`. What any release wrote must open here.

A checkpoint keeps arrays and their names only. The threshold's name spells out the recipe, so that restoring
into a template that was made differently fails and cannot lose coverage. Spellings never change.

A pickle keeps NumPy arrays, the score and the rule as the user gave them, and a format number.
"""

import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxconf import scores
from jaxconf._calibration.partition import (
    BoundCall,
    Partitioned,
    StaticFloat,
    StaticTree,
    is_pytree,
    unwrapped,
)
from jaxconf._calibration.recipe import Recipe, make_recipe
from jaxconf._calibration.scorer import InputSignature
from jaxconf._calibration.snapshot import Snapshot
from jaxconf._kernels.label_ranks import PAIRWISE_LABELS
from jaxconf.rules import ByClass, Plain

FORMAT = 3  # it adds the names of the outputs' columns to format 2, and keeps a key as plain numbers
THRESHOLD = "threshold of "

_LIBRARIES = "flax.", "equinox.", "jax."  # their classes gain attributes from version to version


def has_rule_arrays(recipe: Recipe) -> bool:
    """Format 1 has no entry for them, and its two rules keep its names."""
    return recipe.rule.cls not in (Plain, ByClass)


def leaf_names(recipe: Recipe) -> tuple[str, ...]:
    """The names of the threshold, alpha and the score's arrays; and of the rule's, if it can have any."""
    inputs = recipe.signature
    words = [spell(recipe.scorer.score, inputs.layout is not None)]
    words += ["randomized"] * recipe.randomized + ["class-conditional"] * (recipe.rule.cls is ByClass)
    words += [inputs.dtype] * (inputs.dtype != "float32")
    if inputs.layout is not None:
        words += ["on", inputs.layout[0], _spell(inputs.layout[1])]
    if not has_rule_arrays(recipe):
        return THRESHOLD + " ".join(words), "alpha", "score_arrays"
    words += ["by", spell(recipe.rule, True), f"K={inputs.num_labels}", f"features={_spell(inputs.features)}"]
    return THRESHOLD + " ".join(words), "alpha", "score_arrays", "rule_arrays"


def calibrator_leaf_names(capacity: int, recipe: Recipe) -> tuple[str, ...]:
    """The names of a `Calibrator`'s examples, which spell out what they are for, and of its other parts."""
    purpose = "" if recipe.seen is None else f" for a {leaf_names(recipe)[0]}"
    return f"{capacity} examples{purpose}", "count", "batches", "key", "score_arrays", "rule_arrays"


def spell(part: Partitioned, look_inside: bool) -> str:
    """`look_inside` spells the attributes of an object that is not a pytree too."""
    inside = look_inside and not isinstance(part.body, StaticTree)
    body = _spell_object(unwrapped(part.body), True) if inside else _spell(part.body)
    return body + "".join(f" {name}={_spell(x)}" for name, x in part.options)


def _spell(x: Any) -> str:
    """Text that is the same in every process, and for equal numbers of Python's and NumPy's types."""
    if isinstance(x, Snapshot):
        return _spell(x.value)
    if isinstance(x, StaticTree):
        tree = x.filled({name: ... for name in x.names if name is not None})
        return _settings(tree, True) or type(tree).__name__
    if isinstance(x, tuple):
        return f"({','.join(map(_spell, x))})"
    if isinstance(x, float | np.floating):
        return repr(float(str(x))).removesuffix(".0")
    if x is None or isinstance(x, int | str | np.generic):
        return str(x)
    return getattr(x, "__name__", type(x).__name__)


def _settings(x: Any, own: bool) -> str:
    """What is static in a pytree whose data are `...`. Only that of the user's own classes is spelled."""
    if isinstance(x, BoundCall):
        return _settings(x.function, True) + _settings((x.args, x.keywords), True)
    if isinstance(x, tuple | list):
        inner = ",".join(filter(None, (_settings(item, own) for item in x)))
        return inner and f"({inner})"
    if isinstance(x, Mapping):
        return ",".join(f"{name}={text}" for name in sorted(x, key=str) if (text := _settings(x[name], own)))
    if is_pytree(x):
        return _spell_object(x, not type(x).__module__.startswith(_LIBRARIES))
    return (
        _spell(x.value if isinstance(x, StaticFloat) else x) if own and x is not None and x is not ... else ""
    )


def _spell_object(x: Any, own: bool) -> str:
    """Attributes at their defaults are left out, so that a class can gain options."""
    attributes = {name: value for name, value in getattr(x, "__dict__", {}).items() if "__" not in name}
    for field in dataclasses.fields(x) if dataclasses.is_dataclass(x) else ():
        attributes[field.name] = None if (value := getattr(x, field.name)) is field.default else value
    inner = _settings(attributes, own)
    return f"{type(x).__name__}({inner})" if inner else type(x).__name__ * own


def to_pickle(recipe: Recipe, **arrays: Any) -> dict[str, Any]:
    recipe = recipe.with_arrays(*jax.device_get((recipe.scorer.score.arrays, recipe.rule.arrays)))
    return jax.device_get(arrays) | {
        "format": FORMAT,
        "score": recipe.scorer.score.combined(),
        "rule": None if recipe.rule.cls is Plain else recipe.rule.combined(),
        "randomized": recipe.randomized,
        "inputs": recipe.seen and dataclasses.asdict(recipe.seen),
    }


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    if state["format"] > FORMAT:
        raise ValueError(f"This was stored in format {state['format']}; upgrade jaxconf to open it.")
    return _pickle_from_format_1(state) if state["format"] == 1 else state


def recipe_of(state: dict[str, Any]) -> Recipe:
    recipe = make_recipe(state["score"], state["rule"], state["randomized"])
    return (
        recipe
        if state["inputs"] is None
        else dataclasses.replace(recipe, seen=InputSignature(**state["inputs"]))
    )


def _pickle_from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    (threshold, alpha, arrays), recipe = state["arrays"], state["recipe"]
    keywords = dict(recipe["options"]) | arrays
    return {
        "format": 2,
        "threshold": _threshold_from_format_1(threshold, recipe["score"], recipe["num_labels"]),
        "alpha": alpha,
        "score": functools.partial(recipe["score"], **keywords) if keywords else recipe["score"],
        "rule": ByClass() if recipe["class_conditional"] else None,
        "randomized": recipe["randomized"],
        "inputs": {"dtype": recipe["dtype"], "num_labels": recipe["num_labels"]},
    }


def _threshold_from_format_1(threshold: Any, score: Any, num_labels: int | None) -> Any:
    """A threshold that admits every label that it admitted when `aps` and `raps` added long rows in floats.

    They summed chunks of sqrt(K) labels and then the chunks, so the mass could be short by sqrt(K) `eps` of
    itself. The rest of the allowance covers the grid, and the roundings that follow the sum.
    """
    if num_labels is None or num_labels <= PAIRWISE_LABELS:
        return threshold
    score = inspect.unwrap(score)
    if score is scores.aps or score is scores.raps:
        eps = float(np.finfo(threshold.dtype).eps)
        return threshold + (abs(threshold) * (math.isqrt(num_labels) + 8) + 2) * eps
    if getattr(score, "__module__", None) != scores.__name__:
        warnings.warn(
            f"This format 1 Calibration has a score of your own on {num_labels:,} labels. If that calls "
            f"scores.aps or scores.raps, calibrate again: above {PAIRWISE_LABELS} labels they now round "
            "differently, which can lose the labels that tie with the threshold. If not, store it again.",
            stacklevel=4,
        )
    return threshold


def from_format_1_checkpoint(stored: Mapping[str, Any], recipe: Recipe) -> tuple[Any, Any, Recipe]:
    """A checkpoint's plain dictionary, upgraded. The arrays that it left out come from a template's."""
    names = [name for name in stored if name.startswith(THRESHOLD)]
    if len(names) != 1:
        raise ValueError(
            f"stored must be a Calibration restored without a template, got entries {list(stored)}."
        )
    (name,), wanted = names, leaf_names(recipe)[0]
    opaque = isinstance(recipe.scorer.score.body, StaticTree) or any(
        isinstance(x, StaticTree) for _, x in recipe.scorer.score.options
    )
    flags = {"randomized", "class-conditional", "bfloat16", "float16", "float64"}
    if flags & set(name.split()) != flags & set(wanted.split()) or not (opaque or name == wanted):
        raise ValueError(f"The checkpoint holds a {name}, but like= is made for a {wanted}.")
    threshold = _threshold_from_format_1(
        stored[name], unwrapped(recipe.scorer.score.body), recipe.signature.num_labels
    )
    score_arrays = recipe.scorer.score.arrays | dict(stored.get("score_arrays") or {})
    return threshold, stored["alpha"], recipe.with_arrays(score_arrays, {})
