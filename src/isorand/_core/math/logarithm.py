"""Logarithms, from log(2^e (1 + f)) = e log 2 + log(1 + f) with sqrt(1/2) <= 1 + f < sqrt(2)."""

import math

from isorand._core.dsl import F64, Value, fma, get_current_trace, where
from isorand._core.dsl.outlining import outline_function
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients

LN_2 = float.fromhex("0x1.62e42fefa39efp-1")
_SQRT_HALF_BITS = {32: 0x3F3504F3, 64: 0x3FE6A09E667F3BCD}
# Just inside [sqrt(1/2) - 1, sqrt(2) - 1], the range of the reduced argument f.
_POLYNOMIAL_MIN, _POLYNOMIAL_MAX = -0.29, 0.41


@outline_function
def log(x: Value) -> Value:
    """Return log(x) within 1.5 ulp, for `x` in [0, infinity]."""
    result = _reconstruct_log(*reduce_subnormal_log_argument(x))
    return where(x == 0, -math.inf, where(x == math.inf, x, result))


@outline_function
def log_signed_uniform(s: Value) -> Value:
    """Return log(s) for s > 0 and log(1 + s) for s < 0, within 3 ulp.

    This is the logarithm of the uniform variate that `sample_signed_uniform` encodes as `s`.
    """
    e, f, unit = _reduce_to_scaled_exponent(where(s < 0, s + 1, s))
    return _reconstruct_log(e, where(e == 0, s, f), unit)


@outline_function
def log1p(x: Value) -> Value:
    """Return log(1 + x) within 3 ulp, for `x` in [-1, infinity]."""
    e, f = reduce_log_argument(x + 1)
    result = _reconstruct_log(e, where(e == 0, x, f))
    return where(x == -1, -math.inf, where(x == math.inf, x, result))


@outline_function
def log_in_range(x: Value) -> Value:
    """Return `log(x)` for a positive, finite `x` that is not subnormal."""
    return _reconstruct_log(*_reduce_to_scaled_exponent(x))


def log1p_remainder(t: Value) -> Value:
    """Return log(1 + t) - (t - t^2/2 + t^3/3) for t > -1.

    The error is at most 64 ulp near 0, and 1000 ulp elsewhere.
    """
    square = t * t
    direct = log(t + 1) - t * evaluate_polynomial(t, [1, -1 / 2, 1 / 3])
    return where(
        is_in_log1p_polynomial_range(t),
        square * square * evaluate_log1p_remainder_factor(t),
        direct,
    )


def is_in_log1p_polynomial_range(t: Value) -> Value:
    """Return whether `t` is in the interval on which the log1p polynomial was fitted."""
    return (t > _POLYNOMIAL_MIN) & (t < _POLYNOMIAL_MAX)


def reduce_log_argument(x: Value) -> tuple[Value, Value]:
    """Return the floats e and f with x = 2^e (1 + f) and sqrt(1/2) <= 1 + f < sqrt(2)."""
    type, sqrt_half_bits = x.type, _SQRT_HALF_BITS[x.type.bits]
    bits = x.bitcast_to(type.unsigned) + (
        (type.exponent_bias << type.mantissa_bits) - sqrt_half_bits
    )
    f = ((bits & ((1 << type.mantissa_bits) - 1)) + sqrt_half_bits).bitcast_to(type) - 1
    # Insert the exponent into the low mantissa bits of 2^mantissa_bits. This avoids an
    # integer-to-float conversion, which AVX2 lacks.
    exponent_bits = (bits >> type.mantissa_bits) | (
        (type.exponent_bias + type.mantissa_bits) << type.mantissa_bits
    )
    return exponent_bits.bitcast_to(type) - (2**type.mantissa_bits + type.exponent_bias), f


def _reduce_to_scaled_exponent(x: Value) -> tuple[Value, Value, float]:
    """Return e / unit, f and the power of two `unit`, for e and f of `reduce_log_argument(x)`.

    Converting the unshifted exponent saves two operations, if a vector instruction can do it.
    """
    target, type = get_current_trace().target, x.type
    if not target.has_simd or (type == F64 and target.vector_bits < 512):
        return *reduce_log_argument(x), 1
    bits = x.bitcast_to(type.signed)
    exponent = bits - _SQRT_HALF_BITS[type.bits] & -(1 << type.mantissa_bits)
    f = (bits - exponent).bitcast_to(type) - 1
    return exponent.convert_to(type), f, 2.0**-type.mantissa_bits


def reduce_subnormal_log_argument(x: Value) -> tuple[Value, Value]:
    """Return `reduce_log_argument(x)` for a positive, finite `x` that may be subnormal."""
    precision = x.type.mantissa_bits + 1
    is_subnormal = x < 2.0 ** (1 - x.type.exponent_bias)
    e, f = reduce_log_argument(where(is_subnormal, x * 2.0**precision, x))
    return where(is_subnormal, e - precision, e), f


def evaluate_log1p_remainder_factor(f: Value) -> Value:
    """Return `log1p_remainder(f) / f^4`. Requires `is_in_log1p_polynomial_range(f)`."""
    return evaluate_polynomial(f, get_coefficients(f"log{f.type.bits}"))


def _reconstruct_log(e: Value, f: Value, unit: float = 1) -> Value:
    """Return e unit log 2 + log(1 + f), for a reduced argument."""
    return fma(e, LN_2 * unit, fma(evaluate_log1p_quadratic_factor(f) * f, f, f))


def evaluate_log1p_quadratic_factor(f: Value) -> Value:
    """Return (log(1 + f) - f) / f^2, for a result of `reduce_log_argument`."""
    return evaluate_polynomial(f, [-1 / 2, 1 / 3, evaluate_log1p_remainder_factor(f)])
