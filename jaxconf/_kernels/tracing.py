"""Telling traced values from concrete ones."""

from jax.core import Tracer


def is_tracer(x: object) -> bool:
    """Whether a transform such as `jit` or `vmap` stands in for `x`, so that its values cannot be read."""
    return isinstance(x, Tracer)
