"""Samplers at extreme random words and extreme parameter values."""

import ml_dtypes
import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, get_numpy_dtype
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from isorand._core.distributions.bernoulli import BERNOULLI
from isorand._core.distributions.exponential import (
    STANDARD_EXPONENTIAL,
    STANDARD_EXPONENTIAL_BY_INVERSION,
)
from isorand._core.distributions.normal import STANDARD_NORMAL
from isorand._core.distributions.uniform import RANDOM

MAX_WORD = 2**32 - 1
# Long enough to cover both the vectorised loop and its remainder.
EXTREME_WORDS = {
    "primary_words": [0, MAX_WORD, 2**31, 2**31 - 1] * 130,
    "retry_words": [0] * 260 + [MAX_WORD] * 260,
}
parametrize_float_dtypes = pytest.mark.parametrize("dtype", FLOAT_DTYPES)


@parametrize_float_dtypes
def test_random_is_in_open_interval_and_unbiased(device, dtype):
    x = device.sample_with_words(RANDOM, **EXTREME_WORDS, dtype=dtype).astype(float)
    assert 0 < x.min() < 1e-7
    assert 0.99 < x.max() < 1
    equispaced_words = np.arange(2**11, 2**32, 2**12)
    assert (
        abs(
            device.sample_with_words(RANDOM, primary_words=equispaced_words, dtype=dtype)
            .astype(float)
            .mean()
            - 0.5
        )
        < 1e-5
    )


@parametrize_float_dtypes
def test_normal_is_finite_and_never_zero(device, dtype):
    x = device.sample_with_words(STANDARD_NORMAL, **EXTREME_WORDS, dtype=dtype).astype(float)
    assert np.isfinite(x).all()
    assert dtype == "float16" or x.all()


def test_float32_normal_tail_exceeds_32_bit_resolution(device):
    x = device.sample_with_words(
        STANDARD_NORMAL,
        primary_words=[0, MAX_WORD, 0],
        retry_words=[0, 0, MAX_WORD],
        dtype="float32",
    )
    three_word_limit, one_word_limit = stats.norm.isf([2.0**-97, 2.0**-32])
    np.testing.assert_allclose(x, [three_word_limit, -three_word_limit, one_word_limit], rtol=1e-6)


def test_bfloat16_normal_has_tails(device):
    assert (
        abs(device.draw_samples("normal", size=10**6, dtype="bfloat16").astype(float)).max() > 4.3
    )


@parametrize_float_dtypes
@pytest.mark.parametrize(
    "distribution", [STANDARD_EXPONENTIAL, STANDARD_EXPONENTIAL_BY_INVERSION], ids=str
)
def test_exponential_is_positive_and_finite(device, distribution, dtype):
    x = device.sample_with_words(distribution, **EXTREME_WORDS, dtype=dtype).astype(float)
    assert 0 < x.min() < 1e-7
    assert x.max() < np.inf
    assert x.max() > 60 or (distribution, dtype) == (STANDARD_EXPONENTIAL, "float64")


def test_bernoulli_at_extreme_probabilities(device):
    assert not device.sample_with_words(BERNOULLI, 0.0, **EXTREME_WORDS).any()
    assert device.sample_with_words(BERNOULLI, 1.0, **EXTREME_WORDS).all()
    rare_samples = device.sample_with_words(
        BERNOULLI, 1e-10, primary_words=[0, 0, 1], retry_words=[0, 2**20, 0]
    )
    assert rare_samples.tolist() == [True, False, False]
    assert np.count_nonzero(device.draw_samples("bernoulli", 1e-10, size=10**8)) <= 2


@parametrize_float_dtypes
@given(low=st.floats(-6e4, 6e4), width=st.floats(0, 5e3) | st.floats(0, 1e-3))
def test_uniform_is_in_open_interval_or_equals_low(device, dtype, low, width):
    high, element_dtype = low + width, get_numpy_dtype(dtype)
    x = device.draw_samples("uniform", low, high, size=300, dtype=dtype).astype(float)
    nearest = np.array(low, "float64" if dtype == "float64" else "float32").astype(element_dtype)
    next_above_low = (
        nearest if float(nearest) > low else np.nextafter(nearest, np.array(np.inf, element_dtype))
    )
    if float(next_above_low) < high:
        assert low < x.min() <= x.max() < high
    else:
        assert (x == float(nearest)).all()


@parametrize_float_dtypes
def test_degenerate_and_extreme_parameters(device, dtype):
    def sample_method(method, *parameters):
        return device.draw_samples(method, *parameters, size=1000, dtype=dtype).astype(float)

    limits = np.finfo("float64" if dtype == "float64" else "float32")
    largest, smallest = float(limits.max), float(limits.smallest_subnormal)
    assert (sample_method("normal", 3, 0) == 3).all()
    assert (sample_method("lognormal", 0, 0) == 1).all()
    for samples in (
        sample_method("exponential", 0),
        sample_method("gamma", 0),
        sample_method("gamma", -0.0),
        sample_method("gamma", 2, 0),
    ):
        assert not samples.any()
    assert (sample_method("exponential", smallest) > 0).all()
    for a in (smallest, 1, largest):
        for b in (0, smallest, largest):
            assert not np.isnan(
                [sample_method(name, a, b) for name in ("normal", "lognormal", "gamma")]
            ).any()
    assert np.isfinite(
        sample_method("uniform", 0, float(ml_dtypes.finfo(get_numpy_dtype(dtype)).max))
    ).all()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint32", "int64", "uint64"])
def test_integers_cover_dtype_limits(device, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for bounds in ((low, low + 1), (high - 1, high)):
        inclusive = device.draw_samples("integers", *bounds, size=300, dtype=dtype, endpoint=True)
        exclusive = device.draw_samples("integers", bounds[0], bounds[1] + 1, size=300, dtype=dtype)
        assert set(inclusive.tolist()) == set(exclusive.tolist()) == set(bounds)
