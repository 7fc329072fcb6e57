"""Intervals whose bounds fit the dtype, although their width does not."""

import ml_dtypes
import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, get_numpy_dtype
from helpers.reference_cdfs import create_reference_distribution
from helpers.statistical_assertions import assert_fits_distribution

SAMPLE_COUNT = 50_000


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("method", "unit_parameters"),
    [
        ("uniform", (-1, 1)),
        ("uniform", (-0.25, 1)),
        ("triangular", (-1, 1, 1)),
        ("triangular", (-1, -0.5, 0.75)),
        ("truncated_normal", (0.5, 1, -1, 1)),
    ],
)
def test_interval_wider_than_dtype_maximum(device, method, unit_parameters, dtype):
    scale = float(ml_dtypes.finfo(get_numpy_dtype(dtype)).max)
    parameters = [x * scale for x in unit_parameters]
    samples = device.draw_samples(method, *parameters, size=SAMPLE_COUNT, dtype=dtype)
    arrays = [device.xp.full(SAMPLE_COUNT, x) for x in parameters]
    assert_bitwise_equal(device.draw_samples(method, *arrays, dtype=dtype), samples)
    distribution, unit_samples = (
        create_reference_distribution(method, *unit_parameters),
        samples.astype(float) / scale,
    )
    low, high = distribution.support()
    assert low < unit_samples.min() < unit_samples.max() < high
    if samples.itemsize > 2:
        assert_fits_distribution(unit_samples, distribution)
    else:  # rounding to a half type is coarser than the bins
        quantiles = np.linspace(0.01, 0.99, 50)
        actual = distribution.cdf(np.quantile(unit_samples, quantiles))
        np.testing.assert_allclose(actual, quantiles, atol=0.02)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
def test_wide_uniform_equals_scaled_narrow_uniform(device, dtype):
    high = float(np.finfo(dtype).max)
    narrow_samples = device.draw_samples(
        "uniform", -high / 4, high / 4, size=SAMPLE_COUNT, dtype=dtype
    )
    wide_samples = device.draw_samples("uniform", -high, high, size=SAMPLE_COUNT, dtype=dtype)
    assert_bitwise_equal(wide_samples, narrow_samples * 4)
