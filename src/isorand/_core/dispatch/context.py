"""`ExecutionContext`: the array library, device and CUDA stream of one call."""

from importlib import import_module
from typing import NamedTuple

from isorand._core import arrays
from isorand._core.arrays.adapter import ArrayAdapter
from isorand._core.arrays.capture import is_any_library_capturing
from isorand._core.arrays.placement import ArrayPlacement, get_placement, get_stream_handle
from isorand._core.arrays.transfers import bind_stream
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.backends.cuda import driver
from isorand._core.operations.indexing import is_contiguous
from isorand._core.runtime.generator_state import GeneratorState
from isorand.errors import CaptureError
from isorand.typing import Array, CudaStreamLike


class ExecutionContext(NamedTuple):
    placement: ArrayPlacement
    cuda_stream: int
    is_stream_explicit: bool
    output_view: ArrayView | None  # of the caller's `out`

    @classmethod
    def from_arguments(
        cls,
        state: GeneratorState,
        out: Array | None,
        cuda_stream: CudaStreamLike,
        placement: ArrayPlacement | None = None,
        is_output_opaque: bool = False,
        is_stateless: bool = False,
    ) -> "ExecutionContext":
        """`out` decides the placement; without it `placement` does, or else the settings."""
        state.require_host_keys()
        handle = None if cuda_stream is None else get_stream_handle(cuda_stream)
        view = None
        if out is None:
            placement = placement or get_placement(*state.settings[:2])
            if not is_stateless:
                placement.adapter.require_eager_execution(state.seeding_token)
        else:
            adapter = arrays.get_array_adapter(out)
            if adapter is None:
                raise TypeError(f"out must be an array; got {type(out).__name__}")
            if not is_stateless:
                adapter.require_eager_execution(state.seeding_token)
            view = _create_output_view(adapter, out, handle, is_output_opaque)
            placement = ArrayPlacement(adapter, view.device)
        if state.uses_jax and not is_stateless:  # `out` or the items may be another library's
            jax_adapter = import_module("isorand._core.arrays.jax_adapter")
            jax_adapter.require_seeding_trace(state.seeding_trace)
        return cls(placement, _select_stream(placement, view, handle), handle is not None, view)


def _create_output_view(
    adapter: ArrayAdapter, out: Array | None, handle: int | None, is_opaque: bool
) -> ArrayView:
    if is_opaque:
        adapter.validate_shuffle_input(out, "x")
        view = adapter.create_byte_view(out)
        assert view is not None  # the caller has checked
    else:
        view = adapter.create_view(out, "out", handle)
        adapter.validate_output(out)
    if not view.writable:
        raise ValueError("out is read-only")
    if view.size and not is_contiguous(view.layout) and view.has_internal_overlap():
        name, axes = ("x", slice(-1)) if is_opaque else ("out", slice(None))
        layout = f"shape {view.shape[axes]}, byte strides {view.strides[axes]}"
        raise ValueError(f"{name} overlaps itself: {layout}")
    return view


def _select_stream(placement: ArrayPlacement, out: ArrayView | None, handle: int | None) -> int:
    adapter, device = placement
    if device == CPU:
        if handle is not None:
            raise ValueError("cuda_stream was given, but the draw is on the cpu")
        return 0
    producer = None if out is None else out.cuda_stream
    if handle is None:
        handle = adapter.get_current_stream(device) if producer is None else producer
        if is_any_library_capturing(device) and not driver.is_capturing(handle):
            raise CaptureError(
                "a CUDA graph is being captured, but this draw would run outside it, only once; "
                "use the capturing library's arrays, or pass cuda_stream"
            )
    elif out is not None and producer is not None and out.size:
        bind_stream(out, handle).wait_for_stream(producer)
    return handle
