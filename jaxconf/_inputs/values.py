"""Rules on values. Each is one predicate, which raises for concrete input and gives NaN for traced input.

A predicate uses operators and methods only, so that it runs on NumPy and JAX arrays alike. NaN fails it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs.convert import MAX_EXAMPLES, traced
from jaxconf._kernels import checks
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.blocks import int_sum

Predicate = Callable[..., Array]


class Masking(Enum):
    """Stands in for the mask of a function that has no `where=`, so that its errors do not advise one."""

    NOT_OFFERED = "not offered"


NOT_OFFERED = Masking.NOT_OFFERED
Where = Array | Masking | None  # None if the function has a `where=`, and the caller left it out

_LARGEST_ON_HOST = 2**17  # up to this size NumPy checks a device array sooner than JAX, and compiles nothing


@dataclass(frozen=True)
class Requirement:
    """A rule, in code and in words.

    Attributes:
        holds: True for each valid entry, or row, of its first argument. Further arguments are bounds.
        wanted: What follows "x must" in the message, with `{}` for each bound.
        remedy: What to do about it, or a function from the unmasked values and the bounds to that.
    """

    holds: Predicate
    wanted: str
    remedy: str | Callable[..., str] = ""

    def require(self, x: Array, name: str, *bounds: Array | float, where: Where = NOT_OFFERED) -> Array:
        """Raise if a concrete entry breaks the rule. Return `x`, with NaN for each traced one that does."""
        self.check(x, name, *bounds, where=where)
        if not traced(x, bounds, where):
            return x
        with jax.numpy_dtype_promotion("standard"):
            return jnp.where(self.holds(x, *bounds), x, jnp.nan)

    def check(self, x: Array, name: str, *bounds: Array | float, where: Where = NOT_OFFERED) -> Array:
        """The raising half of `require`, for a kernel that applies `holds` itself or passes NaN on."""
        holds_everywhere = everywhere(self.holds, x, *bounds, where=mask_of(where))
        is_traced = holds_everywhere is None
        if is_traced and checks.are_wanted():
            self._declare(x, name, bounds, where)
        if is_traced or holds_everywhere:
            return x
        raise ValueError(self._complaint(x, name, bounds, where))

    def _declare(self, x: Array, name: str, bounds: tuple[Array | float, ...], where: Where) -> None:
        """Make the compiled trial that is being traced fail where `check` would raise."""
        without_mask = NOT_OFFERED if where is NOT_OFFERED else None

        def explain(evidence: tuple[Array, tuple[Array, ...], Array | None]) -> str:
            x, bounds, mask = evidence
            if everywhere(self.holds, x, *bounds, where=mask):  # NumPy can round otherwise than XLA
                return f"{name} must {self.wanted.format(*bounds)}."
            return self._complaint(x, name, bounds, without_mask if mask is None else mask)

        with jax.numpy_dtype_promotion("standard"):
            broken = _broken_on_device(self.holds, x, bounds, mask_of(where))
        checks.declare(~broken, explain, evidence=(x, bounds, mask_of(where)))

    def _complaint(self, x: Array, name: str, bounds: tuple[Array | float, ...], where: Where) -> str:
        """The message for concrete values that break the rule."""
        message = f"{name} must {self.wanted.format(*bounds)}"
        if _spans_processes(x):
            return f"{message}."

        counted = np.asarray(x)
        mask = mask_of(where)
        if mask is not None:
            counted = counted[np.asarray(mask)]

        has_nan = (counted != counted).any()
        if has_nan:
            remedy = "drop them" if where is NOT_OFFERED else "mask them out with where="
            return f"{name} contains NaN or missing values; repair those examples, or {remedy}."

        valid = self.holds(counted, *jax.device_get(bounds))
        # A rule on whole rows has no single value to show.
        if valid.shape == counted.shape:
            message += f", got {float(counted[~valid][0]):g}"
        remedy = self.remedy(counted, *bounds) if callable(self.remedy) else self.remedy
        return f"{message}. {remedy}".rstrip()


def mask_of(where: Where) -> Array | None:
    """The mask, if the function has a `where=` and was given one."""
    return None if isinstance(where, Masking) else where


def _spans_processes(x: Array) -> bool:
    """Whether part of `x` lies with another process, so that NumPy cannot read it."""
    return not getattr(x, "is_fully_addressable", True)


@np.errstate(invalid="ignore")
def everywhere(holds: Predicate, x: Array, *bounds: Array | float, where: Array | None = None) -> bool | None:
    """Whether a predicate is true on all the unmasked rows. None if they are traced."""
    if traced(x, bounds, where):
        return None

    if isinstance(x, Array) and (x.size > _LARGEST_ON_HOST or _spans_processes(x)):
        broken = _broken_on_device(holds, x, bounds, where)
        # Inside a caller's jit this comes back traced, and only NumPy can look at a closed-over array.
        if not traced(broken):
            return not broken

    valid = holds(np.asarray(x), *map(np.asarray, bounds))
    if where is not None:
        valid = valid[np.asarray(where)]
    return int(np.count_nonzero(valid)) == valid.size  # quicker than all() on short arrays


@jax.jit(static_argnums=0)
def _broken_on_device(holds: Predicate, x: Array, bounds: tuple[Array, ...], where: Array | None) -> Array:
    broken = ~jnp.atleast_1d(holds(x, *bounds))
    if where is not None:
        broken = broken & append_axes(where, broken.ndim - where.ndim)
    return (int_sum(broken) > 0).any()


def filled(x: Array, where: Array | None, value: int) -> Array:
    """`x` with `value`, which every score accepts, for the masked examples. Host data stays on the host."""
    if where is None:
        return x
    counted = append_axes(where, x.ndim - where.ndim)
    filler = np.array(value, x.dtype)
    if isinstance(x, Array) or traced(where):
        return jnp.where(counted, x, filler)
    return cast(Array, np.where(counted, x, filler))


RENUMBER = "with jaxconf.encode(values, classes)"

_IGNORE_MARKS = {-1, -100, 255}  # what data sets commonly put in place of a label that does not count


def _index_remedy(numbers: np.ndarray, last: int) -> str:
    if (numbers % 1 != 0).any():
        return "They must be whole numbers; for real targets, use a score from jaxconf.regression."
    outside = set(np.unique(numbers[(numbers < 0) | (numbers > last)]).tolist())
    if numbers.min() >= 1 and outside == {last + 1}:
        return "They look 1-based: subtract 1."
    if outside <= _IGNORE_MARKS:
        return "Number them from 0, or leave out the examples that this value marks, as where= does."
    return f"Number them from 0 {RENUMBER}; for labels, calibrate also takes classes=."


def _is_index(x: Array, last: int) -> Array:
    in_range = (x >= 0) & (x <= last)
    if x.dtype.kind in "iu":
        return in_range
    return in_range & (x % 1 == 0)


def _size_remedy(sizes: np.ndarray) -> str:
    if sizes.max() > 0:
        return "It is past the limit of m + 1 < 2**31; use a random subsample."
    return ""


_OVERSHOOT = 0.01  # a bfloat16 softmax can exceed 1 by 0.008

NUMBER = Requirement(lambda x: x == x, "not contain NaN")
FINITE = Requirement(lambda x: abs(x) < math.inf, "be finite")
POSITIVE = Requirement(lambda x: (x > 0) & (x < math.inf), "be positive and finite")
NON_NEGATIVE = Requirement(lambda x: (x >= 0) & (x < math.inf), "be non-negative and finite")
BINARY = Requirement(lambda x: (x == 0) | (x == 1), "be boolean or 0/1", "Compare them with a cut-off first.")
P_VALUE = Requirement(lambda x: (x >= 0) & (x <= 1), "lie in [0, 1]", "Pass p-values, not scores.")
PROBABILITY = Requirement(
    lambda x: (x >= -_OVERSHOOT) & (x <= 1 + _OVERSHOOT),
    "lie in [0, 1]",
    "They look like logits: apply jax.nn.softmax first, or use scores.nll. For a mask, or labels of which "
    "several can be true, apply jax.nn.sigmoid.",
)
ERROR_RATE = Requirement(
    lambda x, bound: (x > 0) & (x < bound),
    "lie strictly between 0 and {:g}",
    "It is an error rate: 0.1 asks for 90%.",
)
INDEX = Requirement(_is_index, "lie in 0..{}", _index_remedy)
SIZE = Requirement(
    lambda m: (m >= 0) & (m <= MAX_EXAMPLES), "be a non-negative count of examples", _size_remedy
)
