"""Implicit derivatives of gamma variates, and of the distributions that are functions of them.

Figurnov, Mohamed and Mnih, "Implicit reparameterization gradients", NeurIPS 2018: a gamma variate
moves with its shape so that its CDF is constant. The chain rule is applied to logarithms, with the
elasticity d log x / d log shape, so it holds where a gamma variate underflows.
"""

from isorand._core.derivatives.base import multiply_absorbing_zero
from isorand._core.distributions.bartlett import sample_bartlett_element
from isorand._core.distributions.beta import compute_smaller_fraction
from isorand._core.distributions.f import compute_variance_ratio
from isorand._core.distributions.gamma import (
    FactoredGamma,
    sample_factored_gamma,
    sample_half_chisquare,
    sample_standard_gamma,
)
from isorand._core.distributions.standard_t import sample_conditional_t
from isorand._core.dsl import Value, fma, maximum, minimum, sqrt, update_masked_lanes, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.gamma_elasticity import compute_gamma_elasticity


def _get_smallest_normal(x: Value) -> float:
    return 2.0 ** (1 - x.type.exponent_bias)


def _split_variate(gamma: FactoredGamma) -> tuple[Value, Value]:
    """Return the arguments `variate` and `log_factor` of `compute_gamma_elasticity`."""
    smallest_normal, variate = _get_smallest_normal(gamma.g), gamma.multiply_by(1)

    def compute_factors() -> tuple[Value, Value]:
        exponent = gamma.e / maximum(gamma.shape, smallest_normal)
        return gamma.g, -minimum(exponent, 2.0**-8 / smallest_normal)  # the elasticity stays finite

    unfactored = variate, variate.make_constant(0)
    return update_masked_lanes(
        variate < 4 * smallest_normal, compute_factors, unfactored, likely=False
    )


def compute_elasticity(gamma: FactoredGamma) -> Value:
    """Return d log x / d log shape for the variate x. It is positive and finite."""
    return compute_gamma_elasticity(gamma.shape, *_split_variate(gamma))


def _divide_by_shape(x: Value, shape: Value) -> Value:
    """Return x / shape, for an `x` that is 0 if `shape` is."""
    return x / where(shape > 0, shape, 1)


def _recover_variate(samples: Value, scale: Value) -> tuple[Value, Value]:
    """Return `samples / scale`, and a mask of the lanes where underflow or overflow spoils it."""
    variate, smallest_normal = samples / scale, _get_smallest_normal(samples)
    is_precise = (samples >= smallest_normal) & (variate >= 4 * smallest_normal)
    return variate, ~(is_precise & (variate < 1 / smallest_normal))


def differentiate_gamma_shape(
    context: SamplingContext, shape: Value, scale: Value, samples: Value
) -> Value:
    """Read the variate from `samples`, which is cheaper than regenerating it. 0 means unknown."""
    variate, needs_regeneration = _recover_variate(samples, scale)

    def regenerate_variate() -> tuple[Value, Value, Value]:
        gamma = sample_factored_gamma(context, shape)
        # A large shape is divided out first, because the sample may have overflowed.
        reduced = gamma._replace(g=gamma.g / maximum(shape, 1)).multiply_by(scale)
        return *_split_variate(gamma), _divide_by_shape(reduced, minimum(shape, 1))

    recovered = variate, shape.make_constant(0), _divide_by_shape(samples, shape)
    variate, log_factor, sample_per_shape = update_masked_lanes(
        needs_regeneration, regenerate_variate, recovered, likely=False
    )
    return sample_per_shape * compute_gamma_elasticity(shape, variate, log_factor)


def differentiate_gamma_scale(
    context: SamplingContext, shape: Value, scale: Value, samples: Value
) -> Value:
    variate, needs_regeneration = _recover_variate(samples, scale)
    return update_masked_lanes(
        needs_regeneration, lambda: sample_standard_gamma(context, shape), variate, likely=False
    )


def differentiate_standard_gamma(context: SamplingContext, shape: Value, samples: Value) -> Value:
    return differentiate_gamma_shape(context, shape, shape.make_constant(1), samples)


def differentiate_chisquare(context: SamplingContext, df: Value, samples: Value) -> Value:
    return differentiate_standard_gamma(context, df * 0.5, samples * 0.5)


def differentiate_beta(index: int, context: SamplingContext, a: Value, b: Value) -> Value:
    """Return the derivative with respect to `a` if `index` is 0, and to `b` if it is 1."""
    gammas = sample_factored_gamma(context, a), sample_factored_gamma(context, b)
    fraction, _ = compute_smaller_fraction(*gammas)
    gamma = gammas[index]
    magnitude = fma(-fraction, fraction, fraction) / gamma.shape * compute_elasticity(gamma)
    return -magnitude if index else magnitude


def differentiate_dirichlet_logit(context: SamplingContext, alpha: Value, samples: Value) -> Value:
    """Return `samples` times d log x / d alpha, for the component's gamma variate x."""
    elasticity = compute_elasticity(sample_factored_gamma(context, alpha))
    return _divide_by_shape(samples, alpha) * elasticity


def scale_log_derivative(sample: Value, elasticity: Value, parameter: Value) -> Value:
    """Return d sample / d parameter, from `elasticity` = d log sample / d log parameter."""
    return multiply_absorbing_zero(sample / parameter, elasticity)


def differentiate_f(index: int, context: SamplingContext, dfnum: Value, dfden: Value) -> Value:
    """Return the derivative with respect to `dfnum` if `index` is 0, and to `dfden` if it is 1."""
    x, y = sample_half_chisquare(context, dfnum), sample_half_chisquare(context, dfden)
    sample = compute_variance_ratio(x, y, dfnum, dfden)
    if index:
        return scale_log_derivative(sample, 1 - compute_elasticity(y), dfden)
    return scale_log_derivative(sample, compute_elasticity(x) - 1, dfnum)


def differentiate_standard_t(context: SamplingContext, df: Value) -> Value:
    gamma = sample_half_chisquare(context, df)
    sample = sample_conditional_t(context, gamma)
    return scale_log_derivative(sample, fma(compute_elasticity(gamma), -0.5, 0.5), df)


def differentiate_bartlett(context: SamplingContext, df: Value, row: Value, column: Value) -> Value:
    def differentiate_chi(gamma: FactoredGamma) -> Value:
        chi = sqrt(gamma.multiply_by(2))
        return scale_log_derivative(chi, compute_elasticity(gamma) * 0.25, gamma.shape)

    element = sample_bartlett_element(context, df, row, column, differentiate_chi)
    return where(row == column, element, 0)
