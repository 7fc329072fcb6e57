"""Uniform integers without bias: Lemire, ACM TOMACS 29(1), 2019.

The high half of word * span is uniform on [0, span), provided that the word is rejected when the
low half is below the threshold 2^word_bits mod span. The values depend only on the bounds, not on
the output dtype.
"""

from collections.abc import Callable
from functools import partial

from isorand._core.distributions.base import Constraint, Distribution, ParameterKind
from isorand._core.dsl import (
    U32,
    U64,
    Type,
    Value,
    get_current_trace,
    minimum,
    multiply_wide,
    select_branch,
    update_masked_lanes,
    where,
)
from isorand._core.dsl.values import bit_length
from isorand._core.dsl.vectors import join_words
from isorand._core.dtypes import BOOLEAN, INT64, INTEGER_DTYPES
from isorand._core.engines.sampling_context import SamplingContext

# An attempt uses one 32-bit word if the threshold is known to be at most this, so that at most 1
# word in 64 is rejected. At a higher rate, the retries would cost as much as a second word.
MAX_ONE_WORD_THRESHOLD = 2**26


def _compute_threshold_bound(max_value: Value) -> Value:
    """Return an upper bound on 2^32 mod span, for span = max_value + 1, without a division.

    The bound is tight if the span is small or just below a power of two.
    """
    return minimum(max_value + 1, 0 - (max_value + 1 << 32 - bit_length(max_value | 1)))


def create_lemire_attempt(
    context: SamplingContext, span: Value, threshold_bound: Value
) -> Callable[[Value], tuple[Value, Value]]:
    """Return a function that maps a word to an integer in [0, span) and whether it is accepted.

    `threshold_bound` is an upper bound on the rejection threshold, and is used as a squeeze.
    """

    def compute_threshold() -> Value:
        return (0 - span) % span

    # For a scalar span the division is hoisted out of the loop, so the exact threshold is free.
    if span.lane_count == 1 and not get_current_trace().is_outlining:
        threshold_bound = compute_threshold()

    def attempt_sample(word: Value) -> tuple[Value, Value]:
        high, low = multiply_wide(word, span)
        return high, context.accept_with_squeeze(
            low >= threshold_bound, lambda: low >= compute_threshold()
        )

    return attempt_sample


def _create_full_range_attempt(
    context: SamplingContext, span: Value, threshold_bound: Value, result_type: Type
) -> Callable[[Value], tuple[Value, Value]]:
    """Like `create_lemire_attempt`, but span = 0 means the full range of the word's type."""
    lemire_attempt = create_lemire_attempt(context, span, threshold_bound)

    def attempt_sample(word: Value) -> tuple[Value, Value]:
        result, is_accepted = lemire_attempt(word)
        return where(span == 0, word, result).convert_to(result_type), is_accepted

    return attempt_sample


def sample_bounded_integer(context: SamplingContext, max_value: Value, result_type: Type) -> Value:
    """Sample uniformly from [0, max_value], for any U64, truncated to unsigned `result_type`."""
    span, fits_32_bits = max_value + 1, max_value < 2**32
    word_span, compute_tight_bound = (
        span.convert_to(U32),
        partial(_compute_threshold_bound, max_value.convert_to(U32)),
    )
    is_large = max_value >= MAX_ONE_WORD_THRESHOLD
    if span.lane_count == 1:
        threshold_bound = compute_tight_bound()
    else:
        threshold_bound = update_masked_lanes(
            is_large, compute_tight_bound, word_span, likely=False
        )
    attempt_32 = _create_full_range_attempt(context, word_span, threshold_bound, result_type)
    attempt_64 = _create_full_range_attempt(context, span, minimum(span, 0 - span), result_type)

    def attempt_sample() -> tuple[Value, Value]:
        word = context.sample_u32()
        return select_branch(
            fits_32_bits & (threshold_bound <= MAX_ONE_WORD_THRESHOLD),
            lambda: attempt_32(word),
            lambda: attempt_64(join_words(word, context.sample_u32())),
            likely=True,
        )

    return context.retry_until_accepted(attempt_sample)


def _define_integers(name: str, high_offset: int, order_text: str) -> Distribution:
    """Define the uniform distribution on [low, high - high_offset]."""

    def sample_integer(context: SamplingContext, low: Value, high: Value) -> Value:
        type = U64 if context.dtype.itemsize == 8 else U32
        return low.convert_to(type) + sample_bounded_integer(
            context,
            (high.convert_to(type) - low.convert_to(type) - high_offset).convert_to(U64),
            type,
        )

    constraints = (
        Constraint(
            ("low",),
            "be at least {dtype.min_value} for {dtype}",
            lambda dtype, low: low >= dtype.min_value,
        ),
        Constraint(
            ("high",),
            "leave no value above {dtype.max_value} for {dtype}",
            lambda dtype, high: high <= dtype.max_value + high_offset,
        ),
        Constraint(
            ("low", "high"),
            f"satisfy {order_text}",
            lambda _, low, high: low < high if high_offset else low <= high,
        ),
    )
    parameters = {"low": ParameterKind.INTEGER, "high": ParameterKind.INTEGER}
    return Distribution(
        name,
        sample_integer,
        parameters,
        constraints,
        (*INTEGER_DTYPES, BOOLEAN),
        INT64,
        uses_one_word=True,
        # As in NumPy, integers(len(x), size=len(x)) is valid for an empty x.
        validates_empty_output=False,
        algorithm="Lemire's rejection",
    )


INTEGERS_EXCLUSIVE = _define_integers("integers", 1, "low < high")
INTEGERS_INCLUSIVE = _define_integers("integers_with_endpoint", 0, "low <= high")
