"""Loop fission for the fast path on a CPU: a batch of steps runs as up to three loops.

One loop would chain the engine's rounds, a store and a reload of each table index, the lookup and
the arithmetic. That chain is longer than a core's out-of-order window, so steps would not overlap.

1. The engine stores each primary word for the whole batch, at the width that suits it.
2. The steps store the values that they pass to `Trace.locate_precomputed`, such as table indices.
3. The steps load both, and compute their samples.

The sampler is unchanged. It is traced for each loop, and LLVM removes what that loop does not use.
Code in the sampler's own loops, or in a branch on a vector mask, stays in the last loop.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from isorand._core.dsl import (
    U16,
    U32,
    Value,
    Variable,
    constant,
    emit_loop,
    emit_range_loop,
    get_current_trace,
    minimum,
)
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.values import count_trailing_zeros
from isorand._core.dsl.vectors import bitcast_vector, concatenate_lanes
from isorand._core.engines.block_engine import MAX_RUN_WORD_COUNT, WordRun
from isorand._core.engines.counter_layout import (
    HALF_WORD_DOMAIN,
    PRIMARY_DOMAIN,
    GroupWordSource,
    WordSource,
)
from isorand._core.kernels.array_access import ArrayArgument
from isorand._core.kernels.indexers import WorkItemIndexer
from isorand._core.kernels.target import TilingConfig

_WORDS_PER_BLOCK = 4


def _copy_to_stack(value: Value) -> Buffer:
    buffer = Buffer.allocate_on_stack(value.type, value.lane_count)
    buffer.store_value(0, value)
    return buffer


class StepBatch:
    """The steps of consecutive positions from item `start`, up to `tiling.batch_size` items.

    Call `record_inputs`, `store_words`, `store_precomputed_values` and `iterate_steps` in order.
    `words` must hold `MAX_RUN_WORD_COUNT` U32 values for each item.
    """

    def __init__(
        self, tiling: TilingConfig, group_size: int, start: Value, stop: Value, words: Buffer
    ) -> None:
        # This lets LLVM remove a loop whose result is unused. llvmlite does not know the attribute.
        set.add(get_current_trace().function.attributes, "mustprogress")
        self.start, self._tiling, self._group_size = start, tiling, group_size
        self._length = minimum(stop - start, tiling.batch_size)
        self._words = words
        self._word_mask = Variable.from_value(constant(0, U32))  # bit i is primary word i
        self._value_buffers: list[Buffer] = []
        self._step_offset: Value | None = None  # from `start`; None in `record_inputs`
        self._loop_depth = 0  # of the current step

    @property
    def has_precomputed_values(self) -> bool:
        return bool(self._value_buffers)

    @contextmanager
    def record_inputs(self) -> Iterator[None]:
        """Record what the step in the `with` block reads. It gets words of 0.

        Scalar parameters select branches, so which words it reads is known only at run time.
        """

        def allocate_buffer(value: Value) -> Buffer:
            self._value_buffers.append(
                Buffer.allocate_on_stack(value.type, self._tiling.batch_size)
            )
            return _copy_to_stack(value)

        with self._use_locator(allocate_buffer, is_discarded=True):
            yield

    def store_words(
        self,
        run: WordRun,
        indexer: WorkItemIndexer,
        arrays: Sequence[ArrayArgument],
        usually_has_one_word: bool,
    ) -> None:
        """Emit the first loop, once for all words.

        It prefetches `arrays`, since the memory system would otherwise be idle until the last loop.
        """
        source, first_step = indexer.locate_step(self.start, self._group_size)
        batch_size, step_length = self._tiling.batch_size, run.step_block_count * self._group_size
        assert batch_size % step_length == 0, "the last step would overrun the buffer"
        domain = PRIMARY_DOMAIN if self._group_size == _WORDS_PER_BLOCK else HALF_WORD_DOMAIN

        @contextmanager
        def iterate_offsets() -> Iterator[Value]:
            with emit_range_loop(constant(0, U32), self._length, step_length) as offset:
                element_index = first_step.first + offset.convert_to(first_step.first.type)
                for array in arrays:
                    array.prefetch_elements(element_index, step_length)
                yield offset

        def store_step(offset: Value, word_index: Value) -> None:
            words = self._words.advance_start(word_index * batch_size + self._count_words(offset))
            vectors = source.compute_run_step(run, word_index | domain, offset // self._group_size)
            for index, vector in enumerate(vectors):
                words.store_value(index * vector.lane_count, vector)

        # LLVM hoists what the inner loop shares: the scalar products of one word index, or Philox's
        # first two vector products of one offset.
        if usually_has_one_word:
            with self._iterate_word_indices() as word_index, iterate_offsets() as offset:
                store_step(offset, word_index)
        else:
            with iterate_offsets() as offset, self._iterate_word_indices() as word_index:
                store_step(offset, word_index)

    @contextmanager
    def _iterate_word_indices(self) -> Iterator[Value]:
        remaining_words = Variable.from_value(self._word_mask.get_value())
        with emit_loop() as exit_loop_unless:
            word_mask = remaining_words.get_value()
            exit_loop_unless(word_mask != 0)
            remaining_words.set_value(word_mask & (word_mask - 1))
            yield count_trailing_zeros(word_mask)

    def store_precomputed_values(self, compute_step: Callable[[Value], object]) -> None:
        """Emit the second loop, if needed. `compute_step(item)` must have no side effects."""
        if self.has_precomputed_values:
            with self.iterate_steps(stores_values=True) as item:
                compute_step(item)

    @contextmanager
    def iterate_steps(self, stores_values: bool = False) -> Iterator[Value]:
        """Emit a loop over the steps, and yield the first item of each."""
        buffers = iter(self._value_buffers)
        with emit_range_loop(constant(0, U32), self._length, self._tiling.stride) as step_offset:

            def locate_value(value: Value) -> Buffer:
                buffer = next(buffers).advance_start(step_offset)
                if stores_values:
                    buffer.store_value(0, value)
                return buffer

            self._step_offset = step_offset
            with self._use_locator(locate_value, is_discarded=stores_values):
                yield self.start + step_offset

    def get_word_source(self, source: GroupWordSource) -> WordSource:
        """Return the words of `source`, which is that of the current step."""
        return _BatchWordSource(source, self._load_word)

    def _count_words(self, item_count: Any) -> Any:
        """Return how many words of one index `item_count` items take: one each, or a half."""
        return item_count // (self._group_size // _WORDS_PER_BLOCK)

    def _is_uniform(self) -> bool:
        """Return whether the code being traced runs either once in every step, or in none."""
        trace = get_current_trace()
        mask = trace.active_mask
        return trace.loop_depth == self._loop_depth and (mask is None or mask.lane_count == 1)

    def _load_word(self, word_index: int) -> Value | None:
        if word_index >= MAX_RUN_WORD_COUNT or not self._is_uniform():
            return None
        lane_count = self._count_words(self._tiling.lane_count)
        if self._step_offset is None:
            self._word_mask.set_value(self._word_mask.get_value() | 1 << word_index)
            return constant(0, U32).broadcast_lanes(lane_count)
        words = self._words.advance_start(self._count_words(self._step_offset))
        return words.load_value(word_index * self._tiling.batch_size, lane_count)

    @contextmanager
    def _use_locator(
        self, locate_value: Callable[[Value], Buffer], is_discarded: bool
    ) -> Iterator[None]:
        def locate_if_unmasked(value: Value) -> Buffer | None:
            if value.lane_count == self._tiling.lane_count and self._is_uniform():
                return locate_value(value)
            # Without a buffer, the caller may emit volatile loads, which LLVM could not remove.
            return _copy_to_stack(value) if is_discarded else None

        trace = get_current_trace()
        self._loop_depth = trace.loop_depth
        outer_locator, trace.locate_precomputed = trace.locate_precomputed, locate_if_unmasked
        yield
        trace.locate_precomputed = outer_locator


def get_run_word_source(
    run: WordRun, first: GroupWordSource, source: GroupWordSource
) -> WordSource:
    """Return the words of `source`, as one step of `run` from the scalar block of `first`."""

    def compute_word(word_index: int) -> Value | None:
        c2, zero = constant(PRIMARY_DOMAIN | word_index, U32), constant(0, U32)
        return concatenate_lanes(first.compute_run_step(run, c2, zero))

    return _BatchWordSource(source, compute_word)


class _BatchWordSource(NamedTuple):
    source: GroupWordSource
    load_word: Callable[[int], Value | None]

    def get_primary_word(self, word_index: int) -> Value:
        word = self.load_word(word_index)
        return self.source.get_primary_word(word_index) if word is None else word

    def get_half_word(self) -> Value:
        words = self.load_word(0)
        return self.source.get_half_word() if words is None else bitcast_vector(words, U16)

    def get_retry_block(self, call_site: int, attempt: Value) -> tuple[Value, ...]:
        return self.source.get_retry_block(call_site, attempt)
