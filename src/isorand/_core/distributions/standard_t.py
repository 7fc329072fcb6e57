"""Student's t: a standard normal divided by the square root of a gamma variate with mean 1."""

from isorand._core.distributions.base import FallbackSource, define_continuous, require_positive
from isorand._core.distributions.gamma import FactoredGamma, sample_half_chisquare
from isorand._core.distributions.normal import sample_standard_normal
from isorand._core.dsl import Value, sqrt, update_masked_lanes
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.exponential import exp


def sample_conditional_t(context: SamplingContext, gamma: FactoredGamma) -> Value:
    """Sample t, given the gamma variate of its denominator."""
    g, e, shape = gamma
    z = sample_standard_normal(context)

    def apply_boost() -> Value:
        # The factor is applied twice, so that no intermediate value overflows unless the result
        # does. The square roots are separate because shape / g can underflow.
        factor = exp(e / shape * 0.25)
        return z * sqrt(shape) / sqrt(g) * factor * factor

    return update_masked_lanes(shape < 1, apply_boost, z * sqrt(shape / g), likely=False)


def sample_standard_t(context: SamplingContext, df: Value) -> Value:
    return sample_conditional_t(context, sample_half_chisquare(context, df))


STANDARD_T = define_continuous(
    "standard_t",
    sample_standard_t,
    require_positive("df"),
    has_high_register_pressure=True,
    has_short_fast_path=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="a function of gamma and normal variates",
)
