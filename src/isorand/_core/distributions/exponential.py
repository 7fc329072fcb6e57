"""Exponential: the inverse CDF in float32, a ziggurat in float64. Samples are never 0."""

from isorand._core.distributions.base import (
    Distribution,
    FallbackSource,
    define_continuous,
    require_non_negative,
)
from isorand._core.distributions.ziggurat import sample_ziggurat
from isorand._core.dsl import F32, F64, Value, maximum, minimum, where
from isorand._core.dtypes import FLOAT16
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import (
    is_in_tail,
    refine_tail_uniform,
    sample_signed_uniform,
)
from isorand._core.math.exponential import (
    exp,
    exp_in_range,
    has_scale_instruction,
    is_exp_out_of_range,
)
from isorand._core.math.logarithm import log_signed_uniform
from isorand._core.math.quantile import look_up_exponential_quantile


def sample_exponential_by_inversion(context: SamplingContext) -> Value:
    """Sample a standard exponential as -log(u), with full relative precision in both tails."""
    return -log_signed_uniform(sample_signed_uniform(context))


def sample_exponential_ziggurat(context: SamplingContext) -> tuple[Value, Value]:
    """Return a float64 standard exponential, and a U64 whose top bit is independent of it."""
    return sample_ziggurat(context, "exponential_ziggurat", lambda x: -x)


def sample_standard_exponential(context: SamplingContext) -> Value:
    """Sample a standard exponential by the fastest method: in float32, a table of quantiles."""
    if context.float_type == F64:
        return sample_exponential_ziggurat(context)[0]
    word = context.sample_u32()

    def sample_tail() -> Value:
        return -log_signed_uniform(refine_tail_uniform(context, word, F32))

    return context.branch_to_slow_path(
        is_in_tail(word), sample_tail, look_up_exponential_quantile(word.convert_to(F32))
    )


def sample_precise_exponential(context: SamplingContext) -> Value:
    """Sample a standard exponential with the relative precision near 0 that a log or root needs."""
    if context.float_type == F64:
        return sample_standard_exponential(context)
    return sample_exponential_by_inversion(context)


def compute_exp(context: SamplingContext, x: Value) -> Value:
    """Return exp(x), leaving arguments near overflow or underflow to the slow path."""
    if has_scale_instruction(x):
        return exp(x)  # its clamp costs less than the test
    return context.branch_to_slow_path(is_exp_out_of_range(x), lambda: exp(x), exp_in_range(x))


def compute_finite_reciprocal(context: SamplingContext, x: Value) -> Value:
    """Return 1 / |x|, clamped to a finite value so that its product with 0 is not NaN."""
    return minimum(1 / abs(x), context.dtype.compute_dtype.max_value)


def _clamp_to_positive(context: SamplingContext, x: Value) -> Value:
    """Keep a standard exponential `x` from rounding to 0, which only float16 would do."""
    return maximum(x, context.dtype.smallest_positive) if context.dtype is FLOAT16 else x


def sample_exponential(context: SamplingContext, scale: Value) -> Value:
    x = sample_standard_exponential(context) * scale
    return maximum(x, where(scale > 0, scale.make_constant(context.dtype.smallest_positive), 0))


STANDARD_EXPONENTIAL = Distribution(
    "standard_exponential",
    lambda context: _clamp_to_positive(context, sample_standard_exponential(context)),
    has_short_fast_path=True,
    is_store_bound=True,
    is_latency_bound=True,
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm=("inverse CDF from a table", "ziggurat"),
)
STANDARD_EXPONENTIAL_BY_INVERSION = Distribution(
    "standard_exponential_inv",
    lambda context: _clamp_to_positive(context, sample_exponential_by_inversion(context)),
    algorithm="inverse CDF",
)
EXPONENTIAL = define_continuous(
    "exponential",
    sample_exponential,
    require_non_negative("scale"),
    is_latency_bound=True,
    has_short_fast_path=True,
    is_store_bound=True,
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm=("inverse CDF from a table", "ziggurat"),
)
