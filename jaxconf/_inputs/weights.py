"""Weights, of which only the ratios matter."""

import typing

import numpy as np
from jax import Array

from jaxconf._inputs import convert

_ORDINARY = 2.0**60  # weights up to this, and down to its reciprocal, are left as they are


@np.errstate(over="ignore")
def near_one(weights: Array, *others: Array, where: Array | None) -> tuple[Array, ...]:
    """Valid weights and `others`, all times one power of two if float32 could not work with the largest."""
    arrays = (weights, *others)
    if convert.traced(arrays, where):
        return arrays
    if not all(getattr(x, "is_fully_addressable", True) for x in (*arrays, where)):
        return arrays

    counted = np.asarray(weights)
    if where is not None:
        counted = counted[np.asarray(where)]
    largest = float(counted.max(initial=0))
    if largest == 0 or 1 / _ORDINARY < largest < _ORDINARY:
        return arrays

    _, exponent = np.frexp(largest)
    return tuple(_times_power_of_two(x, -exponent) for x in arrays)


def _times_power_of_two(x: Array, exponent: int) -> Array:
    dtype = np.float32 if x.dtype == np.float32 else float
    return typing.cast(Array, np.ldexp(np.asarray(x, float), exponent).astype(dtype))
