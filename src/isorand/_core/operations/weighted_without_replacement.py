"""A weighted sample without replacement: the indices of the largest random keys, in order."""

from collections.abc import Mapping
from functools import partial
from math import isqrt
from typing import Any

from isorand._core.distributions.permutation import WEIGHTED_SAMPLING_KEY
from isorand._core.dtypes import FLOAT64, INT64, UINT64
from isorand._core.kernels import top_k
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_elements
from isorand._core.operations.inverse_cdf import InverseCdfBatch
from isorand._core.operations.key_buckets import add_bucket_sort
from isorand._core.operations.plan_builder import PlanBuilder, select_group_size
from isorand._core.runtime.bindings import Word

_MIN_CHUNK_LENGTH = 4  # below this, sorting the chunk maxima costs more than it saves
_MAX_LAUNCH_BOUND_ENTRY_COUNT = 2**17
# Up to this many entries in a row, a merge sort costs less than a bucket sort's histograms.
_MAX_CPU_MERGED_LENGTH, _MAX_GPU_MERGED_LENGTH = 1024, 2048
# In a bucket sort, one thread reads a whole chunk. Odd lengths avoid a GPU's bank conflicts.
_MIN_BUCKET_CHUNK_LENGTH, _MAX_CPU_CHUNK_LENGTH, _MAX_GPU_CHUNK_LENGTH = 8, 256, 31


def _allocate_entries(builder: PlanBuilder, row_count: int, length: int) -> Word:
    return builder.allocate_workspace((row_count, 2, length), UINT64).address


def _add_partial_sort(
    builder: PlanBuilder, entries: Word, row_count: int, length: int, top_count: int
) -> Word:
    """Return the address of rows whose first `top_count` entries are the largest, in order."""
    # Sorting a run costs its length for each entry. With few entries, launches cost more.
    is_launch_bound = builder.on_gpu and row_count * length <= _MAX_LAUNCH_BOUND_ENTRY_COUNT
    run_length = 256 if is_launch_bound else 32
    segment_length = 2 if builder.on_gpu else 1024
    source, destination = entries, _allocate_entries(builder, row_count, length)
    builder.add_kernel(
        top_k.sort_runs,
        row_count * length,
        8,
        out=destination,
        source=source,
        entries=create_divisor(length),
        run=run_length,
    )
    while run_length < length:
        source, destination = destination, source
        merged_length = min(2 * run_length, top_count, length)
        pair_count, segment_count = (
            -(-length // (2 * run_length)),
            -(-merged_length // segment_length),
        )
        builder.add_kernel(
            top_k.merge_runs,
            row_count * pair_count * segment_count,
            4 * min(segment_length, merged_length),
            out=destination,
            source=source,
            length=length,
            run=run_length,
            top_count=top_count,
            segment_length=segment_length,
            segments=create_divisor(segment_count),
            pairs=create_divisor(pair_count),
        )
        run_length *= 2
    return destination


def _raise_support_error(top_count: int, _arguments: Mapping[str, Any], _index: int) -> None:
    raise ValueError(
        f"p must have at least {top_count} entries above 0 to draw so many without replacement"
    )


def _add_chunk_maxima(builder: PlanBuilder, keys: ArraySpec, chunk_length: int) -> ArraySpec:
    """Return the largest key of each chunk. Each row is followed by its chunks' indices."""
    row_count, item_count = keys.shape
    chunk_count, group_size = -(-item_count // chunk_length), select_group_size(chunk_length)
    maxima = _allocate_entries(builder, row_count, chunk_count)
    builder.add_kernel(
        top_k.compute_chunk_maxima,
        row_count * chunk_count,
        chunk_length,
        group_size,
        out=maxima,
        keys=keys.address,
        items=item_count,
        chunk=chunk_length,
        chunks=create_divisor(chunk_count),
        group_size=mark_constexpr(group_size),
    )
    return ArraySpec(maxima, (row_count, chunk_count), (16 * chunk_count, 8), INT64)


def _add_merge_sort(
    builder: PlanBuilder, out: ArraySpec, keys: ArraySpec, chunk_length: int, **validation: Any
) -> None:
    """Sort all keys if `chunk_length` is 1, and otherwise those of the best chunks."""
    (row_count, item_count), top_count = keys.shape, out.shape[-1]
    chunk_count, candidate_count, sorted_maxima = 0, item_count, None
    if chunk_length > 1:
        maxima = _add_chunk_maxima(builder, keys, chunk_length)
        chunk_count, candidate_count = maxima.shape[1], top_count * chunk_length
        sorted_maxima = _add_partial_sort(
            builder, maxima.address, row_count, chunk_count, top_count
        )
    candidates = _allocate_entries(builder, row_count, candidate_count)
    builder.add_kernel(
        top_k.gather_candidates,
        row_count * candidate_count,
        2,
        out=candidates,
        keys=keys.address,
        items=item_count,
        chunk=create_divisor(chunk_length),
        entries=create_divisor(candidate_count),
        ranked=sorted_maxima,
        ranked_length=chunk_count,
    )
    builder.add_kernel(
        top_k.write_indices,
        out.size,
        out=pack_elements(out),
        ranked=_add_partial_sort(builder, candidates, row_count, candidate_count, top_count),
        length=candidate_count,
        output_axis=create_divisor(top_count),
        **validation,
    )


def add_top_key_selection(builder: PlanBuilder, out: ArraySpec, p: ArraySpec) -> None:
    """Fill each row of `out`, at one position for each weight."""
    item_count, top_count = p.shape[-1], out.shape[-1]
    starts, _ = InverseCdfBatch(builder, "p", p, is_normalized=True).add_prefix_sums()
    validation = {
        "raise_error": partial(_raise_support_error, top_count),
        "total": starts.address + 8 * (starts.size - 1),
    }
    keys = builder.allocate_workspace((*out.shape[:-1], item_count), FLOAT64)
    builder.add_elementwise(WEIGHTED_SAMPLING_KEY, keys, {"p": p})
    keys = ArraySpec.create_contiguous(keys.address, (out.size // top_count, item_count), INT64)
    # At this length there are about as many chunk maxima as items in the chunks that they select.
    chunk_length = isqrt(item_count // top_count)
    chunk_length = chunk_length if chunk_length >= _MIN_CHUNK_LENGTH else 1
    max_merged_length = _MAX_GPU_MERGED_LENGTH if builder.on_gpu else _MAX_CPU_MERGED_LENGTH
    if item_count // chunk_length <= max_merged_length:
        _add_merge_sort(builder, out, keys, chunk_length, **validation)
    elif chunk_length < _MIN_BUCKET_CHUNK_LENGTH:
        add_bucket_sort(builder, out, keys, None, 1, **validation)
    else:
        if builder.on_gpu:
            chunk_length = min(chunk_length | 1, _MAX_GPU_CHUNK_LENGTH)
        else:
            chunk_length = min(chunk_length & -8, _MAX_CPU_CHUNK_LENGTH)  # whole vectors
        maxima = _add_chunk_maxima(builder, keys, chunk_length)
        add_bucket_sort(builder, out, keys, maxima, chunk_length, **validation)
