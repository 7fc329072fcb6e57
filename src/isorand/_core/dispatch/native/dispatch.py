"""The native dispatcher: it builds a call's signature, and runs the plan cache's entry for it.

It completes a call only if nothing unusual happens. After a cache miss or any failure status it
leaves the generator as it was and calls its Python handler, which alone raises errors.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from isorand._core.arrays.adapter import array_readers
from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.functions import (
    call_function,
    define_function,
    emit_return,
    load_words,
    store_words,
)
from isorand._core.dispatch import plan_cache
from isorand._core.dispatch.native.call_frame import (
    MAX_LIST_ELEMENT_COUNT,
    MAX_NDIM,
    MAX_SIGNATURE_SIZE,
    CallFrame,
)
from isorand._core.dispatch.native.entry_runner import (
    DECLINED,
    MAX_ARGUMENT_COUNT,
    EntryRunner,
    call_with_prefix,
)
from isorand._core.dispatch.native.numeric_encoding import NUMPY_SCALAR_INDICES
from isorand._core.dispatch.native.signature import emit_signature_functions
from isorand._core.dsl import (
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value
from isorand._core.runtime import python_api as api
from isorand._core.runtime.bindings import BINDING_COUNT, Slot
from isorand._core.runtime.library import get_runtime_symbols

PLACEHOLDER = object()
_is_loaded = False


def _create_call_frame() -> CallFrame:
    frame = CallFrame(Buffer.allocate_on_stack(U64, len(CallFrame.FIELDS)).get_address())
    signature = Buffer.allocate_on_stack(U64, MAX_SIGNATURE_SIZE // 8).get_address()
    lists = Buffer.allocate_on_stack(U64, MAX_LIST_ELEMENT_COUNT).get_address()
    initial_values: dict[str, Value | int] = {
        "cursor": signature,
        "cursor_limit": signature + MAX_SIGNATURE_SIZE,
        "list_cursor": lists,
        "list_limit": lists + 8 * MAX_LIST_ELEMENT_COUNT,
        "common_shape": Buffer.allocate_on_stack(U64, MAX_NDIM).get_address(),
        "bindings": Buffer.allocate_on_stack(U64, BINDING_COUNT).get_address(),
    }
    for name in CallFrame.FIELDS:
        frame.store_field(name, initial_values.get(name, 0))
    frame.bind_word(Slot.CUDA_STREAM, constant(0, U64))
    return frame


def _fill_template(template: Value, arguments: Value, argument_count: Value) -> tuple[Value, Value]:
    """Return the array and count of all arguments. The given ones replace placeholders."""
    filled = Buffer.allocate_on_stack(U64, MAX_ARGUMENT_COUNT)
    length, next_argument = api.get_length(template), Variable.from_value(arguments)
    with emit_range_loop(constant(0, U64), length) as index:
        filled.store_value(index, item := api.get_tuple_item(template, index))
        with emit_if(item == api.get_object_address("placeholder")):
            filled.store_value(index, load_value(next_argument.get_value(), U64))
            next_argument.set_value(next_argument.get_value() + 8)
    has_template = length != 0
    return where(has_template, filled.get_address(), arguments), where(
        has_template, length, argument_count
    )


def _emit_dispatcher(bound_object: Value, arguments: Value, argument_count: Value) -> None:
    descriptor, handler, template = (api.get_tuple_item(bound_object, index) for index in range(3))
    arguments, argument_count = _fill_template(template, arguments, argument_count)
    frame = _create_call_frame()
    start = frame.load_field("cursor")
    signature, result = (
        Variable.from_value(constant(0, U64)),
        Variable.from_value(constant(DECLINED, U64)),
    )

    def run_cached_entry() -> None:
        length = frame.load_field("cursor") - start
        signature.set_value(call_function("PyBytes_FromStringAndSize", start, length))
        with emit_if(signature.get_value() == 0, likely=False):
            result.set_value(0)
        with emit_if(signature.get_value() != 0):
            entry = api.look_up_key(api.get_object_address("plan_cache"), signature.get_value())
            with emit_if(entry != 0):
                owned = Buffer.allocate_on_stack(U64, 2).get_address()
                store_words(owned, [constant(0, U64)] * 2)
                operands = api.get_struct_address(entry), arguments, argument_count, owned
                result.set_value(call_function("run_entry", frame.address, *operands))
                for reference in (*load_words(owned, 2), entry):
                    api.release_reference(reference)

    def propagate_exception() -> None:
        result.set_value(where(call_function("PyErr_Occurred") != 0, 0, result.get_value()))

    has_signature = call_function(
        "get_call_signature", frame.address, api.get_bytes_content(descriptor), arguments
    )
    emit_if_else(has_signature != 0, run_cached_entry, propagate_exception)
    with emit_if(result.get_value() == DECLINED, likely=False):
        key = where(
            signature.get_value() != 0, signature.get_value(), api.get_object_address("None")
        )
        result.set_value(call_with_prefix(handler, [key], arguments, argument_count))
    api.release_reference(signature.get_value())
    api.release_reference(frame.load_field("batched_keys"))
    emit_return(result.get_value())


def emit_dispatcher_module() -> ir.Module:
    module = ir.Module()
    emit_signature_functions(module)
    with define_function(module, "run_entry", 5) as arguments:
        EntryRunner(*arguments).emit_body()
    with define_function(module, "run", 3) as arguments:
        _emit_dispatcher(*arguments)
    return module


@memoize_compilation
def load_native_dispatcher() -> api.BuiltinFunction:
    global _is_loaded
    objects = {
        "plan_cache": plan_cache.entries,
        "numpy_scalar_indices": NUMPY_SCALAR_INDICES,
        "shape_name": "shape",
        "word_bit_count": 64,
        "placeholder": PLACEHOLDER,
        "array_readers": array_readers,
        "batch_descriptor_name": "batch_descriptor",
    }
    counters = {"isorand_cache_counters": ctypes.addressof(plan_cache.counters)}
    imports = get_runtime_symbols() | counters
    builtin = api.BuiltinFunction(b"dispatch", emit_dispatcher_module, objects, imports)
    _is_loaded = True
    return builtin


def is_native_dispatcher_loaded() -> bool:
    return _is_loaded


def bind_native_dispatcher(
    descriptor: bytes, handler: Callable[..., Any], template: tuple[object, ...]
) -> Callable[..., Any]:
    """Return dispatch(*common_arguments, *parameters), which may call handler(signature, ...).

    If `template` is not empty, it holds all arguments, and the function takes its placeholders.
    """
    return load_native_dispatcher().bind_object((descriptor, handler, template))
