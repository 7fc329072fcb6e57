"""Batched matrix products: the choice of tiles, the layout of operands, and the launches."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from isorand._core.arrays.view import ArrayLayout, compute_c_strides
from isorand._core.backends.cpu.host import get_target_cpu
from isorand._core.dtypes import DType
from isorand._core.kernels import matrices
from isorand._core.kernels.argument_block import ArrayAccess
from isorand._core.kernels.keyword_arguments import PackedArgument
from isorand._core.kernels.matrix_tiles import TileShape
from isorand._core.kernels.shared_tiles import THREADS_PER_SIDE
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_rows
from isorand._core.operations.error_messages import unravel_index
from isorand._core.operations.indexing import encode_strides
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.runtime.bindings import Word
from isorand._core.runtime.launch_plan import ErrorHandler, Shape

MATRIX_PADDING = 128  # elements after a row-major matrix that a vector load may read
# From this length, a CPU gains from packed operands, and triangles are worth skipping.
_MIN_LARGE_LENGTH = 64
# The rows of a CPU work item. They share one panel of the right operand, and stay in the cache.
# It is a multiple of every tile's row count.
_CPU_ROWS_PER_BLOCK = 96
# Up to this many tiles of rows, gathering the right operand for each costs less than copying it.
_MAX_CPU_DIRECT_TILE_COUNT = 4
_MIN_SHARED_LENGTH = 24  # with this many rows and columns, a GPU gains from shared tiles
_SHARED_TILES = [TileShape(x, x, THREADS_PER_SIDE) for x in (4, 2, 1)]


class MatrixBatch(NamedTuple):
    """Matrices in the layout of `PanelMatrix`. Row-major order is a special case of it."""

    address: Word
    batch_shape: Shape
    row_count: int
    column_count: int
    dtype: DType
    panel_width: int
    # Whether each panel is contiguous, padded to `panel_width` and aligned to a cache line.
    is_packed: bool

    @property
    def stored_column_count(self) -> int:
        return self.column_count + self.is_packed * (-self.column_count % self.panel_width)

    @property
    def _stored_row_count(self) -> int:
        # With an odd count, the panels of one row do not compete for one set of the cache.
        return self.row_count | self.is_packed

    @property
    def element_count(self) -> int:
        return prod(self.batch_shape) * self._stored_row_count * self.stored_column_count

    @property
    def array(self) -> ArraySpec:
        assert not self.is_packed
        shape = (*self.batch_shape, self.row_count, self.column_count)
        return ArraySpec.create_contiguous(self.address, shape, self.dtype)

    def append_row_axis(self) -> "MatrixBatch":
        """Add a batch axis of length 1, which broadcasts against the rows of a left operand."""
        return self._replace(batch_shape=(*self.batch_shape, 1))

    def allocate_workspace(self, builder: PlanBuilder) -> "MatrixBatch":
        """Return this layout at a new address in the workspace."""
        array = builder.allocate_workspace((self.element_count,), self.dtype, MATRIX_PADDING)
        return self._replace(address=array.address)

    def pack_argument(self) -> PackedArgument:
        """Pack a `PanelsArgument`."""
        itemsize = self.dtype.itemsize
        matrix_stride = self._stored_row_count * self.stored_column_count * itemsize
        strides = compute_c_strides(self.batch_shape, matrix_stride)
        axis_count, axis_words = encode_strides(self.batch_shape, strides)
        stride = self.column_count * itemsize  # of rows, or else of panels
        if self.is_packed:
            stride = self._stored_row_count * self.panel_width * itemsize
        access = ArrayAccess(self.dtype, axis_count)
        reader_spec = "panels", access, self.panel_width, self.is_packed
        return PackedArgument(reader_spec, (self.address, *axis_words, stride))


def select_tile(builder: PlanBuilder, column_count: int, dtype: DType) -> TileShape:
    if column_count < (_MIN_LARGE_LENGTH if builder.on_gpu else 6):
        return TileShape(4, 1, 1)
    if builder.on_gpu:
        return _SHARED_TILES[0]
    # Two vectors in each of six rows are enough sums to hide the latency of a multiply-add.
    lane_count = 2 * max(get_target_cpu().vector_bits, 256) // (8 * dtype.itemsize)
    return TileShape(6, min(lane_count, max(1 << (column_count - 1).bit_length(), 8)), 1)


def _select_shared_tile(builder: PlanBuilder, shape: Shape) -> TileShape:
    """Return the largest tile that occupies the whole GPU, and mostly lies within `shape`."""
    matrix_count, *lengths = shape
    min_block_count = builder.get_multiprocessor_count()
    for tile in _SHARED_TILES:
        block_count = matrix_count * prod(-(-x // tile.panel_width) for x in lengths)
        if block_count >= min_block_count and 2 * min(lengths) > tile.panel_width:
            break
    return tile


def select_right_layout(
    builder: PlanBuilder, shape: Shape, dtype: DType, allows_packing: bool = True
) -> MatrixBatch:
    """Return the fastest layout for the right operand of a product. It has no address yet."""
    *batch_shape, row_count, column_count = shape
    width = select_tile(builder, column_count, dtype).panel_width
    is_packed = allows_packing and not builder.on_gpu and column_count >= _MIN_LARGE_LENGTH
    return MatrixBatch(0, tuple(batch_shape), row_count, column_count, dtype, width, is_packed)


def add_tiled_kernel(
    builder: PlanBuilder,
    body: Callable[..., None],
    shape: Shape,
    tile: TileShape,
    cost_per_row: float,
    /,
    **arguments: Any,
) -> None:
    """Add a launch whose `grid` argument covers matrices of `shape`.

    `cost_per_row` is that of one row of a tile, in elements.
    """
    *batch_shape, row_count, column_count = shape
    rows_per_block = tile.row_count if builder.on_gpu else _CPU_ROWS_PER_BLOCK
    rows_per_block *= THREADS_PER_SIDE if tile.is_shared else 1
    block_count = -(-row_count // rows_per_block)
    column_tile_count = -(-column_count // tile.panel_width)
    divisors = (*create_divisor(block_count), *create_divisor(column_tile_count))
    is_batched = not builder.on_gpu or prod(batch_shape) > 1  # one matrix needs fewer registers
    builder.add_kernel(
        body,
        prod(batch_shape) * block_count * column_tile_count,
        int(min(rows_per_block, row_count) * cost_per_row) + 2,
        BLOCK_SIZE if tile.is_shared else SINGLE_THREAD,
        **arguments,
        grid=PackedArgument(
            ("grid", tile, is_batched), (row_count, column_count, rows_per_block, *divisors)
        ),
    )


def transpose_matrices(x: ArraySpec) -> ArraySpec:
    shape, strides = ((*y[:-2], y[-1], y[-2]) for y in (x.shape, x.strides))
    return x._replace(shape=shape, strides=strides)


def add_copy(
    builder: PlanBuilder,
    source: ArraySpec,
    dtype: DType,
    raise_error: ErrorHandler | None = None,
    allows_packing: bool = True,
) -> MatrixBatch:
    """Return a copy of `source` as a right operand. With `raise_error`, it must be finite."""
    out = select_right_layout(builder, source.shape, dtype, allows_packing)
    out, tile = out.allocate_workspace(builder), select_tile(builder, out.column_count, dtype)
    add_tiled_kernel(
        builder,
        matrices.copy_matrices,
        source.shape,
        tile,
        tile.lane_count,
        raise_error=raise_error,
        out=out.pack_argument(),
        source=pack_rows(source),
        stored_column_count=out.stored_column_count,
        is_validated=raise_error is not None,
    )
    return out


def sort_batch_axes(leading_shape: Sequence[int], batch_shape: Shape) -> list[int]:
    """Return the axes of `leading_shape`, starting with those along which `batch_shape` varies."""
    padded_shape = (1,) * (len(leading_shape) - len(batch_shape)) + tuple(batch_shape)
    return sorted(range(len(leading_shape)), key=lambda axis: padded_shape[axis] == 1)


def add_product(
    builder: PlanBuilder,
    out: ArraySpec,
    left: ArraySpec,
    right: MatrixBatch | ArraySpec,
    addend: ArraySpec | None = None,
    *,
    raise_addend_error: ErrorHandler | None = None,
    raise_right_error: ErrorHandler | None = None,
    is_left_triangular: bool = False,
    is_gram: bool = False,
) -> None:
    """Set each row of `out` to `addend` plus that row of `left` times its matrix of `right`.

    The batch shape of `right` broadcasts against all axes of `out` but the last. If `right` is an
    `ArraySpec`, it must be finite. The error handlers receive the flat index of a row of `out`, and
    of a matrix of `right`. With `is_gram`, `left` must be the transpose of `right`.
    """
    (*leading_shape, column_count), inner_length = out.shape, left.shape[-1]
    dtype = out.dtype.compute_dtype
    batch_shape = right.shape[:-2] if isinstance(right, ArraySpec) else right.batch_shape
    matrix_count = prod(batch_shape)
    row_count, tile = prod(leading_shape) // matrix_count, select_tile(builder, column_count, dtype)
    max_direct_row_count = tile.row_count * (1 if builder.on_gpu else _MAX_CPU_DIRECT_TILE_COUNT)
    if tile.is_shared or (builder.on_gpu and min(row_count, column_count) >= _MIN_SHARED_LENGTH):
        tile = _select_shared_tile(builder, (matrix_count, row_count, column_count))
    elif isinstance(right, ArraySpec) and row_count > max_direct_row_count:
        right = add_copy(builder, right, dtype, raise_right_error)
    elif row_count <= 2 and (matrix_count > 2 or isinstance(right, ArraySpec)):
        tile = tile._replace(row_count=1)
    is_large = min(inner_length, column_count) >= _MIN_LARGE_LENGTH
    is_left_dense = left.strides[-1] == left.dtype.itemsize and left.dtype is dtype
    if is_left_copied := is_large and not (builder.on_gpu or is_left_dense):
        left = add_copy(builder, left, dtype, allows_packing=False).array
    axes = sort_batch_axes(leading_shape, batch_shape)
    sorted_shape = tuple(leading_shape[axis] for axis in axes)

    def pack_sorted_rows(x: ArraySpec) -> PackedArgument:
        layout = ArrayLayout(x.shape[:-1], x.strides[:-1], x.dtype)
        strides = layout.get_broadcast_strides(leading_shape)
        sorted_strides = (*(strides[axis] for axis in axes), x.strides[-1])
        return pack_rows(x._replace(shape=(*sorted_shape, x.shape[-1]), strides=sorted_strides))

    def raise_error(arguments: Mapping[str, Any], index: int) -> None:
        if index < matrix_count and raise_right_error:
            raise_right_error(arguments, index)
        elif raise_addend_error:
            coordinates = unravel_index(index - matrix_count, sorted_shape)
            strides = compute_c_strides(out.shape[:-1], 1)
            row = sum(x * strides[axis] for x, axis in zip(coordinates, axes, strict=True))
            raise_addend_error(arguments, row)

    add_tiled_kernel(
        builder,
        matrices.multiply_matrices,
        (matrix_count, row_count, column_count),
        tile,
        inner_length / tile.row_count + tile.lane_count / 2,
        raise_error=raise_error if raise_addend_error or raise_right_error else None,
        out=pack_sorted_rows(out),
        addend=addend and pack_sorted_rows(addend),
        left=None if is_gram and not is_left_copied else pack_sorted_rows(left),
        right=pack_rows(transpose_matrices(right))
        if isinstance(right, ArraySpec)
        else right.pack_argument(),
        inner_length=inner_length,
        matrix_count=matrix_count,
        triangle_size=create_divisor(inner_length) if is_large and is_left_triangular else None,
        is_symmetric=is_large and is_gram,
    )
