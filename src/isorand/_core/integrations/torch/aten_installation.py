"""Installing the replacement kernels, and configuring the parts of PyTorch that bypass them."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from isorand._core.integrations.torch import aten_dropout, noise_state
from isorand._core.integrations.torch.aten_compilation import configure_compiler
from isorand._core.integrations.torch.aten_generators import (
    shared_sequence,
    warn_about_external_draws,
)
from isorand._core.integrations.torch.aten_kernels import (
    REPLACEMENT_KERNELS,
    original_kernels,
    replace_attribute,
    save_original_kernel,
)
from isorand._core.integrations.torch.aten_samplers import SIGNIFICAND_BITS, fill_tensor
from isorand._core.integrations.torch.noise_state import CUDA_OFFSET_STEP, WORD_LIMIT
from isorand._core.integrations.torch.operators import is_traced
from isorand._core.operations.registry import OPERATIONS


@contextmanager
def _register_kernels(is_fused: bool) -> Iterator[None]:
    kernels = REPLACEMENT_KERNELS | (aten_dropout.FUSED_KERNELS if is_fused else {})
    for name, key in kernels:
        save_original_kernel(name, key)
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for (name, key), kernel in kernels.items():
                if kernel and (name, key) in original_kernels:
                    library.impl(name, kernel, key, allow_override=True)
        # cuDNN copies the weights of a single layer, and advises a call that would not avoid that.
        warnings.filterwarnings("ignore", "RNN module weights", module=aten_dropout.__name__)
        yield
    finally:
        library._destroy()


def _replace_truncated_normal() -> Any:
    """PyTorch's `trunc_normal_` calls `erfinv` or `log`, whose last bits depend on the device."""
    original_function = torch.nn.init._no_grad_trunc_normal_

    def fill_truncated_normal(
        tensor: torch.Tensor, mean: float, std: float, a: float, b: float, generator: Any = None
    ) -> torch.Tensor:
        is_supported = tensor.dtype in SIGNIFICAND_BITS and (tensor.is_cpu or tensor.is_cuda)
        if is_traced(tensor) or not (is_supported and std > 0 and a < b):
            return original_function(tensor, mean, std, a, b, generator=generator)
        arguments = {"loc": mean, "scale": std, "low": a, "high": b}
        fill_tensor(OPERATIONS["truncated_normal"], tensor, generator, arguments)
        torch.autograd.graph.increment_version(tensor)
        return tensor

    return replace_attribute(torch.nn.init, "_no_grad_trunc_normal_", fill_truncated_normal)


def _read_cuda_offsets() -> dict[int, int]:
    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return {}
    return dict(enumerate(x.get_offset() for x in torch.cuda.default_generators))


@contextmanager
def _detect_external_draws() -> Iterator[None]:
    """Warn on exit, because no later operator may have noticed a generator's use."""
    initial_offsets = _read_cuda_offsets()
    shared_sequence.clear_history()
    yield
    for device, offset in _read_cuda_offsets().items():
        if offset % CUDA_OFFSET_STEP and offset != initial_offsets.get(device):
            warn_about_external_draws(device)


def install_override(is_fused: bool) -> ExitStack:
    """Return a stack whose `close` restores PyTorch."""
    with ExitStack() as stack:
        stack.enter_context(_detect_external_draws())
        stack.enter_context(replace_attribute(noise_state, "random_bounds", (WORD_LIMIT,)))
        stack.enter_context(_register_kernels(is_fused))
        stack.enter_context(configure_compiler(is_fused))
        stack.enter_context(_replace_truncated_normal())
        return stack.pop_all()
