"""What a calibration asks of a score, whatever it predicts, and the data that pass between the two.

"Sets or regions?" is asked once, by `make_recipe`. From there on `calibrate`, `Calibrator` and `compare` call
the methods of a `Scorer`. The scorers are in `sets.py` and `regions.py`.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array

from jaxconf._calibration.partition import Partitioned
from jaxconf._inputs.arguments import BINARY_REMEDY
from jaxconf._inputs.features import same_columns
from jaxconf._inputs.labelled import same_places
from jaxconf.metrics._outcomes import Outcomes
from jaxconf.rules import Examples, Rule

OutputArrays = Any  # a model's outputs once they are read: an array, or a tuple or dictionary of arrays
AnyPrediction = Any  # sets, `TopLabels`, an `Interval`, or a region of the user's own
Thresholds = Array | tuple[Array, ...]  # a tuple if the score calibrates each of its tails by itself
ColumnNames = tuple[str, ...] | None  # None unless the input was a data frame


class Truth(NamedTuple):
    """What the predictions should hold.

    Attributes:
        values: Labels; or a tuple with the real targets, or with the floats on either side of them.
        where: The mask of those that count.
    """

    values: Any
    where: Array | None


class Labelled(NamedTuple):
    """Calibration data. The features have one axis of examples, however many the outputs have."""

    outputs: OutputArrays
    truth: Truth
    features: Array | None


class SetForm(NamedTuple):
    """How prediction sets are wanted."""

    nonempty: bool = False
    max_size: int | None = None  # as lists of this many labels; None for a mask


@dataclass(frozen=True)
class InputSignature:
    """What the inputs of a calibration were like. Test inputs must be alike, or their scores do not compare.

    Attributes:
        dtype: That of the outputs, or of their first part.
        num_labels: None for regression, and for masks, whose size may change.
        layout: For regression, the container of the outputs in words, and the shape of one prediction.
        features: The shape of one example's features.
        tails: How many tails the score calibrates, if it gives a tuple.
        columns: The names of the features' columns.
        output_columns: The names of the outputs' columns.
        later_dtypes: Those of the other parts of the outputs, if they were recorded.
        num_columns: Under `rules.MissRate`, the width of outputs that are one row for each example.
    """

    dtype: str
    num_labels: int | None = None
    layout: tuple[str, tuple[int, ...]] | None = None
    features: tuple[int, ...] | None = None
    tails: int | None = None
    columns: ColumnNames = None
    output_columns: ColumnNames = None
    later_dtypes: tuple[str, ...] = ()
    num_columns: int | None = None

    def with_scores(self, examples: Examples) -> "InputSignature":
        """With the numbers of labels and of tails, which show only once the examples are scored."""
        tails = len(examples.scores) if isinstance(examples.scores, tuple) else None
        return replace(self, num_labels=examples.num_labels, tails=tails)

    def example_shape(self, outputs: OutputArrays) -> tuple[int, ...]:
        """The leading axes of `outputs`, on which the examples lie."""
        shape = jax.tree.leaves(outputs)[0].shape
        own_axes = 1 if self.layout is None else len(self.layout[1])
        return shape[: max(len(shape) - own_axes, 0)]

    def require_alike(self, now: "InputSignature", earlier: str) -> None:
        """Raise unless `now` is like this. `earlier` says where this came from, such as "calibration"."""
        _same_dtype(self.dtype, now.dtype, "outputs", earlier)
        same_labels(self.num_labels, now.num_labels, earlier)
        if self.num_columns is not None and now.num_columns is not None:
            same_labels(self.num_columns, now.num_columns, earlier)
        if now.layout != self.layout:
            raise ValueError(
                f"outputs is {now._layout_in_words()}, but {earlier} saw {self._layout_in_words()}. "
                "Pass the same."
            )
        for before, later in zip(self.later_dtypes, now.later_dtypes, strict=False):
            _same_dtype(before, later, "A part of outputs", earlier)
        if now.features != self.features:
            raise ValueError(
                f"There are {now._features_in_words()}, but {earlier} saw {self._features_in_words()}; "
                "pass features= alike."
            )
        same_columns(self.columns, now.columns)
        same_places(self.output_columns, now.output_columns, "outputs", earlier)

    def joined(self, now: "InputSignature", earlier: str) -> "InputSignature":
        """The signature of two batches together. The columns keep the first names that they were given."""
        self.require_alike(now, earlier)
        columns = self.columns or now.columns
        output_columns = self.output_columns or now.output_columns
        return replace(self, columns=columns, output_columns=output_columns)

    def _layout_in_words(self) -> str:
        container, shape = self.layout or ("a matrix", ())
        return f"{container} with predictions of shape {shape} each"

    def _features_in_words(self) -> str:
        if self.features is None:
            return "no features"
        return f"features of shape {self.features} for each example"


def _same_dtype(before: str, now: str, name: str, earlier: str) -> None:
    if now == before:
        return
    remedy = "set JAX_ENABLE_X64=1" if before == "float64" else "use one dtype throughout"
    raise TypeError(
        f"{name} is {now} but {earlier} saw {before}. Outputs that are rounded or measured differently lose "
        f"coverage; {remedy}."
    )


def same_labels(before: int | None, now: int | None, earlier: str) -> None:
    if now == before:
        return
    message = f"outputs has {now or '0/1 masks'} labels, but {earlier} saw {before or '0/1 masks'}."
    if before == 2:
        message += f" {BINARY_REMEDY}."
    raise ValueError(message)


class Scorer(Protocol):
    """A user's score, with all that depends on what it predicts. It is a pytree."""

    @property
    def score(self) -> Partitioned: ...

    @property
    def unit(self) -> str:
        """What one calibration score belongs to: "examples", or "entries" of them."""
        ...

    def with_score(self, score: Partitioned) -> "Scorer":
        """A scorer of the same kind for another score."""
        ...

    def read_outputs(
        self, outputs: object, seen: InputSignature | None
    ) -> tuple[OutputArrays, InputSignature]:
        """The user's outputs as arrays, and what they are like. `seen` is None until calibration is over."""
        ...

    def read_truth(self, outputs: OutputArrays, labels: object, where: object) -> Truth:
        """The user's labels and mask as arrays."""
        ...

    def true_scores(self, data: Labelled, key: Array | None) -> Examples:
        """The score of each example's truth, as the rule is to see it."""
        ...

    def whole_rows(self, data: Labelled) -> Array | None:
        """The mask of the rows of the outputs in which nothing is masked."""
        ...

    def first_examples(self, data: Labelled) -> tuple[OutputArrays, Array | None, Array]:
        """For a `Probe`: the first whole rows of the outputs and of real targets, and if there are any."""
        ...

    def raw_scores(self, outputs: OutputArrays, targets: Array | None, key: Array | None) -> Thresholds:
        """What the score gives a `Probe`'s examples, along one axis and with no check."""
        ...

    def rows_to_keep(self, examples: Examples) -> Examples:
        """The same examples in rows of a shape that every batch shares, for a `Calibrator`."""
        ...

    def wrap(self, rule: Rule, signature: InputSignature) -> Rule:
        """The rule that calibrates all the scores of an example, made from one that calibrates one."""
        ...

    def num_thresholds(self, signature: InputSignature) -> int:
        """How many thresholds one example can have: one for each label, or for each output."""
        ...

    def predict(
        self,
        outputs: OutputArrays,
        q: Thresholds,
        key: Array | None,
        signature: InputSignature,
        form: SetForm,
    ) -> AnyPrediction:
        """All that scores at most `q`, whose axes are alpha's, the examples' and one of `num_thresholds`."""
        ...

    def outcomes(self, prediction: AnyPrediction, truth: Truth) -> Outcomes:
        """What became of each example, for the prediction at one alpha."""
        ...
