"""All attempts of the blocked Cholesky factorization in one GPU launch.

The host cannot know how many attempts and panels a matrix needs, and launching the worst case would
take longer than the usual one runs. Here each kernel of an attempt is a phase or a serial section.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

from isorand._core.dsl import (
    U32,
    U64,
    Value,
    constant,
    emit_if,
    emit_range_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dtypes import DType
from isorand._core.kernels import blocked_cholesky
from isorand._core.kernels.cholesky_panels import eliminate_panels
from isorand._core.kernels.cholesky_state import get_phase_counters, split_workspace
from isorand._core.kernels.matrix_tiles import (
    LATENCY_BOUND_REGISTER_COUNT,
    PanelsArgument,
    TileShape,
)
from isorand._core.kernels.phases import run_phases
from isorand._core.kernels.rows import RowsArgument
from isorand._core.kernels.shared_tiles import SharedTileGrid
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.tracing import KernelContext


class _Phase(IntEnum):
    COPY = 0  # `start_attempts` sets it
    UPDATE = 1
    VALIDATION = 2


def run_attempts(
    context: KernelContext,
    workspace: RowsArgument,
    even_trailing: PanelsArgument,
    odd_trailing: PanelsArgument,
    panels: PanelsArgument,
    factors: PanelsArgument,
    pivots: RowsArgument,
    blocks_per_matrix: Value,
    panel_entry_count: Value,
    min_step_count: Value,
    max_step_count: Value,
    tile: TileShape,
    lane_count: int,
    dtype: DType,
    **inputs: Any,
) -> None:
    """Complete the attempt that `start_attempts` has started, and any others that it needs.

    A work item is one of a matrix's blocks. The parity of a phase selects the trailing matrix that
    it writes. A panel has about `panel_entry_count` entries, within the limits on its steps.
    """
    context.target.limit_registers(LATENCY_BOUND_REGISTER_COUNT)
    group, size = ThreadGroup(context, BLOCK_SIZE), inputs["size"]
    matrix_index = context.worker_id // blocks_per_matrix
    state, _, _ = split_workspace(workspace[matrix_index], size)
    # The kernels whose work item is a matrix see a launch with one for each block.
    matrix_context = context._replace(worker_id=matrix_index)

    def get_trailing(phase_index: Value) -> PanelsArgument:
        return even_trailing.replace_if(phase_index % 2 == 1, odd_trailing)

    def run_task(phase_index: Value, task_index: Value) -> None:
        def create_grid(row_count: Value, column_count: Value) -> SharedTileGrid:
            @contextmanager
            def iterate_indices() -> Iterator[tuple[Value, Value, Value]]:
                block_count, panel_count = (
                    ((x + tile.panel_width - 1) // tile.panel_width).convert_to(U32)
                    for x in (row_count, column_count)
                )
                first, step = task_index.convert_to(U32), blocks_per_matrix.convert_to(U32)
                with emit_range_loop(first, block_count * panel_count, step) as index:
                    indices = index // panel_count, index % panel_count
                    yield matrix_index, indices[0].convert_to(U64), indices[1].convert_to(U64)

            return SharedTileGrid(context, tile, row_count, column_count, iterate_indices)

        phase, remaining_count = state.phase.get_value(), size - state.rank.get_value()
        trailing = get_trailing(phase_index)
        with emit_if(phase == _Phase.COPY.value):
            blocked_cholesky.copy_and_validate_entries(
                context, workspace, trailing, factors, create_grid(size, size), dtype, **inputs
            )
        with emit_if(phase == _Phase.UPDATE.value):
            blocked_cholesky.update_trailing_matrices(
                context,
                workspace,
                trailing,
                get_trailing(phase_index + 1),
                panels,
                create_grid(remaining_count, remaining_count),
                size,
                is_compact=False,
            )
        with emit_if(phase == _Phase.VALIDATION.value):
            grid = create_grid(remaining_count, size)
            blocked_cholesky.validate_residuals(context, workspace, factors, grid, **inputs)

    def finish_phase(phase_index: Value) -> Value:
        phase, rank = state.phase.get_value(), state.rank.get_value()
        with emit_if(phase != _Phase.VALIDATION.value):
            step_count = maximum(panel_entry_count // (size - rank), min_step_count)
            eliminate_panels(
                matrix_context,
                workspace,
                get_trailing(phase_index),
                panels,
                None,
                factors,
                pivots,
                size,
                rank,
                minimum(minimum(step_count, max_step_count), size - rank),
                lane_count,
            )
            with emit_if(group.is_first_thread):
                update = constant(_Phase.UPDATE.value, U64)
                is_eliminating = state.is_eliminating.get_flag()
                state.phase.set_value(where(is_eliminating, update, _Phase.VALIDATION.value))
        with emit_if(phase == _Phase.VALIDATION.value):
            blocked_cholesky.start_attempts(
                matrix_context, workspace, None, constant(1, U64), **inputs
            )
        group.synchronize_threads()
        return state.is_pending.get_flag()

    counters = get_phase_counters(workspace[matrix_index])
    run_phases(group, counters, blocks_per_matrix, run_task, finish_phase)
