"""Encoding an option, such as `size`, `dtype` or `shard`, in a call's signature."""

from collections.abc import Callable
from functools import partial

from isorand._core.backends.cpu.functions import call_function, emit_return
from isorand._core.dispatch.native.call_frame import CallFrame, read_int64, require_readable
from isorand._core.dsl import (
    U8,
    U32,
    U64,
    Value,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    where,
)
from isorand._core.dsl.memory import Buffer
from isorand._core.runtime import python_api as api

_MAX_STRING_LENGTH = 32


def _return_after(condition: Value, emit_case: Callable[[], object]) -> None:
    with emit_if(condition):
        emit_case()
        emit_return(1)


def append_option(frame: CallFrame, item: Value, by_identity: bool = False) -> None:
    """`append_option`, with its two most frequent cases inline."""

    def call_general_case() -> None:
        flag = constant(int(by_identity), U64)
        require_readable(call_function("append_option", frame.address, item, flag) != 0)

    is_true = item == api.get_object_address("True")
    tag = where(is_true, constant(ord("T"), U8), ord("N"))
    emit_if_else(api.is_none(item) | is_true, lambda: frame.append_value(tag), call_general_case)


def emit_append_option(frame: CallFrame, item: Value, by_identity: Value) -> None:
    """Encode `item` by value. With `by_identity`, a mutable or unknown one by its address."""

    def append_word(tag: str, word: Value) -> None:
        frame.append_tag(tag)
        frame.append_value(word)

    def append_items(tag: str, count: Value, get_item: Callable[[Value], Value]) -> None:
        append_word(tag, count.convert_to(U32))
        with emit_range_loop(count.make_constant(0), count) as index:
            require_readable(
                call_function("append_option", frame.address, get_item(index), by_identity) != 0
            )

    def append_string() -> None:
        length = Buffer.allocate_on_stack(U64, 1)
        content = call_function("PyUnicode_AsUTF8AndSize", item, length.get_address())
        with emit_if(content == 0, likely=False):
            api.call_void_function("PyErr_Clear")
            emit_return(0)
        require_readable(length.load_value(0) <= _MAX_STRING_LENGTH)
        frame.append_tag("s")
        frame.append_bytes(content, length.load_value(0))

    frame.require_capacity()
    for name in ("None", "True", "False", "Ellipsis"):
        _return_after(item == api.get_object_address(name), partial(frame.append_tag, name[0]))
    cases: dict[tuple[str, ...], Callable[[], None]] = {
        ("int", "int64"): lambda: append_word("i", read_int64(item)),
        ("float",): lambda: append_word("f", api.unbox_float_bits(item)),
        ("str",): append_string,
        ("slice",): lambda: append_items(":", constant(3, U64), partial(api.get_slice_field, item)),
    }
    for type_names, emit_case in cases.items():
        _return_after(api.has_exact_type(item, *type_names), emit_case)
    _return_after(
        api.is_tuple(item),
        lambda: append_items("(", api.get_length(item), partial(api.get_tuple_item, item)),
    )
    _return_after(by_identity != 0, lambda: append_word("o", item))
    with emit_if(api.has_exact_type(item, "list")):
        items = call_function("PySequence_Tuple", item)  # a snapshot, which no thread can change
        require_readable(items != 0)
        frame.append_tag("[")
        is_read = call_function("append_option", frame.address, items, by_identity)
        api.release_reference(items)
        emit_return(is_read)
    number = Buffer.allocate_on_stack(U64, 1)
    is_numpy_integer = call_function("read_number", number.get_address(), item, constant(1, U64))
    _return_after(is_numpy_integer != 0, lambda: append_word("n", number.load_value(0)))
    emit_return(0)
