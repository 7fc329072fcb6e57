"""Histograms of a sampler's results.

A row of counts has one cell for each bin, and two more at each end: the inner ones count finite
samples outside the bins, and the outer ones non-finite samples. A table gives each cell's least
value, so a sample's cell is the last whose bound it reaches. NaN reaches none, and is in cell 0.
"""

from isorand._core.dsl import (
    I32,
    U32,
    U64,
    Value,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    maximum,
    minimum,
    update_masked_lanes,
    where,
)
from isorand._core.dsl.control import iterate_masked
from isorand._core.dsl.memory import gather_lanes, load_value, store_value, update_atomically
from isorand._core.dsl.vectors import extract_lane
from isorand._core.kernels.strips import StripSampler, StripSpec
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_integral_float, floor

END_CELL_COUNT = 2  # at each end of a row
MAX_BIN_COUNT = 2**22  # so that a float32 holds any cell's index
# The table starts with the first edge and the bins per unit, and ends with a bound that is NaN.
TABLE_HEADER_LENGTH = 2
# A worker's U32 counts for the first cells that it can reach. It adds to later ones atomically.
_CPU_LOCAL_CELL_COUNT, _GPU_LOCAL_CELL_COUNT = 2**14, 2**11


def clear_counts(context: KernelContext, out: Value) -> None:
    with context.iterate_items(1) as item:
        store_value(out + item * U64.size, constant(0, U64), U64.size)


def _find_cells(x: Value, table: Value, cell_count: Value, has_equal_widths: bool) -> Value:
    """Return the U32 cell of each sample in `x`."""
    type = x.type

    def load_bounds(cell: Value) -> Value:
        return gather_lanes(table + (cell.convert_to(U64) + TABLE_HEADER_LENGTH) * type.size, type)

    def halve_range(cell: Value, length: Value) -> tuple[tuple[Value, ...], Value]:
        half = length >> 1
        cell = where(load_bounds(cell + half) <= x, cell + half, cell)
        return (cell, length - half), length - half > 1

    def search_cells() -> Value:
        return iterate_masked(halve_range, constant(0, U32), cell_count)[0]

    if not has_equal_widths:
        return search_cells()
    first_edge, density = (load_value(table + i * type.size, type, align=type.size) for i in (0, 1))
    last_finite_cell = (cell_count - END_CELL_COUNT).bitcast_to(I32).convert_to(type)
    estimate = floor((x - first_edge) * density) + END_CELL_COUNT
    cell = convert_integral_float(minimum(maximum(estimate, 1), last_finite_cell), U32)
    is_correct = (load_bounds(cell) <= x) & (x < load_bounds(cell + 1))
    return update_masked_lanes(~is_correct, search_cells, cell)


def count_samples(context: KernelContext, spec: StripSpec, has_equal_widths: bool) -> None:
    """Add each sample to `out`, whose axes are (batch, column, result, cell)."""
    out, table, cell_count, out_length = (context.reader.read_word() for _ in range(4))
    target = context.target
    capacity = _CPU_LOCAL_CELL_COUNT if target.thread_count == 1 else _GPU_LOCAL_CELL_COUNT
    strips = StripSampler(context, spec, shared_bytes=capacity * U32.size)
    local_counts = strips.block.allocate_buffer("local_counts", U32, capacity)
    cells_per_column = cell_count * spec.result_count
    first_cell = strips.get_first_output_index() * cells_per_column
    local_length = minimum(out_length - first_cell, capacity).convert_to(U32)
    with emit_range_loop(target.get_thread_id(), local_length, target.thread_count) as index:
        local_counts.store_value(index, constant(0, U32))
    target.synchronize_block()

    def add_to_output(index: Value, amount: Value) -> None:
        update_atomically("add", out + (first_cell + index) * U64.size, amount)

    def increment_cell(index: Value) -> None:
        emit_if_else(
            index < capacity,
            lambda: strips.block.add_atomically(local_counts, index, constant(1, U32)),
            lambda: add_to_output(index, constant(1, U64)),
        )

    with strips.iterate_strips():
        row_starts = strips.get_output_index() * cells_per_column - first_cell
        with strips.iterate_rows(1) as row:
            is_active = strips.get_row_mask(row) & strips.expand_groups(strips.is_unique_group)
            for result_index in range(spec.result_count):
                x = strips.load_samples(result_index, row)
                cell = _find_cells(x, table, cell_count.convert_to(U32), has_equal_widths)
                indices = row_starts + cell_count * result_index + cell.convert_to(U64)
                for lane in range(strips.lane_count):
                    with emit_if(extract_lane(is_active, lane), likely=True):
                        increment_cell(extract_lane(indices, lane))
    target.synchronize_block()
    with emit_range_loop(target.get_thread_id(), local_length, target.thread_count) as index:
        count = local_counts.load_value(index)
        with emit_if(count != 0):
            add_to_output(index.convert_to(U64), count.convert_to(U64))
