"""Weibull: E^(1 / a), for a standard exponential E. As in NumPy, a = 0 gives 0."""

from isorand._core.distributions.base import FallbackSource, define_continuous, require_non_negative
from isorand._core.distributions.exponential import (
    compute_exp,
    compute_finite_reciprocal,
    sample_precise_exponential,
)
from isorand._core.dsl import Value, where
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.logarithm import log_in_range


def sample_weibull(context: SamplingContext, a: Value) -> Value:
    x = compute_exp(
        context,
        log_in_range(sample_precise_exponential(context)) * compute_finite_reciprocal(context, a),
    )
    return where(a > 0, x, 0)


WEIBULL = define_continuous(
    "weibull",
    sample_weibull,
    require_non_negative("a"),
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm="a function of an exponential variate",
    is_latency_bound=True,
)
