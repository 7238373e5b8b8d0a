"""From one split's predictions to totals over its test rows, and from totals to means.

Without weights, coverage is counted on masks that are packed 32 rows to a word. A group then costs one
population count for every 32 rows.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf import metrics
from jaxconf._calibration.keys import requires
from jaxconf._calibration.scorer import AnyPrediction, Scorer, Truth
from jaxconf._inputs import convert, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes, ratio
from jaxconf._kernels.bitset import pack
from jaxconf._kernels.blocks import int_sum, reduce_together
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._public import is_built_in
from jaxconf.metrics._outcomes import Outcomes, volume_from

Metric = Callable[..., ArrayLike]
Means = dict[str, Array]  # the quantities of one method, by name


class Totals(NamedTuple):
    """Sums over the test rows of a split, with an axis of alphas. An engine's have one of splits before that.

    Attributes:
        tested: The rows, or their weights. The last axis has the whole pool and then each group. The axis of
            alphas has length 1.
        covered: Those that are covered, with the same last axis.
        size: The sizes of the sets, or of the regions that are bounded.
        empty: The empty sets or regions.
        unbounded: The regions that are unbounded. None for sets.
        bounded: The others. None for sets.
        other_sums: Further sums over all the test rows, by name.
        finished: Values of a whole split, by name, which are reported as they are.
    """

    tested: Array
    covered: Array
    size: Array
    empty: Array
    unbounded: Array | None = None
    bounded: Array | None = None
    other_sums: dict[str, Array] | None = None
    finished: dict[str, Array] | None = None

    def means(self) -> Means:
        tested = self.tested[..., 0]
        coverage = _divide(self.covered, self.tested)
        unbounded = 0 * self.empty if self.unbounded is None else self.unbounded
        means = {
            "coverage": coverage[..., 0],
            "group_coverage": coverage[..., 1:],
            "size": self._mean_size(),
            "empty": _divide(self.empty, tested),
            "unbounded": _divide(unbounded, tested),
        }
        for name, total in (self.other_sums or {}).items():
            means[name] = _divide(total, tested)
        return means | (self.finished or {})

    def _mean_size(self) -> Array:
        """It is infinite if rows were tested and none of their regions is bounded."""
        tested = self.tested[..., 0]
        if self.bounded is None:
            return _divide(self.size, tested)
        has_finite_mean = (self.bounded > 0) | (tested == 0)
        where = jnp.where if convert.traced(self) else np.where
        return _divide(cast(Array, where(has_finite_mean, self.size, np.inf)), self.bounded)


def _divide(total: Array, count: Array) -> Array:
    """Correctly rounded for whole totals. An eager study has them on the host, and compiles nothing here."""
    if not convert.traced(total):
        with np.errstate(invalid="ignore", divide="ignore"):
            return (total / count).astype(jax.dtypes.canonicalize_dtype(float))
    if convert.is_floating(total):
        return total / count.astype(total.dtype)
    return ratio(total, count)


@dataclass(frozen=True, eq=False)
class BoundMetric:
    """A metric of the user's, with the labels that it judges predictions by.

    Attributes:
        name: Its name in `metrics=`.
        function: The metric itself.
        labels: The pool's, with zeros for those that are masked.
        entry_mask: The pool's `where` if that masks single entries, and otherwise None.
        gets_host_labels: Whether to keep the labels from JAX, which would round them.
    """

    name: str
    function: Metric
    labels: Array
    entry_mask: Array | None
    gets_host_labels: bool

    def evaluate(self, prediction: AnyPrediction, alpha: Array, tests: Array) -> Array:
        """A value for each row, or one for all the rows in the mask `tests`."""
        n = len(self.labels)
        where = self.entry_mask
        if where is None and requires(self.function, "where"):
            where = jnp.ones(n, bool)
        result = self._call(prediction, alpha, where)

        shape = getattr(result, "shape", None)
        if shape == (n,):
            return result
        if shape != () or not _takes_where(self.function):
            raise ValueError(
                f"metrics[{self.name!r}] must give one value for each of the {n} examples, as "
                "metrics.covered does; or take where= and give one number for the examples that it keeps. "
                f"Got {described(result)}."
            )
        # The first call only showed the kind of metric, and the compiler drops it.
        if self.entry_mask is not None:
            tests = self.entry_mask & append_axes(tests, self.entry_mask.ndim - 1)
        return self._call(prediction, alpha, tests)

    def _call(self, prediction: AnyPrediction, alpha: Array, where: Array | None) -> Array:
        options = {}
        if where is not None:
            options["where"] = where
        if requires(self.function, "alpha"):
            options["alpha"] = alpha
        labels = self.labels if self.gets_host_labels else jnp.asarray(self.labels)
        return cast(Array, self.function(prediction, labels, **options))


def _takes_where(metric: Metric) -> bool:
    return "where" in inspect.signature(metric).parameters


def bind_metric(name: str, metric: Metric, labels: ArrayLike, where: Array | None) -> BoundMetric:
    if metric is metrics.interval_score:
        metric = _interval_score_of_each_row
    entry_mask = where if where is not None and where.ndim > 1 else None
    if entry_mask is not None and not _takes_where(metric):
        raise ValueError(f"where= masks single entries, so metrics[{name!r}] needs a parameter where.")

    given = convert.view(labels, "labels")
    filled = values.filled(convert.array(given, "labels"), where, 0)
    # A built-in metric gets real targets unrounded, so that it counts what `coverage` does.
    is_ours = is_built_in(getattr(metric, "func", metric))
    are_integers_too_large_for_jax = filled.dtype.kind != given.dtype.kind
    return BoundMetric(name, metric, filled, entry_mask, is_ours or are_integers_too_large_for_jax)


def _interval_score_of_each_row(interval: AnyPrediction, y: Array, alpha: Array) -> Array:
    """`metrics.interval_score` in a form that can be weighted: each row is a test set of its own."""
    test_sets = jax.tree.map(lambda x: jnp.asarray(x)[:, None], (interval, y))
    return jax.vmap(lambda interval, y: metrics.interval_score(interval, y, alpha))(*test_sets)


def metric_key(name: str) -> str:
    """Where a metric of the user's is among the `Means`, whose own names it may share."""
    return f"metrics/{name}"


def described(result: object) -> object:
    """The dtypes and shapes of what a user's function returned, for an error."""
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", result)


class _TestRows(NamedTuple):
    """The test rows of one split. The fields have a first axis of length 1, which stands for all alphas."""

    mask: Array
    packed: Array
    weights: Array | None

    def total(self, x: Array, among: Array | None = None) -> Array:
        """The weighted sum of `(alphas, n)` values, in floats."""
        mask = self.mask if among is None else self.mask & among
        terms = x.astype(float)
        if self.weights is not None:
            terms = terms * self.weights
        return jnp.where(mask, terms, 0).sum(axis=-1)

    def log_total(self, logarithms: Array, among: Array) -> Array:
        """The logarithm of a `total`, from the logarithms of its values."""
        terms = logarithms.astype(float)
        if self.weights is not None:
            terms = terms + jnp.log(self.weights)
        return jax.nn.logsumexp(jnp.where(self.mask & among, terms, -jnp.inf), axis=-1)

    def counts(self, *columns: Array) -> list[Array]:
        """The `total` of each array of whole numbers. Without weights they are exact, and take one pass."""
        if self.weights is not None:
            return [self.total(x) for x in columns]
        terms = [(lax.add, 0, jnp.where(self.mask, x.astype(jnp.int32), 0)) for x in columns]
        return reduce_together(*terms)

    def tested_and_covered(self, covered: Array, members: Array) -> tuple[Array, Array]:
        """Those two fields of `Totals`."""
        if self.weights is None:
            packed_covered = self.packed & pack_rows(covered)
            return count_members(self.packed, members), count_members(packed_covered, members)

        def weight_in_groups(rows: Array) -> Array:
            weights = jnp.where(rows, cast(Array, self.weights), 0)
            return jnp.dot(weights, members.astype(weights.dtype), precision="highest")

        return weight_in_groups(self.mask), weight_in_groups(self.mask & covered)


@pytree_dataclass
@dataclass(frozen=True)
class Scorecard:
    """The truth that one method is judged against, and what is asked.

    Attributes:
        scorer: It says what became of each row.
        truth: The labels or targets, as that scorer has read them.
        counted: `(n,)` mask of the rows that have a truth, or None for all.
        alphas: A vector, for the metrics.
        members: From `members_of_groups`.
        weights: `(n,)` weights of the test rows, or None.
        metrics: The user's.
        n: The rows in the pool.
        reports_volume: Whether the targets have several outputs, and the regions are no `Interval`.
    """

    scorer: Scorer
    truth: Truth
    counted: Array | None
    alphas: Array
    members: Array
    weights: Array | None
    metrics: tuple[BoundMetric, ...] = field(metadata=STATIC)
    n: int = field(metadata=STATIC)
    reports_volume: bool = field(metadata=STATIC)

    def outcomes(self, predictions: AnyPrediction) -> Outcomes:
        """What became of each row. Both have a first axis of alphas."""
        return jax.vmap(lambda prediction: self.scorer.outcomes(prediction, self.truth))(predictions)

    def totals(
        self, predictions: AnyPrediction, outcomes: Outcomes, tests: Array, packed_tests: Array
    ) -> Totals:
        """Those of one split, whose test rows are `tests`."""
        if self.counted is not None:
            tests = tests & self.counted
            packed_tests = packed_tests & pack_rows(self.counted)
        weights = None if self.weights is None else self.weights[None]
        rows = _TestRows(tests[None], packed_tests[None], weights)
        tested, covered = rows.tested_and_covered(outcomes.covered, self.members)

        other_sums, finished = self._metrics(predictions, rows)
        if outcomes.missed is not None:
            other_sums["miss_rate"] = rows.total(outcomes.missed)

        sizes_are_counts = jnp.issubdtype(outcomes.size.dtype, jnp.integer)
        if sizes_are_counts:
            size, empty = rows.counts(outcomes.size, outcomes.empty)
            return Totals(tested, covered, size, empty, other_sums=other_sums, finished=finished)

        is_bounded = outcomes.size < jnp.inf
        empty, unbounded, bounded = rows.counts(outcomes.empty, ~is_bounded, is_bounded)
        size = rows.total(outcomes.size, among=is_bounded)
        if outcomes.volume is not None:
            finished |= _mean_volumes(outcomes, rows, is_bounded, bounded, unbounded)
        if self.reports_volume and _has_one_size_per_row(predictions):
            finished["size"] = finished["volume"]
        return Totals(tested, covered, size, empty, unbounded, bounded, other_sums, finished)

    def _metrics(
        self, predictions: AnyPrediction, rows: _TestRows
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The sums of the metrics that give a value for each row, and the values of the others."""
        sums = {}
        finished = {}
        for metric in self.metrics:
            result = jax.vmap(metric.evaluate, in_axes=(0, 0, None))(predictions, self.alphas, rows.mask[0])
            if result.ndim == 2:
                sums[metric_key(metric.name)] = rows.total(result)
            elif self.weights is None:
                finished[metric_key(metric.name)] = result.astype(float)
            else:
                raise ValueError(
                    f"metrics[{metric.name!r}] gives one number for all the test rows, which test_weights "
                    "cannot weigh. Make it give a value for each row, as metrics.covered does."
                )
        return sums, finished


def _has_one_size_per_row(regions: AnyPrediction) -> bool:
    """Whether their size is a volume, as an ellipsoid's is. A union of intervals has one for each output."""
    sizes = jax.eval_shape(jax.vmap(lambda region: region.size()), regions)
    return sizes.ndim == 2  # alphas and rows


def _mean_volumes(
    outcomes: Outcomes, rows: _TestRows, is_bounded: Array, bounded: Array, unbounded: Array
) -> dict[str, Array]:
    """The mean volume of the bounded regions, and its logarithm, which holds what a float32 cannot."""
    assert outcomes.volume is not None and outcomes.log_volume is not None
    total_weight = bounded.astype(float)
    log_mean = rows.log_total(outcomes.log_volume, among=is_bounded) - jnp.log(total_weight)
    log_mean = jnp.where((bounded == 0) & (unbounded > 0), jnp.inf, log_mean)
    direct_mean = rows.total(outcomes.volume, among=is_bounded) / total_weight
    return {"volume": volume_from(log_mean, direct_mean), "log_volume": log_mean}


@jax.jit(static_argnums=(1, 2, 3))
@on_whole_arrays
def members_of_groups(groups: Array | None, num_groups: int, n: int, weighted: bool) -> Array:
    """Masks of all the rows and then of each group: `(n, 1 + num_groups)` if `weighted`, and else packed."""
    if not weighted:
        return packed_members(groups, num_groups, _rows_by_bit(n))
    if groups is None:
        return jnp.ones((n, 1), bool)
    if groups.ndim == 1:
        groups = jax.nn.one_hot(groups, num_groups, dtype=bool)
    return _after_whole_pool(groups)


def packed_members(groups: Array | None, num_groups: int, rows_by_bit: Array) -> Array:
    """Packed masks of shape `(1 + num_groups, words)`: of all the rows, and then of each group.

    `rows_by_bit` is `(32, words)`, and has the row that each bit stands for, or -1.
    """
    members = (rows_by_bit >= 0)[None]
    if groups is not None and groups.ndim == 2:
        members &= _after_whole_pool(groups).T[:, rows_by_bit]
    elif groups is not None:
        numbers = np.arange(-1, num_groups, dtype=np.int32)[:, None, None]  # -1 stands for the whole pool
        members &= (groups[rows_by_bit][None] == numbers) | (numbers < 0)
    return pack_bits(members)


def _after_whole_pool(masks: Array) -> Array:
    """`(n, G)` masks behind a first column that holds every row."""
    return jnp.pad(masks, ((0, 0), (1, 0)), constant_values=True)


def count_members(words: Array, members: Array) -> Array:
    """How many set bits of `(..., words)` lie in each of the `packed_members`."""
    words, members = jnp.broadcast_arrays(words[..., None, :], members)
    return int_sum(lax.population_count(words & members))


def pack_bits(mask: Array) -> Array:
    """`(..., 32, words)` booleans as `(..., words)`. Unlike `pack`, this vectorises across the words."""
    bits = 1 << np.arange(32, dtype=np.int32)[:, None]
    bits = np.expand_dims(bits, tuple(range(mask.ndim - 2)))
    return jnp.where(mask, bits, 0).sum(axis=-2, dtype=jnp.int32)


def pack_rows(mask: Array) -> Array:
    """`(..., n)` booleans as words, in the order of `_rows_by_bit`. Padding first is five times slower."""
    *leading, n = mask.shape
    num_words = n // 32
    in_full_words = mask[..., : 32 * num_words].reshape(*leading, 32, num_words)
    left_over = mask[..., 32 * num_words :]
    return jnp.concatenate([pack_bits(in_full_words), pack(left_over)], axis=-1)


def _rows_by_bit(n: int) -> Array:
    """`(32, words)`: the row that `pack_rows` puts in each bit of each word, or -1."""
    num_words = n // 32
    in_full_words = jnp.arange(32 * num_words, dtype=jnp.int32).reshape(32, num_words)
    if n % 32 == 0:
        return in_full_words
    last_word = jnp.arange(32 * num_words, 32 * num_words + 32, dtype=jnp.int32)[:, None]
    return jnp.hstack([in_full_words, jnp.where(last_word < n, last_word, -1)])
