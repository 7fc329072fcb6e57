"""The kernel of MTGP32. A worker slides a window along one subsequence's words, in batches.

A unit is the 256 consecutive elements that one subsequence writes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from isorand._core.dsl import (
    F64,
    I64,
    U32,
    U64,
    Value,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    maximum,
    minimum,
)
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.dsl.vectors import concatenate_lanes, make_constant_vector, split_lanes
from isorand._core.engines.mtgp32 import PARALLEL_WORD_COUNT, STATE_WORD_COUNT
from isorand._core.kernels.argument_block import ArrayAccess
from isorand._core.kernels.array_access import ArrayArgument, VectorStep
from isorand._core.kernels.tracing import KernelContext
from isorand._core.operations.curand.conversions import create_word_converter
from isorand._core.operations.curand.mtgp32_recursion import Mtgp32Recursion

_BATCH_SIZE = 16  # the units that are generated before any is converted


class Mtgp32Arguments(NamedTuple):
    """Two F64 parameters follow. A work item is a subsequence, counted from the first."""

    parameter_sets: Any
    source: Any  # the address of the states, or 0 to start from the seed
    target: Any
    first_subsequence: Any  # the one that writes the next unit
    skipped_words: Any
    element_count: Any


class _Mtgp32Kernel:
    def __init__(self, context: KernelContext, method: str, access: ArrayAccess) -> None:
        self._context, self._block = context, context.target.create_thread_block()
        self._out = ArrayArgument(context.reader, access, context.target)
        self._arguments = context.reader.read_fields(Mtgp32Arguments)
        parameters = [context.reader.read_word().bitcast_to(F64) for _ in range(2)]
        self._convert_words = create_word_converter(context, method, access.dtype, parameters)
        # Units that are converted at once, so that their latencies overlap.
        self._conversion_units = 16 // access.dtype.itemsize
        self._window = self._block.allocate_buffer(
            "window", U32, STATE_WORD_COUNT + _BATCH_SIZE * PARALLEL_WORD_COUNT
        )

    def _distribute_words(self, length: int, registers: int) -> Any:
        zero = constant(0, U32)
        return self._block.distribute_range(
            zero, zero.make_constant(length), self._context.target.get_lane_count(registers)
        )

    def _create_word_loader(self, start: Value, lane_count: int) -> Callable[[Value | int], Value]:
        return lambda k: self._window.load_value(start + k, lane_count, aligned=False)

    def _copy_state(
        self, read: Callable[[Value, int], Value], write: Callable[[Value, Value], None]
    ) -> None:
        """Copy one state. The last vector overlaps the one before it."""
        with self._distribute_words(STATE_WORD_COUNT, 1) as (first, indices):
            i = minimum(first, STATE_WORD_COUNT - indices.lane_count)
            write(i, read(i, indices.lane_count))

    def _store_words(self, i: Value, words: Value) -> None:
        self._window.store_value(i, words, aligned=False)

    def emit_subsequence(self, item: Value) -> None:
        arguments, header, block = self._arguments, self._context.header, self._block
        subsequence_count = header.work_item_count
        end_word = arguments.skipped_words + arguments.element_count
        subsequence: Value = (arguments.first_subsequence + item) % subsequence_count
        recursion = Mtgp32Recursion(
            self._context.target, block, arguments.parameter_sets, subsequence
        )

        def get_word_address(states: Value, i: Value) -> Value:
            return states + 4 * (subsequence * STATE_WORD_COUNT + i.convert_to(U64))

        emit_if_else(
            arguments.source == 0,
            lambda: recursion.seed_state(
                self._window, ((header.key ^ header.key >> 32) + subsequence + 1).convert_to(U32)
            ),
            lambda: self._copy_state(
                lambda i, n: load_value(get_word_address(arguments.source, i), U32, n, align=4),
                self._store_words,
            ),
        )
        self._context.target.synchronize_block()

        def count_own_units(total_count: Value) -> Value:
            own_count: Value = (total_count + subsequence_count - 1 - item) // subsequence_count
            return own_count

        # The next draw regenerates a unit that is written only in part.
        started_count = count_own_units((end_word + PARALLEL_WORD_COUNT - 1) // PARALLEL_WORD_COUNT)
        completed_count = count_own_units(end_word // PARALLEL_WORD_COUNT)
        stop = maximum(started_count, 1)
        with emit_range_loop(constant(0, U64), stop, _BATCH_SIZE) as batch_start:
            batch_length = minimum(started_count - batch_start, _BATCH_SIZE).convert_to(U32)
            with emit_range_loop(constant(0, U32), batch_length) as unit_index:
                with self._distribute_words(PARALLEL_WORD_COUNT, 2) as (i, indices):
                    start = unit_index * PARALLEL_WORD_COUNT + i
                    load_word = self._create_word_loader(start, indices.lane_count)
                    self._store_words(
                        start + STATE_WORD_COUNT, recursion.compute_next_word(load_word)
                    )
                self._context.target.synchronize_block()
            with emit_range_loop(
                constant(0, U32), batch_length, self._conversion_units
            ) as unit_index:
                first = (
                    (batch_start + unit_index.convert_to(U64)) * subsequence_count + item
                ) * PARALLEL_WORD_COUNT - arguments.skipped_words
                self._write_units(recursion, unit_index, first)
            self._context.target.synchronize_block()
            window_shift = (
                minimum(completed_count - batch_start, _BATCH_SIZE).convert_to(U32)
                * PARALLEL_WORD_COUNT
            )

            def load_latest_words(i: Value, n: int) -> Value:
                return self._create_word_loader(window_shift, n)(i)

            emit_if_else(
                batch_start + _BATCH_SIZE < started_count,
                lambda: self._copy_state(load_latest_words, self._store_words),
                lambda: self._copy_state(
                    load_latest_words,
                    lambda i, x: store_value(get_word_address(arguments.target, i), x, align=4),
                ),
            )
            self._context.target.synchronize_block()

    def _write_units(self, recursion: Mtgp32Recursion, unit_index: Value, first: Value) -> None:
        """Write the units from `unit_index` on. `first` is an output index, and wraps below 0."""
        element_count = self._arguments.element_count
        pitch = self._context.header.work_item_count * PARALLEL_WORD_COUNT
        last = first + (self._conversion_units - 1) * pitch + PARALLEL_WORD_COUNT - 1

        def store_units(masked: bool) -> None:
            with self._distribute_words(PARALLEL_WORD_COUNT, 1) as (i, indices):
                starts = [
                    (unit_index + k) * PARALLEL_WORD_COUNT + i
                    for k in range(self._conversion_units)
                ]
                words = [
                    recursion.temper_word(self._create_word_loader(x, indices.lane_count))
                    for x in starts
                ]
                converted = self._convert_words(concatenate_lanes(words))
                for k, elements in enumerate(split_lanes(converted, self._conversion_units)):
                    index = first + k * pitch + i.convert_to(U64)
                    lane_indices = index + make_constant_vector(range(indices.lane_count), U64)
                    step = VectorStep(index, lane_indices, phase=index)
                    if masked:
                        step = step.restrict_lanes(lane_indices < element_count)
                    self._out.store_step(step, elements)

        with emit_if(last.bitcast_to(I64) >= 0):
            emit_if_else(
                (first < element_count) & (last < element_count),
                lambda: store_units(False),
                lambda: store_units(True),
            )


def generate_elements(
    context: KernelContext, method: str, access: ArrayAccess, has_high_occupancy: bool
) -> None:
    """`has_high_occupancy` is whether each multiprocessor gets several subsequences."""
    context.target.limit_registers(40 if has_high_occupancy and "normal" not in method else 80)
    kernel = _Mtgp32Kernel(context, method, access)
    with emit_range_loop(context.start, context.stop) as item:
        kernel.emit_subsequence(item)
