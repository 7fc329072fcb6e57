"""Laplace: an exponential with a random sign."""

from isorand._core.distributions.base import (
    FallbackSource,
    define_continuous,
    require_finite,
    require_non_negative,
)
from isorand._core.distributions.exponential import sample_exponential_ziggurat
from isorand._core.dsl import F64, Value, apply_sign, fma
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import sample_signed_uniform
from isorand._core.math.logarithm import log_in_range


def sample_laplace(context: SamplingContext, loc: Value, scale: Value) -> Value:
    if context.float_type == F64:
        magnitude, sign = sample_exponential_ziggurat(context)
    else:
        sign = sample_signed_uniform(context)
        magnitude = abs(log_in_range(abs(sign) * 2))
    return fma(apply_sign(magnitude, sign), scale, loc)


LAPLACE = define_continuous(
    "laplace",
    sample_laplace,
    require_finite("loc"),
    require_non_negative("scale"),
    has_short_fast_path=True,
    is_latency_bound=True,
    is_store_bound=True,
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm="inverse CDF",
)
