"""Choosing the method with the smallest predictions on some rows, and calibrating it on the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf import metrics
from jaxconf._calibration.calibration import Calibration, ModelOutputs, calibrate
from jaxconf._core.rank import ExactAlpha, floor_times, read_alpha, read_probability
from jaxconf._inputs import arguments, convert, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.order import order_statistic
from jaxconf._kernels.placement import gathered, on_whole_arrays
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._methods.enough import fewest_examples, require_rows, smallest_whole
from jaxconf._study.method import Method, check_row_order
from jaxconf._study.study import blaming
from jaxconf.metrics._values import Prediction, is_sets
from jaxconf.regression import Interval, IntervalUnion

_CHOOSING = np.uint32(0xC0000100)  # keeps the draws here apart from those of `predict` with the same key

_MORE_ROWS = (
    "With fewer, the share that tunes gives every method an infinite threshold. Pass more rows, a larger "
    "share or a larger alpha."
)
_SHARE = values.Requirement(
    lambda share: (share > 0) & (share < 1), "lie strictly between 0 and 1", "0.3 tunes on 30% of the rows."
)
_SOME_METHOD = values.Requirement(
    lambda num_useful, _needed: num_useful > 0,
    "be at least 1: every method is unbounded or full on the tuning rows. A threshold needs {} rows at this "
    "alpha and share, a rule for classes or groups that many in each, and PAC or two tails more",
    "Pass more rows, a larger share or a larger alpha, or add a method with the plain rule.",
)


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class Choice:
    """The method that `choose` picked. It is a pytree, so it passes through `jit` and `vmap`.

    Attributes:
        index: The winner's position among the methods.
        names: The names of all the methods, in order.
    """

    index: Array
    _calibrations: tuple[Calibration[Any], ...] = field(repr=False)  # all, since `index` may be traced
    names: tuple[str, ...] = field(metadata=STATIC)
    _with_features: tuple[str, ...] = field(metadata=STATIC, repr=False)
    _randomized: tuple[str, ...] = field(metadata=STATIC, repr=False)

    @property
    def name(self) -> str:
        """The winner's name. Under `jit` or `vmap` there is only `index`."""
        return self.names[self._known_index()]

    @property
    def calibration(self) -> Calibration[Any]:
        """The winner's `Calibration`, to store or serve by itself. Not available under `jit` or `vmap`."""
        return self._calibrations[self._known_index()]

    def predict(
        self,
        outputs: Mapping[str, ModelOutputs],
        features: Mapping[str, ArrayLike] | ArrayLike | None = None,
        key: Array | None = None,
    ) -> Any:
        """The winner's sets or regions for new examples, with the guarantee stated at `choose`.

        Args:
            outputs: The new outputs under each method's name. Outside `jit` only the winner's are needed.
            features: For the methods that had features: one array for them all, or a dictionary by name.
            key: For the methods that are randomized.
        """
        if not convert.traced(self.index):
            return self._predict_with(self._known_index(), outputs, features, key)
        predictions = [self._predict_with(i, outputs, features, key) for i in range(len(self.names))]
        return _select(self.index, _in_one_form(predictions))

    def _known_index(self) -> int:
        if convert.traced(self.index) or np.ndim(self.index) > 0:
            raise TypeError(
                "This Choice is traced or batched, so it has no single winner here. Use choice.index, which "
                "is a position in choice.names, and call predict inside the same jit or vmap."
            )
        return int(self.index)

    def _predict_with(self, index: int, outputs: object, features: Any, key: Array | None) -> Prediction:
        name = self.names[index]
        if not isinstance(outputs, Mapping) or name not in outputs:
            raise ValueError(
                f"outputs must be a dictionary with an entry for {name!r}. If the methods share one model, "
                "pass dict.fromkeys(choice.names, outputs)."
            )
        if isinstance(features, Mapping):
            features = features.get(name)
        elif name not in self._with_features:
            features = None
        if name not in self._randomized:
            key = None
        with blaming(name):
            return self._calibrations[index].predict(outputs[name], features=features, key=key)


def choose(
    key: Array,
    methods: Mapping[str, Method],
    labels: ArrayLike,
    alpha: ArrayLike,
    *,
    share: ArrayLike = 0.3,
    where: ArrayLike | None = None,
) -> Choice:
    """Pick the method with the smallest sets or regions, and calibrate it on rows that did not pick it.

    A random `share` of the rows tunes: each method is calibrated on them, and its mean size is measured on
    them. An unbounded prediction counts as infinite, the size for several outputs is the volume, and the
    first of equal sizes wins. The winner is calibrated on the other rows, so it has the guarantee of its
    rule, however many methods were tried.

    Args:
        key: A random key.
        methods: A `Method` for each name. They must all predict sets, or all regions.
        labels: The n rows' labels or targets, as for `calibrate`.
        alpha: One miscoverage level in (0, 1).
        share: The share of the rows that tunes, in (0, 1). If traced rows are too few to tell the methods
            apart, the predictions are full.
        where: As for `calibrate`. What it leaves out neither tunes nor calibrates.

    References:
        Yang and Kuchibhotla (2025),
        [Selection and Aggregation of Conformal Prediction Sets](https://arxiv.org/abs/2104.13871).

    >>> y, score = jnp.arange(40.0), jc.regression.Residual()
    >>> methods = {"rough": jc.Method(y + 5, score=score), "close": jc.Method(y + 1, score=score)}
    >>> choice = jc.choose(jax.random.key(0), methods, y, 0.1)
    >>> print(choice.name, f"{choice.predict({'close': [10.0]}).upper[0]:.1f}")
    close 11.0
    """
    _check_methods(methods)
    check_row_order(methods, labels=labels, where=where)
    exact_alpha = read_probability(alpha, "alpha")
    arguments.scalar(share, "share", _SHARE)
    exact_share = read_alpha(share, "share")
    mask = _mask(where, shapes.of(labels, "labels"))
    rows = mask.any(axis=tuple(range(1, mask.ndim)))
    needed = smallest_whole(fewest_examples(exact_alpha), exact_share)
    require_rows(needed, len(rows), rows, "The number of rows", _MORE_ROWS)

    own_key = jax.random.fold_in(convert.key(key), _CHOOSING)
    split_key, tuning_key, measuring_key, final_key = jax.random.split(own_key, 4)
    tuning, rest = _split(split_key, rows, mask, exact_share)

    def calibrated(name: str, part: Array, key: Array) -> Calibration[Any]:
        method = methods[name]
        with blaming(name):
            return calibrate(
                method.outputs,
                labels,
                alpha,
                score=method.score,
                rule=method.rule,
                features=method.features,
                key=key if method.randomized else None,
                where=part,
            )

    sizes = []
    useful = []
    kinds = {}
    for name, method in methods.items():
        calibration = calibrated(name, tuning, tuning_key)
        with blaming(name):
            prediction = _on_own_rows(calibration, method, None if where is None else mask, measuring_key)
            size = _mean_size(prediction, labels, tuning)
        sizes.append(size)
        useful.append((size < jnp.inf) & ~_lacks_rows(calibration, prediction, tuning))
        kinds[name] = "sets" if is_sets(prediction) else "regions"
    if len(set(kinds.values())) > 1:
        raise ValueError(f"The methods predict {kinds}, whose sizes cannot be compared. Pass only one kind.")

    num_useful = jnp.stack(useful).sum(dtype=jnp.int32)
    _SOME_METHOD.check(num_useful, "The number of methods to choose from", needed)
    rest &= num_useful > 0
    return Choice(
        index=jnp.argmin(jnp.stack(sizes)).astype(jnp.int32),
        _calibrations=tuple(calibrated(name, rest, final_key) for name in methods),
        names=tuple(methods),
        _with_features=tuple(name for name in methods if methods[name].features is not None),
        _randomized=tuple(name for name in methods if methods[name].randomized),
    )


def _check_methods(methods: object) -> None:
    if not isinstance(methods, Mapping) or not all(isinstance(name, str) for name in methods):
        raise TypeError(f"methods must be a dictionary whose keys are names, got {type(methods).__name__}.")
    if not methods:
        raise ValueError('methods is empty; pass at least one, as in {"LAC": Method(probs)}.')
    for name, method in methods.items():
        if not isinstance(method, Method):
            raise TypeError(
                f"methods[{name!r}] must be a Method, which can predict new examples, got "
                f"{type(method).__name__}. Wrap a model's outputs as Method(outputs)."
            )


def _mask(where: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    """The rows that count, or their entries, for labels of this shape."""
    if not shape:
        raise ValueError("labels must have a row for each example, got a scalar.")
    if where is None:
        where = np.ones(shape[0], bool)
    mask = convert.mask(where, "where")
    arguments.where(mask, shape[: max(mask.ndim, 1)])
    return mask


@jax.jit
@on_whole_arrays
def _split(key: Array, rows: Array, mask: Array, share: ExactAlpha) -> tuple[Array, Array]:
    """`mask` in two parts, of which the first has a random `share` of its rows."""
    draws = jax.random.uniform(key, rows.shape, jnp.float32)
    num_tuning = floor_times(rows.sum(dtype=jnp.int32), share)
    tunes = append_axes(draws <= order_statistic(draws, num_tuning, rows), mask.ndim - 1)
    return mask & tunes, mask & ~tunes


def _on_own_rows(calibration: Calibration[Any], method: Method, mask: Array | None, key: Array) -> Prediction:
    """A method's predictions for its own rows. `predict` would refuse what the masked ones may hold."""
    outputs = _repaired(method.outputs, mask)
    features = _repaired(method.features, mask)
    return calibration.predict(outputs, features=features, key=key if method.randomized else None)


def _repaired(given: Any, mask: Array | None) -> Any:
    """Outputs or features in which a row or entry that counts stands in for each masked one."""
    if given is None or mask is None:
        return given
    if isinstance(given, Mapping):
        return {name: _repaired(part, mask) for name, part in given.items()}
    if isinstance(given, tuple):
        return tuple(_repaired(part, mask) for part in given)

    x = convert.view(given, "outputs")
    if x.shape[: mask.ndim] != mask.shape:
        # It has a value for each whole row, or like a covariance is shared by all the rows.
        return _repaired(given, mask.any(axis=-1)) if mask.ndim > 1 else given
    xp: ModuleType = jnp if isinstance(x, Array) or convert.traced(mask) else np  # NumPy keeps float64
    x, mask = gathered((x, mask))
    entries = x.reshape(mask.size, *x.shape[mask.ndim :])
    source = xp.where(mask.ravel(), xp.arange(mask.size), mask.argmax())
    return xp.asarray(entries)[source].reshape(x.shape)


def _mean_size(prediction: Prediction, labels: ArrayLike, tuning: Array) -> Array:
    """A number in the order of the mean sizes. It is infinite for traced bad input too."""
    result = metrics.evaluate(prediction, labels, where=tuning)
    size = result.get("log_volume", result["size"])
    return jnp.where((result["unbounded"] == 0) & ~jnp.isnan(size), size, jnp.inf)


def _lacks_rows(calibration: Calibration[Any], prediction: Any, tuning: Array) -> Array:
    """Whether every set is full, and not because a poor model needs that at its finite thresholds."""
    if not is_sets(prediction):
        return jnp.array(False)
    all_full = (prediction | ~append_axes(tuning, prediction.ndim - tuning.ndim)).all()
    if isinstance(calibration.threshold, Array):
        return all_full & ~jnp.isfinite(calibration.threshold).all()
    return all_full


def _in_one_form(predictions: Sequence[Any]) -> Sequence[Prediction]:
    """Predictions of one structure and shape, from which a traced index can select."""
    if any(isinstance(x, IntervalUnion) for x in predictions):
        num_pieces = max(x.lower.shape[-1] for x in predictions if isinstance(x, IntervalUnion))
        predictions = [_as_union(x, num_pieces) for x in predictions]
    forms = [(type(x), [leaf.shape for leaf in jax.tree.leaves(x)]) for x in predictions]
    if any(form != forms[0] for form in forms):
        raise ValueError(
            f"Under jit or vmap all methods must predict one type and shape, got {forms}. Give each the same "
            "examples, and call choose and predict outside jit to choose between kinds of region."
        )
    return predictions


def _as_union(region: Any, num_pieces: int) -> Any:
    """An interval or a union with this many pieces, of which the last is repeated."""
    if isinstance(region, Interval):
        region = IntervalUnion(region.lower[..., None], region.upper[..., None])
    if not isinstance(region, IntervalUnion):
        return region
    pieces = np.minimum(np.arange(num_pieces), region.lower.shape[-1] - 1)
    return IntervalUnion(region.lower[..., pieces], region.upper[..., pieces])


@jax.numpy_dtype_promotion("standard")
def _select(index: Array, predictions: Sequence[Prediction]) -> Prediction:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays)[index], *gathered(predictions))
