"""The serial step of the blocked Cholesky factorization: the elimination of a panel of pivots."""

from isorand._core.dsl import (
    F64,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    minimum,
    where,
)
from isorand._core.dsl.vectors import concatenate_lanes
from isorand._core.kernels.cholesky_state import TrailingVectors, split_workspace
from isorand._core.kernels.matrix_tiles import PanelMatrix, PanelsArgument, accumulate_products
from isorand._core.kernels.pivoted_elimination import (
    PIVOTED,
    PivotedElimination,
    select_unroll_count,
)
from isorand._core.kernels.rows import Row, RowsArgument
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import LaneRange, PrefixScan, ThreadGroup
from isorand._core.kernels.tracing import KernelContext


def _load_trailing_row(
    trailing: PanelMatrix, has_both_triangles: Value, row: Value, columns: LaneRange
) -> Value:
    """Load `row`. An upper triangle has the entries before the diagonal in that column instead."""
    if columns.stride > 1:  # a GPU has both triangles, in padded rows
        return trailing.load_lanes(row, columns)
    entries, first_stored = Variable(F64, columns.lane_count), where(has_both_triangles, 0, row)

    def load_upper_triangle() -> None:
        indices = minimum(columns.indices, columns.stop - 1)
        small, large = minimum(indices, row), where(indices < row, row, indices)
        direct = trailing.get_column(where(has_both_triangles, indices, large))
        entries.set_value(direct.get_element(where(has_both_triangles, row, small)))

    def load_row() -> None:
        parts = [
            trailing.load_lanes(row, LaneRange(columns.first + i, 1, trailing.width, columns.stop))
            for i in range(0, columns.lane_count, trailing.width)
        ]
        entries.set_value(concatenate_lanes(parts))

    def load_column() -> None:
        entries.set_value(trailing.get_column(row).load_unmasked(columns))

    emit_if_else(
        columns.is_full & (columns.first >= first_stored),
        load_row,
        lambda: emit_if_else(
            columns.first + columns.lane_count <= first_stored,
            load_column,
            load_upper_triangle,
        ),
    )
    return entries.get_value()


def _compact_variables(
    group: ThreadGroup, count: Value, ratios: Row, vectors: TrailingVectors
) -> None:
    """Describe the next trailing matrix: those of `count` variables that have not been pivots."""

    def count_remaining(lane_range: LaneRange) -> Value:
        return (vectors.panel_ratios.load_range(lane_range) != PIVOTED).convert_to(U64)

    scan = PrefixScan(group, constant(0, U64), count, count_remaining, 1)
    with scan.iterate_sums() as (lane_range, total), emit_if(count_remaining(lane_range) != 0):
        vectors.sources.set_element(total - 1, lane_range.first)
        vectors.variables.set_element(total - 1, vectors.panel_variables.load_range(lane_range))
        ratios.set_element(total - 1, vectors.panel_ratios.load_range(lane_range))
    group.synchronize_threads()


def eliminate_panels(
    context: KernelContext,
    workspace: RowsArgument,
    trailing: PanelsArgument,
    panels: PanelsArgument,
    compact_panels: PanelsArgument | None,
    factors: PanelsArgument,
    pivots: RowsArgument,
    size: Value,
    first_step: Value,
    step_count: Value,
    lane_count: int,
) -> None:
    """Compute up to `step_count` rows of each factor, from row `first_step`.

    A work item is one matrix. The rows are computed in `panels`, with the columns of `trailing`.
    They are also written to `factors` with the columns of A. A CPU does that afterwards, and fills
    `compact_panels`, which have the columns of the next trailing matrix.
    """
    group, count, zero = ThreadGroup(context, BLOCK_SIZE), size - first_step, constant(0, U64)
    with group.iterate_items() as item:
        state, diagonal, vectors = split_workspace(workspace[item], size)
        with emit_if(state.is_eliminating.get_flag()):
            panel, trailing_matrix = panels[item], trailing[item]
            has_both_triangles = state.has_both_triangles.get_flag()
            with group.iterate_range(0, count, 1) as lane_range:
                variable = vectors.variables.load_range(lane_range)
                vectors.panel_variables.store_range(lane_range, variable)
                vectors.panel_ratios.store_range(lane_range, diagonal.ratios.load_range(lane_range))
                deviation = diagonal.deviations.get_element(variable)
                vectors.panel_deviations.store_range(lane_range, deviation)
            group.synchronize_threads()

            def compute_residual(pivot: Value, columns: LaneRange, step: Value) -> Value:
                # The diagonal needs no shift, because the pivot's own entry is not used.
                return accumulate_products(
                    [_load_trailing_row(trailing_matrix, has_both_triangles, pivot, columns)],
                    lambda j: [panel.get_column(pivot).get_element(j)],
                    lambda j: -panel.load_lanes(j, columns),
                    zero,
                    step,
                    select_unroll_count(group),
                )[0]

            def get_factor_columns(columns: LaneRange) -> Row:
                return factors[item].get_column(vectors.panel_variables.load_unmasked(columns))

            def store_entries(step: Value, columns: LaneRange, entries: Value) -> None:
                panel.store_lanes(step, columns, entries)
                if not compact_panels:
                    get_factor_columns(columns).set_element(
                        first_step + step, entries, columns.valid
                    )

            def record_pivot(step: Value, pivot: Value) -> None:
                variable = vectors.panel_variables.get_element(pivot)
                pivots[item].set_element(first_step + step, variable)

            pivot_count = PivotedElimination(
                group, lane_count, size, count, vectors.panel_deviations, vectors.panel_ratios
            ).eliminate_pivots(step_count, compute_residual, store_entries, record_pivot)
            _compact_variables(group, count, diagonal.ratios, vectors)
            remaining_count = count - pivot_count
            if compact_panels:
                with group.iterate_range(0, count, 1) as columns:
                    source, column = panel.get_column(columns.first), get_factor_columns(columns)
                    with emit_range_loop(zero, pivot_count) as j:
                        column.set_element(first_step + j, source.get_element(j))
                compact_panel = compact_panels[item]
                with group.iterate_range(0, remaining_count, compact_panel.width) as columns:
                    source = panel.get_column(vectors.sources.load_range(columns))
                    with emit_range_loop(zero, pivot_count) as j:
                        compact_panel.store_lanes(j, columns, source.gather_from_rows(j))
            with emit_if(group.is_first_thread):
                state.panel_step_count.set_value(pivot_count)
                state.rank.set_value(first_step + pivot_count)
                state.is_eliminating.set_value((pivot_count == step_count) & (remaining_count > 0))
