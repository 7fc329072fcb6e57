"""The CPU's `FallbackQueue`, which compacts a tile's fallbacks into full vectors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from isorand._core.dsl import (
    U32,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_loop,
    emit_range_loop,
    get_current_trace,
)
from isorand._core.dsl.control import save_insertion_point
from isorand._core.dsl.memory import Buffer
from isorand._core.dsl.values import count_trailing_zeros
from isorand._core.kernels.target import TilingConfig


class _StepList:
    """The first item and the mask of each step that has fallbacks."""

    def __init__(self, tiling: TilingConfig) -> None:
        lane_count = min(tiling.lane_count, U64.bits)
        capacity = 2 * tiling.tile_size // lane_count + 1  # a regime may use half the lane count
        self._starts = Buffer.allocate_on_stack(U32, capacity)
        self._masks = Buffer.allocate_on_stack(Type("u", max(lane_count, 8)), capacity)
        self.length = Variable(U32)

    def append_step(self, first_item: Value, mask: Value) -> None:
        # Always write the entry, and count it only if its mask is nonzero: a branch here would be
        # unpredictable.
        length = self.length.get_value()
        self._starts.store_value(length, first_item)
        self._masks.store_value(length, mask.convert_to(self._masks.type))
        self.length.set_value(length + (mask != 0).convert_to(U32))

    def drain_lanes(self, append_item: Callable[[Value], None]) -> None:
        # Each pass takes one lane from every step, and enqueues the step's other lanes again. A
        # loop over the lanes of one step would have an unpredictable trip count.
        with emit_loop() as exit_loop_unless:
            length = self.length.get_value()
            exit_loop_unless(length != 0)
            self.length.set_value(0)
            with emit_range_loop(constant(0, U32), length) as step:
                first_item = self._starts.load_value(step)
                mask = self._masks.load_value(step).convert_to(U64)
                append_item(first_item + count_trailing_zeros(mask).convert_to(U32))
                self.append_step(first_item, mask & (mask - 1))


class CpuFallbackQueue:
    """Items of one cause are adjacent, so that most vectors skip the other causes' slow paths."""

    def __init__(self, tiling: TilingConfig) -> None:
        self._tiling, self._lane_count = tiling, tiling.exact_lane_count
        self._items = Buffer.allocate_on_stack(U32, tiling.tile_size + self._lane_count)
        self._steps_by_cause: dict[int, _StepList] = {}
        self._initialization_block = save_insertion_point()

    def _get_step_list(self, cause: int) -> _StepList:
        if cause not in self._steps_by_cause:
            self._steps_by_cause[cause] = steps = _StepList(self._tiling)
            with get_current_trace().use_insertion_point(self._initialization_block):
                steps.length.set_value(0)
        return self._steps_by_cause[cause]

    def add_items(
        self, first_item: Value, packed_mask: Value, valid: Value | None, cause: int = 0
    ) -> None:
        if valid is not None:
            packed_mask = packed_mask & get_current_trace().target.pack_mask(valid)
        for lane in range(0, packed_mask.type.bits, U64.bits):
            mask = (packed_mask >> lane).convert_to(U64)
            self._get_step_list(cause).append_step(first_item + lane, mask)

    @contextmanager
    def drain_items(self, start: Value, stop: Value) -> Iterator[Value]:
        item_count, last_item = Variable.from_value(constant(0, U32)), Variable(U32)

        def append_item(item: Value) -> None:
            self._items.store_value(item_count.get_value(), item)
            item_count.set_value(item_count.get_value() + 1)
            last_item.set_value(item)

        for steps in self._steps_by_cause.values():
            steps.drain_lanes(append_item)
        with emit_range_loop(start, stop) as item:
            append_item(item)
        # Pad the last vector with copies of the last item, so that no lane needs a mask.
        self._items.store_value(
            item_count.get_value(),
            last_item.get_value().broadcast_lanes(self._lane_count),
            aligned=False,
        )
        with emit_range_loop(
            constant(0, U32), item_count.get_value(), self._lane_count
        ) as first_index:
            yield self._items.load_value(first_index, self._lane_count)
