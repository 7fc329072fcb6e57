"""The library and device of new arrays, from the `xp`, `device` and `cuda_stream` arguments."""

import operator
import re
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from isorand._core import arrays
from isorand._core.arrays.adapter import ArrayAdapter
from isorand._core.arrays.numpy_adapter import to_numpy_dtype
from isorand._core.arrays.view import CPU, format_device
from isorand._core.backends.cuda import driver
from isorand._core.dtypes import DTYPES_BY_NAME
from isorand._core.validation import validate_integer
from isorand.errors import DeviceError


class ArrayPlacement(NamedTuple):
    adapter: ArrayAdapter
    device: int


def resolve_device(xp: str, device: object) -> int:
    """Return the ordinal of an existing device. None and "cuda" follow the library's default."""
    if xp == "jax.numpy":
        device = import_module("isorand._core.arrays.jax_adapter").normalize_device(device)
    if device is None:
        device = {"numpy": "cpu", "cupy": "cuda"}.get(xp) or import_module(xp).get_default_device()
    label = f"cuda:{device.id}" if hasattr(device, "id") else str(device).strip().lower()
    match = re.fullmatch(r"(cpu)(?::0)?|cuda|(?:cuda:)?(\d+)", label)
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N'; got {device!r}")
    if match[1]:
        if xp == "cupy":
            raise ValueError("device must be a CUDA device for xp=cupy; got 'cpu'")
        return CPU
    device_count = driver.get_device_count()
    if xp == "torch" and not import_module(xp).cuda.is_available():
        raise DeviceError("device 'cuda' with xp=torch needs a build of PyTorch with CUDA")
    if match[2] is None:
        return (
            int(import_module(xp).cuda.current_device())
            if xp == "torch"
            else driver.get_current_device()
        )
    if int(match[2]) >= device_count:
        raise ValueError(
            f"device {format_device(int(match[2]))} does not exist; GPUs: {device_count}"
        )
    return int(match[2])


def get_library_name(xp: str, device: object) -> str:
    """Return the argument of `load_adapter`: "jax.numpy:N" for one of several JAX CPU devices."""
    if xp != "jax.numpy":
        return xp
    return str(import_module("isorand._core.arrays.jax_adapter").get_library_name(device))


def get_library_device(library_name: str, device: int) -> Any:
    """Return the `device` attribute of a library's arrays. Dynamo can trace PyTorch's branch."""
    if library_name == "numpy":
        return format_device(device)
    if library_name == "torch":
        import torch

        # With `dynamic=True` the ordinal is symbolic, and `operator.index` makes it a constant.
        index = operator.index(device)
        return torch.device("cpu") if index == CPU else torch.device("cuda", index)
    if library_name == "cupy":
        return import_module("cupy").cuda.Device(device)
    jax_adapter: Any = arrays.load_adapter(library_name)
    return jax_adapter.get_jax_device(device)


def get_library_dtype(library_name: str, device: int, dtype_name: str) -> Any:
    """Return the `dtype` attribute of a library's arrays. Dynamo can trace PyTorch's branch."""
    if library_name == "torch":
        import torch

        return getattr(torch, dtype_name)
    if library_name == "numpy" and device != CPU:
        return dtype_name  # as in `DeviceArray`, whose bfloat16 does not need ml_dtypes
    adapter = arrays.load_adapter(library_name)
    return to_numpy_dtype(adapter.canonicalize_dtype(DTYPES_BY_NAME[dtype_name]))


@cache
def get_placement(xp: str, device: int) -> ArrayPlacement:
    return ArrayPlacement(
        arrays.load_adapter("exchange" if xp == "numpy" and device != CPU else xp), device
    )


def get_array_placement(array: object) -> ArrayPlacement:
    """Return the placement for new arrays that accompany `array`."""
    if type(array) is np.ndarray:
        return get_placement("numpy", CPU)
    adapter = arrays.get_array_adapter(array) or arrays.load_adapter("numpy")
    device = adapter.get_device(array)
    adapter = adapter.select_for_array(array)
    return ArrayPlacement(
        arrays.load_adapter("numpy") if device == CPU and not adapter.namespace else adapter, device
    )


def get_stream_handle(cuda_stream: object) -> int:
    """Return the CUstream of an integer, a PyTorch or CuPy stream, or a `__cuda_stream__`."""
    if type(cuda_stream) is int and 0 <= cuda_stream < 2**64:
        return cuda_stream
    if hasattr(cuda_stream, "__cuda_stream__"):
        return int(cuda_stream.__cuda_stream__()[1])
    handle = getattr(cuda_stream, "cuda_stream", getattr(cuda_stream, "ptr", cuda_stream))
    return validate_integer(handle, "cuda_stream", 0, 2**64 - 1)
