"""NumPy arrays."""

import ctypes
from typing import Any

import numpy as np

from isorand._core.arrays.adapter import Allocator, ArrayAdapter
from isorand._core.arrays.output_cache import allocate_large_array
from isorand._core.arrays.view import CPU, ArrayView
from isorand._core.dtypes import BFLOAT16, UINT8, DType, resolve_dtype

_DATA_POINTER_OFFSET = object.__basicsize__  # of the data pointer in NumPy's ABI
_read_pointer = ctypes.c_size_t.from_address


def get_data_pointer(array: np.ndarray) -> int:
    return _read_pointer(
        id(array) + _DATA_POINTER_OFFSET
    ).value  # a tenth of the time of `ctypes.data`


def to_numpy_dtype(dtype: DType) -> Any:
    if dtype is not BFLOAT16:
        return np.dtype(dtype.name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError("dtype bfloat16 in NumPy or CuPy needs the ml_dtypes package") from error
    return np.dtype(ml_dtypes.bfloat16)


class NumPyAdapter(ArrayAdapter):
    namespace, has_raw_memory = np, True

    def get_device(self, array: np.ndarray) -> int:
        return CPU

    def is_plain_array(self, array: object) -> bool:
        return type(array) is np.ndarray and array.ndim > 0 and array.dtype.kind in "iuf"

    def locate_array(self, array: np.ndarray) -> tuple[int, int]:
        return get_data_pointer(array), CPU

    def validate_shuffle_input(self, array: np.ndarray, argument_name: str) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{argument_name} is read-only")

    def create_view(
        self, array: np.ndarray, argument_name: str, cuda_stream: int | None
    ) -> ArrayView:
        dtype = resolve_dtype(array.dtype, f"the dtype of {argument_name}")
        address = get_data_pointer(array)
        return ArrayView(
            address, array.shape, array.strides, dtype, CPU, array, array.flags.writeable
        )

    def create_byte_view(self, array: np.ndarray) -> ArrayView | None:
        if array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            return None
        shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
        return ArrayView(get_data_pointer(array), shape, strides, UINT8, CPU, array)

    def create_allocator(self, dtype: DType, device: int) -> Allocator:
        return Allocator(np.empty, to_numpy_dtype(dtype), allocate_large_array)


ADAPTER = NumPyAdapter()
