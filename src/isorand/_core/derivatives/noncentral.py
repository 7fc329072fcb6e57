"""Derivatives of the noncentral chi-square and F distributions.

The sampler's random branch does not depend on `df`, so the derivative with respect to `df`
passes through the central term alone. For df <= 1 the sample jumps as `nonc` varies, so the
derivative with respect to `nonc` is implicit: with the density p of k degrees of freedom,
dx/dnonc = p(x; k + 2) / p(x; k) = x / (k + s I(k/2 + 1, s) / I(k/2, s)), where s = sqrt(nonc x).
Unlike the derivative of (Z + sqrt(nonc))^2, it is finite at nonc = 0.
"""

from isorand._core.derivatives.gamma_family import compute_elasticity, scale_log_derivative
from isorand._core.distributions.f import compute_variance_ratio
from isorand._core.distributions.gamma import sample_half_chisquare
from isorand._core.distributions.noncentral_chisquare import sample_half_noncentral_chisquare
from isorand._core.dsl import Value, fma, maximum, minimum, sqrt, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.bessel import compute_bessel_ratio


def _compute_half_divisor(context: SamplingContext, half_x: Value, df: Value, nonc: Value) -> Value:
    """Return half of x / (dx/dnonc), which is positive and finite."""
    dtype = context.dtype.compute_dtype
    half_s = minimum(sqrt(nonc * 0.5) * sqrt(minimum(half_x, dtype.max_value)), dtype.max_value / 4)
    ratio, _ = compute_bessel_ratio(fma(df, 0.5, 1), half_s * 2)
    return maximum(fma(half_s, ratio, df * 0.5), dtype.smallest_positive)


def differentiate_chisquare_df(context: SamplingContext, df: Value, nonc: Value) -> Value:
    central = sample_half_noncentral_chisquare(context, df, nonc).central
    return scale_log_derivative(central.multiply_by(1), compute_elasticity(central), central.shape)


def differentiate_chisquare_nonc(context: SamplingContext, df: Value, nonc: Value) -> Value:
    half_x = sample_half_noncentral_chisquare(context, df, nonc).total.multiply_by(1)
    return half_x / _compute_half_divisor(context, half_x, df, nonc)


def differentiate_f(
    index: int, context: SamplingContext, dfnum: Value, dfden: Value, nonc: Value
) -> Value:
    """Return the derivative with respect to parameter `index`: `dfnum`, `dfden` or `nonc`."""
    x, central, has_normal_term = sample_half_noncentral_chisquare(context, dfnum, nonc)
    y = sample_half_chisquare(context, dfden)
    sample = compute_variance_ratio(x, y, dfnum, dfden)
    if index == 0:
        central_fraction = where(has_normal_term, minimum(central.multiply_by(1) / x.g, 1), 1)
        elasticity = central_fraction * compute_elasticity(central) * (dfnum / central.shape * 0.5)
        return scale_log_derivative(sample, elasticity - 1, dfnum)
    if index == 1:
        return scale_log_derivative(sample, 1 - compute_elasticity(y), dfden)
    return sample / _compute_half_divisor(context, x.multiply_by(1), dfnum, nonc) * 0.5
