"""Tiles of a product whose GPU block stages both operands in shared memory.

The threads of a block form a square. They load a slab of each operand together, with coalesced
accesses in either memory order, while they multiply the previous slab.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from isorand._core.dsl import (
    U32,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    fma,
    minimum,
    where,
)
from isorand._core.dsl.vectors import concatenate_lanes, split_lanes
from isorand._core.kernels.matrix_tiles import (
    GridAxes,
    PanelMatrix,
    Product,
    RowBlock,
    ThreadTileGrid,
    TileGrid,
    TileShape,
)
from isorand._core.kernels.rows import Row
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.thread_groups import LaneRange
from isorand._core.kernels.tracing import KernelContext

THREADS_PER_SIDE = 16
_SLAB_ELEMENT_COUNT = 1024  # of the right operand
_STEPS_PER_TEST = 4  # between tests for the end of the inner dimension
_PADDING_BYTES = 16  # after each row of a slab, so that a transposing store uses many banks


class _Slab:
    """`length` consecutive elements of each of `width` vectors, in shared memory."""

    def __init__(
        self,
        context: KernelContext,
        name: str,
        element_type: Type,
        length: int,
        width: int,
        get_vector: Callable[[Value], Row],
    ) -> None:
        self._type, self._row_length = element_type, width + _PADDING_BYTES // element_type.size
        self._buffer = context.target.create_thread_block().allocate_buffer(
            name, element_type, length * self._row_length
        )
        thread_id = context.target.get_thread_id()
        self._elements: list[tuple[Row, Value, Value]] = []  # vector, its index, and the step
        is_contiguous = get_vector(constant(0, U64)).step is None
        for first in range(0, length * width, BLOCK_SIZE):
            if is_contiguous:
                index, step = thread_id // length + first // length, thread_id % length
            else:
                index, step = thread_id % width, thread_id // width + first // width
            self._elements.append((get_vector(index.convert_to(U64)), index, step))
        self._loaded = [Variable(element_type) for _ in self._elements]

    def load_elements(self, start: Value, stop: Value, fill_value: float) -> None:
        """Load this thread's part of the slab at `start` into registers."""
        count = minimum(stop - start, 2**31).convert_to(U32)
        for variable, (vector, _, step) in zip(self._loaded, self._elements, strict=True):
            variable.set_value(fill_value)
            with emit_if(step < count):
                element = vector.get_element(start + step.convert_to(U64))
                variable.set_value(element.convert_to(self._type))

    def store_elements(self) -> None:
        for variable, (_, index, step) in zip(self._loaded, self._elements, strict=True):
            self._buffer.store_value(step * self._row_length + index, variable.get_value())

    def read_lanes(self, step: int, index: Value, lane_count: int = 1) -> Value:
        return self._buffer.advance_start(index).load_value(
            step * self._row_length, lane_count, aligned=lane_count * self._type.size >= 16
        )


class SharedTileGrid(TileGrid):
    """A work item is the tiles of one GPU block. All of its threads must take the same branches.

    `iterate_indices` yields each item's matrix, block of rows and panel of columns.
    """

    def __init__(
        self,
        context: KernelContext,
        tile: TileShape,
        row_count: Value,
        column_count: Value,
        iterate_indices: Callable[[], AbstractContextManager[tuple[Value, Value, Value]]],
    ) -> None:
        self._context, self._iterate_indices = context, iterate_indices
        self.tile, self.row_count, self.column_count = tile, row_count, column_count
        self._rows_per_block = tile.row_count * THREADS_PER_SIDE
        # A 64-bit read of shared memory takes one cycle only if nearby threads share an address.
        thread_id = context.target.get_thread_id()
        self._row_offset = (thread_id // WARP_SIZE * 2 + thread_id % 2) * tile.row_count
        self._column_offset = thread_id // 2 % THREADS_PER_SIDE

    @contextmanager
    def iterate_blocks(self) -> Iterator[RowBlock]:
        tile = self.tile
        with self._iterate_indices() as (matrix_index, block_index, panel_index):
            start_row = block_index * self._rows_per_block + self._row_offset.convert_to(U64)
            stop_row = minimum(start_row + tile.row_count, self.row_count)
            first = panel_index * tile.panel_width + self._column_offset.convert_to(U64)
            columns = LaneRange(first, tile.stride, tile.lane_count, self.column_count)
            yield RowBlock(matrix_index, start_row, stop_row, columns, self.row_count)

    @contextmanager
    def iterate_tiles(self, block: RowBlock) -> Iterator[list[Value]]:
        with emit_if(self._get_first_row(block) < block.row_limit):
            yield block.get_rows(block.start_row, self.tile.row_count)

    def _get_first_row(self, block: RowBlock) -> Value:
        return block.start_row - self._row_offset.convert_to(U64)

    def get_row_range(self, block: RowBlock, rows: Sequence[Value]) -> tuple[Value, Value]:
        first_row = self._get_first_row(block)
        return first_row, minimum(first_row + self._rows_per_block, block.row_limit) - 1

    def add_product(
        self, block: RowBlock, rows: Sequence[Value], addends: Sequence[Value], product: Product
    ) -> list[Value]:
        context, tile, (get_left_row, right, start, stop, _) = self._context, self.tile, product
        get_right_column = right.get_column if isinstance(right, PanelMatrix) else right
        first_column = block.columns.first - self._column_offset.convert_to(U64)

        def create_slab(
            name: str, width: int, get_vector: Callable[[Value], Row], first: Value, limit: Value
        ) -> _Slab:
            return _Slab(
                context,
                name,
                addends[0].type,
                length,
                width,
                lambda index: get_vector(minimum(first + index, limit - 1)),
            )

        length, first_row = _SLAB_ELEMENT_COUNT // tile.panel_width, self._get_first_row(block)
        slabs = left_slab, right_slab = (
            create_slab("left", self._rows_per_block, get_left_row, first_row, block.row_limit),
            create_slab(
                "right", tile.panel_width, get_right_column, first_column, self.column_count
            ),
        )
        sums = [Variable.from_value(x) for x in addends]

        def load_slabs(first_step: Value) -> None:
            # Past the end, each term is -0, which changes no sum.
            left_slab.load_elements(first_step, stop, 0.0 if product.is_subtracted else -0.0)
            right_slab.load_elements(first_step, stop, 0.0)

        def accumulate_step(step: int) -> None:
            left = left_slab.read_lanes(step, self._row_offset, tile.row_count)
            offsets = range(0, tile.panel_width, tile.stride)
            right = concatenate_lanes(
                [right_slab.read_lanes(step, self._column_offset + x) for x in offsets]
            )
            for x, total in zip(split_lanes(left, tile.row_count), sums, strict=True):
                total.set_value(fma(-x if product.is_subtracted else x, right, total.get_value()))

        load_slabs(start)
        with emit_range_loop(start, stop, length) as first_step:
            context.target.synchronize_block()
            for slab in slabs:
                slab.store_elements()
            context.target.synchronize_block()
            load_slabs(minimum(first_step + length, stop))
            step_count = minimum(stop - first_step, length).convert_to(U32)
            step_count = where(block.start_row < block.row_limit, step_count, 0)
            group_length = max(_STEPS_PER_TEST, length // 4)
            for group_start in range(0, length, group_length):
                with emit_if(step_count > group_start):
                    for step in range(group_start, group_start + group_length):
                        accumulate_step(step)
        return [x.get_value() for x in sums]


def read_tile_grid(context: KernelContext, tile: TileShape, *options: Any) -> TileGrid:
    """Read the grid of a launch from its arguments."""
    axes = GridAxes(context, *options)
    if not tile.is_shared:
        return ThreadTileGrid(context, tile, axes)

    @contextmanager
    def iterate_indices() -> Iterator[tuple[Value, Value, Value]]:
        yield axes.split_item(context.worker_id)

    return SharedTileGrid(context, tile, axes.row_count, axes.column_count, iterate_indices)
