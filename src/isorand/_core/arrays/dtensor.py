"""The blocks of a DTensor that the current rank holds."""

import sys
from itertools import accumulate, product
from typing import Any, NamedTuple

IndexRanges = list[range]  # the global indices that a rank holds along one axis, in local order


class ShardBlock(NamedTuple):
    global_slices: tuple[slice, ...]  # into the global tensor
    local_slices: tuple[slice, ...]  # into this rank's local tensor


def is_dtensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def get_local_shard(array: Any) -> Any:
    return array.detach().to_local()


def _pair_with_local_starts(ranges: IndexRanges) -> list[tuple[range, int]]:
    return list(zip(ranges, accumulate(map(len, ranges), initial=0), strict=False))


def _select_chunk(ranges: IndexRanges, chunk_count: int, chunk_index: int) -> IndexRanges:
    """Split as `torch.chunk` does: equal chunks, then a shorter one, then empty ones."""
    chunk_size = -(-sum(map(len, ranges)) // chunk_count)
    start, stop = chunk_index * chunk_size, (chunk_index + 1) * chunk_size
    intersections = (
        indices[max(start - local_start, 0) : max(stop - local_start, 0)]
        for indices, local_start in _pair_with_local_starts(ranges)
    )
    return [indices for indices in intersections if indices]


def _compute_local_ranges(array: Any) -> list[IndexRanges]:
    """Return the indices that this rank holds along each axis of `array`."""
    mesh, ranges_by_axis = array.device_mesh, [[range(length)] for length in array.shape]
    placements = zip(array.placements, mesh.get_coordinate(), strict=True)
    for mesh_axis, (placement, coordinate) in enumerate(placements):
        if placement.is_replicate():
            continue
        # A strided shard takes one chunk of each part that a later placement splits the axis into.
        part_count, ranges = getattr(placement, "split_factor", 1), ranges_by_axis[placement.dim]
        parts = [_select_chunk(ranges, part_count, index) for index in range(part_count)]
        ranges_by_axis[placement.dim] = [
            indices
            for part in parts
            for indices in _select_chunk(part, mesh.size(mesh_axis), coordinate)
        ]
    return ranges_by_axis


def get_local_blocks(array: Any) -> list[ShardBlock]:
    """Return the rectangular blocks of this rank's shard, or an empty list if it has no element."""
    for placement in array.placements:
        if not (placement.is_replicate() or hasattr(placement, "dim")):
            raise ValueError(f"out must be sharded or replicated; it has the placement {placement}")
    if array.device_mesh.get_coordinate() is None:
        return []
    ranges_by_axis, local_shape = _compute_local_ranges(array), tuple(get_local_shard(array).shape)
    expected_shape = tuple(sum(map(len, ranges)) for ranges in ranges_by_axis)
    if local_shape != expected_shape:
        raise ValueError(
            f"out has a local shape {local_shape}, but its placements give {expected_shape}"
        )
    slice_pairs_by_axis = [
        [
            (slice(indices.start, indices.stop), slice(local_start, local_start + len(indices)))
            for indices, local_start in _pair_with_local_starts(ranges)
        ]
        for ranges in ranges_by_axis
    ]
    return [
        ShardBlock(tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs))
        for pairs in product(*slice_pairs_by_axis)
    ]
