"""Emitting Python built-in functions, which cost a fifth of a call through ctypes."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from llvmlite import ir

from isorand._core.backends.cpu.functions import (
    call_function,
    copy_to_stack,
    emit_return,
    get_symbol_address,
)
from isorand._core.backends.cpu.native import link_function, make_immortal
from isorand._core.dsl import I32, U64, Value, constant, emit_if, get_current_trace
from isorand._core.dsl.memory import Buffer, load_value

_METH_FASTCALL = 0x80
# Byte offsets in CPython's objects. They differ between builds, such as the free-threaded one.
OBJECT_HEADER_SIZE = object.__basicsize__
_TYPE_OFFSET = OBJECT_HEADER_SIZE - 8
_BYTES_CONTENT_OFFSET = bytes.__basicsize__ - 1
_TUPLE_ITEMS_OFFSET = tuple.__basicsize__
_TUPLE_SUBCLASS_FLAG = 1 << 26
_OBJECTS = {
    "None": None,
    "True": True,
    "False": False,
    "Ellipsis": ...,
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "list": list,
    "tuple": tuple,
    "slice": slice,
    "int64": np.int64,
    "float64": np.float64,
    "ndarray": np.ndarray,
}


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_create_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class BuiltinFunction:
    """`emit_module()` defines run(bound_object, argument_array, argument_count).

    `objects` are the Python objects that it names in `get_object_address`, beyond the usual types
    and singletons. `imports` are the addresses of the other emitted functions that it calls.
    """

    def __init__(
        self,
        name: bytes,
        emit_module: Callable[[], ir.Module],
        objects: Mapping[str, object] | None = None,
        imports: Mapping[str, int] | None = None,
    ) -> None:
        named_objects = make_immortal({**_OBJECTS, **(objects or {})})
        symbols = {f"isorand_{name}": id(item) for name, item in named_objects.items()}
        address = link_function(emit_module, {**symbols, **(imports or {})})
        self._definition = make_immortal(_MethodDefinition(name, address, _METH_FASTCALL, None))

    def bind_object(self, bound_object: object) -> Callable[..., Any]:
        function: Callable[..., Any] = _create_function(
            ctypes.addressof(self._definition), bound_object, None
        )
        return function


def get_object_address(name: str) -> Value:
    return get_symbol_address(f"isorand_{name}")


def is_none(item: Value) -> Value:
    return item == get_object_address("None")


def get_type(item: Value) -> Value:
    return load_value(item + _TYPE_OFFSET, U64)


def has_exact_type(item: Value, first_name: str, *other_names: str) -> Value:
    result = get_type(item) == get_object_address(first_name)
    for name in other_names:
        result = result | (get_type(item) == get_object_address(name))
    return result


def is_tuple(item: Value) -> Value:
    """Accept subclasses too, such as `torch.Size`."""
    return call_function("PyType_GetFlags", get_type(item)) & _TUPLE_SUBCLASS_FLAG != 0


def get_length(item: Value) -> Value:
    """Return the length of a tuple, a list or a bytes object."""
    return load_value(item + OBJECT_HEADER_SIZE, U64)


def get_tuple_items_address(item: Value) -> Value:
    return item + _TUPLE_ITEMS_OFFSET


def get_slice_field(item: Value, index: int | Value) -> Value:
    """Return a borrowed reference to a slice's start, stop or step."""
    return load_value(item + OBJECT_HEADER_SIZE + 8 * index, U64)


def get_tuple_item(item: Value, index: int | Value) -> Value:
    """Return a borrowed reference."""
    return load_value(get_tuple_items_address(item) + 8 * index, U64)


def get_bytes_content(item: Value) -> Value:
    return item + _BYTES_CONTENT_OFFSET


def get_struct_address(item: Value) -> Value:
    """Return `ctypes.addressof(item)`, which is the first field of a ctypes object."""
    return load_value(item + OBJECT_HEADER_SIZE, U64)


def call_void_function(name: str, *arguments: Value) -> None:
    get_current_trace().call_function(name, ir.VoidType(), [x.ir for x in arguments])


def increment_reference(item: Value) -> Value:
    call_void_function("Py_IncRef", item)
    return item


def release_reference(item: Value) -> None:
    """`item` may be null."""
    with emit_if(item != 0):
        call_void_function("Py_DecRef", item)


def return_none() -> None:
    emit_return(increment_reference(get_object_address("None")))


def call_object(function: Value, *arguments: Value) -> Value:
    """Return a new reference, or null with an exception set."""
    count, null = constant(len(arguments), U64), constant(0, U64)
    argument_array = copy_to_stack(arguments) if arguments else null
    return call_function("PyObject_Vectorcall", function, argument_array, count, null)


def look_up_key(dictionary: Value, key: Value) -> Value:
    """Return a new reference, or null with no exception set."""
    value = call_function("PyObject_GetItem", dictionary, key)
    with emit_if(value == 0, likely=False):
        call_void_function("PyErr_Clear")
    return value


def unbox_uint64(item: Value) -> Value:
    """Return a Python int modulo 2^64."""
    return call_function("PyLong_AsUnsignedLongLongMask", item)


def unbox_int64(item: Value) -> tuple[Value, Value]:
    """Return the bits of an int or an `np.int64`, and whether it fits in int64."""
    overflow = Buffer.allocate_on_stack(I32, 1)
    number = call_function("PyLong_AsLongLongAndOverflow", item, overflow.get_address())
    return number, overflow.load_value(0) == 0


def unbox_float_bits(item: Value) -> Value:
    """Return the bits of a float or an `np.float64`, which is a subclass with the same layout."""
    return load_value(item + OBJECT_HEADER_SIZE, U64)
