"""The column kernel: it views the output as rows, and each column carries a state down them.

A tile is a block of columns over a segment of rows. A GPU thread keeps the state of its columns in
registers. A CPU keeps the state of a block on the stack and crosses the block a few rows at a time,
so that its writes are sequential in memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from isorand._core.dsl import (
    I64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_loop,
    emit_range_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.vectors import concatenate_lanes, make_constant_vector, split_lanes
from isorand._core.kernels.array_access import ArrayArgument, VectorStep
from isorand._core.kernels.tracing import KernelContext

CPU_BLOCK_COLUMNS = 2048  # columns per block on a CPU
# The rows that a CPU generates before it saves a state. More would conflict in cache sets.
_MAX_CPU_BATCH_ROWS = 8


class ColumnGrid(NamedTuple):
    """The tiling of the output, which is one or more runs that are all split into rows alike."""

    skipped_columns: Any  # columns of the first row that precede the run
    length: Any  # elements per run
    pitch: Any  # columns per row
    block_count: Any  # blocks per row
    segment_rows: Any  # rows per segment
    segment_count: Any  # segments per run


class ColumnTile(NamedTuple):
    run: Value
    row: Value  # the first row of the tile
    is_last: Value  # whether this is the last segment of its run


class ColumnGenerator(Protocol):
    """A sequential generator that has one state for each column."""

    column_count: int  # columns that a thread processes at once
    unroll_count: int  # rows per iteration of the inner loop
    # How many of those rows are converted at once, which shares constants and branches.
    conversion_rows: int

    def initialize_state(self, tile: ColumnTile, column: Value) -> Sequence[Value]:
        """Return the state of the columns from `column` on, which may lie past the row's end."""

    def advance_state(
        self, state: Sequence[Value], valid: Value | None
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """Return the next row's state and this row's words.

        `valid` masks the columns that lie in the run. It is None if all do.
        """

    def convert_words(self, words: Sequence[Value]) -> Value:
        """Convert `words` to output elements, in lane-major order."""

    def finalize_state(self, tile: ColumnTile, column: Value, state: Sequence[Value]) -> None:
        """Consume the `state` of the columns from `column` on, after the last row of `tile`."""


class ColumnKernel:
    """Emits the loops that fill `out` from a `ColumnGenerator`. A work item is one tile."""

    def __init__(
        self,
        context: KernelContext,
        out: ArrayArgument,
        grid: ColumnGrid,
        generator: ColumnGenerator,
    ) -> None:
        self._context = context
        self._out = out
        self._grid = grid
        self._generator = generator
        self._thread_count = context.target.thread_count
        self._iteration_count = (
            CPU_BLOCK_COLUMNS // generator.column_count if self._thread_count == 1 else 1
        )

    def emit_kernel(self) -> None:
        grid, generator = self._grid, self._generator
        with emit_range_loop(self._context.start, self._context.stop) as item:
            # A tile holds at least a thousand elements, so no output has 2^32 tiles.
            tile_index, block_count, segment_count = (
                x.convert_to(U32) for x in (item, grid.block_count, grid.segment_count)
            )
            run = tile_index // block_count // segment_count
            segment = tile_index // block_count % segment_count
            block = tile_index % block_count
            tile = ColumnTile(
                run.convert_to(U64),
                segment.convert_to(U64) * grid.segment_rows,
                segment + 1 == segment_count,
            )
            with self._iterate_columns(block) as (state_index, column):
                initial_state = generator.initialize_state(tile, column)
                state_buffers = [
                    Buffer.allocate_on_stack(x.type, x.lane_count * self._iteration_count)
                    for x in initial_state
                ]

                def save_state(
                    state_index: Value,
                    state: Sequence[Value],
                    state_buffers: list[Buffer] = state_buffers,
                ) -> None:
                    for buffer, value in zip(state_buffers, state, strict=True):
                        buffer.store_value(state_index * value.lane_count, value)

                save_state(state_index, initial_state)

            def load_state(state_index: Value) -> list[Value]:
                return [
                    buffer.load_value(state_index * x.lane_count, x.lane_count)
                    for buffer, x in zip(state_buffers, initial_state, strict=True)
                ]

            with (
                self._iterate_row_batches(tile) as (start, stop),
                self._iterate_columns(block) as (state_index, column),
            ):
                save_state(
                    state_index,
                    self._generate_rows(tile, load_state(state_index), column, start, stop),
                )
            with self._iterate_columns(block) as (state_index, column):
                generator.finalize_state(tile, column, load_state(state_index))

    @contextmanager
    def _iterate_columns(self, block: Value) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over this thread's columns in `block`.

        It yields the iteration's index and its first column.
        """
        grid = self._grid
        column_count = self._generator.column_count
        zero = constant(0, U64)
        first_column = block.convert_to(U64) * (
            self._iteration_count * self._thread_count * column_count
        )
        if self._iteration_count == 1:
            yield (
                zero,
                first_column + self._context.target.get_thread_id().convert_to(U64) * column_count,
            )
            return
        column_stop = minimum(grid.pitch, grid.skipped_columns + grid.length)
        with emit_range_loop(
            zero,
            minimum(
                (column_stop - first_column + column_count - 1) // column_count,
                self._iteration_count,
            ),
        ) as iteration:
            yield iteration, first_column + iteration * column_count

    @contextmanager
    def _iterate_row_batches(self, tile: ColumnTile) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over batches of the tile's rows. It yields their index range in the run."""
        grid, unroll_count = self._grid, self._generator.unroll_count
        start = (tile.row * grid.pitch - grid.skipped_columns).bitcast_to(I64)
        stop = minimum(
            start + (grid.segment_rows * grid.pitch).bitcast_to(I64), grid.length.bitcast_to(I64)
        )
        if self._iteration_count == 1:
            yield start, stop
            return
        stride = grid.pitch.bitcast_to(I64) * (_MAX_CPU_BATCH_ROWS // unroll_count * unroll_count)
        with emit_range_loop(start, stop, stride) as first:
            yield first, minimum(first + stride, stop)

    def _generate_rows(
        self, tile: ColumnTile, state: Sequence[Value], column: Value, start: Value, stop: Value
    ) -> Sequence[Value]:
        """Generate and store the rows from index `start` to `stop`, and return the final state.

        A row is stored without a mask if the columns of the whole warp lie inside the run.
        """
        grid = self._grid
        generator = self._generator
        target = self._context.target
        thread_offset = (
            target.get_thread_id() % target.warp_size * generator.column_count
        ).convert_to(U64)
        warp_column = column - thread_offset
        warp_width = target.warp_size * generator.column_count
        lane_offsets = make_constant_vector(range(generator.column_count), U64)
        run_start = tile.run * grid.length
        unmasked_stop = minimum(stop, (grid.length - warp_width + 1).bitcast_to(I64))
        unmasked_stop = maximum(
            unmasked_stop - grid.pitch.bitcast_to(I64) * (generator.unroll_count - 1), 0
        )
        unmasked_stop = where(
            warp_column + warp_width <= grid.pitch, unmasked_stop.bitcast_to(U64), 0
        )
        variables = [Variable.from_value(x) for x in state]
        # Wraps around if negative.
        warp_index = Variable.from_value(start.bitcast_to(U64) + warp_column)

        def advance_row(masked: bool) -> tuple[VectorStep, Sequence[Value]]:
            first = warp_index.get_value() + thread_offset
            step = VectorStep(
                run_start + first,
                run_start + first + lane_offsets,
                phase=run_start + warp_index.get_value(),
            )
            valid = (
                (first + lane_offsets < grid.length) & (column + lane_offsets < grid.pitch)
                if masked
                else None
            )
            next_state, words = generator.advance_state([x.get_value() for x in variables], valid)
            for variable, value in zip(variables, next_state, strict=True):
                variable.set_value(value)
            warp_index.set_value(warp_index.get_value() + grid.pitch)
            return step if valid is None else step.restrict_lanes(valid), words

        def emit_rows(row_count: int, masked: bool) -> None:
            steps, words = zip(*(advance_row(masked) for _ in range(row_count)), strict=True)
            elements = generator.convert_words(
                list(map(concatenate_lanes, zip(*words, strict=True)))
            )
            for step, row in zip(steps, split_lanes(elements, row_count), strict=True):
                self._out.store_step(step, row)

        with emit_loop() as exit_loop_unless:
            with emit_loop() as exit_inner_loop_unless:
                exit_inner_loop_unless(warp_index.get_value() < unmasked_stop)
                for _ in range(generator.unroll_count // generator.conversion_rows):
                    emit_rows(generator.conversion_rows, masked=False)
            exit_loop_unless(
                (warp_index.get_value().bitcast_to(I64) < stop) & (warp_column < grid.pitch)
            )
            emit_rows(1, masked=True)
        return [x.get_value() for x in variables]
