"""`FallbackQueue` for CUDA: each thread records its fallbacks, and the warp divides them evenly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_

from isorand._core.backends.cuda.warp import (
    compute_warp_prefix_sum,
    read_special_register,
    reduce_any_in_warp,
    shuffle_from_lane,
    shuffle_value,
    synchronize_warp,
)
from isorand._core.dsl import (
    U32,
    U64,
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
from isorand._core.dsl.values import call_intrinsic, count_trailing_zeros
from isorand._core.dsl.vectors import extract_lane, join_words
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE, TilingConfig


class WarpFallbackMask:
    """A U64 in each thread, with one bit for each of the thread's 64 work items in a tile."""

    def __init__(self, tiling: TilingConfig, tile_start: Value) -> None:
        self._tiling, self._tile_start = tiling, tile_start
        self._mask = Variable.from_value(constant(0, U64))

    def add_items(
        self, first_item: Value, packed_mask: Value, valid: Value | None, cause: int = 0
    ) -> None:
        tiling = self._tiling
        with emit_if(reduce_any(packed_mask), likely=False):
            packed_mask = packed_mask if valid is None else packed_mask & valid
            lane_bits = [
                where(extract_lane(packed_mask, i), first_item.make_constant(1 << i), 0)
                for i in range(tiling.lane_count)
            ]
            shift = first_item % tiling.tile_size // tiling.stride * tiling.lane_count
            self._mask.set_value(
                self._mask.get_value()
                | reduce(or_, lane_bits).convert_to(U64) << shift.convert_to(U64)
            )

    def recompute_items(
        self,
        compute_item: Callable[[Value], list[Value]],
        store_item: Callable[[Value, list[Value]], None],
    ) -> None:
        mask, lane_id = self._mask.get_value(), read_special_register("tid.x") % WARP_SIZE
        with emit_if(reduce_any_in_warp(mask != 0)):
            own_count = call_intrinsic("ctpop", mask).convert_to(U32)
            prefix_sum = compute_warp_prefix_sum(own_count)
            fallback_count = shuffle_from_lane(prefix_sum, WARP_SIZE - 1)
            pending, own_rank = map(Variable.from_value, (mask, prefix_sum - own_count))
            with emit_range_loop(constant(0, U32), fallback_count, WARP_SIZE) as first_rank:
                rank = minimum(first_rank + lane_id, fallback_count - 1)
                results = compute_item(self._find_fallback(rank, prefix_sum))
                with emit_loop() as exit_loop_unless:
                    has_result = own_rank.get_value() < minimum(prefix_sum, first_rank + WARP_SIZE)
                    exit_loop_unless(reduce_any_in_warp(has_result))
                    source_lane = own_rank.get_value() % WARP_SIZE
                    own_results = [shuffle_value(x, source_lane) for x in results]
                    with emit_if(has_result):
                        store_item(self._get_item(lane_id, pending.get_value()), own_results)
                        pending.set_value(pending.get_value() & (pending.get_value() - 1))
                        own_rank.set_value(own_rank.get_value() + 1)

    @contextmanager
    def drain_items(self, start: Value, stop: Value) -> Iterator[Value]:
        """Emit one loop over the warp's fallbacks, then over its part of range(start, stop)."""
        thread_id, mask, zero = (
            read_special_register("tid.x"),
            self._mask.get_value(),
            constant(0, U32),
        )
        lane_id = thread_id % WARP_SIZE
        prefix_sum, fallback_count, assigned_count = (Variable.from_value(zero) for _ in range(3))
        with emit_if(reduce_any_in_warp(mask != 0)):
            prefix_sum.set_value(
                compute_warp_prefix_sum(call_intrinsic("ctpop", mask).convert_to(U32))
            )
            fallback_count.set_value(shuffle_from_lane(prefix_sum.get_value(), WARP_SIZE - 1))
        range_item = Variable.from_value(start + (thread_id - lane_id))  # lane 0's next item
        with emit_loop() as exit_loop_unless:
            has_fallbacks = assigned_count.get_value() < fallback_count.get_value()
            exit_loop_unless(has_fallbacks | (range_item.get_value() < stop))
            # Order this loop's stores after the other threads' fast-path stores.
            synchronize_warp()
            rank = assigned_count.get_value() + lane_id
            item = Variable.from_value(range_item.get_value() + lane_id)
            has_work = where(
                has_fallbacks, rank < fallback_count.get_value(), item.get_value() < stop
            )
            with emit_if(has_fallbacks):
                item.set_value(
                    self._find_fallback(where(has_work, rank, 0), prefix_sum.get_value())
                )
            assigned_count.set_value(assigned_count.get_value() + WARP_SIZE)
            range_item.set_value(
                where(has_fallbacks, range_item.get_value(), range_item.get_value() + BLOCK_SIZE)
            )
            with emit_if(has_work):
                yield item.get_value()

    def _find_fallback(self, rank: Value, prefix_sum: Value) -> Value:
        """Return the work item of the warp's `rank`-th fallback.

        `prefix_sum` is the inclusive sum of the threads' fallback counts. A binary search in it
        finds the thread that owns the fallback.
        """
        owner_lane = preceding_count = constant(0, U32)
        for stride in (16, 8, 4, 2, 1):
            probed_sum = shuffle_from_lane(prefix_sum, owner_lane + (stride - 1))
            preceding_count = where(probed_sum <= rank, probed_sum, preceding_count)
            owner_lane = where(probed_sum <= rank, owner_lane + stride, owner_lane)
        halves = (self._mask.get_value() >> 32, self._mask.get_value())
        mask = Variable.from_value(
            join_words(*(shuffle_from_lane(x.convert_to(U32), owner_lane) for x in halves))
        )
        with emit_range_loop(preceding_count, rank):
            mask.set_value(mask.get_value() & (mask.get_value() - 1))
        return self._get_item(owner_lane, mask.get_value())

    def _get_item(self, owner_lane: Value, mask: Value) -> Value:
        """Return the work item of the lowest bit of `mask`, in the thread `owner_lane`."""
        bit, tiling = count_trailing_zeros(mask).convert_to(U32), self._tiling
        owner_thread_id = read_special_register("tid.x") // WARP_SIZE * WARP_SIZE + owner_lane
        step_start = self._tile_start + bit // tiling.lane_count * tiling.stride
        return step_start + owner_thread_id * tiling.lane_count + bit % tiling.lane_count
