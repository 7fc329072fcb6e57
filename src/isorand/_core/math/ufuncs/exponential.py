"""Exponential functions of any float."""

from isorand._core.dsl import Value, fma, maximum, minimum, where
from isorand._core.math import exponential as restricted
from isorand._core.math.exponential import (
    LN_2_RESIDUAL,
    add_to_exponent,
    round_product,
    scale_by_power_of_two,
)
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import LN_2
from isorand._core.math.ufuncs.arithmetic import is_nan
from isorand._core.math.ufuncs.branches import branch_to_general_case


def is_exp_normal(x: Value) -> Value:
    """Return whether exp(x) is certain to be a normal float. It is false for NaN."""
    return abs(x) <= (x.type.exponent_bias - 2) * LN_2


def exp(x: Value) -> Value:
    return branch_to_general_case(
        is_exp_normal(x), restricted.exp_in_range(x), lambda: where(is_nan(x), x, restricted.exp(x))
    )


def exp2(x: Value) -> Value:
    def compute_general() -> Value:
        limit = x.type.exponent_bias + x.type.mantissa_bits + 2
        clamped = minimum(maximum(x, -limit), limit)
        return where(is_nan(x), x, scale_by_power_of_two(*compute_reduced_exp2(clamped)))

    return branch_to_general_case(
        abs(x) <= x.type.exponent_bias - 2,
        add_to_exponent(*compute_reduced_exp2(x)),
        compute_general,
    )


def compute_reduced_exp2(x: Value) -> tuple[Value, Value]:
    """Return 2^(x - n), and an integer whose low bits equal those of n = round(x)."""
    n, exponent = round_product(x, 1)
    return evaluate_polynomial(x - n, [1, *get_coefficients(f"binary_exp{x.type.bits}")]), exponent


def expm1(x: Value) -> Value:
    return where(abs(x) > 0, restricted.expm1(x), x)


def compute_extended_exp(high: Value, low: Value) -> tuple[Value, Value]:
    """Return the arguments of `scale_by_power_of_two` for exp(high + low).

    `low` must be at most an ulp of `high`. The error before the last rounding is below 1/2 ulp, so
    a representable result is exact.
    """
    bits = high.type.bits
    n, exponent = round_product(high, 1 / LN_2)
    r_high, r_low = fma(n, -LN_2, high), fma(n, -LN_2_RESIDUAL[bits], low)
    r = r_high + r_low
    correction = fma(evaluate_polynomial(r, get_coefficients(f"exp{bits}")) * r, r, r_low)
    return r_high + correction + 1, exponent
