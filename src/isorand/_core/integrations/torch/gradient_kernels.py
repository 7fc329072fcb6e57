"""Dispatching the gradient operations on tensors, below autograd and every tracer."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch

from isorand._core.arrays.view import CPU
from isorand._core.dispatch.dispatcher import create_dispatcher
from isorand._core.integrations.torch.draw_geometry import (
    SHARD_FIELD_COUNT,
    decode_shard,
    encode_shard,
    get_shard_shape,
)
from isorand._core.integrations.torch.explicit_state import run_from_state
from isorand._core.integrations.torch.noise_state import NoiseState
from isorand._core.operations.gradients import (
    BARTLETT_GRADIENT_OPERATION,
    BARTLETT_OPERATION,
    FACTOR_OPERATIONS,
    PRODUCT_OPERATIONS,
)
from isorand._core.operations.matrix_products import sort_batch_axes
from isorand._core.operations.operation import Operation
from isorand._core.operations.registry import OPERATIONS
from isorand._core.operations.summation import SUM_TO_SHAPE
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.launch_plan import Shard
from isorand._core.runtime.settings import Settings

_WORDS_PER_AXIS = 1 + SHARD_FIELD_COUNT


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype is torch.float64 else torch.float32


def encode_size_and_shard(global_shape: Sequence[int], shard: Shard) -> list[int]:
    """Return the length of each axis, followed by its fields from `encode_shard`."""
    axes = zip(global_shape, shard.indices, strict=True)
    return [word for length, index in axes for word in (length, *encode_shard([index]))]


def _decode_size_and_shard(
    words: Sequence[int], shape: Sequence[int], core_ndim: int = 0
) -> dict[str, Any]:
    """Return `size` and `shard` for an output of `shape`, with `core_ndim` axes in each sample.

    `words` may be empty. The axes that it does not cover are whole.
    """
    size, shard = words[::_WORDS_PER_AXIS], list(words)
    del shard[::_WORDS_PER_AXIS]
    whole_axes = shape[len(get_shard_shape(size, shard)) : len(shape) - core_ndim]
    return {"size": (*size, *whole_axes), "shard": decode_shard(shard or None)}


_get_dispatcher: Callable[[Operation], Callable[..., Any]] = cache(create_dispatcher)


def _run_stateless(
    operation: Operation, out: torch.Tensor, check: bool, *values: object
) -> torch.Tensor:
    state = GeneratorState(Settings("torch", CPU, "float64", torch.get_num_threads()))
    return _get_dispatcher(operation)(state, None, None, out, None, None, check, *values)


def _make_dense(x: torch.Tensor) -> torch.Tensor:
    return x.detach().resolve_neg().contiguous()


def sum_to_shape(terms: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return a new tensor: `terms` summed over the axes along which `shape` broadcasts to it."""
    if not terms.numel():
        return terms.new_zeros(shape, dtype=dtype)
    out = terms.new_empty(shape, dtype=dtype)
    terms = _make_dense(terms)
    operands = (out, terms) if terms.ndim else (out.view(1), terms.view(1))
    _run_stateless(SUM_TO_SHAPE, operands[0], False, operands[1])
    return out


def multiply_derivative(
    key: tuple[str, str],
    state: NoiseState,
    arguments: Mapping[str, Any],
    samples: torch.Tensor | float | None,
    grad_output: torch.Tensor,
    shard_words: Sequence[int],
) -> Any:
    """Return `grad_output` times the samples' derivative, in their shape and compute dtype."""
    operation, dtype = PRODUCT_OPERATIONS[key], get_compute_dtype(grad_output.dtype)
    assert operation is not None
    if not grad_output.numel():
        return grad_output.new_empty(grad_output.shape, dtype=dtype)
    if operation.is_elementwise and grad_output.dtype is not dtype:
        samples = 0.0  # 16 bits are too coarse, so the kernel regenerates the samples
    core_ndim = operation.parameters["grad_output"].core_ndim
    return run_from_state(
        operation,
        state,
        {**arguments, "samples": samples, "grad_output": grad_output.resolve_neg()},
        grad_output.device,
        dtype=dtype,
        check=False,
        **_decode_size_and_shard(shard_words, grad_output.shape, core_ndim),
    )


def compute_factor_gradient(
    key: tuple[str, str],
    state: NoiseState,
    arguments: Mapping[str, Any],
    grad_output: torch.Tensor,
    shard_words: Sequence[int],
    tolerance: float,
    check: bool,
) -> torch.Tensor:
    """Return the gradient of `cov`, `factor`, `scale` or Wishart's `df`, in that tensor's shape."""
    name, parameter_name = key
    parameter, device = arguments[parameter_name], grad_output.device
    if not grad_output.numel():
        return grad_output.new_zeros(parameter.shape, dtype=parameter.dtype)
    is_wishart = name == "wishart"
    matrices = arguments["scale"] if is_wishart else parameter
    sample_ndim = grad_output.ndim - 1 - is_wishart
    options = _decode_size_and_shard(shard_words, (*grad_output.shape[:-1], matrices.shape[-1]))
    options |= {"dtype": get_compute_dtype(grad_output.dtype), "check": False}
    if is_wishart:
        indices = torch.arange(grad_output.shape[-1], device=device)
        arguments = {"df": arguments["df"], "row": indices[:, None], "column": indices}
        noise = run_from_state(BARTLETT_OPERATION, state, arguments, device, **options)
    else:
        noise = run_from_state(OPERATIONS["standard_normal"], state, {}, device, **options)
    # The operation needs the samples of each matrix to be adjacent.
    axes = sort_batch_axes(grad_output.shape[:sample_ndim], matrices.shape[:-2])
    axes += range(sample_ndim, grad_output.ndim)
    noise, grad_output = (_make_dense(x.permute(axes)) for x in (noise, grad_output))
    is_df = parameter_name == "df"
    out = (
        noise.new_empty(noise.shape, dtype=torch.float64)
        if is_df
        else matrices.new_empty(matrices.shape)
    )
    operands = matrices.detach(), noise, grad_output, tolerance
    _run_stateless(FACTOR_OPERATIONS[key], out, check, *operands)
    if not is_df:
        return out
    arguments = {**arguments, "grad_output": out.movedim(list(range(out.ndim)), axes)}
    terms = run_from_state(BARTLETT_GRADIENT_OPERATION, state, arguments, device, **options)
    return sum_to_shape(terms, parameter.shape, parameter.dtype)
