"""Reading and rewriting a traced function: the sizes of its arrays, and its calls of LAPACK or Python."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxconf._kernels.blocks import size_or_inf

Computation = Jaxpr | ClosedJaxpr  # one class, in newer versions of JAX
Rewrite = Callable[[JaxprEqn], JaxprEqn | None]  # None drops an equation that has no results
C = TypeVar("C", bound=Computation)

_LAPACK = {
    *("cholesky", "geqp3", "geqrf", "householder_product", "lu", "ormqr", "qr"),
    *("eig", "eigh", "hessenberg", "schur", "svd", "tridiagonal"),
    *("triangular_solve", "tridiagonal_solve"),
}
# Such a JAX may hand a batch of matrices to the CPU's thread pool and wait for it on a thread of that pool.
# With as many batches at once as there are cores, no thread is left to do the work.
_BATCHES_CAN_HANG = jax.__version_info__ < (0, 11, 1)


def inner_computations(equation: JaxprEqn) -> list[Computation]:
    """The bodies of a loop, the branches of a condition, or the function that a call runs."""
    return [param for param in jax.tree.leaves(equation.params) if isinstance(param, Computation)]


def equations(computation: Computation) -> Iterator[JaxprEqn]:
    """Those of `computation`, and of every loop, branch and function inside it."""
    for equation in computation.eqns:
        yield equation
        for inner in inner_computations(equation):
            yield from equations(inner)


def map_equations(rewrite: Rewrite, computation: C) -> C:
    """`computation` with each of its own equations rewritten. To go deeper, `rewrite` calls `map_inside`."""
    if isinstance(computation, Jaxpr):
        rewritten = map(rewrite, computation.eqns)
        kept = [equation for equation in rewritten if equation is not None]
        is_high = computation.is_high or any(map(_is_high, kept))
        return cast(C, computation.replace(eqns=kept, is_high=is_high))
    # Only older versions of JAX get here, in which a ClosedJaxpr wraps a Jaxpr.
    return cast(C, computation.map_jaxpr(lambda wrapped: map_equations(rewrite, wrapped)))


def _is_high(equation: JaxprEqn) -> bool:
    """Whether JAX must expand it before lowering, as it may `jnp.frexp`. Its jaxpr has to say so."""
    return equation.primitive.is_high(*(x.aval for x in equation.invars), **equation.params)


def map_inside(rewrite: Rewrite, equation: JaxprEqn) -> JaxprEqn:
    """`equation`, with `map_equations` applied to its inner computations."""

    def rewritten(param: object) -> object:
        return map_equations(rewrite, param) if isinstance(param, Computation) else param

    params = dict(equation.params)
    for name, param in equation.params.items():
        if any(isinstance(leaf, Computation) for leaf in jax.tree.leaves(param)):
            params[name] = jax.tree.map(rewritten, param)
    return equation.replace(params=params)


def constants(computation: Computation) -> Iterator[object]:
    """The arrays and numbers that are fixed in it, at any depth."""
    if isinstance(computation, ClosedJaxpr):
        yield from computation.consts
    for equation in computation.eqns:
        yield from (x.val for x in equation.invars if isinstance(x, Literal))
        for inner in inner_computations(equation):
            yield from constants(inner)
    yield from (x.val for x in computation.outvars if isinstance(x, Literal))


def largest_array(computation: Computation) -> int:
    """The most elements in any array that it computes."""
    sizes = [1]
    for equation in equations(computation):
        sizes += [math.prod(getattr(result.aval, "shape", ())) for result in equation.outvars]
    return max(sizes, key=size_or_inf)


def calls_lapack(computation: Computation) -> bool:
    return any(equation.primitive.name in _LAPACK for equation in equations(computation))


def calls_python(computation: Computation) -> bool:
    if computation.effects:
        return True
    return any("callback" in equation.primitive.name for equation in equations(computation))


def can_hang_on_cpu(computation: Computation) -> bool:
    """Whether it gives LAPACK a batch of matrices, on a version of JAX in which that can hang."""
    return _BATCHES_CAN_HANG and any(map(_is_batched_lapack, equations(computation)))


def one_matrix_at_a_time(computation: C) -> C:
    """`computation` with a loop in place of each LAPACK call that `can_hang_on_cpu`."""
    if not can_hang_on_cpu(computation):
        return computation

    def rewrite(equation: JaxprEqn) -> JaxprEqn:
        if _is_batched_lapack(equation):
            return _looped(equation)
        if any(map(can_hang_on_cpu, inner_computations(equation))):
            return map_inside(rewrite, equation)
        return equation

    return map_equations(rewrite, computation)


def _is_batched_lapack(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _LAPACK:
        return False
    operands: list[Any] = [x.aval for x in equation.invars]
    if any(any(x.sharding.spec) for x in operands):  # a loop cannot walk an axis that a mesh has split
        return False
    return any(x.ndim > 2 for x in operands)


def _looped(equation: JaxprEqn) -> JaxprEqn:
    def loop(operands: list[Array]) -> Array | list[Array]:
        if any(x.ndim > 2 for x in operands):
            return lax.map(loop, operands)
        return equation.primitive.bind(*operands, **equation.params)

    (call,) = jax.make_jaxpr(jax.jit(loop))([x.aval for x in equation.invars]).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
