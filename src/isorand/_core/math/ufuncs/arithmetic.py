"""Float functions whose results are exact: classification, signs, extrema and remainders."""

import math

from isorand._core.dsl import Value, Variable, apply_sign, emit_loop, fma, where
from isorand._core.dsl.values import get_constant_number
from isorand._core.math.casts import floor
from isorand._core.math.ufuncs.branches import recompute_rare_lanes


def is_nan(x: Value) -> Value:
    return x != x


def is_infinite(x: Value) -> Value:
    return abs(x) == math.inf


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def is_positive_normal(x: Value) -> Value:
    """Return whether `x` is positive, finite and not subnormal."""
    # LLVM would merge two float comparisons into a class test, which takes twice as long.
    min_normal_bits = 1 << x.type.mantissa_bits
    offset = x.bitcast_to(x.type.unsigned) - min_normal_bits
    return offset < 2 * x.type.exponent_bias * min_normal_bits


def has_sign_bit(x: Value) -> Value:
    """Return the sign bit of `x`. It is false for NaN, whose sign differs by target."""
    return (x.bitcast_to(x.type.signed) < 0) & ~is_nan(x)


def copysign(magnitude: Value, sign: Value) -> Value:
    """Return `magnitude` with the sign of `sign`. A NaN `sign` counts as positive."""
    return apply_sign(abs(magnitude), where(is_nan(sign), 0, sign))


def sign(x: Value) -> Value:
    """Return 1, -1, +0 or NaN."""
    return where(x > 0, 1, where(x < 0, -1, x + 0))


def minimum(a: Value, b: Value) -> Value:
    """Return the smaller operand, NaN if either is NaN, or `b` if they compare equal."""
    return where(~(a >= b) if _is_ordered_constant(b) else (a < b) | is_nan(a), a, b)


def maximum(a: Value, b: Value) -> Value:
    """Return the larger operand, NaN if either is NaN, or `b` if they compare equal."""
    return where(~(a <= b) if _is_ordered_constant(b) else (a > b) | is_nan(a), a, b)


def _is_ordered_constant(x: Value) -> bool:
    number = get_constant_number(x)
    return number is not None and not math.isnan(number)


def fmin(a: Value, b: Value) -> Value:
    """Return the smaller operand, ignoring a NaN, or `b` if they compare equal."""
    return where((a < b) | is_nan(b), a, b)


def fmax(a: Value, b: Value) -> Value:
    """Return the larger operand, ignoring a NaN, or `b` if they compare equal."""
    return where((a > b) | is_nan(b), a, b)


def clip(x: Value, lower: Value, upper: Value) -> Value:
    return minimum(maximum(x, lower), upper)


def fmod(a: Value, b: Value) -> Value:
    """Return the exact remainder of the division that truncates. It has the sign of `a`."""
    dividend, divisor = abs(a), abs(b)
    is_usual = (dividend < divisor * _get_max_quotient(a)) & (divisor < math.inf)
    usual_result = _compute_partial_remainder(dividend, divisor)
    return apply_sign(
        recompute_rare_lanes(is_usual, usual_result, _compute_long_remainder, dividend, divisor), a
    )


def _get_max_quotient(x: Value) -> float:
    return 2.0 ** (x.type.mantissa_bits - 1)


def _compute_partial_remainder(dividend: Value, divisor: Value) -> Value:
    """Return the remainder of positive, finite operands whose quotient is below 2^mantissa_bits."""
    # The rounded quotient may be too large by 1. The FMA is exact in either case.
    result = fma(-floor(dividend / divisor), divisor, dividend)
    return where(result < 0, result + divisor, result)


def _compute_long_remainder(dividend: Value, divisor: Value) -> Value:
    """Return the remainder of any non-negative scalars by long division, in at most 42 steps."""
    radix, is_valid = _get_max_quotient(dividend), is_finite(dividend) & (divisor > 0)
    result, multiple = Variable.from_value(dividend), Variable.from_value(divisor)
    with emit_loop() as exit_loop_unless:
        exit_loop_unless(is_valid & (multiple.get_value() * radix < dividend))
        multiple.set_value(multiple.get_value() * radix)
    with emit_loop() as exit_loop_unless:
        exit_loop_unless(is_valid & (result.get_value() >= divisor))
        result.set_value(_compute_partial_remainder(result.get_value(), multiple.get_value()))
        multiple.set_value(multiple.get_value() * (1 / radix))
    return where(is_valid, result.get_value(), math.nan)


def remainder(a: Value, b: Value) -> Value:
    """Return Python's `a % b`, which has the sign of `b`, or NaN if `b` is 0."""
    truncated = fmod(a, b)
    return apply_sign(abs(where(_has_opposite_sign(truncated, b), truncated + b, truncated)), b)


def floor_divide(a: Value, b: Value) -> Value:
    """Return Python's `a // b`, or `a / b` if `b` is 0."""
    truncated = fmod(a, b)
    quotient = where(b == 0, a, a - truncated) / b
    quotient = where(_has_opposite_sign(truncated, b), quotient - 1, quotient)
    # `quotient` is an integer, except for rounding errors.
    integer = floor(quotient)
    integer = where(quotient - integer > 0.5, integer + 1, integer)
    unsigned_type = a.type.unsigned
    return apply_sign(abs(integer), a.bitcast_to(unsigned_type) ^ b.bitcast_to(unsigned_type))


def _has_opposite_sign(x: Value, reference: Value) -> Value:
    """Return whether `x` is neither 0 nor NaN, and its sign differs from that of `reference`."""
    return where(reference < 0, -x, x) < 0
