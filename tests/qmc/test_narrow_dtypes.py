"""Narrow dtypes and few bits leave no cell empty and no normal biased."""

import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, get_numpy_dtype, to_numpy
from scipy import stats

from isorand.qmc import Halton, LatinHypercube, Sobol


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[1:])
@pytest.mark.parametrize("engine", [LatinHypercube, Sobol, Halton])
def test_normal_is_rounded_quantile_of_float64_point(device, engine, dtype):
    sampler = engine(100, rng=1, xp=device.xp)
    for point_count in (200, 3000):
        expected = stats.norm.ppf(to_numpy(sampler.reset().random(point_count)))
        actual = to_numpy(sampler.reset().normal(point_count, dtype=dtype)).astype(float)
        rounding_error = {"float32": 2**-24, "float16": 2**-11, "bfloat16": 2**-8}[dtype]
        np.testing.assert_allclose(actual, expected, rtol=rounding_error, atol=1e-4)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[2:])
def test_latin_half_types_are_unbiased_with_equal_tails(device, dtype):
    sampler = LatinHypercube(5000, rng=1, xp=device.xp, dtype=dtype)
    normals, points = (to_numpy(x(200)).astype(float) for x in (sampler.normal, sampler.random))
    assert abs(normals.mean()) < 2e-4
    assert normals.min() < -4 and normals.max() > 4
    assert abs(points.mean() - 0.5) < 1e-4
    assert 0 < points.min() < 1e-5


@pytest.mark.parametrize("scramble", [True, False])
@pytest.mark.parametrize(
    ("dtype", "max_count", "suggested_dtype"),
    [("bfloat16", 2**8, "float16"), ("float16", 2**11, "float32"), ("float32", 2**24, "float64")],
)
def test_latin_fills_every_cell_or_raises(device, dtype, max_count, suggested_dtype, scramble):
    dimensions = 1 if dtype == "float32" else 40
    sampler = LatinHypercube(dimensions, scramble=scramble, rng=1, xp=device.xp, dtype=dtype)
    with pytest.raises(ValueError, match=f'at most {max_count} .*dtype="{suggested_dtype}"'):
        sampler.random(max_count + 1)
    assert sampler.num_generated == 0
    for count in (1, max_count * 3 // 4 + 1, max_count - 1, max_count):
        shard = np.s_[:100_000]
        points = to_numpy(sampler.reset().random(count, shard=shard))
        exact_points = to_numpy(sampler.reset().random(count, shard=shard, dtype="float64"))
        assert points.dtype == get_numpy_dtype(dtype)
        assert_bitwise_equal(np.floor(points.astype(float) * count), np.floor(exact_points * count))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
def test_scrambled_sobol_with_few_bits_has_symmetric_normals(device, dtype):
    normals = np.sort(
        to_numpy(Sobol(3, bits=8, rng=1, xp=device.xp).normal(256, dtype=dtype)), axis=0
    )
    expected = stats.norm.ppf((np.arange(256) + 0.5) / 256)
    np.testing.assert_allclose(normals.T, [expected] * 3, atol=2e-6)
