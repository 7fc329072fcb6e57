"""Encoding `shard` without its start, so that one signature serves every shard of one shape."""

from isorand._core.backends.cpu.functions import call_function, copy_to_stack, emit_return
from isorand._core.dispatch.native.call_frame import (
    MAX_NDIM,
    CallFrame,
    CommonArguments,
    read_int64,
    require_readable,
)
from isorand._core.dispatch.native.option_encoding import append_option
from isorand._core.dsl import (
    U8,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    minimum,
)
from isorand._core.dsl.memory import load_value
from isorand._core.runtime import python_api as api


def append_shard(frame: CallFrame, common: CommonArguments, allows_relative: Value) -> None:
    """Encode `shard` by its shape if `append_relative_shard` can read it, and else by value."""
    with emit_if(allows_relative & ~api.is_none(common.shard)):
        cursor = frame.load_field("cursor")
        arguments = frame.address, common.size, common.shard
        with emit_if(call_function("append_relative_shard", *arguments) == 0):
            frame.store_field("cursor", cursor)
    with emit_if(frame.load_field("has_shard_start") == 0):
        append_option(frame, common.shard)


def _get_items(item: Value) -> tuple[Value, Value]:
    """Return the address and the count of a tuple's items, or of `item` as the only one."""
    address, count = Variable.from_value(copy_to_stack([item])), Variable(U64)
    count.set_value(1)
    with emit_if(api.is_tuple(item)):
        address.set_value(api.get_tuple_items_address(item))
        count.set_value(api.get_length(item))
    return address.get_value(), count.get_value()


def _read_nonnegative_integer(item: Value) -> Value:
    require_readable(api.has_exact_type(item, "int", "int64"))
    number = read_int64(item)
    require_readable(number < 2**63)
    return number


def _read_slice_bound(item: Value, default: Value, length: Value) -> Value:
    bound = Variable.from_value(default)
    with emit_if(~api.is_none(item)):
        bound.set_value(minimum(_read_nonnegative_integer(item), length))
    return bound.get_value()


def _append_axis_index(frame: CallFrame, item: Value, length: Value) -> Value:
    """Encode a slice by its length, and an integer as 0. Return the first index."""
    start, stop = Variable(U64), Variable(U64)

    def read_slice() -> None:
        start_item, stop_item, step_item = (api.get_slice_field(item, i) for i in range(3))
        start.set_value(_read_slice_bound(start_item, constant(0, U64), length))
        stop.set_value(_read_slice_bound(stop_item, length, length))
        require_readable(api.is_none(step_item) & (start.get_value() < stop.get_value()))

    def read_integer() -> None:
        start.set_value(_read_nonnegative_integer(item))
        stop.set_value(start.get_value())
        require_readable(start.get_value() < length)

    emit_if_else(api.has_exact_type(item, "slice"), read_slice, read_integer)
    frame.append_value(stop.get_value() - start.get_value())
    return start.get_value()


def emit_append_relative_shard(frame: CallFrame, size: Value, shard: Value) -> None:
    """Encode the shape of `shard`, and store the flat index of its first sample in `frame`.

    Return 0 for a negative bound, a step, an ellipsis, and an empty or invalid `shard`.
    """
    (lengths, ndim), (items, item_count) = _get_items(size), _get_items(shard)
    require_readable((item_count <= ndim) & (ndim <= MAX_NDIM))
    frame.require_capacity()
    frame.append_tag("S")
    frame.append_value(item_count.convert_to(U8))
    flat_start = Variable.from_value(constant(0, U64))
    with emit_range_loop(constant(0, U64), ndim) as axis:
        length = _read_nonnegative_integer(load_value(lengths + 8 * axis, U64))
        flat_start.set_value(flat_start.get_value() * length)
        with emit_if(axis < item_count):
            start = _append_axis_index(frame, load_value(items + 8 * axis, U64), length)
            flat_start.set_value(flat_start.get_value() + start)
    frame.store_field("shard_start", flat_start.get_value())
    frame.store_field("has_shard_start", 1)
    emit_return(1)
