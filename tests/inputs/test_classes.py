"""Class names become positions, and sets become names, whatever container they come in."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jaxconf import decode, encode
from jaxconf._inputs.classes import class_positions, read_classes

CLASSES = ("dog", "bird", "cat")  # not sorted
NAMES = ["cat", "dog", "cat", "dog"]  # no bird
POSITIONS = [2, 0, 2, 0]

NULLABLE_TEXT = {
    "list": list,
    "object array": lambda x: np.array(x, dtype=object),
    "pandas object": lambda x: pd.Series(x, dtype=object),
    "pandas str": pd.Series,
    "pandas string": lambda x: pd.Series(x, dtype="string"),
    "pandas categorical": lambda x: pd.Series(x, dtype="category"),
    "pandas index": pd.Index,
    "polars String": pl.Series,
    "polars Categorical": lambda x: pl.Series(x, dtype=pl.Categorical),
    "polars Enum": lambda x: pl.Series(x, dtype=pl.Enum(sorted(CLASSES))),
    "pyarrow": lambda x: pa.chunked_array([x]),
}
TEXT = NULLABLE_TEXT | {
    "unicode array": np.array,
    "bytes array": lambda x: np.array(x, dtype="S"),
    "StringDType": lambda x: np.array(x, dtype=np.dtypes.StringDType()),
}


@pytest.mark.parametrize("container", TEXT.values(), ids=TEXT)
def test_text_in_any_container(container):
    classes = read_classes(container(list(CLASSES)))
    assert classes == CLASSES
    assert {type(name) for name in classes} == {str}
    positions = encode(container(NAMES), container(list(CLASSES)))
    assert positions.dtype == np.int32
    assert positions.tolist() == POSITIONS
    assert class_positions(container(NAMES), classes).tolist() == POSITIONS


@pytest.mark.parametrize("container", NULLABLE_TEXT.values(), ids=NULLABLE_TEXT)
def test_a_missing_name_is_an_error_unless_it_is_masked(container):
    values = container(["cat", None, "dog"])
    with pytest.raises(ValueError, match=r"missing values.*where="):
        encode(values, CLASSES)
    assert encode(values, CLASSES, where=[True, False, True]).tolist() == [2, -1, 0]
    assert class_positions(values, CLASSES, [True, False, True]).tolist() == [2, -1, 0]


@pytest.mark.parametrize(
    ("values", "classes", "expected"),
    [
        (np.array([7, -1, 7]), np.array([7, 3, -1]), [0, 2, 0]),
        (np.array([200, 3], "u1"), [3, 300, 200], [2, 0]),
        (np.array([2.0, 1.0]), [1, 2], [1, 0]),
        (np.array([2, 1]), [0.5, 1.0, 2.0], [2, 1]),
        (np.float32([0.7, 0.1]), [0.1, 0.7], [1, 0]),
        (np.array([True, False]), np.array([True, False]), [0, 1]),
        (np.array([[1, 0], [0, 0]]), [False, True], [[1, 0], [0, 0]]),
        (np.zeros(0, int), [5], []),
    ],
)
def test_numeric_classes_are_matched_by_value(values, classes, expected, x64):
    names = read_classes(classes)
    assert json.loads(json.dumps(names)) == list(names)
    assert encode(values, classes).tolist() == expected
    assert encode(jnp.asarray(values), classes).tolist() == expected
    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(lambda x: class_positions(x, names))(values).tolist() == expected


def test_nullable_numbers_and_numbers_past_32_bits():
    where = [True, False, True]
    assert encode(pd.Series([5, None, 3], dtype="Int64"), [3, 5], where=where).tolist() == [1, -1, 0]
    assert encode(pd.Series([True, None, False], dtype="boolean"), [False, True], where=where)[0] == 1
    assert encode(pl.Series([5, None, 3]), range(3, 6), where=where).tolist() == [2, -1, 0]
    ids = [2**60 + 1, 2**60, 1]
    assert encode(np.array(ids[::-1]), ids).tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match="cannot tell the classes"):
        jax.jit(lambda x: encode(x, ids))(np.array(ids))


def test_a_traced_value_that_is_unknown_or_masked_gives_minus_one():
    values = np.float32([[9, 4], [np.nan, 3], [10, -5]])
    assert jax.vmap(lambda x: encode(x, [9, 3]))(values).tolist() == [[0, -1], [-1, 1], [-1, -1]]
    by_mask = jax.jit(lambda where: class_positions(["cat", "cow", "dog"], CLASSES, where))
    assert by_mask(np.array([True, True, False])).tolist() == [2, -1, -1]


def test_integers_beside_text_classes_are_positions():
    assert_array_equal(class_positions(pd.Series(POSITIONS), CLASSES), POSITIONS)
    assert_array_equal(jax.jit(lambda x: class_positions(x, CLASSES))(np.array(POSITIONS)), POSITIONS)
    assert class_positions([2, "padding"], CLASSES, [True, False])[0] == 2


def test_a_mask_of_examples_covers_their_tokens():
    tokens = [["cat", "dog"], ["<pad>", 0]]
    assert class_positions(tokens, CLASSES, [True, False]).tolist() == [[2, 0], [-1, -1]]


def test_sets_are_decoded_in_the_order_of_the_classes():
    sets = np.array([[[1, 0, 1], [0, 0, 0]], [[1, 1, 1], [0, 1, 0]]], bool)
    expected = [[["dog", "cat"], []], [["dog", "bird", "cat"], ["bird"]]]
    assert decode(jnp.asarray(sets), np.array(CLASSES)) == expected
    assert decode(sets[0], CLASSES) == expected[0]
    assert decode(sets[0, 0], CLASSES) == expected[0][0]
    assert decode(sets[0, :0], CLASSES) == []
    assert json.dumps(decode(sets[0], np.array([7, 8, 9]))) == "[[7, 9], []]"


def test_the_keys_or_values_of_a_dictionary_can_be_the_classes():
    assert read_classes(dict.fromkeys(CLASSES).keys()) == CLASSES
    assert read_classes(dict(enumerate(CLASSES)).values()) == CLASSES


REFUSED = [
    (lambda: encode(["cow"], CLASSES), ValueError, "'cow', which is not one of the classes"),
    (lambda: encode([4], [1, 2]), ValueError, "contains 4, which"),
    (lambda: encode([1], ["0", "1"]), ValueError, "Text never equals a number"),
    (lambda: class_positions(["1"], (0, 1)), ValueError, "Text never equals a number"),
    (lambda: class_positions(["cat", 1], CLASSES), ValueError, "contains 1"),
    (lambda: encode(["cat", np.nan], [*CLASSES, "nan"]), ValueError, "missing"),
    (lambda: encode(NAMES, CLASSES, where=[True]), ValueError, "where must have shape"),
    (lambda: encode(np.ma.masked_equal([1, 2], 2), [1, 2]), TypeError, "masked array"),
    (lambda: read_classes(NAMES), ValueError, "'cat' more than once"),
    (lambda: read_classes(["a", None]), ValueError, "missing value"),
    (lambda: read_classes([1.0, np.nan]), ValueError, "missing value"),
    (lambda: read_classes(["a", 1]), TypeError, "all text or all numbers"),
    (lambda: read_classes([1.0, np.inf]), TypeError, "finite"),
    (lambda: read_classes(np.array(["2020-01-01"], "M8[ns]")), TypeError, "str"),
    (lambda: read_classes([]), ValueError, "one name for each label"),
    (lambda: read_classes(3), ValueError, "one name for each label"),
    (lambda: read_classes("abc"), TypeError, "got a str"),
    (lambda: read_classes({"a", "b"}), TypeError, "got a set"),
    (lambda: read_classes({"a": 1, "b": 0}), TypeError, "got a dict"),
    (lambda: jax.jit(read_classes)(np.arange(2)), TypeError, "traced"),
    (lambda: decode([[True, False]], CLASSES), ValueError, r"shape \(..., 3\)"),
    (lambda: decode([[0.5, 0.5, 0]], CLASSES), TypeError, "must be boolean"),
    (lambda: decode(pd.DataFrame(True, [0], sorted(CLASSES)), CLASSES), ValueError, "has the columns"),
    (lambda: jax.jit(lambda x: decode(x, CLASSES))(np.ones(3, bool)), TypeError, "decode them there"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
