"""A normal conditioned on the open interval (low, high). Either bound may be infinite.

There are two regimes. A wide, central interval uses the inverse CDF. For a narrow interval or one
in a tail that would lose precision, so the distance from the bound nearer to `loc` is sampled, by
rejection from a truncated exponential tangent to the density (after Robert, Stat. Comput. 5, 1995).
"""

from collections.abc import Callable

from isorand._core.distributions.base import (
    Constraint,
    Distribution,
    ParameterKind,
    require_finite,
    require_positive,
)
from isorand._core.distributions.exponential import sample_standard_exponential
from isorand._core.distributions.uniform import ORDERED_BOUNDS_CONSTRAINT, clamp_to_open_interval
from isorand._core.dsl import (
    Type,
    Value,
    apply_sign,
    fma,
    maximum,
    minimum,
    select_branch,
    update_masked_lanes,
    where,
)
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import (
    sample_signed_uniform,
    sample_uniform_and_complement,
)
from isorand._core.math.casts import round_to_even
from isorand._core.math.exponential import exp, expm1
from isorand._core.math.logarithm import log_signed_uniform
from isorand._core.math.quantile import compute_normal_quantile, compute_normal_survival

# The limits of the inversion regime, in standard deviations. The acceptance rate of the rejection
# regime is 95% at the first limit and 99% at the second.
MIN_TAIL_DISTANCE, MAX_NARROW_WIDTH = 3, 0.5


def sample_by_inversion(context: SamplingContext, a: Value, b: Value) -> Value:
    """Sample a standard normal truncated to (a, b).

    The CDF is represented modulo 1, in [-1/2, 1/2], so that both tails keep relative precision.
    """
    cdf_a, cdf_b = (-apply_sign(compute_normal_survival(abs(x)), x) for x in (a, b))
    mass = where(cdf_b < cdf_a, cdf_b - cdf_a + 1, cdf_b - cdf_a)
    s = sample_signed_uniform(context)
    p = fma(s, mass, where(s > 0, cdf_a, cdf_b))
    return compute_normal_quantile(p - round_to_even(p), context.branch_to_fallback)


def sample_distance_by_rejection(
    context: SamplingContext, a: Value, width: Value, length: Value, scale: Value
) -> Value:
    """Sample the distance from the bound `a`, in output units.

    `a` and `width` are in standard deviations; `length` is `width * scale`, computed separately.
    """
    tangent_distance = minimum(width * 0.5, 1 / maximum(a, 1))
    rate = a + tangent_distance
    # With a smaller decay, the truncated exponential equals a uniform to the last bit.
    decay = maximum(rate * width, 2.0 ** -(context.float_type.mantissa_bits + 3))
    is_flat = decay < 1
    inverse_rate = 1 / where(is_flat, decay, rate)
    flat_factor = where(is_flat, inverse_rate, 1)
    output_scale = where(is_flat, length, scale * inverse_rate)
    standard_scale = where(is_flat, width * inverse_rate, inverse_rate)
    tail_mass, mass = exp(-decay), -expm1(-decay)

    def attempt_sample() -> tuple[Value, Value]:
        u, complement = sample_uniform_and_complement(context)
        # t is a standard exponential truncated to (0, decay).
        t = -log_signed_uniform(
            where(u * mass < 0.5, -(u * mass), fma(complement, mass, tail_mass))
        )
        deviation = fma(t, standard_scale, -tangent_distance)
        distance = t * flat_factor * output_scale
        return distance, sample_standard_exponential(context) >= deviation * deviation * 0.5

    return context.retry_until_accepted(attempt_sample)


def create_standardizer(scale: Value, float_type: Type) -> Callable[[Value, Value], Value]:
    """Return a function of two float64s that computes (end - start) / scale in `float_type`."""
    sigma = scale.convert_to(float_type)
    # Unless the scale is extreme, a difference that underflows or overflows `float_type` is
    # equivalent to 0 or inf standard deviations.
    inverse_sigma, is_extreme = 1 / sigma, (sigma < 2.0**-64) | (sigma > 2.0**64)

    def standardize_difference(start: Value, end: Value) -> Value:
        def divide_in_float64() -> Value:
            factor = where(
                scale > 1, scale.make_constant(0.5), 1
            )  # keeps end - start from overflowing
            return ((end * factor - start * factor) / (scale * factor)).convert_to(float_type)

        fast_result = (end - start).convert_to(float_type) * inverse_sigma
        if fast_result.lane_count == 1:  # branch-free, so that LLVM hoists it out of the loop
            return where(is_extreme, divide_in_float64(), fast_result)
        return update_masked_lanes(is_extreme, divide_in_float64, fast_result, likely=False)

    return standardize_difference


def is_inversion_regime(a: Value, b: Value) -> Value:
    """Return whether the standardized interval (a, b) is wide and central."""
    return (a < MIN_TAIL_DISTANCE) & (b > -MIN_TAIL_DISTANCE) & (b - a > MAX_NARROW_WIDTH)


def sample_truncated_normal(
    context: SamplingContext, loc: Value, scale: Value, low: Value, high: Value
) -> Value:
    float_type, sigma = context.float_type, scale.convert_to(context.float_type)
    standardize_difference = create_standardizer(scale, float_type)
    a, b = standardize_difference(loc, low), standardize_difference(loc, high)

    def sample_central() -> Value:
        return fma(sample_by_inversion(context, a, b), sigma, loc.convert_to(float_type))

    def sample_from_bound() -> Value:
        is_reflected = -a > b
        width, length = standardize_difference(low, high), (high - low).convert_to(float_type)
        near_bound = where(is_reflected, -b, a)
        distance = sample_distance_by_rejection(context, near_bound, width, length, sigma)
        return where(
            is_reflected,
            high.convert_to(float_type) - distance,
            low.convert_to(float_type) + distance,
        )

    x = select_branch(is_inversion_regime(a, b), sample_central, sample_from_bound, likely=True)
    return clamp_to_open_interval(context, x, low, high)


TRUNCATED_NORMAL = Distribution(
    "truncated_normal",
    sample_truncated_normal,
    dict.fromkeys(("loc", "scale", "low", "high"), ParameterKind.DOUBLE),
    (
        require_finite("loc"),
        require_positive("scale"),
        Constraint(
            ("low",), "be below the maximum of {dtype}", lambda dtype, low: low < dtype.max_value
        ),
        Constraint(
            ("high",), "be above the minimum of {dtype}", lambda dtype, high: high > dtype.min_value
        ),
        ORDERED_BOUNDS_CONSTRAINT,
    ),
    algorithm="inverse CDF, or rejection from an exponential",
)
