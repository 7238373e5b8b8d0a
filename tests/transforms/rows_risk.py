import numpy as np
from table import Row

from jaxconf import risk, smooth

LAMBDAS = np.linspace(0, 1, 9, dtype="f4")


def control(scores, alpha, where):
    losses = scores[:, None] > LAMBDAS[None].astype(scores.dtype)
    return [
        risk.crc(losses, LAMBDAS, alpha, where=where),
        risk.rcps(losses, LAMBDAS, alpha, delta=0.3, where=where),
        risk.ltt(losses, alpha, delta=0.3, where=where),
        risk.hoeffding_bentkus(losses, alpha, where=where),
    ]


def selection(scores, alpha, where):
    cuts = LAMBDAS[None].astype(scores.dtype)
    accepted, losses = scores[:, None] >= cuts, (1 - scores[:, None]) * (1 - cuts)
    return [
        risk.selective(scores, scores < 0.3, LAMBDAS, alpha, delta=0.3, where=where),
        risk.ltt({"a": losses}, {"a": alpha}, delta=0.3, where={"a": accepted}),
        risk.rcps(losses, LAMBDAS, alpha, delta=0.3, bound="wsr", where=where),
    ]


ROWS = [
    Row("risk.selective, risk.ltt, risk.rcps: masks by setting, and betting", selection),
    Row("risk.crc, risk.rcps, risk.ltt, risk.hoeffding_bentkus", control),
    Row(
        "risk.false_negative_rate",
        lambda new_probs, new_sets, new_where: risk.false_negative_rate(
            new_probs, new_sets, LAMBDAS, where=new_where
        ),
    ),
    Row(
        "smooth.quantile_threshold, smooth.set_mask, smooth.conformal_training_loss",
        lambda probs, labels, scores, alpha, where: [
            smooth.set_mask(
                probs, smooth.quantile_threshold(scores, alpha, temperature=0.1), temperature=0.5
            ),
            smooth.conformal_training_loss(probs, labels, alpha, temperature=0.5),
            smooth.conformal_training_loss(probs, labels, alpha, temperature=0.5, where=where),
        ],
        grad="probs",
    ),
]
