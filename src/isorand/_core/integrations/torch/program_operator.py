"""The pure PyTorch operator that draws from a user-defined sampler.

    isorand::draw_samples(state, size, dtype, device, shard, check, threads, program, sources, ...)

It holds the sampler's program as text, so an exported graph needs none of the user's code.
`sources` has a letter for each of the sampler's parameters, which says whether its value is the
next of `tensors`, `integers` or `reals`, or is an option. Exported graphs contain this schema.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from isorand._core.dispatch.samplers import samplers_by_revision
from isorand._core.dtypes import DTYPES_BY_NAME, resolve_dtype
from isorand._core.dynamo import evaluate_while_tracing, hide_from_dynamo
from isorand._core.frontend.arguments import ArgumentType
from isorand._core.frontend.tracing import CallTypes
from isorand._core.integrations.torch.draw_geometry import get_shard_shape
from isorand._core.integrations.torch.sampler_operators import (
    OPTION_COUNT,
    OPTIONS_SCHEMA,
    DrawOptions,
)
from isorand._core.integrations.torch.state_operators import (
    LIBRARY,
    define_operator,
    move_batch_axis,
)
from isorand._core.operations.sampler import SamplerOperation, get_sampler_operation
from isorand._core.programs.program import Form
from isorand._core.programs.serialization import decode_program, encode_program

TENSOR, INTEGER, REAL, OPTION = "tiro"
_SCHEMA = (
    f"({OPTIONS_SCHEMA}, str program, str sources, Tensor[] tensors, SymInt[] integers, "
    "float[] reals) -> Tensor"
)
# The errors with which tracing rejects a sampler or its arguments.
_TRACING_ERRORS = (TypeError, ValueError, IndexError, AttributeError, OverflowError)


class _ProgramInputs(NamedTuple):
    program: str
    sources: str
    tensors: Sequence[Any]
    integers: Sequence[Any]
    reals: Sequence[float]


@evaluate_while_tracing
def trace_program(
    revision: str, argument_types: Any, dtype: object, default_dtype_name: str
) -> tuple[str, str, tuple[int, ...], tuple[str, ...]]:
    """Return the program's text, and its dtype, result shape and table names.

    `revision` is the sampler's. Dynamo guards it, and so recompiles after a change of the sampler.
    Each of `argument_types` is the fields of an `ArgumentType`, with any form of dtype.
    """
    arguments = tuple(
        ArgumentType(own_dtype and resolve_dtype(own_dtype).name, *fields)
        for own_dtype, *fields in argument_types
    )
    requested_dtype = None if dtype is None else resolve_dtype(dtype)
    operation = samplers_by_revision[revision].trace_for_graph(
        CallTypes(arguments, requested_dtype, DTYPES_BY_NAME[default_dtype_name])
    )
    program = operation.program
    text = encode_program(program, operation.locations)
    return text, program.dtype_name, program.result_shape, program.table_names


@evaluate_while_tracing
def find_tracing_error(*arguments: Any) -> str | None:
    """Return the error of `trace_program(*arguments)`, which must not raise under Dynamo."""
    try:
        trace_program(*arguments)
    except _TRACING_ERRORS as error:
        return f"{type(error).__name__}: {error}"
    return None


@lru_cache(maxsize=256)
def _load_operation(text: str, are_arrays: tuple[bool, ...]) -> SamplerOperation:
    """Under vmap, an argument that was traced as a scalar may be an array."""
    program, locations = decode_program(text)
    arguments = tuple(
        x._replace(form=Form.ARRAY.value) if is_array and x.form == Form.SCALAR else x
        for x, is_array in zip(program.arguments, are_arrays, strict=True)
    )
    return get_sampler_operation(program._replace(arguments=arguments), locations)


def _unpack_inputs(inputs: Sequence[object]) -> tuple[DrawOptions, SamplerOperation, list[Any]]:
    """Return the options, the operation, and the value of each of its parameters."""
    text, sources, *lists = _ProgramInputs._make(inputs[OPTION_COUNT:])
    remaining = dict(zip((TENSOR, INTEGER, REAL), map(iter, lists), strict=True))
    values = [None if source == OPTION else next(remaining[source]) for source in sources]
    are_arrays = tuple(isinstance(x, torch.Tensor) and (x.ndim > 0 or not x.is_cpu) for x in values)
    return DrawOptions._make(inputs[:OPTION_COUNT]), _load_operation(text, are_arrays), values


@hide_from_dynamo
def _draw_samples(*inputs: object) -> torch.Tensor:
    options, operation, values = _unpack_inputs(inputs)
    return options.draw_samples(operation, dict(zip(operation.parameters, values, strict=True)))


def _allocate_samples(*inputs: object) -> torch.Tensor:
    options, operation, _ = _unpack_inputs(inputs)
    shape = (*get_shard_shape(options.size, options.shard), *operation.program.result_shape)
    return torch.empty(shape, dtype=options.dtype, device=options.device)


def _draw_batches(
    info: Any, batch_axes: tuple[int | None, ...], *inputs: object
) -> tuple[torch.Tensor, int]:
    """The vmap rule. Rows that share a state get the same random words."""
    options, operation, _ = _unpack_inputs(inputs)
    program_inputs = _ProgramInputs._make(inputs[OPTION_COUNT:])
    state_axis, tensor_axes = (
        batch_axes[0],
        _ProgramInputs._make(batch_axes[OPTION_COUNT:]).tensors,
    )
    arguments = zip(operation.program.arguments, program_inputs.sources, strict=True)
    forms = [argument.form for argument, source in arguments if source == TENSOR]
    tensors = list(zip(program_inputs.tensors, tensor_axes, strict=True))
    draw_samples = torch.ops.isorand.draw_samples.default
    if any(
        form == Form.TABLE and axis is not None
        for form, (_, axis) in zip(forms, tensors, strict=True)
    ):

        def draw_row(index: int) -> torch.Tensor:
            state, *row = (
                x if axis is None else x.select(axis, index)
                for x, axis in [(options.state, state_axis), *tensors]
            )
            return draw_samples(
                *options._replace(state=state), *program_inputs._replace(tensors=row)
            )

        return torch.stack([draw_row(index) for index in range(info.batch_size)]), 0
    sample_ndim = len(get_shard_shape(options.size, options.shard))
    batched_tensors = [
        x if axis is None else move_batch_axis(x.to(options.device), axis, sample_ndim)
        for x, axis in tensors
    ]
    return draw_samples(
        *options.add_batch_axis(info.batch_size, state_axis),
        *program_inputs._replace(tensors=batched_tensors),
    ), 0


define_operator("draw_samples", _SCHEMA, _draw_samples, _allocate_samples)
torch.library.register_vmap("isorand::draw_samples", _draw_batches, lib=LIBRARY)
