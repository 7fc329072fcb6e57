"""Matrix products with a fixed summation order, and the copy that packs their operands."""

import math
from collections.abc import Callable

from isorand._core.dsl import (
    F64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.matrix_tiles import PanelsArgument, Product, RowBlock, TileGrid
from isorand._core.kernels.rows import RowsArgument
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_to_storage, get_invalid_sentinel

_FLOAT64_REGISTER_COUNT = 128  # the default limit would spill a shared tile


def copy_matrices(
    context: KernelContext,
    out: PanelsArgument,
    source: RowsArgument,
    grid: TileGrid,
    stored_column_count: Value,
    is_validated: bool,
) -> None:
    """Convert each matrix to the layout and dtype of `out`.

    If `is_validated`, an entry that is not finite becomes NaN, and its matrix is reported.
    """
    with grid.iterate_blocks() as block, emit_if(block.columns.first < grid.column_count):
        matrix, columns = out[block.matrix_index], block.columns
        with emit_range_loop(block.start_row, block.stop_row) as row:
            entry = source[block.matrix_index * grid.row_count + row].load_range(columns)
            entry = entry.convert_to(out.dtype.storage_type)
            if is_validated:
                context.report_error(~(abs(entry) < math.inf), block.matrix_index)
                entry = where(abs(entry) < math.inf, entry, math.nan)
            stored_columns = columns._replace(stop=stored_column_count)
            matrix.get_row(row, columns).store_range(stored_columns, entry)


def _create_product(
    left: RowsArgument | None,
    right: PanelsArgument | RowsArgument,
    block: RowBlock,
    first_row: Value,
    start: Value,
    stop: Value,
) -> Product:
    """Return the terms of `block`'s matrix, whose rows of `left` begin at `first_row`."""
    if isinstance(right, RowsArgument):
        assert left
        first_column = block.matrix_index * block.columns.stop
        return Product(
            lambda i: left[first_row + i], lambda j: right[first_column + j], start, stop
        )
    matrix = right[block.matrix_index]
    get_left_row = (lambda i: left[first_row + i]) if left else matrix.get_column
    return Product(get_left_row, matrix, start, stop)


def _find_non_finite_columns(
    load_row: Callable[[Value], Value], row_count: Value, total: Value
) -> Value:
    """Return the lanes in which any row is not finite. Their sum, `total`, cannot be finite."""
    is_non_finite = Variable.from_value(constant(0, U32), total.lane_count)
    with (
        emit_if(reduce_any(~(abs(total) < math.inf)), likely=False),
        emit_range_loop(constant(0, U64), row_count) as k,
    ):
        is_non_finite.set_value(where(abs(load_row(k)) < math.inf, is_non_finite.get_value(), 1))
    return is_non_finite.get_value() != 0


def multiply_matrices(
    context: KernelContext,
    out: RowsArgument,
    addend: RowsArgument | None,
    left: RowsArgument | None,
    right: PanelsArgument | RowsArgument,
    grid: TileGrid,
    inner_length: Value,
    matrix_count: Value,
    triangle_size: Axis | None,
    is_symmetric: bool,
) -> None:
    """Compute `addend + left @ right` for each matrix of `right`, in the compute dtype of `out`.

    A `RowsArgument` holds the transposes of `right`, which are validated as in `copy_matrices`. A
    row whose addend is not finite is reported as `matrix_count` plus its index. If `left`
    is None, it is the transpose of `right`.

    With `triangle_size`, the rows of `left` are a stack of upper triangular matrices, whose zeros
    are skipped. If `is_symmetric`, tiles below the diagonal are copied from those above it.
    """
    compute_type, panel_width = out.dtype.compute_dtype.storage_type, grid.tile.panel_width
    if grid.tile.is_shared and compute_type == F64:
        context.target.limit_registers(_FLOAT64_REGISTER_COUNT)
    with grid.iterate_blocks() as block:
        columns, first_row = block.columns, block.matrix_index * grid.row_count

        def store_row(row: Value, x: Value) -> None:
            if addend:
                term = addend[first_row + row].load_range(columns).convert_to(compute_type)
                context.report_error(~(abs(term) < math.inf), matrix_count + first_row + row)
                x = where(abs(term) < math.inf, x + term, math.nan)
            x = where(x == x, convert_to_storage(x, out.dtype), get_invalid_sentinel(out.dtype))
            out[first_row + row].store_range(columns, x)
            if is_symmetric:
                is_mirrored = columns.valid & (row < columns.first // panel_width * panel_width)
                out[first_row + columns.indices].set_element(row, x, is_mirrored)

        if is_symmetric:
            block = block.limit_rows(grid.get_panel_stop(block))
        with grid.iterate_tiles(block) as rows:
            start = constant(0, U64)
            if triangle_size:
                top_row, bottom_row = grid.get_row_range(block, rows)
                start = divide_index(top_row, triangle_size)[1]
                start = where(start + (bottom_row - top_row) < inner_length, start, 0)
            product = _create_product(left, right, block, first_row, start, inner_length)
            zeros = [constant(0, compute_type).broadcast_lanes(columns.lane_count)] * len(rows)
            sums = grid.add_product(block, rows, zeros, product)
            with emit_if(block.has_entries):
                if isinstance(right, RowsArgument):
                    load_right = product.create_right_loader(columns, compute_type)
                    is_invalid = _find_non_finite_columns(load_right, inner_length, sums[0])
                    context.report_error(is_invalid, block.matrix_index)
                    sums = [where(is_invalid, math.nan, x) for x in sums]
                for row, total in zip(rows, sums, strict=True):
                    store_row(row, total)
