"""Compare each math function with mpmath, at the error bound that its docstring states."""

import json
import runpy

import mpmath as mp
import numpy as np
import pytest
from helpers.arrays import FLOAT_DTYPES, assert_bitwise_equal, get_numpy_dtype
from helpers.devices import Device
from scipy import special

from isorand._core.distributions import vonmises
from isorand._core.distributions.base import (
    Distribution,
    ParameterKind,
    define_continuous,
    require_finite,
)
from isorand._core.dsl import F32, sqrt, where
from isorand._core.math.exponential import exp, exp_in_range, expm1
from isorand._core.math.factored_quantile import evaluate_factored_cubics
from isorand._core.math.log_pmf import estimate_log_disjoint_probability, log_poisson_pmf
from isorand._core.math.logarithm import (
    log,
    log1p,
    log1p_remainder,
    log_in_range,
    log_signed_uniform,
)
from isorand._core.math.quantile import (
    _evaluate_piecewise_cubic,
    compute_box_muller_radius,
    compute_normal_quantile,
    compute_normal_survival,
    compute_normal_tail_quantile,
    look_up_exponential_quantile,
    look_up_normal_quantile,
    refine_normal_quantile,
)
from isorand._core.math.trigonometry import atan2_first_quadrant, compute_sin_cos, cos_pi, sin_pi

parametrize_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])
POINT_COUNT = 3000


def sample_uniform(low, high, n=POINT_COUNT):
    return np.random.default_rng(1).uniform(low, high, n)


def sample_log_uniform(low, high, n=POINT_COUNT):
    return np.exp(sample_uniform(np.log(float(low)), np.log(float(high)), n))


def measure_max_ulp_error(device, function, reference_function, x, dtype):
    x = np.concatenate(x).astype(dtype)
    with mp.workdps(120):
        exact = [reference_function(mp.mpf(float(point))) for point in x]
        errors = [
            abs(mp.mpf(float(actual)) - expected)
            / float(np.spacing(np.array(float(abs(expected)), dtype)))
            for actual, expected in zip(device.apply_function(function, x), exact, strict=True)
        ]
    assert not any(map(mp.isnan, errors))
    return float(max(errors))


def compute_arctangent(x):
    return atan2_first_quadrant(x, x.make_constant(1))


def compute_upper_quantile(p):
    return mp.sqrt(2) * mp.erfinv(1 - 2 * abs(p))


@parametrize_dtypes
def test_log(device, dtype):
    limits = np.finfo(dtype)
    near_one = 1 + sample_log_uniform(limits.eps, 0.5) * np.sign(sample_uniform(-1, 1))
    x = [
        sample_log_uniform(limits.smallest_subnormal, limits.max),
        sample_uniform(0.5, 2),
        near_one,
    ]
    assert measure_max_ulp_error(device, log, mp.log, x, dtype) <= 1.5
    assert device.apply_function(log, np.array([0, 1, np.inf], dtype)).tolist() == [
        -np.inf,
        0,
        np.inf,
    ]


@parametrize_dtypes
def test_log_signed_uniform(device, dtype):
    x = [sample_log_uniform(1e-30, 0.5), -sample_log_uniform(1e-30, 0.5), sample_uniform(-0.5, 0.5)]
    assert (
        measure_max_ulp_error(
            device, log_signed_uniform, lambda s: mp.log(s) if s > 0 else mp.log1p(s), x, dtype
        )
        <= 3
    )


@parametrize_dtypes
def test_log1p_remainder(device, dtype):
    def compute_reference(t):
        return mp.log1p(t) - (t - t**2 / 2 + t**3 / 3)

    near_zero = [sample_uniform(-0.29, 0.41), sample_log_uniform(1e-8, 0.1)]
    assert measure_max_ulp_error(device, log1p_remainder, compute_reference, near_zero, dtype) <= 64
    assert (
        measure_max_ulp_error(
            device, log1p_remainder, compute_reference, [sample_uniform(-0.999, 5)], dtype
        )
        <= 1000
    )


@parametrize_dtypes
def test_exp(device, dtype):
    limits = np.finfo(dtype)
    domain = np.log([float(limits.smallest_subnormal), float(limits.max)])
    x = [
        sample_uniform(domain[0], domain[1] - 1e-3),
        sample_uniform(-1, 1),
        sample_log_uniform(1e-30, 1),
    ]
    assert measure_max_ulp_error(device, exp, mp.exp, x, dtype) <= 1.1
    in_range = sample_uniform(-1, 1).astype(dtype) * float((limits.maxexp - 3) * np.log(2))
    assert_bitwise_equal(
        device.apply_function(exp_in_range, in_range), device.apply_function(exp, in_range)
    )
    extremes = np.array([-np.inf, -1e4, 0, domain[1] + 1e-3, 1e30, np.inf], dtype)
    assert device.apply_function(exp, extremes).tolist() == [0, 0, 1, np.inf, np.inf, np.inf]


@pytest.mark.parametrize(
    ("function", "reference_function", "max_p", "bound"),
    [
        (look_up_normal_quantile, compute_upper_quantile, 0.5, 3e-7),
        (look_up_exponential_quantile, lambda p: -mp.log(p), 1 - 2**-24, 2e-7),
    ],
)
def test_quantile_tables(device, function, reference_function, max_p, bound):
    edges = np.outer(2.0 ** np.arange(-16, 0), 1 + np.arange(16) / 16).ravel().astype("float32")
    p = [
        sample_log_uniform(2**-16, max_p),
        sample_uniform(0.01, max_p),
        edges,
        np.nextafter(edges[1:], 0),
        [max_p],
    ]
    p = np.minimum(np.concatenate(p), max_p).astype("float32")
    exact = np.array([float(reference_function(mp.mpf(float(point)))) for point in p])
    x = device.apply_function(function, p * 2**32)
    assert np.max(abs(x - exact) / np.maximum(exact, 1)) <= bound
    assert x.min() > 0


@pytest.mark.parametrize("stride", [509, pytest.param(1, marks=pytest.mark.deep)])
def test_factored_cubics_equal_table(stride):
    def look_up_row(scaled_p):
        return _evaluate_piecewise_cubic("exponential_quantile", scaled_p)[0]

    cpu, interval_ends = Device("cpu"), np.arange(1, 17, dtype="uint32") * 2**19 - 1
    mantissas = np.append(np.arange(0, 2**23, stride, dtype="uint32"), interval_ends)
    for exponent in range(16, 32):
        scaled_p = (mantissas | (127 + exponent) << 23).view("float32")
        assert_bitwise_equal(
            cpu.apply_function(evaluate_factored_cubics, scaled_p),
            cpu.apply_function(look_up_row, scaled_p),
        )


def test_normal_tail(device):
    p = [
        sample_log_uniform(2**-126, 2**-16, 500),
        -sample_log_uniform(2**-24, 2**-16, 500),
        [2**-126, 2**-16],
    ]
    assert (
        measure_max_ulp_error(
            device, compute_normal_tail_quantile, compute_upper_quantile, p, "float32"
        )
        <= 4
    )


@parametrize_dtypes
@pytest.mark.parametrize(
    ("function", "reference_function", "x", "bound"),
    [
        (
            log1p,
            mp.log1p,
            [sample_uniform(-1, 3), sample_log_uniform(1e-30, 1e30), -sample_log_uniform(1e-30, 1)],
            3,
        ),
        (log_in_range, mp.log, [sample_log_uniform(1e-37, 1e38), sample_uniform(0.5, 2)], 1.5),
        (
            compute_box_muller_radius,
            lambda u: mp.sqrt(-2 * mp.log(u)),
            [sample_log_uniform(1e-30, 1), sample_uniform(0, 1), 1 - sample_log_uniform(2e-7, 1)],
            3,
        ),
        (
            expm1,
            mp.expm1,
            [sample_uniform(-1, 1), sample_uniform(-80, 80), sample_log_uniform(1e-30, 1)],
            5,
        ),
        (sin_pi, mp.sinpi, [sample_uniform(-0.5, 0.5), sample_log_uniform(1e-30, 0.5)], 3),
        (cos_pi, mp.cospi, [sample_uniform(-0.5, 0.5)], 4),
        (compute_arctangent, mp.atan, [sample_uniform(0, 3), sample_log_uniform(1e-30, 1e30)], 3),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_ulp_bounds(device, function, reference_function, x, bound, dtype):
    assert (
        measure_max_ulp_error(
            device, function, reference_function, [part[:1000] for part in x], dtype
        )
        <= bound
    )


def test_normal_survival_in_float64(device):
    x = [sample_uniform(0, 37, 1000), sample_log_uniform(1e-9, 1, 1000)]
    assert (
        measure_max_ulp_error(device, compute_normal_survival, lambda x: mp.ncdf(-x), x, "float64")
        <= 16
    )


def test_normal_survival_backward_error_in_float32(device):
    x = np.concatenate(
        [[0], sample_uniform(0, 12.5, 10**6), sample_log_uniform(1e-9, 1, 10**5)]
    ).astype("float32")
    p = device.apply_function(compute_normal_survival, x).astype(float)
    error = abs(-special.ndtri(p) - x) / np.maximum(1, x)
    assert p[0] == 0.5
    assert (error <= np.where(x <= 8, 3e-7, 4e-6)).all()


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 3e-7), ("float64", 2e-15)])
def test_normal_quantile(device, dtype, bound):
    p = np.concatenate(
        [
            sample_log_uniform(2**-126, 0.5, 400),
            sample_log_uniform(1e-5, 0.5, 400),
            sample_uniform(0, 0.5, 400),
        ]
    )
    s = (p * np.resize([1, -1], len(p))).astype(dtype)
    with mp.workdps(120):
        exact = -np.sign(s) * np.array([float(compute_upper_quantile(mp.mpf(float(x)))) for x in s])
    scale = np.maximum(abs(exact), dtype == "float32")
    assert np.max(abs(device.apply_function(compute_normal_quantile, s) - exact) / scale) <= bound


def compute_sine(x):
    return compute_sin_cos(x)[0]


def compute_cosine(x):
    return compute_sin_cos(x)[1]


@pytest.mark.parametrize(("dtype", "angle_unit"), [("float32", 1), ("float64", mp.pi)])
def test_sine_and_cosine(device, dtype, angle_unit):
    x = sample_uniform(0, float(2 * mp.pi / angle_unit)).astype(dtype)
    for function, reference_function in ((compute_sine, mp.sin), (compute_cosine, mp.cos)):
        with mp.workdps(40):
            exact = [float(reference_function(float(point) * angle_unit)) for point in x]
        assert abs(device.apply_function(function, x) - exact).max() <= 2 * np.finfo(dtype).eps


def compute_refined_quantile(p):
    p_float32 = p.convert_to(F32)
    estimate = where(
        p_float32 < 2**-16,
        compute_normal_tail_quantile(p_float32),
        look_up_normal_quantile(p_float32 * 2**32),
    )
    return refine_normal_quantile(estimate.convert_to(p.type), p)


def test_refined_quantile(device):
    p = np.r_[sample_log_uniform(1e-37, 0.5, 300), sample_uniform(0.01, 0.5, 300)]
    with mp.workdps(80):
        exact = np.array([float(compute_upper_quantile(mp.mpf(point))) for point in p])
    assert (
        np.max(
            abs(device.apply_function(compute_refined_quantile, p) - exact) / np.maximum(exact, 1)
        )
        <= 2e-15
    )


def test_log_poisson(device):
    mean = sample_log_uniform(1e-3, 1e15, 1500)
    k = np.round(abs(mean + np.random.default_rng(2).uniform(-9, 9, 1500) * (1 + mean**0.5)))
    with mp.workdps(60):
        exact = [
            a * mp.log(m) - m - mp.loggamma(a + 1) for a, m in zip(map(int, k), mean, strict=True)
        ]
    constraints = require_finite("k"), require_finite("mean")
    distribution = define_continuous(
        "log_poisson",
        lambda _, k, mean: log_poisson_pmf(k, mean, k - mean),
        *constraints,
        algorithm="test",
    )
    actual = device.run_distribution(
        distribution, device.create_array(k), device.create_array(mean)
    )
    np.testing.assert_allclose(actual, np.array(exact, float), rtol=1e-14, atol=1e-14)


def test_log_disjoint_probability(device):
    rng = np.random.default_rng(3)
    total = np.r_[rng.integers(1, 40, 500), sample_log_uniform(40, 2e9, 1000).round()]
    m = np.floor((total // 2 + 2) ** rng.random(total.size)) - 1
    n = np.floor(np.minimum(rng.uniform(0, 20, total.size) * total / (m + 1), total // 2))
    with mp.workdps(60):
        exact = [
            mp.log(mp.binomial(int(t - a), int(b)) / mp.binomial(int(t), int(b)))
            for t, a, b in zip(total, m, n, strict=True)
        ]
    distribution = Distribution(
        "log_disjoint",
        lambda _, *counts: estimate_log_disjoint_probability(*counts),
        dict.fromkeys(("total", "m", "n"), ParameterKind.REAL),
    )
    actual = device.run_distribution(distribution, *map(device.create_array, (total, m, n)))
    np.testing.assert_allclose(actual, np.array(exact, float), rtol=1e-14, atol=1e-7)


def return_argument(x):
    return x


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[2:])
def test_half_casts_on_every_value_and_midpoint(device, dtype):
    half_values = np.arange(2**16, dtype="uint16").view(get_numpy_dtype(dtype))
    with np.errstate(all="ignore"):
        half_values = half_values[~np.isnan(half_values)]
        assert_bitwise_equal(
            device.apply_function(return_argument, half_values, "float32"),
            half_values.astype("float32"),
        )
        bits = half_values[np.isfinite(half_values)].astype("float32").view("uint32")
        ordered = np.sort(bits.view("float32")).astype("float64")
        midpoints = ((ordered[1:] + ordered[:-1]) / 2).astype("float32")
        x = [ordered, midpoints, np.nextafter(midpoints, -np.inf), np.nextafter(midpoints, np.inf)]
        x = np.concatenate([*x, [65519.9, 65520, 3.4e38, -np.inf]]).astype("float32")
        assert_bitwise_equal(
            device.apply_function(return_argument, x, dtype), x.astype(get_numpy_dtype(dtype))
        )


def test_fitted_constants_match_fit_script(project_root):
    precision = mp.mp.dps
    script = runpy.run_path(str(project_root / "tools/fit.py"))
    computed = script["compute_constants"]()
    mp.mp.dps = precision
    assert computed == json.loads(script["FITTED"].read_text())


QUOTIENT = Distribution("quotient", lambda _, a, b: a / b, dict.fromkeys("ab", ParameterKind.REAL))


def sample_rounding_edge_cases(dtype, seed, n=2**20):
    """Return floats whose mantissas start or end in runs of ones or zeros.

    The first half have exponents near 0, and the second half cover the full range.
    """
    rng, mantissa_bits = np.random.default_rng(seed), np.finfo(dtype).nmant
    bit_patterns = rng.integers(0, 2**mantissa_bits, n) >> rng.integers(0, mantissa_bits + 1, n) * (
        rng.random(n) < 0.7
    )
    bit_patterns <<= rng.integers(0, mantissa_bits, n) * (rng.random(n) < 0.3)
    mantissas = (bit_patterns ^ -rng.integers(0, 2, n)) % 2**mantissa_bits
    bias = np.finfo(dtype).maxexp - 1
    exponents = np.r_[rng.integers(-9, 9, n // 2) + bias, rng.integers(0, 2 * bias + 2, n // 2)]
    return (
        (exponents << mantissa_bits | mantissas).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    )


def assert_same_up_to_nan_payload(actual, expected):
    assert_bitwise_equal(*(np.where(np.isnan(x), -1, x) for x in (actual, expected)))


@parametrize_dtypes
def test_division_and_sqrt_are_correctly_rounded(device, dtype):
    a, b = sample_rounding_edge_cases(dtype, 1), sample_rounding_edge_cases(dtype, 2)
    with np.errstate(all="ignore"):
        halfway = np.longdouble(a) + np.longdouble(np.spacing(a)) / 2
        for numerator, denominator in [(a, b), (-a, b), ((halfway * b).astype(dtype), b)]:
            actual = device.run_distribution(
                QUOTIENT,
                device.create_array(numerator),
                device.create_array(denominator),
                dtype=dtype,
            )
            assert_same_up_to_nan_payload(actual, numerator / denominator)
        for x in (a, (halfway * halfway).astype(dtype)):
            assert_same_up_to_nan_payload(device.apply_function(sqrt, x), np.sqrt(x))


def test_von_mises_proposal_bounds_density():
    """The density ratio decreases with `kappa`, so the minimum `kappa` is the worst case."""
    with mp.workdps(40):
        for y in mp.linspace(1e-3, 2, 2000):
            angle = y + y**3 / 24 + vonmises.QUINTIC_COEFFICIENT * y**5
            excess, slope = (
                1 - mp.cos(angle) - y * y / 2,
                1 + y * y / 8 + 5 * vonmises.QUINTIC_COEFFICIENT * y**4,
            )
            if angle <= mp.pi:
                assert 0 <= excess <= (vonmises.QUINTIC_COEFFICIENT - mp.mpf(3) / 640) * y**6
                assert (
                    mp.log(slope)
                    <= vonmises.PRECISION_OFFSET * y * y / 2
                    + vonmises.MIN_NORMAL_PROPOSAL_KAPPA * excess
                )
        assert angle > mp.pi
