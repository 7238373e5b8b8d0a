"""The fast engine, for fixed classification scores with one threshold or one for each class.

**Thresholds.** The pool is sorted once, by class and then by the true label's score. A split is a packed mask
in that order, and a threshold is the score at its k-th set bit. Each class starts a new word, so a word has
one threshold. The plain rule is the case in which the first class holds every row.

**Set sizes.** No set is built. With few labels, every score is compared with every threshold, one label's
column at a time. With many, that is avoided: the thresholds of different splits lie in a narrow band around
the whole pool's, which is called the pivot. Each row's set is counted once at the pivot, and only the scores
inside the band correct that count. If the band holds too many, as with heavy ties or small classes, every
score is compared after all, as it always is on an accelerator.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._core.rank import ExactAlpha, rank_among
from jaxconf._kernels.arithmetic import at_least_float32, take_labels
from jaxconf._kernels.bitset import Bitset, pack
from jaxconf._kernels.blocks import cached_count, int_sum, map_blocks, reduce_together
from jaxconf._kernels.counting import to_key
from jaxconf._kernels.order import with_sentinels
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._study.scorecard import Totals, count_members, pack_bits, packed_members
from jaxconf._study.splits import Splits
from jaxconf._study.study import FEW_LABELS, Block, splits_per_block

_COMPARISONS_PER_LAUNCH = 2**28  # on an accelerator; they are summed as they are made, and never stored
_BAND_ENTRIES_PER_STEP = 512
_BAND_ENTRY_COST = 40  # in plain comparisons
_ROW_COST = 64  # that of starting a row, likewise


def check_size(shape: tuple[int, ...], name: str) -> None:
    """Positions in a packed mask of all the scores must fit in an int32."""
    if len(shape) != 2:
        return
    n, num_labels = shape
    if n * 32 * _ceil_divide(num_labels, 32) >= 2**31:
        raise ValueError(f"{name} of shape {shape} is past the limit of 2**31 entries; study a subsample.")


class SetCounts(NamedTuple):
    """Sums over the test rows of each split."""

    labels: Array  # in all the sets together
    empty: Array  # sets


class Pivots(NamedTuple):
    """What a pool with many labels counts its set sizes from.

    Attributes:
        thresholds: `(alphas, classes)`, those of the whole pool.
        set_sizes: `(alphas, places)`, at those thresholds.
        best_scores: `(places,)`, the lowest score of each row.
    """

    thresholds: Array
    set_sizes: Array
    best_scores: Array


@pytree_dataclass
@dataclass(frozen=True)
class SortedPool:
    """A pool in sorted order. A "place" is a position in that order, and 32 places make a word.

    Attributes:
        rows: `(places,)` the row at each place, or -1 in those that fill up a class's last word.
        true_scores: `(32, words)`, by bit and word.
        first_words: Where each class starts, and then where the last one ends.
        word_classes: The class of each word.
        label_classes: The class whose threshold each label takes. A single entry stands for all labels.
        members: From `packed_members`. The first mask is that of the places that hold a row.
        scores: With few labels `(K, places)`. With many `(n, K)`, as they came.
        pivots: None with few labels.
        is_bad: Whether a traced score or label is bad.
        num_labels: K.
        counts_empty: Whether empty sets must be counted where that costs time.
    """

    rows: Array
    true_scores: Array
    first_words: Array
    word_classes: Array
    label_classes: Array
    members: Array
    scores: Array
    pivots: Pivots | None
    is_bad: Array
    num_labels: int = field(metadata=STATIC)
    counts_empty: bool = field(metadata=STATIC)

    def thresholds(self, calibrates: Array, alphas: ExactAlpha) -> Array:
        """`(alphas, classes)`, for one split's packed mask of calibration places."""
        bits = Bitset.of(calibrates)
        before_class = bits.count_before(32 * self.first_words)
        m = before_class[1:] - before_class[:-1]
        k = rank_among(m, alphas)
        place = bits.position(before_class[None, :-1] + k)
        bit = place & 31
        word = place >> 5
        found = self.true_scores.ravel().at[bit * len(calibrates) + word].get(mode="clip")
        q = with_sentinels(found, k, m[None])
        is_bad = jnp.isnan(alphas.value) | self.is_bad
        return jnp.where(is_bad[:, None], jnp.nan, q)


@pytree_dataclass
@dataclass(frozen=True)
class SortedEngine:
    """An `Engine`, made by `sort_pool`."""

    pool: SortedPool
    alphas: ExactAlpha  # a vector
    reports_thresholds: bool = field(metadata=STATIC)

    reports_volume = False

    def block_size(self, num_splits: int, on_cpu: bool) -> int:
        per_scan = _splits_per_scan(self.pool, self.alphas, on_cpu)
        if self.pool.pivots is None:
            return per_scan
        # Each block costs a pass over all the scores, but a short study must not pay for a long one's splits.
        return max(per_scan, 1000 if num_splits > 300 else 100)

    def measure(self, block: Block) -> list[Totals]:
        each_size = []
        for splits in block.splits:
            q, totals = _measure(self.pool, splits, self.alphas, block.on_cpu)
            if self.reports_thresholds:
                totals = totals._replace(finished={"threshold": q})
            each_size.append(totals)
        return each_size


def sort_pool(
    scores: Array,
    labels: Array,
    alphas: ExactAlpha,
    *,
    groups: Array | None,
    num_groups: int,
    by_class: bool,
    reports: Literal["thresholds", "empty sets"],
) -> SortedEngine:
    """The engine for `(n, K)` scores and a vector of alphas. It also `reports` one of two more things."""
    num_labels = scores.shape[1]
    has_few_labels = num_labels <= FEW_LABELS
    if by_class:
        label_classes = np.arange(num_labels, dtype=np.int32)
    elif has_few_labels:
        label_classes = np.zeros(num_labels, np.int32)  # so that both rules run the same programs
    else:
        label_classes = np.zeros(1, np.int32)

    pivot_alphas = None if has_few_labels else alphas
    counts_empty = reports == "empty sets" and not has_few_labels  # with few it is free, and always done
    pool = _sort(scores, labels, pivot_alphas, label_classes, groups, num_groups, counts_empty)
    return SortedEngine(pool, alphas, reports_thresholds=reports == "thresholds")


@jax.jit(static_argnums=(5, 6))
@on_whole_arrays
def _sort(
    scores: Array,
    labels: Array,
    pivot_alphas: ExactAlpha | None,
    label_classes: Array,
    groups: Array | None,
    num_groups: int,
    counts_empty: bool,
) -> SortedPool:
    scores = at_least_float32(scores)
    true_scores = take_labels(scores, labels)
    scores = lax.stop_gradient(scores)

    num_classes = len(label_classes)
    row_classes = labels * jnp.sign(label_classes[-1])  # all 0 for the plain rule
    place_classes, rows = _sorted_places(row_classes, true_scores, num_classes)
    word_classes = place_classes[::32]
    class_ends = np.arange(num_classes + 1, dtype=np.int32)
    rows_by_bit = rows.reshape(-1, 32).T
    is_bad = jnp.isnan(scores) | (labels < 0)[:, None]
    pool = SortedPool(
        rows=rows,
        true_scores=true_scores[rows_by_bit],
        first_words=int_sum(word_classes[None] < class_ends[:, None]),
        word_classes=word_classes,
        label_classes=label_classes,
        members=packed_members(groups, num_groups, rows_by_bit),
        scores=scores,
        pivots=None,
        is_bad=int_sum(is_bad, (0, 1)) > 0,
        num_labels=scores.shape[1],
        counts_empty=counts_empty,
    )
    if pivot_alphas is None:
        return replace(pool, scores=scores[rows].T)

    thresholds = lax.stop_gradient(pool.thresholds(pool.members[0], pivot_alphas))
    set_sizes = lax.map(lambda q: _row_sizes(scores, q)[rows], thresholds)
    return replace(pool, pivots=Pivots(thresholds, set_sizes, best_scores=scores.min(axis=1)[rows]))


def _sorted_places(row_classes: Array, true_scores: Array, num_classes: int) -> tuple[Array, Array]:
    """The class and the row at each place. Blank rows, numbered -1, fill up each class's last word."""
    n = len(row_classes)
    # How many blanks a class needs depends on the data. So each class is offered 32, and those that it does
    # not need go to an extra class, which sorts last.
    classes = np.arange(num_classes + 1, dtype=np.int32)[:, None]
    num_needed = -int_sum(row_classes[None] == classes)[:, None] % 32
    is_needed = np.arange(32, dtype=np.int32)[None] < num_needed
    num_blanks = 32 * num_classes + -n % 32  # which also makes the places a whole number of words
    blank_classes = jnp.where(is_needed, classes, num_classes).ravel()[:num_blanks]

    all_classes = jnp.concatenate([row_classes, blank_classes])
    all_keys = jnp.pad(to_key(true_scores), (0, num_blanks))
    all_rows = jnp.pad(jnp.arange(n, dtype=jnp.int32), (0, num_blanks), constant_values=-1)
    place_classes, _, rows = lax.sort((all_classes, all_keys, all_rows), num_keys=2)
    return place_classes, rows


def _splits_per_scan(pool: SortedPool, alphas: ExactAlpha, on_cpu: bool) -> int:
    return splits_per_block(len(pool.rows), alphas.value.size, on_cpu)


@jax.jit(static_argnums=3)
def _measure(pool: SortedPool, splits: Splits, alphas: ExactAlpha, on_cpu: bool) -> tuple[Array, Totals]:
    """The thresholds, of shape `(splits, alphas, classes)`, and the totals."""
    per_scan = _splits_per_scan(pool, alphas, on_cpu)
    q, totals = map_blocks(lambda part: _scan(pool, part, alphas), splits, per_scan)
    if pool.pivots is None:
        return q, totals

    # The band corrects only the number of labels. With one threshold, `_scan` has counted the empty sets.
    may_use_band = len(pool.label_classes) == 1 or not pool.counts_empty

    def count_on_cpu(q: Array, pivot: Array, at_pivot: SetCounts) -> SetCounts:
        if may_use_band:
            return _count_from_pivot(pool.scores, splits, q, pivot, at_pivot)
        zeros = jax.tree.map(jnp.zeros_like, at_pivot)
        return _count_all_scores(pool.scores, splits, q, zeros, _cached_rows(pool.num_labels))

    def count_elsewhere(q: Array, pivot: Array, at_pivot: SetCounts) -> SetCounts:
        # The band's loop has a length that depends on the data, so each step would wait for the host.
        zeros = jax.tree.map(jnp.zeros_like, at_pivot)
        rows_per_step = cached_count(len(q) * pool.num_labels, _COMPARISONS_PER_LAUNCH)
        return _count_all_scores(pool.scores, splits, q, zeros, rows_per_step)

    def at_one_alpha(args: tuple[Array, Array, SetCounts]) -> SetCounts:
        return lax.platform_dependent(*args, cpu=count_on_cpu, default=count_elsewhere)

    q_by_alpha = lax.stop_gradient(q).swapaxes(0, 1)
    at_pivots = SetCounts(totals.size.T, totals.empty.T)
    counts = lax.map(at_one_alpha, (q_by_alpha, pool.pivots.thresholds, at_pivots))

    sets_are_full = jnp.isnan(q[..., 0])
    size = jnp.where(sets_are_full, pool.num_labels * totals.tested[..., 0], counts.labels.T)
    empty = jnp.where(sets_are_full, 0, counts.empty.T)
    return q, totals._replace(size=size, empty=empty)


def _scan(pool: SortedPool, splits: Splits, alphas: ExactAlpha) -> tuple[Array, Totals]:
    """`_measure` in one pass over the places. With many labels, the sizes are those at the pivots."""
    holds_row = pool.members[:1]
    calibrates = pack(splits.calibrates(pool.rows)) & holds_row
    # Without `num_test` the mask that is packed here is the one above, so the compiler packs it once.
    tests = ~pack(~splits.tests(pool.rows)) & holds_row
    q = jax.vmap(lambda words: pool.thresholds(words, alphas))(calibrates)

    fixed_q = lax.stop_gradient(q)
    q_of_word = jnp.take(fixed_q, pool.word_classes, axis=2, mode="clip")
    misses = pack_bits(pool.true_scores[None, None] > q_of_word[:, :, None])
    tested = count_members(tests[:, None], pool.members)
    covered = count_members(tests[:, None] & ~misses, pool.members)

    is_tested = _unpack(tests)[:, None]
    if pool.pivots is None:
        sizes_at = jax.vmap(jax.vmap(lambda q: _column_sizes(pool.scores, q[pool.label_classes, None])))
        sizes = sizes_at(fixed_q)
        is_empty = sizes == 0
    else:
        sizes = pool.pivots.set_sizes[None]
        is_empty = pool.pivots.best_scores[None, None] > fixed_q[..., :1]
    counts = _count_sets(sizes, is_empty, is_tested)
    return q, Totals(tested, covered, size=counts.labels, empty=counts.empty)


def _unpack(words: Array) -> Array:
    """The inverse of `pack`. The barrier keeps the compiler from repeating it for each alpha."""
    bits = (words[..., None] >> np.arange(32, dtype=np.int32)[None, None]) & 1
    return lax.optimization_barrier(bits.astype(bool).reshape(len(words), -1))


def _row_sizes(scores: Array, q: Array) -> Array:
    """The size of each row's set, for `(n, K)` scores and thresholds of shape `(1,)` or `(K,)`."""
    return int_sum(scores <= q[None])


def _column_sizes(columns: Array, q: Array) -> Array:
    """`_row_sizes` of `(K, n)` scores, for thresholds that broadcast against them. NaN keeps a label."""
    num_labels = len(columns)
    q = jnp.broadcast_to(q, columns.shape)
    left_out = [(columns[label] > q[label]).astype(jnp.int32) for label in range(num_labels)]
    return num_labels - sum(left_out[1:], left_out[0])


def _count_sets(sizes: Array, is_empty: Array, is_tested: Array) -> SetCounts:
    """The sums along the last axis, in one pass."""
    labels, empty = reduce_together(
        (lax.add, 0, jnp.where(is_tested, sizes, 0)),
        (lax.add, 0, (is_tested & is_empty).astype(jnp.int32)),
    )
    return SetCounts(labels, empty)


def _cached_rows(num_labels: int) -> int:
    """How many rows of scores a CPU should compare with all the thresholds at once."""
    return min(max(cached_count(num_labels), 8), 1024)


def _count_all_scores(
    scores: Array,
    splits: Splits,
    q: Array,
    start: SetCounts,
    rows_per_step: int,
    is_needed: Array | None = None,
) -> SetCounts:
    """`start` plus the counts at thresholds of shape `(splits, 1)` or `(splits, K)`, if that `is_needed`."""
    n = len(scores)
    rows_per_step = min(rows_per_step, n)

    def add_rows(step: Array, counts: SetCounts) -> SetCounts:
        # A last step that would overrun is moved back, and does not count again the rows that it repeats.
        first_new_row = step * rows_per_step
        first_row = jnp.minimum(first_new_row, n - rows_per_step)
        rows = first_row + jnp.arange(rows_per_step, dtype=jnp.int32)
        is_tested = splits.tests(rows) & (rows >= first_new_row)[None]
        some_scores = lax.dynamic_slice_in_dim(scores, first_row, rows_per_step)
        sizes = jax.vmap(lambda q: _row_sizes(some_scores, q))(q)
        return jax.tree.map(jnp.add, counts, _count_sets(sizes, sizes == 0, is_tested))

    num_steps = np.int32(_ceil_divide(n, rows_per_step))
    if is_needed is not None:
        num_steps = jnp.where(is_needed, num_steps, 0)
    return lax.fori_loop(np.int32(0), num_steps, add_rows, start)


def _count_from_pivot(
    scores: Array, splits: Splits, q: Array, pivot: Array, at_pivot: SetCounts
) -> SetCounts:
    """The counts at thresholds `q`, from those at `pivot`, which is like one row of `q`."""
    n, num_labels = scores.shape
    low = jnp.minimum(q.min(axis=0), pivot)[None]
    high = jnp.maximum(q.max(axis=0), pivot)[None]
    words = map_blocks(lambda part: pack((part > low) & (part <= high)), scores, cached_count(num_labels))
    band = Bitset.of(words.ravel())
    band_size = band.through[-1]

    def correct(step: Array, num_in_sets: Array) -> Array:
        k = step * _BAND_ENTRIES_PER_STEP + jnp.arange(1, _BAND_ENTRIES_PER_STEP + 1, dtype=jnp.int32)
        position = band.position(jnp.minimum(k, band_size))
        rows, labels = jnp.divmod(position, 32 * words.shape[1])
        entries = jnp.where(k <= band_size, scores[rows, labels], jnp.nan)[:, None]  # NaN changes no count
        if len(pivot) > 1:
            entry_q = q.T[labels]
            entry_pivot = pivot[labels, None]
        else:
            entry_q = q.T
            entry_pivot = pivot[None]
        change = (entries <= entry_q).astype(jnp.int32) - (entries <= entry_pivot).astype(jnp.int32)
        return num_in_sets + jnp.where(splits.tests(rows).T, change, 0).sum(axis=0, dtype=jnp.int32)

    # One of the two loops takes no steps. A cond would run both of its sides under vmap.
    is_narrow = band_size <= n * (num_labels + _ROW_COST) // _BAND_ENTRY_COST
    start = jax.tree.map(lambda count: jnp.where(is_narrow, count, 0), at_pivot)
    num_steps = jnp.where(is_narrow, -(-band_size // _BAND_ENTRIES_PER_STEP), 0)
    corrected = start._replace(labels=lax.fori_loop(np.int32(0), num_steps, correct, start.labels))
    return _count_all_scores(scores, splits, q, corrected, _cached_rows(num_labels), is_needed=~is_narrow)


def _ceil_divide(a: int, b: int) -> int:
    return -(-a // b)
