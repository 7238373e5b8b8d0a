"""One row of the benchmark. Each `rows_*.py` maps names to functions from a scale to a `Case`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).parent.parent


@dataclass
class Case:
    work: str
    jaxconf: Callable
    check: Callable  # takes jaxconf's result, and raises unless the baseline agrees
    numpy: Callable  # the baseline, which is NumPy unless `work` names another
    share: float = 1  # the part of the work that `numpy` does; a slow loop is timed on a part and scaled
    peers: dict = field(
        default_factory=dict
    )  # name: a function that checks agreement, then gives (run, share)


@dataclass
class ColdCase:
    """Work that is timed in a new process each time. The functions return `fresh_process`'s answer."""

    work: str
    jaxconf: Callable
    check: Callable  # takes the arrays of jaxconf and of the baseline
    baseline: Callable
    more_baselines: dict = field(default_factory=dict)  # by the title of the line that each adds to the table
    compiling: str = "included"


@contextlib.contextmanager
def unpacked(revision):
    """A folder with the jaxconf of a git revision."""
    command = ["git", "archive", revision, "jaxconf"]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield folder


def fresh_process(script, *arguments, path=None):
    """Run a script of this folder in a new process, with the jaxconf in `path` if that is given.

    The script saves arrays in the file that its first argument names. The answer is the seconds from start to
    exit, unless the script saved `seconds` itself, and the arrays.
    """
    environment = os.environ | ({"PYTHONPATH": path} if path else {})
    with tempfile.TemporaryDirectory() as folder:
        file, start = Path(folder) / "result.npz", time.perf_counter()
        command = [sys.executable, Path(__file__).parent / script, file, *map(str, arguments)]
        subprocess.run(command, env=environment, check=True)
        seconds, result = time.perf_counter() - start, dict(np.load(file))
    return float(result.pop("seconds", seconds)), result


def on_device(x):
    """A JAX copy of x, and a NumPy array of the same values (on CPU, of the same memory)."""
    x = jnp.asarray(x)
    return x, np.asarray(x)
