"""The public surface. `python tests/public.py > tests/public_api.txt` records it."""

import dataclasses
import inspect
import re

import jaxconf
from jaxconf import plot

MODULES = [jaxconf, *filter(inspect.ismodule, (getattr(jaxconf, name) for name in jaxconf.__all__)), plot]


def public_objects():
    """Every public function, class and method, with its name."""
    for module in MODULES:
        for name in module.__all__:
            if not inspect.ismodule(item := getattr(module, name)):
                yield f"{module.__name__}.{name}", item
            if inspect.isclass(item):
                for method, function in vars(item).items():
                    own = (
                        inspect.isfunction(function) and function.__name__ == method
                    )  # not a field's default
                    if own and not method.startswith(("_", "tree_")):
                        yield f"{module.__name__}.{name}.{method}", function


def signature(function):
    """The parameters and their defaults, without annotations."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return re.sub(r"<function (\w+) at \w+>", r"scores.\1", str(inspect.Signature(parameters)))


def surface():
    for name, item in public_objects():
        if inspect.isclass(item):
            members = vars(item).items()
            yield from (f"{name}.{key}" for key, x in members if isinstance(x, property) and key[0] != "_")
        if not inspect.isclass(item):
            yield name + signature(item)
        elif dataclasses.is_dataclass(item):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(item) if field.name[0] != "_")
        elif hasattr(item, "_fields"):
            yield f"{name}{item._fields}"
        elif not getattr(item, "_is_protocol", False):
            yield name + signature(item)


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
