"""The library's CUDA launcher, which loads the driver and each kernel on first use."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.backends.cpu.functions import (
    call_address,
    call_function,
    define_function,
    emit_return,
    get_string_address,
    load_words,
)
from isorand._core.backends.cpu.host import get_target_cpu
from isorand._core.backends.cuda import driver
from isorand._core.backends.cuda import kernel as cuda_kernel
from isorand._core.backends.cuda.ptx import compile_ptx
from isorand._core.backends.cuda.target import select_ptx_architecture
from isorand._core.dsl import U8, U32, U64, Value, constant, emit_if, where
from isorand._core.dsl.memory import Buffer, load_value, store_value
from isorand._core.integrations.c_export.abi import Status
from isorand._core.integrations.c_export.emitting import (
    define_global,
    define_words,
    get_static_words,
    return_if_failed,
    return_unless,
)
from isorand._core.kernels.argument_block import Header
from isorand._core.kernels.tracing import KernelSpec

LAUNCHER_NAME, ADDRESS_CHECK_NAME = "launch_cuda_kernel", "check_cuda_address"
_ARCHITECTURE = select_ptx_architecture(0)  # the oldest, whose PTX runs on every supported GPU
_DRIVER_CALLS = (
    *cuda_kernel.DRIVER_CALLS,
    "cuInit",
    "cuDeviceGetAttribute",
    "cuDevicePrimaryCtxGetState",
    "cuDevicePrimaryCtxRetain",
    "cuLibraryLoadData",
    "cuLibraryGetKernel",
)
_INACTIVE_CONTEXT = 2**64 - 1  # differs from every context handle, and from null
_MAX_DEVICE_COUNT = 256
_MUTEX_WORD_COUNT = 8  # enough for every system's mutex
# Constants of the driver API.
_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
_NO_BINARY_FOR_GPU, _JIT_COMPILER_NOT_FOUND, _UNSUPPORTED_PTX_VERSION = 209, 221, 222
_UNSUPPORTED_RESULTS = (
    cuda_kernel.CAPTURING,
    _NO_BINARY_FOR_GPU,
    _JIT_COMPILER_NOT_FOUND,
    _UNSUPPORTED_PTX_VERSION,
)


class _KernelDescriptor(NamedTuple):
    """The launcher's `handle` argument: what is known of a kernel without a device."""

    kernel: Any  # the CUkernel, or 0 until it is loaded; written under the mutex
    ptx_address: Any
    stride: Any
    max_steps: Any
    blocks_per_multiprocessor: Any


def define_kernel_descriptor(module: Any, spec: KernelSpec) -> Any:
    """Embed the PTX of `spec` in `module`, and return the global that describes it."""
    code = bytearray(compile_ptx(spec, _ARCHITECTURE) + b"\0")
    ptx = define_global(module, "ptx", ir.ArrayType(U8.to_llvm(), len(code))(code))
    descriptor = _KernelDescriptor(0, ptx, *cuda_kernel.select_grid_shape(spec, _ARCHITECTURE))
    return define_words(module, "kernel_descriptor", descriptor, is_constant=False)


def _get_function_table() -> Buffer:
    return get_static_words("driver_functions", len(_DRIVER_CALLS))


def _call_driver(name: str, *arguments: Value | int) -> Value:
    """Emit a driver call, and return its CUresult."""
    values = (constant(x, U64) if isinstance(x, int) else x for x in arguments)
    address = _get_function_table().load_value(_DRIVER_CALLS.index(name))
    return call_address(address, *values).convert_to(U32).convert_to(U64)


def _check_driver_result(result: Value) -> None:
    with emit_if(result != 0, likely=False):
        return_unless(reduce(or_, (result == x for x in _UNSUPPORTED_RESULTS)), Status.INTERNAL)
        emit_return(Status.UNSUPPORTED)


def _query_driver(name: str, *arguments: Value | int) -> Value:
    """Emit a driver call whose first parameter is its result, and a return if the call fails."""
    output = Buffer.allocate_on_stack(U64, 1)
    output.store_value(0, constant(0, U64))
    _check_driver_result(_call_driver(name, output.get_address(), *arguments))
    return output.load_value(0)


def _load_driver() -> None:
    """Emit the one-time loading of libcuda. The caller must hold the mutex."""
    is_loaded, functions = get_static_words("is_driver_loaded", 1), _get_function_table()
    zero, version = constant(0, U64), constant(driver.API_VERSION, U64)
    with emit_if(is_loaded.load_value(0) == 0, likely=False):
        abi = get_target_cpu().abi
        library_name = get_string_address(abi.cuda_driver_name)
        flags = (constant(flag, U64) for flag in abi.open_library_flags)
        library = call_function(abi.open_library_function, library_name, *flags)
        return_unless(library != 0, Status.UNSUPPORTED)
        resolver_name = get_string_address("cuGetProcAddress_v2")
        resolver = call_function(abi.find_symbol_function, library, resolver_name)
        return_unless(resolver != 0, Status.UNSUPPORTED)
        for index, name in enumerate(_DRIVER_CALLS):
            name_address = get_string_address(name)
            result_address = functions.get_address() + 8 * index
            call_address(resolver, name_address, result_address, version, zero, zero)
            return_unless(functions.load_value(index) != 0, Status.UNSUPPORTED)
        return_unless(_call_driver("cuInit", 0) == 0, Status.UNSUPPORTED)
        is_loaded.store_value(0, constant(1, U64))


def _get_primary_context(device: Value, out: Value) -> Value:
    """Return the primary context of `device`, which stays retained until the process ends.

    If it is inactive and another context owns address `out`, return `_INACTIVE_CONTEXT` instead of
    creating it. Threads that race here store the same handle.
    """
    contexts = get_static_words("primary_contexts", _MAX_DEVICE_COUNT)
    return_unless(device < _MAX_DEVICE_COUNT, Status.UNSUPPORTED)
    with emit_if(contexts.load_value(device) == 0):
        flags, is_active = Buffer.allocate_on_stack(U32, 1), Buffer.allocate_on_stack(U32, 1)
        result = _call_driver(
            "cuDevicePrimaryCtxGetState", device, flags.get_address(), is_active.get_address()
        )
        return_unless(result == 0, Status.INTERNAL)
        owner = _query_driver("cuPointerGetAttribute", driver.POINTER_ATTRIBUTE_CONTEXT, out)
        with emit_if((is_active.load_value(0) != 0) | (owner == 0)):
            contexts.store_value(device, _query_driver("cuDevicePrimaryCtxRetain", device))
    context = contexts.load_value(device)
    return where(context == 0, context.make_constant(_INACTIVE_CONTEXT), context)


def _get_memory_device(address: Value, cuda_stream: Value) -> Value:
    """Return the ordinal of the device that holds `address`."""
    device = Buffer.allocate_on_stack(U32, 1)
    result = _call_driver(
        "cuPointerGetAttribute", device.get_address(), _POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    with emit_if(result != 0):
        # Memory that is allocated during a capture is not mapped until the graph is launched.
        is_capturing = cuda_kernel.is_stream_capturing(cuda_stream, _call_driver)
        return_unless(~is_capturing, Status.UNSUPPORTED)
        emit_return(Status.INVALID)
    return device.load_value(0).convert_to(U64)


@contextmanager
def _hold_mutex() -> Iterator[None]:
    """The `with` block must not emit a return."""
    mutex = get_static_words("mutex", _MUTEX_WORD_COUNT).get_address()
    call_function(get_target_cpu().abi.lock_function, mutex)
    yield
    call_function(get_target_cpu().abi.unlock_function, mutex)


def _load_descriptor(address: Value) -> _KernelDescriptor:
    return _KernelDescriptor(*load_words(address, len(_KernelDescriptor._fields)))


def _emit_kernel_loader(module: Any) -> None:
    """Define load_driver() and load_kernel(descriptor), which return a `Status`."""
    with define_function(module, "compile_kernel", 1) as (address,):
        ptx_address = _load_descriptor(address).ptx_address
        library = _query_driver("cuLibraryLoadData", ptx_address, 0, 0, 0, 0, 0, 0)
        kernel_name = get_string_address("fill")
        kernel = _query_driver("cuLibraryGetKernel", library, kernel_name)
        store_value(address + 8 * _KernelDescriptor._fields.index("kernel"), kernel)
        emit_return(Status.SUCCESS)

    with define_function(module, "load_driver", 0):
        _load_driver()
        emit_return(Status.SUCCESS)

    with define_function(module, "load_kernel", 1) as (address,):
        return_if_failed(call_function("load_driver"))
        return_unless(_load_descriptor(address).kernel == 0, Status.SUCCESS)
        with cuda_kernel.emit_relaxed_capture_mode(_call_driver):
            status = call_function("compile_kernel", address)
        emit_return(status)


def emit_cuda_launcher(module: Any) -> None:
    """Define `execute_plan`'s launcher for CUDA entry points, and their check of an address."""
    _emit_kernel_loader(module)
    with define_function(module, ADDRESS_CHECK_NAME, 2) as (address, cuda_stream):
        with _hold_mutex():
            status = call_function("load_driver")
        return_if_failed(status)
        _get_memory_device(address, cuda_stream)
        emit_return(Status.SUCCESS)

    with define_function(module, LAUNCHER_NAME, 3) as (block, descriptor_address, cuda_stream):
        with _hold_mutex():
            status = call_function("load_kernel", descriptor_address)
        return_if_failed(status)
        descriptor = _load_descriptor(descriptor_address)
        out = load_value(block + 8 * len(Header._fields), U64)
        device = _get_memory_device(out, cuda_stream)
        primary_context = _get_primary_context(device, out)
        multiprocessor_count = _query_driver(
            "cuDeviceGetAttribute", _DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device
        )
        handle = cuda_kernel.KernelHandle(
            kernel=descriptor.kernel,
            primary_context=primary_context,
            device=device,
            stride=descriptor.stride,
            full_grid_size=multiprocessor_count * descriptor.blocks_per_multiprocessor,
            max_steps=descriptor.max_steps,
            is_capturable=constant(0, U64),
        )
        _check_driver_result(cuda_kernel.emit_launch(block, handle, cuda_stream, _call_driver))
        emit_return(Status.SUCCESS)
