from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate, assert_rate_at_most, every_way
from scipy import special, stats

import jaxconf as jc
from jaxconf import risk

LOSSES = np.float32([[1, 1, 0, 0], [1, 0, 0, 0], [1, 0, 0, 0]])
LAMBDAS = np.float32([0, 0.25, 0.5, 1])


def hoeffding_bentkus(sums, m, alpha):
    r = np.minimum(sums / m, alpha)
    divergence = special.rel_entr(r, alpha) + special.rel_entr(1 - r, 1 - alpha)
    return np.minimum(np.exp(-m * divergence), np.e * stats.binom.cdf(np.ceil(sums), m, alpha))


def test_equality_counts_and_infeasibility_is_reported():
    for result in every_way(risk.crc, LOSSES, LAMBDAS, np.array([0.5, 0.2])):
        assert (result.index.tolist(), result.value.tolist()) == ([1, 4], [0.25, np.inf])
        assert result.feasible.tolist() == [True, False]
    assert not risk.crc(LOSSES[:0], LAMBDAS, 0.9).feasible
    assert not risk.rcps(LOSSES[:0], LAMBDAS, 0.9, delta=0.5).feasible


@pytest.mark.parametrize("bound", ["1", "0.3", "7"])
def test_crc_matches_exact_fractions(rng, bound, x64):
    bound, percents = Fraction(bound), range(1, 100)
    for m in (9, 19, 24, 49):
        tenths, where = -np.sort(-rng.integers(0, 11, (49, 30))), np.arange(49) < m
        losses = np.where(where[:, None], tenths * float(bound) / 10, np.nan)
        result = risk.crc(
            losses,
            np.arange(30),
            [float(bound * p / 100) for p in percents],
            max_loss=float(bound),
            where=where,
        )
        passes = np.array([10 * (tenths[where].sum(axis=0) + 10) <= p * (m + 1) for p in percents])
        assert_array_equal(result.feasible, passes.any(axis=1))
        assert_array_equal(result.index, np.where(passes.any(axis=1), passes.argmax(axis=1), 30))


def test_miscoverage_loss_gives_the_plain_threshold(rng):
    scores = rng.integers(0, 150, 200).astype("f4")
    lambdas, masks = np.append(np.sort(scores), np.inf), np.arange(200) < np.arange(201)[:, None]
    percent = np.arange(1, 100) / 100
    for alpha in (percent, np.float32(percent), np.nextafter(np.float32(percent), 0)):
        value = jax.vmap(lambda w, a=alpha: risk.crc(scores[:, None] > lambdas, lambdas, a, where=w).value)(
            masks
        )
        assert_array_equal(
            value, jax.vmap(lambda w, a=alpha: jc.quantile_threshold(scores, a, where=w))(masks)
        )


@pytest.mark.parametrize("m", [1, 50, 100_000])
def test_hoeffding_bentkus_matches_scipy(m):
    sums = np.unique(np.round(np.clip(0.1 * m + np.linspace(-6, 2, 30) * (0.09 * m) ** 0.5, 0, m) * 4) / 4)
    losses = np.clip(sums - np.arange(m)[:, None], 0, 1)
    for p in every_way(risk.hoeffding_bentkus, losses, 0.1):
        assert_allclose(p, hoeffding_bentkus(sums, m, 0.1), rtol=5e-4)


def test_masked_examples_on_several_axes_equal_the_others_in_a_row(rng):
    lambdas, where = np.linspace(0, 1, 11), rng.random((20, 9)) < 0.7
    losses = 1.0 * (rng.random((20, 9, 1)) > lambdas)

    def run(losses, **where):
        return [
            risk.crc(losses, lambdas, 0.3, **where),
            risk.rcps(losses, lambdas, 0.3, delta=0.1, **where),
            risk.ltt(losses, 0.3, delta=0.1, **where),
            risk.hoeffding_bentkus(losses, 0.3, **where),
        ]

    padded = run(np.where(where[..., None], losses, np.nan), where=where)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), padded, run(losses[where]))


def test_false_negative_rate_leaves_out_ignored_pixels():
    probs, targets = [[[0.75, np.nan], [0.25, 0.5]]], np.array([[[1, 255], [1, 0]]])
    assert risk.false_negative_rate(probs, targets, [0, 0.5, 1], where=targets != 255).tolist() == [
        [1, 0.5, 0]
    ]


def test_rcps_and_ltt_match_their_definitions(rng):
    for _ in range(20):
        sums = rng.integers(15, 45, 8)
        losses, p = np.arange(200)[:, None] < sums, hoeffding_bentkus(sums, 200, 0.2)
        holm = np.empty(8, bool)
        holm[np.argsort(p)] = np.cumprod(np.sort(p) <= 0.2 / np.arange(8, 0, -1))
        for method, expected in {
            "holm": holm,
            "bonferroni": p <= 0.2 / 8,
            "fixed_sequence": np.cumprod(p <= 0.2),
        }.items():
            assert_array_equal(risk.ltt(losses, [0.2], delta=0.2, method=method)[0], expected)
        result = risk.rcps(losses[:, np.argsort(-sums)], np.arange(8), 0.2, delta=0.2)
        assert (result.index, result.feasible) == ((p > 0.2).sum(), (p <= 0.2).any())


def test_guarantees_hold_at_the_exact_rate(key):
    lambdas = np.arange(101) / 100

    def trial(key):
        scores = jax.random.uniform(key, (61,))
        losses = scores[:60, None] > lambdas[None]  # the risk of lambda is 1 - lambda
        return (
            scores[60] > risk.crc(losses[:10], lambdas, 0.2).value,
            risk.rcps(losses, lambdas, 0.205, delta=0.1).index < 80,
            risk.ltt(losses, 0.205, delta=0.1)[jnp.array([79, 95])],
        )

    missed, too_small, accepted = jc.simulate(key, trial, num_trials=20_000)
    chosen = np.diff(stats.binom.cdf(1, 10, 1 - lambdas), prepend=0)  # uncorrected, two misses would pass
    assert_rate_at_most(missed, 0.2)
    assert_rate(missed, chosen @ (1 - lambdas))
    passing = np.flatnonzero(hoeffding_bentkus(np.arange(61), 60, 0.205) <= 0.1)
    assert_rate_at_most(too_small, 0.1)
    assert_rate(too_small, stats.binom.cdf(passing.max(), 60, 0.21))
    assert_rate_at_most(accepted[:, 0], 0.1)
    bonferroni = np.flatnonzero(hoeffding_bentkus(np.arange(61), 60, 0.205) <= 0.1 / 101)
    assert_rate_at_most(~accepted[:, 1], stats.binom.sf(bonferroni.max(), 60, 0.05))


@pytest.mark.parametrize(
    ("losses", "lambdas", "alpha"),
    [
        (2 * LOSSES, LAMBDAS, 0.9),
        (LOSSES[:, ::-1], LAMBDAS, 0.9),
        (LOSSES, -LAMBDAS, 0.9),
        (np.nan * LOSSES, LAMBDAS, 0.9),
        (LOSSES, LAMBDAS, 9.0),
    ],
)
def test_traced_bad_input_is_infeasible(losses, lambdas, alpha):
    for result in (
        jax.jit(risk.crc)(losses, lambdas, alpha),
        jax.jit(risk.rcps)(losses, lambdas, alpha, delta=0.9),
    ):
        assert np.isnan(result.value)
        assert (result.index, result.feasible) == (4, False)


@pytest.mark.parametrize("method", ["holm", "bonferroni", "fixed_sequence"])
def test_ltt_accepts_nothing_on_traced_bad_input(method):
    run = jax.jit(lambda losses, delta: risk.ltt(losses, 0.9, delta=delta, method=method))
    assert run(0 * LOSSES, 0.5).all()
    assert not run(-LOSSES, 0.5).any()
    assert not run(0 * LOSSES, 5.0).any()


def test_false_negative_rate_on_masks(rng):
    probs, targets = rng.integers(0, 5, (9, 4, 3)) / 4, rng.random((9, 4, 3)) < 0.3
    targets[0] = False
    missed = (targets[..., None] & (1 - probs[..., None] > LAMBDAS)).sum(axis=(1, 2))
    for losses in every_way(risk.false_negative_rate, probs, targets, LAMBDAS):
        assert np.isnan(losses[0]).all()
        assert_allclose(losses[1:], missed[1:] / targets[1:].sum(axis=(1, 2))[:, None])
    assert np.isnan(jax.jit(risk.false_negative_rate)(probs + 1.5, targets, LAMBDAS)).all()


def test_an_empty_mask_is_no_success(rng):
    probs, lambdas = rng.random((2000, 20)), np.linspace(0, 1, 101)
    targets = (rng.random(probs.shape) < probs) & (rng.random((2000, 1)) < 0.3)
    losses = risk.false_negative_rate(probs, targets, lambdas)
    for control in (
        lambda: risk.crc(losses, lambdas, 0.1),
        lambda: risk.rcps(losses, lambdas, 0.1, delta=0.1),
        lambda: risk.ltt(losses, 0.1, delta=0.1),
    ):
        with pytest.raises(ValueError, match=r"without positives.*where=targets\.reshape"):
            control()
    assert np.isnan(jax.jit(risk.crc)(losses, lambdas, 0.1).value)

    objects = targets.reshape(len(targets), -1).any(axis=1)
    chosen = float(risk.crc(losses, lambdas, 0.1, where=objects).value)
    missed = (targets & (1 - probs > chosen))[objects].sum(axis=1) / targets[objects].sum(axis=1)
    assert 0.09 < missed.mean() <= 0.1


def test_a_grid_that_stops_short_gives_infinity(rng):
    losses = rng.random((200, 1)) > np.linspace(0, 0.66, 4)[None]
    run = lambda x: (risk.crc(x, LAMBDAS, 0.1), risk.rcps(x, LAMBDAS, 0.1, delta=0.1))  # noqa: E731
    for results in every_way(run, losses):
        assert [(x.value, x.index, x.feasible) for x in results] == [(np.inf, 4, False)] * 2


def test_scores_that_tie_with_the_chosen_lambda_stay_covered(x64):
    lambdas = np.arange(11) / 10
    for score in lambdas:
        losses = np.tile(score > lambdas, (50, 1))
        for result in risk.crc(losses, lambdas, 0.1), risk.rcps(losses, lambdas, 0.1, delta=0.1):
            assert score <= float(result.value) < score + 1e-7


@pytest.mark.parametrize("sums", [[45, 31, 31, 15], [31, 31, 31, 31]])
def test_tied_settings_under_every_transform(sums):
    losses, p = np.arange(200)[:, None] < np.array(sums), hoeffding_bentkus(np.array(sums), 200, 0.2)
    for result in every_way(lambda x: risk.rcps(x, LAMBDAS, 0.2, delta=0.3), losses):
        assert (result.index, result.feasible) == ((p > 0.3).sum(), True)
    holm = np.cumprod(p[::-1] <= 0.3 / np.arange(4, 0, -1))[::-1]
    for accepted in every_way(lambda x: risk.ltt(x, 0.2, delta=0.3), losses):
        assert_array_equal(accepted, holm)


def test_no_examples_prove_nothing():
    def run(losses):
        chosen = risk.crc(losses, LAMBDAS, 0.9), risk.rcps(losses, LAMBDAS, 0.9, delta=0.5)
        rates = risk.false_negative_rate(losses, losses > 0, LAMBDAS)
        return chosen, risk.ltt(losses, 0.9, delta=0.5), risk.hoeffding_bentkus(losses, 0.9), rates

    for chosen, accepted, p, rates in every_way(run, LOSSES[:0]):
        assert [(x.value, x.feasible) for x in chosen] == [(np.inf, False)] * 2
        assert (accepted.tolist(), p.tolist(), rates.shape) == ([False] * 4, [1] * 4, (0, 4))
