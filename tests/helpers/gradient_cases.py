"""Per-sample derivatives through autograd, and their mpmath references."""

import mpmath as mp
import numpy as np
import torch

import isorand


def create_torch_rng(device, seed=0, dtype="float32"):
    return isorand.default_rng(seed, xp=torch, device=device.name, dtype=dtype)


def compute_sample_derivatives(device, method, parameter_rows, repeat_count, dtype):
    """Draw `repeat_count` samples for each row of parameters.

    Return float64 arrays: the rounded parameters, the samples and the derivatives. The first and
    the last have one row for each parameter. Every call for a method and dtype shares its kernels.
    """
    columns = np.repeat(np.array(parameter_rows, np.float64), repeat_count, axis=0).T
    options = {"dtype": getattr(torch, dtype), "device": device.name, "requires_grad": True}
    parameters = [torch.tensor(x.copy(), **options) for x in columns]
    samples = getattr(create_torch_rng(device, dtype=dtype), method)(*parameters)
    derivatives = torch.autograd.grad(samples, parameters, torch.ones_like(samples))
    tensors = torch.stack(parameters), samples, torch.stack(derivatives)
    return [x.detach().cpu().double().numpy() for x in tensors]


def compute_reference_elasticity(a, log_x):
    """Return d log x / d log a at a constant Gamma(a) CDF, by differentiating mpmath's CDF."""
    a, log_x = mp.mpf(a), mp.mpf(log_x)
    with mp.workdps(40 + int(abs(mp.log10(a)))):
        x, step = mp.exp(log_x), a * mp.mpf(10) ** -12 / mp.sqrt(a + 1)
        if a > 2000:  # the series that mpmath sums would be too long
            return _integrate_elasticity(a, log_x)
        is_upper = x > a + 1
        limits = (x, mp.inf) if is_upper else (0, x)

        def compute_log_tail(shape):
            return mp.log(mp.gammainc(shape, *limits, regularized=True))

        step /= max(1, abs(a * log_x))
        slope = (compute_log_tail(a + step) - compute_log_tail(a - step)) / (2 * step)
        ratio = mp.exp(compute_log_tail(a) - (a * log_x - x - mp.loggamma(a)))
        return a * slope * ratio * (1 if is_upper else -1)


def _integrate_elasticity(a, log_x):
    """Integrate the score times the density of log x over the nearer tail."""
    x, offset = mp.exp(log_x), log_x - mp.digamma(a)
    unit = (1 if offset > 0 else -1) / (abs(x - a) + mp.sqrt(a))

    def evaluate_integrand(t):
        with mp.workdps(100):
            return (offset / unit + t) * mp.exp(a * t * unit - x * mp.expm1(t * unit))

    with mp.workdps(20):
        return a * unit**2 * mp.quad(evaluate_integrand, [0, 4, 16, 64], method="gauss-legendre")


def differentiate_quantile(cdf, x, parameters):
    """Return -(dF/dparameter) / (dF/dx) for each parameter, by central differences."""

    def differentiate_cdf(index):
        low, high = [x, *parameters], [x, *parameters]
        if mp.isinf(low[index]):
            return 0
        step = (abs(low[index]) or 1) * mp.mpf(10) ** -(mp.mp.dps // 3)
        low[index], high[index] = low[index] - step, high[index] + step
        return (cdf(*high) - cdf(*low)) / (2 * step)

    density = differentiate_cdf(0)
    return [-differentiate_cdf(i + 1) / density for i in range(len(parameters))]


def _compute_truncated_normal_cdf(x, loc, scale, low, high):
    sign = -1 if low > loc else 1  # the smaller tail probabilities do not cancel
    at_x, at_low, at_high = (mp.ncdf(sign * (y - loc) / scale) for y in (x, low, high))
    return (at_x - at_low) / (at_high - at_low)


def _compute_triangular_cdf(x, left, mode, right):
    if x < mode:
        return (x - left) ** 2 / ((right - left) * (mode - left))
    return 1 - (right - x) ** 2 / ((right - left) * (right - mode))


def _compute_wald_cdf(x, mean, scale):
    root = mp.sqrt(scale / x)
    return mp.ncdf(root * (x / mean - 1)) + mp.exp(2 * scale / mean) * mp.ncdf(
        -root * (x / mean + 1)
    )


def _differentiate_gamma(x, shape, scale):
    return x / shape * compute_reference_elasticity(shape, mp.log(x / scale)), x / scale


def _differentiate_vonmises(x, mu, kappa):
    """Integrate the score times the density from the mean. `mu` must be 0."""
    mean_cosine, cosine = mp.besseli(1, kappa) / mp.besseli(0, kappa), mp.cos(x)

    def evaluate_integrand(t):
        with mp.workdps(100):
            return (
                (mean_cosine - mp.cos(t * x))
                * mp.exp(kappa * (mp.cos(t * x) - cosine))
                * (kappa + 1)
            )

    with mp.workdps(24):
        return 1, mp.quad(evaluate_integrand, [0, 1], method="gauss-legendre") * x / (kappa + 1)


def _differentiate_noncentral_chisquare(x, df, nonc):
    """dF/dnonc is minus the density with df + 2. The derivative in `df` is not the quantile's."""
    factors = [mp.hyp0f1(df / 2 + i, nonc * x / 4, maxterms=10**6) for i in (0, 1)]
    return None, x / df * factors[1] / factors[0]


_CDFS = {
    "exponential": lambda x, scale: -mp.exp(-x / scale),
    "gumbel": lambda x, loc, scale: mp.exp(-mp.exp((loc - x) / scale)),
    "laplace": lambda x, loc, scale: -mp.sign(x - loc) * mp.exp(-abs(x - loc) / scale),
    "logistic": lambda x, loc, scale: mp.tanh((x - loc) / scale / 2),
    "lognormal": lambda x, mean, sigma: mp.ncdf(mp.log(x), mean, sigma),
    "normal": mp.ncdf,
    "pareto": lambda x, a: -((1 + x) ** -a),
    "power": lambda x, a: x**a,
    "rayleigh": lambda x, scale: -mp.exp(-((x / scale) ** 2) / 2),
    "triangular": _compute_triangular_cdf,
    "truncated_normal": _compute_truncated_normal_cdf,
    "uniform": lambda x, low, high: (x - low) / (high - low),
    "wald": _compute_wald_cdf,
    "weibull": lambda x, a: -mp.exp(-(x**a)),
}  # each up to an additive constant
_QUANTILE_DERIVATIVES = {
    "chisquare": lambda x, df: [_differentiate_gamma(x, df / 2, 2)[0] / 2],
    "gamma": _differentiate_gamma,
    "noncentral_chisquare": _differentiate_noncentral_chisquare,
    "standard_gamma": lambda x, shape: _differentiate_gamma(x, shape, 1)[:1],
    "vonmises": _differentiate_vonmises,
}


def compute_reference_derivatives(method, x, parameters):
    """Return the derivatives of the quantile `x` with respect to each parameter."""
    with mp.workdps(120):
        x, *parameters = (mp.mpf(float(y)) for y in (x, *parameters))
        if method in _CDFS:
            derivatives = differentiate_quantile(_CDFS[method], x, parameters)
        else:
            derivatives = _QUANTILE_DERIVATIVES[method](x, *parameters)
    return np.array([np.nan if y is None else float(y) for y in derivatives])
