"""Pareto II (Lomax), as in NumPy: exp(E / a) - 1, for a standard exponential E."""

from isorand._core.distributions.base import FallbackSource, define_continuous, require_positive
from isorand._core.distributions.exponential import (
    compute_finite_reciprocal,
    sample_precise_exponential,
)
from isorand._core.dsl import Value
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.exponential import expm1


def sample_pareto(context: SamplingContext, a: Value) -> Value:
    return expm1(sample_precise_exponential(context) * compute_finite_reciprocal(context, a))


PARETO = define_continuous(
    "pareto",
    sample_pareto,
    require_positive("a"),
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm="a function of an exponential variate",
)
