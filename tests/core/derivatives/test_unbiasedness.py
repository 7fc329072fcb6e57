"""The mean of f'(x) dx/dparameter must be the derivative of SciPy's expectation of f(x)."""

import numpy as np
import pytest
import torch
from helpers.gradient_cases import compute_sample_derivatives, create_torch_rng
from helpers.statistical_assertions import SIGNIFICANCE_LEVEL
from scipy import special, stats

from isorand._core.derivatives.registry import DERIVATIVES

MAX_Z_SCORE = stats.norm.isf(SIGNIFICANCE_LEVEL / 2)
SAMPLE_COUNT = 200_000


def create_truncated_normal(loc, scale, low, high):
    return stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)


def create_triangular(left, mode, right):
    return stats.triang((mode - left) / (right - left), left, right - left)


# Each method's SciPy distribution, and parameters that cover its sampler's regimes.
CASES = {
    "beta": (stats.beta, [(0.01, 0.02), (0.5, 3), (1, 1), (20, 7)]),
    "chisquare": (stats.chi2, [(0.3,), (2,), (9,)]),
    "exponential": (lambda scale: stats.expon(0, scale), [(2,)]),
    "f": (stats.f, [(0.7, 30), (5, 24)]),
    "gamma": (lambda a, scale: stats.gamma(a, 0, scale), [(0.01, 2), (1, 3), (2.5, 0.5), (90, 1)]),
    "gumbel": (stats.gumbel_r, [(1, 2)]),
    "laplace": (stats.laplace, [(1, 2)]),
    "logistic": (stats.logistic, [(1, 2)]),
    "lognormal": (lambda mean, sigma: stats.lognorm(sigma, 0, np.exp(mean)), [(0.5, 0.3)]),
    "noncentral_chisquare": (stats.ncx2, [(0.3, 0.01), (0.5, 2), (1, 1), (1.2, 3), (6, 40)]),
    "noncentral_f": (stats.ncf, [(0.5, 30, 2), (1, 25, 0.1), (4, 24, 3)]),
    "normal": (stats.norm, [(1, 2)]),
    "pareto": (stats.lomax, [(14,)]),
    "power": (stats.powerlaw, [(0.3,), (4,)]),
    "rayleigh": (lambda scale: stats.rayleigh(0, scale), [(2,)]),
    "standard_gamma": (stats.gamma, [(0.3,), (7,)]),
    "standard_t": (stats.t, [(14,)]),
    "triangular": (create_triangular, [(-1, 0.5, 3)]),
    "truncated_normal": (create_truncated_normal, [(1, 2, -1, 2), (0, 1, 4, 6), (1, 1, -0.2, 0.1)]),
    "uniform": (lambda low, high: stats.uniform(low, high - low), [(-1, 3)]),
    "vonmises": (None, [(0.5, 0.3), (3, 2), (-1, 40)]),
    "wald": (lambda mean, scale: stats.invgauss(mean / scale, 0, scale), [(1, 1), (0.5, 9)]),
    "weibull": (stats.weibull_min, [(1.5,), (6,)]),
}


def assert_mean_matches(terms, expected):
    """`terms` has independent samples on its first axis."""
    standard_error = terms.std(axis=0) / np.sqrt(len(terms))
    tolerance = MAX_Z_SCORE * standard_error + 1e-5 * (1e-2 + abs(expected))
    assert (abs(terms.mean(axis=0) - expected) <= tolerance).all(), (terms.mean(axis=0), expected)


def differentiate_numerically(function, row):
    steps = np.diag(1e-5 * np.maximum(abs(row), 1))
    return np.array([(function(row + x) - function(row - x)) / (2 * x.sum()) for x in steps])


def compute_moment(method, order, row):
    """Return E[x^order], or E[cos(order x)] for an angle."""
    if method == "vonmises":
        return np.cos(order * row[0]) * special.ive(order, row[1]) / special.ive(0, row[1])
    mean, variance = CASES[method][0](*row).stats()
    return mean if order == 1 else variance + mean**2


def test_cases_cover_derivatives():
    assert CASES.keys() == DERIVATIVES.keys()


@pytest.mark.parametrize(
    ("dtype", "sample_count"),
    [("float32", SAMPLE_COUNT), pytest.param("float64", 10 * SAMPLE_COUNT, marks=pytest.mark.deep)],
)
@pytest.mark.parametrize("method", CASES)
def test_moment_derivatives_are_unbiased(device, method, dtype, sample_count):
    for row in np.array(CASES[method][1], float):
        _, x, derivatives = compute_sample_derivatives(device, method, [row], sample_count, dtype)
        for order in (1, 2):
            slope = -order * np.sin(order * x) if method == "vonmises" else order * x ** (order - 1)
            expected = differentiate_numerically(
                lambda y, k=order: compute_moment(method, k, y), row
            )
            assert_mean_matches((slope * derivatives).T, expected)


@pytest.mark.parametrize("alpha", [(0.01, 0.02, 0.005), (0.5, 2, 30)])
def test_dirichlet_gradient_is_unbiased(device, alpha):
    alpha, weights = np.array(alpha), np.array([1, -2, 0.5])
    rows = torch.tensor(np.tile(alpha, (SAMPLE_COUNT, 1)), dtype=torch.float32, device=device.name)
    samples = create_torch_rng(device).dirichlet(rows.requires_grad_())
    (samples**2 * samples.new_tensor(weights)).sum().backward()

    def compute_expectation(x):
        return weights @ (stats.dirichlet.var(x) + stats.dirichlet.mean(x) ** 2)

    expected = differentiate_numerically(compute_expectation, alpha)
    assert_mean_matches(rows.grad.double().cpu().numpy(), expected)


def test_matrix_gradients_are_unbiased(device):
    """E[x'Wx] = trace(W cov) + mean'W mean, and a Wishart's E[trace(W X)] = df trace(W scale)."""
    matrix = np.array([[2, 1.2, 0.1], [1.2, 1, 0.3], [0.1, 0.3, 3]])  # it pivots on 0, 2, 1
    mean, df, weights = np.array([1, -2, 0.5]), 2.6, np.array([[1, 2, 0], [2, -1, 3], [0, 3, 0.5]])
    rng, batches = create_torch_rng(device), []
    options = {"dtype": torch.float32, "device": device.name, "requires_grad": True}
    for _ in range(200):
        tensors = [torch.tensor(x, **options) for x in (mean, matrix, matrix)]
        tensors.append(torch.tensor(df, requires_grad=True))
        x = rng.multivariate_normal(*tensors[:2], size=300)
        moments = x.T @ x / 300 + rng.wishart(tensors[3], tensors[2], size=300).mean(0)
        gradients = torch.autograd.grad((moments * x.new_tensor(weights)).sum(), tensors)
        batches.append(torch.cat([y.cpu().ravel() for y in gradients]).double().numpy())
    expected = 2 * weights @ mean, weights, df * weights, np.trace(weights @ matrix)
    assert_mean_matches(np.array(batches), np.concatenate(list(map(np.ravel, expected))))
