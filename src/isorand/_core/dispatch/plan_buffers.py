"""Validating the `out` and `workspace` of `Plan.run`."""

from collections.abc import Mapping
from math import prod

from isorand._core import arrays
from isorand._core.arrays.view import ArrayView, format_device
from isorand._core.operations.indexing import is_contiguous
from isorand._core.runtime.launch_plan import WORKSPACE_ALIGNMENT, OutputSpec
from isorand.errors import BufferTooSmallError, InvalidProblemError


def _create_view(array: object, name: str, device: int, cuda_stream: int | None) -> ArrayView:
    adapter = arrays.get_array_adapter(array)
    if adapter is None:
        raise InvalidProblemError(f"{name} must be an array; got {type(array).__name__}")
    view = adapter.create_view(array, name, cuda_stream)
    if view.device != device:
        found, expected = format_device(view.device), format_device(device)
        raise InvalidProblemError(f"{name} is on {found}, but the plan is for {expected}")
    return view


def validate_plan_output(
    out: object, output: OutputSpec, device: int, cuda_stream: int | None
) -> ArrayView:
    view = _create_view(out, "out", device, cuda_stream)
    if view.dtype is not output.dtype:
        raise InvalidProblemError(f"out has dtype {view.dtype}, but the plan has {output.dtype}")
    if view.shape != output.shape:
        error_class = BufferTooSmallError if view.size < prod(output.shape) else InvalidProblemError
        raise error_class(f"out has shape {view.shape}, but the plan has {output.shape}")
    return view


def validate_workspace(
    workspace: object,
    required_size: int,
    out: ArrayView,
    cuda_stream: int | None,
    inputs: Mapping[str, ArrayView],
) -> ArrayView | None:
    requirement = f"the plan needs a workspace of {required_size} bytes"
    if workspace is None:
        if required_size:
            raise BufferTooSmallError(f"{requirement}; got none")
        return None
    view = _create_view(workspace, "workspace", out.device, cuda_stream)
    if (size := view.size * view.dtype.itemsize) < required_size:
        raise BufferTooSmallError(f"{requirement}; got {size}")
    if not view.writable or (size and not is_contiguous(view.layout)):
        raise InvalidProblemError("workspace must be writable and contiguous")
    if required_size and view.address % WORKSPACE_ALIGNMENT:
        raise InvalidProblemError(f"workspace must be aligned to {WORKSPACE_ALIGNMENT} bytes")
    for name, other in {"out": out, **inputs}.items():
        if required_size and view.overlaps_with(other):
            raise InvalidProblemError(f"workspace overlaps {name}")
    return view
