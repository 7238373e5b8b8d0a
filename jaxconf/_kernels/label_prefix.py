"""The first labels of one long row in the order of rank, found without a sort.

One pass over the row counts them and sums their mass, to the same bits as `label_ranks`. That gives a true
label's score. A set is such a prefix too, as long as the score never falls with the rank, and interpolating
between passes finds its end in about six of them. Float sums cost a third as much as exact ones, so the
search runs on those first. The exact search starts at their answer, and usually needs one pass.
An accelerator waits for its host at each trip of such a loop, so it makes one exact pass for each bit.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._kernels.blocks import int_sum, reduce_together
from jaxconf._kernels.counting import bisect, from_key, to_key
from jaxconf._kernels.fixed_point import Digits, Grid
from jaxconf._kernels.label_ranks import non_negative
from jaxconf._kernels.placement import varying_as

LabelScore = Callable[[Array, Array, Array], Array]  # from p_y, r(y) and M(y) + p_y

_INTERPOLATIONS = 16  # then the float search gives up, and the exact one bisects


class _Tail(NamedTuple):
    """In place of a `Grid`: mass as the total less a float sum of the rest, which is precise near 1."""

    total: Array
    error: Array  # what rounding took from `total`

    def digits(self, x: Array) -> Digits:
        return (x,)

    def value(self, sums: Digits) -> Array:
        return self.total + (self.error + sums[0])

    def remainder(self, sums: Digits) -> Array:
        return (self.total - self.value(sums)) + (self.error + sums[0])


class Prefix(NamedTuple):
    """The number and the mass of the first labels."""

    size: Array
    mass: Digits

    def plus(self, grid: Grid | _Tail, count: Array, p: Array) -> "Prefix":
        """With `count` more labels of probability `p`."""
        pairs = zip(self.mass, grid.digits(non_negative(p)), strict=True)
        return Prefix(self.size + count, tuple(a + count.astype(a.dtype) * b for a, b in pairs))


class Cutoff(NamedTuple):
    """The labels whose key is above `key`, and those with that key whose index is below `label`."""

    key: Array
    label: Array

    def members(self, probs: Array) -> Array:
        keys, label = to_key(probs), lax.broadcasted_iota(jnp.int32, probs.shape, probs.ndim - 1)
        return keys + (label < self.label[..., None]).astype(keys.dtype) > self.key[..., None]


def _add_up(
    grid: Grid | _Tail, keys: Array, chosen: Array, watched: Array, *counted: Array
) -> tuple[Prefix, Array, Array, list[Array]]:
    """In one pass: the `chosen` labels, the least and the greatest of `watched`, and any further counts."""
    summed = jnp.where(chosen, keys, 0) if isinstance(grid, Grid) else jnp.where(chosen, 0, keys)
    terms = jnp.maximum(summed, 0).view(f"float{8 * keys.dtype.itemsize}")
    counts = [x.astype(jnp.int32) for x in (chosen, *counted)]
    least, greatest, size, *sums = reduce_together(
        (lax.min, jnp.iinfo(watched.dtype).max, watched),
        (lax.max, jnp.iinfo(watched.dtype).min, watched),
        *((lax.add, 0, x) for x in (*counts, *grid.digits(terms))),
    )
    mass = tuple(sums[len(counted) :]) if isinstance(grid, Grid) else (-sums[-1],)
    return Prefix(size, mass), least, greatest, sums[: len(counted)]


@jax.custom_jvp
def standing(probs: Array, own: Array, label: Array) -> tuple[Array, ...]:
    """The rank and mass of the label whose probability is `own`, and the row's smallest and largest entry.

    One of the last two is NaN if any entry is.
    """
    grid, keys = Grid.for_rows(probs), to_key(probs)
    prefix, low, high, _ = _add_up(grid, keys, Cutoff(to_key(own), label + 1).members(probs), keys)
    smallest, largest = from_key(low, grid.dtype), from_key(high, grid.dtype)
    return prefix.size.astype(grid.dtype), grid.value(prefix.mass), smallest, largest


@standing.defjvp
def _standing_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    probs, own, label = primals
    ahead = Cutoff(to_key(own), label + 1).members(probs)

    def rounded(probs: Array) -> tuple[Array, ...]:
        probs = jnp.where(jnp.isnan(probs), 0, probs)  # a masked row must not spoil the gradient
        mass = jnp.where(ahead, non_negative(probs), 0).sum(axis=-1)
        return ahead.sum(axis=-1, dtype=probs.dtype), mass, probs.min(axis=-1), probs.max(axis=-1)

    return standing(*primals), jax.jvp(rounded, (probs,), tangents[:1])[1]


def survey(probs: Array) -> tuple[Array, Array, Prefix]:
    """A row's smallest and largest entry, one of which is NaN if any is, and all its labels."""
    keys = to_key(probs)
    whole, low, high, _ = _add_up(Grid.for_rows(probs), keys, jnp.ones_like(probs, bool), keys)
    return from_key(low, probs.dtype), from_key(high, probs.dtype), whole


def _admit(flags: Array, fit: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The index of the first true flag that does not fit, and the number before it. Chunks go first."""

    def advance(counts: Array, before: Array) -> tuple[Array, Array]:
        totals = before + int_sum(jnp.where(jnp.tri(len(counts), dtype=bool), counts[None], 0))
        passed = (totals == 0) | fit(totals)
        return reduce_together(
            (lax.add, 0, passed.astype(jnp.int32)), (lax.max, 0, jnp.where(passed, totals, before))
        )

    width = 1 << (len(flags).bit_length() + 1) // 2
    chunks, before = advance(int_sum(flags[: len(flags) // width * width].reshape(-1, width)), jnp.int32(0))
    start = jnp.minimum(chunks * width, len(flags) - width)
    chunk = lax.dynamic_slice_in_dim(flags, start, width) & (
        start + lax.iota(jnp.int32, width) >= chunks * width
    )
    steps, before = advance(chunk.astype(jnp.int32), before)
    return start + steps, before


class _Bracket(NamedTuple):
    low: Array  # the first label outside the set has its key in [low, high]
    high: Array
    inside: Prefix  # the labels above `high`
    room: Array  # interpolation weights: how far the scores at the two ends are from the threshold
    excess: Array
    streak: Array  # how many passes in a row moved `high` (positive) or `low` (negative)
    passes: Array


class Row(NamedTuple):
    """One row of probabilities with its `survey`, and a score that never falls as the rank rises."""

    probs: Array
    smallest: Array
    largest: Array
    whole: Prefix
    score: LabelScore

    def likeliest(self, count: int) -> tuple[Array, Array]:
        """The first `count` labels in the order of rank, and their scores."""
        grid = Grid.for_rows(self.probs)
        p, labels = lax.top_k(from_key(to_key(self.probs), grid.dtype), count)  # -0.0 ties with 0.0
        mass = tuple(map(lax.cumsum, grid.digits(non_negative(p))))
        return labels, self._score_of_last(grid, Prefix(lax.iota(jnp.int32, count) + 1, mass), p)

    def best_score(self) -> Array:
        grid = Grid.for_rows(self.probs)
        first = Prefix(jnp.int32(1), grid.digits(non_negative(self.largest)))
        return self._score_of_last(grid, first, self.largest)

    def cutoff(self, q: Array) -> tuple[Cutoff, Array]:
        """The labels whose score is not above `q`, and their number."""
        return lax.platform_dependent(q, cpu=self._cutoff_by_interpolation, default=self._cutoff_by_halving)

    def _cutoff_by_interpolation(self, q: Array) -> tuple[Cutoff, Array]:
        grid = Grid.for_rows(self.probs)
        rough = self._search(_Tail(grid.value(self.whole.mass), grid.remainder(self.whole.mass)), q)
        b = self._search(grid, q, opener=rough.high)
        fit = partial(self._has_room, b.inside, b.low, q)

        def split_tie(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            key, pending = lax.optimization_barrier((b.low, state[2]))  # keeps the work inside the loop
            return *_admit(to_key(self.probs) == key, fit), ~pending

        # A loop of at most one trip. Unlike `cond`, under `vmap` it is skipped when no row needs it.
        zero = jnp.zeros_like(b.passes)
        index, tied, _ = lax.while_loop(lambda state: state[2], split_tie, (zero, zero, fit(zero + 1)))
        return Cutoff(b.low, index), b.inside.size + tied

    def _cutoff_by_halving(self, q: Array) -> tuple[Cutoff, Array]:
        grid = Grid.for_rows(self.probs)
        keys = to_key(self.probs)

        def measure(pivot: Array) -> tuple[Prefix, Array]:
            """The labels whose key is above `pivot`, and whether the set holds them all."""
            chosen = keys > pivot
            prefix, least, _, _ = _add_up(grid, keys, chosen, jnp.where(chosen, keys, to_key(self.largest)))
            last = self._score_of_last(grid, prefix, from_key(least, grid.dtype))
            return prefix, (prefix.size == 0) | ~(last > q)

        # The lowest pivot that passes is the key of the first label outside; for a full set, below all keys.
        lowest = jnp.full_like(self.largest + q, jnp.iinfo(keys.dtype).min, keys.dtype)
        key = bisect(lambda trial: measure(trial - 1)[1].astype(jnp.int32), jnp.int32(1), lowest)
        inside = measure(key)[0]
        index, tied = _admit(keys == key, partial(self._has_room, inside, key, q))
        return Cutoff(key, index), inside.size + tied

    def _has_room(self, inside: Prefix, key: Array, q: Array, tied: Array) -> Array:
        """Whether the set has room, beside the labels `inside`, for `tied` more that have this key."""
        grid = Grid.for_rows(self.probs)
        p = from_key(key, grid.dtype)
        prefix = inside.plus(grid, tied, p)
        return (prefix.size < len(self.probs)) & (self._score_of_last(grid, prefix, p) <= q)

    def _score_of_last(self, grid: Grid | _Tail, prefix: Prefix, p: Array) -> Array:
        return self.score(p, prefix.size, grid.value(prefix.mass))

    def _search(self, grid: Grid | _Tail, q: Array, opener: Array | None = None) -> _Bracket:
        """A bracket closed on the key of the first label outside the set; for a full set, below all keys."""
        keys, dtype, size = to_key(self.probs), self.probs.dtype, len(self.probs)
        best = self.score(self.largest, jnp.int32(1), self.largest)
        worst = self._score_of_last(Grid.for_rows(self.probs), self.whole, self.smallest)
        half_step = (jnp.nextafter(q, jnp.inf) - q) / 2  # scores round to `q` up to here

        def distance(s: Array, remainder: Array | float = 0) -> Array:
            """In log odds, which are nearly linear in the logarithm of the cut-off."""
            miss = abs((s - q) + (remainder - half_step))
            a, b = (miss / (abs(x) + 1e-7 * worst) for x in (jnp.minimum(s, q), worst - jnp.maximum(s, q)))
            return jnp.log1p(a + b + a * b)

        def narrow(b: _Bracket) -> _Bracket:
            pivot = self._pivot(b) if opener is None else jnp.where(b.passes == 0, opener, self._pivot(b))
            # Unsigned, the gap wraps around: it is least just below the pivot and greatest just above it.
            gap = (pivot - keys).view(f"uint{8 * keys.dtype.itemsize}")
            at_pivot = () if opener is None else (keys == pivot,)
            prefix, least, greatest, ties = _add_up(grid, keys, keys > pivot, gap, *at_pivot)
            below, above = pivot - least.view(keys.dtype), pivot - greatest.view(keys.dtype)
            longer = prefix.plus(grid, jnp.maximum(sum(ties), 1).astype(jnp.int32), from_key(below, dtype))
            last = self._score_of_last(grid, prefix, from_key(above, dtype))
            following = self._score_of_last(grid, longer, from_key(below, dtype))

            fits = (prefix.size == 0) | ~(last > q)
            remainder = jnp.where(fits, grid.remainder(longer.mass), grid.remainder(prefix.mass))
            d = distance(jnp.where(fits, following, last), remainder)
            again = jnp.where(fits, b.streak, -b.streak) > 0
            # Anderson and Bjorck's rule: discount an end that keeps standing.
            discount = jnp.where(again, jnp.maximum(1 - d / jnp.where(fits, b.room, b.excess), 0.3), 1)
            high = jnp.where(fits, jnp.where(prefix.size == size, b.low, below), b.high)
            return _Bracket(
                low=jnp.where(fits, jnp.where(following > q, high, b.low), above),
                high=high,
                inside=jax.tree.map(lambda new, old: jnp.where(fits, new, old), prefix, b.inside),
                room=jnp.where(fits, d, b.room * discount),
                excess=jnp.where(fits, b.excess * discount, d),
                streak=jnp.where(again, b.streak, 0) + jnp.where(fits, 1, -1),
                passes=b.passes + 1,
            )

        def is_open(b: _Bracket) -> Array:
            return (b.low < b.high) & (opener is not None or b.passes < _INTERPOLATIONS)

        low, high, zero = to_key(self.smallest) - 1, to_key(self.largest), jnp.zeros_like(best + q, jnp.int32)
        if opener is None:  # empty and full sets need no rough search
            low, high = jnp.where(best > q, high, low), jnp.where((best > q) | (worst > q), high, low)
        nothing = Prefix(zero, tuple(map(jnp.zeros_like, grid.digits(best))))
        start = _Bracket(low, high, nothing, distance(best), distance(worst), zero, zero)
        return lax.while_loop(is_open, narrow, varying_as(start))

    def _pivot(self, b: _Bracket) -> Array:
        """A key in [low, high), interpolated in the logarithm of the height above the smallest entry."""
        margin = (self.largest - self.smallest) * 2.0**-30
        low, high = (
            jnp.maximum(from_key(key, self.probs.dtype) - self.smallest, 0) + margin
            for key in (b.low, b.high)
        )
        share = jnp.where(abs(b.streak) < 4, b.excess / (b.room + b.excess), 0.5)
        guess = low * jnp.exp(share * jnp.log(high / low)) - margin + self.smallest
        middle = (b.low & b.high) + ((b.low ^ b.high) >> 1)
        pivot = jnp.where(jnp.isfinite(guess) & (b.passes < _INTERPOLATIONS), to_key(guess), middle)
        return jnp.clip(pivot, b.low, b.high - 1)
