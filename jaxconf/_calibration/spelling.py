"""A recipe in words: for printing, for its fingerprint, and for the names of a checkpoint's leaves.

The words are the same in every process. They are stored, so a spelling never changes.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping

import numpy as np

from jaxconf._calibration.partition import (
    BoundCall,
    Partitioned,
    StaticFloat,
    StaticTree,
    is_array,
    is_pytree,
    unwrapped,
)
from jaxconf._calibration.recipe import Recipe
from jaxconf._calibration.sets import SetScorer
from jaxconf.rules import ByClass, Plain

THRESHOLD = "threshold of "
NEGATED = " as -p"  # ends the name of what is kept in the terms of `unsaturated.py`

_LIBRARIES = "flax.", "equinox.", "jax."  # their classes gain attributes from version to version
_DATA = object()  # stands in for a leaf that is stored, and so needs no spelling


def of_score(recipe: Recipe) -> str:
    """A regression score is spelled with its attributes. Any other object may be a whole model."""
    return of_part(recipe.scorer.score, with_attributes=not isinstance(recipe.scorer, SetScorer))


def of_rule(recipe: Recipe) -> str:
    return of_part(recipe.rule, with_attributes=True)


def of_part(part: Partitioned, with_attributes: bool = False) -> str:
    """A score or rule with its options. `with_attributes` looks inside an object that is no pytree."""
    if with_attributes and not isinstance(part.body, StaticTree):
        words = [_of_object(unwrapped(part.body), is_users=True)]
    else:
        words = [_of_value(part.body)]
    words += [f"{name}={_of_value(option)}" for name, option in part.options]
    return " ".join(words)


def has_format_1_rule(recipe: Recipe) -> bool:
    """Whether the rule is one of the two that format 1 had, which are named by a flag or not at all."""
    return recipe.rule.cls in (Plain, ByClass)


def threshold_name(recipe: Recipe) -> str:
    """The name of the threshold's leaf. With it, Orbax refuses a template that was made differently."""
    signature = recipe.signature
    words = [of_score(recipe), *_flags(recipe)]
    if signature.layout is not None:
        container, shape = signature.layout
        words += ["on", container, _of_value(shape)]
    if not has_format_1_rule(recipe):
        words += ["by", of_rule(recipe), f"K={signature.num_labels}"]
        words.append(f"features={_of_value(signature.features)}")
    name = THRESHOLD + " ".join(words)
    return name + NEGATED if recipe.is_negated else name


def format_1_threshold_name(recipe: Recipe) -> str:
    """That format named a score object by its class alone."""
    function, keywords = recipe.scorer.score.function_and_keywords()
    words = [_of_value(function)]
    for name, option in sorted(keywords.items()):
        if not (is_array(option) or isinstance(option, list | dict)):
            words.append(f"{name}={_of_value(option)}")
    return THRESHOLD + " ".join(words + _flags(recipe))


def examples_name(capacity: int, recipe: Recipe) -> str:
    """The name of the leaves that hold a `Calibrator`'s examples."""
    if recipe.seen is None:
        return f"{capacity} examples"
    return f"{capacity} examples for a {threshold_name(recipe)}"


def _flags(recipe: Recipe) -> list[str]:
    flags = []
    if recipe.randomized:
        flags.append("randomized")
    if recipe.rule.cls is ByClass:
        flags.append("class-conditional")
    if recipe.signature.dtype != "float32":
        flags.append(recipe.signature.dtype)
    return flags


def _of_value(x: object) -> str:
    """Equal numbers of Python's and NumPy's types are spelled alike."""
    x = unwrapped(x)
    if isinstance(x, StaticFloat):
        x = x.value
    if isinstance(x, StaticTree):
        tree = x.filled({name: _DATA for name in x.names if name is not None})
        return _of_settings(tree, is_users=True) or type(tree).__name__
    if isinstance(x, tuple):
        return f"({','.join(map(_of_value, x))})"
    if isinstance(x, float | np.floating):
        return repr(float(str(x))).removesuffix(".0")
    if x is None or isinstance(x, int | str | np.generic):
        return str(x)
    return getattr(x, "__name__", type(x).__name__)


def _of_settings(x: object, is_users: bool) -> str:
    """What is static in a pytree. Within a library's class, where `is_users` is false, none is spelled."""
    if isinstance(x, BoundCall):
        return _of_settings(x.function, is_users=True) + _of_settings((x.args, x.keywords), is_users=True)
    if isinstance(x, tuple | list):
        items = [_of_settings(item, is_users) for item in x]
        inner = ",".join(filter(None, items))
        return f"({inner})" if inner else ""
    if isinstance(x, Mapping):
        entries = {name: _of_settings(x[name], is_users) for name in sorted(x, key=str)}
        return ",".join(f"{name}={text}" for name, text in entries.items() if text)
    if is_pytree(x):
        return _of_object(x, is_users=not type(x).__module__.startswith(_LIBRARIES))
    if not is_users or x is None or x is _DATA:
        return ""
    return _of_value(x)


def _of_object(x: object, is_users: bool) -> str:
    """Attributes at their defaults are left out, so that a class can gain options."""
    attributes = {name: value for name, value in getattr(x, "__dict__", {}).items() if "__" not in name}
    if dataclasses.is_dataclass(x):
        for field in dataclasses.fields(x):
            value = getattr(x, field.name)
            if _is_default(value, field):
                value = None
            elif value is None and field.default is not dataclasses.MISSING:
                value = "None"
            attributes[field.name] = value
    inner = _of_settings(attributes, is_users)
    if inner:
        return f"{type(x).__name__}({inner})"
    return type(x).__name__ if is_users else ""


def _is_default(value: object, field: dataclasses.Field[object]) -> bool:
    if value is field.default:
        return True
    is_plain_value = isinstance(value, bool | int | float | str | tuple) and type(value) is type(
        field.default
    )
    return is_plain_value and _of_value(value) == _of_value(field.default)


def is_old_name(stored_name: str, name: str, recipe: Recipe) -> bool:
    """Whether format 2 or 3 could have written `stored_name` where `name` stands today.

    They spelled a default that had been passed explicitly, and did not spell None.
    """
    optional = [r"\w+=None", "_matches_widths=False"]  # the second is that of an old `Density`
    for part in (recipe.scorer.score, recipe.rule):
        optional += map(re.escape, _default_settings(part.function_and_keywords()[0]))

    def words(text: str) -> list[str]:
        text = re.sub(rf"(?<=[(,])({'|'.join(optional)})(?=[,)])", "", text)
        return re.findall(r"[^ ,()]+", text)

    return words(stored_name) == words(name.removesuffix(NEGATED))


def _default_settings(x: object) -> Iterator[str]:
    """Those of a dataclass that are at their defaults, and those of the dataclasses in it."""
    if not dataclasses.is_dataclass(x) or isinstance(x, type):
        return
    for field in dataclasses.fields(x):
        value = getattr(x, field.name)
        if _is_default(value, field):
            yield f"{field.name}={_of_value(value)}"
        else:
            yield from _default_settings(value)
