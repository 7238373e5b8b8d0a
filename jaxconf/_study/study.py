"""Running engines on shared splits of one pool, for `compare` and `coverage_study`.

The splits are drawn a block at a time, and every engine measures a block before the next is drawn. So memory
does not grow with their number, and a program for one block serves any number.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxconf._inputs import convert
from jaxconf._kernels.blocks import block_size
from jaxconf._kernels.pytrees import STATIC, pytree_dataclass
from jaxconf._study.runner import platform_of, run_in_blocks
from jaxconf._study.scorecard import Means, Totals, pack_rows
from jaxconf._study.splits import Splits, Subsets, draw_subsets

T = TypeVar("T")

FEW_LABELS = 24  # up to here both engines go label by label, which vectorises across the examples

_BLOCK_SIZES = (1000, 500, 250, 200, 100, 50, 40, 20, 10, 4, 2, 1)  # they divide 1,000, so few run in vain
_ENTRIES_IN_BLOCK = 2**21  # on a CPU


class Engine(Protocol):
    """What measures one method. It is a pytree, so that it can go to the devices of a mesh.

    `sorted_engine.py` has a fast one for the commonest methods, and `general_engine.py` one for all.
    """

    @property
    def reports_volume(self) -> bool:
        """Whether its regions span several outputs and are no boxes, so that the result needs volumes."""
        ...

    def block_size(self, num_splits: int, on_cpu: bool) -> int:
        """The most splits that it should measure at once, in a study of this many."""
        ...

    def measure(self, block: "Block") -> list[Totals]:
        """The totals of the block's splits, for each calibration size."""
        ...


@dataclass(frozen=True)
class SplitPlan:
    """The splits of a study.

    Attributes:
        n: The rows in the pool.
        num_calibration: The calibration sizes, in the shape that the user gave them.
        num_test: The test rows at every size, or None for all that do not calibrate.
        num_splits: How many splits to draw.
    """

    n: int
    num_calibration: np.ndarray
    num_test: int | None
    num_splits: int

    def test_sizes(self) -> np.ndarray:
        """In the shape of `num_calibration`."""
        if self.num_test is None:
            return np.asarray(self.n - self.num_calibration, np.int32)
        return np.full_like(self.num_calibration, self.num_test)


def run_study(
    key: Array,
    engines: Mapping[str, Engine],
    plan: SplitPlan,
    alpha_shape: tuple[int, ...],
    build_result: Callable[[dict[str, Means]], T],
    mesh: Mesh | None,
    progress: bool,
    splits_at_once: int | None = None,
) -> T:
    """`build_result` of each engine's means, whose axes are alpha's, the calibration sizes' and the splits'.

    It gets NumPy arrays unless they are traced, and what it returns goes to the device.
    """
    if mesh is not None:
        mesh = convert.mesh(mesh)
    on_cpu = platform_of(mesh, key, list(engines.values())) == "cpu"
    if splits_at_once is None:
        splits_at_once = min(engine.block_size(plan.num_splits, on_cpu) for engine in engines.values())
    study = _Study(
        key=key,
        engines=list(engines.values()),
        calibration_sizes=list(plan.num_calibration.ravel()),
        num_untested=None if plan.num_test is None else np.int32(plan.n - plan.num_test),
        names=tuple(engines),
        n=plan.n,
        num_splits=plan.num_splits,
        on_cpu=on_cpu,
    )
    setting_shape = alpha_shape + plan.num_calibration.shape

    def finish(totals: list[list[Totals]]) -> T:
        means = [_means_of_all_sizes(each_size, setting_shape) for each_size in totals]
        return build_result(dict(zip(engines, means, strict=True)))

    return run_in_blocks(study, plan.num_splits, splits_at_once, mesh, progress, finish)


@pytree_dataclass
@dataclass(frozen=True)
class _Study:
    """The runner's job: from the numbers of some splits to the totals of each engine and calibration size."""

    key: Array
    engines: list[Engine]
    calibration_sizes: list[np.int32]
    num_untested: np.int32 | None
    names: tuple[str, ...] = field(metadata=STATIC)
    n: int = field(metadata=STATIC)
    num_splits: int = field(metadata=STATIC)
    on_cpu: bool = field(metadata=STATIC)

    def __call__(self, numbers: Array) -> list[list[Totals]]:
        untested = None
        if self.num_untested is not None:
            untested = draw_subsets(self.key, numbers, self.n, self.num_untested)
        splits = [
            Splits(draw_subsets(self.key, numbers, self.n, m), untested) for m in self.calibration_sizes
        ]
        block = Block(splits, numbers, self.n, self.num_splits, self.on_cpu)

        totals = []
        for name, engine in zip(self.names, self.engines, strict=True):
            with blaming(name):
                totals.append(engine.measure(block))
        return totals


class Masks(NamedTuple):
    """Splits spelled out row by row. Every field has a first axis of splits.

    Attributes:
        keys: Each split's key.
        calibrates: `(splits, n)` booleans.
        tests: `(splits, n)` booleans.
        packed_tests: `pack_rows(tests)`.
        is_wanted: False for the splits that only fill up the last block.
    """

    keys: Array
    calibrates: Array
    tests: Array
    packed_tests: Array
    is_wanted: Array


@dataclass
class Block:
    """Some splits of a study, and what the engines that measure them can share.

    Attributes:
        splits: These splits at each calibration size.
        numbers: Their numbers in the study. In the last block some may be `num_splits` or more.
        n: The rows in the pool.
        num_splits: The splits in the whole study.
        on_cpu: Whether to work in pieces that fit a CPU's cache. An accelerator wants larger ones.
    """

    splits: list[Splits]
    numbers: Array
    n: int
    num_splits: int
    on_cpu: bool
    _shared: dict[Hashable, object] = field(default_factory=dict)

    @cached_property
    def masks(self) -> list[Masks]:
        """`splits`, row by row."""
        return [self._spelled_out(splits) for splits in self.splits]

    def shared(self, name: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, unless another engine has computed it under this name."""
        if name not in self._shared:
            self._shared[name] = compute()
        return cast(T, self._shared[name])

    def _spelled_out(self, splits: Splits) -> Masks:
        # These are separate programs. In one, the compiler would compute the tickets again for each mask.
        calibrates = _mask_of(splits.calibration, self.n)
        untested = calibrates if splits.untested is None else _mask_of(splits.untested, self.n)
        keys, tests, packed_tests, is_wanted = _other_masks(
            splits, untested, self.numbers, np.int32(self.num_splits)
        )
        return Masks(keys, calibrates, tests, packed_tests, is_wanted)


@jax.jit(static_argnums=1)
def _mask_of(subsets: Subsets, n: int) -> Array:
    return subsets.contain(jnp.arange(n, dtype=jnp.int32))


@jax.jit
def _other_masks(splits: Splits, untested: Array, numbers: Array, num_splits: Array) -> tuple[Array, ...]:
    tests = ~untested
    return splits.keys(), tests, pack_rows(tests), numbers < num_splits


def splits_per_block(n: int, num_alphas: int, on_cpu: bool, entries_per_row: int = 1) -> int:
    """How many splits of n rows to run at once. An alpha's outcomes take an eighth of an entry's room."""
    entries_per_split = n * (8 * entries_per_row + num_alphas) // 8
    limits = block_size(entries_per_split, _ENTRIES_IN_BLOCK)
    limit = int(limits) if on_cpu else limits.elsewhere
    return next(size for size in _BLOCK_SIZES if size <= limit)


def _means_of_all_sizes(each_size: list[Totals], setting_shape: tuple[int, ...]) -> Means:
    """From `(splits, alphas, ...)` for each size to `(*setting_shape, splits, ...)`."""

    def join(*each: Array) -> Array:
        stacked = jnp.stack(each) if convert.traced(each) else cast(Array, np.stack(each))
        alphas_first = stacked.transpose(2, 0, 1, *range(3, stacked.ndim))
        return alphas_first.reshape(*setting_shape, *alphas_first.shape[2:])

    return jax.tree.map(join, *(totals.means() for totals in each_size))


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put a method's name in the errors that it causes."""
    try:
        yield
    except Exception as error:
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"Method {name!r}: {error}") from error
        error.add_note(f"This happened in method {name!r}.")
        raise
