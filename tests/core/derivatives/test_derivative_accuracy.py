"""Compare derivatives with mpmath, at the error bounds that docs/gradients.md states."""

import itertools
from functools import cache

import mpmath as mp
import numpy as np
import pytest
import torch
from helpers.gradient_cases import (
    compute_reference_derivatives,
    compute_reference_elasticity,
    compute_sample_derivatives,
    create_torch_rng,
)
from scipy import stats

from isorand._core.derivatives.registry import DERIVATIVES
from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.distributions.gamma import sample_factored_gamma
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dsl import where
from isorand._core.math.bessel import compute_bessel_ratio
from isorand._core.math.gamma_elasticity import compute_gamma_elasticity

INF = np.inf
BOTH_DTYPES = ["float32", "float64"]
DEEP_FLOAT64 = ["float32", pytest.param("float64", marks=pytest.mark.deep)]
LOCATIONS_AND_SCALES = [(0, 1), (-3, 0.25), (1e20, 1e22), (0, 1e-30)]
PARAMETER_ROWS = {
    "chisquare": [(0.01,), (1,), (2,), (7.5,), (1e6,)],
    "exponential": [(1e-20,), (2,), (1e30,)],
    "gamma": [(0.003, 1e30), (0.5, 1e-20), (1, 2), (2.5, 3), (15.9, 1), (16, 1), (1e12, 1e-10)],
    "gumbel": LOCATIONS_AND_SCALES,
    "laplace": LOCATIONS_AND_SCALES,
    "logistic": LOCATIONS_AND_SCALES,
    "lognormal": [(0, 1), (-3, 0.01), (20, 10)],
    "noncentral_chisquare": [
        (0.05, 0),
        (0.05, 1e-3),
        (0.5, 3),
        (1, 20),
        (3, 0),
        (2, 1e9),
        (900, 800),
    ],
    "normal": LOCATIONS_AND_SCALES,
    "pareto": [(0.2,), (3,), (1e9,)],
    "power": [(0.1,), (3,), (1e3,)],
    "rayleigh": [(1e-20,), (2,), (1e30,)],
    "standard_gamma": [(0.02,), (0.999,), (1,), (1.001,), (4,), (300,), (1e30,)],
    "triangular": [(0, 1, 3), (0, 0, 1), (-1, 0, 0), (-3e38, 1e38, 3e38), (0, 1e-30, 3e-30)],
    "truncated_normal": [
        (0, 1, -1, 2),
        (1, 2, -INF, 0),
        (0, 1, 2.9, 3.5),
        (0, 1, -0.2, 0.25),
        (0, 1, 3, INF),
        (0, 1, 3, 3.6),
        (0, 2, -INF, -9),
        (-1000, 1, 0, INF),
        (-1e9, 1, 0, 1e-8),
        (5, 3, 0, 1e-9),
        (0, 1e-25, -1e-25, 2e-25),
    ],
    "uniform": [(0, 1), (-3e38, 3e38), (-1e-30, 0)],
    "vonmises": [(0, x) for x in (0, 1e-9, 0.5, 1.5, 4, 9, 19, 60, 1e4, 1e20)],
    "wald": [(1, 1), (3, 0.01), (1e12, 1e-6), (1, 300), (2, 1e6), (1e-20, 1e-19)],
    "weibull": [(0.1,), (1,), (50,)],
}
# Relative errors in float32 and float64.
TOLERANCES = {"float32": 3e-6, "float64": 2e-13}
ELASTICITY_TOLERANCES = TOLERANCES | {"float64": 4e-15}
# Next to a bound of a wide interval, the derivatives are small differences.
TRUNCATED_NORMAL_ABSOLUTE_ERROR = 1e-14
# The expected value is evaluated at the sample, so it inherits the sample's own error.
SAMPLE_ULP_COUNT = 4


def measure_relative_error(device, method, dtype, sample_count, quantile_count):
    """Return the largest error at `quantile_count` order statistics, which include the extremes."""
    rows = PARAMETER_ROWS[method]
    parameters, samples, derivatives = compute_sample_derivatives(
        device, method, rows, sample_count, dtype
    )
    limits, errors = np.finfo(dtype), []
    for indices in np.arange(len(samples)).reshape(len(rows), -1):
        magnitudes = abs(samples[indices])
        indices = indices[(magnitudes > 1e3 * limits.tiny) & (magnitudes < limits.max)]
        quantiles = stats.norm.cdf(np.linspace(-5, 5, quantile_count))
        ranks = np.round(quantiles * (len(indices) - 1)).astype(int)
        for i in np.unique(indices[np.argsort(samples[indices])][ranks]):
            x, row = samples[i], parameters[:, i]
            # These samplers subtract from a bound, so their error is relative to it.
            bounds = {"triangular": row, "truncated_normal": row[2:], "uniform": row}.get(
                method, []
            )
            magnitude = max(abs(y) for y in (x, *bounds) if np.isfinite(y))
            if method == "lognormal":  # exp amplifies the rounding error of its argument
                magnitude *= 1 + abs(np.log(x))
            step = SAMPLE_ULP_COUNT * float(limits.eps) * magnitude
            expected, perturbed = (
                compute_reference_derivatives(method, y, row) for y in (x, x + step)
            )
            error = abs(derivatives[:, i] - expected) - abs(perturbed - expected) - limits.tiny
            if method == "truncated_normal" and row[3] - row[2] > row[1] / 2:
                error -= TRUNCATED_NORMAL_ABSOLUTE_ERROR
            assert np.isfinite(derivatives[:, i][abs(expected) < limits.max]).all()
            is_checked = (abs(expected) < limits.max) & (error > 0)
            relative = error[is_checked] / abs(expected[is_checked])
            errors.append((max(relative, default=0), row.tolist(), x, derivatives[:, i], expected))
    return max(errors, key=lambda x: x[0])


@pytest.mark.parametrize("dtype", DEEP_FLOAT64)
@pytest.mark.parametrize("method", PARAMETER_ROWS)
def test_derivative_matches_quantile_derivative(device, method, dtype):
    error, *details = measure_relative_error(device, method, dtype, 20_000, 5)
    assert error <= TOLERANCES[dtype], details


@pytest.mark.deep
@pytest.mark.parametrize("dtype", BOTH_DTYPES)
@pytest.mark.parametrize("method", PARAMETER_ROWS)
def test_derivative_matches_quantile_derivative_densely(device, method, dtype):
    error, *details = measure_relative_error(device, method, dtype, 500_000, 25)
    assert error <= TOLERANCES[dtype], details


def define_function(name, function, parameter_names):
    parameters = dict.fromkeys(parameter_names, ParameterKind.REAL)
    return Distribution(name, lambda _, *x: function(*x), parameters)


ELASTICITY = define_function("elasticity", compute_gamma_elasticity, "axl")
BESSEL_RATIO = define_function(
    "bessel_ratio", lambda n, x, flag: where(flag == 0, *compute_bessel_ratio(n, x)), "nxf"
)


def evaluate_function(device, function, rows, dtype):
    columns = np.array(rows, dtype).T.copy()
    result = device.run_distribution(function, *map(device.create_array, columns), dtype=dtype)
    return columns.T.astype(float), result.astype(float)


def measure_elasticity_error(device, dtype, shapes, probabilities):
    rows = []
    for a in shapes:
        variates = [*stats.gamma.ppf(probabilities, a), *stats.gamma.isf(probabilities, a)]
        boundaries = [a + 1, a * 1.001 + 1, *((a + 2) * r for r in (0.1353, 0.1354, 2.718, 2.719))]
        variates += [
            x for x in boundaries if min(stats.gamma.cdf(x, a), stats.gamma.sf(x, a)) > 1e-20
        ]
        rows += [(a, x, 0) for x in variates if x > 1e-30]
        rows += [(a, 0.7, -e / a) for e in (1e-3, 1, 30) if e / a > 750]
    rows, actual = evaluate_function(device, ELASTICITY, rows, dtype)
    with mp.workdps(80):
        expected = [compute_reference_elasticity(a, mp.log(x) + offset) for a, x, offset in rows]
    errors = abs(actual / np.array(expected, float) - 1)
    return errors.max(), rows[errors.argmax()]


@pytest.mark.parametrize("dtype", BOTH_DTYPES)
def test_gamma_elasticity(device, dtype):
    shapes = [1e-30, 1e-4, 0.1, 0.7, 1, 2, 5.5, 15.99, 16, 40, 1e9]
    error, row = measure_elasticity_error(device, dtype, shapes, [1e-19, 1e-4, 0.3])
    assert error <= ELASTICITY_TOLERANCES[dtype], row


@pytest.mark.deep
@pytest.mark.parametrize("dtype", BOTH_DTYPES)
def test_gamma_elasticity_densely(device, dtype):
    shapes = [*np.geomspace(1e-12, 0.01, 5), *np.geomspace(0.02, 200, 45), 1e3, 1e5, 1e12, 1e37]
    probabilities = [1e-20, 1e-15, 1e-10, 1e-7, 1e-5, 1e-3, 0.01, 0.05, 0.15, 0.3, 0.45]
    error, row = measure_elasticity_error(device, dtype, shapes, probabilities)
    assert error <= ELASTICITY_TOLERANCES[dtype], row


@pytest.mark.parametrize("dtype", BOTH_DTYPES)
def test_bessel_ratio_and_complement(device, dtype):
    arguments = [1e-20, 1e30, *np.geomspace(0.1, 300, 25)]
    rows = list(itertools.product([1, 1.3, 4, 30, 500], arguments, [0, 1]))
    rows, actual = evaluate_function(device, BESSEL_RATIO, rows, dtype)
    with mp.workdps(60):
        ratios = [abs(mp.besseli(n, x) / mp.besseli(n - 1, x) - flag) for n, x, flag in rows]
    np.testing.assert_allclose(actual, np.array(ratios, float), rtol=8 * np.finfo(dtype).eps)


@cache
def define_gamma_factors(gamma_count):
    """Return a distribution of the factor `index` of its sampler's successive gamma variates."""

    def sample_factor(context, index, *shapes):
        factors = [x for shape in shapes for x in sample_factored_gamma(context, shape)[:2]]
        result = factors[0]
        for i, factor in enumerate(factors):
            result = where(index == i, factor, result)
        return result

    parameters = dict.fromkeys("iab"[: gamma_count + 1], ParameterKind.REAL)
    return Distribution(f"gamma_factors_{gamma_count}", sample_factor, parameters)


def sample_log_gammas(device, shapes, dtype):
    """Return the logarithms of the gamma variates that a sampler with these shapes draws first."""
    distribution, arrays = (
        define_gamma_factors(len(shapes)),
        [device.create_array(x, dtype) for x in shapes],
    )
    factors = [
        device.run_distribution(distribution, i, *arrays, dtype=dtype).astype(float)
        for i in range(2 * len(shapes))
    ]
    return [
        [mp.log(g) - mp.mpf(e) / a for g, e, a in zip(*columns, strict=True)]
        for columns in zip(factors[::2], factors[1::2], shapes, strict=True)
    ]


@pytest.mark.parametrize("dtype", DEEP_FLOAT64)
@pytest.mark.parametrize(
    "method", ["beta", *(pytest.param(x, marks=pytest.mark.deep) for x in ("f", "standard_t"))]
)
def test_chain_rule_through_gamma_variates(device, method, dtype):
    rows = [(0.01, 0.01), (0.05, 3), (1, 1), (2.5, 0.5), (30, 7), (1e5, 2)]
    rows = [row[:1] for row in rows] if method == "standard_t" else rows
    parameters, samples, actual = compute_sample_derivatives(device, method, rows, 8, dtype)
    shapes, limits = parameters if method == "beta" else parameters / 2, np.finfo(dtype)
    with mp.workdps(40):
        logs = sample_log_gammas(device, shapes, dtype)
        for i, (k, sign) in itertools.product(
            range(len(samples)), zip(range(len(shapes)), (1, -1), strict=False)
        ):
            elasticity = compute_reference_elasticity(shapes[k, i], logs[k][i])
            if method == "beta":
                log_ratio = logs[0][i] - logs[1][i]
                factor, expected = sign / (2 * mp.cosh(log_ratio / 2)) ** 2, elasticity
                condition = 1 + (abs(logs[0][i]) + abs(logs[1][i])) / 8  # exp amplifies their error
            else:
                factor = samples[i] * (sign if method == "f" else -0.5)
                expected, condition = elasticity - 1, 1
            if 1e3 * limits.tiny < abs(factor) < limits.max / 1e9:
                error = abs(actual[k, i] * parameters[k, i] / factor - expected)
                assert error <= TOLERANCES[dtype] * elasticity * condition, (parameters[:, i], k)


@pytest.mark.parametrize("dtype", DEEP_FLOAT64)
@pytest.mark.parametrize("length", [3, 50])
def test_dirichlet_gradient(device, length, dtype):
    options = {"dtype": getattr(torch, dtype), "device": device.name}
    row_alphas = [0.004, 0.05, 1, 40] if length == 3 else [0.004, 2]
    alpha = torch.tensor(
        np.outer(row_alphas * (8 // length + 1), np.linspace(1, 2, length)), **options
    )
    grad_output = create_torch_rng(device, 1, dtype).standard_normal(alpha.shape)
    samples = create_torch_rng(device, dtype=dtype).dirichlet(alpha.requires_grad_())
    (actual,) = torch.autograd.grad(samples, alpha, grad_output)
    alpha, grad_output, samples, actual = (
        x.detach().cpu().double().numpy() for x in (alpha, grad_output, samples, actual)
    )
    with mp.workdps(400):  # the largest component may be within 1e-300 of 1
        logs = np.reshape(sample_log_gammas(device, [alpha.ravel()], dtype), alpha.shape)
        for i, j in np.ndindex(alpha.shape):
            # The terms of z[j] (g[j] - sum(z g)), with no cancellation against a dominant z[j].
            terms = samples[i, j] * samples[i] * (grad_output[i, j] - grad_output[i])
            factor = float(compute_reference_elasticity(alpha[i, j], logs[i, j])) / alpha[i, j]
            bound = TOLERANCES[dtype] * abs(terms).sum() + np.finfo(dtype).tiny
            assert abs(actual[i, j] - terms.sum() * factor) <= bound * factor + np.finfo(dtype).tiny


def list_extreme_rows(method, dtype):
    """Return every combination of extreme values that the method accepts."""
    limits, distribution = np.finfo(dtype), DISTRIBUTIONS[method]
    values = [0, limits.smallest_subnormal, limits.tiny, 1e-20, 1e-3, 1, 3, 1e20, limits.max, INF]
    values = [sign * float(np.dtype(dtype).type(x)) for x in values for sign in (1, -1)]
    output_dtype = next(x for x in distribution.dtypes if x.name == dtype)
    rows = np.array(list(itertools.product(values, repeat=len(distribution.parameters))))
    columns = dict(zip(distribution.parameters, rows.T, strict=True))
    is_valid = np.ones(len(rows), bool)
    for constraint in distribution.constraints:
        is_valid &= constraint.predicate(
            output_dtype, *map(columns.get, constraint.parameter_names)
        )
    return rows[is_valid]


@pytest.mark.parametrize("dtype", DEEP_FLOAT64)
@pytest.mark.parametrize("method", DERIVATIVES)
def test_accepted_parameters_give_no_nan(device, method, dtype):
    rows = list_extreme_rows(method, dtype)
    repeat_count = max(4, 30_000 // len(rows))
    parameters, _, derivatives = compute_sample_derivatives(
        device, method, rows, repeat_count, dtype
    )
    is_nan = np.isnan(derivatives).any(axis=0)
    assert not is_nan.any(), np.unique(parameters.T[is_nan], axis=0)[:20].tolist()
