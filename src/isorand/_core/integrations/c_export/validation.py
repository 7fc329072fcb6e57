"""An entry point's checks of its pointers: null, alignment, overlap, and memory on a GPU."""

from collections.abc import Mapping
from functools import reduce
from itertools import combinations
from operator import mul
from typing import NamedTuple

from isorand._core.backends.cpu.functions import call_function
from isorand._core.dsl import I64, I128, Value, emit_if, maximum, minimum
from isorand._core.integrations.c_export.abi import Status
from isorand._core.integrations.c_export.cuda_launcher import ADDRESS_CHECK_NAME
from isorand._core.integrations.c_export.emitting import return_if_failed, return_unless
from isorand._core.integrations.c_export.signatures import Argument


class MemoryRange(NamedTuple):
    """The bytes from an array's lowest element to its highest. The bounds are I128."""

    address: Value
    alignment: int
    start: Value
    stop: Value
    is_written: bool

    @classmethod
    def from_size(cls, address: Value, byte_count: Value, alignment: int) -> "MemoryRange":
        start = address.convert_to(I128)
        return cls(address, alignment, start, start + byte_count, is_written=True)

    @classmethod
    def from_argument(
        cls, array: Argument, arguments: Mapping[str, Value], is_written: bool
    ) -> "MemoryRange":
        """`arguments` has the value of each argument by name. The array must not be empty."""
        address, itemsize = arguments[array.name], array.dtype.itemsize
        element_count: Value = reduce(mul, (arguments[name] for name in array.shape))
        distance = ((element_count - 1) * itemsize).convert_to(I128)
        start = address.convert_to(I128)
        last = start + distance
        if array.stride:
            last = start + distance * arguments[array.stride].bitcast_to(I64).convert_to(I128)
            start, last = minimum(start, last), maximum(start, last)
        return cls(address, itemsize, start, last + itemsize, is_written)

    @property
    def is_empty(self) -> Value:
        return self.start == self.stop


def validate_memory_ranges(ranges: list[MemoryRange]) -> None:
    """Emit a return for a null or misaligned pointer, or a written range that overlaps another."""
    for x in ranges:
        is_addressable = (x.start > 0) & (x.stop <= 2**64) & (x.address % x.alignment == 0)
        return_unless(x.is_empty | is_addressable, Status.INVALID)
    for a, b in combinations(ranges, 2):
        if a.is_written or b.is_written:
            return_unless(maximum(a.start, b.start) >= minimum(a.stop, b.stop), Status.INVALID)


def validate_device_memory(ranges: list[MemoryRange], cuda_stream: Value) -> None:
    """Emit a return for host memory, on which a kernel would fault."""
    for x in ranges:
        with emit_if(~x.is_empty):
            return_if_failed(call_function(ADDRESS_CHECK_NAME, x.address, cuda_stream))
