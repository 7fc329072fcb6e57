"""Bernoulli(p): u < p, for a float64 p and a uniform u of unlimited precision.

The leading 16 bits of u decide all but 1 comparison in 65,536. If they equal those of p, the
comparison continues 32 bits at a time.
"""

from isorand._core.distributions.base import Distribution, ParameterKind, require_probability
from isorand._core.dsl import BOOL, F32, F64, Value, constant, minimum
from isorand._core.dtypes import BOOLEAN, DTYPES_BY_NAME
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.math.casts import clamp_to_unit_interval, convert_integral_float, floor


def sample_bernoulli(context: SamplingContext, p: Value) -> Value:
    leading_bits = minimum(floor(p * 2**16), 2**16 - 1)
    # Compare as floats: on a GPU the float pipeline is idle while Philox saturates the integer one.
    threshold, half_word = leading_bits.convert_to(F32), context.sample_u16().convert_to(F32)

    def compare_next_word(remainder: Value, _: Value) -> tuple[tuple[Value, Value], Value]:
        """Return (the remaining bits of p, whether u < p), and whether that result is final."""
        digit, word = floor(remainder * 2**32), context.sample_u32().convert_to(F64)
        remainder = remainder * 2**32 - digit
        return (remainder, word < digit), (word != digit) | (remainder == 0)

    def break_tie() -> Value:
        remainder = p * 2**16 - leading_bits
        return context.retry_until_accepted(compare_next_word, remainder, constant(False, BOOL))[
            1
        ].convert_to(F32)

    success = context.branch_to_slow_path(
        half_word == threshold, break_tie, clamp_to_unit_interval(threshold - half_word)
    )
    if context.dtype.kind == "f":
        return success
    return convert_integral_float(success, context.dtype.storage_type)


BERNOULLI = Distribution(
    "bernoulli",
    sample_bernoulli,
    {"p": ParameterKind.DOUBLE},
    (require_probability("p"),),
    dtypes=tuple(DTYPES_BY_NAME.values()),
    default_dtype=BOOLEAN,
    positions_per_block=8,
    uses_one_word=True,
    algorithm="exact comparison with a uniform",
)
