"""Every score with every rule, against the array functions; and a user's own."""

import dataclasses
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate_at_most, classifier, compilations, every_way
from scipy import stats

import jaxconf as jc
from jaxconf import regression, rules, scores
from jaxconf.regression import CQR, Joint, Residual

M, ALPHAS = 60, np.array([0.01, 0.25])
RNG = np.random.default_rng(0)
PROBS, LABELS = classifier(RNG, M, 3)
GROUPS, WHERE = RNG.integers(0, 3, M), RNG.random(M) < 0.9
PRED, Y = RNG.normal(size=(2, M)).astype("f4")
SCALE, WEIGHTS = RNG.uniform(0.5, 2, (2, M)).astype("f4")
LOW, HIGH = PRED - SCALE, PRED + 1
PAIRS = np.c_[PRED, LOW]


def by_group(s, alpha, groups):
    return jc.group_thresholds(s, groups, alpha, num_groups=3, where=WHERE)


# A rule, its features, and the (alphas, examples, labels) thresholds of the array functions.
RULES = {
    "plain": (None, None, lambda s, a: jc.quantile_threshold(s, a, where=WHERE)[:, None, None]),
    "groups": (rules.ByGroup(3), GROUPS, lambda s, a: by_group(s, a, GROUPS)[:, GROUPS, None]),
    "pac": (
        rules.PAC(0.25),
        None,
        lambda s, a: jc.pac_threshold(s, a, delta=a[1], where=WHERE)[:, None, None],  # halved with alpha
    ),
    "weighted": (
        rules.Weighted(),
        WEIGHTS,
        lambda s, a: jc.weighted_threshold(s, a, weights=WEIGHTS, test_weights=WEIGHTS[:, None], where=WHERE),
    ),
}
CLASS_RULES = RULES | {"classes": (rules.ByClass(), None, lambda s, a: by_group(s, a, LABELS)[:, None])}
CLASS_SCORES = [
    None,
    scores.lac,
    scores.nll,
    scores.margin,
    scores.aps,
    scores.topk,
    partial(scores.raps, penalty=0.1, k_reg=1),
    partial(scores.saps, weight=0.2),
]


def spoiled(tree):
    """With NaN in the rows that do not count."""
    return jax.tree.map(lambda x: np.where(WHERE, x.T, np.nan).T, tree)


@pytest.mark.parametrize(("rule", "features", "threshold"), CLASS_RULES.values(), ids=CLASS_RULES)
@pytest.mark.thorough
def test_classification_scores(rule, features, threshold):
    for score in CLASS_SCORES:
        outputs = np.log(PROBS) if score in (scores.nll, None) else PROBS
        matrix = np.asarray(score(outputs) if score else outputs)
        expected = matrix <= np.asarray(threshold(matrix[np.arange(M), LABELS], ALPHAS))
        given, labels, known = spoiled((outputs, LABELS, features))
        calibration = jc.calibrate(given, labels, ALPHAS, score=score, rule=rule, features=known, where=WHERE)
        for stored in (calibration, pickle.loads(pickle.dumps(calibration))):
            assert_array_equal(stored.predict(outputs, features=features), expected)
        top = calibration.predict_labels(outputs, max_size=2, features=features)
        best_first = np.argsort(np.where(expected, matrix, np.inf), axis=-1, kind="stable")[..., :2]
        assert_array_equal(top.labels, np.where(np.take_along_axis(expected, best_first, -1), best_first, -1))
        assert_array_equal(top.size, expected.sum(axis=-1))


ONE = np.ones(M, "f4")
# A score, its outputs and targets, and the band and scales that they stand for.
BANDS = [
    (Residual, PRED, Y, (PRED, PRED, ONE, ONE)),
    (Residual, (PRED, SCALE), Y, (PRED, PRED, SCALE, SCALE)),
    (CQR, (LOW, HIGH), Y, (LOW, HIGH, ONE, ONE)),
    (CQR, np.c_[LOW, HIGH], Y, (LOW, HIGH, ONE, ONE)),
    (partial(CQR, scaled=True), (LOW, HIGH), Y, (LOW, HIGH, HIGH - LOW, HIGH - LOW)),
    (partial(CQR, scaled=True), (LOW, PRED, HIGH), Y, (LOW, HIGH, PRED - LOW, HIGH - PRED)),
    (Joint, PAIRS, np.c_[Y, -Y], (PAIRS, PAIRS, 1, 1)),
]


@pytest.mark.parametrize("two_tailed", [False, True])
@pytest.mark.parametrize(("rule", "features", "threshold"), RULES.values(), ids=RULES)
@pytest.mark.thorough
def test_regression_scores(rule, features, threshold, two_tailed):
    for make, outputs, y, (lower, upper, a, b) in BANDS:
        tails = [s.reshape(M, -1).max(axis=1) for s in ((lower - y) / a, (y - upper) / b)]
        q = (
            [threshold(s, ALPHAS / 2) for s in tails]
            if two_tailed
            else [threshold(np.maximum(*tails), ALPHAS)] * 2
        )
        q = [np.asarray(x if y.ndim == 2 else x[..., 0]) for x in q]
        given, targets, known = spoiled((outputs, y, features))
        score = make(two_tailed=two_tailed)
        calibration = jc.calibrate(
            given, targets, ALPHAS, score=score, rule=rule, features=known, where=WHERE
        )
        for stored in (calibration, pickle.loads(pickle.dumps(calibration))):
            interval = stored.predict(outputs, features=features)
            assert_allclose(interval, [lower - q[0] * a, upper + q[1] * b], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("two_tailed", [False, True])
@pytest.mark.thorough
def test_holding_out_each_example_covers_k_real_targets(rng, two_tailed):
    for pred, y in reference.awkward_targets(rng, 20):
        band = pred - 0.1, pred + 0.3
        for make, outputs, targets in [
            (Residual, (pred, np.linspace(0.3, 2.9, 20)), y),
            (CQR, band, y),
            (partial(CQR, scaled=True), band, y),
            (partial(CQR, scaled=True), (band[1], pred, band[0]), y),  # crossed
            (Joint, np.c_[pred, -pred], np.c_[y, -y]),
        ]:
            hits = 0
            for i, others in enumerate(~np.eye(20, dtype=bool)):
                calibration = jc.calibrate(
                    outputs, targets, 0.2, score=make(two_tailed=two_tailed), where=others
                )
                lower, upper = np.asarray(calibration.predict(outputs), float)[:, i]
                hits += np.all((lower <= targets[i]) & (targets[i] <= upper))
            assert hits >= 16


def test_two_pac_tails_fall_short_together_at_most_delta(key):
    def trial(key):
        y = jax.random.uniform(key, (200,))
        lower, upper = jc.calibrate(
            0 * y, y, 0.2, score=Residual(two_tailed=True), rule=rules.PAC(0.2)
        ).predict(0.0)
        return (lower > 0.1) | (upper < 0.9), upper

    short, upper = jc.simulate(key, trial, num_trials=4000)
    assert_rate_at_most(short, 0.2)
    k = 200 - (stats.binom.cdf(np.arange(200), 200, 0.1) <= 0.1).sum() + 1
    assert abs(upper.mean() - k / 201) < 5 * stats.beta.std(k, 201 - k) / 4000**0.5


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class LogRatio:
    """Intervals that are a factor either side of a positive prediction."""

    power: jax.Array

    def score(self, outputs, y):
        return regression.absolute_score(self.power * jnp.log(outputs), jnp.log(y))

    def interval(self, outputs, q):
        lower, upper = regression.absolute_interval(self.power * jnp.log(outputs), q)
        return regression.Interval(jnp.exp(lower), jnp.exp(upper))


@dataclasses.dataclass(frozen=True)
class BySign:
    cut: float = 0.0

    def fit(self, examples, alpha):
        side = examples.features > self.cut
        return jc.group_thresholds(examples.scores, side, alpha, num_groups=2, where=examples.where)

    def thresholds(self, state, features):
        return state[..., (features > self.cut).astype(int), None]


def test_a_score_and_a_rule_of_the_users_own():
    def run(pred, y, power):
        calibration = jc.calibrate(pred, y, ALPHAS, score=LogRatio(power), rule=BySign(), features=PRED)
        return calibration.predict(pred, features=PRED)

    s = abs(np.log(WEIGHTS / SCALE**2))
    q = np.array([[reference.threshold(s[(PRED > 0) == (x > 0)], a) for x in PRED] for a in ALPHAS])
    for interval in every_way(run, SCALE, WEIGHTS, np.array(2, "f4")):
        assert_allclose(interval, [SCALE**2 / np.exp(q), SCALE**2 * np.exp(q)], rtol=1e-5)
    sets = jc.calibrate(PROBS, LABELS, 0.25, rule=BySign(), features=PRED).predict(PROBS, features=PRED)
    true = 1 - PROBS[np.arange(M), LABELS]
    assert_array_equal(
        sets, [[reference.threshold(true[(PRED > 0) == (x > 0)], 0.25)] for x in PRED] >= 1 - PROBS
    )


def test_scores_with_the_same_fields_do_not_share_a_program():
    predict = jax.jit(lambda calibration: calibration.predict((LOW, HIGH - LOW)))

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Doubled(Residual):
        def interval(self, outputs, q):
            return super().interval(outputs, 2 * q)

    for score in (Residual(), Doubled()):
        calibration = jc.calibrate((PRED, SCALE), Y, 0.25, score=score)
        assert_array_equal(predict(calibration), calibration.predict((LOW, HIGH - LOW)))


def test_examples_on_several_axes_equal_those_in_a_row(key):
    def run(shape):
        probs, options = PROBS.reshape(*shape, 3), {"features": GROUPS.reshape(shape), "key": key}
        labels = np.where(WHERE, LABELS, -100).reshape(shape)
        rule = rules.ByGroup(3)
        calibration = jc.calibrate(
            probs, labels, ALPHAS, score=scores.aps, rule=rule, where=labels >= 0, **options
        )
        return calibration.predict(probs, **options).reshape(2, M, 3)

    assert_array_equal(run((3, 4, 5)), run((M,)))


@pytest.mark.parametrize("randomized", [False, True])
def test_sizes_share_programs_and_padding_changes_nothing(rng, key, randomized):
    (probs, labels), key = classifier(rng, 9000, 10), key if randomized else None

    def run(probs, labels):
        return jc.calibrate(probs, labels, 0.1, score=scores.aps, key=key, rule=jc.rules.ByClass()).threshold

    run(probs[:7], labels[:7])
    jc.calibrate(probs[:7, 0], probs[:7, 1], 0.1, score=Residual())
    with compilations() as compiled:
        for m in (50, 333, 5000):
            run(probs[:m], labels[:m])
            jc.calibrate(probs[:m, 0], probs[:m, 1], 0.1, score=Residual())
    assert not compiled
    assert_array_equal(run(probs, labels), jax.jit(run)(probs, labels))


def test_traced_bad_input_fails_safe():
    @jax.jit
    def run(groups, new_groups, scale):
        calibration = jc.calibrate(
            (PRED, scale), Y, 0.25, score=Residual(), rule=rules.ByGroup(3), features=groups
        )
        return jnp.isfinite(calibration.predict((PRED, SCALE), features=new_groups).upper)

    assert run(GROUPS, GROUPS, SCALE).all()
    assert not run(GROUPS + 1, GROUPS, SCALE).any()
    assert not run(GROUPS, GROUPS, SCALE - 1).any()
    assert_array_equal(run(GROUPS, GROUPS + 1, SCALE), GROUPS < 2)


class Flat(BySign):
    def thresholds(self, state, features):
        return state


class Hiding(BySign):
    def __init__(self):
        vars(self)["cut"] = np.zeros(())


def grouped(**options):
    return jc.calibrate(PROBS, LABELS, 0.25, rule=rules.ByGroup(3), **options)


def residual(outputs, y=Y, score=None, **options):
    return jc.calibrate(outputs, y, 0.25, score=score or Residual(), **options)


REFUSED = {
    r"stack \[1 - p, p\].*Residual": lambda: jc.calibrate(PRED, Y, 0.1),
    r"one column.*stack \[1 - p, p\]": lambda: jc.calibrate(PROBS[:, :1], LABELS > 0, 0.1),
    "for regression, pass score": lambda: jc.calibrate((PRED, SCALE), Y, 0.1),
    "Joint.*vmap": lambda: residual(PAIRS, PAIRS),
    "Residual takes one output": lambda: residual(PRED, score=Joint()),
    "For point predictions, use Residual": lambda: residual(PRED, score=CQR()),
    r"CQR\(scaled=True\) also takes": lambda: residual((LOW, PRED, HIGH), score=CQR()),
    "For a band of quantiles": lambda: residual((LOW, PRED, HIGH)),
    "as a tuple": lambda: residual([PRED, SCALE]),
    r"pred has shape \(60, 1\)": lambda: residual(PRED[:, None]),
    "an array.*saw a tuple of 2": lambda: residual((PRED, SCALE)).predict(PRED),
    r"shape \(3,\) each.*shape \(2,\) each": lambda: residual(PAIRS, PAIRS, Joint()).predict(PROBS),
    r"saw timedelta64\[s\]": lambda: residual(*[GROUPS.astype("m8[s]")] * 2).predict(GROUPS.astype("m8[ms]")),
    "needs class labels": lambda: residual(PRED, rule=jc.rules.ByClass()),
    "for a regression score, use predict": lambda: residual(PRED).predict_labels(PRED, max_size=2),
    "nonempty is for": lambda: residual(PRED).predict(PRED, nonempty=True),
    "with the parentheses": lambda: residual(PRED, score=Residual),
    "ByGroup needs features=": grouped,
    "There are no features": lambda: grouped(features=GROUPS).predict(PROBS),
    r"features of shape \(2,\)": lambda: grouped(features=GROUPS).predict(PROBS, features=PAIRS),
    "features must start with": lambda: grouped(features=GROUPS[1:]),
    "features must lie in 0..2": lambda: grouped(features=GROUPS).predict(PROBS, features=GROUPS - 1),
    "does not look at them": lambda: residual(PRED, features=GROUPS),
    "Flat.thresholds must have shape": lambda: residual(PRED, rule=Flat(), features=Y).predict(
        PRED, features=Y
    ),
    "register_dataclass": lambda: residual(PRED, rule=Hiding(), features=Y),
}


@pytest.mark.parametrize(("message", "call"), REFUSED.items(), ids=REFUSED)
def test_bad_input_is_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
