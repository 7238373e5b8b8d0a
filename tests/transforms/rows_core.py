import jax
import numpy as np
from table import Row

import jaxconf as jc

MANY = np.linspace(0.5, 2, 129, dtype="f4")

ROWS = [
    Row(
        "quantile_threshold, conformal_rank",
        lambda scores, alpha, where: [
            jc.quantile_threshold(scores, alpha, where=where),
            jc.quantile_threshold(scores, alpha, method="select"),
            jc.quantile_threshold(scores, alpha, method="lexsort"),
            jc.conformal_rank(where.sum(), alpha),
        ],
        grad="scores",
    ),
    Row(
        "quantile_threshold, group_thresholds: many alphas",
        lambda scores, labels, alpha: [
            jc.quantile_threshold(scores, alpha * MANY.astype(alpha.dtype)),
            jc.quantile_threshold(scores, alpha * MANY.astype(alpha.dtype), method="select"),
            jc.group_thresholds(scores, labels, alpha * MANY.astype(alpha.dtype), num_groups=3),
        ],
        grad="scores",
    ),
    Row(
        "quantile_threshold: long",
        lambda scores, alpha: jc.quantile_threshold(scores, alpha, method="select"),
        m=2**19 + 2,
    ),
    Row(
        "quantile_threshold: counted by default",
        lambda scores, alpha, where: jc.quantile_threshold(scores, alpha, where=where),
        m=2**14 + 2,
    ),
    Row(
        "set_mask, pvalue_mask",
        lambda new_probs, alpha: [jc.set_mask(new_probs, alpha), jc.pvalue_mask(new_probs, alpha)],
    ),
    *(
        Row(
            f"pvalues, randomized_pvalues: {n} test rows",
            lambda key, scores, new_probs, where: [
                jc.pvalues(scores, new_probs),
                jc.randomized_pvalues(key, scores, new_probs, where=where),
            ],
            m=m,
            n=n,
        )
        for m, n in [(40, 12), (70, 30)]
    ),
    *(
        Row(
            f"group_thresholds: {size} groups",
            lambda scores, labels, alpha, where, size=size: jc.group_thresholds(
                scores, labels, alpha, num_groups=size, where=where
            ),
            grad="scores",
        )
        for size in (12, 13)
    ),
    Row(
        "pac_threshold",
        lambda scores, alpha, where: jc.pac_threshold(scores, alpha, delta=0.3, where=where),
        grad="scores",
    ),
    Row(
        "weighted_threshold, effective_sample_size",
        lambda scores, alpha, weights, new_weights: [
            jc.weighted_threshold(scores, alpha, weights=weights, test_weights=new_weights),
            jc.effective_sample_size(weights),
        ],
        grad="scores",
    ),
    Row(
        "sharded_threshold",
        lambda scores, alpha, mesh: [
            jc.sharded_threshold(scores, alpha, mesh=mesh),
            jax.grad(lambda s: jc.sharded_threshold(s, alpha, mesh=mesh))(scores),
        ],
        takes_mesh=True,
    ),
]
