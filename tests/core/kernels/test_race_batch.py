"""The CPU's fast path for many samples: its bounds, and its equality with the exact path."""

import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.compound_cases import create_normals
from helpers.devices import Device
from helpers.token_reference import draw_reference_token

import isorand
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import U32, where
from isorand._core.dtypes import FLOAT32
from isorand._core.kernels.race_batch import estimate_max_exponential, estimate_max_rate


def compute_bound(_, prefix, is_rate):
    prefix = prefix.convert_to(U32)
    return where(is_rate != 0, estimate_max_rate(prefix), estimate_max_exponential(prefix))


def test_bounds_hold_for_every_prefix():
    parameters = dict.fromkeys(["prefix", "is_rate"], ParameterKind.INTEGER)
    distribution = Distribution("batch_bound", compute_bound, parameters, dtypes=(FLOAT32,))
    prefixes = np.arange(2**16)
    exponential_bounds, rate_bounds = (
        Device("cpu").run_distribution(distribution, prefixes, is_rate, dtype="float32")
        for is_rate in (0, 1)
    )
    exponentials = -(2**16) * np.log1p(-prefixes[1:] / 2**16)
    assert rate_bounds[0] == np.inf
    assert (rate_bounds[1:] * exponentials >= 1 - 2**-21).all()
    assert (exponential_bounds[:-1] >= exponentials * (1 + 2**-15 + 2**-17)).all()


def assert_paths_are_equal(sample_count, engine="philox", **arguments):
    """A shard of every second position has no runs, and so takes only the exact path."""
    size = sample_count, 2
    samples = isorand.default_rng(0, engine=engine).categorical(size=size, **arguments)
    expected = isorand.default_rng(0, engine=engine).categorical(
        size=size, shard=np.s_[:, :1], **arguments
    )
    assert_bitwise_equal(samples[:, :1], expected)


@pytest.mark.parametrize("length", [2, 5, 32, 33, 700, 1100, 50_257, 2**21, 2**21 + 1])
def test_fast_path_equals_exact_path(length):
    """Each level meets prefixes of 0 and 65535, with weights that are normal, subnormal or 0."""
    for deviation in (1, 40):
        weights = np.exp(deviation * create_normals(length, length))
        weights[2::3] = 0
        assert_paths_are_equal(300_000 if length < 2**21 else 10_000, weights=weights)


@pytest.mark.deep
@pytest.mark.parametrize("engine", ["philox", "ars"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("settings", [{}, {"top_k": 3, "temperature": 0.7}])
def test_fast_path_equals_exact_path_for_logits(engine, dtype, settings):
    for length in (1, 3, 9, 31, 100, 5000, 200_000):
        logits = (3 * create_normals(length, length)).astype(dtype)
        for sample_count in (50, 10**6):
            assert_paths_are_equal(sample_count, engine, logits=logits, **settings)


@pytest.mark.parametrize("length", [3, 300])
@pytest.mark.parametrize("sample_count", [10, 50])
def test_rows_and_streams_change_within_a_batch(length, sample_count):
    weights, rng = np.exp(create_normals(0, 7, 1, length)), isorand.default_rng(0)
    rng.offset = start = 2**32 - 11  # the counter's high word changes too
    for generator, streams, row_stride in (
        (rng, [rng] * 7, sample_count),
        (rng.fold_in(np.arange(7)), [rng.fold_in(i) for i in range(7)], 0),
    ):
        generator.offset = start
        expected = [
            [draw_reference_token(x, start + i * row_stride + j, row) for j in range(sample_count)]
            for i, (x, (row,)) in enumerate(zip(streams, weights, strict=True))
        ]
        assert generator.categorical(weights, size=(7, sample_count)).tolist() == expected
