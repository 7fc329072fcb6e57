"""Dispatching the fused-noise operations on tensors, below autograd and every tracer."""

from functools import cache, partial
from typing import Any

import torch

from isorand._core.arrays.torch_adapter import ADAPTER
from isorand._core.arrays.view import CPU
from isorand._core.dispatch.dispatcher import dispatchers, register_dispatcher, run_operation
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.distributions.base import Distribution
from isorand._core.distributions.fused_noise import DROPOUT, GUMBEL_LOGITS
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.torch.noise_state import NoiseState
from isorand._core.integrations.torch.state_layout import (
    ENGINES_BY_STATE_LENGTH,
    STATE_LENGTHS,
    get_state_engine,
)
from isorand._core.operations.fused_noise import FusedNoiseOperation, count_vector_groups
from isorand._core.operations.operation import Operation
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings

_INPUT_INDEX = len(CommonArguments._fields)


@cache
def _get_settings_state(thread_count: int, engine: str) -> GeneratorState:
    """Return a state that supplies a stateless operation's settings. Its offset is unused."""
    return GeneratorState(Settings("torch", CPU, "float64", thread_count, engine))


_GPU_SETTINGS_STATES = {engine: _get_settings_state(1, engine) for engine in STATE_LENGTHS}


def _run_in_python(operation: Operation, signature: bytes | None, *arguments: Any) -> Any:
    """`run_operation`, which would reject `requires_grad` and `is_neg`, and unbox a 0-d tensor."""
    x = operand = arguments[_INPUT_INDEX]
    if x.requires_grad:
        x = operand = x.data
    if x.numel():  # otherwise it needs no storage
        view = ADAPTER.create_view(x.resolve_neg(), "the input", None)
        operand = x if view.shape and view.owner is x else view
    return run_operation(
        operation, signature, *arguments[:_INPUT_INDEX], operand, *arguments[_INPUT_INDEX + 1 :]
    )


@hide_from_dynamo
def apply_noise(
    noise: Distribution, x: torch.Tensor, scalar: float, state: NoiseState, out: torch.Tensor
) -> torch.Tensor:
    """Fill and return `out`, which comes from `empty_like(x)`. `scalar` must be valid."""
    name, host_state_name = _DISPATCHER_NAMES[noise.name]
    if type(state) is tuple:
        key, c3, position = state[0], state[1], state[2]
        state_array, engine, name = None, ENGINES_BY_STATE_LENGTH[len(state)], host_state_name
    else:
        key = c3 = position = None
        state_array, engine = state.contiguous(), get_state_engine(state)
    if x.is_cuda:
        generator_state = _GPU_SETTINGS_STATES[engine]
        try:
            group_count = count_vector_groups(noise, x.data_ptr(), x.numel())
        except RuntimeError:  # `x` has no storage, which the dispatcher reports
            group_count = None
    else:
        generator_state, group_count = _get_settings_state(torch.get_num_threads(), engine), None
    return getattr(dispatchers, name)(
        generator_state, None, None, out, None, None, True,
        x, scalar, key, c3, position, state_array, group_count,
    )  # fmt: skip


def _register_dispatchers(noise: Distribution) -> list[str]:
    """Return the names of the general dispatcher and of the one for a state on the host."""
    operations = [FusedNoiseOperation(noise), FusedNoiseOperation(noise, is_elementwise=True)]
    for operation in operations:
        register_dispatcher(operation, partial(_run_in_python, operation))
    return [operation.name for operation in operations]


_DISPATCHER_NAMES = {x.name: _register_dispatchers(x) for x in (DROPOUT, GUMBEL_LOGITS)}
