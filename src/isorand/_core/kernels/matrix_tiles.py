"""The register tiles and the memory layout that all matrix kernels share.

Each element of a product is one chain of fused multiply-adds in index order. Tiles and layouts only
select which elements a thread computes together, so they never affect a result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import partial
from typing import NamedTuple

from isorand._core.dsl import (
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
from isorand._core.dtypes import DType
from isorand._core.kernels.argument_block import ArrayAccess, Axis
from isorand._core.kernels.array_access import StridedLayout, divide_index
from isorand._core.kernels.rows import Row
from isorand._core.kernels.thread_groups import LaneRange
from isorand._core.kernels.tracing import KernelContext

# A kernel with too few blocks to fill a GPU can give each thread all the registers it needs.
LATENCY_BOUND_REGISTER_COUNT = 255
_PANEL_ALIGNMENT = 64  # bytes; the workspace is aligned to less than a cache line


class TileShape(NamedTuple):
    """The block of a matrix that one thread holds in registers."""

    row_count: int
    lane_count: int
    # Columns between a thread's lanes. Adjacent threads compute the columns in between.
    stride: int

    @property
    def panel_width(self) -> int:
        return self.lane_count * self.stride

    @property
    def is_shared(self) -> bool:
        """Whether the tile belongs to a `SharedTileGrid`."""
        return self.stride > 1


class PanelMatrix(NamedTuple):
    """A matrix stored as panels of `width` columns. Each row of a panel is contiguous."""

    address: Value
    dtype: DType
    width: int
    panel_stride: Value
    row_stride: Value

    def get_column(self, column: Value) -> Row:
        """Return the elements of `column`, which may differ by lane, indexed by row."""
        offset = (
            column // self.width * self.panel_stride + column % self.width * self.dtype.itemsize
        )
        return Row(self.address + offset, self.dtype, self.row_stride)

    def get_row(self, row: Value, columns: LaneRange) -> Row:
        """Return `row`, indexed by column. It is valid only in the panel that holds `columns`."""
        panel_offset = (
            columns.first // self.width * (self.panel_stride - self.width * self.dtype.itemsize)
        )
        return Row(self.address + panel_offset + row * self.row_stride, self.dtype)

    def load_lanes(self, row: Value, columns: LaneRange) -> Value:
        """Load all lanes of `columns`, including any past their `stop`."""
        return self.get_row(row, columns).load_unmasked(columns)

    def store_lanes(self, row: Value, columns: LaneRange, elements: Value) -> None:
        """Store all lanes of `columns`. The last panel must be padded to `width`."""
        self.get_row(row, columns).store_unmasked(columns, elements)


class PanelsArgument:
    """A batch of `PanelMatrix`, indexed by matrix."""

    def __init__(
        self, context: KernelContext, access: ArrayAccess, width: int, is_packed: bool
    ) -> None:
        self._starts = StridedLayout(context.reader, access.axis_count)
        self.dtype, self._width = access.dtype, width
        self._panel_stride = self._row_stride = constant(width * self.dtype.itemsize, U64)
        if is_packed:
            self._panel_stride = context.reader.read_word()
            self._starts.start = (self._starts.start + (_PANEL_ALIGNMENT - 1)) & -_PANEL_ALIGNMENT
        else:
            self._row_stride = context.reader.read_word()

    def __getitem__(self, matrix_index: Value) -> PanelMatrix:
        address = self._starts.get_address(matrix_index)
        return PanelMatrix(address, self.dtype, self._width, self._panel_stride, self._row_stride)

    def replace_if(self, condition: Value, other: "PanelsArgument") -> "PanelsArgument":
        """Return `other`, which has the same layout, if `condition` holds, or else this batch."""
        selected = copy(self)
        selected._starts = copy(self._starts)
        selected._starts.start = where(condition, other._starts.start, self._starts.start)
        return selected


class RowBlock(NamedTuple):
    """A thread's columns in consecutive rows of one matrix."""

    matrix_index: Value
    start_row: Value
    stop_row: Value
    columns: LaneRange
    row_limit: Value  # the end of the matrix's rows, for all blocks with these columns

    @property
    def has_entries(self) -> Value:
        return (self.start_row < self.row_limit) & (self.columns.first < self.columns.stop)

    def limit_rows(self, row_limit: Value) -> "RowBlock":
        return self._replace(
            stop_row=minimum(self.stop_row, row_limit), row_limit=minimum(self.row_limit, row_limit)
        )

    def get_rows(self, first_row: Value, count: int) -> list[Value]:
        return [minimum(first_row + i, self.row_limit - 1) for i in range(count)]


class Product(NamedTuple):
    """The terms `left[i, k] * right[k, j]`, for k in `range(start, stop)`."""

    get_left_row: Callable[[Value], Row]
    right: PanelMatrix | Callable[[Value], Row]  # the matrix, or a function from j to its column
    start: Value
    stop: Value
    is_subtracted: bool = False

    def create_right_loader(self, columns: LaneRange, type: Type) -> Callable[[Value], Value]:
        """Return a function from k to `right[k, columns]`."""
        if isinstance(self.right, PanelMatrix):
            return partial(self.right.load_lanes, columns=columns)
        right_columns = self.right(minimum(columns.indices, columns.stop - 1))
        return lambda k: right_columns.gather_from_rows(k).convert_to(type)


class GridAxes:
    """The arguments of a launch that divide a batch of matrices into work items."""

    def __init__(self, context: KernelContext, is_batched: bool) -> None:
        self._is_batched = is_batched
        self.row_count, self.column_count, self.rows_per_block = (
            context.reader.read_word() for _ in range(3)
        )
        self._row_blocks, self._column_tiles = (context.reader.read_fields(Axis) for _ in range(2))

    def split_item(self, item: Value) -> tuple[Value, Value, Value]:
        """Return the indices of the matrix, the block of rows and the tile of columns."""
        block_index, column_tile = divide_index(item, self._column_tiles)
        if not self._is_batched:
            return constant(0, U64), block_index, column_tile
        return *divide_index(block_index, self._row_blocks), column_tile


class TileGrid(ABC):
    """The division of a batch of matrices into `RowBlock`s."""

    tile: TileShape
    row_count: Value
    column_count: Value

    @abstractmethod
    def iterate_blocks(self) -> AbstractContextManager[RowBlock]:
        """Emit a loop over this thread's blocks. Some may have no entries."""

    @abstractmethod
    def iterate_tiles(self, block: RowBlock) -> AbstractContextManager[list[Value]]:
        """Emit a loop that yields each tile's rows. A partial tile repeats the last row."""

    @abstractmethod
    def get_row_range(self, block: RowBlock, rows: Sequence[Value]) -> tuple[Value, Value]:
        """Return the first and last of the rows that must have the same `Product` as `rows`."""

    @abstractmethod
    def add_product(
        self, block: RowBlock, rows: Sequence[Value], addends: Sequence[Value], product: Product
    ) -> list[Value]:
        """Return the tile `addends` with the terms of `product`, if `block` has entries."""

    def get_panel_stop(self, block: RowBlock) -> Value:
        """Return the first row that lies below the diagonal in every column of the panel."""
        return (block.columns.first // self.tile.panel_width + 1) * self.tile.panel_width


class ThreadTileGrid(TileGrid):
    """A work item is one `RowBlock`, whose thread loads its own operands."""

    def __init__(self, context: KernelContext, tile: TileShape, axes: GridAxes) -> None:
        self._context, self.tile, self._axes = context, tile, axes
        self.row_count, self.column_count = axes.row_count, axes.column_count

    @contextmanager
    def iterate_blocks(self) -> Iterator[RowBlock]:
        lane_count, rows_per_block = self.tile.lane_count, self._axes.rows_per_block
        with self._context.iterate_items(1) as item:
            matrix_index, block_index, column_tile = self._axes.split_item(item)
            start_row = block_index * rows_per_block
            stop_row = minimum(start_row + rows_per_block, self.row_count)
            columns = LaneRange(column_tile * lane_count, 1, lane_count, self.column_count)
            yield RowBlock(matrix_index, start_row, stop_row, columns, self.row_count)

    @contextmanager
    def iterate_tiles(self, block: RowBlock) -> Iterator[list[Value]]:
        if self._context.target.thread_count > 1:  # a GPU's block is one tile
            with emit_if(block.start_row < block.row_limit):
                yield block.get_rows(block.start_row, self.tile.row_count)
        else:
            with emit_range_loop(block.start_row, block.stop_row, self.tile.row_count) as first:
                yield block.get_rows(first, self.tile.row_count)

    def get_row_range(self, block: RowBlock, rows: Sequence[Value]) -> tuple[Value, Value]:
        return rows[0], rows[-1]

    def add_product(
        self, block: RowBlock, rows: Sequence[Value], addends: Sequence[Value], product: Product
    ) -> list[Value]:
        left_rows, type = [product.get_left_row(row) for row in rows], addends[0].type
        load_right = product.create_right_loader(block.columns, type)
        return accumulate_products(
            addends,
            lambda k: [x.get_element(k).convert_to(type) for x in left_rows],
            lambda k: -load_right(k) if product.is_subtracted else load_right(k),
            product.start,
            product.stop,
        )


def accumulate_products(
    initial_values: Sequence[Value],
    load_left: Callable[[Value], Sequence[Value]],
    load_right: Callable[[Value], Value],
    start: Value,
    stop: Value,
    unroll_count: int = 1,
) -> list[Value]:
    """Add `load_left(k)[i] * load_right(k)` to `initial_values[i]`, for k in `range(start, stop)`.

    The loads of `unroll_count` steps, a power of two, overlap. That is for a GPU kernel with too
    few threads to hide their latency.
    """
    sums = [Variable.from_value(x) for x in initial_values]

    def accumulate_steps(first: Value, count: int) -> None:
        operands = [(load_right(first + i), load_left(first + i)) for i in range(count)]
        for right_row, left_values in operands:
            for left_value, total in zip(left_values, sums, strict=True):
                total.set_value(fma(left_value, right_row, total.get_value()))

    remainder = (stop - start) % unroll_count
    with emit_range_loop(start, stop - remainder, unroll_count) as k:
        accumulate_steps(k, unroll_count)
    for count in (unroll_count >> i for i in range(1, unroll_count.bit_length())):
        with emit_if(remainder & count != 0):
            accumulate_steps(stop - remainder % (2 * count), count)
    return [x.get_value() for x in sums]
