"""`CallDescriptor`: all that selects the plan of one custom call, as a value and as JSON.

The call's operands are the *words*, the keys if JAX holds them, and each array argument. The words
are a `PhiloxState` and then two for each scalar argument, so no value of those selects a program.
JAX may lack 64-bit types, so 64-bit data is *packed*: it is uint32, with a last axis of length 2.
"""

import json
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from isorand._core.arrays.view import CPU
from isorand._core.dtypes import DTYPES_BY_NAME, FLOAT64, INT64
from isorand._core.kernels.argument_block import PhiloxState
from isorand._core.operations import gradients
from isorand._core.operations.array_spec import ArraySpec
from isorand._core.operations.operation import CallSpec, Operation, Parameter, Role
from isorand._core.operations.reductions import (
    MomentsOperation,
    ReductionOperation,
    SampleHistogramOperation,
)
from isorand._core.operations.registry import INTERNAL_OPERATIONS, OPERATIONS
from isorand._core.operations.sampler import SamplerOperation, get_sampler_operation
from isorand._core.operations.sequences import SequenceOperation
from isorand._core.programs.serialization import convert_lists, decode_program, encode_program
from isorand._core.runtime.bindings import (
    IntegerReference,
    RealReference,
    Reference,
    Slot,
    get_parameter_slot,
)
from isorand._core.runtime.launch_plan import OutputSpec, Shape, Shard

_FORMAT_VERSION = 1
CONSTANT, SCALAR, ARRAY, PACKED = "constant", "scalar", "array", "packed"
STATE_WORD_COUNT, WORDS_PER_SCALAR = len(PhiloxState._fields), 2
_UNDIVIDED_CLASSES = ReductionOperation, SequenceOperation
_REDUCTION_CLASSES = {x.name: x for x in (MomentsOperation, SampleHistogramOperation)}


class Argument(NamedTuple):
    source: str  # CONSTANT, SCALAR, ARRAY or PACKED
    value: Any  # the constant, the scalar's index, or the name of the array's dtype
    shape: Shape = ()  # of an array, without the axis of packing

    @property
    def is_operand(self) -> bool:
        return self.source in (ARRAY, PACKED)


class WindowAxis(NamedTuple):
    """An axis of the whole draw, of which a call takes each `step`th index from 0."""

    length: int
    step: int  # 0 takes one index, and removes the axis


class CallDescriptor(NamedTuple):
    operation: Operation
    arguments: tuple[Argument, ...]  # for `list_parameters(operation)`
    engine: str
    threads: int | None = None
    key_shape: Shape | None = None  # of the keys operand, or None if the words have the key
    size: Shape | None = None  # of this call's part of the draw; None if it draws nothing
    window: tuple[WindowAxis, ...] | None = None  # for the axes after the keys'; None for all
    dtype: str | None = None
    result_dtype: str | None = None  # PACKED, or the narrower dtype of a 64-bit output
    is_checked: bool = False  # if so, the last result is the lowest invalid index

    def iterate_arguments(self) -> Iterator[tuple[int, str, Parameter, Argument]]:
        """Yield the slot, the name, the parameter and the argument."""
        for entry, argument in zip(list_parameters(self.operation), self.arguments, strict=True):
            yield *entry, argument

    def list_written_operands(self) -> list[int]:
        """Return the indices of the operands that kernels update. A result aliases each."""
        parameters = [x for _, _, x, argument in self.iterate_arguments() if argument.is_operand]
        first_index = 1 + (self.key_shape is not None)
        return [index for index, x in enumerate(parameters, first_index) if x.is_written]

    def create_call_spec(self, device: int = CPU) -> CallSpec:
        arguments: dict[str, Any] = {}
        for slot, name, parameter, (source, value, shape) in self.iterate_arguments():
            if source == CONSTANT:
                arguments[name] = value
            elif source == SCALAR:
                is_integer = parameter.role is Role.INTEGER
                arguments[name] = (IntegerReference if is_integer else RealReference)(slot)
            else:
                dtype = DTYPES_BY_NAME[value]
                arguments[name] = ArraySpec.create_contiguous(Reference(slot), shape, dtype)
        keys = None
        if self.key_shape:
            address = Reference(Slot.BATCHED_KEYS)
            keys = ArraySpec.create_contiguous(address, (*self.key_shape, 2), INT64)
        return CallSpec(
            arguments,
            FLOAT64,
            device,
            self.size,
            self.dtype,
            batched_keys=keys,
            check=self.is_checked,
            engine=self.engine,
        )

    def is_broadcast(self, name: str) -> bool:
        """Return whether the leading axes of the array `name` broadcast against all sample axes."""
        operation = self.operation
        if isinstance(operation, SamplerOperation):
            return name not in operation.program.table_names
        is_whole = operation.name == "choice" or isinstance(operation, _UNDIVIDED_CLASSES)
        return not (is_whole or operation.parameters[name].is_scalar)


@lru_cache(maxsize=1024)
def list_parameters(operation: Operation) -> tuple[tuple[int, str, Parameter], ...]:
    """Return the slot and the name of each parameter that a plan depends on."""
    parameters = enumerate(operation.parameters.items())
    return tuple((get_parameter_slot(i), k, x) for i, (k, x) in parameters if x.role <= Role.OPTION)


@lru_cache(maxsize=1024)
def infer_output(descriptor: CallDescriptor) -> OutputSpec:
    output = descriptor.operation.infer_output(descriptor.create_call_spec())
    if descriptor.window is None:
        return output
    key_shape = descriptor.key_shape or ()
    counts = iter(output.shard.shape[len(key_shape) :])
    indices = [range(0, next(counts) * x.step, x.step) if x.step else 0 for x in descriptor.window]
    return output._replace(
        global_shape=(*key_shape, *(x.length for x in descriptor.window)),
        shard=Shard((*map(range, key_shape), *indices), output.shard.shape),
    )


@lru_cache(maxsize=256)
def get_reduction(name: str, sampler: SamplerOperation) -> ReductionOperation:
    return _REDUCTION_CLASSES[name](sampler)


@cache
def _get_named_operations() -> dict[str, Operation]:
    operations = (
        *OPERATIONS.values(),
        *INTERNAL_OPERATIONS,
        *filter(None, gradients.PRODUCT_OPERATIONS.values()),
        *gradients.TANGENT_OPERATIONS,
    )
    return {f"{type(x).__name__}.{x.name}": x for x in operations}


def _encode_operation(operation: Operation) -> tuple[str, str | None]:
    """Return the name and the program. Source locations serve only errors that Python raises."""
    sampler = operation.sampler if isinstance(operation, ReductionOperation) else operation
    if not isinstance(sampler, SamplerOperation):
        name = f"{type(operation).__name__}.{operation.name}"
        if name not in _get_named_operations():  # cuRAND's or QMC's, which no export contains
            name += f"@{id(operation)}"
            _get_named_operations()[name] = operation
        return name, None
    return operation.name, encode_program(sampler.program, ("",) * len(sampler.locations))


def _decode_operation(name: str, program_text: str | None) -> Operation:
    if program_text is None:
        if name not in _get_named_operations():
            raise ValueError(f"this isorand has no operation {name!r}; upgrade isorand")
        return _get_named_operations()[name]
    sampler = get_sampler_operation(*decode_program(program_text))
    return get_reduction(name, sampler) if name in _REDUCTION_CLASSES else sampler


def encode_call(descriptor: CallDescriptor, workspace_size: int) -> str:
    operation, *fields = descriptor
    content = [_FORMAT_VERSION, _encode_operation(operation), workspace_size, *fields]
    return json.dumps(content, separators=(",", ":"))


def decode_call(text: str) -> tuple[CallDescriptor, int]:
    """Return the descriptor, and the size of the workspace that the program allocates."""
    version, *content = convert_lists(json.loads(text))
    if version != _FORMAT_VERSION:
        raise ValueError(
            f"the call has format {version}, but this isorand reads only {_FORMAT_VERSION}; export "
            "the function again"
        )
    operation, workspace_size, arguments, *fields = content
    arguments = tuple(map(Argument._make, arguments))
    descriptor = CallDescriptor(_decode_operation(*operation), arguments, *fields)
    if descriptor.window is not None:
        descriptor = descriptor._replace(window=tuple(map(WindowAxis._make, descriptor.window)))
    return descriptor, workspace_size
