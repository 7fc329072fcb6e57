"""Negative binomial: Poisson with the rate Gamma(n) (1 - p) / p."""

from typing import Any

from isorand._core.distributions.base import (
    Constraint,
    FallbackSource,
    ParameterKind,
    define_discrete,
)
from isorand._core.distributions.gamma import sample_standard_gamma
from isorand._core.distributions.geometric import SUCCESS_PROBABILITY_CONSTRAINT
from isorand._core.distributions.overflow import TAIL_EXPONENT, create_overflow_constraint
from isorand._core.distributions.poisson import MAX_RATE, sample_poisson
from isorand._core.dsl import Value, maximum, minimum
from isorand._core.dtypes import DType
from isorand._core.engines.sampling_context import SamplingContext


def sample_negative_binomial(context: SamplingContext, n: Value, p: Value) -> Value:
    # The fast path continues with a rejected gamma proposal. That may be negative, and Poisson's
    # search might then never end.
    rate = maximum(sample_standard_gamma(context, n) * (1 - p) / p, 0)
    # Keeps the count within uint64. The constraints limit a larger rate to probability 2**-64.
    return sample_poisson(context, minimum(rate, 1e19))


def _is_rate_in_range(_: DType, n: Any, p: Any) -> Any:
    """Test NumPy's limit on the rate, squared so that it works on both numbers and `Value`s."""
    margin = p * MAX_RATE - n * (1 - p)
    return (margin >= 0) & (margin * margin >= n * (1 - p) * (1 - p) * 100)


def _is_overflow_negligible(max_count: float, n: Any, p: Any) -> Any:
    """Chernoff's bound: P(X > m) <= exp(-L) if p m - n (1 - p) >= L + sqrt(2 L n m / (n + m))."""
    max_count = min(max_count, 2.0**63)  # the Poisson sampler computes in 64-bit integers
    margin = p * max_count - n * (1 - p) - TAIL_EXPONENT
    return (margin >= 0) & (
        margin * margin * (n + max_count) >= n * (2 * TAIL_EXPONENT * max_count)
    )


NEGATIVE_BINOMIAL = define_discrete(
    "negative_binomial",
    sample_negative_binomial,
    {"n": ParameterKind.DOUBLE, "p": ParameterKind.DOUBLE},
    Constraint(("n",), "be above 0 and finite", lambda _, n: (n > 0) & (n * 0 == 0)),
    SUCCESS_PROBABILITY_CONSTRAINT,
    Constraint(("n", "p"), "keep (n + 10 sqrt(n)) (1 - p) / p below 9.2e18", _is_rate_in_range),
    create_overflow_constraint(
        ("n", "p"), _is_overflow_negligible, dtype_text="{dtype} or 63 bits"
    ),
    has_high_register_pressure=True,
    fallback_source=FallbackSource.REJECTION,
    algorithm="Poisson at a gamma rate",
)
