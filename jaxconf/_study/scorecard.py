"""From one split's predictions to its totals over the test rows."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf import metrics
from jaxconf._calibration.keys import requires
from jaxconf._calibration.scorer import Scorer, Truth
from jaxconf._inputs import convert, values
from jaxconf._kernels.bitset import pack
from jaxconf._kernels.blocks import reduce_together
from jaxconf._kernels.placement import on_whole_arrays
from jaxconf._public import is_built_in
from jaxconf._study.totals import Totals, count_members, memberships, pack_columns

Metric = Callable[..., Any]

OWN = "metrics/"  # before the name of a user's metric, which may be any

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scorecard:
    """The truth that one method is judged against, and the questions."""

    scorer: Scorer
    truth: Truth
    counted: Array | None  # the rows that have a truth
    alphas: Array
    members: Array  # packed; or with weights, `(n, 1 + groups)` booleans
    weights: Array | None
    metrics: tuple[tuple[str, Callable[[Any, Array], Array]], ...] = field(metadata=_STATIC)
    n: int = field(metadata=_STATIC)
    size_is_volume: bool = field(metadata=_STATIC)

    def totals(self, predictions: Any, hits: Array | None, tests: Array, words: Array) -> Totals:
        """`predictions` have a first axis of alphas. `words` is `packed(tests)`."""
        outcomes = jax.vmap(lambda prediction: self.scorer.outcomes(prediction, self.truth))(predictions)
        if hits is not None and self.truth.values.ndim == 1:  # which spares a pass over the sets
            outcomes = outcomes._replace(covered=hits)
        if self.counted is not None:
            tests, words = tests & self.counted, words & packed(self.counted)
        size, tests, words = outcomes.size, tests[None], words[None]
        weights = None if self.weights is None else self.weights[None]

        def total(x: Array, where: Array = tests) -> Array:
            return jnp.where(where, x.astype(float) * (1 if weights is None else weights), 0).sum(axis=-1)

        def counts(*columns: Array) -> list[Array]:
            if weights is not None:
                return [total(x) for x in columns]
            return reduce_together(*((lax.add, 0, jnp.where(tests, x.astype(jnp.int32), 0)) for x in columns))

        if weights is None:
            tested, covered = (
                count_members(x, self.members) for x in (words, words & packed(outcomes.covered))
            )
        else:
            each = (jnp.where(x, weights, 0) for x in (tests, tests & outcomes.covered))
            tested, covered = (jnp.dot(x, self.members.astype(x.dtype), precision="highest") for x in each)

        others = {} if outcomes.missed is None else {"miss_rate": total(outcomes.missed)}
        others |= {
            OWN + name: total(jax.vmap(metric)(predictions, self.alphas)) for name, metric in self.metrics
        }
        if jnp.issubdtype(size.dtype, jnp.integer):
            return Totals(tested, covered, *counts(size, outcomes.empty), others=others)
        bounded = size < jnp.inf
        volume = None if outcomes.volume is None else total(outcomes.volume, tests & bounded)
        shares = counts(outcomes.empty, ~bounded, bounded)
        return Totals(tested, covered, total(size, tests & bounded), *shares, volume=volume, others=others)


@jax.jit(static_argnums=(1, 2, 3))
@on_whole_arrays
def members(groups: Array | None, num_groups: int, n: int, weighted: bool) -> Array:
    """All the rows, and then those of each group, in the form that a `Scorecard` takes."""
    if weighted:
        groups = jnp.zeros((n, 0), bool) if groups is None else groups
        masks = groups if groups.ndim == 2 else jax.nn.one_hot(groups, num_groups, dtype=bool)
        return jnp.pad(masks, ((0, 0), (1, 0)), constant_values=True)
    rows = jnp.arange(n + -n % 32, dtype=jnp.int32)
    whole, rest = (x.reshape(32, len(x) // 32) for x in jnp.split(rows, [n - n % 32]))
    return memberships(groups, num_groups, jnp.hstack([whole, jnp.where(rest < n, rest, -1)]))


def packed(mask: Array) -> Array:
    """`(..., n)` booleans as words, in the order of `members`. Padding first is five times slower."""
    *lead, n = mask.shape
    whole, rest = mask[..., : n - n % 32].reshape(*lead, 32, n // 32), mask[..., n - n % 32 :]
    return jnp.concatenate([pack_columns(whole), pack(rest)], axis=-1)


def bound(name: str, metric: Metric, labels: Any, where: Array | None) -> Callable[[Any, Array], Array]:
    """The user's metric as a function of a prediction and its alpha.

    A built-in one gets host targets unrounded, so that it counts what `coverage` does. So does any one, if
    they are integers too large for JAX.
    """
    function: Metric = _interval_scores if metric is metrics.interval_score else metric
    needs_alpha, given = requires(function, "alpha"), convert.view(labels, "labels")
    labels = values.filled(convert.array(given, "labels"), where, 0)
    on_host = is_built_in(getattr(function, "func", function)) or labels.dtype.kind != given.dtype.kind
    options = {"where": where} if where is not None and where.ndim > 1 else {}
    if options and "where" not in inspect.signature(function).parameters:
        raise ValueError(f"where= masks single entries, so metrics[{name!r}] needs a parameter where.")

    def of_rows(prediction: Any, alpha: Array) -> Array:
        truth = labels if on_host else jnp.asarray(labels)
        result = function(prediction, truth, **options, **({"alpha": alpha} if needs_alpha else {}))
        if getattr(result, "shape", None) != labels.shape[:1]:
            raise ValueError(
                f"metrics[{name!r}] must give one value for each of the {len(labels)} examples, as "
                f"metrics.covered does, got {described(result)}."
            )
        return result

    return of_rows


def _interval_scores(interval: Any, y: Array, alpha: Array) -> Array:
    rows = jax.tree.map(lambda x: jnp.asarray(x)[:, None], (interval, y))
    return jax.vmap(lambda interval, y: metrics.interval_score(interval, y, alpha))(*rows)


def described(result: Any) -> Any:
    return jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", result)
