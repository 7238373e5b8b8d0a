from functools import partial

import jax.numpy as jnp
from table import Row

import jaxconf as jc
from jaxconf import scores


def without_a_sort(key, probs, labels, new_probs, alpha):
    score = partial(scores.raps, penalty=alpha / 100, k_reg=1)
    calibration = jc.calibrate(probs, labels, alpha, score=score, key=key)
    return calibration.threshold, calibration.predict(new_probs, key=key, nonempty=True)


ROWS = [
    Row("encode", lambda new_labels, new_where: jc.encode(new_labels, [2, 0, 1], where=new_where)),
    Row(
        "scores.lac, scores.nll, scores.sigmoid_nll, scores.margin, scores.at_labels",
        lambda new_probs, new_labels, new_where: [
            scores.at_labels(scores.lac(new_probs), new_labels, where=new_where),
            scores.nll(jnp.log(new_probs)),
            scores.sigmoid_nll(jnp.log(new_probs)),
            scores.margin(new_probs),
        ],
        grad="new_probs",
    ),
    Row(
        "scores.aps, scores.raps, scores.saps, scores.topk, scores.ordinal",
        lambda key, new_probs, alpha: [
            scores.aps(new_probs, key=key),
            scores.raps(new_probs, penalty=alpha, k_reg=1),
            scores.saps(new_probs, weight=alpha),
            scores.topk(new_probs),
            scores.ordinal(new_probs, key=key),
        ],
        grad="new_probs",
    ),
    Row(
        "scores.raps, scores.ordinal: long rows",
        lambda key, new_probs, alpha: [
            scores.raps(new_probs, penalty=alpha / 100, k_reg=1, key=key),
            scores.ordinal(new_probs),
        ],
        grad="new_probs",
        num_labels=385,
    ),
    Row("calibrate, Calibration.predict: long rows", without_a_sort, grad="probs", num_labels=385),
]
