"""P-values within groups, each from its own group's scores."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._kernels.arithmetic import at_least_float32, ratio
from jaxconf._kernels.order import SortedGroups, any_unmasked
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.sorted_table import count_in_stretch


@jax.jit(static_argnames="num_groups")
@on_whole_arrays
def pvalues_by_group(
    cal: Array, groups: Array, where: Array, test_scores: Array, test_groups: Array, num_groups: int
) -> Array:
    """`pvalues` of each test score among the `(m,)` scores of its group. Group -1 is traced bad input."""
    cal, test_scores = at_least_float32(cal), at_least_float32(test_scores)
    pool = SortedGroups.of(cal, jnp.where(where, groups, num_groups), num_groups)
    start, end = (jnp.broadcast_to(pool.starts[test_groups + i], test_scores.shape) for i in (0, 1))
    below = count_in_stretch(pool.scores, start, end, test_scores, jnp.less)
    bad = any_unmasked(jnp.isnan(cal) | (groups < 0), where) | jnp.isnan(test_scores)
    p = ratio(end - start + 1 - below, end - start + 1, cal.dtype)
    return jnp.where(bad | jnp.broadcast_to(test_groups < 0, bad.shape), jnp.nan, p)
