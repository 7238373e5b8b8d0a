"""Taking a score or rule apart: into its arrays, which JAX traces and stores, and the static rest.

The arrays keep the names that they have in the user's object, since checkpoints store them under those.

| Where a value stands | What is traced and stored |
|---|---|
| In a pytree: a module, a registered dataclass, a `jax.tree_util.Partial` | Its arrays and Python floats |
| Bound by `functools.partial` | Arrays, and lists or dictionaries of nothing but numbers and arrays |
| In a closure, or in an object that is no pytree | Nothing |
"""

import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxconf._inputs import convert
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._public import is_built_in

Arrays = dict[str, Any]  # for each keyword, its array or a container of arrays
PyTreeDef = Any  # JAX does not declare that class to type checkers
SELF = "__self__"  # the entry for an object's own arrays, beside those of its keywords


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Partitioned:
    """A score or rule, as `partition` returns it. Those with equal static parts share compiled programs.

    Attributes:
        body: The static part of the function or object itself.
        options: The static parts of the keywords that `functools.partial` has bound to it, by name.
        built_in: Whether all the code that it runs is the library's, which exports it in an `__all__`.
        arrays: Private copies of its arrays.
    """

    body: object
    options: tuple[tuple[str, object], ...]
    built_in: bool
    arrays: Arrays = field(compare=False)

    @property
    def cls(self) -> type:
        """The class of the object."""
        if isinstance(self.body, StaticTree):
            return self.body.classes[0]
        return type(unwrapped(self.body))

    def combined(self) -> Any:
        """The score or rule, in one piece again."""
        function, keywords = self.function_and_keywords()
        if keywords:
            return functools.partial(function, **keywords)
        return function

    def function_and_keywords(self) -> tuple[Any, dict[str, Any]]:
        """The function or object, and the keywords to call it with."""
        keywords = _closed(self.arrays) if self.arrays else {}
        for name, static in (*self.options, (SELF, self.body)):
            if isinstance(static, StaticTree):
                keywords[name] = _closed(static.filled(self.arrays.get(name, {})))
            else:
                keywords[name] = unwrapped(static)
        function = keywords.pop(SELF)
        return function, keywords

    def with_arrays(self, arrays: Arrays) -> "Partitioned":
        return replace(self, arrays=arrays)

    def tree_flatten(self) -> tuple[tuple[Arrays], "Partitioned"]:
        arrays = jax.tree.map(_safe_from_wrapping, self.arrays)
        options = []
        for name, option in self.options:
            # The numbers bound to a built-in score enter a program as data, so that tuning compiles nothing.
            if self.built_in and isinstance(option, float | int | np.number):
                arrays[name] = option
            else:
                options.append((name, option))
        return (arrays,), replace(self, options=tuple(options), arrays={})

    @classmethod
    def tree_unflatten(cls, static: "Partitioned", children: tuple[Arrays]) -> "Partitioned":
        return static.with_arrays(children[0])


def partition(whole: object) -> Partitioned:
    """Take apart a function, a `functools.partial`, a module or any other object."""
    if whole is None or isinstance(whole, FunctionType):
        return Partitioned(whole, (), _is_built_in(whole), {})

    body = whole
    keywords = {}
    if isinstance(whole, functools.partial) and not whole.args:
        body = whole.func
        keywords = dict(whole.keywords)
    if keywords.pop("key", None) is not None:
        raise ValueError("score has a key bound to it, which predict would reuse; pass it as key=.")

    arrays: Arrays = {}
    static = {}
    for name, value in (keywords | {SELF: body}).items():
        if name != SELF and _is_all_data(value):
            arrays[name] = _opened(value)
            continue
        static[name], data = _take_apart(value, is_option=name != SELF)
        if data:
            arrays[name] = data
    static_body = static.pop(SELF)
    options = tuple(sorted(static.items()))
    return Partitioned(static_body, options, _is_built_in(body), jax.tree.map(_private_copy, arrays))


def _is_all_data(option: object) -> bool:
    """Whether an option is an array, or a list or dictionary of nothing but numbers and arrays."""
    if not isinstance(option, list | dict):
        return is_array(option)
    return all(is_array(x) or isinstance(x, int | float | np.number) for x in jax.tree.leaves(option))


def arrays_by_name(arrays: Arrays) -> dict[str, Any]:
    """The leaves of `Partitioned.arrays` in their order, each under its path."""
    leaves = jax.tree.leaves_with_path(arrays)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def _take_apart(value: object, is_option: bool) -> tuple[object, Arrays]:
    """The static part of one object, and its data by name."""
    tree = _opened(value)
    if not is_pytree(tree):
        return _hashable(value), {}
    static, data = StaticTree.of(tree)
    is_tuple_of_numbers = isinstance(value, tuple) and not any(map(is_array, data.values()))
    if is_option and is_tuple_of_numbers:  # it may be a shape, and a checkpoint's names spell it out
        return _hashable(value), {}
    return static, data


@dataclass(frozen=True)
class StaticTree:
    """A pytree without its data, which are the arrays and the Python floats among its leaves.

    Attributes:
        structure: That of the pytree.
        classes: Those of its nodes. JAX alone can find the structures of two different dataclasses equal.
        names: For each leaf its name if it is data, and otherwise None.
        static_leaves: The leaves that are not data, in their order.
    """

    structure: PyTreeDef
    classes: tuple[type, ...]
    names: tuple[str | None, ...]
    static_leaves: tuple[object, ...]

    @classmethod
    def of(cls, tree: object) -> tuple["StaticTree", Arrays]:
        paths_and_leaves, structure = jax.tree.flatten_with_path(tree)
        names = []
        data = {}
        static_leaves = []
        for path, leaf in paths_and_leaves:
            if is_array(leaf) or type(leaf) is float:
                name = jax.tree_util.keystr(path, simple=True, separator=" ")
                names.append(name)
                data[name] = leaf
            else:
                names.append(None)
                static_leaves.append(_hashable(leaf))
        return cls(structure, _node_classes(structure), tuple(names), tuple(static_leaves)), data

    def filled(self, data: Arrays) -> Any:
        """The pytree, with these data in it."""
        static_leaves = map(unwrapped, self.static_leaves)
        leaves = [next(static_leaves) if name is None else data[name] for name in self.names]
        return self.structure.unflatten(leaves)


def _node_classes(structure: PyTreeDef) -> tuple[type, ...]:
    node = structure.node_data()
    if node is None:
        return ()
    classes = [node[0]]
    for child in structure.children():
        classes.extend(_node_classes(child))
    return tuple(classes)


@pytree_dataclass
@dataclass(frozen=True)
class BoundCall:
    """A partial or a bound method as a pytree, so that the arrays in its function are leaves too."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    was_pytree: bool = field(metadata=STATIC)  # as a `jax.tree_util.Partial` is


@dataclass(frozen=True)
class StaticFloat:
    """A float bound by `functools.partial`. It stays a Python number, which its function may need."""

    value: float


@jax.tree_util.register_pytree_with_keys_class
class DictInOrder(dict[Any, Any]):
    """A dictionary whose keys JAX does not sort. A score may depend on their order."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[Any, ...], values: Iterable[Any]) -> "DictInOrder":
        return cls(zip(keys, values, strict=True))


def _opened(tree: object) -> Any:
    """`tree`, with a `BoundCall` for each partial or method of a pytree, and its dicts as `DictInOrder`."""

    def open_node(x: Any) -> Any:
        if type(x) is dict:
            return DictInOrder({key: _opened(value) for key, value in x.items()})
        if inspect.ismethod(x) and is_pytree(x.__self__):
            return BoundCall(x.__func__, (_opened(x.__self__),), {}, was_pytree=False)
        if not isinstance(x, functools.partial):
            return x
        was_pytree = isinstance(x, Partial)

        def open_argument(value: object) -> Any:
            if type(value) is float and not was_pytree:
                return StaticFloat(value)
            return _opened(value)

        args = tuple(map(open_argument, x.args))
        keywords = {name: open_argument(value) for name, value in x.keywords.items()}
        return BoundCall(_opened(x.func), args, keywords, was_pytree)

    return jax.tree.map(
        open_node, tree, is_leaf=lambda x: type(x) is dict or isinstance(x, functools.partial)
    )


def _closed(tree: object) -> Any:
    """The inverse of `_opened`."""

    def close_node(x: object) -> object:
        if isinstance(x, StaticFloat):
            return x.value
        if isinstance(x, DictInOrder):
            return {key: _closed(value) for key, value in x.items()}
        if not isinstance(x, BoundCall):
            return x
        function, args, keywords = _closed((x.function, x.args, x.keywords))
        make_partial = Partial if x.was_pytree else functools.partial
        return make_partial(function, *args, **keywords)

    return jax.tree.map(close_node, tree, is_leaf=lambda x: isinstance(x, BoundCall | DictInOrder))


class ByIdentity:
    """An object that has no hash. It equals itself alone, as most objects do."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _hashable(x: object) -> object:
    """JAX hashes and compares what is static. The object is not copied: `Checks` notices if it changes."""
    try:
        hash(x)
    except TypeError:
        return ByIdentity(x)
    return x


def unwrapped(static: object) -> Any:
    """The object that a static leaf stands for."""
    return static.value if isinstance(static, ByIdentity) else static


def is_array(x: object) -> bool:
    return isinstance(x, Array | np.ndarray)


def is_pytree(x: object) -> bool:
    """Whether JAX looks inside `x`."""
    return x is not None and not jax.tree_util.all_leaves([x])


def _is_built_in(x: object) -> bool:
    if x is None:
        return True
    return is_built_in(x) and _is_built_in(getattr(x, "base", None))  # `Joint` may wrap the user's own score


def _private_copy(x: object) -> object:
    """The caller may change a NumPy array in place, or donate a JAX one to a training step."""
    if isinstance(x, np.ndarray):
        return x.copy()
    if isinstance(x, Array):
        return jnp.copy(x)
    return x


def _safe_from_wrapping(x: object) -> object:
    """`jit` would wrap large integers around."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        return convert.array(x, "")
    return x


NO_SCORE = partition(None)  # that of outputs which are scores already
