"""How one key reaches the stages of a calibration. What a key gives here is fixed for good."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType

import jax
import numpy as np
from jax import Array

# Folded into the caller's key, so that one key gives every stage independent draws. All are beyond any index
# that `jax.random.split` or `simulate` derives from it.
Stage = np.uint32
SCORING = Stage(0xC0000001)
PREDICTING = Stage(0xC0000002)
FITTING = Stage(0xC0000003)
THRESHOLDING = Stage(0xC0000004)
OWN_METHOD = Stage(0xC0000005)


def key_argument(function: object, key: Array | None, stage: Stage | None = None) -> dict[str, Array]:
    """The `key=` to call `function` with, if it takes one: that of `stage`, or without one `key` itself."""
    if key is None or not takes_key(function):
        return {}
    if stage is None:
        return {"key": jax.random.clone(key)}  # tails and outputs share one draw for each example
    return {"key": jax.random.fold_in(key, stage)}


def takes_key(function: object) -> bool:
    if not callable(function):
        return False
    try:
        _signature(function).bind_partial(key=None)
    except (TypeError, ValueError):
        return False
    return True


def requires(function: Callable[..., object], name: str) -> bool:
    """Whether `function` has a parameter of this name with no default."""
    parameter = _signature(function).parameters.get(name)
    return parameter is not None and parameter.default is parameter.empty


def _signature(function: Callable[..., object]) -> inspect.Signature:
    """Reading one costs as much as a small calibration, so those of the library's own are remembered."""
    plain = getattr(function, "__func__", function)
    if isinstance(plain, FunctionType) and (plain.__module__ or "").startswith("jaxconf."):
        return _remembered_signature(plain)
    return inspect.signature(function)


_remembered_signature = functools.cache(inspect.signature)
