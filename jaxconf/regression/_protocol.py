"""What `calibrate` asks of a regression score."""

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from jax import Array

from jaxconf._inputs.convert import ArrayLike
from jaxconf.regression._band import Interval

Outputs = ArrayLike | tuple[ArrayLike, ...]
Tails = Array | tuple[Array, Array]


class _WithSecondMethod(type(Protocol)):
    """A protocol cannot ask for one method or another, so `isinstance` does."""

    def __instancecheck__(cls, x: object) -> bool:
        with_region = cls is Score and hasattr(x, "score") and hasattr(x, "region")
        return with_region or super().__instancecheck__(x)


@runtime_checkable
class Score(Protocol, metaclass=_WithSecondMethod):
    """A regression score: two pure methods, on an object that is a pytree if it holds arrays.

    The first is `score`. The second is `interval(outputs, q)`, which returns an `Interval`, or else
    `region(outputs, q)`, which returns any pytree with the methods `contains(y)` and `size()`. Its `q` has a
    threshold for each example, and is a pair if the scores were. Several alphas give a region's arrays
    leading axes, which its methods must accept. The metrics also use `is_empty()` and `log_size()` if the
    region has them, and otherwise take both from its size.

    The prediction must hold every `y` with `score(outputs, y) <= q`, rounding included. The array functions
    of this module take care of that, so build on them.
    """

    def score(self, outputs: Any, y: Array) -> Tails:
        """`(m,)` scores; or a pair of them, for two tails that are calibrated at half of alpha each."""
        ...

    if not TYPE_CHECKING:  # a type checker would demand it of a score that has `region` instead

        def interval(self, outputs: Any, q: Any) -> Interval:
            """The intervals at `q`."""
