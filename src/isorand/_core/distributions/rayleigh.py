"""Rayleigh: scale sqrt(2 E), for a standard exponential E."""

from isorand._core.distributions.base import FallbackSource, define_continuous, require_non_negative
from isorand._core.distributions.exponential import sample_precise_exponential
from isorand._core.dsl import Value, sqrt
from isorand._core.engines.sampling_context import SamplingContext


def sample_rayleigh(context: SamplingContext, scale: Value) -> Value:
    return sqrt(sample_precise_exponential(context) * 2) * scale


RAYLEIGH = define_continuous(
    "rayleigh",
    sample_rayleigh,
    require_non_negative("scale"),
    has_short_fast_path=True,
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm="a function of an exponential variate",
)
