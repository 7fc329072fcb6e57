"""Kernels for the ATen operators with a dropout mask: dropout, attention and recurrent layers.

Each mask equals `bernoulli_(1 - p)`, which PyTorch's alpha dropout calls.
"""

import math
from typing import Any

import torch

from isorand._core.distributions.fused_noise import DROPOUT
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.integrations.torch.aten_generators import (
    draw_operator_state,
    isolate_cuda_generator,
)
from isorand._core.integrations.torch.aten_kernels import (
    COMPOSITE_KEY,
    Kernel,
    original_kernels,
    replace_kernel,
)
from isorand._core.integrations.torch.aten_samplers import BERNOULLI, SIGNIFICAND_BITS
from isorand._core.integrations.torch.explicit_state import run_from_state
from isorand._core.integrations.torch.fused_noise import apply_noise
from isorand._core.integrations.torch.operators import apply_eager_dropout, is_traced

# The kernels that `fused_dropout=True` adds, or substitutes for those of the same operator.
FUSED_KERNELS: dict[tuple[str, str], Kernel | None] = {}
_ATTENTION = "scaled_dot_product_attention"


def _is_supported(x: torch.Tensor) -> bool:
    return x.dtype in SIGNIFICAND_BITS and (x.is_cuda or x.is_cpu) and not x.is_nested


@replace_kernel("dropout", keys=(COMPOSITE_KEY,))
def apply_dropout(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
    """Unlike `native_dropout`, this stores no mask."""
    if p == 0 or (not train and 0 < p <= 1):
        return x
    if not (0 < p < 1 and _is_supported(x) and x.layout is torch.strided):
        return original_kernels["dropout", COMPOSITE_KEY](x, p, train)
    if is_traced(x):
        return torch.native_dropout(x, p, True)[0]
    if not x.numel():
        return x
    # 1 - (1 - p) is the threshold of `bernoulli_(1 - p)`, and may differ from p in its last bit.
    return apply_eager_dropout(x, 1 - (1 - p), draw_operator_state(x, None))


def _create_scaling_kernel(name: str) -> Kernel:
    """PyTorch's kernel divides the mask by 1 - p, and rounds that differently on each device."""
    is_per_channel, is_in_place = name.startswith("feature"), name.endswith("_")

    def multiply_by_mask(x: torch.Tensor, p: float, train: bool) -> torch.Tensor:
        is_valid = _is_supported(x) and x.layout is torch.strided and x.ndim >= 2 * is_per_channel
        if not (train and 0 < p < 1 and is_valid and x.numel()):
            return original_kernels[name, COMPOSITE_KEY](x, p, train)
        if is_per_channel:
            ones = x.new_ones((*x.shape[:2], *[1] * (x.ndim - 2)))
        else:
            ones = torch.ones_like(x)
        mask = apply_dropout(ones, p, True)
        return x.mul_(mask) if is_in_place else x * mask

    return multiply_by_mask


for _name in ("dropout_", "feature_dropout", "feature_dropout_"):
    replace_kernel(_name, keys=(COMPOSITE_KEY,))(_create_scaling_kernel(_name))


def _drop_with_mask(
    x: torch.Tensor,
    keep_probability: float,
    generator: torch.Generator | None,
    mask_dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    if not 0 <= keep_probability <= 1:
        raise RuntimeError(f"dropout probability must lie in [0, 1]; got {1 - keep_probability}")
    mask = torch.empty_like(x, dtype=mask_dtype)
    if keep_probability in (0, 1) or not x.numel():  # `dropout` takes no state for these either
        return x * mask.fill_(keep_probability), mask
    state = draw_operator_state(x, generator)
    run_from_state(BERNOULLI, state, {"p": keep_probability}, x.device, out=mask)
    if x.dtype not in SIGNIFICAND_BITS:
        return (x * mask).mul_(1 / keep_probability), mask
    return apply_noise(DROPOUT, x, 1 - keep_probability, state, torch.empty_like(x)), mask


@replace_kernel("native_dropout")
def apply_native_dropout(
    x: torch.Tensor, p: float, train: bool | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    return _drop_with_mask(x, 1 - p, None, torch.bool)


@replace_kernel("_fused_dropout", keys=("CUDA",))
def apply_fused_dropout(
    x: torch.Tensor, keep_probability: float, generator: torch.Generator | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    return _drop_with_mask(x, keep_probability, generator, torch.uint8)


def _is_attention_supported(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> bool:
    """Return False for the inputs that PyTorch must reject, or pass to another backend."""
    return all(
        _is_supported(x) and x.ndim >= 2 and (x.dtype, x.device) == (query.dtype, query.device)
        for x in (query, key, value)
    ) and (mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype))


@replace_kernel(_ATTENTION, keys=(COMPOSITE_KEY,))
def compute_attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """With dropout, use the unfused implementation, which calls `dropout` on the weights."""
    if p <= 0 or not _is_attention_supported(query, key, value, mask):
        original_kernel = original_kernels[_ATTENTION, COMPOSITE_KEY]
        return original_kernel(query, key, value, mask, p, is_causal, **options)
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    return torch._scaled_dot_product_attention_math(
        query, key, value, mask, p, is_causal, **options
    )[0]


def create_fused_attention_kernel(name: str, probability_index: int) -> Kernel:
    """Return a kernel that runs PyTorch's, and takes one state as the unfused attention does."""

    @hide_from_dynamo
    def compute_fused_attention(*arguments: Any, **options: object) -> Any:
        original_kernel = original_kernels[name, "CUDA"]
        if len(arguments) <= probability_index or not 0 < arguments[probability_index] < 1:
            return original_kernel(*arguments, **options)
        with isolate_cuda_generator(arguments[0].get_device(), 1):
            return original_kernel(*arguments, **options)

    return compute_fused_attention


def _run_layers_separately(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Run a recurrent operator on one layer at a time, with `dropout` between the layers."""
    if is_packed := name.endswith(".data"):
        x, batch_sizes, hidden, weights, has_biases, layer_count, p, _, is_bidirectional = arguments
        is_batch_first, prefix, suffix = False, (batch_sizes,), (is_bidirectional,)
    else:
        x, hidden, weights, has_biases, layer_count, p, _, is_bidirectional = arguments[:-1]
        is_batch_first, prefix, suffix = arguments[-1], (), (is_bidirectional, False)  # type: ignore[assignment]
    run_layer = getattr(torch, name.removesuffix(".data" if is_packed else ".input"))
    direction_count, weight_count = 1 + is_bidirectional, len(weights) // layer_count
    # The masks are indexed by time first, as in PyTorch's decomposition for tracers.
    x, final_states = x.transpose(0, 1) if is_batch_first else x, []
    for layer in range(layer_count):
        rows = slice(layer * direction_count, (layer + 1) * direction_count)
        x, *states = run_layer(
            torch.dropout(x, p, True) if layer else x,
            *prefix,
            hidden[rows] if isinstance(hidden, torch.Tensor) else [h[rows] for h in hidden],
            weights[layer * weight_count : (layer + 1) * weight_count],
            has_biases, 1, 0.0, True, *suffix,
        )  # fmt: skip
        final_states.append(states)
    output = x.transpose(0, 1) if is_batch_first else x
    return output, *map(torch.cat, zip(*final_states, strict=True))


def _create_recurrent_kernel(name: str, is_fused: bool) -> Kernel:
    layer_count_index = 5 if name.endswith(".data") else 4

    @hide_from_dynamo
    def run_recurrent_layers(*arguments: Any) -> Any:
        x, original_kernel = arguments[0], original_kernels[name, COMPOSITE_KEY]
        layer_count, p, train = arguments[layer_count_index : layer_count_index + 3]
        if not (train and 0 < p < 1 and layer_count > 1 and _is_supported(x)):
            return original_kernel(*arguments)
        if not (is_fused and x.is_cuda) or is_traced(x):
            return _run_layers_separately(name, arguments)
        with isolate_cuda_generator(x.get_device(), layer_count - 1):
            return original_kernel(*arguments)

    return run_recurrent_layers


for _name in (
    f"{x}.{y}" for x in ("lstm", "gru", "rnn_tanh", "rnn_relu") for y in ("input", "data")
):
    replace_kernel(_name, keys=(COMPOSITE_KEY,))(_create_recurrent_kernel(_name, False))
    FUSED_KERNELS[_name, COMPOSITE_KEY] = _create_recurrent_kernel(_name, True)

FUSED_KERNELS[_ATTENTION, COMPOSITE_KEY] = None  # PyTorch selects the backend
for _backend, _index in (("flash", 3), ("efficient", 5), ("cudnn", 5)):
    _name = f"_scaled_dot_product_{_backend}_attention"
    FUSED_KERNELS[_name, "CUDA"] = create_fused_attention_kernel(_name, _index)
