"""Implicit derivatives of the truncated normal distribution.

For the standardized sample z in (a, b) and its CDF F, dx/dlow = (1 - F) pdf(a) / pdf(z) and
dx/dhigh = F pdf(b) / pdf(z). Then dx/dloc = 1 - dx/dlow - dx/dhigh, and dx/dscale = z - a dx/dlow -
b dx/dhigh. Those two differences cancel in a narrow interval or a tail, which is the sampler's
rejection regime. There they are written with the moments of |t - z| on each side of z, which
quadrature computes. The arithmetic is float64 for every dtype.
"""

from typing import NamedTuple

from isorand._core.distributions.truncated_normal import (
    create_standardizer,
    is_inversion_regime,
    sample_by_inversion,
    sample_distance_by_rejection,
)
from isorand._core.dsl import F64, Type, Value, fma, maximum, minimum, select_branch, sqrt, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.exponential import exp
from isorand._core.math.quadrature import MAX_DECAY, average_over_interval
from isorand._core.math.quantile import compute_normal_survival

# In standard deviations. The density underflows there, so a farther bound has no effect.
_MAX_CENTRAL_BOUND = 64
# In decay lengths: no sample is that far from the near bound.
_MAX_SCALED_WIDTH = 2.0**20


class _Derivatives(NamedTuple):
    loc: Value
    scale: Value
    low: Value
    high: Value


def _compute_mass(start: Value, stop: Value) -> Value:
    """Return P(start < Z < stop)."""
    start_tail, stop_tail = (compute_normal_survival(abs(x)) for x in (start, stop))
    is_one_sided = (start >= 0) | (stop <= 0)
    return where(is_one_sided, abs(start_tail - stop_tail), 1 - start_tail - stop_tail)


def _differentiate_central(z: Value, a: Value, b: Value) -> _Derivatives:
    a, b = maximum(a, -_MAX_CENTRAL_BOUND), minimum(b, _MAX_CENTRAL_BOUND)
    z = minimum(maximum(z, a), b)
    left_mass, right_mass = _compute_mass(a, z), _compute_mass(z, b)
    low, high = (
        mass / (left_mass + right_mass) * exp((z - bound) * (z + bound) * 0.5)
        for mass, bound in ((right_mass, a), (left_mass, b))
    )
    return _Derivatives(1 - low - high, fma(-b, high, fma(-a, low, z)), low, high)


def _differentiate_near_bound(
    a: Value, unit: Value, left_length: Value, right_length: Value, precision: Type
) -> _Derivatives:
    """Differentiate z = a + `left_length` `unit`. Both lengths are multiples of `unit`."""
    rate, curvature = fma(left_length, unit, a) * unit, unit * unit * 0.5

    def compute_density_ratio(offset: Value) -> Value:
        """Return pdf(z + `offset` `unit`) / pdf(z)."""
        return exp(-offset * fma(offset, curvature, rate))

    def integrate_moments(length: Value, sign: int) -> list[Value]:
        def evaluate_integrand(distance: Value) -> tuple[Value, ...]:
            density = compute_density_ratio(distance * sign)
            return density, density * distance, density * distance * distance

        return [x * length for x in average_over_interval(evaluate_integrand, 3, length, precision)]

    decay = MAX_DECAY[precision.bits]
    max_length = 2 * decay / (abs(rate) + sqrt(fma(rate, rate, curvature * (4 * decay))))
    left = integrate_moments(left_length, -1)
    right = integrate_moments(minimum(right_length, max_length), 1)
    left_weight, right_weight = (x / (left[0] + right[0]) for x in (left[0], right[0]))
    first_moment = fma(left_weight, right[1], right_weight * left[1])
    second_moment = fma(left_weight, right[2], -right_weight * left[2])
    return _Derivatives(
        first_moment * unit * unit,
        fma(first_moment, rate, second_moment * curvature) * (unit * 2),
        right_weight * compute_density_ratio(-left_length),
        left_weight * compute_density_ratio(right_length),
    )


def differentiate_truncated_normal(
    context: SamplingContext, loc: Value, scale: Value, low: Value, high: Value
) -> tuple[Value, ...]:
    """Return the derivatives with respect to `loc`, `scale`, `low` and `high`."""
    float_type = context.float_type
    standardize_difference = create_standardizer(scale, float_type)
    a, b = standardize_difference(loc, low), standardize_difference(loc, high)

    def differentiate_central() -> tuple[Value, ...]:
        z = sample_by_inversion(context, a, b)
        return _differentiate_central(*(x.convert_to(F64) for x in (z, a, b)))

    def differentiate_from_bound() -> tuple[Value, ...]:
        is_reflected, width = -a > b, standardize_difference(low, high)
        max_bound = 2.0 ** (float_type.exponent_bias - 2)
        near_bound = minimum(where(is_reflected, -b, a), max_bound)
        # Lengths are measured in the smaller of the width and the density's decay length.
        unit = minimum(width, 1 / maximum(near_bound, 1))
        length = where(unit < width, minimum(width / unit, _MAX_SCALED_WIDTH), 1)
        inverse_unit = minimum(1 / unit, 2 * max_bound)
        distance = sample_distance_by_rejection(context, near_bound, width, length, inverse_unit)
        operands = near_bound, unit, distance, maximum(length - distance, 0)
        near_bound, unit, left_length, right_length = (x.convert_to(F64) for x in operands)
        result = _differentiate_near_bound(near_bound, unit, left_length, right_length, float_type)
        return (
            result.loc,
            where(is_reflected, -result.scale, result.scale),
            where(is_reflected, result.high, result.low),
            where(is_reflected, result.low, result.high),
        )

    derivatives = select_branch(
        is_inversion_regime(a, b), differentiate_central, differentiate_from_bound, likely=True
    )
    return tuple(x.convert_to(float_type) for x in derivatives)
