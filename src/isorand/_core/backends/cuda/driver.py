"""Wrappers of the CUDA driver API for devices, contexts, streams and memory."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, NamedTuple

from isorand.errors import CaptureError, DeviceError

# Values of CUpointer_attribute and CUstreamCaptureMode, for emitted code.
POINTER_ATTRIBUTE_CONTEXT, POINTER_ATTRIBUTE_DEVICE_ADDRESS = 1, 3
RELAXED_CAPTURE_MODE = 2
API_VERSION = 12000  # selects the function signatures that emitted code calls
LEGACY_STREAM, PER_THREAD_STREAM = 1, 2


@cache
def get_api() -> Any:
    """Import and initialize the driver bindings, or raise `DeviceError`."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise DeviceError(
            "device 'cuda' needs the cuda-bindings package: install isorand with its [cuda] extra, "
            "or with [cuda12] if the NVIDIA driver is older than version 580"
        ) from error
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            "device 'cuda' needs NVIDIA's driver, and cuda-bindings could not load libcuda; for a "
            "driver older than version 580, install isorand with its [cuda12] extra"
        ) from error
    if status:
        raise DeviceError(f"device 'cuda' needs a usable NVIDIA GPU; cuInit returned {status.name}")
    return driver


def check_status(status: int, action: str) -> None:
    """Raise the exception that corresponds to a nonzero CUresult."""
    if status:
        name = get_api().CUresult(status).name
        if name.startswith("CUDA_ERROR_STREAM_CAPTURE"):
            raise CaptureError(f"{action} conflicts with the capture of a CUDA graph: {name}")
        error_type = MemoryError if name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise error_type(f"{action} failed: {name}")


def call_api(name: str, *arguments: Any) -> Any:
    """Call driver function `name`, check its status and return its first result, if any."""
    status, *results = getattr(get_api(), name)(*arguments)
    check_status(status, name)
    return results[0] if results else None


def _call_or_none(name: str, *arguments: Any) -> int | None:
    """Return the first result of driver function `name`, or None if the call fails."""
    status, result, *_ = getattr(get_api(), name)(*arguments)
    return None if status else int(result)


def get_function_address(name: str) -> int:
    return int(call_api("cuGetProcAddress", name.encode(), API_VERSION, 0))


def get_device_count() -> int:
    return int(call_api("cuDeviceGetCount"))


def get_current_context() -> int:
    """Return the calling thread's context, or 0 if it has none."""
    return int(call_api("cuCtxGetCurrent"))


def get_current_device() -> int:
    return int(call_api("cuCtxGetDevice")) if get_current_context() else 0


def get_device_name(device: int) -> str:
    return str(call_api("cuDeviceGetName", 256, device).split(b"\0")[0].decode())


@cache
def _get_device_attribute(device: int, name: str) -> int:
    attribute = getattr(get_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call_api("cuDeviceGetAttribute", attribute, device))


def get_compute_capability(device: int) -> int:
    major, minor = (
        _get_device_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
    )
    return 10 * major + minor


def get_multiprocessor_count(device: int) -> int:
    return _get_device_attribute(device, "MULTIPROCESSOR_COUNT")


def get_register_count(kernel: int, device: int) -> int:
    """Return the registers that each thread of the CUkernel `kernel` uses on `device`."""
    attribute = get_api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
    with use_relaxed_capture_mode():
        return int(call_api("cuKernelGetAttribute", attribute, kernel, device))


def has_memory_pools(device: int) -> bool:
    """Return whether `device` supports `cuMemAllocAsync`. Some virtual GPUs do not."""
    return bool(_get_device_attribute(device, "MEMORY_POOLS_SUPPORTED"))


@cache
def get_primary_context(device: int) -> int:
    return int(call_api("cuDevicePrimaryCtxRetain", device))


def _get_pointer_attribute(name: str, address: int) -> int | None:
    """Return None if `address` is not mapped, which includes a graph's allocation nodes."""
    attribute = getattr(get_api().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return _call_or_none("cuPointerGetAttribute", attribute, address)


def get_pointer_device(address: int) -> int | None:
    """Return the ordinal of the device that holds `address`, or None if it is not mapped."""
    return _get_pointer_attribute("DEVICE_ORDINAL", address)


def is_capturing(cuda_stream: int) -> bool:
    """Return whether work that is enqueued on `cuda_stream` is captured in a CUDA graph."""
    if cuda_stream <= LEGACY_STREAM:
        return False
    if cuda_stream == PER_THREAD_STREAM and not get_current_context():
        return False
    return bool(call_api("cuStreamIsCapturing", cuda_stream))


@contextmanager
def use_relaxed_capture_mode() -> Iterator[None]:
    """Use the relaxed stream capture mode for the `with` block.

    In the default mode, allocating, freeing or synchronizing invalidates a capture on any thread.
    """
    relaxed_mode = get_api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous_mode = call_api("cuThreadExchangeStreamCaptureMode", relaxed_mode)
    try:
        yield
    finally:
        call_api("cuThreadExchangeStreamCaptureMode", previous_mode)


@contextmanager
def use_context(context: int) -> Iterator[None]:
    """Make `context` current for the `with` block."""
    call_api("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        call_api("cuCtxPopCurrent")


class CudaStream(NamedTuple):
    """A CUDA stream, with the context in which the default stream handles are resolved."""

    context: int  # never a green context, so it can own long-lived memory and streams
    cuda_stream: int
    green_context: int = 0  # a partition of `context` that has its own default streams

    @classmethod
    def from_pointer(cls, address: int, device: int, cuda_stream: int) -> "CudaStream":
        """Select the context for work on `address`, as `kernel._select_context` does."""
        primary = get_primary_context(device)
        owner = address and _get_pointer_attribute("CONTEXT", address)
        if owner and owner != primary:
            return cls(owner, cuda_stream)
        context = get_current_context()
        if context in (0, primary) or get_current_device() != device:
            return cls(primary, cuda_stream)
        if owner and not _get_pointer_attribute("DEVICE_POINTER", address):
            return cls(primary, cuda_stream)
        if _call_or_none("cuStreamGetGreenCtx", LEGACY_STREAM):
            return cls(primary, cuda_stream, context)
        return cls(context, cuda_stream)

    def activate_context(self) -> AbstractContextManager[None]:
        """Make the stream's context current for a `with` block."""
        is_default_stream = self.cuda_stream <= PER_THREAD_STREAM
        return use_context((is_default_stream and self.green_context) or self.context)

    def wait_for_stream(self, other_cuda_stream: int) -> None:
        """Order later work on this stream after the work enqueued on `other_cuda_stream`."""
        if (other_cuda_stream or LEGACY_STREAM) != (self.cuda_stream or LEGACY_STREAM):
            self.wait_for_producer(self._replace(cuda_stream=other_cuda_stream))

    def wait_for_producer(self, producer: "CudaStream") -> None:
        """Like `wait_for_stream`, for a stream of any context."""
        with self.activate_context():
            if is_capturing(self.cuda_stream) and not is_capturing(producer.cuda_stream):
                return  # a graph cannot wait for work outside it; the caller of a replay must
        with producer.activate_context():
            # An event must be created in the context of the stream that records it.
            context = _call_or_none("cuStreamGetCtx", producer.cuda_stream) or producer.context
        with use_context(context):
            event = call_api("cuEventCreate", get_api().CUevent_flags.CU_EVENT_DISABLE_TIMING)
            try:
                call_api("cuEventRecord", event, producer.cuda_stream)
                with self.activate_context():
                    call_api("cuStreamWaitEvent", self.cuda_stream, event, 0)
            finally:
                call_api("cuEventDestroy", event)

    def synchronize(self) -> None:
        """Block until the stream is idle."""
        with self.activate_context(), use_relaxed_capture_mode():
            call_api("cuStreamSynchronize", self.cuda_stream)

    def synchronize_context(self) -> None:
        """Block until all streams of the context and of its green contexts are idle.

        `cuCtxSynchronize` invalidates every capture in the context, in any capture mode, and the
        driver cannot report whether another thread is capturing. `cuMemFree` waits for the same
        work and invalidates none.
        """
        with use_context(self.context), use_relaxed_capture_mode():
            try:
                address = call_api("cuMemAlloc", 1)
            except MemoryError:
                call_api("cuCtxSynchronize")
            else:
                call_api("cuMemFree", address)

    def is_blocked_by_capture(self) -> bool:
        """Return whether enqueuing work would join or invalidate a capture on any thread."""
        # For the legacy default stream, the query fails while a blocking stream is capturing.
        with self.activate_context():
            return _call_or_none("cuStreamIsCapturing", self.cuda_stream) != 0

    def allocate_memory(self, size: int) -> int:
        """Allocate `size` bytes, in stream order if the device has memory pools."""
        with self.activate_context(), use_relaxed_capture_mode():
            if has_memory_pools(int(call_api("cuCtxGetDevice"))):
                return int(call_api("cuMemAllocAsync", size, self.cuda_stream))
            with use_context(self.context):
                return int(call_api("cuMemAlloc", size))

    def free_memory(self, address: int) -> None:
        """Free an address from `allocate_memory`, after the work enqueued on the stream."""
        with self.activate_context(), use_relaxed_capture_mode():
            if has_memory_pools(int(call_api("cuCtxGetDevice"))):
                call_api("cuMemFreeAsync", address, self.cuda_stream)
            else:
                call_api("cuMemFree", address)

    def copy_to_device(self, address: int, content: bytes) -> None:
        with self.activate_context(), use_relaxed_capture_mode():
            call_api("cuMemcpyHtoDAsync", address, content, len(content), self.cuda_stream)

    def copy_to_host(self, host_address: int, address: int, size: int) -> None:
        """Copy `size` bytes from `address` to `host_address`, and synchronize the stream."""
        with self.activate_context(), use_relaxed_capture_mode():
            if is_capturing(self.cuda_stream):
                raise CaptureError("GPU memory cannot be read while its stream is being captured")
            call_api("cuMemcpyDtoHAsync", host_address, address, size, self.cuda_stream)
            call_api("cuStreamSynchronize", self.cuda_stream)

    def read_uint64(self, address: int) -> int:
        result = ctypes.c_uint64()
        self.copy_to_host(ctypes.addressof(result), address, 8)
        return result.value
