"""The k largest random keys of each long row in descending order, by a bucket sort.

A histogram of the keys' exponents gives each binade's range of ranks. Interpolating in that range
estimates a key's rank, which is its bucket. Keys are p / E for an exponential E, so their density
is smooth within a binade whatever the weights are, and a bucket holds about one key. The keys are
counted, scattered to their buckets, and ranked within them by comparison.

Bins are in descending order of keys. A row's `bin_starts[b]` is the number of keys before bin b.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from isorand._core.dsl import (
    I64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    minimum,
    where,
)
from isorand._core.dsl.memory import load_value, store_value, update_atomically
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.rows import ElementsArgument, Row, RowsArgument
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import LaneRange, PrefixScan, ThreadGroup
from isorand._core.kernels.top_k import ranks_before
from isorand._core.kernels.tracing import KernelContext

BIN_COUNT = 2048  # one for each float64 exponent


def _get_bin(key: Value) -> Value:
    return BIN_COUNT - 1 - (key.bitcast_to(U64) >> 52)


class _Candidates(NamedTuple):
    """The positive keys of one row whose bin starts before rank `top_count`."""

    keys: Row
    item_count: Value
    top_count: Value
    bin_starts: Row | None  # None selects every positive key
    maxima: Row | None  # the largest key of each chunk; None if each key is a chunk
    chunk_length: Value

    def _is_candidate(self, key: Value) -> Value:
        if self.bin_starts is None:
            return key > 0
        bin_start = self.bin_starts.get_element(_get_bin(key)).convert_to(U64)
        return (key > 0) & (bin_start < self.top_count)

    @contextmanager
    def iterate_chunk(self, chunk: Value) -> Iterator[tuple[Value, Value]]:
        """Emit the `with` block for each candidate in `chunk`, and yield its key and index."""
        if self.maxima is None:
            key = self.keys.get_element(chunk)
            with emit_if(self._is_candidate(key)):
                yield key, chunk
            return
        start = chunk * self.chunk_length
        with (
            emit_if(self._is_candidate(self.maxima.get_element(chunk)), likely=False),
            emit_range_loop(start, minimum(start + self.chunk_length, self.item_count)) as index,
            self._replace(maxima=None).iterate_chunk(index) as entry,
        ):
            yield entry


def _get_bucket(key: Value, bin_starts: Row, bucket_count: Value) -> Value:
    """Return an estimate of the rank of the positive `key`. It never increases with `key`."""
    start, stop = (bin_starts.get_element(_get_bin(key) + i).convert_to(U64) for i in range(2))
    fraction = (~key >> 20).convert_to(U32).convert_to(U64)
    return minimum(start + (fraction * (stop - start) >> 32), bucket_count - 1)


def clear_counters(context: KernelContext, out: Value) -> None:
    """Set each U32 of `out` to zero. A work item is one of them."""
    with context.iterate_items(1) as item:
        store_value(out + 4 * item, constant(0, U32), 4)


def count_exponents(
    context: KernelContext,
    out: RowsArgument,
    keys: RowsArgument,
    item_count: Value,
    top_count: Value,
    bin_starts: RowsArgument | None,
    maxima: RowsArgument | None,
    chunk_length: Value,
    chunk_count: Value,
    segment_length: Value,
    segments: Axis,
) -> None:
    """Add each candidate in bin b to `out[b + 1]`. A work item is `segment_length` chunks."""
    group = ThreadGroup(context, BLOCK_SIZE)
    histogram = group.block.allocate_buffer("exponents", U32, BIN_COUNT)
    with group.iterate_items() as item:
        row, segment = divide_index(item, segments)
        starts, chunk_maxima = (x[row] if x else None for x in (bin_starts, maxima))
        candidates = _Candidates(
            keys[row], item_count, top_count, starts, chunk_maxima, chunk_length
        )
        # Each thread clears the bins that it reads below, so no barrier is needed between items.
        with group.iterate_range(0, constant(BIN_COUNT, U64), 1) as bins:
            histogram.store_value(bins.first, constant(0, U32))
        group.synchronize_threads()
        start = segment * segment_length
        with (
            group.iterate_range(start, minimum(start + segment_length, chunk_count), 1) as chunks,
            candidates.iterate_chunk(chunks.first) as (key, _),
        ):
            group.block.add_atomically(histogram, _get_bin(key), constant(1, U32))
        group.synchronize_threads()
        with group.iterate_range(0, constant(BIN_COUNT - 1, U64), 1) as bins:
            count = histogram.load_value(bins.first)
            with emit_if(count != 0, likely=False):
                update_atomically("add", out[row].get_address(bins.first + 1), count)


def _sum_counts(group: ThreadGroup, counts: Row, start: Value, stop: Value) -> Value:
    total = Variable.from_value(constant(0, U32), group.get_lane_count(1))
    with group.iterate_range(start, stop, total.lane_count) as lane_range:
        total.set_value(total.get_value() + counts.load_range(lane_range))
    return group.reduce_values(total.get_value(), operator.add)


def sum_tiles(
    context: KernelContext,
    out: RowsArgument,
    counts: RowsArgument,
    length: Value,
    tile_length: Value,
    tiles: Axis,
) -> None:
    """Write the sum of each tile of `counts`. A work item is one tile of one row."""
    group = ThreadGroup(context, BLOCK_SIZE)
    with group.iterate_items() as item:
        row, tile = divide_index(item, tiles)
        start = tile * tile_length
        total = _sum_counts(group, counts[row], start, minimum(start + tile_length, length))
        with emit_if(group.is_first_thread):
            out[row].set_element(tile, total)


def accumulate_tiles(
    context: KernelContext,
    counts: RowsArgument,
    tile_sums: RowsArgument,
    length: Value,
    tile_length: Value,
    tiles: Axis,
) -> None:
    """Replace `counts` by their inclusive prefix sums. A work item is one tile of one row."""
    group = ThreadGroup(context, BLOCK_SIZE)
    with group.iterate_items() as item:
        row, tile = divide_index(item, tiles)
        prefix = _sum_counts(group, tile_sums[row], constant(0, U64), tile)

        def load_counts(lane_range: LaneRange) -> Value:
            return counts[row].load_range(lane_range).convert_to(U64)

        start = tile * tile_length
        stop = minimum(start + tile_length, length)
        scan = PrefixScan(group, start, stop, load_counts, group.get_lane_count(4))
        with scan.iterate_sums() as (lane_range, sums):
            counts[row].store_range(lane_range, sums.convert_to(U32) + prefix)


def distribute_keys(
    context: KernelContext,
    buckets: RowsArgument,
    bucket_count: Value,
    members: RowsArgument | None,
    keys: RowsArgument,
    item_count: Value,
    top_count: Value,
    bin_starts: RowsArgument,
    maxima: RowsArgument | None,
    chunk_length: Value,
    chunks: Axis,
) -> None:
    """Count the candidates in `buckets`, or scatter their indices to `members`.

    For scattering, `buckets` holds the end of each bucket in `members`, and is left with its start.
    A work item is one chunk.
    """
    with context.iterate_items(1) as item:
        row, chunk = divide_index(item, chunks)
        starts, chunk_maxima = bin_starts[row], maxima[row] if maxima else None
        candidates = _Candidates(
            keys[row], item_count, top_count, starts, chunk_maxima, chunk_length
        )
        with candidates.iterate_chunk(chunk) as (key, index):
            counter = buckets[row].get_address(_get_bucket(key, starts, bucket_count))
            stop = update_atomically("add", counter, constant(-1 if members else 1, U32))
            if members:
                members[row].set_element(stop.convert_to(U64) - 1, index.convert_to(U32))


def write_ranked_indices(
    context: KernelContext,
    out: ElementsArgument,
    output_axis: Axis,
    buckets: RowsArgument,
    bucket_count: Value,
    members: RowsArgument,
    keys: RowsArgument,
    bin_starts: RowsArgument,
    total: Value,
) -> None:
    """Write each of the first members' index at its rank. A work item is one output element.

    `total` is the address of a word that is 0 if the weights are invalid.
    """
    top_count = output_axis.length

    def store_index(element: Value, index: Value) -> None:
        address, dtype = out.get_address(element), out.dtype
        store_value(address, index.convert_to(dtype.storage_type), dtype.itemsize)

    with context.iterate_items(1) as item:
        row, slot = divide_index(item, output_axis)

        def get_entry(member_slot: Value) -> tuple[Value, Value]:
            index = members[row].get_element(member_slot).convert_to(U64)
            return keys[row].get_element(index), index

        def rank_members() -> None:
            bucket = _get_bucket(get_entry(slot)[0], bin_starts[row], bucket_count)
            start, stop = (buckets[row].get_element(bucket + i).convert_to(U64) for i in range(2))
            # The last output's bucket may extend past `top_count`, in any order.
            with emit_range_loop(slot, where(slot + 1 == top_count, stop, slot + 1)) as own_slot:
                entry, rank = get_entry(own_slot), Variable.from_value(start)
                with emit_range_loop(start, stop) as other_slot:
                    is_before = ranks_before(get_entry(other_slot), entry)
                    rank.set_value(rank.get_value() + is_before.convert_to(U64))
                with emit_if(rank.get_value() < top_count):
                    store_index(item - slot + rank.get_value(), entry[1])

        member_count = buckets[row].get_element(bucket_count).convert_to(U64)
        is_valid = (member_count >= top_count) & (load_value(total, U64, align=8) != 0)
        emit_if_else(is_valid, rank_members, lambda: store_index(item, constant(-1, I64)))
        context.report_error(~is_valid & (slot == 0), row)
