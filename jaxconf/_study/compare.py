"""Any methods on the same random splits of one pool.

`pool.py` reads what the methods share, `method.py` picks an engine for each, and `study.py` runs the engines
on one block of splits after another.
"""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxconf._inputs import convert
from jaxconf._inputs.convert import ArrayLike
from jaxconf._study.comparison import Comparison
from jaxconf._study.method import Method, OwnMethod, check_row_order, pick_engines
from jaxconf._study.pool import Pool, read_named, read_pool
from jaxconf._study.scorecard import Means, Metric, metric_key
from jaxconf._study.study import SplitPlan, run_study


def compare(
    key: Array,
    methods: Mapping[str, Method | OwnMethod],
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    num_calibration: ArrayLike,
    num_splits: int,
    num_test: int | None = None,
    groups: ArrayLike | Mapping[str, ArrayLike] | None = None,
    num_groups: int | None = None,
    metrics: Mapping[str, Metric] | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
    where: ArrayLike | None = None,
    test_weights: ArrayLike | None = None,
) -> Comparison:
    """Calibrate and test several methods on the same random splits of a pool of n examples.

    Split i calibrates on the rows of `random_splits`' split i for that key and size, so differences between
    methods are paired. Random splits are exchangeable whatever the pool, so a valid method's expected
    coverage is at least `1 - alpha` (Vovk, Gammerman and Shafer 2005). That says nothing about data from
    elsewhere. A method with traced bad input gets full sets or unbounded regions; the others are untouched.
    Your own functions, scores and rules are traced afresh in every call, so they run as they are now.

    Splits run in blocks, so memory beyond the result does not grow with their number. Fixed classification
    scores with the plain rule or `ByClass` are fastest, since their sets are counted without being built;
    `metrics` builds them. Scoring once with a key and passing `score=None` is faster than `randomized=True`,
    but the standard errors then leave out the variation of that one draw.

    Args:
        key: A random key.
        methods: For each name a `Method`, or a pure function `(key, calibrates, alpha)` from a fresh key, an
            `(n,)` mask of the calibration rows and one traced alpha to `(n, K)` sets or a region, such as
            an `Interval`, for all n rows. It must look at the labels of the calibration rows only, which
            nothing can check, since it holds those itself.
        labels: The n rows' labels or targets, as for `calibrate`. A row with several is covered if all are.
            Several labels add a `miss_rate` to the result's metrics. Several outputs add `volume` and
            `log_volume` if some method's regions are not boxes. Number text labels with `encode`.
        alpha: Miscoverage levels in (0, 1).
        num_calibration: Calibration rows per split, in 0..n-1: one number or several; static under `jit`.
        num_splits: How many splits to draw.
        num_test: Test on this many rows, the same ones at every calibration size: those that `random_splits`
            leaves out with `num_calibration=n - num_test`. By default all the other rows are tested.
        groups: Report coverage within these groups: `(n,)` numbers from 0; or groups that may overlap, as
            an `(n, G)` boolean matrix, or a dictionary or data frame of named `(n,)` masks. They do not
            affect calibration.
        num_groups: How many numbers `groups` can take. Needed only if they are traced or the last is absent.
        metrics: For each name, a function `(prediction, labels)`. One that gives a value for each of the n
            rows, as `metrics.covered` does, is averaged over the test rows. One that takes `where` and gives
            one number, as `metrics.class_coverage_gap` does, gets the mask of the test rows. If it has a
            required parameter `alpha`, it gets each one in turn. Where `where` masks single entries, every
            metric must take it.
        mesh: Devices to spread the splits over. Each holds the whole pool.
        progress: Show a tqdm bar. Not available under `jit`.
        where: As for `calibrate`. What it leaves out neither calibrates nor is tested, whichever side of a
            split it falls on.
        test_weights: `(n,)` ratios of the test density to the pool's. Every mean over test rows is weighted
            by them, and so estimates its value under that shift.

    >>> pred, y = jnp.zeros(200), jax.random.normal(jax.random.key(0), (200,))
    >>> methods = {"residual": jc.Method(pred, score=jc.regression.Residual())}
    >>> result = jc.compare(jax.random.key(1), methods, y, 0.1, num_calibration=[19, 99], num_splits=500)
    >>> print(result.coverage["residual"].shape, f"{result.coverage['residual'].mean():.1f}")
    (2, 500) 0.9
    """
    methods = read_named(methods, "methods")
    if not methods:
        raise ValueError('methods is empty; pass at least one, as in {"LAC": Method(probs)}.')
    pool = read_pool(
        key,
        labels,
        alpha,
        where=where,
        groups=groups,
        num_groups=num_groups,
        test_weights=test_weights,
        metrics=metrics,
    )
    plan = _read_plan(pool.n, num_calibration, num_test, num_splits)
    check_row_order(methods, labels=labels, groups=groups, test_weights=test_weights, where=where)
    engines = pick_engines(methods, pool)
    has_volumes = any(engine.reports_volume for engine in engines.values())
    build_result = partial(_comparison, pool=pool, plan=plan, has_volumes=has_volumes)
    return run_study(pool.key, engines, plan, pool.alpha.value.shape, build_result, mesh, progress)


def _read_plan(n: int, num_calibration: object, num_test: int | None, num_splits: int) -> SplitPlan:
    if convert.traced(num_calibration):
        raise TypeError("num_calibration must hold Python integers (static under jit).")
    given = np.asarray(num_calibration)
    if given.size == 0:
        raise ValueError("num_calibration is empty; pass one size or several.")

    if num_test is None:
        largest = n - 1
        name = f"num_calibration (of {n:,} rows, with at least 1 left to test)"
    else:
        num_test = convert.integer(num_test, "num_test", 1, n)
        largest = n - num_test
        name = f"num_calibration (of {n:,} rows, with {num_test:,} left to test)"
    sizes = [convert.integer(m, name, 0, largest) for m in given.ravel().tolist()]
    return SplitPlan(
        n=n,
        num_calibration=np.array(sizes, np.int32).reshape(given.shape),
        num_test=num_test,
        num_splits=convert.integer(num_splits, "num_splits", 1),
    )


def _comparison(results: dict[str, Means], pool: Pool, plan: SplitPlan, has_volumes: bool) -> Comparison:
    """From the quantities of each method to the methods of each quantity."""

    def by_method(quantity: str) -> dict[str, Array]:
        values = OrderedDict()  # JAX would sort a plain dictionary
        for name, means in results.items():
            if quantity in means:
                values[name] = means[quantity]
            else:
                values[name] = np.nan * means["coverage"]
        return values

    metrics = OrderedDict()
    if any("miss_rate" in means for means in results.values()):
        metrics["miss_rate"] = by_method("miss_rate")
    if has_volumes:
        metrics["volume"] = by_method("volume")
        metrics["log_volume"] = by_method("log_volume")
    for name in pool.metrics:
        metrics[name] = by_method(metric_key(name))

    return Comparison(
        coverage=by_method("coverage"),
        size=by_method("size"),
        empty=by_method("empty"),
        unbounded=by_method("unbounded"),
        group_coverage=None if pool.groups is None else by_method("group_coverage"),
        metrics=metrics,
        alpha=pool.alpha.value,
        num_calibration=cast(Array, plan.num_calibration),
        num_test=cast(Array, plan.test_sizes()),
        group_names=pool.group_names,
    )
