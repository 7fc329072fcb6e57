"""Every entry of the ufunc table, through `define_sampler`, against mpmath, NumPy and SciPy."""

import itertools
import math
import re

import mpmath as mp
import numpy as np
import pytest
from helpers.arrays import assert_bitwise_equal
from helpers.devices import Device
from helpers.ptx import assemble_kernel
from helpers.ufunc_cases import (
    ACCURACY_CASES,
    FLOAT_DTYPES,
    combine_arguments,
    compute_power,
    create_digest_arguments,
    create_special_floats,
    evaluate_sampler,
    evaluate_ufunc,
    get_argument_count,
    get_ufunc,
    sample_arguments,
    sample_floats,
)

import isorand
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dtypes import FLOAT32, FLOAT64
from isorand._core.kernels.argument_block import ArrayAccess, ElementwiseKernelSpec
from isorand._core.math.ufuncs import UFUNCS

parametrize_dtypes = pytest.mark.parametrize("dtype", FLOAT_DTYPES)

ALIASES = {"radians": "deg2rad", "degrees": "rad2deg"}
EXACT_NAMES = [x for x in UFUNCS if "f" in UFUNCS[x] and x not in {**ACCURACY_CASES, **ALIASES}]
# NumPy's choice between +0 and -0 depends on the CPU and on the array's length.
EXTREMUM_NAMES = ["minimum", "maximum", "fmin", "fmax", "clip"]
BRANCHING_NAMES = [
    "exp",
    "exp2",
    "log",
    "log10",
    "power",
    "cos",
    "tan",
    "ndtri",
    "gammaln",
    "logit",
]
MAX_CONSTANT_POWER_ERROR = 8


@pytest.fixture(autouse=True)
def ignore_float_errors():
    with np.errstate(all="ignore"):
        yield


def canonicalize_nan(x):
    return np.where(np.isnan(x), np.nan, x) if x.dtype.kind == "f" else x


def measure_ulp_errors(actual, expected, min_magnitude=0):
    """Return the error of each float in `actual`, against mpmath's numbers in `expected`."""
    expected = [mp.nan if mp.im(x) else mp.re(x) for x in expected]
    rounded = np.array([float(x) for x in expected]).astype(actual.dtype)
    magnitudes = np.maximum(abs(rounded), min_magnitude)
    ulps = np.spacing(np.minimum(magnitudes, np.finfo(actual.dtype).max * 0.75))
    triples = zip(actual.tolist(), expected, ulps.tolist(), strict=True)
    errors = np.array([float(abs(x - reference) / ulp) for x, reference, ulp in triples])
    is_same_non_finite = ~np.isfinite(actual) & np.isclose(actual, rounded, equal_nan=True)
    return np.where(is_same_non_finite, 0, np.nan_to_num(errors, nan=np.inf))


def assert_within_bound(device, name, *arguments):
    case, actual = ACCURACY_CASES[name], evaluate_ufunc(device, name, *arguments)
    points = list(zip(*(x.tolist() for x in arguments), strict=True))
    with mp.workdps(40):
        expected = [case.reference_function(*map(mp.mpf, point)) for point in points]
        errors = measure_ulp_errors(actual, expected, case.get_min_magnitude(*arguments))
    assert errors.max() <= case.max_ulp_error, points[errors.argmax()]


def sample_accuracy_arguments(name, dtype, count_per_range):
    arguments = sample_arguments(name, dtype, count_per_range)
    if name == "power":  # the error of log(x) matters most if the result is near overflow
        x, y = arguments
        log_results = np.random.default_rng(3).uniform(-1.2, 1, len(x)) * np.log(
            np.finfo(dtype).max
        )
        y[::3] = (log_results / np.log(abs(x)))[::3]
        y[1::6] = np.rint(y[1::6])
    is_regular = np.all([(x != 0) & np.isfinite(x) for x in arguments], axis=0)
    return [x[is_regular] for x in arguments]


@parametrize_dtypes
@pytest.mark.parametrize("name", ACCURACY_CASES)
def test_error_bound(device, name, dtype):
    assert_within_bound(device, name, *sample_accuracy_arguments(name, dtype, 40))


@pytest.mark.deep
@parametrize_dtypes
@pytest.mark.parametrize("name", ACCURACY_CASES)
def test_error_bound_on_dense_sample(device, name, dtype):
    """mpmath checks every 500th point, and those furthest from a wider NumPy or SciPy result."""
    arguments, ufunc = sample_accuracy_arguments(name, dtype, 250_000), get_ufunc(name)
    has_long_double = dtype == "float64" and any(x.endswith("->g") for x in ufunc.types)
    estimate = ufunc(*(x.astype(np.longdouble if has_long_double else float) for x in arguments))
    differences = abs(evaluate_ufunc(device, name, *arguments) - estimate)
    magnitudes = np.maximum(abs(estimate), ACCURACY_CASES[name].get_min_magnitude(*arguments))
    errors = np.nan_to_num(differences / np.spacing(magnitudes.astype(dtype)))
    indices = np.r_[np.argpartition(errors, -1000)[-1000:], 0 : len(errors) : 500]
    assert_within_bound(device, name, *(x[indices] for x in arguments))


def find_near_multiples_of_half_pi(dtype):
    """Return, for each exponent, the float that a continued fraction puts nearest to n pi / 2."""
    limits, results = np.finfo(dtype), []
    with mp.workprec(1400):
        for exponent in range(-limits.nmant, limits.maxexp - limits.nmant - 1):
            residue, previous, mantissa = mp.frac(mp.ldexp(2 / mp.pi, exponent)), 0, 1
            with mp.workprec(200):
                while (larger := int(1 / residue) * mantissa + previous) < 2 ** (limits.nmant + 1):
                    residue, previous, mantissa = mp.frac(1 / residue), mantissa, larger
            results.append(math.ldexp(mantissa, exponent))
    return np.array(results, dtype)


@parametrize_dtypes
def test_angles_with_worst_cancellation(device, dtype):
    angles = find_near_multiples_of_half_pi(dtype)
    for name in ("sin", "cos", "tan"):
        assert_within_bound(device, name, angles)


@parametrize_dtypes
def test_gammaln_near_poles(device, dtype):
    offsets = np.outer([-1, 1], 0.25 ** np.arange(1, 26))
    x = np.add.outer(-np.arange(20), offsets).ravel().astype(dtype)
    assert_within_bound(device, "gammaln", x)


@parametrize_dtypes
@pytest.mark.parametrize("name", ACCURACY_CASES)
def test_special_values(device, name, dtype):
    arguments = combine_arguments(name, create_special_floats(dtype))
    actual, expected = evaluate_ufunc(device, name, *arguments), get_ufunc(name)(*arguments)
    if name == "gammaln":  # SciPy overflows at float64's subnormals
        is_tiny = abs(arguments[0]) < np.finfo(dtype).smallest_normal
        expected = np.where(is_tiny, -np.log(abs(arguments[0])), expected)
    limits = np.finfo(dtype)
    np.testing.assert_allclose(actual, expected, 16 * limits.eps, limits.smallest_subnormal)
    is_exact = (expected == 0) | ~np.isfinite(expected)
    assert_bitwise_equal(actual[is_exact], canonicalize_nan(expected[is_exact]))


@parametrize_dtypes
@pytest.mark.parametrize("name", EXACT_NAMES)
def test_exact_float_functions(device, name, dtype):
    arguments = create_digest_arguments(name, dtype)
    actual = evaluate_ufunc(device, name, *arguments)
    expected = canonicalize_nan(get_ufunc(name)(*map(canonicalize_nan, arguments)))
    if name in EXTREMUM_NAMES:
        actual, expected = actual + 0, expected + 0
    assert_bitwise_equal(actual, expected)


@pytest.mark.parametrize("alias", ALIASES)
def test_aliases(device, alias):
    x = sample_floats("float64", 10)
    assert_bitwise_equal(
        evaluate_ufunc(device, alias, x), evaluate_ufunc(device, ALIASES[alias], x)
    )


@pytest.mark.parametrize("name", EXTREMUM_NAMES[:4])
def test_extremum_of_zeros_is_second_operand(device, name):
    zeros = np.tile([0.0, -0.0], 100)
    assert_bitwise_equal(evaluate_ufunc(device, name, -zeros, zeros), zeros)


@parametrize_dtypes
def test_extremum_with_constant(device, dtype):
    @isorand.define_sampler
    def compute_extrema(rng, x):
        return np.maximum(x, 0), np.minimum(x, 0), np.maximum(0, x), np.minimum(x, np.nan)

    x = np.tile(create_special_floats(dtype), 5)
    expected = [np.where(x <= 0, 0, x), np.where(x >= 0, 0, x), np.where(x < 0, 0, x), x * np.nan]
    actual = evaluate_sampler(device, compute_extrema, x)
    assert_bitwise_equal(actual, canonicalize_nan(np.stack(expected, axis=-1)))


@pytest.mark.parametrize("name", [x for x in UFUNCS if "i" in UFUNCS[x]])
def test_integer_functions(device, name):
    magnitudes = [0, 1, 2, 3, 7, 63, 64, 65, 2**31, 2**32 + 1, 3**39, 2**63 - 1]
    values = np.array([*magnitudes, *(-x for x in magnitudes), -(2**63)])
    arguments = combine_arguments(name, values[values != 0] if name == "reciprocal" else values)
    if name == "power":
        arguments[1] = arguments[1] & 2**63 - 1
    assert_bitwise_equal(evaluate_ufunc(device, name, *arguments), get_ufunc(name)(*arguments))


@pytest.mark.parametrize("name", [x for x in UFUNCS if "b" in UFUNCS[x]])
def test_boolean_functions(device, name):
    arguments = combine_arguments(name, np.array([False, True]))
    arguments = [np.resize(x, 100) for x in arguments]
    assert_bitwise_equal(evaluate_ufunc(device, name, *arguments), get_ufunc(name)(*arguments))


def test_negative_integer_exponents(device):
    bases, exponents = np.array([1, -1, -1, 2, -5, 0]), np.array([-3, -3, -2, -1, -2, -1])
    with pytest.raises(ValueError, match="exponent must be at least 0 for an integer base"):
        evaluate_ufunc(device, "power", bases, exponents)
    assert evaluate_ufunc(device, "reciprocal", bases).tolist() == [1, -1, -1, 0, 0, 0]
    with pytest.raises(ValueError, match="negative power -2"):
        evaluate_sampler(device, isorand.define_sampler(lambda rng, x: x**-2), bases)


def test_constant_integer_exponents(device):
    exponents, x = (0, 1, 2, 13, 64), np.arange(-50, 50)
    sampler = isorand.define_sampler(lambda rng, x: tuple(x**n for n in exponents))
    assert_bitwise_equal(evaluate_sampler(device, sampler, x), x[:, None] ** exponents)


@parametrize_dtypes
@pytest.mark.parametrize("exponents", np.arange(-4.5, 9.5, 0.5).reshape(4, 7).tolist(), ids=str)
def test_constant_float_exponents(device, exponents, dtype):
    exponents = tuple(exponents)
    sampler = isorand.define_sampler(lambda rng, x: tuple(x**n for n in exponents))
    x, special_floats = sample_floats(dtype, 20), create_special_floats(dtype)
    x = x[x != 0]
    results, special_results = (evaluate_sampler(device, sampler, a).T for a in (x, special_floats))
    for exponent, actual, special_actual in zip(exponents, results, special_results, strict=True):
        with mp.workdps(40):
            expected = [compute_power(mp.mpf(point), exponent) for point in x.tolist()]
            assert measure_ulp_errors(actual, expected).max() <= MAX_CONSTANT_POWER_ERROR
        expected = np.power(special_floats, np.full_like(special_floats, exponent))
        expected = canonicalize_nan(np.sqrt(special_floats) if exponent == 0.5 else expected)
        is_exact = (expected == 0) | ~np.isfinite(expected)
        assert_bitwise_equal(special_actual[is_exact], expected[is_exact])


@parametrize_dtypes
def test_representable_results_are_exact(device, dtype):
    limits = np.finfo(dtype)

    def assert_exact(name, expected, *arguments):
        actual = evaluate_ufunc(device, name, *(np.array(x, dtype) for x in arguments))
        assert_bitwise_equal(actual, np.array(expected, dtype))

    exponents = np.arange(limits.minexp - limits.nmant, limits.maxexp)
    assert_exact("exp2", np.ldexp(1.0, exponents), exponents)
    assert_exact("log2", exponents, np.ldexp(1.0, exponents))
    digit_counts = range(23 if dtype == "float64" else 11)
    assert_exact("log10", digit_counts, [float(10**n) for n in digit_counts])
    assert_exact("cbrt", np.arange(-256, 256), np.arange(-256, 256) ** 3)
    pairs = itertools.product(range(-300, 300), range(54))
    triples = [(x**y, x, y) for x, y in pairs if abs(x**y) <= 2 ** (limits.nmant + 1)]
    assert_exact("power", *zip(*triples, strict=True))
    for name, result in {"exp": 1, "cos": 1, "cosh": 1, "erfc": 1, "ndtr": 0.5}.items():
        assert_exact(name, [result], [0])
    assert_exact("gammaln", [0, 0], [1, 2])


@parametrize_dtypes
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "ndtr", "expit"])
def test_magnitude_is_at_most_one(device, name, dtype):
    offsets = np.linspace(-4, 4, 1000) * np.finfo(dtype).eps ** 0.5
    peaks = np.add.outer(np.arange(8) * np.pi / 2, offsets).ravel()
    x = np.r_[peaks, np.linspace(0, 40, 10**5)].astype(dtype)
    assert abs(evaluate_ufunc(device, name, x)).max() == 1


@parametrize_dtypes
@pytest.mark.parametrize("name", BRANCHING_NAMES)
def test_result_is_independent_of_other_lanes(device, name, dtype):
    """A NaN in every second lane sends all lanes through the branch for rare arguments."""
    arguments = [abs(x) for x in sample_arguments(name, dtype, 2000)]
    interleaved = [np.stack([x, x * np.nan], axis=-1).ravel() for x in arguments]
    assert_bitwise_equal(
        evaluate_ufunc(device, name, *interleaved)[::2], evaluate_ufunc(device, name, *arguments)
    )


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.deep)])
@pytest.mark.parametrize("name", [*BRANCHING_NAMES, "remainder"])
def test_scalar_arguments_match_arrays(device, name, dtype):
    arguments = sample_arguments(name, dtype, 3)
    for expected, *scalars in zip(
        evaluate_ufunc(device, name, *arguments), *arguments, strict=True
    ):
        actual = evaluate_ufunc(device, name, *scalars, size=200)
        assert_bitwise_equal(actual, np.full(200, expected))


@parametrize_dtypes
def test_rare_arguments_in_masked_loop(device, dtype):
    @isorand.define_sampler
    def iterate_functions(rng, x, count):
        return isorand.run_loop(count, lambda _, y: np.exp(np.sin(y) * 100) % 1e30, x)

    x = sample_floats(dtype, 50)
    counts, expected = np.arange(len(x)) % 4, x
    for step in range(3):
        growth = evaluate_ufunc(device, "exp", evaluate_ufunc(device, "sin", expected) * 100)
        expected = np.where(step < counts, canonicalize_nan(growth % 1e30), expected)
    assert_bitwise_equal(evaluate_sampler(device, iterate_functions, x, counts), expected)


@pytest.mark.gpu
@parametrize_dtypes
@pytest.mark.parametrize("name", [*ACCURACY_CASES, *EXTREMUM_NAMES])
def test_gpu_bits_match_cpu(name, dtype):
    arguments = sample_arguments(name, dtype, 20_000)
    special_arguments = combine_arguments(name, create_special_floats(dtype))
    for values in (arguments, special_arguments):
        assert_bitwise_equal(*(evaluate_ufunc(Device(x), name, *values) for x in ("cuda", "cpu")))


@pytest.mark.parametrize("dtype", [FLOAT32, pytest.param(FLOAT64, marks=pytest.mark.deep)], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=() if x in ("power", "tan", "floor_divide") else pytest.mark.deep)
        for x in [*ACCURACY_CASES, "floor_divide", "ceil", "trunc", "clip"]
    ],
)
def test_kernels_assemble(name, dtype, tmp_path):
    parameters = dict.fromkeys("xyz"[: get_argument_count(name)], ParameterKind.REAL)
    distribution = Distribution(name, lambda _, *x: UFUNCS[name]["f"](*x), parameters)
    access = ArrayAccess(dtype, 0)
    assemble_kernel(
        ElementwiseKernelSpec(distribution, access, (access,) * len(parameters)), tmp_path
    )


def test_manual_lists_functions_and_bounds(project_root):
    text = (project_root / "docs/sampler-reference.md").read_text()
    assert set(UFUNCS) <= set(re.findall(r"`(\w+)`", text))
    documented_bounds = {
        name: float(bound)
        for names, bound in re.findall(r"^\| (`.*?) \| ([\d.]+) \|", text, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
    }
    assert documented_bounds == {name: x.max_ulp_error for name, x in ACCURACY_CASES.items()}
