"""The steps of a pivoted Cholesky factorization: select a pivot, and compute its row."""

import math
from collections.abc import Callable
from typing import NamedTuple

from isorand._core.dsl import (
    F64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    fma,
    maximum,
    minimum,
    sqrt,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.vectors import bitcast_vector, join_words, reduce_lanes, split_lanes
from isorand._core.kernels.rows import Row
from isorand._core.kernels.thread_groups import LaneRange, ThreadGroup

PIVOTED = -math.inf  # the residual variance ratio of a variable that has been a pivot
_UNROLL_COUNT = 8


def _get_float_indices(columns: LaneRange) -> Value:
    """Indices are exact in float64, which every target compares in one instruction."""
    lane_offsets = columns._replace(first=constant(0, U64)).indices.convert_to(F64)
    return columns.first.convert_to(U32).convert_to(F64) + lane_offsets


class _PivotSearch:
    """Finds the first of the variables with the largest residual variance ratio."""

    def __init__(self, group: ThreadGroup, lane_count: int) -> None:
        self._group = group
        self._max_ratios = Variable.from_value(constant(0, F64), lane_count)
        self._indices = Variable.from_value(constant(0, F64), lane_count)

    def add_ratios(self, indices: Value, ratios: Value) -> None:
        """A thread must add its `indices` in increasing order."""
        is_larger = ratios > self._max_ratios.get_value()
        for variable, x in ((self._max_ratios, ratios), (self._indices, indices)):
            variable.set_value(where(is_larger, x, variable.get_value()))

    def pop_maximum(self, step: Value) -> tuple[Value, Value]:
        """Return the index and its ratio, or 0 if none is positive. This is a barrier."""
        ratios = self._max_ratios.get_value()
        self._max_ratios.set_value(0)
        ratio = reduce_lanes(ratios, maximum)
        index = reduce_lanes(where(ratios == ratio, self._indices.get_value(), math.inf), minimum)
        low, high = split_lanes(bitcast_vector(ratio, U32), 2)
        words = high, low, ~index.convert_to(U32)
        high, low, inverted_index = self._group.select_max_tuple(words, step)
        return (~inverted_index).convert_to(U64), join_words(high, low).bitcast_to(F64)


class PivotedElimination(NamedTuple):
    """The elimination steps on `variable_count` variables of a matrix of `size`.

    The lanes of one warp past the ends of `deviations` and `ratios` must be addressable.
    """

    group: ThreadGroup
    lane_count: int
    size: Value
    variable_count: Value
    deviations: Row
    ratios: Row

    @property
    def _ratio_error(self) -> Value:
        """The rounding error of a ratio."""
        return self.size.convert_to(F64) * 2.0**-51

    def _load_ratios(self, columns: LaneRange) -> Value:
        return where(columns.valid, self.ratios.load_unmasked(columns), PIVOTED)

    def _compute_entries(
        self, columns: LaneRange, residual: Value, ratio: Value, root: Value
    ) -> tuple[Value, ...]:
        """Return the factor's entries for a pivot whose own entry is `root`, and the new ratios."""
        # A former pivot computes with 1, since a division with a 0 takes a GPU much longer.
        is_active = ratio != PIVOTED
        deviation = where(is_active, self.deviations.load_unmasked(columns), 1)
        quotient = where(is_active, residual, 1) / root

        def update_ratio(scaled: Value) -> Value:
            return fma(-scaled, scaled, ratio)

        def clamp_entries() -> tuple[Value, ...]:
            """A pivot at rounding level must not exceed a residual variance."""
            bound = sqrt(maximum(ratio, 0) + self._ratio_error) * deviation
            entry = minimum(maximum(quotient, -bound), bound)
            return entry, update_ratio(where(deviation == 0, 0, entry / deviation))

        # A ratio of at least 0 shows that the entry is within the bound, by `_ratio_error`.
        results = [Variable.from_value(x) for x in (quotient, update_ratio(quotient / deviation))]
        with emit_if(reduce_any(is_active & ~(results[1].get_value() >= 0)), likely=False):
            for variable, value in zip(results, clamp_entries(), strict=True):
                variable.set_value(value)
        return where(is_active, results[0].get_value(), 0), results[1].get_value()

    def eliminate_pivots(
        self,
        max_pivot_count: Value,
        compute_residual: Callable[[Value, LaneRange, Value], Value],
        store_entries: Callable[[Value, LaneRange, Value], None],
        record_pivot: Callable[[Value, Value], None],
    ) -> Value:
        """Eliminate until all ratios are at rounding level, and return the number of pivots.

        `compute_residual(pivot, columns, step)` returns the pivot's row after `step` steps.
        `store_entries(step, columns, entries)` stores the factor's row, and one thread calls
        `record_pivot(step, pivot)`.
        """
        group, pivot_count = self.group, Variable.from_value(constant(0, U64))
        search = _PivotSearch(group, self.lane_count)
        with group.iterate_warp_ranges(self.variable_count, self.lane_count) as columns:
            search.add_ratios(_get_float_indices(columns), self._load_ratios(columns))
        with emit_loop() as exit_loop_unless:
            step = pivot_count.get_value()
            exit_loop_unless(step < max_pivot_count)
            pivot, pivot_ratio = search.pop_maximum(step)
            exit_loop_unless(pivot_ratio > self._ratio_error)
            root = sqrt(pivot_ratio) * self.deviations.get_element(pivot)
            with group.iterate_warp_ranges(self.variable_count, self.lane_count) as columns:
                residual = compute_residual(pivot, columns, step)
                indices = _get_float_indices(columns)
                is_pivot = indices == pivot.convert_to(U32).convert_to(F64)
                ratio = where(is_pivot, PIVOTED, self._load_ratios(columns))
                entry, ratio = self._compute_entries(columns, residual, ratio, root)
                store_entries(step, columns, where(is_pivot, root, entry))
                self.ratios.store_range(columns, ratio)
                search.add_ratios(indices, ratio)
            with emit_if(group.is_first_thread):
                record_pivot(step, pivot)
            pivot_count.set_value(step + 1)
        group.synchronize_threads()
        return pivot_count.get_value()


def select_unroll_count(group: ThreadGroup) -> int:
    """Return the number of rows of F whose loads should overlap in an elimination step."""
    return _UNROLL_COUNT if group.size > 1 else 1
