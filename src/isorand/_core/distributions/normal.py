"""Normal and lognormal.

float32 applies the inverse CDF to one word. float64 uses a ziggurat, which costs a table lookup and
a multiplication, whereas an inverse CDF of that accuracy would cost about 50 operations.
"""

from isorand._core.distributions.base import (
    Distribution,
    FallbackSource,
    define_continuous,
    require_finite,
    require_non_negative,
)
from isorand._core.distributions.exponential import compute_exp
from isorand._core.distributions.ziggurat import sample_ziggurat
from isorand._core.dsl import F32, F64, I32, Value, apply_sign, fma
from isorand._core.engines.sampling_context import SamplingContext
from isorand._core.engines.uniform_conversion import LazyUniform, refine_tail_uniform
from isorand._core.math.quantile import (
    MIN_TABLE_INPUT,
    compute_normal_tail_quantile,
    look_up_common_normal_quantile,
    look_up_normal_quantile,
    uses_half_tables,
)

# The leading bits of an acceptance test's uniform, taken from the ziggurat's 64-bit word.
_UNIFORM_BITS = 10


def _sample_normal_ziggurat(
    context: SamplingContext, spare_bit_count: int = 0
) -> tuple[Value, Value]:
    """Return a standard normal, and a U64 with `spare_bit_count` independent top bits."""
    magnitude, spare_bits = sample_ziggurat(
        context, "normal_ziggurat", lambda x: x * x * -0.5, spare_bit_count + 1
    )
    return apply_sign(magnitude, spare_bits), spare_bits << 1


def sample_standard_normal(context: SamplingContext) -> Value:
    if context.float_type == F64:
        return _sample_normal_ziggurat(context)[0]
    word = context.sample_u32()
    signed_word = word.bitcast_to(I32).convert_to(F32)

    def sample_tail() -> Value:
        return apply_sign(
            compute_normal_tail_quantile(refine_tail_uniform(context, word, F32)), signed_word
        )

    def sample_from_whole_table() -> Value:
        return context.branch_to_slow_path(
            abs(signed_word) < MIN_TABLE_INPUT, sample_tail, look_up_normal_quantile(signed_word)
        )

    if context.has_cheap_fallbacks and uses_half_tables(signed_word):
        x, is_rare = look_up_common_normal_quantile(signed_word)
        return context.branch_to_fallback(is_rare, sample_from_whole_table, x)
    return sample_from_whole_table()


def sample_normal_and_uniform(context: SamplingContext) -> tuple[Value, LazyUniform]:
    """Sample a standard normal and an independent uniform from two 32-bit words.

    A float64 normal uses 54 of the 64 bits, one more than the width of its significand.
    """
    if context.float_type == F32:
        return sample_standard_normal(context), LazyUniform.from_word(context)
    x, spare_bits = _sample_normal_ziggurat(context, _UNIFORM_BITS)
    return x, LazyUniform.from_high_bits(context, spare_bits, _UNIFORM_BITS)


def sample_normal(context: SamplingContext, loc: Value, scale: Value) -> Value:
    return fma(sample_standard_normal(context), scale, loc)


def sample_lognormal(context: SamplingContext, mean: Value, sigma: Value) -> Value:
    return compute_exp(context, sample_normal(context, mean, sigma))


STANDARD_NORMAL = Distribution(
    "standard_normal",
    sample_standard_normal,
    has_short_fast_path=True,
    is_store_bound=True,
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm=("inverse CDF from a table", "ziggurat"),
)
NORMAL = define_continuous(
    "normal",
    sample_normal,
    require_finite("loc"),
    require_non_negative("scale"),
    has_short_fast_path=True,
    is_store_bound=True,
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm=("inverse CDF from a table", "ziggurat"),
)
LOGNORMAL = define_continuous(
    "lognormal",
    sample_lognormal,
    require_finite("mean"),
    require_non_negative("sigma"),
    is_latency_bound=True,
    fallback_source=FallbackSource.ZIGGURAT,
    algorithm=("inverse CDF from a table", "ziggurat"),
)
