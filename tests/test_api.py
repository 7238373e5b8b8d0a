"""The public surface is a promise: entries may join `public_api.txt`, and none may change or leave."""

import doctest
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from public import public_objects, surface

import jaxconf as jc


def test_every_public_signature_is_on_record():
    assert sorted(surface()) == Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.parametrize(
    ("name", "item"), [pytest.param(n, x, id=n) for n, x in public_objects() if ">>>" in (x.__doc__ or "")]
)
@pytest.mark.thorough
def test_docstring_examples(name, item):
    names = {"jax": jax, "jnp": jnp, "jc": jc}
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(item.__doc__, names, name, None, 0)
    )
    assert result.attempted
    assert not result.failed


def test_importing_jaxconf_loads_no_extra_and_starts_no_backend():
    code = (
        "import sys, jax, jaxconf\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"  # refused once a backend runs
        "print({'flax', 'matplotlib', 'optax', 'pandas', 'sklearn', 'tqdm'} & set(sys.modules))\n"
        "jaxconf.plot.intervals"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
