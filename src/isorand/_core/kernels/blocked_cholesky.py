"""The kernels of a blocked, right-looking Cholesky factorization, with the bits of `cholesky.py`.

An attempt copies A to a trailing matrix, which has a row and a column for each variable that has
not been a pivot, in their original order. One worker eliminates a panel of pivots. Many workers
then subtract the panel's products, one pivot after another, and drop its rows and columns.

The host does not know the rank or the number of attempts. On a CPU it launches the kernels of the
worst case, and each matrix's `AttemptState` turns the unnecessary ones off. A GPU runs them in one
launch, in `fused_cholesky.py`.
"""

import math
from typing import Any

from isorand._core.dsl import (
    F64,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    minimum,
    where,
)
from isorand._core.dsl.memory import store_value, update_atomically
from isorand._core.dsl.vectors import extract_lane, reduce_lanes
from isorand._core.dtypes import DType
from isorand._core.kernels.cholesky import NO_ERROR, CovarianceMatrix, needs_validation
from isorand._core.kernels.cholesky_state import AttemptState, get_phase_counters, split_workspace
from isorand._core.kernels.matrix_tiles import PanelMatrix, PanelsArgument, Product, TileGrid
from isorand._core.kernels.rows import Row, RowsArgument
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import LaneRange, ThreadGroup
from isorand._core.kernels.tracing import KernelContext


def _create_matrix(
    matrix_index: Value,
    max_variance: Value,
    matrices: RowsArgument,
    size: Value,
    tolerance: Value,
    rounding_error: Value,
) -> CovarianceMatrix:
    return CovarianceMatrix(matrices, matrix_index, size, tolerance, rounding_error, max_variance)


def _record_status(state: AttemptState, matrix: CovarianceMatrix, lane_statuses: Value) -> None:
    status = reduce_lanes(lane_statuses, minimum)
    with emit_if(status < matrix.get_min_status(NO_ERROR), likely=False):
        update_atomically("umin", state.status.address, status)


def start_attempts(
    context: KernelContext,
    workspace: RowsArgument,
    pending_count: Value | None,
    attempt_index: Value,
    **inputs: Any,
) -> None:
    """Start an attempt on each matrix that needs one. A work item is one matrix.

    The word at `pending_count`, if any, counts those matrices. `inputs` are `_create_matrix`'s.
    """
    group, is_first = ThreadGroup(context, BLOCK_SIZE), attempt_index == 0
    with group.iterate_items() as item:
        matrix = _create_matrix(item, constant(0, F64), **inputs)
        state, diagonal, vectors = split_workspace(workspace[item], matrix.size)
        was_pending = ~is_first & state.is_pending.get_flag()
        was_at_limit = ~is_first & state.is_at_limit.get_flag()
        needs_retry = was_pending & matrix.needs_retry(
            state.status.get_value(), was_at_limit, state.was_at_limit.get_flag()
        )
        next_scale = matrix.compute_next_shift_scale(state.shift_scale.get_float(), was_at_limit)
        shift_scale = where(is_first, 0, next_scale)
        group.synchronize_threads()  # all threads have read the state
        with emit_if(is_first | needs_retry):
            matrix = matrix._replace(max_variance=matrix.compute_max_variance(group))
            is_at_limit = diagonal.start_attempt(group, matrix, shift_scale)
            with group.iterate_range(0, matrix.size, 1) as lane_range:
                vectors.variables.store_range(lane_range, lane_range.first)
            with emit_if(group.is_first_thread):
                state.is_pending.set_value(constant(1, U64))
                state.is_eliminating.set_value(constant(1, U64))
                # Reading a pivot's column would cost a GPU more than the lower triangle does.
                state.has_both_triangles.set_value(constant(int(group.size > 1), U64))
                state.rank.set_value(constant(0, U64))
                state.status.set_value(matrix.get_min_status(NO_ERROR))
                state.shift_scale.set_value(shift_scale)
                state.is_at_limit.set_value(is_at_limit)
                state.was_at_limit.set_value(was_at_limit)
                state.max_variance.set_value(matrix.max_variance)
                state.phase.set_value(constant(0, U64))
        with emit_if(group.is_first_thread & is_first):
            for address in get_phase_counters(workspace[item]):
                store_value(address, constant(0, U64), align=8)
            if pending_count is not None:
                with emit_if(item == 0):
                    store_value(pending_count, context.header.work_item_count, align=8)
        with emit_if(group.is_first_thread & was_pending & ~needs_retry):
            state.is_pending.set_value(constant(0, U64))
            if pending_count is not None:
                update_atomically("add", pending_count, constant(-1, U64))


def copy_and_validate_entries(
    context: KernelContext,
    workspace: RowsArgument,
    trailing: PanelsArgument,
    factors: PanelsArgument,
    grid: TileGrid,
    dtype: DType,
    **inputs: Any,
) -> None:
    """Copy A to `trailing`, clear `factors`, and check that A is finite and symmetric."""
    with grid.iterate_blocks() as block:
        item, columns = block.matrix_index, block.columns
        state, diagonal, _ = split_workspace(workspace[item], grid.column_count)
        with emit_if(state.is_pending.get_flag() & (columns.first < grid.column_count)):
            matrix = _create_matrix(item, state.max_variance.get_float(), **inputs)
            transposed_rows = matrix.get_transposed_rows(columns)
            status = Variable.from_value(matrix.get_min_status(NO_ERROR), columns.lane_count)
            is_asymmetric = Variable.from_value(constant(0, U64))
            trailing_matrix, factor = trailing[item], factors[item]
            with emit_range_loop(block.start_row, block.stop_row) as i:
                row = matrix.get_row(i)
                if context.target.thread_count == 1:  # a CPU does not prefetch this many streams
                    context.target.prefetch_bytes(row.get_address(columns.first))
                entry = row.load_range(columns).convert_to(F64)
                trailing_matrix.store_lanes(i, columns, entry)
                factor.store_lanes(i, columns, constant(0, F64))
                entries = entry, transposed_rows.gather_from_rows(i).convert_to(F64)
                with emit_if(needs_validation(columns, entries, dtype)):
                    scale = diagonal.load_scale(i, columns)
                    entry_status = matrix.validate_entries(i, columns, entries, scale, dtype)
                    status.set_value(minimum(entry_status, status.get_value()))
                    is_asymmetric.set_value(1)
            with emit_if(is_asymmetric.get_value() != 0):
                state.has_both_triangles.set_value(constant(1, U64))
                _record_status(state, matrix, status.get_value())


def _prefetch_tile(
    context: KernelContext,
    source: Row,
    source_rows: list[Value],
    out: PanelMatrix,
    rows: list[Value],
    columns: LaneRange,
) -> None:
    """Prefetch what a later tile of these columns reads and writes, on a CPU."""
    last_column = source._replace(address=extract_lane(source.address, columns.lane_count - 1))
    for row, source_row in zip(rows, source_rows, strict=True):
        context.target.prefetch_bytes(last_column.get_address(source_row))
        context.target.prefetch_bytes(out.get_row(row, columns).get_address(columns.first))


def update_trailing_matrices(
    context: KernelContext,
    workspace: RowsArgument,
    out: PanelsArgument,
    trailing: PanelsArgument,
    panels: PanelsArgument,
    grid: TileGrid,
    size: Value,
    is_compact: bool,
) -> None:
    """Write the next trailing matrices: the remaining entries, less a whole panel's products.

    `panels` have the columns of `out` if `is_compact`, or else those of `trailing`.
    """
    with grid.iterate_blocks() as block:
        item, columns = block.matrix_index, block.columns
        state, _, vectors = split_workspace(workspace[item], size)
        stop_row = where(state.has_both_triangles.get_flag(), size, grid.get_panel_stop(block))
        block = block.limit_rows(stop_row)
        with emit_if(state.is_eliminating.get_flag()):
            panel, out_matrix = panels[item], out[item]

            def get_panel_column(i: Value) -> Row:
                return panel.get_column(i if is_compact else vectors.sources.get_element(i))

            right = panel if is_compact else get_panel_column
            steps = constant(0, U64), state.panel_step_count.get_value()
            product = Product(get_panel_column, right, *steps, is_subtracted=True)
            source_columns = vectors.sources.get_element(minimum(columns.indices, columns.stop - 1))
            source = trailing[item].get_column(source_columns)
            with grid.iterate_tiles(block) as rows:
                source_rows = [vectors.sources.get_element(row) for row in rows]
                if context.target.thread_count == 1:
                    _prefetch_tile(context, source, source_rows, out_matrix, rows, columns)
                entries = [source.gather_from_rows(row) for row in source_rows]
                residuals = grid.add_product(block, rows, entries, product)
                with emit_if(block.has_entries):
                    for row, residual in zip(rows, residuals, strict=True):
                        out_matrix.store_lanes(row, columns, residual)


def validate_residuals(
    context: KernelContext,
    workspace: RowsArgument,
    factors: PanelsArgument,
    grid: TileGrid,
    **inputs: Any,
) -> None:
    """Check A + diag(shifts) - F'F in the rows of the variables that have not been pivots."""
    with grid.iterate_blocks() as block:
        item, columns, size = block.matrix_index, block.columns, grid.column_count
        state, diagonal, vectors = split_workspace(workspace[item], size)
        rank = state.rank.get_value()
        block = block.limit_rows(size - rank)
        with emit_if(state.is_pending.get_flag()):
            matrix = _create_matrix(item, state.max_variance.get_float(), **inputs)
            factor = factors[item]
            status = Variable.from_value(matrix.get_min_status(NO_ERROR), columns.lane_count)
            product = Product(
                lambda row: factor.get_column(vectors.variables.get_element(row)),
                factor,
                constant(0, U64),
                rank,
                is_subtracted=True,
            )
            with grid.iterate_tiles(block) as rows:
                variables = [vectors.variables.get_element(row) for row in rows]
                entries = [matrix.load_shifted_row(i, columns, diagonal.shifts) for i in variables]
                residuals = grid.add_product(block, rows, entries, product)
                deviations = diagonal.deviations.load_range(columns)
                for i, residual in zip(variables, residuals, strict=True):
                    scale = deviations * diagonal.deviations.get_element(i)
                    row_status = matrix.validate_residual(i, columns, residual, scale)
                    status.set_value(minimum(row_status, status.get_value()))
            with emit_if(block.has_entries):
                _record_status(state, matrix, status.get_value())


def store_factors(
    context: KernelContext,
    workspace: RowsArgument,
    out: PanelsArgument,
    factors: PanelsArgument,
    pivots: RowsArgument,
    grid: TileGrid,
    stored_column_count: Value,
    **inputs: Any,
) -> None:
    """Convert `factors` to the layout and dtype of `out`, with NaN for an invalid matrix."""
    with grid.iterate_blocks() as block, emit_if(block.columns.first < grid.column_count):
        item, columns = block.matrix_index, block.columns
        state, _, _ = split_workspace(workspace[item], grid.column_count)
        matrix = _create_matrix(item, constant(0, F64), **inputs)
        is_reporter = (block.start_row == 0) & (columns.first == 0)
        is_valid = matrix.report_status(context, state.status.get_value(), is_reporter)
        factor, out_matrix = factors[item], out[item]
        with emit_range_loop(block.start_row, block.stop_row) as j:
            entry = where(is_valid, factor.load_lanes(j, columns), math.nan)
            out_matrix.get_row(j, columns).store_range(
                columns._replace(stop=stored_column_count), entry.convert_to(out.dtype.storage_type)
            )
            with emit_if((columns.first == 0) & (j >= state.rank.get_value())):
                pivots[item].set_element(j, constant(0, U64))
