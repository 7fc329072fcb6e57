"""Noncentral chi-square: (Z + sqrt(nonc))^2 + chi-square(df - 1), for a standard normal Z.

That requires df > 1. Otherwise the distribution is chi-square(df + 2N), where N counts the events
of a unit-rate Poisson process on [0, nonc / 2]. Let E be the time of the first event. If
E > nonc / 2, then N = 0. If not, the distribution is noncentral chi-square(df + 2, nonc - 2E), to
which the first formula applies. So no Poisson sample is needed.
"""

from typing import NamedTuple

from isorand._core.distributions.base import (
    FallbackSource,
    define_continuous,
    require_non_negative,
    require_positive,
)
from isorand._core.distributions.exponential import sample_standard_exponential
from isorand._core.distributions.gamma import FactoredGamma, sample_half_chisquare
from isorand._core.distributions.normal import sample_standard_normal
from isorand._core.dsl import Value, fma, maximum, sqrt, update_masked_lanes, where
from isorand._core.engines.sampling_context import SamplingContext


class HalfNoncentralChisquare(NamedTuple):
    """Half of a noncentral chi-square variate, and the terms of its sum."""

    total: FactoredGamma  # factored only if N = 0, the one case that can underflow
    central: FactoredGamma
    has_normal_term: Value


def sample_half_noncentral_chisquare(
    context: SamplingContext, df: Value, nonc: Value
) -> HalfNoncentralChisquare:
    def sample_first_event() -> tuple[Value, Value, Value]:
        remaining_nonc = nonc - sample_standard_exponential(context) * 2
        return (
            where(remaining_nonc > 0, df + 1, df),
            sqrt(maximum(remaining_nonc, 0)),
            remaining_nonc > 0,
        )

    central_df, shift, has_normal_term = update_masked_lanes(
        df <= 1, sample_first_event, (df - 1, sqrt(nonc), df > 1), likely=False
    )
    central = sample_half_chisquare(context, central_df)
    z = sample_standard_normal(context) + shift
    total = fma(z * 0.5, z, central.multiply_by(1))
    e, shape = where(has_normal_term, 0, central.e), where(has_normal_term, 1, central.shape)
    factored_total = FactoredGamma(where(has_normal_term, total, central.g), e, shape)
    return HalfNoncentralChisquare(factored_total, central, has_normal_term)


def sample_noncentral_chisquare(context: SamplingContext, df: Value, nonc: Value) -> Value:
    return sample_half_noncentral_chisquare(context, df, nonc).total.multiply_by(2)


NONCENTRAL_CHISQUARE = define_continuous(
    "noncentral_chisquare",
    sample_noncentral_chisquare,
    require_positive("df"),
    require_non_negative("nonc"),
    has_high_register_pressure=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="a function of gamma and normal variates",
)
