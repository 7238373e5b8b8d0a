"""What a calibration needs of a ranked score on long rows, without a sort or the matrix of all scores.

Each result is exactly the one that the matrix would lead to. Thresholds `q` are `(n, A)`, one for each row
and alpha. The functions that take them also return whether each row is valid.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxconf._kernels.arithmetic import at_least_float32, take_labels
from jaxconf._kernels.blocks import block_size, map_blocks
from jaxconf._kernels.label_prefix import Cutoff, Row, standing, survey
from jaxconf._kernels.label_ranks import PAIRWISE_LABELS, first_true, pairwise
from jaxconf.scores._guard import guard
from jaxconf.scores._ranked import Ranked, rule_of

T = TypeVar("T")

_CACHED = 2**19  # entries in a block: they stay in cache for all the passes, and are worth several threads


def _valid(ranked: Ranked, smallest: Array, largest: Array) -> Array:
    rule = rule_of(ranked.formula)
    return rule.holds(smallest) & rule.holds(largest)


def true_scores(ranked: Ranked, labels: Array) -> Array:
    """Each row's score at its label, which is NaN if the row is not valid."""
    rows, u = ranked.rows()
    own = at_least_float32(take_labels(rows, labels))
    if rows.shape[1] <= PAIRWISE_LABELS:
        rows = at_least_float32(rows)
        scores = ranked.of_label(
            rows.max(axis=1, keepdims=True), u, own[:, None], *pairwise(rows, None, labels)
        )
        return guard(rows, scores, rule_of(ranked.formula))[:, 0]
    rank, mass, smallest, largest = standing(at_least_float32(rows), own, labels)
    scores = ranked.of_label(largest, u if u is None else u[:, 0], own, rank, mass)
    return jnp.where(_valid(ranked, smallest, largest), scores, jnp.nan)


def _each_row(fn: Callable[[Row, Array, Array], T], ranked: Ranked, q: Array) -> tuple[T, Array]:
    """`fn(row, thresholds, valid)`. The thresholds of a row that is not valid are NaN."""
    ranked, q = lax.stop_gradient((ranked, q))

    def one(probs: Array, u: Array | None, q: Array) -> tuple[T, Array]:
        probs = at_least_float32(probs)
        smallest, largest, whole = survey(probs)

        def score(p: Array, rank: Array, mass: Array) -> Array:
            return ranked.of_label(largest, u if u is None else u[0], p, rank, mass)

        valid = _valid(ranked, smallest, largest)
        return fn(Row(probs, smallest, largest, whole, score), jnp.where(valid, q, jnp.nan), valid), valid

    limit = block_size(ranked.outputs.shape[-1], _CACHED)
    return map_blocks(lambda block: jax.vmap(one)(*block), (*ranked.rows(), q), limit)


def sets(ranked: Ranked, q: Array, nonempty: bool) -> tuple[Array, Array]:
    """`(A, n, K)`: the labels whose score is not above `q`, or with `nonempty` at least the best."""
    size = ranked.outputs.shape[-1]

    def search(row: Row, q: Array) -> tuple[Cutoff, Array | None]:
        if not nonempty:
            return row.cutoff(q)[0], None
        empty = row.best_score() > q
        cutoff = row.cutoff(jnp.where(empty, row.best_score(), q))[0]
        return cutoff, jnp.where(empty, first_true(cutoff.members(row.probs)), -1)  # as `argmin` breaks ties

    found, valid = _each_row(lambda row, q, _: lax.map(lambda q: search(row, q), q), ranked, q)
    cutoff, only = jax.tree.map(jnp.transpose, found)
    probs, _ = dataclasses.replace(ranked, key=None).rows()  # the search has used the key
    members = cutoff.members(jnp.broadcast_to(at_least_float32(probs), (*q.T.shape, size)))
    if only is not None:
        members = jnp.where(only[..., None] < 0, members, jax.nn.one_hot(only, size, dtype=bool))
    return members, valid


def best_labels(ranked: Ranked, q: Array, count: int) -> tuple[tuple[Array, Array], Array]:
    """`(n, count)` labels by rising score, ties by index; and the `(n, A)` sizes of the sets."""

    def search(row: Row, q: Array, valid: Array) -> tuple[Array, Array]:
        labels, scores = row.likeliest(count)
        scores = jnp.where(valid, scores, jnp.nan)
        cutoffs, sizes = lax.map(row.cutoff, jnp.append(q, scores[-1]))
        # A less likely label can tie with the last of these in score, and then comes first if its index does.
        candidates = Cutoff(cutoffs.key[-1], cutoffs.label[-1]).members(row.probs)
        merit = jnp.nan_to_num(-scores)
        merit = jnp.where(candidates, merit[-1], -jnp.inf).at[labels].set(merit)
        return lax.top_k(merit, count)[1], sizes[:-1]

    return _each_row(search, ranked, q)
