"""ARS for long runs of consecutive blocks on x86-64, in five rounds instead of seven.

The counters of a *segment*, 256 aligned blocks, differ only in their first byte. AES's first round
spreads that byte over one column, and its second round substitutes each byte separately before it
mixes them linearly. So the state after two rounds is the XOR of a row of a table, which that byte
indexes, and one block for the whole segment. This is counter-mode caching: Bernstein and Schwabe,
"New AES software speed records", 2008.

The table depends on the key and on the other bytes of that column: byte 1 of c1, byte 2 of c2 and
byte 3 of c3.
"""

from collections.abc import Callable, Sequence

from isorand._core.dsl import (
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    get_current_trace,
    where,
)
from isorand._core.dsl.control import select_scalar_branch
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.vectors import bitcast_vector, shuffle_lanes
from isorand._core.engines.block_engine import MAX_RUN_WORD_COUNT, WordRun

SEGMENT_LENGTH = 256  # in blocks
MIN_BLOCK_COUNT = 4 * SEGMENT_LENGTH  # for fewer, the table costs more than it saves
CACHED_ROUND_COUNT = 2
_WORDS_PER_BLOCK = 4
_INVALID_WORD = 2**63  # as a U64, it is far from every c0 and c1


class CounterCache:
    """The table, and the current segment of each word index.

    `start_blocks(inputs, block_count)` returns the U32 states of consecutive blocks after
    `CACHED_ROUND_COUNT` rounds, and `finish_blocks(states)` applies the other rounds.
    """

    def __init__(
        self,
        start_blocks: Callable[[Sequence[Value], int], Value],
        finish_blocks: Callable[[Value], Value],
        step_block_count: int,
    ) -> None:
        self._start_blocks, self._finish_blocks = start_blocks, finish_blocks
        self._step_block_count = step_block_count
        self._term_length = get_current_trace().target.vector_bits // U32.bits
        self._memory = Buffer.allocate_on_stack(
            U32, SEGMENT_LENGTH * _WORDS_PER_BLOCK + self._term_length
        )
        self._table_start = Variable(U64)  # in `_memory`; it aligns the rows that steps load
        self._segment_starts = Buffer.allocate_on_stack(U64, MAX_RUN_WORD_COUNT)
        self._segment_terms = Buffer.allocate_on_stack(U32, MAX_RUN_WORD_COUNT * self._term_length)
        trace = get_current_trace()
        self._table_c1 = Variable(U64)  # it persists between the ranges of a kernel
        with trace.use_insertion_point(trace.prologue):
            self._table_c1.set_value(_INVALID_WORD)
            self._table_start.set_value(0)

    def prepare_run(self, inputs: Sequence[Value], block_count: Value) -> WordRun:
        """Implement `BlockEngine.prepare_range_run`."""
        c1, step_length = inputs[1], self._step_block_count
        with emit_if((self._table_c1.get_value() != c1) & (block_count >= MIN_BLOCK_COUNT)):
            self._table_start.set_value(-inputs[0] * _WORDS_PER_BLOCK & self._term_length - 1)
            with emit_range_loop(constant(0, U64), SEGMENT_LENGTH, step_length) as row:
                states = self._start_blocks([row, *inputs[1:]], step_length)
                self._locate_row(row).store_value(0, states, aligned=False)
            self._table_c1.set_value(c1)
        for slot in range(MAX_RUN_WORD_COUNT):
            self._segment_starts.store_value(slot, constant(_INVALID_WORD, U64))
        return WordRun(step_length, self._compute_step)

    def _locate_row(self, row: Value) -> Buffer:
        return self._memory.advance_start(self._table_start.get_value() + row * _WORDS_PER_BLOCK)

    def _compute_step(self, inputs: Sequence[Value], block: Value) -> list[Value]:
        step_length, slot = self._step_block_count, inputs[2] & MAX_RUN_WORD_COUNT - 1
        c0 = (inputs[0].convert_to(U32) + block).convert_to(U64)
        first_row = c0 - self._segment_starts.load_value(slot)

        term_length, terms = (
            self._term_length,
            self._segment_terms.advance_start(slot * self._term_length),
        )
        lane_count = step_length * _WORDS_PER_BLOCK

        def load_states() -> Value:
            term = terms.load_value(0, term_length)
            rows = self._locate_row(first_row).load_value(0, lane_count, aligned=False)
            return rows ^ shuffle_lanes((i % term_length for i in range(lane_count)), term)

        def enter_segment() -> Value:
            """Compute the states, and the term of the segment in which the step ends."""
            states = self._start_blocks([c0, *inputs[1:]], step_length)
            last_c0 = c0 + (step_length - 1)
            last_row = self._locate_row(last_c0 % SEGMENT_LENGTH).load_value(0, _WORDS_PER_BLOCK)
            last_state = shuffle_lanes(range(lane_count - _WORDS_PER_BLOCK, lane_count), states)
            repeated_lanes = (i % _WORDS_PER_BLOCK for i in range(term_length))
            terms.store_value(0, shuffle_lanes(repeated_lanes, last_state ^ last_row))
            has_table = self._table_c1.get_value() == inputs[1]
            start = where(has_table, last_c0 & -SEGMENT_LENGTH, _INVALID_WORD)
            self._segment_starts.store_value(slot, start)
            return states

        is_in_segment = first_row <= SEGMENT_LENGTH - step_length
        states = select_scalar_branch(is_in_segment, load_states, enter_segment)
        return [self._finish_blocks(bitcast_vector(states, U64))]
