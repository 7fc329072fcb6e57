"""Lazy draws with Dask's `array.query-planning`, which must be set before Dask is imported."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.subprocesses import run_in_subprocess
from helpers.user_samplers import sample_shifted_gamma

import isorand

da = pytest.importorskip("dask.array")
isorand_dask = pytest.importorskip("isorand.dask")

MATRIX = np.arange(1.0, 36).reshape(7, 5)
CALLS = [
    lambda rng, convert: rng.normal(convert(MATRIX), convert(MATRIX[:, :1])),
    lambda rng, convert: rng.poisson(rng.gamma(convert(MATRIX))),
    lambda rng, convert: rng.dirichlet(convert(MATRIX), (4, 7)),
    lambda rng, convert: rng.choice(convert(MATRIX), (4, 6), axis=1),
    lambda rng, convert: rng.draw_samples(sample_shifted_gamma, convert(MATRIX), 1.0),
]


def check_lazy_parameters():
    assert da.array_expr_enabled()
    rng, reference = isorand_dask.default_rng(1), isorand.default_rng(1)
    for call in CALLS:
        actual = call(rng, lambda x: da.from_array(x, 2))
        assert_bitwise_equal(actual.compute(), call(reference, np.asarray))
    actual, expected = (
        generator.compute_moments(sample_shifted_gamma, shape, 1.0, sample_count=100)
        for generator, shape in [(rng, da.from_array(MATRIX, 2)), (reference, MATRIX)]
    )
    assert_bitwise_equal(actual.compute().mean, expected.mean)
    x = da.random.default_rng(isorand.default_rng(1)).normal(size=5, chunks=5)
    assert_bitwise_equal(x.compute(), isorand.default_rng(1).spawn(1)[0].normal(size=5))


def test_lazy_parameters_match_eager_draws():
    run_in_subprocess(check_lazy_parameters, DASK_ARRAY__QUERY_PLANNING=True, ISORAND_TIER="")
