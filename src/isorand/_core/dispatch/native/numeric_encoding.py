"""Binding a numeric parameter, which is a number, a list or an array, and encoding its type."""

from functools import partial

import numpy as np

from isorand._core.arrays.dlpack import get_type_code
from isorand._core.backends.cpu.functions import call_function, emit_return, load_words
from isorand._core.dispatch.native.array_encoding import ArrayUse, append_array
from isorand._core.dispatch.native.call_frame import (
    CallFrame,
    ParameterRecord,
    read_int64,
    require_readable,
)
from isorand._core.dsl import (
    F64,
    I64,
    U8,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value, store_value
from isorand._core.dtypes import DTYPES_BY_NAME, FLOAT_DTYPES, INDEX_DTYPES
from isorand._core.math.casts import convert_from_storage
from isorand._core.operations.operation import Role
from isorand._core.runtime import python_api as api

SCALAR_DTYPES = (None, *DTYPES_BY_NAME.values())
# The index in SCALAR_DTYPES of each of NumPy's integer and float dtypes and scalar classes.
NUMPY_SCALAR_INDICES = {
    key: SCALAR_DTYPES.index(DTYPES_BY_NAME[dtype.name])
    for dtype in map(np.dtype, "efdbBhHiIlLqQ")
    for key in (dtype, dtype.type)
}
# A `DLDataType` as one word: the type code, the bit count, and one lane.
_DLPACK_TOKENS = {
    dtype: get_type_code(dtype) | (8 * dtype.itemsize) << 8 | 1 << 16
    for dtype in (*FLOAT_DTYPES, *INDEX_DTYPES)
}


def emit_box_scalar(address: Value, dtype_index: Value) -> None:
    """Return the element at `address` as a new Python number."""
    constructors = {
        "i": "PyLong_FromLongLong",
        "u": "PyLong_FromUnsignedLongLong",
        "b": "PyBool_FromLong",
    }
    for index, dtype in enumerate(DTYPES_BY_NAME.values(), 1):
        with emit_if(dtype_index == index):
            element = load_value(address, dtype.storage_type)
            if dtype.kind == "f":
                number = convert_from_storage(element, dtype).convert_to(F64)
                emit_return(call_function("PyFloat_FromDouble", number))
            else:
                emit_return(call_function(constructors[dtype.kind], element.convert_to(U64)))
    emit_return(0)


def _is_python_number(item: Value) -> Value:
    return api.has_exact_type(item, "float", "float64", "int", "int64")


def emit_read_number(result_address: Value, item: Value, as_integer: Value) -> None:
    """Store `item` as an int64 or a float64. It may also be a NumPy scalar or a 0-d ndarray."""
    with emit_if(api.has_exact_type(item, "float", "float64")):
        store_value(result_address, api.unbox_float_bits(item))
        emit_return(as_integer == 0)
    with emit_if(api.has_exact_type(item, "int", "int64")):
        number = read_int64(item)
        real_bits = number.bitcast_to(I64).convert_to(F64).bitcast_to(U64)
        store_value(result_address, where(as_integer != 0, number, real_bits))
        # Converting a larger integer would depend on the rounding mode.
        emit_return((as_integer != 0) | (number + 2**53 <= 2**54))
    data = Variable.from_value(item + api.OBJECT_HEADER_SIZE)
    key = Variable.from_value(api.get_type(item))
    with emit_if(api.has_exact_type(item, "ndarray")):
        address, _, _, _, _, dtype = load_words(data.get_value(), 6)
        require_readable(_get_ndim(item) == 0)
        data.set_value(address)
        key.set_value(dtype)
    # The dictionary never changes, so a borrowed reference is safe.
    index = call_function(
        "PyDict_GetItem", api.get_object_address("numpy_scalar_indices"), key.get_value()
    )
    require_readable(index != 0)
    emit_return(
        _read_element(result_address, data.get_value(), api.unbox_uint64(index), as_integer)
    )


def _read_element(
    result_address: Value, address: Value, dtype_index: Value, as_integer: Value
) -> Value:
    """Return the result of `read_number` for the element at `address`."""
    boxed = call_function("box_scalar", address, dtype_index)
    require_readable(boxed != 0)
    is_read = call_function("read_number", result_address, boxed, as_integer)
    api.release_reference(boxed)
    return is_read


def _get_ndim(array: Value) -> Value:
    return load_value(array + api.OBJECT_HEADER_SIZE + 8, U32)


def emit_append_list(frame: CallFrame, sequence: Value, as_integer: Value) -> None:
    """Copy a list of numbers, which may be nested, to the stack as int64 or float64."""
    frame.require_capacity()
    # A tuple is a snapshot, which no other thread can change while it is read.
    items = call_function("PySequence_Tuple", sequence)
    require_readable(items != 0)
    length = api.get_length(items)
    frame.append_tag("[")
    frame.append_value(length.convert_to(U32))
    index, is_read = Variable.from_value(constant(0, U64)), Variable.from_value(length != 0)

    def append_row(item: Value) -> None:
        is_read.set_value(call_function("append_list", frame.address, item, as_integer) != 0)

    def append_number(item: Value) -> None:
        cursor = frame.load_field("list_cursor")
        is_read.set_value(_is_python_number(item) & (cursor < frame.load_field("list_limit")))
        with emit_if(is_read.get_value()):
            is_read.set_value(call_function("read_number", cursor, item, as_integer) != 0)
            frame.store_field("list_cursor", cursor + 8)

    with emit_loop() as exit_loop_unless:
        exit_loop_unless(is_read.get_value() & (index.get_value() < length))
        item = api.get_tuple_item(items, index.get_value())
        is_row = api.has_exact_type(item, "list", "tuple")
        emit_if_else(is_row, partial(append_row, item), partial(append_number, item))
        index.set_value(index.get_value() + 1)
    api.release_reference(items)
    require_readable(is_read.get_value())
    frame.require_capacity()
    frame.append_tag("]")
    emit_return(1)


def _append_list(frame: CallFrame, item: Value, is_integer: Value) -> Value:
    """Return the copy's address. As in `np.asarray`, it is int64 unless the list has a float."""
    cursor, start = frame.load_field("cursor"), frame.load_field("list_cursor")
    with emit_if(call_function("append_list", frame.address, item, constant(1, U64)) == 0):
        require_readable(~is_integer & (call_function("PyErr_Occurred") == 0))
        frame.store_field("cursor", cursor)
        frame.store_field("list_cursor", start)
        frame.append_tag("f")
        require_readable(call_function("append_list", frame.address, item, constant(0, U64)) != 0)
    frame.store_field("is_size_generic", 0)
    return start


def _append_wide_integer(frame: CallFrame, item: Value, slot: Value) -> None:
    """Bind an int that does not fit int64, such as the bound 2^64."""
    shifted = call_function("PyNumber_Rshift", item, api.get_object_address("word_bit_count"))
    require_readable(shifted != 0)
    high_word, fits = api.unbox_int64(shifted)
    api.release_reference(shifted)
    require_readable(fits & (high_word + 1 <= 2))
    frame.bind_word(slot, api.unbox_uint64(item))
    frame.bind_word(slot + 1, high_word)
    frame.append_tag("#")


def _read_tensor_element(
    result_address: Value, address: Value, dlpack_dtype: Value, is_integer: Value
) -> None:
    """Like `read_number`, for the element of a 0-d tensor.

    An integer tensor is not read as a float, because `Role.DYNAMIC` has selected `Role.REAL`
    for every tensor, and Python would select `Role.INTEGER`.
    """
    dtype_index = constant(0, U64)
    for dtype, token in _DLPACK_TOKENS.items():
        is_match = (dlpack_dtype == token) & (~is_integer if dtype.kind == "f" else is_integer)
        dtype_index = where(is_match, SCALAR_DTYPES.index(dtype), dtype_index)
    require_readable(dtype_index != 0)
    is_read = _read_element(result_address, address, dtype_index, is_integer.convert_to(U64))
    require_readable(is_read != 0)


def append_numeric_argument(
    frame: CallFrame, item: Value, record: ParameterRecord, slot: Value
) -> None:
    is_integer = record.role == Role.INTEGER.value
    number = Buffer.allocate_on_stack(U64, 1)

    def append_scalar() -> None:
        bits = number.load_value(0)
        frame.bind_word(slot, bits)
        frame.bind_word(slot + 1, (bits.bitcast_to(I64) >> 63).bitcast_to(U64))
        is_special = (record.has_special_value != 0) & (bits == record.special_bits)
        frame.append_value(where(is_special, constant(ord("="), U8), ord("#")))

    def append_library_array() -> None:
        with emit_if(api.has_exact_type(item, "ndarray")):
            require_readable(_get_ndim(item) != 0)  # Python reads it as a number
        frame.bind_word(slot, address := append_array(frame, item, ArrayUse.PARAMETER))
        with emit_if((dtype := frame.load_field("scalar_dtype")) != 0):
            _read_tensor_element(number.get_address(), address, dtype, is_integer)
            append_scalar()

    def append_other() -> None:
        is_wide_integer = is_integer & api.has_exact_type(item, "int")
        append_wide = partial(_append_wide_integer, frame, item, slot)
        emit_if_else(is_wide_integer, append_wide, append_library_array)

    def append_number_or_array() -> None:
        is_number = call_function(
            "read_number", number.get_address(), item, is_integer.convert_to(U64)
        )
        emit_if_else(is_number != 0, append_scalar, append_other)

    emit_if_else(
        api.has_exact_type(item, "list", "tuple"),
        lambda: frame.bind_word(slot, _append_list(frame, item, is_integer)),
        append_number_or_array,
    )
