"""How many digits a table gives a mean and its standard error."""

import math

import numpy as np

_FIXED_FROM = 1e-4  # outside this range a number gets an exponent
_FIXED_UP_TO = 1e7


def decimal_places(means: np.ndarray, errors: np.ndarray, is_share: bool) -> np.ndarray:
    """For each entry of a column, its number of decimals, or -1 for scientific notation.

    The entries line up, with five digits for the largest. One that is much smaller gets four digits, or
    five if its error would otherwise read as 0.
    """
    sizes = abs(means)
    is_fixed = (sizes >= _FIXED_FROM) & (sizes < _FIXED_UP_TO)
    is_scientific = ~is_fixed & np.isfinite(sizes) & (sizes > 0)
    if is_share:
        return np.where(is_scientific, -1, 4)
    shared = _places_for(sizes.max(initial=0, where=is_fixed), digits=5)
    for_error = np.minimum(_places_for(errors, digits=1), _places_for(sizes, digits=5))
    own = np.where(is_fixed, np.maximum(_places_for(sizes, digits=4), for_error), 0)
    return np.where(is_scientific, -1, np.maximum(shared, own))


def _places_for(sizes: np.ndarray, digits: int) -> np.ndarray:
    """The decimals that show this many digits of each number. 0, infinity and NaN count as 1."""
    sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, 1)
    return np.maximum(0, digits - 1 - np.floor(np.log10(sizes))).astype(int)


def with_error(mean: float, error: float, places: int, sign: str = "") -> str:
    """As in "1.2000 ± 0.0310" or "5.9605e+40 ± 1.2e+38". An error that is not finite is left out."""
    if not math.isfinite(mean):
        return str(mean)
    if places < 0 or abs(mean) >= _FIXED_UP_TO:
        mean_format = ".4e"
        error_format = ".1e" if error else ".0f"
    else:
        mean_format = error_format = f".{places}f"
    text = format(mean, sign + mean_format)
    if math.isfinite(error):
        text += f" ± {error:{error_format}}"
    return text
