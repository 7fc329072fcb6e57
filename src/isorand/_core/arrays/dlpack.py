"""Import and export of DLPack capsules."""

import ctypes
from typing import Any, NamedTuple, cast

from isorand._core.arrays.view import CPU, ArrayView, compute_c_strides, validate_data_pointer
from isorand._core.dtypes import BFLOAT16, DType, resolve_dtype

DEVICE_TYPE_CPU, DEVICE_TYPE_CUDA, _DEVICE_TYPE_CUDA_HOST, _DEVICE_TYPE_CUDA_MANAGED = 1, 2, 3, 13
_TYPE_CODE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_FLAG_READ_ONLY, _FLAG_IS_COPIED = 1, 2
_VERSIONED_CAPSULE_NAME = b"dltensor_versioned"
_EXCHANGE_API_CAPSULE_NAME = b"dlpack_exchange_api"


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


class _ExchangeApiHeader(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint32 * 2), ("prev_api", ctypes.c_void_p))


class _ExchangeApi(ctypes.Structure):
    """The leading fields of DLPackExchangeAPI in major version 1."""

    _fields_ = (
        ("header", _ExchangeApiHeader),
        ("managed_tensor_functions", ctypes.c_void_p * 3),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


_is_valid_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class CapsuleOwner(NamedTuple):
    """Holds a capsule. After its release, the producer may reuse the memory on any stream."""

    capsule: Any


def _parse_capsule(capsule: object) -> tuple[DLTensor, int]:
    """Return the tensor and the flags of a versioned or unversioned capsule."""
    name = _get_capsule_name(capsule)
    if name != _VERSIONED_CAPSULE_NAME:
        return DLTensor.from_address(get_capsule_pointer(capsule, b"dltensor")), 0
    managed = _VersionedTensor.from_address(get_capsule_pointer(capsule, name))
    if managed.version[0] != 1:
        raise TypeError(f"DLPack version {managed.version[0]} is not supported")
    return managed.tensor, managed.flags


def import_array(array: Any, argument_name: str, cuda_stream: int) -> ArrayView:
    """Return a view of `array`. The producer orders `cuda_stream` after its pending work."""
    device_type, device = array.__dlpack_device__()
    if device_type not in (
        DEVICE_TYPE_CPU,
        DEVICE_TYPE_CUDA,
        _DEVICE_TYPE_CUDA_HOST,
        _DEVICE_TYPE_CUDA_MANAGED,
    ):
        raise ValueError(
            f"{argument_name} is on DLPack device type {int(device_type)}, not a CPU or CUDA"
        )
    on_gpu = device_type in (DEVICE_TYPE_CUDA, _DEVICE_TYPE_CUDA_MANAGED)
    stream_argument = {"stream": cuda_stream} if on_gpu else {}
    try:
        capsule = array.__dlpack__(**stream_argument, max_version=(1, 0))
    except TypeError:  # the standard's fallback for a producer older than version 1
        capsule = array.__dlpack__(**stream_argument)
    # The capsule is kept but not consumed, so its own destructor releases the tensor.
    tensor, flags = _parse_capsule(capsule)
    name = _TYPE_CODE_NAMES.get(tensor.code, f"code {tensor.code}, bits ") + str(tensor.bits)
    name = name.replace("bool8", "bool") + (f" x {tensor.lanes}" if tensor.lanes > 1 else "")
    dtype = resolve_dtype(name, f"the dtype of {argument_name}")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = compute_c_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    validate_data_pointer(tensor.data, shape, argument_name)
    address, writable = (
        tensor.data + tensor.byte_offset,
        not flags & (_FLAG_READ_ONLY | _FLAG_IS_COPIED),
    )
    return ArrayView(
        address, shape, strides, dtype, device if on_gpu else CPU, CapsuleOwner(capsule), writable
    )


def get_describe_function(array_type: type) -> int | None:
    """Return the address of `dltensor_from_py_object_no_sync` in the type's C exchange API.

    Return None if there is no table of major version 1, or if that optional function is null.
    """
    capsule = getattr(array_type, "__dlpack_c_exchange_api__", None)
    is_valid = _is_valid_capsule(capsule, _EXCHANGE_API_CAPSULE_NAME)
    table_address = get_capsule_pointer(capsule, _EXCHANGE_API_CAPSULE_NAME) if is_valid else None
    while table_address:
        header = _ExchangeApiHeader.from_address(table_address)
        if header.version[0] == 1:
            table = _ExchangeApi.from_address(table_address)
            return cast(int | None, table.dltensor_from_py_object_no_sync)
        table_address = header.prev_api
    return None


def export_capsule(view: ArrayView, max_version: tuple[int, int] | None) -> object:
    """Return a capsule for GPU memory.

    NumPy creates the capsule, so that its deleter is native code that any thread may call.
    """
    capsule = view.create_address_view().__dlpack__(max_version=max_version)
    tensor, _ = _parse_capsule(capsule)
    tensor.device_type, tensor.device_id = DEVICE_TYPE_CUDA, view.device
    if not view.size:
        tensor.data = 0  # as the specification requires
    tensor.code = get_type_code(view.dtype)
    return capsule


def get_type_code(dtype: DType) -> int:
    return 4 if dtype is BFLOAT16 else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype.kind]
