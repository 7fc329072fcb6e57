"""The stack frame in which the native dispatcher builds a call's signature and bindings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from isorand._core.backends.cpu.functions import call_function, emit_return
from isorand._core.dsl import U8, U32, U64, Value, constant, emit_if, emit_range_loop
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.runtime import python_api as api
from isorand._core.runtime.executor import store_binding

MAX_SIGNATURE_SIZE = 2048
MAX_LIST_ELEMENT_COUNT = 256  # for all list arguments together; more are converted in Python
MAX_NDIM = 16
# One argument adds at most this many bytes, so capacity is checked once for each.
MAX_ENCODED_SIZE = 64 + 16 * MAX_NDIM


class CommonArguments(NamedTuple):
    """The arguments of every dispatcher, which precede those of its operation."""

    state: Any
    size: Any
    dtype: Any
    out: Any
    shard: Any
    cuda_stream: Any
    check: Any


class Descriptor(NamedTuple):
    """The words that describe an operation to native code. `ParameterRecord`s follow them."""

    token: Any  # unique to the dispatcher
    is_elementwise: Any  # unless a `ParameterRecord` with `is_elementwise_if_none` has a value
    has_relative_shards: Any  # whether a shard's start is added to the offset, not to the plan
    ignores_gradients: Any
    parameter_count: Any


class ParameterRecord(NamedTuple):
    role: Any
    has_special_value: Any
    special_bits: Any
    is_elementwise_if_none: Any


class CallFrame:
    """Words on the dispatcher's stack, which the functions of this module fill."""

    FIELDS = (
        "cursor",  # the end of the signature so far
        "cursor_limit",
        "list_cursor",  # where the next list argument is copied to
        "list_limit",
        "bindings",
        "is_size_generic",  # whether all arrays so far are contiguous and have the common shape
        "element_count",  # of the common shape; 0 until an array or `size` has set it
        "common_ndim",
        "common_shape",  # the address of its lengths
        "shape_source",  # a borrowed array that has the common shape
        "scalar_dtype",  # DLPack's, if the latest array is a 0-d tensor on the host; otherwise 0
        "is_state_bound",  # whether the caller has supplied the position, so none is reserved
        "ignores_gradients",  # as in the descriptor
        "has_shard_start",  # whether the signature omits the start of `shard`
        "shard_start",  # then, the flat index of its first sample
        "callback",  # borrowed, or null
        "batched_keys",  # an owned reference to the state's descriptor, or null
    )

    def __init__(self, address: Value) -> None:
        self.address = address

    def load_field(self, name: str) -> Value:
        return load_value(self.address + 8 * self.FIELDS.index(name), U64, align=8)

    def store_field(self, name: str, word: Value | int) -> None:
        value = constant(word, U64) if isinstance(word, int) else word.convert_to(U64)
        store_value(self.address + 8 * self.FIELDS.index(name), value, align=8)

    def append_value(self, value: Value) -> None:
        cursor = self.load_field("cursor")
        store_value(cursor, value)
        self.store_field("cursor", cursor + value.type.size)

    def append_tag(self, tag: str) -> None:
        self.append_value(constant(ord(tag), U8))

    def append_bytes(self, address: Value, length: Value) -> None:
        cursor = self.load_field("cursor")
        self.append_value(length.convert_to(U32))
        call_function("memcpy", cursor + 4, address, length)
        self.store_field("cursor", cursor + 4 + length)

    def require_capacity(self) -> None:
        require_readable(
            self.load_field("cursor") + MAX_ENCODED_SIZE <= self.load_field("cursor_limit")
        )

    def bind_word(self, slot: int | Value, word: Value) -> None:
        store_binding(self.load_field("bindings"), slot, word)


def require_readable(condition: Value) -> None:
    """Return 0, which every function here does for an argument that it cannot read."""
    with emit_if(~condition, likely=False):
        emit_return(0)


def read_int64(item: Value) -> Value:
    number, fits = api.unbox_int64(item)
    require_readable(fits)
    return number


def call_or_return(function: Value, *arguments: Value) -> Value:
    """Call `function`. If it raises, return 0 with the exception set."""
    result = api.call_object(function, *arguments)
    require_readable(result != 0)
    return result


def emit_checks(checks: Value, arguments: Sequence[Value], failure_result: int) -> None:
    """Evaluate a tuple of `NativeCheck`s, and return `failure_result` if one fails."""
    with emit_range_loop(constant(0, U64), api.get_length(checks)) as index:
        check = api.get_tuple_item(checks, index)
        result = call_or_return(api.get_tuple_item(check, 0), *arguments)
        api.release_reference(result)
        with emit_if(result != api.get_tuple_item(check, 1), likely=False):
            emit_return(failure_result)
