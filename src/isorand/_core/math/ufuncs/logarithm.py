"""Logarithms of any float."""

import math
from collections.abc import Sequence

from isorand._core.dsl import Value, fma, where
from isorand._core.math import logarithm as restricted
from isorand._core.math.exponential import LN_2_RESIDUAL, exp
from isorand._core.math.fitted import evaluate_polynomial, get_coefficients
from isorand._core.math.logarithm import (
    LN_2,
    evaluate_log1p_quadratic_factor,
    reduce_log_argument,
    reduce_subnormal_log_argument,
)
from isorand._core.math.ufuncs.arithmetic import is_positive_normal, maximum
from isorand._core.math.ufuncs.branches import branch_to_general_case


def log(x: Value) -> Value:
    return branch_to_general_case(
        is_positive_normal(x), restricted.log_in_range(x), lambda: compute_general_log(x)
    )


def compute_general_log(x: Value) -> Value:
    """Return `log(x)` without a branch."""
    return where(x >= 0, restricted.log(x), math.nan)


def log2(x: Value) -> Value:
    return _compute_log_in_base(x, get_coefficients(f"log2_of_e{x.type.bits}"), [1])


def log10(x: Value) -> Value:
    bits = x.type.bits
    return _compute_log_in_base(
        x, get_coefficients(f"log10_of_e{bits}"), get_coefficients(f"log10_of_two{bits}")
    )


def _compute_log_in_base(x: Value, log_of_e: Sequence[float], log_of_two: Sequence[float]) -> Value:
    """Return the logarithm of `x` in the base in which e and 2 have the given logarithms.

    Each is a sum of floats of decreasing magnitude, so that powers of the base give exact results.
    """

    def reconstruct_log(e: Value, f: Value) -> Value:
        result = fma(evaluate_log1p_quadratic_factor(f) * f, log_of_e[0], log_of_e[1]) * f
        result = fma(f, log_of_e[0], result)
        for term in reversed(log_of_two):
            result = fma(e, term, result)
        return result

    def compute_general() -> Value:
        result = where(x < math.inf, reconstruct_log(*reduce_subnormal_log_argument(x)), x)
        return where(x == 0, -math.inf, where(x < 0, math.nan, result))

    return branch_to_general_case(
        is_positive_normal(x), reconstruct_log(*reduce_log_argument(x)), compute_general
    )


def log1p(x: Value) -> Value:
    return where(x == 0, x, where(x >= -1, restricted.log1p(x), math.nan))


def logaddexp(a: Value, b: Value) -> Value:
    # Equal infinities have a NaN difference, for which `exp` returns 0.
    return maximum(a, b) + restricted.log1p(exp(-abs(a - b)))


def compute_extended_log(e: Value, f: Value) -> tuple[Value, Value]:
    """Return e log 2 + log(1 + f) as a sum of two floats, with about 10 more bits than one has.

    `e` and `f` are a result of `reduce_log_argument`. The second float is below 2^-12 of the first.
    """
    # log(1 + f) = u + u^3 / 12 + u^5 P(u^2), where u = f / (1 + f / 2).
    bits = f.type.bits
    twelfth, twelfth_low = get_coefficients(f"twelfth{bits}")
    inverse = 1 / fma(f, 0.5, 1)
    u = f * inverse
    u_low = fma(u * -0.5, f, f - u) * inverse
    square = u * u
    cube = square * u
    cube_low = fma(fma(u, u, -square), u, fma(square, u, -cube))
    series = fma(cube, twelfth, u)
    low = fma(cube_low, twelfth, fma(cube, twelfth, u - series))
    low = fma(u_low, evaluate_polynomial(square, [1, 1 / 4, 1 / 16]), low)
    high = fma(e, LN_2, series)
    low = fma(e, LN_2_RESIDUAL[bits], low + (fma(e, LN_2, -high) + series))
    coefficients = [twelfth_low, *get_coefficients(f"extended_log{bits}")]
    return high, fma(cube, evaluate_polynomial(square, coefficients), low)
