"""Reading an array's address, and encoding its layout in a call's signature."""

import ctypes
from enum import IntEnum
from typing import Any, NamedTuple

from isorand._core.arrays.adapter import ArrayReader
from isorand._core.arrays.dlpack import DEVICE_TYPE_CPU, DEVICE_TYPE_CUDA, DLTensor
from isorand._core.backends.cpu.functions import (
    call_address,
    call_function,
    emit_return,
    load_words,
)
from isorand._core.dispatch.native.call_frame import (
    MAX_NDIM,
    CallFrame,
    call_or_return,
    emit_checks,
    require_readable,
)
from isorand._core.dsl import (
    BOOL,
    F64,
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    minimum,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value, store_value
from isorand._core.runtime import python_api as api
from isorand._core.validation import MAX_ELEMENT_COUNT

_NUMPY_C_CONTIGUOUS, _NUMPY_ALIGNED, _NUMPY_WRITEABLE = 0x1, 0x100, 0x400


class ArrayUse(IntEnum):
    PARAMETER = 0
    OUT = 1
    WORKSPACE = 2


class _ArrayFields(NamedTuple):
    """What each array reader produces. `shape` and `strides` are addresses of int64 arrays."""

    address: Any
    dtype_token: Any
    device_token: Any
    ndim: Any
    shape: Any
    strides: Any
    is_contiguous: Any


def _read_ndarray(item: Value) -> _ArrayFields:
    """Read `PyArrayObject_fields`, which are part of NumPy's ABI."""
    data, ndim, shape, strides, _, dtype, flags = load_words(item + api.OBJECT_HEADER_SIZE, 7)
    required_flags = _NUMPY_C_CONTIGUOUS | _NUMPY_ALIGNED | _NUMPY_WRITEABLE
    is_contiguous = flags & required_flags == required_flags
    ndim = ndim & 2**32 - 1
    return _ArrayFields(data, dtype, flags & _NUMPY_WRITEABLE, ndim, shape, strides, is_contiguous)


def _read_dltensor(item: Value, describe_tensor: Value) -> _ArrayFields:
    """Call the library's `dltensor_from_py_object_no_sync`, of DLPack's C exchange API."""
    tensor = Buffer.allocate_on_stack(U64, ctypes.sizeof(DLTensor) // 8).get_address()
    with emit_if(call_address(describe_tensor, item, tensor).convert_to(U32) != 0, likely=False):
        api.call_void_function("PyErr_Clear")
        emit_return(0)
    data, device, ndim_and_dtype, shape, strides, byte_offset = load_words(tensor, 6)
    ndim = ndim_and_dtype & 2**32 - 1
    require_readable((ndim == 0) | (strides != 0))
    is_contiguous = Variable.from_value(constant(True, BOOL))
    expected_stride = Variable.from_value(constant(1, U64))
    with emit_range_loop(constant(0, U64), ndim) as index:
        length, stride = (load_value(x + 8 * (ndim - 1 - index), U64) for x in (shape, strides))
        matches = (length == 1) | (stride == expected_stride.get_value())
        is_contiguous.set_value(is_contiguous.get_value() & matches)
        expected_stride.set_value(expected_stride.get_value() * length)
    dtype = ndim_and_dtype >> 32
    return _ArrayFields(
        data + byte_offset, dtype, device, ndim, shape, strides, is_contiguous.get_value()
    )


def _query_tensor(getter: Value, item: Value) -> Value:
    """Call `int32_t getter(at::Tensor*, int64_t*)`, whose address is a Python int."""
    result = Buffer.allocate_on_stack(U64, 1)
    handle = item + api.OBJECT_HEADER_SIZE
    status = call_address(api.unbox_uint64(getter), handle, result.get_address())
    require_readable(status.convert_to(U32) == 0)
    return result.load_value(0)


def _require_allocated(array: _ArrayFields, storage_offset: Value, storage_size: Value) -> None:
    """Leave a tensor to Python if its storage is null, or ends before its last element."""
    itemsize = (array.dtype_token >> 8 & 0xFF) // 8
    last_index = Variable.from_value(storage_offset)
    with emit_range_loop(constant(0, U64), array.ndim) as axis:
        length = load_value(array.shape + 8 * axis, U64)
        stride = load_value(array.strides + 8 * axis, U64)
        last_index.set_value(last_index.get_value() + (length - 1) * stride)
    has_storage = array.address != storage_offset * itemsize
    require_readable(has_storage & ((last_index.get_value() + 1) * itemsize <= storage_size))


def _unbox_integers(integers: Value) -> Value:
    """Copy the first `MAX_NDIM` items of a tuple of ints to the stack, and return their address."""
    words = Buffer.allocate_on_stack(U64, MAX_NDIM)
    with emit_range_loop(constant(0, U64), minimum(api.get_length(integers), MAX_NDIM)) as index:
        words.store_value(index, api.unbox_uint64(api.get_tuple_item(integers, index)))
    return words.get_address()


def _read_attributes(attributes: Value) -> _ArrayFields:
    """Read the result of `ArrayReader.get_attributes`."""
    address, dtype, device, is_contiguous, shape, strides = load_words(
        api.get_tuple_items_address(attributes), 6
    )
    return _ArrayFields(
        api.unbox_uint64(address),
        dtype,
        api.unbox_uint64(device),
        api.get_length(shape),
        _unbox_integers(shape),
        _unbox_integers(strides),
        is_contiguous == api.get_object_address("True"),
    )


def count_size_elements(frame: CallFrame, size: Value) -> Value:
    """Return the element count of `size`, an int or a tuple of ints.

    Return 0 for anything else, for a count that is too large, and if it differs from the
    frame's common shape.
    """
    count, is_integer = Variable.from_value(constant(1, U64)), api.has_exact_type(size, "int")
    ndim = Variable.from_value(constant(1, U64))
    with emit_if(~is_integer):
        emit_if_else(
            api.is_tuple(size),
            lambda: ndim.set_value(api.get_length(size)),
            lambda: count.set_value(0),
        )
    is_valid = ndim.get_value() <= MAX_NDIM
    has_shape = frame.load_field("element_count") != 0
    is_valid = is_valid & (~has_shape | (ndim.get_value() == frame.load_field("common_ndim")))
    count.set_value(where(is_valid, count.get_value(), 0))
    with emit_range_loop(constant(0, U64), where(count.get_value() != 0, ndim.get_value(), 0)) as i:
        item, length = Variable.from_value(size), Variable.from_value(constant(0, U64))
        with emit_if(~is_integer):
            item.set_value(api.get_tuple_item(size, i))
        with emit_if(api.has_exact_type(item.get_value(), "int")):
            length.set_value(api.unbox_int64(item.get_value())[0])  # an overflow gives 2^64 - 1
        factors = count.get_value(), length.get_value()
        fits = factors[0].convert_to(F64) * factors[1].convert_to(F64) < MAX_ELEMENT_COUNT / 2
        common_length = load_value(frame.load_field("common_shape") + 8 * i, U64)
        fits = fits & (~has_shape | (factors[1] == common_length))
        count.set_value(where(fits, factors[0] * factors[1], 0))
    return count.get_value()


def _match_common_shape(frame: CallFrame, item: Value, array: _ArrayFields) -> Value:
    """Return whether `array` has the frame's common shape, which the first array sets."""
    common_shape, byte_count = frame.load_field("common_shape"), 8 * array.ndim
    with emit_if(frame.load_field("element_count") == 0):
        count = Variable.from_value(constant(1, U64))
        with emit_range_loop(constant(0, U64), array.ndim) as axis:
            length = load_value(array.shape + 8 * axis, U64)
            store_value(common_shape + 8 * axis, length)
            count.set_value(count.get_value() * length)
        frame.store_field("element_count", count.get_value())
        frame.store_field("common_ndim", array.ndim)
        frame.store_field("shape_source", item)
    is_equal = Variable.from_value(array.ndim == frame.load_field("common_ndim"))
    with emit_range_loop(constant(0, U64), where(is_equal.get_value(), byte_count, 0), 8) as start:
        lengths = (load_value(address + start, U64) for address in (array.shape, common_shape))
        is_equal.set_value(is_equal.get_value() & (next(lengths) == next(lengths)))
    return is_equal.get_value() & (frame.load_field("element_count") != 0)


def _append_array_fields(frame: CallFrame, item: Value, use: Value, array: _ArrayFields) -> Value:
    """Return the array's address, or 0."""
    frame.append_tag("a")
    for token in (api.get_type(item), array.dtype_token, array.device_token):
        frame.append_value(token)

    def append_layout() -> None:
        frame.append_tag("l")
        for address in (array.shape, array.strides):
            frame.append_bytes(address, 8 * array.ndim)
        with emit_if(use != ArrayUse.WORKSPACE.value):
            frame.store_field("is_size_generic", 0)

    is_supported, is_common = array.ndim <= MAX_NDIM, Variable.from_value(constant(False, BOOL))
    # A 0-d parameter does not determine the output's shape, as the other arrays do.
    is_eligible = (use == ArrayUse.OUT.value) | (
        (use == ArrayUse.PARAMETER.value) & (array.ndim != 0)
    )
    with emit_if(is_supported):
        with emit_if(
            is_eligible & array.is_contiguous & (frame.load_field("is_size_generic") != 0)
        ):
            is_common.set_value(_match_common_shape(frame, item, array))
        emit_if_else(is_common.get_value(), lambda: frame.append_tag("*"), append_layout)
    return where(is_supported, array.address, 0)


def append_array(frame: CallFrame, item: Value, use: ArrayUse) -> Value:
    """Encode an array's layout, and return its address."""
    address = call_function("append_array", frame.address, item, constant(use.value, U64))
    require_readable(address != 0)
    return address


def _return_if_host_scalar(frame: CallFrame, item: Value, use: Value, array: _ArrayFields) -> None:
    """Encode a 0-d parameter on the host without its layout, since it is read as a number."""
    device_type = array.device_token & 2**32 - 1
    is_scalar = (use == ArrayUse.PARAMETER.value) & (array.ndim == 0)
    with emit_if(is_scalar & (device_type != DEVICE_TYPE_CUDA)):
        require_readable(device_type == DEVICE_TYPE_CPU)
        frame.append_tag("0")
        for token in (api.get_type(item), array.dtype_token):
            frame.append_value(token)
        frame.store_field("scalar_dtype", array.dtype_token)
        emit_return(array.address)


def emit_append_array(frame: CallFrame, item: Value, use: Value) -> None:
    frame.require_capacity()
    frame.store_field("scalar_dtype", 0)
    with emit_if(api.has_exact_type(item, "ndarray")):
        emit_return(_append_array_fields(frame, item, use, _read_ndarray(item)))
    reader = api.look_up_key(api.get_object_address("array_readers"), api.get_type(item))
    require_readable(reader != 0)
    api.release_reference(reader)  # the dictionary never drops an entry
    get_attributes, describe_tensor, checks, *storage_getters, gradient_checks = (
        api.get_tuple_item(reader, index) for index in range(len(ArrayReader._fields))
    )
    with emit_if(api.is_none(get_attributes)):
        array = _read_dltensor(item, api.unbox_uint64(describe_tensor))
        emit_checks(checks, [item], 0)
        with emit_if(frame.load_field("ignores_gradients") == 0):
            emit_checks(gradient_checks, [item], 0)
        _require_allocated(array, *(_query_tensor(getter, item) for getter in storage_getters))
        _return_if_host_scalar(frame, item, use, array)
        emit_return(_append_array_fields(frame, item, use, array))
    attributes = call_or_return(get_attributes, item)
    address = _append_array_fields(frame, item, use, _read_attributes(attributes))
    api.release_reference(attributes)
    emit_return(address)
