"""Calling isorand's XLA FFI handlers with a call frame that is built here, without JAX."""

import ctypes

from isorand._core.integrations.jax import ffi_abi as abi
from isorand._core.integrations.jax import plan_table
from isorand._core.integrations.jax.handler import HANDLER_NAMES

_ApiFunction = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_ERROR_HANDLE = 0xE


class HandlerError(Exception):
    """The handler has returned an `XLA_FFI_Error`."""


def _create_pointer_array(structs):
    return (ctypes.c_void_p * len(structs))(*map(ctypes.addressof, structs))


def call_handler(platform, text, operands, results, cuda_stream=0, schedule_task=None):
    """`operands` and `results` are addresses. Without `schedule_task`, there is no thread pool."""
    messages = []

    def create_error(address):
        messages.append(ctypes.string_at(abi.Error_Create_Args.from_address(address).message))
        return _ERROR_HANDLE

    def get_stream(address):
        abi.Stream_Get_Args.from_address(address).stream = cuda_stream

    def get_device_ordinal(address):
        abi.DeviceOrdinal_Get_Args.from_address(address).device_ordinal = 0

    def submit_task(address):
        if schedule_task is None:
            return _ERROR_HANDLE
        arguments = abi.ThreadPool_Schedule_Args.from_address(address)
        return schedule_task(_ApiFunction(arguments.task), arguments.data)

    functions = {
        "XLA_FFI_Error_Create": _ApiFunction(create_error),
        "XLA_FFI_Error_Destroy": _ApiFunction(lambda _: None),
        "XLA_FFI_Stream_Get": _ApiFunction(get_stream),
        "XLA_FFI_DeviceOrdinal_Get": _ApiFunction(get_device_ordinal),
        "XLA_FFI_ThreadPool_Schedule": _ApiFunction(submit_task),
    }
    api = abi.Api(**{name: ctypes.cast(x, ctypes.c_void_p) for name, x in functions.items()})
    strings = [text.encode(), plan_table.compute_digest(text).encode()]
    structs = (
        [abi.Buffer(data=address) for address in operands],
        [abi.Buffer(data=address) for address in results],
        [abi.ByteSpan(ctypes.cast(x, ctypes.c_void_p), len(x)) for x in strings],
    )
    pointer_arrays = list(map(_create_pointer_array, structs))
    frame = abi.CallFrame(api=ctypes.addressof(api))
    frame.args.args, frame.rets.rets, frame.attrs.attrs = map(ctypes.addressof, pointer_arrays)
    if _ApiFunction(plan_table.load_handlers()[HANDLER_NAMES[platform]])(ctypes.addressof(frame)):
        raise HandlerError(messages[0].decode())
