"""The rule for classes whose frequencies have changed."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import convert, labelled, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._kernels.pytrees import pytree_dataclass
from jaxconf._methods.weighted import weighted_threshold
from jaxconf.rules._basic import ByClass
from jaxconf.rules._protocol import Examples, Traits, class_labels, unneeded


@pytree_dataclass
@dataclass(frozen=True, eq=False)
class LabelShift:
    """A threshold for each class, for test data with other class frequencies (Podkopaev and Ramdas 2021).

    Class k gets the `weighted_threshold` in which each example weighs as its label does, and the test example
    as k. Coverage on the test data is at least `1 - alpha` if the weights are the true ones and the inputs of
    each class have kept their law. With weights from `label_shift_weights` it is approximate. `ByClass` needs
    no weights at all. Either rule can give the smaller sets.

    Paper: <https://arxiv.org/abs/2103.03323>

    Attributes:
        weights: `(K,)` for each class, its frequency in the test data over that in the calibration data.

    >>> scores, rule = jnp.arange(1.0, 7.0)[:, None].repeat(2, axis=1), jc.rules.LabelShift([0.5, 1.5])
    >>> print(jc.calibrate(scores, [0, 0, 0, 1, 1, 1], 0.35, score=None, rule=rule).threshold)
    [5. 6.]
    """

    weights: ArrayLike

    _traits = Traits(ignores_padding=True, selects=True)
    _class_names = None  # the index of a Series of weights, until a calibration has checked it

    def __post_init__(self) -> None:
        labelled.in_class_order(self.weights, "weights")
        if names := labelled.row_names(self.weights):
            object.__setattr__(self, "_class_names", names)
        if isinstance(self.weights, list | tuple) or hasattr(self.weights, "to_numpy"):
            object.__setattr__(self, "weights", convert.floats(self.weights, "weights"))

    def _check_classes(self, classes: tuple[object, ...]) -> None:
        """Raise if the weights came under the names of these classes, but in another order."""
        names = tuple(map(str, classes))
        if self._class_names and self._class_names != names and set(self._class_names) == set(names):
            raise ValueError(
                f"weights is read by position, but its index is not in the order {list(classes)}. "
                "Pass weights.loc[classes].to_numpy()."
            )

    def fit(self, examples: Examples, alpha: ArrayLike) -> Array:
        unneeded(examples.features)
        (labels, num_labels), weights = class_labels(examples, self), convert.floats(self.weights, "weights")
        if weights.shape != (num_labels,):
            raise ValueError(f"weights must have shape ({num_labels},), one per class, got {weights.shape}.")
        own = _of_labels(values.NON_NEGATIVE.require(weights, "weights"), labels)
        return weighted_threshold(
            examples.scores, alpha, weights=own, test_weights=weights, where=examples.where
        )

    def thresholds(self, state: Array, features: Array | None) -> Array:
        return ByClass().thresholds(state, features)


@jax.jit
@on_whole_arrays
def _of_labels(weights: Array, labels: Array) -> Array:
    return jnp.where((labels < 0) | jnp.isnan(weights).any(), jnp.nan, jnp.take(weights, labels, mode="clip"))
