"""Sharded draws on four host devices: equal values, no collectives, and no whole copy."""

import re

import jax
import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.jax_generators import SEED, create_reference_rng, create_rng
from jax.sharding import AxisType, NamedSharding

from isorand import curand

KEY, P = jax.random.key(SEED), jax.P
AUTO_MESH, EXPLICIT_MESH = (
    jax.make_mesh((2, 2), ("x", "y"), axis_types=(axis_type,) * 2)
    for axis_type in (AxisType.Auto, AxisType.Explicit)
)
LOC = np.arange(96, dtype="float32").reshape(8, 12)


def shard_array(array, *partitions, mesh=AUTO_MESH):
    return jax.device_put(array, NamedSharding(mesh, P(*partitions)))


def assert_drawn_by_shards(function, arguments, expected, shard_shape):
    compiled = function.lower(*arguments).compile()
    text = compiled.as_text()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", text)
    shapes = re.findall(r'= \(?\w+\[([\d,]*)\].*custom_call_target="isorand_draw"', text)
    assert shapes and set(shapes) == {",".join(map(str, shard_shape))}
    assert_bitwise_equal(compiled(*arguments), expected)


def draw_normals(rng, loc=0.0):
    rng.offset = 2**32 - 21  # a shard's start carries into the high word
    return rng.normal(loc, size=(8, 12))


@pytest.mark.parametrize(
    ("spec", "shard_shape"),
    [(P("x", "y"), (4, 6)), (P(("y", "x")), (2, 12)), (P(None, "y"), (8, 6)), (P(), (8, 12))],
    ids=str,
)
def test_output_sharding_divides_draw(spec, shard_shape):
    sharding = NamedSharding(AUTO_MESH, spec)
    function = jax.jit(lambda key: draw_normals(create_rng(key)), out_shardings=sharding)
    assert_drawn_by_shards(function, [KEY], draw_normals(create_reference_rng()), shard_shape)


def test_sharding_constraint_divides_draw():
    sharding = NamedSharding(AUTO_MESH, P("x"))
    function = jax.jit(
        lambda: jax.lax.with_sharding_constraint(draw_normals(create_rng()), sharding)
    )
    assert_drawn_by_shards(function, [], draw_normals(create_reference_rng()), (4, 12))


@pytest.mark.parametrize("mesh", [AUTO_MESH, EXPLICIT_MESH], ids=["auto", "explicit"])
def test_parameters_and_consumers_divide_draw(mesh):
    loc = shard_array(LOC, "x", "y", mesh=mesh)
    with jax.set_mesh(mesh):
        function = jax.jit(lambda key, loc: draw_normals(create_rng(key), loc))
        expected = draw_normals(create_reference_rng(), LOC)
        assert_drawn_by_shards(function, [KEY, loc], expected, (4, 6))
        assert function(KEY, loc).sharding.is_equivalent_to(loc.sharding, 2)
        function = jax.jit(lambda key, loc: loc + draw_normals(create_rng(key)))
        expected = LOC + draw_normals(create_reference_rng())
        assert_drawn_by_shards(function, [KEY, loc], expected, (4, 6))
        function = jax.jit(jax.grad(lambda scale: create_rng().normal(0.0, scale).sum()))
        assert_drawn_by_shards(function, [loc], create_reference_rng().normal(size=(8, 12)), (4, 6))


def test_reshard_divides_draw():
    function = jax.jit(lambda key: jax.reshard(draw_normals(create_rng(key)), P("y", "x")))
    with jax.set_mesh(EXPLICIT_MESH):
        assert_drawn_by_shards(function, [KEY], draw_normals(create_reference_rng()), (4, 6))


@pytest.mark.parametrize("mesh", [AUTO_MESH, EXPLICIT_MESH], ids=["auto", "explicit"])
def test_sharded_keys_divide_draw(mesh):
    keys = jax.random.split(KEY, 8)
    expected = create_reference_rng(keys).normal(size=(8, 12))
    keys = shard_array(keys, ("x", "y"), mesh=mesh)
    with jax.set_mesh(mesh):
        function = jax.jit(jax.vmap(lambda key: create_rng(key).normal(size=12)))
        assert_drawn_by_shards(function, [keys], expected, (2, 12))
        assert_bitwise_equal(create_rng(keys).normal(size=(8, 12)), expected)


def test_explicit_sharding_of_items_and_of_mapped_gradients():
    def sum_normals(scale, key):
        return create_rng(key).normal(0.0, scale, size=12).sum()

    keys = jax.random.split(KEY, 8)
    expected = create_reference_rng(keys).normal(size=(8, 12)).sum(axis=1)
    items, keys = (shard_array(x, "x", mesh=EXPLICIT_MESH) for x in (LOC, keys))
    with jax.set_mesh(EXPLICIT_MESH):
        permuted = jax.jit(lambda x: create_rng().permutation(x))(items)
        by_row = jax.jit(jax.vmap(jax.grad(sum_normals), (None, 0)))(2.0, keys)
        total = jax.jit(jax.grad(lambda *x: jax.vmap(sum_normals, (None, 0))(*x).sum()))(2.0, keys)
    assert_bitwise_equal(permuted, create_reference_rng().permutation(LOC))
    np.testing.assert_allclose([*np.asarray(by_row), total], [*expected, expected.sum()], atol=1e-4)


def test_shard_argument_composes_with_sharding():
    def draw_samples(rng):
        return rng.normal(size=(3, 20, 12), shard=np.s_[2, 17:1:-2])

    function = jax.jit(
        lambda: draw_samples(create_rng()), out_shardings=NamedSharding(AUTO_MESH, P("x", "y"))
    )
    assert_drawn_by_shards(function, [], draw_samples(create_reference_rng()), (4, 6))


@pytest.mark.parametrize(
    ("draw", "shard_shape"),
    [
        (lambda rng, x: rng.dirichlet(x), (2, 12)),
        (lambda rng, x: rng.categorical(logits=x / 12, dtype="int32"), (2,)),
    ],
    ids=["dirichlet", "categorical"],
)
def test_rows_are_divided(draw, shard_shape):
    function, rows = jax.jit(lambda x: draw(create_rng(), x)), shard_array(LOC, ("x", "y"))
    expected = draw(create_reference_rng(), LOC)
    assert_drawn_by_shards(function, [rows], expected, shard_shape)
    assert_bitwise_equal(function(shard_array(LOC, "x", "y")), expected)  # gathers each row


def test_eager_draws_with_sharded_arrays():
    rng, reference_rng, loc = create_rng(), create_reference_rng(), shard_array(LOC, "x", "y")
    samples = rng.normal(loc)
    assert samples.sharding.is_equivalent_to(loc.sharding, 2)
    assert_bitwise_equal(samples, reference_rng.normal(LOC))
    assert_bitwise_equal(rng.permuted(loc, axis=1), reference_rng.permuted(LOC, axis=1))


def test_curand_state_moves_between_meshes():
    generator, reference = curand.Generator(xp=jax.numpy), curand.Generator()
    for mesh in (AUTO_MESH, jax.sharding.Mesh(jax.devices()[:2], ("x",))):
        with jax.set_mesh(mesh):
            assert_bitwise_equal(generator.normal(5), reference.normal(5))


def test_reshape_splits_mesh_axis():
    sharding = NamedSharding(jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,)), P("x"))
    function = jax.jit(lambda: create_rng().normal(size=(2, 6)).reshape(12), out_shardings=sharding)
    assert_drawn_by_shards(function, [], create_reference_rng().normal(size=12), (1, 3))


def test_uneven_sharding_gives_same_values():
    sharding = NamedSharding(AUTO_MESH, P(("x", "y")))
    function = jax.jit(
        lambda: jax.lax.with_sharding_constraint(create_rng().normal(size=7), sharding)[1:5]
    )
    assert_bitwise_equal(function(), create_reference_rng().normal(size=7)[1:5])


@pytest.mark.parametrize("axis_names", [{"x", "y"}, {"x"}], ids=["manual", "partly manual"])
def test_shard_map_draws_and_differentiates(axis_names):
    @jax.shard_map(mesh=AUTO_MESH, in_specs=P(), out_specs=P("x"), axis_names=axis_names)
    def draw_samples(key, scale):
        return create_rng(key).fold_in(jax.lax.axis_index("x")).normal(0.0, scale, size=(1, 5))

    expected = create_reference_rng().fold_in([0, 1]).normal(size=(2, 5))
    assert_bitwise_equal(jax.jit(draw_samples)(KEY, 1.0), expected)
    gradient = jax.jit(jax.grad(lambda scale: draw_samples(KEY, scale).sum()))(2.0)
    np.testing.assert_allclose(gradient, expected.sum(), rtol=1e-5)


def test_pmap_draws_from_each_key():
    keys = jax.random.split(KEY, 4)
    actual = jax.pmap(lambda key: create_rng(key).normal(size=12))(keys)
    assert_bitwise_equal(actual, create_reference_rng(keys).normal(size=(4, 12)))
