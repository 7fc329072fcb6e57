"""Conversions from random words to uniform floats. Each conversion states its end points."""

from typing import NamedTuple

from isorand._core.dsl import (
    F32,
    F64,
    I32,
    Type,
    Value,
    apply_sign,
    fma,
    get_current_trace,
    minimum,
    where,
)
from isorand._core.dsl.values import call_intrinsic
from isorand._core.engines.sampling_context import SamplingContext

_FLOAT64_ONE_BITS = 0x3FF << 52


def sample_open_uniform(context: SamplingContext) -> Value:
    """Sample a uniform on (0, 1): [2^-32, 1 - 2^-24] in float32, [2^-53, 1 - 2^-53] in float64."""
    u = sample_rounded_uniform(context)
    return u if context.float_type == F64 else minimum(u, 1 - 2.0**-24)


def sample_rounded_uniform(context: SamplingContext) -> Value:
    """Like `sample_open_uniform`, but a float32 result rounds to 1 with probability 2^-25."""
    if context.float_type == F64:
        return convert_to_open_uniform(context.sample_u64())
    return fma((context.sample_u32() >> 1).bitcast_to(I32).convert_to(F32), 2.0**-31, 2.0**-32)


def convert_to_open_uniform(word64: Value, bit_count: int = 52) -> Value:
    """Map the top `bit_count` bits of a U64 to the midpoint of their subinterval of (0, 1)."""
    return convert_to_unit_binade(word64, bit_count) - (1 - 2.0 ** -(bit_count + 1))


def convert_to_unit_binade(word64: Value, bit_count: int = 52) -> Value:
    """Return the float64 in [1, 2) whose mantissa is the top `bit_count` bits of `word64`."""
    if bit_count == F64.mantissa_bits and get_current_trace().target.vector_bits == 512:
        return call_intrinsic("fshr", F64.exponent_bias, word64, 12).bitcast_to(F64)  # for VBMI2
    return ((word64 >> 12) & -(1 << 52 - bit_count) | _FLOAT64_ONE_BITS).bitcast_to(F64)


def is_in_tail(word: Value) -> Value:
    """Return whether `word / 2^32` is within 2^-16 of 0 or 1, where 32 bits are too coarse."""
    return word + 2**16 < 2**17


def refine_tail_uniform(context: SamplingContext, word: Value, type: Type) -> Value:
    """Return the signed uniform (see `sample_signed_uniform`) of `word` and 64 further low bits."""
    signed_word = word.bitcast_to(I32)
    magnitude = (signed_word ^ (signed_word >> 31)).convert_to(type)
    return apply_sign(
        fma(magnitude, 2.0**-32, _sample_subinterval(context, type, 2.0**-32, 2)),
        signed_word.convert_to(type),
    )


def sample_signed_uniform(context: SamplingContext) -> Value:
    """Sample a uniform u, encoded as s = u if u < 1/2 and as s = u - 1 otherwise.

    |s| is in [2^-97, 1/2], so an inverse CDF can resolve both tails down to a probability of 2^-97.
    """
    type, word = context.float_type, context.sample_u32()
    low_part = 2.0**-33 if type == F32 else _sample_subinterval(context, type, 2.0**-32, 1)
    s = fma(word.bitcast_to(I32).convert_to(type), 2.0**-32, low_part)
    return context.branch_to_slow_path(
        is_in_tail(word), lambda: refine_tail_uniform(context, word, type), s
    )


def sample_uniform_and_complement(context: SamplingContext) -> tuple[Value, Value]:
    """Sample a uniform u, and return u and 1 - u, each with full relative precision near 0."""
    s = sample_signed_uniform(context)
    return where(s > 0, s, s + 1), where(s > 0, 1 - s, -s)


class LazyUniform(NamedTuple):
    """A uniform on [0, 1] for an acceptance test, whose low bits are sampled on demand.

    Its leading bits bound it to [`lower_bound`, `lower_bound + interval_width`], which decides most
    tests.
    """

    context: SamplingContext
    lower_bound: Value
    interval_width: float

    @classmethod
    def from_word(cls, context: SamplingContext) -> "LazyUniform":
        bit_count = 24 if context.float_type == F32 else 31
        leading_bits = (
            (context.sample_u32() >> 32 - bit_count).bitcast_to(I32).convert_to(context.float_type)
        )
        return cls(context, leading_bits * 2.0**-bit_count, 2.0**-bit_count)

    @classmethod
    def from_high_bits(
        cls, context: SamplingContext, word64: Value, bit_count: int
    ) -> "LazyUniform":
        return cls(context, convert_to_unit_binade(word64, bit_count) - 1, 2.0**-bit_count)

    def sample_exact_value(self) -> Value:
        """Sample the low bits and return the full value, which is never 0.

        Call it at most once, and only inside `accept_with_squeeze` or `branch_to_slow_path`.
        """
        return self.lower_bound + _sample_subinterval(
            self.context, self.context.float_type, self.interval_width, 2
        )


def _sample_subinterval(
    context: SamplingContext, type: Type, width: float, word_count: int
) -> Value:
    """Sample a uniform on (0, `width`) from `word_count` random words."""
    step = width * 2.0**-32
    leading_word = context.sample_u32().convert_to(type)
    return fma(
        leading_word,
        step,
        step / 2 if word_count == 1 else _sample_subinterval(context, type, step, word_count - 1),
    )
