"""`execute_plan`: the C-ABI function through which every kernel is launched.

    status = execute_plan(image, launch_count, bindings, chunk_size, chunk_index)

`image` is the address of the first `LaunchRecord` to run. The function copies each record's
argument block, adds the bindings to its relocated words, and calls the launcher, without Python.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.backends.cpu.functions import (
    call_address,
    define_function,
    emit_return,
    load_words,
)
from isorand._core.dsl import (
    U64,
    Value,
    Variable,
    emit_if,
    emit_if_else,
    emit_range_loop,
    maximum,
    minimum,
    where,
)
from isorand._core.dsl.memory import Buffer, load_value, store_value
from isorand._core.kernels.argument_block import NO_ERROR_INDEX, Header
from isorand._core.runtime.bindings import Reference, Slot, Word
from isorand._core.runtime.launch_plan import ALIGNMENT_COUNT, ALL_ALIGNMENTS

# Statuses other than these are the CUDA launcher's: a CUresult, or its CAPTURING.
SUCCESS, INVALID_SCALAR, INVALID_ELEMENT = 0, 2**32 + 1, 2**32 + 2
ALL_CHUNKS = 2**64 - 1


class LaunchRecord(NamedTuple):
    """One launch in a plan's image. The two distances are in bytes from the record's address."""

    # With `is_cpu_kernel`, function(block, chunk_index, 0) is called for each chunk. Otherwise
    # function(block, handle, cuda_stream) is called once, and returns a status.
    function: Any
    handle: Any
    is_cpu_kernel: Any
    is_checked: Any
    alignment_mask: Any
    block_distance: Any
    word_count: Any
    relocation_distance: Any  # each relocation is `word_index << 32 | slot`
    relocation_count: Any


RECORD_SIZE = 8 * len(LaunchRecord._fields)


class LinkedLaunch(NamedTuple):
    """A launch whose kernel has been resolved to a function."""

    function: Any
    handle: Any
    words: Sequence[Word]
    is_cpu_kernel: bool = False
    is_checked: bool = False
    alignment_mask: int = ALL_ALIGNMENTS


def build_image(launches: Sequence[LinkedLaunch]) -> list[Any]:
    """Return the words of a position-independent image: all records, then their blocks."""
    records: list[Any] = []
    blocks: list[int] = []
    for index, launch in enumerate(launches):
        block_distance = RECORD_SIZE * (len(launches) - index) + 8 * len(blocks)
        relocations = []
        for word_index, word in enumerate(launch.words):
            if isinstance(word, Reference):
                relocations.append(word_index << 32 | word.slot)
                word = word.addend
            blocks.append(word)
        blocks += relocations
        records += LaunchRecord(
            launch.function,
            launch.handle,
            int(launch.is_cpu_kernel),
            int(launch.is_checked),
            launch.alignment_mask,
            block_distance,
            len(launch.words),
            block_distance + 8 * len(launch.words),
            len(relocations),
        )
    return records + blocks


def load_binding(bindings: Value, slot: int | Value) -> Value:
    return load_value(bindings + 8 * slot, U64, align=8)


def store_binding(bindings: Value, slot: int | Value, word: Value) -> None:
    store_value(bindings + 8 * slot, word, align=8)


def _relocate_block(block: Buffer, words: Buffer, record: LaunchRecord, bindings: Value) -> None:
    zero = bindings.make_constant(0)
    with emit_range_loop(zero, record.word_count) as index:
        block.store_value(index, words.load_value((record.block_distance >> 3) + index))
    with emit_range_loop(zero, record.relocation_count) as index:
        relocation = words.load_value((record.relocation_distance >> 3) + index)
        word_index, bound_word = relocation >> 32, load_binding(bindings, relocation & 2**32 - 1)
        block.store_value(word_index, block.load_value(word_index) + bound_word)


def _run_cpu_chunks(function: Value, block: Buffer, chunk_size: Value, chunk_index: Value) -> None:
    header = Header(*load_words(block.get_address(), len(Header._fields)))
    chunk_size = where(header.items_per_worker == 0, chunk_size, header.items_per_worker)
    block.store_value(Header._fields.index("items_per_worker"), chunk_size)
    runs_all = chunk_index == ALL_CHUNKS
    first_chunk = where(runs_all, 0, chunk_index)
    start = first_chunk * chunk_size
    stop = where(runs_all, header.work_item_count, start + 1)
    chunk = Variable.from_value(first_chunk)
    with emit_range_loop(start, minimum(stop, header.work_item_count), chunk_size) as item:
        call_address(function, block.get_address(), chunk.get_value(), item.make_constant(0))
        chunk.set_value(chunk.get_value() + 1)


def _emit_launch(address: Value, index: Value, block: Buffer, arguments: Sequence[Value]) -> None:
    bindings, chunk_size, chunk_index = arguments
    words = Buffer.from_address(address, U64)
    record = LaunchRecord._make(map(words.load_value, range(len(LaunchRecord._fields))))

    def return_if_failed(status: Value) -> None:
        with emit_if(status != SUCCESS, likely=False):
            store_binding(bindings, Slot.FAILED_LAUNCH, index)
            emit_return(status)

    def run_cpu_kernel() -> None:
        _run_cpu_chunks(record.function, block, chunk_size, chunk_index)
        has_error = load_binding(bindings, Slot.ERROR_INDEX) != NO_ERROR_INDEX
        return_if_failed(has_error.convert_to(U64) * INVALID_ELEMENT)

    def call_launcher() -> None:
        cuda_stream = load_binding(bindings, Slot.CUDA_STREAM)
        return_if_failed(
            call_address(record.function, block.get_address(), record.handle, cuda_stream)
        )
        with emit_if(record.is_checked != 0):
            has_error = load_value(load_binding(bindings, Slot.HOST_ERROR_FLAG), U64) != 0
            return_if_failed(has_error.convert_to(U64) * INVALID_ELEMENT)

    alignment = load_binding(bindings, Slot.OFFSET) % ALIGNMENT_COUNT
    with emit_if(record.alignment_mask >> alignment & 1 != 0):
        _relocate_block(block, words, record, bindings)
        emit_if_else(record.is_cpu_kernel != 0, run_cpu_kernel, call_launcher)


def _allocate_block(image: Value, launch_count: Value) -> Buffer:
    """Allocate the plan's longest argument block. The longest possible one takes 32 KiB."""
    max_word_count = Variable.from_value(launch_count.make_constant(0))
    with emit_range_loop(launch_count.make_constant(0), launch_count) as index:
        record = LaunchRecord(*load_words(image + RECORD_SIZE * index, len(LaunchRecord._fields)))
        max_word_count.set_value(maximum(max_word_count.get_value(), record.word_count))
    return Buffer.allocate_dynamically(U64, max_word_count.get_value())


def emit_execute_plan(module: ir.Module) -> None:
    """Define `execute_plan`.

    `chunk_size` applies to CPU launches that leave `items_per_worker` at 0. `chunk_index` is
    ALL_CHUNKS, unless several threads share one launch.
    """
    with define_function(module, "execute_plan", 5) as (image, launch_count, *arguments):
        block = _allocate_block(image, launch_count)
        with emit_range_loop(launch_count.make_constant(0), launch_count) as index:
            _emit_launch(image + RECORD_SIZE * index, index, block, arguments)
        emit_return(SUCCESS)
