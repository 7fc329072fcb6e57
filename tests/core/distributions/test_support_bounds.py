"""Sampling terminates inside the support for all valid parameters and matches known values."""

import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, to_numpy
from helpers.devices import Device
from helpers.reference_cdfs import create_reference_distribution
from helpers.statistical_assertions import assert_binomial_count, assert_fits_distribution
from helpers.subprocesses import run_in_subprocess
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import isorand

SAMPLE_COUNT = 40_000


def sample_positive_values(rng, dtype):
    """Return positive values across the range of `dtype`, with its limits and regime boundaries."""
    limits = np.finfo("float64" if dtype == "float64" else "float32")
    smallest, largest = float(limits.smallest_subnormal), float(limits.max)
    log_uniform = np.exp(rng.uniform(np.log(smallest), np.log(largest), SAMPLE_COUNT)).clip(
        smallest, largest
    )
    boundary_values = rng.choice(
        [smallest, 2 * smallest, float(limits.tiny), 1, 2, largest], SAMPLE_COUNT
    )
    return np.choose(
        rng.integers(3, size=SAMPLE_COUNT),
        [log_uniform, boundary_values, np.exp(rng.normal(0, 3, SAMPLE_COUNT))],
    )


def sample_signed_values(rng, dtype):
    return sample_positive_values(rng, dtype) * rng.integers(-1, 2, SAMPLE_COUNT)


def sample_probabilities(rng):
    small = sample_positive_values(rng, "float64").clip(0, 1) * (rng.random(SAMPLE_COUNT) < 0.98)
    return np.where(rng.random(SAMPLE_COUNT) < 0.7, small, 1 - small)


def sample_integers(rng, limit):
    return np.exp(rng.uniform(-1, np.log(limit), SAMPLE_COUNT)).astype("int64")


# For each method: positive parameter count, whether `loc` is first, and the support's bounds.
SUPPORTS = {
    "beta": (2, False, 0, 1),
    "power": (1, False, 0, 1),
    **dict.fromkeys(["chisquare", "pareto", "rayleigh", "weibull"], (1, False, 0, np.inf)),
    **dict.fromkeys(["gamma", "f", "noncentral_chisquare", "wald"], (2, False, 0, np.inf)),
    "noncentral_f": (3, False, 0, np.inf),
    "standard_t": (1, False, -np.inf, np.inf),
    **dict.fromkeys(["laplace", "logistic", "gumbel"], (1, True, -np.inf, np.inf)),
}


def sample_and_compare_with_cpu(device, method, parameters, dtype=None):
    """Return the samples of `method` on `device`, and assert that they equal the CPU's."""
    x = device.draw_samples(method, *map(device.create_array, parameters), dtype=dtype)
    assert_bitwise_equal(x, Device("cpu").draw_samples(method, *parameters, dtype=dtype))
    return x if x.dtype.kind == "i" else x.astype(float)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:3])
@pytest.mark.parametrize("method", SUPPORTS)
def test_continuous_supports(device, method, dtype):
    rng, (positive_count, has_location, low, high) = np.random.default_rng(0), SUPPORTS[method]
    parameters = [sample_signed_values(rng, dtype)] * has_location + [
        sample_positive_values(rng, dtype) for _ in range(positive_count)
    ]
    x = sample_and_compare_with_cpu(device, method, parameters, dtype)
    assert ((low <= x) & (x <= high)).all()


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
def test_bounded_supports(device, dtype):
    rng = np.random.default_rng(0)
    bounds = np.sort(
        [(sample_signed_values(rng, dtype) / 2).astype(dtype) for _ in range(3)], axis=0
    ).astype(float)
    low, mode, high = bounds[:, bounds[0] < bounds[2]]
    x = sample_and_compare_with_cpu(device, "triangular", [low, mode, high], dtype)
    assert ((low <= x) & (x < high)).all()

    low, high = np.where(rng.random((2, SAMPLE_COUNT)) < 0.2, [[-np.inf], [np.inf]], bounds[:2])
    x = sample_and_compare_with_cpu(
        device,
        "truncated_normal",
        [sample_signed_values(rng, dtype), sample_positive_values(rng, dtype), low, high],
        dtype,
    )
    assert ((low <= x) & (x <= high) & np.isfinite(x)).all()

    kappa = np.where(rng.random(SAMPLE_COUNT) < 0.1, np.inf, abs(sample_signed_values(rng, dtype)))
    x = sample_and_compare_with_cpu(
        device, "vonmises", [sample_signed_values(rng, dtype).clip(-(2**52), 2**52), kappa], dtype
    )
    assert (abs(x) < np.pi).all()


def test_count_supports(device):
    rng = np.random.default_rng(0)

    def is_near_mean(x, mean, variance):
        return (x >= 0).all() and (abs(x - mean) <= 8 * variance**0.5 + 12 + mean * 1e-15).all()

    lam = abs(sample_signed_values(rng, "float64")).clip(0, 9.2e18)
    assert is_near_mean(sample_and_compare_with_cpu(device, "poisson", [lam]), lam, lam)
    n, p = sample_integers(rng, 9e18), sample_probabilities(rng)
    x = sample_and_compare_with_cpu(device, "binomial", [n, p])
    assert is_near_mean(x, n * p, n * p * (1 - p))
    assert (x <= n).all()
    ngood, nbad = sample_integers(rng, 1e9), sample_integers(rng, 1e9)
    nsample = np.round(
        (ngood + nbad) * np.where(rng.random(SAMPLE_COUNT) < 0.5, p, rng.random(SAMPLE_COUNT))
    ).astype(int)
    x, mean = (
        sample_and_compare_with_cpu(device, "hypergeometric", [ngood, nbad, nsample]),
        nsample * (ngood / (ngood + nbad).clip(1)),
    )
    assert is_near_mean(x, mean, mean)
    assert ((x >= nsample - nbad) & (x <= ngood) & (x <= nsample)).all()
    shape = sample_positive_values(rng, "float64").clip(0, 1e9)
    assert (
        sample_and_compare_with_cpu(device, "negative_binomial", [shape, p.clip(1e-9)]).min() == 0
    )
    assert sample_and_compare_with_cpu(device, "geometric", [p.clip(5e-18)]).min() == 1
    assert sample_and_compare_with_cpu(device, "logseries", [p[p < 1]]).min() == 1
    assert (
        sample_and_compare_with_cpu(
            device, "zipf", [1 + sample_positive_values(rng, "float64").clip(3e-16)]
        ).min()
        == 1
    )


@given(n=st.integers(0, 2**63 - 1) | st.integers(0, 99), p=st.floats(0, 1))
def test_counts_with_scalar_parameters_are_in_support(device, n, p):
    x = device.draw_samples("binomial", n, p, size=600)
    assert 0 <= x.min() <= x.max() <= n
    assert device.draw_samples("poisson", min(n * p, 9e18), size=600).min() >= 0


def test_degenerate_count_distributions(device):
    for method, parameters, expected in [
        ("poisson", (0,), {0}),
        ("binomial", (0, 0.4), {0}),
        ("binomial", (11, 1.0), {11}),
        ("binomial", (2**63 - 1, 1.0), {2**63 - 1}),
        ("binomial", (1, 0.9), {0, 1}),
        ("hypergeometric", (0, 0, 0), {0}),
        ("hypergeometric", (7, 5, 12), {7}),
        ("negative_binomial", (3, 1), {0}),
        ("geometric", (1,), {1}),
        ("logseries", (0,), {1}),
        ("zipf", (np.inf,), {1}),
    ]:
        assert set(device.draw_samples(method, *parameters, size=200_000).tolist()) == expected


def draw_after_negative_gamma_proposals(device_name):
    """These positions include a rejected proposal at whose rate Poisson's search does not end."""
    rng = isorand.default_rng(0, device=device_name)
    rng.offset = 107 * 2**16
    samples = to_numpy(rng.negative_binomial(0.5, 1e-4, size=2**20))
    assert_binomial_count(np.count_nonzero(samples == 0), len(samples), 1e-4**0.5)


def test_negative_binomial_terminates_after_negative_gamma_proposals(device):
    run_in_subprocess(draw_after_negative_gamma_proposals, device.name, timeout=120)


@pytest.mark.parametrize("dtype", ["int32", "uint32", *FLOAT_DTYPES])
def test_count_is_independent_of_dtype(device, dtype):
    for method, parameters in [("poisson", (30,)), ("negative_binomial", (2, 0.3))]:
        x = device.draw_samples(method, *parameters, size=1000, dtype=dtype).astype("int64")
        assert_bitwise_equal(x, device.draw_samples(method, *parameters, size=1000))


@pytest.mark.parametrize("lam", [1e10, 1e16])
def test_poisson_moments_and_parity_at_large_rates(device, lam):
    x = device.draw_samples("poisson", lam, size=10**6)
    z = (x - int(lam)) / lam**0.5
    assert abs(z.mean()) < 5.5e-3
    assert abs(z.var() - 1) < 8e-3
    assert_binomial_count(np.count_nonzero(x % 2), 10**6, 0.5)


def test_known_probabilities(device):
    n = 4_000_000
    for dtype in FLOAT_DTYPES[:2]:
        x = device.draw_samples("beta", 1e-3, 1e-3, size=n, dtype=dtype)
        assert_binomial_count(np.count_nonzero((x > 0.4) & (x < 0.6)), n, 4.05e-4)
        x = device.draw_samples("f", 0.002, 0.002, size=n, dtype=dtype)
        assert not np.isnan(x).any()
        assert_binomial_count(np.count_nonzero(x < 1e-20), n, stats.beta.cdf(1e-20, 1e-3, 1e-3))
    assert_binomial_count(
        np.count_nonzero(device.draw_samples("poisson", 30, size=n) >= 50), n, 5.19e-4
    )
    assert_binomial_count(
        np.count_nonzero(device.draw_samples("binomial", 25, 0.01, size=n) == 0), n, 0.99**25
    )


def test_truncated_normal_in_far_tail_and_with_small_scale(device):
    rng = device.create_rng(dtype="float32")
    assert (
        abs(to_numpy(rng.truncated_normal(0, 1, 5.5, 1e6, 10**7)).mean(dtype=float) - 5.67141)
        < 3e-4
    )
    assert 0.004 < abs(to_numpy(rng.truncated_normal(0, 0.001, -2, 2, 10**7))).max() < 0.007


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:2])
@pytest.mark.parametrize("limit", ["max", "tiny"])
@pytest.mark.parametrize("unit_parameters", [(3, 2, -2, 3.5), (-3, 1, 1, 3.5), (3, 2, -2, -1.5)])
def test_truncated_normal_at_dtype_limits(device, dtype, limit, unit_parameters):
    """Either the distance from `loc` to a bound or `1 / scale` overflows `dtype`."""
    scale = float(getattr(np.finfo(dtype), limit)) / (4 if limit == "max" else 16)
    parameters = [np.full(SAMPLE_COUNT, x * scale) for x in unit_parameters]
    x = device.draw_samples("truncated_normal", *map(device.create_array, parameters), dtype=dtype)
    assert_bitwise_equal(
        x,
        device.draw_samples(
            "truncated_normal", *(x[0] for x in parameters), size=SAMPLE_COUNT, dtype=dtype
        ),
    )
    assert_fits_distribution(
        x.astype(float) / scale, create_reference_distribution("truncated_normal", *unit_parameters)
    )


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_array_bound_compares_exactly_with_scalar_outside_its_dtype(device, dtype):
    limits, rng = np.iinfo(dtype), device.create_rng()
    for limit in (max(int(limits.min), -(2**62)), min(int(limits.max), 2**62)):
        bounds = device.xp.full(5000, limit, dtype)
        for gap in (1, 2**8, 2**32, 2**33 + 1):
            above, below = rng.integers(bounds, limit + gap), rng.integers(limit - gap, bounds)
            assert limit - gap <= below.min() <= below.max() < limit <= above.min()
            assert above.max() < limit + gap
            for low, high in ((bounds, limit + 1 - gap), (limit - 1 + gap, bounds)):
                with pytest.raises(ValueError, match="low < high"):
                    rng.integers(low, high)
