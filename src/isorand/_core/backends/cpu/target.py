"""`KernelTarget` for CPUs: one thread per worker, with SIMD vectors.

The `KernelTarget`, `TargetIntrinsics`, `ThreadBlock` and `FallbackQueue` protocols document the
methods.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from isorand._core.backends.cpu import aes, masks, register_tables
from isorand._core.backends.cpu.fallback_queue import CpuFallbackQueue
from isorand._core.backends.cpu.scheduling import MAX_BARRIER_REGISTERS, insert_register_barrier
from isorand._core.distributions.base import FallbackSource
from isorand._core.dsl import (
    BOOL,
    U32,
    U64,
    Type,
    Value,
    constant,
    emit_range_loop,
    get_current_trace,
    where,
)
from isorand._core.dsl.memory import (
    ROW_BYTES,
    Buffer,
    ByteTable,
    LookupTable,
    prefetch_address,
    store_value,
    update_atomically,
)
from isorand._core.dsl.trace import emit_inline_assembly
from isorand._core.dsl.vectors import (
    bitcast_vector,
    concatenate_lanes,
    deinterleave_lanes,
    insert_arithmetic_fence,
    make_constant_vector,
    shuffle_lanes,
    split_lanes,
)
from isorand._core.engines.philox import LOW_32_MASK
from isorand._core.engines.registry import ENGINES
from isorand._core.kernels.argument_block import ElementwiseKernelSpec
from isorand._core.kernels.target import TilingConfig

# Work items per tile: enough for the fallbacks to fill a vector or two, and few enough for the
# tile to stay in the L2 cache.
TILE_SIZE = 8192
# Work items per `StepBatch`: a multiple of every step's length, whose buffers stay in the L1 cache.
BATCH_SIZE = 384
# A partial batch at the end of each tile would compute words that no step reads.
BATCHED_TILE_SIZE = TILE_SIZE // BATCH_SIZE * BATCH_SIZE
# Enough for two gamma variates. Later causes share one list, since each takes stack memory.
MAX_CAUSE_COUNT = 6
_MAX_BATCHED_ARRAY_COUNT = 3
_CACHE_LINE_BYTES = 64
# In bytes. Prefetching only one step ahead would not cover the memory latency.
_PREFETCH_DISTANCE = 1024


class CpuTarget:
    address_space = 0
    thread_count = warp_size = 1
    outlines_scalar_calls, has_simd = False, True

    def __init__(
        self, vector_bits: int, has_float16_conversion: bool, aes_bits: int, is_x86: bool
    ) -> None:
        self.vector_bits, self.has_float16_conversion = vector_bits, has_float16_conversion
        self.aes_bits, self._is_x86 = aes_bits, is_x86
        self.max_register_rows = register_tables.MAX_ROW_COUNT if vector_bits == 512 else 0

    def get_thread_id(self) -> Value:
        return constant(0, U32)

    def get_lane_count(self, registers: int) -> int:
        return min(registers * self.vector_bits // 32, 32)

    def shuffle_from_lane(self, value: Value, lane_id: Value) -> Value:
        return value

    def reduce_all_in_warp(self, condition: Value) -> Value:
        return condition

    def reduce_max_in_warp(self, value: Value) -> Value:
        return value

    def synchronize_warp(self) -> None:
        pass

    def synchronize_block(self) -> None:
        pass

    def order_global_accesses(self) -> None:
        pass

    def limit_registers(self, max_registers: int) -> None:
        pass

    def record_error_index(self, address: Value, index: Value) -> None:
        update_atomically("umin", address, index)

    def lookup_nibble(self, table: Buffer, index: Value) -> Value:
        if self.vector_bits == 128 or index.lane_count < self.get_lane_count(1):
            return concatenate_lanes(
                [table.load_value(i & 15) for i in split_lanes(index, index.lane_count)]
            )
        lane_count = self.get_lane_count(1)
        name = "llvm.x86.avx2.permd" if lane_count == 8 else "llvm.x86.avx512.permvar.si.512"

        def permute_entries(first_entry: int) -> Value:
            entries = table.load_value(first_entry, lane_count).ir
            registers = split_lanes(index, index.lane_count // lane_count)
            nodes = [
                get_current_trace().call_function(name, entries.type, [entries, x.ir])
                for x in registers
            ]
            return concatenate_lanes([Value(node, U32, lane_count) for node in nodes])

        if lane_count == 16:
            return permute_entries(0)
        return where(index & 8 == 0, permute_entries(0), permute_entries(8))

    def get_tiling_config(self, spec: ElementwiseKernelSpec, regime: str = "") -> TilingConfig:
        distribution, is_avx512 = spec.distribution, self.vector_bits == 512
        granule_size, lane_count = self._select_lane_counts(spec, regime)
        has_batches = self._benefits_from_batches(spec)
        has_cheap_fallbacks = (
            has_batches and _is_contiguous_with_scalars(spec) and not distribution.has_variable_cost
        )
        rejects = has_cheap_fallbacks and distribution.fallback_source is FallbackSource.REJECTION
        # The exact path of a built-in sampler is bound by latency, so more lanes cost little. Four
        # registers of float64s would slow down short draws.
        is_wide = has_cheap_fallbacks if is_avx512 else rejects and spec.compute_type.size == 4
        return TilingConfig(
            lane_count,
            stride=lane_count,
            granule_size=granule_size,
            tile_size=BATCHED_TILE_SIZE if has_batches else TILE_SIZE,
            exact_lane_count=16 if is_wide else 8,
            batch_size=BATCH_SIZE if has_batches else 0,
            fuses_aes=self._fuses_aes(spec),
            max_cause_count=MAX_CAUSE_COUNT if rejects else int(has_cheap_fallbacks),
        )

    def _fuses_aes(self, spec: ElementwiseKernelSpec) -> bool:
        has_aes = self.aes_bits > 0 and ENGINES[spec.engine].uses_aes
        return self.vector_bits == 512 and has_aes and spec.distribution.is_engine_bound

    def _select_lane_counts(self, spec: ElementwiseKernelSpec, regime: str) -> tuple[int, int]:
        """Return the lane count of a tile's last step, and that of its other steps."""
        # Philox needs four registers of blocks in flight to hide its latency. A sampler that reads
        # several primary words reaches that at half the lane count, and would spill at full width.
        distribution, has_scalars = spec.distribution, _is_contiguous_with_scalars(spec)
        uses_32_bits = spec.compute_type.size == 4 or distribution.uses_one_word
        has_low_register_pressure = uses_32_bits and regime in ("", "guided") and has_scalars
        block_count = self.vector_bits // (16 if has_low_register_pressure else 32)
        lane_count = min(
            block_count * distribution.positions_per_block, distribution.max_lane_count
        )
        if self.vector_bits == 512 and has_low_register_pressure and distribution.is_latency_bound:
            return lane_count, lane_count * (2 if spec.out.dtype.itemsize < 8 else 1)
        if self._fuses_aes(spec) and has_scalars and not uses_32_bits:
            lane_count //= 2  # four registers of words, as in float32
        if distribution.has_short_fast_path and has_scalars and not uses_32_bits:
            # On AVX2, a ziggurat's lookups spill at 32 lanes, which only a long polynomial needs.
            # On AVX-512, shorter steps overlap a ratio's divisions with the next step's lookups.
            is_ratio = self.vector_bits == 512 and distribution.has_high_register_pressure
            lane_count //= 2 if self.vector_bits == 256 or is_ratio else 1
        return lane_count, lane_count

    def _benefits_from_batches(self, spec: ElementwiseKernelSpec) -> bool:
        distribution = spec.distribution
        if spec.run_axis_count or self.vector_bits < 256:
            return False
        if self.vector_bits == 512:
            return distribution.positions_per_block == 4 and _is_contiguous_with_scalars(spec)
        # With many array parameters, or those of a count, the set-up of each element takes most of
        # the time. A single loop overlaps it with the engine's rounds.
        array_count = sum(access is not None for access in spec.parameters)
        return array_count <= (0 if distribution.default_dtype else _MAX_BATCHED_ARRAY_COUNT)

    def get_first_item(self, tiling: TilingConfig) -> Value:
        return constant(0, U32)

    def create_fallback_queue(self, tiling: TilingConfig, tile_start: Value) -> CpuFallbackQueue:
        return CpuFallbackQueue(tiling)

    def prefetch_bytes(self, address: Value, size: int = 1) -> None:
        # LLVM loads a step's cache lines in any order, which defeats the hardware prefetcher.
        for line_offset in range(0, size, _CACHE_LINE_BYTES):
            prefetch_address(address + (_PREFETCH_DISTANCE + line_offset), for_write=False)

    def create_thread_block(self, shared_bytes: int | None = None) -> "SingleThreadBlock":
        return SingleThreadBlock()

    def get_vector_alignment(self, size: int) -> int:
        return 1

    def transpose_warp_values(self, value: Value) -> Value:
        return value

    def store_step(self, address: Value, value: Value, alignment_reference: Value) -> None:
        store_value(address, value)

    def pack_mask(self, mask: Value) -> Value:
        if self.vector_bits == 256 and (float_type := masks.find_compared_float_type(mask)):
            return masks.pack_float_mask(mask, float_type)
        packed_type = Type("u", max(mask.lane_count, U64.bits))
        packed = bitcast_vector(mask, Type("u", mask.lane_count)).convert_to(packed_type)
        if self.vector_bits == 512 and packed_type == U64 and masks.compares_integers(mask):
            # LLVM would test the bit set for 0 with further vector operations.
            return Value(emit_inline_assembly("", packed.ir.type, "=r,0", [packed.ir]), U64)
        return packed

    def unpack_mask(self, packed_mask: Value, lane_count: int) -> Value:
        return bitcast_vector(packed_mask.convert_to(Type("u", lane_count)), BOOL)

    def gather_elements(self, buffer: Buffer, index: Value) -> Value:
        has_padded_bytes = isinstance(buffer, _PaddedBuffer) and buffer.type.size == 1
        if self.vector_bits == 512 and has_padded_bytes and index.lane_count >= 16:
            registers = split_lanes(index, index.lane_count // 16)
            return concatenate_lanes([_gather_bytes(buffer, x) for x in registers])
        read_lane = _create_lane_reader(index)
        return concatenate_lanes(
            [buffer.load_value(read_lane(i)) for i in range(index.lane_count)]
        ).convert_to(U32)

    def reduce_any(self, mask: Value) -> Value:
        return bitcast_vector(mask, Type("u", mask.lane_count)) != 0

    def multiply_wide(self, a: Value, b: Value) -> tuple[Value, Value]:
        if a.lane_count == 1:  # one instruction gives both halves
            wide_type = Type("u", 2 * a.type.bits)
            product = a.convert_to(wide_type) * b.convert_to(wide_type)
            return (product >> a.type.bits).convert_to(a.type), product.convert_to(a.type)
        return self._multiply_high(a, b), a * b

    def _multiply_high(self, a: Value, b: Value) -> Value:
        if a.type == U32 and a.lane_count >= 4:  # SIMD widening multiplies read only the even lanes
            x, y = bitcast_vector(a, U64), bitcast_vector(b, U64)
            even, odd = (x & LOW_32_MASK) * (y & LOW_32_MASK), (x >> 32) * (y >> 32)
            lane_indices = [i + i % 2 * a.lane_count for i in range(a.lane_count)]
            return shuffle_lanes(
                lane_indices, bitcast_vector(even >> 32, U32), bitcast_vector(odd, U32)
            )
        if a.type == U32:
            return (a.convert_to(U64) * b.convert_to(U64) >> 32).convert_to(U32)
        # There is no 64 x 64 -> 128-bit SIMD multiply, so add four 32-bit partial products.
        high_low = (a >> 32) * (b & LOW_32_MASK) + ((a & LOW_32_MASK) * (b & LOW_32_MASK) >> 32)
        low_high = (a & LOW_32_MASK) * (b >> 32) + (high_low & LOW_32_MASK)
        return (a >> 32) * (b >> 32) + (high_low >> 32) + (low_high >> 32)

    def emit_division(self, a: Value, b: Value, emit_default: Callable[[], Value]) -> Value:
        return emit_default()

    def emit_sqrt(self, x: Value, emit_default: Callable[[], Value]) -> Value:
        return emit_default()

    def clamp(
        self, x: Value, lower: Value, upper: Value, emit_default: Callable[[], Value]
    ) -> Value:
        return emit_default()

    def approximate_reciprocal(self, x: Value) -> Value:
        return 1 / x

    def convert_to_bfloat16(self, x: Value) -> Value | None:
        return None

    def insert_scheduling_barrier(self, value: Value) -> Value:
        # LLVM would schedule one register's whole chain of multiplications before the next one's,
        # and stall on each.
        register_count = value.lane_count * value.type.bits // self.vector_bits
        if not 2 <= register_count <= MAX_BARRIER_REGISTERS or self.vector_bits == 128:
            return value
        return concatenate_lanes(insert_register_barrier(split_lanes(value, register_count)))

    def prevent_hoisting(self, value: Value, loop_counter: Value) -> Value:
        return value

    def prepare_min_max_constant(self, value: Value) -> Value:
        return value

    def look_up_byte(self, table: ByteTable, word: Value, byte_index: int) -> Value:
        return table.load_entry(word, byte_index)

    def encrypt_aes_blocks(self, blocks: Value, round_keys: Sequence[Value], steps: range) -> Value:
        return aes.encrypt_aes_blocks(blocks, round_keys, steps, self.aes_bits, self._is_x86)

    def look_up_rows(self, table: LookupTable, index: Value) -> list[Value]:
        lane_count = min(index.lane_count, self.vector_bits // table.type.bits)
        if lane_count < table.column_count:
            rows = [table.load_row(i) for i in split_lanes(index, index.lane_count)]
            return [concatenate_lanes(column) for column in zip(*rows, strict=True)]
        if lane_count == register_tables.LANE_COUNT and len(table.rows) <= self.max_register_rows:
            registers = split_lanes(index, index.lane_count // lane_count)
            columns_by_register = [register_tables.look_up_rows(table, x) for x in registers]
        else:
            read_offset = _create_lane_reader(index * ROW_BYTES)
            columns_by_register = [
                _load_transposed_rows(table, read_offset, range(i, i + lane_count))
                for i in range(0, index.lane_count, lane_count)
            ]
        return [concatenate_lanes(column) for column in zip(*columns_by_register, strict=True)]


class ScalarTarget(CpuTarget):
    """The unoptimized tier's target. LLVM's fast instruction selector handles only scalar code."""

    outlines_scalar_calls, has_simd = True, False

    def __init__(self, has_float16_conversion: bool, aes_bits: int, is_x86: bool) -> None:
        super().__init__(32, has_float16_conversion, aes_bits, is_x86)

    def get_lane_count(self, registers: int) -> int:
        return 1

    def insert_scheduling_barrier(self, value: Value) -> Value:
        return value

    def look_up_rows(self, table: LookupTable, index: Value) -> list[Value]:
        rows = [table.load_row(i) for i in split_lanes(index, index.lane_count)]
        return [concatenate_lanes(column) for column in zip(*rows, strict=True)]


def _is_contiguous_with_scalars(spec: ElementwiseKernelSpec) -> bool:
    return spec == spec.create_contiguous_spec(spec.distribution, spec.out.dtype, spec.engine)


def _create_lane_reader(value: Value) -> Callable[[int], Value]:
    """Return a function that reads lane `i` of `value` from the stack.

    A load is cheaper than a lane extraction. Unless an earlier loop stored `value`, the load is
    volatile, so that LLVM keeps it as a load.
    """
    if precomputed := get_current_trace().locate_precomputed(value):
        if value.type != U32:
            return precomputed.load_value
        # The lookups that follow need the load ports, so one load reads two lanes.
        pairs = Buffer(precomputed.pointer, U64)
        return lambda i: pairs.load_value(i // 2) >> U32.bits * (i % 2) & LOW_32_MASK
    memory = Buffer.allocate_on_stack(value.type, value.lane_count)
    memory.store_value(0, value)
    return partial(memory.load_value, volatile=True)


class _PaddedBuffer(Buffer):
    """A buffer that a vector access may overrun by 64 elements."""


def _gather_bytes(buffer: Buffer, index: Value) -> Value:
    """Load 16 bytes of a `_PaddedBuffer` with a gather, which also reads the 3 bytes after each."""
    zeros, mask = (x.broadcast_lanes(16).ir for x in (constant(0, U32), constant(True, BOOL)))
    name, scale = "llvm.x86.avx512.mask.gather.dpi.512", constant(1, U32).ir
    arguments = [zeros, buffer.pointer, index.ir, mask, scale]
    return Value(get_current_trace().call_function(name, zeros.type, arguments), U32, 16) & 0xFF


def _load_transposed_rows(
    table: LookupTable, read_offset: Callable[[int], Value], lane_indices: range
) -> list[Value]:
    """Load one register's rows and transpose them, which is faster than a gather per column."""
    column_count, rows = table.column_count, table.get_buffer()
    vectors = [
        insert_arithmetic_fence(
            concatenate_lanes(
                [rows.load_row(read_offset(i)) for i in lane_indices[first::column_count]]
            )
        )
        for first in range(column_count)
    ]
    for _ in range(column_count // 2):
        evens, odds = zip(*map(deinterleave_lanes, vectors[::2], vectors[1::2]), strict=True)
        vectors = [*evens, *odds]
    return vectors


class SingleThreadBlock:
    """A `ThreadBlock` of one thread. Its shared memory is the stack, and it needs no atomics."""

    def is_first_thread(self) -> Value:
        return constant(True, BOOL)

    def allocate_buffer(self, name: str, element_type: Type, length: int) -> Buffer:
        return _PaddedBuffer.allocate_on_stack(element_type, length + 64)

    @contextmanager
    def distribute_range(
        self, start: Value, stop: Value, lane_count: int, group_size: Value | None = None
    ) -> Iterator[tuple[Value, Value]]:
        with emit_range_loop(start, stop, lane_count) as first_index:
            yield first_index, first_index + make_constant_vector(range(lane_count), U32)

    def add_atomically(self, buffer: Buffer, index: Value, amount: Value) -> None:
        lanes = (split_lanes(x, index.lane_count) for x in (index, amount))
        for element, addend in zip(*lanes, strict=True):
            buffer.store_value(element, buffer.load_value(element) + addend)

    def increment_counter(self, counter: Buffer) -> Value:
        previous = counter.load_value(0)
        counter.store_value(0, previous + 1)
        return previous
