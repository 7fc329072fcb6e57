"""Copies between devices, and synchronization between CUDA streams."""

import ctypes
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from isorand._core import arrays
from isorand._core.arrays import dlpack
from isorand._core.arrays.placement import ArrayPlacement
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.backends.cuda import driver, graphs
from isorand._core.dtypes import BFLOAT16, FLOAT16, UINT8


def bind_stream(view: ArrayView, cuda_stream: int) -> driver.CudaStream:
    """Return `cuda_stream` with the context in which to access `view`."""
    address = view.address if view.size else 0
    return driver.CudaStream.from_pointer(address, view.device, cuda_stream)


def copy_to_host(view: ArrayView) -> np.ndarray:
    """Copy a contiguous view to a NumPy array of unsigned integers of the same item size."""
    copy = np.empty(view.shape, f"u{view.dtype.itemsize}")
    if view.device == CPU:
        ctypes.memmove(copy.ctypes.data, view.address, copy.nbytes)
    elif copy.size:
        producer = bind_stream(view, view.cuda_stream or 0)
        producer.copy_to_host(copy.ctypes.data, view.address, copy.nbytes)
    return copy


def copy_to_numpy(view: ArrayView) -> np.ndarray:
    """Copy a view with any strides to a NumPy array. 16-bit floats are converted to float32."""
    start, stop = view.layout.byte_bounds
    memory = view._replace(
        address=view.address + start, shape=(stop - start,), dtype=UINT8, cuda_stream=None
    )
    storage_dtype = "u2" if view.dtype is BFLOAT16 else view.dtype.name
    array: np.ndarray = np.ndarray(
        view.shape, storage_dtype, copy_to_host(memory), -start, view.strides
    )
    if view.dtype is BFLOAT16:
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32) if view.dtype is FLOAT16 else array


def copy_array_to_numpy(array: Any, name: str) -> np.ndarray:
    """Return the values of any library's array, after its pending work. They may share memory."""
    adapter = None if isinstance(array, np.ndarray) else arrays.get_array_adapter(array)
    if adapter is None or adapter.is_jax:
        return np.asarray(array)
    view = adapter.create_view(array, name, None)
    if view.device != CPU:
        bind_stream(view, view.cuda_stream or adapter.get_current_stream(view.device)).synchronize()
    return copy_to_numpy(view)


def retain_for_graph_replay(view: ArrayView, cuda_stream: int, *other_resources: object) -> None:
    """Keep internal buffers alive for the graph, if any, that `cuda_stream` is capturing.

    The user has no reference to these buffers, and so cannot keep them alive.
    """
    if view.device != CPU and driver.is_capturing(cuda_stream):
        retained = [item for item in (view, *other_resources) if not _is_graph_allocation(item)]
        graphs.retain_graph_resource(bind_stream(view, cuda_stream), retained)


def _is_graph_allocation(item: object) -> bool:
    if not isinstance(item, ArrayView) or item.device == CPU:
        return False
    return graphs.is_graph_allocation(item.address)


def retain_current_stream(view: ArrayView) -> None:
    """Keep the current CUDA stream alive for as long as `view.owner`, which stores its handle.

    CuPy destroys a stream together with its Python object. PyTorch never destroys its streams.
    """
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(view.owner, cupy.ndarray):
        # The finalizer does nothing but hold a reference to its argument.
        weakref.finalize(view.owner, id, cupy.cuda.get_current_stream(view.device))


def allocate_workspace(size: int, placement: ArrayPlacement, cuda_stream: int) -> ArrayView:
    view = placement.adapter.allocate_array((size,), UINT8, placement.device, cuda_stream)
    retain_for_graph_replay(view, cuda_stream)
    return view


def synchronize_producer_streams(operands: Iterable[object], cuda_stream: int) -> None:
    """Prevent the producers of `operands` from reusing them before `cuda_stream` has read them."""
    for view in operands:
        if not isinstance(view, ArrayView) or view.device == CPU:
            continue
        is_dlpack_import = isinstance(view.owner, dlpack.CapsuleOwner)
        has_other_producer = is_dlpack_import or view.cuda_stream not in (None, cuda_stream)
        # The caller of a graph replay is responsible for its arrays' lifetime and ordering.
        if has_other_producer and view.size and not driver.is_capturing(cuda_stream):
            if is_dlpack_import:
                bind_stream(view, cuda_stream).synchronize()
            else:
                bind_stream(view, view.cuda_stream or 0).wait_for_stream(cuda_stream)


def transfer_view(view: ArrayView, destination: ArrayPlacement, cuda_stream: int) -> ArrayView:
    """Return `view` ready for use on `cuda_stream` at `destination`.

    A view on another device is copied, and must be contiguous.
    """
    if view.device == destination.device or not view.size:
        if view.device != CPU and view.size and view.cuda_stream not in (None, cuda_stream):
            bind_stream(view, cuda_stream).wait_for_stream(view.cuda_stream or 0)
        return view
    content = copy_to_host(view)
    if destination.device == CPU:
        return view._replace(
            address=content.ctypes.data, device=CPU, owner=content, cuda_stream=None
        )
    # Allocate bytes, because the array library may not support the dtype.
    copy = destination.adapter.allocate_array(
        (content.nbytes,), UINT8, destination.device, cuda_stream
    )
    data = content.tobytes()
    view = view._replace(
        address=copy.address, device=destination.device, owner=copy.owner, cuda_stream=None
    )
    bind_stream(view, cuda_stream).copy_to_device(view.address, data)
    retain_for_graph_replay(view, cuda_stream, data)
    return view
