"""Sums along an axis, in an order that depends only on the axis length."""

import math

from isorand._core.dsl import F64, Value, Variable, constant, emit_range_loop, where
from isorand._core.dtypes import DType
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.rows import Row, RowsArgument
from isorand._core.kernels.thread_groups import LaneRange
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_to_storage, get_invalid_sentinel


def convert_to_element(x: Value, dtype: DType) -> Value:
    """Round the float64 `x` to the storage type of `dtype`. NaN has one payload on all targets."""
    rounded = convert_to_storage(
        where(x == x, x, math.inf).convert_to(dtype.compute_dtype.storage_type), dtype
    )
    return where(x == x, rounded, get_invalid_sentinel(dtype))


def fold_rows(
    context: KernelContext,
    out: RowsArgument,
    terms: RowsArgument,
    length: Value,
    width: Value,
    column_tiles: Axis,
    lane_count: int,
) -> None:
    """Set `out[i, j]` to the float64 sum of `terms[i, j:length:width]`, added in index order.

    A work item is `lane_count` adjacent elements of `out`.
    """
    with context.iterate_items(1) as item:
        row_index, tile = divide_index(item, column_tiles)
        row: Row = terms[row_index]
        first = tile * lane_count
        total = Variable.from_value(constant(0, F64), lane_count)
        with emit_range_loop(first, length, width) as start:
            # Lanes past `width` sum other columns, and are not stored.
            term = row.load_range(LaneRange(start, 1, lane_count, length))
            total.set_value(total.get_value() + term.convert_to(F64))
        out[row_index].store_range(
            LaneRange(first, 1, lane_count, width), convert_to_element(total.get_value(), out.dtype)
        )
