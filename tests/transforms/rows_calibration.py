import jax.numpy as jnp
from table import Row

import jaxconf as jc
from jaxconf import regression, rules


def sets(key, probs, labels, alpha, where, new_probs):
    calibration = jc.calibrate(
        probs, labels, alpha, score=jc.scores.aps, rule=rules.ByClass(), key=key, where=where
    )
    return calibration.predict(new_probs, key=key, nonempty=True), calibration.predict_labels(
        new_probs, max_size=2, key=key
    )


def grouped(pred, y, weights, labels, alpha, new_pred, new_weights, new_labels):
    calibration = jc.calibrate(
        (pred, weights), y, alpha, score=regression.Residual(), rule=rules.ByGroup(3), features=labels
    )
    return calibration.predict(
        (new_pred, new_weights), features=new_labels
    ).upper  # the gradients of the two ends would cancel


def weighted(x, y, weights, alpha, new_x, new_weights):
    calibration = jc.calibrate(
        x, y, alpha, score=regression.CQR(scaled=True), rule=rules.Weighted(), features=weights
    )
    return calibration.predict(new_x, features=new_weights)


def batches(x, where, alpha, new_x):
    calibrator = jc.Calibrator(100, score=regression.Joint(two_tailed=True), rule=rules.PAC(0.5))
    return calibrator.update(x, 2 * x, where=where).update(x, -x).calibrate(alpha).predict(new_x)


def tokens(probs, labels, where, alpha, new_probs):
    """Each example is a text of two tokens."""
    texts, labels, where = (jnp.stack([x, x], axis=1) for x in (probs, labels, where))
    calibration = jc.calibrate(texts, labels, alpha, rule=rules.MissRate(), where=where)
    return calibration.threshold, calibration.predict(new_probs)


def shards(probs, sets, labels, alpha, new_probs):
    several, masks = (
        jc.Calibrator(200, rule=rule).update(probs, sets) for rule in (None, rules.MissRate(0.5))
    )
    classes = jc.Calibrator(40, rule=rules.ByClass()).update(probs, labels)
    thresholds = several.merge(several).calibrate(alpha).threshold, masks.calibrate(alpha).threshold
    return thresholds, several.pvalues(new_probs), classes.pvalues(new_probs)


def shifted(probs, labels, alpha, new_probs, new_labels):
    weights = jc.label_shift_weights(labels, labels, new_labels, num_labels=probs.shape[1])
    return weights, jc.calibrate(probs, labels, alpha, rule=rules.LabelShift(weights)).predict(new_probs)


def own_score(probs):
    return 1 - probs**2


def checked(probs, labels, alpha, where, new_probs):
    """The two scores for which a calibration looks at its first rows."""
    logits = jc.calibrate(jnp.log(probs), labels, alpha, score=jc.scores.nll, where=where)
    own = jc.Calibrator(100, score=own_score).update(probs, labels, where=where).update(probs, labels)
    return logits.threshold, logits.predict(jnp.log(new_probs)), own.calibrate(alpha).predict(new_probs)


ROWS = [
    Row("Calibrator.update, Calibrator.calibrate", checked, grad="probs"),
    Row("label_shift_weights, rules.LabelShift", shifted),
    Row("rules.MissRate", tokens, grad="probs"),
    Row("Calibrator.merge, Calibrator.pvalues, rules.Plain", shards),
    Row("calibrate, Calibration.predict, Calibration.predict_labels, rules.ByClass", sets),
    Row("regression.Residual, rules.ByGroup", grouped, grad="y"),
    Row("regression.CQR, rules.Weighted", weighted),
    Row("Calibrator, regression.Joint, rules.PAC", batches, grad="x"),
]
