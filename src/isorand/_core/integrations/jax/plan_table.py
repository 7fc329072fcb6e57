"""Linking a `CallDescriptor` into the table of plans that the handlers search.

An executable may run at any later time, and XLA does not report its end. So entries, like kernels,
live as long as the process. Equal descriptors share one.
"""

import ctypes
import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import count
from typing import Any

from isorand._core.arrays.view import CPU
from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.native import link_functions, make_immortal
from isorand._core.backends.cpu.timed_chunks import MAX_TIMED_CHUNK_SIZE, MIN_TIMED_CHUNK_SIZE
from isorand._core.backends.cuda import driver
from isorand._core.integrations.jax import ffi_abi as abi
from isorand._core.integrations.jax import handler
from isorand._core.integrations.jax.descriptor import (
    SCALAR,
    STATE_WORD_COUNT,
    WORDS_PER_SCALAR,
    CallDescriptor,
    decode_call,
    infer_output,
)
from isorand._core.integrations.jax.handler import BufferBinding, LaunchSchedule, TableEntry
from isorand._core.kernels.argument_block import NO_ERROR_INDEX, Header, pack_words
from isorand._core.kernels.tracing import IndirectStateKernel
from isorand._core.operations.plan_builder import ANY_GPU
from isorand._core.platform import default_float_mode, get_cpu_count
from isorand._core.runtime.bindings import Reference, Slot
from isorand._core.runtime.launch_plan import KernelLaunch, LaunchPlan
from isorand._core.runtime.library import get_runtime_symbols
from isorand._core.runtime.linked_plan import LinkedPlan, compute_chunk_size

# The initial error word of a checked call. A GPU kernel that replaced NO_ERROR_INDEX would also set
# a flag in host memory, which this call does not have.
UNSET_ERROR_INDEX = NO_ERROR_INDEX - 1
# For a launch of variable cost: the chunks that balance the threads, and the fewest to share.
_CHUNKS_PER_THREAD, _MIN_SHARED_CHUNK_COUNT = 8, 4
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[: 8 * handler.DIGEST_WORD_COUNT]


def _load_scalars_on_device(launch: KernelLaunch, scalar_slots: set[int]) -> KernelLaunch:
    """On a GPU, the bindings of the key and the scalars are their addresses in XLA's buffers."""
    spec, words = launch.spec, list(launch.words)
    assert isinstance(spec, IndirectStateKernel)
    references = {
        i: x for i, x in enumerate(words) if isinstance(x, Reference) and x.slot in scalar_slots
    }
    assert all(i >= len(Header._fields) and not x.addend for i, x in references.items())
    words[Header._fields.index("c3")] = Reference(Slot.C3)
    spec = spec._replace(has_separate_key=True, indirect_words=tuple(references))
    return launch._replace(spec=spec, words=tuple(words))


@lru_cache(maxsize=256)
def build_plan(descriptor: CallDescriptor, device: int) -> LaunchPlan:
    """Return a plan that never makes the host wait. Python has checked the scalars."""
    call = descriptor.create_call_spec(device)
    plan = descriptor.operation.build_plan(
        call, infer_output(descriptor), is_indirect=device != CPU
    )
    launches = [launch._replace(raise_error=None) for launch in plan.launches]
    if device != CPU:
        slots = [slot for slot, *_, x in descriptor.iterate_arguments() if x.source == SCALAR]
        scalar_slots = {slot + index for slot in slots for index in range(WORDS_PER_SCALAR)}
        launches = [_load_scalars_on_device(launch, scalar_slots) for launch in launches]
    return plan._replace(launches=launches, scalar_check=None)


def _generate_buffer_bindings(
    descriptor: CallDescriptor, has_workspace: bool, on_cpu: bool
) -> Iterator[BufferBinding]:
    """The results are the output, the workspace if any, each written array and the error word."""
    has_keys = descriptor.key_shape is not None
    key_index = int(descriptor.key_shape == ())
    if on_cpu:
        yield BufferBinding(Slot.KEY, False, key_index, 0, True)
        yield BufferBinding(Slot.C3, False, key_index, 8, True)
        yield BufferBinding(Slot.OFFSET, False, 0, 16, True)
    else:
        yield BufferBinding(Slot.KEY, False, 0)
        yield BufferBinding(Slot.C3, False, key_index)
    if descriptor.key_shape:
        yield BufferBinding(Slot.BATCHED_KEYS, False, 1)
    operand_indices, result_indices = count(1 + has_keys), count(1 + has_workspace)
    for slot, _, parameter, argument in descriptor.iterate_arguments():
        if argument.is_operand:
            binding = BufferBinding(slot, False, next(operand_indices))
            yield (
                BufferBinding(slot, True, next(result_indices)) if parameter.is_written else binding
            )
        elif argument.source == SCALAR:
            first_word = STATE_WORD_COUNT + WORDS_PER_SCALAR * argument.value
            for index in range(WORDS_PER_SCALAR):
                yield BufferBinding(slot + index, False, 0, 8 * (first_word + index), on_cpu)
    yield BufferBinding(Slot.OUT, True, 0)
    if has_workspace:
        yield BufferBinding(Slot.WORKSPACE, True, 1)
    if descriptor.is_checked:
        yield BufferBinding(Slot.ERROR_ADDRESS, True, next(result_indices))


def _schedule_launch(launch: KernelLaunch, thread_count: int) -> LaunchSchedule:
    item_count, chunk_size = launch.header.work_item_count, launch.header.items_per_worker
    min_chunk_count = 2
    if launch.has_variable_cost:
        even_size = item_count // (thread_count * _CHUNKS_PER_THREAD)
        chunk_size = min(max(even_size, MIN_TIMED_CHUNK_SIZE), MAX_TIMED_CHUNK_SIZE)
        chunk_size, min_chunk_count = 1 << chunk_size.bit_length() - 1, _MIN_SHARED_CHUNK_COUNT
    chunk_size = chunk_size or compute_chunk_size(item_count, thread_count)
    chunk_count = -(-item_count // chunk_size)
    task_count = min(thread_count, chunk_count) - 1 if chunk_count >= min_chunk_count else 0
    return LaunchSchedule(chunk_size, chunk_count, task_count, launch.alignment_mask)


def _store_records(records: Sequence[Sequence[int]], suffix: bytes = b"") -> int:
    content = pack_words(word for record in records for word in record) + suffix
    return ctypes.addressof(make_immortal(ctypes.create_string_buffer(content)))


@memoize_compilation
def link_call(text: str, device: int) -> None:
    """Compile the kernels of the call that `encode_call` has written, and add it to the table."""
    with default_float_mode():
        descriptor, workspace_size = decode_call(text)
        plan = build_plan(descriptor, device)
        if plan.workspace_size > workspace_size and device != CPU:  # lowered without this GPU
            plan = build_plan(descriptor, ANY_GPU)._replace(device=device)
        if plan.workspace_size > workspace_size:
            raise ValueError(
                f"{descriptor.operation.name} needs a workspace of {plan.workspace_size} bytes on "
                f"this device, but the program allocates {workspace_size}; export it again here"
            )
        linked_plan = make_immortal(LinkedPlan(plan))
    thread_count = descriptor.threads or get_cpu_count()
    schedules = [_schedule_launch(x, thread_count) for x in plan.launches if device == CPU]
    bindings = list(_generate_buffer_bindings(descriptor, workspace_size > 0, device == CPU))
    entry = TableEntry(
        0,
        device,
        linked_plan.image_address,
        linked_plan.record_count,
        _store_records(schedules),
        _store_records(bindings),
        len(bindings),
    )
    insert_entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(load_handlers()["insert_entry"])
    insert_entry(_store_records([entry], compute_digest(text).encode()))


def _link_missing_call(frame_address: int, device: int) -> None:
    """Link a call that this process has not lowered: an exported one, or a cached one's shard."""
    attributes = abi.CallFrame.from_address(frame_address).attrs.attrs
    pointer = ctypes.c_void_p.from_address(attributes + 8 * handler.CALL_ATTRIBUTE_INDEX)
    span = abi.ByteSpan.from_address(pointer.value or 0)
    link_call(ctypes.string_at(span.ptr, span.len).decode(), device)


def _raise_launch_error(frame_address: int, status: int) -> None:
    driver.check_status(status, "launching a kernel")


@cache
def _store_message(message: str) -> int:
    return _store_records([], f"isorand: {message}".encode())


def _create_callback(function: Callable[[int, int], None]) -> int:
    """Return the address of a C function that reports the error of `function` as a message."""

    def run_callback(frame_address: int, argument: int, message_cell: int) -> None:
        try:
            function(frame_address, argument)
        except (ValueError, TypeError, RuntimeError, MemoryError, OSError) as error:
            ctypes.c_void_p.from_address(message_cell).value = _store_message(str(error))

    callback: Any = make_immortal(_Callback(run_callback))
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


@memoize_compilation
def load_handlers() -> dict[str, int]:
    """Return the address of each function of `emit_handler_module`."""
    imports = {
        "execute_plan": get_runtime_symbols()["execute_plan"],
        handler.TABLE_SYMBOL: _store_records([[0] * handler.BUCKET_COUNT]),
        handler.LINK_SYMBOL: _create_callback(_link_missing_call),
        handler.DESCRIBE_SYMBOL: _create_callback(_raise_launch_error),
        handler.MESSAGE_SYMBOL: _store_message("the call could not be linked; see standard error"),
    }
    names = ["insert_entry", *handler.HANDLER_NAMES.values()]
    return link_functions(handler.emit_handler_module, names, imports)
