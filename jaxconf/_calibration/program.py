"""Running a stage as one compiled program, and still raising on bad input."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import convert
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.tracing import is_tracer

T = TypeVar("T")

Evidence = Any  # a pytree of arrays, in which bad input shows as NaN or False

_SMALL = 2**15


def one_program(stage: Callable[..., tuple[T, Evidence]], *static: str) -> Callable[..., tuple[T, Evidence]]:
    """`stage`, with a first argument that says whether all the code that it runs is built in.

    Built-in code on concrete input is compiled whole. Bad values cannot raise in there, so if the evidence
    shows one, the stage runs again step by step, and the step that meets the value raises. The user's own
    code always runs step by step, since it may be NumPy.
    """

    def program(*args: Any, **options: Any) -> tuple[T, Evidence]:
        result, evidence = stage(*args, **options)
        return result, [_brief(x) for x in jax.tree.leaves(evidence)]

    program.__name__ = stage.__name__
    compiled = jax.jit(program, static_argnames=static)

    def run(built_in: bool, *args: Any, **options: Any) -> tuple[T, Evidence]:
        if built_in and not convert.traced(args):
            result, evidence = compiled(*args, **options)
            # Inside a caller's jit it comes back traced, and only the steps can look at the input.
            if all(not is_tracer(x) and _is_sound(x) for x in evidence):
                return result, ()
        return stage(*args, **options)

    return run


def _brief(x: Array) -> Array:
    """The host reads a small array sooner than XLA compiles a reduction of it."""
    if x.size <= _SMALL and jax.typeof(x).sharding.mesh.size <= 1:
        return x
    return int_sum(~x if x.dtype == bool else jnp.isnan(x), tuple(range(x.ndim))) == 0


def _is_sound(x: Array) -> bool:
    seen = np.asarray(x)
    return np.count_nonzero(seen if seen.dtype == bool else seen == seen) == seen.size
