"""Coverage and set size over many random splits of one pool."""

from dataclasses import dataclass, field

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxconf import theory
from jaxconf._calibration.reading import unless_probabilities
from jaxconf._core.rank import read_alpha
from jaxconf._inputs import arguments, convert
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._study.scorecard import Means
from jaxconf._study.sorted_engine import check_size, sort_pool
from jaxconf._study.study import SplitPlan, run_study


@pytree_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class CoverageStudy:
    """The outcome of `coverage_study`. Printing it gives a table of means beside the exact law.

    Attributes:
        threshold: `alpha.shape + (num_splits,)`, with a last axis of K if class-conditional.
        coverage: `alpha.shape + (num_splits,)`, the covered fraction of each split's test rows.
        set_size: `alpha.shape + (num_splits,)`, the mean size of each split's test sets.
        class_coverage: `alpha.shape + (num_splits, K)`, NaN for a class without test rows; None unless
            `per_class` was set.
        alpha: The miscoverage levels.
        num_calibration: Calibration rows per split.
        num_test: Test rows per split.
        class_conditional: Whether each class had its own threshold.
    """

    threshold: Array
    coverage: Array
    set_size: Array
    class_coverage: Array | None
    alpha: Array
    num_calibration: int = field(metadata=STATIC)
    num_test: int = field(metadata=STATIC)
    class_conditional: bool = field(metadata=STATIC)

    def __repr__(self) -> str:
        title = f"CoverageStudy of {self.num_calibration:,} calibration and {self.num_test:,} test rows"
        arrays = (self.alpha, self.coverage, self.set_size)
        if convert.traced(arrays) or not all(isinstance(x, Array | np.ndarray) for x in arrays):
            return title

        num_splits = self.coverage.shape[-1]
        title += f", {num_splits:,} splits"
        if self.class_conditional:
            title += ", class-conditional"
        lines = [title, "   alpha  coverage  std error  exact law  law's std error  set size"]
        coverages = np.asarray(self.coverage, float).reshape(-1, num_splits)
        sizes = np.asarray(self.set_size, float).reshape(-1, num_splits)
        for alpha, coverage, size in zip(np.ravel(self.alpha), coverages, sizes, strict=True):
            lines.append(self._line(alpha, coverage, size))
        return "\n".join(lines)

    def _line(self, alpha: float, coverage: np.ndarray, size: np.ndarray) -> str:
        """The table's row for one alpha, from the values of its splits."""
        root_of_splits = len(coverage) ** 0.5
        error = "-"
        if len(coverage) > 1:
            error = f"{coverage.std(ddof=1) / root_of_splits:.5f}"

        law = f">= {1 - alpha:.4f}"
        law_error = "-"
        if not self.class_conditional and 0 < alpha < 1:
            law = f"{theory.coverage_mean(self.num_calibration, alpha):.4f}"
            spread_of_one = theory.coverage_std(self.num_calibration, alpha, num_test=self.num_test)
            law_error = f"{spread_of_one / root_of_splits:.5f}"
        return f"{alpha:8.4g}{coverage.mean():10.4f}{error:>11}{law:>11}{law_error:>17}{size.mean():10.3f}"


def coverage_study(
    key: Array,
    scores: ArrayLike,
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    num_calibration: int,
    num_splits: int,
    class_conditional: bool = False,
    per_class: bool = False,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> CoverageStudy:
    """Calibrate and test on many random splits of a pool of scored examples.

    Each split gives exactly what `quantile_threshold(where=mask)` and `set_mask` give on that mask of
    `random_splits` with the same key, so two scores studied with one key share their splits. Random splits
    are exchangeable whatever the pool, so expected coverage is at least `1 - alpha`, and follows
    `theory.count_pmf` without ties. That says nothing about data from elsewhere. Traced bad input gives
    NaN thresholds and full sets.

    The scores are the same in every split. If they are randomized, the printed standard error therefore
    leaves out the variation of their one draw of `U`, which can be many times larger, above all within a
    class. `compare` draws `U` afresh in every split.

    Args:
        key: A random key.
        scores: `(n, K)` scores, such as `scores.lac(probs)`, with n times K (rounded up to a multiple of 32)
            below 2**31.
        labels: `(n,)` integers in 0..K-1.
        alpha: Miscoverage levels in (0, 1).
        num_calibration: Calibration rows per split, in 0..n-1. The other rows are tested.
        num_splits: How many splits to draw.
        class_conditional: Calibrate each class by itself, as `group_thresholds` does.
        per_class: Also report each class's coverage.
        batch_size: The most splits that one device draws at once. It changes no result.
        mesh: Devices to spread the splits over. Each holds the whole pool.
        progress: Show a tqdm bar. Not available under `jit`.

    >>> scores = jax.random.uniform(jax.random.key(0), (200, 3))
    >>> labels = jnp.zeros(200, int)
    >>> study = jc.coverage_study(jax.random.key(1), scores, labels, 0.1, num_calibration=99, num_splits=500)
    >>> print(study.coverage.shape, f"{study.coverage.mean():.2f}")
    (500,) 0.90
    """
    if hasattr(scores, "shape"):  # before they are copied
        check_size(np.shape(scores), "scores")
    scores, labels = arguments.labelled_scores(scores, labels)
    n, num_labels = scores.shape
    exact_alpha = read_alpha(alpha)
    by_class = bool(class_conditional)
    m = convert.integer(num_calibration, "num_calibration (the other rows of scores are tested)", 0, n - 1)
    num_splits = convert.integer(num_splits, "num_splits", 1)
    if batch_size is not None:
        batch_size = convert.integer(batch_size, "batch_size", 1)
    scores = unless_probabilities(scores, None)

    engine = sort_pool(
        scores,
        labels,
        exact_alpha.flattened(),
        groups=labels if per_class else None,
        num_groups=num_labels if per_class else 0,
        by_class=by_class,
        reports="thresholds",
    )

    def build_result(results: dict[str, Means]) -> CoverageStudy:
        means = results["scores"]
        thresholds = means["threshold"] if by_class else means["threshold"][..., 0]
        return CoverageStudy(
            threshold=thresholds.astype(scores.dtype),
            coverage=means["coverage"],
            set_size=means["size"],
            class_coverage=means["group_coverage"] if per_class else None,
            alpha=exact_alpha.value,
            num_calibration=m,
            num_test=n - m,
            class_conditional=by_class,
        )

    plan = SplitPlan(n=n, num_calibration=np.array(m, np.int32), num_test=None, num_splits=num_splits)
    engines = {"scores": engine}
    alpha_shape = exact_alpha.value.shape
    return run_study(convert.key(key), engines, plan, alpha_shape, build_result, mesh, progress, batch_size)
