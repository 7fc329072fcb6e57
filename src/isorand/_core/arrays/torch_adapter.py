"""PyTorch tensors, by pointer: DLPack refuses parameters and skips autograd's version check."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from isorand._core.arrays.adapter import (
    Allocator,
    ArrayAdapter,
    ArrayReader,
    DrawHooks,
    NativeCheck,
    array_readers,
)
from isorand._core.arrays.capture import is_cupy_capturing
from isorand._core.arrays.dlpack import get_describe_function
from isorand._core.arrays.torch_storage import (
    get_c_function_address,
    get_plain_address,
    get_validated_address,
    is_handle_after_header,
    require_allocated,
    require_no_tangent,
)
from isorand._core.arrays.torch_transformations import (
    EAGER_MODE_CHECKS,
    is_transformation_active,
    require_unbatched,
    require_untraced,
    requires_operators,
)
from isorand._core.arrays.view import CPU, ArrayView, compute_c_strides
from isorand._core.dtypes import UINT8, DType, resolve_dtype
from isorand._core.dynamo import apply_skip_strategies
from isorand._core.recomputation import OUTER_GENERATOR_DRAW, require_reproducible

_SIGNED_DTYPES = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

_HAS_NO_GRADIENT = NativeCheck(torch.Tensor.requires_grad.__get__, False)  # type: ignore[attr-defined]
_IS_NOT_NEGATED = NativeCheck(torch.Tensor.is_neg, False)


def _get_current_stream(device: int) -> int:
    # torch.cuda.current_stream takes as long as a launch; PyTorch's own compiler calls this too.
    return 0 if device == CPU else torch._C._cuda_getCurrentRawStream(device)


@lru_cache(maxsize=1024)
def _get_contiguous_layout(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return `shape` as a plain tuple, and the strides that `torch.empty` gives it."""
    return tuple(map(int, shape)), compute_c_strides([max(int(x), 1) for x in shape], 1)


class TorchAdapter(ArrayAdapter):
    namespace, has_raw_memory = torch, True
    get_current_stream = staticmethod(_get_current_stream)
    mark_written = staticmethod(increment_version)
    requires_operators = staticmethod(requires_operators)

    def require_eager_execution(self, seeding_token: object | None) -> None:
        if is_transformation_active():
            require_untraced("a draw")
            require_unbatched()
            require_reproducible(seeding_token, OUTER_GENERATOR_DRAW)

    def require_concrete(self, array: torch.Tensor, name: str) -> None:
        if is_transformation_active():
            require_untraced(f"reading the tensor `{name}`")
        get_validated_address(array, name)

    def create_view(
        self, array: torch.Tensor, argument_name: str, cuda_stream: int | None
    ) -> ArrayView:
        if not (array.is_cpu or array.is_cuda):
            raise ValueError(
                f"{argument_name} is on {array.device}; it must be on a CPU or a CUDA device"
            )
        address = get_validated_address(array, argument_name)
        dtype = resolve_dtype(array.dtype, f"the dtype of {argument_name}")
        strides = tuple(map(dtype.itemsize.__mul__, array.stride()))
        return ArrayView(address, tuple(array.shape), strides, dtype, array.get_device(), array)

    def create_byte_view(self, array: torch.Tensor) -> ArrayView | None:
        is_plain = type(array) is torch.Tensor and array.is_cpu and not is_transformation_active()
        is_plain = is_plain and not (array.requires_grad or array.is_neg())
        if not (is_plain and (address := get_plain_address(array))):
            return None
        itemsize = array.element_size()
        strides = (*(stride * itemsize for stride in array.stride()), 1)
        return ArrayView(address, (*array.shape, itemsize), strides, UINT8, CPU, array)

    def create_allocator(self, dtype: DType, device: int) -> Allocator:
        """Allocate as Inductor's code does, in a third of the time of `torch.empty`.

        That bypasses PyTorch's dispatcher, so the tensor is a constant of any transform.
        """
        guards: Any = torch._C._dynamo.guards
        is_cuda = device != CPU
        empty_strided = guards._empty_strided_cuda if is_cuda else guards._empty_strided_cpu
        get_current_device: Any = is_cuda and torch._C._cuda_getDevice

        def allocate_tensor(shape: Any, torch_dtype: torch.dtype) -> tuple[torch.Tensor, int]:
            if is_cuda and get_current_device() != device:
                with torch.cuda.device(device):
                    return allocate_tensor(shape, torch_dtype)
            shape, strides = (
                ((shape,), (1,)) if type(shape) is int else _get_contiguous_layout(shape)
            )
            tensor = empty_strided(shape, strides, torch_dtype)
            return tensor, tensor.data_ptr()

        return Allocator(allocate_tensor, getattr(torch, dtype.name))

    def create_draw_hooks(self, device: int) -> DrawHooks:
        no_tangents = NativeCheck(partial(vars(forward_ad).get, "_current_level"), -1)
        checks = (*EAGER_MODE_CHECKS, no_tangents)
        increment_versions = torch._C._increment_version  # half the time of its public wrapper
        if device == CPU:
            return DrawHooks(checks, None, increment_versions)
        # A launch detects a capture of its own stream, but not of another library's.
        no_capture = NativeCheck(partial(is_cupy_capturing, device), False)
        get_stream = self.create_stream_getter(device)
        return DrawHooks((*checks, no_capture), get_stream, increment_versions)

    def create_stream_getter(self, device: int) -> Callable[[], int]:
        return int if device == CPU else partial(torch._C._cuda_getCurrentRawStream, device)

    def use_stream(self, device: int, cuda_stream: int) -> Any:
        if cuda_stream == _get_current_stream(device):
            return nullcontext()
        if cuda_stream <= 1:  # both numbers mean the legacy default stream
            return torch.cuda.stream(torch.cuda.default_stream(device))
        return torch.cuda.stream(torch.cuda.ExternalStream(cuda_stream, device))

    def validate_output(self, out: torch.Tensor) -> None:
        if out.grad_fn is not None and torch.is_grad_enabled():
            raise ValueError("out is part of an autograd graph; fill it under torch.no_grad()")

    def validate_shuffle_input(self, array: torch.Tensor, argument_name: str) -> None:
        if array.grad_fn is not None and torch.is_grad_enabled():
            raise ValueError(
                f"{argument_name} is part of an autograd graph; shuffle it under torch.no_grad()"
            )
        require_no_tangent(array, argument_name)
        increment_version(array)

    def get_device(self, array: torch.Tensor) -> int:
        if not (array.is_cpu or array.is_cuda):
            raise ValueError(f"a tensor is on {array.device}; it must be on a CPU or a CUDA device")
        require_allocated(array, "an array")
        return int(array.get_device())

    def is_plain_array(self, array: object) -> bool:
        return type(array) is torch.Tensor and not is_transformation_active() and array.ndim > 0

    def locate_array(self, array: torch.Tensor) -> tuple[int, int]:
        return array.data_ptr(), array.get_device()

    def copy_from_host(self, array: Any, device: int) -> torch.Tensor:
        return torch.tensor(array, device="cpu" if device == CPU else device)

    def take_elements(
        self, array: torch.Tensor, indices: torch.Tensor, axis: int, along_axis: bool
    ) -> torch.Tensor:
        if array.dtype in _SIGNED_DTYPES:  # PyTorch cannot index these
            return self.take_elements(
                array.view(_SIGNED_DTYPES[array.dtype]), indices, axis, along_axis
            ).view(array.dtype)
        if along_axis:
            return array.gather(axis, indices.movedim(-1, axis))
        shape = (*array.shape[:axis], *indices.shape, *array.shape[axis + 1 :])
        return array.index_select(axis, indices.reshape(-1)).reshape(shape)

    def assign_values(self, out: Any, values: Any) -> None:
        out.detach().copy_(values)


ADAPTER = TorchAdapter()
apply_skip_strategies()
if (_describe_tensor := get_describe_function(torch.Tensor)) and is_handle_after_header():
    for _tensor_class in (torch.Tensor, torch.nn.Parameter):
        array_readers[_tensor_class] = ArrayReader(
            None,
            _describe_tensor,
            (_IS_NOT_NEGATED,),
            get_c_function_address("get_storage_offset"),
            get_c_function_address("get_storage_size"),
            (_HAS_NO_GRADIENT,),
        )
