"""The launches that factor a batch of covariance matrices, and their errors."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from isorand._core.backends.cpu.host import get_target_cpu
from isorand._core.dtypes import FLOAT64, UINT64, DType
from isorand._core.kernels import blocked_cholesky, cholesky
from isorand._core.kernels.cholesky_panels import eliminate_panels
from isorand._core.kernels.cholesky_state import count_workspace_words
from isorand._core.kernels.fused_cholesky import run_attempts
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.operations.array_spec import ArraySpec, pack_rows
from isorand._core.operations.error_messages import read_element
from isorand._core.operations.matrix_products import (
    MATRIX_PADDING,
    MatrixBatch,
    add_tiled_kernel,
    select_right_layout,
    select_tile,
)
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.row_validation import get_epsilon
from isorand._core.runtime.bindings import Word
from isorand._core.runtime.launch_plan import ErrorHandler, Shape

# None of these constants affects a result.
_MIN_BLOCKED_SIZE = 96
_FULL_GPU_MATRIX_COUNT, _MIN_FULL_GPU_BLOCKED_SIZE = 128, 144  # a batch that fills a GPU by itself
_CPU_PIVOTS_PER_PANEL = 48
_MIN_GPU_PIVOTS_PER_PANEL, _MAX_GPU_PIVOTS_PER_PANEL = 16, 32
_GPU_PANEL_ENTRY_COUNT = 16_000  # each step reads the whole panel, so it must fit the L1 cache
# The largest matrices of a batch for which a GPU thread, or a warp, is faster than a block.
_MAX_GROUP_MATRIX_SIZES = {SINGLE_THREAD: 4, WARP_SIZE: 64}


class Factorization(NamedTuple):
    factors: MatrixBatch  # each F has F'F equal to its matrix
    pivots: ArraySpec | None  # the column of each row's pivot, or 0 past the rank


def format_entry(name: str, index: tuple[int, ...], value: Any) -> str:
    return f"{name}[{', '.join(map(str, index))}]={value!s}"


def format_matrix_name(name: str, batch_index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, batch_index))}]" if batch_index else name


def _raise_matrix_error(
    name: str,
    shape: Shape,
    dtype: DType,
    tolerance: float,
    arguments: Mapping[str, Any],
    status: int,
) -> None:
    size = shape[-1]
    matrix_index, status = divmod(status, cholesky.NO_ERROR * size**2)
    matrix, batch_index = read_element(arguments[name], shape[:-2], matrix_index, core_ndim=2)
    error, flat_index = divmod(status, size**2)
    row, column = divmod(flat_index, size)
    entry = format_entry(name, (*batch_index, row, column), matrix[row, column])
    subject = format_matrix_name(name, batch_index)
    if error == cholesky.NOT_FINITE:
        raise ValueError(f"{subject} must be finite in {dtype}; got {entry}")
    if error == cholesky.NOT_SYMMETRIC:
        transposed = format_entry(name, (*batch_index, column, row), matrix[column, row])
        raise ValueError(
            f"{subject} must be symmetric; got {entry} and {transposed} (tol={tolerance})"
        )
    eigenvalue = np.linalg.eigvalsh(matrix.astype(np.float64))[0]
    raise ValueError(
        f"{subject} must be positive semidefinite; got {entry} "
        f"and a minimum eigenvalue of {eigenvalue:.3g} (tol={tolerance})"
    )


def _get_cpu_lane_count() -> int:
    """Return the float64 lanes of four vectors, which hide the latency of a multiply-add."""
    return max(get_target_cpu().vector_bits, 256) // 16


def _add_unblocked_launch(
    builder: PlanBuilder,
    out: MatrixBatch,
    needs_pivots: bool,
    raise_error: ErrorHandler,
    inputs: Mapping[str, Any],
) -> Factorization:
    size, matrix_count = out.row_count, prod(out.batch_shape)
    out, pivots = out._replace(is_packed=False).allocate_workspace(builder), None
    if needs_pivots:
        pivots = builder.allocate_workspace((matrix_count, size), UINT64)
    group_size, lane_count, cost = BLOCK_SIZE, 1, size**2 * (size // 16 + 4) + 64
    if not builder.on_gpu:
        lane_count = 4 if size <= 4 else _get_cpu_lane_count()
    elif matrix_count > 1:
        sizes = (x for x, max_size in _MAX_GROUP_MATRIX_SIZES.items() if size <= max_size)
        group_size = next(sizes, BLOCK_SIZE)
    # A GPU's thread group takes one matrix, and a CPU's chunk reuses its workspace.
    group_count = matrix_count
    if not builder.on_gpu:
        group_count = -(-matrix_count // builder.count_items_per_worker(cost))
    workspace_shape = group_count, size + len(cholesky.Diagonal._fields), size
    builder.add_kernel(
        cholesky.factor_small_matrices,
        matrix_count,
        cost,
        group_size,
        raise_error=raise_error,
        out=out.address,
        pivots=pivots and pivots.address,
        workspace=builder.allocate_workspace(workspace_shape, FLOAT64, MATRIX_PADDING).address,
        **inputs,
        dtype=out.dtype,
        group_size=mark_constexpr(group_size),
        lane_count=mark_constexpr(lane_count),
    )
    return Factorization(out, pivots)


class _BlockedFactorization:
    def __init__(self, builder: PlanBuilder, out: MatrixBatch, inputs: Mapping[str, Any]) -> None:
        self._builder, self._inputs = builder, inputs
        self._size, self._matrix_count = size, count = out.row_count, prod(out.batch_shape)
        self._tile = select_tile(builder, size, FLOAT64)
        if builder.on_gpu:
            self._lane_count = 1 if size <= BLOCK_SIZE else 2
            pivot_count, panel_width = _MAX_GPU_PIVOTS_PER_PANEL, self._lane_count * WARP_SIZE
        else:
            self._lane_count = _get_cpu_lane_count()
            pivot_count, panel_width = _CPU_PIVOTS_PER_PANEL, self._lane_count
        self._trailing = [self._allocate_matrices(size) for _ in range(2)]
        self._factors = self._allocate_matrices(size).pack_argument()
        panels = MatrixBatch(0, (count,), pivot_count, size, FLOAT64, panel_width, True)
        self._panels = panels.allocate_workspace(builder).pack_argument()
        workspace_shape = count, count_workspace_words(size)
        workspace = builder.allocate_workspace(workspace_shape, UINT64, MATRIX_PADDING)
        self._workspace = pack_rows(workspace)
        # The last launch needs no trailing matrix, so the result takes the memory of one.
        self._out = out._replace(address=self._trailing[0].address)
        self._pivots = builder.allocate_workspace((count, size), UINT64)

    def _allocate_matrices(self, row_count: int) -> MatrixBatch:
        """A CPU packs them for its tiles. A GPU pads their rows to whole tiles."""
        size, width, on_gpu = self._size, self._tile.panel_width, self._builder.on_gpu
        size += -size % width if on_gpu else 0
        layout = MatrixBatch(0, (self._matrix_count,), row_count, size, FLOAT64, width, not on_gpu)
        return layout.allocate_workspace(self._builder)

    def _add_tiled_kernel(self, body: Any, size: int, cost_per_row: int, /, **values: Any) -> None:
        shape = self._matrix_count, size, size
        add_tiled_kernel(
            self._builder,
            body,
            shape,
            self._tile,
            cost_per_row,
            workspace=self._workspace,
            **values,
        )

    def _add_start(self, attempt_index: int, pending_count: Word | None) -> None:
        self._builder.add_kernel(
            blocked_cholesky.start_attempts,
            self._matrix_count,
            8 * self._size,
            BLOCK_SIZE,
            workspace=self._workspace,
            pending_count=pending_count,
            attempt_index=attempt_index,
            **self._inputs,
        )

    def _add_cpu_attempts(self) -> None:
        builder, size, factors = self._builder, self._size, self._factors
        trailing, next_trailing = (x.pack_argument() for x in self._trailing)
        compact_panels = self._allocate_matrices(_CPU_PIVOTS_PER_PANEL).pack_argument()
        pending_count = builder.allocate_workspace((1,), UINT64).address
        self._add_start(0, pending_count)
        first_launch = builder.launch_count
        self._add_tiled_kernel(
            blocked_cholesky.copy_and_validate_entries,
            size,
            self._tile.lane_count,
            trailing=trailing,
            factors=factors,
            dtype=self._out.dtype,
            **self._inputs,
        )
        for first_step in range(0, size, _CPU_PIVOTS_PER_PANEL):
            step_count = min(_CPU_PIVOTS_PER_PANEL, size - first_step)
            builder.add_kernel(
                eliminate_panels,
                self._matrix_count,
                4 * step_count * (size - first_step),
                workspace=self._workspace,
                trailing=trailing,
                panels=self._panels,
                compact_panels=compact_panels,
                factors=factors,
                pivots=pack_rows(self._pivots),
                size=size,
                first_step=first_step,
                step_count=step_count,
                lane_count=mark_constexpr(self._lane_count),
            )
            if remaining_count := size - first_step - step_count:
                self._add_tiled_kernel(
                    blocked_cholesky.update_trailing_matrices,
                    remaining_count,
                    step_count // 8,
                    out=next_trailing,
                    trailing=trailing,
                    panels=compact_panels,
                    size=size,
                    is_compact=True,
                )
            trailing, next_trailing = next_trailing, trailing
        self._add_tiled_kernel(
            blocked_cholesky.validate_residuals, size, size // 32, factors=factors, **self._inputs
        )
        self._add_start(1, pending_count)
        builder.repeat_launches(first_launch, cholesky.MAX_ATTEMPT_COUNT, pending_count)

    def _add_gpu_attempts(self) -> None:
        builder, tile_count = self._builder, (-(-self._size // self._tile.panel_width)) ** 2
        available_count = max(builder.get_multiprocessor_count() // self._matrix_count, 1)
        blocks_per_matrix = min(tile_count, available_count)
        self._add_start(0, None)
        builder.add_kernel(
            run_attempts,
            self._matrix_count * blocks_per_matrix,
            self._size**2,
            BLOCK_SIZE,
            workspace=self._workspace,
            even_trailing=self._trailing[0].pack_argument(),
            odd_trailing=self._trailing[1].pack_argument(),
            panels=self._panels,
            factors=self._factors,
            pivots=pack_rows(self._pivots),
            blocks_per_matrix=blocks_per_matrix,
            panel_entry_count=_GPU_PANEL_ENTRY_COUNT,
            min_step_count=_MIN_GPU_PIVOTS_PER_PANEL,
            max_step_count=_MAX_GPU_PIVOTS_PER_PANEL,
            tile=self._tile,
            lane_count=mark_constexpr(self._lane_count),
            dtype=self._out.dtype,
            **self._inputs,
        )

    def add_launches(self, raise_error: ErrorHandler) -> Factorization:
        out = self._out
        if self._builder.on_gpu:
            self._add_gpu_attempts()
        else:
            self._add_cpu_attempts()
        self._add_tiled_kernel(
            blocked_cholesky.store_factors,
            self._size,
            self._tile.lane_count,
            raise_error=raise_error,
            out=out.pack_argument(),
            factors=self._factors,
            pivots=pack_rows(self._pivots),
            stored_column_count=out.stored_column_count,
            **self._inputs,
        )
        return Factorization(out, self._pivots)


def collapse_repeated_matrices(matrices: ArraySpec) -> ArraySpec:
    """Give length 1 to each batch axis that repeats one matrix."""
    axes = zip(matrices.shape[:-2], matrices.strides, strict=False)
    batch_shape = (length if stride else min(length, 1) for length, stride in axes)
    return matrices._replace(shape=(*batch_shape, *matrices.shape[-2:]))


def add_factorization(
    builder: PlanBuilder,
    matrices: ArraySpec,
    name: str,
    tolerance: float,
    sample_dtype: DType,
    for_gradient: bool = False,
) -> Factorization:
    """Factor the non-empty batch `matrices`, which is the argument `name`, in the compute dtype.

    With `for_gradient`, the factors are in row-major order, and the pivots are always returned.
    """
    size, dtype = matrices.shape[-1], sample_dtype.compute_dtype
    out = select_right_layout(builder, matrices.shape, dtype, allows_packing=not for_gradient)
    raise_error = partial(_raise_matrix_error, name, matrices.shape, dtype, tolerance)
    inputs = {
        "matrices": pack_rows(matrices),
        "size": size,
        "tolerance": tolerance,
        # The residual variance that rounding of the matrix and of the kernel's sums can leave.
        "rounding_error": 2 * get_epsilon(matrices.dtype) + size * 2**-52,
    }
    is_gpu_full = builder.on_gpu and prod(out.batch_shape) >= _FULL_GPU_MATRIX_COUNT
    if size < (_MIN_FULL_GPU_BLOCKED_SIZE if is_gpu_full else _MIN_BLOCKED_SIZE):
        return _add_unblocked_launch(builder, out, for_gradient, raise_error, inputs)
    return _BlockedFactorization(builder, out, inputs).add_launches(raise_error)
