"""Gamma: Marsaglia and Tsang, ACM TOMS 26(3), 2000.

There are three regimes:

- shape > 1: the paper's rejection method (`sample_gamma_large_shape`).
- shape = 1: a standard exponential.
- shape < 1: Gamma(shape + 1) times the boost factor u^(1 / shape) = exp(-e / shape), where e is a
  standard exponential.

With t = c x, the paper's log acceptance ratio x^2/2 + d (1 - v + log v) equals 3 d R(t), where R is
log(1 + t) minus the first three terms of its series. That form does not cancel at large shapes, and
R(t) >= -t^4 / (4 min(1, 1 + t)) gives a squeeze so tight that the exact test rejects almost every
proposal that reaches it.
"""

import math
from typing import NamedTuple

from isorand._core.distributions.base import FallbackSource, define_continuous, require_non_negative
from isorand._core.distributions.exponential import sample_precise_exponential
from isorand._core.distributions.normal import sample_normal_and_uniform
from isorand._core.dsl import (
    F64,
    Operand,
    Value,
    fma,
    maximum,
    minimum,
    sqrt,
    update_masked_lanes,
    where,
)
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.exponential import exp
from isorand._core.math.fitted import evaluate_polynomial
from isorand._core.math.logarithm import log1p_remainder, log_signed_uniform


def sample_gamma_large_shape(context: SamplingContext, shape: Value) -> Value:
    """Sample Gamma(shape) for shape >= 1."""
    d = shape - 1 / 3
    c = (1 / 3) / sqrt(d)

    def attempt_sample() -> tuple[Value, Value]:
        x, q = sample_normal_and_uniform(context)  # q is the paper's 1 - u
        t, s = c * x, fma(c, x, 1)  # the paper's v is s^3

        def test_acceptance() -> Value:
            return (s > 0) & (
                log_signed_uniform(-q.sample_exact_value()) < d * log1p_remainder(t) * 3
            )

        root = x * x * (c * (1 / math.sqrt(12)))  # root^2 = 3 d t^4 / 4
        passes_squeeze = (q.lower_bound > root * root) & (q.lower_bound * s > root * root)
        is_accepted = context.accept_with_squeeze(passes_squeeze, test_acceptance)
        proposal = s * s * (s * d)
        if context.float_type == F64:
            return proposal, is_accepted
        # The cube of a rounded 1 + t takes only every third float32 value, so expand (1 + t)^3,
        # except toward t = -1, where the expansion cancels.
        return where(
            t > -0.25, fma(t * evaluate_polynomial(t, [3, 3, 1]), d, d), proposal
        ), is_accepted

    return context.retry_until_accepted(attempt_sample)


class FactoredGamma(NamedTuple):
    """The gamma variate g exp(-e / shape), factored because the product can underflow."""

    g: Value  # Gamma(shape + 1) if shape < 1, else Gamma(shape)
    e: Value  # a standard exponential if shape < 1, else 0
    shape: Value

    def multiply_by(self, scale: Operand) -> Value:
        """Return the variate times `scale`, as one float."""

        def apply_boost() -> Value:
            # Apply the boost factor's square root twice, so that no intermediate value underflows
            # unless the result does.
            sqrt_boost = exp(
                self.e * (-0.5 / maximum(self.shape, 2.0 ** (1 - self.g.type.exponent_bias)))
            )
            return self.g * sqrt_boost * (sqrt_boost * scale)

        return update_masked_lanes(self.shape < 1, apply_boost, self.g * scale, likely=False)


def sample_factored_gamma(context: SamplingContext, shape: Value) -> FactoredGamma:
    """Sample Gamma(shape) in factored form, for any shape >= 0."""
    # The acceptance rate is lowest at shape = 1, so that case uses the exponential directly.
    e = update_masked_lanes(
        shape <= 1,
        lambda: sample_precise_exponential(context),
        shape.make_constant(0),
        likely=False,
    )
    large_shape = where(shape < 1, shape + 1, shape)
    g = update_masked_lanes(
        shape != 1, lambda: sample_gamma_large_shape(context, large_shape), e, likely=True
    )
    return FactoredGamma(g, where(shape < 1, e, 0), shape)


def halve_degrees_of_freedom(context: SamplingContext, df: Value) -> Value:
    """Return the gamma shape df / 2, clamped so that it does not underflow to 0."""
    return maximum(df * 0.5, context.dtype.compute_dtype.smallest_positive)


def sample_half_chisquare(context: SamplingContext, df: Value) -> FactoredGamma:
    """Sample Gamma(df / 2) in factored form."""
    return sample_factored_gamma(context, halve_degrees_of_freedom(context, df))


def compute_log_boost_ratio(x: FactoredGamma, y: FactoredGamma) -> Value:
    """Return log(x / y) - log(x.g / y.g), evaluated in an order that avoids inf - inf."""
    min_shape = minimum(x.shape, y.shape)
    return (y.e * (min_shape / y.shape) - x.e * (min_shape / x.shape)) / min_shape


def sample_standard_gamma(context: SamplingContext, shape: Value) -> Value:
    return sample_factored_gamma(context, shape).multiply_by(1)


def sample_gamma(context: SamplingContext, shape: Value, scale: Value) -> Value:
    return sample_factored_gamma(context, shape).multiply_by(scale)


STANDARD_GAMMA = define_continuous(
    "standard_gamma",
    sample_standard_gamma,
    require_non_negative("shape"),
    has_short_fast_path=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="Marsaglia and Tsang's rejection",
)
GAMMA = define_continuous(
    "gamma",
    sample_gamma,
    require_non_negative("shape"),
    require_non_negative("scale"),
    has_short_fast_path=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="Marsaglia and Tsang's rejection",
)
