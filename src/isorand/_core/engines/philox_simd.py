"""Vectorised Philox, in the register layout that each target multiplies fastest.

`inputs` is six U64 values whose low halves are the counter c0 to c3 and the key k0, k1.
"""

from collections.abc import Callable, Sequence
from functools import partial

from isorand._core.dsl import U32, U64, Value, get_current_trace, multiply_wide
from isorand._core.dsl.vectors import (
    bitcast_vector,
    concatenate_lanes,
    deinterleave_lanes,
    insert_arithmetic_fence,
    make_constant_vector,
    shuffle_lanes,
    shuffle_within_128_bits,
)
from isorand._core.engines import philox_avx2, philox_avx512
from isorand._core.engines.block_engine import BlockEngine, WordRun, prepare_default_word_run
from isorand._core.engines.philox import compute_philox_block, multiply_low_words

Multiply = Callable[[Value, int], tuple[Value, Value]]


def compute_blocks(inputs: Sequence[Value]) -> list[Value]:
    """Return the four words of each lane's Philox block, as U32 values."""
    if all(x.lane_count == 1 for x in inputs):
        return compute_philox_block([x.convert_to(U32) for x in inputs], _multiply_u32)
    lane_count = max(x.lane_count for x in inputs)
    is_avx2 = get_current_trace().target.vector_bits == 256
    # With swapped lanes, every other round would combine a high word with the key of another lane.
    can_swap_lanes = all(key.lane_count == 1 for key in inputs[4:])
    if is_avx2:
        # The fence keeps LLVM from computing each round key as a scalar and broadcasting it.
        keys = (insert_arithmetic_fence(x.broadcast_lanes(lane_count)) for x in inputs[4:])
        inputs = [*inputs[:4], *keys]
    if not (is_avx2 and can_swap_lanes) or lane_count < 16:
        return [word.convert_to(U32) for word in compute_philox_block(inputs)]

    def swap_odd_word_lanes(words: Sequence[Value]) -> list[Value]:
        return [
            shuffle_within_128_bits((0, 2, 1, 3), x, x) if i in (1, 3) and x.lane_count > 1 else x
            for i, x in enumerate(words)
        ]

    inputs_u32 = swap_odd_word_lanes([x.convert_to(U32) for x in inputs])
    return swap_odd_word_lanes(compute_philox_block(inputs_u32, _multiply_with_lane_swap))


def compute_consecutive_words(
    inputs: Sequence[Value], has_unit_stride: bool, multiply: Multiply = multiply_low_words
) -> Value:
    """Return the words of all lanes' blocks as one vector, in block order.

    The lane count is that of c0. The other inputs may be scalars. `has_unit_stride` is unused.
    `multiply` applies to words in 64-bit lanes.
    """
    vector_bits, lane_count = get_current_trace().target.vector_bits, inputs[0].lane_count
    if lane_count == 1:
        return concatenate_lanes(compute_blocks(inputs))
    is_packed = (
        vector_bits == 256 and lane_count >= 16 and all(x.lane_count == 1 for x in inputs[1:])
    )
    # The transposes do not cross 128-bit segments, so each result holds one block from each segment
    # of a register. Permute the input lanes so that the blocks come out in order.
    segment_length, segment_count = 4 if is_packed else 2, min(vector_bits // 128, lane_count // 2)
    starts = range(0, lane_count, segment_length * segment_count)
    permutation = [
        start + i * segment_count + segment
        for start in starts
        for segment in range(segment_count)
        for i in range(segment_length)
    ]
    inputs = [x if x.lane_count == 1 else shuffle_lanes(permutation, x) for x in inputs]
    results = (
        _compute_packed_blocks(inputs) if is_packed else _compute_unpacked_blocks(inputs, multiply)
    )
    words_per_register = 4 * segment_count
    register_starts = range(0, results[0].lane_count, words_per_register)
    return concatenate_lanes(
        [
            shuffle_lanes(range(r, r + words_per_register), x)
            for r in register_starts
            for x in results
        ]
    )


def prepare_word_run(key: Value) -> WordRun:
    """Implement `BlockEngine.prepare_word_run`."""
    if get_current_trace().target.vector_bits == 512:
        return philox_avx512.prepare_word_run(key)
    if get_current_trace().target.vector_bits != 256:
        compute_words = partial(compute_consecutive_words, multiply=_multiply_with_shuffle)
        return prepare_default_word_run(compute_words, key)
    round_operands = philox_avx2.store_round_operands(
        *(x.convert_to(U32) for x in (key, key >> 32))
    )
    lane_count, round_count = philox_avx2.LANE_COUNT, philox_avx2.FIRST_ASSEMBLY_ROUND
    state_starts = range(0, philox_avx2.STATE_COUNT * lane_count, lane_count)
    permutation = [
        *range(0, lane_count, 2),
        *range(1, lane_count, 2),
    ]  # the transposition undoes it

    def compute_step(inputs: Sequence[Value], block: Value) -> list[Value]:
        c0, *other_inputs = (x.convert_to(U32) for x in inputs)
        counters = [
            c0 + block + make_constant_vector([start + i for i in permutation], U32)
            for start in state_starts
        ]
        states = [
            compute_philox_block([counter, *other_inputs], _multiply_with_lane_swap, round_count)
            for counter in counters
        ]
        final_states = philox_avx2.apply_remaining_rounds(states, round_operands)
        return [register for state in final_states for register in _transpose_packed_words(state)]

    return WordRun(state_starts.stop, compute_step)


def _multiply_u32(word: Value, multiplier: int) -> tuple[Value, Value]:
    return multiply_wide(word, word.make_constant(multiplier))


def _multiply_with_shuffle(word: Value, multiplier: int) -> tuple[Value, Value]:
    """Like `multiply_low_words`, without the shift, which shares a port with Intel's multiplier."""
    high, product = multiply_low_words(word, multiplier)
    if word.lane_count == 1:
        return high, product
    halves = bitcast_vector(product, U32)
    return bitcast_vector(shuffle_within_128_bits((1, 0, 3, 2), halves, halves), U64), product


def _compute_unpacked_blocks(inputs: Sequence[Value], multiply: Multiply) -> Sequence[Value]:
    """Compute transposed blocks with one word per 64-bit lane.

    Vector multipliers use this layout, so no round needs a shuffle.
    """
    x0, x1, x2, x3 = (
        insert_arithmetic_fence(bitcast_vector(word, U32))
        for word in compute_philox_block(inputs, multiply)
    )
    return deinterleave_lanes(deinterleave_lanes(x0, x1)[0], deinterleave_lanes(x2, x3)[0])


def _compute_packed_blocks(inputs: Sequence[Value]) -> Sequence[Value]:
    """Compute transposed blocks with one word per 32-bit lane.

    On AVX2, this saves 2 operations in 16 and half of the registers.
    """
    return _transpose_packed_words(
        compute_philox_block([x.convert_to(U32) for x in inputs], _multiply_with_lane_swap)
    )


def _transpose_packed_words(words: Sequence[Value]) -> Sequence[Value]:
    x0, x1, x2, x3 = map(insert_arithmetic_fence, words)
    pairs = [
        [shuffle_within_128_bits(pattern, *words) for words in ((x0, x1), (x2, x3))]
        for pattern in ((0, 1, 4, 6), (2, 3, 5, 7))
    ]
    return [result for pair in pairs for result in deinterleave_lanes(*pair)]


def _multiply_with_lane_swap(word: Value, multiplier: int) -> tuple[Value, Value]:
    """Return the high and low words of a product, with lanes 1 and 2 of every 4 high words swapped.

    Not restoring the lane order saves a shuffle. A low word is used one round later than its high
    word, when a second swap has undone the first. After ten rounds, only words 1 and 3 are swapped.
    """
    if word.lane_count == 1:
        return _multiply_u32(word, multiplier)
    pairs = bitcast_vector(word, U64)
    even, odd = (
        bitcast_vector(multiply_low_words(half, multiplier)[1], U32)
        for half in (pairs, pairs >> 32)
    )
    return deinterleave_lanes(even, odd)[1], word * multiplier


PHILOX = BlockEngine(
    "philox",
    "Philox4x32-10",
    compute_philox_block,
    compute_blocks,
    compute_consecutive_words,
    prepare_word_run,
)
