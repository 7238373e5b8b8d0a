"""The public objects, and the import paths by which pickles name them.

A pickle must outlive any change to the private files, so it names the path that users import from. A class
keeps its true `__module__` all the same, by which `inspect` and editors find its source.
"""

import copyreg
import functools
import pkgutil
import sys
from types import FunctionType
from typing import Any

_PATHS: dict[object, str] = {}
_NEW: Any = vars(copyreg)["__newobj__"]


def publish(package: str) -> None:
    """Record the functions and classes in the `__all__` of `package`."""
    module = sys.modules[package]
    for name in module.__all__:
        item = getattr(module, name)
        _PATHS[item] = f"{package}:{name}"
        if isinstance(item, type):
            copyreg.pickle(item, _reduce)
        elif callable(item):
            item.__module__ = package


def is_built_in(x: object) -> bool:
    """Whether a function, or an object's very class, is one of the library's."""
    return (x if isinstance(x, FunctionType | type) else type(x)) in _PATHS


def public_name(x: object) -> str | None:
    """The name by which users import a function or a class, or None if it is not one of the library's."""
    path = _PATHS.get(x) if isinstance(x, FunctionType | type) else None
    return None if path is None else path.replace(":", ".")


def public_object(name: str) -> Any:
    """The inverse of `public_name`. It imports nothing."""
    for item in _PATHS:
        if public_name(item) == name:
            return item
    raise ValueError(f"This jaxconf has no {name}. Upgrade it to open what a later one has stored.")


class _Class:
    """In a pickle, a class by its public path."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (_PATHS[self.cls],)


class _New(functools.partial):
    """A class's `__new__`, which `copy` calls and a pickle names."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_NEW, _Class(self.args[0]))


def _reduce(x: object) -> Any:
    _, (cls, *arguments), *state = x.__reduce_ex__(2)
    return _New(_NEW, cls), tuple(arguments), *state
