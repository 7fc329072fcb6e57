"""SciPy's special functions, of any float."""

import math

from isorand._core.dsl import Value, apply_sign, fma, maximum, minimum, sqrt, where
from isorand._core.math.casts import round_to_even
from isorand._core.math.exponential import exp_in_range, scale_by_power_of_two
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import log1p, log_in_range
from isorand._core.math.quantile import compute_central_quantile_ratio, compute_scaled_survival
from isorand._core.math.trigonometry import sin_pi
from isorand._core.math.ufuncs.arithmetic import is_finite, is_positive_normal
from isorand._core.math.ufuncs.branches import branch_to_general_case
from isorand._core.math.ufuncs.exponential import compute_extended_exp, exp
from isorand._core.math.ufuncs.logarithm import compute_general_log, log

# By bit width, an x from which erf(x) rounds to 1, and one from which 2 P(Z > x) rounds to 0.
_MAX_ERF_INPUT = {32: 4, 64: 6}
_MAX_SURVIVAL_INPUT = {32: 14.5, 64: 39}
# The tail polynomial of `ndtri` is in log(-log p) minus this.
_NDTRI_TAIL_CENTER = 4
_MIN_STIRLING_INPUT = 8
_STIRLING_TERM_COUNT = {32: 3, 64: 8}
_STIRLING_CONSTANT = 0.4189385332046727  # (log(2 pi) - 1) / 2


def erf(x: Value) -> Value:
    a, bits = abs(x), x.type.bits
    central = fma(evaluate_polynomial(a * a, get_coefficients(f"erf{bits}")), a, a)
    t = minimum(a, _MAX_ERF_INPUT[bits]) - 1
    tail = 1 - exp_in_range(evaluate_polynomial(t, get_coefficients(f"log_erfc{bits}")))
    return apply_sign(where(a >= 1, tail, central), x)


def erfc(x: Value) -> Value:
    a = minimum(abs(x), _MAX_SURVIVAL_INPUT[x.type.bits] / math.sqrt(2))
    tail = _multiply_by_gaussian(compute_scaled_survival(a * math.sqrt(2)) * 2, a, -a)
    return where(x < 0, 2 - tail, where(x >= 0, tail, x))


def ndtr(x: Value) -> Value:
    a = minimum(abs(x), _MAX_SURVIVAL_INPUT[x.type.bits])
    tail = _multiply_by_gaussian(compute_scaled_survival(a), a, a * -0.5)
    return where(x > 0, 1 - tail, where(x <= 0, tail, x))


def _multiply_by_gaussian(factor: Value, a: Value, b: Value) -> Value:
    """Return `factor * exp(a * b)` with gradual underflow, without rounding `a * b`."""
    product = a * b
    mantissa, exponent = compute_extended_exp(product, fma(a, b, -product))
    return scale_by_power_of_two(mantissa * factor, exponent)


def ndtri(p: Value) -> Value:
    ratio, is_tail = compute_central_quantile_ratio(p)
    central, is_central = ratio * fma(p, 2, -1), ~is_tail & (fma(-p, p, p) > 0)

    def compute_general() -> Value:
        w = -compute_general_log(where(p < 0.5, p, 1 - p))
        coefficients, root = get_coefficients(f"ndtri_tail{p.type.bits}"), sqrt(w + w)
        residual = evaluate_polynomial(log_in_range(w) - _NDTRI_TAIL_CENTER, coefficients)
        tail = where(w == math.inf, w, fma(root, residual, root))
        return where(is_central, central, where(p < 0.5, -tail, tail))

    return branch_to_general_case(is_central, central, compute_general)


def gammaln(x: Value) -> Value:
    """Return log |Gamma(x)|."""
    a = abs(x)
    result = _compute_log_gamma(a)

    def compute_general() -> Value:
        # Gamma(x) Gamma(-x) = -pi / (x sin(pi x)). Near 0 that product overflows, but |Gamma| is
        # symmetric within rounding.
        sine = sin_pi(abs(a - round_to_even(a)))
        reflected = -compute_general_log(sine * a * (1 / math.pi)) - result
        reflected = where(sine == 0, math.inf, reflected)
        is_reflected = x < -(2.0**-x.type.mantissa_bits)
        return where(is_finite(x), where(is_reflected, reflected, result), x)

    return branch_to_general_case((x >= 0) & (x < math.inf), result, compute_general)


def _compute_log_gamma(x: Value) -> Value:
    """Return log Gamma(x) for a finite `x` >= 0."""
    # Below the range of Stirling's series, Gamma(x + 1) = x Gamma(x) relates x to 2 + t, where
    # |t| <= 1/2. Both ranges share one logarithm.
    bits, n, is_large = x.type.bits, round_to_even(x), x >= _MIN_STIRLING_INPUT
    t, product = x - n, where(n == 0, fma(x, x, x), where(n == 1, x, 1))
    for k in range(1, _MIN_STIRLING_INPUT - 1):
        product = where(n >= k + 2, product * (x - k), product)
    logarithm = log(where(is_large, x, product))
    series = evaluate_polynomial(t, get_coefficients(f"log_gamma{bits}"))
    small_result = fma(series, t, where(n < 2, 0 - logarithm, logarithm))
    inverse = 1 / maximum(x, _MIN_STIRLING_INPUT)
    coefficients = get_coefficients("stirling_series")[: _STIRLING_TERM_COUNT[bits]]
    offset = fma(evaluate_polynomial(inverse * inverse, coefficients), inverse, _STIRLING_CONSTANT)
    return where(is_large, fma(x - 0.5, logarithm - 1, offset), small_result)


def expit(x: Value) -> Value:
    decay = exp(-abs(x))
    return where(x < 0, decay, 1) / (decay + 1)


def logit(p: Value) -> Value:
    q = where(p < 0.5, p, 1 - p)
    is_usual, usual_magnitude = is_positive_normal(q), log1p(fma(q, -2, 1) / q)
    magnitude = branch_to_general_case(
        is_usual, usual_magnitude, lambda: where(is_usual, usual_magnitude, -compute_general_log(q))
    )
    return where(p < 0.5, -magnitude, magnitude)
