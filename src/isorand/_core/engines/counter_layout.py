"""The assignment of an engine's counters to purposes. Changing it would change every sample.

(c0, c1) is a 64-bit index, c2 is a domain separator, and c3 and the key identify the stream.
"""

from typing import Generic, NamedTuple, Protocol

from isorand._core.dsl import U16, U32, U64, Value, constant, where
from isorand._core.dsl.outlining import outline_function
from isorand._core.dsl.vectors import bitcast_vector, concatenate_lanes, rotate_lanes, shuffle_lanes
from isorand._core.engines.block_engine import BlockEngine, WordRun, get_current_engine
from isorand._core.engines.philox import LOW_32_MASK, Word

# The domain is the top four bits of c2.
_DOMAIN_SHIFT = 28
PRIMARY_DOMAIN, HALF_WORD_DOMAIN, RETRY_DOMAIN, FOLD_IN_DOMAIN, SPAWN_DOMAIN, STRING_DOMAIN = (
    domain << _DOMAIN_SHIFT for domain in range(6)
)
# For user-defined samplers (`draw_layout.py`). The second spans the domains 8 to 15.
STEP_STREAM_DOMAIN, STEP_WORD_DOMAIN = 6 << _DOMAIN_SHIFT, 8 << _DOMAIN_SHIFT
# In RETRY_DOMAIN, the remaining bits of c2 are the call site (high) and the attempt index (low).
ATTEMPT_BITS = 20
MAX_CALL_SITES = 1 << (_DOMAIN_SHIFT - ATTEMPT_BITS)
MAX_POSITION_COUNT = 2**64 - 1


class PhiloxStream(NamedTuple, Generic[Word]):
    """The 64-bit key and the counter word c3 that identify a stream of any engine."""

    key: Word
    c3: Word


def _make_engine_inputs(stream: PhiloxStream[Word], c0: Word, c1: Word, c2: Word) -> list[Word]:
    return [c0, c1, c2, stream.c3, stream.key, stream.key >> 32]


def derive_child_stream(
    stream: PhiloxStream[Word], index: Word, domain: Word, engine: BlockEngine
) -> PhiloxStream[Word]:
    """Derive the stream of child `index` in the fold-in, spawn or string `domain`."""
    inputs = _make_engine_inputs(stream, index, index >> 32, domain)
    k0, k1, c3, _ = engine.compute_wide_block(inputs)
    return PhiloxStream((k0 & LOW_32_MASK) | ((k1 & LOW_32_MASK) << 32), c3 & LOW_32_MASK)


class WordSource(Protocol):
    """The random words of each lane's position."""

    def get_primary_word(self, word_index: int) -> Value:
        """Return primary word `word_index` of each position, as U32."""

    def get_half_word(self) -> Value:
        """Return the single U16 word of each position."""

    def get_retry_block(self, call_site: int, attempt: Value) -> tuple[Value, ...]:
        """Return the four words of each position's own block for `call_site` and `attempt`."""


class GroupWordSource(NamedTuple):
    """Words for aligned groups of consecutive positions. Each group shares its blocks."""

    stream: PhiloxStream[Value]
    c0: Value  # one lane per group
    c1: Value
    has_unit_stride: bool = False  # whether each lane's block follows the previous lane's

    def compute_words(self, c2: Value) -> Value:
        """Return each position's word of its group's block for the scalar U32 `c2`."""
        return get_current_engine().compute_consecutive_words(
            _make_engine_inputs(self.stream, self.c0, self.c1, c2.convert_to(U64)),
            self.has_unit_stride,
        )

    def prepare_run(self, block_count: Value, step_block_count: int) -> WordRun:
        """Emit the set-up for the primary words or half words of blocks from the scalar `c0` on.

        The engine may ignore `step_block_count`.
        """
        engine = get_current_engine()
        inputs = _make_engine_inputs(self.stream, self.c0, self.c1, constant(PRIMARY_DOMAIN, U64))
        prepare_range_run = engine.prepare_range_run
        run = (
            prepare_range_run(inputs, block_count, step_block_count) if prepare_range_run else None
        )
        return run or engine.prepare_word_run(self.stream.key)

    def compute_run_step(self, run: WordRun, c2: Value, block: Value) -> list[Value]:
        """Return the words of a step of `run`, from `block` blocks after the scalar `c0` on."""
        inputs = _make_engine_inputs(self.stream, self.c0, self.c1, c2.convert_to(U64))
        return run.compute_step(inputs, block)

    def get_primary_word(self, word_index: int) -> Value:
        return self.compute_words(constant(PRIMARY_DOMAIN | word_index, U32))

    def get_half_word(self) -> Value:
        return bitcast_vector(self.compute_words(constant(HALF_WORD_DOMAIN, U32)), U16)

    def get_retry_block(self, call_site: int, attempt: Value) -> tuple[Value, ...]:
        raise TypeError("retry blocks require a PositionWordSource; got a GroupWordSource")


class UnalignedWordSource(NamedTuple):
    """Words for one group's length of consecutive positions, which may straddle two groups."""

    first: GroupWordSource
    second: GroupWordSource
    position: Value  # the position of lane 0

    def _extract_window(self, first: Value, second: Value) -> Value:
        lane_count, concatenated = first.lane_count, concatenate_lanes([first, second])
        return shuffle_lanes(
            range(lane_count), rotate_lanes(concatenated, self.position.convert_to(U32), lane_count)
        )

    def get_primary_word(self, word_index: int) -> Value:
        return self._extract_window(
            self.first.get_primary_word(word_index), self.second.get_primary_word(word_index)
        )

    def get_half_word(self) -> Value:
        return self._extract_window(self.first.get_half_word(), self.second.get_half_word())

    def get_retry_block(self, call_site: int, attempt: Value) -> tuple[Value, ...]:
        return self.first.get_retry_block(call_site, attempt)


@outline_function
def compute_block_words(key: Value, c3: Value, index: Value, c2: Value) -> tuple[Value, ...]:
    return tuple(
        get_current_engine().compute_blocks(
            _make_engine_inputs(PhiloxStream(key, c3), index, index >> 32, c2.convert_to(U64))
        )
    )


class PositionWordSource(NamedTuple):
    """Words for arbitrary positions, at the cost of one block per word."""

    stream: PhiloxStream[Value]
    position: Value

    def _compute_word(self, index: Value, c2: Value) -> Value:
        """Return word `index % 4` of the block with index `index // 4`."""
        x0, x1, x2, x3 = compute_block_words(*self.stream, index >> 2, c2)
        is_odd, is_upper_pair = (index.convert_to(U32) & 1) != 0, (index.convert_to(U32) & 2) != 0
        return where(is_upper_pair, where(is_odd, x3, x2), where(is_odd, x1, x0))

    def compute_words(self, c2: Value) -> Value:
        """Return the same words as `GroupWordSource.compute_words`."""
        return self._compute_word(self.position, c2)

    def get_primary_word(self, word_index: int) -> Value:
        return self.compute_words(constant(PRIMARY_DOMAIN | word_index, U32))

    def get_half_word(self) -> Value:
        word = self._compute_word(self.position >> 1, constant(HALF_WORD_DOMAIN, U32))
        return (word >> (self.position.convert_to(U32) << 4)).convert_to(U16)

    def get_retry_block(self, call_site: int, attempt: Value) -> tuple[Value, ...]:
        if call_site >= MAX_CALL_SITES:
            raise OverflowError(
                f"a sampler may read retry blocks at no more than {MAX_CALL_SITES} call sites"
            )
        return compute_block_words(
            *self.stream, self.position, attempt | RETRY_DOMAIN | call_site << ATTEMPT_BITS
        )
