"""One MTGP32 parameter set inside a kernel: seeding, the recursion and the tempering."""

from collections.abc import Callable

from isorand._core.dsl import U32, Value, Variable, constant, emit_if, emit_range_loop, where
from isorand._core.dsl.memory import Buffer, load_value
from isorand._core.engines.mtgp32 import (
    PARAMETER_SET_COUNT,
    PARAMETER_SET_WORD_COUNT,
    STATE_WORD_COUNT,
)
from isorand._core.kernels.target import KernelTarget, ThreadBlock


class Mtgp32Recursion:
    """Every thread of the block constructs it, and may use it after the next barrier."""

    def __init__(
        self, target: KernelTarget, block: ThreadBlock, parameter_sets: Value, subsequence: Value
    ) -> None:
        self._target, self._block = target, block
        self._reuse_index = (subsequence // PARAMETER_SET_COUNT).convert_to(U32)
        set_index = subsequence % PARAMETER_SET_COUNT
        self._set_address = parameter_sets + set_index * (4 * PARAMETER_SET_WORD_COUNT)
        self._pos, self._sh1, self._sh2 = (
            load_value(self._set_address + 4 * i, U32, align=4) for i in (32, 33, 34)
        )
        self._recursion_table, self._tempering_table = (
            block.allocate_buffer(x, U32, 16) for x in ("twist", "temper")
        )
        with block.distribute_range(constant(0, U32), constant(16, U32), 1) as (i, _):
            for table, start in ((self._recursion_table, 0), (self._tempering_table, 16)):
                address = self._set_address + 4 * (i + start).convert_to(parameter_sets.type)
                table.store_value(i, load_value(address, U32, align=4))

    def seed_state(self, words: Buffer, seed: Value) -> None:
        """Emit the authors' 32-bit initializer. Each reuse of a set gets a different state."""
        entry_4, entry_8 = (load_value(self._set_address + 4 * i, U32, align=4) for i in (4, 8))
        hidden_seed = (entry_4 ^ entry_8 << 16) + self._reuse_index
        mixed = hidden_seed + (hidden_seed >> 16)
        fill_word = ((mixed + (mixed >> 8)) & 0xFF) * 0x01010101
        with emit_if(self._block.is_first_thread()):
            previous_word = Variable.from_value(seed)
            words.store_value(0, seed)
            with emit_range_loop(constant(1, U32), STATE_WORD_COUNT) as i:
                scrambled = (
                    previous_word.get_value() ^ previous_word.get_value() >> 30
                ) * 1812433253 + i
                previous_word.set_value(where(i == 1, hidden_seed, fill_word) ^ scrambled)
                words.store_value(i, previous_word.get_value())

    def compute_next_word(self, load_word: Callable[[Value | int], Value]) -> Value:
        """Return word n + 351, given a function from k to word n + k."""
        x = load_word(0) & 0xFFF80000 ^ load_word(1)
        y = x ^ x << self._sh1 ^ load_word(self._pos) >> self._sh2
        return y ^ self._target.lookup_nibble(self._recursion_table, y)

    def temper_word(self, load_word: Callable[[Value | int], Value]) -> Value:
        t = load_word(self._pos - 1)
        t = t ^ t >> 16
        return load_word(STATE_WORD_COUNT) ^ self._target.lookup_nibble(
            self._tempering_table, t ^ t >> 8
        )
