"""Chi-square(df) = Gamma(shape=df / 2, scale=2)."""

from isorand._core.distributions.base import FallbackSource, define_continuous, require_positive
from isorand._core.distributions.gamma import sample_gamma
from isorand._core.dsl import Value
from isorand._core.engines.sampling_context import SamplingContext


def sample_chisquare(context: SamplingContext, df: Value) -> Value:
    return sample_gamma(context, df * 0.5, df.make_constant(2))


CHISQUARE = define_continuous(
    "chisquare",
    sample_chisquare,
    require_positive("df"),
    has_short_fast_path=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="Marsaglia and Tsang's rejection",
)
