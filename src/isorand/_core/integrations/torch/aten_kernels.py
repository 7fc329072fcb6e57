"""The table of kernels that replace PyTorch's, and access to the kernels that they replace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from isorand._core.dynamo import hide_from_dynamo

Kernel = Callable[..., Any]
KernelT = TypeVar("KernelT", bound=Kernel)
COMPOSITE_KEY = "CompositeImplicitAutograd"
BACKEND_KEYS = ("CPU", "CUDA")

# By operator name and dispatch key.
REPLACEMENT_KERNELS: dict[tuple[str, str], Kernel] = {}
original_kernels: dict[tuple[str, str], Kernel] = {}


def replace_kernel(
    *names: str, keys: tuple[str, ...] = BACKEND_KEYS
) -> Callable[[KernelT], KernelT]:
    """Return a decorator that lists a function as the kernel of the ATen operators `names`."""

    def add_kernel(kernel: KernelT) -> KernelT:
        hide_from_dynamo(kernel)
        REPLACEMENT_KERNELS.update({(name, key): kernel for name in names for key in keys})
        return kernel

    return add_kernel


@contextmanager
def replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    previous_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)


def save_original_kernel(name: str, key: str) -> None:
    """Store the kernel that is registered now in `original_kernels`, if this build has one."""
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
        # A composite kernel serves every backend, and can be looked up only by a backend's key.
        backend_key = getattr(torch._C.DispatchKey, "CPU" if key == COMPOSITE_KEY else key)
        kernel = torch.library.get_kernel(f"aten::{name}", backend_key)
        original_kernels[name, key] = partial(
            kernel.call_boxed, torch._C.DispatchKeySet(backend_key)
        )


def _copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Keep the strides, since PyTorch rejects an output that overlaps itself."""
    shape, strides = tensor.shape, tensor.stride()
    last_index = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    elements = tensor.as_strided((last_index + 1 if tensor.numel() else 0,), (1,))
    return elements.to("cpu", copy=True).as_strided(shape, strides)


def raise_original_error(name: str, arguments: tuple[object, ...], options: dict[str, Any]) -> None:
    """Repeat a rejected call with PyTorch's CPU kernel, which raises PyTorch's own error.

    It receives copies and a temporary generator. Return if it accepts the call.
    """
    generator = torch.Generator("cpu")

    def copy_argument(value: object) -> Any:
        if isinstance(value, torch.Tensor):
            return _copy_to_cpu(value.detach())
        return generator if isinstance(value, torch.Generator) else value

    options = {key: copy_argument(value) for key, value in options.items()}
    if not any(isinstance(value, torch.Generator) for value in arguments):
        options["generator"] = generator
    if kernel := original_kernels.get((name, "CPU")):
        kernel(*map(copy_argument, arguments), **options)
