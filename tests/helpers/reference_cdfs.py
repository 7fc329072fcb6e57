"""Reference CDFs independent of isorand, and the parameters of the goodness-of-fit tests.

The parameters lie on both sides of every threshold between algorithms, and at the extremes.
"""

import numpy as np
from scipy import integrate, special, stats

INF = np.inf


class ReferenceDistribution:
    """Provides `sf` and `cdf` like a frozen SciPy distribution. `cdf` defaults to `1 - sf`."""

    def __init__(self, sf, cdf=None):
        self.sf, self.cdf = sf, cdf or (lambda x: 1 - sf(x))


def _create_from_pmf(min_count, weights):
    """Return the distribution with P(min_count + i) proportional to `weights[i]`."""
    pmf = weights / weights.sum()
    cdf_table, sf_table = np.r_[0, np.cumsum(pmf)], np.r_[np.cumsum(pmf[::-1])[::-1], 0]

    def compute_index(x):
        return np.clip(np.floor(x) - min_count + 1, 0, len(cdf_table) - 1).astype(int)

    return ReferenceDistribution(
        lambda x: sf_table[compute_index(x)], lambda x: cdf_table[compute_index(x)]
    )


def _create_from_pmf_ratio(mean, support_min, support_max, compute_pmf_ratio):
    """Tabulate a PMF near `mean` from `compute_pmf_ratio(k)` = P(k + 1) / P(k)."""
    half_width = int(14 * mean**0.5 + 60)
    min_count = max(support_min, int(mean) - half_width)
    k = np.arange(min_count, min(support_max, int(mean) + half_width), dtype=float)
    log_pmf = np.r_[0, np.cumsum(np.log(compute_pmf_ratio(k)))]
    return _create_from_pmf(min_count, np.exp(log_pmf - log_pmf.max()))


def create_hypergeometric_distribution(ngood, nbad, nsample):
    def compute_pmf_ratio(k):
        return (ngood - k) * (nsample - k) / ((k + 1) * (nbad - nsample + k + 1))

    return _create_from_pmf_ratio(
        nsample * ngood / (ngood + nbad),
        max(0, nsample - nbad),
        min(ngood, nsample),
        compute_pmf_ratio,
    )


def _create_binomial(n, p):
    """Sum the PMF, because SciPy's CDF has an error of 1e-9 for `n` near 1e9."""
    if n * p > 1e12:
        return _create_rounded_normal(n * p, n * p * (1 - p))
    return _create_from_pmf_ratio(n * p, 0, n, lambda k: (n - k) * p / ((k + 1) * (1 - p)))


def _create_gamma(shape, scale):
    """Use the leading term of the CDF's series where `x / scale` would underflow."""
    scipy_gamma = stats.gamma(shape, scale=scale)

    def compute_cdf(x):
        leading_term = np.exp(
            shape * (np.log(x.clip(0)) - np.log(scale)) - special.gammaln(shape + 1)
        )
        return np.where(x < scale * 1e-30, leading_term, scipy_gamma.cdf(x))

    return ReferenceDistribution(
        lambda x: np.where(x < scale * 1e-30, 1 - compute_cdf(x), scipy_gamma.sf(x)), compute_cdf
    )


def _create_vonmises(mu, kappa):
    x = np.linspace(-1, 1, 2_000_001) * (np.pi if mu or kappa < 100 else 12 / kappa**0.5)
    density = np.exp(-2 * kappa * np.sin((x - mu) / 2) ** 2)
    lower_integral = integrate.cumulative_simpson(density, initial=0)
    upper_integral = integrate.cumulative_simpson(density[::-1], initial=0)[::-1]
    return ReferenceDistribution(
        lambda y: np.interp(y, x, upper_integral) / upper_integral[0],
        lambda y: np.interp(y, x, lower_integral) / lower_integral[-1],
    )


def _create_f(m, n):
    """Evaluate the incomplete beta function from the nearer endpoint, unlike `scipy.stats.f`."""

    def compute_cdf(x, m=m, n=n):
        odds = np.clip(x, 0, 1e300) * (m / n)
        cdf, is_low = np.empty(np.broadcast(m, n, odds).shape), odds < 1
        special.betainc(m / 2, n / 2, odds / (1 + odds), out=cdf, where=is_low)
        special.betaincc(n / 2, m / 2, 1 / (1 + odds), out=cdf, where=~is_low)
        return cdf

    return ReferenceDistribution(
        lambda x: np.where(x > 0, compute_cdf(1 / x, n, m), 1), compute_cdf
    )


def _create_student_t(df):
    def compute_sf(x):
        tail_probability = _create_f(1, df).sf(x * x) / 2
        return np.where(x > 0, tail_probability, 1 - tail_probability)

    return ReferenceDistribution(compute_sf, lambda x: compute_sf(-x))


def _create_poisson_mixture(evaluate_central, nonc):
    """Return a noncentral distribution as a Poisson(`nonc / 2`) mixture of central ones."""
    terms = np.arange(nonc + 60)
    weights = stats.poisson.pmf(terms, nonc / 2)
    terms, weights = terms[weights > 1e-40], weights[weights > 1e-40]
    return ReferenceDistribution(
        *(
            lambda x, function_name=function_name: (
                evaluate_central(x[:, None], terms, function_name) @ weights
            )
            for function_name in ("sf", "cdf")
        )
    )


def _create_rounded_normal(mean, variance):
    """Approximate a discrete distribution whose skewness is too small for any test to detect."""
    return stats.norm(mean - 0.5, variance**0.5)


def create_zipf_distribution(a, max_count=2**63 - 1):
    """Zipf's distribution, conditioned on a count of at most `max_count`."""
    overflow_mass = special.zeta(a, max_count + 1.0)
    return ReferenceDistribution(
        lambda k: (
            (special.zeta(a, np.floor(k.clip(0, float(max_count))) + 1) - overflow_mass)
            / (special.zeta(a) - overflow_mass)
        )
    )


_DISTRIBUTION_FACTORIES = {
    "random": stats.uniform,
    "uniform": lambda low, high: stats.uniform(low, high - low),
    "standard_normal": stats.norm,
    "normal": stats.norm,
    "lognormal": lambda mean, sigma: stats.lognorm(sigma, scale=np.exp(mean)),
    "standard_exponential": stats.expon,
    "exponential": lambda scale: stats.expon(scale=scale),
    "standard_gamma": stats.gamma,
    "gamma": _create_gamma,
    "beta": stats.beta,
    "chisquare": stats.chi2,
    "standard_t": _create_student_t,
    "f": _create_f,
    "noncentral_chisquare": lambda df, nonc: _create_poisson_mixture(
        lambda x, j, function_name: getattr(stats.chi2, function_name)(x, df + 2 * j), nonc
    ),
    "noncentral_f": lambda m, n, nonc: _create_poisson_mixture(
        lambda x, j, function_name: getattr(_create_f(m + 2 * j, n), function_name)(
            x * (m / (m + 2 * j))
        ),
        nonc,
    ),
    "laplace": stats.laplace,
    "logistic": stats.logistic,
    "gumbel": stats.gumbel_r,
    "pareto": stats.lomax,
    "power": stats.powerlaw,
    "rayleigh": lambda scale: stats.rayleigh(scale=scale),
    "weibull": stats.weibull_min,
    "standard_cauchy": stats.cauchy,
    "triangular": lambda a, mode, b: stats.triang((mode - a) / (b - a), a, b - a),
    "wald": lambda mean, scale: (
        stats.invgauss(mean / scale, scale=scale)
        if mean < 1e15 * scale
        else stats.levy(scale=scale)
    ),
    "vonmises": _create_vonmises,
    "truncated_normal": lambda m, s, a, b: stats.truncnorm((a - m) / s, (b - m) / s, m, s),
    "poisson": lambda lam: (
        _create_from_pmf(0, stats.poisson.pmf(np.arange(2 * lam + 60), lam))
        if lam < 2e6
        else _create_rounded_normal(lam, lam)
    ),
    "binomial": _create_binomial,
    "hypergeometric": create_hypergeometric_distribution,
    "negative_binomial": stats.nbinom,
    "geometric": lambda p: ReferenceDistribution(
        lambda k: np.exp(np.floor(k.clip(0)) * np.log1p(-p))
    ),
    "logseries": lambda p: _create_from_pmf(1, stats.logser.pmf(np.arange(1, 60 / (1 - p)), p)),
    "zipf": create_zipf_distribution,
}
CONTINUOUS_PARAMETERS = {
    "random": [()],
    "uniform": [(-3, 5)],
    "standard_normal": [()],
    "normal": [(-2, 0.5)],
    "lognormal": [(0.3, 1.5)],
    "standard_exponential": [()],
    "exponential": [(3,)],
    "standard_gamma": [(0.05,), (0.5,), (0.999,), (1,), (2.5,), (40,), (1e5,)],
    "gamma": [(3, 0.25), (0.01, 1e30)],
    "beta": [(2, 3), (0.5, 0.5), (0.99, 1), (0.05, 30), (1e4, 2e4)],
    "chisquare": [(0.3,), (2,)],
    "standard_t": [(0.2,), (1.99,), (2,), (1e6,)],
    "f": [(5, 7), (0.1, 0.2), (1.9, 2), (1e4, 3)],
    "noncentral_chisquare": [(0.1, 2), (1, 1), (1.01, 5), (2, 0), (7, 90)],
    "noncentral_f": [(0.5, 0.7, 1), (1.5, 5, 0), (3, 5, 2)],
    "laplace": [(0.5, 2)],
    "logistic": [(0.5, 2)],
    "gumbel": [(0.5, 2)],
    "pareto": [(0.1,), (1e6,)],
    "power": [(0.05,), (30,)],
    "rayleigh": [(1.5,)],
    "weibull": [(0.1,), (20,)],
    "standard_cauchy": [()],
    "triangular": [(-1, 0.5, 4), (0, 0, 1), (-1, 0, 0)],
    "wald": [(2, 3), (1, 1e-4), (1, 1e3), (1e10, 1e-9)],
    "vonmises": [(0, 0), (0, 1e-9), (0, 1.49), (0, 1.5), (10, 4), (0, 1e7), (0, 1e20)],
    "truncated_normal": [
        *[
            (0, 1, *bounds)
            for bounds in [(-2, 2), (-INF, INF), (0, INF), (2.99, 9), (3, 9), (-1e6, -5.5)]
        ],
        *[(0, 1, *bounds) for bounds in [(-0.2, 0.3), (-0.2, 0.31), (2.5, 3), (-1e-4, 1e-4)]],
        *[(0, 1, *bounds) for bounds in [(-3.5, -2.99), (-INF, -0.0), (-5, 0.1)]],
        (-40, 1, 0, 1),
        (1, 0.01, -2, 2),
    ],
}
DISCRETE_PARAMETERS = {
    "poisson": [
        (1e-5,),
        (4,),
        (15.99,),
        (16,),
        (30,),
        (16384,),
        (16385,),
        (1e6,),
        (2**26,),
        (2**26 + 1,),
        (1e16,),
        (9e18,),
    ],
    "binomial": [
        (25, 0.01),
        (1, 0.9),
        (31, 0.5),
        (32, 0.5),
        (1000, 0.5),
        (65536, 0.5),
        (65540, 0.5),
        (2**28, 0.5),
        (2**28 + 4, 0.5),
        (10**12, 1e-11),
        (10**6, 0.97),
        (2**62, 0.3),
    ],
    "hypergeometric": [
        (5, 4, 7),
        (31, 31, 31),
        (32, 32, 32),
        (500, 300, 600),
        (10**8, 10**3, 10**7),
        (131000, 131000, 131000),
        (132000, 132000, 132000),
        (10**7, 10**8, 10**6),
    ],
    "negative_binomial": [(0.01, 0.3), (5, 0.3), (3, 1e-5)],
    "geometric": [(0.9,), (2**-12,), (2e-4,), (1e-17,)],
    "logseries": [(1e-4,), (0.6,), (0.9999,)],
    "zipf": [(1.02,), (2,), (3.5,), (15,)],
}
FIT_CASES = [
    (method, parameters, dtype)
    for table, dtypes in [
        (CONTINUOUS_PARAMETERS, ["float64", "float32"]),
        (DISCRETE_PARAMETERS, ["int64"]),
    ]
    for method, regimes in table.items()
    for parameters in regimes
    for dtype in dtypes
]


def create_reference_distribution(method, *parameters):
    return _DISTRIBUTION_FACTORIES[method](*parameters)
