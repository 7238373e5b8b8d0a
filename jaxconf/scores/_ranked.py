"""The scores that rank the labels by falling probability."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from jaxconf._core.draws import row_uniform
from jaxconf._inputs import arguments, convert, values
from jaxconf._inputs.convert import ArrayLike
from jaxconf._kernels.arithmetic import at_least_float32
from jaxconf._kernels.blocks import block_size, map_blocks
from jaxconf._kernels.label_ranks import PAIRWISE_LABELS, non_negative, rank_and_mass
from jaxconf._kernels.placement import whole_rows
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf.scores._guard import guard

# From r(y), M(y) + U * p_y, p_max, U and the options. As rounded, it must never fall when the first two rise.
Formula = Callable[..., Array]


def aps(probs: ArrayLike, *, key: Array | None = None) -> Array:
    """`M(y) + U * p_y`, whose sets grow on hard examples.

    Without a key a confident model's scores crowd near 1, and the sets can be much larger.

    Romano, Sesia and Candès (2020),
    [Classification with Valid and Adaptive Coverage](https://arxiv.org/abs/2006.02544).

    Calibrated on exchangeable examples, its sets cover at least `1 - alpha`.

    >>> print(jc.scores.aps([0.25, 0.5, 0.25]))
    [0.75 0.5  1.  ]
    """
    return _by_rank(_aps, probs, key)


def _aps(rank: Array, mass: Array, largest: Array, u: Array) -> Array:
    return mass


def raps(probs: ArrayLike, *, penalty: ArrayLike, k_reg: ArrayLike, key: Array | None = None) -> Array:
    """`aps + penalty * max(r(y) - k_reg, 0)`, which discourages long sets.

    `penalty` and `k_reg` are non-negative scalars. Tune them on data that calibration does not see.

    Angelopoulos, Bates, Malik and Jordan (2021),
    [Uncertainty Sets for Image Classifiers using Conformal Prediction](https://arxiv.org/abs/2009.14193).

    Calibrated on exchangeable examples, its sets cover at least `1 - alpha`.

    >>> print(jc.scores.raps([0.25, 0.5, 0.25], penalty=1.0, k_reg=2))
    [0.75 0.5  2.  ]
    """
    return _by_rank(_raps, probs, key, penalty=penalty, k_reg=k_reg)


def _raps(rank: Array, mass: Array, largest: Array, u: Array, penalty: Array, k_reg: Array) -> Array:
    # The maximum comes after the product so that no compiler fuses a multiply-add, which rounds otherwise.
    return mass + jnp.maximum(penalty * (rank - k_reg), 0)


def saps(probs: ArrayLike, *, weight: ArrayLike, key: Array | None = None) -> Array:
    """`U * p_max` at rank 1, else `p_max + weight * (r(y) - 2 + U)`, which trusts only the order after that.

    `weight` is a non-negative scalar. Tune it on data that calibration does not see.

    Huang et al. (2024),
    [Conformal Prediction for Deep Classifier via Label Ranking](https://arxiv.org/abs/2310.06430).

    Calibrated on exchangeable examples, its sets cover at least `1 - alpha`.

    >>> print(jc.scores.saps([0.25, 0.5, 0.25], weight=0.125))
    [0.625 0.5   0.75 ]
    """
    return _by_rank(_saps, probs, key, weight=weight)


def _saps(rank: Array, mass: Array, largest: Array, u: Array, weight: Array) -> Array:
    return jnp.where(rank == 1, u * largest, largest + jnp.maximum(weight * (rank - 2 + u), 0))


def topk(probs: ArrayLike, *, key: Array | None = None) -> Array:
    """`r(y) - 1 + U`: every set holds the same number of top labels, give or take one with a key.

    Only the order within a row matters, so `probs` may be logits or any other numbers that rank the labels.

    It is the fixed-size procedure that Angelopoulos, Bates, Malik and Jordan (2021) compare with in
    [Uncertainty Sets for Image Classifiers using Conformal Prediction](https://arxiv.org/abs/2009.14193).

    Calibrated on exchangeable examples, its sets cover at least `1 - alpha`.

    >>> print(jc.scores.topk([0.25, 0.5, 0.25]))
    [2. 1. 3.]
    """
    return _by_rank(_topk, probs, key)


def _topk(rank: Array, mass: Array, largest: Array, u: Array) -> Array:
    return rank - 1 + u


FORMULAS: dict[object, Formula] = {aps: _aps, raps: _raps, saps: _saps, topk: _topk}


def rule_of(formula: Formula) -> values.Requirement:
    """What a ranked score requires of each entry. Only `topk` uses nothing but their order."""
    return values.NUMBER if formula is _topk else values.PROBABILITY


def _by_rank(formula: Formula, probs: ArrayLike, key: Array | None, **options: ArrayLike) -> Array:
    outputs = rule_of(formula).check(arguments.per_label(probs, "probs"), "probs")
    return _matrix(Ranked.of(formula, outputs, key, **options))


@jax.jit
def _matrix(ranked: "Ranked") -> Array:
    # The gradient scores each block again instead of storing the steps of all of them.
    score = jax.checkpoint(lambda block: ranked.of_rows(*block), prevent_cse=False)
    return map_blocks(score, ranked.rows(), block_size(ranked.outputs.shape[-1])).reshape(
        ranked.outputs.shape
    )


def randomized_mass(probs: Array, mass: Array, u: Array) -> Array:
    """`M(y) + U * p_y` from `M(y) + p_y`. The `abs` keeps every compiler from fusing a multiply-add."""
    return mass - abs((1 - u) * non_negative(probs))


@pytree_dataclass
@dataclass(frozen=True)
class Ranked:
    """A ranked score with its arguments, not yet computed."""

    formula: Formula = field(metadata=STATIC)
    outputs: Array
    key: Array | None
    options: dict[str, Array]

    @classmethod
    def of(cls, formula: Formula, probs: Array, key: Array | None = None, **options: ArrayLike) -> "Ranked":
        checked = {name: arguments.scalar(x, name, values.NON_NEGATIVE) for name, x in options.items()}
        return cls(formula, probs, convert.optional_key(key), checked)

    def rows(self) -> tuple[Array, Array | None]:
        """The probabilities as `(n, K)`, and U as `(n, 1)` if there is a key."""
        rows = whole_rows(self.outputs).reshape(-1, self.outputs.shape[-1])
        return rows, None if self.key is None else row_uniform(self.key, at_least_float32(rows))

    def of_rows(self, probs: Array, u: Array | None) -> Array:
        """The scores of all labels, for some of the `rows`."""
        p = at_least_float32(probs)
        rank, mass = rank_and_mass(p)
        scores = self.of_label(p.max(axis=-1, keepdims=True), u, p, rank, mass)
        return guard(p, scores, rule_of(self.formula))

    def of_label(self, largest: Array, u: Array | None, p: Array, rank: Array, mass: Array) -> Array:
        """The score of a label with this `p_y`, `r(y)` and `M(y) + p_y`."""
        u = jnp.ones((), p.dtype) if u is None else u
        if self.outputs.shape[-1] > PAIRWISE_LABELS:  # here a score must never fall as the rank rises
            mass, largest = randomized_mass(p, mass, u), non_negative(largest)
        else:
            mass = mass - (1 - u) * p
        options = {name: x.astype(p.dtype) for name, x in self.options.items()}
        scores = self.formula(rank.astype(p.dtype), mass, largest, u, **options)
        for x in options.values():
            scores = jnp.where(jnp.isnan(x), jnp.nan, scores)
        return scores
