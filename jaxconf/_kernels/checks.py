"""Checks on traced values, which a compiled trial carries out so that it fails where a plain one would.

A function calls `declare` where it would raise for concrete values. Only inside `flagging` or `explaining`
does that leave anything in the trace, so no other program gets an effect. `checkify` then makes a result of
the checks. The program that runs every trial only says whether one failed; the one that says why carries the
offending arrays along, and is compiled if a trial fails.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify
from jax.extend.core import JaxprEqn, Primitive

from jaxconf._kernels import jaxprs
from jaxconf._kernels.retrace import PyTree, Traced, trace

_FLAGGING = "flagging"
_MODE = jax.make_user_context(None)  # part of the key by which jit remembers a trace


def flagging() -> AbstractContextManager[None]:
    return _MODE(_FLAGGING)


def explaining() -> AbstractContextManager[None]:
    # Checkify reports the failure that was traced first, so no earlier trace may be reused.
    return _MODE(object())


def are_wanted() -> bool:
    return _MODE.value is not None


def declare(valid: Array, explain: Callable[[PyTree], str], evidence: PyTree) -> None:
    """The trial fails unless `valid`. Its message is `explain(evidence)`, on NumPy arrays."""
    if _MODE.value == _FLAGGING:
        _flag(valid)
    else:
        checkify.debug_check(valid, _Message(explain), jax.tree.map(jnp.asarray, evidence))  # pyright: ignore[reportArgumentType]


@jax.jit
def _flag(valid: Array) -> None:
    """Checkify numbers each check that it traces. One trace keeps the programs fit for JAX's caches."""
    checkify.debug_check(valid, "")


@dataclass(frozen=True)
class _Message:
    """What checkify takes for a format string."""

    explain: Callable[[PyTree], str]

    def format(self, evidence: PyTree) -> str:
        return self.explain(jax.tree.map(np.asarray, evidence))


def has_failed(error: checkify.Error) -> Array:
    (flags, *_), _ = error.tree_flatten()  # one for each kind of check
    failed = jnp.zeros((), bool)
    for flag in flags.values():
        failed |= jnp.any(flag)
    return failed


def message(error: checkify.Error) -> str | None:
    """That of the first check that failed."""
    text = error.get()
    return text and text.removesuffix(" (`check` failed)")


def can_be_carried_out(computation: jaxprs.Computation) -> bool:
    """Whether checkify accepts it. It cannot carry a result out of a `while_loop` under `vmap`."""
    for equation in jaxprs.equations(computation):
        if equation.primitive.name == "while" and equation.effects:
            (condition,) = equation.params["cond_jaxpr"].out_avals
            if condition.shape:
                return False
    return True


def any_are_left(computation: jaxprs.Computation) -> bool:
    """Whether it holds checks that nothing will carry out, such as those inside a `custom_vmap`."""
    return any(equation.primitive.name == "check" for equation in jaxprs.equations(computation))


# Stands in for an equation that checkify is not to look into. It is never run.
_SEALED = Primitive("sealed")
_SEALED.multiple_results = True
_SEALED.def_abstract_eval(lambda *operands, number, results: list(results))


def carried_out(traced: Traced, args: tuple[PyTree, ...], read: Callable[[checkify.Error], PyTree]) -> Traced:
    """A function that returns `read(error)` and the results of `traced`.

    Checkify traces every inner function again, and refuses any vmapped `while_loop`. So whatever holds no
    check is sealed while it works.
    """
    originals: list[JaxprEqn] = []

    def seal(equation: JaxprEqn) -> JaxprEqn:
        if not jaxprs.inner_computations(equation):
            return equation
        if equation.effects:
            return jaxprs.map_inside(seal, equation)
        params = {"number": len(originals), "results": tuple(x.aval for x in equation.outvars)}
        originals.append(equation)
        return equation.replace(primitive=_SEALED, params=params)

    def unseal(equation: JaxprEqn) -> JaxprEqn | None:
        if equation.primitive.name == "dce_sink":  # checkify leaves it in loops; JAX 0.10 cannot vmap it
            return None
        if equation.primitive is not _SEALED:
            return jaxprs.map_inside(unseal, equation)
        original = originals[equation.params["number"]]
        return original.replace(invars=equation.invars, outvars=equation.outvars)

    sealed = traced._replace(computation=jaxprs.map_equations(seal, traced.computation))

    def checked(*args: PyTree) -> tuple[PyTree, PyTree]:
        error, results = checkify.checkify(lambda: sealed(*args))()
        return read(error), results

    result = trace(checked, *args)
    return result._replace(computation=jaxprs.map_equations(unseal, result.computation))
