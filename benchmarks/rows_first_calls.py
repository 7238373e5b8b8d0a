"""Calls whose time is mostly compiling, each against the same call made in another way."""

from functools import partial

import first_large_call
from case import ColdCase, fresh_process
from numpy.testing import assert_array_equal


def same_result(ours, theirs):
    assert_array_equal(ours["result"], theirs["result"])


def without_a_mask(scale, name):
    rows, columns = first_large_call.shape_at(scale)
    work = f"First `{name}` call on {rows:,} x {columns:,} entries, no mask; against a mask of ones"
    run = partial(fresh_process, "first_large_call.py", scale, name)
    return ColdCase(work, partial(run, "none"), same_result, partial(run, "ones"))


def padding(scale):
    work = "`calibrate` at five more sizes; against compiling for each, without padding"
    run = partial(fresh_process, "more_sizes.py", scale)
    return ColdCase(work, partial(run, "padded"), same_result, partial(run, "exact"))


CASES = {
    "unmasked-miss-rate": partial(without_a_mask, name="MissRate"),
    "unmasked-evaluate": partial(without_a_mask, name="evaluate"),
    "unmasked-per-output": partial(without_a_mask, name="PerOutput"),
    "padding": padding,
}
