from table import Row

import jaxconf as jc
from jaxconf import regression, risk, rules


def claims(probs, sets, alpha, new_probs, new_sets):
    scores = [
        risk.claim_scores(probs, sets),
        risk.claim_scores(probs, sets, max_wrong=1, lowest=0.0),
        risk.claim_scores(probs, ~sets, min_precision=1 - alpha, where=probs > 0.01),
    ]
    q = jc.quantile_threshold(scores[0], alpha)
    return (
        scores,
        risk.keep_claims(new_probs, q, where=new_sets),
        risk.claim_scores(new_probs, new_sets, max_wrong=1),
    )


def votes(key, new_probs, new_sets, new_pred, new_y):
    sets = [new_sets, new_probs > 0.1, new_probs < 0.6]
    intervals = [regression.Interval(x - 1, x + 1) for x in (new_pred, new_y, new_y / 2)]
    return jc.vote(sets), jc.vote(sets, key=key), jc.vote(intervals), jc.vote(intervals, key=key)


def rectified(pred, y, weights, alpha, where, new_pred, new_weights):
    def upper(rule):
        options = {"score": regression.Residual(), "rule": rule, "features": weights, "where": where}
        return jc.calibrate(pred, y, alpha, **options).predict(new_pred, features=new_weights).upper

    return upper(rules.Rectified()), upper(rules.Rectified(scaled=True))


def chosen(key, probs, labels, alpha, where, new_probs):
    methods = {"LAC": jc.Method(probs), "APS": jc.Method(probs, score=jc.scores.aps, randomized=True)}
    choice = jc.choose(key, methods, labels, alpha, where=where)
    return choice.index, choice.predict(dict.fromkeys(methods, new_probs), key=key)


ROWS = [
    Row("choose, Choice", chosen),
    Row("risk.claim_scores, risk.keep_claims", claims, grad="probs"),
    Row("vote", votes, grad="new_y"),
    Row("rules.Rectified", rectified, grad="weights"),
]
