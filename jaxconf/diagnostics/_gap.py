"""How far coverage within groups is from its target, and how far chance alone would put it."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betaln

from jaxconf._inputs import convert, labelled, shapes
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, ratio
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.diagnostics._covered import covered_and_mask
from jaxconf.metrics import GroupCoverage, group_coverage
from jaxconf.metrics._means import leading_alpha

_NORMAL_FROM = 200  # a count's variance at which the normal law and float32's binomial both err by 0.05%


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class CoverageGap:
    """The coverage gap, and the groups behind it.

    Attributes:
        gap: The mean of `|coverage - (1 - alpha)|` over the groups that occur; NaN if none does.
        noise_floor: The expected gap, at these counts, of examples that are each covered independently with
            probability `1 - alpha`.
        coverage: `(..., num_groups)` covered fractions; NaN for an empty group.
        count: `(..., num_groups)` numbers of examples.
    """

    gap: Array
    noise_floor: Array
    coverage: Array
    count: Array


def coverage_gap(
    covered: ArrayLike,
    groups: ArrayLike,
    alpha: ArrayLike,
    *,
    num_groups: int | None = None,
    weighted: bool = False,
    where: ArrayLike | None = None,
) -> CoverageGap:
    """The mean distance of the groups' coverage from `1 - alpha` (Ding et al. 2023), with its noise floor.

    It is a statistic, with no guarantee. Read it against the floor: at `alpha = 0.1`, a perfect method still
    has a gap of 0.07 in groups of ten. The floor leaves out the luck of the calibration set, which is extra.

    Paper: <https://arxiv.org/abs/2306.09335>

    Args:
        covered: `(..., n)` booleans.
        groups: `(n,)` integers in 0..num_groups-1, or an `(n, G)` boolean matrix of groups that may overlap.
        alpha: A miscoverage level in (0, 1), or one for each entry of the leading axes.
        num_groups: The number of groups, if they are given by number; static under `jit`.
        weighted: Whether to weigh each group by its count; static under `jit`.
        where: `(n,)` mask of the examples that count.

    >>> result = jc.diagnostics.coverage_gap([True, True, True, False], [0, 0, 1, 1], 0.25, num_groups=2)
    >>> print(result.gap, f"{result.noise_floor:.3f}")
    0.25 0.281
    """
    labelled.same_rows(covered=covered, groups=groups, where=where)
    covered, where = covered_and_mask(covered, where)
    n, shape = covered.shape[-1], shapes.of(groups, "groups")
    if len(shape) == 2:
        wanted = (n, shape[1] if num_groups is None else num_groups)
        if shape != wanted:
            raise ValueError(f"groups must have shape {wanted}, one row per example, got shape {shape}.")
        by_group = _by_membership(covered, convert.mask(groups, "groups"), where)
    elif num_groups is None:
        raise TypeError("Pass num_groups with group numbers, or give groups as an (n, G) boolean matrix.")
    else:  # each flag is a set that does or does not hold the only label
        labels = jnp.zeros(n, jnp.int32)
        by_group = group_coverage(covered[..., None], labels, groups, num_groups=num_groups, where=where)
    return _gap(by_group, leading_alpha(alpha, covered.shape[:-1]), weighted)


@jax.jit
@on_whole_arrays
def _by_membership(covered: Array, groups: Array, where: Array | None) -> GroupCoverage:
    members = groups.T if where is None else groups.T & where[None]
    hits = int_sum(jnp.logical_and(*jnp.broadcast_arrays(covered[..., None, :], members)))
    count = jnp.broadcast_to(int_sum(members), hits.shape)
    return GroupCoverage(ratio(hits, count), count)


@jax.jit(static_argnames="weighted")
def _gap(by_group: GroupCoverage, alpha: Array, weighted: bool) -> CoverageGap:
    coverage, occurs = by_group.coverage, by_group.count > 0
    alpha = append_axes(alpha, coverage.ndim - alpha.ndim).astype(coverage.dtype)
    count = by_group.count.astype(coverage.dtype)
    weights = count if weighted else occurs.astype(count.dtype)

    def mean(x: Array) -> Array:
        return jnp.where(occurs, weights * x, 0).sum(axis=-1) / weights.sum(axis=-1)

    floor = mean(_mean_deviation(jnp.maximum(count, 1), alpha))
    return CoverageGap(mean(jnp.abs(coverage - (1 - alpha))), floor, coverage, by_group.count)


def _mean_deviation(n: Array, p: Array) -> Array:
    """`E|X / n - p|` for X from Binomial(n, p), by de Moivre's formula."""
    k, variance = jnp.minimum(jnp.floor(n * p), n - 1), n * p * (1 - p)
    exact = 2 * jnp.exp((k + 1) * jnp.log(p) + (n - k) * jnp.log1p(-p) - betaln(k + 1, n - k))
    return jnp.where(variance < _NORMAL_FROM, exact, jnp.sqrt(2 * variance / jnp.pi)) / n
