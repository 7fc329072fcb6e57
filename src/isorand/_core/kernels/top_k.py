"""The k largest keys of each row in descending order, with ties broken by the lower index.

An entry is a key and its index. Keys are non-negative float64 values, so they compare like their
bit patterns. Sorted runs are merged in pairs, and each merged run keeps only its first k entries.
For small k, only the k chunks with the largest maxima need sorting.
"""

import operator
from typing import NamedTuple

from isorand._core.dsl import (
    I64,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.dsl.vectors import reduce_lanes
from isorand._core.dtypes import INT64, UINT64
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.rows import ElementsArgument, Row
from isorand._core.kernels.thread_groups import SINGLE_THREAD, ThreadGroup
from isorand._core.kernels.tracing import KernelContext


class _Entries(NamedTuple):
    """The entries of one row, stored as all keys followed by all indices."""

    keys: Row
    indices: Row

    @classmethod
    def from_memory(cls, memory: Value, length: Value, row: Value) -> "_Entries":
        keys = Row(memory + 16 * length * row, INT64)
        return cls(keys, Row(keys.get_address(length), UINT64))

    def get_entry(self, entry_index: Value) -> tuple[Value, Value]:
        return self.keys.get_element(entry_index), self.indices.get_element(entry_index)

    def set_entry(self, entry_index: Value, key: Value, index: Value) -> None:
        self.keys.set_element(entry_index, key)
        self.indices.set_element(entry_index, index)


def ranks_before(a: tuple[Value, Value], b: tuple[Value, Value]) -> Value:
    """Return whether the (key, index) entry `a` sorts before `b`."""
    return a[0] + (a[1] < b[1]).convert_to(I64) > b[0]


def compute_chunk_maxima(
    context: KernelContext,
    out: Value,
    keys: Value,
    items: Value,
    chunk: Value,
    chunks: Axis,
    group_size: int,
) -> None:
    """Write an entry (maximum key, chunk index) for each chunk. A work item is one chunk."""
    group = ThreadGroup(context, group_size)
    with group.iterate_items() as item:
        row, chunk_index = divide_index(item, chunks)
        lane_count = group.get_lane_count(4 if group_size == SINGLE_THREAD else 1)
        running_max = Variable.from_value(constant(0, I64), lane_count)
        with group.iterate_range(
            chunk_index * chunk, minimum((chunk_index + 1) * chunk, items), running_max.lane_count
        ) as lane_range:
            running_max.set_value(
                maximum(
                    Row(keys + 8 * items * row, INT64).load_range(lane_range),
                    running_max.get_value(),
                )
            )
        chunk_max = group.reduce_values(running_max.get_value(), maximum)
        with emit_if(group.is_first_thread):
            _Entries.from_memory(out, chunks.length, row).set_entry(
                chunk_index, chunk_max, chunk_index
            )


def gather_candidates(
    context: KernelContext,
    out: Value,
    keys: Value,
    items: Value,
    chunk: Axis,
    entries: Axis,
    ranked: Value | None,
    ranked_length: Value,
) -> None:
    """Write the entries to sort. A work item is one entry.

    These are all keys if `ranked` is None, or else the keys of the top chunks in `ranked`.
    """
    with context.iterate_items(1) as item:
        row, entry_index = divide_index(item, entries)
        index = entry_index
        if ranked is not None:
            rank, index_in_chunk = divide_index(entry_index, chunk)
            index = (
                _Entries.from_memory(ranked, ranked_length, row).indices.get_element(rank)
                * chunk.length
                + index_in_chunk
            )
        key = load_value(keys + 8 * (items * row + minimum(index, items - 1)), I64, align=8)
        _Entries.from_memory(out, entries.length, row).set_entry(
            entry_index, where(index < items, key, -1), index
        )


def sort_runs(context: KernelContext, out: Value, source: Value, entries: Axis, run: Value) -> None:
    """Sort runs of `run` entries by computing each entry's rank. A work item is one entry."""
    group = ThreadGroup(context, 1)
    with group.iterate_items() as item:
        row, entry_index = divide_index(item, entries)
        source_entries = _Entries.from_memory(source, entries.length, row)
        run_start = entry_index & -run
        entry = source_entries.get_entry(entry_index)
        rank = Variable.from_value(constant(0, U64), group.get_lane_count(4))
        with group.iterate_range(
            run_start, minimum(run_start + run, entries.length), rank.lane_count
        ) as lane_range:
            other = (
                source_entries.keys.load_range(lane_range, -2),
                source_entries.indices.load_range(lane_range),
            )
            rank.set_value(rank.get_value() + ranks_before(other, entry).convert_to(U64))
        _Entries.from_memory(out, entries.length, row).set_entry(
            run_start + reduce_lanes(rank.get_value(), operator.add), *entry
        )


def merge_runs(
    context: KernelContext,
    out: Value,
    source: Value,
    length: Value,
    run: Value,
    top_count: Value,
    segment_length: Value,
    segments: Axis,
    pairs: Axis,
) -> None:
    """Merge pairs of sorted runs, keeping the first `top_count` entries of each result.

    A work item is one segment of a merged run. See Odeh et al., "Merge path", 2012.
    """
    with context.iterate_items(1) as item:
        pair, segment = divide_index(item, segments)
        row, pair = divide_index(pair, pairs)
        source_entries = _Entries.from_memory(source, length, row)
        start = 2 * run * pair
        first = segment * segment_length
        a_length = minimum(minimum(run, top_count), length - start)
        b_length = minimum(minimum(run, top_count), length - minimum(start + run, length))
        stop = minimum(minimum(first + segment_length, top_count), a_length + b_length)

        def is_a_first(i: Value, j: Value) -> Value:
            """Return whether entry `i` of run A is output before entry `j` of run B.

            An index past the end of its run still loads, from the memory that follows.
            """
            a, b = start + i, minimum(start + run, length) + j
            is_a_greater = Variable.from_value(
                source_entries.keys.get_element(a) > source_entries.keys.get_element(b)
            )
            with emit_if(
                source_entries.keys.get_element(a) == source_entries.keys.get_element(b),
                likely=False,
            ):
                is_a_greater.set_value(
                    ranks_before(
                        *(source_entries.get_entry(minimum(x, length - 1)) for x in (a, b))
                    )
                )
            return (i < a_length) & ((j >= b_length) | is_a_greater.get_value())

        def search_merge_path(output_count: Value) -> Variable:
            """Return how many of the first `output_count` merged entries come from run A."""
            low = Variable.from_value(output_count - minimum(output_count, b_length))
            high = Variable.from_value(minimum(output_count, a_length))
            with emit_loop() as exit_loop_unless:
                exit_loop_unless(low.get_value() < high.get_value())
                middle = (low.get_value() + high.get_value()) >> 1
                takes_more_from_a = is_a_first(middle, output_count - 1 - middle)
                low.set_value(where(takes_more_from_a, middle + 1, low.get_value()))
                high.set_value(where(takes_more_from_a, high.get_value(), middle))
            return low

        with emit_if(first < stop):
            # Each step depends on the previous one, so a CPU interleaves the merges of two halves.
            chain_count = 2 if context.target.thread_count == 1 else 1
            step_count = (stop - first + chain_count - 1) // chain_count
            chain_starts = [
                minimum(first + k * step_count, stop - step_count) for k in range(chain_count)
            ]
            a_counts = list(map(search_merge_path, chain_starts))
            with emit_range_loop(constant(0, U64), step_count) as step:
                for chain_start, a_count in zip(chain_starts, a_counts, strict=True):
                    i, entry_index = a_count.get_value(), chain_start + step
                    from_a = is_a_first(i, entry_index - i)
                    entry = source_entries.get_entry(
                        start + where(from_a, i, run + entry_index - i)
                    )
                    _Entries.from_memory(out, length, row).set_entry(start + entry_index, *entry)
                    a_count.set_value(i + from_a.convert_to(U64))


def write_indices(
    context: KernelContext,
    out: ElementsArgument,
    ranked: Value,
    length: Value,
    output_axis: Axis,
    total: Value,
) -> None:
    """Write the indices of the top entries to `out`. A work item is one output element.

    `total` is the address of a word that is 0 if the weights are invalid.
    """
    with context.iterate_items(1) as item:
        row, entry_index = divide_index(item, output_axis)
        entries = _Entries.from_memory(ranked, length, row)
        is_valid = (entries.keys.get_element(output_axis.length - 1) > 0) & (
            load_value(total, U64, align=8) != 0
        )
        index = where(is_valid, entries.indices.get_element(entry_index), -1)
        store_value(
            out.get_address(item), index.convert_to(out.dtype.storage_type), out.dtype.itemsize
        )
        context.report_error(~is_valid & (entry_index == 0), row)
