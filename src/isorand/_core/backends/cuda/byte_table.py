"""A `ByteTable` in shared memory, with interleaved copies that avoid bank conflicts.

With 32 copies, each thread of a warp reads its own bank, so a warp's lookup takes one cycle. With
16 it takes two, and with one about three.
"""

from typing import Any

from llvmlite import ir

from isorand._core.backends.cuda.warp import read_special_register, synchronize_block
from isorand._core.dsl import U32, Value, constant, get_current_trace
from isorand._core.dsl.memory import BYTE_TABLE_LENGTH, Buffer, ByteTable
from isorand._core.dsl.trace import emit_inline_assembly
from isorand._core.kernels.target import BLOCK_SIZE

COPY_COUNTS = (32, 16, 1, 0)  # in order of preference; 0 leaves the table in global memory
_MIN_DOT_PRODUCT_ARCHITECTURE = 61


def count_table_bytes(copy_count: int) -> int:
    return BYTE_TABLE_LENGTH * U32.size * copy_count


class SharedByteTable:
    """Copy `i` of entry `j` is at index `j * copy_count + i` of `buffer`."""

    def __init__(self, table: ByteTable, buffer: Buffer, copy_count: int, architecture: int):
        self._table, self._buffer = table, buffer
        self._copy_count, self._architecture = copy_count, architecture
        self._addresses_by_function: dict[Any, Value] = {}

    def emit_initialization(self) -> None:
        """Emit the copying of the table to `buffer`. All threads of the block must execute it."""
        copy_count, lane_count = self._copy_count, min(self._copy_count, 4)
        for start in range(0, BYTE_TABLE_LENGTH * copy_count, BLOCK_SIZE * lane_count):
            index = read_special_register("tid.x") * lane_count + start
            entry = self._table.get_buffer().load_value(index // copy_count)
            self._buffer.store_value(index, entry.broadcast_lanes(lane_count))
        synchronize_block()

    def _get_copy_address(self) -> Value:
        """Return the shared-memory address of entry 0 of this thread's copy, as U32.

        It passes through assembly with side effects, which LLVM keeps after the table's barrier.
        """
        trace = get_current_trace()
        if trace.function not in self._addresses_by_function:
            with trace.use_insertion_point(trace.prologue):
                copy_index = read_special_register("tid.x") & self._copy_count - 1
                address = self._buffer.get_address().convert_to(U32) + copy_index * U32.size
                signature = ir.FunctionType(address.ir.type, [address.ir.type])
                node = trace.builder.asm(signature, "", "=r,0,~{memory}", [address.ir], True)
            self._addresses_by_function[trace.function] = Value(node, U32)
        return self._addresses_by_function[trace.function]

    def look_up_byte(self, word: Value, byte_index: int) -> Value:
        stride, base = self._copy_count * U32.size, self._get_copy_address()
        if self._architecture >= _MIN_DOT_PRODUCT_ARCHITECTURE:
            # One dot product of bytes selects the byte, scales it and adds the base address.
            operands = [x.ir for x in (word, constant(stride << 8 * byte_index, U32), base)]
            text = "dp4a.u32.u32 $0, $1, $2, $3;"
            address = emit_inline_assembly(text, base.ir.type, "=r,r,r,r", operands)
        else:
            address = ((word >> 8 * byte_index & 0xFF) * stride + base).ir
        # Unlike a load, pure assembly can be hoisted out of a loop that has stores and barriers.
        node = emit_inline_assembly("ld.shared.u32 $0, [$1];", base.ir.type, "=r,r", [address])
        return Value(node, U32)
