"""Normalizing rows of gamma variates to sum to 1. A negative input is a variate's logarithm."""

import math
import operator
from enum import Enum

from isorand._core.dsl import (
    F64,
    I32,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    get_current_trace,
    maximum,
    minimum,
    update_masked_lanes,
    where,
)
from isorand._core.dsl.values import bit_length
from isorand._core.dsl.vectors import make_constant_vector
from isorand._core.dtypes import FLOAT64, DType
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.rows import Row, RowsArgument
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD, ThreadGroup
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_to_storage, get_invalid_sentinel
from isorand._core.math.exponential import exp
from isorand._core.math.logarithm import LN_2


class SegmentStage(Enum):
    """The launches that normalize a row which several GPU blocks share, in order."""

    MAXIMUM, SUM, DIVISION = range(3)


def _scale_variate(x: Value, row_max: Value) -> Value:
    """Return the variate `x`, times a common factor that brings the row's maximum near 1.

    The factor is a power of two unless every entry of the row is a logarithm.
    """
    x, exponent = x.convert_to(F64), 0x7FF - (row_max.bitcast_to(U64) >> 52 & 0x7FF)
    log_scale = (exponent - 0x3FF).convert_to(I32).convert_to(F64) * LN_2
    scaled = x * (exponent << 52).bitcast_to(F64)
    return update_masked_lanes(
        x < 0, lambda: exp(x + where(row_max > 0, log_scale, -row_max)), scaled
    )


def _compute_max(group: ThreadGroup, row: Row, length: Value, lane_count: int) -> Value:
    """If `lane_count` is 1, `row.address` may be a vector with one row for each lane."""
    vector_width = max(lane_count, row.address.lane_count)
    running_max = Variable.from_value(constant(-math.inf, F64), vector_width)
    with group.iterate_range(0, length, lane_count) as lane_range:
        # The NaN that an invalid alpha produces becomes +inf.
        x = minimum(row.load_range(lane_range, -math.inf).convert_to(F64), math.inf)
        running_max.set_value(maximum(x, running_max.get_value()))
    result = running_max.get_value()
    return group.reduce_values(result, maximum) if lane_count > 1 else result


def _sum_parts(
    group: ThreadGroup, row: Row, length: Value, lane_count: int, row_max: Value, term_count: Value
) -> list[Value]:
    """Return the sums of the high and of the low parts of the scaled variates in `row`.

    They are exact, and remain so if they are added to others of `term_count` variates in all.
    """
    # Adding and subtracting these constants splits a term below 4 into the two parts.
    coarse = (0x3FF + 3 + bit_length(term_count) << 52).bitcast_to(F64)
    fine = coarse * coarse * 2.0**-55
    vector_width = max(lane_count, row.address.lane_count)
    sums = [Variable.from_value(constant(0, F64), vector_width) for _ in range(2)]
    with group.iterate_range(0, length, lane_count) as lane_range:
        remainder = _scale_variate(row.load_range(lane_range), row_max)
        for total, rounding_constant in zip(sums, (coarse, fine * 1.5), strict=True):
            part = remainder + rounding_constant - rounding_constant
            total.set_value(total.get_value() + part)
            remainder = remainder - part
    results = [total.get_value() for total in sums]
    return [group.reduce_values(x, operator.add) for x in results] if lane_count > 1 else results


def _compute_max_and_sum(
    group: ThreadGroup, row: Row, length: Value, lane_count: int
) -> tuple[Value, Value]:
    """Return the maximum of `row` and the sum of its scaled variates."""
    row_max = _compute_max(group, row, length, lane_count)
    high, low = _sum_parts(group, row, length, lane_count, row_max, length)
    return row_max, high + low


def _normalize_variate(x: Value, row_max: Value, total: Value, dtype: DType) -> Value:
    element = convert_to_storage(minimum(_scale_variate(x, row_max) / total, 1), dtype)
    return where(abs(row_max) < math.inf, element, get_invalid_sentinel(dtype))


def _store_normalized(
    group: ThreadGroup, out: Row, variates: Row, length: Value, row_max: Value, total: Value
) -> None:
    with group.iterate_range(0, length, group.get_lane_count(2)) as lane_range:
        x = variates.load_range(lane_range)
        out.store_range(lane_range, _normalize_variate(x, row_max, total, out.dtype))


def normalize_rows(
    context: KernelContext,
    out: RowsArgument,
    variates: RowsArgument,
    entries: Axis,
    group_size: int,
) -> None:
    """Divide each row by its sum. A work item is one row. `out` may alias `variates`."""
    group, get_current_trace().is_outlining = ThreadGroup(context, group_size), True
    with group.iterate_items() as row:
        row_max, total = _compute_max_and_sum(
            group, variates[row], entries.length, group.get_lane_count(2)
        )
        _store_normalized(group, out[row], variates[row], entries.length, row_max, total)
        with emit_if(group.is_first_thread):
            context.report_error(~(abs(row_max) < math.inf), row)


def normalize_segments(
    context: KernelContext,
    out: RowsArgument,
    variates: RowsArgument,
    summaries: Value,
    length: Value,
    segments: Axis,
    segment_length: Value,
    stage: SegmentStage,
) -> None:
    """Run one stage of `normalize_rows`. A work item is one segment of a row, for a GPU block.

    For each row, `summaries` has the segments' maxima, then their high and their low sums.
    """
    group, get_current_trace().is_outlining = ThreadGroup(context, BLOCK_SIZE), True
    lane_count, segment_count = group.get_lane_count(4), segments.length
    with group.iterate_items() as item:
        row, segment = divide_index(item, segments)
        start = segment * segment_length
        element_count = minimum(length - start, segment_length)
        source, destination = (x.skip_elements(start) for x in (variates[row], out[row]))
        maxima, *sums = (
            Row(summaries + 8 * (3 * row + i) * segment_count, FLOAT64) for i in range(3)
        )
        if stage is SegmentStage.MAXIMUM:
            segment_max = _compute_max(group, source, element_count, lane_count)
            maxima.set_element(segment, segment_max, group.is_first_thread)
            return
        row_max = _compute_max(group, maxima, segment_count, lane_count)
        if stage is SegmentStage.SUM:
            parts = _sum_parts(group, source, element_count, lane_count, row_max, length)
            for summary, part in zip(sums, parts, strict=True):
                summary.set_element(segment, part, group.is_first_thread)
            return
        high, low = (_sum_row(group, summary, segment_count) for summary in sums)
        _store_normalized(group, destination, source, element_count, row_max, high + low)
        with emit_if(group.is_first_thread):
            context.report_error(~(abs(row_max) < math.inf), row)


def _sum_row(group: ThreadGroup, row: Row, length: Value) -> Value:
    total = Variable.from_value(constant(0, F64))
    with group.iterate_range(0, length, 1) as lane_range:
        total.set_value(total.get_value() + row.load_range(lane_range))
    return group.reduce_values(total.get_value(), operator.add)


def normalize_short_rows(
    context: KernelContext, out: RowsArgument, variates: RowsArgument, entries: Axis
) -> None:
    """Like `normalize_rows`, but with one row for each CPU lane or GPU thread."""
    target, get_current_trace().is_outlining = context.target, True
    lane_id = (target.get_thread_id() % target.warp_size).convert_to(U64)
    lane_count = min(target.get_lane_count(1), 8)
    start = context.start + target.get_thread_id().convert_to(U64) - lane_id
    with emit_range_loop(start, context.stop, target.thread_count * lane_count) as first:
        rows = first + make_constant_vector(range(lane_count), U64)
        thread_rows = minimum(rows + lane_id, context.stop - 1)
        max_and_sum = _compute_max_and_sum(
            ThreadGroup(context, SINGLE_THREAD), variates[thread_rows], entries.length, 1
        )
        context.report_error(~(abs(max_and_sum[0]) < math.inf), thread_rows)
        # A warp writes its rows in memory order, because storing part of a sector costs as much as
        # storing all of it.
        target.synchronize_warp()
        with emit_range_loop(
            lane_id, entries.length * target.warp_size, target.warp_size
        ) as element_index:
            owner_lane_id, column = (
                divide_index(element_index, entries)
                if target.warp_size > 1
                else (lane_id, element_index)
            )
            row_max, total = (
                target.shuffle_from_lane(x, owner_lane_id.convert_to(U32)) for x in max_and_sum
            )
            with emit_if(first + owner_lane_id < context.stop):
                row = minimum(rows + owner_lane_id, context.stop - 1)
                out[row].set_element(
                    column,
                    _normalize_variate(
                        variates[row].get_element(column), row_max, total, out.dtype
                    ),
                )
