"""In a compiled trial, every public function has its checks carried out, and valid input passes them."""

import jax
import pytest
from table import rows

from jaxconf._kernels import checks
from jaxconf._kernels.retrace import trace


@pytest.mark.thorough
@pytest.mark.parametrize("row", [row for row in rows() if not row.takes_mesh], ids=lambda row: row.title)
def test_valid_input_fails_no_check_and_no_loop_stops_the_checking(row):
    arguments = row.arguments(0)
    with checks.flagging():
        traced = trace(lambda arguments: jax.tree.leaves(row.call(**arguments)), arguments)
    assert checks.can_be_carried_out(traced.computation)
    checked = checks.carried_out(traced, (arguments,), checks.has_failed)
    assert not checks.any_are_left(checked.computation)
    # Only the flag is compiled, with as much of the function as it needs.
    assert not jax.jit(lambda arguments: checked(arguments)[0])(arguments)
