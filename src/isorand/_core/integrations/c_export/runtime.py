"""The code that all entry points of a library share."""

from typing import Any

from llvmlite import ir

from isorand._core.backends.cpu.functions import define_function, emit_return, get_string_address
from isorand._core.dsl import I32, U32, U64, Value, constant, where
from isorand._core.dsl.memory import load_value, store_value
from isorand._core.engines.counter_layout import (
    FOLD_IN_DOMAIN,
    SPAWN_DOMAIN,
    PhiloxStream,
    derive_child_stream,
)
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations.c_export.abi import ABI_VERSION, STATUS_MESSAGES, Status
from isorand._core.integrations.c_export.cuda_launcher import emit_cuda_launcher
from isorand._core.integrations.c_export.emitting import return_unless

_C3_BYTE_OFFSET = 8  # in `isorand_stream`


def load_stream(address: Value) -> PhiloxStream[Value]:
    """Load an `isorand_stream`, and emit a return if `address` is null."""
    return_unless(address != 0, Status.INVALID)
    c3 = load_value(address + _C3_BYTE_OFFSET, U32)
    return PhiloxStream(load_value(address, U64), c3.convert_to(U64))


def _emit_child_function(module: Any, name: str, domain: int, engine: str) -> None:
    with define_function(module, name, 3, I32) as (parent_address, index, child_address):
        return_unless(child_address != 0, Status.INVALID)
        parent = load_stream(parent_address)
        child = derive_child_stream(parent, index, constant(domain, U64), ENGINES[engine])
        store_value(child_address, child.key)
        store_value(child_address + _C3_BYTE_OFFSET, child.c3.convert_to(U32))
        emit_return(Status.SUCCESS)


def emit_runtime_module(includes_cuda: bool, engine: str) -> Any:
    module = ir.Module()
    with define_function(module, "isorand_abi_version", 0, I32):
        emit_return(ABI_VERSION)
    with define_function(module, "isorand_status_text", [I32]) as (status,):
        address = get_string_address("unknown status")
        for code, message in STATUS_MESSAGES.items():
            message_address = get_string_address(message)
            address = where(status == code.value, message_address, address)
        emit_return(address)
    _emit_child_function(module, "isorand_stream_fold_in", FOLD_IN_DOMAIN, engine)
    _emit_child_function(module, "isorand_stream_spawn", SPAWN_DOMAIN, engine)
    if includes_cuda:
        emit_cuda_launcher(module)
    return module
