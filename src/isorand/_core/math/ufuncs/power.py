"""Powers and roots of any float."""

import math

from isorand._core.dsl import Value, apply_sign, fma, get_current_trace, maximum, sqrt, where
from isorand._core.dsl.values import get_constant_number
from isorand._core.math.casts import floor
from isorand._core.math.exponential import (
    add_to_exponent,
    clamp_exp_argument,
    round_product,
    scale_by_power_of_two,
)
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import reduce_log_argument, reduce_subnormal_log_argument
from isorand._core.math.ufuncs.arithmetic import is_finite, is_infinite, is_nan, is_positive_normal
from isorand._core.math.ufuncs.branches import branch_to_general_case
from isorand._core.math.ufuncs.exponential import compute_extended_exp, is_exp_normal
from isorand._core.math.ufuncs.logarithm import compute_extended_log

# The constant exponents for which repeated multiplication stays within 8 ulp.
_MIN_EXPANDED_EXPONENT, _MAX_EXPANDED_EXPONENT = -4, 8


def compute_square_root(x: Value) -> Value:
    """Return sqrt(x). On a GPU, 0 would take a slow path, and a clamped argument is often 0."""
    if get_current_trace().target.has_simd:
        return sqrt(x)
    return where(x == 0, x, sqrt(where(x == 0, 1, x)))


def power(x: Value, y: Value) -> Value:
    """Return `x ** y`, with the special cases of C's `pow`."""
    number = get_constant_number(y)
    if (
        number is not None
        and _MIN_EXPANDED_EXPONENT <= number <= _MAX_EXPANDED_EXPONENT
        and number % 0.5 == 0
    ):
        return _expand_constant_power(x, number)
    high, low = _multiply_log(y, *reduce_log_argument(x))
    return branch_to_general_case(
        is_positive_normal(x) & is_exp_normal(high),
        add_to_exponent(*compute_extended_exp(high, low)),
        lambda: _compute_general_power(x, y),
    )


def _multiply_log(y: Value, e: Value, f: Value) -> tuple[Value, Value]:
    """Return y log(2^e (1 + f)) and its rounding error."""
    log_high, log_low = compute_extended_log(e, f)
    correction = y * log_low
    product = fma(y, log_high, correction)
    return product, fma(y, log_high, -product) + correction


def _compute_general_power(x: Value, y: Value) -> Value:
    base = abs(x)
    high, low = _multiply_log(y, *reduce_subnormal_log_argument(base))
    is_in_range = (clamp_exp_argument(high) == high) & (base > 0) & (base < math.inf)
    limit = where((base > 1) ^ (y < 0), math.inf, x.make_constant(0))
    result = where(is_in_range, scale_by_power_of_two(*compute_extended_exp(high, low)), limit)
    result = where(base == 1, 1, result)
    is_integer = floor(y) == y
    is_odd = is_integer & (floor(y * 0.5) * 2 != y)
    result = where(is_odd, apply_sign(result, x), result)
    is_invalid = is_nan(x) | is_nan(y) | ((x < 0) & is_finite(x) & ~is_integer)
    return where((x == 1) | (y == 0), 1, where(is_invalid, math.nan, result))


def _expand_constant_power(x: Value, exponent: float) -> Value:
    """Return `x ** exponent` by multiplications, for an `exponent` that is a multiple of 1/2."""
    if exponent == 0.5:
        return compute_square_root(x)  # as in NumPy, although `pow` differs for -0 and -infinity
    count = int(abs(exponent))
    if exponent % 1 == 0:
        return multiply_repeatedly(1 / x if exponent < 0 else x, count)
    x = where(x == -math.inf, math.inf, x + 0)
    if exponent < 0:
        return (multiply_repeatedly(1 / x, count) if count else 1) / sqrt(x)
    return multiply_repeatedly(x, count) * compute_square_root(x)


def multiply_repeatedly(x: Value, count: int) -> Value:
    """Return `x ** count` by repeated squaring, for `count` >= 0."""
    if count < 2:
        return x if count else x.make_constant(1)
    root = multiply_repeatedly(x, count // 2)
    return root * root * x if count % 2 else root * root


def cbrt(x: Value) -> Value:
    # |x| = 2^(3n) m, where m = 2^k (1 + f) and k is -1, 0 or 1.
    e, f = reduce_subnormal_log_argument(abs(x))
    n, exponent = round_product(e, 1 / 3)
    k = fma(n, -3, e)
    m = (f + 1) * _interpolate_power(k, 2, 0.5)
    inverse_root = evaluate_polynomial(f, get_coefficients(f"inverse_cbrt{x.type.bits}"))
    inverse_root = inverse_root * _interpolate_power(k, 0.7937005259840998, 1.2599210498948732)
    # One step of Newton's method, with a residual in twice the precision.
    inverse_square = inverse_root * inverse_root
    root = m * inverse_square
    square = root * root
    residual = fma(fma(-root, root, square), root, fma(-square, root, m))
    root = fma(residual, inverse_square * (1 / 3), root)
    return where((x != 0) & is_finite(x), apply_sign(add_to_exponent(root, exponent), x), x)


def _interpolate_power(k: Value, base: float, inverse_base: float) -> Value:
    """Return `base ** k` for `k` in {-1, 0, 1}."""
    return evaluate_polynomial(k, [1, (base - inverse_base) / 2, (base + inverse_base) / 2 - 1])


def hypot(a: Value, b: Value) -> Value:
    a, b = abs(a), abs(b)
    larger, smaller = maximum(a, b), where(a > b, b, a)
    # Scaling by a power of two keeps the square of `larger` far from overflow and underflow.
    threshold, factor = (math.ldexp(1, a.type.exponent_bias * n // 10) for n in (4, 7))

    def select_scale(if_large: float, if_small: float) -> Value:
        scale = where(larger < 1 / threshold, if_small, a.make_constant(1))
        return where(larger > threshold, if_large, scale)

    x, y = (side * select_scale(1 / factor, factor) for side in (larger, smaller))
    result = sqrt(fma(x, x, y * y)) * select_scale(factor, 1 / factor)
    return where(is_infinite(a) | is_infinite(b), math.inf, result)
