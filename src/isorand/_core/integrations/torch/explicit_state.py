"""Dispatching any operation on tensors from an explicit state, below every tracer.

A state is the key, c3 and position, each in the range of int64: three integers, or the last axis
of an int64 tensor. The tensor's other axes are the leading axes of the draw. The rows of a CPU
tensor may have any positions; those of a CUDA tensor must all have the same one.
`state_layout.py` defines the further words that name an engine.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from isorand._core.arrays.placement import get_library_device
from isorand._core.arrays.torch_adapter import ADAPTER
from isorand._core.arrays.view import CPU
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.dispatcher import create_dispatcher, run_operation
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.engines.counter_layout import PhiloxStream
from isorand._core.integrations.torch.state_layout import get_state_engine
from isorand._core.operations.explicit_state import ExplicitStateOperation
from isorand._core.operations.operation import Operation, Parameter, Role
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings
from isorand.typing import Index, Size

_WORD_MASK = 2**64 - 1
_CONSTANT_TYPES = frozenset({type(None), bool, int, float})


_get_explicit_operation = cache(ExplicitStateOperation)


def _run_in_python(
    operation: Operation, signature: bytes | None, generator_state: GeneratorState, *arguments: Any
) -> Any:
    """The last of `arguments` is None, or the words that replace those of `generator_state`."""
    if (state := arguments[-1]) is not None:
        key, c3, position = (word & _WORD_MASK for word in state[:3])
        generator_state = GeneratorState(generator_state.settings, PhiloxStream(key, c3), position)
    return run_operation(operation, signature, generator_state, *arguments[:-1])


@cache
def _get_dispatcher(operation: Operation) -> Callable[..., Any]:
    operation = _get_explicit_operation(operation)
    handler = partial(_run_in_python, operation)
    return create_dispatcher(operation, handler, [Parameter(Role.STATE)])


@cache
def _get_settings_state(device: torch.device, thread_count: int, engine: str) -> GeneratorState:
    """Return a state that supplies a stateless operation's settings. Its offset is unused."""
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be a CPU or a CUDA device; got {device}")
    ordinal = CPU if device.type == "cpu" else device.index
    return GeneratorState(Settings("torch", ordinal, "float64", thread_count, engine))


def _convert_argument(value: object) -> Any:
    """Return what native code can read: a number for a 0-d CPU tensor, and no autograd flag."""
    if not isinstance(value, torch.Tensor):
        return value
    if not value.ndim and value.is_cpu:
        return value.item()
    return value.detach() if value.requires_grad else value


@hide_from_dynamo
def run_from_state(
    operation: Operation,
    state: Any,
    arguments: Mapping[str, Any],
    device: torch.device,
    *,
    size: Size = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    shard: Index = None,
    check: bool = True,
    thread_count: int | None = None,
) -> torch.Tensor:
    """Return the draw that a generator in `state` would make on `device`, which has an index.

    `arguments` holds the operation's parameters by name; an omitted one is None. Without `dtype`
    and `out`, floats are float64. `thread_count` defaults to PyTorch's.
    """
    generator_state = _get_settings_state(
        device, thread_count or torch.get_num_threads(), get_state_engine(state)
    )
    values = [*map(arguments.get, operation.parameters)]
    if not _CONSTANT_TYPES.issuperset(map(type, values)):
        values = [*map(_convert_argument, values)]
    host_state = state_address = None
    if type(state) is tuple:
        host_state = state
    elif state.is_cuda and device.type == "cuda":
        state = state.to(device).contiguous()
        state_address = state.data_ptr()
        if state.ndim > 1:
            keys = ADAPTER.create_view(state, "state", None)
            generator_state = GeneratorState(generator_state.settings, keys)
        else:
            host_state = 0, 0, 0
    elif state.ndim == 1:
        host_state = tuple(state.tolist())
    else:
        state, settings = state.cpu().contiguous(), generator_state.settings
        positions = state.numpy()[..., 2]
        position = int(positions.flat[0]) if positions.size else 0
        if (positions != position).any():
            common = CommonArguments(None, size, dtype, out, shard, None, check)
            return _run_rows(operation, state, values, settings, common)
        keys = ADAPTER.create_view(state, "state", None)
        generator_state = GeneratorState(settings, keys, position & _WORD_MASK)
    return _get_dispatcher(operation)(
        generator_state, size, dtype, out, shard, None, check, *values, state_address, host_state
    )


def _has_consecutive_rows(state: torch.Tensor, row_increment: int) -> bool:
    """Return whether the rows have one key, and each starts where the previous one ends."""
    rows = state.numpy()[..., :3].reshape(-1, 3)
    return bool((np.diff(rows, axis=0) == (0, 0, row_increment)).all())


def _run_rows(
    operation: Operation,
    state: torch.Tensor,
    values: list[Any],
    settings: Settings,
    common: CommonArguments,
) -> torch.Tensor:
    """Draw rows that have different positions, as `torch.vmap(randomness="different")` gives."""
    generator_state = GeneratorState(settings, ADAPTER.create_view(state, "state", None))
    common = common._replace(state=generator_state)
    call = NormalizedCall(_get_explicit_operation(operation), common, (*values, None))
    (global_shape, shard, dtype, _, _), out = call.output, common.out
    arguments = dict(zip(operation.parameters, values, strict=True))
    device = get_library_device("torch", settings.device)
    options = {"dtype": dtype.name, "check": common.check, "thread_count": settings.threads}
    # A choice without replacement is one sample, so its rows cannot be merged.
    is_choice = arguments.get("replace") is False
    size = call.output.shape if is_choice else global_shape
    if not is_choice and _has_consecutive_rows(state, call.offset_increment):
        first_state = state.view(-1, state.shape[-1])[0]
        return run_from_state(
            operation,
            first_state,
            arguments,
            device,
            size=size,
            out=out,
            shard=common.shard,
            **options,
        )
    rows = []
    for index, row_state in enumerate(state):
        row_arguments = {
            name: value[index % len(value)]
            if getattr(value, "ndim", 0) == len(shard.shape) + operation.parameters[name].core_ndim
            and not is_choice
            else value
            for name, value in arguments.items()
        }
        row_shard = None if common.shard is None else common.shard[1:]
        rows.append(
            run_from_state(
                operation,
                row_state,
                row_arguments,
                device,
                size=size[1:],
                shard=row_shard,
                **options,
            )
        )
    return torch.stack(rows, out=out)
