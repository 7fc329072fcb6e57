"""Array arguments in a kernel, indexed in C order and accessed by the widest possible vector."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from isorand._core.dsl import (
    BOOL,
    U32,
    U64,
    Type,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    multiply_wide,
    where,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.memory import (
    gather_lanes,
    load_value,
    scatter_lanes,
    store_masked_lanes,
    store_value,
    supports_masked_access,
)
from isorand._core.dsl.vectors import (
    concatenate_lanes,
    extract_lane,
    make_constant_vector,
    shuffle_lanes,
    split_lanes,
)
from isorand._core.dtypes import IOTA, DType
from isorand._core.kernels.argument_block import ArgumentReader, ArrayAccess, Axis
from isorand._core.kernels.target import KernelTarget

_MIN_LONG_AXIS_LENGTH = 256


class VectorStep(NamedTuple):
    """The array indices that one thread's lanes access in one step."""

    first: Value  # the index of lane 0
    # The index of each lane. Those of inactive lanes may be out of bounds.
    indices: Value
    # Congruent to `first` modulo the group size, if a warp's steps are consecutive.
    phase: Value | None = None
    # The mask of active lanes, and whether all lanes are active.
    valid: tuple[Value, Value] | None = None
    # The distance in elements to this thread's next step, and whether that step exists.
    ahead: tuple[int, Value] | None = None
    # If False, indices are consecutive only within each quad (four lanes).
    in_order: bool = True

    def restrict_lanes(self, valid: Value) -> "VectorStep":
        """Return this step with only the lanes of `valid` active."""
        return VectorStep(self.first, self.indices, valid=(valid, ~reduce_any(~valid)))


def divide_index(index: Value, axis: Axis) -> tuple[Value, Value]:
    """Return `divmod(index, axis.length)` for a U64 below 2^63 or a U32 below 2^31."""
    index_type = index.type
    magic = axis.magic if index_type == U64 else (axis.magic >> 32).convert_to(U32) + 1
    quotient = multiply_wide(index << 1, magic)[0] >> axis.shift.convert_to(index_type)
    return quotient, index - quotient * axis.length.convert_to(index_type)


class StridedLayout:
    """Maps an index in C order to `start` plus the sum of its coordinates times the strides."""

    def __init__(self, reader: ArgumentReader, axis_count: int) -> None:
        self.start = reader.read_word()
        self.axes = [reader.read_fields(Axis) for _ in range(axis_count)]
        self.strides: list[Value] = [axis.stride for axis in self.axes]

    def get_address(self, index: Value) -> Value:
        result: Value = self.start
        for axis in self.axes[:-1]:
            index, coordinate = divide_index(index, axis)
            result = result + coordinate.convert_to(U64) * axis.stride
        return result + index.convert_to(U64) * self.strides[-1]


class ArrayArgument(StridedLayout):
    """An array in the argument block. It has no axes if it is contiguous."""

    def __init__(self, reader: ArgumentReader, access: ArrayAccess, target: KernelTarget) -> None:
        super().__init__(reader, access.axis_count)
        self.dtype: DType = access.dtype
        self._target = target

    def get_address(self, index: Value) -> Value:
        return (
            super().get_address(index)
            if self.axes
            else self.start + index.convert_to(U64) * self.dtype.itemsize
        )

    def gather_elements(self, index: Value) -> Value:
        return (
            self.get_address(index)
            if self.dtype is IOTA
            else gather_lanes(self.get_address(index), self.dtype.storage_type)
        )

    def _fits_inner_axis(self, first: Value, element_count: int) -> Value:
        """Return whether `element_count` indices from `first` differ only in the inner axis."""
        length: Value = self.axes[0].length.convert_to(first.type)
        return divide_index(first, self.axes[0])[1] + element_count <= length

    def _has_stride(self, step: VectorStep, stride: int) -> Value:
        """Return whether all lanes of `step` are active and `stride` bytes apart."""
        is_regular = (constant(True, BOOL) if step.valid is None else step.valid[1]) & step.in_order
        if not self.axes:
            return is_regular & (stride == self.dtype.itemsize)
        if len(self.axes) > 1:
            is_regular = is_regular & self._fits_inner_axis(step.first, step.indices.lane_count)
        return is_regular & (self.strides[0] == stride)

    def _get_vector_access(self, step: VectorStep) -> tuple[Value, Value, int]:
        """Return whether one vector can access `step`, and that vector's address and alignment."""
        align = self._target.get_vector_alignment(step.indices.lane_count * self.dtype.itemsize)
        address = self.get_address(step.first)
        is_vectorizable = self._has_stride(step, self.dtype.itemsize) & (
            (address & (align - 1)) == 0
        )
        return is_vectorizable, address, align

    def _access_by_quads(
        self, step: VectorStep, access: Callable[[Value, Value | None], object]
    ) -> None:
        """Call `access(addresses, mask)`, with one index division per four lanes if possible."""
        lane_count = step.indices.lane_count
        valid = None if step.valid is None else step.valid[0]
        if len(self.axes) < 2 or lane_count < 4:
            access(self.get_address(step.indices), valid)
            return
        quad_starts = (
            step.first if lane_count == 4 else shuffle_lanes(range(0, lane_count, 4), step.indices)
        )
        inner_axis = self.axes[0]
        # If many quads crossed the end of the inner axis, a warp would execute both branches.
        can_use_quads = (inner_axis.length & 3 == 0) | (inner_axis.length >= _MIN_LONG_AXIS_LENGTH)
        can_use_quads = can_use_quads & ~reduce_any(~self._fits_inner_axis(quad_starts, 4))
        if step.valid:
            can_use_quads = can_use_quads & step.valid[1]

        def access_quads() -> None:
            starts = split_lanes(self.get_address(quad_starts), lane_count // 4)
            access(
                concatenate_lanes([x + i * self.strides[0] for x in starts for i in range(4)]), None
            )

        emit_if_else(
            can_use_quads, access_quads, lambda: access(self.get_address(step.indices), valid)
        )

    def prefetch_elements(self, index: Value, count: int) -> None:
        """Prefetch ahead of `count` elements from `index`, if the array is contiguous in memory."""
        if not self.axes and self.dtype is not IOTA:
            self._target.prefetch_bytes(self.get_address(index), count * self.dtype.itemsize)

    def load_step(self, step: VectorStep) -> Value:
        if step.valid:
            step = step._replace(indices=where(step.valid[0], step.indices, 0))
        if self.dtype is IOTA:
            return self.get_address(step.indices)
        element_type, lane_count = self.dtype.storage_type, step.indices.lane_count
        result = Variable(element_type, lane_count)
        is_vectorizable, address, align = self._get_vector_access(step)

        if step.ahead and not self.axes:
            with emit_if(step.ahead[1]):
                self._target.prefetch_bytes(
                    address + step.ahead[0] * element_type.size, lane_count * element_type.size
                )

        def load_by_element() -> None:
            # An unaligned vector load is not used here: LLVM would merge both branches into that
            # slower load.
            emit_if_else(
                self._has_stride(step, 0),
                lambda: result.set_value(gather_lanes(address, element_type)),
                lambda: self._access_by_quads(
                    step,
                    lambda addresses, _: result.set_value(gather_lanes(addresses, element_type)),
                ),
            )

        emit_if_else(
            is_vectorizable,
            lambda: result.set_value(load_value(address, element_type, lane_count, align)),
            load_by_element,
        )
        return result.get_value()

    def _store_masked_quads(self, indices: Value, value: Value, valid: Value) -> None:
        """Store four lanes at a time. The first quad may begin at a negative index."""
        quad_count = value.lane_count // 4
        signed_type = Type("i", indices.type.bits)
        for index, quad, mask in zip(
            *(split_lanes(x, quad_count) for x in (indices, value, valid)), strict=True
        ):
            store_masked_lanes(
                self.get_address(extract_lane(index, 0).bitcast_to(signed_type)), quad, mask
            )

    def store_step(self, step: VectorStep, value: Value) -> None:
        value = value.broadcast_lanes(step.indices.lane_count)
        is_vectorizable, address, align = self._get_vector_access(step)

        phase, target = step.phase, self._target

        def store_per_thread() -> None:
            store_by_element = partial(
                self._access_by_quads,
                step,
                lambda addresses, valid: scatter_lanes(addresses, value, valid),
            )
            if (
                step.valid
                and not self.axes
                and value.lane_count > 4
                and supports_masked_access(value.type)
            ):
                store_by_element = partial(
                    self._store_masked_quads, step.indices, value, step.valid[0]
                )
            emit_if_else(
                is_vectorizable, lambda: store_value(address, value, align), store_by_element
            )

        def store_per_warp(phase: Value) -> None:
            if not self.axes:
                return target.store_step(address, value, self.get_address(phase))
            lane_id = (target.get_thread_id() % target.warp_size).convert_to(step.first.type)
            first = step.first - lane_id * value.lane_count
            element_count = target.warp_size * value.lane_count
            striped_offsets = make_constant_vector(
                range(0, element_count, target.warp_size), lane_id.type
            )
            emit_if_else(
                (self.strides[0] == self.dtype.itemsize)
                & self._fits_inner_axis(first, element_count),
                lambda: target.store_step(address, value, address),
                lambda: scatter_lanes(
                    self.get_address(first + lane_id + striped_offsets),
                    target.transpose_warp_values(value),
                ),
            )

        if (
            phase is None
            or value.lane_count == 1
            or (target.warp_size == 1 and (self.axes or step.valid))
        ):
            store_per_thread()
        elif step.valid:
            emit_if_else(
                target.reduce_all_in_warp(step.valid[1]),
                partial(store_per_warp, phase),
                store_per_thread,
            )
        else:
            store_per_warp(phase)
