"""Sampling for reductions: the samples of a draw, a tile at a time, in an order fixed by the call.

The positions of a draw of shape (sample_count, column_count) are viewed as rows of
lcm(column_count, GROUP_SIZE) *slots*, starting at the group that contains the first position. So a
slot stays in one column. A *strip* is a fixed number of consecutive rows, and a work item is one
group of slots in one strip, which a thread follows down the rows. Lanes outside the draw are
inactive.

A tile's fallbacks are recomputed before any of its samples is read. A reduction therefore sees each
sample once, and cannot depend on which ones the fast path deferred.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from isorand._core.dsl import (
    BOOL,
    F32,
    F64,
    U32,
    U64,
    Type,
    Value,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    get_current_trace,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.memory import Buffer, gather_lanes
from isorand._core.dsl.vectors import (
    extract_lane,
    make_constant_vector,
    reduce_lanes,
    shuffle_lanes,
)
from isorand._core.dtypes import BOOLEAN, FLOAT32, DType
from isorand._core.engines.counter_layout import GroupWordSource, PhiloxStream, PositionWordSource
from isorand._core.engines.draw_layout import GROUP_SIZE
from isorand._core.engines.sampling_context import ExactContext, FastPathContext, SamplingContext
from isorand._core.kernels.argument_block import Axis, ElementwiseKernelSpec
from isorand._core.kernels.array_access import StridedLayout, divide_index
from isorand._core.kernels.parameters import ParameterArguments
from isorand._core.kernels.sample_tiles import (
    PrivateTile,
    SampleTile,
    WorkerTile,
    select_private_row_count,
)
from isorand._core.kernels.sampler import has_earlier_failure
from isorand._core.kernels.target import BLOCK_SIZE, FallbackQueue
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_from_storage
from isorand._core.programs.distribution import ProgramDistribution
from isorand._core.programs.draw_tiles import has_frequent_fallbacks
from isorand._core.programs.emission import emit_samples, encode_failure

CHUNK_ROW_COUNT = 4  # a tile has a multiple of this many rows
_CPU_TILE_CHUNK_COUNT = 16  # for up to four results; with more, a tile must still fit the stack
# A larger tile is in the workspace. This leaves shared memory for one lookup table.
_MAX_SHARED_TILE_BYTES = 32 * 1024
_MAX_UNROLLED_NODE_COUNT = 24  # for a longer program, the loop over rows costs little


def get_sample_type(dtype: DType) -> Type:
    """Return the float type in which samples of `dtype` are reduced."""
    return F32 if dtype is BOOLEAN or dtype.compute_dtype is FLOAT32 else F64


class StripSpec(NamedTuple):
    """Everything that the code of a `StripSampler` depends on."""

    elementwise: ElementwiseKernelSpec  # of one sample for each column
    result_count: int
    is_single_column: bool
    key_axis_count: int  # 0 without batched keys

    @property
    def distribution(self) -> ProgramDistribution:
        assert isinstance(self.elementwise.distribution, ProgramDistribution)
        return self.elementwise.distribution

    @property
    def _row_bytes(self) -> int:
        return get_sample_type(self.elementwise.out.dtype).size * self.result_count * GROUP_SIZE

    @property
    def private_row_count(self) -> int:
        """The rows of a GPU's `PrivateTile`, or 0 if it has a `WorkerTile` of one chunk."""
        program, row_count = self.distribution.program, select_private_row_count(self._row_bytes)
        # An expensive program defers no sample.
        defers_often = not program.is_expensive and any(map(has_frequent_fallbacks, program.nodes))
        return row_count if defers_often and row_count > CHUNK_ROW_COUNT else 0

    @property
    def gpu_tile_bytes(self) -> int:
        """The size of a GPU's `WorkerTile`."""
        return 0 if self.private_row_count else self._row_bytes * CHUNK_ROW_COUNT * BLOCK_SIZE

    @property
    def needs_gpu_workspace(self) -> bool:
        return self.gpu_tile_bytes > _MAX_SHARED_TILE_BYTES


class StripLayout(NamedTuple):
    """The first arguments of a `StripSampler`.

    They are followed by an `Axis` each for the launch's strips, a row's groups and the columns,
    then the layout of any batched keys, and then the parameters.
    """

    first_strip: Any
    rows_per_strip: Any
    row_count: Any  # the rows to compute in each strip: fewer, if the draw is shorter than one
    element_count: Any  # of one stream
    full_row_count: Any  # `element_count` divided by the row length,
    remainder: Any  # and the remainder
    tile_address: Any  # of the workers' tiles, if they are in the workspace


class _Groups(NamedTuple):
    """The work items of a thread, one in each lane."""

    item: Value
    batch_index: Value
    strip: Value  # counted from the start of the draw
    group: Value  # its index in a row
    stream: PhiloxStream[Value]
    first_block: Value


class StripSampler:
    """Emits the loops over a worker's strips and rows. The caller reduces each row's samples."""

    def __init__(self, context: KernelContext, spec: StripSpec, shared_bytes: int = 0) -> None:
        """`shared_bytes` is the size of the buffers that the caller allocates from `block`."""
        self.spec, self._context, self._target = spec, context, context.target
        reader, target, elementwise = context.reader, context.target, spec.elementwise
        self._distribution, self._program = spec.distribution, spec.distribution.program
        self._layout = reader.read_fields(StripLayout)
        self._strips, self._row_groups, self._columns = (reader.read_fields(Axis) for _ in range(3))
        self._keys = StridedLayout(reader, spec.key_axis_count) if spec.key_axis_count else None
        self._parameters = ParameterArguments(reader, elementwise, target)
        self._padding: Value = (
            context.header.position % GROUP_SIZE
        )  # inactive slots in the first row
        self._row_count = self._layout.row_count.convert_to(U32)
        self._groups_per_row: Value = (
            constant(1, U64) if spec.is_single_column else self._row_groups.length
        )

        on_gpu, tiling = target.thread_count > 1, target.get_tiling_config(elementwise)
        cpu_chunk_count = max(_CPU_TILE_CHUNK_COUNT // -(-spec.result_count // 4), 1)
        gpu_row_count = spec.private_row_count or CHUNK_ROW_COUNT
        self._tile_row_count = gpu_row_count if on_gpu else CHUNK_ROW_COUNT * cpu_chunk_count
        self._tiling = tiling._replace(tile_size=tiling.stride * self._tile_row_count)
        self.lane_count, self.sample_type = (
            tiling.lane_count,
            get_sample_type(elementwise.out.dtype),
        )
        is_long = elementwise.compute_type == F64 or self._program.has_variable_cost
        target.limit_registers(128 if is_long else 80)  # for two or three resident GPU blocks
        is_in_workspace = on_gpu and spec.needs_gpu_workspace
        shared_bytes += 0 if is_in_workspace else spec.gpu_tile_bytes
        self.block = target.create_thread_block(shared_bytes)
        self._tile: SampleTile
        if on_gpu and spec.private_row_count:
            self._tile = PrivateTile(self._tiling, self.sample_type, spec.result_count)
        elif is_in_workspace:
            address = self._layout.tile_address + context.worker_id * spec.gpu_tile_bytes
            buffer = Buffer.from_address(address, self.sample_type)
            self._tile = WorkerTile(target, self._tiling, buffer)
        else:
            tile_length = self._tiling.tile_size * spec.result_count
            buffer = self.block.allocate_buffer("tile", self.sample_type, tile_length)
            self._tile = WorkerTile(target, self._tiling, buffer)
        self._is_unrolled = (
            on_gpu
            and not (spec.private_row_count or self._program.is_expensive)
            and not self._distribution.has_high_register_pressure
            and len(self._program.nodes) <= _MAX_UNROLLED_NODE_COUNT
        )

    def _locate_groups(self, index: Value) -> _Groups:
        """A surplus `index` is replaced by the worker's last."""
        header, zero = self._context.header, constant(0, U64)
        index = minimum(index, self._context.stop - 1)
        strip, group = (
            (index, zero) if self.spec.is_single_column else divide_index(index, self._row_groups)
        )
        batch_index, stream = zero, PhiloxStream(header.key, header.c3)
        if self._keys:
            batch_index, strip = divide_index(strip, self._strips)
            address = self._keys.get_address(batch_index)
            stream = PhiloxStream(gather_lanes(address, U64), gather_lanes(address + 8, U64))
        strip = strip + self._layout.first_strip
        first_block = strip * (self._layout.rows_per_strip * self._groups_per_row) + group
        first_block = first_block + header.position // GROUP_SIZE
        return _Groups(index, batch_index, strip, group, stream, first_block)

    def _remove_padding(self, slot: Value) -> Value:
        """Return the index of `slot` in a row that starts at the draw's first position."""
        row_length = self._groups_per_row * GROUP_SIZE
        return slot - self._padding + where(slot < self._padding, row_length, 0)

    def _get_column(self, slot: Value) -> Value:
        if self.spec.is_single_column:
            return constant(0, U64)
        return divide_index(self._remove_padding(slot), self._columns)[1]

    def _load_parameters(self, slot: Value) -> list[Value]:
        column = self._get_column(slot)
        return self._parameters.load_values(lambda array: array.gather_elements(column))[0]

    def expand_groups(self, value: Value) -> Value:
        """Repeat each group's `value` for all of its lanes."""
        if value.lane_count == 1:
            return value
        return shuffle_lanes([i // GROUP_SIZE for i in range(self.lane_count)], value)

    @contextmanager
    def _iterate_warp_starts(self, start: Value, group_count: int) -> Iterator[Value]:
        """A GPU thread has one item, and no loop, whose hoisted values would occupy registers."""
        if self._target.thread_count > 1:
            with emit_if(start < self._context.stop):
                yield start
        else:
            with emit_range_loop(start, self._context.stop, group_count) as warp_start:
                yield warp_start

    @contextmanager
    def iterate_strips(self) -> Iterator[None]:
        """Emit a loop over the worker's items, in which a warp's threads stay converged."""
        context, target = self._context, self._target
        group_count = self.lane_count // GROUP_SIZE
        thread_id = target.get_thread_id().convert_to(U64)
        warp_offset = (thread_id & -target.warp_size) * group_count
        with self._iterate_warp_starts(context.start + warp_offset, group_count) as warp_start:
            self._first_item = warp_start - warp_offset
            index = self._first_item + thread_id * group_count
            index = index + make_constant_vector(range(group_count), U64)
            self.groups, self.is_unique_group = self._locate_groups(index), index < context.stop
            self._slot = self.expand_groups(self.groups.group * GROUP_SIZE) + make_constant_vector(
                [i % GROUP_SIZE for i in range(self.lane_count)], U64
            )
            self._values = self._load_parameters(self._slot)
            self._find_active_rows()
            # The rows of a single column are adjacent blocks, so one test serves the whole strip.
            self._strip_carry = (
                self._find_carry(constant(0, U32), self._row_count)
                if self.spec.is_single_column
                else None
            )
            yield

    def _find_active_rows(self) -> None:
        layout, slot = self._layout, self._slot
        first_row = self.groups.strip * layout.rows_per_strip
        # The padding can carry the draw's end into a second partial row.
        end_slot = layout.remainder + self._padding
        partial_row_count = (slot < end_slot).convert_to(U64) + (
            slot + self._groups_per_row * GROUP_SIZE < end_slot
        ).convert_to(U64)
        stop = layout.full_row_count + partial_row_count
        first_row = self.expand_groups(first_row)
        self._stop_row = minimum(maximum(stop, first_row) - first_row, layout.row_count).convert_to(
            U32
        )
        self._start_row = ((slot < self._padding) & (first_row == 0)).convert_to(U32)
        self._min_stop_row = reduce_lanes(self._stop_row, minimum)

    def count_active_rows(self) -> Value:
        """Return the number of samples that each lane has in this strip, as U32."""
        return self._stop_row - self._start_row

    def get_row_mask(self, row: Value) -> Value:
        return row - self._start_row < self.count_active_rows()

    def are_rows_active(self, stop_row: Value) -> Value:
        """Return whether all lanes are active in the rows from 1 to `stop_row`, exclusive."""
        return stop_row <= self._min_stop_row

    def get_slot_index(self) -> Value:
        """Return each lane's index in an array with the axes (batch, strip, slot)."""
        row_start = self.expand_groups((self.groups.item - self.groups.group) * GROUP_SIZE)
        return row_start + self._remove_padding(self._slot)

    def get_output_index(self) -> Value:
        """Return each lane's index in an array with the axes (batch, column)."""
        first_index = self.expand_groups(self.groups.batch_index) * self._columns.length
        return first_index + self._get_column(self._slot)  # type: ignore[no-any-return]

    def get_first_output_index(self) -> Value:
        """Return a lower bound of `get_output_index` over the whole worker."""
        batch_index = self._locate_groups(self._context.start).batch_index
        return batch_index * self._columns.length  # type: ignore[no-any-return]

    @contextmanager
    def iterate_rows(self, step: int) -> Iterator[Value]:
        """Emit a loop that yields every `step`-th row, after sampling it and the rest of its tile.

        `step` must divide `CHUNK_ROW_COUNT`.
        """
        zero, tile_row_count = constant(0, U32), self._tile_row_count
        with emit_range_loop(zero, self._row_count, tile_row_count) as self._tile_start:
            row_count = minimum(self._row_count - self._tile_start, tile_row_count)
            self._fill_tile(row_count)
            if step == tile_row_count:
                yield self._tile_start
            else:
                with emit_range_loop(zero, row_count, step) as row:
                    yield self._tile_start + row

    def load_samples(self, result_index: int, row: Value, volatile: bool = False) -> Value:
        """Return this thread's lanes of a row of the current tile. Inactive ones are arbitrary."""
        return self._tile.load_row(row - self._tile_start, result_index, volatile)

    def store_samples(self, result_index: int, row: Value, samples: Value) -> None:
        self._tile.store_row(row - self._tile_start, result_index, samples)

    def _find_carry(self, first_row: Value, row_count: Value) -> tuple[Value, Value]:
        """Return counter word c1 of the warp's first lane, and whether any of its rows differs."""
        first_block = self.groups.first_block + self._get_block_offset(first_row)
        last_block = first_block + self._get_block_offset(row_count - 1)
        own_c1 = (extract_lane(first_block, 0) >> 32).convert_to(U32)
        c1 = self._target.shuffle_from_lane(own_c1, constant(0, U32)).convert_to(U64)
        has_carry = reduce_any(((first_block >> 32 ^ c1) | (last_block >> 32 ^ c1)) != 0)
        return c1, ~self._target.reduce_all_in_warp(~has_carry)

    def _fill_tile(self, row_count: Value) -> None:
        zero = constant(0, U32)
        fallback_queue = self._target.create_fallback_queue(self._tiling, zero)
        # The fast path treats c1 as constant, and defers every lane where it is not.
        c1, has_carry = self._strip_carry or self._find_carry(self._tile_start, row_count)

        def emit_fast_path() -> None:
            if self._is_unrolled:  # any rows beyond `row_count` are inactive
                for index in range(self._tile_row_count):
                    self._emit_fast_step(self._tile_start + index, c1, fallback_queue)
                return
            with emit_range_loop(zero, row_count) as row:
                self._emit_fast_step(self._tile_start + row, c1, fallback_queue)

        def defer_all_lanes() -> None:
            mask = self._target.pack_mask(constant(True, BOOL).broadcast_lanes(self.lane_count))
            with emit_range_loop(zero, row_count) as row:
                fallback_queue.add_items(row * self._tiling.stride, mask, None)

        emit_if_else(has_carry, defer_all_lanes, emit_fast_path)
        self._tile.replace_fallbacks(fallback_queue, self._emit_exact_path)
        get_current_trace().lane_count = self.lane_count

    def _get_block_offset(self, row: Value) -> Value:
        return row.convert_to(U64) * self._groups_per_row

    def _emit_fast_step(self, row: Value, c1: Value, fallback_queue: FallbackQueue) -> None:
        get_current_trace().lane_count, elementwise = self.lane_count, self.spec.elementwise
        c0 = self.groups.first_block.convert_to(U32) + row * self._groups_per_row.convert_to(U32)
        words = GroupWordSource(self.groups.stream, c0.convert_to(U64), c1)
        context = FastPathContext(words, elementwise.out.dtype, elementwise.compute_type)
        block = self.groups.first_block + self._get_block_offset(row)
        position = self.expand_groups(block * GROUP_SIZE) + self._slot % GROUP_SIZE
        index = self._get_flat_index(self.expand_groups(self.groups.batch_index), position)
        samples = self._sample_results(context, self._values, self.get_row_mask(row), index)
        for result_index, sample in enumerate(samples):
            self.store_samples(result_index, row, sample)
        first_item = (row - self._tile_start) * self._tiling.stride
        fallback_queue.add_items(first_item, context.fallback_mask.get_value(), None)

    def _emit_exact_path(self, items: Value) -> list[Value]:
        trace, elementwise = get_current_trace(), self.spec.elementwise
        trace.lane_count, trace.is_outlining = items.lane_count, True
        row, lane = items // self._tiling.stride, (items % self._tiling.stride).convert_to(U64)
        groups = self._locate_groups(self._first_item + lane // GROUP_SIZE)
        block = groups.first_block + self._get_block_offset(self._tile_start + row)
        position = block * GROUP_SIZE + lane % GROUP_SIZE
        words = PositionWordSource(groups.stream, position)
        samples = self._sample_results(
            ExactContext(words, elementwise.out.dtype, elementwise.compute_type),
            self._load_parameters(groups.group * GROUP_SIZE + lane % GROUP_SIZE),
            position - self._context.header.position < self._layout.element_count,
            self._get_flat_index(groups.batch_index, position),
        )
        trace.is_outlining = False
        return samples

    def _get_flat_index(self, batch_index: Value, position: Value) -> Value:
        """Return the index in C order that `position` has in the array of all samples."""
        first_index = batch_index * self._layout.element_count
        return first_index + (position - self._context.header.position)  # type: ignore[no-any-return]

    def _sample_results(
        self, context: SamplingContext, values: list[Value], is_active: Value, index: Value
    ) -> list[Value]:
        """Return each result in `sample_type`, and report the active lanes that fail."""
        # A mask slows every branch, so inactive lanes run too unless they might never end.
        program, mask = self._program, None
        if program.has_unbounded_loops:
            mask = is_active & ~has_earlier_failure(self._context.header, index)
        results, codes = emit_samples(
            self._distribution, self._target, context, values, mask, needs_canonical_nan=False
        )
        samples = [
            convert_from_storage(x, program.dtype).convert_to(self.sample_type) for x in results
        ]
        if codes is None:
            return samples
        self._context.report_error((codes != 0) & is_active, encode_failure(index, codes))
        # Without the check, a failed integer sample would be reduced as -1.
        return [where(codes == 0, sample, math.nan) for sample in samples]
