"""The primitive that runs any operation, with its abstract evaluation and its batching rule."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray, Tracer
from jax.extend.core import Primitive
from jax.interpreters import batching, xla
from jax.sharding import NamedSharding, PartitionSpec

from isorand._core.arrays.conversion import HostSequence
from isorand._core.arrays.numpy_adapter import to_numpy_dtype
from isorand._core.arrays.transfers import copy_array_to_numpy
from isorand._core.dtypes import DTYPES_BY_NAME, resolve_dtype
from isorand._core.integrations.jax.descriptor import (
    ARRAY,
    CONSTANT,
    PACKED,
    SCALAR,
    Argument,
    CallDescriptor,
    infer_output,
    list_parameters,
)
from isorand._core.operations.operation import Operation

KEY_AXIS_COUNT = 2  # the keys operand ends with a key and a c3, packed
KEY_WORD_COUNT = 4  # the uint32 elements of those axes


class ScalarIndex(NamedTuple):
    """A scalar argument, which is in the words."""

    scalar_index: int


class PackedArray(NamedTuple):
    words: Any
    dtype_name: str


def convert_array(array: Any, name: str) -> Any:
    """Return a JAX array as it is, and a copy of any other, which XLA may read after the call."""
    if isinstance(array, jax.Array):
        resolve_dtype(array.dtype, f"the dtype of {name}")
        return array
    array = array.array if isinstance(array, HostSequence) else copy_array_to_numpy(array, name)
    array = np.array(array, order="C")
    if array.itemsize < 8:
        return array
    return PackedArray(array[..., None].view(np.uint32), resolve_dtype(array.dtype).name)


def describe_argument(value: Any) -> Argument:
    if isinstance(value, ScalarIndex):
        return Argument(SCALAR, value.scalar_index)
    if isinstance(value, PackedArray):
        return Argument(PACKED, value.dtype_name, value.words.shape[:-1])
    if hasattr(value, "shape"):
        return Argument(ARRAY, resolve_dtype(value.dtype).name, value.shape)
    return Argument(CONSTANT, value)


class Call(NamedTuple):
    """A descriptor and the values of its operands."""

    descriptor: CallDescriptor
    words: Any
    keys: Any  # None if the words have the key
    arguments: Mapping[str, Any]  # each an array, a `PackedArray`, a `ScalarIndex` or a constant

    @classmethod
    def from_operands(cls, descriptor: CallDescriptor, operands: Sequence[Any]) -> "Call":
        """The operands may be any objects, such as their tangents."""
        remaining = iter(operands)
        words, keys = next(remaining), None if descriptor.key_shape is None else next(remaining)
        arguments: dict[str, Any] = {}
        for _, name, _, (source, value, _) in descriptor.iterate_arguments():
            if source == PACKED:
                arguments[name] = PackedArray(next(remaining), value)
            elif source == ARRAY:
                arguments[name] = next(remaining)
            else:
                arguments[name] = ScalarIndex(value) if source == SCALAR else value
        return cls(descriptor, words, keys, arguments)

    def update_descriptor(self, **fields: Any) -> "Call":
        """Replace `fields`, and describe the current operands."""
        operation = fields.get("operation", self.descriptor.operation)
        descriptor = self.descriptor._replace(
            arguments=tuple(
                describe_argument(self.arguments[name]) for _, name, _ in list_parameters(operation)
            ),
            key_shape=None if self.keys is None else self.keys.shape[:-KEY_AXIS_COUNT],
            **fields,
        )
        return self._replace(descriptor=descriptor)

    def replace_operation(
        self, operation: Operation, arguments: Mapping[str, Any], **fields: Any
    ) -> "Call":
        """Return a call with the same stream and positions. `arguments` extend this one's."""
        call = self._replace(arguments={**self.arguments, **arguments})
        return call.update_descriptor(operation=operation, **fields)

    def list_operands(self) -> list[Any]:
        operands = [self.words] if self.keys is None else [self.words, self.keys]
        for _, name, _, argument in self.descriptor.iterate_arguments():
            if argument.is_operand:
                value = self.arguments[name]
                operands.append(value.words if argument.source == PACKED else value)
        return operands

    def bind_primitive(self) -> Any:
        return draw_primitive.bind(
            *_match_varying_axes(self.list_operands()), descriptor=self.descriptor
        )


def convert_scalars(operands: Sequence[Any]) -> list[Any]:
    """JAX passes a Python number to a rule as it is, where it would describe a constant."""
    return [jnp.asarray(x) if isinstance(x, float | int) else x for x in operands]


def _match_varying_axes(operands: Sequence[Any]) -> Sequence[Any]:
    """In `shard_map`, make all operands vary over the same mesh axes. Gradients sum over those."""
    if not any(isinstance(x, Tracer) for x in operands):
        return operands
    axis_sets = [jax.typeof(x).manual_axis_type.varying for x in operands]
    all_axes = frozenset().union(*axis_sets)
    return [
        x if axes == all_axes else jax.lax.pcast(x, tuple(all_axes - axes), to="varying")
        for x, axes in zip(operands, axis_sets, strict=True)
    ]


def map_sample_axes(descriptor: CallDescriptor) -> list[list[int | None]]:
    """Return, for each axis of each operand, the output's axis that it indexes, or None."""
    sample_shape = infer_output(descriptor).shard.shape
    axis_maps: list[list[int | None]] = [[None]]
    if descriptor.key_shape is not None:
        axis_maps.append([*range(len(descriptor.key_shape)), *[None] * KEY_AXIS_COUNT])
    for _, name, parameter, argument in descriptor.iterate_arguments():
        if argument.is_operand:
            axes: list[int | None] = [None] * (len(argument.shape) + (argument.source == PACKED))
            if descriptor.is_broadcast(name):
                shape = argument.shape[: len(argument.shape) - parameter.core_ndim]
                for index, axis in enumerate(range(-len(shape), 0)):
                    if shape[axis] == sample_shape[axis]:
                        axes[index] = len(sample_shape) + axis
            axis_maps.append(axes)
    return axis_maps


def evaluate_type(*avals: Any, descriptor: CallDescriptor) -> Any:
    """Under explicit sharding, an axis of the output is sharded as that of an operand is."""
    output, result_dtype = infer_output(descriptor), descriptor.result_dtype
    shape, dtype = (
        output.shape,
        to_numpy_dtype(DTYPES_BY_NAME.get(result_dtype or "", output.dtype)),
    )
    if result_dtype == PACKED:
        shape, dtype = (*shape, 2), np.dtype(np.uint32)
    typed_aval = next((x for x in avals if not x.sharding.mesh.empty), None)
    mesh = jax.sharding.get_abstract_mesh() if typed_aval is None else typed_aval.sharding.mesh
    partitions = [None] * len(shape)
    for aval, axes in zip(avals, map_sample_axes(descriptor), strict=True):
        for axis, mesh_axes in zip(axes, aval.sharding.spec, strict=True):
            if axis is not None:
                partitions[axis] = partitions[axis] or mesh_axes
    sharding = NamedSharding(mesh, PartitionSpec(*partitions))
    return ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=avals[0].manual_axis_type)


def _map_rows(operands: Sequence[Any], axes: Sequence[Any], descriptor: CallDescriptor) -> Any:
    def draw_row(rows: dict[int, Any]) -> Any:
        row_operands = [rows.get(index, x) for index, x in enumerate(operands)]
        return draw_primitive.bind(*row_operands, descriptor=descriptor)

    batches = {i: jnp.moveaxis(operands[i], x, 0) for i, x in enumerate(axes) if x is not None}
    return jax.lax.map(draw_row, batches)


def _draw_batches(
    operands: Sequence[Any], axes: Sequence[int | None], *, descriptor: CallDescriptor
) -> tuple[Any, int]:
    """The vmap rule: one call with a key for each row. Rows that share a key share its words."""
    operands = convert_scalars(operands)
    call, call_axes = (Call.from_operands(descriptor, x) for x in (operands, axes))
    batch_size = next(x.shape[i] for x, i in zip(operands, axes, strict=True) if i is not None)
    if call_axes.words is not None:
        return _map_rows(operands, axes, descriptor), 0
    sample_ndim, arguments = len(infer_output(descriptor).shard.shape), dict(call.arguments)
    for _, name, parameter, argument in descriptor.iterate_arguments():
        array, axis = arguments[name], call_axes.arguments[name]
        if argument.source == PACKED:
            array, axis = array.words, axis.words
        if not argument.is_operand or axis is None:
            continue
        if not descriptor.is_broadcast(name):
            return _map_rows(operands, axes, descriptor), 0
        missing_count = sample_ndim + parameter.core_ndim - len(argument.shape)
        array = jnp.expand_dims(jnp.moveaxis(array, axis, 0), range(1, 1 + missing_count))
        arguments[name] = PackedArray(array, argument.value) if argument.source == PACKED else array
    call = call._replace(arguments=arguments)
    if descriptor.size is None:
        return call.update_descriptor().bind_primitive(), 0
    if call_axes.keys is not None:
        keys = jnp.moveaxis(call.keys, call_axes.keys, 0)
    else:
        keys = call.words[:KEY_WORD_COUNT].reshape(2, 2) if call.keys is None else call.keys
        keys = jnp.broadcast_to(keys, (batch_size, *keys.shape))
    call = call._replace(keys=keys).update_descriptor(size=(batch_size, *descriptor.size))
    return call.bind_primitive(), 0


def _evaluate_eager_types(*avals: Any, descriptor: CallDescriptor) -> list[Any]:
    written_avals = [avals[index] for index in descriptor.list_written_operands()]
    error_avals = [avals[0].update(shape=(2,))] * descriptor.is_checked
    return [evaluate_type(*avals, descriptor=descriptor), *written_avals, *error_avals]


draw_primitive = Primitive("isorand_draw")
draw_primitive.def_impl(partial(xla.apply_primitive, draw_primitive))
draw_primitive.def_abstract_eval(evaluate_type)
batching.primitive_batchers[draw_primitive] = _draw_batches

# For eager calls on one device. After the samples, its results are the new value of each written
# operand and, for a checked call, the lowest invalid index, packed.
eager_draw_primitive = Primitive("isorand_eager_draw")
eager_draw_primitive.multiple_results = True
eager_draw_primitive.def_impl(partial(xla.apply_primitive, eager_draw_primitive))
eager_draw_primitive.def_abstract_eval(_evaluate_eager_types)
