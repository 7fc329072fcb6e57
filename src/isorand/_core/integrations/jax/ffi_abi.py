"""The structs of XLA's FFI that the handler uses, from jaxlib's `xla/ffi/api/c_api.h`.

Each class has the name of its C struct without the `XLA_FFI_` prefix, and the same field names.
"""

from ctypes import Structure, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p

# XLA accepts a handler of any version from 0.1 to its own, and these structs are all in 0.1.
API_MAJOR_VERSION, API_MINOR_VERSION = 0, 1
METADATA_EXTENSION_TYPE = 1
COMMAND_BUFFER_COMPATIBLE = 1  # a trait: XLA may capture the handler's launches in a CUDA graph
INTERNAL_ERROR_CODE = 13

_PREFIX = (("struct_size", c_size_t), ("extension_start", c_void_p))


class Api_Version(Structure):
    _fields_ = (*_PREFIX, ("major_version", c_int), ("minor_version", c_int))


class Metadata(Structure):
    _fields_ = (("struct_size", c_size_t), ("api_version", Api_Version), ("traits", c_uint32))


class Metadata_Extension(Structure):
    """The first three fields are those of the C struct's `extension_base`."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", c_void_p),
    )


class Buffer(Structure):
    _fields_ = (*_PREFIX, ("dtype", c_int), ("data", c_void_p))


class ByteSpan(Structure):
    _fields_ = (("ptr", c_void_p), ("len", c_size_t))


class Args(Structure):
    _fields_ = (*_PREFIX, ("size", c_int64), ("types", c_void_p), ("args", c_void_p))


class Rets(Structure):
    _fields_ = (*_PREFIX, ("size", c_int64), ("types", c_void_p), ("rets", c_void_p))


class Attrs(Structure):
    """XLA sorts the attributes by name."""

    _fields_ = (
        *_PREFIX,
        ("size", c_int64),
        ("types", c_void_p),
        ("names", c_void_p),
        ("attrs", c_void_p),
    )


class CallFrame(Structure):
    _fields_ = (
        *_PREFIX,
        ("api", c_void_p),
        ("ctx", c_void_p),
        ("stage", c_int),
        ("args", Args),
        ("rets", Rets),
        ("attrs", Attrs),
    )


class Api(Structure):
    _fields_ = (
        *_PREFIX,
        ("api_version", Api_Version),
        ("internal_api", c_void_p),
        ("XLA_FFI_Error_Create", c_void_p),
        ("_unused_error_function", c_void_p),
        ("XLA_FFI_Error_Destroy", c_void_p),
        ("_unused_handler_function", c_void_p),
        ("XLA_FFI_Stream_Get", c_void_p),
        ("_unused_state_and_memory_functions", c_void_p * 6),
        ("XLA_FFI_ThreadPool_Schedule", c_void_p),
        ("_unused_future_functions", c_void_p * 5),
        ("XLA_FFI_DeviceOrdinal_Get", c_void_p),
    )


class Error_Create_Args(Structure):
    _fields_ = (*_PREFIX, ("message", c_void_p), ("errc", c_int))


class Error_Destroy_Args(Structure):
    _fields_ = (*_PREFIX, ("error", c_void_p))


class Stream_Get_Args(Structure):
    _fields_ = (*_PREFIX, ("ctx", c_void_p), ("stream", c_void_p))


class DeviceOrdinal_Get_Args(Structure):
    _fields_ = (*_PREFIX, ("ctx", c_void_p), ("device_ordinal", c_int32))


class ThreadPool_Schedule_Args(Structure):
    _fields_ = (*_PREFIX, ("ctx", c_void_p), ("task", c_void_p), ("data", c_void_p))


def get_struct_size(struct: type[Structure]) -> int:
    """Return the value of `struct_size`, which excludes the padding after the last field."""
    last_field = getattr(struct, struct._fields_[-1][0])
    return int(last_field.offset + last_field.size)
