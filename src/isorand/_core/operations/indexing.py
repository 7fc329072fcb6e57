"""Strides and stream positions, reduced to the few axes that a kernel iterates over."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from isorand._core.arrays.view import ArrayLayout, compute_c_strides
from isorand._core.kernels.argument_block import RUN_PADDING, ArrayAccess, Axis, RunLayout
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.runtime.launch_plan import Shape, Shard
from isorand._core.symbolic.integers import are_identical, is_symbolic

# On shorter axes, the cache absorbs the scattered stores of iterating in position order.
_MIN_TRANSPOSED_LENGTH = 16
# From this run length, idle work items cost less than vector steps that straddle runs.
_MIN_PADDED_RUN_LENGTH = 512
Words = tuple[int, ...]


def coalesce_axes(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Return the fewest (length, stride) axes that give the same addresses, innermost first."""
    axes: list[tuple[int, int]] = []
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and are_identical(stride, axes[-1][0] * axes[-1][1]):
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        elif is_symbolic(length) or length > 1:
            axes.append((length, stride))
    return axes


def _round_axis_count(axis_count: int) -> int:
    """Round up to a power of two, so that few kernels serve every layout."""
    return 1 << max(axis_count - 1, 0).bit_length()


def _encode_axes(axes: list[tuple[int, int]], axis_count: int) -> Words:
    padded_axes = axes + [(1, 0)] * (axis_count - len(axes))
    return tuple(word for axis in padded_axes for word in Axis.from_length(*axis))


def encode_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, Words]:
    """Return the axis count and the words of a kernel's `StridedLayout`."""
    axes = coalesce_axes(shape, strides)
    axis_count = _round_axis_count(len(axes))
    return axis_count, _encode_axes(axes, axis_count)


@lru_cache(maxsize=1024)
def encode_array_layout(layout: ArrayLayout, shape: Shape) -> tuple[ArrayAccess, Words]:
    """Return how a kernel accesses an array that is broadcast to `shape`, and its axis words."""
    strides = layout.get_broadcast_strides(shape)
    axes, dense_axis = coalesce_axes(shape, strides), (prod(shape), layout.dtype.itemsize)
    if not axes or (len(axes) == 1 and all(map(are_identical, axes[0], dense_axis))):
        return ArrayAccess(layout.dtype, 0), ()
    axis_count, words = encode_strides(shape, strides)
    return ArrayAccess(layout.dtype, axis_count), words


def is_contiguous(layout: ArrayLayout) -> bool:
    return not encode_array_layout(layout, layout.shape)[0].axis_count


class ShardIndexing(NamedTuple):
    """The start and the strides of a shard within an array of the global shape."""

    start: int
    strides: list[int]

    @classmethod
    def from_shard(cls, shard: Shard, global_strides: Sequence[int]) -> "ShardIndexing":
        pairs = list(zip(shard.indices, global_strides, strict=True))
        start = sum((x.start if isinstance(x, range) else x) * stride for x, stride in pairs)
        return cls(start, [x.step * stride for x, stride in pairs if isinstance(x, range)])


def locate_shard(
    global_shape: Shape, shard: Shard, keys: ArrayLayout | None, positions_per_sample: int = 1
) -> tuple[ShardIndexing, ShardIndexing]:
    """Return the shard's indexing among the stream positions and among the batched keys."""
    key_strides = [] if keys is None else keys.get_broadcast_strides(keys.shape)[:-1]
    position_strides = compute_c_strides(global_shape[len(key_strides) :], positions_per_sample)
    return (
        ShardIndexing.from_shard(shard, [*[0] * len(key_strides), *position_strides]),
        ShardIndexing.from_shard(shard, key_strides + [0] * len(position_strides)),
    )


class PositionLayout(NamedTuple):
    """The positions and keys of an elementwise kernel's output, as its arguments."""

    first_position: int  # relative to the call's offset
    work_item_count: int
    run_axis_count: int = 0
    run_words: Words = ()
    first_key_offset: int = 0  # in bytes
    key_axis_words: Words = ()
    is_transposed: bool = False
    is_padded: bool = False


def _find_fastest_axis(out: ArrayLayout) -> int:
    """Return the axis along which to iterate an output that is not in C order, or else -1."""
    axes = [(abs(stride), axis) for axis, stride in enumerate(out.strides) if out.shape[axis] > 1]
    axis = min(axes, default=(0, -1))[1]
    if axis < 0 or min(out.shape[axis], prod(out.shape[axis + 1 :])) < _MIN_TRANSPOSED_LENGTH:
        return -1
    return axis


def compute_position_layouts(
    global_shape: Shape,
    shard: Shard,
    keys: ArrayLayout | None,
    out: ArrayLayout,
    group_size: int,
    on_gpu: bool,
    alignments: Sequence[int | None],
) -> dict[PositionLayout, list[int | None]]:
    """Return each distinct layout, with those of the offset `alignments` that it serves.

    `group_size` consecutive positions share a Philox block. An alignment of None is unknown.
    """
    fastest_axis = _find_fastest_axis(out)
    (start, strides), (key_start, key_strides) = locate_shard(global_shape, shard, keys)

    # A run consists of the innermost axes along which positions are consecutive in one stream.
    shape, run_length, outer_ndim = shard.shape, 1, len(strides)
    while (axis := outer_ndim - 1) > fastest_axis and (
        shape[axis] == 1 or (strides[axis] == run_length and not key_strides[axis])
    ):
        outer_ndim = axis
        run_length *= shape[axis]
    if not outer_ndim and keys is None:
        return {PositionLayout(start, run_length): list(alignments)}

    axes, key_axes = (
        coalesce_axes(shape[:outer_ndim], x[:outer_ndim]) for x in (strides, key_strides)
    )
    axis_count = _round_axis_count(max(len(axes), len(key_axes)))
    runs = RunLayout(prod(shape[:outer_ndim]), run_length)
    is_transposed = outer_ndim == fastest_axis + 1 > 0
    is_padded = on_gpu if is_transposed else run_length >= _MIN_PADDED_RUN_LENGTH
    are_runs_aligned = all(stride % group_size == 0 for _, stride in axes)

    alignments_by_group_count: dict[int, list[int | None]] = {}
    for alignment in alignments:
        max_idle_count = group_size - 1  # work items before the start of a run
        if alignment is not None and are_runs_aligned:
            max_idle_count = (alignment + start) % group_size
        group_count = -(-(run_length + max_idle_count) // group_size)
        if is_padded:
            group_count += -group_count % (RUN_PADDING // group_size)
        alignments_by_group_count.setdefault(group_count, []).append(alignment)

    layouts: dict[PositionLayout, list[int | None]] = {}
    for group_count, served_alignments in alignments_by_group_count.items():
        divisor = Axis.from_length(runs.run_count if is_transposed else group_count, 0)
        work_item_count = runs.run_count * group_count * group_size
        if is_transposed and is_padded:  # `TransposedIndexer` needs whole tiles
            work_item_count += -work_item_count % (BLOCK_SIZE * RUN_PADDING)
        layout = PositionLayout(
            start,
            work_item_count,
            axis_count,
            (*runs, *divisor, 0, *_encode_axes(axes, axis_count)),
            key_start,
            _encode_axes(key_axes, axis_count),
            is_transposed,
            is_padded,
        )
        # Rounding up to whole tiles can give two group counts the same layout.
        layouts.setdefault(layout, []).extend(served_alignments)
    return layouts
