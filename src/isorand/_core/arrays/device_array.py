"""The array type of GPU samples when no array library is specified."""

import copy
import threading
import weakref
from contextlib import suppress
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from isorand._core.arrays import dlpack
from isorand._core.arrays.capture import is_any_library_capturing
from isorand._core.arrays.numpy_adapter import to_numpy_dtype
from isorand._core.arrays.view import ArrayView, compute_c_strides, format_device
from isorand._core.backends.cuda import driver, graphs
from isorand._core.backends.cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM, CudaStream
from isorand._core.dtypes import DType
from isorand.errors import CaptureError, DeviceError

_UNKNOWN_STREAM = 2**64
_BasicIndex = int | slice | EllipsisType


class _Allocation(NamedTuple):
    address: int
    device: int
    bound_streams: set[CudaStream]  # every stream that has used the memory


# Allocations whose release would have invalidated a capture. The next finalizer retries them.
_deferred_allocations: list[_Allocation] = []


class _DeviceMemory:
    def __init__(self, byte_count: int, device: int, bound_stream: CudaStream) -> None:
        if driver.is_capturing(bound_stream.cuda_stream) or is_any_library_capturing(device):
            raise CaptureError(
                "a DeviceArray cannot be allocated while a CUDA graph is being captured; "
                "use PyTorch's or CuPy's arrays"
            )
        self.address = bound_stream.allocate_memory(max(byte_count, 1))
        self.bound_streams = {bound_stream}
        allocation = _Allocation(self.address, device, self.bound_streams)
        weakref.finalize(self, _release_allocation, allocation).atexit = False
        self.set_producer(bound_stream)

    def set_producer(self, bound_stream: CudaStream) -> None:
        """Record the stream of the last write, for every array that shares this memory."""
        self.producer, self.scope = bound_stream, _get_default_stream_scope(bound_stream)


def _release_allocation(allocation: _Allocation) -> None:
    pending = [allocation]
    with suppress(IndexError):
        while True:
            pending.append(_deferred_allocations.pop())
    for candidate in pending:
        if not _try_free(candidate):
            _deferred_allocations.append(candidate)


def _try_free(allocation: _Allocation) -> bool:
    """Free the memory after its last use and return True, unless a capture prevents that."""
    address, device, bound_streams = allocation
    if is_any_library_capturing(device):
        return False
    primary = driver.get_primary_context(device)
    bound_stream = CudaStream(primary, LEGACY_STREAM)
    if bound_streams <= {bound_stream, CudaStream(primary, 0)}:
        if bound_stream.is_blocked_by_capture():
            return False
    else:
        # The streams may have been destroyed, so synchronize their contexts instead.
        for context in {used.context for used in bound_streams}:
            with suppress(DeviceError):  # a destroyed context has no pending work
                CudaStream(context, 0).synchronize_context()
        bound_stream = graphs.get_auxiliary_stream(primary)
    bound_stream.free_memory(address)
    return True


def _get_default_stream_scope(bound_stream: CudaStream) -> tuple[int, int, int]:
    """Return what determines the stream that a default stream handle refers to."""
    thread_id = threading.get_ident() if bound_stream.cuda_stream == PER_THREAD_STREAM else 0
    return bound_stream.context, bound_stream.green_context, thread_id


class DeviceArray:
    """Samples in GPU memory, which a generator with ``xp=numpy`` and a CUDA device returns.

    Any library's ``from_dlpack`` takes it without a copy, and `to_numpy` copies it to the host.

    Examples
    --------
    >>> isorand.default_rng(42, device="cuda").normal(size=3)
    DeviceArray(shape=(3,), dtype='float64', device='cuda:0')
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType, device: int, cuda_stream: int) -> None:
        byte_count = compute_c_strides((1, *shape), dtype.itemsize)[0]
        if byte_count >= 2**63:
            raise MemoryError(f"an array of shape {shape} and dtype {dtype} is too large")
        producer = CudaStream.from_pointer(0, device, cuda_stream)
        self._memory = _DeviceMemory(byte_count, device, producer)
        strides = compute_c_strides(shape, dtype.itemsize)
        self._view = ArrayView(self._memory.address, shape, strides, dtype, device, self._memory)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._view.shape

    @property
    def dtype(self) -> str:
        """The name of the dtype, such as `float32`."""
        return self._view.dtype.name

    @property
    def device(self) -> str:
        """The device, as `cuda:N`."""
        return format_device(self._view.device)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"

    def wait(self) -> None:
        """Block until the samples have been written.

        Examples
        --------
        >>> samples = isorand.default_rng(42, device="cuda").normal(size=3)
        >>> samples.wait()
        """
        self._resolve_producer().synchronize()

    def to_numpy(self) -> np.ndarray:
        """Wait for the samples and copy them to the host.

        Returns
        -------
        numpy.ndarray
            A new array of the same shape and dtype.

        Examples
        --------
        >>> samples = isorand.default_rng(42, device="cuda").normal(size=3)
        >>> np.array_equal(samples.to_numpy(), isorand.default_rng(42).normal(size=3))
        True
        """
        view = self._view
        memory = np.empty(view.layout.byte_bounds[1] if view.size else 0, np.uint8)
        self._resolve_producer().copy_to_host(memory.ctypes.data, view.address, memory.nbytes)
        array = np.ndarray(view.shape, to_numpy_dtype(view.dtype), memory, strides=view.strides)
        return np.asarray(array, order="C")

    def __getitem__(self, index: _BasicIndex | tuple[_BasicIndex, ...]) -> "DeviceArray":
        """Return a view for integers, slices with a positive step, and `...`."""
        items = index if isinstance(index, tuple) else (index,)
        for item in items:
            is_forward_slice = isinstance(item, slice) and (item.step is None or item.step > 0)
            if not (is_forward_slice or item is ... or type(item) is int):
                raise IndexError(
                    "a DeviceArray index must be an int, a slice with a positive step or ...; "
                    f"got {item!r}"
                )
        # With an ellipsis NumPy returns a view, and never reads an element.
        addresses = self._view.create_address_view()[items if ... in items else (*items, ...)]
        address, shape, strides = addresses.ctypes.data, addresses.shape, addresses.strides
        return self._share_memory(
            self._view._replace(address=address, shape=shape, strides=strides)
        )

    def _view_as(self, dtype: DType) -> "DeviceArray":
        """Reinterpret the elements as `dtype`, which has the same size."""
        return self._share_memory(self._view._replace(dtype=dtype))

    def _share_memory(self, view: ArrayView) -> "DeviceArray":
        array = copy.copy(self)
        array._view = view
        return array

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("a DeviceArray is on the GPU; copy it with its to_numpy method")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.DEVICE_TYPE_CUDA, self._view.device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(
                "a DeviceArray cannot export a copy; copy must not be True, and dl_device must "
                "be the array's device"
            )
        producer = self._resolve_producer()
        if stream == -1:  # the consumer requests no ordering, and does not name its stream
            self._memory.bound_streams.add(producer._replace(cuda_stream=_UNKNOWN_STREAM))
        else:
            consumer = producer._replace(cuda_stream=stream or 0)
            self._memory.bound_streams.add(consumer)
            consumer.wait_for_stream(producer.cuda_stream)
        return dlpack.export_capsule(self._view, max_version)

    def _create_view(self, cuda_stream: int | None, is_write: bool) -> ArrayView:
        """Return a view for use on `cuda_stream`, which becomes the producer if `is_write`."""
        producer = self._resolve_producer()
        consumer = producer if cuda_stream is None else producer._replace(cuda_stream=cuda_stream)
        self._memory.bound_streams.add(consumer)
        if is_write and consumer != producer:
            consumer.wait_for_stream(producer.cuda_stream)
            self._memory.set_producer(consumer)
        return self._view._replace(owner=self, cuda_stream=self._memory.producer.cuda_stream)

    def _resolve_producer(self) -> CudaStream:
        """Return the stream of the last write, as the calling thread and its context see it.

        If a default stream handle refers to another stream here, wait for the write to complete.
        """
        bound_stream = CudaStream.from_pointer(
            0, self._view.device, self._memory.producer.cuda_stream
        )
        is_default_stream = bound_stream.cuda_stream <= PER_THREAD_STREAM
        if is_default_stream and _get_default_stream_scope(bound_stream) != self._memory.scope:
            self._memory.producer.synchronize_context()
            self._memory.set_producer(bound_stream)
        return bound_stream
