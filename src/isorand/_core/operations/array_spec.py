"""`ArraySpec`: an array whose address is a reference, and its encodings in an argument block."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from isorand._core.arrays.view import ArrayLayout, compute_c_strides
from isorand._core.dtypes import IOTA, DType
from isorand._core.kernels.argument_block import ArrayAccess, Axis
from isorand._core.kernels.keyword_arguments import PackedArgument
from isorand._core.operations.indexing import encode_array_layout, encode_strides
from isorand._core.runtime.bindings import Word
from isorand._core.runtime.launch_plan import Shape


class ArraySpec(NamedTuple):
    address: Word
    shape: Shape
    strides: tuple[int, ...]  # in bytes
    dtype: DType

    @classmethod
    def create_contiguous(cls, address: Word, shape: Shape, dtype: DType) -> "ArraySpec":
        return cls(address, shape, compute_c_strides(shape, dtype.itemsize), dtype)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def layout(self) -> ArrayLayout:
        return ArrayLayout(self.shape, self.strides, self.dtype)


def create_divisor(length: int) -> Axis:
    """Return the constants with which a kernel divides by `length`."""
    return Axis.from_length(length, 0)


def create_iota(shape: Shape, start: Word = 0, step: int = 1) -> ArraySpec:
    """Return evenly spaced integers in C order. Each element is its own address."""
    return ArraySpec(start, shape, compute_c_strides(shape, step), IOTA)


def encode_array(array: ArraySpec, shape: Shape) -> tuple[ArrayAccess, tuple[Word, ...]]:
    """Return how a kernel accesses `array` broadcast to `shape`, and its argument words."""
    access, axis_words = encode_array_layout(array.layout, shape)
    return access, (array.address, *axis_words)


def pack_elements(array: ArraySpec, shape: Shape | None = None) -> PackedArgument:
    """Pack an `ElementsArgument`: `array`, broadcast to `shape`."""
    access, words = encode_array(array, array.shape if shape is None else shape)
    return PackedArgument(("elements", access), words)


def pack_rows(array: ArraySpec, batch_shape: Shape | None = None) -> PackedArgument:
    """Pack a `RowsArgument`: `array`, with all but its last axis broadcast to `batch_shape`."""
    batch_shape = array.shape[:-1] if batch_shape is None else batch_shape
    reader_spec, words = _encode_row_layout(array.layout, batch_shape)
    return PackedArgument(reader_spec, (array.address, *words))


@lru_cache(maxsize=1024)
def _encode_row_layout(layout: ArrayLayout, batch_shape: Shape) -> PackedArgument:
    shape, strides, dtype = layout
    batch_strides = ArrayLayout(shape[:-1], strides[:-1], dtype).get_broadcast_strides(batch_shape)
    axis_count, words = encode_strides(batch_shape, batch_strides)
    is_dense = strides[-1] == dtype.itemsize or shape[-1] == 1
    reader_spec = "rows", ArrayAccess(dtype, axis_count), is_dense
    return PackedArgument(reader_spec, words if is_dense else (*words, strides[-1]))
