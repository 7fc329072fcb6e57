"""The adapter for `DeviceArray`, and for any array with DLPack or the CUDA Array Interface."""

from functools import partial
from typing import Any

import numpy as np

from isorand._core.arrays import dlpack
from isorand._core.arrays.adapter import Allocator, ArrayAdapter, DrawHooks, NativeCheck
from isorand._core.arrays.capture import is_any_library_capturing
from isorand._core.arrays.device_array import DeviceArray
from isorand._core.arrays.view import CPU, ArrayView, compute_c_strides, validate_data_pointer
from isorand._core.backends.cuda import driver
from isorand._core.dtypes import DType, resolve_dtype
from isorand._core.validation import validate_shape
from isorand.errors import DeviceError


def _get_device(address: int, argument_name: str, cuda_streams: tuple[int | None, ...]) -> int:
    """Return the device of a CUDA Array Interface, which gives only the `address`."""
    if address and (device := driver.get_pointer_device(address)) is not None:
        return device
    device = driver.get_current_device()
    # Memory that is allocated during a capture is not mapped until the graph is launched.
    is_capturing = any(driver.is_capturing(handle or 0) for handle in cuda_streams)
    if address and not (is_capturing or is_any_library_capturing(device)):
        raise DeviceError(
            f"{argument_name} has data pointer {address:#x}, which is not CUDA memory"
        )
    return device


def _wait_for_primary_context(view: ArrayView, cuda_stream: int) -> None:
    """Order a default stream of the current context after that of the primary context.

    A DLPack producer that selects its own context, such as JAX, orders only the latter.
    """
    if view.device == CPU or not view.size or cuda_stream > driver.PER_THREAD_STREAM:
        return
    producer = driver.CudaStream(driver.get_primary_context(view.device), cuda_stream)
    if driver.get_current_context() not in (0, producer.context):
        consumer = driver.CudaStream.from_pointer(view.address, view.device, cuda_stream)
        consumer.wait_for_producer(producer)


def _import_cuda_array_interface(
    array: Any, interface: dict[str, Any], argument_name: str, cuda_stream: int | None
) -> ArrayView:
    if interface.get("mask") is not None:
        raise TypeError(f"{argument_name} must not be a masked array")
    dtype = resolve_dtype(np.dtype(interface["typestr"]), f"the dtype of {argument_name}")
    shape, (address, read_only) = validate_shape(interface["shape"]), interface["data"]
    strides = tuple(map(int, interface.get("strides") or compute_c_strides(shape, dtype.itemsize)))
    if len(strides) != len(shape):
        raise ValueError(f"{argument_name} has shape {shape} but strides {strides}")
    validate_data_pointer(address, shape, argument_name)
    # Before version 2 of the interface, the pointer of an empty array was arbitrary.
    address = int(address) if all(shape) else 0
    producer_stream = interface.get("stream")
    device = _get_device(address, argument_name, (producer_stream, cuda_stream))
    return ArrayView(address, shape, strides, dtype, device, array, not read_only, producer_stream)


class ExchangeAdapter(ArrayAdapter):
    def create_view(self, array: Any, argument_name: str, cuda_stream: int | None) -> ArrayView:
        if isinstance(array, ArrayView):  # batched keys
            return array
        if isinstance(array, DeviceArray):
            return array._create_view(cuda_stream, is_write=argument_name == "out")
        if not hasattr(array, "__dlpack__"):
            return _import_cuda_array_interface(
                array, array.__cuda_array_interface__, argument_name, cuda_stream
            )
        view = dlpack.import_array(array, argument_name, cuda_stream or driver.LEGACY_STREAM)
        _wait_for_primary_context(view, cuda_stream or driver.LEGACY_STREAM)
        return view._replace(cuda_stream=cuda_stream or driver.LEGACY_STREAM)

    def create_allocator(self, dtype: DType, device: int) -> Allocator:
        def allocate_device_array(shape: Any, _: None) -> tuple[Any, int]:
            view = self.allocate_array(validate_shape(shape), dtype, device, 0)
            return view.owner, view.address

        return Allocator(allocate_device_array, None)

    def create_draw_hooks(self, device: int) -> DrawHooks:
        return DrawHooks((NativeCheck(partial(is_any_library_capturing, device), False),))

    def allocate_array(
        self, shape: tuple[int, ...], dtype: DType, device: int, cuda_stream: int
    ) -> ArrayView:
        array = DeviceArray(shape, dtype, device, cuda_stream)
        return array._create_view(cuda_stream, is_write=True)


ADAPTER = ExchangeAdapter()
