"""A categorical index from U64 cumulative sums, through a guide table (Chen and Asau, 1974).

The guide table follows the sums in memory, and has a U64 cell for each value of a word's leading
`cell_bits` bits. A cell's low half is the smallest index that such a word can give. Its high half
is the threshold: the approximate word at which the CDF steps to the next index. One comparison
decides the sample, unless the word is within 1 of the threshold, or above it in a cell with more
than one step. Those cases use a binary search with 64 random bits.
"""

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import BOOL, I32, U32, U64, Value, constant, minimum, multiply_wide, where
from isorand._core.dsl.control import iterate_masked
from isorand._core.dsl.memory import gather_lanes
from isorand._core.dsl.vectors import join_words
from isorand._core.dtypes import INDEX_DTYPES, INT64
from isorand._core.engines.sampling_context import SamplingContext

# Set in the index of a cell that contains more than one step of the CDF.
MULTIPLE_STEPS_FLAG = 2**31
MAX_TABLE_LENGTH = MULTIPLE_STEPS_FLAG - 1


def extend_word(context: SamplingContext, word: Value) -> Value:
    """Return a U64 with `word` as its high half and a retry word as its low half."""
    return context.branch_to_slow_path(
        constant(True, BOOL), lambda: join_words(word, context.sample_u32()), word.convert_to(U64)
    )


def scale_uniform_bits(total: Value, bits: Value) -> Value:
    """Map 64 uniform `bits` to [0, total), as floor(total * bits / 2^64)."""
    return multiply_wide(total, bits)[0]


def bisect_sums(sums_address: Value, threshold: Value, low: Value, high: Value) -> Value:
    """Return the first index in [low, high] whose sum exceeds `threshold`, or else `high`."""

    def halve_range(low: Value, high: Value) -> tuple[tuple[Value, ...], Value]:
        middle = (low + high) >> 1
        is_above = gather_lanes(sums_address + 8 * middle, U64) <= threshold
        low, high = where(is_above, minimum(middle + 1, high), low), where(is_above, high, middle)
        return (low, high), low < high

    return iterate_masked(halve_range, low, high)[0]


def sample_table_index(
    context: SamplingContext, table: Value, length: Value, cell_bits: Value
) -> Value:
    """Sample an index from the `length` sums at address `table`. Return -1 if their total is 0."""
    word = context.sample_u32()
    sums_address, guide_address = (
        table.convert_to(U64),
        table.convert_to(U64) + 8 * length.convert_to(U64),
    )
    # Two shifts, because a single shift by 32 is undefined when cell_bits = 0.
    cell_address = guide_address + 8 * (word >> 1 >> 31 - cell_bits.convert_to(U32)).convert_to(U64)
    cell = gather_lanes(cell_address, U64)
    index, threshold = cell.convert_to(U32), (cell >> 32).convert_to(U32)

    def search_sums() -> Value:
        total = gather_lanes(guide_address - 8, U64)
        scaled_uniform = scale_uniform_bits(total, join_words(word, context.sample_u32()))
        low, high = (x & MAX_TABLE_LENGTH for x in (cell, gather_lanes(cell_address + 8, U64)))
        return where(
            total == 0, -1, bisect_sums(sums_address, scaled_uniform, low, high).convert_to(U32)
        )

    is_ambiguous = (word - threshold + 1 <= 2) | (
        (word >= threshold) & (index >= MULTIPLE_STEPS_FLAG)
    )
    guided_index = (index & MAX_TABLE_LENGTH) + (word > threshold).convert_to(U32)
    return context.branch_to_slow_path(is_ambiguous, search_sums, guided_index).bitcast_to(I32)


CDF_TABLE_INDEX = Distribution(
    "cdf_table_index",
    sample_table_index,
    dict.fromkeys(("table", "length", "cell_bits"), ParameterKind.INTEGER),
    dtypes=INDEX_DTYPES,
    default_dtype=INT64,
)
