"""An elementwise draw into a DTensor: each rank fills its own blocks, with no communication."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.conversion import HostSequence, convert_parameter
from isorand._core.arrays.dtensor import ShardBlock, get_local_blocks, get_local_shard, is_dtensor
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.engines.counter_layout import PhiloxStream
from isorand._core.operations.operation import Operation, Role
from isorand._core.operations.shapes import broadcast_shapes
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.validation import validate_shape

_CAPTURE_ERROR = "a DTensor with several local blocks cannot be filled in a CUDA graph"


def _create_slicer(value: Any, name: str, out: Any) -> Callable[[ShardBlock], Any]:
    """Return a function from a block to the part of the array parameter `value` that it needs."""
    if is_dtensor(value):
        layouts = [(x.shape, x.device_mesh, x.placements) for x in (value, out)]
        if layouts[0] != layouts[1]:
            raise ValueError(f"{name} is a DTensor, so it must be shaped and placed as out is")
        return lambda block: get_local_shard(value)[block.local_slices]
    array = value.array if isinstance(value, HostSequence) else value
    shape, global_shape = tuple(array.shape), tuple(out.shape)
    if broadcast_shapes((global_shape, shape)) != global_shape:
        raise ValueError(f"{name} has shape {shape}, which must broadcast to out's {global_shape}")

    def slice_parameter(block: ShardBlock) -> Any:
        slices = block.global_slices[len(global_shape) - len(shape) :]
        part = array[tuple(x if n > 1 else slice(None) for x, n in zip(slices, shape, strict=True))]
        return HostSequence(np.asarray(part)) if isinstance(value, HostSequence) else part

    return slice_parameter


def fill_dtensor(operation: Operation, common: CommonArguments, values: Sequence[object]) -> Any:
    state, out, adapter = common.state, common.out, arrays.load_adapter("torch")
    adapter.require_eager_execution(state.seeding_token)
    global_shape = tuple(out.shape)
    if common.shard is not None:
        raise ValueError("a DTensor determines its own shard; omit `shard`")
    if common.size is not None and (size := validate_shape(common.size)) != global_shape:
        raise ValueError(f"out has shape {global_shape}, but size has {size}")
    adapter.validate_output(out)
    arguments, slicers = dict(zip(operation.parameters, values, strict=True)), {}
    for name, parameter in operation.parameters.items():
        if parameter.is_numeric and arguments[name] is not None:
            arguments[name] = convert_parameter(
                arguments[name], name, parameter.role is Role.INTEGER
            )
            if type(arguments[name]) not in (int, float):
                slicers[name] = _create_slicer(arguments[name], name, out)
    local, blocks = get_local_shard(out), get_local_blocks(out)

    def create_block_call(block_state: GeneratorState, block: ShardBlock) -> NormalizedCall:
        parts = arguments | {name: slicer(block) for name, slicer in slicers.items()}
        block_common = common._replace(
            state=block_state,
            size=global_shape,
            out=local[block.local_slices],
            shard=block.global_slices,
        )
        return NormalizedCall(operation, block_common, list(parts.values()))

    if not blocks:  # validate the scalars and advance the offset, as the other ranks do
        shard = (slice(0),) * max(len(global_shape), 1)
        empty = local.new_empty((0,) * len(shard))
        empty_common = common._replace(size=global_shape or 1, out=empty, shard=shard)
        parts = arguments | dict.fromkeys(slicers, empty)
        NormalizedCall(operation, empty_common, list(parts.values())).execute_plan()
    elif len(blocks) == 1:
        create_block_call(state, blocks[0]).execute_plan()
    else:
        _fill_blocks(state, blocks, create_block_call)
    assert adapter.mark_written
    adapter.mark_written(out)
    return out


def _fill_blocks(
    state: GeneratorState,
    blocks: Sequence[ShardBlock],
    create_call: Callable[[GeneratorState, ShardBlock], NormalizedCall],
) -> None:
    """All blocks are shards of one draw, so they share one reservation."""
    first = create_call(state, blocks[0])
    state.validate_increment(first.offset_increment, first.output.global_shape)
    with state.reserve_offsets(first.offset_increment) as start:
        assert not isinstance(start, int)
        keys = state.batched_keys or PhiloxStream(start.key, start.c3)
        for block in blocks:
            block_state = GeneratorState(state.settings, keys, start.position)
            block_state.capture_error = _CAPTURE_ERROR
            create_call(block_state, block).execute_plan()
