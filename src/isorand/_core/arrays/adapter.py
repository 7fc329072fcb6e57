"""`ArrayAdapter`: everything that isorand needs from an array library."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

from isorand._core.arrays.view import ArrayView
from isorand._core.dtypes import INT64, DType

LARGE_ELEMENT_COUNT = 2**22


class Allocator(NamedTuple):
    """`function(shape, argument)` returns an ndarray, or another array and its address."""

    function: Callable[[Any, Any], Any]
    argument: Any
    # Replaces `function` from `LARGE_ELEMENT_COUNT` elements on.
    large_function: Callable[[Any, Any], Any] | None = None


class NativeCheck(NamedTuple):
    """Passes if `function` returns the singleton `expected`. A C function costs no Python frame."""

    function: Callable[..., Any]
    expected: object


class ArrayReader(NamedTuple):
    """How the native dispatcher reads the fields of `create_view` from an array of one class."""

    # Returns the array's address, dtype, device, C-contiguity, shape and byte strides.
    get_attributes: Callable[[Any], tuple[Any, ...]] | None = None
    # Otherwise: the address of the library's function that describes an array as a DLTensor,
    describe_tensor: int | None = None
    checks: tuple[NativeCheck, ...] = ()  # what an array must pass to be no more than its memory,
    # and the addresses of PyTorch's C functions for its offset in elements and its storage's bytes.
    get_storage_offset: int | None = None
    get_storage_size: int | None = None
    gradient_checks: tuple[NativeCheck, ...] = ()  # skipped with `Operation.ignores_gradients`


class DrawHooks(NamedTuple):
    """What the native dispatcher calls before each draw into a library's arrays."""

    checks: tuple[NativeCheck, ...] = ()  # without arguments; if one fails, Python takes the call
    get_stream: Callable[[], int] | None = None
    mark_written: Callable[[tuple[Any]], None] | None = None  # is given `(out,)`


# By exact class. Native code reads an ndarray's struct directly.
array_readers: dict[type, ArrayReader] = {}


@cache
def get_allocator(adapter: "ArrayAdapter", dtype: DType, device: int) -> Allocator:
    return adapter.create_allocator(dtype, device)


class ArrayAdapter(ABC):
    # Whether its arrays are plain memory, whose accesses are ordered by its current stream.
    has_raw_memory = False
    is_jax = False  # if so, XLA runs the draws and orders their work
    namespace: Any = None  # the module, if it can index its arrays
    mark_written: Callable[[Any], None] | None = None  # tells the library that an array changed

    @abstractmethod
    def create_view(self, array: Any, argument_name: str, cuda_stream: int | None) -> ArrayView:
        """Describe the array's memory. `cuda_stream` is the stream that will use it, if known."""

    def create_byte_view(self, array: Any) -> ArrayView | None:
        """View a CPU array of any dtype as uint8, with one more axis for each element's bytes.

        Return None unless moving those bytes is the same as moving the elements.
        """
        return None

    @abstractmethod
    def create_allocator(self, dtype: DType, device: int) -> Allocator: ...

    def create_draw_hooks(self, device: int) -> DrawHooks:
        return DrawHooks()

    def allocate_array(
        self, shape: tuple[int, ...], dtype: DType, device: int, cuda_stream: int
    ) -> ArrayView:
        """Allocate an array, which is the view's owner, for use on `cuda_stream`."""
        allocate, argument, allocate_large = get_allocator(self, dtype, device)
        if allocate_large and math.prod(shape) >= LARGE_ELEMENT_COUNT:
            allocate = allocate_large
        with self.use_stream(device, cuda_stream):
            array = allocate(shape, argument)
        return self.create_view(array[0] if type(array) is tuple else array, "out", cuda_stream)

    def canonicalize_dtype(self, dtype: DType) -> DType:
        """Return the dtype that the library uses in place of `dtype`."""
        return dtype

    def enable_64_bit_dtypes(self) -> AbstractContextManager[object]:
        """Return a context in which `canonicalize_dtype` changes nothing."""
        return nullcontext()

    def get_index_dtype(self) -> DType:
        """Return the dtype of the indices for `take_elements`."""
        return self.canonicalize_dtype(INT64)

    def get_current_stream(self, device: int) -> int:
        return 0

    def create_stream_getter(self, device: int) -> Callable[[], int]:
        """Return the fastest equivalent of `get_current_stream(device)`."""
        return partial(self.get_current_stream, device)

    def use_stream(self, device: int, cuda_stream: int) -> AbstractContextManager[object]:
        return nullcontext()

    def require_eager_execution(self, seeding_token: object | None) -> None:  # noqa: B027
        """Raise if an active transformation would make a draw into this library's arrays wrong.

        Call it before any allocation or change of offset. `seeding_token` is the generator's.
        """

    def requires_operators(self, *operands: object) -> bool:
        """Return whether a draw with `operands` must be made of the library's own operators."""
        return False

    def require_concrete(self, array: Any, name: str) -> None:  # noqa: B027
        """Raise unless the host may read the values of `array` and treat them as constants."""

    def select_for_array(self, array: Any) -> "ArrayAdapter":
        """Return the adapter of this library that allocates on the device of `array`."""
        return self

    def validate_output(self, out: Any) -> None:  # noqa: B027
        """Raise if the library forbids overwriting `out`."""

    def validate_shuffle_input(self, array: Any, argument_name: str) -> None:  # noqa: B027
        """Raise unless the elements of `array`, of any dtype, may be permuted in place."""

    def get_device(self, array: Any) -> int:
        return self.create_view(array, "an array", None).device

    def is_plain_array(self, array: object) -> bool:
        """Return whether `array` is this library's, has an axis, and is only numbers in memory."""
        return False

    def locate_array(self, array: Any) -> tuple[int, int]:
        """Return the address and the device of an array that this adapter has allocated."""
        view = self.create_view(array, "out", None)
        return view.address, view.device

    def convert_traced_items(self, items: Any) -> Any:
        """Return `items` as this library's array if traced indices could not index them."""
        return items

    def copy_from_host(self, array: Any, device: int) -> Any:
        """Convert an ndarray to one of this library's arrays."""
        return array

    def take_elements(self, array: Any, indices: Any, axis: int, along_axis: bool) -> Any:
        """NumPy's `take`, or its `take_along_axis` for `indices` that have `axis` last."""
        if along_axis:
            xp = self.namespace
            return xp.take_along_axis(array, xp.moveaxis(indices, -1, axis), axis)
        return array.take(indices, axis)

    def assign_values(self, out: Any, values: object) -> None:
        out[...] = values
