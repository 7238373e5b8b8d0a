"""The library's objects as JSON and arrays, and back.

A description is a JSON value. None, booleans, integers, finite floats and text stand for themselves. Anything
else is an object whose `"type"` says how to rebuild it. Classes and functions are looked up among the
library's public ones, so rebuilding imports nothing and runs no code that a description could choose.
"""

import functools
import math
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert
from jaxconf._public import public_name, public_object

Json = Any
Arrays = dict[str, np.ndarray]

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered dict": OrderedDict}
_CONTAINER_NAMES = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}


def describe(x: Any, place: str, arrays: Arrays) -> Json:
    """The description of `x`. Its arrays are added to `arrays`, under names that start with `place`."""
    if type(x) is float and not math.isfinite(x):  # JSON has no word for these
        return {"type": "float", "value": str(x)}
    if x is None or type(x) in (bool, int, float, str):
        return x
    if isinstance(x, Array | np.ndarray | np.generic):
        return _describe_array(x, place, arrays)
    if isinstance(x, list | tuple) and type(x) in _CONTAINER_NAMES:
        items = [describe(item, f"{place}/{i}", arrays) for i, item in enumerate(x)]
        return {"type": _CONTAINER_NAMES[type(x)], "items": items}
    if isinstance(x, dict) and type(x) in _CONTAINER_NAMES:
        items = [[describe(k, place, arrays), describe(v, f"{place}/{k}", arrays)] for k, v in x.items()]
        return {"type": _CONTAINER_NAMES[type(x)], "items": items}
    if type(x) is functools.partial and not x.args:
        function = describe(x.func, place, arrays)
        return {"type": "partial", "function": function, "keywords": describe(x.keywords, place, arrays)}
    if callable(x) and not isinstance(x, type) and (name := public_name(x)):
        return {"type": "function", "name": name}
    if name := public_name(type(x)):
        return {"type": "object", "class": name, "state": describe(state_of(x), place, arrays)}
    raise TypeError(
        f"jaxconf.save cannot describe {place}, which is a {type(x).__name__}. It stores numbers, text, "
        "arrays and the library's own objects, in lists, tuples and dictionaries. For the rest, use pickle."
    )


def _describe_array(x: Any, place: str, arrays: Arrays) -> Json:
    if convert.traced(x):
        raise TypeError("jaxconf.save needs concrete values; call it outside jit and vmap.")
    if isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        words, impl = convert.key_to_host(x)
        return {"type": "key", "words": describe(words, place, arrays), "impl": impl}
    if x.dtype.kind in "OSUTMmc":
        raise TypeError(f"jaxconf.save stores arrays of real numbers, and {place} has the dtype {x.dtype}.")

    name = place
    while name in arrays:  # two keys of a dictionary can print alike
        name += "'"
    arrays[name] = np.asarray(x)
    if isinstance(x, Array):
        return {"type": "JAX array", "name": name, "weak": jax.typeof(x).weak_type}
    return {"type": "NumPy scalar" if isinstance(x, np.generic) else "NumPy array", "name": name}


def rebuild(description: Json, arrays: Arrays) -> Any:
    """The inverse of `describe`."""
    if not isinstance(description, dict):
        return description
    match description["type"]:
        case "float":
            return float(description["value"])
        case "NumPy array":
            return arrays[description["name"]]
        case "NumPy scalar":
            return arrays[description["name"]][()]
        case "JAX array":
            return _on_device(arrays[description["name"]], description["weak"])
        case "key":
            return convert.key_from_host((rebuild(description["words"], arrays), description["impl"]))
        case kind if kind in _SEQUENCES:
            return _SEQUENCES[kind](rebuild(item, arrays) for item in description["items"])
        case kind if kind in _MAPPINGS:
            return _MAPPINGS[kind]((rebuild(k, arrays), rebuild(v, arrays)) for k, v in description["items"])
        case "partial":
            function = rebuild(description["function"], arrays)
            return functools.partial(function, **rebuild(description["keywords"], arrays))
        case "function" if description["name"].startswith("jaxconf.scores."):
            return public_object(description["name"])
        case "object":
            return from_state(public_object(description["class"]), rebuild(description["state"], arrays))
    raise ValueError(f"The file holds a {description['type']} that this jaxconf does not know. Upgrade it.")


def _on_device(x: np.ndarray, is_weak: bool) -> Array:
    if jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
        raise TypeError(f"The file holds {x.dtype}, which JAX would round; set JAX_ENABLE_X64=1.")
    if is_weak and x.ndim == 0:  # it came from a Python number, and promotes as one
        return jnp.asarray(x.item())
    return jnp.asarray(x)


def state_of(x: Any) -> dict[str, Any]:
    """What a pickle would hold of one of the library's objects, so that one migration serves both."""
    if isinstance(x, tuple):
        return x._asdict()  # pyright: ignore[reportAttributeAccessIssue]
    return x.__getstate__() or {}


def from_state(cls: Any, state: dict[str, Any]) -> Any:
    if issubclass(cls, tuple):
        return cls(**state)
    x = object.__new__(cls)
    if hasattr(x, "__setstate__"):
        x.__setstate__(state)
    else:
        vars(x).update(state)
    return x
