"""The counters of the draws of a user-defined sampler. Changing them would change its samples.

A *scope* is the sampler's function or the body of a loop. Its draws and loops are *steps*, which
are numbered in the order of execution. Each step has its own primary words in the scope's stream,
and its own child stream: a draw's supplies its retry blocks, and a loop's is the stream of its
scope. Step 0 of the function, if it is a draw, uses the counters of a built-in draw instead.
"""

from typing import NamedTuple

from isorand._core.dsl import U16, U32, U64, Value, constant, where
from isorand._core.dsl.vectors import bitcast_vector, select_lane, shuffle_lanes
from isorand._core.engines.counter_layout import (
    HALF_WORD_DOMAIN,
    STEP_STREAM_DOMAIN,
    STEP_WORD_DOMAIN,
    GroupWordSource,
    PhiloxStream,
    PositionWordSource,
    compute_block_words,
)
from isorand._core.engines.philox import LOW_32_MASK

GROUP_SIZE = 4
# In STEP_WORD_DOMAIN, the low 31 bits of c2 are the step index (high) and the word index (low).
_WORD_INDEX_BITS = 5
_HALF_WORD_INDEX = (1 << _WORD_INDEX_BITS) - 1
MAX_STEP_COUNT = 1 << 31 - _WORD_INDEX_BITS  # of one scope, over all iterations

ScopeWords = GroupWordSource | PositionWordSource


def derive_step_stream(stream: PhiloxStream[Value], step_index: Value) -> PhiloxStream[Value]:
    """Return the child stream of the step with the U32 `step_index`."""
    index, domain = step_index.convert_to(U64), constant(STEP_STREAM_DOMAIN, U32)
    k0, k1, c3, _ = (x.convert_to(U64) for x in compute_block_words(*stream, index, domain))
    return PhiloxStream(k0 | k1 << 32, c3)


def _join_block_index(c0: Value, c1: Value) -> Value:
    return c0 & LOW_32_MASK | c1 << 32


def _expand_groups(value: Value) -> Value:
    """Repeat each group's lane for all positions of the group."""
    if value.lane_count == 1:
        return value
    return shuffle_lanes([i // GROUP_SIZE for i in range(GROUP_SIZE * value.lane_count)], value)


def select_position(words: GroupWordSource, lane: Value) -> PositionWordSource:
    """Return a scalar source of the words of the U32 `lane`, which also has retry blocks."""
    key, c3, c0, c1 = (
        select_lane(x, lane // GROUP_SIZE) for x in (*words.stream, words.c0, words.c1)
    )
    position = _join_block_index(c0, c1) * GROUP_SIZE + (lane % GROUP_SIZE).convert_to(U64)
    return PositionWordSource(PhiloxStream(key, c3), position)


class StepWordSource(NamedTuple):
    """The words of one draw. A `step_index` of None selects those of a built-in draw."""

    words: ScopeWords
    step_index: Value | None
    retry_stream: PhiloxStream[Value] | None = None

    @classmethod
    def with_retry_blocks(
        cls, words: PositionWordSource, step_index: Value | None
    ) -> "StepWordSource":
        """Derive the child stream here, so that all call sites of retry blocks share it."""
        if step_index is None:
            return cls(words, None, words.stream)
        return cls(words, step_index, derive_step_stream(words.stream, step_index))

    def _get_word(self, word_index: int) -> Value:
        if self.step_index is None:
            return self.words.get_primary_word(word_index)
        step_bits = self.step_index << _WORD_INDEX_BITS
        return self.words.compute_words(step_bits | STEP_WORD_DOMAIN | word_index)

    def get_primary_word(self, word_index: int) -> Value:
        if word_index >= _HALF_WORD_INDEX:
            raise OverflowError(f"a draw may read no more than {_HALF_WORD_INDEX} primary words")
        return self._get_word(word_index)

    def get_half_word(self) -> Value:
        words = self.words
        if self.step_index is not None:
            return self._get_word(_HALF_WORD_INDEX).convert_to(U16)
        if isinstance(words, PositionWordSource):
            return words.get_half_word()
        # Two groups share a block of half words. Each computes it, and selects its own half.
        index = _join_block_index(words.c0, words.c1)
        shared = GroupWordSource(words.stream, index >> 1, words.c1 >> 1)
        halves = bitcast_vector(shared.compute_words(constant(HALF_WORD_DOMAIN, U32)), U16)
        lower, upper = (
            shuffle_lanes([i for i in range(halves.lane_count) if i // GROUP_SIZE % 2 == x], halves)
            for x in range(2)
        )
        return where(_expand_groups(index.convert_to(U32)) & 1 == 0, lower, upper)

    def get_retry_block(self, call_site: int, attempt: Value) -> tuple[Value, ...]:
        assert self.retry_stream is not None
        return self.words._replace(stream=self.retry_stream).get_retry_block(call_site, attempt)
