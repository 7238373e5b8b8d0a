"""The stored state of a `Calibration` or a `Calibrator`, and its migration from every earlier format.

The state is a dictionary of NumPy arrays and plain values, with the score and the rule as the user gave them.
A pickle holds it as it is, `jaxconf.save` writes it out, and `jaxconf.upgrade` rebuilds it from a checkpoint.

| Format | What it added |
|---|---|
| 1 | A `Calibration` of a classifier, with one threshold or one for each class |
| 2 | Regions, rules, the `Calibrator`, and the arrays inside a score object |
| 3 | The names of the outputs' columns, and keys as plain numbers |
| 4 | `Checks`, classes, the keys of merged shards, and `-p` in place of `lac`'s `1 - p` |
"""

import dataclasses
import functools
import inspect
import math
from typing import Any

import jax
import numpy as np

from jaxconf import scores
from jaxconf._calibration import unsaturated
from jaxconf._calibration.checks import UNKNOWN_COUNT, Checks
from jaxconf._calibration.probe import Probe
from jaxconf._calibration.recipe import Recipe, make_recipe
from jaxconf._calibration.scorer import InputSignature
from jaxconf._inputs import convert
from jaxconf._kernels.label_ranks import PAIRWISE_LABELS
from jaxconf.rules import ByClass, Plain

FORMAT = 4

State = dict[str, Any]


def common_state(recipe: Recipe, checks: Checks) -> State:
    """The entries that a `Calibration` and a `Calibrator` share."""
    recipe = recipe.with_arrays(*jax.device_get((recipe.scorer.score.arrays, recipe.rule.arrays)))
    return {
        "format": FORMAT,
        "score": recipe.scorer.score.combined(),
        "rule": None if recipe.rule.cls is Plain else recipe.rule.combined(),
        "randomized": recipe.randomized,
        "classes": recipe.classes,
        "inputs": None if recipe.seen is None else dataclasses.asdict(recipe.seen),
        "checks": checks_state(checks),
    }


def checks_state(checks: Checks) -> State:
    checks = jax.device_get(checks)
    return vars(checks) | {"probe": None if checks.probe is None else dict(vars(checks.probe))}


def recipe_of(state: State) -> Recipe:
    recipe = make_recipe(state["score"], state["rule"], state["randomized"], state.get("classes"))
    if state["inputs"] is None:
        return recipe
    return dataclasses.replace(recipe, seen=InputSignature(**state["inputs"]))


def checks_of(state: State) -> Checks:
    entries = state["checks"]
    probe = None if entries["probe"] is None else Probe(**entries["probe"])
    return Checks(**(entries | {"probe": probe}))


def require_known_format(number: int) -> None:
    if number > FORMAT:
        raise ValueError(
            f"This was stored in format {number}, and this jaxconf knows formats up to {FORMAT}. Upgrade it."
        )


def upgraded(state: State) -> State:
    """A state of any format, in today's."""
    require_known_format(state["format"])
    if state["format"] == 1:
        state = _from_format_1(state)
    if state["format"] < 4:
        state = _from_format_2_or_3(state)
    return state


def _from_format_1(state: State) -> State:
    threshold, alpha, arrays = state["arrays"]
    recipe = state["recipe"]
    score = recipe["score"]
    keywords = dict(recipe["options"]) | arrays
    return {
        "format": 2,
        "threshold": threshold_from_format_1(threshold, score, recipe["num_labels"]),
        "alpha": alpha,
        "score": functools.partial(score, **keywords) if keywords else score,
        "rule": ByClass() if recipe["class_conditional"] else None,
        "randomized": recipe["randomized"],
        "inputs": {"dtype": recipe["dtype"], "num_labels": recipe["num_labels"]},
    }


def threshold_from_format_1(threshold: np.ndarray, score: Any, num_labels: int | None) -> np.ndarray:
    """A threshold that admits every label that it admitted when `aps` and `raps` added long rows in floats.

    They summed chunks of sqrt(K) labels and then the chunks, so the mass could be short by sqrt(K) `eps` of
    itself. The rest of the allowance covers the grid, and the roundings that follow the sum.
    """
    if score is None or num_labels is None or num_labels <= PAIRWISE_LABELS:
        return threshold
    score = inspect.unwrap(score)
    is_users = getattr(score, "__module__", None) != scores.__name__  # so it may call one of them
    if not (is_users or score is scores.aps or score is scores.raps):
        return threshold
    eps = float(jax.numpy.finfo(threshold.dtype).eps)
    allowance = (abs(threshold) * (math.isqrt(num_labels) + 8) + 2) * eps
    return np.where(np.isfinite(threshold), threshold + allowance, threshold).astype(threshold.dtype)


def _from_format_2_or_3(state: State) -> State:
    """The recipe that a state comes with is taken to be the right one. All else is left unchecked."""
    state = state | {"format": 4, "classes": state.get("classes")}
    recipe = recipe_of(state)
    checks = Checks.of_no_examples(recipe)
    num_examples = UNKNOWN_COUNT

    if "threshold" in state:
        if recipe.is_negated:
            state["threshold"] = recipe.map_scores(unsaturated.from_lac, state["threshold"])
        is_bad = isinstance(state["threshold"], np.ndarray) and np.isnan(state["threshold"]).any()
        checks = checks.and_valid(not (recipe.rule.built_in and is_bad))
    else:
        if recipe.is_negated and state["kept"] is not None:
            state["kept"] = state["kept"] | {"scores": unsaturated.from_lac(state["kept"]["scores"])}
        if recipe.scorer.unit == "examples":
            num_examples = state["count"]
        key = convert.key_from_host(state.pop("key"))
        state["keys"] = state["key_impl"] = None
        if key is not None:
            words, state["key_impl"] = convert.key_to_host(key)
            state["keys"] = words[None]

    checks = dataclasses.replace(checks, num_examples=np.array(num_examples, np.int32))
    return state | {"checks": checks_state(checks)}
