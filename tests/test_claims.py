"""Claim scores against their definition, and the filter against its guarantee."""

from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_array_equal
from reference import AWKWARD, assert_rate, assert_rate_at_most, every_way

import jaxconf as jc
from jaxconf.risk import claim_scores, keep_claims

CONFIDENCE = np.float32([[0.9, 0.7, 0.7, 0.4, 0.2], [0.8, 0.6, 0.5, 0.3, 0.1], [0.9, 0.8, 0.7, 0.6, 0.5]])
WRONG = np.array([[0, 1, 0, 1, 1], [1, 0, 0, 0, 1], [0, 0, 0, 0, 0]], bool)
CRITERIA = [{}, {"max_wrong": 1}, {"min_precision": 0.6}]


def fails(kept, wrong, max_wrong=0, min_precision=None):
    total, errors = kept.sum(axis=-1), (kept & wrong).sum(axis=-1)
    if min_precision is None:
        return errors > max_wrong
    share = Fraction(str(min_precision))
    return (total - errors) * share.denominator < total * share.numerator


def definition(confidence, wrong, where, **criterion):
    rows = [(c[exists], w[exists]) for c, w, exists in zip(confidence, wrong, where, strict=True)]
    return [c[fails(c >= c[:, None], w, **criterion)].max(initial=-np.inf) for c, w in rows]


def answers(rng, shape):
    """Up to six claims with confidences rounded to 0.1, whose errors come together."""
    confidence = np.round(rng.random((*shape, 6)), 1).astype("f4")
    wrong = rng.random(confidence.shape) < rng.random((*shape, 1)) * (1 - confidence) ** 2
    return confidence, wrong, np.arange(6) < rng.integers(0, 7, (*shape, 1))


def test_worked_cases():
    expected = np.float32([[0.7, 0.8, -np.inf], [0.4, 0.1, -np.inf], [0.4, 0.8, -np.inf]])
    for criterion, scores in zip(CRITERIA, expected, strict=True):
        for result in every_way(partial(claim_scores, **criterion), CONFIDENCE, WRONG):
            assert_array_equal(result, scores)
    assert claim_scores(CONFIDENCE, WRONG, max_wrong=1, lowest=0.25).tolist() == [np.float32(0.4), 0.25, 0.25]
    assert keep_claims(CONFIDENCE, 0.7)[0].tolist() == [True, False, False, False, False]


@pytest.mark.parametrize(
    "num_claims", [10, *(pytest.param(n, marks=pytest.mark.thorough) for n in (0, 1, 33))]
)
@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.thorough)], indirect=True)
def test_scores_match_their_definition(rng, num_claims, x64):
    shape = 901, num_claims  # more than one block
    confidence = np.where(rng.random((901, 1)) < 0.5, rng.choice(AWKWARD, shape), rng.random(shape, "f4"))
    confidence = confidence.astype("f8" if x64 else "f4")
    wrong, where = rng.random(shape) < rng.random((901, 1)), rng.random(shape) < 0.9
    padded = np.where(where, confidence, np.nan), np.where(where, wrong, -100)
    criteria = [{"max_wrong": k} for k in (0, 4, 5, 10)] + [
        {"min_precision": p} for p in (0, 0.3, 0.7, 0.9, 1.0)
    ]
    for criterion in criteria:
        expected = definition(confidence, wrong, where, **criterion)
        assert_array_equal(claim_scores(*padded, where=where, **criterion), expected)


@pytest.mark.thorough
@pytest.mark.parametrize("criterion", CRITERIA, ids=str)
def test_the_filter_fails_at_most_alpha_of_the_time_and_keeps_all_that_it_can(rng, criterion):
    confidence, wrong, where = answers(rng, (6000, 20))

    @jax.jit
    @jax.vmap
    def trial(confidence, wrong, where):
        scores = claim_scores(confidence[:19], wrong[:19], where=where[:19], **criterion)
        return keep_claims(confidence[19:], jc.quantile_threshold(scores, 0.1), where=where[19:])[0]

    kept = np.asarray(trial(confidence, wrong, where))
    assert_rate_at_most(fails(kept, wrong[:, 19], **criterion), 0.1)
    assert kept.sum() / where[:, 19].sum() > 0.45
    for i in range(100):
        q = reference.threshold(
            definition(confidence[i, :19], wrong[i, :19], where[i, :19], **criterion), 0.1
        )
        assert_array_equal(kept[i], (confidence[i, 19] > q) & where[i, 19])


@pytest.mark.thorough
def test_without_ties_the_failure_rate_is_exact(rng):
    confidence, wrong = rng.random((6000, 20, 3), "f4"), rng.random((6000, 20, 3)) < [1, 0.3, 0.3]
    scores = jax.vmap(claim_scores)(confidence[:, :19], wrong[:, :19])
    q = jax.vmap(lambda scores: jc.quantile_threshold(scores, 0.1))(scores)
    assert_rate(fails(np.asarray(keep_claims(confidence[:, 19], q)), wrong[:, 19]), 0.1)


@pytest.mark.thorough
def test_conditional_thresholds_keep_the_promise_in_each_group(rng):
    confidence, wrong, where = answers(rng, (60,))
    groups = np.arange(60) % 2
    scores, features = claim_scores(confidence, wrong, where=where, lowest=-1.0), np.eye(2)[groups]

    def left_out(i):
        others = jnp.arange(60) != i
        test = jnp.asarray(features)[i]
        return jc.conditional_threshold(scores, 0.2, features=features, test_features=test, where=others)

    kept = keep_claims(confidence, jax.vmap(left_out)(jnp.arange(60)), where=where)
    failures = np.bincount(groups, fails(np.asarray(kept), wrong))
    assert 0 < failures.max() <= 0.2 * 30


def test_thresholds_for_each_answer_and_for_several_alphas():
    q = np.float32([0.7, np.nan, -np.inf])
    assert_array_equal(keep_claims(CONFIDENCE, q), q[:, None] < CONFIDENCE)
    assert_array_equal(keep_claims(CONFIDENCE, q[:, None, None]), q[:, None, None] < CONFIDENCE[None])
    assert keep_claims([[np.nan, np.inf, 1]], 0, where=[[True, True, False]]).tolist() == [
        [False, True, False]
    ]
    assert not keep_claims([[np.inf]], jc.quantile_threshold(claim_scores(CONFIDENCE[:0], WRONG[:0]), 0.5))


def test_the_gradient_is_one_at_the_deciding_claim():
    gradient = jax.grad(lambda x: claim_scores(x, WRONG, max_wrong=1, lowest=0.0).sum())(CONFIDENCE)
    assert np.argwhere(gradient).tolist() == [[0, 3], [1, 4]]
    assert gradient.sum() == 2


@pytest.mark.thorough
@pytest.mark.parametrize("criterion", [{"max_wrong": 9}, {"min_precision": 0.6}], ids=str)
def test_memory_is_linear_in_the_number_of_claims(criterion):
    confidence, wrong = np.zeros((2, 20_000), "f4"), np.zeros((2, 20_000), bool)
    program = jax.jit(partial(claim_scores, **criterion)).lower(confidence, wrong).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20 * confidence.nbytes


def test_traced_bad_input_is_nan():
    run = jax.jit(lambda c, w, p: claim_scores(c, w, min_precision=p))
    confidence, marks = CONFIDENCE.copy(), WRONG.astype("f4")
    assert np.isnan(run(confidence, marks, 60.0)).all()
    confidence[0, 0], marks[1, 1] = np.nan, 0.5
    assert np.isnan(run(confidence, marks, 0.6)).tolist() == [True, True, False]
    assert np.isnan(jax.jit(claim_scores)(confidence, marks)).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: claim_scores(CONFIDENCE, 2 * WRONG), "boolean or 0/1.*Mark each wrong claim"),
        (lambda: claim_scores(CONFIDENCE, WRONG[:2]), "lengths must match"),
        (lambda: claim_scores(CONFIDENCE[0], WRONG[0]), r"confidence\[None\] for one answer"),
        (lambda: claim_scores([[0.5, 0.2], [0.1]], [[0, 1], [0]]), "different lengths"),
        (lambda: claim_scores([[np.nan]], [[0]]), "confidence contains NaN.*where="),
        (lambda: claim_scores(pd.DataFrame(CONFIDENCE), pd.DataFrame(WRONG)[::-1]), "different orders"),
        (lambda: claim_scores(CONFIDENCE, WRONG, where=WRONG[:, 0]), "their mask to the threshold"),
        (lambda: claim_scores(CONFIDENCE, WRONG, max_wrong=1, min_precision=0.5), "not both"),
        (lambda: claim_scores(CONFIDENCE, WRONG, max_wrong=-1), "max_wrong must lie in 0"),
        (lambda: claim_scores(CONFIDENCE, WRONG, min_precision=80), "0.8 asks for 80%"),
        (lambda: keep_claims(CONFIDENCE, np.zeros(5, "f4")), r"q\[groups\] for thresholds by group"),
        (lambda: keep_claims(CONFIDENCE, np.float16(0.7)), "in one dtype"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_recipe_for_the_number_of_samples(rng):
    acceptable = rng.random((4000, 20, 8)) < 0.5  # experiments, examples and samples
    first = np.where(acceptable.any(axis=-1), acceptable.argmax(axis=-1) + 1.0, np.inf)
    needed = np.asarray(jax.vmap(lambda scores: jc.quantile_threshold(scores, 0.2))(first[:, :19]))
    drawn = np.arange(1, 9) <= needed[:, None]
    assert_rate_at_most(~(acceptable[:, 19] & drawn).any(axis=-1), 0.2)
    assert np.median(needed) == 3
