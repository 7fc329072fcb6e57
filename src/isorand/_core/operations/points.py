"""The operation that generates the points of a quasi-random sequence."""

from collections.abc import Mapping
from typing import Any

from isorand._core.dtypes import DType
from isorand._core.engines.point_sequence import PointSequence
from isorand._core.kernels.argument_block import Axis
from isorand._core.kernels.columns import CPU_BLOCK_COLUMNS
from isorand._core.kernels.points import (
    MAX_LANE_COUNT,
    Converter,
    PointArguments,
    generate_points,
    get_thread_column_count,
)
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.tracing import CustomKernelSpec
from isorand._core.operations.array_spec import encode_array
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.sequences import (
    TILE_PARAMETER_NAMES,
    ColumnTiling,
    SamplingMethod,
    SequenceOperation,
    encode_word,
)

# Initializing a column costs one step for each bit of the index, which this many rows amortize.
_MIN_ROW_COUNT = 32
_GPU_SEGMENT_ROWS, _CPU_SEGMENT_ROWS = 64, 512
# A thread's rows are sequential, so a GPU takes shorter segments until it has this many tiles.
_GPU_TILE_COUNT, _GPU_MIN_ROWS = 512, 4
_GPU_PITCH_BOUNDS, _CPU_PITCH_BOUNDS = (128, 2**13), (MAX_LANE_COUNT, CPU_BLOCK_COLUMNS)


class PointOperation(SequenceOperation):
    """In C order, the output holds one point after another, or else one dimension after another."""

    name = "points"
    integer_names = ("table", "first_index", *TILE_PARAMETER_NAMES, "tiles_per_worker")
    option_names = ("dimension_count", "index_step")

    def __init__(
        self,
        method: SamplingMethod,
        sequence: type[PointSequence],
        converter: Converter,
        is_point_major: bool,
    ) -> None:
        super().__init__(method)
        self._sequence, self._converter = sequence, converter
        self._is_point_major = is_point_major

    def select_tiling(
        self, element_count: int, dtype: DType, on_gpu: bool, dimension_count: int, index_step: int
    ) -> tuple[ColumnTiling, int]:
        """Return the tiling and log2 of the points per row, which is 0 unless `index_step` is 1."""
        run_count = 1 if self._is_point_major else dimension_count
        run_dimensions, run_length = dimension_count // run_count, element_count // run_count
        shift, pitch = 0, run_length
        if index_step == 1:
            min_pitch, max_pitch = _GPU_PITCH_BOUNDS if on_gpu else _CPU_PITCH_BOUNDS
            target_pitch = min(max(run_length // _MIN_ROW_COUNT, min_pitch), max_pitch)
            shift = ((target_pitch - 1) // run_dimensions).bit_length()
            pitch = run_dimensions << shift
        block_columns = BLOCK_SIZE * get_thread_column_count(dtype) if on_gpu else CPU_BLOCK_COLUMNS
        segment_rows = _CPU_SEGMENT_ROWS
        if on_gpu:
            segment_rows = element_count // (min(pitch, block_columns) * _GPU_TILE_COUNT)
            segment_rows = min(max(segment_rows, _GPU_MIN_ROWS), _GPU_SEGMENT_ROWS)
        return ColumnTiling(run_count, run_length, pitch, block_columns, segment_rows), shift

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out, on_gpu = builder.out, builder.on_gpu
        dimension_count, index_step = arguments["dimension_count"], arguments["index_step"]
        tiling, shift = self.select_tiling(out.size, out.dtype, on_gpu, dimension_count, index_step)
        run_dimensions = dimension_count // tiling.run_count
        access, out_words = encode_array(out, out.shape)
        points = PointArguments(
            encode_word(arguments["table"]),
            dimension_count + MAX_LANE_COUNT,
            arguments["first_index"],
            index_step,
            shift,
        )
        options = self._sequence, self._converter, self.method.name, access, run_dimensions > 1
        builder.add_launch(
            CustomKernelSpec(generate_points, options),
            (
                *out_words,
                *tiling.encode_grid(arguments),
                *points,
                *Axis.from_length(run_dimensions, 0),
                *self.encode_real_parameters(arguments),
            ),
            arguments["tile_count"],
            arguments["tiles_per_worker"] or tiling.count_tiles_per_worker(on_gpu),
        )
