"""Estimating the inverse CDF by a Cornish-Fisher expansion, with an error bound."""

from isorand._core.distributions.discrete.distribution import DiscreteDistribution
from isorand._core.dsl import F32, I32, U32, Type, Value, apply_sign, fma, sqrt
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.casts import convert_integral_float, floor
from isorand._core.math.fitted import evaluate_polynomial
from isorand._core.math.quantile import (
    MIN_TABLE_INPUT,
    compute_normal_tail_quantile,
    look_up_normal_quantile,
)


def compute_cornish_fisher(
    distribution: DiscreteDistribution, float_type: Type, context: SamplingContext | None = None
) -> tuple[list[Value], Value, Value]:
    """Return the Cornish-Fisher expansion of quantile - mean, with Sheppard's correction.

    The result is the coefficients of a polynomial in the normal quantile z, then e0 and e6 such
    that the error is below e0 + e6 z^6 for any z from the normal quantile table.
    """
    variance = distribution.variance.convert_to(float_type)
    s = sqrt(variance - 1 / 12)
    # For scalar parameters use an ordinary division, which LLVM can hoist out of the loop.
    r = context.approximate_reciprocal(s) if context and s.lane_count > 1 else 1 / s
    rr = r * r
    a, b, c = (
        cumulant.convert_to(float_type) * (variance * rr)
        for cumulant in distribution.cumulant_ratios
    )
    aa, ab, a_over_6 = a * a, a * b, a * (1 / 6)
    aaa = aa * a
    coefficients = [
        fma(fma(aaa, 17 / 324, fma(ab, -1 / 12, c * (1 / 40))), rr, -a_over_6),
        fma(fma(aa, 5 / 36, b * (-1 / 8)), r, s),
        fma(fma(aaa, -53 / 324, fma(ab, 5 / 24, c * (-1 / 20))), rr, a_over_6),
        fma(aa, -1 / 18, b * (1 / 24)) * r,
        fma(aaa, 1 / 27, fma(ab, -1 / 24, c * (1 / 120))) * rr,
    ]
    # The terms in s cover rounding and the quantization of u to one word. Those in r^3 cover the
    # truncation of the series.
    rounding_error, quantization_error = (1.5e-6, 3e-9) if float_type == F32 else (1e-14, 1e-16)
    e0 = fma(rr * r, 0.015, s * rounding_error)
    e6 = fma(rr * r, 0.0008, s * quantization_error)
    return coefficients, e0, e6


def evaluate_expansion(
    distribution: DiscreteDistribution, z: Value, context: SamplingContext | None = None
) -> tuple[Value, Value]:
    """Return the count at normal quantile `z`, and whether a step is within the error bound."""
    (constant_term, *coefficients), e0, e6 = compute_cornish_fisher(distribution, z.type, context)
    mean_floor, z_squared = floor(distribution.mean), z * z
    y = evaluate_polynomial(
        z, [constant_term + (distribution.mean - mean_floor).convert_to(z.type), *coefficients]
    )
    # Adding 1.5 * 2^mantissa_bits rounds y to an integer and leaves it in the sum's low bits.
    rounding_constant = z.make_constant(3 << z.type.mantissa_bits - 1)
    rounded, bits_type = y + rounding_constant, z.type.unsigned
    is_ambiguous = (
        fma(z_squared * z_squared, z_squared * e6, abs(y - (rounded - rounding_constant)))
        > 0.5 - e0
    )
    rounded_bits = rounded.bitcast_to(bits_type).convert_to(U32)
    offset = convert_integral_float(mean_floor, U32) - rounding_constant.bitcast_to(
        bits_type
    ).convert_to(U32)
    return rounded_bits + offset, is_ambiguous


def estimate_by_expansion(
    context: SamplingContext, distribution: DiscreteDistribution, word: Value
) -> tuple[Value, Value]:
    """Return the float32 Cornish-Fisher count for `word`, and whether it is ambiguous."""
    signed_word = word.bitcast_to(I32).convert_to(F32)
    in_tail = abs(signed_word) < MIN_TABLE_INPUT

    def compute_tail_quantile() -> Value:
        return apply_sign(compute_normal_tail_quantile((signed_word + 0.5) * 2.0**-32), signed_word)

    z = -context.branch_to_slow_path(
        in_tail, compute_tail_quantile, look_up_normal_quantile(signed_word)
    )
    estimate, is_ambiguous = evaluate_expansion(distribution, z, context)
    return estimate, is_ambiguous | in_tail
