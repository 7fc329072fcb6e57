"""Random parameters over each distribution's range, so that no benchmark uses favourable ones."""

import numpy as np

_rng = np.random.default_rng(2027)


def sample_log_uniform(low: float, high: float, size: int | None = None) -> float:
    return np.exp(_rng.uniform(np.log(low), np.log(high), size))


def _sample_shapes(count: int) -> list[float]:
    return [sample_log_uniform(0.05, 500) for _ in range(count)]


def _sample_probability() -> float:
    return 1 / (1 + sample_log_uniform(1e-4, 1e4))


def _sample_loc_and_scale() -> tuple[float, float]:
    return _rng.normal(0, 10), sample_log_uniform(1e-3, 1e3)


def _sample_sorted_bounds(count: int) -> list[float]:
    return sorted(_rng.normal(0, 3, count).tolist())


def _sample_hypergeometric_parameters() -> tuple[int, int, int]:
    ngood, nbad = int(sample_log_uniform(2, 1e6)), int(sample_log_uniform(2, 1e6))
    return ngood, nbad, int(sample_log_uniform(1, ngood + nbad))


PARAMETER_SAMPLERS = {
    **dict.fromkeys(["random", "bits", "standard_normal", "standard_exponential"], tuple),
    **dict.fromkeys(["normal", "gumbel", "laplace", "logistic"], _sample_loc_and_scale),
    **dict.fromkeys(["standard_gamma", "chisquare", "standard_t"], lambda: _sample_shapes(1)),
    **dict.fromkeys(["exponential", "rayleigh", "pareto"], lambda: _sample_shapes(1)),
    **dict.fromkeys(["power", "weibull"], lambda: _sample_shapes(1)),
    **dict.fromkeys(["gamma", "beta", "f", "wald"], lambda: _sample_shapes(2)),
    **dict.fromkeys(["bernoulli", "geometric", "logseries"], lambda: [_sample_probability()]),
    "standard_cauchy": tuple,
    "lognormal": lambda: (_rng.normal(), sample_log_uniform(0.01, 10)),
    "uniform": lambda: _sample_sorted_bounds(2),
    "triangular": lambda: _sample_sorted_bounds(3),
    "truncated_normal": lambda: (0.0, 1.0, *_sample_sorted_bounds(2)),
    "vonmises": lambda: (_rng.normal(), sample_log_uniform(0.01, 1e3)),
    "noncentral_chisquare": lambda: _sample_shapes(2),
    "noncentral_f": lambda: _sample_shapes(3),
    "integers": lambda: (0, int(sample_log_uniform(2, 2**62))),
    "poisson": lambda: [sample_log_uniform(0.01, 1e9)],
    "binomial": lambda: (int(sample_log_uniform(1, 1e9)), _sample_probability()),
    "negative_binomial": lambda: (*_sample_shapes(1), _sample_probability()),
    "hypergeometric": _sample_hypergeometric_parameters,
    "zipf": lambda: [1 + sample_log_uniform(0.05, 10)],
}


def sample_parameters(method: str) -> tuple:
    """Return positional arguments for `method`, as Python ints and floats."""
    return tuple(x if isinstance(x, int) else float(x) for x in PARAMETER_SAMPLERS[method]())
