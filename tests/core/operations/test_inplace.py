"""An elementwise draw whose `out` is one of its parameters, compared with a separate `out`."""

import tracemalloc

import numpy as np
import pytest
import torch
from helpers.arrays import assert_bitwise_equal, get_numpy_dtype, to_numpy
from helpers.dispatch_paths import expect_native_hits
from helpers.guarded_memory import allocate_guarded_pages
from helpers.sampler_cases import CASES, OFFSET, Case

import isorand

ELEMENT_COUNT = 40_003  # several tiles on either device, and a partial step
BUFFER_SHAPE = 131, 1203
# For each layout: a function that selects `x` from a buffer, and options of the draw.
LAYOUTS = {
    "contiguous": (lambda buffer: buffer.reshape(-1)[1:], {}),
    "reversed": (lambda buffer: buffer.reshape(-1)[::-3], {}),
    "padded rows": (lambda buffer: buffer[:, 3:-4], {}),
    "transposed": (lambda buffer: buffer.T, {}),
    "long shard rows": (lambda buffer: buffer, {"size": (131, 2001), "shard": np.s_[:, 5:1208]}),
    "short shard rows": (
        lambda buffer: buffer.reshape(-1, 3),
        {"size": (131 * 401, 7), "shard": np.s_[:, 2:5]},
    ),
}
# Between them: rejections, failed speculation, every element size, and a change of dtype.
QUICK_CASES = [
    (Case("normal", (0.1, 3.3), "float64"), 0),
    (Case("normal", (0.1, 3.3), "bfloat16"), 1),
    (Case("gamma", (1.1, 2.0), "float32"), 0),
    (Case("poisson", (20.0,), "int32"), 0),
    (Case("integers", (0, 100), "uint8"), 1),
]


def create_parameter(value, dtype, shape):
    """Return values up to `value`, in a dtype whose element size is that of `dtype`."""
    dtype = get_numpy_dtype(dtype)
    if dtype.kind in "iu" and isinstance(value, float):
        dtype = np.dtype(f"f{dtype.itemsize}")
    return (value * np.random.default_rng(0).uniform(0.5, 1, shape)).astype(dtype)


def compare_draws(device, case, index, values, select=lambda x: x, ids=None, **options):
    """Draw into the parameter `index`, and compare the whole buffer with a separate draw's."""
    buffer, expected = device.create_array(values.copy()), device.create_array(values.copy())
    x, dtype = select(buffer), get_numpy_dtype(case.dtype)
    parameters = [x if i == index else value for i, value in enumerate(case.parameters)]
    for destination in (expected, buffer):
        rng = device.create_rng() if ids is None else device.create_rng().fold_in(ids)
        rng.offset = 3  # not the start of a Philox block
        case.draw_samples(rng, parameters, out=select(destination.view(dtype)), **options)
    assert_bitwise_equal(buffer, expected)


@pytest.mark.parametrize(("case", "index"), QUICK_CASES, ids=str)
def test_values_equal_separate_draw(device, case, index):
    for count in (1, 7, 8, 9, 257, ELEMENT_COUNT):
        values = create_parameter(case.parameters[index], case.dtype, count)
        compare_draws(device, case, index, values)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("case", "index"),
    [x if i == 2 else pytest.param(*x, marks=pytest.mark.deep) for i, x in enumerate(QUICK_CASES)],
    ids=str,
)
def test_layouts_equal_separate_draw(device, case, index, layout):
    select, options = LAYOUTS[layout]
    values = create_parameter(case.parameters[index], case.dtype, BUFFER_SHAPE)
    compare_draws(device, case, index, values, select, **options)


@pytest.mark.deep
@pytest.mark.parametrize("case", [case for case in CASES if case.parameters], ids=str)
def test_samplers_match_separate_draw(device, case):
    itemsize, compared_count = get_numpy_dtype(case.dtype).itemsize, 0
    for index, value in enumerate(case.parameters):
        integer_code = f"{'i' if value < 0 else 'u'}{itemsize}"
        float_code = f"f{max(itemsize, 2)}"
        with np.errstate(over="ignore"):
            is_integer = isinstance(value, int) and abs(value) < 2 ** (8 * itemsize - 1)
            values = np.full(ELEMENT_COUNT, value, integer_code if is_integer else float_code)
        if values.itemsize == itemsize and np.isfinite(values[0]) == np.isfinite(float(value)):
            compare_draws(device, case, index, values, check=False)
            compared_count += 1
    if not compared_count:
        pytest.skip(f"no parameter fits in {itemsize} bytes")


def test_batched_keys_equal_separate_draw(device):
    case, values = QUICK_CASES[2][0], create_parameter(1.1, "float32", (3001, 5))
    compare_draws(device, case, 0, values, ids=device.create_array(np.arange(3001)))


def test_threads_and_counter_carry_equal_separate_draw(device):
    x = device.create_array(create_parameter(1.1, "float32", 600_001))
    rng = device.create_rng(threads=2)
    rng.offset = OFFSET
    expected = rng.gamma(x, dtype="float32")
    rng.offset = OFFSET
    assert_bitwise_equal(rng.gamma(x, out=x), expected)


def test_output_may_be_two_parameters(device):
    x = device.create_array(create_parameter(2.0, "float64", ELEMENT_COUNT))
    expected = device.create_rng().normal(x, x)
    assert_bitwise_equal(device.create_rng().normal(x, x, out=x), expected)


def test_inexact_overlap_of_another_parameter_equals_separate_draw(device):
    x = device.create_array(create_parameter(2.0, "float64", ELEMENT_COUNT))
    for _ in range(2):
        x[...] = abs(x)
        expected = device.create_rng().normal(x, x[:1])
        assert_bitwise_equal(device.create_rng().normal(x, x[:1], out=x), expected)


@pytest.mark.parametrize("library_name", ["default", "torch"])
def test_in_place_and_separate_draws_alternate_natively(device, library_name):
    values = create_parameter(2.0, "float64", ELEMENT_COUNT)
    convert = torch.from_dlpack if library_name == "torch" else lambda array: array

    def draw_each_way(count):
        outputs = []
        for index in range(3):
            arrays = [convert(device.create_array(values[:count].copy())) for _ in range(3)]
            outputs.append(device.create_rng().normal(*arrays[:2], out=arrays[index]))
        return outputs

    draw_each_way(100), draw_each_way(100)  # native code cannot read the first tensor of a process
    with expect_native_hits():
        into_loc, into_scale, expected = draw_each_way(ELEMENT_COUNT)
    assert_bitwise_equal(into_loc, expected)
    assert_bitwise_equal(into_scale, expected)


def test_draw_allocates_no_temporary_array():
    rng, x = isorand.default_rng(0), np.zeros(10**6)
    rng.normal(x, 0.1, out=x)
    tracemalloc.start()
    rng.normal(x, 0.1, out=x)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100_000


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("flat_indices", [[0], [-1], [5001, 4000, 30_000]], ids=str)
def test_failed_check_leaves_output_unchanged(device, layout, flat_indices):
    (select, options), rng = LAYOUTS[layout], device.create_rng()
    values = create_parameter(1.1, "float32", BUFFER_SHAPE)
    x = select(device.create_array(values.copy()))
    device.create_rng().gamma(x, out=x, **options)  # the failing call then starts in native code
    select(values).flat[flat_indices] = -2
    buffer = device.create_array(values.copy())
    with pytest.raises(ValueError, match="shape must") as expected:
        rng.gamma(select(buffer), out=x, **options)
    with pytest.raises(ValueError, match="shape must") as actual:
        rng.gamma(select(buffer), out=select(buffer), **options)
    assert (str(actual.value), rng.offset) == (str(expected.value), 0)
    assert_bitwise_equal(buffer, values)


def test_invalid_second_parameter_leaves_output_unchanged(device):
    x, scale = device.create_array(np.arange(999.0)), device.create_array(np.ones(999))
    scale[-1] = -1
    for argument in (scale, -1.0):
        with pytest.raises(ValueError, match="scale must"):
            device.create_rng().normal(x, argument, out=x)
        assert_bitwise_equal(x, np.arange(999.0))


def test_unchecked_invalid_elements_become_nan(device):
    values = create_parameter(1.1, "float32", ELEMENT_COUNT)
    values[::97] = -1
    compare_draws(device, QUICK_CASES[2][0], 0, values, check=False)
    x = device.create_array(values.copy())
    device.create_rng().gamma(x, out=x, check=False)
    np.testing.assert_array_equal(np.isnan(to_numpy(x)), values < 0)


def test_plan_runs_in_place(device):
    x, rng = device.create_array(np.zeros(999)), isorand.default_rng(0)
    plan = isorand.Plan("normal", size=999, dtype="float64", seed=0, device=device.name, loc=x)
    expected = np.zeros(999)
    for _ in range(3):
        expected = rng.normal(expected)
        assert_bitwise_equal(plan.run(x), expected)


def test_memory_accesses_stay_in_bounds():
    page = allocate_guarded_pages(1).view("float64")
    for count in (1, 3, 33, 511):
        for x in (page[:count], page[-count:]):
            x[:] = 1
            expected = isorand.default_rng(0).normal(1, size=count)
            assert_bitwise_equal(isorand.default_rng(0).normal(x, out=x), expected)


@pytest.mark.gpu
def test_unchecked_draw_replays_in_cuda_graph():
    rng, reference_rng = isorand.default_rng(0, xp=torch, device="cuda"), isorand.default_rng(0)
    x, graph = torch.zeros(9999, dtype=torch.float64, device="cuda"), torch.cuda.CUDAGraph()
    rng.normal(x, 0.5, out=x, check=False)  # the captured call then starts in native code
    with torch.cuda.graph(graph):
        rng.normal(x, 0.5, out=x, check=False)
    expected = reference_rng.normal(np.zeros(9999), 0.5)
    for _ in range(2):
        graph.replay()
        expected = reference_rng.normal(expected, 0.5)
        assert_bitwise_equal(x, expected)
