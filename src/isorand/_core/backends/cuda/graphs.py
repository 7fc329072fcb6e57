"""Resources that must outlive a call captured in a CUDA graph: objects and generator state."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.functions import define_function, emit_return
from isorand._core.backends.cpu.native import link_function, make_immortal
from isorand._core.backends.cuda import driver
from isorand._core.dsl import U64, constant
from isorand._core.dsl.memory import store_value

STATE_SLOT_BYTES = 32
_SLAB_BYTES = 2**16

# Each resource has a flag that the driver clears when the last copy of its graph is destroyed.
_retained_resources: dict[int, tuple[ctypes.c_uint64, object]] = make_immortal({})
_free_state_slots: defaultdict[int, Iterator[int]] = defaultdict(lambda: iter(()))


@memoize_compilation
def _compile_destructor() -> int:
    """Return the address of a native function that zeroes the uint64 at its argument.

    The driver calls it on an internal thread, where Python code could deadlock.
    """

    def emit_module() -> ir.Module:
        module = ir.Module()
        with define_function(module, "run", 1) as (flag_address,):
            store_value(flag_address, constant(0, U64), align=8)
            emit_return(0)
        return module

    return link_function(emit_module)


def retain_graph_resource(bound_stream: driver.CudaStream, resource: object) -> None:
    """Keep `resource` alive for the lifetime of the graph being captured on `bound_stream`."""
    release_expired_objects()
    api: Any = driver.get_api()
    is_alive = ctypes.c_uint64(1)
    _retained_resources[id(is_alive)] = is_alive, resource
    with bound_stream.activate_context():
        status, _, _, graph, *_ = api.cuStreamGetCaptureInfo(bound_stream.cuda_stream)
        driver.check_status(status, "cuStreamGetCaptureInfo")
        flags = api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        user_object = driver.call_api(
            "cuUserObjectCreate", ctypes.addressof(is_alive), _compile_destructor(), 1, flags
        )
        move_flag = api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
        driver.call_api("cuGraphRetainUserObject", graph, user_object, 1, move_flag)


def get_capture_id(cuda_stream: int) -> int:
    """Return the unique number of the capture on `cuda_stream`, which must have one."""
    api: Any = driver.get_api()
    status, _, capture_id, *_ = api.cuStreamGetCaptureInfo(cuda_stream)
    driver.check_status(status, "cuStreamGetCaptureInfo")
    return int(capture_id)


def is_graph_allocation(address: int) -> bool:
    """Return whether a stream-ordered allocator made `address` in the current capture.

    Such memory belongs to the graph, which maps it at each launch. It must not be retained: a graph
    with an allocation node but no free node cannot be launched twice.
    """
    return driver.get_pointer_device(address) is None


def release_expired_objects() -> None:
    """Release the resources of graphs that have been destroyed."""
    # The resources' finalizers free GPU memory, possibly during a capture.
    with driver.use_relaxed_capture_mode():
        expired_keys = [
            key for key, (is_alive, _) in list(_retained_resources.items()) if not is_alive.value
        ]
        for key in expired_keys:
            _retained_resources.pop(key, None)


@memoize_compilation
def get_auxiliary_stream(context: int) -> driver.CudaStream:
    """Return a non-blocking stream of `context` that is never captured."""
    with driver.CudaStream(context, 0).activate_context(), driver.use_relaxed_capture_mode():
        flags = driver.get_api().CUstream_flags.CU_STREAM_NON_BLOCKING
        return driver.CudaStream(context, int(driver.call_api("cuStreamCreate", flags)))


def allocate_state_slot(context: int) -> int:
    """Return the address of `STATE_SLOT_BYTES` bytes of device memory.

    Slots are never reused, because enqueued kernels may outlive the slot's owner.
    """
    while (address := next(_free_state_slots[context], None)) is None:
        with driver.CudaStream(context, 0).activate_context(), driver.use_relaxed_capture_mode():
            slab = int(driver.call_api("cuMemAlloc", _SLAB_BYTES))
        _free_state_slots[context] = iter(range(slab, slab + _SLAB_BYTES, STATE_SLOT_BYTES))
    return address
