"""A file of arrays comes back as it was written, or is refused."""

import os

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxconf._files.tensor_file import DamagedFile, read, write

ARRAYS = {
    "columns": np.arange(6.0).reshape(2, 3).T,
    "scalar": np.array(True),
    "empty": np.zeros((0, 2), "i4"),
    "narrow": np.array([0.1, np.inf], jnp.bfloat16),
}
DESCRIPTION = {"names": ["é", 1, None]}


@pytest.fixture
def path(tmp_path):
    write(tmp_path / "file", DESCRIPTION, ARRAYS)
    return tmp_path / "file"


def test_round_trip(path):
    description, arrays = read(path)
    assert description == DESCRIPTION
    assert arrays.keys() == ARRAYS.keys()
    for name, x in ARRAYS.items():
        assert_array_equal(arrays[name], x, strict=True)


def test_a_change_to_any_byte_is_refused(path):
    whole = path.read_bytes()
    for i in range(len(whole)):
        path.write_bytes(whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :])
        with pytest.raises(DamagedFile):
            read(path)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write(path, {}, {})
    assert read(path)[0] == DESCRIPTION
    assert list(path.parent.iterdir()) == [path]
