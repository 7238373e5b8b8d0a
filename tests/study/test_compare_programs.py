"""What `compare` compiles and keeps: shared programs, the user's code as it is now, memory and meshes."""

import dataclasses
import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import classifier, compilations

import jaxconf as jc
from jaxconf import Method, regression, rules
from jaxconf.regression import Joint, Residual

N = 203
Y = np.arange(8) % 2
PROBS, LABELS = classifier(np.random.default_rng(0), 60, 3)
SPLITS = {"num_calibration": 40, "num_splits": 4}


def test_new_sizes_splits_and_methods_of_one_shape_compile_nothing(rng, key, capsys):
    def run(sizes, splits, alpha, rule, **options):
        p, y = classifier(np.random.default_rng(0), N, 4)
        raps = partial(jc.scores.raps, penalty=np.array(rng.random(), "f4"), k_reg=9)
        methods = {f"fixed {rule}": Method(p, rule=rule), "raps": Method(p, score=raps, randomized=True)}
        result = jc.compare(
            key, methods, y, alpha, num_calibration=sizes, num_splits=splits, groups=y, **options
        )
        options = {"class_conditional": bool(rule), "per_class": True}
        jc.coverage_study(key, 1 - p, y, alpha, num_calibration=sizes[0], num_splits=splits, **options)
        return np.asarray(result.size["raps"])

    first = run([30], 7, [0.1, 0.2], None)
    with compilations() as compiled:
        second = run([99, 30], 1001, [0.2, 0.3], rules.ByClass(), progress=True)
    assert not compiled
    assert_array_equal(second[0, 1, :7], first[1, 0])
    assert "1001/1001" in capsys.readouterr().err


def test_functions_see_the_data_that_they_close_over_now(key):
    def mine(key, calibrates, alpha):
        return jnp.asarray(now["sets"])

    def metric(sets, labels):
        return jnp.full(8, now["value"])

    def run():
        result = jc.compare(key, {"x": mine}, Y, 0.1, num_calibration=4, num_splits=1, metrics={"y": metric})
        return np.asarray(result.size["x"]), np.asarray(result.metrics["y"]["x"])

    now = {"sets": np.ones((8, 2), bool), "value": 3.0}
    assert run() == (2, 3)
    now["sets"] = np.zeros((8, 2), bool)
    assert run() == (0, 3)
    now["value"] = 4.0
    assert run() == (0, 4)


SETTINGS = {}


@dataclasses.dataclass(eq=False)
class Stretched:
    """A rule, and also a regression score, that reads an attribute and a global."""

    factor: float = 1.0

    def fit(self, examples, alpha):
        return jc.quantile_threshold(examples.scores, alpha, where=examples.where)

    def thresholds(self, state, features):
        return state[..., None, None] * self.factor * SETTINGS["factor"]

    def score(self, pred, y):
        return regression.absolute_score(pred, y)

    def interval(self, pred, q):
        return regression.absolute_interval(pred, q * self.factor * SETTINGS["factor"])


@pytest.mark.parametrize("role", ["rule", "score", "base", "jit"])
def test_compare_runs_the_users_code_as_it_is_now(key, role):
    mine, y = Stretched(), PROBS[:, :1] if role == "base" else PROBS[:, 0]

    def function(key, calibrates, alpha):
        half = np.full(60, mine.factor * SETTINGS["factor"], "f4")
        return jax.jit(lambda: (0 * jnp.asarray(half), jnp.asarray(half)))()

    options = {
        "rule": {"score": Residual(), "rule": mine},
        "score": {"score": mine},
        "base": {"score": Joint(mine)},
    }
    method = function if role == "jit" else jc.Method(0 * y, **options[role])

    def size(alpha=0.1):
        return np.asarray(jc.compare(key, {"x": method}, y, alpha, **SPLITS).size["x"])

    SETTINGS["factor"] = 1.0
    first = size()
    mine.factor = 0.5
    assert_array_equal(size(), first / 2)
    SETTINGS["factor"] = 0.5
    assert_array_equal(size(), first / 4)


@pytest.mark.thorough
def test_a_mesh_changes_nothing(rng, key):
    p, y = classifier(rng, 5000, 2)
    methods = {"lac": Method(p), "aps": Method(p, score=jc.scores.aps, randomized=True)}
    methods["again"] = Method(p, score=jc.scores.aps, randomized=True)  # on one device it shares the scores
    run = partial(jc.compare, key, methods, y, 0.1, num_calibration=99, num_splits=300)
    jax.tree.map(assert_array_equal, run(mesh=jax.make_mesh((2,), ("x",), devices=jax.devices()[:2])), run())


@pytest.mark.thorough
def test_memory_does_not_grow_with_splits_or_alphas(key):
    def scratch(splits, alphas):
        def run(p):
            methods = {"lac": Method(p), "aps": Method(p, score=jc.scores.aps, randomized=True)}
            alpha, y = np.arange(1, alphas + 1) / 100, np.zeros(len(p), int)
            return jc.compare(key, methods, y, alpha, num_calibration=99, num_splits=splits)

        compiled = jax.jit(run).lower(jax.ShapeDtypeStruct((20_000, 2), "f4")).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(20_000, 20) < 64 * 2**20  # one mask of all the splits would take 400 MB


def with_own_code(role, data):
    """Arguments of `compare` in which one function or object of the user's holds on to `data`."""

    class Rule:
        def fit(self, examples, alpha):
            return jc.quantile_threshold(examples.scores + data[:60], alpha, where=examples.where)

        def thresholds(self, state, features):
            return state[..., None, None]

    class Score:
        def score(self, pred, y):
            return abs(y - pred) + data[:60]

        def interval(self, pred, q):
            return pred - q, pred + q

    @dataclasses.dataclass
    class Unhashable:
        def __call__(self, key, calibrates, alpha):
            return jnp.asarray(PROBS) > data[:60, None]

    def random_score(probs, key):
        return jc.scores.aps(probs, key=key) + data[:60, None]

    def metric(sets, labels):
        return sets.sum(axis=1) + data[:60]

    methods = {
        "rule": Method(PROBS, rule=Rule()),
        "region score": Method(PROBS[:, 0], score=Score()),
        "fixed score": Method(PROBS, score=lambda probs: data[:60, None] - probs),
        "random score": Method(PROBS, score=random_score, randomized=True),
        "method": Unhashable(),
        "metric": Method(PROBS),
        "outputs": Method(data[:180].reshape(60, 3), score=jc.scores.nll),
    }
    return {"methods": {"x": methods[role]}, "metrics": {"mine": metric} if role == "metric" else None}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "role", ["rule", "region score", "fixed score", "random score", "method", "metric", "outputs"]
)
def test_nothing_keeps_the_users_data_alive(key, role):
    data = np.ones(1000, "f4")
    is_alive = weakref.ref(data)
    result = jc.compare(key, labels=LABELS, alpha=0.1, **with_own_code(role, data), **SPLITS)
    assert result.coverage["x"].shape == (4,)
    del data
    gc.collect()
    assert is_alive() is None
