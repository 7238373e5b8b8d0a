"""Leave each example out in turn: the share that is covered is at least what the method promises.

A random order of any data set is exchangeable, so this is the guarantee itself, with no sampling error. A
method here is a function from the data and the mask of the other examples to whether each example is covered.
That is counted in NumPy, on the float64 numbers as they were passed.

A method that draws random numbers covers only on average over its keys, and is tested by simulation.
"""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import Phase, find, given, settings
from reference import holds
from small_data import K, N, data_sets, seeded

import jaxconf as jc
from jaxconf import regression as R
from jaxconf import rules, scores

DATA = data_sets(offsets=(0, 0, 1000))
ROWS = np.arange(N)
SHIFT = np.array([1, 2, 5])
COV = np.array([[1, 0.3], [0.3, 0.7]])


class Method(NamedTuple):
    covers: Callable  # (data, others) -> (N, ...) booleans or shares
    tilts: Callable = lambda d: [np.ones(N)]  # the weightings of the examples under which it covers
    miss_rate: Callable = lambda d: Fraction(str(d.alpha))


def keeps_its_promise(method, d):
    examples = np.flatnonzero(d.where)
    covered = np.array([np.asarray(method.covers(d, d.where & (i != ROWS)), float)[i] for i in examples])
    tilts = np.array(method.tilts(d), float)[:, examples]
    missed = tilts @ (1 - covered.reshape(len(examples), -1))
    return (missed <= float(method.miss_rate(d)) * tilts.sum(axis=1, keepdims=True) + 1e-12).all()


def sets(score=scores.lac, rule=None, features=lambda d: None, outputs=lambda d: d.probs):
    def covers(d, others):
        options = {"score": score, "rule": rule, "features": features(d), "where": others}
        calibration = jc.calibrate(outputs(d), d.labels, d.alpha, **options)
        return np.asarray(calibration.predict(outputs(d), features=features(d)))[ROWS, d.labels]

    return covers


def regions(score, outputs=lambda d: d.pred, y=lambda d: d.y, rule=None, features=lambda d: None, key=None):
    def covers(d, others):
        options = {"score": score, "rule": rule, "features": features(d), "where": others, "key": key}
        calibration = jc.calibrate(outputs(d), y(d), d.alpha, **options)
        inside = holds(calibration.predict(outputs(d), features=features(d), key=key), y(d))
        return inside.all(axis=1) if isinstance(score, R.Joint) else inside

    return covers


def pairs(d):
    return np.c_[d.pred, -d.scale]


def pairs_of_targets(d):
    return np.c_[d.y, d.y - d.pred]


def each_group(d):
    return [d.groups == 0, d.groups == 1]


def overlapping(d):
    """Two groups that leave some rows out, and a centred number."""
    return np.c_[d.groups, d.labels == 0, d.scale - 1]


def their_span(d):
    return [np.ones(N), *each_group(d), d.labels == 0, d.labels != 0, d.scale - 0.3, 3 - d.scale]


def pac_miss_rate(d):
    m = d.where.sum() - 1
    return 1 - reference.pac_rank(m, d.alpha, 0.35) / (m + 1)


def by_pvalues(d, others):
    p = jc.pvalues((1 - d.probs)[ROWS, d.labels], 1 - d.probs, where=others)
    return np.asarray(jc.pvalue_mask(p, d.alpha))[ROWS, d.labels]


def plain_residuals(d, others, wrap=lambda f: f):
    return holds(wrap(_plain_intervals)(d.pred, d.y, d.scale, d.alpha, others), d.y)


def _plain_intervals(pred, y, scale, alpha, where):
    return R.absolute_interval(
        pred, jc.quantile_threshold(abs(y - pred) / scale, alpha, where=where), scale=scale
    )


def predictive_quantiles(d, others):
    lower, upper = jc.predictive.quantiles(d.y - d.pred, d.pred, [d.alpha / 2, 1 - d.alpha / 2], where=others)
    return holds(R.Interval(lower[0], upper[1]), d.y)


def jackknife(d, others, minmax):
    """The model is the median of the targets, which a JAX fit returns in its own floats."""
    medians = jnp.asarray(
        [np.median(d.y[rest]) if (rest := others & (i != ROWS)).any() else 0.0 for i in ROWS]
    )
    return holds(R.cv_plus(abs(d.y - medians), medians[:, None], d.alpha, minmax=minmax, where=others), d.y)


def after_bootstrap(d, others):
    """Members that ignore the data make this split conformal."""
    preds, in_bag = np.tile(d.pred, (2, 1)), np.stack([d.groups == 0, d.groups == 1])
    return holds(R.jackknife_after_bootstrap(preds, d.y, preds, d.alpha, in_bag=in_bag, where=others), d.y)


def ridge(d, others):
    x = np.c_[np.ones(N), d.scale]
    return holds(jc.full.ridge_interval(x, d.y, x, d.alpha, penalty=0.1, where=others), d.y)


def several_labels(d):
    return (d.probs < 0.2) | np.eye(K, dtype=bool)[d.labels]


def miss_rate(d, others):
    true = several_labels(d)
    calibration = jc.calibrate(d.probs, true, d.alpha, rule=rules.MissRate(), where=others)
    return (np.asarray(calibration.predict(d.probs)) & true).sum(axis=1) / true.sum(axis=1)


def risk_control(d, others):
    lambdas, true = np.linspace(0, 1, 5), several_labels(d)

    def losses(cut):
        return (true & (1 - d.probs > cut)).sum(axis=1) / true.sum(axis=1)

    chosen = jc.risk.crc(np.transpose([losses(cut) for cut in lambdas]), lambdas, d.alpha, where=others)
    return 1 - losses(float(chosen.value))


def claims(d, others):
    wrong = np.eye(K, dtype=bool)[d.labels]
    q = jc.quantile_threshold(jc.risk.claim_scores(d.probs, wrong), d.alpha, where=others)
    return ~(np.asarray(jc.risk.keep_claims(d.probs, q)) & wrong).any(axis=1)


QUICK = {
    "lac": Method(sets()),
    "aps": Method(sets(scores.aps)),
    "p-values": Method(by_pvalues),
    "by class": Method(sets(rule=rules.ByClass()), lambda d: np.eye(K)[d.labels].T),
    "residual": Method(regions(R.Residual(), lambda d: (d.pred, d.scale))),
    "plain residuals": Method(plain_residuals),
    "plain residuals under jit": Method(partial(plain_residuals, wrap=jax.jit)),
    "jackknife+": Method(partial(jackknife, minmax=False), miss_rate=lambda d: 2 * d.alpha),
    "jackknife minmax": Method(partial(jackknife, minmax=True)),
}
THOROUGH = {
    "nll": Method(sets(scores.nll, outputs=lambda d: np.log(d.probs))),
    "margin": Method(sets(scores.margin)),
    "topk": Method(sets(scores.topk)),
    "ordinal": Method(sets(scores.ordinal)),
    "raps": Method(sets(partial(scores.raps, penalty=0.1, k_reg=1))),
    "saps": Method(sets(partial(scores.saps, weight=0.1))),
    "by group": Method(sets(rule=rules.ByGroup(2), features=lambda d: d.groups), each_group),
    "pac": Method(sets(rule=rules.PAC(0.35)), miss_rate=pac_miss_rate),
    "weighted": Method(sets(rule=rules.Weighted(), features=lambda d: d.weights), lambda d: [d.weights]),
    "label shift": Method(sets(rule=rules.LabelShift(SHIFT)), lambda d: [SHIFT[d.labels]]),
    "conditional": Method(regions(R.Residual(), rule=rules.Conditional(), features=overlapping), their_span),
    "rectified": Method(regions(R.Residual(), rule=rules.Rectified(), features=lambda d: d.scale)),
    "rectified by a factor": Method(sets(rule=rules.Rectified(scaled=True), features=lambda d: d.scale)),
    # A box this narrow holds an example's own group wherever its anchor falls.
    "localized": Method(
        regions(
            R.Residual(),
            rule=rules.Localized(0.4, kernel="box"),
            features=lambda d: d.groups[:, None],
            key=jax.random.key(0),
        ),
        each_group,
    ),
    "two tails": Method(regions(R.Residual(two_tailed=True))),
    "cqr": Method(regions(R.CQR(), lambda d: (d.pred - d.scale, d.pred + 0.1))),
    "scaled cqr": Method(regions(R.CQR(scaled=True), lambda d: (d.pred - d.scale, d.pred, d.pred + 0.1))),
    "joint": Method(regions(R.Joint(), pairs, pairs_of_targets)),
    "per output": Method(regions(R.PerOutput(R.Residual()), pairs, pairs_of_targets)),
    "ellipsoid": Method(regions(R.Mahalanobis(), lambda d: (pairs(d), COV), pairs_of_targets)),
    "samples": Method(regions(R.Samples(), pairs)),
    "density": Method(regions(R.Density([-0.7, 0.1, 0.7, 1.1]), lambda d: d.probs, lambda d: d.y - d.pred)),
    "predictive quantiles": Method(predictive_quantiles),
    "after bootstrap": Method(after_bootstrap),
    "ridge": Method(ridge),
    "miss rate": Method(miss_rate),
    "risk control": Method(risk_control),
    "claims": Method(claims),
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.thorough) for x in THOROUGH)])
@seeded(20)
@given(DATA)
def test_the_share_that_is_covered(name, d):
    assert keeps_its_promise((QUICK | THOROUGH)[name], d)


def without_the_test_example(d, others):
    """The usual mistake, which takes the rank among m scores."""
    errors = abs(d.y - d.pred)
    return errors <= np.quantile(errors[others], 1 - d.alpha, method="inverted_cdf")


def without_an_allowance(d, others):
    pred, y = np.float32(d.pred), np.float32(d.y)
    q = np.float32(reference.threshold(abs(y - pred)[others], d.alpha))
    return holds(R.Interval(pred - q, pred + q), d.y)


@pytest.mark.parametrize("covers", [without_the_test_example, without_an_allowance])
def test_as_many_data_sets_expose_a_method_that_is_slightly_wrong(covers):
    def fails(d):
        return d.where.sum() > 1 and not keeps_its_promise(Method(covers), d)

    assert fails(find(DATA, fails, settings=settings(seeded(20), phases=[Phase.generate])))
