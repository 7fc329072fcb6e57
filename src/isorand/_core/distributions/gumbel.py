"""Gumbel: loc - scale log(E), for a standard exponential E."""

from isorand._core.distributions.base import (
    FallbackSource,
    define_continuous,
    require_finite,
    require_non_negative,
)
from isorand._core.distributions.exponential import sample_precise_exponential
from isorand._core.dsl import Value, fma
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.logarithm import log_in_range


def sample_gumbel(context: SamplingContext, loc: Value, scale: Value) -> Value:
    return fma(-log_in_range(sample_precise_exponential(context)), scale, loc)


GUMBEL = define_continuous(
    "gumbel",
    sample_gumbel,
    require_finite("loc"),
    require_non_negative("scale"),
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm="a function of an exponential variate",
    is_latency_bound=True,
)
