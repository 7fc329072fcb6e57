"""Weighted `choice`: find the first entry whose prefix sum exceeds a uniform threshold.

With few samples per row, each sample searches the row. With many, they share a table of the same
prefix sums, so both methods return the same indices.
"""

from isorand._core.distributions.cdf_table import (
    MULTIPLE_STEPS_FLAG,
    bisect_sums,
    extend_word,
    scale_uniform_bits,
)
from isorand._core.dsl import (
    F64,
    I64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    get_current_trace,
    minimum,
    where,
)
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.dsl.vectors import join_words
from isorand._core.dtypes import UINT64
from isorand._core.engines.sampling_context import ExactContext
from isorand._core.kernels.rows import ElementsArgument, Row, RowsArgument, SamplePositions
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.tracing import KernelContext
from isorand._core.kernels.weights import CHUNK_SIZE, RowChunks, RowWeights, rescale_sums


def summarize_chunks(
    context: KernelContext, summaries: Value, group_size: int, entries: RowsArgument, length: Value
) -> None:
    """Compute and store each `ChunkSummary`. A work item is one chunk of one row."""
    group = ThreadGroup(context, group_size)
    with group.iterate_items() as item:
        row, chunk = _compute_divmod(item, (length + CHUNK_SIZE - 1) // CHUNK_SIZE)
        chunks = RowChunks(group, RowWeights(entries, length, row), summaries, row)
        summary = chunks.compute_summary(chunk)
        with emit_if(group.is_first_thread):
            chunks.store_summary(chunk, summary)


def _compute_divmod(a: Value, b: Value) -> tuple[Value, Value]:
    return a // b, a % b


def sample_by_search(
    context: KernelContext,
    out: ElementsArgument,
    sample_positions: SamplePositions,
    rows: ElementsArgument,
    summaries: Value | None,
    tolerance: Value,
    group_size: int,
    entries: RowsArgument,
    length: Value,
) -> None:
    """Sample by searching the prefix sums of a row. A work item is one sample.

    `rows` gives each sample's row index. `summaries` is None if a row has only one chunk.
    """
    group, zero = ThreadGroup(context, group_size), constant(0, U64)
    get_current_trace().is_outlining = True
    with group.iterate_items() as sample_index:
        row = rows.gather_elements(sample_index)
        weights = RowWeights(entries, length, row)
        chunks = RowChunks(group, weights, zero if summaries is None else summaries, row)
        if summaries is None:
            row_max, chunk_sum = chunks.compute_summary(zero)
            total = rescale_sums(chunk_sum, chunks.compute_scale(row_max, row_max))
        else:
            row_max, scan = chunks.scan_chunks()
            total = scan.total
        sampler_context = ExactContext(sample_positions.get_words(sample_index), out.dtype, F64)
        threshold = scale_uniform_bits(
            total, extend_word(sampler_context, sampler_context.sample_u32())
        )
        index = Variable.from_value(zero.make_constant(-1))
        is_valid = chunks.is_valid_distribution(row_max, total, tolerance)
        with emit_if(is_valid):
            chunk, chunk_start_sum = (
                (zero, zero)
                if summaries is None
                else scan.find_partition_point(lambda x: x <= threshold)
            )
            chunk_max = row_max if summaries is None else chunks.load_summary(chunk).max_weight
            scale = chunks.compute_scale(chunk_max, row_max)
            index_in_chunk, _ = chunks.scan_entries(
                chunk, chunk_max, summaries is not None
            ).find_partition_point(lambda x: rescale_sums(x, scale) <= threshold - chunk_start_sum)
            index.set_value(chunk * CHUNK_SIZE + index_in_chunk)
        with emit_if(group.is_first_thread):
            store_value(
                out.get_address(sample_index),
                index.get_value().convert_to(out.dtype.storage_type),
                out.dtype.itemsize,
            )
            context.report_error(~is_valid, row)


def accumulate_chunk_sums(
    context: KernelContext,
    starts: Value,
    summaries: Value,
    tolerance: Value,
    group_size: int,
    entries: RowsArgument,
    length: Value,
) -> None:
    """Validate each row and compute the prefix sums of its chunks. A work item is one row.

    For each row, `starts` receives its largest weight, the prefix sum before each chunk, and its
    total. The total is 0 if the row is not a valid distribution.
    """
    group = ThreadGroup(context, group_size)
    with group.iterate_items() as row:
        chunks = RowChunks(group, RowWeights(entries, length, row), summaries, row)
        row_starts = _get_starts_row(starts, chunks, row)
        row_max, scan = chunks.scan_chunks()
        is_valid = chunks.is_valid_distribution(row_max, scan.total, tolerance)
        with scan.iterate_sums() as (lane_range, sums):
            Row(row_starts.get_address(2), UINT64).store_range(lane_range, where(is_valid, sums, 0))
        with emit_if(group.is_first_thread):
            store_value(row_starts.get_address(0), row_max, 8)
            store_value(row_starts.get_address(1), constant(0, U64), 8)
            context.report_error(~is_valid, row)


def _get_starts_row(starts: Value, chunks: RowChunks, row: Value) -> Row:
    return Row(starts + 8 * (chunks.chunk_count + 2) * row, UINT64)


def build_cdf_tables(
    context: KernelContext,
    tables: Value,
    pitch: Value,
    starts: Value,
    summaries: Value,
    group_size: int,
    entries: RowsArgument,
    length: Value,
) -> None:
    """Write the prefix sums at the start of each row's table. A work item is one chunk."""
    group = ThreadGroup(context, group_size)
    with group.iterate_items() as item:
        row, chunk = _compute_divmod(item, (length + CHUNK_SIZE - 1) // CHUNK_SIZE)
        weights = RowWeights(entries, length, row)
        chunks = RowChunks(group, weights, summaries, row)
        row_starts = _get_starts_row(starts, chunks, row)
        chunk_max = chunks.load_summary(chunk).max_weight
        scale = chunks.compute_scale(chunk_max, load_value(row_starts.get_address(0), F64, align=8))
        chunk_start_sum = row_starts.get_element(chunk + 1)
        total = row_starts.get_element(chunks.chunk_count + 1)
        with chunks.scan_entries(chunk, chunk_max).iterate_sums() as (lane_range, sums):
            prefix_sums = chunk_start_sum + rescale_sums(sums, scale)
            Row(tables + pitch * row, UINT64).store_range(
                lane_range, where(total == 0, 0, prefix_sums)
            )


def build_guide_tables(
    context: KernelContext, tables: Value, pitch: Value, length: Value, cell_bits: Value
) -> None:
    """Write the guide table that follows each row's prefix sums. A work item is one cell.

    See `distributions.cdf_table` for the table's format.
    """
    with context.iterate_items(1) as item:
        row, cell = _compute_divmod(item, (1 << cell_bits) + 1)
        sums = tables + pitch * row
        total = load_value(sums + 8 * (length - 1), U64, align=8)
        # Shift in two steps, because `cell_bits` may be 0 and a shift by 64 is undefined.
        min_threshold, max_threshold = (
            scale_uniform_bits(total, ((cell + i) << 63 - cell_bits << 1) - i) for i in range(2)
        )
        min_threshold = where(cell >> cell_bits == 0, min_threshold, total - 1)
        index = bisect_sums(sums, min_threshold, constant(0, U64), length - 1)
        cdf_value, next_cdf_value = (
            load_value(sums + 8 * minimum(index + i, length - 1), U64, align=8) for i in range(2)
        )
        boundary_word = minimum(
            cdf_value.bitcast_to(I64).convert_to(F64)
            / total.bitcast_to(I64).convert_to(F64)
            * 2**32,
            2**32 - 1,
        ).convert_to(U32)
        flagged_index = index.convert_to(U32) | where(
            next_cdf_value <= max_threshold,
            index.convert_to(U32).make_constant(MULTIPLE_STEPS_FLAG),
            0,
        )
        store_value(
            sums + 8 * (length + cell),
            join_words(
                where(total == 0, 0, boundary_word),
                where(total == 0, MULTIPLE_STEPS_FLAG, flagged_index),
            ),
            8,
        )
