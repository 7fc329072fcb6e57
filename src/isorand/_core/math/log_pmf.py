"""Log probability mass functions in float64, computed without cancellation.

Loader, "Fast and accurate computation of binomial probabilities", 2000. Binomial and hypergeometric
probabilities are products and quotients of Poisson probabilities.
"""

import math

from isorand._core.dsl import F32, F64, Value, fma, where
from isorand._core.dsl.outlining import outline_function
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import (
    evaluate_log1p_remainder_factor,
    is_in_log1p_polynomial_range,
    log,
    log1p,
    log_in_range,
)


def _compute_stirling_error(k: Value) -> Value:
    """Return log k! minus Stirling's approximation of it, for an integer-valued k >= 1."""
    inverse = 1 / k
    error = evaluate_polynomial(inverse * inverse, get_coefficients("stirling_series")) * inverse
    for tabulated_k, tabulated_error in enumerate(get_coefficients("stirling_errors"), start=1):
        error = where(k == tabulated_k, tabulated_error, error)
    return error


@outline_function
def log_poisson_pmf_at_mean(k: Value) -> Value:
    """Return log P(k) for a Poisson distribution with mean `k`."""
    return where(k == 0, 0, fma(log_in_range(k * math.tau), -0.5, -_compute_stirling_error(k)))


@outline_function
def log_poisson_pmf(k: Value, mean: Value, deviation: Value) -> Value:
    """Return log P(k) for a Poisson distribution, within 1e-14 max(1, |log P|).

    `deviation` is `k - mean`, computed before `k` was rounded to float64.
    """
    t = deviation / mean
    series_deviance = (
        evaluate_polynomial(
            t, [1 / 2, -1 / 6, fma(evaluate_log1p_remainder_factor(t), t + 1, 1 / 3)]
        )
        * t
        * deviation
    )
    # The deviance is infinite if `mean` is 0, or too small for any k >= 1 to be sampled.
    deviance = where(
        is_in_log1p_polynomial_range(t), series_deviance, fma(k, log(k / mean), -deviation)
    )
    return where(k == 0, -mean, log_poisson_pmf_at_mean(k) - deviance)


def estimate_log_disjoint_probability(total: Value, m: Value, n: Value) -> Value:
    """Return the log probability that random subsets of `m` and `n` of `total` items are disjoint.

    Requires `m`, `n` <= `total` / 2. The error is below 1e-7 + 1e-14 |result|.
    """
    # The probability is Gamma(t - m) Gamma(t - n) / (Gamma(t) Gamma(t - m - n)). The leading terms
    # of Stirling's series are grouped so that each is of the order of the result.
    t = total + 1
    rest, inverse = t - m - n, 1 / t
    leading_terms = fma(n, log1p(-m * inverse), m * log1p(-n * inverse))
    leading_terms = fma(rest - 0.5, log1p(m * n * inverse / rest), leading_terms)
    errors = [_compute_stirling_error(x.convert_to(F32)) for x in (t - m, t - n, t, rest)]
    return leading_terms + (errors[0] - errors[2] + (errors[1] - errors[3])).convert_to(F64)
