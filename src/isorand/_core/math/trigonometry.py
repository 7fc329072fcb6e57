"""Sine, cosine and arctangent, over the argument ranges that samplers need."""

import math

from isorand._core.dsl import F64, Value, fma, maximum, minimum, where
from isorand._core.math.fitted import evaluate_odd_series, evaluate_polynomial, get_coefficients

# The rounding error of pi in float32.
_PI_RESIDUAL = float.fromhex("-0x1.777a5cp-24")


def sin_pi(x: Value) -> Value:
    """Return sin(pi x) within 3 ulp, for |x| <= 1/2."""
    return evaluate_polynomial(x * x, get_coefficients(f"sine{x.type.bits}")) * x


def cos_pi(x: Value) -> Value:
    """Return cos(pi x) within 4 ulp, for |x| <= 1/2."""
    return sin_pi(0.5 - abs(x))


def sin_in_range(x: Value) -> Value:
    """Return sin(x) for |x| <= pi / 2."""
    return evaluate_odd_series(x, get_coefficients(f"radian_sine{x.type.bits}"))


def compute_sin_cos(x: Value) -> tuple[Value, Value]:
    """Return the sine and cosine of the angle `pi * x` in float64, or of `x` in float32.

    For angles up to 2 pi, the absolute error is at most 2 ulp of 1.
    """
    magic_bias = 3 << (x.type.mantissa_bits - 1)  # adding it rounds to an integer
    shifted = x + magic_bias if x.type == F64 else fma(x, 1 / math.pi, magic_bias)
    pi_multiple = shifted - magic_bias
    if x.type == F64:
        pair = sin_pi(x - pi_multiple), cos_pi(x - pi_multiple)
    else:
        r = fma(pi_multiple, -_PI_RESIDUAL, fma(pi_multiple, -math.pi, x))
        pair = sin_in_range(r), evaluate_polynomial(r * r, [1, *get_coefficients("radian_cosine")])
    unsigned_type = x.type.unsigned
    sign = shifted.bitcast_to(unsigned_type) << (unsigned_type.bits - 1)
    sine, cosine = ((y.bitcast_to(unsigned_type) ^ sign).bitcast_to(x.type) for y in pair)
    return sine, cosine


def atan2_first_quadrant(y: Value, x: Value) -> Value:
    """Return atan(y / x) within 3 ulp, for y, x >= 0 that are not both 0."""
    t = minimum(y, x) / maximum(y, x)
    reduced_angle = evaluate_polynomial(t * t, get_coefficients(f"arctangent{t.type.bits}")) * t
    return where(y > x, math.pi / 2 - reduced_angle, reduced_angle)
