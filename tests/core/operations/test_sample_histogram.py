"""`compute_histogram` against `np.histogram` of `draw_samples`."""

import warnings

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, to_numpy
from helpers.reduction_cases import assert_same_histogram, sample_table_entry, sample_walk
from helpers.user_samplers import sample_shifted_gamma
from hypothesis import given
from hypothesis import strategies as st

import isorand
from isorand._core.dispatch import reductions


def assert_histogram_matches(histogram, samples, axis=0, **bins):
    samples = np.moveaxis(to_numpy(samples), axis, -1)
    counts, edges = map(to_numpy, histogram)
    assert counts.shape[:-1] == samples.shape[:-1]
    outside_counts = histogram.below_count, histogram.above_count, histogram.nonfinite_count
    outside_counts = np.stack([*map(to_numpy, outside_counts)], axis=-1)
    for index in np.ndindex(samples.shape[:-1]):
        row = samples[index]
        expected_counts, expected_edges = np.histogram(row, **bins)
        assert_bitwise_equal(counts[index], expected_counts)
        assert_bitwise_equal(edges, expected_edges)
        finite = row[np.isfinite(row)]
        expected = [(finite < edges[0]).sum(), (finite > edges[-1]).sum()]
        expected.append(len(row) - expected_counts.sum() - sum(expected))
        assert outside_counts[index].tolist() == expected


def check_histogram(device, *arguments, sample_count, shape=(), offset=0, dtype=None, **bins):
    rng, reference = device.create_rng(3), device.create_rng(3)
    rng.offset = reference.offset = offset
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        histogram = rng.compute_histogram(
            *arguments, sample_count=sample_count, dtype=dtype, **bins
        )
    samples = reference.draw_samples(*arguments, size=(sample_count, *shape), dtype=dtype)
    assert_histogram_matches(histogram, samples, **bins)
    assert rng.offset == reference.offset
    assert [x.filename for x in caught] == [__file__] * bool(histogram.nonfinite_count.any())
    return histogram


@given(st.integers(1, 70) | st.integers(1, 30_000), st.integers(0, 7), st.integers(1, 300))
def test_scalar_parameters(device, sample_count, offset, bin_count):
    options = {"sample_count": sample_count, "offset": offset, "bins": bin_count}
    check_histogram(device, sample_shifted_gamma, 1.5, 0.0, range=(0.25, 4), **options)


@given(st.integers(1, 3000), st.integers(2, 9), st.integers(0, 7), st.sampled_from([7, 5000]))
def test_array_parameter(device, sample_count, column_count, offset, bin_count):
    """With 5000 bins, some columns are outside a worker's local counts."""
    shapes = device.create_array(np.linspace(0.5, 9, column_count))
    options = {"sample_count": sample_count, "shape": shapes.shape, "offset": offset}
    check_histogram(
        device, sample_shifted_gamma, shapes, 0.0, bins=bin_count, range=(1, 9), **options
    )


def test_several_results_and_batched_keys(device):
    ids, bins = device.create_array(np.arange(300)), {"bins": 30, "range": (-3, 3)}
    rng, reference = (device.create_rng().fold_in(ids) for _ in range(2))
    histogram = rng.compute_histogram(sample_walk, 4, sample_count=101, **bins)
    samples = reference.draw_samples(sample_walk, 4, size=(300, 101))
    assert_histogram_matches(histogram, samples, axis=1, **bins)


BINS = [
    {"bins": 200, "range": (0, 80)},
    {"bins": 7, "range": (0.1, 0.8)},
    {"bins": 7, "range": (np.float64(0.1), np.float64(0.8))},
    {"bins": 3, "range": (5, 5)},
    {"bins": 10, "range": (-1e38, 1e38)},
    {"bins": 10, "range": (0, 1e-40)},
    {"bins": [-0.3, 0.1, 0.1, 0.7, 1e300]},
    {"bins": [-1e300, -1e299]},
    {"bins": [0, 1, 5, 5]},
    {"bins": [-np.inf, 0, np.inf]},
    {"bins": np.geomspace(1e-3, 1e3, 50, dtype="float32")},
]


@pytest.mark.parametrize("bins", BINS, ids=range(len(BINS)))
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_samples_at_edges(device, dtype, bins):
    with np.errstate(over="ignore"):
        edges = np.histogram_bin_edges(np.empty(0, dtype), **bins).astype(dtype)
        neighbors = [np.nextafter(edges, np.dtype(dtype).type(x)) for x in (-np.inf, np.inf)]
    largest = np.finfo(dtype).max
    extremes = [-0.0, -largest, largest, -np.inf, np.inf, np.nan]
    table = device.create_array(np.concatenate([edges, *neighbors, extremes]), dtype)
    arguments = sample_table_entry, table, len(table)
    check_histogram(device, *arguments, sample_count=20_000, dtype=dtype, **bins)


def test_integer_samples(device):
    table = device.create_array(np.arange(-2, 60))
    check_histogram(device, sample_table_entry, table, 62, sample_count=999, bins=49, range=(0, 49))


def test_edges_on_the_device(device):
    table, edges = device.create_array([0.5, 1.5, 2.5]), device.create_array([0.0, 1.0, 2.0])
    actual, expected = (
        device.create_rng().compute_histogram(sample_table_entry, table, 3, sample_count=99, bins=x)
        for x in (edges, [0.0, 1.0, 2.0])
    )
    assert_same_histogram(actual, expected)


def test_returned_edges_are_a_copy(device):
    for _ in range(2):
        arguments = sample_shifted_gamma, 1.5, 0.0
        check_histogram(device, *arguments, sample_count=9, bins=2, range=(0, 1)).edges[:] = 7


def test_division_of_work(device, monkeypatch):
    monkeypatch.setattr(reductions, "_MAX_LEAF_GROUP_COUNT", 2**7)
    arguments = sample_shifted_gamma, 1.5, 0.0
    check_histogram(device, *arguments, sample_count=200_003, offset=3, bins=9, range=(1, 3))


@pytest.mark.parametrize(
    ("bins", "bounds", "error", "message"),
    [
        (10, None, TypeError, r"range must be \(lower, upper\)"),
        (10, (0, "1"), TypeError, "range must be two real numbers"),
        (10, (1, 0), ValueError, "max must be larger than min"),
        (10, (0, np.inf), ValueError, "not finite"),
        (10, (-1e308, 1e308), ValueError, "finite|Too many bins"),
        (10, (1, 1 + 1e-15), ValueError, "Too many bins"),
        (0, (0, 1), ValueError, "bins must be at least 1"),
        (2**22 + 1, (0, 1), ValueError, "bins must be at most 4194304"),
        ("auto", (0, 1), TypeError, "bins must be an integer"),
        ([0, 1], (0, 1), ValueError, "range must be None"),
        ([0], None, ValueError, "2 to 4194305 edges"),
        ([[0, 1]], None, ValueError, "one axis"),
        (["a", "b"], None, TypeError, "real edges"),
        ([0, 2, 1], None, ValueError, r"bins\[1\]=2 and bins\[2\]=1"),
        ([0, np.nan], None, ValueError, "NaN"),
        ([0, 2**53], None, ValueError, r"below 2\*\*53"),
    ],
)
def test_invalid_bins(bins, bounds, error, message):
    rng = isorand.default_rng(0)
    with pytest.raises(error, match=message):
        rng.compute_histogram(sample_walk, 1, sample_count=9, bins=bins, range=bounds)
    assert rng.offset == 0
