"""What the regions that are not intervals share."""

import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import convert, rounding, values
from jaxconf._kernels.arithmetic import wide_enough
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf._public import is_built_in

T = TypeVar("T", bound=type)


def exportable(cls: T) -> T:
    """Make a dataclass of arrays a pytree that `jax.export` can serialize."""
    return jax.export.register_pytree_node_serialization(
        pytree_dataclass(cls),
        serialized_name=f"jaxconf.regression.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )


def targets(y: object, shape: tuple[int, ...], where: Array | None = None) -> tuple[Array, Array]:
    """The `bracket` of targets for predictions of this shape. Either may have more leading axes."""
    numbers = convert.view(y, "y")
    if any(a != b for a, b in zip(numbers.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(
            f"y must have shape {shape}, to match the predictions, got shape {numbers.shape}. Flatten a "
            "column with ravel(); for several outputs use Joint, PerOutput or Mahalanobis."
        )
    return rounding.bracket(values.filled(values.NUMBER.check(numbers, "y", where=where), where, 0))


def thresholds(q: object, shape: tuple[int, ...]) -> Array:
    """A threshold for all the examples, or for each."""
    given = convert.floats(q, "q")
    if given.shape not in ((), shape):
        raise ValueError(
            f"q must be a scalar or have shape {shape}, one threshold per example, got shape {given.shape}; "
            "use jax.vmap for several alphas."
        )
    return given


@jax.jit
def infinite_if_nan(q: Any) -> Any:
    """Thresholds for a score's `region`. NaN marks traced bad input, and no comparison with it would hold."""
    return jax.tree.map(lambda q: jnp.where(jnp.isnan(q), jnp.inf, q), q)


def region_of_batch(score: Any, outputs: Any, q: Any, examples: tuple[int, ...]) -> Any:
    """`score.region`, which takes a row for each example, for one example or for several axes of them.

    The thresholds and the parts of the outputs start with the shape `examples`, and so does the result.
    """
    q = infinite_if_nan(q)
    if len(examples) == 1:
        return score.region(outputs, q)
    n = math.prod(examples)

    def as_rows(x: Array, is_shared: bool = False) -> Array:
        if is_shared or x.shape[: len(examples)] != examples:
            return x
        return x.reshape(n, *x.shape[len(examples) :])

    def as_batch(x: Array) -> Array:
        if jnp.shape(x)[:1] == (n,):
            return x.reshape((*examples, *x.shape[1:]))
        if jnp.shape(x)[:1] == (1,):  # one row that serves all the examples, as a covariance may
            return x.reshape((1,) * len(examples) + x.shape[1:])
        return x

    # The parts of a single example all get an axis, whether or not they could be shared.
    knows_shared = len(examples) > 0 and is_built_in(score) and hasattr(score, "shared")
    rows = jax.tree.map(as_rows, outputs, *([score.shared(outputs)] if knows_shared else []))
    return jax.tree.map(as_batch, score.region(rows, jax.tree.map(as_rows, q)))


def in_one_dtype(*arrays: Array) -> list[Array]:
    """Floats in one dtype, which is float32 or wider."""
    dtype = wide_enough(*(x.dtype for x in arrays))
    return [x.astype(dtype) for x in arrays]
