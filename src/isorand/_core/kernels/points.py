"""The kernel for quasi-random points. A row of the column kernel holds 2^shift points."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from isorand._core.dsl import F64, U64, Value, get_current_trace
from isorand._core.dsl.memory import load_value
from isorand._core.dsl.vectors import extract_lane, make_constant_vector
from isorand._core.dtypes import DType
from isorand._core.engines.counter_layout import PhiloxStream
from isorand._core.engines.point_sequence import PointSequence, TableReader
from isorand._core.kernels.argument_block import ArrayAccess, Axis
from isorand._core.kernels.array_access import ArrayArgument, divide_index
from isorand._core.kernels.columns import ColumnGrid, ColumnKernel, ColumnTile
from isorand._core.kernels.tracing import KernelContext

# A table repeats this many of its columns, so that any vector load of it is contiguous.
MAX_LANE_COUNT = 32
# Maps a kernel context, a method name, its dtype and its parameters to the function that converts a
# coordinate to an output element.
Converter: TypeAlias = Callable[
    [KernelContext, str, DType, Sequence[Value]], Callable[[Value], Value]
]


class PointArguments(NamedTuple):
    """In the argument block, an `Axis` of the dimensions per run and two F64 values follow."""

    table: Any
    table_pitch: Any
    first: Any  # sequence index of the first point of the first row
    step: Any  # difference between the indices of consecutive points
    shift: Any


def get_thread_column_count(dtype: DType) -> int:
    """Return the columns per GPU thread: enough elements for the widest store."""
    return min(16 // dtype.itemsize, 4)


class _PointGenerator:
    """The `ColumnGenerator` of a `PointSequence`."""

    def __init__(
        self,
        context: KernelContext,
        sequence: type[PointSequence],
        converter: Converter,
        method: str,
        dtype: DType,
        is_interleaved: bool,
    ) -> None:
        self._points = context.reader.read_fields(PointArguments)
        self._dimensions = context.reader.read_fields(Axis)
        parameters = [context.reader.read_word().bitcast_to(F64) for _ in range(2)]
        stream = PhiloxStream(context.header.key, context.header.c3)
        self._sequence = sequence(stream, self._points.shift, parameters)
        self._is_interleaved = is_interleaved
        self._convert_coordinate = converter(context, method, dtype, parameters)
        if context.target.thread_count > 1:
            self.column_count = get_thread_column_count(dtype)
            self.unroll_count = self.conversion_rows = (
                4 // self.column_count if "normal" in method else 1
            )
        else:
            self.unroll_count = self.conversion_rows = 1
            # Normal sampling needs many registers in flight. Uniform float64 would only spill them.
            uses_wide_vectors = "normal" in method or (method != "poisson" and dtype.itemsize < 8)
            self.column_count = context.target.get_lane_count(
                4 if uses_wide_vectors and sequence.has_low_register_pressure else 2
            )

    def _create_table_loader(self, address: Value) -> TableReader:
        element_type = self._sequence.table_type
        lane_count = self.column_count if self._is_interleaved else 1
        pitch = self._points.table_pitch * element_type.size
        return lambda row: load_value(
            address + pitch * row, element_type, lane_count, align=element_type.size
        )

    def initialize_state(self, tile: ColumnTile, column: Value) -> Sequence[Value]:
        points, get_current_trace().lane_count = self._points, self.column_count
        point_offset = column + make_constant_vector(range(self.column_count), U64)
        dimension = tile.run
        if self._is_interleaved:
            point_offset, dimension = divide_index(point_offset, self._dimensions)
        address = points.table + extract_lane(dimension, 0) * self._sequence.table_type.size
        index = points.first + (tile.row << points.shift) + point_offset * points.step
        return address, *self._sequence.initialize_state(index, self._create_table_loader(address))

    def advance_state(
        self, state: Sequence[Value], _: Value | None
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        address, *sequence_state = state
        next_state, coordinate = self._sequence.advance_state(
            sequence_state, self._create_table_loader(address)
        )
        return (address, *next_state), [coordinate]

    def convert_words(self, words: Sequence[Value]) -> Value:
        return self._convert_coordinate(*words)

    def finalize_state(self, tile: ColumnTile, column: Value, state: Sequence[Value]) -> None:
        pass


def generate_points(
    context: KernelContext,
    sequence: type[PointSequence],
    converter: Converter,
    method: str,
    access: ArrayAccess,
    is_interleaved: bool,
) -> None:
    """Fill the output with points of `sequence`.

    If `is_interleaved`, one run holds all dimensions of each point. Otherwise each dimension has
    its own run.
    """
    out = ArrayArgument(context.reader, access, context.target)
    grid = context.reader.read_fields(ColumnGrid)
    generator = _PointGenerator(context, sequence, converter, method, access.dtype, is_interleaved)
    ColumnKernel(context, out, grid, generator).emit_kernel()
