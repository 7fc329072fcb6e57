"""Descriptions of array memory that are independent of the array library and device."""

from collections.abc import Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from isorand._core.dtypes import DType
from isorand._core.symbolic.integers import are_identical

CPU = -1  # every other device is a CUDA ordinal
_MAX_OVERLAP_WORK: Any = 100_000


class ArrayLayout(NamedTuple):
    """The properties of an array that determine a kernel's code and loop bounds."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType

    def get_broadcast_strides(self, shape: Sequence[int]) -> list[int]:
        """Return the strides of this array when it is broadcast to `shape`."""
        strides = [
            0 if are_identical(n, 1) else stride
            for n, stride in zip(self.shape, self.strides, strict=True)
        ]
        return [0] * (len(shape) - len(strides)) + strides

    @property
    def byte_bounds(self) -> tuple[int, int]:
        """The half-open range of the array's bytes, relative to the first element's address."""
        low, high = 0, self.dtype.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high


class ArrayView(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    device: int
    owner: Any  # keeps the memory alive
    writable: bool = True
    cuda_stream: int | None = None  # a stream that may have pending work on the memory

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def layout(self) -> ArrayLayout:
        return ArrayLayout._make(self[1:4])

    def create_address_view(self) -> np.ndarray:
        """Return a NumPy array over the same addresses. Never read it: they may be on a GPU."""
        interface = {
            "data": (self.address, False),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"u{self.dtype.itemsize}",
            "version": 3,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def overlaps_with(self, other: "ArrayView") -> bool:
        low, high = self.layout.byte_bounds
        other_low, other_high = other.layout.byte_bounds
        bounds_overlap = low - other_high < other.address - self.address < high - other_low
        return bounds_overlap and _may_share_memory(
            self.create_address_view(), other.create_address_view()
        )

    def broadcasts_exactly_to(self, other: "ArrayView") -> bool:
        """Return whether each broadcast element occupies the bytes of that element of `other`."""
        strides = [view.layout.get_broadcast_strides(other.shape) for view in (self, other)]
        is_same_start = self.address == other.address
        is_same_itemsize = self.dtype.itemsize == other.dtype.itemsize
        return is_same_start and is_same_itemsize and strides[0] == strides[1]

    def has_internal_overlap(self) -> bool:
        # If two indices alias, subtract their common prefix and the smaller entry on the first
        # axis where they differ: slice 0 of that axis then overlaps the later slices.
        subarray = self.create_address_view()
        while subarray.ndim:
            if _may_share_memory(subarray[:1], subarray[1:]):
                return True
            subarray = subarray[0, ...]
        return False


def _may_share_memory(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return bool(np.shares_memory(a, b, max_work=_MAX_OVERLAP_WORK))
    except np.exceptions.TooHardError:
        return True


def compute_c_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def validate_data_pointer(address: int, shape: Sequence[int], argument_name: str) -> None:
    if not address and all(shape):
        raise ValueError(f"{argument_name} has shape {shape} but a null data pointer")


def format_device(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"
