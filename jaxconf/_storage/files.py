"""One file that holds an object, says what it is, and checks itself."""

from pathlib import Path
from typing import Any

import jax

from jaxconf._calibration import spelling
from jaxconf._calibration.calibration import Calibration
from jaxconf._calibration.calibrator import Calibrator
from jaxconf._calibration.partition import Partitioned, arrays_by_name, partition
from jaxconf._calibration.stored import FORMAT, State, require_known_format
from jaxconf._files import tensor_file
from jaxconf._files.tensor_file import PathLike
from jaxconf._public import public_name, public_object
from jaxconf._storage.descriptions import describe, from_state, rebuild, state_of
from jaxconf._study.store import load_store
from jaxconf._study.trials import Trials, describe_trials, rebuild_trials
from jaxconf.rules import Rule

_WITH_A_RECIPE = Calibration, Calibrator


def save(path: PathLike, item: object) -> None:
    """Store a `Calibration`, a `Calibrator`, a stream's state, a `Comparison` or `Trials` in one file.

    The file is safetensors, with a JSON description in its metadata, and holds no pickle. It is written in
    one step, so a save that fails leaves an earlier file whole. Of a score or rule of your own it keeps the
    name and the arrays, and `load` needs the code again. For such a score it also keeps the outputs of eight
    calibration examples, with their targets if those are real numbers.

    Args:
        path: The file to write or replace. Its folder must exist.
        item: The object. What cannot be described, such as a state with a function in it, is refused.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp()) / "calibration.safetensors"
    >>> jc.save(path, jc.calibrate([[0.75, 0.25]], ["cat"], 0.5, classes=["cat", "dog"]))
    >>> calibration = jc.load(path)
    >>> jc.decode(calibration.predict([[0.125, 0.875]]), calibration.classes)
    [['dog']]
    """
    kind = public_name(type(item))
    if kind is None:
        raise TypeError(
            f"save(path, item) stores one of jaxconf's objects, such as a Calibration, got {type(item)}."
        )
    if isinstance(item, Trials):  # in the form of a store's parts
        description, arrays = describe_trials(item)
    else:
        arrays = {}
        description = describe(_state_without_code(item), type(item).__name__, arrays)
    tensor_file.write(path, {"format": FORMAT, "kind": kind, "state": description}, arrays)


def load(path: PathLike, *, score: Any = None, rule: Rule | None = None) -> Any:
    """Open what `save` wrote, or the finished part of a study that `compare_trials` keeps in a folder.

    It needs no template, and imports and runs nothing that the file names. A file that is damaged, or of a
    newer format, gets an error that says so.

    Args:
        path: The file, or the folder.
        score: The score, if it is your own code. Its arrays, and the floats among its leaves if it is a
            pytree, are taken from the file. It is refused unless it has the stored name and other options,
            and gives the stored examples their stored scores.
        rule: Likewise the rule, but with no examples.
    """
    if Path(path).is_dir():
        return load_store(path)
    description, arrays = tensor_file.read(path)
    require_known_format(description["format"])
    cls = public_object(description["kind"])
    if cls not in _WITH_A_RECIPE and (score is not None or rule is not None):
        raise TypeError(f"{path} holds a {cls.__name__}, which has no score or rule; leave them out.")
    if cls is Trials:
        return rebuild_trials(description["state"], arrays)
    state = rebuild(description["state"], arrays)
    if cls not in _WITH_A_RECIPE:
        return from_state(cls, state)

    state["score"] = _with_code(state["score"], score, "score")
    state["rule"] = _with_code(state["rule"], rule, "rule")
    item = from_state(cls, state)
    item._verify()
    return item


def _state_without_code(item: object) -> State:
    state = state_of(item)
    if isinstance(item, _WITH_A_RECIPE):
        return state | {"score": _without_code(state["score"]), "rule": _without_code(state["rule"])}
    return state


def _without_code(part: object) -> object:
    """A built-in score or rule as it is. Of the user's own, a dictionary with its name and its arrays."""
    partitioned = partition(part)
    if partitioned.built_in:
        return part
    return _name_and_arrays(partitioned)


def _name_and_arrays(part: Partitioned) -> State:
    return {"name": spelling.of_part(part), "arrays": arrays_by_name(part.arrays)}


def _with_code(stored: object, given: object, role: str) -> object:
    """The score or rule that the caller gave, with the stored arrays in it; or else the stored one."""
    if given is None and isinstance(stored, dict):
        raise ValueError(
            f"This file was made with a {role} of your own, {stored['name']}, and holds no code. Pass that "
            f"as load(path, {role}=...)."
        )
    if given is None:
        return stored

    entry = stored if isinstance(stored, dict) else _name_and_arrays(partition(stored))
    part = partition(given)
    names = list(arrays_by_name(part.arrays))
    if sorted(names) != sorted(entry["arrays"]):
        raise ValueError(
            f"This file was made with the {role} {entry['name']}, with the arrays {sorted(entry['arrays'])}. "
            f"{role}= is {spelling.of_part(part)}, with {sorted(names)}. Pass one that is made alike."
        )
    stored_arrays = jax.tree.structure(part.arrays).unflatten(entry["arrays"][name] for name in names)
    return part.with_arrays(stored_arrays).combined()
