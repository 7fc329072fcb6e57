"""`compute_moments` against extended-precision statistics of `draw_samples`."""

import math

import numpy as np
import pytest
from helpers.arrays import to_numpy
from helpers.ptx import assemble_kernel
from helpers.reduction_cases import (
    assert_same_moments,
    list_gpu_kernels,
    sample_table_entry,
    sample_walk,
)
from helpers.user_samplers import sample_shifted_gamma
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import isorand
from isorand._core.dispatch import reductions
from isorand._core.dispatch.plan_cache import clear_plan_cache, get_plan_cache_info

TOLERANCES = {"float64": 1e-13, "float32": 1e-6}


def assert_moments_match(moments, samples, tolerance=1e-13, axis=0):
    """The mean's error is relative to the mean distance from the median, plus its own rounding."""
    samples = np.moveaxis(to_numpy(samples), axis, 0).astype(np.longdouble)
    mean, variance, standard_error = map(to_numpy, moments)
    assert (mean.shape, mean.dtype) == (samples.shape[1:], np.float64)
    median = np.sort(samples, axis=0)[len(samples) // 2]
    samples = samples - median
    max_error = tolerance * abs(samples).mean(axis=0) + np.spacing(abs(mean))
    assert (abs(mean - median - samples.mean(axis=0)) <= max_error).all()
    if len(samples) == 1:
        assert np.isnan([variance, standard_error]).all()
        return
    expected_variance = samples.var(axis=0, ddof=1)
    with np.errstate(over="ignore", under="ignore"):
        expected = np.array([expected_variance, np.sqrt(expected_variance / len(samples))], float)
    np.testing.assert_allclose([variance, standard_error], expected, tolerance, atol=1e-323)


def check_reduction(device, sampler, *arguments, sample_count, shape=(), offset=0, dtype="float64"):
    rng, reference = device.create_rng(3, dtype=dtype), device.create_rng(3, dtype=dtype)
    rng.offset = reference.offset = offset
    moments = rng.compute_moments(sampler, *arguments, sample_count=sample_count)
    samples = reference.draw_samples(sampler, *arguments, size=(sample_count, *shape))
    assert_moments_match(moments, samples, TOLERANCES[dtype])
    assert rng.offset == reference.offset
    return moments


@given(st.integers(1, 70) | st.integers(1, 30_000), st.integers(0, 7))
def test_scalar_parameters(device, sample_count, offset):
    check_reduction(
        device, sample_shifted_gamma, 1.5, 0.0, sample_count=sample_count, offset=offset
    )


@given(st.integers(1, 3000), st.integers(2, 45), st.integers(0, 7))
def test_array_parameter(device, sample_count, column_count, offset):
    shapes = device.create_array(np.linspace(0.5, 40, column_count))
    options = {"sample_count": sample_count, "shape": shapes.shape, "offset": offset}
    check_reduction(device, sample_shifted_gamma, shapes, 0.0, **options)


def test_broadcast_parameters(device):
    shapes, shifts = map(device.create_array, ([[1.0], [9.0]], np.arange(6.0)))
    options = {"sample_count": 999, "shape": (2, 3), "offset": 1}
    check_reduction(device, sample_shifted_gamma, shapes, shifts[::-2], **options)


@pytest.mark.parametrize("column_count", [0, 1, 1001])
def test_column_count_extremes(device, column_count):
    shapes = device.create_array(np.linspace(1, 2, column_count))
    check_reduction(device, sample_shifted_gamma, shapes, 0.0, sample_count=3, shape=shapes.shape)


@pytest.mark.parametrize("offset", [2**34 - 5001, 2**64 - 10_001])
def test_counter_carry(device, offset):
    for sampler, *arguments in [(sample_shifted_gamma, 1.5, 0.0), (sample_walk, 3)]:
        check_reduction(device, sampler, *arguments, sample_count=10_000, offset=offset)


def test_several_results(device):
    moments = check_reduction(device, sample_walk, 9, sample_count=70_001, offset=2)
    assert moments.mean.shape == (2,)


def test_batched_keys(device):
    ids, shapes = np.array([[5, 6, 7], [8, 9, 2**40]]), device.create_array([1.0, 2.0, 3.0])
    rng, reference = (device.create_rng().fold_in(device.create_array(ids)) for _ in range(2))
    rng.offset = reference.offset = 3
    moments = rng.compute_moments(sample_shifted_gamma, shapes, 0.0, sample_count=501)
    samples = reference.draw_samples(sample_shifted_gamma, shapes, 0.0, size=(2, 3, 501, 3))
    assert_moments_match(moments, samples, axis=2)
    assert rng.offset == reference.offset
    row_rng = device.create_rng().fold_in(2**40)
    row_rng.offset = 3
    row = row_rng.compute_moments(sample_shifted_gamma, shapes, 0.0, sample_count=501)
    assert_same_moments([field[1, 2] for field in moments], row)


@pytest.mark.parametrize("shift", [1e9, -1e9, 1e14])
def test_mean_far_from_zero(device, shift):
    check_reduction(device, sample_shifted_gamma, 1.0, shift, sample_count=300_000)


def create_tables(dtype):
    """Return the values of discrete distributions that defeat a plain sum of squares."""
    limits, normals = np.finfo(dtype), np.random.default_rng(0).standard_normal(999)
    largest, smallest = float(limits.max), float(limits.smallest_normal)
    return {
        "constant": [0.1],
        "adjacent floats": [1, 1 + limits.eps],
        "full range": [largest, -largest, largest / 3],
        "huge": normals * (largest / 8),
        "squares near overflow": normals * math.sqrt(largest) / 2,
        "tiny": normals * smallest * 2**30,
        "tiny around zero": [0, 0, 0, smallest * 2**30, -smallest * 2**30],
        "heavy tail": 1 / normals**4,
        "every magnitude": np.geomspace(smallest, largest / 2, 999),
        "rare event": [0] * 998 + [0.1],
        "rare zero": [1e6 + 0.1] * 998 + [0],
        "rare outlier": [*normals * smallest * 2**30, largest],
    }


@pytest.mark.parametrize("name", create_tables("float64"))
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_extreme_distributions(device, dtype, name):
    table = device.create_array(create_tables(dtype)[name], dtype)
    check_reduction(device, sample_table_entry, table, len(table), sample_count=50_001, dtype=dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("finite_count", [0, 20_000])
@pytest.mark.parametrize("values", [[np.inf], [-np.inf], [np.inf, -np.inf], [-np.nan]], ids=str)
def test_nonfinite_samples_propagate(device, dtype, finite_count, values):
    table = device.create_array([*values, *[-np.finfo(dtype).max, 1] * finite_count], dtype)
    moments = device.create_rng(dtype=dtype).compute_moments(
        sample_table_entry, table, len(table), sample_count=400_000
    )
    mean = values[0] if values in ([np.inf], [-np.inf]) else np.nan
    assert_same_moments(moments, map(np.float64, (mean, np.nan, np.nan)))


@isorand.define_sampler
def sample_count_variate(rng, mean):
    return rng.poisson(mean * rng.random())


@isorand.define_sampler
def sample_indicator(rng):
    return rng.random() < 0.3


@pytest.mark.parametrize("call", [(sample_count_variate, 30.0), (sample_indicator,)], ids=str)
def test_integer_and_boolean_results(device, call):
    check_reduction(device, *call, sample_count=5000)


def test_float16_samples_are_rounded_first(device):
    table = device.create_array([0.1, 0.2, 1000.3], "float32")
    arguments, options = (sample_table_entry, table, 3), {"dtype": "float16"}
    moments = device.create_rng().compute_moments(*arguments, sample_count=999, **options)
    samples = device.create_rng().draw_samples(*arguments, size=999, **options)
    assert_moments_match(moments, samples, TOLERANCES["float32"])


def reduce_pinned_cases(rng, create_array):
    rng.offset = 5
    return [
        rng.compute_moments(sample_shifted_gamma, 1.5, 0.0, sample_count=600_000),
        rng.compute_moments(sample_shifted_gamma, create_array([1.0, 2, 3]), 0.0, sample_count=7e4),
        rng.compute_moments(sample_walk, 2, sample_count=50_000),
        rng.compute_moments(
            sample_table_entry, create_array([0.1, 7], "float32"), 2, sample_count=1e5, dtype="f4"
        ),
    ]


def test_pinned_bits(device):
    results = reduce_pinned_cases(device.create_rng(), device.create_array)
    words = [float(to_numpy(field).flat[-1]).hex() for x in results for field in x[:2]]
    assert words == [
        "0x1.80290c154ec7ep+0",
        "0x1.81df56adb0344p+0",
        "0x1.807ae61b01302p+1",
        "0x1.807bb77f9167cp+1",
        "0x1.5d1c27c368547p-1",
        "0x1.64a3067f50479p-1",
        "0x1.c5fc222cb295fp+1",
        "0x1.7ce22b544ad47p+3",
    ]


@pytest.mark.parametrize(("threads", "max_group_count"), [(3, 2**19), (1, 2**9), (2, 2**7)])
def test_division_of_work(device, monkeypatch, threads, max_group_count):
    expected = reduce_pinned_cases(isorand.default_rng(0, threads=1), np.array)
    monkeypatch.setattr(reductions, "_MAX_LEAF_GROUP_COUNT", max_group_count)
    monkeypatch.setattr(reductions, "_INITIAL_CPU_SAMPLE_COUNTS", {False: 2**12, True: 2**7})
    clear_plan_cache()
    rng = device.create_rng(threads=threads)
    for actual_moments, expected_moments in zip(
        reduce_pinned_cases(rng, device.create_array), expected, strict=True
    ):
        assert_same_moments(actual_moments, expected_moments)
    assert rng.offset == 5 + 600_000 + 210_000 + 50_000 + 100_000


def test_repeated_call_is_native(device):
    rng = device.create_rng()
    rng.compute_moments(sample_shifted_gamma, 2.0, 0.0, sample_count=100)
    before = get_plan_cache_info()
    moments = rng.compute_moments(sample_shifted_gamma, 3.0, 1.0, sample_count=100)
    assert get_plan_cache_info() == before._replace(native_hits=before.native_hits + 1)
    reference = device.create_rng()
    reference.offset = 100
    assert_moments_match(moments, reference.draw_samples(sample_shifted_gamma, 3.0, 1.0, size=100))


def test_changed_closure():
    value = 1.0
    sampler, rng = isorand.define_sampler(lambda rng: value), isorand.default_rng(0)
    assert [rng.compute_moments(sampler, sample_count=2).mean for _ in range(2)] == [1, 1]
    value = 2.0
    assert rng.compute_moments(sampler, sample_count=2).mean == 2


def test_failed_sample_raises(device):
    rng, table = device.create_rng(), device.create_array(np.ones(999))
    with pytest.raises(IndexError) as expected:
        device.create_rng().draw_samples(sample_table_entry, table, 1000, size=9000)
    with pytest.raises(IndexError) as actual:
        rng.compute_moments(sample_table_entry, table, 1000, sample_count=9000)
    assert (str(actual.value), rng.offset) == (str(expected.value), 0)


def test_failure_outside_the_draw_is_ignored(device):
    table = device.create_array([1.0])
    samples = device.draw_samples(
        "draw_samples", sample_table_entry, table, 2, size=99, check=False
    )
    is_valid = ~np.isnan(samples)
    rng = device.create_rng()
    for offset in np.flatnonzero(is_valid):
        rng.offset = offset
        assert rng.compute_moments(sample_table_entry, table, 2, sample_count=1).mean == 1
    assert 0 < is_valid.sum() < 99


def test_unchecked_integer_failure_is_nan(device):
    rng = device.create_rng()
    moments = rng.compute_moments(sample_count_variate, -1.0, sample_count=99, check=False)
    assert np.isnan(to_numpy(moments.mean))


def test_endless_loop_raises(device):
    @isorand.define_sampler(max_iterations=1000)
    def sample_nothing(rng):
        return isorand.sample_until_accepted(lambda: (x := rng.random(), x > 2))

    rng = device.create_rng()
    with pytest.raises(RuntimeError, match="did not end within 1000 iterations"):
        rng.compute_moments(sample_nothing, sample_count=10**12)
    assert rng.offset == 0


@pytest.mark.parametrize(
    ("arguments", "sample_count", "error", "message"),
    [
        ((sample_walk, 1), 0, ValueError, "sample_count must be at least 1"),
        ((sample_walk, 1), 2.5, ValueError, "sample_count must be an integer"),
        ((sample_walk, 1), "many", TypeError, "sample_count must be an integer"),
        ((sample_walk, 1), 1e15, ValueError, "sample_count must be at most"),
        ((sample_walk, [1] * 300), 1e12, ValueError, r"fewer than 2\*\*48 samples"),
        ((sample_walk,), 1, TypeError, "step_count"),
        ((np.sin,), 1, TypeError, "define_sampler"),
        ((sample_shifted_gamma, -1.0, 0.0), 1e12, ValueError, "shape must be"),
        ((sample_shifted_gamma, [1.0, -1.0], 0.0), 1e12, ValueError, "shape=-1.0"),
        ((sample_shifted_gamma, [1.0, 2.0], [0.0] * 3), 1, ValueError, "must broadcast"),
    ],
)
def test_invalid_arguments(arguments, sample_count, error, message):
    rng = isorand.default_rng(0)
    with pytest.raises(error, match=message):
        rng.compute_moments(*arguments, sample_count=sample_count)
    assert rng.offset == 0


def test_stream_exhaustion():
    rng = isorand.default_rng(0)
    rng.offset = 2**64 - 10**9
    with pytest.raises(OverflowError, match="runs past"):
        rng.compute_moments(sample_walk, 1, sample_count=1e9)


def test_torch_results():
    torch = pytest.importorskip("torch")
    shapes = np.array([1.0, 2.0])
    expected = isorand.default_rng(0).compute_moments(
        sample_shifted_gamma, shapes, 0.0, sample_count=99
    )
    rng = isorand.default_rng(0, xp=torch)
    moments = rng.compute_moments(sample_shifted_gamma, torch.tensor(shapes), 0.0, sample_count=99)
    assert type(moments.mean) is torch.Tensor
    assert_same_moments(moments, expected)


@pytest.mark.gpu
def test_cuda_graph_replay():
    cupy = pytest.importorskip("cupy")
    rng, reference = isorand.default_rng(0, xp=cupy), isorand.default_rng(0)
    arguments, stream = (sample_shifted_gamma, 2.0, 0.0), cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        moments = rng.compute_moments(*arguments, sample_count=1001, check=False)
        with pytest.raises(isorand.CaptureError, match="several launches"):
            rng.compute_moments(*arguments, sample_count=1e12, check=False)
        graph = stream.end_capture()
        for _ in range(2):
            graph.launch()
            assert_same_moments(moments, reference.compute_moments(*arguments, sample_count=1001))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["philox", "ars"])
@pytest.mark.parametrize("result_count", [2, 3], ids=["private tile", "workspace tile"])
def test_frequent_fallbacks_with_several_results(engine, result_count):
    sampler = isorand.define_sampler(
        lambda rng: tuple(rng.standard_gamma(1.1) for _ in range(result_count))
    )
    moments, expected = (
        isorand.default_rng(0, device=x, engine=engine).compute_moments(sampler, sample_count=9001)
        for x in ("cuda", "cpu")
    )
    assert_same_moments(moments, expected)


@pytest.mark.gpu
def test_gpu_without_array_library():
    moments, expected = (
        isorand.default_rng(0, device=x).compute_moments(sample_walk, 2, sample_count=50_000)
        for x in ("cuda", "cpu")
    )
    assert type(moments.mean) is np.ndarray
    assert_same_moments(moments, expected)


@isorand.define_sampler
def sample_call_payoff(rng):
    return np.maximum(np.exp(0.2 * rng.standard_normal() - 0.02) - 1, 0)


@pytest.mark.deep
def test_black_scholes_price(device):
    sample_count = 1e12 if device.name == "cuda" else 1e10
    rng = device.create_rng(dtype="float32")
    mean, _, error = map(float, rng.compute_moments(sample_call_payoff, sample_count=sample_count))
    assert abs(mean - (2 * stats.norm.cdf(0.1) - 1)) < 4 * error
    assert rng.offset == sample_count


@pytest.mark.parametrize(
    ("call", "bins"),
    [
        ((sample_shifted_gamma, np.ones(3), 0.0), None),
        ((sample_walk, 2), None),
        ((sample_shifted_gamma, 1.5, 0.0), (9, (0, 1))),
    ],
    ids=["columns", "workspace tile", "histogram"],
)
def test_ptx_assembles(call, bins, tmp_path):
    for spec in list_gpu_kernels(*call, sample_count=1000, bins=bins):
        assemble_kernel(spec, tmp_path)


@pytest.mark.deep
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_long_strips(device, dtype):
    """With 2**30 samples, each strip has the maximum number of rows."""
    table = device.create_array(create_tables(dtype)["heavy tail"], dtype)
    rng, reference = device.create_rng(dtype=dtype), device.create_rng()
    moments = rng.compute_moments(sample_table_entry, table, len(table), sample_count=2**30)
    counts = sum(
        np.bincount(to_numpy(reference.integers(len(table), size=2**22)), minlength=len(table))
        for _ in range(2**8)
    )
    values = to_numpy(table).astype(np.longdouble)
    mean = np.average(values, weights=counts)
    variance = (counts * (values - mean) ** 2).sum() / (2**30 - 1)
    actual = [float(moments.mean), float(moments.variance)]
    np.testing.assert_allclose(actual, [float(mean), float(variance)], TOLERANCES[dtype])
