"""Shuffling a Python list from native code. Indexing it in Python would take longer than NumPy."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from isorand._core.arrays.placement import get_placement
from isorand._core.arrays.view import CPU
from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.functions import (
    call_function,
    define_function,
    emit_return,
    load_words,
)
from isorand._core.dsl import (
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_range_loop,
    get_current_trace,
    where,
)
from isorand._core.dsl.memory import load_value, update_atomically
from isorand._core.dynamo import hide_from_dynamo
from isorand._core.runtime import python_api as api

# Allocating a short order takes half as long as drawing it, so one array of each length is reused.
_MAX_REUSED_LENGTH = 63


def _draw_order(dispatcher: Value, state: Value, length: Value, out: Value) -> Value:
    none, true, placement = map(api.get_object_address, ("None", "True", "host_placement"))
    length_object = call_function("PyLong_FromSize_t", length)
    order = Variable.from_value(constant(0, U64))
    with emit_if(length_object != 0):
        common = state, none, none, out, none, none, true
        placement = where(api.is_none(out), placement, none)
        order.set_value(api.call_object(dispatcher, *common, length_object, placement, none))
    api.release_reference(length_object)
    return order.get_value()


def _assign_items(items: Value, snapshot: Value, order: Value) -> Value:
    """Return whether an exception is set, which means that another thread shortened the list."""
    indices, status = (
        load_value(order + api.OBJECT_HEADER_SIZE, U64),
        Variable.from_value(constant(0, U32)),
    )
    with emit_range_loop(constant(0, U64), api.get_length(snapshot)) as index:
        item = api.get_tuple_item(snapshot, load_value(indices + 8 * index, U64))
        result = call_function("PyList_SetItem", items, index, api.increment_reference(item))
        status.set_value(status.get_value() | result.convert_to(U32))
    return status.get_value() != 0


def _emit_shuffle_list(dispatcher: Value, state: Value, items: Value) -> None:
    # The snapshot also keeps every item alive, so no destructor runs while they are assigned.
    snapshot = call_function("PyList_AsTuple", items)
    with emit_if(snapshot == 0, likely=False):
        emit_return(0)
    length, builder = api.get_length(snapshot), get_current_trace().builder
    lock_word = api.get_struct_address(api.get_object_address("order_lock"))
    out = Variable.from_value(api.get_object_address("None"))
    with (
        emit_if(length <= _MAX_REUSED_LENGTH),
        emit_if(update_atomically("xchg", lock_word, constant(1, U64)) == 0),
    ):
        builder.fence("acquire")
        out.set_value(api.get_tuple_item(api.get_object_address("reused_orders"), length))
    order = _draw_order(dispatcher, state, length, out.get_value())
    has_failed = Variable.from_value(order == 0)
    with emit_if(order != 0):
        has_failed.set_value(_assign_items(items, snapshot, order))
    with emit_if(~api.is_none(out.get_value())):
        builder.fence("release")
        update_atomically("xchg", lock_word, constant(0, U64))
    api.release_reference(order)
    api.release_reference(snapshot)
    with emit_if(has_failed.get_value(), likely=False):
        emit_return(0)
    api.return_none()


def emit_list_shuffle_module() -> ir.Module:
    module = ir.Module()
    with define_function(module, "run", 3) as (_, arguments, _):
        _emit_shuffle_list(*load_words(arguments, 3))
    return module


@cache  # a hit costs a third as much as one of `memoize_compilation`
@hide_from_dynamo
@memoize_compilation
def load_list_shuffler() -> Callable[[Callable[..., Any], Any, list[Any]], None]:
    """Return shuffle_list(permutation_dispatcher, state, items). `state` has no batched keys."""
    objects = {
        "host_placement": get_placement("numpy", CPU),
        "reused_orders": tuple(np.empty(n, np.int64) for n in range(_MAX_REUSED_LENGTH + 1)),
        "order_lock": ctypes.c_uint64(),
    }
    return api.BuiltinFunction(b"shuffle_list", emit_list_shuffle_module, objects).bind_object(None)
