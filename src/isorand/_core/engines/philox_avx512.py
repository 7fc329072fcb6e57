"""Philox on AVX-512, for long runs of blocks with one key.

Intel's cores have two ports for 512-bit operations, and each product takes three: a multiplication,
a shuffle of its high word and an XOR. `vmovshdup` from memory uses only a load port, so every other
product is stored and loaded instead of shuffled. Six states hide that latency.
"""

from collections.abc import Sequence

from isorand._core.dsl import BOOL, F32, U32, U64, Value
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.trace import emit_inline_assembly
from isorand._core.dsl.vectors import (
    bitcast_vector,
    make_constant_vector,
    shuffle_lanes,
    shuffle_within_128_bits,
)
from isorand._core.engines.block_engine import WordRun
from isorand._core.engines.philox import (
    LOW_32_MASK,
    PHILOX_KEY_A,
    PHILOX_KEY_B,
    PHILOX_ROUND_A,
    PHILOX_ROUND_B,
    PHILOX_ROUND_COUNT,
)

_LANE_COUNT, _STATE_COUNT = 8, 6  # a word takes the low half of a 64-bit lane
_SCALAR_ROUND_COUNT = 2  # the rounds with scalar products, which LLVM hoists out of the loop


def prepare_word_run(key: Value) -> WordRun:
    """Implement `BlockEngine.prepare_word_run`."""
    round_keys = [
        (key + i * PHILOX_KEY_A, (key >> 32) + i * PHILOX_KEY_B) for i in range(PHILOX_ROUND_COUNT)
    ]
    stored_keys = Buffer.allocate_on_stack(U64, 2 * PHILOX_ROUND_COUNT)
    for index, word in enumerate(word for pair in round_keys for word in pair):
        stored_keys.store_value(index, word)
    starts = range(0, _STATE_COUNT * _LANE_COUNT, _LANE_COUNT)

    def compute_step(inputs: Sequence[Value], block: Value) -> list[Value]:
        # The products of consecutive counters need only an addition.
        first_product = (inputs[0].convert_to(U32) + block).convert_to(U64) * PHILOX_ROUND_A
        distances = [[(start + i) * PHILOX_ROUND_A for i in range(_LANE_COUNT)] for start in starts]
        products = [
            (
                first_product + make_constant_vector(x, U64),
                _multiply_word(inputs[2], PHILOX_ROUND_B),
            )
            for x in distances
        ]
        states = [inputs[:4]] * _STATE_COUNT
        for round_index, (k0, k1) in enumerate(round_keys[:-1]):
            if round_index >= _SCALAR_ROUND_COUNT:  # volatile, so that no key occupies a register
                k0, k1 = (
                    stored_keys.load_value(2 * round_index + i, volatile=True) for i in (0, 1)
                )
            stores_both = round_index == PHILOX_ROUND_COUNT - 2  # for the last round
            slots = [
                (_store_product(a), _store_product(b) if stores_both else None) for a, b in products
            ]
            states = [_mix_words(*x, k0, k1) for x in zip(states, products, slots, strict=True)]
            products = [
                (_multiply_word(c0, PHILOX_ROUND_A), _multiply_word(c2, PHILOX_ROUND_B))
                for c0, _, c2, _ in states
            ]
        pairs = zip(products, slots, strict=True)
        return [register for x in pairs for register in _finish_blocks(*x, round_keys[-1])]

    return WordRun(starts.stop, compute_step)


def _multiply_word(word: Value, multiplier: int) -> Value:
    return (word & LOW_32_MASK) * multiplier


def _store_product(product: Value) -> Buffer:
    slot = Buffer.allocate_on_stack(U64, product.lane_count)
    slot.store_value(0, product)
    return slot


def _extract_high_word(product: Value, slot: Buffer | None) -> Value:
    """Return the high word of `product`, which is loaded from `slot` unless that is None."""
    if product.lane_count == 1:
        return product >> 32
    if slot is None:
        halves = bitcast_vector(product, U32)
        return bitcast_vector(shuffle_within_128_bits((1, 0, 3, 2), halves, halves), U64)
    return bitcast_vector(_load_word_twice(slot, 1), U64)


def _load_word_twice(slot: Buffer, word_index: int) -> Value:
    """Load products as U32 lanes, with the low (0) or high (1) word of each in both its halves."""
    halves = bitcast_vector(slot.load_value(0, _LANE_COUNT, volatile=True), F32)
    pattern = [word_index + i for i in (0, 0, 2, 2)]
    return bitcast_vector(shuffle_within_128_bits(pattern, halves, halves), U32)


def _mix_words(
    state: Sequence[Value],
    products: Sequence[Value],
    slots: Sequence[Buffer | None],
    k0: Value,
    k1: Value,
) -> Sequence[Value]:
    """Complete a round, from the `products` of words 0 and 2 of `state`."""
    high0, high2 = map(_extract_high_word, products, slots)
    return [high2 ^ (state[1] ^ k0), products[1], high0 ^ (state[3] ^ k1), products[0]]


def _xor_odd_lanes(words: Value, a: Value, b: Value) -> Value:
    """Return `words ^ a ^ b` in the odd lanes, and `words` in the others. LLVM takes two XORs."""
    mask = make_constant_vector([0, 1] * _LANE_COUNT, BOOL)
    text, operands = "vpternlogd $$0x96, $2, $3, $0 {$4}", [x.ir for x in (words, a, b, mask)]
    node = emit_inline_assembly(text, words.ir.type, "=v,0,v,v,^Yk", operands)
    return Value(node, U32, words.lane_count)


def _finish_blocks(
    products: Sequence[Value], previous_slots: Sequence[Buffer | None], keys: Sequence[Value]
) -> list[Value]:
    """Complete the last round, and return the words in block order.

    A masked XOR turns each product into two output words in place, so only the transposition needs
    shuffles.
    """
    lane_count = 2 * _LANE_COUNT
    results = []
    for product, slot, key in zip(products, previous_slots, keys[::-1], strict=True):
        assert slot is not None
        addends = _load_word_twice(slot, 0), key.convert_to(U32).broadcast_lanes(lane_count)
        results.append(_xor_odd_lanes(bitcast_vector(product, U32), *addends))
    indices = [i + x for i in range(0, lane_count, 2) for x in (1, 0, lane_count + 1, lane_count)]
    return [shuffle_lanes(indices[i : i + lane_count], *results[::-1]) for i in (0, lane_count)]
