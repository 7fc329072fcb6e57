"""A pivoted Cholesky factorization with a fixed summation order, and its kernel for small sizes.

It computes F'F = A + diag(shifts). Row j of F belongs to pivot j; columns are not permuted.

Pivots and residuals are relative to each variable's own variance, so they do not depend on its
units. Shifts are 0 unless A fails that test, as a matrix with absolute rounding errors does: a
Gaussian-process posterior is the small difference of two large matrices.
"""

import math
from typing import NamedTuple

from isorand._core.dsl import (
    BOOL,
    F64,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    maximum,
    minimum,
    sqrt,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dtypes import FLOAT64, UINT64, DType
from isorand._core.kernels.matrix_tiles import accumulate_products
from isorand._core.kernels.pivoted_elimination import (
    PIVOTED,
    PivotedElimination,
    select_unroll_count,
)
from isorand._core.kernels.rows import Row, RowsArgument
from isorand._core.kernels.thread_groups import LaneRange, ThreadGroup
from isorand._core.kernels.tracing import KernelContext

DEFAULT_TOLERANCE = 1e-8  # NumPy's default `tol`
# A status is `error * size**2 + row * size + column`, so the minimum is the first invalid entry.
# A kernel reports `matrix_index * NO_ERROR * size**2 + status`.
NOT_FINITE, NOT_SYMMETRIC, NOT_SEMIDEFINITE, NO_ERROR = range(4)
_SHIFT_GROWTH = 16  # ratio of the shift scales of consecutive attempts
# The shift scale is 0, then `size * 16**k / 2**52` until it exceeds `size` at k = 14. An unchecked
# matrix that fails all of those is factored once more without shifts.
MAX_ATTEMPT_COUNT = 17
_REGISTER_COUNT = 128  # two GPU blocks then fit a multiprocessor


class CovarianceMatrix(NamedTuple):
    """One matrix A of a batch, with the rules that validate it."""

    rows: RowsArgument
    matrix_index: Value
    size: Value
    # If infinite, every finite matrix is valid, and one that `DEFAULT_TOLERANCE` rejects gets its
    # unshifted factor.
    requested_tolerance: Value
    rounding_error: Value  # the relative rounding error of an entry
    max_variance: Value

    @property
    def is_unchecked(self) -> Value:
        return self.requested_tolerance == math.inf

    @property
    def tolerance(self) -> Value:
        return where(self.is_unchecked, DEFAULT_TOLERANCE, self.requested_tolerance)

    def get_row(self, i: Value) -> Row:
        return self.rows[self.matrix_index * self.size + i]

    def load_variance(self, i: Value) -> Value:
        return self.get_row(i).get_element(i).convert_to(F64)

    def load_shifted_row(self, i: Value, columns: LaneRange, shifts: Row) -> Value:
        """Return row i of A + diag(shifts)."""
        entry = self.get_row(i).load_range(columns).convert_to(F64)
        return where(columns.indices == i, entry + shifts.get_element(i), entry)

    def get_transposed_rows(self, columns: LaneRange) -> Row:
        """Return the rows whose indices are `columns`, one in each lane."""
        return self.get_row(minimum(columns.indices, self.size - 1))

    def compute_max_variance(self, group: ThreadGroup) -> Value:
        running_max = Variable.from_value(constant(0, F64))
        with group.iterate_range(0, self.size, 1) as lane_range:
            variance = self.load_variance(lane_range.first)
            running_max.set_value(maximum(variance, running_max.get_value()))
        return group.reduce_values(running_max.get_value(), maximum)

    def compute_error_bound(self, magnitude: Value, multiple: Value | float) -> Value:
        """Return the absolute error that is tolerated in an entry of `magnitude`.

        The terms are `multiple` times NumPy's bound; the rounding error of `size` terms; and an
        error that is negligible relative to both the largest variance and the entry. Float32
        rounding counts only up to unit scale, or it would hide an indefinite block of small
        variances next to large ones.
        """
        tolerance = self.tolerance * multiple
        input_rounding = minimum(self.rounding_error, 2.0**-22) * minimum(self.max_variance, 1)
        rounding = self.size.convert_to(F64) * maximum(input_rounding, self.max_variance * 2.0**-52)
        negligible = minimum(magnitude * 2.0**-12, tolerance * self.max_variance)
        return (magnitude + 1) * tolerance + rounding + negligible

    def compute_residual_bound(self, scale: Value) -> Value:
        """`scale` is the product of the standard deviations of an entry's row and column."""
        rounding = minimum(16 * sqrt(self.size.convert_to(F64)) * self.rounding_error, 0.05)
        relative_bound = scale * maximum(self.tolerance, rounding)
        # Next to a variance of 0, only an absolute bound is meaningful.
        return where(scale == 0, self.max_variance * self.rounding_error, relative_bound)

    def encode_status(self, error: int, mask: Value, i: Value, columns: LaneRange) -> Value:
        """Return each lane's status, for `error` in the lanes of `mask`."""
        code = columns.indices + (self.size * error + i) * self.size
        return where(mask & columns.valid, code, self.get_min_status(NO_ERROR))

    def get_min_status(self, error: int) -> Value:
        return self.size * self.size * error

    def validate_entries(
        self,
        i: Value,
        columns: LaneRange,
        entries: tuple[Value, Value],
        scale: Value,
        dtype: DType,
    ) -> Value:
        """Return each lane's status. `entries` are A[i, columns] and A[columns, i]."""
        entry, transposed = entries
        magnitude = maximum(scale, maximum(abs(entry), abs(transposed)))
        bound = maximum(
            self.compute_residual_bound(scale), self.compute_error_bound(magnitude, 2.0)
        )
        return minimum(
            self.encode_status(NOT_FINITE, ~(abs(entry) <= dtype.max_value), i, columns),
            self.encode_status(NOT_SYMMETRIC, abs(entry - transposed) > bound, i, columns),
        )

    def validate_residual(
        self, i: Value, columns: LaneRange, residual: Value, scale: Value
    ) -> Value:
        """Return each lane's status, for row i of A + diag(shifts) - F'F."""
        is_within_bound = abs(residual) <= self.compute_residual_bound(scale)
        return self.encode_status(NOT_SEMIDEFINITE, ~is_within_bound, i, columns)

    def needs_retry(self, status: Value, is_at_limit: Value, was_at_limit: Value) -> Value:
        """The limits are `Diagonal.start_attempt`'s results for the last two attempts."""
        is_indefinite = (status >= self.get_min_status(NOT_SEMIDEFINITE)) & (
            status < self.get_min_status(NO_ERROR)
        )
        return is_indefinite & ~was_at_limit & (self.is_unchecked | ~is_at_limit)

    def compute_next_shift_scale(self, shift_scale: Value, is_at_limit: Value) -> Value:
        next_scale = maximum(shift_scale * _SHIFT_GROWTH, self.size.convert_to(F64) * 2.0**-52)
        return where(is_at_limit, 0, next_scale)

    def report_status(self, context: KernelContext, status: Value, is_reporter: Value) -> Value:
        """Report the final `status` if it is an error. Return whether the matrix is valid."""
        no_error = self.get_min_status(NO_ERROR)
        is_valid = status >= where(self.is_unchecked, self.get_min_status(NOT_SYMMETRIC), no_error)
        context.report_error(~is_valid & is_reporter, self.matrix_index * no_error + status)
        return is_valid


class Diagonal(NamedTuple):
    """The float64 vectors of an attempt, with an element for each variable."""

    deviations: Row  # standard deviations, including the shifts
    ratios: Row  # residual variances over variances
    shifts: Row

    @classmethod
    def from_address(cls, address: Value, size: Value) -> "Diagonal":
        return cls._make(Row(address + 8 * size * i, FLOAT64) for i in range(len(cls._fields)))

    def start_attempt(
        self, group: ThreadGroup, matrix: CovarianceMatrix, shift_scale: Value
    ) -> Value:
        """Set shifts proportional to `shift_scale`, each up to its limit.

        Return whether all are at their limits. NumPy bounds the error of each entry, so a shift
        of over `size` times that bound makes every matrix that it accepts positive definite.
        """
        is_below_limit, size = Variable.from_value(constant(0, U64)), matrix.size.convert_to(F64)
        with group.iterate_range(0, matrix.size, 1) as lane_range:
            variance = matrix.load_variance(lane_range.first)
            limit = matrix.compute_error_bound(abs(variance), size + 1)
            limit = where(variance < -matrix.compute_error_bound(abs(variance), 2.0), 0, limit)
            shift = minimum(shift_scale * (minimum(matrix.max_variance, 1) + abs(variance)), limit)
            shift = where(shift_scale > size, limit, shift)
            self.shifts.store_range(lane_range, shift)
            self.deviations.store_range(lane_range, sqrt(maximum(variance + shift, 0)))
            self.ratios.store_range(lane_range, (variance + shift > 0).convert_to(F64))
            is_below_limit.set_value(
                maximum((shift < limit).convert_to(U64), is_below_limit.get_value())
            )
        group.synchronize_threads()
        return group.reduce_values(is_below_limit.get_value(), maximum) == 0

    def load_scale(self, i: Value, columns: LaneRange) -> Value:
        return self.deviations.load_range(columns) * self.deviations.get_element(i)


class _UnblockedCholesky:
    """Computes each row of F from all earlier rows, which must fit in the cache to be fast."""

    def __init__(
        self, group: ThreadGroup, matrix: CovarianceMatrix, workspace: Value, lane_count: int
    ) -> None:
        self._group, self._matrix, self._lane_count = group, matrix, lane_count
        self._workspace, size = workspace, matrix.size
        self.diagonal = Diagonal.from_address(workspace + 8 * size * size, size)

    def get_factor_row(self, j: Value) -> Row:
        return Row(self._workspace + 8 * self._matrix.size * j, FLOAT64)

    def _compute_residual(self, i: Value, columns: LaneRange, rank: Value) -> Value:
        """Return row i of A + diag(shifts) - F'F, for the first `rank` rows of F."""
        return accumulate_products(
            [self._matrix.load_shifted_row(i, columns, self.diagonal.shifts)],
            lambda j: [self.get_factor_row(j).get_element(i)],
            lambda j: -self.get_factor_row(j).load_unmasked(columns),
            constant(0, U64),
            rank,
            select_unroll_count(self._group),
        )[0]

    def compute_factor(self, pivots: Row | None) -> Value:
        """Return the rank."""
        size, (deviations, ratios, _) = self._matrix.size, self.diagonal
        steps = PivotedElimination(self._group, self._lane_count, size, size, deviations, ratios)
        return steps.eliminate_pivots(
            size,
            self._compute_residual,
            lambda j, columns, entries: self.get_factor_row(j).store_range(columns, entries),
            pivots.set_element if pivots else lambda *_: None,
        )

    def compute_status(self, rank: Value, dtype: DType) -> Value:
        """Validate A and the residual of the current factor, and return the first error."""
        matrix, diagonal = self._matrix, self.diagonal
        status = Variable.from_value(matrix.get_min_status(NO_ERROR), self._lane_count)
        with self._group.iterate_range(0, matrix.size, self._lane_count) as columns:
            transposed_rows = matrix.get_transposed_rows(columns)
            with emit_range_loop(constant(0, U64), matrix.size) as i:
                entry = matrix.get_row(i).load_range(columns).convert_to(F64)
                entries = entry, transposed_rows.gather_from_rows(i).convert_to(F64)
                with emit_if(needs_validation(columns, entries, dtype), likely=False):
                    scale = diagonal.load_scale(i, columns)
                    entry_status = matrix.validate_entries(i, columns, entries, scale, dtype)
                    status.set_value(minimum(entry_status, status.get_value()))
                with emit_if(diagonal.ratios.get_element(i) != PIVOTED):
                    residual = self._compute_residual(i, columns, rank)
                    scale = diagonal.load_scale(i, columns)
                    residual_status = matrix.validate_residual(i, columns, residual, scale)
                    status.set_value(minimum(residual_status, status.get_value()))
        self._group.synchronize_threads()
        return self._group.reduce_values(status.get_value(), minimum)


def needs_validation(columns: LaneRange, entries: tuple[Value, Value], dtype: DType) -> Value:
    """Return whether any entry is not finite, or differs in any bit from its transposed entry."""
    entry, transposed = entries
    is_different = entry.bitcast_to(U64) != transposed.bitcast_to(U64)
    return reduce_any((is_different | ~(abs(entry) <= dtype.max_value)) & columns.valid)


def factor_small_matrices(
    context: KernelContext,
    out: Value,
    pivots: Value | None,
    workspace: Value,
    matrices: RowsArgument,
    size: Value,
    tolerance: Value,
    rounding_error: Value,
    dtype: DType,
    group_size: int,
    lane_count: int,
) -> None:
    """Write contiguous factors, retrying each with growing diagonal shifts if it is indefinite.

    A work item is one matrix. Each thread group has `size + len(Diagonal._fields)` rows of
    `workspace`. The factor of an invalid matrix is NaN. `pivots` receives each pivot's column,
    and 0 for the rows past the rank.
    """
    context.target.limit_registers(_REGISTER_COUNT)
    group, thread_count = ThreadGroup(context, group_size), context.target.thread_count
    group_index = context.worker_id * (thread_count // group.size) + (
        context.target.get_thread_id() // group.size
    ).convert_to(U64)
    workspace = workspace + group_index * (8 * size * (size + len(Diagonal._fields)))
    with group.iterate_items() as item:
        matrix = CovarianceMatrix(matrices, item, size, tolerance, rounding_error, constant(0, F64))
        matrix = matrix._replace(max_variance=matrix.compute_max_variance(group))
        solver = _UnblockedCholesky(group, matrix, workspace, lane_count)
        pivot_row = None if pivots is None else Row(pivots + 8 * size * item, UINT64)
        shift_scale = Variable.from_value(constant(0, F64))
        was_at_limit = Variable.from_value(constant(False, BOOL))
        with emit_loop() as exit_loop_unless:
            is_at_limit = solver.diagonal.start_attempt(group, matrix, shift_scale.get_value())
            rank = solver.compute_factor(pivot_row)
            status = solver.compute_status(rank, dtype)
            exit_loop_unless(matrix.needs_retry(status, is_at_limit, was_at_limit.get_value()))
            shift_scale.set_value(
                matrix.compute_next_shift_scale(shift_scale.get_value(), is_at_limit)
            )
            was_at_limit.set_value(is_at_limit)
        is_valid = matrix.report_status(context, status, group.is_first_thread)
        with (
            emit_range_loop(constant(0, U64), size) as j,
            group.iterate_range(0, size, lane_count) as columns,
        ):
            entry = where(j < rank, solver.get_factor_row(j).load_range(columns), 0)
            entry = where(is_valid, entry, math.nan).convert_to(dtype.storage_type)
            Row(out + dtype.itemsize * size * (item * size + j), dtype).store_range(columns, entry)
        if pivot_row:
            with group.iterate_range(rank, size, 1) as lane_range:
                pivot_row.store_range(lane_range, constant(0, U64))
