"""The power function distribution on [0, 1]: u^(1 / a) = exp(-E / a), for an exponential E."""

from isorand._core.distributions.base import FallbackSource, define_continuous, require_positive
from isorand._core.distributions.exponential import (
    compute_finite_reciprocal,
    sample_standard_exponential,
)
from isorand._core.dsl import Value
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.exponential import exp


def sample_power(context: SamplingContext, a: Value) -> Value:
    return exp(sample_standard_exponential(context) * -compute_finite_reciprocal(context, a))


POWER = define_continuous(
    "power",
    sample_power,
    require_positive("a"),
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm="a function of an exponential variate",
)
