"""Order statistics. Every threshold in the package is found here.

Ranks count from 1 in the order of (score, index). Rank m + 1 is `+inf` and rank 0 is `-inf`. `_lexsort` is
the definition, and the other searches find the same element sooner.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.bitset import Bitset, pack
from jaxconf._kernels.blocks import int_sum, map_entries, size_or_inf, vmap_in_blocks
from jaxconf._kernels.counting import bisect, from_key, kth_smallest, to_key
from jaxconf._kernels.placement import varying_as
from jaxconf._kernels.sorted_table import count_below

T = TypeVar("T")
Found = tuple[Array, Array]  # the scores of some ranks, and for each whether any unmasked score is NaN
Search = Callable[[Array, Array, Array | None], Found]
Locate = Callable[[Array, Array, Array | None, Array], Array]  # also takes the scores found; gives indices

_MANY_RANKS = 128  # on CPU, a sort costs about as much as counting for this many ranks
_SHORT = 2**15  # scores times ranks
_LONG = 2**14  # scores. By default, one vector is sorted up to this length, because a sort compiles sooner


def count_unmasked(scores: Array, where: Array | None) -> Array:
    """m, the number of unmasked calibration examples."""
    return jnp.int32(len(scores)) if where is None else int_sum(where)


def any_unmasked(flags: Array, where: Array | None) -> Array:
    """Whether an unmasked example raises its flag."""
    return int_sum(flags if where is None else flags & where) > 0


def with_sentinels(value: Array, k: Array, m: Array) -> Array:
    """`value` where rank k exists among m scores, and the infinity on that side where it does not."""
    return jnp.where(k > m, jnp.inf, jnp.where(k < 1, -jnp.inf, value))


def sort_order(scores: Array, where: Array | None) -> Array:
    """The indices in the order of (score, index), with masked entries last."""
    # A stable sort breaks ties by index with two operands, which is the most that a GPU's radix sort takes.
    return jnp.argsort(to_key(scores, where), stable=True)


def at_rank(scores: Array, order: Array, k: Array, m: Array) -> Array:
    """The order statistics of ranks `k`, given the scores' `sort_order`."""
    value = scores[order[jnp.clip(k, 1, len(order)) - 1]] if len(order) else jnp.zeros(k.shape, scores.dtype)
    return with_sentinels(value, k, m)


def order_statistic(
    scores: Array, k: Array, where: Array | None = None, method: str | None = "select"
) -> Array:
    """The unmasked scores of ranks `k`, in the shape of `k`; NaN if any unmasked score is NaN.

    `"lexsort"` sorts and `"select"` counts. None sorts one short vector; on CPU it counts a long one, and
    under `vmap`. `"halve"` counts in the way that compiles soonest, under `vmap` too.
    """
    if len(scores) == 0:
        return with_sentinels(jnp.zeros_like(k, scores.dtype), k, jnp.int32(0))
    if method == "lexsort":
        value, has_nan = _lexsort(scores, k, where)
    else:
        find, locate = _choose_search(method, len(scores))
        value, has_nan = find(lax.stop_gradient(scores), k, where)
        value = _as_element(locate, scores, k, where, value)
    return jnp.where(has_nan, jnp.nan, with_sentinels(value, k, count_unmasked(scores, where)))


def _choose_search(method: str | None, size: int) -> tuple[Search, Locate]:
    if method == "select":
        return search, _locate
    if method == "halve":
        return _halve, _locate
    if size > _LONG:
        return _find_in_long, _locate_in_long
    return _find_in_short, _locate_in_short


def _has_nan(scores: Array, k: Array, where: Array | None) -> Array:
    return jnp.broadcast_to(any_unmasked(jnp.isnan(scores), where), k.shape)


def _lexsort(scores: Array, k: Array, where: Array | None) -> Found:
    return scores[_lexsort_index(scores, k, where)], _has_nan(scores, k, where)


def _lexsort_index(scores: Array, k: Array, where: Array | None, _value: Array | None = None) -> Array:
    order = jnp.lexsort((jnp.arange(len(scores)), to_key(scores, where)))
    return order[jnp.clip(k, 1, len(scores)) - 1].astype(jnp.int32)


def _stable_sort(scores: Array, k: Array, where: Array | None) -> Found:
    index = sort_order(scores, where)[jnp.clip(k, 1, len(scores)) - 1]
    return scores[index], _has_nan(scores, k, where)


def search(x: Array, k: Array, where: Array | None) -> Found:
    """The unmasked entries of ranks `k` in 1..m, the fastest way. It has no derivative."""
    return (_search_short if size_or_inf(len(x) * k.size) <= _SHORT else _interpolate)(x, k, where)


def _interpolate(x: Array, k: Array, where: Array | None) -> Found:
    return _count_or_sort(_kth_of_any_width, _sort_keys, x, k, where)


def _halve(x: Array, k: Array, where: Array | None) -> Found:
    """A pass for each bit. On one short vector that is as quick as interpolating, and compiles far sooner."""
    keys = to_key(x, where)

    def num_below(trial: Array) -> Array:
        return int_sum(jnp.less(*jnp.broadcast_arrays(keys, trial[..., None])))

    lowest = jnp.full_like(k, jnp.iinfo(keys.dtype).min, keys.dtype)
    key = bisect(num_below, k, varying_as(lowest, keys))
    return from_key(key, x.dtype), _has_nan(x, k, where)


def _count_or_sort(kth: Search, sort: Search, x: Array, k: Array, where: Array | None) -> Found:
    """A CPU counts. An accelerator sorts: it waits for its host at each trip of a data-dependent loop."""

    def count(x: Array, k: Array, where: Array | None) -> Found:
        find = vmap_in_blocks(kth, len(x), cpu_only=True)
        return map_entries(lambda k: find(x, k, where), k)

    if size_or_inf(k.size) > _MANY_RANKS:
        return sort(x, k, where)
    return lax.platform_dependent(x, k, where, cpu=count, default=sort)


def _sort_keys(x: Array, k: Array, where: Array | None) -> Found:
    key = lax.sort(to_key(x, where), is_stable=False)[jnp.clip(k, 1, len(x)) - 1]
    return from_key(key, x.dtype), _has_nan(x, k, where)


@jax.jit(static_argnames="axis_name", inline=True)
def _kth_of_any_width(x: Array, k: Array, where: Array | None, axis_name: Any = None) -> Found:
    """`kth_smallest`, which interpolates in the scores' own type, with 16-bit scores widened for it."""
    value, has_nan = kth_smallest(at_least_float32(x), k, where, axis_name)
    return value.astype(x.dtype), has_nan


def _kth_with_its_sign(x: Array, k: Array, where: Array | None) -> Found:
    """The very element that a sort gives. Counting cannot tell -0.0 from 0.0, so a zero is looked up."""
    value, has_nan = _kth_of_any_width(x, k, where)

    def look_up(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return x[_count_index(x, k, where, state[0])], jnp.zeros_like(state[1])

    # A loop of at most one trip, because a cond would always run under vmap.
    return lax.while_loop(lambda state: state[1], look_up, (value, to_key(value) == 0))[0], has_nan


def _count_long(x: Array, k: Array, where: Array | None) -> Found:
    return _count_or_sort(_kth_with_its_sign, _stable_sort, x, k, where)


def sharded_order_statistic(scores: Array, k: Array, m: Array, where: Array | None, axis_name: Any) -> Array:
    """`order_statistic` inside `shard_map`, of the m unmasked scores on all devices together."""

    def interpolate(k: Array) -> Found:
        return _kth_of_any_width(scores, k, where, axis_name)

    def halve(k: Array) -> Found:
        keys = to_key(scores, where)
        lowest = jnp.full_like(k, jnp.iinfo(keys.dtype).min, keys.dtype)
        key = bisect(lambda trial: lax.psum(int_sum(keys < trial), axis_name), k, lowest)
        nans = lax.psum(any_unmasked(jnp.isnan(scores), where).astype(jnp.int32), axis_name)
        return from_key(key, scores.dtype), nans > 0

    value, has_nan = lax.platform_dependent(
        k, cpu=partial(map_entries, interpolate), default=partial(map_entries, halve)
    )
    return jnp.where(has_nan, jnp.nan, with_sentinels(value, k, m))


def _locate(scores: Array, k: Array, where: Array | None, value: Array) -> Array:
    """Where the scores of ranks `k` are, given their values."""
    if size_or_inf(k.size) > _MANY_RANKS:
        return _lexsort_index(scores, k, where)
    return jax.vmap(_count_index, (None, 0, None, 0))(scores, k.ravel(), where, value.ravel()).reshape(
        k.shape
    )


def _count_index(scores: Array, k: Array, where: Array | None, value: Array) -> Array:
    keys, key = to_key(scores, where), to_key(value)
    return jnp.clip(Bitset.of(pack(keys == key)).position(k - int_sum(keys < key)), 0, len(scores) - 1)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _as_element(locate: Locate, scores: Array, k: Array, where: Array | None, value: Array) -> Array:
    """`value`, with the derivative of the element of rank k. Only differentiation pays to `locate` that."""
    return value


@_as_element.defjvp
def _as_element_jvp(locate: Locate, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _as_element(locate, *primals), tangents[0][locate(*lax.stop_gradient(primals))]


def _unless_batched(alone: Callable[..., T], in_a_batch: Callable[..., T]) -> Callable[..., T]:
    """`alone(scores, k, where, ...)`, which becomes `in_a_batch` under a `vmap` over scores or masks."""
    wrapped = custom_vmap(alone)

    @wrapped.def_vmap
    def rule(size: int, batched: list[Any], *args: Any) -> tuple[T, Any]:
        if batched[0] or batched[2]:
            out = jax.vmap(in_a_batch, [0 if flag else None for flag in batched])(*args)
        else:  # still one experiment, with more ranks
            scores, k, *others = args
            out = wrapped(scores, k if batched[1] else lax.broadcast(k, (size,)), *others)
        return out, jax.tree.map(lambda _: True, out)

    return wrapped


_search_short = _unless_batched(partial(lax.platform_dependent, cpu=_halve, default=_sort_keys), _interpolate)
_find_in_short = _unless_batched(_lexsort, partial(_count_or_sort, _kth_with_its_sign, _lexsort))
_find_in_long = _unless_batched(_count_long, _count_long)  # a vmap over ranks alone may make it sort
_locate_in_long = _unless_batched(_locate, _locate)
_locate_in_short = _unless_batched(_lexsort_index, _locate)


class SortedGroups(NamedTuple):
    """Scores sorted once by (group, score, index), from which any subset's order statistics can be read."""

    order: Array
    padded_order: Array  # to whole words, because padding each mask instead would stop it from vectorising
    scores: Array
    starts: Array  # where each group begins, and the end of the last

    @classmethod
    def of(cls, scores: Array, groups: Array, num_groups: int) -> "SortedGroups":
        order = jnp.lexsort((to_key(scores), groups)).astype(jnp.int32)  # stable, so ties go by index
        starts = count_below(groups[order], jnp.arange(num_groups + 1, dtype=jnp.int32))
        return cls(order, jnp.pad(order, (0, -len(order) % 32)), scores[order], starts)

    def statistics(
        self, chosen: Callable[[Array], Array] | None, rank_for: Callable[[Array], Array]
    ) -> Array:
        """Each group's order statistic, `(..., num_groups)`, among its `chosen` rows or among all.

        `chosen` maps row numbers to a mask, and `rank_for` maps the groups' counts to ranks.
        """
        return with_sentinels(*self.select(chosen, rank_for))

    def select(
        self, chosen: Callable[[Array], Array] | None, rank_for: Callable[[Array], Array]
    ) -> tuple[Array, Array, Array]:
        """The `statistics` before their sentinels, with their ranks and their groups' counts."""
        bits = None if chosen is None else Bitset.of(pack(chosen(self.padded_order)))
        before = self.starts if bits is None else bits.count_before(self.starts)
        m = before[1:] - before[:-1]
        k, m, offset = jnp.broadcast_arrays(rank_for(m), m, before[:-1])
        position = offset + k - 1 if bits is None else bits.position(offset + k)
        return self.scores.at[position].get(mode="clip"), k, m
