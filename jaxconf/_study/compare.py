"""Any methods on the same random splits of one pool."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxconf._core.rank import read_alpha
from jaxconf._inputs import convert, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.reported_groups import read_groups
from jaxconf._study import method, own_method
from jaxconf._study.comparison import Comparison, check_group_names, check_metric_name
from jaxconf._study.method import Method
from jaxconf._study.own_method import OwnMethod
from jaxconf._study.pool import Pool, rows_kept
from jaxconf._study.scorecard import OWN, Metric
from jaxconf._study.splitwise import Splitwise
from jaxconf._study.study import Means, Study, blaming

_RATES = "coverage", "size", "empty", "unbounded"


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

    Args:
        key: A random key.
        methods: For each name a `Method`, or a pure function `(key, calibrates, alpha)` from a fresh key, an
            `(n,)` mask of the calibration rows and one traced alpha to `(n, K)` sets or a region, such as
            an `Interval`, for all n rows. It must look at the labels of the calibration rows only.
        labels: The n rows' labels or targets, as for `calibrate`. A row with several is covered if all are.
            Several labels add a `miss_rate` to the result's metrics. Several outputs add a `volume` if some
            method's regions are not boxes.
        alpha: Miscoverage levels in (0, 1).
        num_calibration: Calibration rows per split, in 0..n-1: one number or several; static under `jit`.
        num_splits: How many splits to draw.
        num_test: Test on this many rows, the same ones at every calibration size: those that `random_splits`
            leaves out with `num_calibration=n - num_test`. By default all the other rows are tested.
        groups: Report coverage within these groups: `(n,)` numbers from 0; or groups that may overlap, as
            an `(n, G)` boolean matrix or a dictionary of named `(n,)` masks. They do not affect calibration.
        num_groups: How many numbers `groups` can take. Needed only if they are traced or the last is absent.
        metrics: For each name, a function `(prediction, labels)` that gives a value for each of the n rows,
            as `metrics.covered` does; or `metrics.interval_score`. It is averaged over the test rows. If it
            has a required parameter `alpha`, it gets each one in turn. It must take a `where` that masks
            single entries.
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
    methods, metrics = _named(methods, "methods"), _named({} if metrics is None else metrics, "metrics")
    if not methods:
        raise ValueError('methods is empty; pass at least one, as in {"LAC": Method(probs)}.')
    for name, metric in metrics.items():
        check_metric_name(name)
        if not callable(metric):
            raise TypeError(f"metrics[{name!r}] must be a function (prediction, labels), got {metric!r}.")
    shape, exact_alpha = shapes.of(labels, "labels"), read_alpha(alpha)
    if shape[:1] in ((), (0,)):
        raise ValueError(f"labels must have a row for each example, got shape {shape}.")
    n, names = shape[0], tuple(_named(groups, "groups")) if isinstance(groups, Mapping) else None
    check_group_names(names or ())
    sizes, tested = _sizes(num_calibration, num_test, n)
    rows = rows_kept(where, n)
    asked = *_groups(groups, num_groups, n, rows), _weights(test_weights, rows, n), metrics
    pool, engines = Pool(convert.key(key), n, labels, where, exact_alpha.flattened(), *asked), {}
    for name, given in methods.items():
        with blaming(name):
            engines[name] = (
                method.engine(given, pool) if isinstance(given, Method) else own_method.engine(given, pool)
            )
    has_volumes = any(isinstance(x, Splitwise) and x.scorecard.size_is_volume for x in engines.values())

    def arrange(results: list[Means]) -> Comparison:
        def by_method(name: str) -> dict[str, Array]:
            found = (x[name] if name in x else np.nan * x["coverage"] for x in results)
            return OrderedDict(zip(methods, found, strict=True))  # JAX would sort a plain dictionary

        more = ["miss_rate"] * any("miss_rate" in x for x in results) + ["volume"] * has_volumes
        own = OrderedDict([*((x, by_method(x)) for x in more), *((x, by_method(OWN + x)) for x in metrics)])
        by_group = None if groups is None else by_method("group_coverage")
        fields: Any = *map(by_method, _RATES), by_group, own, exact_alpha.value, sizes, tested, names
        return Comparison(*fields)

    draws = tuple(
        next(i for i, b in enumerate(methods.values()) if method.draw_alike(a, b)) for a in methods.values()
    )
    return Study.of(key, engines, exact_alpha, n, sizes, num_test, num_splits, draws).run(
        arrange, mesh, progress
    )


def _named(entries: object, name: str) -> dict:
    if not isinstance(entries, Mapping) or not all(isinstance(key, str) for key in entries):
        raise TypeError(f"{name} must be a dictionary whose keys are names, got {type(entries).__name__}.")
    return dict(entries)


def _sizes(num_calibration: object, num_test: int | None, n: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of calibration rows and of test rows, in one shape."""
    if convert.traced(num_calibration):
        raise TypeError("num_calibration must hold Python integers (static under jit).")
    given = np.asarray(num_calibration)
    if given.size == 0:
        raise ValueError("num_calibration is empty; pass one size or several.")
    rest = 1 if num_test is None else convert.integer(num_test, "num_test", 1, n)
    name = f"num_calibration (of {n:,} rows, with {'at least ' * (num_test is None)}{rest:,} left to test)"
    sizes = np.array([convert.integer(m, name, 0, n - rest) for m in given.ravel().tolist()], np.int32)
    tested = n - sizes if num_test is None else np.full_like(sizes, rest)
    return sizes.reshape(given.shape), tested.reshape(given.shape)


def _groups(groups: object, num_groups: int | None, n: int, rows: Array | None) -> tuple[Array | None, int]:
    found, count = read_groups(groups, num_groups, n, values.NOT_OFFERED if rows is None else rows)
    if found is None or found.ndim == 2 or not convert.traced(found):
        return found, count
    # One traced number that is out of range empties every group, whose coverage is then NaN.
    return jnp.where((values.filled(found, rows, 0) < 0).any(), -1, found), count


def _weights(test_weights: object, rows: Array | None, n: int) -> Array | None:
    """Divided by the largest before they are rounded, so that float32 holds them and their sums."""
    if test_weights is None:
        return None
    weights = convert.view(test_weights, "test_weights")
    if weights.shape != (n,):
        raise ValueError(f"test_weights must have shape ({n},), one per row, got shape {weights.shape}.")
    weights = values.filled(weights, rows, 0)
    weights = values.NON_NEGATIVE.require(weights.astype(float), "test_weights")
    return convert.floats(weights / _SOME.check(weights.max(), "test_weights"), "test_weights")


_SOME = values.Requirement(lambda largest: largest > 0, "not be all zero", "Exponentiate log weights.")
