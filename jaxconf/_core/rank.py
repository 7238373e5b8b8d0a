"""From alpha to a rank. Nothing else in the package does this.

`k = n - floor(n * alpha)` with `n = m + 1`, in integers. The float32 0.7 is really 0.699999988, and 10 times
that would floor to 6. So alpha stands for the largest number that it could have been rounded from, here
0.700000018. That is held as six base-65,536 digits, so that uint32 can multiply it by any n < 2**31.
"""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxconf._inputs import arguments, convert, values
from jaxconf._kernels.arithmetic import append_axes
from jaxconf._kernels.binomial import cdf_table
from jaxconf._kernels.blocks import map_entries

FLOAT64_MARGIN = 2.0**-50  # more than a few roundings, as in 1 - 0.9, and far less than 1 / n
_DIGITS = 6


class ExactAlpha(NamedTuple):
    """A validated alpha."""

    value: Array  # NaN where a traced alpha is out of range
    digits: Array  # alpha.shape + (6,), most significant first; zero where alpha is not in (0, 1)

    def append_axes(self, ndim: int) -> "ExactAlpha":
        """This alpha with `ndim` more axes, to broadcast against an array of that rank."""
        alpha = append_axes(self.value, ndim)
        return ExactAlpha(alpha, self.digits.reshape(*alpha.shape, _DIGITS))

    def flattened(self) -> "ExactAlpha":
        """Alphas of any shape as a vector."""
        return ExactAlpha(self.value.reshape(-1), self.digits.reshape(-1, _DIGITS))

    def guard(self, result: Array) -> Array:
        """`result`, whose leading axes are alpha's, with NaN wherever alpha was bad."""
        return jnp.where(append_axes(jnp.isnan(self.value), result.ndim - self.value.ndim), jnp.nan, result)


def read_alpha(alpha: object, name: str = "alpha", bound: Array | float = 1.0) -> ExactAlpha:
    """Validate an alpha in (0, bound). A concrete one is expanded on the host, where float64 exists."""
    if isinstance(alpha, ExactAlpha):  # read before it entered a program
        return alpha
    if isinstance(alpha, float) and isinstance(bound, float):
        return _remembered_alpha(alpha, name, bound, jax.dtypes.canonicalize_dtype(float))
    return _read_alpha(alpha, name, bound)


def _read_alpha(alpha: object, name: str, bound: Array | float) -> ExactAlpha:
    value = values.ERROR_RATE.require(convert.view(alpha, name), name, bound)
    if convert.is_floating(value) and value.dtype.itemsize < 4:
        raise TypeError(
            f"{name} must be a Python float, float32 or float64, got {value.dtype}, which is too coarse "
            "to fix a rank."
        )
    if convert.traced(value):
        return ExactAlpha(value, _digits(lax.stop_gradient(value), jnp))
    on_host = cast(Array, np.array(value, value.dtype.type if convert.is_floating(value) else float))
    return ExactAlpha(convert.array(on_host, name), convert.array(_digits(on_host, np), name))


@functools.lru_cache(256)  # expanding costs more than a small threshold
def _remembered_alpha(alpha: float, name: str, bound: float, _precision: np.dtype) -> ExactAlpha:
    """JAX remembers the dtype that it gave a NumPy array, so x64 must not be handed float32's."""
    return _read_alpha(alpha, name, bound)


def read_probability(value: object, name: str) -> ExactAlpha:
    """Validate one probability in (0, 1)."""
    arguments.scalar(value, name)
    return read_alpha(value, name)


def _digits(alpha: Array, xp: Any) -> Array:
    """Expand alpha with NumPy or `jax.numpy`. Scaling by powers of two and flooring never round."""
    alpha = xp.where(alpha < 1, alpha, 0)[..., None]
    scales = (65536.0 ** np.arange(_DIGITS + 1)).astype(alpha.dtype).reshape(*[1] * (alpha.ndim - 1), -1)
    single = alpha.dtype == np.float32
    scaled = xp.floor((alpha if single else xp.minimum(alpha + FLOAT64_MARGIN, 1 - 2.0**-53)) * scales)
    digits = scaled[..., 1:] - 65536 * scaled[..., :-1]
    if single:
        # Add half a unit in the last place. That midpoint rounds to an even alpha but away from an odd
        # one, which therefore gets a hair less.
        bits = alpha.view(np.int32)
        half = (xp.maximum((bits >> 23) - 24, 0) << 23).view(np.float32) * scales[..., 1:]
        hair_less = xp.clip(xp.ceil(half) - 1, 0, 65535)
        digits += xp.where(bits % 2 == 1, hair_less, xp.where(half < 65536, xp.floor(half), 0))
    return digits.astype(np.uint32)


def floor_times(n: Array, exact_alpha: ExactAlpha) -> Array:
    """`floor(n * alpha)` as int32, for NumPy or JAX arrays that broadcast."""
    n = n.astype(np.uint32)
    high, low, carry = n >> 16, n & 0xFFFF, cast(Array, np.uint32(0))
    for i in reversed(range(_DIGITS)):
        digit = exact_alpha.digits[..., i]
        carry = high * digit + (carry >> 16) + ((low * digit + (carry & 0xFFFF)) >> 16)
    return carry.astype(np.int32)


def rank_among(m: Array, exact_alpha: ExactAlpha) -> Array:
    """The conformal rank in 1..m+1, of shape `alpha.shape + m.shape`; m + 1 for a bad alpha."""
    n = m.reshape((1,) * exact_alpha.value.ndim + m.shape) + 1
    return n - floor_times(n, exact_alpha.append_axes(m.ndim))


def known_rank(m: int, alpha: object) -> Array | None:
    """`rank_among` on the host, validation included. None for a traced alpha."""
    if isinstance(alpha, float):
        return _remembered_rank(m, alpha)
    return None if convert.traced(alpha) else _host_rank(m, alpha)


def _host_rank(m: int, alpha: object) -> Array:
    return rank_among(cast(Array, np.array(m, np.int32)), read_alpha(alpha))


_remembered_rank = functools.lru_cache(256)(_host_rank)


def slack(*arrays: Array) -> float:
    """The relative rounding error to forgive in a comparison of real sums: eight units in the last place."""
    return 8 * max(float(jnp.finfo(x.dtype).eps) for x in arrays)


def allowance(total: Array, exact_alpha: ExactAlpha) -> Array:
    """The largest mass that is at most alpha times a real `total`, of shape `alpha.shape + total.shape`.

    Equality must survive the rounding of weights and losses, hence the slack. Whole parts of a whole
    total are judged by the integer rule, so equal weights and 0-1 losses give the conformal rank itself.
    """
    total = total.reshape((1,) * exact_alpha.value.ndim + total.shape)
    exact_alpha = exact_alpha.append_axes(total.ndim - exact_alpha.value.ndim)
    mass = exact_alpha.value.astype(total.dtype) * total * (1 + slack(total, exact_alpha.value))
    exact_below = min(2.0 ** (jnp.finfo(total.dtype).nmant + 1), 2.0**31)
    whole = (total == jnp.floor(total)) & (total < exact_below) & (exact_alpha.value < 1)
    parts = floor_times(jnp.where(whole, total, 0), exact_alpha).astype(total.dtype)
    return jnp.where(whole, jnp.clip(mass, parts, jnp.nextafter(parts + 1, 0)), mass)


def pac_rank(m: Array | int, capacity: int, alpha: Array, delta: Array) -> Array:
    """`m - j` for the largest j with `P(Binomial(m, alpha) <= j) <= delta`, in the shape of alpha."""
    if convert.traced(m, alpha, delta):
        return _traced_pac_rank(m, capacity, alpha, delta)
    from scipy.stats import binom  # slow to import, and seldom needed

    size, p, limit = int(m), np.asarray(alpha, float), float(delta)
    j = binom.ppf(limit, size, p)
    return cast(Array, np.asarray(size - j + (binom.cdf(j, size, p) > limit * (1 + 1e-13)), np.int32))


@jax.jit(static_argnums=1)
@jax.numpy_dtype_promotion("standard")
def _traced_pac_rank(m: Array, capacity: int, alpha: Array, delta: Array) -> Array:
    def one(alpha: Array) -> Array:
        counts, cdf = cdf_table(m, alpha, capacity)
        # Rounding grows with the distance from the mode. Allowing for it can only raise the rank.
        distance = jnp.abs(counts - counts[len(counts) // 2]).astype(cdf.dtype)
        passing = cdf * (1 + slack(alpha, delta) * (1 + distance / 4)) <= delta
        return m - jnp.max(jnp.where(passing, counts, -1), initial=-1)

    return map_entries(one, alpha)
