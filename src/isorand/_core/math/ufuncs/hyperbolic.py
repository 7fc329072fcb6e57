"""Hyperbolic functions and their inverses, of any float."""

import math

from isorand._core.dsl import U32, Value, apply_sign, fma, minimum, sqrt, where
from isorand._core.math.exponential import (
    add_to_exponent,
    clamp_exp_argument,
    expm1,
    reduce_exp_argument,
    scale_by_power_of_two,
)
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import LN_2, log1p
from isorand._core.math.ufuncs.arithmetic import is_nan

# Above this x, or this n = x / log 2, exp(-x) is negligible beside exp(x) in both float types.
_SATURATION_LIMIT, _SATURATION_EXPONENT = 20, 30


def sinh(x: Value) -> Value:
    return where(is_nan(x), x, apply_sign(_combine_exponentials(abs(x), -1), x))


def cosh(x: Value) -> Value:
    return where(is_nan(x), x, _combine_exponentials(abs(x), 1))


def _combine_exponentials(x: Value, sign: int) -> Value:
    """Return (exp(x) + sign exp(-x)) / 2 for `x` >= 0, without a division.

    With x = n log 2 + r and q = sign 4^-n, this is 2^(n - 1) ((1 + q) cosh r + (1 - q) sinh r).
    """
    r, n = reduce_exp_argument(clamp_exp_argument(x))
    square, coefficients = r * r, get_coefficients(f"exp{x.type.bits}")
    even_part = evaluate_polynomial(square, coefficients[::2]) * square
    odd_part = fma(evaluate_polynomial(square, coefficients[1::2]) * square, r, r)
    low_bits = minimum(n.convert_to(U32) & 0xFFF, _SATURATION_EXPONENT).convert_to(n.type)
    q = add_to_exponent(x.make_constant(sign), low_bits * -2)
    mantissa = fma(1 + q, even_part, (1 - q) * odd_part) + (1 + q)
    return scale_by_power_of_two(mantissa, n - 1)


def tanh(x: Value) -> Value:
    growth = expm1(minimum(abs(x), _SATURATION_LIMIT) * 2)
    return where(is_nan(x), x, apply_sign(growth / (growth + 2), x))


def arcsinh(x: Value) -> Value:
    a = abs(x)
    result = _compute_inverse(a, fma(a, a / (sqrt(fma(a, a, 1)) + 1), a))
    return where(is_nan(x), x, apply_sign(result, x))


def arccosh(x: Value) -> Value:
    t = x - 1
    return where(x >= 1, _compute_inverse(x, t + sqrt(fma(t, t, t + t))), math.nan)


def _compute_inverse(x: Value, argument: Value) -> Value:
    """Return log1p(argument), or log(2x) if `x` is so large that `argument` may have overflowed."""
    is_large = x > 2.0**x.type.mantissa_bits
    result = log1p(where(is_large, x, argument))
    return where(is_large, result + LN_2, result)


def arctanh(x: Value) -> Value:
    a = abs(x)
    return where(a <= 1, apply_sign(log1p((a + a) / (1 - a)) * 0.5, x), math.nan)
