"""`multinomial_counts`: a histogram of the caller's uniforms over the intervals of a CDF."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import numpy as np

from isorand._core.dtypes import INDEX_DTYPES
from isorand._core.kernels import histogram
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.thread_groups import SINGLE_THREAD
from isorand._core.operations import row_validation
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_rows
from isorand._core.operations.error_messages import read_element
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.runtime.launch_plan import OutputSpec, Shape
from isorand._core.validation import validate_integer

_MIN_GPU_LOCAL_BIN_UNIFORMS = 1024  # in a row


def _raise_cdf_error(shape: Shape, arguments: Mapping[str, Any], row_number: int) -> None:
    row, index = read_element(arguments["cdf"], shape, row_number, core_ndim=1)
    is_monotonic = row >= np.append(0, row[:-1])
    requirement = "start at 0 or above and never decrease"
    row_validation.validate_entries("cdf", row, index, is_monotonic, requirement)
    raise ValueError(f"cdf must end at 1; got {row[-1]}{row_validation.format_row_index(index)}")


def _raise_uniform_error(shape: Shape, arguments: Mapping[str, Any], row_number: int) -> None:
    row, index = read_element(arguments["uniforms"], shape, row_number, core_ndim=1)
    row_validation.validate_entries(
        "uniforms", row, index, (row >= 0) & (row <= 1), "lie in [0, 1]"
    )


class HistogramOperation(Operation):
    """It consumes positions that it never reads, so that a CUDA graph can capture it."""

    name = "multinomial_counts"

    def __init__(self) -> None:
        rows = Parameter(Role.REAL, core_ndim=1)
        self.parameters = {"cdf": rows, "uniforms": rows, "placement": Parameter(Role.PLACEMENT)}

    def infer_output(self, call: CallSpec) -> OutputSpec:
        cdf, uniforms = call.get_vectors("cdf"), call.arguments["uniforms"]
        if not isinstance(uniforms, ArraySpec) or not uniforms.shape:
            raise ValueError("uniforms must be a sequence or an array; got one number")
        dtype = call.select_dtype(INDEX_DTYPES)
        validate_integer(
            uniforms.shape[-1], "the number of uniforms in a row", 0, int(dtype.max_value)
        )
        shapes = {"cdf": cdf.shape[:-1], "uniforms": uniforms.shape[:-1]}
        return call.infer_output(dtype, shapes, cdf.shape[-1:])

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        cdf, uniforms, shape = arguments["cdf"], arguments["uniforms"], builder.output.shard.shape
        length, uniform_count = cdf.shape[-1], uniforms.shape[-1]
        if not builder.out.size:
            return
        rows = {"out": pack_rows(builder.out), "cdf": pack_rows(cdf, shape)}
        builder.add_kernel(
            histogram.initialize_histogram,
            builder.out.size,
            4,
            raise_error=partial(_raise_cdf_error, shape),
            **rows,
            categories=create_divisor(length),
            tolerance=row_validation.get_sum_tolerance(cdf.dtype),
        )
        if not uniform_count:
            return
        min_uniform_count = max(_MIN_GPU_LOCAL_BIN_UNIFORMS, length) if builder.on_gpu else length
        uses_local_bins = length <= histogram.MAX_LOCAL_BINS and uniform_count >= min_uniform_count
        segment_length = 2**15 if uses_local_bins else 1 if builder.on_gpu else 2**10
        segment_count = -(-uniform_count // segment_length)
        builder.add_kernel(
            histogram.accumulate_histogram,
            prod(shape) * segment_count,
            4 * min(segment_length, uniform_count),
            BLOCK_SIZE if uses_local_bins else SINGLE_THREAD,
            raise_error=partial(_raise_uniform_error, shape),
            **rows,
            uniforms=pack_rows(uniforms, shape),
            length=length,
            uniform_count=uniform_count,
            segment_length=segment_length,
            segments=create_divisor(segment_count),
            uses_local_bins=uses_local_bins,
        )
