"""Drawing the points of a quasi-random sequence from a given index."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from isorand._core.backends.cuda import driver
from isorand._core.backends.cuda.kernel import GUIDE_TABLE_BLOCKS
from isorand._core.dispatch.sequences import DeviceConstant, DrawRequest, load_dispatcher
from isorand._core.engines.point_sequence import PointSequence
from isorand._core.kernels.points import MAX_LANE_COUNT, Converter
from isorand._core.operations.points import PointOperation
from isorand._core.runtime.generator_state import GeneratorState
from isorand.typing import Size

# (state, index of the first point, size, out, cuda_stream, two real parameters) -> samples
PointDraw: TypeAlias = Callable[[GeneratorState, int, Any, Any, int | None, Any, Any], Any]


class PointTable(NamedTuple):
    """A sequence's table, padded as the kernel reads it."""

    sequence: type[PointSequence]
    dimension_count: int
    content: DeviceConstant

    @classmethod
    def from_array(cls, sequence: type[PointSequence], table: np.ndarray) -> "PointTable":
        """`table` has one column for each dimension."""
        dimension_count = table.shape[1]
        padded = table.take(np.arange(dimension_count + MAX_LANE_COUNT), axis=1, mode="wrap")
        return cls(sequence, dimension_count, DeviceConstant(padded))


def create_point_draw(
    request: DrawRequest,
    table: PointTable,
    converter: Converter,
    is_point_major: bool,
    index_step: int = 1,
) -> PointDraw:
    """Return the function that runs `request`, which must not be empty, at any index."""
    sequence, dimension_count, content = table
    operation, dispatch = load_dispatcher(
        PointOperation, request.method, sequence, converter, is_point_major
    )
    dtype = request.dtype
    tiling, shift = operation.select_tiling(
        request.element_count, dtype, request.on_gpu, dimension_count, index_step
    )
    run_dimensions, points_per_row = dimension_count // tiling.run_count, 1 << shift
    max_worker_count = 0
    if request.on_gpu and request.method.name == "poisson":  # each block builds a guide table
        multiprocessor_count = driver.get_multiprocessor_count(request.device)
        max_worker_count = GUIDE_TABLE_BLOCKS * multiprocessor_count

    def compute_grid_words(skipped_columns: int) -> tuple[int, int, int, int | None]:
        """Return the result of `count_tiles`, and `tiles_per_worker`."""
        counts = tiling.count_tiles(skipped_columns)
        return *counts, -(-counts[-1] // max_worker_count) if max_worker_count else None

    aligned_grid_words, get_table = compute_grid_words(0), content.create_argument_getter(request)

    def draw_points(
        state: GeneratorState,
        index: int,
        size: Size,
        out: Any,
        cuda_stream: int | None,
        first_parameter: object,
        second_parameter: object,
    ) -> Any:
        skipped_points = index % points_per_row
        skipped_columns = skipped_points * run_dimensions
        block_count, segment_count, tile_count, tiles_per_worker = (
            compute_grid_words(skipped_columns) if skipped_columns else aligned_grid_words
        )
        return dispatch(
            state,
            size,
            dtype,
            out,
            None,
            cuda_stream,
            True,
            first_parameter,
            second_parameter,
            get_table(cuda_stream),
            index - skipped_points,
            skipped_columns,
            block_count,
            segment_count,
            tile_count,
            tiles_per_worker,
            dimension_count,
            index_step,
        )

    return draw_points
