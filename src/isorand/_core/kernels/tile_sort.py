"""A GPU block's counting sort of one tile in shared memory, and its gathering of segments.

A segment is the range of a sorted tile that has one digit. Its descriptor is a U32, with the length
in the low TILE_BITS bits and the start above them.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from llvmlite import ir

from isorand._core.dsl import (
    I32,
    U32,
    U64,
    Operand,
    Type,
    Value,
    Variable,
    constant,
    emit_if,
    emit_loop,
    emit_range_loop,
    get_current_trace,
    minimum,
    where,
)
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.vectors import concatenate_lanes, split_lanes
from isorand._core.kernels.rows import Row
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.thread_groups import ThreadGroup
from isorand._core.kernels.tracing import KernelContext

TILE_BITS = 12
TILE_LENGTH = 1 << TILE_BITS
VECTOR_LENGTH = 4  # U32 elements in one access to shared memory
MAX_SEGMENT_COUNT = VECTOR_LENGTH * BLOCK_SIZE
_THREADS_PER_SEGMENT = 4
_UNROLL_COUNT = 4
_CONCURRENT_ATOMIC_COUNT = 8  # in one thread; more would need too many registers


def pack_segment(start: Value, length: Value) -> Value:
    return start << TILE_BITS | length


def unpack_segment(descriptor: Value) -> tuple[Value, Value]:
    """Return the start and the length."""
    return descriptor >> TILE_BITS, descriptor & TILE_LENGTH - 1


def load_element(row: Row, index: Value) -> Value:
    """Like `Row.get_element`, for an `index` of any unsigned type."""
    return row.get_element(index.convert_to(U64))


def load_if(
    condition: Value, row: Row, index: Value, load: Callable[[Row, Value], Value] = load_element
) -> Value:
    """Return `load(row, index)`, or 0 without accessing memory if `condition` is false."""
    element = Variable.from_value(constant(0, row.dtype.storage_type))
    with emit_if(condition):
        element.set_value(load(row, index))
    return element.get_value()


def store_element(row: Row, index: Value, element: Value) -> None:
    """Like `Row.set_element`, for an `index` and an `element` of any unsigned type."""
    row.set_element(index.convert_to(U64), element.convert_to(row.dtype.storage_type))


def materialize_value(value: Value) -> Value:
    """Compute `value` here. LLVM would delay that, and keep all of its operands in registers."""
    llvm_type, constraints = value.ir.type, "=r,0" if value.type == U32 else "=l,0"
    signature = ir.FunctionType(llvm_type, [llvm_type])
    node = get_current_trace().builder.asm(signature, "", constraints, [value.ir], True)
    return Value(node, value.type)


class Tile:
    """Up to `capacity` elements, which the threads of a block hold in registers.

    A list of values has one for each of the thread's `ranks`, which are indices into the tile.
    Ranks at or past the tile's `count` are inactive. Digits are below `bin_count`.
    """

    def __init__(
        self,
        context: KernelContext,
        element_type: Type,
        bin_count: int,
        capacity: int = TILE_LENGTH,
    ) -> None:
        self.group = ThreadGroup(context, BLOCK_SIZE)
        self.thread_id = context.target.get_thread_id()
        self._offsets = range(0, capacity, BLOCK_SIZE)
        self.ranks = [self.thread_id + x for x in self._offsets]
        self._element_type, self._bin_count, self._capacity = element_type, bin_count, capacity

    @property
    def elements(self) -> Buffer:
        return self.group.block.allocate_buffer("elements", self._element_type, self._capacity)

    @property
    def _bins(self) -> Buffer:
        length = max(self._bin_count, 2 * MAX_SEGMENT_COUNT)
        return self.group.block.allocate_buffer("bins", U32, length)

    def list_vector_starts(self, length: int) -> list[Value]:
        """Return the first index of each of this thread's vectors in `length` elements."""
        first = VECTOR_LENGTH * self.thread_id
        return [first + i for i in range(0, length, VECTOR_LENGTH * BLOCK_SIZE)]

    def clear_buffer(self, buffer: Buffer, length: int) -> None:
        """Set `length` U32 elements to 0.

        This is a loop, so that ptxas cannot interleave preceding loads with their later uses. It
        would then wait for each load before it issues the next.
        """
        zeros = constant(0, U32).broadcast_lanes(VECTOR_LENGTH)
        emit_short_loop(
            materialize_value(VECTOR_LENGTH * self.thread_id),
            constant(length, U32),
            VECTOR_LENGTH * BLOCK_SIZE,
            lambda index, i: buffer.advance_start(index).store_value(i, zeros),
        )

    def list_active_flags(self, count: Value) -> list[Value]:
        """Return whether each rank is below `count`. All comparisons share one register."""
        remaining = materialize_value(count - self.thread_id).bitcast_to(I32)
        return [remaining > x for x in self._offsets]

    def load_elements(self, row: Row, count: Value) -> list[Value]:
        """Load the first `count` elements of `row`. Inactive ranks get 0."""
        row, flags = row.skip_elements(self.thread_id), self.list_active_flags(count)
        pairs = zip(flags, self._offsets, strict=True)
        return [load_if(is_active, row, constant(offset, U64)) for is_active, offset in pairs]

    def store_elements(self, row: Row, elements: Sequence[Value], count: Value) -> None:
        row, flags = row.skip_elements(self.thread_id), self.list_active_flags(count)
        for offset, is_active, element in zip(self._offsets, flags, elements, strict=True):
            with emit_if(is_active):
                store_element(row, constant(offset, U64), element)

    def load_shared(self, buffer: Buffer) -> list[Value]:
        """Return the element of `buffer` at each rank."""
        return [buffer.advance_start(self.thread_id).load_value(x) for x in self._offsets]

    def store_shared(self, buffer: Buffer, elements: Sequence[Value]) -> None:
        for offset, element in zip(self._offsets, elements, strict=True):
            buffer.advance_start(self.thread_id).store_value(
                offset, element.convert_to(buffer.type)
            )

    def share_elements(self, elements: Sequence[Value]) -> None:
        """Copy `elements` to `self.elements`, for all threads."""
        self.store_shared(self.elements, elements)
        self.group.synchronize_threads()

    def _concatenate_segments(self, lengths: Sequence[Value]) -> tuple[list[Value], Value]:
        """Return descriptors for `lengths`, after those of all preceding threads, and the total."""
        start, total = self.group.scan_threads(reduce(operator.add, lengths))
        descriptors = []
        for length in lengths:
            descriptors.append(pack_segment(start, length))
            start = start + length
        return descriptors, total

    def load_descriptors(self, descriptors: Row, segment_count: Value) -> list[Value]:
        """Return this thread's vector of `descriptors`, with 0 past `segment_count`."""
        segments = [VECTOR_LENGTH * self.thread_id + i for i in range(VECTOR_LENGTH)]
        return [load_if(x < segment_count, descriptors, x) for x in segments]

    def gather_segments(
        self,
        descriptors: Sequence[Value],
        segment_count: Value,
        stride: Operand,
        buffer: Buffer | None = None,
    ) -> tuple[list[Value], Value]:
        """Concatenate segments. Return each rank's source index, 0 if inactive, and the count.

        The start of segment `i` is relative to `i * stride`. The indices are also left in `buffer`.
        """
        buffer = buffer or Buffer(self.elements.pointer, U32)
        starts, lengths = zip(*map(unpack_segment, descriptors), strict=True)
        destinations, count = self._concatenate_segments(lengths)
        first = VECTOR_LENGTH * self.thread_id
        sources = [(first + i) * stride + start for i, start in enumerate(starts)]
        self._bins.store_value(first, concatenate_lanes(destinations))
        self._bins.store_value(first + MAX_SEGMENT_COUNT, concatenate_lanes(sources))
        self.group.synchronize_threads()
        first = self.thread_id // _THREADS_PER_SEGMENT
        with emit_range_loop(first, segment_count, BLOCK_SIZE // _THREADS_PER_SEGMENT) as segment:
            start, length = unpack_segment(self.get_destination(segment))
            distance = self._bins.load_value(segment + MAX_SEGMENT_COUNT) - start
            start, stop = start + self.thread_id % _THREADS_PER_SEGMENT, start + length
            emit_short_loop(
                start,
                stop,
                _THREADS_PER_SEGMENT,
                lambda rank, i: buffer.advance_start(rank).store_value(i, rank + distance + i),
            )
        # Masking the indices instead would make ptxas wait for each load that uses one.
        emit_short_loop(
            count + self.thread_id,
            constant(self._capacity, U32),
            BLOCK_SIZE,
            lambda rank, i: buffer.advance_start(rank).store_value(i, constant(0, U32)),
        )
        self.group.synchronize_threads()
        return self.load_shared(buffer), count

    def get_destination(self, segment: Value) -> Value:
        """Return the descriptor of the ranks that `gather_segments` gave to `segment`."""
        return self._bins.load_value(segment)

    def mask_digits(self, digits: Sequence[Value], count: Value) -> list[Value]:
        """Give inactive ranks the last WARP_SIZE bins, which is cheaper than a branch."""
        spare_bin = self._bin_count - WARP_SIZE + self.thread_id % WARP_SIZE
        pairs = zip(self.list_active_flags(count), digits, strict=True)
        return [where(is_active, digit, spare_bin) for is_active, digit in pairs]

    def clear_bins(self) -> None:
        self.clear_buffer(self._bins, self._bin_count)
        self.group.synchronize_threads()

    def sort_elements(self, elements: Sequence[Value], digits: Sequence[Value]) -> list[Value]:
        """Group `elements` by digit in `self.elements`, and return the index of each there.

        The bins must be clear. The order within a digit varies between runs.
        """
        for digit in digits:
            self._bins.atomic_add(digit, constant(1, U32))
        self.group.synchronize_threads()
        starts = self.list_vector_starts(self._bin_count)
        vectors = [self._bins.load_value(x, VECTOR_LENGTH) for x in starts]
        descriptors, _ = self._concatenate_segments(
            [length for x in vectors for length in split_lanes(x, VECTOR_LENGTH)]
        )
        for i, start in enumerate(starts):
            vector = concatenate_lanes(descriptors[i * VECTOR_LENGTH :][:VECTOR_LENGTH])
            self._bins.store_value(start, vector)
        self.group.synchronize_threads()
        indices: list[Value] = []
        for first in range(0, len(digits), _CONCURRENT_ATOMIC_COUNT):
            batch = slice(first, first + _CONCURRENT_ATOMIC_COUNT)
            increment = constant(TILE_LENGTH, U32)
            indices += [self._bins.atomic_add(x, increment) >> TILE_BITS for x in digits[batch]]
            for index, element in zip(indices[batch], elements[batch], strict=True):
                self.elements.store_value(index, element)
        self.group.synchronize_threads()
        return indices

    def get_range(self, digit: Value) -> tuple[Value, Value]:
        """Return the start and the stop of the sorted elements that have `digit`."""
        stop, length = unpack_segment(self._bins.load_value(digit))
        return stop - length, stop


def emit_short_loop(
    start: Value, stop: Value, step: int, emit_body: Callable[[Value, int], None]
) -> None:
    """Emit `emit_body(base, offset)` for each `base + offset` in `range(start, stop, step)`.

    The body is unrolled and predicated. If ptxas could compute the trip count, it would add
    remainder loops, all of which a divergent warp executes.
    """
    cursor = Variable.from_value(start)
    with emit_loop() as exit_loop_unless:
        base = cursor.get_value()
        remaining = (stop - base).bitcast_to(I32)
        for offset in range(0, _UNROLL_COUNT * step, step):
            with emit_if(remaining > offset):
                emit_body(base, offset)
        cursor.set_value(minimum(base + _UNROLL_COUNT * step, stop))
        exit_loop_unless(remaining > _UNROLL_COUNT * step)
