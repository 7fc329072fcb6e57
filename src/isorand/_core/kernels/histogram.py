"""Histograms of caller-supplied uniforms, with one bin for each interval of a CDF."""

from isorand._core.dsl import (
    F64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    minimum,
    where,
)
from isorand._core.dsl.memory import update_atomically
from isorand._core.dsl.vectors import extract_lane
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.rows import RowsArgument
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.tracing import KernelContext

MAX_LOCAL_BINS = 4096  # the capacity of a worker's local histogram


def initialize_histogram(
    context: KernelContext, out: RowsArgument, cdf: RowsArgument, categories: Axis, tolerance: Value
) -> None:
    """Validate `cdf` and set `out` to zero. A work item is one category of one row."""
    with context.iterate_items(1) as item:
        row, k = divide_index(item, categories)
        current_cdf, previous_cdf = (
            cdf[row].get_element(x).convert_to(F64) for x in (k, k - minimum(k, 1))
        )
        ends_at_one = (k + 1 < categories.length) | (abs(current_cdf - 1) <= tolerance)
        context.report_error(
            ~((current_cdf >= previous_cdf) & (current_cdf >= 0) & ends_at_one), row
        )
        out[row].set_element(k, constant(0, out.dtype.storage_type))


def accumulate_histogram(
    context: KernelContext,
    out: RowsArgument,
    cdf: RowsArgument,
    uniforms: RowsArgument,
    length: Value,
    uniform_count: Value,
    segment_length: Value,
    segments: Axis,
    uses_local_bins: bool,
) -> None:
    """Count each uniform in the bin of its CDF interval. A work item is a segment of a row.

    With `uses_local_bins`, a worker fills a local histogram and then adds that to `out`.
    """
    group = ThreadGroup(context, BLOCK_SIZE if uses_local_bins else 1)
    one = constant(1, out.dtype.storage_type)
    bins = group.block.allocate_buffer("bins", U32, MAX_LOCAL_BINS)
    lane_count = group.get_lane_count(4 if uses_local_bins else 1)
    with group.iterate_items() as item:
        row, segment = divide_index(item, segments)
        cdf_row, counts = cdf[row], out[row]
        cdf_max = cdf_row.get_element(length - 1).convert_to(F64)
        if uses_local_bins:
            with group.iterate_range(0, length, 1) as lane_range:
                bins.store_value(lane_range.first, constant(0, U32))
            group.synchronize_threads()
        with group.iterate_range(
            segment * segment_length,
            minimum((segment + 1) * segment_length, uniform_count),
            lane_count,
        ) as lane_range:
            u = uniforms[row].load_range(lane_range).convert_to(F64)
            is_valid = (u >= 0) & (u <= 1)
            context.report_error(~is_valid, row)
            # Binary search for the first CDF value above u. If u >= cdf_max, it finds the first
            # value that equals cdf_max.
            k = Variable.from_value(constant(0, U64), lane_count)
            remaining = Variable.from_value(length)
            with emit_loop() as exit_loop_unless:
                exit_loop_unless(remaining.get_value() > 1)
                half = remaining.get_value() >> 1
                cdf_value = cdf_row.get_element(k.get_value() + half - 1).convert_to(F64)
                k.set_value(
                    k.get_value() + where((cdf_value <= u) & (cdf_value < cdf_max), half, 0)
                )
                remaining.set_value(remaining.get_value() - half)
            for i in range(lane_count):
                with emit_if(extract_lane(is_valid & lane_range.valid, i)):
                    if uses_local_bins:
                        group.block.add_atomically(
                            bins, extract_lane(k.get_value(), i), constant(1, U32)
                        )
                    else:
                        update_atomically(
                            "add", counts.get_address(extract_lane(k.get_value(), i)), one
                        )
        if uses_local_bins:
            group.synchronize_threads()
            with group.iterate_range(0, length, 1) as lane_range:
                update_atomically(
                    "add",
                    counts.get_address(lane_range.first),
                    bins.load_value(lane_range.first).convert_to(one.type),
                )
