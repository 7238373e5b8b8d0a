"""Testing each setting for a risk above alpha."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core import bounds, multiple_tests
from jaxconf._core.rank import ExactAlpha, read_alpha, read_probability
from jaxconf._inputs import convert, labelled
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import add_exactly_then_round
from jaxconf._kernels.blocks import block_size, int_sum, map_blocks
from jaxconf._kernels.order import count_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf.risk._losses import IN_UNIT_RANGE, conditional_losses, zero_masked

Method = Literal["holm", "bonferroni", "fixed_sequence"]
Bound = Literal["hoeffding_bentkus", "wsr"]
METHODS, BOUNDS = get_args(Method), get_args(Bound)

Risk = tuple[Array, Array | None, ExactAlpha]  # the losses, their mask and their target


def hoeffding_bentkus(losses: ArrayLike, alpha: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """P-values of "the risk exceeds alpha", one per column of `(m, L)` losses in [0, 1] (Bates et al. 2021).

    With mean loss r this is `min(exp(-m KL(min(r, alpha) || alpha)), e P(Binomial(m, alpha) <= ceil(m r)))`.
    It is valid for independent, identically distributed examples. The shape is `alpha.shape + (L,)`.
    `where` is as for `ltt`.

    Paper: <https://arxiv.org/abs/2101.02703>

    >>> print(jc.risk.hoeffding_bentkus(jnp.zeros((2, 1)), 0.5))
    [0.25]
    """
    return _hoeffding_bentkus(*conditional_losses(losses, where), read_alpha(alpha))


def pvalues(losses: Array, where: Array | None, exact_alpha: ExactAlpha, delta: Array, bound: str) -> Array:
    """Each column's p-value by either bound. All are NaN for bad input."""
    if bound == "wsr":
        return _wsr(losses, where, exact_alpha, delta)
    return _hoeffding_bentkus(losses, where, exact_alpha)


@jax.jit
@on_whole_arrays
def _hoeffding_bentkus(losses: Array, where: Array | None, exact_alpha: ExactAlpha) -> Array:
    def of(total: Array, m: Array) -> Array:
        return bounds.hoeffding_bentkus(total, m, len(losses), exact_alpha)

    losses = zero_masked(losses, where)
    total = add_exactly_then_round(jnp.sum, losses.clip(0, 1))
    if where is None or where.ndim == 1:
        p = of(total, count_unmasked(losses, where))
    else:
        p = jax.vmap(of, out_axes=-1)(total, int_sum(where, axes=(0,)))
    return jnp.where(IN_UNIT_RANGE.holds(losses).all(), p, jnp.nan)


@on_whole_arrays
def _wsr(losses: Array, where: Array | None, exact_alpha: ExactAlpha, delta: Array) -> Array:
    losses = zero_masked(losses, where)
    columns = losses.clip(0, 1).T, None if where is None else jnp.broadcast_to(where.T, losses.shape[::-1])
    of = jax.vmap(lambda column: bounds.betting(column[0], column[1], exact_alpha, delta))
    p = jnp.moveaxis(map_blocks(of, columns, block_size(len(losses))), 0, -1)
    return jnp.where(IN_UNIT_RANGE.holds(losses).all(), p, jnp.nan)


def ltt(
    losses: ArrayLike | Mapping[Any, ArrayLike],
    alpha: ArrayLike | Mapping[Any, ArrayLike],
    *,
    delta: ArrayLike,
    method: Method = "holm",
    bound: Bound = "hoeffding_bentkus",
    where: ArrayLike | Mapping[Any, ArrayLike | None] | None = None,
) -> Array:
    """Learn-then-Test: the settings whose risk is shown to be at most `alpha`, with no order assumed.

    For independent, identically distributed examples, the chance of accepting any setting whose risk
    exceeds `alpha` is at most `delta` (Angelopoulos et al. 2021), so you may pick freely among them.

    For several risks, pass dictionaries of losses and of alphas with the same keys. An accepted setting then
    meets all the targets, at the same `delta`.

    Paper: <https://arxiv.org/abs/2110.01052>

    Args:
        losses: `(m, L)` losses in [0, 1].
        alpha: Target risks in (0, 1).
        delta: The scalar failure probability, in (0, 1).
        method: How the settings' p-values are combined. `"fixed_sequence"` tests from the first column on and
            stops at the first failure, so put the safest setting first.
        bound: Where the p-values come from: `hoeffding_bentkus`, or `"wsr"`, the betting bound of
            Waudby-Smith and Ramdas. That is much tighter for losses of small variance. It reads the rows in
            order, so **shuffle rows that were sorted** by loss, class or anything else about them.
        where: `(m,)` mask of the examples that count. An `(m, L)` mask makes the risk conditional: it is the
            mean loss of the examples that a setting's column keeps, such as those it does not abstain on.
            With several risks, it may be a dictionary of masks.

    Returns:
        A mask of shape `alpha.shape + (L,)`. It may be empty, and is for traced bad input.

    >>> print(jc.risk.ltt(jnp.zeros((50, 3)).at[:, 1].set(1), 0.1, delta=0.1))
    [ True False  True]
    """
    convert.option(method, "method", METHODS)
    convert.option(bound, "bound", BOUNDS)
    return _ltt(_risks(losses, alpha, where), read_probability(delta, "delta").value, method, bound)


def _risks(losses: Any, alpha: Any, where: Any) -> list[Risk]:
    """One risk from arrays, or one for each key of the dictionaries."""
    if not any(isinstance(x, Mapping) for x in (losses, alpha, where)):
        return [(*conditional_losses(losses, where), read_alpha(alpha))]

    keys = list(losses) if isinstance(losses, Mapping) else []
    if not isinstance(where, Mapping):
        where = dict.fromkeys(keys, where)
    if not keys or not all(isinstance(x, Mapping) and set(x) == set(keys) for x in (alpha, where)):
        raise ValueError(
            "For several risks, losses and alpha must be dictionaries with the same keys, and so must where "
            f"if it is one, with None for no mask. Got {_keys_of(losses)} for losses, {_keys_of(alpha)} for "
            f"alpha and {_keys_of(where)} for where."
        )

    settings = labelled.column_names(losses[keys[0]])
    for key in keys[1:]:
        labelled.same_places(settings, labelled.column_names(losses[key]), f"losses[{key!r}]", "the first")
    risks = {key: (*conditional_losses(losses[key], where[key]), read_alpha(alpha[key])) for key in keys}
    sizes = {key: (*target.value.shape, table.shape[1]) for key, (table, _, target) in risks.items()}
    numbers_of_settings = {size[-1] for size in sizes.values()}
    shapes_of_alpha = {size[:-1] for size in sizes.values() if len(size) > 1}
    if len(numbers_of_settings) > 1 or len(shapes_of_alpha) > 1:
        raise ValueError(
            "Every risk needs the same L settings, and alphas that are scalars or have one shape. "
            f"Got alpha.shape + (L,) of {sizes}."
        )
    return list(risks.values())


def _keys_of(x: object) -> str:
    return str(list(x)) if isinstance(x, Mapping) else "no dictionary"


@jax.jit(static_argnames=("method", "bound"))
def _ltt(risks: list[Risk], delta: Array, method: str, bound: str) -> Array:
    each = jnp.broadcast_arrays(*(pvalues(*risk, delta, bound).astype(float) for risk in risks))
    p = functools.reduce(jnp.maximum, each)
    return getattr(multiple_tests, method)(p, delta.astype(p.dtype))
