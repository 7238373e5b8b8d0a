"""Jackknife+ intervals from a bagged ensemble."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.rank import ExactAlpha, read_alpha
from jaxconf._inputs import arguments, convert, labelled, rounding, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.order import any_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf.regression._band import Interval
from jaxconf.regression._cv_plus import plus_interval


def jackknife_after_bootstrap(
    preds: ArrayLike,
    y: ArrayLike,
    test_preds: ArrayLike,
    alpha: ArrayLike,
    *,
    in_bag: ArrayLike,
    where: ArrayLike | None = None,
) -> Interval:
    """Jackknife+ intervals from a bagged ensemble, with no more fits (Kim, Xu and Barber 2020).

    The mean of the members that did not see an example stands in for the model that left it out. An example
    that every member saw gets an infinite residual, so use 20 members or more. The ends move outward by a
    bound on their rounding. It costs `O(m B)` per test example.

    Coverage is at least `1 - 2 * alpha` for exchangeable examples and a fit that ignores their order, if the
    number of members is drawn from `Binomial(B, (1 - 1 / (m + 1))**N)` for bags of N draws with replacement.
    A fixed number is the usual practice; either way coverage is usually near `1 - alpha`. To keep shapes
    fixed, switch a member off by marking every example as in its bag.

    Paper: <https://arxiv.org/abs/2002.09025>

    Args:
        preds: `(B, m)` predictions of each member for the training examples.
        y: `(m,)` their targets.
        test_preds: `(B, n)` predictions of each member for the test examples.
        alpha: Miscoverage levels in (0, 1).
        in_bag: `(B, m)` booleans, True where a member was trained on an example.
        where: `(m,)` mask of the examples that count.

    Returns:
        Intervals of shape `alpha.shape + (n,)`. The whole line for traced bad input.

    >>> in_bag = [[True, False, False], [False, True, True]]
    >>> lower, upper = jc.regression.jackknife_after_bootstrap(
    ...     [[1, 1, 1], [2, 2, 2]], [1, 2, 4], [[10], [20]], 0.25, in_bag=in_bag
    ... )
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    7.0 21.0
    """
    labelled.same_order(preds=preds, in_bag=in_bag)
    labelled.one_per_column(y, "y", preds, "preds")
    labelled.same_rows(y=y, where=where)
    convert.same_unit(preds=preds, y=y, test_preds=test_preds)
    preds, test_preds = convert.floats(preds, "preds"), convert.floats(test_preds, "test_preds")
    y = convert.view(shapes.vector(y, "y"), "y")
    where = arguments.where(where, y.shape)
    if preds.shape[1:] != y.shape or preds.shape[0] == 0:
        raise ValueError(
            f"preds must have shape (B, {y.shape[0]}), one row for each of B >= 1 members, got {preds.shape}."
        )
    if test_preds.ndim != 2 or test_preds.shape[0] != preds.shape[0]:
        raise ValueError(
            f"test_preds must have shape ({preds.shape[0]}, n), one row per member, got {test_preds.shape}."
        )
    bags = convert.view(in_bag, "in_bag")
    if bags.shape != preds.shape or bags.dtype != bool:
        raise ValueError(
            f"in_bag must be booleans of shape {preds.shape}, got {bags.dtype} of shape {bags.shape}. Pass "
            "counts > 0, or np.isin(np.arange(m), rows) for each member's drawn rows."
        )
    values.FINITE.check(preds.T, "preds", where=where)
    values.FINITE.check(test_preds, "test_preds")
    targets = rounding.bracket(values.NUMBER.check(y, "y", where=where))
    return _after_bootstrap(preds, targets, test_preds, read_alpha(alpha), convert.cast(bags, bool), where)


@jax.jit
@on_whole_arrays
def _after_bootstrap(
    preds: Array,
    y: tuple[Array, Array],
    test_preds: Array,
    exact_alpha: ExactAlpha,
    in_bag: Array,
    where: Array | None,
) -> Interval:
    preds, test_preds = at_least_float32(preds), at_least_float32(test_preds)
    members = (~in_bag).sum(axis=0)
    weights = (~in_bag).astype(preds.dtype) / jnp.maximum(members, 1).astype(preds.dtype)[None]
    eps = max(float(jnp.finfo(x.dtype).eps) for x in (preds, test_preds))

    def out_of_bag(outputs: Array, subscripts: str) -> tuple[Array, Array]:
        """Bounds on each example's mean. Around one member, the sum rounds only with the members' spread."""
        first, offsets = outputs[0], outputs - outputs[:1]
        mean = jnp.einsum(subscripts, weights, offsets, precision="highest")
        # The outputs were rounded on the way in, and two more sums round them.
        error = (len(outputs) + 4) * jnp.abs(offsets).max(axis=0) + 1.5 * jnp.abs(first)
        margin = lax.stop_gradient(eps * error + jnp.finfo(first.dtype).tiny)
        return first + (mean - margin), first + (mean + margin)

    below, above = out_of_bag(preds, "bm,bm->m")
    residuals = jnp.where(members == 0, jnp.inf, jnp.maximum(above - y[0], y[1] - below) * (1 + 2 * eps))

    def reaches(column: Array) -> Array:
        below, above = out_of_bag(column, "bm,b->m")
        return jnp.stack([residuals - below, residuals + above])

    bad = any_unmasked(~values.FINITE.holds(preds).all(axis=0) | jnp.isnan(y[0]), where)
    return plus_interval(reaches, test_preds, residuals, exact_alpha, where, bad)
