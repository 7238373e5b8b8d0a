import os
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
matplotlib.use("Agg")


def pytest_addoption(parser):
    parser.addoption("--x64", action="store_true", help="run the tests that compare values with x64 on")


def pytest_configure(config):
    config.addinivalue_line("markers", "float32: about float32 itself, so --x64 leaves it out")
    if config.getoption("x64"):
        jax.config.update("jax_enable_x64", True)
    # Compiling is most of the quick tests' time, so they skip its optimizations, unless XLA_FLAGS is set.
    if config.option.markexpr == "not thorough":
        flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
        if jax.__version_info__ < (0, 11):
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))


def pytest_collection_modifyitems(config, items):
    """With --x64, leave out the tests of float32, and those that already run both ways."""
    if not config.getoption("x64"):
        return
    left_out = [item for item in items if item.get_closest_marker("float32") or "x64" in item.fixturenames]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def x64(request):
    with jax.enable_x64(request.param):
        yield request.param


@pytest.fixture(scope="session")
def data():
    if "JAXCONF_DATA" not in os.environ:
        pytest.skip("JAXCONF_DATA is not set")
    return Path(os.environ["JAXCONF_DATA"])


@pytest.fixture
def nnx():
    """Flax NNX uses private parts of JAX, so it can lag behind the newest release."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
