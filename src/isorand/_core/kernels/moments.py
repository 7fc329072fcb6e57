"""Means and variances whose bits do not depend on the device or on the division of the work.

Each strip of samples gives one `PartialMoments` for each of its slots, or one in all if there is a
single column. These are the leaves of a binary tree that merges adjacent nodes, so any aligned
power-of-two range of strips can be reduced on its own.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from isorand._core.dsl import (
    F32,
    F64,
    U32,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    fma,
    maximum,
    minimum,
    sqrt,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.memory import gather_lanes, scatter_lanes
from isorand._core.dsl.vectors import extract_lane, make_constant_vector, shuffle_lanes
from isorand._core.dtypes import FLOAT64
from isorand._core.engines.draw_layout import GROUP_SIZE
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.strips import CHUNK_ROW_COUNT, StripSampler, StripSpec
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_with_canonical_nan

FINAL_FIELDS = ("mean", "variance", "standard_error")
# A chunk's scaled sum of squares must be below this, so that a strip's fits a float64.
_MAX_SQUARE_SUMS = {F32: math.inf, F64: 2.0**900}
_MERGE_REGISTER_COUNT = 128  # enough for a GPU thread not to spill


class PartialMoments(NamedTuple):
    """The moments of some samples, as F64 values. No field overflows if the samples are finite."""

    sample_count: Value
    mean: Value
    mean_residual: Value  # the rounding error of `mean`
    deviation: Value  # the root mean square of the samples' distances from their mean


PARTIAL_BYTES = F64.size * len(PartialMoments._fields)


def _compute_scale(magnitude: Value) -> Value:
    """Return the normal power of two that brings `magnitude` nearest to [1, 2)."""
    type = magnitude.type
    exponent = (
        magnitude.bitcast_to(type.unsigned) >> type.mantissa_bits & 2 * type.exponent_bias + 1
    )
    exponent = maximum(minimum(exponent.bitcast_to(type.signed), 2 * type.exponent_bias - 1), 1)
    return _invert_scale((exponent << type.mantissa_bits).bitcast_to(type))


def _invert_scale(scale: Value) -> Value:
    """Return `1 / scale`, where both are normal powers of two."""
    type = scale.type
    bits = (2 * type.exponent_bias << type.mantissa_bits) - scale.bitcast_to(type.unsigned)
    return bits.bitcast_to(type)


def _add_exactly(a: Value, b: Value) -> tuple[Value, Value]:
    """Return `a + b` and its rounding error (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _merge_moments(a: PartialMoments, b: PartialMoments) -> PartialMoments:
    """Merge by the update of Chan, Golub and LeVeque (1979). A non-finite mean propagates."""
    scale = _compute_scale(reduce(maximum, (abs(a.mean), abs(b.mean), a.deviation, b.deviation)))
    inverse_scale, sample_count = _invert_scale(scale), a.sample_count + b.sample_count
    inverse_count = 1 / maximum(sample_count, 1)
    a_weight, b_weight = a.sample_count * inverse_count, b.sample_count * inverse_count
    (a_mean, a_residual, a_deviation), (b_mean, b_residual, b_deviation) = (
        [field * scale for field in moments[1:]] for moments in (a, b)
    )
    difference = (b_mean - a_mean) + (b_residual - a_residual)
    mean, residual = _add_exactly(a_mean, fma(difference, b_weight, a_residual))
    variance = fma(
        a_weight,
        fma(difference * b_weight, difference, a_deviation * a_deviation),
        b_weight * b_deviation * b_deviation,
    )
    is_finite = (abs(a.mean) < math.inf) & (abs(b.mean) < math.inf)
    merged = (
        sample_count,
        where(is_finite, mean * inverse_scale, a.mean + b.mean),
        residual * inverse_scale,
        sqrt(variance) * inverse_scale,
    )
    return PartialMoments._make(
        where(b.sample_count == 0, a_field, where(a.sample_count == 0, b_field, field))
        for a_field, b_field, field in zip(a, b, merged, strict=True)
    )


def _split_even_odd(value: Value) -> tuple[Value, Value]:
    if value.lane_count == 2:
        return extract_lane(value, 0), extract_lane(value, 1)
    even, odd = (shuffle_lanes(range(first, value.lane_count, 2), value) for first in range(2))
    return even, odd


def _select_median(a: Value, b: Value, c: Value) -> Value:
    return maximum(minimum(a, b), minimum(maximum(a, b), c))


class _ShiftedSums:
    """The sums of `(x - pivot) * scale` and of its square, over one result's samples in a strip.

    A chunk is summed in the samples' own precision, at three instructions each, and then added to
    float64 totals. The pivot is a typical sample, which prevents cancellation. The scale is a power
    of two, which starts at its maximum and shrinks whenever a chunk overflows.
    """

    def __init__(self, strips: StripSampler, result_index: int) -> None:
        self._strips, self._result_index = strips, result_index
        self._type: Type = strips.sample_type
        # The lanes of a group share their sums if they all belong to one column.
        self._lanes_per_leaf = GROUP_SIZE if strips.spec.is_single_column else 1
        leaf_count = strips.lane_count // self._lanes_per_leaf
        max_scale = constant(2.0 ** (self._type.exponent_bias - 1), self._type)
        self._scale = Variable.from_value(max_scale, leaf_count)
        self._pivot = Variable.from_value(constant(0, self._type), leaf_count)
        self._totals = [Variable.from_value(constant(0, F64), leaf_count) for _ in range(2)]

    def _fold_lanes(self, value: Value, operation: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes of each leaf pairwise."""
        for _ in range(self._lanes_per_leaf.bit_length() - 1):
            value = operation(*_split_even_odd(value))
        return value

    def _expand_leaves(self, value: Value) -> Value:
        return value if self._lanes_per_leaf == 1 else self._strips.expand_groups(value)

    def _split_leaf_lanes(self, row: Value) -> list[Value]:
        """Return each leaf's first lane, then each leaf's second, and so on."""
        if self._lanes_per_leaf == 1:
            return [row]
        (first, third), (second, fourth) = map(_split_even_odd, _split_even_odd(row))
        return [first, second, third, fourth]

    def _load_chunk(self, first_row: Value, volatile: bool = False) -> list[Value]:
        return [
            self._strips.load_samples(self._result_index, first_row + i, volatile)
            for i in range(CHUNK_ROW_COUNT)
        ]

    def pad_chunk(self, first_row: Value, masks: list[Value]) -> None:
        """Replace the samples outside `masks` by the pivot, which the first chunk selects."""
        rows = self._load_chunk(first_row)
        with emit_if(first_row == 0):
            # Only the first row can start with inactive lanes, so two rows hold an active one.
            row_count = 2 if self._lanes_per_leaf > 1 else CHUNK_ROW_COUNT
            samples, is_active = (
                [lane for row in values[:row_count] for lane in self._split_leaf_lanes(row)]
                for values in (rows, masks)
            )
            for i in reversed(range(len(samples) - 1)):
                samples[i] = where(is_active[i], samples[i], samples[i + 1])
            median = _select_median(
                *(where(is_active[i], samples[i], samples[0]) for i in range(-3, 0))
            )
            self._pivot.set_value(where(abs(median) < math.inf, median, 0))
        pivot = self._expand_leaves(self._pivot.get_value())
        for i, (row, mask) in enumerate(zip(rows, masks, strict=True)):
            self._strips.store_samples(self._result_index, first_row + i, where(mask, row, pivot))

    def _sum_rows(self, rows: list[Value]) -> tuple[Value, Value]:
        scale = self._scale.get_value()
        scale, shift = map(self._expand_leaves, (scale, -(self._pivot.get_value() * scale)))
        first, *others = differences = [fma(row, scale, shift) for row in rows]
        square_sum = reduce(lambda total, x: fma(x, x, total), others, first * first)
        return (
            self._fold_lanes(reduce(operator.add, differences), operator.add),
            self._fold_lanes(square_sum, operator.add),
        )

    def _shrink_scale(self, rows: list[Value], has_overflow: Value) -> None:
        magnitude = self._fold_lanes(reduce(maximum, map(abs, rows)), maximum)
        required_scale = _compute_scale(maximum(magnitude, abs(self._pivot.get_value())))
        old_scale = self._scale.get_value()
        scale = where(has_overflow, minimum(required_scale, old_scale), old_scale)
        ratio = scale.convert_to(F64) * _invert_scale(old_scale).convert_to(F64)
        total, square_total = self._totals
        total.set_value(total.get_value() * ratio)
        square_total.set_value(square_total.get_value() * ratio * ratio)
        self._scale.set_value(scale)

    def add_chunk(self, first_row: Value) -> None:
        sums = [Variable.from_value(x) for x in self._sum_rows(self._load_chunk(first_row))]
        has_overflow = ~(sums[1].get_value() < _MAX_SQUARE_SUMS[self._type])
        with emit_if(reduce_any(has_overflow), likely=False):
            # Reusing the earlier loads would make the usual path spill them.
            rows = self._load_chunk(first_row, volatile=True)
            self._shrink_scale(rows, has_overflow)
            for variable, value in zip(sums, self._sum_rows(rows), strict=True):
                variable.set_value(value)
        for total, chunk_sum in zip(self._totals, sums, strict=True):
            total.set_value(total.get_value() + chunk_sum.get_value().convert_to(F64))

    def compute_moments(self) -> PartialMoments:
        row_counts = self._fold_lanes(self._strips.count_active_rows(), operator.add)
        sample_count = row_counts.bitcast_to(U32.signed).convert_to(F64)
        divisor = maximum(sample_count, 1)
        offset, mean_square = (total.get_value() / divisor for total in self._totals)
        scale = self._scale.get_value()
        shift = (self._pivot.get_value() * scale).convert_to(F64)
        variance = fma(-offset, offset, mean_square)
        scaled_fields = (*_add_exactly(shift, offset), sqrt(where(variance < 0, 0, variance)))
        inverse_scale = _invert_scale(scale).convert_to(F64)
        return PartialMoments(sample_count, *(x * inverse_scale for x in scaled_fields))


def _load_moments(address: Value) -> PartialMoments:
    offsets = range(0, PARTIAL_BYTES, F64.size)
    return PartialMoments._make(gather_lanes(address + offset, F64) for offset in offsets)


def _store_fields(address: Value, fields: tuple[Value, ...]) -> None:
    for index, field in enumerate(fields):
        scatter_lanes(address + index * F64.size, field)


def _store_final_fields(out: Value, index: Value, moments: PartialMoments) -> None:
    sample_count, mean, _, deviation = moments
    # One sample has no sample variance: 0 times infinity is NaN.
    inverse_degrees = 1 / (sample_count - 1)
    variance = deviation * (deviation * (sample_count * inverse_degrees))
    fields = (mean, variance, deviation * sqrt(inverse_degrees))
    canonical_fields = tuple(convert_with_canonical_nan(x, FLOAT64) for x in fields)
    _store_fields(out + index * (F64.size * len(FINAL_FIELDS)), canonical_fields)


def _store_node(out: Value, index: Value, moments: PartialMoments, is_final: Value) -> None:
    """Store element `index` of `out`: `moments`, or the `FINAL_FIELDS` if `is_final` is not 0."""
    emit_if_else(
        is_final != 0,
        lambda: _store_final_fields(out, index, moments),
        lambda: _store_fields(out + index * PARTIAL_BYTES, moments),
    )


def compute_leaf_moments(context: KernelContext, spec: StripSpec) -> None:
    """Write the leaves of each strip, with the axes (batch, leaf, column, result)."""
    leaves = context.reader.read_word()
    strips = StripSampler(context, spec)
    with strips.iterate_strips():
        all_sums = [_ShiftedSums(strips, index) for index in range(spec.result_count)]
        with strips.iterate_rows(CHUNK_ROW_COUNT) as first_row:
            is_full = strips.are_rows_active(first_row + CHUNK_ROW_COUNT) & (first_row != 0)
            with emit_if(~is_full, likely=False):
                masks = [strips.get_row_mask(first_row + i) for i in range(CHUNK_ROW_COUNT)]
                for sums in all_sums:
                    sums.pad_chunk(first_row, masks)
            for sums in all_sums:
                sums.add_chunk(first_row)
        # A surplus lane duplicates the worker's last group, and stores the same values again.
        index = strips.groups.item if spec.is_single_column else strips.get_slot_index()
        for result_index, sums in enumerate(all_sums):
            address = leaves + (index * spec.result_count + result_index) * PARTIAL_BYTES
            _store_fields(address, sums.compute_moments())


def merge_tree_levels(
    context: KernelContext,
    out: Value,
    children: Value,
    child_count: Value,
    parents: Axis,
    cells: Axis,
    lane_count: int,
    group_size: int,
    is_final: Value,
) -> None:
    """Merge each `lane_count * group_size` adjacent children. A work item is an element of `out`.

    Both arrays have the axes (batch, node, cell). `group_size` must not exceed the warp size.
    """
    group = ThreadGroup(context, group_size)
    context.target.limit_registers(_MERGE_REGISTER_COUNT)
    with group.iterate_items() as item:
        node, cell = divide_index(item, cells)
        batch_index, parent = divide_index(node, parents)
        child = (parent * group.size + group.thread_rank) * lane_count
        child = child + make_constant_vector(range(lane_count), U64)
        index = (batch_index * child_count + minimum(child, child_count - 1)) * cells.length + cell
        moments = _load_moments(children + index * PARTIAL_BYTES)
        moments = moments._replace(sample_count=where(child < child_count, moments.sample_count, 0))
        for _ in range(lane_count.bit_length() - 1):
            halves = zip(*map(_split_even_odd, moments), strict=True)
            moments = _merge_moments(*map(PartialMoments._make, halves))
        for level in range(group.size.bit_length() - 1):
            sibling = group.thread_rank.convert_to(U32) ^ 1 << level
            fields = (context.target.shuffle_from_lane(field, sibling) for field in moments)
            moments = _merge_moments(moments, PartialMoments._make(fields))
        with emit_if(group.is_first_thread):
            _store_node(out, item, moments, is_final)


def merge_sibling_nodes(
    context: KernelContext, out: Value, first: Value, second: Value, is_final: Value
) -> None:
    """Merge two contiguous arrays of `PartialMoments`, element by element."""
    with context.iterate_items(1) as item:
        siblings = (_load_moments(address + item * PARTIAL_BYTES) for address in (first, second))
        _store_node(out, item, _merge_moments(*siblings), is_final)
