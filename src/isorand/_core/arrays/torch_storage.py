"""Validate that a tensor's elements are in memory that a kernel may read and write."""

import ctypes
from typing import Any

import torch
from torch.autograd import forward_ad

from isorand._core.arrays.dtensor import is_dtensor
from isorand._core.platform import open_loaded_library


def get_c_function_address(name: str) -> int | None:
    """Return the address of a function of PyTorch's stable C interface."""
    function = open_loaded_library("torch_cpu", torch._C.__file__)[f"aoti_torch_{name}"]
    return ctypes.cast(function, ctypes.c_void_p).value


def is_handle_after_header() -> bool:
    """Return whether a tensor object's first field is the `at::Tensor` that C functions take."""
    guards: Any = torch._C._dynamo.guards
    tensor = guards._empty_strided_cpu((0,), (1,), torch.uint8)  # which no tracer records
    first_field = ctypes.c_void_p.from_address(id(tensor) + object.__basicsize__)
    return bool(first_field.value == tensor._cdata)


def get_plain_address(tensor: torch.Tensor) -> int:
    """Return the address of a strided `torch.Tensor`, or 0 if it needs `get_validated_address`."""
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:  # a tensor of torch.vmap or torch.func.grad
        return 0
    # Without storage, data_ptr() is null plus the storage offset in bytes.
    if address == tensor.storage_offset() * tensor.itemsize or forward_ad._current_level >= 0:
        return 0
    return address


def has_gradient_memory(gradient: torch.Tensor) -> bool:
    """Return False for the gradients that only an operator can read.

    `is_grads_batched` passes a batched tensor, and the derivative of `sgn` a `ZeroTensor`.
    """
    return bool(torch._C._has_storage(gradient) and not gradient._is_zerotensor())


def require_allocated(tensor: torch.Tensor, name: str) -> None:
    """Raise if the storage of `tensor` was freed or shrunk, as FSDP does between uses."""
    if tensor.layout is not torch.strided or tensor.is_nested or not tensor.numel():
        return
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return  # the subclass defines where its elements are
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._C._is_tracing():
        return
    element_count = tensor.storage_offset() + 1
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        element_count += (length - 1) * stride
    required, available = element_count * tensor.itemsize, tensor.untyped_storage().nbytes()
    if available < required:
        raise TypeError(
            f"{name} must be a tensor with memory of its own; its storage has {available} bytes, "
            f"but shape {tuple(tensor.shape)} needs {required}"
        )


def require_no_tangent(tensor: torch.Tensor, name: str) -> None:
    if forward_ad._current_level < 0:
        return
    # An operator's implementation runs below autograd, where `unpack_dual` is not allowed.
    if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality):
        return
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{name} has a forward-mode tangent, but samples have no derivative; "
            f"pass {name}.detach()"
        )


def get_validated_address(tensor: torch.Tensor, name: str) -> int:
    """Return the address of the first element of `tensor`, or raise an error that names `name`."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise TypeError(
            f"{name} belongs to torch.vmap or a torch.func transform, and has no memory of its "
            "own; draw outside the transformed function and pass the samples in. "
            "`rng.fold_in(ids)` has a stream for each row"
        )
    if tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_neg()):
        if not tensor.numel():
            return 0
        require_allocated(tensor, name)
        if not isinstance(tensor, torch._subclasses.FakeTensor):
            try:
                address: int = tensor.data_ptr()
            except RuntimeError:  # some subclasses forbid the call
                address = 0
            if address and address != tensor.storage_offset() * tensor.itemsize:
                require_no_tangent(tensor, name)
                return address
    hint = "; a DTensor can be the `out` of an elementwise draw" * is_dtensor(tensor)
    raise TypeError(f"{name} must be an ordinary dense tensor with memory of its own{hint}")
