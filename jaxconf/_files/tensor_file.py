"""A safetensors file with a JSON description and a checksum, which is written whole or not at all."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

Description = dict[str, Any]  # what `json` can write
PathLike = str | os.PathLike[str]

_DESCRIPTION = "jaxconf"
_DTYPES = "jaxconf.dtypes"
_CHECKSUM = "jaxconf.sha256"


class DamagedFile(ValueError):
    """A file that is not as `write` left it."""


def write(path: PathLike, description: Description, arrays: Mapping[str, np.ndarray]) -> None:
    """Replace the file at `path` in one step, so that a reader finds the old one or the new one."""
    path = Path(path)
    tensors = {name: _as_tensor(x) for name, x in arrays.items()}
    metadata = {
        _DESCRIPTION: json.dumps(description),
        _DTYPES: json.dumps({name: x.dtype.name for name, x in arrays.items()}),
    }
    metadata[_CHECKSUM] = _checksum(metadata, tensors)
    contents = safetensors.numpy.save(tensors, metadata)

    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read(path: PathLike) -> tuple[Description, dict[str, np.ndarray]]:
    """The description and the arrays that `write` was given."""
    remedy = "Copy it again from where it was saved."
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if _DESCRIPTION not in metadata:
                raise DamagedFile(f"{path} was not written by jaxconf.save, or has lost its description.")
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise DamagedFile(f"{path} is cut short, damaged or not a safetensors file. {remedy}") from error
    if metadata.get(_CHECKSUM) != _checksum(metadata, tensors):
        raise DamagedFile(f"{path} is damaged: its description or its arrays have changed. {remedy}")

    dtypes = json.loads(metadata[_DTYPES])
    arrays = {name: x.view(jnp.dtype(dtypes[name])) for name, x in tensors.items()}
    return json.loads(metadata[_DESCRIPTION]), arrays


def _as_tensor(x: np.ndarray) -> np.ndarray:
    """A contiguous array in a dtype of NumPy's own. Others, such as bfloat16, are stored as their bits."""
    x = np.asarray(x, order="C")
    is_extension_dtype = x.dtype.isbuiltin == 2
    if is_extension_dtype:
        return x.view(f"u{x.dtype.itemsize}")
    return x


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    digest.update(json.dumps([metadata.get(_DESCRIPTION), metadata.get(_DTYPES)]).encode())
    for name, x in sorted(tensors.items()):
        digest.update(json.dumps([name, x.dtype.name, x.shape]).encode())
        digest.update(x.tobytes())
    return digest.hexdigest()
