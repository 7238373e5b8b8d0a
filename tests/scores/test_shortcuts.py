"""On long rows, true-label scores and sets come without the matrix of scores, and equal what it gives."""

from fractions import Fraction
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_rate, classifier

import jaxconf as jc
from jaxconf import rules, scores
from jaxconf._calibration.partition import partition
from jaxconf._calibration.scorer import InputSignature, Labelled, SetForm, Truth
from jaxconf._calibration.sets import SetScorer
from jaxconf._kernels import row_sort
from jaxconf._kernels.fixed_point import Grid

OPTIONS = {"aps": {}, "raps": {"penalty": 0.003, "k_reg": 2.5}, "saps": {"weight": 0.01}, "topk": {}}


def awkward_probabilities(rng, size, dtype="f4"):
    """Ordinary rows, then tied, flat, saturated, negative and unnormalised ones, then three bad ones."""
    mild, sharp, extreme = (classifier(rng, 1, size, s)[0][0].astype(float) for s in (1, 4, 30))
    rows = [
        mild,
        sharp,
        extreme,
        rng.dirichlet(np.ones(size)),
        0.9 * extreme + 0.1 / size,
        (1 + 1e-5 * rng.random(size)) / size,
        np.full(size, 1 / size),
        rng.multinomial(30, mild) / 30,
        np.eye(1, size, 7)[0],
        np.zeros(size),
        rng.choice([-0.0, 0.0, 1e-42, -1e-42, 1e-30, 1 / size], size),
        sharp - 0.1 / size,
        -0.009 * rng.random(size),
        rng.random(size),
        np.full(size, 1.0078125),
        1e-9 * mild,
        *(np.where(np.arange(size) == 5, bad, mild) for bad in (np.nan, 3, -np.inf)),
    ]
    return jnp.asarray(np.array(rows), dtype)


def awkward_thresholds(rng, matrix):
    """For each row: scores from all over its ranking, the floats next to them, and the extremes."""
    size = matrix.shape[1]
    places = [0, 1, 2, 9, 30, *rng.integers(0, size, 5), size - 2, size - 1]
    own = np.sort(np.nan_to_num(matrix), axis=1)[:, places].T
    extremes = np.broadcast_to([[-np.inf], [np.inf], [np.nan], [0], [0.9], [1]], (6, len(matrix)))
    near = [np.nextafter(own, own.dtype.type(end)) for end in (-np.inf, np.inf)]
    return np.concatenate([own, *near, extremes], dtype=matrix.dtype)[..., None]


def above(matrix, q):
    """As XLA compares, which reads a denormal number as zero."""
    return np.asarray(jnp.greater(matrix[None], q))


def thorough(*case):
    return pytest.param(*case, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "size", "dtype", "keyed", "method"),
    [
        ("aps", 385, "float32", False, "labels"),
        ("raps", 1024, "bfloat16", True, "nonempty"),
        thorough("saps", 385, "float32", True, "labels"),
        thorough("topk", 385, "float16", True, "sets"),
        thorough("raps", 1023, "float64", True, "sets"),
        thorough("aps", 50_257, "float32", True, "sets"),
    ],
)
def test_shortcuts_equal_the_matrix(rng, key, name, size, dtype, keyed, method):
    with jax.enable_x64(dtype == "float64"):
        score, options = getattr(scores, name), OPTIONS[name] | ({"key": key} if keyed else {})
        probs = awkward_probabilities(rng, size, dtype)
        matrix = np.asarray(jax.jit(partial(score, **options))(probs))
        is_bad = [True, name != "topk", name != "topk"]  # topk takes any numbers
        assert_array_equal(np.isnan(matrix[-3:]).all(axis=1), is_bad)
        order = np.argsort(-np.asarray(probs, float), axis=1, kind="stable")
        assert (np.diff(np.take_along_axis(matrix, order, 1)[:-3]) >= 0).all()

        @jax.jit
        def shortcuts(probs, labels, q):
            bound = {name: x for name, x in options.items() if name != "key"}
            scorer, key = SetScorer(partition(partial(score, **bound))), options.get("key")
            form = {"max_size": 25} if method == "labels" else {"nonempty": method == "nonempty"}
            with mock.patch.object(jax.random, "fold_in", lambda key, stage: key):  # the matrix's own U
                sets = scorer.predict(probs, q, key, InputSignature("", size), SetForm(**form))
                own = jax.lax.map(
                    lambda y: scorer.true_scores(Labelled(probs, Truth(y, None), None), key), labels
                )
            return own.scores, sets

        labels = np.concatenate([order[:, [0, 1, 40, -1]].T, rng.integers(0, size, (40, len(probs)))])
        q = awkward_thresholds(rng, matrix)
        true_scores, result = shortcuts(probs, labels.astype("i4"), q)
        assert_array_equal(true_scores, np.take_along_axis(matrix, labels.T, 1).T, strict=True)
        sets = ~above(matrix, q)
        if method == "labels":
            best = np.argsort(matrix, axis=1, kind="stable")[None, :, :25]
            assert_array_equal(result.size, sets.sum(axis=-1))
            assert_array_equal(result.labels, np.where(np.take_along_axis(sets, best, -1), best, -1))
        else:
            added = (np.arange(size) == matrix.argmin(axis=1)[:, None]) & ~sets.any(axis=-1, keepdims=True)
            assert_array_equal(result, sets | (added & (method == "nonempty")))


def tokens(rng, size=400):
    """Sequences of heavily tied probabilities, with their labels and a mask."""
    probs, labels = classifier(rng, 1400, size, 3)  # more than one block
    probs = np.round(probs * 512) / 512
    return probs.reshape(2, 700, size), labels.reshape(2, 700), rng.random((2, 700)) < 0.8


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        thorough("aps", rules.ByGroup(2)),
        ("nll", rules.ByGroup(2)),
        ("lac", rules.ByClass()),
        ("aps", rules.ByClass()),
        thorough("margin", None),
    ],
)
def test_calibration_gives_what_it_gives_for_the_matrix(rng, name, rule):
    (probs, labels, where), score, alpha = tokens(rng), getattr(scores, name), [0.3, 0.6]
    outputs = 40 * probs if name == "nll" else probs
    matrix, features = score(outputs), labels % 2 if isinstance(rule, rules.ByGroup) else None
    hidden, shared = np.where(where[..., None], outputs, np.nan), {"features": features, "where": where}
    direct = jc.calibrate(hidden, labels, alpha, score=score, rule=rule, **shared)
    expected = jc.calibrate(matrix, labels, alpha, score=None, rule=rule, **shared)
    assert_array_equal(direct.threshold, expected.threshold)
    streamed = jc.Calibrator(1400, score=score, rule=rule).update(hidden, labels, **shared)
    assert_array_equal(streamed.calibrate(alpha).threshold, expected.threshold)
    method = partial(jc.Calibration.predict, nonempty=True)
    if name == "lac":
        method = partial(jc.Calibration.predict_labels, max_size=3)
    results = method(direct, outputs, features=features), method(expected, matrix, features=features)
    jax.tree.map(partial(assert_array_equal, strict=True), *results)

    outputs[1, 699, 7] = np.inf
    with pytest.raises(ValueError, match="finite largest entry" if name == "nll" else "look like logits"):
        method(direct, outputs, features=features)
    with pytest.raises(ValueError, match="mask them out with where="):
        jc.calibrate(hidden, labels, alpha, score=score, rule=rule, features=features, where=~where)


@pytest.mark.parametrize("score", [partial(scores.saps, weight=0.1), scores.aps, scores.nll])
def test_masked_rows_leave_the_gradient_alone(rng, score):
    (probs, labels), where = classifier(rng, 3, 385), np.array([True, True, False])

    def threshold(p):
        return jc.calibrate(p, labels, 0.5, score=score, where=where).threshold

    gradient = jax.jit(jax.grad(threshold))(np.where(where[:, None], probs, np.nan))
    row = np.abs(gradient).sum(axis=1).argmax()
    p, y = probs[row].astype(float), labels[row]
    slopes = {scores.aps: p >= p[y], scores.nll: np.exp(p) / np.exp(p).sum() - (np.arange(385) == y)}
    assert_allclose(gradient, np.eye(3)[row][:, None] * slopes.get(score, p == p.max()), atol=1e-6)


@pytest.mark.parametrize("score", [scores.aps, scores.nll, scores.lac])
def test_a_language_model_needs_no_matrix_of_scores_and_no_sort(score):
    def job(outputs, labels):
        return jc.calibrate(outputs, labels, 0.1, score=score, where=labels >= 0).predict(outputs)

    outputs = jax.ShapeDtypeStruct((4, 100, 250_000), jnp.float16)
    lowered = jax.jit(job).lower(outputs, jax.ShapeDtypeStruct((4, 100), "i4"))
    assert "stablehlo.sort" not in lowered.as_text()
    compiled = lowered.compile({"xla_backend_optimization_level": 0})
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * outputs.size  # the matrix takes 4


@pytest.mark.thorough
def test_randomized_sets_cover_as_promised_and_are_no_larger(rng, key):
    """With 9 calibration examples each, every experiment covers with probability 0.8 exactly."""
    probs, labels = classifier(rng, 20_000, 400, 3)
    probs, labels = probs.reshape(-1, 10, 400), labels.reshape(-1, 10)

    def experiment(key, p, y):
        calibration = jc.calibrate(p[:9], y[:9], 0.2, score=scores.aps, key=key)
        return calibration.threshold, calibration.predict(p[9], key=key)

    q, sets = map(np.asarray, jax.jit(jax.vmap(experiment))(jax.random.split(key, 2000), probs, labels))
    assert_rate(sets[np.arange(2000), labels[:, 9]], 0.8)
    surely_in = (np.cumsum(-np.sort(-probs[:, 9].astype(float)), axis=1) <= q[:, None]).sum(axis=1)
    assert set(sets.sum(axis=1) - surely_in) == {0, 1}


@pytest.mark.parametrize("size", [385, 8191, 8192, 250_000, 2**18])
def test_mass_is_within_two_eps_of_the_exact_sum(rng, x64, size):
    dtype = np.dtype("f8" if x64 else "f4")
    grid = Grid.for_rows(np.zeros(size, dtype))
    # Equal terms all round the same way, and the last two fill the digits to the brim.
    terms = np.array([*(rng.random(8) / size), 1e-12, 0.3, 1.01, 2.0 ** -(grid.widths[0] + 1)], dtype)
    sums = jax.jit(lambda x: grid.value(tuple(size * digit for digit in grid.digits(x))))(terms)
    for term, total in zip(terms.tolist(), sums.tolist(), strict=True):
        assert abs(Fraction(total) - size * Fraction(term)) <= 2 * np.finfo(dtype).eps * max(total, 1)


@pytest.mark.parametrize(
    ("size", "dtype"), [(1000, "i4"), (1025, "i8"), (12_000, "i4"), (12_001, "i8"), (2**16 + 1, "i4")]
)
def test_argsort_is_stable_however_close_or_extreme_the_keys(rng, size, dtype):
    info = np.iinfo(dtype)
    keys = [rng.integers(-span, span, size) for span in (1, size // 4, 40 * size, info.max)]
    keys = np.array([*keys, np.arange(size)[::-1], rng.choice([info.min, info.max], size)], dtype)
    keys = keys.reshape(2, 3, size)
    order = np.argsort(keys, kind="stable")
    with jax.enable_x64(dtype == "i8"):
        assert_array_equal(jax.jit(jax.vmap(row_sort.argsort))(keys), [order, np.argsort(order)])
