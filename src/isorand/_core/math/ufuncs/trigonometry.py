"""Trigonometric functions and their inverses, of any float."""

import math
import struct
from collections.abc import Callable

from isorand._core.dsl import (
    F64,
    I64,
    U64,
    Value,
    apply_sign,
    fma,
    get_current_trace,
    maximum,
    minimum,
    multiply_wide,
    sqrt,
    where,
)
from isorand._core.dsl.memory import Buffer
from isorand._core.math.exponential import round_product
from isorand._core.math.fitted import evaluate_odd_series, evaluate_polynomial, get_coefficients
from isorand._core.math.trigonometry import atan2_first_quadrant, sin_in_range
from isorand._core.math.ufuncs.arithmetic import is_finite, is_nan
from isorand._core.math.ufuncs.branches import recompute_rare_lanes

# By bit width, the largest argument for which pi / 2 in three floats reduces it accurately.
_MAX_MODERATE_ANGLE = {32: 2.0**16, 64: 2.0**40}


def sin(x: Value) -> Value:
    return _flip_sign(_evaluate_periodic(abs(x), _reconstruct_sine, 2, False), x)


def cos(x: Value) -> Value:
    # cos((2n - 1) pi / 2 + r) = (-1)^n sin(r)
    return _evaluate_periodic(abs(x), _reconstruct_sine, 2, True)


def tan(x: Value) -> Value:
    return _flip_sign(_evaluate_periodic(abs(x), _reconstruct_tangent, 1, False), x)


def _flip_sign(x: Value, sign: Value) -> Value:
    """Negate `x` in the lanes where the top bit of `sign` is set."""
    type = x.type.unsigned
    return (x.bitcast_to(type) ^ (sign.bitcast_to(type) & 1 << type.bits - 1)).bitcast_to(x.type)


def _reconstruct_sine(r: Value, n: Value) -> Value:
    """Return sin(n pi + r)."""
    # Near pi / 2, the polynomial's rounding errors would give results above 1.
    magnitude = minimum(abs(sin_in_range(r)), 1)
    return apply_sign(magnitude, r.bitcast_to(n.type) ^ n << n.type.bits - 1)


def _reconstruct_tangent(r: Value, n: Value) -> Value:
    """Return tan(n pi / 2 + r)."""
    tangent = evaluate_odd_series(r, get_coefficients(f"tangent{r.type.bits}"))
    return where(n & 1 == 0, tangent, -1 / tangent)


def _evaluate_periodic(
    x: Value, reconstruct: Callable[[Value, Value], Value], quadrant_count: int, is_shifted: bool
) -> Value:
    """Return `reconstruct(r, n)`, where `x` = (n - s) p + r is non-negative and |r| <= p / 2.

    p is `quadrant_count` times pi / 2, and s is 1/2 if `is_shifted`, otherwise 0. Only the lowest
    bit of the integer n is valid.
    """
    inverse_period = 2 / math.pi / quadrant_count
    if is_shifted:
        multiple, n = round_product(fma(x, inverse_period, 0.5), 1)
        multiple = multiple - 0.5
    else:
        multiple, n = round_product(x, inverse_period)
    r = x
    for term in get_coefficients(f"half_pi{x.type.bits}"):  # Cody and Waite's reduction
        r = fma(multiple, -term * quadrant_count, r)

    def compute_lane(angle: Value) -> Value:
        residue, parity = _reduce_large_angle(angle.convert_to(F64), quadrant_count, is_shifted)
        result = reconstruct(residue.convert_to(x.type), parity.convert_to(n.type))
        return where(is_finite(angle), result, math.nan)

    is_moderate = x <= _MAX_MODERATE_ANGLE[x.type.bits]
    return recompute_rare_lanes(is_moderate, reconstruct(r, n), compute_lane, x)


def _reduce_large_angle(x: Value, quadrant_count: int, is_shifted: bool) -> tuple[Value, Value]:
    """Return r and n as in `_evaluate_periodic`, for a scalar float64 `x` >= 1.

    Payne and Hanek, "Radian reduction for trigonometric functions", 1983. With x = m 2^e, the bits
    of 1 / pi before a 192-bit window add only even integers to x / p.
    """
    words = get_coefficients("inverse_pi_words")
    table = Buffer.declare_global(
        "inverse_pi_words",
        U64,
        struct.pack(f"={len(words)}Q", *words),
        get_current_trace().target.address_space,
    )
    bits = x.bitcast_to(U64)
    mantissa = bits & (1 << F64.mantissa_bits) - 1 | 1 << F64.mantissa_bits
    exponent = maximum(bits >> F64.mantissa_bits & 0x7FF, F64.exponent_bias) - F64.exponent_bias
    # Bit i of the table, counted from the most significant, has weight 2^(127 - i).
    first_bit = exponent + (127 - F64.mantissa_bits + (quadrant_count == 1))
    loaded, shift = [table.load_value((first_bit >> 6) + i) for i in range(4)], first_bit & 63
    window = [loaded[i] << shift | loaded[i + 1] >> 1 >> 63 - shift for i in range(3)]
    # (high, low) is x / p + s modulo 2, with 127 fractional bits.
    middle_high, middle_low = multiply_wide(mantissa, window[1])
    low = middle_low + multiply_wide(mantissa, window[2])[0]
    high = mantissa * window[0] + middle_high + (low < middle_low).convert_to(U64)
    high = high + (is_shifted << 62)
    # Sum the signed fraction in three parts that convert exactly, so that cancellation is harmless.
    parts = (high << 1).bitcast_to(I64) >> 22, (high & (1 << 21) - 1) << 21 | low >> 43, low << 21
    first, second, third = (part.convert_to(F64) for part in parts)
    leading = fma(first, 2.0**42, second)
    trailing = fma(third, 2.0**-64, fma(first, 2.0**42, -leading) + second)
    period, period_low, _ = (c * quadrant_count * 2.0**-84 for c in get_coefficients("half_pi64"))
    r = fma(leading, period, fma(leading, period_low, trailing * period))
    return r, high + (1 << 62) >> 63


def _compute_reduced_arcsin(x: Value) -> tuple[Value, Value]:
    """Return whether |x| > 1/2, and arccos(|x|) / 2 if so, otherwise arcsin(|x|)."""
    is_large, complement = abs(x) > 0.5, fma(abs(x), -0.5, 0.5)
    sine, square = where(is_large, sqrt(complement), abs(x)), where(is_large, complement, x * x)
    series = evaluate_polynomial(square, get_coefficients(f"arcsine{x.type.bits}"))
    return is_large, fma(series * square, sine, sine)


def arcsin(x: Value) -> Value:
    is_large, angle = _compute_reduced_arcsin(x)
    half_pi, half_pi_low, _ = get_coefficients(f"half_pi{x.type.bits}")
    return apply_sign(where(is_large, fma(angle, -2, half_pi) + half_pi_low, angle), x)


def arccos(x: Value) -> Value:
    is_large, angle = _compute_reduced_arcsin(x)
    half_pi, half_pi_low, _ = get_coefficients(f"half_pi{x.type.bits}")
    complement = half_pi - (where(is_large, angle, apply_sign(angle, x)) - half_pi_low)
    return where(is_large, where(x > 0, angle, complement) * 2, complement)


def arctan(x: Value) -> Value:
    return where(is_nan(x), x, apply_sign(atan2_first_quadrant(abs(x), x.make_constant(1)), x))


def arctan2(y: Value, x: Value) -> Value:
    # Two zeros or two infinities have no quotient, so replace them with a point at the same angle.
    is_diagonal = abs(y) == abs(x)
    height = where(is_diagonal & (y != 0), 1, abs(y))
    angle = atan2_first_quadrant(height, where(is_diagonal, 1, abs(x)))
    angle = where(x.bitcast_to(x.type.signed) < 0, math.pi - angle, angle)
    return where(is_nan(x) | is_nan(y), math.nan, apply_sign(angle, y))
