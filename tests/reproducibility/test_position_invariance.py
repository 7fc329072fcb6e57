"""The value at a stream position is independent of call splitting, layout and device."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.devices import Device
from helpers.sampler_cases import CASES, Case
from hypothesis import given
from hypothesis import strategies as st

import isorand

# These cover groups of 4 and 8 elements, one and several primary words, rejection loops, and a
# guide table.
REPRESENTATIVE_CASES = [
    Case("gamma", (0.7, 2.0), "float32"),
    Case("normal", (1.0, 2.0), "float64"),
    Case("bernoulli", (0.4,), "bool"),
    Case("poisson", (4.0,), "int32"),
]
parametrize_cases = pytest.mark.parametrize("case", REPRESENTATIVE_CASES, ids=str)
offsets = st.builds(
    int.__add__, st.sampled_from([0, 2**32 - 99, 2**34 - 99, 2**63]), st.integers(0, 99)
)
shapes = st.lists(st.integers(1, 9) | st.integers(30, 70), min_size=1, max_size=3).map(tuple)


def create_rng_at_offset(device, offset):
    rng = device.create_rng(11)
    rng.offset = offset
    return rng


def draw_reference(case, offset, shape):
    return case.draw_samples(create_rng_at_offset(Device("cpu"), offset), size=shape)


@parametrize_cases
@given(offset=offsets, sizes=st.lists(st.integers(0, 20) | st.integers(0, 20_000), max_size=6))
def test_split_calls_match_single_call(device, case, offset, sizes):
    rng = create_rng_at_offset(device, offset)
    outputs = [to_numpy(case.draw_samples(rng, size=size)) for size in [0, *sizes]]
    assert_bitwise_equal(np.concatenate(outputs), draw_reference(case, offset, sum(sizes)))
    assert rng.offset == offset + sum(sizes)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_fast_and_exact_paths_agree(case):
    """Draws of 3 elements are shorter than one vector step, so all of them use the exact path."""
    rng = isorand.default_rng(11)
    outputs = [case.draw_samples(rng, size=3) for _ in range(2000)]
    assert_bitwise_equal(np.concatenate(outputs), draw_reference(case, 0, 6000))


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.parameters and c.dtype[-2:] != "16"], ids=str
)
def test_array_parameters_match_scalars(device, case):
    dtypes = ["uint64" if case.options else type(value) for value in case.parameters]
    arrays = [device.xp.full(5003, *pair) for pair in zip(case.parameters, dtypes, strict=True)]
    assert_bitwise_equal(
        case.draw_samples(create_rng_at_offset(device, 5), arrays), draw_reference(case, 5, 5003)
    )


@pytest.mark.parametrize("method", sorted({case.method for case in CASES if case.parameters}))
def test_mixed_parameter_array_matches_scalar_draws(device, method):
    cases = [c for c in CASES if c.method == method and not c.options]
    cases = [case for case in cases if case.dtype == cases[0].dtype]
    # Cases vary per element and then in runs, so that a tile can span two regimes.
    size = 2**21 if device.name == "cuda" else 2**15
    draw_integers = np.random.default_rng(0).integers
    case_indices = np.r_[
        draw_integers(len(cases), size=size // 4),
        draw_integers(len(cases), size=size // 2**10).repeat(768),
    ]
    expected = np.choose(case_indices, [draw_reference(case, 0, size) for case in cases])
    columns = zip(*(case.parameters for case in cases), strict=True)
    parameter_arrays = [device.create_array(np.take(column, case_indices)) for column in columns]
    assert_bitwise_equal(
        cases[0].draw_samples(create_rng_at_offset(device, 0), parameter_arrays), expected
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("bounds", [(-1, 5), (-5, 1)])
def test_zero_at_interval_endpoint_has_consistent_sign(device, dtype, bounds):
    low, high = (bound * float(np.finfo(dtype).smallest_subnormal) for bound in bounds)
    expected = isorand.default_rng(0).uniform(low, high, 2000, dtype=dtype)
    actual = device.create_rng().uniform(device.xp.full(2000, low), high, dtype=dtype)
    assert (expected == 0).any()
    assert_bitwise_equal(np.signbit(to_numpy(actual)), np.signbit(expected))
    assert not np.signbit(device.draw_samples("uniform", 0, 0, size=2000, dtype=dtype)).any()


@given(shape=shapes, offset=offsets, data=st.data())
def test_broadcast_parameters_match_expanded_parameters(device, shape, offset, data):
    parameter_shape = [data.draw(st.sampled_from([1, length])) for length in shape]
    loc = np.arange(np.prod(parameter_shape), dtype=float).reshape(parameter_shape)
    expected = create_rng_at_offset(Device("cpu"), offset).normal(
        np.broadcast_to(loc, shape).copy()
    )
    assert_bitwise_equal(
        create_rng_at_offset(device, offset).normal(device.create_array(loc), size=shape), expected
    )


@parametrize_cases
@given(shape=shapes, offset=offsets, data=st.data())
def test_shard_matches_slice_of_full_draw(device, case, shape, offset, data):
    index = tuple(data.draw(st.slices(n) | st.integers(-n, n - 1)) for n in shape)
    rng = create_rng_at_offset(device, offset)
    actual = case.draw_samples(rng, size=shape, shard=index)
    assert_bitwise_equal(actual, draw_reference(case, offset, shape)[(*index, ...)])
    assert rng.offset == offset + np.prod(shape).item()


@parametrize_cases
@pytest.mark.parametrize("width", [512, 1001])
def test_long_rows_at_unaligned_offsets(device, case, width):
    for offset in (0, 3, 2**34 - 2001):
        actual = case.draw_samples(
            create_rng_at_offset(device, offset), size=(9, 1203), shard=np.s_[:, 6 : 6 + width]
        )
        assert_bitwise_equal(actual, draw_reference(case, offset, (9, 1203))[:, 6 : 6 + width])
        generators = [
            device.create_rng(11).fold_in(range(5)),
            *map(isorand.default_rng(11).fold_in, range(5)),
        ]
        for rng in generators:
            rng.offset = offset
        expected_rows = np.stack([case.draw_samples(rng, size=width) for rng in generators[1:]])
        assert_bitwise_equal(case.draw_samples(generators[0], size=(5, width)), expected_rows)


@parametrize_cases
def test_column_shard_at_every_alignment_preserves_adjacent_elements(device, case):
    """The row length is a multiple of every group size, so all rows have one alignment."""
    for offset, start, width in itertools.product((0, 3), range(9), (2, 7, 8)):
        memory, expected = (xp.ones((5, width), case.dtype) for xp in (device.xp, np))
        rng, shard = create_rng_at_offset(device, offset), np.s_[:, start : start + width]
        case.draw_samples(rng, size=(3, 32), shard=shard, out=memory[1:4])
        expected[1:4] = draw_reference(case, offset, (3, 32))[shard]
        assert_bitwise_equal(memory, expected)


def test_shard_accepts_out_and_parameters_in_shard_shape(device):
    loc, shard = np.arange(6000.0).reshape(60, 100), np.s_[..., 13:78]
    out = device.xp.empty((60, 65))
    device.create_rng().normal(
        device.create_array(loc[shard]), size=(60, 100), shard=shard, out=out
    )
    assert_bitwise_equal(out, isorand.default_rng(0).normal(loc)[shard])


def test_shard_of_draw_larger_than_memory(device):
    rng, n = device.create_rng(11), 3 * 10**9
    actual = rng.normal(1.0, 2.0, size=(n, n), shard=np.s_[-2:, -300:])
    assert rng.offset == n * n
    assert_bitwise_equal(
        actual,
        np.stack(
            [draw_reference(REPRESENTATIVE_CASES[1], end - 300, 300) for end in (n * n - n, n * n)]
        ),
    )


@parametrize_cases
@given(shape=shapes, offset=offsets, data=st.data())
def test_values_are_independent_of_output_layout(device, case, shape, offset, data):
    order = data.draw(st.permutations(range(len(shape))))
    slices = tuple(data.draw(st.slices(length)) for length in shape)
    expected = np.ones(shape, case.dtype)
    expected[slices].transpose(order)[...] = draw_reference(
        case, offset, expected[slices].transpose(order).shape
    )
    memory = device.xp.ones(shape, case.dtype)
    out = memory[slices].transpose(order)
    assert case.draw_samples(create_rng_at_offset(device, offset), out=out) is out
    assert_bitwise_equal(memory, expected)


@pytest.mark.parametrize("case", [*REPRESENTATIVE_CASES, Case("random", (), "float16")], ids=str)
@pytest.mark.parametrize("size", [0, 1, 3, 15, 257, 9001])
def test_unaligned_output_preserves_adjacent_elements(device, case, size):
    for start in range(9):
        for offset in (0, 1, 2, 3, 4, 7):
            memory, expected = (xp.ones(size + 20, case.dtype) for xp in (device.xp, np))
            case.draw_samples(
                create_rng_at_offset(device, offset), out=memory[start : start + size]
            )
            expected[start : start + size] = draw_reference(case, offset, size)
            assert_bitwise_equal(memory, expected)


def test_offset_advances_by_element_count(device):
    rng = device.create_rng(11)
    rng.gamma(0.1, size=7), rng.bernoulli(size=(2, 3)), rng.integers(10**15), rng.bits(5, "uint64")
    assert rng.offset == 19
    assert_bitwise_equal(
        REPRESENTATIVE_CASES[1].draw_samples(rng, size=50),
        draw_reference(REPRESENTATIVE_CASES[1], 19, 50),
    )


@pytest.mark.parametrize("size", [2**31, 2**32 + 5])
def test_sizes_exceeding_32_bits(device, size):
    out = device.xp.empty(size, "uint8")
    out[-999:] = 255
    device.create_rng(11).integers(0, 255, out=out)
    tail = create_rng_at_offset(Device("cpu"), size - 999).integers(0, 255, size=999, dtype="uint8")
    assert_bitwise_equal(out[-999:], tail)
    assert (to_numpy(out[:5]) != tail[-5:]).any()


@pytest.mark.parametrize("row_count", [2**15 - 2**5, 2**15 + 1])
def test_strided_draws_with_indices_near_31_bits(device, row_count):
    shape, low = (row_count, 2**16 + 1), (np.arange(row_count) % 99).astype("uint8")[:, None]
    out = device.xp.empty(shape, "uint8")
    options = {"size": (row_count, 2**17), "shard": np.s_[:, : shape[1]], "out": out}
    device.create_rng(11).integers(device.create_array(low), 255, **options)
    for row in (0, row_count // 2, row_count - 1):
        rng = create_rng_at_offset(Device("cpu"), row * 2**17)
        assert_bitwise_equal(out[row], rng.integers(row % 99, 255, size=shape[1], dtype="uint8"))


@parametrize_cases
@pytest.mark.parametrize("shape", [(3001, 1003), (17, 200_001), (200_001, 17)])
def test_large_strided_and_transposed_outputs(device, case, shape):
    offset, (row_count, column_count) = 2**34 - 10**6 - 1, shape
    expected = draw_reference(case, offset, shape)
    for memory_shape, create_view in [
        ((column_count, row_count), np.transpose),
        ((row_count, column_count + 6), lambda x: x[:, 3:-3]),
        ((row_count, 2 * column_count), lambda x: x[:, ::2]),
    ]:
        actual_memory, expected_memory = (
            xp.ones(memory_shape, case.dtype) for xp in (device.xp, np)
        )
        case.draw_samples(create_rng_at_offset(device, offset), out=create_view(actual_memory))
        create_view(expected_memory)[...] = expected
        assert_bitwise_equal(actual_memory, expected_memory)


def test_draw_past_end_of_stream_raises(device):
    rng = create_rng_at_offset(device, 2**64 - 6)
    rng.random(2)
    with pytest.raises(OverflowError, match="runs past"):
        rng.random(4)
    assert rng.random(3).shape == (3,)


def test_concurrent_draws_use_disjoint_positions(device):
    rng, sizes = device.create_rng(3), [1, 17, 5000, 300_000] * 40
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda size: to_numpy(rng.bits(size, "uint64")), sizes))
    expected = isorand.default_rng(3).bits(sum(sizes), "uint64")
    assert_bitwise_equal(np.sort(np.concatenate(outputs)), np.sort(expected))


@pytest.mark.parametrize("order", [(2, 1, 0), (0, 2, 1), (1, 2, 0), (1, 0, 2)])
@pytest.mark.parametrize("shape", [(17, 20, 301), (40, 33, 16)])
def test_permuted_output_axes_match_c_order_draw(device, shape, order):
    p = np.linspace(0.1, 0.9, shape[2])
    for method, dtype in (("bernoulli", "bool"), ("gamma", "float64")):
        for derive_generator in (lambda rng: rng, lambda rng: rng.fold_in(range(shape[0]))):
            rng = derive_generator(device.create_rng())
            reference = derive_generator(isorand.default_rng(0))
            rng.offset = reference.offset = 3
            memory = device.xp.zeros([shape[axis] for axis in order], dtype)
            out = memory.transpose(np.argsort(order).tolist())
            getattr(rng, method)(device.create_array(p), out=out)
            assert_bitwise_equal(out, getattr(reference, method)(p, size=shape))
