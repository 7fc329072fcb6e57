"""Logistic: the inverse CDF log(u / (1 - u)), evaluated at min(u, 1 - u) for precise tails."""

from isorand._core.distributions.base import define_continuous, require_finite, require_non_negative
from isorand._core.dsl import Value, apply_sign, fma
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import sample_signed_uniform
from isorand._core.math.logarithm import log_in_range


def sample_logistic(context: SamplingContext, loc: Value, scale: Value) -> Value:
    s = sample_signed_uniform(context)
    return fma(apply_sign(log_in_range((1 - abs(s)) / abs(s)), s), scale, loc)


LOGISTIC = define_continuous(
    "logistic",
    sample_logistic,
    require_finite("loc"),
    require_non_negative("scale"),
    algorithm="inverse CDF",
)
