"""Exactly uniform orders: of indices on any device, and of items in place on a CPU."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from isorand._core.arrays.view import CPU
from isorand._core.distributions.permutation import (
    MAX_ONE_WORD_ITEM_COUNT,
    SWAP_INDEX_32,
    SWAP_INDEX_64,
)
from isorand._core.dtypes import INDEX_DTYPES, UINT8, UINT32, UINT64, DType
from isorand._core.kernels import fisher_yates
from isorand._core.kernels.keyword_arguments import mark_constexpr
from isorand._core.kernels.swap_buckets import BUCKET_LENGTH
from isorand._core.operations import swap_buckets
from isorand._core.operations.array_spec import ArraySpec, create_iota, pack_rows
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.plan_builder import PlanBuilder
from isorand._core.operations.swap_lists import add_swap_lists
from isorand._core.runtime.bindings import Reference
from isorand._core.runtime.launch_plan import OutputSpec
from isorand._core.validation import validate_integer

# With more items for each step, writing them all out costs a CPU more than `add_swap_lists` does.
MAX_SWAPPED_ITEMS_PER_STEP = 8
# Beyond that ratio, launches depend on the item count only through the next of these bounds.
ITEM_COUNT_BOUNDS = sorted({MAX_ONE_WORD_ITEM_COUNT, 2**31, swap_buckets.MAX_ITEM_COUNT, 2**63 - 1})
# Up to this length, building a plan costs more than running it, so lengths share plans.
_MAX_SHARED_PLAN_LENGTH = 2**16
# In bytes. A shared plan releases the GIL by its length alone, so its items must be small.
_MAX_SHARED_PLAN_ITEM_SIZE = 256


def _round_up_length(call: CallSpec, output: OutputSpec) -> int | None:
    """Return the next power of two, if the call is one short shuffle on a CPU."""
    (length,) = output.core_shape
    if call.device != CPU or output.global_shape or not 0 < length <= _MAX_SHARED_PLAN_LENGTH:
        return None
    return max(1 << (length - 1).bit_length(), 2)


def validate_item_count(value: Any, name: str) -> int:
    """Accept a number or a 0-d array."""
    is_array = getattr(value, "ndim", None) == 0
    return validate_integer(value.item() if is_array else value, name, 0, 2**63 - 1)


def select_index_dtype(call: CallSpec, item_count: int) -> DType:
    dtype = call.select_dtype(INDEX_DTYPES)
    if item_count - 1 > dtype.max_value:
        raise ValueError(f"indices up to {item_count - 1} do not fit {dtype}")
    return dtype


def _select_swap_dtype(item_count: int) -> DType:
    return UINT32 if item_count <= 2**31 else UINT64


def _add_swap_indices(
    builder: PlanBuilder,
    step_count: int,
    item_count: int,
    exact_count: Reference | None = None,
    padding: int = 0,
) -> ArraySpec:
    shape = (*builder.output.shard.shape, step_count)
    swap_indices = builder.allocate_workspace(shape, _select_swap_dtype(item_count), padding)
    distribution = SWAP_INDEX_32 if item_count <= MAX_ONE_WORD_ITEM_COUNT else SWAP_INDEX_64
    values = {
        "step": create_iota((step_count,)),
        "items": exact_count or builder.get_position_count(item_count),
    }
    builder.add_elementwise(distribution, swap_indices, values)
    return swap_indices


def _add_swaps(
    builder: PlanBuilder,
    items: ArraySpec,
    item_size: int,
    starts_as_iota: bool = False,
    out: ArraySpec | None = None,
) -> None:
    """Shuffle the last axis of `items`, each `item_size` bytes long. `out` takes a prefix."""
    step_count, item_count = (out or items).shape[-1], items.shape[-1]
    swap_indices = _add_swap_indices(builder, step_count, item_count)
    builder.add_kernel(
        fisher_yates.shuffle_by_swapping,
        prod(items.shape[:-1]),
        step_count * max(item_size // 16, 1),
        items=pack_rows(items),
        swap_indices=swap_indices.address,
        index_dtype=swap_indices.dtype,
        length=builder.get_position_count(step_count),
        iota_length=builder.get_position_count(item_count) if starts_as_iota else None,
        out=out and pack_rows(out),
        item_size=mark_constexpr(item_size) if item_size in (1, 2, 4, 8, 16) else item_size,
    )


def add_permutation_prefix(
    builder: PlanBuilder, out: ArraySpec, item_count: int, exact_count: Reference | None = None
) -> None:
    """Fill each row of `out` with the start of a permutation, at a cost that depends on that row.

    With `exact_count`, `item_count` is its entry of ITEM_COUNT_BOUNDS.
    """
    step_count = out.shape[-1]
    add_swap_indices = partial(_add_swap_indices, builder, step_count, item_count, exact_count)
    has_buckets = builder.on_gpu and swap_buckets.prefers_buckets(out, item_count)
    if has_buckets and step_count <= BUCKET_LENGTH:
        swap_buckets.add_short_rows(builder, out, add_swap_indices())
    elif has_buckets:
        buckets = swap_buckets.SwapBuckets(builder, out, item_count)
        buckets.add_launches(add_swap_indices(buckets.padding))
    elif builder.on_gpu or item_count > MAX_SWAPPED_ITEMS_PER_STEP * step_count:
        add_swap_lists(builder, out, add_swap_indices(), item_count)
    elif step_count == item_count:
        _add_swaps(builder, out, out.dtype.itemsize, starts_as_iota=True)
    else:
        shape = (*out.shape[:-1], item_count)
        items = builder.allocate_workspace(shape, _select_swap_dtype(item_count))
        _add_swaps(builder, items, items.dtype.itemsize, starts_as_iota=True, out=out)


class PermutationOperation(Operation):
    """A permutation of range(x) for each index into `size`, which defaults to the batch shape."""

    name = "permutation"
    algorithm = "forward Fisher-Yates"

    def __init__(self) -> None:
        self.parameters = {
            "x": Parameter(Role.OPTION, convert=validate_item_count),
            "placement": Parameter(Role.PLACEMENT),
            "callback": Parameter(Role.CALLBACK),
        }

    def infer_output(self, call: CallSpec) -> OutputSpec:
        item_count = call.arguments["x"]
        call = call._replace(size=call.batch_shape) if call.size is None else call
        return call.infer_output(
            select_index_dtype(call, item_count), {}, (item_count,), item_count
        )

    def round_up_call(self, call: CallSpec, output: OutputSpec) -> CallSpec | None:
        if (length := _round_up_length(call, output)) is None:
            return None
        out = call.out and call.out._replace(shape=(length,))
        return call._replace(arguments={"x": length}, out=out)

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        if builder.out.size:
            add_permutation_prefix(builder, builder.out, arguments["x"])

    def describe_algorithm(self, call: CallSpec, output: OutputSpec) -> tuple[str, str]:
        return self.algorithm, "integer"


def remove_axis(values: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return values[:axis] + values[axis + 1 :]


class ShuffleOperation(Operation):
    """Permutes `out` in place along `axis` on a CPU. Its elements may have any dtype.

    With `is_per_line`, each 1-D line gets its own order. Otherwise the other axes must be dense.
    """

    name = "shuffle"
    has_opaque_output = True

    def __init__(self) -> None:
        self.parameters = {"axis": Parameter(Role.OPTION), "is_per_line": Parameter(Role.OPTION)}

    def infer_output(self, call: CallSpec) -> OutputSpec:
        assert call.out
        shape, axis = call.out.shape[:-1], call.arguments["axis"]
        line_shape = remove_axis(shape, axis) if call.arguments["is_per_line"] else ()
        lines = call._replace(size=line_shape, out=None)
        return lines.infer_output(UINT8, {}, (shape[axis],), shape[axis])

    def round_up_call(self, call: CallSpec, output: OutputSpec) -> CallSpec | None:
        assert call.out
        length = _round_up_length(call, output)
        if length is None or call.out.size > _MAX_SHARED_PLAN_ITEM_SIZE * output.core_shape[0]:
            return None
        shape = list(call.out.shape)
        shape[call.arguments["axis"]] = length
        return call._replace(out=call.out._replace(shape=tuple(shape)))

    def add_launches(self, builder: PlanBuilder, arguments: Mapping[str, Any]) -> None:
        out, axis = builder.out, arguments["axis"]
        if not out.size:
            return
        is_per_line = arguments["is_per_line"]
        item_size = out.shape[-1] if is_per_line else out.size // out.shape[axis]
        shape, strides = (
            (*(remove_axis(values[:-1], axis) if is_per_line else ()), values[axis])
            for values in (out.shape, out.strides)
        )
        _add_swaps(builder, ArraySpec(out.address, shape, strides, UINT64), item_size)
