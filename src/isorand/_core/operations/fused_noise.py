"""The operations that read an array and write it with noise, in one pass."""

from collections.abc import Mapping
from math import prod
from typing import Any

from isorand._core.arrays.view import compute_c_strides
from isorand._core.distributions.base import Distribution
from isorand._core.distributions.fused_noise import DROPOUT
from isorand._core.kernels.argument_block import MIN_WIDE_INDEX_ITEMS, Axis, PhiloxState
from isorand._core.kernels.fused_noise import (
    TraversalOrder,
    apply_noise_contiguous,
    apply_noise_strided,
)
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE
from isorand._core.kernels.tracing import CustomKernelSpec
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.indexing import Words, coalesce_axes
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.shapes import create_full_shard
from isorand._core.runtime.bindings import Word
from isorand._core.runtime.launch_plan import OutputSpec
from isorand._core.runtime.linked_plan import MIN_CHUNK_SIZE

_VECTOR_ALIGNMENT = 16  # in bytes; the loads of `apply_noise_contiguous` require it
# The groups that a GPU thread loads at once, and in total: within 2% of the best for every dtype.
_PRELOAD_COUNT, _GROUPS_PER_THREAD = 2, 4


def count_vector_groups(noise: Distribution, address: int, element_count: int) -> int | None:
    """Return the Philox group count of a GPU array, or None if `apply_noise_contiguous` is unfit.

    Gumbel noise is compute-bound, so the elementwise kernel's fallback queue is faster for it.
    """
    group_size = noise.positions_per_block
    if address % _VECTOR_ALIGNMENT or element_count % (WARP_SIZE * group_size):
        return None
    return element_count // group_size if noise is DROPOUT else None


def _get_element_strides(array: ArraySpec) -> list[int]:
    return [stride // array.dtype.itemsize for stride in array.strides]


def _compute_traversal(
    axes: list[tuple[int, int]], group_size: int
) -> tuple[TraversalOrder, Words, int]:
    """Return the memory-order traversal, its argument words and its work item count.

    `axes` are (length, stride) pairs, innermost first.
    """
    line_length = axes[0][0]
    lengths = [-(-line_length // group_size), *(length for length, _ in axes[1:])]
    if len(axes) == 1:
        return TraversalOrder(), (), lengths[0]
    index_strides = compute_c_strides([length for length, _ in reversed(axes)], 1)[::-1]
    memory_order = sorted(range(len(axes)), key=lambda axis: axes[axis][1])
    words: Words = axes[0]
    for axis in memory_order:
        words += (*Axis.from_length(lengths[axis], axes[axis][1]), index_strides[axis])
    order = TraversalOrder(
        axis_count=len(axes),
        line_axis=memory_order.index(0),
        has_overlap=line_length % group_size > 0,
        needs_wide_index=prod(lengths) * group_size >= MIN_WIDE_INDEX_ITEMS,
    )
    return order, words, prod(lengths)


class FusedNoiseOperation(Operation):
    """Writes `noise(x, scalar)` to `out`, which has the shape of `x` and is dense.

    The Philox state is either `key`, `c3` and `position`, or the last axis of `state_array`, whose
    other axes index batched keys. `position` must be a multiple of ALIGNMENT_COUNT. `group_count`
    is the result of `count_vector_groups`.

    With `is_elementwise`, one plan serves every contiguous `x`, and `state_array` must be None.
    """

    is_stateless = ignores_gradients = True

    def __init__(self, noise: Distribution, is_elementwise: bool = False) -> None:
        self.name = f"{noise.name}_from_host_state" if is_elementwise else noise.name
        self._noise, self.is_elementwise = noise, is_elementwise
        self.parameters = {
            "x": Parameter(Role.REAL),
            "scalar": Parameter(Role.REAL, is_scalar=True),
            **dict.fromkeys(PhiloxState._fields, Parameter(Role.INTEGER, is_optional=True)),
            "state_array": Parameter(Role.INTEGER, core_ndim=1, is_optional=True),
            "group_count": Parameter(Role.INTEGER, is_optional=True),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        shape, state_array = call.arguments["x"].shape, call.arguments["state_array"]
        batch_shape = state_array.shape[:-1] if state_array else ()
        if shape[: len(batch_shape)] != batch_shape:
            raise ValueError(
                f"the key has streams of shape {batch_shape}, which must start {shape}"
            )
        return OutputSpec(shape, create_full_shard(shape), call.select_float_dtype())

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        x, scalar, state_array = arguments["x"], arguments["scalar"], arguments["state_array"]
        if state_array is None:
            builder.host_state = PhiloxState(*(arguments[name] for name in PhiloxState._fields))
        else:
            builder.state_address = state_array.address
            builder.batched_keys = state_array if len(state_array.shape) > 1 else None
        if x.size and not self._add_custom_kernel(builder, x, scalar, arguments["group_count"]):
            values = dict(zip(self._noise.parameters, (x, scalar), strict=True))
            builder.add_elementwise(self._noise, builder.out, values)

    def _add_custom_kernel(
        self, builder: PlanBuilder, x: ArraySpec, scalar: Word, group_count: Word | None
    ) -> bool:
        """Add a kernel that traverses memory in order, and return whether one suits the layout."""
        noise, out, strides = self._noise, builder.out, _get_element_strides(x)
        if builder.batched_keys or strides != _get_element_strides(out):
            return False
        axes, group_size = coalesce_axes(x.shape, strides) or [(1, 1)], noise.positions_per_block
        line_length, line_stride = axes[0]
        work_item_count: Word
        order, axis_words, work_item_count = _compute_traversal(axes, group_size)
        options = noise, x.dtype, out.dtype, order
        if line_stride > 1 and line_length >= group_size:
            spec = CustomKernelSpec(apply_noise_strided, options)
            items_per_worker = 0 if builder.on_gpu else MIN_CHUNK_SIZE // group_size
        elif group_count is not None and line_length % group_size == 0:
            spec = CustomKernelSpec(apply_noise_contiguous, (*options, _PRELOAD_COUNT))
            work_item_count, items_per_worker = group_count, BLOCK_SIZE * _GROUPS_PER_THREAD
        else:
            return False
        words = out.address, x.address, scalar, *axis_words
        builder.add_launch(spec, words, work_item_count, items_per_worker, cost_per_item=group_size)
        return True
