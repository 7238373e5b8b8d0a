"""Copies of the objects in a score or rule that are no pytrees."""

import copy
import io
import pickle
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import numpy as np
from jax import Array

_PLAIN_DATA = int, float, complex, str, bytes, tuple, list, dict, frozenset, np.ndarray, np.generic, np.dtype


@dataclass(frozen=True)
class Snapshot:
    """A copy of an object that is no pytree. Copies of equal contents are equal, and so share programs."""

    value: Any = field(compare=False)
    contents: bytes

    @staticmethod
    def of(x: object) -> Any:
        if x is None or isinstance(x, int | float | str | np.generic) or _is_shared(x):
            return x
        pickler = _Contents(contents := io.BytesIO())
        pickler.shared = {}
        pickler.dump(x)
        return Snapshot(copy.deepcopy(x, dict(pickler.shared)), contents.getvalue())


class _Contents(pickle.Pickler):
    shared: dict[int, object]  # what a copy shares with the original

    def persistent_id(self, obj: object) -> int | None:
        if not _is_shared(obj):
            return None
        self.shared[id(obj)] = obj
        return id(obj)


def _is_shared(x: Any) -> bool:
    """Whether `x` is code, a JAX array or a sentinel, or something like a lock that Python cannot copy."""
    if x is None or isinstance(x, _PLAIN_DATA):
        return False
    if isinstance(x, ModuleType | Array | jax.stages.Wrapped) or type(x) is object:
        return True
    try:
        return copy.copy(x) is x
    except Exception:  # each such class refuses in its own way
        return True
