"""`cross_fit` against scikit-learn's folds."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, LeaveOneGroupOut, cross_val_predict

import jaxconf as jc

MODEL = Ridge(fit_intercept=False)


def ridge(x, y, new_x):
    return new_x @ jnp.linalg.solve(x.T @ x + jnp.eye(x.shape[1]), x.T @ y)


def estimator(x, y, new_x):
    return MODEL.fit(x, y).predict(new_x)


@pytest.mark.parametrize(("fit", "num_folds"), [(ridge, 3), (estimator, 2), (estimator, 4), (estimator, 11)])
def test_it_equals_scikit_learn(rng, fit, num_folds):
    x, y, test_x = rng.normal(size=(11, 2)), rng.normal(size=11), rng.normal(size=(4, 2))
    frames = pd.DataFrame(x, columns=["a", "b"]), pd.Series(y), pl.DataFrame(test_x, schema=["a", "b"])
    held_out, test_preds, folds = jc.cross_fit(fit, *frames, num_folds=num_folds, jit=fit is ridge)
    tolerance = 1e-5 if fit is ridge else 1e-12
    assert_allclose(held_out, cross_val_predict(MODEL, x, y, cv=KFold(num_folds)), atol=tolerance)
    assert test_preds.shape == (num_folds, 4)
    for fold, (train, test) in enumerate(KFold(num_folds).split(x)):
        assert_array_equal(np.flatnonzero(np.asarray(folds) == fold), test)
        assert_allclose(test_preds[fold], estimator(x[train], y[train], test_x), atol=tolerance)


@pytest.mark.parametrize("fit", [ridge, estimator])
def test_folds_of_the_callers_own(rng, fit):
    x, y, test_x = rng.normal(size=(11, 2)), rng.normal(size=11), rng.normal(size=(4, 2))
    patient = pd.Series(list("cabdcbcdcab"))
    held_out, test_preds, folds = jc.cross_fit(fit, x, y, test_x, folds=patient, jit=fit is ridge)
    assert_allclose(
        held_out, cross_val_predict(MODEL, x, y, groups=patient, cv=LeaveOneGroupOut()), atol=1e-5
    )
    assert_array_equal(folds, ["abcd".index(name) for name in patient])
    for fold, (train, _) in enumerate(LeaveOneGroupOut().split(x, groups=patient)):
        assert_allclose(test_preds[fold], estimator(x[train], y[train], test_x), atol=1e-5)
    if fit is ridge:
        numbers = 1000 + 7 * np.asarray(folds)
        batch = jax.jit(jax.vmap(lambda y: jc.cross_fit(fit, x, y, test_x, folds=numbers)[0]))(
            np.stack([y, -y])
        )
        assert_allclose(batch, [held_out, -held_out], atol=1e-5)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_data_frames_reach_the_fit_with_their_categories(convert):
    x = convert(pd.DataFrame({"age": [1, 2, 3, 4], "city": pd.Categorical(list("bcbc"))}))
    test_x = convert(pd.DataFrame({"age": [5.5], "city": pd.Categorical(["a"])}))
    calls = []

    def fit(train, y, new_x):
        assert type(train) is type(new_x) is type(x)
        train, new_x = (part if convert is pd.DataFrame else part.to_pandas() for part in (train, new_x))
        assert train.city.dtype.name == new_x.city.dtype.name == "category"
        if convert is pd.DataFrame:
            assert list(train.city.cat.categories) == list(new_x.city.cat.categories) == ["b", "c", "a"]
        calls.append(("".join(train.city), y.tolist(), "".join(new_x.city)))
        return new_x.age

    held_out, test_preds, _ = jc.cross_fit(fit, x, [5, 6, 7, 8], test_x, folds=[1, 0, 0, 1], jit=False)
    assert calls == [("bc", [5, 8], "cba"), ("cb", [6, 7], "bca")]
    assert (held_out.tolist(), test_preds.tolist()) == ([1, 2, 3, 4], [[5.5], [5.5]])


@pytest.mark.parametrize("labels", [list("abababcc" + "ab" * 2), [0] * 4 + [1] * 4 + [2] * 4])
def test_a_class_absent_from_one_fit_is_named(rng, labels):
    """With sorted labels every model lacks another class, and so the shapes alone would agree."""
    x = rng.normal(size=(12, 2))

    def classifier(x, y, new_x):
        return LogisticRegression().fit(x, y).predict_proba(new_x)

    def with_every_column(x, y, new_x):
        probs = pd.DataFrame(classifier(x, y, new_x), columns=np.unique(y))
        return probs.reindex(columns=np.unique(labels), fill_value=0)

    with pytest.raises(ValueError, match=r"Every row of class ('c' is in fold 1|0 is in fold 0)"):
        jc.cross_fit(classifier, x, labels, x, num_folds=3, jit=False)
    assert jc.cross_fit(with_every_column, x, labels, x, num_folds=3, jit=False)[0].shape == (12, 3)


def test_each_fold_is_one_call_on_its_own_rows():
    calls = []

    def fit(x, y, new_x):
        calls.append(("".join(x), "".join(y), "".join(new_x)))
        return [len(calls)] * len(new_x)

    result = jc.cross_fit(fit, list("abcde"), list("ABCDE"), ["z"], num_folds=2, jit=False)
    assert calls == [("de", "DE", "abcz"), ("abc", "ABC", "dez")]
    assert [x.tolist() for x in result] == [[1, 1, 1, 2, 2], [[1], [2]], [0, 0, 0, 1, 1]]


@pytest.mark.parametrize("jit", [True, False])
def test_predictions_may_be_a_pytree_and_integers_do_not_wrap(jit):
    now = {"shift": 1}

    def fit(x, y, new_x):
        return {"x": new_x + now["shift"], "total": y.sum() + 0 * new_x[:, 0]}

    x, y = np.arange(8).reshape(4, 2), 2**32 * np.arange(4)
    for now["shift"] in (1, 2):
        held_out, test_preds, _ = jc.cross_fit(fit, x, y, np.zeros((0, 2)), num_folds=4, jit=jit)
        assert_array_equal(held_out["x"], x + now["shift"])
        assert_array_equal(held_out["total"], y.sum() - y)
        assert test_preds["x"].shape == (4, 0, 2)


X, Y = np.ones((4, 2)), np.ones(4)
FRAME = pd.DataFrame(X, columns=["a", "b"])
MASKED = np.ma.masked_array(X, np.eye(4, 2))
REFUSALS = [
    ((estimator, MASKED, Y, X), {"jit": False}, "x is or holds a masked array"),
    ((estimator, X, Y, list(MASKED)), {"jit": False}, "test_x is or holds a masked array"),
    ((ridge, X, MASKED[:, 0], X), {}, "y is or holds a masked array"),
    ((lambda x, y, new_x: np.ma.array(new_x), X, Y, X), {"jit": False}, "returned is or holds a masked"),
    ((lambda x, y, new_x: np.ones((len(new_x), len(x))), X[:3], Y[:3], X), {"jit": False}, "class is absent"),
    ((ridge, X, Y, X), {"folds": [0, 0, 1, 1]}, "either num_folds"),
    ((ridge, X, Y, X), {"num_folds": None}, "or folds"),
    ((ridge, X, Y, X), {"num_folds": None, "folds": Y}, "two different values"),
    ((ridge, X, Y, X), {"num_folds": None, "folds": [0, 1]}, "folds must have shape"),
    ((ridge, X, Y, X), {"num_folds": None, "folds": ["a", "b", None, "a"]}, "folds contains missing"),
    ((ridge, FRAME, FRAME.a[::-1], X), {}, "same index in different orders"),
    ((MODEL, X, Y, X), {}, r"model.fit\(x, y\)"),
    ((estimator, X, Y, X), {}, "jit=False"),
    ((ridge, X, Y[:3], X), {}, r"\(4, 2\), \(3,\)"),
    ((ridge, X, Y, X[0]), {}, r"and \(2,\)"),
    ((ridge, X, Y, X), {"num_folds": 1}, r"2\.\.4, got 1"),
    ((ridge, X, Y, X), {"num_folds": 5}, r"2\.\.4, got 5"),
    ((ridge, FRAME, Y, FRAME[["b", "a"]]), {}, r"test_x\[\['a', 'b'\]\]"),
    ((estimator, sparse.csr_array(X), Y, X), {"jit": False}, "toarray"),
    ((lambda x, y, new_x: y, X, Y, X), {}, r"6 rows of new_x, got shape \(2,\)"),
    ((lambda x, y, new_x: None, X, Y, X), {"jit": False}, "got None"),
]


@pytest.mark.parametrize(("arguments", "options", "message"), REFUSALS, ids=[x[-1] for x in REFUSALS])
def test_refusals(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jc.cross_fit(*arguments, **{"num_folds": 2} | options)


def test_plain_python_is_refused_under_jit():
    with pytest.raises(TypeError, match="compare_trials"):
        jax.jit(lambda y: jc.cross_fit(estimator, X, y, X, num_folds=2, jit=False))(Y)
    with pytest.raises(TypeError, match="folds is traced"):
        jax.jit(lambda folds: jc.cross_fit(ridge, X, Y, X, folds=folds))(np.arange(4))
