"""The XLA FFI handlers: native functions that bind a call's buffers and call `execute_plan`.

A custom call has two string attributes: `call`, which describes it, and `digest`, a hash of that
text. The handler looks the digest up in a table of linked plans, and calls Python only on a miss.
So a program holds no address, and stays valid in another process.
"""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.arrays.view import CPU
from isorand._core.backends.cpu.functions import (
    call_address,
    call_function,
    copy_to_stack,
    define_function,
    emit_return,
    get_symbol_address,
    load_words,
    store_words,
)
from isorand._core.backends.cpu.host import get_target_cpu
from isorand._core.dsl import (
    U32,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_range_loop,
    get_current_trace,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value, store_value, update_atomically
from isorand._core.integrations.jax import ffi_abi as abi
from isorand._core.kernels.argument_block import NO_ERROR_INDEX
from isorand._core.runtime.bindings import BINDING_COUNT, Slot
from isorand._core.runtime.executor import ALL_CHUNKS, RECORD_SIZE, load_binding, store_binding
from isorand._core.runtime.launch_plan import ALIGNMENT_COUNT

BUCKET_COUNT = 2**12
DIGEST_WORD_COUNT = 4  # of text, which is 128 bits in hexadecimal
CALL_ATTRIBUTE_INDEX, DIGEST_ATTRIBUTE_INDEX = range(2)
# The symbols that the module imports, besides `execute_plan`.
TABLE_SYMBOL = "isorand_plan_table"  # BUCKET_COUNT addresses of entries
LINK_SYMBOL = "isorand_link_call"  # (frame, device, message_cell)
DESCRIBE_SYMBOL = "isorand_describe_status"  # (frame, status, message_cell)
MESSAGE_SYMBOL = "isorand_default_message"  # for a callback that stores none in its cell
HANDLER_NAMES = {"cpu": "run_on_cpu", "cuda": "run_on_cuda"}


class TableEntry(NamedTuple):
    """A linked plan. DIGEST_WORD_COUNT words follow these."""

    next_entry: Any  # in the same bucket, or 0
    device: Any
    image: Any
    launch_count: Any
    schedules: Any  # on a CPU: the address of a `LaunchSchedule` for each launch
    buffer_bindings: Any  # the address of the first `BufferBinding`
    buffer_binding_count: Any


class BufferBinding(NamedTuple):
    """Sets a binding to an address in one of XLA's buffers, or to the word at that address."""

    slot: Any
    is_result: Any
    buffer_index: Any  # among the operands or the results
    byte_offset: Any = 0
    is_loaded: Any = False


class LaunchSchedule(NamedTuple):
    chunk_size: Any
    chunk_count: Any
    task_count: Any  # for XLA's thread pool, which work beside the calling thread
    alignment_mask: Any


class _Job(NamedTuple):
    """One launch that threads share. It is on the heap, since a task may start after it is done."""

    next_chunk: Any
    completed_count: Any
    reference_count: Any
    chunk_count: Any
    chunk_size: Any
    record: Any
    bindings: Any


def _get_job_field(job: Value, name: str) -> Value:
    return job + 8 * _Job._fields.index(name)


def _add_atomically(address: Value, amount: int) -> Value:
    """Return the previous value. Memory accesses do not move across this one."""
    builder = get_current_trace().builder
    builder.fence("release")
    previous = update_atomically("add", address, constant(amount % 2**64, U64))
    builder.fence("acquire")
    return previous


def _load_pointer(address: Value, *fields: Any) -> Value:
    """`fields` are the ctypes descriptors of a field and of the structs that contain it."""
    return load_value(address + sum(field.offset for field in fields), U64, align=8)


def _load_record(address: Value, index: Value, record_class: Any) -> Any:
    word_count = len(record_class._fields)
    return record_class._make(load_words(address + 8 * word_count * index, word_count))


def _call_api(frame: Value, name: str, *words: Value) -> tuple[Value, Value]:
    """Call `XLA_FFI_<name>`, whose fields are a word each. Return its result and its arguments."""
    struct_size = abi.get_struct_size(getattr(abi, f"{name}_Args"))
    arguments = copy_to_stack([constant(struct_size, U64), constant(0, U64), *words])
    api = _load_pointer(frame, abi.CallFrame.api)
    function = _load_pointer(api, getattr(abi.Api, f"XLA_FFI_{name}"))
    return call_address(function, arguments), arguments


def _query_context(frame: Value, name: str) -> Value:
    """Return the result field of `XLA_FFI_<name>`, or make the handler return its error."""
    context = _load_pointer(frame, abi.CallFrame.ctx)
    error, arguments = _call_api(frame, name, context, constant(0, U64))
    with emit_if(error != 0, likely=False):
        emit_return(error)
    return _load_pointer(arguments, abi.Stream_Get_Args.stream)


def _call_python(symbol: str, frame: Value, argument: Value) -> Value:
    """Return the address of the message for an error."""
    message_cell = copy_to_stack([get_symbol_address(MESSAGE_SYMBOL)])
    call_function(symbol, frame, argument, message_cell)
    return load_value(message_cell, U64)


def _return_error(frame: Value, message: Value) -> None:
    code = constant(abi.INTERNAL_ERROR_CODE, U64)
    emit_return(_call_api(frame, "Error_Create", message, code)[0])


def _answer_metadata_query(frame: Value, traits: int) -> None:
    extension = _load_pointer(frame, abi.CallFrame.extension_start)
    with emit_if(extension != 0, likely=False):
        extension_type = load_value(extension + abi.Metadata_Extension.type.offset, U32)
        with emit_if(extension_type == abi.METADATA_EXTENSION_TYPE):
            metadata = _load_pointer(extension, abi.Metadata_Extension.metadata)
            version = metadata + abi.Metadata.api_version.offset
            store_words(version, [constant(x, U64) for x in (ctypes.sizeof(abi.Api_Version), 0)])
            for address, value in (
                (version + abi.Api_Version.major_version.offset, abi.API_MAJOR_VERSION),
                (version + abi.Api_Version.minor_version.offset, abi.API_MINOR_VERSION),
                (metadata + abi.Metadata.traits.offset, traits),
            ):
                store_value(address, constant(value, U32))
            emit_return(0)


def _get_bucket(digest: Sequence[Value]) -> Value:
    """The product mixes the hexadecimal digits into its high bits."""
    index = (digest[0] * 0x9E3779B97F4A7C15) >> 64 - (BUCKET_COUNT - 1).bit_length()
    return get_symbol_address(TABLE_SYMBOL) + 8 * index


def _load_digest(entry: Value) -> list[Value]:
    return load_words(entry + 8 * len(TableEntry._fields), DIGEST_WORD_COUNT)


def _emit_table_functions(module: Any) -> None:
    """Entries are immutable and never removed, so a lookup takes no lock."""
    with define_function(module, "find_entry", 2) as (digest_address, device):
        digest = load_words(digest_address, DIGEST_WORD_COUNT)
        cursor = Variable.from_value(load_value(_get_bucket(digest), U64, align=8))
        get_current_trace().builder.fence("acquire")
        with emit_loop() as exit_loop_unless:
            address = cursor.get_value()
            exit_loop_unless(address != 0)
            entry = _load_record(address, address.make_constant(0), TableEntry)
            is_match = entry.device == device
            for word, stored_word in zip(digest, _load_digest(address), strict=True):
                is_match &= word == stored_word
            with emit_if(is_match):
                emit_return(address)
            cursor.set_value(entry.next_entry)
        emit_return(0)
    with define_function(module, "insert_entry", 1) as (address,):  # under the GIL
        bucket = _get_bucket(_load_digest(address))
        store_value(address, load_value(bucket, U64, align=8))
        get_current_trace().builder.fence("release")
        update_atomically("xchg", bucket, address)
        emit_return(0)


def _find_entry(frame: Value, device: Value) -> TableEntry:
    attributes = _load_pointer(frame, abi.CallFrame.attrs, abi.Attrs.attrs)
    span = load_value(attributes + 8 * DIGEST_ATTRIBUTE_INDEX, U64)
    digest = _load_pointer(span, abi.ByteSpan.ptr)
    address = Variable.from_value(call_function("find_entry", digest, device))
    with emit_if(address.get_value() == 0, likely=False):
        message = _call_python(LINK_SYMBOL, frame, device)
        address.set_value(call_function("find_entry", digest, device))
        with emit_if(address.get_value() == 0):
            _return_error(frame, message)
    return TableEntry._make(load_words(address.get_value(), len(TableEntry._fields)))


def _create_bindings(frame: Value, entry: TableEntry) -> Value:
    bindings, zero = Buffer.allocate_on_stack(U64, BINDING_COUNT).get_address(), constant(0, U64)
    store_words(bindings, [zero] * Slot.FIRST_PARAMETER)
    store_binding(bindings, Slot.ERROR_INDEX, constant(NO_ERROR_INDEX, U64))
    operands = _load_pointer(frame, abi.CallFrame.args, abi.Args.args)
    results = _load_pointer(frame, abi.CallFrame.rets, abi.Rets.rets)
    with emit_range_loop(zero, entry.buffer_binding_count) as index:
        binding = _load_record(entry.buffer_bindings, index, BufferBinding)
        buffers = where(binding.is_result != 0, results, operands)
        buffer = load_value(buffers + 8 * binding.buffer_index, U64)
        address = _load_pointer(buffer, abi.Buffer.data) + binding.byte_offset
        store_binding(bindings, binding.slot, address)
        with emit_if(binding.is_loaded != 0):
            store_binding(bindings, binding.slot, load_value(address, U64))
    return bindings


def _execute_launches(
    record: Value, count: Value, bindings: Value, chunk_size: Value, chunk_index: Value | None
) -> Value:
    chunk_index = constant(ALL_CHUNKS, U64) if chunk_index is None else chunk_index
    return call_function("execute_plan", record, count, bindings, chunk_size, chunk_index)


def _emit_job_functions(module: Any) -> None:
    with define_function(module, "run_chunks", 1) as (address,):
        job = _Job._make(load_words(address, len(_Job._fields)))
        with emit_loop() as exit_loop_unless:
            index = _add_atomically(_get_job_field(address, "next_chunk"), 1)
            exit_loop_unless(index < job.chunk_count)
            _execute_launches(job.record, constant(1, U64), job.bindings, job.chunk_size, index)
            _add_atomically(_get_job_field(address, "completed_count"), 1)
        emit_return(0)
    with define_function(module, "release_job", 1) as (address,):
        with emit_if(_add_atomically(_get_job_field(address, "reference_count"), -1) == 1):
            call_function("free", address)
        emit_return(0)
    with define_function(module, "run_task", 1) as (address,):
        call_function("run_chunks", address)
        emit_return(call_function("release_job", address))


def _share_launch(
    frame: Value, job: Value, schedule: LaunchSchedule, record: Value, bindings: Value
) -> None:
    """The caller waits only for chunks that have started, so a busy pool cannot deadlock it."""
    zero, context = constant(0, U64), _load_pointer(frame, abi.CallFrame.ctx)
    counts = schedule.task_count + 1, schedule.chunk_count, schedule.chunk_size
    store_words(job, _Job(zero, zero, *counts, record, bindings))
    with emit_range_loop(zero, schedule.task_count):
        task = get_symbol_address("run_task")
        error, _ = _call_api(frame, "ThreadPool_Schedule", context, task, job)
        with emit_if(error != 0, likely=False):  # XLA has no thread pool
            _call_api(frame, "Error_Destroy", error)
            call_function("release_job", job)
    call_function("run_chunks", job)
    with emit_loop() as exit_loop_unless:
        completed_count = _add_atomically(_get_job_field(job, "completed_count"), 0)
        exit_loop_unless(completed_count != schedule.chunk_count)
        call_function(get_target_cpu().abi.yield_function)
    call_function("release_job", job)


def _emit_cpu_launch(frame: Value, entry: TableEntry, index: Value, bindings: Value) -> None:
    """No CPU launch fails: a plan has no scalar check, and reports errors only in a result."""
    schedule = _load_record(entry.schedules, index, LaunchSchedule)
    record, job = entry.image + RECORD_SIZE * index, Variable.from_value(constant(0, U64))
    alignment = load_binding(bindings, Slot.OFFSET) % ALIGNMENT_COUNT
    with emit_if((schedule.task_count != 0) & (schedule.alignment_mask >> alignment & 1 != 0)):
        job.set_value(call_function("malloc", constant(8 * len(_Job._fields), U64)))

    def run_serially() -> None:
        _execute_launches(record, constant(1, U64), bindings, schedule.chunk_size, None)

    emit_if_else(
        job.get_value() == 0,
        run_serially,
        lambda: _share_launch(frame, job.get_value(), schedule, record, bindings),
    )


def emit_handler_module() -> Any:
    """Define `insert_entry(entry)` and the handlers, each `XLA_FFI_Error* (XLA_FFI_CallFrame*)`."""
    module = ir.Module()
    _emit_table_functions(module)
    _emit_job_functions(module)
    with define_function(module, HANDLER_NAMES["cpu"], 1) as (frame,):
        _answer_metadata_query(frame, traits=0)
        entry = _find_entry(frame, constant(CPU % 2**64, U64))
        bindings = _create_bindings(frame, entry)
        with emit_range_loop(constant(0, U64), entry.launch_count) as index:
            _emit_cpu_launch(frame, entry, index, bindings)
        emit_return(0)
    with define_function(module, HANDLER_NAMES["cuda"], 1) as (frame,):
        _answer_metadata_query(frame, abi.COMMAND_BUFFER_COMPATIBLE)
        entry = _find_entry(frame, _query_context(frame, "DeviceOrdinal_Get"))
        bindings = _create_bindings(frame, entry)
        store_binding(bindings, Slot.CUDA_STREAM, _query_context(frame, "Stream_Get"))
        zero = constant(0, U64)
        status = _execute_launches(entry.image, entry.launch_count, bindings, zero, None)
        with emit_if(status != 0, likely=False):
            _return_error(frame, _call_python(DESCRIBE_SYMBOL, frame, status))
        emit_return(0)
    return module
