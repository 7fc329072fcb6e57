"""Derivatives of the samplers that are explicit functions of parameter-free noise."""

from collections.abc import Callable

from isorand._core.derivatives.base import multiply_absorbing_zero
from isorand._core.distributions.exponential import (
    compute_finite_reciprocal,
    sample_precise_exponential,
    sample_standard_exponential,
)
from isorand._core.distributions.normal import sample_standard_normal
from isorand._core.dsl import Value, fma, sqrt, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import (
    sample_rounded_uniform,
    sample_uniform_and_complement,
)
from isorand._core.math.exponential import exp
from isorand._core.math.logarithm import log_in_range


def differentiate_scale(
    sampler: Callable[..., Value], context: SamplingContext, *parameters: Value
) -> Value:
    """Return the sample at loc=0 and scale=1. `parameters` are (loc, scale) or (scale,)."""
    return sampler(context, *map(parameters[0].make_constant, (0, 1)[-len(parameters) :]))


def differentiate_uniform_high(context: SamplingContext, low: Value, high: Value) -> Value:
    return sample_rounded_uniform(context)


def differentiate_uniform_low(context: SamplingContext, low: Value, high: Value) -> Value:
    return 1 - sample_rounded_uniform(context)


def differentiate_lognormal_sigma(context: SamplingContext, mean: Value, sigma: Value) -> Value:
    z = sample_standard_normal(context)
    return multiply_absorbing_zero(exp(fma(z, sigma, mean)), z)


def _differentiate_power(context: SamplingContext, log_base: Value, a: Value) -> Value:
    """Return the derivative of exp(`log_base` / a) with respect to `a`."""
    inverse = compute_finite_reciprocal(context, a)
    exponent = log_base * inverse
    return multiply_absorbing_zero(exp(exponent), -exponent * inverse)


def differentiate_pareto(context: SamplingContext, a: Value) -> Value:
    return _differentiate_power(context, sample_precise_exponential(context), a)


def differentiate_power(context: SamplingContext, a: Value) -> Value:
    return _differentiate_power(context, -sample_standard_exponential(context), a)


def differentiate_weibull(context: SamplingContext, a: Value) -> Value:
    log_base = log_in_range(sample_precise_exponential(context))
    return where(a > 0, _differentiate_power(context, log_base, a), 0)


def differentiate_triangular(
    context: SamplingContext, left: Value, mode: Value, right: Value
) -> tuple[Value, Value, Value]:
    """Return the derivatives with respect to `left`, `mode` and `right`, which sum to 1."""
    u, complement = sample_uniform_and_complement(context)
    length_scale = where(right - left > 2.0**1023, left.make_constant(0.5), 1)
    start, peak, stop = (x * length_scale for x in (left, mode, right))
    left_mass, right_mass = (
        (x / (stop - start)).convert_to(context.float_type) for x in (peak - start, stop - peak)
    )
    is_left = u * right_mass < complement * left_mass
    mass = where(is_left, left_mass, right_mass)
    # The sample's distance from the end on its side, divided by that end's distance to `mode`.
    fraction = sqrt(where(is_left, u, complement) / mass)
    far_derivative = fraction * 0.5 * mass
    near_derivative = fma(fraction, -0.5, 1) - far_derivative
    return (
        where(is_left, near_derivative, far_derivative),
        fraction * 0.5,
        where(is_left, far_derivative, near_derivative),
    )
