"""Registering a dataclass as a pytree whose structure includes its class."""

import dataclasses
from typing import Any, TypeVar

import jax

T = TypeVar("T")

STATIC = {"static": True}  # the metadata of a field that belongs to the structure, and is no leaf


def pytree_dataclass(cls: type[T]) -> type[T]:
    """`jax.tree_util.register_dataclass`, with the same leaves, key paths and static fields.

    The structures of two classes registered that way compare equal if they have equally many fields. A jitted
    function that gets both then now and again runs one class's program on the other.
    """
    fields = dataclasses.fields(cls)  # pyright: ignore[reportArgumentType]
    static = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in static]
    keys = [jax.tree_util.GetAttrKey(name) for name in dynamic]

    def flatten(item: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(item, name) for name in dynamic], tuple(getattr(item, name) for name in static)

    def flatten_with_keys(item: T) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, options = flatten(item)
        return list(zip(keys, children, strict=True)), options

    def unflatten(options: tuple[Any, ...], children: Any) -> T:
        return cls(**dict(zip([*static, *dynamic], [*options, *children], strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls
