"""Compiling a user's code as it is now.

`jax.jit` knows a function by its identity, so one whose attributes or globals have changed goes on running as
it was. A user who called no `jit` has no reason to expect that. So their code is traced and compiled in every
call, and nothing here outlives the call. JAX's persistent cache spares the compiling, if it is on.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxconf._kernels.jaxprs import one_matrix_at_a_time
from jaxconf._kernels.tracing import is_tracer

PyTree = Any


def retrace(fn: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """`fn` as it is now, jitted for arguments with the structure and shapes of `args`."""
    traced = trace(fn, *args)
    return functools.partial(traced.call, traced.program())


def transformed(*values: PyTree) -> bool:
    """Whether a caller's `jit` is tracing this, or any transform has traced one of the values."""
    probe = jax.device_put(0)  # under jit, any operation gives a tracer
    return any(is_tracer(x) for x in jax.tree.leaves((values, probe)))


class Traced(NamedTuple):
    """What a function computed when it was traced. Calling it repeats that, without the user's Python."""

    computation: ClosedJaxpr
    consts: list[Array]  # the arrays that it closed over
    shapes: PyTree  # of its results

    def __call__(self, *args: PyTree) -> PyTree:
        return self.call(self._evaluate, *args)

    def program(self) -> jax.stages.Wrapped:
        """A new jitted function of `consts` and the arguments' leaves, so that no data is compiled in."""
        return jax.jit(lambda consts, leaves: self._evaluate(consts, leaves))

    def lower(self, *args: PyTree) -> jax.stages.Lowered:
        """`program()`, ready for any thread to compile."""
        return self.program().lower(self.consts, jax.tree.leaves(args))

    def call(self, program: Callable[..., list[Array]], *args: PyTree) -> PyTree:
        """The function's results, from `program()` or its compiled form."""
        results = program(self.consts, jax.tree.leaves(args))
        return jax.tree.structure(self.shapes).unflatten(results)

    def never_hanging(self) -> "Traced":
        """With a loop in place of each LAPACK call that could hang a CPU."""
        return self._replace(computation=one_matrix_at_a_time(self.computation))

    def _evaluate(self, consts: list[Array], leaves: list[Array]) -> list[Array]:
        return jaxpr_as_fun(self.computation.replace(consts=consts))(*leaves)


def trace(fn: Callable[..., PyTree], *args: PyTree) -> Traced:
    leaves, structure = jax.tree.flatten(args)

    # JAX remembers the trace of a function that it has seen, so it gets a new one. It also keeps the
    # structure of the arguments for good, and a `Partial` among them holds a function with all its data.
    def of_leaves(*leaves: Array) -> PyTree:
        return fn(*structure.unflatten(leaves))

    computation, shapes = jax.make_jaxpr(of_leaves, return_shape=True)(*leaves)
    consts = [_new_view(x) for x in computation.consts]
    return Traced(computation.replace(consts=consts), consts, shapes)


def _new_view(const: Array) -> Array:
    """The same numbers, without a reference to the object that JAX made for a NumPy array.

    JAX rounds a 64-bit array once, and hands out that object for as long as it lives, even if the array has
    changed since. A finished program that waits for the garbage collector must not keep it alive.
    """
    if isinstance(const, np.ndarray):
        return np.asarray(const).view(type(const))
    return const
