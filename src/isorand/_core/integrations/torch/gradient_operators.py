"""The gradient kernels as custom operators, so that tracers and `torch.vmap` can see them.

A draw's numeric arguments are passed as two lists in parameter order: `tensors`, with None for a
number, and `numbers`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from isorand._core.integrations.torch import gradient_kernels
from isorand._core.operations.registry import OPERATIONS

_DRAW_SCHEMA = (
    "str method, str parameter, Tensor state, Tensor?[] tensors, float[] numbers, "
    "Tensor grad_output, int[] shard"
)
# A replay would not read a CPU `state` again. A captured launch also retains its workspace, which
# Inductor reports as a leak in its CUDA graphs' memory pool.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def _get_numeric_names(method: str) -> list[str]:
    return [name for name, x in OPERATIONS[method].parameters.items() if x.is_numeric]


def split_arguments(
    method: str, arguments: Mapping[str, Any]
) -> tuple[list[torch.Tensor | None], list[float]]:
    """Return the operators' `tensors` and `numbers`."""
    values = [arguments[name] for name in _get_numeric_names(method)]
    return (
        [x if isinstance(x, torch.Tensor) else None for x in values],
        [0.0 if x is None or isinstance(x, torch.Tensor) else float(x) for x in values],
    )


def _join_arguments(
    method: str, tensors: Sequence[torch.Tensor | None], numbers: Sequence[float]
) -> dict[str, Any]:
    values = zip(_get_numeric_names(method), tensors, numbers, strict=True)
    return {name: number if tensor is None else tensor for name, tensor, number in values}


def _run_product(
    method: str,
    parameter: str,
    state: torch.Tensor,
    tensors: Sequence[torch.Tensor | None],
    numbers: Sequence[float],
    grad_output: torch.Tensor,
    shard: Sequence[int],
    samples: torch.Tensor | None,
) -> torch.Tensor:
    arguments = _join_arguments(method, tensors, numbers)
    return gradient_kernels.multiply_derivative(
        (method, parameter), state, arguments, samples, grad_output, shard
    )


def _allocate_product(*arguments: Any) -> torch.Tensor:
    *_, grad_output, _, _ = arguments
    dtype = gradient_kernels.get_compute_dtype(grad_output.dtype)
    return grad_output.new_empty(grad_output.shape, dtype=dtype)


def _move_batch_axis(x: torch.Tensor, axis: int | None, batch_size: int) -> Any:
    return x.expand(batch_size, *x.shape) if axis is None else x.movedim(axis, 0)


def _batch_product(info: Any, in_dims: Any, *arguments: Any) -> tuple[torch.Tensor, int]:
    method, parameter, state, tensors, numbers, grad_output, shard, samples = arguments
    _, _, state_axis, tensor_axes, _, gradient_axis, _, samples_axis = in_dims
    size = info.batch_size
    grad_output = _move_batch_axis(grad_output, gradient_axis, size)

    def align_parameter(x: Any, axis: int | None) -> Any:
        if axis is None:
            return x
        x = x.movedim(axis, 0).to(grad_output.device)
        return x[(slice(None), *[None] * (grad_output.ndim - x.ndim))]

    product = torch.ops.isorand.multiply_derivative(
        method,
        parameter,
        _move_batch_axis(state, state_axis, size),
        list(map(align_parameter, tensors, tensor_axes)),
        numbers,
        grad_output,
        shard and [size, 0, size, 1, *shard],
        None if samples is None else _move_batch_axis(samples, samples_axis, size),
    )
    return product, 0


def _run_factor_gradient(
    method: str,
    parameter: str,
    state: torch.Tensor,
    tensors: Sequence[torch.Tensor | None],
    numbers: Sequence[float],
    *operands: Any,
) -> torch.Tensor:
    arguments = _join_arguments(method, tensors, numbers)
    return gradient_kernels.compute_factor_gradient(
        (method, parameter), state, arguments, *operands
    )


def _allocate_factor_gradient(
    method: str,
    parameter: str,
    state: torch.Tensor,
    tensors: Any,
    numbers: Sequence[float],
    grad_output: Any,
    *_: object,
) -> torch.Tensor:
    tensor = tensors[_get_numeric_names(method).index(parameter)]
    return grad_output.new_empty(tensor.shape, dtype=tensor.dtype)


def _batch_factor_gradient(info: Any, in_dims: Any, *arguments: object) -> tuple[torch.Tensor, int]:
    """Each element of the batch is a call, because each has its own gradient of every matrix."""

    def select_element(x: Any, axis: Any, index: int) -> Any:
        if isinstance(x, list) and isinstance(axis, list):
            return [select_element(*pair, index) for pair in zip(x, axis, strict=True)]
        return x if axis is None else x.select(axis, index)

    gradients = [
        torch.ops.isorand.compute_factor_gradient(
            *(select_element(*pair, index) for pair in zip(arguments, in_dims, strict=True))
        )
        for index in range(info.batch_size)
    ]
    return torch.stack(gradients), 0


def _allocate_sum(terms: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return terms.new_empty(shape, dtype=dtype)


def _batch_sum(
    info: Any, in_dims: Any, terms: torch.Tensor, shape: Sequence[int], dtype: torch.dtype
) -> tuple[torch.Tensor, int]:
    padded_shape = [info.batch_size, *[1] * (terms.ndim - 1 - len(shape)), *shape]
    total = torch.ops.isorand.sum_to_shape(terms.movedim(in_dims[0], 0), padded_shape, dtype)
    return total.view(info.batch_size, *shape), 0


def _define_operator(name: str, schema: str, *functions: Any) -> None:
    implementation, fake_implementation, batching_rule = functions
    torch.library.define(f"isorand::{name}", f"({schema}) -> Tensor", tags=_TAGS)
    torch.library.impl(f"isorand::{name}", "default", implementation)
    torch.library.register_fake(f"isorand::{name}", fake_implementation)
    torch.library.register_vmap(f"isorand::{name}", batching_rule)


_define_operator(
    "multiply_derivative",
    f"{_DRAW_SCHEMA}, Tensor? samples",
    _run_product,
    _allocate_product,
    _batch_product,
)
_define_operator(
    "compute_factor_gradient",
    f"{_DRAW_SCHEMA}, float tolerance, bool check",
    _run_factor_gradient,
    _allocate_factor_gradient,
    _batch_factor_gradient,
)
_define_operator(
    "sum_to_shape",
    "Tensor terms, SymInt[] shape, ScalarType dtype",
    gradient_kernels.sum_to_shape,
    _allocate_sum,
    _batch_sum,
)
