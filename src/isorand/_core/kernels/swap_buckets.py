"""The forward Fisher-Yates shuffle on a GPU, whose steps are linked in shared memory.

Step i outputs the item at its swap index j. The step's link is the latest earlier step that also
has swap index j, or else j itself. The head of index i is the latest step whose swap index is i.
A linked step outputs the item that its link moved, which is found by following heads.

Random writes to global memory cost several times as much as a pass of a radix sort. So the steps
are partitioned by j modulo the bucket count, and one block links each bucket:

1. `sort_tiles` sorts each tile of TILE_LENGTH consecutive steps by the lowest digit of j.
2. In long rows, `sort_windows` gathers one digit from each tile of a window, and sorts those steps
   by a second digit. Otherwise each tile is a window.
3. `link_buckets` gathers one bucket from each window, and computes its links and heads.
4. `unsort_windows` and `trace_links` undo the sorts, by the indices that those saved. If few steps
   have links, `link_buckets` instead writes them over the swap indices.

An entry of a sorted array holds its key, which is j without the digits that were sorted by, above
the step's offset in its window.

Each gather expects at most BUCKET_LENGTH entries, plus under 22 from the last steps' few indices.
By the Chernoff bound, it exceeds TILE_LENGTH with a probability below 2^-220.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from isorand._core.dsl import (
    U32,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    minimum,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.memory import Buffer, store_value
from isorand._core.dsl.trace import emit_inline_assembly
from isorand._core.dsl.vectors import concatenate_lanes, make_constant_vector, split_lanes
from isorand._core.dtypes import UINT8, DType
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.rows import Row, RowsArgument
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.tile_sort import (
    MAX_SEGMENT_COUNT,
    TILE_BITS,
    TILE_LENGTH,
    VECTOR_LENGTH,
    Tile,
    emit_short_loop,
    load_element,
    load_if,
    materialize_value,
    pack_segment,
    store_element,
    unpack_segment,
)
from isorand._core.kernels.tracing import KernelContext

HEAD_COUNT = 3072  # of a bucket, with padding
BUCKET_LENGTH = HEAD_COUNT - WARP_SIZE
MAX_RADIX = MAX_SEGMENT_COUNT - WARP_SIZE
WINDOW_BITS = 32 - TILE_BITS  # a segment's descriptor holds its start in a window
WINDOW_TILE_COUNT = 1 << WINDOW_BITS - TILE_BITS
TRACED_STEP_COUNT = 4 * BLOCK_SIZE  # at once in a block, so that each thread's loads overlap
_MAX_REGISTERS = 64  # for four blocks on a multiprocessor
_HEAD_FLAG = 2**31  # set in a head that is a step; any other head is 0


def _get_link_flag(type: Type) -> int:
    """Return the bit that is set in a link to a step, and clear in a swap index."""
    return 1 << type.bits - 1


def _get_optional_row(rows: RowsArgument | None, row: Value, start: Value) -> Row | None:
    return rows[row].skip_elements(start) if rows else None


def _partition_steps(
    tile: Tile,
    keys: Sequence[Value],
    offsets: Sequence[Value],
    offset_bits: int,
    count: Value,
    radix: Axis,
    out: Row,
    out_indices: Row | None,
) -> None:
    """Write the steps' entries to `out`, sorted by `keys` modulo `radix`."""
    entry_type, entries, digits = out.dtype.storage_type, [], []
    for key, offset in zip(keys, offsets, strict=True):
        quotient, digit = divide_index(key, radix)
        entry = quotient.convert_to(entry_type) << offset_bits | offset.convert_to(entry_type)
        entries.append(materialize_value(entry))
        digits.append(digit.convert_to(U32))
    indices = tile.sort_elements(entries, tile.mask_digits(digits, count))
    if out_indices:
        tile.store_elements(out_indices, indices, count)
    tile.store_elements(out, tile.load_shared(tile.elements), count)


def _store_descriptors(tile: Tile, out: Row, radix: Axis, tile_start: Value | int) -> None:
    with emit_range_loop(tile.thread_id, radix.length.convert_to(U32), BLOCK_SIZE) as digit:
        start, stop = tile.get_range(digit)
        store_element(out, digit, pack_segment(start + tile_start, stop - start))


def sort_tiles(
    context: KernelContext,
    out: RowsArgument,
    out_indices: RowsArgument | None,
    segments: RowsArgument,
    swap_indices: RowsArgument,
    step_count: Value,
    tiles: Axis,
    radix: Axis,
) -> None:
    """Sort each tile by its swap indices modulo `radix`. A work item is one tile.

    `out` may be `swap_indices`. `out_indices` receives each step's index in its sorted tile, and
    `segments` the descriptors, by tile and digit.
    """
    context.target.limit_registers(_MAX_REGISTERS)
    tile = Tile(context, out.dtype.storage_type, MAX_SEGMENT_COUNT)
    with tile.group.iterate_costly_items() as item:
        row, tile_index = divide_index(item, tiles)
        start = tile_index * TILE_LENGTH
        count = minimum(step_count - start, TILE_LENGTH).convert_to(U32)
        keys = tile.load_elements(swap_indices[row].skip_elements(start), count)
        tile.clear_bins()
        outputs = (out[row].skip_elements(start), _get_optional_row(out_indices, row, start))
        _partition_steps(tile, keys, tile.ranks, TILE_BITS, count, radix, *outputs)
        _store_descriptors(tile, segments[row].skip_elements(tile_index * radix.length), radix, 0)


def sort_windows(
    context: KernelContext,
    out: RowsArgument,
    out_indices: RowsArgument | None,
    segments: RowsArgument,
    unsorted_segments: RowsArgument | None,
    tile_entries: RowsArgument,
    tile_segments: RowsArgument,
    tile_count: Value,
    tile_radix: Axis,
    windows: Axis,
    radix: Axis,
    key_type: Type,
) -> None:
    """Sort each group by its keys modulo `radix`. A work item is a group: one digit of one window.

    A window's groups are consecutive in `out`. `segments` receives the descriptors by group and
    digit, and `unsorted_segments` those of the gathered segments, by group and tile.
    """
    context.target.limit_registers(_MAX_REGISTERS)
    tile = Tile(context, out.dtype.storage_type, MAX_SEGMENT_COUNT)
    with tile.group.iterate_costly_items() as item:
        quotient, tile_digit = divide_index(item, tile_radix)
        row, window = divide_index(quotient, windows)
        group, first_tile = window * tile_radix.length + tile_digit, window * WINDOW_TILE_COUNT
        column = tile_segments[row].skip_elements(first_tile * tile_radix.length + tile_digit)
        segment_count = minimum(tile_count - first_tile, WINDOW_TILE_COUNT).convert_to(U32)
        descriptors = tile.load_descriptors(
            column._replace(step=4 * tile_radix.length), segment_count
        )
        starts = [unpack_segment(x)[0] for x in descriptors]
        group_start = tile.group.reduce_values(reduce(operator.add, starts), operator.add)
        indices, count = tile.gather_segments(descriptors, segment_count, TILE_LENGTH)
        source = tile_entries[row].skip_elements(first_tile * TILE_LENGTH)
        entries = [load_element(source, x) for x in indices]
        if unsorted_segments:
            store_element(
                unsorted_segments[row].skip_elements(group * WINDOW_TILE_COUNT),
                tile.thread_id,
                tile.get_destination(tile.thread_id) + (group_start << TILE_BITS),
            )
        tile.group.synchronize_threads()
        tile.clear_bins()
        keys = [(x >> TILE_BITS).convert_to(key_type) for x in entries]
        offsets = [_replace_offset(x, y, TILE_BITS) for x, y in zip(indices, entries, strict=True)]
        start = first_tile * TILE_LENGTH + group_start.convert_to(U64)
        outputs = (out[row].skip_elements(start), _get_optional_row(out_indices, row, start))
        _partition_steps(tile, keys, offsets, WINDOW_BITS, count, radix, *outputs)
        _store_descriptors(
            tile, segments[row].skip_elements(group * radix.length), radix, group_start
        )


def _replace_offset(index: Value, entry: Value, offset_bits: int = WINDOW_BITS) -> Value:
    """Return `index` with the low `offset_bits` of `entry`.

    An entry stays in its window, so this converts its index to its step, and back.
    """
    mask = (1 << offset_bits) - 1
    return index & ~mask | entry.convert_to(U32) & mask


def _find_previous_step(tile: Tile, node: Value, step: Value, digit: Value) -> tuple[Value, Value]:
    """Return whether an earlier step has the key of `node`, and the latest one that does.

    A node holds its key's quotient by the bin count, above its `step`. The remainder is `digit`.
    """
    gap = Variable.from_value(~constant(0, node.type))

    def compare_node(base: Value, offset: int) -> None:
        other = tile.elements.advance_start(base).load_value(offset)
        gap.set_value(minimum(gap.get_value(), node - 1 - other))

    emit_short_loop(*tile.get_range(digit), 1, compare_node)
    return gap.get_value() < step, step - 1 - gap.get_value()


def _store_heads(
    tile: Tile, steps: Sequence[Value], keys: Sequence[Value], out: Row, bitmap: Row | None
) -> None:
    """Write the largest of the flagged `steps` for each key, and one bit if there is any."""
    heads = Buffer(tile.elements.pointer, U32)
    for step, key in zip(steps, keys, strict=True):
        heads.update_atomically("umax", key, step)
    tile.group.synchronize_threads()
    for key in tile.list_vector_starts(HEAD_COUNT):
        vector = heads.load_value(key, VECTOR_LENGTH)
        store_value(out.get_address(key.convert_to(U64)), vector, 16)
        if bitmap:
            flags = split_lanes(vector // _HEAD_FLAG, VECTOR_LENGTH)
            nibble = reduce(operator.or_, [flag << i for i, flag in enumerate(flags)])
            byte = nibble | tile.group.exchange_values(nibble, 1) << VECTOR_LENGTH
            with emit_if(tile.thread_id % 2 == 0):
                store_element(bitmap._replace(dtype=UINT8), key // 8, byte)


def _create_nodes(
    keys: Sequence[Value], steps: Sequence[Value], step_bits: Value, has_shared_bins: bool
) -> tuple[list[Value], list[Value]]:
    """Return the nodes and the digits for `_find_previous_step`."""
    nodes, digits = [], []
    for key, step in zip(keys, steps, strict=True):
        quotient = key // BUCKET_LENGTH if has_shared_bins else key.make_constant(0)
        nodes.append(materialize_value(quotient << step_bits | step.convert_to(key.type)))
        digits.append((key - quotient * BUCKET_LENGTH).convert_to(U32))
    return nodes, digits


def link_buckets(
    context: KernelContext,
    heads: RowsArgument,
    bitmap: RowsArgument | None,
    entries: RowsArgument,
    segments: RowsArgument,
    swap_indices: RowsArgument | None,
    window_count: Value,
    offset_bits: int,
    step_bits: Value,
    buckets: Axis,
    radix: Axis,
    tile_radix: Value,
    has_shared_bins: bool,
) -> None:
    """Write the heads by bucket and key, and replace the entries by links. A work item is a bucket.

    If `swap_indices` is given, the links to steps are written there instead. Unless
    `has_shared_bins`, every key is below BUCKET_LENGTH.
    """
    context.target.limit_registers(_MAX_REGISTERS)
    link_type = swap_indices.dtype.storage_type if swap_indices else U32
    tile = Tile(context, link_type, HEAD_COUNT)
    # Each rank's digit above its index in its window, for which there are too few registers.
    stash = None if swap_indices else tile.group.block.allocate_buffer("stash", U32, TILE_LENGTH)
    with tile.group.iterate_costly_items() as item:
        row, column_index = divide_index(item, buckets)
        tile_digit, window_digit = divide_index(column_index, radix)
        bucket, row_entries = window_digit * tile_radix + tile_digit, entries[row]
        column = segments[row].skip_elements(column_index)._replace(step=4 * buckets.length)
        window_count, step_bits = window_count.convert_to(U32), step_bits.convert_to(link_type)
        descriptors = tile.load_descriptors(column, window_count)
        indices, count = tile.gather_segments(descriptors, window_count, 1 << offset_bits, stash)
        loaded = [load_element(row_entries, x) for x in indices]
        if not stash:
            tile.group.synchronize_threads()
        tile.clear_buffer(Buffer(tile.elements.pointer, U32), HEAD_COUNT)
        tile.clear_bins()

        keys = [(x >> offset_bits).convert_to(link_type) for x in loaded]
        steps = [_replace_offset(x, y, offset_bits) for x, y in zip(indices, loaded, strict=True)]
        nodes, digits = _create_nodes(keys, steps, step_bits, has_shared_bins)
        if stash:
            pairs = zip(digits, indices, strict=True)
            tile.store_shared(stash, [_replace_offset(x << WINDOW_BITS, y) for x, y in pairs])
        digits = tile.mask_digits(digits, count)
        step_mask = (
            (constant(1, link_type) << step_bits) - 1
            if has_shared_bins
            else ~constant(0, link_type)
        )
        flagged_steps = [where(x <= step_mask, x.convert_to(U32) | _HEAD_FLAG, 0) for x in nodes]
        bucket_heads = heads[row].skip_elements(bucket * HEAD_COUNT)
        bucket_bitmap = _get_optional_row(bitmap, row, bucket * (HEAD_COUNT // 32))
        _store_heads(tile, flagged_steps, digits, bucket_heads, bucket_bitmap)
        tile.sort_elements(nodes, digits)

        out = swap_indices[row] if swap_indices else row_entries
        for i, is_active in enumerate(tile.list_active_flags(count)):
            with emit_if(is_active):
                step = nodes[i] & step_mask
                is_linked, previous_step = _find_previous_step(tile, nodes[i], step, digits[i])
                link = previous_step | _get_link_flag(link_type)
                if stash:
                    packed = stash.advance_start(tile.thread_id).load_value(i * BLOCK_SIZE)
                    key = (nodes[i] - step >> step_bits) * BUCKET_LENGTH + (packed >> WINDOW_BITS)
                    swap_index = key * buckets.length.convert_to(U32) + bucket.convert_to(U32)
                    index = _replace_offset(step, packed)
                    store_element(out, index, where(is_linked, link, swap_index))
                else:
                    with emit_if(is_linked):
                        store_element(out, step, link)


def unsort_windows(
    context: KernelContext,
    links: RowsArgument,
    sorted_indices: RowsArgument,
    unsorted_segments: RowsArgument,
    tile_radix: Axis,
    groups: Axis,
) -> None:
    """Restore each group's order from before `sort_windows` sorted it. A work item is one group."""
    tile = Tile(context, U32, 0)
    with tile.group.iterate_costly_items() as item:
        row, group = divide_index(item, groups)
        descriptors = unsorted_segments[row].skip_elements(group * WINDOW_TILE_COUNT)
        first, last = (
            descriptors.get_element(constant(i, U64)) for i in (0, WINDOW_TILE_COUNT - 1)
        )
        # The subtraction precedes the shift, because the last start may have wrapped to 0.
        count = reduce(operator.add, unpack_segment(last - (first & -TILE_LENGTH)))
        window, _ = divide_index(group, tile_radix)
        start = (window << WINDOW_BITS) + unpack_segment(first)[0].convert_to(U64)
        group_links = links[row].skip_elements(start)
        loaded = tile.load_elements(group_links, count)
        indices = tile.load_elements(sorted_indices[row].skip_elements(start), count)
        tile.share_elements(loaded)
        tile.store_elements(group_links, [tile.elements.load_value(x) for x in indices], count)


def _load_evict_first(row: Row, index: Value) -> Value:
    """Load a U32 element whose cache line will not be read again."""
    address = row.get_address(index.convert_to(U64)).ir
    text = "ld.global.cs.u32 $0, [$1];"
    return Value(emit_inline_assembly(text, U32.to_llvm(), "=r,l", [address]), U32)


def _load_active_lanes(
    mask: Value, row: Row, indices: Value, load: Callable[[Row, Value], Value] = load_element
) -> Value:
    """Other lanes get 0. If they all loaded one address instead, its L2 slice would saturate."""
    pairs = zip(*(split_lanes(x, mask.lane_count) for x in (mask, indices)), strict=True)
    return concatenate_lanes([load_if(is_active, row, index, load) for is_active, index in pairs])


def _follow_heads(link: Value, heads: Row, bitmap: Row | None, buckets: Axis) -> Value:
    """Return the item of each lane's `link`.

    Half of the heads are empty. `bitmap` shows which, and stays in the cache when `heads` does not.
    """
    flag = _get_link_flag(link.type)
    source, active = Variable.from_value(link & flag - 1), Variable.from_value(link >= flag)
    with emit_loop() as exit_loop_unless:
        is_active = active.get_value()
        exit_loop_unless(reduce_any(is_active))
        key, bucket = divide_index(source.get_value().convert_to(U32), buckets)
        index = bucket * HEAD_COUNT + key
        if bitmap:
            words = _load_active_lanes(is_active, bitmap, index // 32)
            is_nonempty = words >> index % 32 & 1 != 0
            head = _load_active_lanes(is_nonempty, heads, index, _load_evict_first)
        else:
            head = _load_active_lanes(is_active, heads, index)
        active.set_value(head >= _HEAD_FLAG)
        step = (head - _HEAD_FLAG).convert_to(link.type)
        source.set_value(where(active.get_value(), step, source.get_value()))
    return source.get_value()


def trace_links(
    context: KernelContext,
    out: RowsArgument,
    links: RowsArgument,
    sorted_indices: RowsArgument | None,
    unsorted_segments: RowsArgument | None,
    heads: RowsArgument,
    bitmap: RowsArgument | None,
    step_count: Value,
    parts: Axis,
    part_length: Value,
    tile_radix: Value,
    buckets: Axis,
) -> None:
    """Write each step's item. A work item is `part_length` steps of one tile.

    If `sorted_indices` is given, each tile of `links` is sorted as by `sort_tiles`. If
    `unsorted_segments` is given too, it locates the tile's segments.
    """
    context.target.limit_registers(_MAX_REGISTERS)
    tile = Tile(context, U32, 0)
    with tile.group.iterate_costly_items() as item:
        row, part = divide_index(item, parts)
        start = part * part_length
        tile_start = start & -TILE_LENGTH
        if unsorted_segments:
            window, tile_index = start >> WINDOW_BITS, start // TILE_LENGTH % WINDOW_TILE_COUNT
            first = window * tile_radix * WINDOW_TILE_COUNT + tile_index
            column = unsorted_segments[row].skip_elements(first)
            column = column._replace(step=constant(4 * WINDOW_TILE_COUNT, U64))
            segment_count = tile_radix.convert_to(U32)
            indices, _ = tile.gather_segments(
                tile.load_descriptors(column, segment_count), segment_count, 0
            )
            window_links = links[row].skip_elements(window << WINDOW_BITS)
            tile.share_elements([load_element(window_links, x) for x in indices])
        elif sorted_indices:
            count = minimum(step_count - tile_start, TILE_LENGTH).convert_to(U32)
            tile.share_elements(tile.load_elements(links[row].skip_elements(tile_start), count))
        stop = minimum(start + part_length, step_count).convert_to(U32)
        first = start.convert_to(U32) + tile.thread_id
        with emit_range_loop(first, stop, TRACED_STEP_COUNT) as step:
            offsets = make_constant_vector(range(0, TRACED_STEP_COUNT, BLOCK_SIZE), U32)
            steps = minimum(step + offsets, stop - 1)
            if sorted_indices:
                ranks = load_element(sorted_indices[row], steps)
                link = context.target.gather_elements(tile.elements, ranks)
            else:
                link = load_element(links[row], steps)
            items = _follow_heads(link, heads[row], bitmap[row] if bitmap else None, buckets)
            store_element(out[row], steps, items)


def permute_short_rows(
    context: KernelContext,
    out: RowsArgument,
    swap_indices: Value,
    index_dtype: DType,
    row_count: Value,
    tile_row_count: Value,
    steps: Axis,
    bins: Axis,
) -> None:
    """Link and trace whole rows in shared memory. A work item is `tile_row_count` rows.

    Each row has `bins.length` bins, and a step's key is its swap index.
    """
    context.target.limit_registers(_MAX_REGISTERS)
    node_type = index_dtype.storage_type
    tile = Tile(context, node_type, HEAD_COUNT, HEAD_COUNT)

    def create_node(row: Value, swap_index: Value, step: Value) -> tuple[Value, Value]:
        quotient, remainder = divide_index(swap_index, bins)
        digit = row * bins.length.convert_to(U32) + remainder.convert_to(U32)
        return quotient << steps.shift.convert_to(node_type) | step.convert_to(node_type), digit

    with tile.group.iterate_costly_items() as item:
        first_row = item * tile_row_count
        count = (minimum(row_count - first_row, tile_row_count) * steps.length).convert_to(U32)
        source = Row(swap_indices, index_dtype).skip_elements(first_row * steps.length)
        loaded = tile.load_elements(source, count)
        tile.clear_bins()
        coordinates = [divide_index(rank, steps) for rank in tile.ranks]
        nodes, digits = zip(
            *(
                create_node(row, x, step)
                for (row, step), x in zip(coordinates, loaded, strict=True)
            ),
            strict=True,
        )
        tile.sort_elements(nodes, tile.mask_digits(digits, count))
        with emit_range_loop(tile.thread_id, count, BLOCK_SIZE) as rank:
            row, step = divide_index(rank, steps)
            index = Variable.from_value(load_element(source, rank))
            later_step = Variable.from_value(step.convert_to(node_type))
            with emit_loop() as exit_loop_unless:
                node, digit = create_node(row, index.get_value(), later_step.get_value())
                is_linked, previous = _find_previous_step(tile, node, later_step.get_value(), digit)
                exit_loop_unless(is_linked)
                index.set_value(previous)
                later_step.set_value(previous)
            store_element(out[first_row + row.convert_to(U64)], step, index.get_value())
