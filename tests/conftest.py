import os
from pathlib import Path

import jax
import matplotlib
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
matplotlib.use("Agg")


def pytest_configure(config):
    """Compiling is most of the quick tests' time, so they skip its optimizations, unless XLA_FLAGS is set."""
    config.addinivalue_line("markers", "float32: about float32 itself, so it runs with x64 off")
    if config.option.markexpr == "not thorough":
        flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
        flags += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
        os.environ.setdefault("XLA_FLAGS", " ".join(flags))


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
