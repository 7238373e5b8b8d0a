"""The slab of feature space where coverage is lowest."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._core.rank import slack
from jaxconf._inputs import arguments, convert, labelled, values
from jaxconf._inputs import features as covariates
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import ratio
from jaxconf._kernels.blocks import block_size, int_sum, map_blocks
from jaxconf._kernels.counting import from_key, to_key
from jaxconf._kernels.loops import bit_length, bounded_while
from jaxconf._kernels.order import any_unmasked
from jaxconf._kernels.placement import on_whole_arrays, varying_as
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.diagnostics._covered import covered_and_mask

_SHARE = values.Requirement(
    lambda x: (x > 0) & (x <= 1), "lie in (0, 1]", "It is a fraction of the examples."
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class WorstSlab:
    """The slab `lower <= features @ direction <= upper`, and its coverage on held-out examples.

    Attributes:
        coverage: The covered fraction of the held-out examples in the slab; NaN if there are none.
        count: Their number. The standard error is about `sqrt(alpha * (1 - alpha) / count)`.
        direction: A `(d,)` unit vector, for the features in their own units.
        lower: Halfway from the slab's first search example to the one before it; `-inf` if there is none.
        upper: The same at the other end.
    """

    coverage: Array
    count: Array
    direction: Array
    lower: Array
    upper: Array


def worst_slab(
    key: Array,
    features: ArrayLike,
    covered: ArrayLike,
    *,
    min_share: ArrayLike = 0.1,
    num_directions: int = 1000,
    where: ArrayLike | None = None,
) -> WorstSlab:
    """Search half of the examples for the slab with the least coverage, and measure it on the other half.

    The search is that of Cauchois, Gupta and Duchi (2021), over random directions of the standardized
    features. Its minimum is far below `1 - alpha` even for a perfect method, so the slab is judged on
    examples that the search did not see (Romano, Sesia and Candès 2020). If the examples are independent and
    coverage is `1 - alpha` given any features, the result is unbiased for `1 - alpha`. There is no guarantee
    that it finds the worst region.

    Paper: <https://arxiv.org/abs/2004.10181>

    Args:
        key: A random key, for the halves and the directions.
        features: `(n, d)` features, or `(n,)` for one, in any units.
        covered: `(..., n)` booleans.
        min_share: The least fraction of the search half that a slab holds, in (0, 1].
        num_directions: How many directions to try; static under `jit`.
        where: `(n,)` mask of the examples that count.

    >>> x = jnp.arange(400) % 4
    >>> slab = jc.diagnostics.worst_slab(jax.random.key(0), x, x != 2)
    >>> print(slab.coverage)
    0.0
    """
    labelled.same_rows(features=features, covered=covered, where=where)
    covered, where = covered_and_mask(covered, where)
    rows = convert.view(features, "features").shape[:1]
    if rows != covered.shape[-1:]:
        raise ValueError(
            f"features must have one row per example: covered has {covered.shape[-1]}, and features {rows}."
        )
    features = covariates.rows(features, "features", where)
    min_share = arguments.scalar(min_share, "min_share", _SHARE)
    num_directions = convert.length(num_directions, "num_directions", copies=features.shape[1])
    return _worst_slab(convert.key(key), features, covered, min_share, where, num_directions)


@jax.jit(static_argnames="num_directions")
@on_whole_arrays
def _worst_slab(
    key: Array, features: Array, covered: Array, min_share: Array, where: Array | None, num_directions: int
) -> WorstSlab:
    n, d = features.shape
    where = jnp.ones(n, bool) if where is None else where
    bad = any_unmasked(~values.FINITE.holds(features).all(axis=1), where) | jnp.isnan(min_share)
    features, origin, scale = _standardized(lax.stop_gradient(features), where)

    halves_key, directions_key = jax.random.split(key)
    order = jnp.argsort(jax.random.bits(halves_key, (n,), jnp.uint32))
    search = order[: n // 2]
    held_out = order[n // 2 :]
    directions = jax.random.normal(directions_key, (num_directions, d), jnp.float32).astype(features.dtype)
    directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)

    def one(covered: Array) -> tuple[Array, ...]:
        rows = features[search]
        flags = covered[search]
        mask = where[search]

        def along(direction: Array) -> tuple[Array, Array, Array]:
            return least_covered(jnp.matmul(rows, direction, precision="highest"), flags, mask, min_share)

        found, lower, upper = map_blocks(jax.vmap(along), directions, block_size(n // 2))
        best = jnp.argmin(found)
        position = jnp.matmul(features[held_out], directions[best], precision="highest")
        inside = where[held_out] & (lower[best] <= position) & (position <= upper[best])
        coverage = jnp.where(bad, jnp.nan, ratio(int_sum(inside & covered[held_out]), int_sum(inside)))
        slab = _in_own_units(directions[best], lower[best], upper[best], origin, scale)
        return coverage, int_sum(inside), *slab

    return WorstSlab(*jnp.vectorize(one, signature="(n)->(),(),(d),(),()")(covered))


def _standardized(features: Array, where: Array) -> tuple[Array, Array, Array]:
    """`(features - origin) / scale` with a standard deviation of 1, and that origin and scale.

    A constant feature becomes 0, and has an infinite scale.
    """
    counts = where[:, None]
    origin = features.min(axis=0, initial=jnp.inf, where=counts)
    spread = features.max(axis=0, initial=-jnp.inf, where=counts) - origin
    varies = spread > 0
    origin = jnp.where(varies, origin, 0)
    spread = jnp.where(varies, spread, jnp.inf)
    # In [0, 1] first, so that no square overflows or underflows.
    shares = jnp.where(counts, (features - origin[None]) / spread[None], 0)
    deviation = jnp.where(varies, shares.std(axis=0, where=counts), 1)
    return shares / deviation[None], origin, spread * deviation


def _in_own_units(
    direction: Array, lower: Array, upper: Array, origin: Array, scale: Array
) -> tuple[Array, Array, Array]:
    """A slab of the standardized features as one of the user's: its unit direction and its two ends."""
    scale = jnp.where(jnp.isinf(scale).all(), 1, scale)  # if no feature varies, any direction will do
    least = scale.min()
    weights = direction * (least / scale)
    length = jnp.linalg.norm(weights)
    offset = jnp.matmul(origin, weights, precision="highest")
    return weights / length, (lower * least + offset) / length, (upper * least + offset) / length


def least_covered(
    position: Array, covered: Array, where: Array, min_share: Array
) -> tuple[Array, Array, Array]:
    """The least coverage of a stretch of the line with `min_share` of the examples, and the stretch's ends.

    Dinkelbach's iteration: the stretch with the most misses beyond the current miss rate has a higher rate,
    unless that rate is the highest. Float32 decides it to within `2e-7 / min_share`, at any size.
    """
    # XLA sorts one integer operand several times faster than two, so a miss rides in the lowest bit.
    even = to_key(position) & -2
    keys = to_key(jnp.where(covered, even, even + 1), where)
    keys = lax.sort(keys, is_stable=False)
    m = int_sum(where)
    misses = jnp.cumsum(jnp.pad(keys & 1, (1, 0)), dtype=jnp.int32)
    cuts = jnp.arange(misses.shape[0], dtype=jnp.int32)  # cut j has j examples before it
    line = jnp.pad(from_key(keys & -2, position.dtype), 1)
    allowed = (cuts == 0) | (cuts == m) | ((cuts < m) & (line[:-1] != line[1:]))
    share = min_share * m.astype(min_share.dtype) * (1 - slack(min_share))
    need = jnp.clip(jnp.ceil(share).astype(jnp.int32), 1, m)

    def miss_rate(start: Array, stop: Array) -> Array:
        return (misses[stop] - misses[start]).astype(jnp.float32) / (stop - start).astype(jnp.float32)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, stop, _ = state
        rate = miss_rate(start, stop)
        surplus = misses.astype(jnp.float32) - rate * cuts.astype(jnp.float32)
        at_start = jnp.where(allowed, surplus, jnp.inf)
        gain = surplus - jnp.roll(lax.cummin(at_start), need)
        new_stop = lax.argmax(jnp.where(allowed & (cuts >= need), gain, -jnp.inf), 0, jnp.int32)
        new_start = lax.argmin(jnp.where(cuts <= new_stop - need, at_start, jnp.inf), 0, jnp.int32)
        better = miss_rate(new_start, new_stop) > rate
        return jnp.where(better, new_start, start), jnp.where(better, new_stop, stop), better

    whole_line = varying_as((jnp.int32(0), m, jnp.bool_(True)), misses, need)
    # Each step divides the surplus times the length by four or more, which bounds their number.
    most_steps = 2 * bit_length(misses.size)
    start, stop, _ = bounded_while(lambda state: state[2], improve, whole_line, most_steps)
    lower = jnp.where(start == 0, -jnp.inf, line[start] / 2 + line[start + 1] / 2)
    upper = jnp.where(stop == m, jnp.inf, line[stop] / 2 + line[stop + 1] / 2)
    return 1 - miss_rate(start, stop), lower, upper
