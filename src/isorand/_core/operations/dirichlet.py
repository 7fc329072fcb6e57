"""`dirichlet`: gamma variates divided by their sum."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from isorand._core.distributions.dirichlet import GAMMA_OR_LOG
from isorand._core.dtypes import FLOAT64
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.simplex import (
    SegmentStage,
    normalize_rows,
    normalize_segments,
    normalize_short_rows,
)
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_rows
from isorand._core.operations.error_messages import read_element, validate_constraints
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder, select_group_size
from isorand._core.operations.row_validation import validate_weights
from isorand._core.runtime.launch_plan import OutputSpec

_MIN_CPU_VECTOR_ROW_LENGTH = 14  # shorter rows are faster with one row in each lane
# A GPU divides long rows into about this many segments in all, if each row gets enough of them to
# pay for two more launches.
_GPU_SEGMENT_COUNT, _MIN_SEGMENT_COUNT, _MIN_SEGMENT_LENGTH = 1024, 4, 2048


def _raise_alpha_error(output: OutputSpec, arguments: Mapping[str, Any], sample: int) -> None:
    row, index = read_element(arguments["alpha"], output.shard.shape, sample, core_ndim=1)
    validate_weights("alpha", row, index)
    smallest_nonzero = (row + (row == 0) * row.max()).argmin()
    for column in (int(row.argmax()), int(smallest_nonzero)):
        value, location = {"alpha": float(row[column])}, f" at index {(*index, column)}"
        validate_constraints(GAMMA_OR_LOG.constraints, output.dtype, value, location)


def _add_segment_launches(
    builder: PlanBuilder, variates: ArraySpec, row_count: int, segment_length: int
) -> None:
    length = variates.shape[-1]
    segment_count = -(-length // segment_length)
    summaries = builder.allocate_workspace((row_count, 3, segment_count), FLOAT64)
    raise_error = partial(_raise_alpha_error, builder.output)
    for stage in SegmentStage:
        builder.add_kernel(
            normalize_segments,
            row_count * segment_count,
            segment_length,
            BLOCK_SIZE,
            raise_error=raise_error if stage is SegmentStage.DIVISION else None,
            out=pack_rows(builder.out),
            variates=pack_rows(variates),
            summaries=summaries.address,
            length=length,
            segments=create_divisor(segment_count),
            segment_length=segment_length,
            stage=mark_constexpr(stage),
        )


class DirichletOperation(Operation):
    name = "dirichlet"
    algorithm = "gamma variates over their sum"

    def __init__(self) -> None:
        self.parameters = {"alpha": Parameter(Role.REAL, core_ndim=1)}

    def infer_output(self, call: CallSpec) -> OutputSpec:
        *batch_shape, length = call.get_vectors("alpha").shape
        shapes = {"alpha": tuple(batch_shape)}
        return call.infer_output(call.select_float_dtype(), shapes, (length,), length)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out = variates = builder.out
        if not out.size:
            return
        if out.dtype is not out.dtype.compute_dtype:
            variates = builder.allocate_workspace(out.shape, out.dtype.compute_dtype)
        builder.add_elementwise(GAMMA_OR_LOG, variates, arguments)
        length = out.shape[-1]
        row_count = prod(out.shape[:-1])
        segment_count = min(length // _MIN_SEGMENT_LENGTH, _GPU_SEGMENT_COUNT // row_count)
        if builder.on_gpu and segment_count >= _MIN_SEGMENT_COUNT:
            _add_segment_launches(builder, variates, row_count, -(-length // segment_count))
            return
        group_size = select_group_size(length)
        is_short = (
            group_size == SINGLE_THREAD if builder.on_gpu else length < _MIN_CPU_VECTOR_ROW_LENGTH
        )
        builder.add_kernel(
            normalize_short_rows if is_short else normalize_rows,
            row_count,
            length,
            group_size,
            raise_error=partial(_raise_alpha_error, builder.output),
            out=pack_rows(out),
            variates=pack_rows(variates),
            entries=create_divisor(length),
            **({} if is_short else {"group_size": mark_constexpr(group_size)}),
        )
