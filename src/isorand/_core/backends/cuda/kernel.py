"""The CUDA target: PTX loaded by the driver, and the host code that launches it."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.functions import define_function, emit_return, load_words
from isorand._core.backends.cpu.native import link_function, make_immortal
from isorand._core.backends.cuda import driver
from isorand._core.backends.cuda.ptx import compile_ptx
from isorand._core.backends.cuda.target import (
    CudaTarget,
    select_ptx_architecture,
    uses_shared_tables,
)
from isorand._core.dsl import (
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    get_current_trace,
    minimum,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value, store_value
from isorand._core.engines.registry import ENGINES
from isorand._core.kernels.argument_block import ElementwiseKernelSpec, Header, pack_words
from isorand._core.kernels.target import BLOCK_SIZE
from isorand._core.kernels.tracing import CustomKernelSpec, IndirectStateKernel, KernelSpec

# Six blocks fill a multiprocessor in whole waves, whether two, three or six are resident at once.
_BLOCKS_PER_MULTIPROCESSOR = 6
_REGISTERS_PER_MULTIPROCESSOR, _REGISTER_GRANULE = 2**16, 8  # on every supported GPU
GUIDE_TABLE_BLOCKS = 2  # only as many as are resident, since each builds its own tables
# Steps for each thread: enough to amortize a block's set-up, which is nothing, copying tables or
# building them. With more, the last blocks finish further apart. A block's items must fit 32 bits.
_DEFAULT_STEPS, _SHARED_TABLE_STEPS, _GUIDE_TABLE_STEPS = 16, 32, 2**16
# A fallback overwrites one element, which is cheap only while its tile is still in the L2 cache.
_WIDE_OUTPUT_STEPS, _STORE_BOUND_STEPS = 16, 8
_STREAMING_STEPS = 2  # memory is fastest when all blocks read nearby addresses
CAPTURING = 2**32  # a status that the driver never gives
DRIVER_CALLS = (
    "cuPointerGetAttribute",
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuStreamIsCapturing",
    "cuLaunchKernel",
    "cuThreadExchangeStreamCaptureMode",
)


class KernelHandle(NamedTuple):
    kernel: Any
    primary_context: Any
    device: Any  # the ordinal
    stride: Any  # work items that a block takes in one step
    full_grid_size: Any
    max_steps: Any
    is_capturable: Any  # whether it may be captured in a CUDA graph


def _call_linked_driver(name: str, *arguments: Value) -> Value:
    return Value(
        get_current_trace().call_function(name, U32.to_llvm(), [value.ir for value in arguments]),
        U32,
    ).convert_to(U64)


def _distribute_work_items(block: Value, handle: KernelHandle) -> Value:
    """Set the header's `items_per_worker` if it is 0, and return the number of thread blocks."""
    item_count, requested = (
        load_value(block + 8 * Header._fields.index(x), U64)
        for x in ("work_item_count", "items_per_worker")
    )
    # The steps are divided evenly among the fewest waves of `full_grid_size` blocks.
    total_steps = (item_count - 1) // (handle.stride * handle.full_grid_size) + 1
    wave_count = (total_steps - 1) // handle.max_steps + 1
    steps = (total_steps - 1) // wave_count + 1
    items_per_block = where(requested == 0, steps * handle.stride, requested)
    store_value(block + 8 * Header._fields.index("items_per_worker"), items_per_block)
    # The driver rejects a grid of 2^31. A larger one would be truncated to 32 bits, and skip work.
    return minimum((item_count + items_per_block - 1) // items_per_block, 2**31)


def _query_driver(call: Callable[..., Value], name: str, *arguments: Value) -> Value:
    """Emit a driver call whose first parameter is its result. The result is 0 if the call fails."""
    result = Buffer.allocate_on_stack(U64, 1)
    result.store_value(0, constant(0, U64))
    call(name, result.get_address(), *arguments)
    return result.load_value(0)


def is_stream_capturing(cuda_stream: Value, call: Callable[..., Value]) -> Value:
    """Emit `driver.is_capturing`. The legacy default stream cannot capture, and needs no call."""
    capture_status = Buffer.allocate_on_stack(U64, 1)
    capture_status.store_value(0, constant(0, U64))
    with emit_if(cuda_stream > driver.LEGACY_STREAM):
        call("cuStreamIsCapturing", cuda_stream, capture_status.get_address())
    return capture_status.load_value(0) != 0


@contextmanager
def emit_relaxed_capture_mode(call: Callable[..., Value]) -> Iterator[None]:
    """Emit `driver.use_relaxed_capture_mode`. The `with` block must not emit a return."""
    mode = Buffer.allocate_on_stack(U32, 1)
    mode.store_value(0, constant(driver.RELAXED_CAPTURE_MODE, U32))
    call("cuThreadExchangeStreamCaptureMode", mode.get_address())
    yield
    call("cuThreadExchangeStreamCaptureMode", mode.get_address())


def _select_context(
    out: Value,
    handle: KernelHandle,
    cuda_stream: Value,
    current_context: Value,
    call: Callable[..., Value],
) -> Value:
    """Emit the choice of the context for a launch that writes to address `out`.

    Memory of a non-primary context uses that context. Other memory uses `current_context` if that
    is on the same device and can address it, because the caller's default streams are those of
    `current_context`, which may be a green context. Otherwise it uses the primary context.
    `driver.CudaStream.from_pointer` applies the same rule.
    """

    def get_pointer_attribute(attribute: int) -> Value:
        return _query_driver(call, "cuPointerGetAttribute", constant(attribute, U32), out)

    primary = handle.primary_context
    context = Variable.from_value(primary)
    # A kernel on a non-default stream runs in that stream's context, whichever one is current.
    with emit_if((cuda_stream <= driver.PER_THREAD_STREAM) | (current_context != primary)):
        # The context is 0 for pooled or graph memory.
        owner = get_pointer_attribute(driver.POINTER_ATTRIBUTE_CONTEXT)
        has_other_owner = (owner != 0) & (owner != primary)
        context.set_value(where(has_other_owner, owner, primary))
        is_candidate = ~has_other_owner & (current_context != 0) & (current_context != primary)
        with emit_if(is_candidate, likely=False):
            is_same_device = _query_driver(call, "cuCtxGetDevice") == handle.device
            with emit_if(is_same_device):
                device_address = get_pointer_attribute(driver.POINTER_ATTRIBUTE_DEVICE_ADDRESS)
                context.set_value(
                    where((owner == 0) | (device_address != 0), current_context, primary)
                )
    return context.get_value()


def emit_launch(
    block: Value,
    handle: KernelHandle,
    cuda_stream: Value,
    call: Callable[..., Value],
    waits: bool = False,
) -> Value:
    """Emit a launch, and return its CUresult. `call(name, *arguments)` emits a driver call."""
    pointer, zero, one = Buffer.allocate_on_stack(U64, 1), constant(0, U64), constant(1, U32)
    out = load_value(block + 8 * len(Header._fields), U64)
    current_context = _query_driver(call, "cuCtxGetCurrent")
    context = _select_context(out, handle, cuda_stream, current_context, call)
    needs_switch = context != current_context
    status = Variable.from_value(zero)
    with emit_if(needs_switch):
        status.set_value(call("cuCtxPushCurrent", context))
    with emit_if(status.get_value() == 0):
        status.set_value(CAPTURING)
        with emit_if(
            ~is_stream_capturing(cuda_stream, call) | ((handle.is_capturable != 0) & (not waits))
        ):
            grid = (_distribute_work_items(block, handle).convert_to(U32), one, one)
            block_shape, dynamic_memory = (
                (one.make_constant(BLOCK_SIZE), one, one),
                one.make_constant(0),
            )
            pointer.store_value(0, block)
            options = (dynamic_memory, cuda_stream, pointer.get_address(), zero)
            status.set_value(call("cuLaunchKernel", handle.kernel, *grid, *block_shape, *options))
            if waits:
                with emit_if(status.get_value() == 0), emit_relaxed_capture_mode(call):
                    status.set_value(call("cuStreamSynchronize", cuda_stream))
        with emit_if(needs_switch):
            call("cuCtxPopCurrent", pointer.get_address())
    return status.get_value()


def emit_launcher_module(waits: bool = False) -> ir.Module:
    """run(block, handle, cuda_stream), which returns a CUresult."""
    module = ir.Module()
    with define_function(module, "run", 3) as (block, fields, cuda_stream):
        handle = KernelHandle(*load_words(fields, len(KernelHandle._fields)))
        emit_return(emit_launch(block, handle, cuda_stream, _call_linked_driver, waits))
    return module


@memoize_compilation
def load_launcher(waits: bool) -> int:
    """Return the address of `emit_launcher_module`'s function."""
    names = (*DRIVER_CALLS, "cuStreamSynchronize")
    imports = {name: driver.get_function_address(name) for name in names}
    return link_function(partial(emit_launcher_module, waits), imports)


@memoize_compilation
def _load_ptx(spec: KernelSpec, architecture: int) -> int:
    """Return a CUkernel, which is valid in every context."""
    code = compile_ptx(spec, architecture) + b"\0"
    with driver.use_relaxed_capture_mode():
        library = driver.call_api("cuLibraryLoadData", code, None, None, 0, None, None, 0)
        return int(driver.call_api("cuLibraryGetKernel", library, b"fill"))


def _count_shared_table_steps(spec: ElementwiseKernelSpec) -> int:
    has_wide_fallbacks = spec.distribution.fallback_source and spec.out.dtype.itemsize == 8
    if not has_wide_fallbacks or ENGINES[spec.engine].uses_aes:  # AES has a long set-up
        return _SHARED_TABLE_STEPS
    is_store_bound = spec.distribution.is_store_bound and not spec.has_batched_keys
    return _STORE_BOUND_STEPS if is_store_bound else _WIDE_OUTPUT_STEPS


def select_grid_shape(spec: KernelSpec, architecture: int) -> tuple[int, int, int]:
    """Return a handle's `stride` and `max_steps`, and the blocks for each multiprocessor."""
    inner = spec.spec if isinstance(spec, IndirectStateKernel) else spec
    if not isinstance(inner, ElementwiseKernelSpec):
        return BLOCK_SIZE, _DEFAULT_STEPS, _BLOCKS_PER_MULTIPROCESSOR
    tiling, steps = CudaTarget(architecture).get_tiling_config(inner), _DEFAULT_STEPS
    if inner.distribution.has_variable_cost:
        steps = 1  # a step far outlasts a block's set-up
    elif inner.uses_guide_table:
        steps = _GUIDE_TABLE_STEPS
    elif uses_shared_tables(compile_ptx(spec, architecture).decode()):
        steps = _count_shared_table_steps(inner)
    elif inner.is_load_heavy:
        steps = _STREAMING_STEPS
    stride = tiling.tile_size if inner.uses_transposed_indexer else tiling.stride
    block_count = GUIDE_TABLE_BLOCKS if inner.uses_guide_table else _BLOCKS_PER_MULTIPROCESSOR
    return stride, -(-steps * tiling.stride // stride), block_count


def _count_resident_blocks(kernel: int, device: int) -> int:
    """Return the number of blocks for which a multiprocessor has registers."""
    register_count = driver.get_register_count(kernel, device)
    register_count += -register_count % _REGISTER_GRANULE
    return _REGISTERS_PER_MULTIPROCESSOR // (BLOCK_SIZE * register_count)


@memoize_compilation
def load_kernel(spec: KernelSpec, device: int) -> int:
    """Return the address of the kernel's `KernelHandle`."""
    architecture = select_ptx_architecture(driver.get_compute_capability(device))
    stride, max_steps, block_count = select_grid_shape(spec, architecture)
    kernel = _load_ptx(spec, architecture)
    # A block waits for its slowest fallback, so a small draw is fastest as a single wave.
    block_count = min(block_count, _count_resident_blocks(kernel, device))
    handle = KernelHandle(
        kernel,
        driver.get_primary_context(device),
        device,
        stride,
        driver.get_multiprocessor_count(device) * block_count,
        max_steps,
        isinstance(spec, IndirectStateKernel)
        or (isinstance(spec, CustomKernelSpec) and not spec.is_random),
    )
    return ctypes.addressof(make_immortal(ctypes.create_string_buffer(pack_words(handle))))
