"""ARS-7: Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".

ARS is AES encryption of the counter, with fewer rounds and with a Weyl sequence as its key
schedule. A block's words are the columns of the AES state, so consecutive blocks are already in
sample order and need no transposition. A target without AES instructions uses a table.

`inputs` is six U64 values whose low halves are the counter c0 to c3 and the key k0, k1. The high 64
bits of ARS's 128-bit key are 0.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import xor
from typing import Any

from isorand._core.dsl import U32, U64, Value, constant, get_current_trace
from isorand._core.dsl.memory import ByteTable
from isorand._core.dsl.outlining import call_outlined_function
from isorand._core.dsl.values import call_intrinsic
from isorand._core.dsl.vectors import (
    bitcast_vector,
    concatenate_lanes,
    deinterleave_lanes,
    extract_lane,
    interleave_lanes,
    make_constant_vector,
    shuffle_lanes,
)
from isorand._core.engines.ars_counter_cache import CACHED_ROUND_COUNT, CounterCache
from isorand._core.engines.block_engine import BlockEngine, WordRun, prepare_default_word_run
from isorand._core.engines.philox import LOW_32_MASK, Word

ARS_ROUND_COUNT = 7
_ALL_STEPS = range(ARS_ROUND_COUNT + 1)  # step 0 only adds the first key
# The Weyl increments of the key's low and high 64 bits: the golden ratio's fraction, sqrt(3) - 1.
ARS_KEY_INCREMENTS = 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B
# FIPS 197: the modulus of GF(2^8), and the constant of the S-box's affine transformation.
_AES_MODULUS, _AES_AFFINE_CONSTANT = 0x11B, 0x63


def _double_field_element(element: int) -> int:
    return element << 1 ^ (element >> 7) * _AES_MODULUS


@cache
def build_round_table() -> ByteTable:
    """Return SubBytes and MixColumns of each byte in row 0. Row `r` rotates that by `r` bytes."""
    powers = [1]  # of 3, which generates the field's multiplicative group
    while len(powers) < 255:
        powers.append(powers[-1] ^ _double_field_element(powers[-1]))
    inverses = {0: 0} | {power: powers[-exponent] for exponent, power in enumerate(powers)}
    entries = []
    for byte in range(256):
        rotations = (inverses[byte] * 0x101 >> 8 - shift & 0xFF for shift in range(5))
        substituted = reduce(xor, rotations, _AES_AFFINE_CONSTANT)
        doubled = _double_field_element(substituted)
        entries.append(doubled | substituted * 0x10100 | (doubled ^ substituted) << 24)
    return ByteTable("aes_round_table", tuple(entries))


def _apply_rounds(
    counter: Sequence[Word],
    round_keys: Sequence[Sequence[Word]],
    look_up_byte: Callable[[Word, int], Word],
    rotate_left: Callable[[Word, int], Word],
) -> list[Word]:
    """Encrypt the four 32-bit words of `counter` with table lookups.

    `look_up_byte(word, row)` returns the round table's entry for byte `row` of `word`.
    """

    def look_up_column(columns: Sequence[Word], index: int) -> list[Word]:
        return [look_up_byte(columns[(index + row) % 4], row) for row in range(4)]  # ShiftRows

    def mix_column(entries: Sequence[Word]) -> Word:
        return reduce(xor, (rotate_left(entries[row], 8 * row) for row in (1, 2, 3)), entries[0])

    def pack_column(entries: Sequence[Word]) -> Word:
        """Bytes 1 and 2 of an entry are the S-box's value, which the last round uses unmixed."""
        low_half = entries[0] >> 8 & 0xFF | entries[1] & 0xFF00
        return low_half | entries[2] & 0xFF0000 | entries[3] << 8 & 0xFF000000

    columns = [word ^ key_word for word, key_word in zip(counter, round_keys[0], strict=True)]
    for round_index, round_key in enumerate(round_keys[1:], 1):
        combine = mix_column if round_index < len(round_keys) - 1 else pack_column
        columns = [combine(look_up_column(columns, i)) ^ round_key[i] for i in range(4)]
    return columns


def compute_ars_block(
    counter: Sequence[Any], key: int, round_count: int = ARS_ROUND_COUNT, entries: Any = None
) -> list[Any]:
    """Return the block of the four words of `counter` and the 128-bit `key`, in Python.

    The words may be uint64 arrays, if `entries` holds those of the round table as one too.
    """
    entries = build_round_table().entries if entries is None else entries
    round_keys = [
        [
            half + round_index * increment >> shift & LOW_32_MASK
            for half, increment in zip((key, key >> 64), ARS_KEY_INCREMENTS, strict=True)
            for shift in (0, 32)
        ]
        for round_index in range(round_count + 1)
    ]
    return _apply_rounds(
        [word & LOW_32_MASK for word in counter],
        round_keys,
        lambda word, row: entries[word >> 8 * row & 0xFF],
        lambda word, distance: (word << distance | word >> 32 - distance) & LOW_32_MASK,
    )


def _encrypt_ars_block(low: Value, high: Value, key: Value) -> tuple[Value, ...]:
    """Return the U32 words of one block, from the scalar halves of its counter, with the table."""

    def split_halves(*halves: Value) -> list[Value]:
        return [word.convert_to(U32) for half in halves for word in (half, half >> 32)]

    table, target = build_round_table(), get_current_trace().target
    low_increment, high_increment = ARS_KEY_INCREMENTS
    round_keys = [
        split_halves(key + i * low_increment, constant(i * high_increment, U64))
        for i in range(ARS_ROUND_COUNT + 1)
    ]
    columns = _apply_rounds(
        split_halves(low, high),
        round_keys,
        lambda word, row: target.look_up_byte(table, word, row),
        lambda word, distance: call_intrinsic("fshl", word, word, distance),
    )
    return tuple(columns)


def _join_inputs(inputs: Sequence[Value]) -> list[Value]:
    """Return the counter's low and high halves and the key, as U64."""
    pairs = zip(inputs[::2], inputs[1::2], strict=True)
    return [low & LOW_32_MASK | high << 32 for low, high in pairs]


def _encrypt_with_table(halves: Sequence[Value], lane_count: int) -> list[tuple[Value, ...]]:
    """Return each lane's block. One block is about 400 instructions, so most calls share them."""
    if lane_count == 1 and not get_current_trace().is_outlining:
        return [_encrypt_ars_block(*halves)]
    return [
        call_outlined_function(_encrypt_ars_block, *(extract_lane(x, i) for x in halves))
        for i in range(lane_count)
    ]


def _encrypt_with_instructions(counters: Value, key: Value, steps: range = _ALL_STEPS) -> Value:
    """Return the U32 words of `counters`, which has two U64 lanes for each block.

    `key` is a scalar, or has one lane for each block.
    """
    first_key = _pair_halves(key, constant(0, U64), key.lane_count)
    increments = ARS_KEY_INCREMENTS * key.lane_count
    round_keys = [
        first_key + make_constant_vector((i * x % 2**64 for x in increments), U64)
        for i in range(ARS_ROUND_COUNT + 1)
    ]
    states = get_current_trace().target.encrypt_aes_blocks(counters, round_keys, steps)
    return bitcast_vector(states, U32)


def _pair_halves(low: Value, high: Value, block_count: int) -> Value:
    return interleave_lanes([half.broadcast_lanes(block_count) for half in (low, high)])


def compute_consecutive_words(inputs: Sequence[Value], has_unit_stride: bool) -> Value:
    """Return the words of all lanes' blocks as one vector, in block order."""
    block_count, (low, high, key) = inputs[0].lane_count, _join_inputs(inputs)
    if not get_current_trace().target.aes_bits:
        blocks = _encrypt_with_table((low, high, key), block_count)
        return concatenate_lanes([word for block in blocks for word in block])
    if not has_unit_stride or high.lane_count > 1:
        return _encrypt_with_instructions(_pair_halves(low, high, block_count), key)
    first_inputs = [extract_lane(x, 0) for x in inputs]
    return _encrypt_with_instructions(_make_consecutive_counters(first_inputs, block_count), key)


def _make_consecutive_counters(first_inputs: Sequence[Value], block_count: int) -> Value:
    # One addition makes each register of counters, where pairing their halves would take shuffles.
    first_low, high, _ = _join_inputs(first_inputs)
    first_counter = shuffle_lanes([0, 1] * block_count, _pair_halves(first_low, high, 1))
    distances = make_constant_vector((x for i in range(block_count) for x in (i, 0)), U64)
    return first_counter + distances


def prepare_range_run(
    inputs: Sequence[Value], block_count: Value, step_block_count: int
) -> WordRun | None:
    """Implement `BlockEngine.prepare_range_run`."""
    if not get_current_trace().target.aes_bits:
        return None
    key, split = _join_inputs(inputs)[2], CACHED_ROUND_COUNT + 1

    def start_blocks(first_inputs: Sequence[Value], count: int) -> Value:
        counters = _make_consecutive_counters(first_inputs, count)
        return _encrypt_with_instructions(counters, key, _ALL_STEPS[:split])

    finish_blocks = partial(_encrypt_with_instructions, key=key, steps=_ALL_STEPS[split:])
    cache = CounterCache(start_blocks, finish_blocks, step_block_count)
    return cache.prepare_run(inputs, block_count)


def compute_blocks(inputs: Sequence[Value]) -> list[Value]:
    """Return the four words of each lane's block, as U32 values."""
    lane_count, halves = max(x.lane_count for x in inputs), _join_inputs(inputs)
    if not get_current_trace().target.aes_bits:
        blocks = _encrypt_with_table(halves, lane_count)
        return [concatenate_lanes(words) for words in zip(*blocks, strict=True)]
    if lane_count < 4:
        low, high, key = halves
        words = _encrypt_with_instructions(_pair_halves(low, high, lane_count), key)
        return [_select_lanes(words, range(i, words.lane_count, 4)) for i in range(4)]
    # Vector `i` gets the blocks of lanes `i`, `i + 4` and so on. A 4 x 4 transpose within each
    # 128-bit segment then puts the words in lane order.
    vectors = []
    for i in range(4):
        low, high, key = (_select_lanes(x, range(i, lane_count, 4)) for x in halves)
        vectors.append(_encrypt_with_instructions(_pair_halves(low, high, lane_count // 4), key))
    for _ in range(2):
        evens, odds = zip(*map(deinterleave_lanes, vectors[::2], vectors[1::2]), strict=True)
        vectors = [*evens, *odds]
    return vectors


def _select_lanes(value: Value, lane_indices: range) -> Value:
    if 1 in (value.lane_count, len(lane_indices)):
        return extract_lane(value, lane_indices[0])
    return shuffle_lanes(lane_indices, value)


def compute_wide_block(inputs: Sequence[Value]) -> list[Value]:
    return [word.convert_to(U64) for word in compute_blocks(inputs)]


ARS = BlockEngine(
    "ars",
    "ARS4x32-7",
    compute_wide_block,
    compute_blocks,
    compute_consecutive_words,
    partial(prepare_default_word_run, compute_consecutive_words),
    uses_aes=True,
    prepare_range_run=prepare_range_run,
)
