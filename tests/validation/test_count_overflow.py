"""No count saturates its dtype: the parameters are rejected, or for zipf it is resampled."""

import ctypes
import math
import shutil
import subprocess
import sys

import dask.array as da
import ml_dtypes
import mpmath
import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal, get_numpy_dtype, to_numpy
from helpers.reference_cdfs import create_reference_distribution, create_zipf_distribution
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL, assert_fits_distribution
from scipy import optimize, special, stats

import isorand
import isorand.dask
from isorand import curand

MAX_PROBABILITY = 2.0**-64
OVERFLOW_MESSAGE = r"overflow .* with probability at most 2\*\*-64"


def get_max_count(dtype):
    return int((np.iinfo if "int" in dtype else ml_dtypes.finfo)(get_numpy_dtype(dtype)).max)


@pytest.mark.parametrize(
    ("method", "valid", "overflowing", "dtype", "suggested_dtype"),
    [
        ("poisson", (1.0,), (3e9,), "int32", "int64"),
        ("poisson", (1.0,), (7e4,), "float16", "float32"),
        ("binomial", (5, 0.5), (10**10, 0.5), "uint32", "int64"),
        ("geometric", (0.5,), (1e-9,), "int32", "int64"),
        ("geometric", (0.5,), (1e-20,), "int64", "float64"),
        ("geometric", (0.5,), (5e-324,), "int64", None),
        ("logseries", (0.5,), (1 - 1e-12,), "int32", "int64"),
        ("negative_binomial", (1.0, 0.5), (3.0, 1e-9), "int32", "int64"),
        ("negative_binomial", (1.0, 0.5), (0.01, 2e-19), "int32", None),
        ("hypergeometric", (5, 5, 5), (10**6, 10**6, 10**6), "float16", "float32"),
    ],
)
def test_overflow_error_suggests_wider_dtype(
    device, method, valid, overflowing, dtype, suggested_dtype
):
    rng = device.create_rng()
    sample = getattr(rng, method)
    suggestion = f'use dtype="{suggested_dtype}"' if suggested_dtype else "no dtype supports"
    sample(*valid, size=5, dtype=dtype)  # so that the next call reaches the native dispatcher
    with pytest.raises(ValueError, match=f"{OVERFLOW_MESSAGE}.*{suggestion}"):
        sample(*overflowing, size=5, dtype=dtype)
    is_overflowing = np.arange(3000) == 1234
    arrays = [
        device.create_array(np.where(is_overflowing, *pair))
        for pair in zip(overflowing, valid, strict=True)
    ]
    with pytest.raises(ValueError, match=rf"{OVERFLOW_MESSAGE}.*\(1234,\); {suggestion}"):
        sample(*arrays, dtype=dtype)
    assert rng.offset == 5
    unchecked = to_numpy(sample(*arrays, dtype=dtype, check=False))
    sentinel = np.array(np.nan if dtype == "float16" else -1).astype(dtype)
    np.testing.assert_array_equal(unchecked[1234], sentinel)
    if suggested_dtype:
        counts = to_numpy(sample(*overflowing, size=1000, dtype=suggested_dtype))
        assert get_max_count(dtype) < float(counts.max()) < get_max_count(suggested_dtype)


def compute_logseries_tail(max_count, p):
    """The midpoint rule for the sum of p**k / k, accurate to 1e-6 for p this close to 1."""
    return special.exp1(-math.log(p) * (max_count + 0.5)) / -math.log1p(-p)


def compute_poisson_tail(max_count, lam):
    first_mass = mpmath.exp(
        (max_count + 1) * mpmath.log(lam) - lam - mpmath.loggamma(max_count + 2)
    )
    ratios = lam / (max_count + 2 + np.arange(200_000))
    return float(first_mass) * (1 + np.cumprod(ratios).sum())


# For each family: the parameters as a function of the mean or scale, and P(count > max_count).
FAMILIES = {
    "poisson": (lambda x: (x,), compute_poisson_tail),
    "binomial rare": (lambda x: (int(x * 100), 0.01), stats.binom.sf),
    "binomial frequent": (lambda x: (int(x / 0.9), 0.9), stats.binom.sf),
    "geometric": (lambda x: (1 / x,), lambda m, p: math.exp(m * math.log1p(-p))),
    "logseries": (lambda x: (1 - 1 / x,), compute_logseries_tail),
    "negative_binomial 0.01": (lambda x: (0.01, 1 / x), stats.nbinom.sf),
    "negative_binomial 1": (lambda x: (1, 1 / x), stats.nbinom.sf),
    "negative_binomial 1000": (lambda x: (1000, 1 / x), stats.nbinom.sf),
    "negative_binomial frequent": (lambda x: (x * 9, 0.9), stats.nbinom.sf),
    "hypergeometric": (
        lambda x: (200_000, 600_000, int(x * 4)),
        lambda m, ngood, nbad, nsample: stats.hypergeom.sf(m, ngood + nbad, ngood, nsample),
    ),
}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((family, "float16") for family in FAMILIES),
        *((family, "int32") for family in FAMILIES if family != "hypergeometric"),
        ("geometric", "int64"),
        ("negative_binomial 1", "int64"),
    ],
)
def test_largest_accepted_parameter_is_near_probability_limit(device, family, dtype):
    get_parameters, compute_tail = FAMILIES[family]
    sample, max_count = getattr(device.create_rng(), family.split()[0]), get_max_count(dtype)
    accepted, rejected = 2.0, 2.0 * max_count
    for _ in range(50):
        middle = math.sqrt(accepted * rejected)
        try:
            sample(*get_parameters(middle), size=1, dtype=dtype)
            accepted = middle
        except ValueError:
            rejected = middle
    with mpmath.workdps(40):
        assert 2.0**-84 < compute_tail(max_count, *get_parameters(accepted)) <= MAX_PROBABILITY


def test_bounded_counts_may_equal_the_dtype_maximum(device):
    assert device.draw_samples("binomial", 2**31 - 1, 1.0, size=3, dtype="int32").min() == 2**31 - 1
    assert (
        device.draw_samples("hypergeometric", 65504, 0, 65504, size=3, dtype="float16").min()
        == 65504
    )
    assert device.draw_samples("hypergeometric", 0, 0, 0, size=3, dtype="float16").max() == 0


@pytest.mark.parametrize("kind", ["xorwow", "mtgp32", "sobol32"])
def test_curand_poisson_rejects_overflow(device, kind):
    generator = curand.Generator(kind, xp=device.xp)
    with pytest.raises(ValueError, match=r'overflow uint32 .*use dtype="int64"'):
        generator.poisson(4, 5e9)
    assert generator.offset == 0
    assert abs(to_numpy(generator.poisson(4, 5e9, "int64")) - 5e9).max() < 1e6


def test_plan_rejects_overflow(device):
    with pytest.raises(isorand.InvalidProblemError, match=OVERFLOW_MESSAGE):
        isorand.Plan("poisson", lam=3e9, size=4, dtype="int32", seed=0, device=device.name)


def test_dask_rejects_overflow():
    rng = isorand.dask.default_rng(0)
    with pytest.raises(ValueError, match=OVERFLOW_MESSAGE):
        rng.poisson(3e9, size=4, dtype="int32")
    with pytest.raises(ValueError, match=OVERFLOW_MESSAGE):
        rng.poisson(da.full(4, 3e9), dtype="int32").compute(scheduler="sync")


def run_command(*arguments):
    command = [sys.executable, "-m", "isorand", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_command_rejects_overflow():
    result = run_command("sample", "geometric", "--p", "1e-20")
    assert result.returncode != 0
    assert 'use dtype="float64"' in result.stderr


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_entry_rejects_overflow(tmp_path):
    result = run_command("export", tmp_path, "geometric", "--dtype", "i32", "--target", "cpu")
    assert result.returncode == 0, result.stderr
    entry = ctypes.CDLL(str(tmp_path / "libisorand.so")).isorand_cpu_geometric_i32_run
    entry.argtypes = [ctypes.c_int64, ctypes.c_double, *[ctypes.c_uint64] * 6]
    out, success_status, invalid_status = np.zeros(4, "int32"), 0, 2
    assert entry(4, 1e-9, 0, 0, out.ctypes.data, 0, 0, 0) == invalid_status
    assert not out.any()
    assert entry(4, 1e-7, 0, 0, out.ctypes.data, 0, 0, 0) == success_status


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint32"])
@pytest.mark.parametrize("a", [1 + 2**-20, 1.02, 1.2])
def test_zipf_is_conditioned_on_the_dtype(device, a, dtype):
    max_count = get_max_count(dtype)
    counts = device.draw_samples("zipf", a, size=10**6, dtype=dtype)
    assert 1 == counts.min() < counts.max() < max_count
    assert_fits_distribution(counts, create_zipf_distribution(a, max_count))
    unconditioned = device.draw_samples("zipf", a, size=10**6, dtype="float64")
    fits = unconditioned < max_count
    assert_bitwise_equal(counts[fits], unconditioned[fits].astype(dtype))


def test_zipf_at_the_smallest_exponent_is_harmonic(device):
    counts = device.draw_samples("zipf", 1 + 2**-52, size=10**6)
    assert_bitwise_equal(
        device.draw_samples("zipf", device.xp.full(5000, 1 + 2**-52)), counts[:5000]
    )
    assert_fits_distribution(
        counts, create_reference_distribution("zipf", 1 + 2**-20)
    )  # within 1e-5 of the limit in probability


def test_zipf_proposals_near_the_limit(device):
    """Each `a` puts its element's first proposal close to 2^63, on either side."""
    exponential = device.draw_samples("standard_exponential", 1024)
    distances = np.resize(np.outer([0, 1e-15, 1e-12, 9e-7, 1e-6, 1e-3], [1, -1]), 1024)

    def compute_excess(b, target):
        return np.log1p(b * 1.5**b) + b * np.log(2.0**63 / 1.5) - target

    targets = exponential * (1 + distances)
    a = 1 + np.array([optimize.brentq(compute_excess, 0, 1, (x,), 1e-20) for x in targets])
    # A draw of fewer elements than a step takes the exact path.
    rng = device.create_rng()
    parts = [rng.zipf(device.create_array(part)) for part in a.reshape(-1, 4)]
    expected = np.concatenate([to_numpy(part) for part in parts])
    assert 300 < (expected > 2**62).sum() < 800
    assert_bitwise_equal(device.draw_samples("zipf", device.create_array(a)), expected)


def test_zipf_matches_numpy(device):
    """Compared within int32, since rounding distorts NumPy's acceptance test above about 1e14."""
    expected = np.random.default_rng(0).zipf(1.05, 200_000)
    actual = device.draw_samples("zipf", 1.05, size=200_000, dtype="int32")
    assert stats.ks_2samp(actual, expected[expected < 2**31]).pvalue > SIGNIFICANCE_LEVEL
