"""Noncentral F: Fisher's F with a noncentral chi-square in the numerator."""

from isorand._core.distributions.base import (
    FallbackSource,
    define_continuous,
    require_non_negative,
    require_positive,
)
from isorand._core.distributions.f import compute_variance_ratio
from isorand._core.distributions.gamma import sample_half_chisquare
from isorand._core.distributions.noncentral_chisquare import sample_half_noncentral_chisquare
from isorand._core.dsl import Value
from isorand._core.engines.sampling_context import SamplingContext


def sample_noncentral_f(context: SamplingContext, dfnum: Value, dfden: Value, nonc: Value) -> Value:
    x, y = (
        sample_half_noncentral_chisquare(context, dfnum, nonc).total,
        sample_half_chisquare(context, dfden),
    )
    return compute_variance_ratio(x, y, dfnum, dfden)


NONCENTRAL_F = define_continuous(
    "noncentral_f",
    sample_noncentral_f,
    require_positive("dfnum"),
    require_positive("dfden"),
    require_non_negative("nonc"),
    has_high_register_pressure=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="a function of gamma and normal variates",
)
