"""Groups of threads that cooperate on one row: a single thread, a warp or a block.

On a CPU a group is always one thread with SIMD vectors. Every reduction is independent of the order
of its operands, so the group size never affects a result.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from isorand._core.dsl import (
    BOOL,
    I64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.vectors import (
    compute_prefix_sums,
    concatenate_lanes,
    extract_lane,
    make_constant_vector,
    reduce_lanes,
    split_lanes,
)
from isorand._core.kernels.tracing import KernelContext

SINGLE_THREAD = 1  # the other group sizes are WARP_SIZE and BLOCK_SIZE


class LaneRange(NamedTuple):
    """The row indices that one thread's lanes process. Lanes at or past `stop` are inactive."""

    first: Value
    stride: int
    lane_count: int
    stop: Value

    @property
    def indices(self) -> Value:
        return self.first + make_constant_vector(
            range(0, self.lane_count * self.stride, self.stride), U64
        )

    @property
    def valid(self) -> Value:
        # AVX2 has only signed integer comparisons.
        return self.indices.bitcast_to(I64) < self.stop.bitcast_to(I64)

    @property
    def is_full(self) -> Value:
        """Whether all lanes are active."""
        return self.first + (self.lane_count - 1) * self.stride < self.stop


class ThreadGroup:
    """A group of `size` consecutive threads, limited to the worker's thread count."""

    def __init__(self, context: KernelContext, size: int) -> None:
        self._context = context
        self.target = context.target
        self.block = context.target.create_thread_block()
        self.size = min(size, context.target.thread_count)
        self.thread_rank = (context.target.get_thread_id() % self.size).convert_to(U64)

    @property
    def is_first_thread(self) -> Value:
        return self.thread_rank == 0

    def create_warp_group(self) -> "ThreadGroup":
        """Return the group of those threads of this group that are in this thread's warp."""
        return ThreadGroup(self._context, min(self.size, self.target.warp_size))

    def exchange_values(self, value: Value, distance: int) -> Value:
        """Return the scalar `value` of the thread whose lane ID differs by the bit `distance`."""
        lane_id = self.thread_rank.convert_to(U32) % self.target.warp_size
        return self.target.shuffle_from_lane(value, lane_id ^ distance)

    def broadcast_value(self, value: Value, rank: Value) -> Value:
        """Return the `value` of the thread with `rank`. The group is one thread or a warp."""
        if self.size == 1:
            return value
        lanes = split_lanes(value, value.lane_count)
        return concatenate_lanes(
            [self.target.shuffle_from_lane(x, rank.convert_to(U32)) for x in lanes]
        )

    def get_lane_count(self, gpu_lane_count: int, registers: int = 1) -> int:
        """Return `gpu_lane_count` on a GPU, or the lanes in `registers` vectors on a CPU.

        A GPU thread processes several elements so that their loads overlap.
        """
        return (
            gpu_lane_count
            if self.target.thread_count > 1
            else self.target.get_lane_count(registers)
        )

    def iterate_items(self) -> AbstractContextManager[Value]:
        """Emit a loop over this group's share of the worker's items."""
        context = self._context
        group_index = (self.target.get_thread_id() // self.size).convert_to(U64)
        return emit_range_loop(
            context.start + group_index, context.stop, self.target.thread_count // self.size
        )

    @contextmanager
    def iterate_costly_items(self) -> Iterator[Value]:
        """Like `iterate_items`, for a launch whose `cost_per_item` exceeds 1.

        A GPU's group then has one item. Without a loop, LLVM hoists no values into registers.
        """
        if self.target.thread_count == 1:
            with self.iterate_items() as item:
                yield item
            return
        item = self._context.start + (self.target.get_thread_id() // self.size).convert_to(U64)
        with emit_if(item < self._context.stop):
            yield item

    @contextmanager
    def iterate_range(
        self, start: Value | int, stop: Value, lane_count: int
    ) -> Iterator[LaneRange]:
        """Emit a loop over `range(start, stop)` in which adjacent threads take adjacent indices."""
        with emit_range_loop(self.thread_rank + start, stop, self.size * lane_count) as first:
            yield LaneRange(first, self.size, lane_count, stop)

    @contextmanager
    def iterate_warp_ranges(self, stop: Value, lane_count: int) -> Iterator[LaneRange]:
        """Like `iterate_range`, but a short range occupies only the first warps."""
        warp_size = min(self.size, self.target.warp_size)
        start = self.thread_rank // warp_size * (warp_size * lane_count)
        start = start + self.thread_rank % warp_size
        with emit_range_loop(start, stop, self.size * lane_count) as first:
            yield LaneRange(first, warp_size, lane_count, stop)

    def iterate_vectors(self, stop: Value, lane_count: int) -> AbstractContextManager[Value]:
        """Emit a loop that gives each thread `lane_count` consecutive indices below `stop`.

        It yields the first as a U32. The others may exceed `stop`.
        """
        first = self.thread_rank.convert_to(U32) * lane_count
        return emit_range_loop(first, stop.convert_to(U32), self.size * lane_count)

    def synchronize_threads(self) -> None:
        """Emit a barrier for the threads of this group."""
        if self.size > self.target.warp_size:
            self.target.synchronize_block()
        elif self.size > 1:
            self.target.synchronize_warp()

    def reduce_values(self, value: Value, operation: Callable[[Value, Value], Value]) -> Value:
        """Reduce `value` over all lanes of all threads. Every thread receives the result."""
        value = reduce_lanes(value, operation)
        warp_size = min(self.size, self.target.warp_size)
        for distance in (1 << k for k in range(warp_size.bit_length() - 1)):
            value = operation(value, self.exchange_values(value, distance))
        return (
            value
            if self.size == warp_size
            else reduce_lanes(self._gather_warp_values(value), operation)
        )

    def select_max_tuple(self, words: Sequence[Value], round_index: Value) -> list[Value]:
        """Return the threads' lexicographically greatest tuple of three U32 `words`.

        It is also a barrier for the group. Calls that no other barrier separates must have
        consecutive values of `round_index`.
        """

        def select_in_warp(words: Sequence[Value]) -> list[Value]:
            maxima, is_candidate = [], constant(True, BOOL)
            for word in words:
                maxima.append(self.target.reduce_max_in_warp(where(is_candidate, word, 0)))
                is_candidate = is_candidate & (word == maxima[-1])
            return maxima

        if self.size == 1:
            return list(words)
        words, warp_count = select_in_warp(words), self.size // self.target.warp_size
        if warp_count == 1:
            self.synchronize_threads()
            return words
        # Rounds alternate between two halves, so that none overwrites what a thread has to read.
        shared = self.block.allocate_buffer("warp_maxima", U32, 2 * warp_count * 4)
        rank, first = self.thread_rank.convert_to(U32), round_index.convert_to(U32) % 2 * warp_count
        with emit_if(rank % self.target.warp_size == 0):
            index = first + rank // self.target.warp_size
            shared.store_value(index * 4, concatenate_lanes([*words, constant(0, U32)]))
        self.synchronize_threads()
        return select_in_warp(
            split_lanes(shared.load_value((first + rank % warp_count) * 4, 4), 4)[:3]
        )

    def _gather_warp_values(self, value: Value) -> Value:
        """Return a vector that holds, for each warp, the `value` of its last thread."""
        warp_size = self.target.warp_size
        shared = self.block.allocate_buffer(
            f"warps_{value.type.get_intrinsic_suffix()}", value.type, self.size // warp_size
        )
        # Other threads may still be reading the buffer's previous contents.
        self.target.synchronize_block()
        with emit_if(self.thread_rank % warp_size == warp_size - 1):
            shared.store_value(self.thread_rank // warp_size, value)
        self.target.synchronize_block()
        return shared.load_value(0, self.size // warp_size)

    def scan_threads(self, value: Value) -> tuple[Value, Value]:
        """Return the sum of the integer `value` over preceding threads, and over all threads."""
        target, warp_size = self.target, min(self.size, self.target.warp_size)
        inclusive_sum, lane_id = value, self.thread_rank.convert_to(U32) % warp_size
        for distance in (1 << k for k in range(warp_size.bit_length() - 1)):
            preceding = target.shuffle_from_lane(inclusive_sum, lane_id - distance)
            inclusive_sum = inclusive_sum + where(lane_id >= distance, preceding, 0)
        if self.size == warp_size:
            last_lane_id = constant(warp_size - 1, U32)
            exclusive_sum = inclusive_sum - value
            total = (
                target.shuffle_from_lane(inclusive_sum, last_lane_id) if warp_size > 1 else value
            )
            return exclusive_sum, total
        warp_totals = self._gather_warp_values(inclusive_sum)
        preceding = where(
            make_constant_vector(range(warp_totals.lane_count), U64)
            < self.thread_rank // warp_size,
            warp_totals,
            0,
        )
        exclusive_sum = reduce_lanes(preceding, operator.add) + inclusive_sum - value
        return exclusive_sum, reduce_lanes(warp_totals, operator.add)


class PrefixScan:
    """Prefix sums of U64 amounts over `range(start, stop)`, one contiguous segment per thread.

    `load_amounts` must return 0 in inactive lanes. `total` is the sum of all amounts.
    """

    def __init__(
        self,
        group: ThreadGroup,
        start: Value,
        stop: Value,
        load_amounts: Callable[[LaneRange], Value],
        lane_count: int,
    ) -> None:
        self._group = group
        self._load_amounts = load_amounts
        self._lane_count = lane_count
        segment_length = (stop - start + group.size - 1) // group.size
        self._start = start + segment_length * group.thread_rank
        self._stop = minimum(self._start + segment_length, stop)
        segment_sums = Variable.from_value(constant(0, U64), lane_count)
        with self._iterate_segment() as lane_range:
            segment_sums.set_value(segment_sums.get_value() + load_amounts(lane_range))
        self._prefix, self.total = group.scan_threads(
            reduce_lanes(segment_sums.get_value(), operator.add)
        )

    @contextmanager
    def _iterate_segment(self) -> Iterator[LaneRange]:
        with emit_range_loop(self._start, self._stop, self._lane_count) as first:
            yield LaneRange(first, 1, self._lane_count, self._stop)

    @contextmanager
    def iterate_sums(self) -> Iterator[tuple[LaneRange, Value]]:
        """Emit a loop that yields each `LaneRange` and its inclusive prefix sums."""
        carry = Variable.from_value(self._prefix)
        with self._iterate_segment() as lane_range:
            sums = compute_prefix_sums(self._load_amounts(lane_range)) + carry.get_value()
            carry.set_value(extract_lane(sums, self._lane_count - 1))
            yield lane_range, sums

    def find_partition_point(self, predicate: Callable[[Value], Value]) -> tuple[Value, Value]:
        """Return how many prefix sums satisfy `predicate`, and the last that does (0 if none)."""
        match_count, last_sum = (
            Variable.from_value(constant(0, U64), self._lane_count) for _ in range(2)
        )
        with self.iterate_sums() as (lane_range, sums):
            matches = predicate(sums) & lane_range.valid
            match_count.set_value(match_count.get_value() + matches.convert_to(U64))
            last_sum.set_value(where(matches, sums, last_sum.get_value()))
        total_count = self._group.reduce_values(match_count.get_value(), operator.add)
        return total_count, self._group.reduce_values(last_sum.get_value(), maximum)
