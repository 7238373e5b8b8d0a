"""Covariates: one row of finite numbers per example, equally wide in calibration and at test time."""

import dataclasses

from jax import Array

from jaxconf._inputs import arguments, convert, shapes, values
from jaxconf._inputs.labelled import column_names
from jaxconf._inputs.values import NOT_OFFERED, Where
from jaxconf._kernels.arithmetic import at_least_float32

FINITE = dataclasses.replace(
    values.FINITE, remedy="Clip or rescale them; a float64 above 3e38 is infinite in float32."
)


def matrix(x: object, m: int, mask: Where) -> Array:
    """The `(m, d)` calibration features of a rule. A 1-D array might be group numbers, and is refused."""
    features = convert.floats(x, "features")
    if features.ndim != 2 or features.shape[0] != m or features.shape[1] == 0:
        raise ValueError(
            f"features must have shape ({m}, d), one row per example, got shape {features.shape}. "
            "Write x[:, None] for one covariate, and jax.nn.one_hot(groups, num_groups) for group numbers."
        )
    return FINITE.check(features, "features", where=mask)


def of_test_examples(x: object, like: object) -> Array:
    """The `(..., d)` features of the test examples, given those of the calibration examples as they came."""
    same_columns(column_names(like), column_names(x))
    width = shapes.of(like, "features")[1]
    features = convert.floats(x, "test_features")
    if features.shape[-1:] != (width,):
        raise ValueError(
            f"test_features must have shape (n, {width}), as wide as the calibration features, got shape "
            f"{features.shape}. Build both with the same function."
        )
    return FINITE.check(features, "test_features")


def rows(x: object, name: str, where: object = NOT_OFFERED) -> Array:
    """`(n, d)` finite features, of which a 1-D array is one. The kernel applies the rule to traced ones."""
    table = at_least_float32(convert.floats(x, name))
    if table.ndim == 1:
        table = table[:, None]
    if table.ndim != 2 or table.shape[1] == 0:
        raise ValueError(
            f"{name} must have shape (n, d), one row of features per example, got shape {table.shape}. "
            "Flatten each example with reshape(n, -1), or use jax.vmap for a batch of experiments."
        )
    shapes.within_size_limit(table.shape[0], f"len({name})")
    if where is NOT_OFFERED:
        return FINITE.check(table, name)
    return FINITE.check(table, name, where=arguments.where(where, table.shape[:1]))


def same_columns(earlier: tuple[str, ...] | None, now: tuple[str, ...] | None) -> None:
    """Columns are matched by position, so two data frames must name them in one order."""
    if earlier and now and earlier != now:
        raise ValueError(
            f"The features have the columns {list(now)}, but had {list(earlier)} in calibration. Select them "
            f"in that order, as in frame[{list(earlier)}]."
        )
