"""P-values that rank each score among all those before it."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._core.draws import batch_safe, row_uniform
from jaxconf._inputs import arguments, convert, labelled, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32, wide_enough
from jaxconf._kernels.blocks import int_sum
from jaxconf._kernels.counting import to_key
from jaxconf._kernels.loops import bit_length
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf.online._contract import Info, Step, one_per_step

_ROOM = values.Requirement(
    lambda count, capacity: count <= capacity,
    "not exceed the history's capacity of {:,}",
    "The history is full, and dropping old scores would give false alarms: start with a larger capacity.",
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class OnlinePValueState:
    """What live online p-values carry from step to step.

    Attributes:
        history: `(capacity,)` scores in the order of their arrival, then unused places.
        count: The number of scores so far. It passes the capacity when a traced history overflows.
        key: The key from which each step draws its own U.
    """

    history: Array
    count: Array
    key: Array

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "key": convert.key_to_host(self.key)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, key=convert.key_from_host(state["key"]))

    def _accept(self, x: object, where: object, whole: bool) -> Step:
        step = one_per_step(x, where, whole, window=self.history)
        if not convert.traced(self.count, step):
            added = step.x.size if step.where is None else np.sum(step.where)
            total = convert.view(int(self.count) + added, "count")
            _ROOM.check(total, "The number of scores", len(self.history))
        return step

    def _step(self, step: Step, issued: object) -> tuple["OnlinePValueState", Info]:
        history = self.history.at[self.count].set(step.x, mode="drop")
        earlier = jnp.arange(len(history), dtype=jnp.int32) < self.count
        greater = int_sum(earlier & (history > step.x))
        equal = int_sum(earlier & (history == step.x))
        bad = (self.count >= len(history)) | (int_sum(jnp.isnan(history)) > 0)
        p = jnp.where(bad, jnp.nan, _smoothed(self.key, self.count, greater, equal, history.dtype))
        history, count, p = step.taken((history, self.count + 1, p), (self.history, self.count, jnp.nan))
        return replace(self, history=history, count=count), Info(pvalue=p)


def _smoothed(key: Array, earlier: Array, greater: Array, equal: Array, dtype: np.dtype) -> Array:
    """The p-value of a score, from how many of the `earlier` scores are greater and how many equal."""
    total = (earlier + 1).astype(wide_enough(dtype))
    u = row_uniform(jax.random.fold_in(key, earlier), total)
    return jnp.minimum((greater.astype(u.dtype) + u * (equal + 1).astype(u.dtype)) / total, 1)


def online_pvalues(
    key: Array, stream: ArrayLike, *, cal: ArrayLike = (), where: ArrayLike | None = None
) -> Array:
    """Smoothed p-values `(#{s_i > s_t} + U_t * #{s_i = s_t}) / t`, counting over `i <= t`.

    If the scores are exchangeable, these are independent and uniform, ties included (Vovk, Nouretdinov and
    Gammerman 2003). That is what `simple_jumper` and `power_mixture` need. It takes O(T log T) time.

    Args:
        key: A random key, independent of the data.
        stream: `(T,)` scores, in order.
        cal: `(m,)` calibration scores that open the history, so that a change at the start shows too.
        where: `(T,)` mask of the scores that count.

    Returns:
        `(T,)` p-values in (0, 1]. NaN at a masked step, and from a traced NaN on.

    >>> p = jc.monitor.online_pvalues(jax.random.key(0), [1.0, 3.0, 2.0])
    >>> bool(1 / 3 < p[2] <= 2 / 3)
    True
    """
    labelled.same_order(stream=stream, where=where)
    cal, stream = convert.comparable(cal=shapes.vector(cal, "cal"), stream=stream)
    stream, where = arguments.masked_vector(stream, "stream", where)
    return _online_pvalues(convert.key(key), arguments.vector(cal, "cal"), stream, where)


@jax.jit
@on_whole_arrays
def _online_pvalues(key: Array, cal: Array, stream: Array, where: Array | None) -> Array:
    scores = at_least_float32(jnp.concatenate([cal, stream]))
    if scores.size == 0:
        return scores
    counts = jnp.ones_like(stream, bool) if where is None else where
    counts = jnp.pad(counts, (len(cal), 0), constant_values=True)
    earlier = counts.cumsum(dtype=jnp.int32) - 1
    # Where the hardware compares denormals as zero, as a live update does, they must tie here too.
    at_most, equal = _earlier_at_most_and_equal(to_key(jnp.where(scores == 0, 0, scores), counts))
    key = batch_safe(key)
    p = jax.vmap(lambda t, low, ties: _smoothed(key, t, t - low, ties, scores.dtype))(earlier, at_most, equal)
    bad = (counts & jnp.isnan(scores)).cumsum() > 0
    return jnp.where(counts & ~bad, p, jnp.nan)[len(cal) :]


def _earlier_at_most_and_equal(keys: Array) -> tuple[Array, Array]:
    """For each key, how many before it are at most it, and how many are equal to it.

    This is a merge sort run backwards. The times start in the order of their keys. Each pass splits every run
    into its earlier and its later half, and each later time counts the earlier ones that stood before it.
    """
    place = jnp.arange(keys.shape[0], dtype=jnp.int32)
    rising, order = lax.sort((keys, place), num_keys=1)
    equal = place - lax.cummax(jnp.where(rising != jnp.roll(rising, 1), place, 0))
    passes = bit_length(keys.size)

    def split(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        times, found = carry
        half = jnp.int32(1) << jnp.int32(passes - 1 - i)
        start = place & (-2 * half)
        late = (times & half) > 0
        early = (~late).cumsum(dtype=jnp.int32) - start // 2  # in this run, up to and including here
        to = jnp.where(late, half + place - early, start + early - 1)
        return times.at[to].set(times), found.at[to].set(found + jnp.where(late, early, 0))

    at_most = lax.fori_loop(0, passes, split, (order, 0 * order))[1]
    return at_most, equal.at[order].set(equal)


def online_pvalues_init(key: Array, capacity: int, *, cal: ArrayLike = ()) -> OnlinePValueState:
    """Live `online_pvalues`, with the same draws and guarantee.

    Pass scores to `online.update`, and read `info.pvalue`. Each step takes O(capacity) time. Going past the
    capacity is an error; traced, it gives NaN p-values, which set off the martingale that they are passed to.

    Args:
        key: A random key, independent of the data.
        capacity: The most scores that the history can hold, those of `cal` included.
        cal: As for `online_pvalues`. Its dtype is that of the history.
    """
    cal = arguments.vector(cal, "cal")
    capacity = convert.length(capacity, "capacity", max(len(cal), 1), given=len(cal))
    return _init(convert.key(key), cal, capacity)


@jax.jit(static_argnums=2)
@on_whole_arrays
def _init(key: Array, cal: Array, capacity: int) -> OnlinePValueState:
    return OnlinePValueState(jnp.pad(cal, (0, capacity - len(cal))), jnp.int32(len(cal)), batch_safe(key))
