"""Fisher's F: the ratio of two gamma variates that each have mean 1."""

from isorand._core.distributions.base import FallbackSource, define_continuous, require_positive
from isorand._core.distributions.gamma import (
    FactoredGamma,
    compute_log_boost_ratio,
    sample_half_chisquare,
)
from isorand._core.dsl import Value, update_masked_lanes
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.exponential import exp
from isorand._core.math.logarithm import log


def compute_variance_ratio(x: FactoredGamma, y: FactoredGamma, dfnum: Value, dfden: Value) -> Value:
    """Return (x / dfnum) / (y / dfden), in log space where a small shape could underflow."""

    def compute_in_log_space() -> Value:
        return exp(log(x.g / y.g) + (log(dfden) - log(dfnum)) + compute_log_boost_ratio(x, y))

    has_small_shape = (dfnum < 2) | (x.shape < 1) | (y.shape < 1)
    return update_masked_lanes(
        has_small_shape, compute_in_log_space, x.g / dfnum / (y.g / dfden), likely=False
    )


def sample_f(context: SamplingContext, dfnum: Value, dfden: Value) -> Value:
    x, y = sample_half_chisquare(context, dfnum), sample_half_chisquare(context, dfden)
    return compute_variance_ratio(x, y, dfnum, dfden)


F = define_continuous(
    "f",
    sample_f,
    require_positive("dfnum"),
    require_positive("dfden"),
    has_high_register_pressure=True,
    has_short_fast_path=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="a ratio of gamma variates",
)
