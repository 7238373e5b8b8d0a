"""Every public function gives its eager result under every JAX transform, and compiles once.

All of it runs under strict dtype promotion, so a row's own arithmetic must not mix dtypes either.
"""

import contextlib
import inspect
import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose
from public import public_objects
from reference import compilations
from table import rows

ROWS = rows()
PER_LABEL = {"probs", "sets", "new_probs", "new_sets"}
COMPILE_THE_USERS_CODE = {"compare_trials", "cross_fit", "full.pvalues", "simulate"}  # in every call
ON_THE_HOST = (
    "jaxconf.decode",
    "jaxconf.theory.",
    "jaxconf.plot.",
    "jaxconf.diagnostics.report",
    "jaxconf.Comparison.",
    "jaxconf.Trials.",
    "jaxconf.save",
    "jaxconf.load",
    "jaxconf.upgrade",
)
# These programs run once on a few rows, so optimising their machine code would only cost time.
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def test_the_table_has_every_public_function():
    covered = {f"jaxconf.{name}" for row in ROWS for name in row.names()}
    public = dict(public_objects())
    wanted = {
        name
        for name, item in public.items()
        if inspect.isfunction(item)
        and not name.startswith(ON_THE_HOST)
        and not getattr(public.get(name.rpartition(".")[0]), "_is_protocol", False)
    }
    assert {name for name in wanted if not {name, name.rpartition(".")[0]} & covered} == set()
    assert covered <= set(public)


def test_a_new_shape_is_seen_to_compile():
    double = jax.jit(lambda x: 2 * x)
    with compilations() as compiled:
        double(np.ones(3))
    assert compiled


@contextlib.contextmanager
def under(transform):
    try:
        yield
    except Exception as error:
        error.add_note(f"under {transform}")
        raise


def assert_same(actual, expected):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol=2e-5, atol=2e-6)


def mesh_of(axis_type, **sizes):
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=devices)


def split(arguments, mesh, batch_axes=0):
    """The examples over "data", and the labels over "model" if the mesh has that axis."""

    def place(name, x):
        axes = mesh.axis_names if name in PER_LABEL else ["data"]
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*[None] * batch_axes, *axes)))

    return {name: place(name, x) if x.ndim > batch_axes else x for name, x in arguments.items()}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.title)
@pytest.mark.thorough
def test_transforms(row):
    with jax.numpy_dtype_promotion("strict"):
        check_transforms(row)


def check_transforms(row):
    def call(arguments, mesh=None):
        if row.takes_mesh:
            arguments = arguments | {"mesh": mesh or mesh_of(AxisType.Auto, data=1)}
        return jax.tree.leaves(row.call(**arguments))

    first, second = row.arguments(0), row.arguments(1)
    expected = call(first)
    with compilations() as compiled:
        both = jax.tree.map(lambda *x: np.stack(x), expected, call(second))
    if not COMPILE_THE_USERS_CODE & set(row.names()):
        assert not compiled, "new values of the same shape compiled again"
    batch = {name: jnp.stack([first[name], second[name]]) for name in first}

    # What an Explicit mesh refuses, it refuses while tracing, so only one of these programs is compiled.
    mesh = mesh_of(AxisType.Explicit, data=2)
    with under("an Explicit mesh"):
        jax.eval_shape(partial(call, mesh=mesh), split(first, mesh))
    with under("jax.set_mesh"), jax.set_mesh(mesh):
        assert_same(quick_jit(partial(call, mesh=mesh))(split(row.arguments(0), mesh)), expected)
    if PER_LABEL & set(first):
        mesh = mesh_of(AxisType.Explicit, data=2, model=2)
        even = replace(row, num_labels=row.num_labels + row.num_labels % 2)
        with under("a sharded label axis"), jax.set_mesh(mesh):
            jax.eval_shape(partial(call, mesh=mesh), split(even.arguments(0), mesh))

    with under("vmap, on an Auto mesh"):
        mesh = mesh_of(AxisType.Auto, data=2)
        assert_same(quick_jit(jax.vmap(partial(call, mesh=mesh)))(split(batch, mesh, 1)), both)

    with under("export"):
        # The test examples are the symbolic batch. A call that has none is mapped over one.
        (size,) = jax.export.symbolic_shape("batch")
        varying = [name for name in first if name.startswith("new_")]
        step, given, result = (call, first, expected) if varying else (jax.vmap(call), batch, both)
        specs = {
            name: jax.ShapeDtypeStruct(
                (size, *x.shape[1:]) if name in (varying or given) else x.shape, x.dtype
            )
            for name, x in given.items()
        }
        exported = jax.export.export(jax.jit(step))(specs)
        assert "callback" not in exported.mlir_module()
        assert_same(quick_jit(exported.call)(given), result)

    if row.grad:
        with under("grad"):
            check_gradient(call, first, row.grad)


@pytest.mark.parametrize("row", [row for row in ROWS if not row.takes_mesh], ids=lambda row: row.title)
@pytest.mark.thorough
def test_loops_pass_the_type_check_of_shard_map(row):
    arguments, mesh = row.arguments(0), mesh_of(AxisType.Auto, data=2)

    def on_device(own):
        results = row.call(**arguments | {name: x[0] for name, x in own.items()})
        return [x[None] for x in map(jnp.asarray, jax.tree.leaves(results))]

    run = jax.shard_map(on_device, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    for names in [list(arguments), *([name] for name in arguments)]:
        with under(f"shard_map over {names}"):
            shapes = jax.eval_shape(run, {name: jnp.stack([arguments[name]] * 2) for name in names})
        assert {len(x) for x in shapes} == {2}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.title)
@pytest.mark.thorough
def test_strict_promotion_changes_no_type_with_x64_on(row):
    narrow = row.arguments(0)
    wide = {name: x.astype("f8") for name, x in narrow.items() if x.dtype == "f4"}
    call = partial(row.call, mesh=mesh_of(AxisType.Auto, data=1)) if row.takes_mesh else row.call

    def types(arguments, promotion):
        with jax.enable_x64(), jax.numpy_dtype_promotion(promotion):
            return jax.eval_shape(lambda given: jax.tree.leaves(call(**given)), arguments)

    for arguments in narrow, narrow | wide:
        assert types(arguments, "strict") == types(arguments, "standard")


def check_gradient(call, arguments, name):
    """Against a central difference in a random direction, too short to reorder two scores."""

    def total(x):
        results = [y for y in call(arguments | {name: x}) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum(jnp.where(jnp.isfinite(y), y, 0).sum() for y in results)

    x = arguments[name]
    step = (
        1e-3
        * x
        * np.random.default_rng(0).uniform(0.9, 1, x.shape[:1]).astype("f4").reshape(-1, *[1] * (x.ndim - 1))
    )
    gradient = np.asarray(quick_jit(jax.grad(total))(x))
    change = (total(x + step) - total(x - step)) / 2
    assert np.abs(gradient).sum() > 0
    assert_allclose((gradient * step).sum(), change, atol=0.05 * np.abs(gradient * step).sum())
