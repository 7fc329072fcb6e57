"""Zipf(a) by rejection-inversion: Hormann and Derflinger, ACM TOMACS 6(3), 1996.

The envelope is a point mass at 1, plus x^-a for x >= 3/2. Of its area over [k - 1/2, k + 1/2], the
rightmost k^-a is accepted. As in NumPy, a count that overflows an integer dtype is resampled. The
second sample truncates the envelope to the dtype's range, so the cost is bounded for any a > 1.
"""

from isorand._core.distributions.base import (
    Constraint,
    FallbackSource,
    ParameterKind,
    define_discrete,
)
from isorand._core.distributions.discrete.sampler import convert_count
from isorand._core.distributions.exponential import sample_standard_exponential
from isorand._core.dsl import Value, get_current_trace, maximum, minimum, update_masked_lanes
from isorand._core.dtypes import INT64
from isorand._core.engines.sampling_context import FastPathContext, SamplingContext
from isorand._core.engines.uniform_conversion import sample_open_uniform
from isorand._core.math.casts import floor
from isorand._core.math.exponential import exp, expm1
from isorand._core.math.logarithm import LN_2, log1p

LOG_THREE_HALVES = float.fromhex("0x1.9f323ecbf984cp-2")
# A relative change of the exponential that far exceeds the rounding errors of its proposal.
_LIMIT_MARGIN = 2.0**-20


def _sample_truncated_exponential(context: SamplingContext, mass: Value) -> Value:
    """Sample a standard exponential below its quantile at probability `mass`."""
    return -log1p(-(sample_open_uniform(context) * mass))


def _sample_exponential_below(context: FastPathContext, limit: Value) -> Value:
    """Sample an exponential, and resample it if it exceeds `limit`. Defer values near `limit`."""
    first, lower = sample_standard_exponential(context), limit * (1 - _LIMIT_MARGIN)

    def resample_exponential() -> Value:
        second = _sample_truncated_exponential(context, -expm1(-limit))
        context.defer_lanes((first < limit * (1 + _LIMIT_MARGIN)) | (second > lower))
        return second

    # With a scalar `a`, a GPU is faster without the second loop that speculation needs.
    is_speculated = get_current_trace().target.has_simd or limit.lane_count > 1
    likely = False if is_speculated else None
    return update_masked_lanes(first > lower, resample_exponential, first, likely)


def sample_zipf(context: SamplingContext, a: Value) -> Value:
    b = minimum(a, 1000) - 1  # for a >= 1000, P(2) is below 1e-300
    # exp(-tail_exponent) is the fraction of the envelope's mass at x >= 3/2.
    tail_exponent, inverse_b = log1p(b * exp(b * LOG_THREE_HALVES)), 1 / b

    def propose_count(exponential: Value) -> tuple[Value, Value]:
        """Invert the envelope at `exponential`. Return the count and whether it is accepted."""
        x = maximum(exp((exponential - tail_exponent) * inverse_b) * 1.5, 1)
        k = floor(x + 0.5)

        def test_acceptance() -> Value:
            left, right = (
                expm1(log1p(offset / k) * -b) for offset in (x - k, k.make_constant(0.5))
            )
            return (left - right) * k <= b

        # With h = k - 1/2, the envelope's area exceeds k^-a by at most a (a + 1) h^(-a - 2) / 24.
        # Its area from h to h + m is at least h^-a m (1 - a m / 2h).
        h = k - 0.5
        m = minimum(x - h, h * (1 / a))
        passes_squeeze = m * (h - a * m * 0.5) * h >= a * (a + 1) * (1 / 24)
        return k, context.accept_with_squeeze(
            passes_squeeze | (k == 1) | (k > 2**40), test_acceptance
        )

    count_limit = context.dtype.max_value + 1  # exclusive; a power of two for an integer dtype

    def compute_max_exponential() -> Value:
        """Return the exponential at which the proposal reaches `count_limit`."""
        log_limit = (int(count_limit).bit_length() - 1) * LN_2
        return tail_exponent + b * (log_limit - LOG_THREE_HALVES)

    def resample_truncated() -> Value:
        mass = -expm1(-compute_max_exponential())

        def propose_truncated() -> tuple[Value, Value]:
            k, is_accepted = propose_count(_sample_truncated_exponential(context, mass))
            return k, is_accepted & (k < count_limit)

        return context.retry_until_accepted(propose_truncated)

    # For `a` near 1, some lane overflows in every step. An int64 overflow is above 2^40, and so
    # always accepted, so the fast path can resample it without computing the proposal.
    if isinstance(context, FastPathContext) and context.dtype is INT64:
        exponential = _sample_exponential_below(context, compute_max_exponential())
        count = context.retry_until_accepted(lambda: propose_count(exponential))
        return convert_count(count, context.dtype)
    count = context.retry_until_accepted(
        lambda: propose_count(sample_standard_exponential(context))
    )
    if context.dtype.kind != "f":
        count = update_masked_lanes(count >= count_limit, resample_truncated, count, likely=False)
    return convert_count(count, context.dtype)


ZIPF = define_discrete(
    "zipf",
    sample_zipf,
    {"a": ParameterKind.DOUBLE},
    Constraint(("a",), "be above 1", lambda _, a: a > 1),
    fallback_source=FallbackSource.REJECTION,
    algorithm="Hörmann and Derflinger's rejection-inversion",
)
