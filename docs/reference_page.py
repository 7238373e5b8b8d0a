"""Write docs/api.md from the docstrings: `python docs/reference_page.py`."""

import inspect
import re
from pathlib import Path

import jaxconf
from jaxconf import plot

PAGE = Path(__file__).with_name("api.md")
MODULES = [jaxconf, *filter(inspect.ismodule, (getattr(jaxconf, name) for name in jaxconf.__all__)), plot]


def members(module):
    for name in module.__all__:
        if not inspect.ismodule(item := getattr(module, name)):
            yield f"{module.__name__}.{name}", item
        if item is jaxconf.Calibration:
            yield "jaxconf.Calibration.predict", item.predict


def public_objects():
    return [member for module in MODULES for member in members(module)]


def signature(function):
    """The parameters and their defaults, without annotations."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<function (\w+) at \w+>", r"scores.\1", str(inspect.Signature(parameters)))


def markdown(item):
    text = re.sub(r"(?ms)^(>>>.*)", r"```pycon\n\1\n```", inspect.getdoc(item))
    text = re.sub(r"(?m)^Returns:\n +", "**Returns:** ", text)
    text = re.sub(r"(?m)^(Args|Attributes):\n", r"**\1**\n\n", text)
    return re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", text)


def render():
    parts = [
        "# API reference",
        "Generated from the docstrings by `python docs/reference_page.py`. The examples assume\n"
        "`import jax`, `import jax.numpy as jnp` and `import jaxconf as jc`. Throughout, m is the number of\n"
        "calibration examples and K the number of labels.",
        " · ".join(f"[{m.__name__}](#{m.__name__.replace('.', '')})" for m in MODULES),
    ]
    for module in MODULES:
        parts += [f"## {module.__name__}", inspect.getdoc(module)]
        for name, item in members(module):
            call = "" if inspect.isclass(item) else signature(item)
            parts += [f"### `{name.removeprefix('jaxconf.')}{call}`", markdown(item)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
