"""Noise fused with reading a dense array, in memory order for any permutation of its axes.

A work item is one group of consecutive positions. If any lane needs the fallback, the exact path
recomputes the group immediately.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from isorand._core.distributions.base import Distribution, ParameterKind
from isorand._core.dsl import (
    U32,
    U64,
    Value,
    constant,
    emit_if,
    emit_range_loop,
    get_current_trace,
    minimum,
)
from isorand._core.dsl.control import reduce_any
from isorand._core.dsl.memory import gather_lanes, load_value, scatter_lanes
from isorand._core.dsl.vectors import make_constant_vector
from isorand._core.dtypes import DType
from isorand._core.engines.counter_layout import (
    GroupWordSource,
    PhiloxStream,
    PositionWordSource,
    UnalignedWordSource,
)
from isorand._core.engines.sampling_context import ExactContext, FastPathContext, SamplingContext
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.array_access import divide_index
from isorand._core.kernels.parameters import sample_distribution, widen_parameter
from isorand._core.kernels.tracing import KernelContext


class TraversalOrder(NamedTuple):
    """How work items map to elements. A line is the last axis in C order, split into groups.

    The argument block holds the length and stride of a line, and then, for each axis, an `Axis` and
    its stride in the C-order index.
    """

    axis_count: int = 0  # 0 means C order
    line_axis: int = 0  # the axis that enumerates the groups of a line
    has_overlap: bool = False  # whether a line's last group overlaps the previous one
    # Whether there are too many elements for division in U32.
    needs_wide_index: bool = False


class _NoiseEmitter:
    """Emits the noise for one group. Input and output share a layout, with offsets in elements."""

    def __init__(
        self,
        context: KernelContext,
        noise: Distribution,
        input_dtype: DType,
        output_dtype: DType,
        order: TraversalOrder,
    ) -> None:
        reader, self._header = context.reader, context.header
        self.out = reader.read_word()
        self.x = reader.read_word()
        self._parameter = reader.read_scalar(ParameterKind.DOUBLE)
        self._noise = noise
        self._input_dtype = input_dtype
        self._output_dtype = output_dtype
        self._order = order
        self._line_length, self.stride = (
            reader.read_word() if order.axis_count else constant(1, U64) for _ in range(2)
        )
        self._axes = [
            (reader.read_fields(Axis), reader.read_word()) for _ in range(order.axis_count)
        ]

    def locate_group(self, item: Value) -> tuple[Value, Value]:
        """Return the memory offset and the C-order index of the group's first element."""
        group_size = self._noise.positions_per_block
        memory_offset = index = constant(0, U64) if self._axes else item * group_size
        item = item if self._order.needs_wide_index else item.convert_to(U32)
        for axis_index, (axis, index_stride) in enumerate(self._axes):
            item, coordinate = (
                divide_index(item, axis) if axis_index + 1 < len(self._axes) else (item, item)
            )
            if axis_index == self._order.line_axis:
                last_group_start = (self._line_length - group_size).convert_to(coordinate.type)
                coordinate = (
                    minimum(coordinate * group_size, last_group_start)
                    if self._order.has_overlap
                    else coordinate * group_size
                )
            memory_offset = memory_offset + coordinate.convert_to(U64) * axis.stride
            index = index + coordinate.convert_to(U64) * index_stride
        return memory_offset, index

    def _get_addresses(
        self, memory: Value, dtype: DType, memory_offset: Value, lane_count: int
    ) -> Value:
        """Return the addresses of `lane_count` consecutive elements of a line.

        Their distances from the first are the same for every work item.
        """
        return (
            memory
            + memory_offset * dtype.itemsize
            + self.stride * dtype.itemsize * make_constant_vector(range(lane_count), U64)
        )

    def load_input(self, memory_offset: Value, lane_count: int = 1) -> Value:
        return gather_lanes(
            self._get_addresses(self.x, self._input_dtype, memory_offset, lane_count),
            self._input_dtype.storage_type,
        )

    def store_output(self, memory_offset: Value, value: Value) -> None:
        scatter_lanes(
            self._get_addresses(self.out, self._output_dtype, memory_offset, value.lane_count),
            value,
        )

    def _sample_noise(self, context: SamplingContext, elements: Value) -> Value:
        return sample_distribution(
            self._noise,
            context,
            (widen_parameter(elements, self._input_dtype, ParameterKind.REAL), self._parameter),
        )

    def emit_group(
        self, memory_offset: Value, index: Value, x: Value, store_group: Callable[[Value], None]
    ) -> None:
        """Sample and store the group whose input values are `x`.

        Overlapping groups both recompute a shared fallback element, so the last store is always
        correct.
        """
        trace = get_current_trace()
        group_size = self._noise.positions_per_block
        compute_type = self._noise.get_compute_type(self._output_dtype)
        stream = PhiloxStream(self._header.key, self._header.c3)
        position = self._header.position + index
        trace.lane_count, trace.is_outlining = group_size, False
        first, second = (
            GroupWordSource(stream, block, block >> 32)
            for block in (position // group_size + i for i in (0, 1))
        )
        words = UnalignedWordSource(first, second, position) if self._order.has_overlap else first
        store_group(
            self._sample_noise(
                fast_context := FastPathContext(words, self._output_dtype, compute_type), x
            )
        )
        with emit_if(reduce_any(fast_context.fallback_mask.get_value() != 0), likely=False):
            trace.lane_count, trace.is_outlining = 1, True
            with emit_range_loop(constant(0, U64), group_size) as i:
                exact_context = ExactContext(
                    PositionWordSource(stream, position + i), self._output_dtype, compute_type
                )
                element_offset = memory_offset + self.stride * i
                self.store_output(
                    element_offset,
                    self._sample_noise(exact_context, self.load_input(element_offset)),
                )


def apply_noise_strided(
    context: KernelContext,
    noise: Distribution,
    input_dtype: DType,
    output_dtype: DType,
    order: TraversalOrder,
) -> None:
    """Apply noise where lines are strided and work items are adjacent, as in channels-last."""
    emitter = _NoiseEmitter(context, noise, input_dtype, output_dtype, order)
    with context.iterate_items(1) as item:
        memory_offset, index = emitter.locate_group(item)
        emitter.emit_group(
            memory_offset,
            index,
            emitter.load_input(memory_offset, noise.positions_per_block),
            partial(emitter.store_output, memory_offset),
        )


def apply_noise_contiguous(
    context: KernelContext,
    noise: Distribution,
    input_dtype: DType,
    output_dtype: DType,
    order: TraversalOrder,
    preload_count: int,
) -> None:
    """Apply noise to aligned, contiguous lines of whole groups that fill whole warps in total.

    A GPU reaches full read bandwidth only with many loads in flight. This kernel needs half the
    registers of the elementwise kernel, so twice as many threads are resident, and each loads
    `preload_count` groups in advance.
    """
    emitter = _NoiseEmitter(context, noise, input_dtype, output_dtype, order)
    target = context.target
    group_size = noise.positions_per_block
    align = target.get_vector_alignment(group_size * input_dtype.itemsize)

    def process_item(item: Value, x: Value) -> None:
        address = emitter.out + item * (group_size * output_dtype.itemsize)
        index = emitter.locate_group(item)[1]
        emitter.emit_group(
            item * group_size,
            index,
            x,
            lambda y: target.store_step(address, y, item.make_constant(0)),
        )

    with emit_range_loop(
        context.start + target.get_thread_id().convert_to(U64),
        context.stop,
        target.thread_count * preload_count,
    ) as first:
        items = [first + target.thread_count * i for i in range(preload_count)]
        addresses = (
            emitter.x + minimum(item, context.stop - 1) * (group_size * input_dtype.itemsize)
            for item in items
        )
        loaded = [
            load_value(address, input_dtype.storage_type, group_size, align)
            for address in addresses
        ]
        for item, x in zip(items, loaded, strict=True):
            with emit_if(item < context.stop):
                process_item(item, x)
