"""Mapping the elementwise kernel's work items to Philox positions and output indices.

A group is the consecutive positions that share a Philox block, so a step must begin at the first
position of a group. A work item is one lane of a step. Items are counted in U32 from the start of
the worker's range.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import NamedTuple

from isorand._core.dsl import U32, U64, Value, Variable, constant, maximum, minimum, where
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.memory import gather_lanes
from isorand._core.dsl.vectors import (
    concatenate_lanes,
    extract_lane,
    make_constant_vector,
    rotate_lanes,
    shuffle_lanes,
)
from isorand._core.engines.counter_layout import GroupWordSource, PhiloxStream, PositionWordSource
from isorand._core.kernels.argument_block import (
    RUN_PADDING,
    ArgumentReader,
    Axis,
    ElementwiseKernelSpec,
    Header,
    RunLayout,
)
from isorand._core.kernels.array_access import (
    ArrayArgument,
    StridedLayout,
    VectorStep,
    divide_index,
)
from isorand._core.kernels.target import KernelTarget


class WorkItemIndexer(ABC):
    """Maps the work items of one worker, whose range begins at `start`."""

    def __init__(
        self,
        spec: ElementwiseKernelSpec,
        target: KernelTarget,
        header: Header,
        out: ArrayArgument,
        start: Value,
        reader: ArgumentReader,
    ) -> None:
        self._target = target
        self._header = header
        self._out = out
        self._start = start
        self._tiling = target.get_tiling_config(spec)
        self._group_size = spec.distribution.positions_per_block
        self._index_type = spec.index_type
        self._emit_prologue(spec, reader)

    @abstractmethod
    def _emit_prologue(self, spec: ElementwiseKernelSpec, reader: ArgumentReader) -> None:
        """Emit the values that all tiles of the worker share."""

    @abstractmethod
    @contextmanager
    def enter_tile(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Wrap the steps of the tile `range(start, stop)`.

        Yields the item at which the fast path stops, and the item from which the exact path
        computes the remainder.
        """

    @abstractmethod
    def locate_step(self, item: Value, lane_count: int) -> tuple[GroupWordSource, VectorStep]:
        """Return the random words and the output indices of the step that begins at `item`."""

    @abstractmethod
    def locate_element(self, item: Value) -> tuple[PositionWordSource, Value]:
        """Return the random words and the output index of `item`, for the exact path."""

    def store_step(self, step: VectorStep, value: Value) -> None:
        self._out.store_step(step, value)

    def prevent_key_hoisting(self, item: Value) -> "WorkItemIndexer":
        """Return an indexer that recomputes key-dependent values at `item`, to save registers."""
        return self


class SingleRunIndexer(WorkItemIndexer):
    """Indexer for one run of consecutive positions.

    Item 0 is the start of the first complete group. The elements before it are the last items.
    """

    def _emit_prologue(self, spec: ElementwiseKernelSpec, reader: ArgumentReader) -> None:
        header, start = self._header, self._start
        self._stream = PhiloxStream(header.key, header.c3)
        self._checks_carry_per_tile = spec.uses_guide_table
        self._head_length = minimum(
            (0 - header.position) & (self._group_size - 1), header.work_item_count
        )
        self._first_block: Value = (header.position + self._head_length + start) // self._group_size
        self._item_count = minimum(
            header.work_item_count - self._head_length - start, header.items_per_worker
        ).convert_to(U32)
        aligned_count = (header.work_item_count - self._head_length) & -self._tiling.granule_size
        self._fast_item_count = minimum(
            maximum(aligned_count, start) - start, header.items_per_worker
        ).convert_to(U32)

    def prevent_key_hoisting(self, item: Value) -> "SingleRunIndexer":
        indexer = copy(self)
        indexer._stream = PhiloxStream(
            *(self._target.prevent_hoisting(word, item) for word in self._stream)
        )
        indexer._c1 = self._target.prevent_hoisting(self._c1, item)
        return indexer

    @contextmanager
    def enter_tile(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        # The fast path treats counter word c1 as constant, which saves one multiplication per
        # block. It changes once in 2^34 positions. Where it does, the exact path computes the
        # worker's whole range, or only the tile if the kernel uses a guide table, whose ranges are
        # long.
        ends = (
            (start, stop - 1)
            if self._checks_carry_per_tile
            else (start.make_constant(0), self._item_count - 1)
        )
        first_block, last_block = (
            self._first_block + (x // self._group_size).convert_to(U64) for x in ends
        )
        self._c1: Value = first_block >> 32
        fast_stop = where(
            last_block >> 32 == self._c1,
            maximum(minimum(stop, self._fast_item_count), start),
            start,
        )
        yield fast_stop, fast_stop

    def locate_step(self, item: Value, lane_count: int) -> tuple[GroupWordSource, VectorStep]:
        group_size, index_type = self._group_size, self._index_type
        c0 = (self._first_block.convert_to(U32) + item // group_size).convert_to(
            U64
        ) + make_constant_vector(range(lane_count // group_size), U64)
        first_index = (self._head_length + self._start).convert_to(index_type) + item.convert_to(
            index_type
        )
        next_step = self._tiling.stride, item + self._tiling.stride < self._item_count
        step = VectorStep(
            first_index,
            first_index + make_constant_vector(range(lane_count), index_type),
            self._head_length,
            ahead=next_step,
        )
        return GroupWordSource(self._stream, c0, self._c1, has_unit_stride=True), step

    def locate_element(self, item: Value) -> tuple[PositionWordSource, Value]:
        index = self._head_length + self._start + item.convert_to(U64)
        index = where(
            index < self._header.work_item_count, index, index - self._header.work_item_count
        )
        words = PositionWordSource(self._stream, self._header.position + index)
        return words, index.convert_to(self._index_type)


class _PositionGroup(NamedTuple):
    stream: PhiloxStream[Value]
    block: Value
    # Index in the run of the group's first item. It wraps around if negative.
    column: Value
    run: Value


def _are_all_lanes_valid(valid: Value) -> Value:
    """Return whether all lanes are valid, given that the valid lanes are contiguous."""
    return extract_lane(valid, 0) & extract_lane(valid, valid.lane_count - 1)


class MultiRunIndexer(WorkItemIndexer):
    """Indexer for equally long runs of positions, as in a shard or with batched keys.

    Every run has the same number of groups. Items outside their run are inactive.
    """

    def _emit_prologue(self, spec: ElementwiseKernelSpec, reader: ArgumentReader) -> None:
        self._is_transposed, self._is_padded = spec.is_transposed, spec.is_padded
        self._runs = RunLayout(
            *(x.convert_to(self._index_type) for x in reader.read_fields(RunLayout))
        )
        self._divisor = reader.read_fields(Axis)
        self._positions = StridedLayout(reader, spec.run_axis_count)
        self._streams = (
            StridedLayout(reader, spec.run_axis_count) if spec.has_batched_keys else None
        )

    @contextmanager
    def enter_tile(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Round up to whole granules to keep a warp converged. Surplus items are inactive."""
        yield (stop + self._tiling.granule_size - 1) & -self._tiling.granule_size, stop

    def _get_global_item(self, item: Value) -> Value:
        return self._start.convert_to(self._index_type) + item.convert_to(self._index_type)

    def _split_item(self, item: Value) -> tuple[Value, Value]:
        """Return the run of `item`, and the index of its group in that run."""
        quotient, remainder = divide_index(
            self._get_global_item(item) // self._group_size, self._divisor
        )
        return (remainder, quotient) if self._is_transposed else (quotient, remainder)

    def _locate_group(self, run: Value, group: Value) -> _PositionGroup:
        stream = PhiloxStream(self._header.key, self._header.c3)
        if self._streams:
            address = self._streams.get_address(minimum(run, self._runs.run_count - 1))
            stream = PhiloxStream(gather_lanes(address, U64), gather_lanes(address + 8, U64))
        start = self._header.position + self._positions.get_address(run)
        column = group * self._group_size - (
            start.convert_to(self._index_type) & (self._group_size - 1)
        )
        return _PositionGroup(
            stream, start // self._group_size + group.convert_to(U64), column, run
        )

    def locate_step(self, item: Value, lane_count: int) -> tuple[GroupWordSource, VectorStep]:
        group_starts = (
            item
            if self._is_padded
            else item + make_constant_vector(range(0, lane_count, self._group_size), U32)
        )
        run, group = self._split_item(group_starts)
        # Prefetch the next step's key, because Philox cannot begin without it.
        if self._streams and self._target.warp_size > 1:
            next_run = (
                run
                + divide_index(
                    run.make_constant(self._tiling.stride // self._group_size), self._divisor
                )[0]
            )
            self._target.prefetch_bytes(
                self._streams.get_address(minimum(next_run, self._runs.run_count - 1))
            )
        return self._build_step(self._locate_group(run, group), lane_count)

    def _build_step(
        self, group: _PositionGroup, lane_count: int
    ) -> tuple[GroupWordSource, VectorStep]:
        group_size, lane_indices = self._group_size, range(lane_count)

        def expand_to_items(value: Value) -> Value:
            return (
                value
                if value.lane_count == 1
                else shuffle_lanes([i // group_size for i in lane_indices], value)
            )

        lane_offsets = lane_indices if self._is_padded else [i % group_size for i in lane_indices]
        column = expand_to_items(group.column) + make_constant_vector(
            lane_offsets, self._index_type
        )
        valid = column < expand_to_items(
            where(group.run < self._runs.run_count, self._runs.run_length, 0)
        )
        index = expand_to_items(group.run * self._runs.run_length) + column
        is_one_run = self._is_padded or lane_count == group_size
        all_valid = _are_all_lanes_valid(valid) if is_one_run else ~reduce_any(~valid)
        first_index = extract_lane(index, 0)
        in_order = is_one_run or not self._is_transposed
        phase = None if self._is_transposed else first_index
        step = VectorStep(first_index, index, phase, (valid, all_valid), in_order=in_order)
        block = group.block + (
            make_constant_vector(range(lane_count // group_size), U64) if self._is_padded else 0
        )
        return GroupWordSource(group.stream, block, block >> 32, self._is_padded), step

    def locate_element(self, item: Value) -> tuple[PositionWordSource, Value]:
        group = self._locate_group(*self._split_item(item))
        group_offset = item & (self._group_size - 1)
        index = (
            group.run * self._runs.run_length
            + group.column
            + group_offset.convert_to(self._index_type)
        )
        position = group.block * self._group_size + group_offset.convert_to(U64)
        return PositionWordSource(group.stream, position), index


class TransposedIndexer(MultiRunIndexer):
    """GPU indexer for runs that are strided in memory. Each thread has its own run in a tile.

    The groups of adjacent runs begin at different columns, so storing them directly would leave
    gaps in a warp's store. Each thread therefore delays its values by one step, and stores the same
    columns as the adjacent threads.
    """

    def _emit_prologue(self, spec: ElementwiseKernelSpec, reader: ArgumentReader) -> None:
        super()._emit_prologue(spec, reader)
        # Tiles are assigned round-robin, so that concurrent workers write to nearby addresses.
        item_counts = (self._header.work_item_count, self._header.items_per_worker, self._start)
        tile_count, tiles_per_worker, first_tile = (
            (x // self._tiling.tile_size).convert_to(U32) for x in item_counts
        )
        assignment = (
            (tile_count - 1) // tiles_per_worker + 1,
            first_tile // tiles_per_worker,
            (tile_count - 1) % tiles_per_worker + 1,
        )
        self._tile_assignment = [x.convert_to(self._index_type) for x in assignment]

    def _split_item(self, item: Value) -> tuple[Value, Value]:
        tiling = self._tiling
        worker_count, worker_id, last_worker_tile_count = self._tile_assignment
        round_index = (item // tiling.tile_size).convert_to(self._index_type)
        item = item.convert_to(self._index_type)
        tile = (
            round_index * worker_count
            + worker_id
            - (maximum(round_index, last_worker_tile_count) - last_worker_tile_count)
        )
        thread = tile * self._target.thread_count + item % tiling.stride // self._group_size
        segment, run = divide_index(thread, self._divisor)
        return run, segment * (
            RUN_PADDING // self._group_size
        ) + item % tiling.tile_size // tiling.stride

    @contextmanager
    def enter_tile(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        group_size, run_length = self._group_size, self._runs.run_length
        # Adjacent warps share memory sectors. A sector whose parts are written at different times
        # must be read back from memory.
        self._target.synchronize_block()
        run, group = self._split_item(start + self._target.get_first_item(self._tiling))
        self._first_group = self._locate_group(run, group)
        self._previous_values = Variable(self._out.dtype.storage_type, group_size)
        self._column = Variable.from_value(group * group_size - group_size)
        self._column_range = (
            where(group == 0, 0, self._first_group.column),
            minimum(self._first_group.column + RUN_PADDING, run_length),
        )
        # The first thread of the warp has the most groups remaining.
        completed_groups = self._target.shuffle_from_lane(group, constant(0, U32))
        remaining_groups = (
            maximum((run_length + 2 * group_size - 2) // group_size, completed_groups)
            - completed_groups
        )
        yield (
            start
            + minimum(remaining_groups, RUN_PADDING // group_size).convert_to(U32)
            * self._tiling.stride,
            stop,
        )
        self._store_window(self._previous_values.get_value())

    def locate_step(self, item: Value, lane_count: int) -> tuple[GroupWordSource, VectorStep]:
        step_index = item % self._tiling.tile_size // self._tiling.stride
        first_group = self._first_group
        column = first_group.column + step_index.convert_to(self._index_type) * self._group_size
        return self._build_step(
            first_group._replace(
                block=first_group.block + step_index.convert_to(U64), column=column
            ),
            lane_count,
        )

    def store_step(self, step: VectorStep, value: Value) -> None:
        self._store_window(value.broadcast_lanes(self._group_size))

    def _store_window(self, value: Value) -> None:
        """Store the next group-aligned columns, taken from the previous values and `value`."""
        group_size = self._group_size
        first_group = self._first_group
        start, stop = self._column_range
        window = concatenate_lanes([self._previous_values.get_value(), value])
        column = self._column.get_value()
        self._previous_values.set_value(value)
        self._column.set_value(column + group_size)
        columns = column + make_constant_vector(range(group_size), self._index_type)
        valid = columns - start < maximum(stop, start) - start
        index = first_group.run * self._runs.run_length + columns
        step = VectorStep(extract_lane(index, 0), index, valid=(valid, _are_all_lanes_valid(valid)))
        self._out.store_step(
            step,
            shuffle_lanes(
                range(group_size),
                rotate_lanes(window, (0 - first_group.column).convert_to(U32), group_size),
            ),
        )


def select_indexer(spec: ElementwiseKernelSpec) -> type[WorkItemIndexer]:
    """Return the indexer class for `spec`."""
    if not spec.run_axis_count:
        return SingleRunIndexer
    return TransposedIndexer if spec.uses_transposed_indexer else MultiRunIndexer
