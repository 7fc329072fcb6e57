import numpy as np
import pytest
import torch
from helpers.arrays import FLOAT_DTYPES, to_numpy
from helpers.reference_cdfs import CONTINUOUS_PARAMETERS, FIT_CASES, create_reference_distribution
from helpers.statistical_assertions import (
    assert_bin_counts,
    assert_binomial_count,
    assert_fits_distribution,
    assert_uncorrelated,
    compute_bins,
)
from scipy import stats

import isorand

SAMPLE_COUNT = 4_000_000
# Methods that compute some small results by cancellation of larger terms.
METHODS_WITH_CANCELLATION = {
    "uniform",
    "triangular",
    "truncated_normal",
    "vonmises",
    "wald",
    "noncentral_chisquare",
}


def format_test_id(value):
    return "" if hasattr(value, "cdf") else str(value)


@pytest.mark.parametrize(("method", "parameters", "dtype"), FIT_CASES, ids=str)
def test_regime_fits_distribution(device, method, parameters, dtype):
    x = device.draw_samples(method, *parameters, size=SAMPLE_COUNT, dtype=dtype)
    assert_fits_distribution(x, create_reference_distribution(method, *parameters))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[2:])
@pytest.mark.parametrize(
    "method", ["standard_normal", "lognormal", "exponential", "gamma", "laplace"]
)
def test_half_types(device, method, dtype):
    parameters = CONTINUOUS_PARAMETERS[method][0]
    assert_fits_distribution(
        device.draw_samples(method, *parameters, size=SAMPLE_COUNT, dtype=dtype),
        create_reference_distribution(method, *parameters),
    )


def compute_rounding_tolerance(distribution, edges, method):
    """Return each bin's mass within 4 ulp of `edges`, plus 2**-22 per edge for cancellation."""
    x, step = edges.astype(float), 4 * np.spacing(abs(edges)).astype(float)
    lower, upper = (
        distribution.cdf(x + step) - distribution.cdf(x - step),
        distribution.sf(x - step) - distribution.sf(x + step),
    )
    edge_mass = np.where(distribution.cdf(x) < 0.5, lower, upper) + 2.0**-22 * (
        method in METHODS_WITH_CANCELLATION
    )
    return np.r_[edge_mass, 0] + np.r_[0, edge_mass]


@pytest.mark.deep
@pytest.mark.gpu
@pytest.mark.parametrize(("method", "parameters", "dtype"), FIT_CASES, ids=str)
def test_ten_billion_samples(method, parameters, dtype):
    """The tail bins extend to an expected count of 1."""
    distribution, n = create_reference_distribution(method, *parameters), 10**10
    edges, probabilities = compute_bins(distribution, dtype, n)
    tolerance = (
        compute_rounding_tolerance(distribution, edges, method) * n if dtype == "float32" else 0
    )
    sample = getattr(isorand.default_rng(2, xp=torch, device="cuda"), method)
    counts, edges = 0, torch.from_numpy(edges).cuda()
    for _ in range(100):
        x = sample(*parameters, size=10**8, dtype=dtype)
        counts += (
            torch.bucketize(x, edges, out_int32=True)
            .histc(len(edges) + 1, 0, len(edges) + 1)
            .long()
        )
    # Adjust each count towards its expected value by at most the rounding tolerance.
    adjusted_counts = to_numpy(counts) - np.round(
        np.clip(to_numpy(counts) - n * probabilities, -tolerance, tolerance)
    )
    assert_bin_counts(adjusted_counts, probabilities, n)


def test_exponential_by_inversion(device):
    assert_fits_distribution(
        to_numpy(device.create_rng().standard_exponential(SAMPLE_COUNT, method="inv")),
        stats.expon(),
    )


@pytest.mark.parametrize(("shape", "dtype"), [(1e9, "float32"), (1e20, "float64")])
def test_gamma_is_accurate_at_large_shapes(device, shape, dtype):
    x = device.draw_samples("standard_gamma", shape, size=SAMPLE_COUNT, dtype=dtype)
    assert_fits_distribution(x, stats.norm(shape, shape**0.5))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
@pytest.mark.parametrize(
    ("method", "distribution", "start"),
    [("standard_normal", stats.norm(), 3.9), ("standard_exponential", stats.expon(), 9)],
    ids=format_test_id,
)
def test_tail_beyond_lookup_tables(device, method, distribution, start, dtype):
    rng, edges = (
        device.create_rng(),
        distribution.isf(distribution.sf(start) / 1.5 ** np.arange(20)),
    )
    chunks = (abs(getattr(rng, method)(10**7, dtype)) for _ in range(20))
    tail = np.concatenate([to_numpy(x[x > start]) for x in chunks])
    tail_count = 2 if method == "standard_normal" else 1
    assert_binomial_count(tail.size, 2 * 10**8, tail_count * distribution.sf(start))
    probabilities = -np.diff(np.r_[distribution.sf(edges), 0]) / distribution.sf(start)
    assert_bin_counts(np.histogram(tail, np.r_[edges, np.inf])[0], probabilities)


@pytest.mark.parametrize("p", [0.3, 0.5, 1e-5, 2**-16, 1 - 1e-6])
def test_bernoulli(device, p):
    assert_binomial_count(
        np.count_nonzero(device.draw_samples("bernoulli", p, size=10**8)), 10**8, p
    )


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (0, 3e9, "int64"),
        (0, 100, "uint8"),
        (-128, 128, "int8"),
        (0, 2**26 - 3, "int32"),
        (-(2**63), 2**62, "int64"),
        (0, 2**64, "uint64"),
    ],
)
def test_integers_are_uniform(device, low, high, dtype):
    x, span = (
        device.draw_samples("integers", low, high, size=SAMPLE_COUNT, dtype=dtype),
        int(high - low),
    )
    assert low <= int(x.min()) <= int(x.max()) < high
    offsets = x.astype("uint64") - np.uint64(low % 2**64)
    bin_width = -(-span // 100)
    bin_sizes = np.diff([*range(0, span, bin_width), span]).astype(float)
    assert_bin_counts(np.bincount((offsets // np.uint64(bin_width)).astype(int)), bin_sizes / span)
    residues = np.array([(span - r + 2) // 3 / span for r in range(3)])
    assert_bin_counts(np.bincount((offsets % np.uint64(3)).astype(int)), residues)


def test_successive_calls_are_uncorrelated(device):
    rng = device.create_rng()
    pairs = np.array([[float(rng.normal(size=1)[0]), float(rng.random(1)[0])] for _ in range(5000)])
    assert_uncorrelated(*pairs.T)
    assert_uncorrelated(abs(pairs[:, 0]), abs(pairs[:, 1] - 0.5))
    assert_uncorrelated(
        to_numpy(rng.poisson(30, SAMPLE_COUNT)), to_numpy(rng.poisson(30, SAMPLE_COUNT))
    )
    x = to_numpy(rng.gamma(0.9, size=SAMPLE_COUNT))
    for lag in (1, 2, 4, SAMPLE_COUNT // 2):
        assert_uncorrelated(x[lag:], x[:-lag])


def test_goodness_of_fit_rejects_perturbed_distribution(device):
    x = device.draw_samples("standard_gamma", 2.5, size=SAMPLE_COUNT)
    with pytest.raises(AssertionError):
        assert_fits_distribution(x, stats.gamma(2.52))
