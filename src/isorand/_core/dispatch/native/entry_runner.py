"""A plan cache entry in native memory, and the code that runs it.

That code allocates the output, and calls `reserve_offsets` and `execute_plan`. After any failure it
rolls back the offset.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from isorand._core.arrays.adapter import LARGE_ELEMENT_COUNT, DrawHooks
from isorand._core.backends.cpu.functions import (
    StructView,
    call_function,
    emit_return,
    get_symbol_address,
    load_words,
    store_words,
)
from isorand._core.backends.cpu.timed_chunks import (
    MAX_TIMED_CHUNK_SIZE,
    MIN_TIMED_CHUNK_SIZE,
    RESTART_RATIO,
)
from isorand._core.dispatch import plan_cache
from isorand._core.dispatch.native.call_frame import CallFrame, CommonArguments, emit_checks
from isorand._core.dsl import (
    BOOL,
    U64,
    Value,
    Variable,
    constant,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_range_loop,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value, store_value
from isorand._core.kernels.argument_block import NO_ERROR_INDEX
from isorand._core.runtime import python_api as api
from isorand._core.runtime.bindings import BINDING_COUNT, MAX_PARAMETER_COUNT, Slot
from isorand._core.runtime.executor import ALL_CHUNKS, load_binding, store_binding
from isorand._core.runtime.generator_state import ANY_CUDA_STREAM
from isorand._core.runtime.linked_plan import MAX_CHUNK_SIZE
from isorand._core.runtime.offsets import OffsetReservation

MAX_STACK_WORKSPACE_SIZE = 8192
NEVER = 2**64 - 1  # as a threshold on the element count
# `run_entry` returns this, which is no object's address, to pass the call to the handler.
DECLINED = 1
MAX_ARGUMENT_COUNT = len(CommonArguments._fields) + MAX_PARAMETER_COUNT
_RESERVATION_LENGTH = len(OffsetReservation._fields)


class AddressGuard(NamedTuple):
    """Declines a misaligned array, or two arrays whose distance lies in a range."""

    slot: Any
    alignment_mask: Any = 0
    other_slot: Any = 0
    min_distance: Any = 0
    distance_count: Any = 0
    # In a size-generic plan, these are added to the two above for each element.
    min_distance_step: Any = 0
    distance_count_step: Any = 0


class NativeEntry(plan_cache.CacheEntry):
    """The entry for a native signature. An unset object is a null pointer."""

    _fields_ = (
        ("image_address", ctypes.c_uint64),
        ("record_count", ctypes.c_uint64),
        ("offset_increment", ctypes.c_uint64),  # a size-generic call brings its own
        ("shard_offset", ctypes.c_uint64),  # added to the offset, unless the frame has a start
        ("positions_per_sample", ctypes.c_uint64),
        ("gil_release_count", ctypes.c_uint64),  # the increment from which the GIL is released
        ("chunked_count", ctypes.c_uint64),  # and from which the plan runs in chunks
        # These three are set only for a CPU plan of variable cost. () -> nanoseconds
        ("read_clock", ctypes.py_object),
        ("max_serial_nanoseconds", ctypes.c_uint64),
        ("work_item_count", ctypes.c_uint64),  # a size-generic call brings its own
        ("scalar_dtype_index", ctypes.c_uint64),  # into SCALAR_DTYPES, for a Python number
        ("guards", ctypes.py_object),  # packed `AddressGuard`s
        *((name, ctypes.py_object) for name in DrawHooks._fields),
        # (shape, allocator_argument) -> an ndarray, or an array and its address
        ("allocate_output", ctypes.py_object),
        ("allocate_large_output", ctypes.py_object),  # from an increment of LARGE_ELEMENT_COUNT
        ("allocator_argument", ctypes.py_object),
        ("shape", ctypes.py_object),
        ("allocate_workspace", ctypes.py_object),  # () -> likewise; unset if the stack suffices
        ("uses_stack_workspace", ctypes.c_uint64),
        ("acquire_error_buffer", ctypes.py_object),  # () -> its two addresses, in a tuple
        ("release_error_buffer", ctypes.py_object),
        ("execute_in_chunks", ctypes.py_object),  # (bindings as bytes, *owners) -> status
    )


def _return_if_null(item: Value) -> None:
    """Propagate the exception of a failed call to Python."""
    with emit_if(item == 0, likely=False):
        emit_return(0)


@contextmanager
def _release_gil() -> Iterator[None]:
    thread_state = call_function("PyEval_SaveThread")
    yield
    api.call_void_function("PyEval_RestoreThread", thread_state)


class EntryRunner:
    """Emits `run_entry`. Its caller releases the references that it leaves in `owned`."""

    def __init__(self, frame: Value, entry: Value, arguments: Value, count: Value, owned: Value):
        self._frame, self._entry = CallFrame(frame), entry
        self._arguments, self._argument_count = arguments, count
        self._common = CommonArguments(*load_words(arguments, len(CommonArguments._fields)))
        self._bindings = self._frame.load_field("bindings")
        self._output_cell, self._workspace_cell = owned, owned + 8
        self._scalar = Buffer.allocate_on_stack(U64, 1).get_address()
        self._reservation = Buffer.allocate_on_stack(U64, _RESERVATION_LENGTH).get_address()
        self._state = api.get_struct_address(self._common.state)
        self._is_size_generic = self._frame.load_field("is_size_generic") != 0
        self._increment = where(
            self._is_size_generic,
            self._frame.load_field("element_count"),
            self._load_field("offset_increment"),
        )

    def _load_field(self, name: str) -> Value:
        return StructView(NativeEntry, self._entry)[name]

    def _bind_word(self, slot: Slot, word: Value) -> None:
        store_binding(self._bindings, slot, word)

    def _decline_if(self, condition: Value) -> None:
        with emit_if(condition, likely=False):
            emit_return(DECLINED)

    def _call_hook(self, name: str, *arguments: Value) -> Value:
        """Return the hook's result. Emit a return of null if it raises."""
        result = api.call_object(self._load_field(name), *arguments)
        _return_if_null(result)
        return result

    @contextmanager
    def _if_set(self, name: str) -> Iterator[None]:
        with emit_if(self._load_field(name) != 0):
            yield

    def _check_guards(self) -> None:
        guards, size = self._load_field("guards"), len(AddressGuard._fields)
        with emit_range_loop(constant(0, U64), api.get_length(guards), 8 * size) as start:
            guard = AddressGuard(*load_words(api.get_bytes_content(guards) + start, size))
            address = load_binding(self._bindings, guard.slot)
            distance = address - load_binding(self._bindings, guard.other_slot)
            min_distance = guard.min_distance + guard.min_distance_step * self._increment
            distance_count = guard.distance_count + guard.distance_count_step * self._increment
            may_overlap = distance - min_distance < distance_count
            self._decline_if(may_overlap | (address & guard.alignment_mask != 0))

    def _call_draw_hooks(self) -> None:
        with self._if_set("checks"):
            emit_checks(self._load_field("checks"), [], DECLINED)
        with self._if_set("get_stream"), emit_if(api.is_none(self._common.cuda_stream)):
            stream_object = self._call_hook("get_stream")
            self._bind_word(Slot.CUDA_STREAM, api.unbox_uint64(stream_object))
            api.release_reference(stream_object)
        descriptor = self._frame.load_field("batched_keys")
        with emit_if(descriptor != 0):
            producer = api.unbox_uint64(api.get_tuple_item(descriptor, 2))
            is_ordered = producer == load_binding(self._bindings, Slot.CUDA_STREAM)
            self._decline_if(~is_ordered & (producer != ANY_CUDA_STREAM))

    def _mark_written(self) -> None:
        with self._if_set("mark_written"), emit_if(~api.is_none(self._common.out)):
            arrays = call_function("PyTuple_New", constant(1, U64))
            self._fail_if(arrays == 0, 0)
            out = api.increment_reference(self._common.out)
            call_function("PyTuple_SetItem", arrays, constant(0, U64), out)
            result = api.call_object(self._load_field("mark_written"), arrays)
            api.release_reference(arrays)
            self._fail_if(result == 0, 0)
            api.release_reference(result)

    def _bind_allocation(self, allocation: Value, slot: Slot, cell: Value) -> None:
        def bind_ndarray() -> None:
            store_value(cell, allocation)
            self._bind_word(slot, load_value(allocation + api.OBJECT_HEADER_SIZE, U64))

        def bind_pair() -> None:
            store_value(cell, api.increment_reference(api.get_tuple_item(allocation, 0)))
            self._bind_word(slot, api.unbox_uint64(api.get_tuple_item(allocation, 1)))
            api.release_reference(allocation)

        emit_if_else(api.has_exact_type(allocation, "ndarray"), bind_ndarray, bind_pair)
        self._decline_if(load_binding(self._bindings, slot) == 0)

    def _allocate_output(self) -> Value:
        shape = Variable(U64)
        given_shape = where(self._is_size_generic, self._common.size, self._load_field("shape"))
        source, name = self._frame.load_field("shape_source"), api.get_object_address("shape_name")
        emit_if_else(
            api.is_none(given_shape),
            lambda: shape.set_value(call_function("PyObject_GetAttr", source, name)),
            lambda: shape.set_value(api.increment_reference(given_shape)),
        )
        _return_if_null(shape.get_value())
        arguments = shape.get_value(), self._load_field("allocator_argument")
        functions = map(self._load_field, ("allocate_large_output", "allocate_output"))
        allocate = where(self._increment >= LARGE_ELEMENT_COUNT, *functions)
        allocation = api.call_object(allocate, *arguments)
        api.release_reference(shape.get_value())
        _return_if_null(allocation)
        return allocation

    def _allocate_memory(self) -> None:
        with self._if_set("allocate_output"):
            self._bind_allocation(self._allocate_output(), Slot.OUT, self._output_cell)
        with self._if_set("scalar_dtype_index"):
            self._bind_word(Slot.OUT, self._scalar)
        with self._if_set("allocate_workspace"):
            workspace = self._call_hook("allocate_workspace")
            self._bind_allocation(workspace, Slot.WORKSPACE, self._workspace_cell)
        with self._if_set("uses_stack_workspace"):
            stack_workspace = Buffer.allocate_on_stack(U64, MAX_STACK_WORKSPACE_SIZE // 8)
            self._bind_word(Slot.WORKSPACE, stack_workspace.get_address())

    def _reserve_offsets(self) -> None:
        self._bind_word(Slot.OFFSET_INCREMENT, self._increment)
        self._bind_word(Slot.IS_RESERVED, constant(0, U64))

        def check_given_offset() -> None:
            self._decline_if(self._increment > ~load_binding(self._bindings, Slot.OFFSET))

        def reserve_next_offsets() -> None:
            self._decline_if(call_function("reserve_offsets", self._state, self._bindings) != 0)

        is_state_bound = self._frame.load_field("is_state_bound") != 0
        emit_if_else(is_state_bound, check_given_offset, reserve_next_offsets)
        store_words(self._reservation, load_words(self._bindings, _RESERVATION_LENGTH))

    def _add_shard_offset(self) -> None:
        shard_offset = where(
            self._frame.load_field("has_shard_start") != 0,
            self._frame.load_field("shard_start") * self._load_field("positions_per_sample"),
            self._load_field("shard_offset"),
        )
        self._bind_word(Slot.OFFSET, load_binding(self._bindings, Slot.OFFSET) + shard_offset)

    def _fail_if(self, condition: Value, result: int) -> None:
        with emit_if(condition, likely=False):
            call_function("rollback_offsets", self._state, self._reservation)
            emit_return(result)

    def _execute_chunk(self, status: Variable, chunk_size: Value, chunk_index: Value) -> None:
        image = self._load_field("image_address"), self._load_field("record_count")
        status.set_value(
            call_function("execute_plan", *image, self._bindings, chunk_size, chunk_index)
        )

    def _execute_on_this_thread(self, status: Variable) -> None:
        def execute_plan() -> None:
            self._execute_chunk(status, constant(MAX_CHUNK_SIZE, U64), constant(ALL_CHUNKS, U64))

        def execute_without_gil() -> None:
            with _release_gil():
                execute_plan()

        error_buffer = Variable.from_value(constant(0, U64))
        with self._if_set("acquire_error_buffer"):
            error_buffer.set_value(api.call_object(self._load_field("acquire_error_buffer")))
            self._fail_if(error_buffer.get_value() == 0, 0)
            for index, slot in enumerate((Slot.ERROR_ADDRESS, Slot.HOST_ERROR_FLAG)):
                address = api.get_tuple_item(error_buffer.get_value(), index)
                self._bind_word(slot, api.unbox_uint64(address))
        releases_gil = self._increment >= self._load_field("gil_release_count")
        emit_if_else(releases_gil, execute_without_gil, execute_plan)
        with emit_if(error_buffer.get_value() != 0):
            result = api.call_object(
                self._load_field("release_error_buffer"), error_buffer.get_value()
            )
            api.release_reference(error_buffer.get_value())
            self._fail_if(result == 0, 0)
            api.release_reference(result)

    def _read_clock(self) -> Value:
        time_object = api.call_object(self._load_field("read_clock"))
        self._fail_if(time_object == 0, 0)
        nanoseconds = api.unbox_uint64(time_object)
        api.release_reference(time_object)
        return nanoseconds

    def _execute_timed(self, status: Variable) -> Value:
        """Run the first chunk, and the rest if its time predicts a short launch.

        Return whether items remain for `execute_in_chunks`.
        """
        item_count = where(
            self._is_size_generic, self._increment, self._load_field("work_item_count")
        )
        first_size, start_time = constant(MIN_TIMED_CHUNK_SIZE, U64), self._read_clock()
        with _release_gil():
            self._execute_chunk(status, first_size, constant(0, U64))
        predicted_time = (self._read_clock() - start_time) * item_count // MIN_TIMED_CHUNK_SIZE
        is_short = (item_count <= MAX_TIMED_CHUNK_SIZE) & (
            predicted_time <= self._load_field("max_serial_nanoseconds")
        )
        # Chunk 1 of each size doubles the completed range. One chunk of all items is cheaper.
        restarts = item_count >= RESTART_RATIO * MIN_TIMED_CHUNK_SIZE
        size = Variable.from_value(where(restarts, item_count, first_size))
        with (
            emit_if(is_short & (status.get_value() == 0)),
            _release_gil(),
            emit_loop() as exit_loop_unless,
        ):
            self._execute_chunk(status, size.get_value(), (~restarts).convert_to(U64))
            size.set_value(2 * size.get_value())
            exit_loop_unless((size.get_value() < item_count) & (status.get_value() == 0))
        return ~is_short & (status.get_value() == 0)

    def _execute_large_plan(self, status: Variable) -> None:
        is_incomplete = Variable.from_value(constant(True, BOOL))
        with self._if_set("read_clock"):
            is_incomplete.set_value(self._execute_timed(status))
        with emit_if(is_incomplete.get_value()):
            self._execute_in_chunks(status)

    def _execute_in_chunks(self, status: Variable) -> None:
        size = constant(8 * BINDING_COUNT, U64)
        packed_bindings = call_function("PyBytes_FromStringAndSize", self._bindings, size)
        self._fail_if(packed_bindings == 0, 0)
        owners = [load_value(cell, U64) for cell in (self._output_cell, self._workspace_cell)]
        none = api.get_object_address("None")
        result = call_with_prefix(
            self._load_field("execute_in_chunks"),
            [packed_bindings, *(where(owner != 0, owner, none) for owner in owners)],
            self._arguments,
            self._argument_count,
        )
        api.release_reference(packed_bindings)
        self._fail_if(result == 0, 0)
        status.set_value(api.unbox_uint64(result))
        api.release_reference(result)

    def _return_result(self) -> None:
        result, dtype_index = Variable(U64), self._load_field("scalar_dtype_index")
        array = where(
            api.is_none(self._common.out), load_value(self._output_cell, U64), self._common.out
        )
        emit_if_else(
            dtype_index != 0,
            lambda: result.set_value(call_function("box_scalar", self._scalar, dtype_index)),
            lambda: result.set_value(api.increment_reference(array)),
        )
        callback = self._frame.load_field("callback")
        with emit_if((callback != 0) & (result.get_value() != 0)):
            samples = result.get_value()
            result.set_value(api.call_object(callback, samples))
            api.release_reference(samples)
        self._fail_if(result.get_value() == 0, 0)
        emit_return(result.get_value())

    def emit_body(self) -> None:
        with self._if_set("guards"):
            self._check_guards()
        self._call_draw_hooks()
        self._allocate_memory()
        self._reserve_offsets()
        self._add_shard_offset()
        self._bind_word(Slot.ERROR_INDEX, constant(NO_ERROR_INDEX, U64))
        self._bind_word(Slot.ERROR_ADDRESS, self._bindings + 8 * Slot.ERROR_INDEX.value)
        status = Variable(U64)
        emit_if_else(
            self._increment >= self._load_field("chunked_count"),
            lambda: self._execute_large_plan(status),
            lambda: self._execute_on_this_thread(status),
        )
        self._fail_if(status.get_value() != 0, DECLINED)
        self._mark_written()  # not earlier: a rejected scalar leaves `out` unchanged
        counters = get_symbol_address("isorand_cache_counters")
        native_hits, python_hits, misses = load_words(counters, 3)
        store_value(counters, native_hits + 1)
        store_value(self._entry, native_hits + 1 + python_hits + misses)
        self._return_result()


def call_with_prefix(
    function: Value, prefix: Sequence[Value], arguments: Value, argument_count: Value
) -> Value:
    """Call `function(*prefix, *arguments)`."""
    combined = Buffer.allocate_on_stack(U64, len(prefix) + MAX_ARGUMENT_COUNT).get_address()
    store_words(combined, prefix)
    call_function("memcpy", combined + 8 * len(prefix), arguments, 8 * argument_count)
    total_count, no_keywords = argument_count + len(prefix), constant(0, U64)
    return call_function("PyObject_Vectorcall", function, combined, total_count, no_keywords)
