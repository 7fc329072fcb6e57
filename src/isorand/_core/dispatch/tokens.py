"""The host side of `draw_tokens` and `compute_token_probabilities`."""

from typing import Any

from isorand._core.arrays.device_array import DeviceArray
from isorand._core.arrays.placement import ArrayPlacement, get_array_placement, get_stream_handle
from isorand._core.arrays.view import CPU
from isorand._core.backends.cuda import driver
from isorand._core.dispatch.dispatcher import dispatchers, run_operation
from isorand._core.dispatch.interception import find_traced_module
from isorand._core.dtypes import FLOAT32, FLOAT64
from isorand._core.operations.registry import TOKEN_PROBABILITIES
from isorand._core.runtime.generator_state import GeneratorState
from isorand._core.runtime.settings import Settings
from isorand.typing import Array, CudaStreamLike, DTypeLike

_SETTINGS = Settings("numpy", CPU, "float64", None)


def unpack_tokens(packed: Any) -> tuple[Any, Any]:
    """Return views of the tokens and log probabilities in `DrawTokensOperation`'s output."""
    tokens, bits = packed[..., 0], packed[..., 1]
    if isinstance(bits, DeviceArray):
        return tokens, bits._view_as(FLOAT64 if bits.dtype == "int64" else FLOAT32)
    if hasattr(bits, "element_size"):
        import torch

        return tokens, bits.view(torch.float64 if bits.dtype == torch.int64 else torch.float32)
    log_probabilities = bits.view(f"float{8 * bits.dtype.itemsize}")
    if type(tokens).__module__ == "numpy" and not tokens.ndim:
        return tokens.item(), log_probabilities.item()
    return tokens, log_probabilities


def _is_capturing(placement: ArrayPlacement, cuda_stream: CudaStreamLike) -> bool:
    adapter, device = placement
    if device == CPU or adapter.is_jax:
        return False
    is_default = cuda_stream is None
    return driver.is_capturing(
        adapter.get_current_stream(device) if is_default else get_stream_handle(cuda_stream)
    )


def compute_probabilities(
    dtype: DTypeLike, out: Array | None, cuda_stream: CudaStreamLike, check: bool, *values: object
) -> Any:
    """`values` are the logits, the four settings and `log`."""
    state, target = GeneratorState(_SETTINGS), values[0] if out is None else out
    if traced := find_traced_module(state, target, *values):
        return traced.compute_probabilities(dtype, out, cuda_stream, check, *values)
    placement = get_array_placement(target)
    arguments = state, None, dtype, out, None, cuda_stream, check, *values, placement
    # A graph would accept these kernels from native code, but only Python retains the workspace.
    if _is_capturing(placement, cuda_stream):
        return run_operation(TOKEN_PROBABILITIES, None, *arguments)
    return dispatchers.compute_token_probabilities(*arguments)
