"""The launches of the bucket sort in `kernels.key_buckets`."""

from typing import Any

from isorand._core.dtypes import UINT32
from isorand._core.kernels import key_buckets as kernels
from isorand._core.kernels.key_buckets import BIN_COUNT
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_elements, pack_rows
from isorand._core.operations.plan_builder import PlanBuilder

_CPU_SEGMENT_LENGTH, _GPU_SEGMENT_LENGTH = 2**16, 2048  # work items that share a local histogram
_MAX_TILE_COUNT = 1024  # each tile of a scan sums the totals of all that precede it
_SCATTER_COST = 8  # in elements


def _add_prefix_sums(builder: PlanBuilder, counts: ArraySpec) -> None:
    """Replace each row of `counts` by its inclusive prefix sums."""
    row_count, length = counts.shape
    tile_length = BIN_COUNT * -(-length // (BIN_COUNT * _MAX_TILE_COUNT))
    tile_count = -(-length // tile_length)
    tile_sums = pack_rows(builder.allocate_workspace((row_count, tile_count), UINT32))
    work = row_count * tile_count, tile_length, BLOCK_SIZE
    arguments: dict[str, Any] = {
        "counts": pack_rows(counts),
        "length": length,
        "tile_length": tile_length,
        "tiles": create_divisor(tile_count),
    }
    if tile_count > 1:
        builder.add_kernel(kernels.sum_tiles, *work, out=tile_sums, **arguments)
    builder.add_kernel(kernels.accumulate_tiles, *work, tile_sums=tile_sums, **arguments)


def _add_bin_starts(
    builder: PlanBuilder, out: ArraySpec, chunk_count: int, **candidates: Any
) -> None:
    """Fill `out`, which must be zero, with the number of candidates before each bin."""
    segment_length = _CPU_SEGMENT_LENGTH
    if builder.on_gpu:  # a thread that reads a whole chunk must not take several
        segment_length = BLOCK_SIZE if candidates["maxima"] else _GPU_SEGMENT_LENGTH
    segment_count = -(-chunk_count // segment_length)
    builder.add_kernel(
        kernels.count_exponents,
        out.shape[0] * segment_count,
        min(segment_length, chunk_count),
        BLOCK_SIZE,
        out=pack_rows(out),
        chunk_count=chunk_count,
        segment_length=segment_length,
        segments=create_divisor(segment_count),
        **candidates,
    )
    _add_prefix_sums(builder, out)


def _allocate_counters(builder: PlanBuilder, row_count: int, *lengths: int) -> list[ArraySpec]:
    """Return an array of zeros, of `row_count` rows, for each of `lengths`."""
    memory = builder.allocate_workspace((row_count, sum(lengths)), UINT32)
    builder.add_kernel(kernels.clear_counters, memory.size, out=memory.address)
    return [
        memory._replace(address=memory.address + 4 * sum(lengths[:i]), shape=(row_count, length))
        for i, length in enumerate(lengths)
    ]


def add_bucket_sort(
    builder: PlanBuilder,
    out: ArraySpec,
    keys: ArraySpec,
    maxima: ArraySpec | None,
    chunk_length: int,
    **validation: Any,
) -> None:
    """Fill each row of `out` with the indices of the largest `keys` of that row, in order.

    `maxima` holds the largest of each `chunk_length` keys, and lets kernels skip most chunks.
    """
    (row_count, item_count), top_count = keys.shape, out.shape[-1]
    chunk_count = (maxima or keys).shape[1]
    # Halving a threshold at most doubles the expected number of keys above it, so this nearly
    # always covers the last bin. Any further keys share the last bucket.
    bucket_count = min(item_count, 5 * top_count // 2 + 32)
    buckets, bin_starts, maximum_starts = _allocate_counters(
        builder, row_count, bucket_count + 1, BIN_COUNT, BIN_COUNT if maxima else 0
    )
    candidates: dict[str, Any] = {
        "keys": pack_rows(keys),
        "item_count": item_count,
        "top_count": top_count,
        "bin_starts": None,
        "maxima": None,
        "chunk_length": chunk_length,
    }
    if maxima:
        # The k-th largest maximum is a lower bound on the k-th largest key.
        maximum_keys = {"keys": pack_rows(maxima), "item_count": chunk_count}
        _add_bin_starts(builder, maximum_starts, chunk_count, **candidates | maximum_keys)
        candidates |= {"bin_starts": pack_rows(maximum_starts), "maxima": pack_rows(maxima)}
    _add_bin_starts(builder, bin_starts, chunk_count, **candidates)
    candidates["bin_starts"] = pack_rows(bin_starts)

    members = pack_rows(builder.allocate_workspace(keys.shape, UINT32))
    layout: dict[str, Any] = {"buckets": pack_rows(buckets), "bucket_count": bucket_count}
    work, chunks = (row_count * chunk_count, _SCATTER_COST), create_divisor(chunk_count)
    arguments: dict[str, Any] = layout | candidates | {"chunks": chunks}
    builder.add_kernel(kernels.distribute_keys, *work, **arguments, members=None)
    _add_prefix_sums(builder, buckets)
    builder.add_kernel(kernels.distribute_keys, *work, **arguments, members=members)
    builder.add_kernel(
        kernels.write_ranked_indices,
        out.size,
        _SCATTER_COST,
        out=pack_elements(out),
        output_axis=create_divisor(top_count),
        **layout,
        members=members,
        keys=candidates["keys"],
        bin_starts=candidates["bin_starts"],
        **validation,
    )
