"""A method that is the user's own function of a key, a mask of calibration rows and one alpha."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxconf._calibration.keys import OWN_METHOD
from jaxconf._calibration.partition import NO_SCORE
from jaxconf._calibration.regions import RegionScorer, as_region, counted_rows
from jaxconf._calibration.scorer import Labelled, Scorer, Truth
from jaxconf._calibration.sets import EntryScorer, SetScorer
from jaxconf._inputs import shapes
from jaxconf._study.pool import Alphas, Pool
from jaxconf._study.scorecard import described
from jaxconf._study.sorted_pool import check_size
from jaxconf._study.splitwise import Splitwise

OwnMethod = Callable[[Array, Array, Any], Any]

LABEL_SETS = SetScorer(NO_SCORE)
ENTRIES = EntryScorer(NO_SCORE)
REGIONS = RegionScorer(NO_SCORE)


def engine(function: OwnMethod, pool: Pool) -> Splitwise:
    if not callable(function):
        raise TypeError(
            f"expected a Method or a function (key, calibrates, alpha), got {type(function).__name__}. "
            "Wrap a model's outputs as Method(outputs)."
        )
    form = jax.eval_shape(lambda *args: function(*args), pool.key, np.ones(pool.n, bool), 0.5)
    kind, truth, counted = _read_truth(form, pool)
    rows = True if counted is None else counted

    def predict(alphas: Alphas, _scores: None, key: Array, calibrates: Array) -> Any:
        def at(alpha: Any) -> Any:
            result = function(jax.random.fold_in(key, OWN_METHOD), calibrates & rows, alpha)
            if kind == LABEL_SETS:  # a traced bad label gives full sets
                return result | ((truth.values < 0) & rows).any()
            return as_region(result) if kind == REGIONS else result

        if alphas.unrounded is None:
            return jax.vmap(at)(alphas.exact.value), None
        return jax.tree.map(lambda *xs: jnp.stack(xs), *map(at, alphas.unrounded)), None

    card = pool.scorecard(kind, truth, counted, form)
    return Splitwise.of(Partial(predict, pool.alphas), card, like=form, built_in=False)


def _read_truth(form: Any, pool: Pool) -> tuple[Scorer, Truth, Array | None]:
    """The kind of what the function returns, the labels as that reads them, and the rows that have any."""
    shape = shapes.of(pool.labels, "labels")
    if isinstance(form, jax.ShapeDtypeStruct):
        if form.dtype == np.bool_ and form.ndim > 1 and shape in (form.shape, form.shape[:-1]):
            check_size((pool.n, form.size // pool.n), "the sets")
            blank: Any = np.zeros(form.shape, np.float32)
            truth = ENTRIES.read_truth(blank, pool.labels, pool.where)
            if len(shape) == 1:
                return LABEL_SETS, truth, truth.where
            return ENTRIES, truth, counted_rows(ENTRIES.true_scores(Labelled(blank, truth, None), None).where)
    elif hasattr(form, "contains") or [x.shape for x in jax.tree.leaves(form)] == [shape] * 2:
        truth = REGIONS.read_truth(np.empty(pool.n), pool.labels, pool.where)
        is_joint = hasattr(form, "contains") and jax.eval_shape(lambda x: x.size(), form).ndim == 1
        if is_joint and truth.where is not None and truth.where.ndim > 1:
            raise ValueError("these regions judge all the outputs together; pass where.all(axis=1).")
        return REGIONS, truth, counted_rows(truth.where)
    raise ValueError(
        f"the function must return boolean sets of shape ({pool.n}, K), an Interval whose ends have shape "
        f"{shape}, or a region, for all the rows and one alpha. Got {described(form)}."
    )
