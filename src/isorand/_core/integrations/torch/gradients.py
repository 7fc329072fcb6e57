"""The backward pass of a draw, for eager code and for tracers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from isorand._core.arrays.torch_storage import has_gradient_memory
from isorand._core.derivatives.registry import LINEAR_METHODS
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.torch import gradient_kernels
from isorand._core.integrations.torch.gradient_operators import split_arguments
from isorand._core.integrations.torch.noise_state import NoiseState
from isorand._core.operations.gaussian import get_tolerance
from isorand._core.operations.gradients import FACTOR_OPERATIONS, PRODUCT_OPERATIONS
from isorand._core.operations.shapes import parse_shard
from isorand._core.validation import validate_shape
from isorand.typing import Index, Size


def _needs_operators(grad_output: torch.Tensor) -> bool:
    """Return whether a tracer, transform, mode or subclass would miss a write through a pointer."""
    return bool(
        type(grad_output) is not torch.Tensor
        or grad_output.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or not has_gradient_memory(grad_output)
    )


class _BackwardCall(NamedTuple):
    """What selects one parameter's gradient, apart from tensors."""

    method: str
    parameter: str
    argument_names: tuple[str, ...]
    shard_words: Sequence[int]
    check: bool


def _compute_gradient(
    call: _BackwardCall,
    grad_output: torch.Tensor,
    state: NoiseState,
    samples: torch.Tensor | None,
    *values: Any,
) -> torch.Tensor:
    method, name, argument_names, shard_words, check = call
    key, arguments = (method, name), dict(zip(argument_names, values, strict=True))
    parameter, uses_operators = arguments[name], _needs_operators(grad_output)
    if uses_operators:
        state = torch.tensor(state, device="cpu") if type(state) is tuple else state
        operands = *key, state, *split_arguments(method, arguments), grad_output, shard_words
    if key in FACTOR_OPERATIONS:
        options = get_tolerance(arguments), check
        if uses_operators:
            return torch.ops.isorand.compute_factor_gradient(*operands, *options)
        return gradient_kernels.compute_factor_gradient(
            key, state, arguments, grad_output, shard_words, *options
        )
    if PRODUCT_OPERATIONS[key] is None:
        terms = grad_output
    elif uses_operators:
        terms = torch.ops.isorand.multiply_derivative(*operands, samples)
    else:
        terms = gradient_kernels.multiply_derivative(
            key, state, arguments, samples, grad_output, shard_words
        )
    if terms.shape == parameter.shape and terms.dtype == parameter.dtype:
        return terms
    summation = torch.ops.isorand if uses_operators else gradient_kernels
    return summation.sum_to_shape(terms, parameter.shape, parameter.dtype)


class _DifferentiableGradient(torch.autograd.Function):  # type: ignore[misc]
    """A gradient in a graph that may be differentiated again. That is correct, or it raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> torch.Tensor:
        gradient = _compute_gradient(*inputs)
        return gradient.clone() if gradient is inputs[1] else gradient

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.call, grad_output, *operands = inputs
        ctx.shape, ctx.dtype = grad_output.shape, grad_output.dtype
        save_values(ctx, operands)

    @staticmethod
    def backward(ctx: Any, vector: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call: _BackwardCall = ctx.call
        if call.method not in LINEAR_METHODS:
            raise NotImplementedError(
                f"the second derivative of {call.method} with respect to {call.parameter} is not "
                f"implemented; only {', '.join(sorted(LINEAR_METHODS))} have one"
            )
        state, samples, *values = load_values(ctx)
        # The transpose of the sum is a broadcast, and the elementwise product is its own.
        vector = vector.to(gradient_kernels.get_compute_dtype(ctx.dtype)).expand(ctx.shape)
        values[call.argument_names.index(call.parameter)] = _expand_parameter(call, values, vector)
        gradient = _record_gradient(call, vector, state, samples, *values)
        return None, gradient.to(ctx.dtype), *[None] * (2 + len(values))


def _expand_parameter(call: _BackwardCall, values: Sequence[Any], like: Any) -> torch.Tensor:
    """Broadcast the differentiated parameter to the shape of `like`, so that no axis is summed."""
    parameter = values[call.argument_names.index(call.parameter)]
    return parameter.to(like.device, torch.promote_types(parameter.dtype, like.dtype)).expand(
        like.shape
    )


def save_values(ctx: Any, values: Sequence[object]) -> None:
    """Save a mix of tensors and constants for `load_values`."""
    ctx.constants = [None if isinstance(x, torch.Tensor) else x for x in values]
    ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in values))


def load_values(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    return [constant if tensor is None else tensor for tensor, constant in pairs]


def _record_gradient(
    call: _BackwardCall,
    grad_output: torch.Tensor,
    state: NoiseState,
    samples: torch.Tensor | None,
    *values: object,
) -> torch.Tensor:
    """Compute the gradient, as a node of the autograd graph if one is being recorded."""
    if call.method in LINEAR_METHODS:  # the gradient does not depend on the parameters
        values = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in values)
    is_recording = torch.is_grad_enabled() or forward_ad._current_level >= 0
    compute_gradient = _DifferentiableGradient.apply if is_recording else _compute_gradient
    return compute_gradient(call, grad_output, state, samples, *values)


@hide_from_dynamo
def compute_parameter_gradients(
    name: str,
    state: NoiseState,
    arguments: Mapping[str, Any],
    samples: torch.Tensor | None,
    grad_output: torch.Tensor,
    needs_gradient: Collection[str],
    *,
    size: Size = None,
    shard: Index = None,
    check: bool = True,
) -> dict[str, torch.Tensor]:
    """Return the gradient of each tensor in `arguments` that `needs_gradient` names.

    `state` is the draw's, as `run_from_state` takes it. `samples` may be None unless `name` is in
    SAMPLE_READING_METHODS. `size` is used only with `shard`. With `check`, a singular matrix
    raises; otherwise its gradient is NaN.
    """
    shard_words: list[int] = []
    if shard is not None:
        global_shape = validate_shape(size)
        shard_words = gradient_kernels.encode_size_and_shard(
            global_shape, parse_shard(global_shape, shard)
        )
    samples = None if samples is None else samples.detach()
    gradients = {}
    for parameter in needs_gradient:
        call = _BackwardCall(name, parameter, tuple(arguments), shard_words, check)
        gradient = _record_gradient(call, grad_output, state, samples, *arguments.values())
        gradients[parameter] = gradient.to(arguments[parameter].device)
    return gradients
