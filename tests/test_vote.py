"""Votes against counts made in NumPy, and against their guarantee."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import assert_rate, assert_rate_at_most, every_way

import jaxconf as jc
from jaxconf.regression import Interval, IntervalUnion

GRID = np.arange(-2, 14)[:, None] / 2  # the ends below, and the points between them


def inside(lower, upper):
    return (np.asarray(lower) <= GRID[..., None]) & (GRID[..., None] <= np.asarray(upper))


def test_worked_case():
    voters = [Interval(np.array([a]), np.array([b])) for a, b in [(0, 2), (1, 5), (4, 6)]]
    for union in every_way(jc.vote, voters):
        assert (union.lower.tolist(), union.upper.tolist()) == ([[1, 4]], [[2, 5]])


@pytest.mark.parametrize(("num_voters", "x64"), [(1, False), (4, False), (5, True)], indirect=["x64"])
def test_sets_and_intervals_get_the_votes_that_were_counted(rng, key, num_voters, x64):
    lower, upper = rng.choice([-np.inf, *range(6), np.inf], (2, 300, num_voters))  # some are empty
    holds = inside(lower, upper)
    sets = list(holds.T)
    intervals = [Interval(*ends) for ends in zip(lower.T, upper.T, strict=True)]
    majority = 2 * holds.sum(axis=-1) > num_voters

    assert_array_equal(jc.vote(sets).T, majority)
    union = jc.vote(intervals)
    assert_array_equal(inside(union.lower, union.upper).any(axis=-1), majority)
    assert not union.contains(np.full(300, np.inf))[(upper < np.inf).all(axis=1)].any()

    drawn, union = np.asarray(jc.vote(sets, key=key)).T, jc.vote(intervals, key=key)
    assert_array_equal(inside(union.lower, union.upper).any(axis=-1), drawn)
    assert (holds.all(axis=-1) <= drawn).all()
    assert (drawn <= majority).all()


@pytest.mark.parametrize("num_voters", [4, 5])
def test_one_uniform_draw_for_each_example(key, num_voters):
    votes = np.broadcast_to(np.arange(num_voters + 1), (2, 5000, num_voters + 1))  # label k has k votes
    first, second = np.asarray(jc.vote([votes > i for i in range(num_voters)], key=key))
    assert_array_equal(first, second)  # alphas share it
    assert (first[:, :-1] <= first[:, 1:]).all()
    for k in range(num_voters + 1):
        assert_rate(first[:, k], max(2 * k / num_voters - 1, 0))


def test_the_bound_of_twice_alpha_is_reached_and_not_passed(rng, key):
    """Three voters each miss 10% of the time: always two at once, or always one alone."""
    u = rng.random((20_000, 1))
    in_pairs = [(u >= 0.15) | (u // 0.05 == i) for i in range(3)]
    alone = [u // 0.1 != i for i in range(3)]
    assert_rate(~jc.vote(in_pairs), 0.15)
    assert_rate(~jc.vote(alone, key=key), 0.2)


@pytest.mark.thorough
def test_a_vote_of_calibrated_models_with_tied_scores(rng, key):
    y = rng.integers(0, 5, (4000, 20, 1)).astype("f4")
    pred = y + np.round(rng.normal(size=(4000, 20, 5)) + rng.normal(size=y.shape))
    q = np.sort(abs(y - pred)[:, :19], axis=1)[:, 17]  # each voter's threshold at alpha 0.1
    voters = [Interval(*ends) for ends in zip((pred[:, 19] - q).T, (pred[:, 19] + q).T, strict=True)]
    unions = jc.vote(voters), jc.vote(voters, key=key)
    for union in unions:
        covered = (np.asarray(union.lower) <= y[:, 19]) & (y[:, 19] <= np.asarray(union.upper))
        assert_rate_at_most(~covered.any(axis=1), 0.2)
    assert unions[1].size().mean() < unions[0].size().mean() < 1.05 * 2 * q.mean()


def test_float64_ends_stay_inside_and_a_traced_nan_gives_the_whole_line():
    points = np.array([0.1, 0.7])
    assert jc.vote([(points, points)] * 3).contains(points).all()
    union = jax.jit(jc.vote)([Interval(np.array([0, np.nan]), np.ones(2))] * 3)
    assert union.size().tolist() == [1, np.inf]


SETS, ENDS = np.ones((3, 2), bool), Interval(np.zeros(3), np.ones(3))


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ([], "is empty"),
        (SETS, r"list\(stacked\)"),
        (ENDS, "a list of sets or of Intervals, got Interval"),
        ({"a": SETS}, r"list\(named.values\(\)\)"),
        ([SETS, ENDS], "both sets and intervals"),
        ([SETS, SETS[:1]], r"predictions\[1\] has shape \(1, 2\)"),
        ([ENDS, (np.zeros(1), np.ones(1))], "the same examples"),
        ([SETS / 2], "must be boolean"),
        ([IntervalUnion(*ENDS)], "grid of targets"),
        ([(np.zeros(3), np.full(3, np.nan))], "upper contains NaN"),
        ([(0.0 * SETS, 1.0 * SETS)], "jax.vmap over the alphas or the outputs"),
    ],
)
def test_refusals(key, predictions, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.vote(predictions, key=key)
