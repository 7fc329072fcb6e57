"""Sharded draws: each device makes its own part of the output, from that part's first position."""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.extend.sharding import GSPMDSharding, get_op_sharding_from_serialized_proto
from jax.interpreters import mlir

from isorand._core.integrations.jax.descriptor import (
    CallDescriptor,
    WindowAxis,
    encode_call,
    infer_output,
)
from isorand._core.integrations.jax.lowering import register_custom_call
from isorand._core.integrations.jax.plan_table import compute_digest
from isorand._core.integrations.jax.primitive import (
    KEY_WORD_COUNT,
    Call,
    draw_primitive,
    eager_draw_primitive,
    evaluate_type,
    map_sample_axes,
)
from isorand._core.kernels.argument_block import pack_words
from isorand._core.operations.indexing import locate_shard
from isorand._core.operations.reductions import ReductionOperation

_DEVICE_AXIS = "isorand_device"
_local_draw_primitive = Primitive("isorand_local_draw")
_local_draw_primitive.def_abstract_eval(evaluate_type)
register_custom_call(_local_draw_primitive)
register_custom_call(eager_draw_primitive)


def _count_divisible_axes(descriptor: CallDescriptor) -> int:
    """Return the leading axes of the output that devices may divide."""
    if isinstance(descriptor.operation, ReductionOperation):
        return len(descriptor.key_shape or ())
    return len(infer_output(descriptor).shard.shape)


def _map_operand_axes(descriptor: CallDescriptor) -> list[list[int | None]]:
    """`map_sample_axes`, after the digest operand of `_draw_partitioned`."""
    return [[None], *map_sample_axes(descriptor)]


def _create_sharding_rule(
    descriptor: CallDescriptor, mesh: Any, operand_types: Any, result_types: Any
) -> tuple[str, dict[str, Any]]:
    """Return Shardy's rule: operands share the output's divisible axes, and no other is divided."""
    axis_count, whole_factors = _count_divisible_axes(descriptor), list[str]()

    def format_factors(axes: Sequence[int | None]) -> str:
        names = []
        for axis in axes:
            if axis is None or axis >= axis_count:
                whole_factors.append(f"whole{len(whole_factors)}")
                names.append(whole_factors[-1])
            else:
                names.append(f"axis{axis}")
        return " ".join(names)

    operands = ", ".join(map(format_factors, _map_operand_axes(descriptor)))
    result = format_factors(range(result_types[0].rank))
    return f"{operands} -> {result}", {"need_replication_factors": tuple(whole_factors)}


def _advance_position(words: Any, increment: Any) -> Any:
    """Add the packed `increment` to the position in `words`, modulo 2**64."""
    low = words[KEY_WORD_COUNT] + increment[0]
    high = words[KEY_WORD_COUNT + 1] + increment[1] + (low < increment[0]).astype(jnp.uint32)
    position = jnp.stack([low, high])
    return jnp.concatenate([words[:KEY_WORD_COUNT], position, words[KEY_WORD_COUNT + 2 :]])


def _locate_parts(descriptor: CallDescriptor, size: Sequence[int], tiles: np.ndarray) -> Any:
    """Return each device's first position relative to the call's, packed. `size` is a part's."""
    output, key_ndim = infer_output(descriptor), len(descriptor.key_shape or ())
    positions, _ = locate_shard(
        output.global_shape, output.shard, None, output.positions_per_sample
    )
    starts = [0] * tiles.size
    for index, device_index in np.ndenumerate(tiles):
        axes = range(key_ndim, tiles.ndim - 1)
        starts[device_index] = sum(index[i] * size[i] * positions.strides[i] for i in axes)
    return np.frombuffer(pack_words(starts), np.uint32).reshape(-1, 2)


def _draw_part(descriptor: CallDescriptor, tiles: np.ndarray, _: Any, *operands: Any) -> Any:
    call, fields = Call.from_operands(descriptor, operands), dict[str, Any]()
    if descriptor.size is not None:
        part_counts, key_ndim = tiles.shape[:-1], len(descriptor.key_shape or ())
        lengths = zip_longest(descriptor.size, part_counts, fillvalue=1)
        fields["size"] = size = tuple(length // part_count for length, part_count in lengths)
        if prod(part_counts[key_ndim:]) > 1:
            # Under the caller's explicit mesh, JAX would add sharding constraints here.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                starts = jnp.asarray(_locate_parts(descriptor, size, tiles))
                start = starts[jax.lax.axis_index(_DEVICE_AXIS)]
                call = call._replace(words=_advance_position(call.words, start))
            whole_window = tuple(WindowAxis(length, 1) for length in descriptor.size[key_ndim:])
            fields["window"] = descriptor.window or whole_window
    call = call.update_descriptor(**fields)
    return _local_draw_primitive.bind(*call.list_operands(), descriptor=call.descriptor)


def _select_tile_axes(tiles: np.ndarray, axes: Sequence[int | None]) -> np.ndarray:
    """Return `tiles` with the given axes, where None is not divided, and then one of replicas."""
    kept_axes = [axis for axis in axes if axis is not None]
    shape = [1 if axis is None else tiles.shape[axis] for axis in axes]
    return np.moveaxis(tiles, kept_axes, range(len(kept_axes))).reshape(*shape, -1)


def _get_tiles(descriptor: CallDescriptor, result: Any, devices: Sequence[Any]) -> np.ndarray:
    """Return the device indices by part, on the axes that the output's sharding divides evenly.

    Mesh axes cannot express every sharding that XLA may choose, as before a reshape.
    """
    # Every part count divides this shape's lengths.
    slices = result.sharding.devices_indices_map((len(devices),) * result.ndim)
    starts = np.array([[x.start or 0 for x in slices[device]] for device in devices])
    part_counts = [len(set(column)) for column in starts.T]
    tiles = np.lexsort(starts.T[::-1]).reshape(*part_counts, -1)
    axes = range(_count_divisible_axes(descriptor))
    return _select_tile_axes(tiles, [None if result.shape[i] % tiles.shape[i] else i for i in axes])


def _partition_draw(
    descriptor: CallDescriptor, devices: Sequence[Any], mesh: Any, operands: Any, result: Any
) -> Any:
    tiles = _get_tiles(descriptor, result, devices)

    def create_sharding(axes: Sequence[int | None]) -> Any:
        axes = [axis if axis is not None and axis < tiles.ndim - 1 else None for axis in axes]
        assignment = _select_tile_axes(tiles, axes)
        message = get_op_sharding_from_serialized_proto(b"")  # XLA's `OpSharding`
        message.type, message.replicate_on_last_tile_dim = type(message.type).OTHER, True
        message.tile_assignment_dimensions = assignment.shape
        message.tile_assignment_devices = assignment.ravel().tolist()
        return GSPMDSharding(devices, message)

    return (
        jax.sharding.Mesh(devices, (_DEVICE_AXIS,)),
        partial(_draw_part, descriptor, tiles),
        create_sharding(range(result.ndim)),
        tuple(map(create_sharding, _map_operand_axes(descriptor))),
    )


def _draw_whole(descriptor: CallDescriptor, *operands: Any) -> Any:
    return _local_draw_primitive.bind(*operands, descriptor=descriptor)


def _draw_partitioned(descriptor: CallDescriptor, devices: Sequence[Any], *operands: Any) -> Any:
    function = custom_partitioning(lambda _, *operands: _draw_whole(descriptor, *operands))
    function.def_partition(
        partial(_partition_draw, descriptor, devices),
        decode_shardings=False,
        sharding_rule=partial(_create_sharding_rule, descriptor),
    )
    # The key of JAX's persistent cache may omit the partitioning callbacks. This unused operand
    # keeps two different draws from having the same key.
    digest = bytes.fromhex(compute_digest(encode_call(descriptor, 0)))
    return function(np.frombuffer(digest, np.uint32), *operands)


def _lower_draw(context: Any, *operands: Any, descriptor: CallDescriptor) -> Any:
    """An exported program cannot hold the callbacks, so there each device makes the whole draw."""
    module_context = context.module_context
    axis_context = module_context.axis_context
    is_partitioned = (
        isinstance(axis_context, mlir.ShardingContext)
        and axis_context.num_devices > 1
        and jax.config.jax_use_shardy_partitioner
        and not module_context.lowering_parameters.for_export
        and _count_divisible_axes(descriptor) > 0
    )
    draw = partial(_draw_whole, descriptor)
    if is_partitioned:
        draw = partial(_draw_partitioned, descriptor, axis_context.device_assignment)
    return mlir.lower_fun(draw, multiple_results=False)(context, *operands)


mlir.register_lowering(draw_primitive, _lower_draw)
# `custom_partitioning` needs the devices, and JAX does not see it before the lowering. No public
# interface requests them.
prim_requires_devices_during_lowering.add(draw_primitive)
