"""Compiling a user's code as it is now.

`jax.jit` knows a function by its identity, so one whose attributes or globals have changed goes on running as
it was. A user who called no `jit` has no reason to expect that. Tracing takes a tenth as long as compiling,
so their code is traced again, and a program is reused only if its whole lowered module is the same.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxconf._kernels.tracing import is_tracer


def retrace(fn: Callable[..., Any], *args: Any, devices: Hashable = None) -> Callable[..., Any]:
    """`fn` as it is now, compiled for arguments with the structure, shapes and placement of `args`.

    The arrays that it closes over become arguments of the program, so new data compiles nothing.
    `devices` must tell apart any meshes that `fn` closes over, since a module gives only their shapes.
    """
    traced = trace(fn, *args)
    if transformed(traced.consts, args):  # the caller's transform compiles it
        return functools.partial(traced.call, traced.program())
    return functools.partial(traced.call, lower(traced, *args, devices=devices)())


def transformed(*values: Any) -> bool:
    """Whether a caller's `jit` is tracing this, or any transform has traced one of the values."""
    return any(is_tracer(x) for x in jax.tree.leaves((values, jax.device_put(0))))


class Traced(NamedTuple):
    """What a function computed when it was traced. Calling it repeats that, without the user's Python."""

    jaxpr: Jaxpr
    consts: list[Any]  # the arrays that it closed over
    shapes: Any  # of its results

    def __call__(self, *args: Any) -> Any:
        return self.call(self._evaluate, *args)

    def program(self) -> Any:
        """A new jitted function of the constants and the arguments' leaves."""
        # Unused inputs are kept, so that the module says which ones it reads.
        return jax.jit(lambda consts, leaves: self._evaluate(consts, leaves), keep_unused=True)

    def call(self, program: Callable[..., list[Any]], *args: Any) -> Any:
        return jax.tree.structure(self.shapes).unflatten(program(self.consts, jax.tree.leaves(args)))

    def _evaluate(self, consts: list[Any], leaves: list[Any]) -> list[Any]:
        return jaxpr_as_fun(ClosedJaxpr(self.jaxpr, consts))(*leaves)


def trace(fn: Callable[..., Any], *args: Any) -> Traced:
    closed, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
    return Traced(closed.jaxpr, list(closed.consts), shapes)


def lower(traced: Traced, *args: Any, devices: Hashable = None) -> Callable[[], jax.stages.Compiled]:
    """A function that compiles `traced.program()`, or finds it compiled. Any thread may call it."""
    lowered = traced.program().lower(traced.consts, jax.tree.leaves(args))
    text, inputs = lowered.as_text(), jax.tree.leaves((traced.consts, args))
    if "callback" in text:  # a module does not say which Python function it calls
        return lowered.compile
    homes = tuple(x.sharding if getattr(x, "committed", False) else None for x in inputs)
    used = jax.sharding.get_abstract_mesh(), jax.config.values["jax_default_device"], devices
    types = tuple(map(jax.typeof, inputs)), len(traced.consts)
    identity = hashlib.sha256(text.encode()).digest(), homes, used, types
    return functools.partial(_compile, _Module(lowered, identity))


@dataclass(frozen=True)
class _Module:
    lowered: jax.stages.Lowered = field(compare=False)
    identity: Hashable


@functools.lru_cache(64)
def _compile(module: _Module) -> jax.stages.Compiled:
    return module.lowered.compile()
