"""An eager draw whose parameters require grad, as an autograd function."""

from collections.abc import Sequence
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from isorand._core.arrays.conversion import HostSequence, convert_parameter, requires_gradient
from isorand._core.arrays.placement import get_library_device
from isorand._core.arrays.torch_transformations import is_transformation_active
from isorand._core.arrays.transfers import transfer_view
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.dispatch.call import NormalizedCall
from isorand._core.dispatch.native.call_frame import CommonArguments
from isorand._core.dtypes import convert_to_signed
from isorand._core.integrations.torch.explicit_state import run_from_state
from isorand._core.integrations.torch.gradients import (
    compute_parameter_gradients,
    load_values,
    save_values,
)
from isorand._core.integrations.torch.noise_state import NoiseState
from isorand._core.integrations.torch.state_layout import STATE_PADDINGS, pad_state
from isorand._core.kernels.argument_block import PhiloxState
from isorand._core.operations.gradients import SAMPLE_READING_METHODS
from isorand._core.operations.operation import Operation
from isorand._core.operations.shapes import broadcast_shapes
from isorand._core.validation import validate_shape

_PLAIN_CLASSES = (int, float, torch.Tensor, torch.nn.Parameter)
_MAX_NATIVE_COUNT = 2**62  # `NormalizedCall` reports the sizes that no array can have


def _copy_device_state(address: int, device: int) -> torch.Tensor:
    """Enqueue a copy of the `PhiloxState` at `address`, which the next draw may overwrite."""
    interface = {"shape": (3,), "typestr": "<i8", "data": (address, False), "version": 2}
    source = SimpleNamespace(__cuda_array_interface__=interface)
    return torch.as_tensor(source, device=torch.device("cuda", device)).clone()


def _convert_transferred_view(view: ArrayView) -> torch.Tensor:
    """Return the copy that `transfer_view` made. A CUDA graph cannot capture `Tensor.to`'s copy."""
    return view.owner.view(getattr(torch, view.dtype.name)).view(view.shape)


def _convert_state(call: NormalizedCall, start: PhiloxState | int) -> NoiseState:
    """Return the draw's state in the form that `run_from_state` takes."""
    engine = call.spec.engine
    state: NoiseState
    if isinstance(start, int):
        state = pad_state(_copy_device_state(start, call.spec.device), engine)
    else:
        state = *map(convert_to_signed, start), *STATE_PADDINGS[engine]
    if call.batched_keys is None:
        return state
    if isinstance(start, int) and call.batched_keys.device == CPU and call.batched_keys.size:
        view = transfer_view(call.batched_keys, call.context.placement, call.context.cuda_stream)
        keys = _convert_transferred_view(view)[..., :2]
    else:
        keys = torch.asarray(call.batched_keys.owner)[..., :2]
    if type(state) is tuple:
        positions = keys.new_full((*keys.shape[:-1], 1), state[2])
    else:
        keys, positions = keys.to(state.device), state[2].expand(*keys.shape[:-1], 1)
    return pad_state(torch.cat([keys, positions], -1), engine)


def _convert_argument(call: NormalizedCall, name: str, device: torch.device) -> Any:
    """Return a tensor, number or option. Other arrays are copied: they have no version counter."""
    value, converted = call.raw_arguments[name], call.arguments[name]
    if isinstance(value, torch.Tensor) and call.operation.parameters[name].is_numeric:
        return value
    if not isinstance(converted, ArrayView):
        return converted
    value = convert_parameter(value, name)
    if isinstance(value, HostSequence) and converted.device != CPU:
        tensor = _convert_transferred_view(converted)
        return tensor if tensor.is_floating_point() else tensor.double()
    if isinstance(value, HostSequence | np.ndarray):
        array = value.array if isinstance(value, HostSequence) else value
        dtype = array.dtype if array.dtype.kind == "f" else np.float64
        return torch.from_numpy(np.array(array, dtype, order="C")).to(device)
    return torch.from_dlpack(value).clone()


def _draw_in_python(
    operation: Operation, common: CommonArguments, values: Sequence[object]
) -> tuple[Any, ...]:
    """Return the samples, the state and the converted arguments of any draw."""
    call, states = NormalizedCall(operation, common, values), []
    samples, _ = call.execute_plan(on_reserve=lambda x: states.append(_convert_state(call, x)))
    arguments = (_convert_argument(call, x, samples.device) for x in operation.parameters)
    return samples, *states, *arguments


def _count_positions(
    operation: Operation, common: CommonArguments, values: Sequence[object]
) -> int:
    """Return the offset increment of a call that `_draw_natively` can make, and otherwise 0."""
    state, size = common.state, common.size
    is_simple = (
        (operation.is_elementwise or operation.name == "dirichlet")
        and all(type(x) in _PLAIN_CLASSES for x in values)
        and (size is None or type(size) in (int, tuple, torch.Size))
        and common.shard is state.batched_keys is state.device_state is None
        and not is_transformation_active()
        and forward_ad._current_level < 0
        and (state.settings.device == CPU or not torch.cuda.is_current_stream_capturing())
    )
    if not is_simple:
        return 0
    shapes = tuple(x.shape for x in values if isinstance(x, torch.Tensor))
    if size is None:
        shape = broadcast_shapes(shapes)
        return 0 if shape is None else prod(shape)
    count = prod(validate_shape(size)) * prod(() if operation.is_elementwise else shapes[0][-1:])
    return count if count < _MAX_NATIVE_COUNT else 0


def _draw_natively(
    operation: Operation, common: CommonArguments, values: Sequence[object], count: int
) -> tuple[Any, ...]:
    """As `_draw_in_python`, but the offsets are reserved first, so that the launch is native."""
    settings = common.state.settings
    with common.state.reserve_offsets(count) as start:
        state = *map(convert_to_signed, start), *STATE_PADDINGS[settings.engine]
        samples = run_from_state(
            operation,
            state,
            dict(zip(operation.parameters, values, strict=True)),
            get_library_device("torch", settings.device),
            size=common.size,
            dtype=settings.dtype if common.dtype is None else common.dtype,
            check=common.check,
            thread_count=settings.thread_count,
        )
    return samples, state, *values


class _Draw(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, operation: Operation, common: CommonArguments, *values: object
    ) -> torch.Tensor:
        if count := _count_positions(operation, common, values):
            samples, *operands = _draw_natively(operation, common, values, count)
        else:
            samples, *operands = _draw_in_python(operation, common, values)
        ctx.operation = operation
        ctx.options = {"size": common.size, "shard": common.shard, "check": bool(common.check)}
        save_values(ctx, [samples if operation.name in SAMPLE_READING_METHODS else None, *operands])
        return samples

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        samples, state, *values = load_values(ctx)
        arguments = dict(zip(ctx.operation.parameters, values, strict=True))
        names = [x for x, flag in zip(arguments, ctx.needs_input_grad[2:], strict=True) if flag]
        gradients = compute_parameter_gradients(
            ctx.operation.name, state, arguments, samples, grad_output, names, **ctx.options
        )
        return None, None, *map(gradients.get, arguments)


def draw_with_gradients(
    operation: Operation, common: CommonArguments, values: Sequence[object]
) -> torch.Tensor:
    """Return the samples of an ordinary draw, with a `grad_fn`."""
    remedy = None
    if common.out is not None:
        remedy = "out= does not support autograd; omit out"
    elif common.state.settings.xp != "torch":
        remedy = "the samples are not tensors; create the generator with xp=torch"
    elif common.cuda_stream is not None:
        remedy = "autograd follows PyTorch's current stream; omit cuda_stream"
    if remedy:
        name = next(
            k for k, x in zip(operation.parameters, values, strict=True) if requires_gradient(x)
        )
        raise ValueError(f"{name} requires grad, but {remedy}, or pass {name}.detach()")
    return _Draw.apply(operation, common, *values)
