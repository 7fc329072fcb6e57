"""The interface that a compilation target provides to kernels.

A work item is the unit of work of a kernel. Each worker (a CPU chunk or a GPU block) processes a
contiguous range of work items. That range is divided into tiles, and each tile into steps. In one
step, a thread processes one work item per SIMD lane.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from isorand._core.dsl import Type, Value
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.trace import TargetIntrinsics
from isorand._core.kernels.argument_block import ElementwiseKernelSpec

WARP_SIZE, BLOCK_SIZE = 32, 256  # GPU threads per warp and per block


class TilingConfig(NamedTuple):
    """How the elementwise kernel divides a worker's items into tiles and steps."""

    lane_count: int  # SIMD lanes per step
    stride: int  # work items between consecutive steps of one thread
    granule_size: int  # the steps of a tile cover a multiple of this many items
    tile_size: int  # work items per tile
    exact_lane_count: int  # SIMD lanes in the exact path
    unroll_count: int = 1  # steps that are computed before any is stored
    batch_size: int = 0  # work items per `StepBatch`, or 0 if the fast path is a single loop
    fuses_aes: bool = False  # whether AES and the sampler share one loop despite `batch_size`
    max_cause_count: int = 0  # if above 0, the fast path has a `CauseTrackingContext`


class FallbackQueue(Protocol):
    """The work items of one tile, as U32, that the exact path must recompute."""

    def add_items(
        self, first_item: Value, packed_mask: Value, valid: Value | None, cause: int = 0
    ) -> None:
        """Enqueue the lanes of the step at `first_item` that are set in both masks.

        `packed_mask` comes from `pack_mask`. If `valid` is None, all lanes are valid. `first_item`
        may omit the thread's `get_first_item`. The queue may group items by `cause`. A step makes
        at most one call for each cause, with disjoint masks.
        """

    def drain_items(self, start: Value, stop: Value) -> AbstractContextManager[Value]:
        """Emit a loop over the enqueued items and the items in `range(start, stop)`.

        Several lanes of one iteration may have the same item. Two iterations must not, because an
        in-place draw would read its own sample as a parameter.
        """


class WarpFallbackQueue(FallbackQueue, Protocol):
    """The `FallbackQueue` of a target whose warps have several threads."""

    def recompute_items(
        self,
        compute_item: Callable[[Value], list[Value]],
        store_item: Callable[[Value, list[Value]], None],
    ) -> None:
        """Like `drain_items`, for results that only the thread that enqueued an item can store.

        All threads of the warp call `compute_item(item)` together, and several may have the same
        item. Its owner then calls `store_item(item, results)`. The results must be scalars.
        """


class ThreadBlock(Protocol):
    """The threads of one worker and their shared memory. On a CPU this is a single thread."""

    def is_first_thread(self) -> Value:
        """Return whether this is thread 0 of the block."""

    def allocate_buffer(self, name: str, element_type: Type, length: int) -> Buffer:
        """Allocate `length` elements that all threads of the block share."""

    def distribute_range(
        self, start: Value, stop: Value, lane_count: int, group_size: Value | None = None
    ) -> AbstractContextManager[tuple[Value, Value]]:
        """Emit a loop that distributes `range(start, stop)` over the threads and their lanes.

        It yields the index of lane 0 and the indices of all lanes, which may exceed `stop`. If
        `group_size` (a power of two) is given, each group of that many threads runs its own loop.
        """

    def add_atomically(self, buffer: Buffer, index: Value, amount: Value) -> None:
        """Add each lane of `amount` to the U32 or U64 `buffer[index]`, atomically."""

    def increment_counter(self, counter: Buffer) -> Value:
        """Atomically increment the U32 `counter[0]` and return its previous value."""


class KernelTarget(TargetIntrinsics, Protocol):
    """The operations that kernels need and that CPUs and GPUs implement differently."""

    thread_count: int  # threads per worker
    warp_size: int  # threads that must call `store_step` together

    def get_thread_id(self) -> Value:
        """Return this thread's index in its worker, as U32."""

    def get_lane_count(self, registers: int) -> int:
        """Return the number of U32 lanes in `registers` vector registers, or 1 on a GPU."""

    def shuffle_from_lane(self, value: Value, lane_id: Value) -> Value:
        """Return the scalar `value` of the thread with index `lane_id` in this warp."""

    def reduce_all_in_warp(self, condition: Value) -> Value:
        """Return whether `condition` is true in every thread of the warp."""

    def reduce_max_in_warp(self, value: Value) -> Value:
        """Return the maximum of the scalar U32 `value` over the threads of the warp."""

    def synchronize_warp(self) -> None:
        """Emit a barrier for the warp, after which its threads see each other's writes."""

    def synchronize_block(self) -> None:
        """Emit a barrier for the worker, after which its threads see each other's writes."""

    def order_global_accesses(self) -> None:
        """Emit an acquire-release fence for GPU blocks that communicate through atomics.

        It has no effect on a CPU, whose workers never communicate within a launch.
        """

    def limit_registers(self, max_registers: int) -> None:
        """Override the default limit on registers per GPU thread. It has no effect on a CPU."""

    def record_error_index(self, address: Value, index: Value) -> None:
        """Atomically lower the error index at `address` (`Header.error_address`) to `index`."""

    def lookup_nibble(self, table: Buffer, index: Value) -> Value:
        """Return `table[index & 15]` for each lane, where `table` holds 16 U32 entries."""

    def get_tiling_config(self, spec: ElementwiseKernelSpec, regime: str = "") -> TilingConfig:
        """Return the tiling for `spec`. Steps may be shorter in a discrete sampler's `regime`."""

    def get_first_item(self, tiling: TilingConfig) -> Value:
        """Return the offset of this thread's first step within each tile."""

    def create_fallback_queue(self, tiling: TilingConfig, tile_start: Value) -> FallbackQueue:
        """Create an empty fallback queue for the tile that begins at item `tile_start`."""

    def prefetch_bytes(self, address: Value, size: int = 1) -> None:
        """Prefetch the `size` bytes at `address`, which this thread's next step reads."""

    def create_thread_block(self, shared_bytes: int | None = None) -> ThreadBlock:
        """Return a `ThreadBlock` for the threads of this worker.

        A kernel that never calls `store_step` may give the total size of its buffers as
        `shared_bytes`, which leaves all other shared memory to lookup tables.
        """

    def get_vector_alignment(self, size: int) -> int:
        """Return the alignment in bytes that a vector access of `size` bytes requires."""

    def transpose_warp_values(self, value: Value) -> Value:
        """Convert `value` from blocked to striped layout, so that stores coalesce.

        Element `i` of the warp's steps moves to the thread with lane ID `i % warp_size`.
        """

    def store_step(self, address: Value, value: Value, alignment_reference: Value) -> None:
        """Store one step of a granule that is contiguous in memory, at any alignment.

        `alignment_reference` must be the same in all threads of the warp, and have the same
        alignment as `address`.
        """
