"""Float64 matrix kernels for the gradient of a Cholesky factor, each with a fixed order."""

import math

from isorand._core.dsl import (
    F64,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    fma,
    maximum,
    minimum,
    where,
)
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.matrix_tiles import (
    LATENCY_BOUND_REGISTER_COUNT,
    PanelsArgument,
    accumulate_products,
)
from isorand._core.kernels.pivoted_elimination import select_unroll_count
from isorand._core.kernels.rows import RowsArgument
from isorand._core.kernels.summation import convert_to_element
from isorand._core.kernels.thread_groups import LaneRange, ThreadGroup
from isorand._core.kernels.tracing import KernelContext


def invert_factors(
    context: KernelContext,
    out: PanelsArgument,
    factors: RowsArgument,
    pivots: RowsArgument,
    size: Value,
    column_tiles: Axis,
    group_size: int,
    rows_per_thread: int,
    lane_count: int,
) -> None:
    """Invert each factor, which is upper triangular once its columns are in `pivots` order.

    A work item is `lane_count` columns of `out`, which a group finds by back substitution. Each
    unknown subtracts the later ones from last to first. The threads of a group take adjacent rows.
    A singular factor is reported, and its inverse is NaN.
    """
    group = ThreadGroup(context, group_size)
    context.target.limit_registers(LATENCY_BOUND_REGISTER_COUNT)
    with group.iterate_items() as item:
        matrix_index, column_tile = divide_index(item, column_tiles)
        columns = LaneRange(column_tile * lane_count, 1, lane_count, size)
        inverse, pivot_row = out[matrix_index], pivots[matrix_index]
        min_pivot = Variable.from_value(constant(math.inf, F64))
        with emit_range_loop(group.thread_rank, size, group.size) as j:
            pivot = factors[matrix_index * size + j].get_element(pivot_row.get_element(j))
            min_pivot.set_value(minimum(pivot.convert_to(F64), min_pivot.get_value()))
        is_singular = group.reduce_values(min_pivot.get_value(), minimum) == 0
        context.report_error(is_singular, matrix_index)
        with emit_range_loop(group.thread_rank, size, group.size) as j:
            fill_value = where(is_singular, constant(math.nan, F64), 0)
            inverse.get_row(j, columns).store_range(columns, fill_value)
        # The unknowns of later rows are 0 in all of these columns.
        stop = where(is_singular, 0, minimum(columns.first + lane_count, size))

        def get_row_index(step: Value) -> Value:
            return stop - 1 - minimum(step, stop - 1)

        def load_coefficients(step: Value) -> list[Value]:
            column = pivot_row.get_element(stop - 1 - step)
            return [row.get_element(column).convert_to(F64) for row in rows]

        with emit_range_loop(constant(0, U64), stop, group.size * rows_per_thread) as first_step:
            group.synchronize_threads()
            own_step = first_step + group.thread_rank * rows_per_thread
            indices = [get_row_index(own_step + i) for i in range(rows_per_thread)]
            rows = [factors[matrix_index * size + j] for j in indices]
            residuals = accumulate_products(
                [where(columns.indices == j, constant(1, F64), 0) for j in indices],
                load_coefficients,
                lambda step: -inverse.load_lanes(pivot_row.get_element(stop - 1 - step), columns),
                constant(0, U64),
                first_step,
                select_unroll_count(group),
            )
            variables = [Variable.from_value(x) for x in residuals]
            with emit_range_loop(constant(0, U64), group.size) as owner:
                for i, variable in enumerate(variables):
                    step = first_step + owner * rows_per_thread + i
                    column = pivot_row.get_element(get_row_index(step))
                    coefficients = [row.get_element(column).convert_to(F64) for row in rows]
                    is_owner = group.thread_rank == owner
                    quotient = where(is_owner, variable.get_value(), 1) / where(
                        is_owner, coefficients[i], 1
                    )
                    solution = group.broadcast_value(quotient, owner)
                    with emit_if(is_owner & (step < stop)):
                        inverse.get_row(column, columns).store_range(columns, solution)
                    # A row that is already solved is not read again, so it can take the term too.
                    for coefficient, other in zip(coefficients, variables, strict=True):
                        other.set_value(fma(-coefficient, solution, other.get_value()))


def symmetrize_matrices(
    context: KernelContext,
    out: RowsArgument,
    matrices: RowsArgument,
    lower_weight: Value,
    upper_weight: Value,
    size: Axis,
) -> None:
    """Write the weighted sum of each lower triangle and its transposed upper one, to both."""
    with context.iterate_items(1) as item:
        row_index, j = divide_index(item, size)
        _, i = divide_index(row_index, size)
        first_row, small, large = row_index - i, minimum(i, j), maximum(i, j)
        lower = matrices[first_row + large].get_element(small).convert_to(F64)
        upper = matrices[first_row + small].get_element(large).convert_to(F64)
        total = fma(lower, lower_weight, upper * upper_weight)
        out[row_index].set_element(j, convert_to_element(total, out.dtype))
