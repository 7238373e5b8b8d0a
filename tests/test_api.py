"""The public surface is a promise: what a release had may leave only with a step in the changelog."""

import doctest
import re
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


def parameters_by_name(lines):
    """The parameters or fields of each entry, with their defaults, as they are written."""
    entries = (re.fullmatch(r"([\w.]+)(?:\((.*)\))?", line).groups() for line in lines)
    return {name: (parameters or "").split(", ") for name, parameters in entries}


def test_what_a_release_had_leaves_only_with_a_step_in_the_changelog():
    released = parameters_by_name(Path(__file__).with_name("released_api.txt").read_text().splitlines())
    today = parameters_by_name(surface())
    steps = set(re.findall(r"\w+", (Path(__file__).parents[1] / "CHANGELOG.md").read_text(encoding="utf-8")))
    for name, parameters in released.items():
        if name not in today:
            assert name.rpartition(".")[2] in steps, name
            continue
        # A parameter that was required may gain a default.
        now = [x.partition("=")[0] if x.partition("=")[0] in parameters else x for x in today[name]]
        kept = [parameter for parameter in parameters if parameter in now]
        assert kept == [parameter for parameter in now if parameter in kept], name
        assert {parameter.partition("=")[0] for parameter in set(parameters) - set(kept)} <= steps, name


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
