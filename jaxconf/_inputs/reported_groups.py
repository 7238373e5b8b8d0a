"""The groups within which coverage is reported. They play no part in calibration."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import arguments, convert, values
from jaxconf._inputs.values import NOT_OFFERED, Where

# Group numbers that we count for ourselves may reach this, or the number of examples if that is larger.
_MOST_UNDECLARED_GROUPS = 2**16


def read_groups(
    groups: object, num_groups: int | None, n: int, where: Where = NOT_OFFERED
) -> tuple[Array | None, int]:
    """`(n,)` numbers or `(n, G)` masks, and how many groups there are. A dictionary holds masks."""
    if num_groups is not None:
        num_groups = convert.integer(num_groups, "num_groups", 1)
    if groups is None:
        if num_groups is not None:
            raise ValueError("num_groups was given without groups; pass both, or neither.")
        return None, 0

    if isinstance(groups, Mapping):
        groups = _stacked_masks(groups, n)
    given = convert.view(groups, "groups")

    # A single column of numbers is a data frame's way to hold a vector.
    is_masks = given.ndim == 2 and (given.shape[1] != 1 or given.dtype == bool)
    if is_masks:
        if given.shape[0] != n or num_groups not in (None, given.shape[1]):
            raise ValueError(
                f"groups must have shape ({n},) or ({n}, {num_groups or 'G'}), got shape {given.shape}."
            )
        return convert.mask(given, "groups"), given.shape[1]

    if num_groups is None:
        num_groups = _count_groups(given, n, values.mask_of(where))
    return arguments.indices(given, "groups", (n,), num_groups, where), num_groups


def _stacked_masks(groups: Mapping[object, object], n: int) -> Array | np.ndarray:
    masks = [convert.mask(mask, f"groups[{name!r}]") for name, mask in groups.items()]
    found = [mask.shape for mask in masks]
    if set(found) != {(n,)}:
        raise ValueError(f"groups must map names to masks of shape ({n},), got {found}.")
    if convert.traced(masks):
        return jnp.stack(masks, axis=1)
    return np.stack(masks, axis=1)


def _count_groups(numbers: Array, n: int, mask: Array | None) -> int:
    """One more than the largest group number that counts."""
    if convert.traced(numbers):
        raise ValueError("groups is traced, so its largest number cannot be seen; pass num_groups=.")
    if not convert.traced(mask):
        numbers = values.filled(numbers, mask, 0)
    on_host = np.asarray(numbers)
    largest = int(on_host[np.isfinite(on_host)].max(initial=0))
    if largest >= max(n, _MOST_UNDECLARED_GROUPS):
        raise ValueError(
            f"groups has the number {largest:,}, and every group below it would be reported. Number "
            f"those that occur from 0 {values.RENUMBER}."
        )
    return largest + 1
