"""Arguments of custom kernels: arrays of rows, arrays of elements, and sample positions."""

from typing import NamedTuple

from isorand._core.dsl import F64, I32, U64, Operand, Value, Variable, emit_if_else, minimum, where
from isorand._core.dsl.memory import (
    gather_lanes,
    load_masked_lanes,
    load_value,
    scatter_lanes,
    store_masked_lanes,
    store_value,
    supports_masked_access,
)
from isorand._core.dsl.vectors import concatenate_lanes, make_constant_vector, split_lanes
from isorand._core.dtypes import DType
from isorand._core.engines.counter_layout import PhiloxStream, PositionWordSource
from isorand._core.kernels.argument_block import ArrayAccess
from isorand._core.kernels.array_access import ArrayArgument, StridedLayout, divide_index
from isorand._core.kernels.thread_groups import LaneRange
from isorand._core.kernels.tracing import KernelContext
from isorand._core.math.casts import convert_from_storage


class Row(NamedTuple):
    """A one-dimensional strided array in memory."""

    address: Value
    dtype: DType
    step: Value | None = None  # stride in bytes; None means contiguous

    def get_address(self, index: Operand) -> Value:
        return self.address + index * (self.dtype.itemsize if self.step is None else self.step)

    def skip_elements(self, count: Value) -> "Row":
        """Return a view of the elements from index `count` on."""
        return self._replace(address=self.get_address(count.convert_to(U64)))

    def get_element(self, index: Value) -> Value:
        return convert_from_storage(
            gather_lanes(self.get_address(index), self.dtype.storage_type), self.dtype
        )

    def gather_from_rows(self, index: Value) -> Value:
        """Like `get_element` for a scalar `index`, when `address` has a row in each lane.

        Addresses are computed as scalars, so a loop over `index` extracts the lanes only once.
        """
        addresses = split_lanes(self.address, self.address.lane_count)
        elements = [
            gather_lanes(self._replace(address=x).get_address(index), self.dtype.storage_type)
            for x in addresses
        ]
        return convert_from_storage(concatenate_lanes(elements), self.dtype)

    def set_element(self, index: Value, element: Value, mask: Value | None = None) -> None:
        scatter_lanes(self.get_address(index), element, mask)

    def _is_contiguous(self, lane_range: LaneRange) -> bool:
        return lane_range.stride == 1 and self.step is None

    def load_unmasked(self, lane_range: LaneRange) -> Value:
        """Load and widen all lanes of `lane_range`, including any past its `stop`."""
        if not self._is_contiguous(lane_range):
            return concatenate_lanes(
                [
                    self.get_element(lane_range.first + i * lane_range.stride)
                    for i in range(lane_range.lane_count)
                ]
            )
        storage = self.dtype.storage_type
        return convert_from_storage(
            load_value(
                self.get_address(lane_range.first), storage, lane_range.lane_count, storage.size
            ),
            self.dtype,
        )

    def load_range(self, lane_range: LaneRange, fill_value: float = 0) -> Value:
        """Load and widen the lanes of `lane_range`, with `fill_value` in inactive lanes."""
        if lane_range.lane_count == 1:
            return self.get_element(lane_range.first)
        result = Variable(
            (self.dtype.compute_dtype if self.dtype.kind == "f" else self.dtype).storage_type,
            lane_range.lane_count,
        )

        def load_partial() -> None:
            if self._is_contiguous(lane_range) and supports_masked_access(self.dtype.storage_type):
                loaded = load_masked_lanes(
                    self.get_address(lane_range.first), self.dtype.storage_type, lane_range.valid
                )
                result.set_value(
                    where(lane_range.valid, convert_from_storage(loaded, self.dtype), fill_value)
                )
            else:
                # The range ends near `first`, so 32-bit offsets suffice, and save registers.
                first, stride, lane_count, stop = lane_range
                offsets = make_constant_vector(range(0, lane_count * stride, stride), I32)
                last_offset = (stop - first - 1).convert_to(I32)
                suffix = self.skip_elements(first)
                loaded = suffix.get_element(minimum(offsets, last_offset).convert_to(U64))
                result.set_value(where(offsets <= last_offset, loaded, fill_value))

        emit_if_else(
            lane_range.is_full,
            lambda: result.set_value(self.load_unmasked(lane_range)),
            load_partial,
        )
        return result.get_value()

    def store_unmasked(self, lane_range: LaneRange, elements: Value) -> None:
        """Store all lanes of `lane_range`, including any past its `stop`."""
        elements = elements.broadcast_lanes(lane_range.lane_count)
        if self._is_contiguous(lane_range):
            store_value(self.get_address(lane_range.first), elements, self.dtype.itemsize)
        else:
            self.set_element(lane_range.indices, elements)

    def store_range(self, lane_range: LaneRange, elements: Value) -> None:
        """Store `elements` in the active lanes of `lane_range`."""
        elements = elements.broadcast_lanes(lane_range.lane_count)

        def store_masked() -> None:
            if (
                self._is_contiguous(lane_range)
                and lane_range.lane_count > 1
                and supports_masked_access(elements.type)
            ):
                store_masked_lanes(self.get_address(lane_range.first), elements, lane_range.valid)
            else:
                scatter_lanes(self.get_address(lane_range.indices), elements, lane_range.valid)

        if self._is_contiguous(lane_range):
            emit_if_else(
                lane_range.is_full, lambda: self.store_unmasked(lane_range, elements), store_masked
            )
        else:
            store_masked()


class RowsArgument:
    """An array argument that is indexed by row. A row is its last axis."""

    def __init__(self, context: KernelContext, access: ArrayAccess, is_contiguous: bool) -> None:
        self._starts = StridedLayout(context.reader, access.axis_count)
        self.dtype = access.dtype
        self._step = None if is_contiguous else context.reader.read_word()

    def __getitem__(self, row_index: Value) -> Row:
        return Row(self._starts.get_address(row_index), self.dtype, self._step)


class ElementsArgument(ArrayArgument):
    """An array argument that is indexed by element, in C order."""

    def __init__(self, context: KernelContext, access: ArrayAccess) -> None:
        super().__init__(context.reader, access, context.target)

    def get_widened(self, index: Value) -> Value:
        return convert_from_storage(self.gather_elements(index), self.dtype)


def read_float_parameter(parameter: ElementsArgument | Value, index: Value) -> Value:
    """Return `parameter` as F64: its element at `index` if it is an array, or else itself."""
    return (
        parameter.get_widened(index).convert_to(F64)
        if isinstance(parameter, ElementsArgument)
        else parameter
    )


class SamplePositions:
    """The Philox stream and the first position of each sample."""

    def __init__(self, context: KernelContext, axis_count: int, stream_axis_count: int) -> None:
        self._header = context.header
        self._positions = StridedLayout(context.reader, axis_count)
        self._streams = (
            StridedLayout(context.reader, stream_axis_count) if stream_axis_count else None
        )

    @property
    def run_length(self) -> Value:
        """The length of the runs of samples that have one stream and consecutive positions."""
        axis = self._positions.axes[0]
        return where(axis.stride == 1, axis.length, 1)

    def count_consecutive_samples(self, sample_index: Value) -> Value:
        """Return the number of samples from `sample_index` to the end of its run, if above 1."""
        return self.run_length - divide_index(sample_index, self._positions.axes[0])[1]

    def get_words(self, sample_index: Value, relative_position: Operand = 0) -> PositionWordSource:
        """Return the random words at `relative_position` within the sample `sample_index`."""
        stream = PhiloxStream(self._header.key, self._header.c3)
        if self._streams:
            address = self._streams.get_address(sample_index)
            stream = PhiloxStream(gather_lanes(address, U64), gather_lanes(address + 8, U64))
        return PositionWordSource(
            stream,
            self._header.position + self._positions.get_address(sample_index) + relative_position,
        )
