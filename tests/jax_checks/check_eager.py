"""Eager draws of JAX arrays: values, dtypes, keys, devices and errors."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal
from helpers.jax_generators import SEED, create_reference_rng, create_rng

import isorand
from isorand import curand, debug, qmc

ITEMS = np.arange(24, dtype="float32").reshape(4, 6)


def mark_deep(value):
    return pytest.param(value, marks=pytest.mark.deep)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_samples_match_numpy(dtype):
    with jax.enable_x64(True):
        rng, reference_rng = create_rng(dtype=dtype), create_reference_rng(dtype=dtype)
        sizes = [(), (0, 3), 5, 5, (1000, 1001)]
        with jax.transfer_guard("disallow"):
            results = [rng.normal(size=size) for size in sizes]
    for actual, size in zip(results, sizes, strict=True):
        assert isinstance(actual, jax.Array)
        assert actual.devices() == {jax.devices()[0]} and not actual.committed
        assert_bitwise_equal(actual, reference_rng.normal(size=size))


def test_arrays_lists_and_items_match_numpy():
    rng, reference_rng = create_rng(), create_reference_rng()
    for draw in [
        lambda rng, convert: rng.normal(convert(ITEMS), [[0.1], [0.2], [0.3], [0.4]]),
        lambda rng, convert: rng.choice(range(7, 10**6, 3), 5).astype("int32"),
        lambda rng, convert: rng.normal(size=(9, 9), shard=np.s_[2:, ::-2]),
        lambda rng, convert: rng.fold_in(convert(np.int32([4, 2])), 3).normal(size=(2, 5)),
        lambda rng, convert: rng.fold_in([4, 2, 1]).normal(size=(3, 5), shard=np.s_[1:, 2]),
        lambda rng, convert: rng.choice(convert(ITEMS), (2, 2), axis=1),
        lambda rng, convert: rng.permutation(convert(ITEMS)),
        lambda rng, convert: rng.permuted(convert(ITEMS), axis=0),
        lambda rng, convert: pickle.loads(pickle.dumps(rng)).normal(size=5),
        lambda rng, convert: rng.normal(out=np.empty(5, "float32")),
    ]:
        assert_bitwise_equal(draw(rng, jnp.asarray), draw(reference_rng, np.asarray))
    assert rng.offset == reference_rng.offset


def test_default_dtypes_follow_jax():
    for is_x64, float_dtype, integer_dtype in [(False, "f4", "i4"), (True, "f8", "i8")]:
        with jax.enable_x64(is_x64):
            rng = create_rng()
            assert rng.dtype == rng.normal(size=5).dtype == np.dtype(float_dtype)
            assert rng.normal(size=5, dtype=float).dtype == np.dtype(float_dtype)
            assert rng.choice([0.1, 0.2]).dtype == np.dtype(float_dtype)
            assert rng.permutation(5).dtype == np.dtype(integer_dtype)


def test_new_scalars_offsets_and_keys_compile_nothing():
    rng, events = create_rng(), []
    rng.normal(0.0, 1.0, size=11)
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    for step in range(3):
        rng.normal(step, 0.1, size=11)
        rng.fold_in(step).normal(size=11)
    assert not events
    rng.normal(size=12)
    assert any("compile" in name for name in events)


def test_parameters_are_copied_before_return():
    loc = np.zeros(2**16, "float32")
    samples = create_rng().normal(loc, 0.0, check=False)
    loc += 1
    assert not samples.any()


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_key_of_seed_gives_values_of_seed(implementation):
    expected = create_reference_rng().normal(size=5)
    with jax.default_prng_impl(implementation):
        for key in (jax.random.key(SEED), jax.random.PRNGKey(SEED)):
            assert_bitwise_equal(create_rng(key).normal(size=5), expected)
            assert_bitwise_equal(create_reference_rng(key).normal(size=5), expected)
        states = [create_rng(key).state["stream"] for key in jax.random.split(key, 50)]
    assert len(set(map(tuple, states))) == 50


def test_key_of_64_bit_seed():
    with jax.enable_x64(True):
        key = jax.random.key(2**40 + 3)
    assert create_rng(key).state == create_rng(2**40 + 3).state


def test_array_of_keys_has_stream_for_each_row():
    keys = jax.random.split(jax.random.key(0), 2)
    expected = np.stack([create_reference_rng(key).normal(size=5) for key in keys])
    assert_bitwise_equal(create_rng(keys).normal(size=(2, 5)), expected)


def test_errors_name_cause_and_keep_offset():
    rng, x = create_rng(), jnp.asarray(ITEMS)
    for call, error_type, message in [
        (lambda: rng.normal(scale=-1), ValueError, "scale must be at least 0"),
        (lambda: rng.normal(x, [[1], [-2], [3], [4.0]]), ValueError, r"scale=-2.0 at index \(1,"),
        (lambda: rng.normal(x, size=3), ValueError, "must broadcast"),
        (lambda: rng.normal(x * 1j), TypeError, "the dtype of loc"),
        (lambda: rng.normal(dtype="float64"), TypeError, 'dtype="float32", or .*jax_enable_x64'),
        (lambda: rng.normal(cuda_stream=0), ValueError, "cuda_stream must be None"),
        (lambda: rng.normal(out=x), ValueError, "read-only"),
        (lambda: rng.choice([1, 2**40]), TypeError, "change these items"),
        (lambda: rng.shuffle(x), TypeError, "immutable"),
        (lambda: rng.permuted(x, out=x), TypeError, "immutable"),
    ]:
        with pytest.raises(error_type, match=message):
            call()
    assert rng.offset == 0
    samples = rng.normal(x, [[1], [-2], [3], [4.0]], check=False)
    assert np.isnan(samples).all(axis=1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    "kind", ["xorwow", "mtgp32", "sobol32", *map(mark_deep, ["mrg32k3a", "philox4_32_10"])]
)
def test_curand_matches_numpy(kind):
    def draw_all(**settings):
        generator = curand.Generator(kind, offset=0 if kind == "mtgp32" else 3, **settings)
        results = [generator.normal(5), generator.normal(5, mean=1.0), generator.uniform(0)]
        results += [generator.poisson(5, lam=3.0), generator.normal(5)]
        results += [generator.normal(out=np.empty(5, "float32")), generator.normal(5)]
        with pytest.raises(ValueError, match="stddev must be at least 0"):
            generator.normal(5, stddev=-1)
        results += [generator.normal(5), pickle.loads(pickle.dumps(generator)).normal(5)]
        return results, generator.state

    (results, state), (expected_results, expected_state) = draw_all(xp=jnp), draw_all()
    assert [isinstance(x, jax.Array) for x in results].count(False) == 1
    for actual, expected in zip(results, expected_results, strict=True):
        assert_bitwise_equal(actual, expected)
    assert state == expected_state


@pytest.mark.deep
@pytest.mark.parametrize("kind", ["xorwow", "mrg32k3a", "philox4_32_10", "mtgp32", "sobol32"])
def test_long_curand_draws_match_numpy(kind):
    generator, reference = curand.Generator(kind, xp=jnp), curand.Generator(kind)
    for size in (7, 2**24 + 5, 2**17 + 1, 2**24 + 5, 7):
        assert_bitwise_equal(generator.uniform(size), reference.uniform(size))


@pytest.mark.parametrize("engine_class", [qmc.Sobol, qmc.LatinHypercube, mark_deep(qmc.Halton)])
def test_qmc_matches_numpy_in_default_dtypes_of_jax(engine_class):
    engine, reference = engine_class(4, rng=1, xp=jnp), engine_class(4, rng=1)
    assert_bitwise_equal(engine.random(1), reference.random(1, dtype="float32"))
    assert_bitwise_equal(engine.integers(9, n=1), reference.integers(9, n=1).astype("int32"))
    with jax.enable_x64(True):
        assert_bitwise_equal(engine.random(1), reference.random(1))
    for call, error_type, message in [
        (lambda: engine.random(1, dtype="float64"), TypeError, "jax_enable_x64"),
        (lambda: engine.integers(2**31), ValueError, "l_bounds must be"),
    ]:
        with pytest.raises(error_type, match=message):
            call()
    assert engine.num_generated == 3


def test_curand_rejects_differentiated_parameter():
    with pytest.raises(TypeError, match="mean is being traced"):
        jax.grad(lambda mean: curand.Generator(xp=jnp).normal(1, mean=mean)[0])(1.0)


def create_samplers(**settings):
    """Return functions that each draw 4 samples through a different interface."""
    rng = isorand.default_rng(1, dtype="float32", **settings)
    generator, mtgp32 = curand.Generator(**settings), curand.Generator("mtgp32", **settings)
    engine = qmc.Sobol(4, rng=1, dtype="float32", **settings)
    return [
        lambda: rng.normal(size=4),
        lambda: rng.choice([1.0, 2.0, 3.0], 4).astype("float32"),
        lambda: generator.normal(4),
        lambda: mtgp32.uniform(4),
        lambda: engine.random(1)[0],
    ]


def test_debug_flags_see_no_uninitialised_memory():
    for draw, draw_expected in zip(create_samplers(xp=jnp), create_samplers(), strict=True):
        jnp.full(4, np.nan).block_until_ready()  # leave NaN in the allocators' memory
        np.full(4 + 16, np.nan, "float32")
        with jax.debug_nans(True), jax.debug_infs(True):
            assert_bitwise_equal(draw(), draw_expected())


def test_stateful_draws_raise_under_jit_and_run_under_grad():
    x = jnp.ones(4)
    for draw, draw_expected in zip(create_samplers(xp=jnp), create_samplers(), strict=True):
        with pytest.raises(TypeError, match="repeat"):
            jax.jit(draw)()
        assert_bitwise_equal(jax.grad(lambda x, draw=draw: (x * draw()).sum())(x), draw_expected())


@pytest.mark.parametrize(("default_index", "requested_index"), [(0, 1), (1, 0), (1, 1)])
def test_samples_are_on_requested_cpu_device(default_index, requested_index):
    requested = jax.devices("cpu")[requested_index]
    with jax.default_device(jax.devices("cpu")[default_index]):
        samplers = create_samplers(xp=jnp, device=requested)
        for draw, draw_expected in zip(samplers, create_samplers(), strict=True):
            samples = draw()
            assert samples.devices() == {requested}
            assert_bitwise_equal(samples, draw_expected())
        rng = create_rng(device=requested)
        for child in (pickle.loads(pickle.dumps(rng)), rng.spawn(1)[0]):
            assert child.normal(size=4).devices() == {requested}
        items = jax.device_put(np.float32([0.5, 1]), requested)
        assert rng.permutation(items).devices() == {requested}
        assert isorand.multinomial_counts(items, items).devices() == {requested}


def test_committed_key_or_device_argument_selects_device():
    requested, other = jax.devices("cpu")[1:3]
    key, loc = jax.device_put(jax.random.key(SEED), requested), jax.device_put(ITEMS, other)
    expected = create_reference_rng().normal(ITEMS)
    for rng in (create_rng(key), create_rng(device=requested)):
        samples = rng.normal(loc)
        assert samples.devices() == {requested}
        assert_bitwise_equal(samples, expected)


def test_repeated_calls_hit_plan_cache():
    rng = create_rng()
    for _ in range(2):
        debug.clear_plan_cache()
        for step in range(4):
            rng.normal(float(step), size=5)
        assert debug.get_plan_cache_info().python_hits == 3


def test_cached_calls_distinguish_scalars():
    rng, reference_rng = create_rng(), create_reference_rng()
    for loc in (0.0, 0.0, -0.0, -0.0):
        assert_bitwise_equal(rng.normal(loc, 0.0, 5), reference_rng.normal(loc, 0.0, 5))
        with pytest.raises(ValueError, match="scale must be at least 0"):
            rng.normal(loc, -1.0, 5)
    assert rng.offset == reference_rng.offset
    with pytest.raises(TypeError, match="would repeat"):
        jax.eval_shape(lambda: rng.normal(0.0, 0.0, 5))


def test_cached_calls_take_new_arguments():
    def draw_all(rng, convert):
        for step, number in enumerate([1.0, 0.5, 2, np.float32(0.25), np.int64(3), 1.0]):
            items = convert(ITEMS + step)
            yield rng.normal(items, number)
            yield rng.normal(ITEMS.astype("f8" if step % 2 else "i8") - step, [number] * 6)
            yield rng.integers(-step, 9.0 if step % 2 else 9, 5, dtype="int32")
            yield rng.categorical(logits=items / 9, temperature=number, dtype="int32")
            yield rng.permutation(items)
            yield rng.fold_in(step).normal(size=(4, 6) if step % 2 else (6, 4))

    pairs = draw_all(create_rng(), jnp.asarray), draw_all(create_reference_rng(), np.asarray)
    for actual, expected in zip(*pairs, strict=True):
        assert_bitwise_equal(actual, expected)


def test_cached_calls_report_errors_and_keep_offset():
    rng, x = create_rng(), jnp.asarray(ITEMS)
    rng.normal(x, x, size=(4, 6))
    with pytest.raises(ValueError, match=r"scale=-1.0 at index \(0, 0"):
        rng.normal(x, x - 1, size=(4, 6))
    assert rng.offset == x.size
    rng.offset = 2**64 - 5
    with pytest.raises(OverflowError, match="runs past"):
        rng.normal(x, x, size=(4, 6))
