"""Converting a caller's parameter to a Python number or an array view."""

import sys
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.placement import ArrayPlacement
from isorand._core.arrays.transfers import transfer_view
from isorand._core.arrays.view import CPU, ArrayView, format_device
from isorand._core.dtypes import BFLOAT16
from isorand._core.validation import format_value, validate_integer

# Larger integers would not fit a kernel's 128 bits. Every constraint rejects far smaller ones.
_MAX_INTEGER = 2**120
_KERNEL_TYPE_CODES = "dfeqQlLiIhHbB?"


class HostSequence(NamedTuple):
    """Numbers that belong to no device, such as a list or a pandas column."""

    array: np.ndarray


def requires_gradient(value: object) -> bool:
    """Return whether `value` is a tensor whose uses autograd is recording."""
    return bool(getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled())


def _contains_gradient(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_contains_gradient, value))
    return requires_gradient(value)


def convert_parameter(value: Any, name: str, is_integer: bool = False) -> Any:
    """Return a Python number, a `HostSequence`, or an array that some adapter can view."""
    if type(value) is (int if is_integer else float) and abs(value) <= _MAX_INTEGER:
        return value
    is_ndarray = type(value) is np.ndarray and value.ndim
    if is_ndarray and value.dtype.char in _KERNEL_TYPE_CODES and value.dtype.isnative:
        return value
    if isinstance(value, HostSequence):
        return value
    if isinstance(value, Number):
        return convert_number(value, name, is_integer)
    if isinstance(value, np.ndarray) or arrays.get_array_adapter(value) is None:
        array = _convert_to_ndarray(value, name, is_integer)
        if not array.ndim:
            return convert_number(array.item(), name, is_integer)
        return array if isinstance(value, np.ndarray) else HostSequence(array)
    if requires_gradient(value):
        raise ValueError(
            f"{name} requires grad, but this call has no derivative with respect to it; pass "
            f"{name}.detach(), or call it under torch.no_grad()"
        )
    if getattr(value, "ndim", None) == 0 and getattr(value, "is_cpu", False):
        arrays.load_adapter("torch").require_concrete(value, name)
        return convert_number(value.item(), name, is_integer)
    return value


def convert_scalar(value: object, name: str) -> float:
    """Convert a real parameter that cannot be an array."""
    value = convert_parameter(value, name)
    if not isinstance(value, float):
        raise TypeError(f"{name} must be one number; got an array")
    return value


def convert_number(value: Any, name: str, is_integer: bool) -> float:
    if is_integer:
        return validate_integer(value, name, -_MAX_INTEGER, _MAX_INTEGER)
    if isinstance(value, complex | np.complexfloating):
        raise TypeError(f"{name} must be real; got {value}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite in float64; got a larger number") from None


def _convert_to_ndarray(value: object, name: str, is_integer: bool) -> np.ndarray:
    """Return an array of a dtype that kernels can read, without a copy if `value` is one."""
    if hasattr(value, "_mask") and np.any(value._mask):
        raise ValueError(f"{name} has masked entries")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None
    except (RuntimeError, TypeError):  # from PyTorch, for a CPU and a CUDA tensor
        if not _contains_gradient(value):
            raise
        raise ValueError(
            f"{name} is a sequence with a tensor that requires grad; combine its elements with "
            "torch.stack, or detach them"
        ) from None
    # NumPy converts a mix of large and small integers to float64, which may round them.
    may_be_rounded = is_integer and isinstance(value, list | tuple) and array.dtype.kind == "f"
    if array.dtype.kind == "O" or may_be_rounded:
        return _convert_objects(np.asarray(value, object), name, is_integer)
    if array.dtype.kind not in "fiub" and array.dtype.name != BFLOAT16.name:
        raise TypeError(f"{name} must be real numbers; got {format_value(value)}")
    if array.dtype.itemsize > 8:
        return _convert_longdouble(array, name, is_integer)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _convert_longdouble(array: np.ndarray, name: str, is_integer: bool) -> np.ndarray:
    """Convert exactly for an integer parameter, and otherwise to float64."""
    if not is_integer:
        with np.errstate(over="ignore", under="ignore"):  # the constraints check the result
            return array.astype(np.float64)
    if (array == np.floor(array)).all():
        for dtype, start, stop in ((np.int64, -(2.0**63), 2.0**63), (np.uint64, 0.0, 2.0**64)):
            if ((array >= start) & (array < stop)).all():
                return array.astype(dtype)
    return _convert_objects(array.astype(object), name, is_integer)


def _convert_objects(objects: np.ndarray, name: str, is_integer: bool) -> np.ndarray:
    items = [item[()] if isinstance(item, np.ndarray) else item for item in objects.flat]
    for item in items:
        if not isinstance(item, Number):
            raise TypeError(f"{name} must be real numbers; got {format_value(item)}")
    numbers = [convert_number(item, name, is_integer) for item in items]
    for dtype in (np.int64, np.uint64, np.float64) if is_integer else (np.float64,):
        with suppress(OverflowError):
            array = np.array(numbers, dtype)
            if not is_integer or array.tolist() == numbers:
                return array.reshape(objects.shape)
    raise ValueError(f"the entries of {name} must all fit int64 or all fit uint64")


def create_parameter_view(
    value: object, name: str, placement: ArrayPlacement, cuda_stream: int, is_stream_explicit: bool
) -> ArrayView:
    """Return a view on the draw's device, with its pending work ordered before `cuda_stream`.

    With `is_stream_explicit`, the caller orders that stream with a library's current one.
    """
    if isinstance(value, HostSequence):
        contiguous = np.ascontiguousarray(value.array)
        value = arrays.load_adapter("numpy").create_view(contiguous, name, None)
    if isinstance(value, ArrayView):
        return transfer_view(value, placement, cuda_stream)
    adapter = arrays.get_array_adapter(value)
    assert adapter is not None
    view = adapter.create_view(value, name, cuda_stream)
    # An empty array has no address from which to determine its GPU.
    if view.device != placement.device and (view.size or CPU in (view.device, placement.device)):
        found, expected = format_device(view.device), format_device(placement.device)
        raise ValueError(f"{name} is on {found}, but the draw is on {expected}")
    if view.device != CPU and view.cuda_stream is None and not is_stream_explicit:
        view = view._replace(cuda_stream=adapter.get_current_stream(view.device))
    return transfer_view(view, placement, cuda_stream)
