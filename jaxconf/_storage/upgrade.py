"""Opening the Orbax checkpoints of earlier formats, whose leaves no longer match today's templates."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from jaxconf._calibration import spelling, stored
from jaxconf._calibration.calibration import Calibration
from jaxconf._calibration.calibrator import Calibrator
from jaxconf._calibration.partition import SELF, partition
from jaxconf._calibration.recipe import Recipe
from jaxconf._calibration.sets import SetScorer
from jaxconf._inputs import convert
from jaxconf._storage.descriptions import from_state, state_of
from jaxconf._study.comparison import Comparison
from jaxconf._study.trials import Trials
from jaxconf.regression import Density

T = TypeVar("T")
Path = tuple[str, ...]
Entries = dict[Path, Any]  # the leaves of a tree by their paths, which is all that a checkpoint keeps

_ALIKE = "Restore it without a template, and make like= as the stored tree was made."


def upgrade(stored: Any, *, like: T) -> T:
    """Open a tree that an earlier jaxconf stored with Orbax. Pickles upgrade themselves.

    The old checkpoint's names are checked against the template, and no label leaves a set. What its format
    did not record, such as the values that a closure hides, is taken from the template.

    Args:
        stored: What `checkpointer.restore(path)` gives without a template, or a branch of that.
        like: The template that you would have restored it into.

    Returns:
        A tree like `like`, with the stored values.
    """
    return _filled(like, _entries(stored), ())


def _entries(tree: object) -> Entries:
    return {_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _names(path: KeyPath) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _branch(entries: Entries, prefix: Path) -> Entries:
    return {path[len(prefix) :]: x for path, x in entries.items() if path[: len(prefix)] == prefix}


def _has_changed_format(x: object) -> bool:
    return isinstance(x, Calibration | Calibrator | Comparison | Trials)


def _filled(like: T, entries: Entries, place: Path) -> T:
    """`like` with these entries as its leaves. They must be exactly those that it has."""
    items, structure = jax.tree.flatten_with_path(like, is_leaf=_has_changed_format)
    unused = dict(entries)
    filled = []
    for key_path, item in items:
        path = _names(key_path)
        if _has_changed_format(item):
            own = _branch(entries, path)
            filled.append(_upgraded(item, own, place + path))
            for name in own:
                del unused[path + name]
        elif path in unused:
            filled.append(_as_leaf(unused.pop(path), item))
        else:
            raise ValueError(f"like= has {_in_words(place + path)}, which the checkpoint lacks. {_ALIKE}")
    if unused:
        missing = place + next(iter(unused))
        raise ValueError(f"The checkpoint has {_in_words(missing)}, which like= lacks. {_ALIKE}")
    return structure.unflatten(filled)


def _in_words(path: Path) -> str:
    return repr("/".join(path))


def _as_leaf(value: Any, like: object) -> Any:
    """A stored leaf as the kind of array that the template has. Its shape and dtype are the stored ones."""
    if isinstance(like, Array) and jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value
        return jax.random.wrap_key_data(value, impl=jax.random.key_impl(like))
    return np.asarray(value) if isinstance(like, np.ndarray) else value


def _upgraded(like: Calibration | Calibrator | Comparison | Trials, entries: Entries, place: Path) -> object:
    """Rebuild the state that a pickle of the same time would hold, and let that migrate."""
    if any(path[:1] in (("checks",), ("_stamp",)) for path in entries):
        raise ValueError("This checkpoint is in today's format. Restore it into the template directly.")
    if isinstance(like, Trials):
        return _trials(like, entries, place)
    if isinstance(like, Comparison):
        return _comparison(like, entries, place)

    recipe = _with_old_densities(like._recipe)
    if isinstance(like, Calibration):
        state, recipe = _calibration_state(like, recipe, entries, place)
    else:
        state = _calibrator_state(like, recipe, entries, place)
        recipe = _with_stored_arrays(recipe, entries, place)
    old_state = stored.common_state(recipe, like._checks) | state | {"format": 3}
    item = from_state(type(like), old_state)

    # Nothing is known of a score of the user's own, but the result must have the structure of the template.
    if like._checks.probe is not None:
        vars(item)["_checks"] = replace(item._checks, probe=like._checks.probe.blank())
    return item


def _trials(like: Trials, entries: Entries, place: Path) -> Trials:
    """The same trial may report more today, such as `log_volume`. The result has what was stored."""

    def stored_part(name: str) -> dict[str, dict[str, np.ndarray]]:
        part = OrderedDict()
        for method, quantities in getattr(like, name).items():
            kept = OrderedDict((key, x) for key, x in quantities.items() if (name, method, key) in entries)
            part[method] = kept
        return part

    leaves = {"values": stored_part("values"), "_reported": stored_part("_reported"), "numbers": like.numbers}
    return from_state(Trials, _filled(leaves, entries, place) | {"_axes": like._axes})


def _comparison(like: Comparison, entries: Entries, place: Path) -> Comparison:
    if not _branch(entries, ("metrics", "log_volume")):
        metrics = OrderedDict((name, x) for name, x in like.metrics.items() if name != "log_volume")
        like = replace(like, metrics=metrics)
    fields = {name: x for name, x in vars(like).items() if name != "group_names"}
    return replace(like, **_filled(fields, entries, place))


def _with_old_densities(recipe: Recipe) -> Recipe:
    """A stored threshold of a `Density` fits only the order that its bins had then."""

    def as_it_was(x: object) -> object:
        if isinstance(x, Density):
            return type(x).tree_unflatten(False, [x.edges])
        return x

    if isinstance(recipe.scorer, SetScorer):
        return recipe
    score = jax.tree.map(as_it_was, recipe.scorer.score.combined(), is_leaf=lambda x: isinstance(x, Density))
    return replace(recipe, scorer=recipe.scorer.with_score(partition(score)))


def _calibration_state(
    like: Calibration, recipe: Recipe, entries: Entries, place: Path
) -> tuple[stored.State, Recipe]:
    name = _only_name(entries, spelling.THRESHOLD, place)
    could_be_format_1 = spelling.has_format_1_rule(recipe) and recipe.signature.layout is None
    hid_its_arrays = not _branch(entries, ("score_arrays", SELF))
    if could_be_format_1 and hid_its_arrays and name == spelling.format_1_threshold_name(recipe):
        known = {("score_arrays", *path): x for path, x in _entries(recipe.scorer.score.arrays).items()}
        entries = known | entries
    else:
        _require_name(name, spelling.threshold_name(recipe), recipe)

    threshold = jax.device_get(_filled_in_part(like._state, _branch(entries, (name,)), (*place, name)))
    if could_be_format_1:  # its names are those of later formats, so all get the allowance for its rounding
        score, _ = recipe.scorer.score.function_and_keywords()
        threshold = stored.threshold_from_format_1(np.asarray(threshold), score, recipe.signature.num_labels)
    state = {"threshold": threshold, "alpha": np.asarray(entries["alpha",])}
    return state, _with_stored_arrays(recipe, entries, place)


def _filled_in_part(like: Any, entries: Entries, place: Path) -> Any:
    """A rule's state. A dictionary may have entries that depend on the data, and that a template lacks."""
    if isinstance(like, Mapping) and all(len(path) == 1 for path in entries):
        return {name: x for (name,), x in entries.items()}
    return _filled(like, entries, place)


def _calibrator_state(like: Calibrator, recipe: Recipe, entries: Entries, place: Path) -> stored.State:
    state = state_of(like)
    old = {"capacity": state["capacity"], "kept": None, "key": None}
    old["count"], old["batches"] = jax.device_get((entries["count",], entries["batches",]))
    if (("key",) in entries) != (state["keys"] is not None):
        raise ValueError(f"Only one of the checkpoint and like= has a key, at {_in_words(place)}. {_ALIKE}")
    if state["keys"] is not None:
        template_key = convert.key_from_host((state["keys"][0], state["key_impl"]))
        old["key"] = _as_leaf(entries["key",], template_key)

    has_examples = any(" examples" in path[0] for path in entries)
    if has_examples or state["kept"] is not None:
        name = _only_name(entries, " examples", place)
        _require_name(name, spelling.examples_name(state["capacity"], recipe), recipe)
        old["kept"] = _filled(state["kept"], _branch(entries, (name,)), (*place, name))
    return old


def _with_stored_arrays(recipe: Recipe, entries: Entries, place: Path) -> Recipe:
    def arrays(name: str, like: dict[str, Any]) -> dict[str, Any]:
        return _filled(like, _branch(entries, (name,)), (*place, name))

    score_arrays = arrays("score_arrays", recipe.scorer.score.arrays)
    return recipe.with_arrays(score_arrays, arrays("rule_arrays", recipe.rule.arrays))


def _only_name(entries: Entries, marker: str, place: Path) -> str:
    """The name that spells out how the stored object was made."""
    names = {path[0] for path in entries if path and marker in path[0]}
    if len(names) != 1:
        raise ValueError(f"The checkpoint has no {marker.strip()} ... at {_in_words(place)}. {_ALIKE}")
    return names.pop()


def _require_name(stored_name: str, name: str, recipe: Recipe) -> None:
    if not spelling.is_old_name(stored_name, name, recipe):
        raise ValueError(f"The checkpoint holds {stored_name!r}, but like= is made for {name!r}. {_ALIKE}")
