"""Split-conformal intervals as functions of arrays: a score for calibration, and its interval."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._inputs import arguments, convert, labelled, rounding, shapes, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import widest
from jaxconf.regression._band import Interval, Scales, band_score, tail_scores, widen


def _aligned(**inputs: ArrayLike) -> list[Array]:
    """NaN-free arrays of one shape. Only a scalar broadcasts: a column against a vector is a mistake."""
    convert.same_unit(**inputs)
    arrays = {name: convert.view(x, name) for name, x in inputs.items()}
    shapes.same(**{name: x for name, x in arrays.items() if x.ndim})
    return [values.NUMBER.check(x, name) for name, x in arrays.items()]


def _scales(arrays: list[Array], scales: dict[str, ArrayLike | None]) -> Scales:
    """The scales of the two sides, from one for both or one for each."""
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))

    def checked(name: str, given: ArrayLike | None) -> Array | None:
        if given is None:
            return None
        scale = values.POSITIVE.require(convert.floats(given, name), name)
        if shape and scale.shape != shape[len(shape) - scale.ndim :]:
            raise ValueError(
                f"{name} must have pred's shape {shape} or its last axes, got shape {scale.shape}."
            )
        return scale

    sides = [checked(name, given) for name, given in scales.items()]
    return sides[0], sides[-1]


def _scoring(
    ends: dict[str, ArrayLike], y: ArrayLike, where: ArrayLike | None, **scales: ArrayLike | None
) -> tuple[Array, Array, tuple[Array, Array], Scales]:
    """The arguments of a score's kernel, for a band of one end or two."""
    labelled.same_order(**ends, y=y, **scales, where=where)
    if where is not None:
        convert.same_unit(**ends, y=y)
        shape = shapes.of(y, "y")
        mask = arguments.where(where, shape[: shapes.mask_rank(where)])

        def blanked(x: ArrayLike, name: str, value: int) -> ArrayLike:
            return values.filled(convert.view(x, name), mask, value) if shapes.of(x, name) == shape else x

        ends = {name: blanked(x, name, 0) for name, x in ends.items()}
        y = blanked(y, "y", 0)
        scales = {name: None if x is None else blanked(x, name, 1) for name, x in scales.items()}
    arrays = _aligned(**ends, y=y)
    band = [convert.floats(x, name) for name, x in zip(ends, arrays[:-1], strict=True)]
    return band[0], band[-1], rounding.bracket(arrays[-1]), _scales(arrays, scales)


def _widened(
    ends: dict[str, ArrayLike], margins: dict[str, ArrayLike], **scales: ArrayLike | None
) -> Interval:
    """A band of one end or two, widened by one margin or by one on each side."""
    labelled.same_order(**ends, **margins, **scales)
    convert.same_unit(**ends, **margins)
    band = {name: convert.floats(x, name) for name, x in zip(ends, _aligned(**ends), strict=True)}
    name, end = max(band.items(), key=lambda item: item[1].ndim)
    dtype = widest(end.dtype, jnp.float32)
    q = []
    for q_name, given in margins.items():
        margin = convert.floats(given, q_name)
        shapes.threshold(margin, q_name, end, name)
        if margin.dtype.itemsize < dtype.itemsize:  # a wider one comes from wider targets
            convert.comparable(**{q_name: given, name: convert.cast(end, dtype)})
        q.append(margin)
    sides = list(band.values())
    return widen(sides[0], sides[-1], (q[0], q[-1]), _scales(sides, scales))


def absolute_score(
    pred: ArrayLike, y: ArrayLike, *, scale: ArrayLike | None = None, where: ArrayLike | None = None
) -> Array:
    """`|y - pred| / scale`. A positive `scale` that predicts the error adapts the widths (Lei et al. 2018).

    The guarantee is that of `absolute_interval`.

    Paper: <https://arxiv.org/abs/1604.04173>

    >>> print(jc.regression.absolute_score([1.0, 4.0], [2.0, 1.0], scale=2.0))
    [0.5 1.5]
    """
    return band_score(*_scoring({"pred": pred}, y, where, scale=scale))


def joint_score(
    pred: ArrayLike, y: ArrayLike, *, scale: ArrayLike | None = None, where: ArrayLike | None = None
) -> Array:
    """The largest `absolute_score` over the d outputs of `(..., d)` arrays.

    `absolute_interval` at its threshold covers all the outputs at once. `scale` may be `(d,)`.

    >>> print(jc.regression.joint_score([[0.0, 0.0]], [[1.0, 30.0]], scale=[1.0, 10.0]))
    [3.]
    """
    return worst_output(absolute_score(pred, y, scale=scale, where=where))


@jax.jit
def worst_output(scores: Array) -> Array:
    if scores.ndim == 0 or scores.shape[-1] == 0:
        raise ValueError(
            f"pred and y must have shape (..., d), one entry per output, got shape {scores.shape}."
        )
    return jnp.where(jnp.isnan(scores).any(axis=-1), jnp.nan, scores.max(axis=-1))


def absolute_interval(pred: ArrayLike, q: ArrayLike, *, scale: ArrayLike | None = None) -> Interval:
    """`pred ± q * scale`, with the same kind of `scale` as in calibration.

    With `q` the threshold of `abs(y - pred) / scale` or of `absolute_score`, on held-out examples that are
    exchangeable with the test ones, coverage is at least `1 - alpha`.

    `q` is a scalar or has at least as many axes as `pred`: `q[:, None]` for several alphas.

    >>> lower, upper = jc.regression.absolute_interval([10.0], 2.0)
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    8.0 12.0
    """
    return _widened({"pred": pred}, {"q": q}, scale=scale)


def cqr_score(
    lower: ArrayLike,
    upper: ArrayLike,
    y: ArrayLike,
    *,
    lower_scale: ArrayLike | None = None,
    upper_scale: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`max(lower - y, y - upper)` for a band of predicted quantiles (Romano, Patterson and Candès 2019).

    Each side is divided by its positive scale, if it has one. Pass the same scales to `cqr_interval`, which
    states the guarantee.

    Paper: <https://arxiv.org/abs/1905.03222>

    >>> print(jc.regression.cqr_score([0.0, 0.0], [4.0, 4.0], [1.0, 6.0]))
    [-1.  2.]
    """
    ends = {"lower": lower, "upper": upper}
    return band_score(*_scoring(ends, y, where, lower_scale=lower_scale, upper_scale=upper_scale))


def cqr_interval(
    lower: ArrayLike,
    upper: ArrayLike,
    q: ArrayLike,
    *,
    lower_scale: ArrayLike | None = None,
    upper_scale: ArrayLike | None = None,
) -> Interval:
    """`[lower - q * lower_scale, upper + q * upper_scale]`. A negative `q` narrows it, and may empty it.

    With `q` the threshold of `cqr_score` on held-out examples that are exchangeable with the test ones,
    coverage is at least `1 - alpha`.

    >>> lower, upper = jc.regression.cqr_interval([0.0], [4.0], -1.0)
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    1.0 3.0
    """
    return _widened(
        {"lower": lower, "upper": upper}, {"q": q}, lower_scale=lower_scale, upper_scale=upper_scale
    )


def asymmetric_scores(
    lower: ArrayLike,
    upper: ArrayLike,
    y: ArrayLike,
    *,
    lower_scale: ArrayLike | None = None,
    upper_scale: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The pair `lower - y` and `y - upper`, to calibrate each side of a band at its own level.

    For signed residuals, pass the point prediction as both `lower` and `upper`. The scales are those of
    `cqr_score`, and the guarantee is that of `asymmetric_interval`.

    >>> print(*jc.regression.asymmetric_scores([0.0], [4.0], [6.0]))
    [-6.] [2.]
    """
    ends = {"lower": lower, "upper": upper}
    return tail_scores(*_scoring(ends, y, where, lower_scale=lower_scale, upper_scale=upper_scale))


def asymmetric_interval(
    lower: ArrayLike,
    upper: ArrayLike,
    q_lower: ArrayLike,
    q_upper: ArrayLike,
    *,
    lower_scale: ArrayLike | None = None,
    upper_scale: ArrayLike | None = None,
) -> Interval:
    """`[lower - q_lower, upper + q_upper]`, from the thresholds of the two `asymmetric_scores`.

    If the held-out and test examples are exchangeable, each side is missed with probability at most its own
    alpha, so coverage is at least 1 minus their sum.

    >>> lower, upper = jc.regression.asymmetric_interval([0.0], [4.0], 1.0, jnp.inf)
    >>> print(f"{lower[0]:.1f} {upper[0]:.1f}")
    -1.0 inf
    """
    ends = {"lower": lower, "upper": upper}
    margins = {"q_lower": q_lower, "q_upper": q_upper}
    return _widened(ends, margins, lower_scale=lower_scale, upper_scale=upper_scale)
