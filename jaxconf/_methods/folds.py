"""Fitting a model once for each fold."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._inputs import convert, frames, labelled
from jaxconf._inputs.convert import ArrayLike
from jaxconf._inputs.distinct import number_distinct
from jaxconf._inputs.frames import Frame
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.checks import retrace_with_checks
from jaxconf._kernels.placement import gathered

Predictions = Any  # an array, or a tuple or dictionary of arrays
FitAndPredict = Callable[[Any, Any, Any], Predictions]


def cross_fit(
    fit_and_predict: FitAndPredict,
    x: ArrayLike,
    y: ArrayLike,
    test_x: ArrayLike,
    *,
    num_folds: int | None = None,
    folds: ArrayLike | None = None,
    jit: bool = True,
) -> tuple[Predictions, Predictions, Array]:
    """Fit a model without each fold, and predict that fold and the test rows: what CV+ and jackknife+ need.

    A fit sees its training rows only. The guarantees of `regression.cv_plus` and `cross_pvalues` need
    exchangeable rows, equal folds, and a fit that ignores the rows' order. If rows come in clusters, such as
    patients, keeping each cluster in one fold stops it from leaking, but coverage is then only approximate.

    Args:
        fit_and_predict: A function `(x, y, new_x)` that fits to `x` and `y`, and returns a prediction for
            each row of `new_x`: an array, or a tuple or dictionary of arrays. `new_x` holds the fold's
            rows and then the test rows.
        x: `(m, ...)` features.
        y: `(m, ...)` targets or labels.
        test_x: `(n, ...)` features.
        num_folds: A number in 2..m. The folds are then runs of adjacent rows, as in scikit-learn's `KFold`,
            so shuffle rows that are sorted. With m, each row is left out alone.
        folds: In place of `num_folds`, `(m,)` names or numbers; static under `jit`. The rows that share one
            are held out together.
        jit: If False, the function is plain Python, such as scikit-learn. It gets data frames if `x` and
            `test_x` are both frames of pandas, of polars or of pyarrow, and NumPy arrays otherwise.

    Returns:
        `held_out`, each row's `(m, ...)` prediction from the model that did not see it; `test_preds`, each
        model's `(num_folds, n, ...)` predictions; and `folds`, each row's `(m,)` fold. Your own folds are
        numbered from 0 in their sorted order.

    >>> def mean(x, y, new_x):
    ...     return jnp.full(len(new_x), y.mean())
    >>> y = jnp.array([1.0, 3.0, 4.0, 8.0])
    >>> held_out, test_preds, folds = jc.cross_fit(mean, jnp.ones((4, 1)), y, jnp.ones((1, 1)), num_folds=2)
    >>> lower, upper = jc.regression.cv_plus(abs(y - held_out), test_preds, 0.2, folds=folds)
    >>> print(held_out, f"{lower[0]:.2f} to {upper[0]:.2f}")
    [6. 6. 2. 2.] -4.00 to 11.00
    """
    if not callable(fit_and_predict):
        raise TypeError(
            f"fit_and_predict must be a function (x, y, new_x), got {type(fit_and_predict).__name__}. For an "
            "estimator, pass `lambda x, y, new_x: model.fit(x, y).predict(new_x)` and jit=False."
        )
    labelled.same_rows(x=x, y=y, folds=folds)
    names = labelled.column_names(x)
    if names and labelled.column_names(test_x) not in (None, names):
        raise ValueError(f"test_x must have the columns of x, in their order: pass test_x[{list(names)}].")
    for name, given in ("x", x), ("y", y), ("test_x", test_x):
        _refuse_masked(given, name)

    if not jit:
        data = _for_python(x, y, test_x)
        return _fit_in_python(fit_and_predict, *data, _fold_numbers(num_folds, folds, _count_rows(*data)))

    data = _for_jax(x, y, test_x)
    numbers = _fold_numbers(num_folds, folds, _count_rows(*data))
    try:
        fit_all = partial(_fit_in_jax, fit_and_predict, folds=numbers)
        return retrace_with_checks(fit_all, *data)(*data)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "fit_and_predict needs concrete values, so JAX cannot trace it. For NumPy or scikit-learn, pass "
            "jit=False to cross_fit."
        ) from error


def _refuse_masked(x: object, name: str) -> None:
    parts = x if isinstance(x, list | tuple) else [x]
    if any(isinstance(part, np.ma.MaskedArray) for part in parts):
        raise TypeError(
            f"{name} is or holds a masked array, whose mask would be lost. Drop the masked rows, or put a "
            "value that the fit understands in their place, as with filled(np.nan)."
        )


def _for_jax(x: object, y: object, test_x: object) -> tuple[Array, Array, Array]:
    return convert.array(x, "x"), convert.array(y, "y"), convert.array(test_x, "test_x")


def _for_python(x: Any, y: Any, test_x: Any) -> tuple[Frame | np.ndarray, np.ndarray, Frame | np.ndarray]:
    for name, given in ("x", x), ("y", y), ("test_x", test_x):
        if convert.traced(given):
            raise TypeError(
                f"{name} is traced, but cross_fit(jit=False) needs its values. Call it outside jit and vmap, "
                "and pass jit=False to compare_trials too."
            )
        convert.refuse_other_containers(given, name)
    if frames.library_of(x) is not None and frames.library_of(x) == frames.library_of(test_x):
        return x, np.asarray(y), test_x
    return np.asarray(x), np.asarray(y), np.asarray(test_x)


def _count_rows(x: Array | Frame, y: Array | np.ndarray, test_x: Array | Frame) -> int:
    has_rows = len(x.shape) > 0 and len(test_x.shape) > 0
    if not has_rows or x.shape[:1] != y.shape[:1] or x.shape[1:] != test_x.shape[1:]:
        raise ValueError(
            "x and y must have a row for each example, and test_x rows like those of x; got the shapes "
            f"{x.shape}, {y.shape} and {test_x.shape}."
        )
    return len(x)


def _fold_numbers(num_folds: int | None, folds: ArrayLike | None, m: int) -> np.ndarray:
    """Each row's fold, numbered from 0 with none left empty."""
    if (num_folds is None) == (folds is None):
        raise TypeError("Pass either num_folds, or folds with a name or number for each row.")
    if folds is None:
        count = convert.integer(num_folds, f"num_folds (of {m:,} rows)", 2, m)
        sizes = m // count + (np.arange(count) < m % count)
        return np.repeat(np.arange(count, dtype=np.int32), sizes)
    if convert.traced(folds):
        raise TypeError(
            "folds is traced, but it fixes the shapes of the fits. Close over it as a NumPy array. For "
            "random folds, shuffle the rows and pass num_folds."
        )
    names, numbers = number_distinct(folds, "folds", m)
    if len(names) < 2:
        raise ValueError(f"folds must have at least two different values, got {names}.")
    return numbers


def _fit_in_python(
    fit: FitAndPredict, x: Frame | np.ndarray, y: np.ndarray, test_x: Frame | np.ndarray, folds: np.ndarray
) -> tuple[Predictions, Predictions, Any]:
    if isinstance(x, np.ndarray):
        every_row = np.concatenate([x, test_x])
    else:
        every_row = x = frames.joined(x, test_x)  # so that a fit and its predictions number categories alike
    test_rows = np.arange(len(y), len(every_row))
    class_sizes = _class_sizes(y)

    held_out = []
    test_preds = []
    for fold in range(folds.max() + 1):
        own_rows = np.flatnonzero(folds == fold)
        other_rows = np.flatnonzero(folds != fold)
        new_x = frames.take_rows(every_row, np.concatenate([own_rows, test_rows]))
        preds = _as_arrays(fit(frames.take_rows(x, other_rows), y[other_rows], new_x), len(new_x), np)
        if class_sizes:
            _check_every_class_has_a_column(preds, class_sizes, y[own_rows], fold)
        own, tested = _split(preds, len(own_rows))
        held_out.append(own)
        test_preds.append(tested)

    _check_alike(test_preds)
    in_row_order = np.argsort(np.argsort(folds, kind="stable"))
    return (
        jax.tree.map(lambda *parts: np.concatenate(parts)[in_row_order], *held_out),
        jax.tree.map(lambda *parts: np.stack(parts), *test_preds),
        folds,
    )


def _class_sizes(y: np.ndarray) -> Counter:
    """How often each class occurs. It is empty if `y` cannot be class labels."""
    if y.ndim != 1 or not all(isinstance(label, str | bytes | int | float) for label in y.tolist()):
        return Counter()
    sizes = Counter(y.tolist())
    has_fractions = any(isinstance(label, float) and not label.is_integer() for label in sizes)
    return Counter() if has_fractions or len(sizes) == len(y) else sizes


def _check_every_class_has_a_column(
    preds: Predictions, class_sizes: Counter, held_out_labels: np.ndarray, fold: int
) -> None:
    """A classifier has a column for each class that it saw, so an unseen one moves the later columns."""
    unseen = [
        label for label, size in Counter(held_out_labels.tolist()).items() if size == class_sizes[label]
    ]
    num_seen = len(class_sizes) - len(unseen)
    if unseen and any(leaf.shape[1:] == (num_seen,) for leaf in jax.tree.leaves(preds)):
        raise ValueError(
            f"Every row of class {unseen[0]!r} is in fold {fold}, so that fold's model never saw it, and "
            f"predicts only {num_seen} of the {len(class_sizes)} classes. Return a column for every class, "
            "with probability 0 for those that the model lacks. If the rows are sorted, shuffle them."
        )


def _check_alike(test_preds: list[Predictions]) -> None:
    first, *others = (jax.tree.map(np.shape, preds) for preds in test_preds)
    for fold, shapes in enumerate(others, 1):
        if shapes != first:
            raise ValueError(
                f"The test rows' predictions have shape {first} in fold 0 and {shapes} in fold {fold}. If a "
                "class is absent from one fold's training rows, return a column for every class all the same."
            )


def _fit_in_jax(
    fit: FitAndPredict, *data: Array, folds: np.ndarray
) -> tuple[Predictions, Predictions, np.ndarray]:
    """Lays the folds out as runs of rows, the longest first, and puts the results back in order."""
    x, y, test_x = gathered(data)
    sizes = np.bincount(folds)
    fold_order = np.argsort(-sizes, kind="stable")
    fold_places = np.argsort(fold_order)
    row_order = np.argsort(fold_places[folds], kind="stable")
    x, y = _reordered((x, y), row_order)
    held_out, test_preds = _fit_runs(fit, x, y, test_x, sizes[fold_order])
    return _reordered(held_out, np.argsort(row_order)), _reordered(test_preds, fold_places), folds


def _reordered(tree: Predictions, order: np.ndarray) -> Predictions:
    if np.array_equal(order, np.arange(len(order))):
        return tree
    return jax.tree.map(lambda leaf: leaf[order], tree)


def _fit_runs(
    fit: FitAndPredict, x: Array, y: Array, test_x: Array, sizes: np.ndarray
) -> tuple[Predictions, Predictions]:
    """The runs of each size make one loop. A batch would hold a copy of the data for each of them."""
    starts = (np.cumsum(sizes) - sizes).astype(np.int32)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(x, test_x)

    def fit_runs_of(size: int) -> tuple[Predictions, Predictions]:
        def fit_one(start: Array) -> tuple[Predictions, Predictions]:
            own_rows = x[start + jnp.arange(size, dtype=np.int32)]
            new_x = jnp.concatenate([own_rows, test_x], dtype=dtype)
            preds = fit(_without_run(x, start, size), _without_run(y, start, size), new_x)
            return _split(_as_arrays(preds, new_x.shape[0], jnp), size)

        return lax.map(fit_one, starts[sizes == size])

    def joined_rows(*parts: Array) -> Array:
        return jnp.concatenate([part.reshape(-1, *part.shape[2:]) for part in parts])

    held_out, test_preds = zip(*(fit_runs_of(size) for size in dict.fromkeys(sizes.tolist())), strict=True)
    return jax.tree.map(joined_rows, *held_out), jax.tree.map(
        lambda *parts: jnp.concatenate(parts), *test_preds
    )


def _without_run(rows: Array, start: Array, size: int) -> Array:
    is_before = jnp.arange(len(rows) - size, dtype=np.int32) < start
    return jnp.where(append_axes(is_before, rows.ndim - 1), rows[:-size], rows[size:])


def _split(preds: Predictions, size: int) -> tuple[Predictions, Predictions]:
    """Those of the fold's own rows, and those of the test rows."""
    return jax.tree.map(lambda leaf: leaf[:size], preds), jax.tree.map(lambda leaf: leaf[size:], preds)


def _as_arrays(preds: Predictions, num_rows: int, xp: ModuleType) -> Predictions:
    """A list of numbers is one array, and a list of arrays, one for each row, is too."""
    _refuse_masked(jax.tree.leaves(preds), "What fit_and_predict returned")
    if isinstance(preds, list) and len(preds) == num_rows:
        preds = xp.asarray(preds)
    preds = jax.tree.map(xp.asarray, preds)
    shapes = [leaf.shape for leaf in jax.tree.leaves(preds)]
    if not shapes or any(shape[:1] != (num_rows,) for shape in shapes):
        found = " and ".join(f"shape {shape}" for shape in shapes) or None
        raise ValueError(
            f"fit_and_predict must return a prediction for each of the {num_rows} rows of new_x, got {found}."
        )
    return preds
