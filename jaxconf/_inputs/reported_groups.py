"""The groups within which coverage is reported. They play no part in calibration."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxconf._inputs import arguments, convert, values


def read_groups(
    groups: object, num_groups: int | None, n: int, where: values.Where = values.NOT_OFFERED
) -> tuple[Array | None, int]:
    """`(n,)` numbers or `(n, G)` masks, and how many groups there are. A dictionary holds masks."""
    count = None if num_groups is None else convert.integer(num_groups, "num_groups", 1)
    if groups is None:
        if count is not None:
            raise ValueError("num_groups was given without groups; pass both, or neither.")
        return None, 0
    if isinstance(groups, Mapping):
        masks = [convert.mask(mask, f"groups[{name!r}]") for name, mask in groups.items()]
        if not masks or any(mask.shape != (n,) for mask in masks):
            raise ValueError(
                f"groups must map names to masks of shape ({n},), got {[x.shape for x in masks]}."
            )
        groups = (jnp if convert.traced(masks) else np).stack(masks, axis=1)
    given = convert.view(groups, "groups")
    if given.ndim == 2 and (given.shape[1] != 1 or given.dtype == bool):
        if given.shape[0] != n or count not in (None, given.shape[1]):
            raise ValueError(
                f"groups must have shape ({n},) or ({n}, {count or 'G'}), got shape {given.shape}."
            )
        return convert.mask(given, "groups"), given.shape[1]
    if count is None:
        if convert.traced(given):
            raise ValueError("groups is traced, so its largest number cannot be seen; pass num_groups=.")
        seen = np.asarray(
            given if where is values.NOT_OFFERED or convert.traced(where) else values.filled(given, where, 0)
        )
        count = int(seen[np.isfinite(seen)].max(initial=0)) + 1
        if count > max(n, 2**16):
            raise ValueError(
                f"groups has the number {count - 1:,}, and every group below it would be reported. Number "
                f"those that occur from 0, {values.RENUMBER}."
            )
    return arguments.indices(given, "groups", (n,), count, where), count
