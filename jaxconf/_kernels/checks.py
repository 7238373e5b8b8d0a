"""Checks on traced values, which a compiled trial carries out so that it fails where a plain one would.

A function calls `declare` where it would raise for concrete values. Only while a trial is being traced
does that leave anything behind, so no other program gets an effect. `checkify` then makes a result of
the checks. The program that runs every trial only says whether one failed; the one that says why carries the
offending arrays along, and is compiled if a trial fails.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify
from jax.extend.core import JaxprEqn, Primitive

from jaxconf._kernels import jaxprs
from jaxconf._kernels.retrace import PyTree, Traced, retrace, trace, transformed

_FLAGGING = "flagging"
_MODE = jax.make_user_context(None)  # part of the key by which jit remembers a trace
_IN_PLAIN_TRIAL = ContextVar("in_plain_trial", default=False)


def flagging() -> AbstractContextManager[None]:
    return _MODE(_FLAGGING)


def _explaining() -> AbstractContextManager[None]:
    # Checkify reports the failure that was traced first, so no earlier trace may be reused.
    return _MODE(object())


def are_wanted() -> bool:
    return _MODE.value is not None


def declare(valid: Array, explain: Callable[[PyTree], str], evidence: PyTree) -> None:
    """The trial fails unless `valid`. Its message is `explain(evidence)`, on NumPy arrays."""
    if _MODE.value == _FLAGGING:
        _flag(valid)
    else:
        checkify.debug_check(valid, _Message(explain), _as_jax_arrays(evidence))  # pyright: ignore[reportArgumentType]


@jax.jit
def _as_jax_arrays(evidence: PyTree) -> PyTree:
    """Under `vmap`, `jnp.asarray` would leave a batch of NumPy arrays, which checkify cannot index."""
    return jax.tree.map(jnp.copy, evidence)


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


def explainer(fn: Callable[..., PyTree], *like: PyTree) -> Callable[..., str]:
    """From arguments on which `fn` fails to the message of its first failed check. It compiles late."""

    @cache
    def compiled() -> tuple[Traced, jax.stages.Wrapped]:
        with _explaining():
            with_evidence = trace(fn, *like)
        checked = carried_out(with_evidence, like, lambda error: error)
        only_the_error = trace(lambda *args: checked(*args)[0], *like).never_hanging()
        return only_the_error, only_the_error.program()

    def explain(*args: PyTree) -> str:
        traced, program = compiled()
        text = traced.call(program, *args).get()
        if text is None:
            return "A value was bad in the trial's batch, but rounds otherwise when the trial runs alone."
        return text.removesuffix(" (`check` failed)")

    return explain


@contextmanager
def in_plain_trial() -> Iterator[None]:
    token = _IN_PLAIN_TRIAL.set(True)
    try:
        yield
    finally:
        _IN_PLAIN_TRIAL.reset(token)


def retrace_with_checks(fn: Callable[..., PyTree], *args: PyTree) -> Callable[..., PyTree]:
    """`retrace`, for a user's code. In a plain trial it raises where a compiled trial would fail."""
    if not _IN_PLAIN_TRIAL.get() or transformed(args):
        return retrace(fn, *args)
    with flagging():
        with_checks = trace(fn, *args)
    if transformed(with_checks.consts) or not can_be_carried_out(with_checks.computation):
        return retrace(fn, *args)
    checked = carried_out(with_checks, args, has_failed)
    program = checked.program()
    explain = explainer(fn, *args)

    def run(*args: PyTree) -> PyTree:
        failed, results = checked.call(program, *args)
        if failed:
            raise ValueError(explain(*args))
        return results

    return run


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
