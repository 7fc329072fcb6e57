"""Buffers that hold a tile's samples until the exact path has replaced its fallbacks.

A *row* is one step of a thread: `tiling.lane_count` samples of each result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import cast

from isorand._core.dsl import U32, Type, Value, constant
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.vectors import extract_lane
from isorand._core.kernels.target import (
    FallbackQueue,
    KernelTarget,
    TilingConfig,
    WarpFallbackQueue,
)

# A `WarpFallbackQueue` has 64 bits for each thread.
MAX_PRIVATE_ROW_COUNT = 16
# For each thread: half of the stack that the driver reserves by default. The rest is for spills.
MAX_PRIVATE_BYTES = 512

ComputeItems = Callable[[Value], list[Value]]  # maps work items to each result's samples


class SampleTile(ABC):
    """The rows of a tile, in `buffer`."""

    def __init__(self, tiling: TilingConfig, buffer: Buffer) -> None:
        self._tiling, self._buffer = tiling, buffer

    @abstractmethod
    def _get_index(self, row: Value, result_index: int) -> Value:
        """Return the index in the buffer of this thread's first sample in `row`."""

    def load_row(self, row: Value, result_index: int, volatile: bool = False) -> Value:
        index = self._get_index(row, result_index)
        return self._buffer.load_value(index, self._tiling.lane_count, volatile)

    def store_row(self, row: Value, result_index: int, samples: Value) -> None:
        self._buffer.store_value(self._get_index(row, result_index), samples)

    @abstractmethod
    def replace_fallbacks(self, fallback_queue: FallbackQueue, compute_items: ComputeItems) -> None:
        """Store the results of `compute_items` for each item of `fallback_queue`."""


class WorkerTile(SampleTile):
    """A tile in memory that all threads of a worker can write."""

    def __init__(self, target: KernelTarget, tiling: TilingConfig, buffer: Buffer) -> None:
        super().__init__(tiling, buffer)
        self._target = target

    def _get_index(self, row: Value, result_index: int) -> Value:
        item = self._target.get_first_item(self._tiling) + row * self._tiling.stride
        return item + result_index * self._tiling.tile_size

    def replace_fallbacks(self, fallback_queue: FallbackQueue, compute_items: ComputeItems) -> None:
        zero = constant(0, U32)
        with fallback_queue.drain_items(zero, zero) as items:
            for result_index, samples in enumerate(compute_items(items)):
                for i in range(items.lane_count):
                    index = extract_lane(items, i) + result_index * self._tiling.tile_size
                    self._buffer.store_value(index, extract_lane(samples, i))
        # The exact path may have written any tile element of the warp.
        self._target.synchronize_warp()


class PrivateTile(SampleTile):
    """A tile in the local memory of GPU threads, which has space for more rows than shared memory.

    A warp runs the exact path once for up to 32 fallbacks, so more rows spread its cost further.
    """

    def __init__(self, tiling: TilingConfig, type: Type, result_count: int = 1) -> None:
        self._row_count = tiling.tile_size // tiling.stride
        length = result_count * self._row_count * tiling.lane_count
        super().__init__(tiling, Buffer.allocate_on_stack(type, length))

    def _get_index(self, row: Value, result_index: int) -> Value:
        return (row + result_index * self._row_count) * self._tiling.lane_count

    def replace_fallbacks(self, fallback_queue: FallbackQueue, compute_items: ComputeItems) -> None:
        """All threads of the warp call `compute_items` together, each for any thread's item."""

        def store_item(item: Value, results: list[Value]) -> None:
            row, lane = item // self._tiling.stride, item % self._tiling.lane_count
            for result_index, result in enumerate(results):
                self._buffer.store_value(self._get_index(row, result_index) + lane, result)

        cast(WarpFallbackQueue, fallback_queue).recompute_items(compute_items, store_item)


def select_private_row_count(row_bytes: int) -> int:
    """Return the largest power of two of rows within both limits, or 0 if no row fits."""
    row_count = min(MAX_PRIVATE_BYTES // row_bytes, MAX_PRIVATE_ROW_COUNT)
    return 1 << row_count.bit_length() >> 1
