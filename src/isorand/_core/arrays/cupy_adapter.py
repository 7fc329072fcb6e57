"""Arrays of CuPy 13.3 or later."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from math import prod
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.runtime import getDevice

from isorand._core.arrays.adapter import (
    Allocator,
    ArrayAdapter,
    ArrayReader,
    DrawHooks,
    NativeCheck,
    array_readers,
)
from isorand._core.arrays.capture import is_torch_capturing
from isorand._core.arrays.numpy_adapter import to_numpy_dtype
from isorand._core.arrays.view import ArrayView
from isorand._core.dtypes import DType, resolve_dtype


def _use_device(device: int) -> AbstractContextManager[object]:
    """Make `device` current. Selecting it again would replace a green context with the primary."""
    return nullcontext() if device == getDevice() else cupy.cuda.Device(device)


def _wrap_stream(device: int, cuda_stream: int) -> Any:
    """Return a CuPy stream for a handle. CuPy 14 deprecates the only way that CuPy 13 has."""
    if hasattr(cupy.cuda.Stream, "from_external"):
        handle = SimpleNamespace(__cuda_stream__=lambda: (0, cuda_stream))
        return cupy.cuda.Stream.from_external(handle)
    return cupy.cuda.ExternalStream(cuda_stream, device)


@cache
def _create_take_kernel() -> Any:
    """Return a `take_along_axis` of equal shapes. CuPy's builds an index array for every axis."""
    return cupy.ElementwiseKernel(
        "raw T x, I index, int64 length, int64 stride",
        "T y",
        "y = x[i + (index - i / stride % length) * stride]",
        "isorand_take_along_axis",
    )


class CuPyAdapter(ArrayAdapter):
    namespace, has_raw_memory = cupy, True

    def get_device(self, array: Any) -> int:
        return int(array.device.id)

    def is_plain_array(self, array: Any) -> bool:
        return type(array) is cupy.ndarray and array.ndim > 0

    def locate_array(self, array: Any) -> tuple[int, int]:
        return array.data.ptr, array.data.device_id

    def copy_from_host(self, array: Any, device: int) -> Any:
        with _use_device(device):
            return cupy.asarray(array)

    def take_elements(self, array: Any, indices: Any, axis: int, along_axis: bool) -> Any:
        if not along_axis:
            return super().take_elements(array, indices, axis, along_axis)
        length, *inner_shape = array.shape[axis:]
        indices = cupy.moveaxis(indices, -1, axis)
        return _create_take_kernel()(array, indices, length, prod(inner_shape))

    def create_view(self, array: Any, argument_name: str, cuda_stream: int | None) -> ArrayView:
        dtype = resolve_dtype(array.dtype, f"the dtype of {argument_name}")
        return ArrayView(array.data.ptr, array.shape, array.strides, dtype, array.device.id, array)

    def create_allocator(self, dtype: DType, device: int) -> Allocator:
        def allocate_ndarray(shape: Any, element_type: Any) -> tuple[Any, int]:
            if getDevice() != device:
                with cupy.cuda.Device(device):
                    return allocate_ndarray(shape, element_type)
            array = cupy.ndarray(shape, element_type)
            return array, array.data.ptr

        return Allocator(allocate_ndarray, to_numpy_dtype(dtype))

    def create_draw_hooks(self, device: int) -> DrawHooks:
        # A launch detects a capture of its own stream, but not of another library's.
        check = NativeCheck(partial(is_torch_capturing, device), False)
        return DrawHooks((check,), self.create_stream_getter(device))

    def get_current_stream(self, device: int) -> int:
        return int(get_current_stream(device).ptr)

    def create_stream_getter(self, device: int) -> Callable[[], int]:
        return lambda: get_current_stream(device).ptr

    def use_stream(self, device: int, cuda_stream: int) -> AbstractContextManager[object]:
        if device == getDevice() and cuda_stream == self.get_current_stream(device):
            return nullcontext()
        stack = ExitStack()
        stack.enter_context(_use_device(device))
        if cuda_stream != self.get_current_stream(device):
            stack.enter_context(_wrap_stream(device, cuda_stream))
        return stack


ADAPTER = CuPyAdapter()
# `flags` would allocate an object, so `_c_contiguous` is read instead.
array_readers[cupy.ndarray] = ArrayReader(
    attrgetter("data.ptr", "dtype", "data.device_id", "_c_contiguous", "shape", "strides")
)
