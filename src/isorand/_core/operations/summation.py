"""The sum of an array over broadcast axes, with the same bits on every device."""

from collections.abc import Mapping
from itertools import groupby
from math import prod
from typing import Any

from isorand._core.dtypes import FLOAT64
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.summation import fold_rows
from isorand._core.operations.array_spec import ArraySpec, create_divisor, pack_rows
from isorand._core.operations.indexing import is_contiguous
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.shapes import create_full_shard
from isorand._core.runtime.launch_plan import OutputSpec

# The terms that one launch adds for each partial sum. Changing it changes the rounding of sums.
_TERMS_PER_PASS = 32
_CPU_LANE_COUNT = 16


def select_lane_count(builder: PlanBuilder, column_count: int) -> int:
    """Return the adjacent columns of one work item, which do not affect the result."""
    return 1 if builder.on_gpu or column_count < 4 else _CPU_LANE_COUNT


def _add_fold(builder: PlanBuilder, out: ArraySpec, terms: ArraySpec, row_count: int) -> None:
    length, width = terms.size // row_count, out.size // row_count
    lane_count = select_lane_count(builder, width)
    tile_count = -(-width // lane_count)
    builder.add_kernel(
        fold_rows,
        row_count * tile_count,
        -(-length // tile_count),
        out=pack_rows(ArraySpec.create_contiguous(out.address, (row_count, width), out.dtype)),
        terms=pack_rows(
            ArraySpec.create_contiguous(terms.address, (row_count, length), terms.dtype)
        ),
        length=length,
        width=width,
        column_tiles=create_divisor(tile_count),
        lane_count=mark_constexpr(lane_count),
    )


def add_sum(builder: PlanBuilder, out: ArraySpec, terms: ArraySpec) -> None:
    """Sum `terms` over the axes along which `out` broadcasts to it. Both are contiguous."""
    out_shape = (1,) * (len(terms.shape) - len(out.shape)) + out.shape
    axes = [(x, y == 1) for x, y in zip(terms.shape, out_shape, strict=True) if x > 1]
    if terms.size == out.size:
        _add_fold(builder, out, terms, 1)
    row_count = 1
    for is_summed, group in groupby(axes, key=lambda axis: axis[1]):
        length = prod(x for x, _ in group)
        if not is_summed:
            row_count *= length
        while is_summed and length > 1:
            folded_length = -(-length // _TERMS_PER_PASS)
            size = terms.size // length * folded_length
            partial_sums = out if size == out.size else builder.allocate_workspace((size,), FLOAT64)
            _add_fold(builder, partial_sums, terms, row_count)
            terms, length = partial_sums, folded_length


class SumOperation(Operation):
    """Sums the contiguous, non-empty `terms` to the shape of the contiguous `out`."""

    name = "sum_to_shape"
    is_stateless = True

    def __init__(self) -> None:
        self.parameters = {"terms": Parameter(Role.REAL)}

    def infer_output(self, call: CallSpec) -> OutputSpec:
        out = call.out
        assert out and is_contiguous(out.layout) and is_contiguous(call.arguments["terms"].layout)
        return OutputSpec(out.shape, create_full_shard(out.shape), out.dtype)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        builder.is_random = False
        add_sum(builder, builder.out, arguments["terms"])


SUM_TO_SHAPE = SumOperation()
