"""Highest-density regions from a model that predicts a histogram."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._inputs import convert, labelled, rounding, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.blocks import reduce_together
from jaxconf._kernels.counting import bisect, to_key
from jaxconf._kernels.fixed_point import Grid
from jaxconf._kernels.placement import whole_rows
from jaxconf._kernels.sorted_table import count_below
from jaxconf.regression._regions import in_one_dtype, targets, thresholds
from jaxconf.regression._union import IntervalUnion, float_below, rising, union

_MASS = values.Requirement(
    lambda x: (x >= 0) & values.PROBABILITY.holds(x),
    "be the bins' masses, in [0, 1]",
    "Apply a softmax to logits, multiply densities by the bins' widths, and clip differences of a CDF at 0.",
)
_EDGES = values.Requirement(
    lambda x: (x[:-1] < x[1:]) & (x[1:] - x[:-1] < np.inf),
    "be finite and rise strictly",
    "Drop repeats with np.unique. If float32 cannot tell them apart, take an offset from edges and targets.",
)
_LONGEST_RUN = 8192  # of equal bins, among bins of other widths


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False, init=False)
class Density:
    """The mass of the bins at least as dense as the target's, whose regions are the densest bins.

    The outputs are `(m, B)` predicted masses of the bins `[edges[b], edges[b + 1])`, of which the last is
    closed. Bins of equal density enter together. For exchangeable examples coverage is at least `1 - alpha`,
    if the edges were chosen without the calibration targets (Izbicki, Shimizu and Stern 2022).

    A target outside the edges scores `+inf`. If about alpha of them do, every region is the whole line.

    Paper: <https://arxiv.org/abs/2007.12778>

    Attributes:
        edges: `(B + 1,)` rising numbers.

    >>> union = jc.regression.Density([0, 1, 2, 3]).region([[0.5, 0.125, 0.375]], 0.9)
    >>> print(union.contains([[0.5], [1.5], [2.5]]).ravel())
    [ True False  True]
    """

    edges: Array

    # A threshold is right only for the order of the bins that set it. Up to format 3, bins of one width
    # counted as equally wide only if all the bins were, and an object stored then has False here.
    _matches_widths = True

    def __init__(self, edges: ArrayLike) -> None:
        given = convert.view(edges, "edges")
        if given.ndim != 1 or len(given) < 2:
            raise ValueError(f"edges must have shape (B + 1,), for B >= 1 bins, got shape {given.shape}.")
        # Rounded so that a target which lies on an edge stays in its bin.
        below, above = map(at_least_float32, rounding.bracket(given))
        rounded = (jnp if isinstance(given, Array) else np).concatenate([below[:-1], above[-1:]])
        object.__setattr__(self, "edges", _EDGES.check(convert.array(rounded, "edges"), "edges"))

    def score(self, outputs: ArrayLike, y: ArrayLike) -> Array:
        labelled.same_order(outputs=outputs, y=y)
        masses = self._masses(outputs)
        below, above = targets(y, masses.shape[:1])
        score = _mass_as_dense(self, masses, below)
        return score if above is below else jnp.maximum(score, _mass_as_dense(self, masses, above))

    def region(self, outputs: ArrayLike, q: ArrayLike) -> IntervalUnion:
        labelled.same_order(outputs=outputs, q=q)
        masses = self._masses(outputs)
        return _densest(self, masses, thresholds(q, masses.shape[:1]))

    def _masses(self, outputs: ArrayLike) -> Array:
        masses = convert.floats(outputs, "outputs")
        bins = len(self.edges) - 1
        if isinstance(outputs, tuple) or masses.shape[1:] != (bins,):
            raise ValueError(
                f"Density takes one array of shape (m, {bins}), a mass for each bin between its {bins + 1} "
                f"edges, got shape {masses.shape}."
            )
        return _MASS.check(masses, "outputs")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], bool]:
        return [(jax.tree_util.GetAttrKey("edges"), self.edges)], self._matches_widths

    @classmethod
    def tree_unflatten(cls, matches_widths: bool, leaves: list[Any]) -> "Density":
        density = object.__new__(cls)  # JAX passes placeholders too, which `__init__` would refuse
        object.__setattr__(density, "edges", leaves[0])
        if not matches_widths:
            object.__setattr__(density, "_matches_widths", False)
        return density

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_matches_widths": self._matches_widths}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        if not attributes.pop("_matches_widths", False):
            attributes["_matches_widths"] = False
        vars(self).update(attributes)


class _Bins:
    """The one arithmetic of the score and the region. Its sums do not depend on the order of their terms."""

    def __init__(self, score: Density, masses: Array) -> None:
        masses = lax.stop_gradient(at_least_float32(whole_rows(masses)))
        edges = lax.stop_gradient(score.edges)
        per_width = _per_width(edges, score._matches_widths).astype(masses.dtype)
        self.density = jnp.maximum(to_key(masses * per_width[None]), 0)  # as integers, in the same order
        self.bad = ~(_MASS.holds(masses).all(axis=-1) & _EDGES.holds(edges).all())
        self._grid = Grid.for_rows(masses)
        self._digits = self._grid.digits(masses)

    def mass(self, chosen: Array) -> Array:
        terms = ((lax.add, 0, jnp.where(chosen, digit, 0)) for digit in self._digits)
        return self._grid.value(tuple(reduce_together(*terms)))


def _per_width(edges: Array, matches_widths: bool) -> Array:
    """The narrowest width over each bin's own. Widths that differ only by rounding count as equal."""
    widths = jnp.diff(edges)
    rounding = 4 * jnp.finfo(edges.dtype).eps
    largest = abs(edges).max()
    all_equal = jnp.ptp(widths) <= rounding * largest
    if matches_widths:
        # A bin's equals may lie farther out, where edges are rounded more coarsely. The limit on that keeps
        # one distant edge from hiding the differences between narrow bins.
        farthest = jnp.minimum(abs(edges[:-1]) + _LONGEST_RUN * widths, largest)
        ordered = rising(widths)
        widths = ordered[count_below(ordered, widths - rounding * farthest)]
    return jnp.where(all_equal, 1, widths.min() / widths)


@jax.jit
def _mass_as_dense(score: Density, masses: Array, y: Array) -> Array:
    bins = _Bins(score, masses)
    edges = score.edges.astype(float)
    y = y.astype(float)
    lower, upper, y, density, masses = jnp.broadcast_arrays(
        edges[:-1], _upper_ends(edges), y[..., None], bins.density, at_least_float32(whole_rows(masses))
    )
    own = jnp.where((lower <= y) & (y <= upper), density, -1).max(axis=-1)
    chosen = density >= own[..., None]
    rough = jnp.where(chosen, masses, 0).sum(axis=-1)  # for its derivative alone
    mass = jnp.where(own < 0, jnp.inf, bins.mass(chosen) + (rough - lax.stop_gradient(rough)))
    return jnp.where(jnp.isnan(y[..., 0]) | bins.bad, jnp.nan, mass)


def _upper_ends(edges: Array) -> Array:
    return jnp.concatenate([float_below(edges[1:-1]), edges[-1:]])


@jax.jit
def _densest(score: Density, masses: Array, q: Array) -> IntervalUnion:
    bins = _Bins(score, masses)
    edges = score.edges.astype(float)

    def fits(least: Array) -> Array:
        """Whether the mass is still at most q once the bins just less dense than `least` enter."""
        mass = bins.mass(bins.density >= least[:, None] - 1)
        return jnp.less_equal(*in_one_dtype(mass, q)).astype(jnp.int32)

    zero = jnp.zeros_like(bins.density[:, 0]) + jnp.zeros_like(q, bins.density.dtype)
    chosen = bins.density >= bisect(fits, jnp.int32(1), zero, bits=8 * zero.dtype.itemsize - 1)[:, None]
    lower = jnp.where(chosen, edges[None, :-1], jnp.inf)
    upper = jnp.where(chosen, _upper_ends(edges)[None], -jnp.inf)
    return union(lower, upper, whole_line=bins.bad | ~(q < jnp.inf))
