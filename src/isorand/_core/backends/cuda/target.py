"""`KernelTarget` for CUDA.

A thread's step covers the positions of one Philox block, so it computes one block for each primary
word. The `KernelTarget`, `TargetIntrinsics` and `ThreadBlock` protocols document the methods.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from llvmlite import ir

from isorand._core.backends.cuda import division
from isorand._core.backends.cuda.byte_table import SharedByteTable, count_table_bytes
from isorand._core.backends.cuda.fallback_mask import WarpFallbackMask
from isorand._core.backends.cuda.warp import (
    read_special_register,
    reduce_any_in_warp,
    reduce_max_in_warp,
    shuffle_value,
    synchronize_block,
    synchronize_warp,
)
from isorand._core.dsl import (
    F64,
    U16,
    U32,
    U64,
    Type,
    Value,
    constant,
    emit_if,
    emit_if_else,
    emit_range_loop,
    get_current_trace,
)
from isorand._core.dsl.memory import (
    ROW_BYTES,
    Buffer,
    ByteTable,
    LookupTable,
    load_value,
    store_value,
    update_atomically,
)
from isorand._core.dsl.trace import emit_inline_assembly
from isorand._core.dsl.values import call_intrinsic
from isorand._core.dsl.vectors import bitcast_vector, concatenate_lanes, extract_lane, split_lanes
from isorand._core.kernels.argument_block import NO_ERROR_INDEX, RUN_PADDING, ElementwiseKernelSpec
from isorand._core.kernels.target import BLOCK_SIZE, WARP_SIZE, TilingConfig

MAX_SHARED_BYTES = 48 * 1024  # of static shared memory in one block, on every GPU
_SHARED_ADDRESS_SPACE = 3
_SHARED_TABLE_SUFFIX = "_staged"
# Shared memory serves eight 16-byte reads at once if each is in a different group of four banks.
_BANK_GROUP_COUNT = 8
_MAX_SHARED_TABLE_BYTES = 40 * 1024  # what the exchange buffer leaves
# The part of that budget that is reserved for the buffers of a `ThreadBlock`.
_THREAD_BLOCK_BYTES = 20 * 1024


def select_ptx_architecture(capability: int) -> int:
    """Return the lowest `sm_` number with every instruction that kernels use at `capability`."""
    return 80 if capability >= 80 else 50


def uses_shared_tables(text: str) -> bool:
    """Return whether `text`, a kernel's PTX or a global's name, names a table in shared memory."""
    return _SHARED_TABLE_SUFFIX in text


def count_shared_bytes(module: Any) -> int:
    """Return the static shared memory that the kernel in `module` needs, with its alignment."""
    variables = (x for x in module.globals.values() if isinstance(x, ir.GlobalVariable))
    return sum(
        -(-x.value_type.count // x.align) * x.align  # type: ignore[attr-defined]
        for x in variables
        if x.addrspace == _SHARED_ADDRESS_SPACE
    )


class _BFloatType(ir.Type):
    """LLVM's `bfloat` type, which llvmlite does not define."""

    def _to_string(self) -> str:
        return "bfloat"


def _get_thread_id() -> Value:
    return read_special_register("tid.x") % BLOCK_SIZE  # the modulo tells LLVM the range


class CudaTarget:
    outlines_scalar_calls = False
    address_space = 1
    has_float16_conversion, has_simd = True, False
    vector_bits, aes_bits, max_register_rows = 32, 0, 0
    thread_count, warp_size = BLOCK_SIZE, WARP_SIZE

    def __init__(self, architecture: int, byte_table_copy_count: int = 0) -> None:
        """Shared memory for `byte_table_copy_count` copies of one `ByteTable` is reserved."""
        self._architecture = architecture
        self._table_buffers: dict[str, tuple[Buffer, int]] = {}  # name -> (buffer, copy count)
        self._free_shared_bytes = _MAX_SHARED_TABLE_BYTES - count_table_bytes(byte_table_copy_count)
        self._byte_table_copy_count = byte_table_copy_count
        self._byte_tables: dict[str, SharedByteTable] = {}
        self.register_limit: int | None = None

    def get_thread_id(self) -> Value:
        return _get_thread_id()

    def get_lane_count(self, registers: int) -> int:
        return 1

    def shuffle_from_lane(self, value: Value, lane_id: Value) -> Value:
        return shuffle_value(value, lane_id)

    def reduce_all_in_warp(self, condition: Value) -> Value:
        return ~reduce_any_in_warp(~condition)

    def reduce_max_in_warp(self, value: Value) -> Value:
        return reduce_max_in_warp(value, self._architecture)

    def synchronize_warp(self) -> None:
        synchronize_warp()

    def synchronize_block(self) -> None:
        synchronize_block()

    def order_global_accesses(self) -> None:
        text = "fence.acq_rel.gpu;" if self._architecture >= 80 else "membar.gl;"
        get_current_trace().builder.asm(
            ir.FunctionType(ir.VoidType(), []), text, "~{memory}", [], True
        )

    def limit_registers(self, max_registers: int) -> None:
        self.register_limit = max_registers

    def record_error_index(self, address: Value, index: Value) -> None:
        with emit_if(update_atomically("umin", address, index) == NO_ERROR_INDEX):
            # The first error also sets the host-mapped flag whose address follows the error index.
            store_value(load_value(address + 8, U64, align=8), index.make_constant(1), 8)

    def lookup_nibble(self, table: Buffer, index: Value) -> Value:
        return self.gather_elements(table, index & 15)

    def get_tiling_config(self, spec: ElementwiseKernelSpec, regime: str = "") -> TilingConfig:
        lane_count = spec.distribution.positions_per_block
        # A thread has 64 work items in a tile: one for each bit of its `WarpFallbackMask`.
        tiling = TilingConfig(
            lane_count,
            BLOCK_SIZE * lane_count,
            WARP_SIZE * lane_count,
            tile_size=BLOCK_SIZE * RUN_PADDING,
            exact_lane_count=1,
        )
        # A kernel with a guide table has too few threads to hide the latency of one Philox block
        # per thread.
        return tiling._replace(unroll_count=2) if regime == "guided" else tiling

    def get_first_item(self, tiling: TilingConfig) -> Value:
        return read_special_register("tid.x") * tiling.lane_count

    def create_fallback_queue(self, tiling: TilingConfig, tile_start: Value) -> WarpFallbackMask:
        return WarpFallbackMask(tiling, tile_start)

    def prefetch_bytes(self, address: Value, size: int = 1) -> None:
        # Every architecture has this instruction, but LLVM exposes it only for the newest ones.
        signature = ir.FunctionType(ir.VoidType(), [address.ir.type])
        get_current_trace().builder.asm(
            signature, "prefetch.global.L2 [$0];", "l", [address.ir], True
        )

    def create_thread_block(self, shared_bytes: int | None = None) -> "CudaThreadBlock":
        if shared_bytes is None:
            self._free_shared_bytes -= _THREAD_BLOCK_BYTES
        else:
            self._free_shared_bytes = MAX_SHARED_BYTES - shared_bytes
        return CudaThreadBlock()

    def get_vector_alignment(self, size: int) -> int:
        return min(size, 16)

    def transpose_warp_values(self, value: Value) -> Value:
        return concatenate_lanes(_transpose_in_warp(value, value.type, 1))

    def store_step(self, address: Value, value: Value, alignment_reference: Value) -> None:
        alignment = self.get_vector_alignment(value.lane_count * value.type.size)
        if value.lane_count == 1:
            return store_value(address, value, alignment)
        emit_if_else(
            alignment_reference.convert_to(U32) & (alignment - 1) == 0,
            lambda: _store_coalesced(address, value, U32, alignment // 4),
            lambda: _store_coalesced(address, value, value.type, 1),
        )

    def pack_mask(self, mask: Value) -> Value:
        return mask

    def unpack_mask(self, packed_mask: Value, lane_count: int) -> Value:
        return packed_mask

    def gather_elements(self, buffer: Buffer, index: Value) -> Value:
        return concatenate_lanes(
            [buffer.load_value(i).convert_to(U32) for i in split_lanes(index, index.lane_count)]
        )

    def reduce_any(self, mask: Value) -> Value:
        return reduce(operator.or_, [extract_lane(mask, i) for i in range(mask.lane_count)])

    def multiply_wide(self, a: Value, b: Value) -> tuple[Value, Value]:
        high, low = zip(
            *(
                _multiply_wide_scalar(extract_lane(a, i), extract_lane(b, i))
                for i in range(a.lane_count)
            ),
            strict=True,
        )
        return concatenate_lanes(high), concatenate_lanes(low)

    def emit_division(self, a: Value, b: Value, emit_default: Callable[[], Value]) -> Value:
        if a.lane_count == b.lane_count == 1:
            return emit_default()
        return division.compute_quotient(a, b, emit_default)

    def emit_sqrt(self, x: Value, emit_default: Callable[[], Value]) -> Value:
        return emit_default() if x.lane_count == 1 else division.compute_sqrt(x, emit_default)

    def clamp(
        self, x: Value, lower: Value, upper: Value, emit_default: Callable[[], Value]
    ) -> Value:
        if x.type == F64:
            return emit_default()
        return call_intrinsic("maxnum", call_intrinsic("minnum", x, upper), lower)

    def approximate_reciprocal(self, x: Value) -> Value:
        return 1 / x if x.type == F64 else division.compute_approximation("rcp", x)

    def convert_to_bfloat16(self, x: Value) -> Value | None:
        if self._architecture < 80:
            return None
        llvm_type = (
            _BFloatType() if x.lane_count == 1 else ir.VectorType(_BFloatType(), x.lane_count)
        )
        return Value(
            get_current_trace().builder.fptrunc(x.ir, llvm_type), U16, x.lane_count
        ).bitcast_to(U16)

    def insert_scheduling_barrier(self, value: Value) -> Value:
        return value

    def prevent_hoisting(self, value: Value, loop_counter: Value) -> Value:
        register_class = "r" if value.type == U32 else "l"
        node = emit_inline_assembly(
            "", value.ir.type, f"={register_class},0,r", [value.ir, loop_counter.ir]
        )
        return Value(node, value.type)

    def prepare_min_max_constant(self, value: Value) -> Value:
        # For a constant operand LLVM emits float64 min and max, which take twice as long as a
        # select. The move hides the constant.
        if value.type != F64:
            return value
        return Value(
            get_current_trace().call_function("llvm.nvvm.move.double", value.ir.type, [value.ir]),
            F64,
        )

    def look_up_byte(self, table: ByteTable, word: Value, byte_index: int) -> Value:
        if not self._byte_table_copy_count:
            return table.load_entry(word, byte_index)
        if table.name not in self._byte_tables:
            copy_count, name = self._byte_table_copy_count, table.name + _SHARED_TABLE_SUFFIX
            byte_count = count_table_bytes(copy_count)
            buffer = Buffer.declare_global(name, U32, byte_count, _SHARED_ADDRESS_SPACE)
            shared_table = SharedByteTable(table, buffer, copy_count, self._architecture)
            self._byte_tables[table.name] = shared_table
        return self._byte_tables[table.name].look_up_byte(word, byte_index)

    def initialize_byte_tables(self) -> None:
        """Fill the tables that the kernel or its callees read, before all of the kernel's code."""
        trace = get_current_trace()
        trace.builder.position_at_start(trace.prologue)
        for table in self._byte_tables.values():
            table.emit_initialization()

    def encrypt_aes_blocks(self, blocks: Value, round_keys: Sequence[Value], steps: range) -> Value:
        raise TypeError("a GPU has no AES instructions; its aes_bits is 0")

    def look_up_rows(self, table: LookupTable, index: Value) -> list[Value]:
        if table.name not in self._table_buffers:
            # Each thread copies one row, so a short table needs space for several copies.
            fits = max(table.byte_count, BLOCK_SIZE * ROW_BYTES) <= self._free_shared_bytes
            self._table_buffers[table.name] = (
                self._copy_to_shared(table) if fits else (table.get_buffer(), 1)
            )
        memory, copy_count = self._table_buffers[table.name]
        copy_offset = (read_special_register("tid.x") & (copy_count - 1)) * ROW_BYTES
        offsets = index * (copy_count * ROW_BYTES) | copy_offset
        rows = [memory.load_row(extract_lane(offsets, i)) for i in range(index.lane_count)]
        return [
            concatenate_lanes([extract_lane(row, column) for row in rows])
            for column in range(table.column_count)
        ]

    def _copy_to_shared(self, table: LookupTable) -> tuple[Buffer, int]:
        """Copy `table` to shared memory in the prologue. Return the buffer and the copy count.

        A table of 32-bit entries gets several interleaved copies, to avoid bank conflicts.
        """
        trace, column_count = get_current_trace(), table.column_count
        max_copy_count = 1 << (self._free_shared_bytes // table.byte_count).bit_length() - 1
        copy_count = min(_BANK_GROUP_COUNT, max_copy_count) if table.type.size == 4 else 1
        self._free_shared_bytes -= copy_count * table.byte_count
        shared = Buffer.declare_global(
            table.name + _SHARED_TABLE_SUFFIX,
            table.type,
            copy_count * table.byte_count,
            _SHARED_ADDRESS_SPACE,
        )
        with trace.use_insertion_point(trace.prologue):
            for first_row in range(0, len(table.rows) * copy_count, BLOCK_SIZE):
                row = read_special_register("tid.x") + first_row
                shared.store_value(
                    row * column_count,
                    table.get_buffer().load_value(row // copy_count * column_count, column_count),
                )
            synchronize_block()
        return shared, copy_count


def _multiply_wide_scalar(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the high and low halves of a * b.

    U32 uses inline assembly. For an ordinary 64-bit product LLVM widens all of Philox to 64 bits,
    which doubles its cost, and ptxas does not always fuse a separate mul.hi and mul.lo.
    """
    if a.type == U64:
        return Value(
            get_current_trace().call_function("llvm.nvvm.mulhi.ull", a.ir.type, [a.ir, b.ir]), U64
        ), a * b
    text = "{.reg .b64 t; mul.wide.u32 t, $2, $3; mov.b64 {$1, $0}, t;}"
    pair = emit_inline_assembly(
        text, ir.LiteralStructType([a.ir.type] * 2), "=r,=r,r,r", [a.ir, b.ir]
    )
    high, low = (Value(get_current_trace().builder.extract_value(pair, i), U32) for i in range(2))
    return high, low


def _transpose_in_warp(value: Value, chunk_type: Type, chunk_lanes: int) -> list[Value]:
    """Convert `value` from blocked to striped layout, in chunks of `chunk_lanes` `chunk_type`s.

    Each store instruction of the warp then writes 32 adjacent chunks. Stores that leave gaps run at
    less than half the speed, even if the next store fills the gaps.
    """
    value_bytes, chunk_bytes = value.lane_count * value.type.size, chunk_lanes * chunk_type.size
    if value_bytes == chunk_bytes:
        return [bitcast_vector(value, chunk_type)]
    exchange = Buffer.declare_global(
        "exchange", U32, BLOCK_SIZE * value_bytes, _SHARED_ADDRESS_SPACE
    )
    thread_id = read_special_register("tid.x")
    lane_id = thread_id & (WARP_SIZE - 1)
    exchange.store_value(thread_id * (value_bytes // 4), bitcast_vector(value, U32))
    synchronize_warp()
    warp_start = (thread_id - lane_id) * (value_bytes // chunk_type.size)
    elements = Buffer(exchange.pointer, chunk_type)
    chunks = [
        elements.load_value(warp_start + (lane_id + i * WARP_SIZE) * chunk_lanes, chunk_lanes)
        for i in range(value_bytes // chunk_bytes)
    ]
    synchronize_warp()
    return chunks


def _store_coalesced(address: Value, value: Value, chunk_type: Type, chunk_lanes: int) -> None:
    """Store `value` at `address`. The warp's values must be adjacent in memory, in lane order."""
    value_bytes, chunk_bytes = value.lane_count * value.type.size, chunk_lanes * chunk_type.size
    first_address = address - (
        (read_special_register("tid.x") & (WARP_SIZE - 1)) * (value_bytes - chunk_bytes)
    ).convert_to(U64)
    for i, chunk in enumerate(_transpose_in_warp(value, chunk_type, chunk_lanes)):
        store_value(first_address + i * WARP_SIZE * chunk_bytes, chunk, chunk_bytes)


class CudaThreadBlock:
    def is_first_thread(self) -> Value:
        return read_special_register("tid.x") == 0

    def allocate_buffer(self, name: str, element_type: Type, length: int) -> Buffer:
        return Buffer.declare_global(
            name, element_type, length * element_type.size, _SHARED_ADDRESS_SPACE
        )

    @contextmanager
    def distribute_range(
        self, start: Value, stop: Value, lane_count: int, group_size: Value | None = None
    ) -> Iterator[tuple[Value, Value]]:
        thread_count = BLOCK_SIZE if group_size is None else group_size
        with emit_range_loop(
            start + (_get_thread_id() & thread_count - 1), stop, thread_count
        ) as index:
            yield index, index

    def add_atomically(self, buffer: Buffer, index: Value, amount: Value) -> None:
        lanes = [(extract_lane(index, i), extract_lane(amount, i)) for i in range(index.lane_count)]
        if buffer.type == U32:
            for lane in lanes:
                buffer.atomic_add(*lane)
            return
        # Shared memory has only a 32-bit native atomic add. Exactly one thread observes each carry.
        # All low words come first, so that their latencies overlap.
        words = Buffer(buffer.pointer, U32)
        previous_words = [words.atomic_add(2 * i, addend.convert_to(U32)) for i, addend in lanes]
        for (i, addend), previous in zip(lanes, previous_words, strict=True):
            words.atomic_add(2 * i + 1, (addend + previous.convert_to(U64) >> 32).convert_to(U32))

    def increment_counter(self, counter: Buffer) -> Value:
        return counter.atomic_add(0, constant(1, U32))
