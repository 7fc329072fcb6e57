"""The launches and the workspace of the GPU's Fisher-Yates shuffle in `kernels.swap_buckets`."""

from collections.abc import Callable
from typing import Any

from isorand._core.dtypes import UINT16, UINT32, UINT64, DType
from isorand._core.kernels import swap_buckets as kernels
from isorand._core.kernels.keyword_arguments import PackedArgument, mark_constexpr
from isorand._core.kernels.swap_buckets import (
    BUCKET_LENGTH,
    HEAD_COUNT,
    MAX_RADIX,
    TRACED_STEP_COUNT,
    WINDOW_BITS,
    WINDOW_TILE_COUNT,
)
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.tile_sort import TILE_BITS, TILE_LENGTH
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_rows
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.runtime.bindings import Word
from isorand._core.symbolic.integers import are_identical

MAX_STEP_COUNT = MAX_RADIX << WINDOW_BITS
MAX_ITEM_COUNT = 1 << 64 - TILE_BITS
MAX_ONE_SORT_LENGTH = MAX_RADIX * BUCKET_LENGTH
# Up to this many items, lists in global memory mostly hit an H100's L2 cache, and beat two sorts.
_MAX_CACHED_ITEM_COUNT = 14 * 10**6
# With more items for each step, so few steps have links that scattering them beats unsorting.
_MAX_DENSE_ITEMS_PER_STEP = 3
_MIN_TILE_RADIX = -(-(1 << WINDOW_BITS) // BUCKET_LENGTH)  # of two sorts; a group must fit a tile
_MIN_BLOCK_COUNT = 256  # short rows share a block only if they fill this many


def prefers_buckets(out: ArraySpec, item_count: int) -> bool:
    """Return whether this module can fill `out`, and is faster than `add_swap_lists`."""
    step_count = out.shape[-1]
    if step_count > MAX_STEP_COUNT or item_count > MAX_ITEM_COUNT:
        return False
    row_count = out.size // step_count
    return step_count <= MAX_ONE_SORT_LENGTH or row_count * item_count > _MAX_CACHED_ITEM_COUNT


def add_short_rows(builder: PlanBuilder, out: ArraySpec, swap_indices: ArraySpec) -> None:
    """Apply rows of at most BUCKET_LENGTH swaps, in one launch."""
    step_count = out.shape[-1]
    row_count = out.size // step_count
    tile_row_count = min(BUCKET_LENGTH // step_count, -(-row_count // _MIN_BLOCK_COUNT))
    builder.add_kernel(
        kernels.permute_short_rows,
        -(-row_count // tile_row_count),
        TILE_LENGTH,
        BLOCK_SIZE,
        out=pack_rows(out),
        swap_indices=swap_indices.address,
        index_dtype=swap_indices.dtype,
        row_count=row_count,
        tile_row_count=tile_row_count,
        steps=create_divisor(step_count),
        bins=create_divisor(BUCKET_LENGTH // tile_row_count),
    )


class SwapBuckets:
    """Applies longer rows of swaps to `range(item_count)`, and fills `out` with the prefixes."""

    def __init__(self, builder: PlanBuilder, out: ArraySpec, item_count: int) -> None:
        self._builder, self._out, self._item_count = builder, out, item_count
        self._step_count = step_count = out.shape[-1]
        self._row_count = out.size // step_count
        self._is_full = are_identical(item_count, step_count)
        self._is_dense = self._is_full or item_count <= min(
            _MAX_DENSE_ITEMS_PER_STEP * step_count, 2**31
        )
        self._tile_count = -(-step_count // TILE_LENGTH)
        self._has_two_sorts = step_count > MAX_ONE_SORT_LENGTH
        if self._has_two_sorts:
            self._window_count = -(-step_count >> WINDOW_BITS)
            self._tile_radix = max(_MIN_TILE_RADIX, self._window_count)
            self._window_radix = -(-step_count // (BUCKET_LENGTH * self._tile_radix))
        else:
            self._window_count = self._tile_count
            self._tile_radix, self._window_radix = -(-step_count // BUCKET_LENGTH), 1
        self._bucket_count = self._tile_radix * self._window_radix
        # After a second sort, the heads reuse the first one's entries, and this many more elements.
        head_count = self._bucket_count * HEAD_COUNT
        self.padding = self._row_count * (head_count - step_count) if self._has_two_sorts else 0

    def _view_rows(self, address: Word, length: int, dtype: DType) -> PackedArgument:
        return pack_rows(ArraySpec.create_contiguous(address, (self._row_count, length), dtype))

    def _allocate_rows(self, length: int, dtype: DType = UINT32) -> PackedArgument:
        return pack_rows(self._builder.allocate_workspace((self._row_count, length), dtype))

    def _add_kernel(self, body: Callable[..., None], blocks_per_row: int, **arguments: Any) -> None:
        block_count = self._row_count * blocks_per_row
        self._builder.add_kernel(body, block_count, TILE_LENGTH, BLOCK_SIZE, **arguments)

    def _has_keys_below(self, limit: int, radix: int) -> bool:
        """Return whether all swap indices divided by `radix` are below `limit`."""
        return self._is_full or self._item_count <= radix * limit

    def _select_entry_dtype(self, radix: int, offset_bits: int) -> DType:
        return UINT32 if self._has_keys_below(1 << 32 - offset_bits, radix) else UINT64

    def add_launches(self, swap_indices: ArraySpec) -> None:
        """`swap_indices` must be followed by `self.padding` elements. It is overwritten."""
        step_count, bucket_count = self._step_count, self._bucket_count
        swap_rows = self._view_rows(swap_indices.address, step_count, swap_indices.dtype)
        address, dtype = swap_indices.address, self._select_entry_dtype(self._tile_radix, TILE_BITS)
        if not (self._is_dense and dtype == UINT32):
            shape = self._row_count, step_count
            address = self._builder.allocate_workspace(shape, dtype, self.padding).address
        entries = self._view_rows(address, step_count, dtype)
        segments = self._allocate_rows(self._tile_count * self._tile_radix)
        sorted_indices = self._allocate_rows(step_count, UINT16) if self._is_dense else None
        self._add_kernel(
            kernels.sort_tiles,
            self._tile_count,
            out=entries,
            out_indices=sorted_indices,
            segments=segments,
            swap_indices=swap_rows,
            step_count=step_count,
            tiles=create_divisor(self._tile_count),
            radix=create_divisor(self._tile_radix),
        )
        unsorted_segments = bitmap = None
        if self._has_two_sorts:
            entries, segments, unsorted_segments = self._add_window_sort(
                entries, segments, swap_indices.dtype
            )
            heads = self._view_rows(address, bucket_count * HEAD_COUNT, UINT32)
            bitmap = self._allocate_rows(bucket_count * (HEAD_COUNT // 32))
        else:
            heads = self._allocate_rows(bucket_count * HEAD_COUNT)
        buckets = {
            "heads": heads,
            "bitmap": bitmap,
            "buckets": create_divisor(bucket_count),
            "tile_radix": self._tile_radix,
        }
        self._add_kernel(
            kernels.link_buckets,
            bucket_count,
            **buckets,
            entries=entries,
            segments=segments,
            swap_indices=None if self._is_dense else swap_rows,
            window_count=self._window_count,
            offset_bits=mark_constexpr(WINDOW_BITS if self._has_two_sorts else TILE_BITS),
            step_bits=(step_count - 1).bit_length(),
            radix=create_divisor(self._window_radix),
            has_shared_bins=not self._has_keys_below(BUCKET_LENGTH, bucket_count),
        )
        if unsorted_segments:
            self._add_window_unsort(entries, unsorted_segments)
        # Each part loads its whole tile. But in short rows, whole tiles are too few to fill a GPU.
        part_length = TILE_LENGTH if unsorted_segments else TRACED_STEP_COUNT
        part_count = -(-step_count // part_length)
        self._add_kernel(
            kernels.trace_links,
            part_count,
            out=pack_rows(self._out),
            links=entries if self._is_dense else swap_rows,
            sorted_indices=sorted_indices,
            unsorted_segments=unsorted_segments,
            step_count=step_count,
            parts=create_divisor(part_count),
            part_length=part_length,
            **buckets,
        )

    def _pack_window_indices(self) -> PackedArgument:
        """They are stored in the output, which is not written until they have been read."""
        *strides, stride = self._out.strides
        stride = UINT16.itemsize if are_identical(stride, self._out.dtype.itemsize) else stride
        return pack_rows(self._out._replace(strides=(*strides, stride), dtype=UINT16))

    def _add_window_sort(
        self, tile_entries: PackedArgument, tile_segments: PackedArgument, index_dtype: DType
    ) -> tuple[PackedArgument, PackedArgument, PackedArgument | None]:
        """Return the entries, their segments, and if they will be unsorted, the tiles' segments."""
        group_count = self._window_count * self._tile_radix
        dtype = self._select_entry_dtype(self._bucket_count, WINDOW_BITS)
        entries = self._allocate_rows(self._step_count, dtype)
        segments = self._allocate_rows(group_count * self._window_radix)
        unsorted_segments = (
            self._allocate_rows(group_count * WINDOW_TILE_COUNT) if self._is_dense else None
        )
        self._add_kernel(
            kernels.sort_windows,
            group_count,
            out=entries,
            out_indices=self._pack_window_indices() if self._is_dense else None,
            segments=segments,
            unsorted_segments=unsorted_segments,
            tile_entries=tile_entries,
            tile_segments=tile_segments,
            tile_count=self._tile_count,
            tile_radix=create_divisor(self._tile_radix),
            windows=create_divisor(self._window_count),
            radix=create_divisor(self._window_radix),
            key_type=index_dtype.storage_type,
        )
        return entries, segments, unsorted_segments

    def _add_window_unsort(self, links: PackedArgument, unsorted_segments: PackedArgument) -> None:
        group_count = self._window_count * self._tile_radix
        self._add_kernel(
            kernels.unsort_windows,
            group_count,
            links=links,
            sorted_indices=self._pack_window_indices(),
            unsorted_segments=unsorted_segments,
            tile_radix=create_divisor(self._tile_radix),
            groups=create_divisor(group_count),
        )
