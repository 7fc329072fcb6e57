"""Memory access: callers' arrays by U64 address, and a kernel's own buffers and tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from isorand._core.dsl.builder import TextValue
from isorand._core.dsl.control import emit_if
from isorand._core.dsl.trace import get_current_trace
from isorand._core.dsl.types import BOOL, I32, U8, U32, U64, Type
from isorand._core.dsl.values import Value, constant, where
from isorand._core.dsl.vectors import concatenate_lanes, extract_lane

ROW_BYTES = 16
BYTE_TABLE_LENGTH = 256
_BUFFER_ALIGNMENT = 64  # bytes


def _format_bytes(content: bytes) -> str:
    """Return the IR literal of the non-empty `content`."""
    return 'c"\\' + content.hex("\\") + '"'


def _convert_to_pointer(address: Value) -> Any:
    trace = get_current_trace()
    return trace.builder.inttoptr(address.ir, ir.PointerType(addrspace=trace.target.address_space))


def load_value(address: Value, type: Type, lane_count: int = 1, align: int = 1) -> Value:
    """Load `lane_count` consecutive elements from the scalar `address`."""
    node = get_current_trace().builder.load(
        _convert_to_pointer(address), typ=type.to_llvm(lane_count), align=align
    )
    return Value(node, type, lane_count)


def store_value(address: Value, value: Value, align: int = 1) -> None:
    """Store the lanes of `value` consecutively at the scalar `address`."""
    get_current_trace().builder.store(value.ir, _convert_to_pointer(address), align=align)


# The masked intrinsics' operand in LLVM 20. LLVM 22 converts it to an attribute when it parses.
_BYTE_ALIGNMENT = ir.IntType(32)(1)


def supports_masked_access(type: Type) -> bool:
    """Return whether the target has masked vector loads and stores for elements of `type`."""
    return get_current_trace().target.vector_bits >= (256 if type.size >= 4 else 512)


def load_masked_lanes(address: Value, type: Type, mask: Value) -> Value:
    """Load consecutive elements. Lanes outside `mask` are 0 and do not access memory."""
    vector_type = type.to_llvm(mask.lane_count)
    name = f"llvm.masked.load.{type.get_intrinsic_suffix(mask.lane_count)}.p0"
    return Value(
        get_current_trace().call_function(
            name,
            vector_type,
            [_convert_to_pointer(address), _BYTE_ALIGNMENT, mask.ir, vector_type(None)],
        ),
        type,
        mask.lane_count,
    )


def store_masked_lanes(address: Value, value: Value, mask: Value) -> None:
    """Store consecutive elements. Lanes outside `mask` do not access memory."""
    name = f"llvm.masked.store.{value.type.get_intrinsic_suffix(value.lane_count)}.p0"
    get_current_trace().call_function(
        name, ir.VoidType(), [value.ir, _convert_to_pointer(address), _BYTE_ALIGNMENT, mask.ir]
    )


def gather_lanes(addresses: Value, type: Type) -> Value:
    """Load one element from each lane's address."""
    lane_indices = range(addresses.lane_count)
    return concatenate_lanes(
        [load_value(extract_lane(addresses, i), type, align=type.size) for i in lane_indices]
    )


def scatter_lanes(addresses: Value, value: Value, mask: Value | None = None) -> None:
    """Store each lane of `value` at that lane's address, skipping lanes outside `mask`."""
    # A CPU would mispredict per-lane branches, so masked-off lanes store to a scratch slot.
    if mask is not None and get_current_trace().target.address_space == 0:
        addresses, mask = (
            where(mask, addresses, Buffer.allocate_on_stack(value.type, 1).get_address()),
            None,
        )
    for i in range(addresses.lane_count):
        with emit_if(constant(True, BOOL) if mask is None else extract_lane(mask, i)):
            store_value(extract_lane(addresses, i), extract_lane(value, i), align=value.type.size)


def prefetch_address(address: Value, for_write: bool = True) -> None:
    """Prefetch the cache line at `address`, which need not be valid. For CPUs only."""
    # Read or write, locality 3 (keep in all cache levels), and cache type 1 (data).
    options = [constant(x, I32).ir for x in (int(for_write), 3, 1)]
    get_current_trace().call_function(
        "llvm.prefetch.p0", ir.VoidType(), [_convert_to_pointer(address), *options]
    )


def update_atomically(
    operation: str, address: Value, value: Value, ordering: str = "monotonic"
) -> Value:
    """Atomically apply `operation`, such as "umin" or "add", and return the previous value."""
    return Value(
        get_current_trace().builder.atomic_rmw(
            operation, _convert_to_pointer(address), value.ir, ordering
        ),
        value.type,
    )


def compare_exchange(address: Value, expected: Value, value: Value) -> Value:
    """Atomically store `value` if `address` holds `expected`, and return the previous value."""
    builder = get_current_trace().builder
    outcome = builder.cmpxchg(
        _convert_to_pointer(address), expected.ir, value.ir, "monotonic", "monotonic"
    )
    return Value(builder.extract_value(outcome, 0), value.type)


@dataclass(frozen=True)
class Buffer:
    """A typed array in memory that the kernel owns: a stack slot or a module global."""

    pointer: Any
    type: Type

    @classmethod
    def allocate_on_stack(cls, type: Type, length: int) -> "Buffer":
        slot = get_current_trace().allocate_stack_slot(ir.ArrayType(type.to_llvm(), length))
        slot.align = _BUFFER_ALIGNMENT
        return cls(slot, type)

    @classmethod
    def allocate_dynamically(cls, type: Type, length: Value) -> "Buffer":
        """Grow the stack by `length` elements, until the function returns."""
        return cls(get_current_trace().builder.alloca(type.to_llvm(), length.ir), type)

    @classmethod
    def from_address(cls, address: Value, type: Type) -> "Buffer":
        """Unlike address arithmetic, indexing lets LLVM fold loads from a constant global."""
        pointer_type = type.to_llvm().as_pointer(get_current_trace().target.address_space)
        return cls(get_current_trace().builder.inttoptr(address.ir, pointer_type), type)

    @classmethod
    def declare_global(
        cls, name: str, type: Type, content: bytes | int, address_space: int
    ) -> "Buffer":
        """Return the module global `name`, defining it on first use.

        `content` is either the bytes of a constant or the byte count of an uninitialised variable.
        """
        module = get_current_trace().function.module
        if name not in module.globals:
            is_constant = isinstance(content, bytes)
            array_type = ir.ArrayType(
                U8.to_llvm(), len(content) if isinstance(content, bytes) else content
            )
            variable = ir.GlobalVariable(module, array_type, name, address_space)
            text = _format_bytes(content) if isinstance(content, bytes) else "undef"
            variable.initializer = TextValue(array_type, text)
            variable.linkage, variable.global_constant, variable.align = (
                "internal",
                is_constant,
                _BUFFER_ALIGNMENT,
            )
        return cls(module.globals[name], type)

    def _get_element_pointer(self, index: Value | int) -> Any:
        offset = constant(index, I32) if isinstance(index, int) else index.convert_to(U64)
        builder, address_space = get_current_trace().builder, self.pointer.type.addrspace
        base = builder.bitcast(self.pointer, self.type.to_llvm().as_pointer(address_space))
        element = builder.gep(base, [offset.ir], inbounds=True)
        element.type = ir.PointerType(addrspace=address_space)
        return element

    def advance_start(self, index: Value | int) -> "Buffer":
        """Return a view of the elements from `index` on."""
        start = self._get_element_pointer(index)
        start.type = self.type.to_llvm().as_pointer(self.pointer.type.addrspace)
        return Buffer(start, self.type)

    def load_value(
        self, index: Value | int, lane_count: int = 1, volatile: bool = False, aligned: bool = True
    ) -> Value:
        """Load `lane_count` consecutive elements, starting at `index`.

        If `aligned`, `index` must be a multiple of `lane_count`. If `volatile`, LLVM performs the
        load even where it could forward the stored value.
        """
        align = min(self.type.size * lane_count, ROW_BYTES) if aligned else self.type.size
        node = get_current_trace().builder.load(
            self._get_element_pointer(index), self.type.to_llvm(lane_count), align, volatile
        )
        return Value(node, self.type, lane_count)

    def load_row(self, byte_offset: Value) -> Value:
        """Load `ROW_BYTES` bytes as a vector. `byte_offset` must be a multiple of `ROW_BYTES`."""
        start, lane_count = (
            Buffer(self.pointer, U8)._get_element_pointer(byte_offset),
            ROW_BYTES // self.type.size,
        )
        node = get_current_trace().builder.load(
            start, typ=self.type.to_llvm(lane_count), align=ROW_BYTES
        )
        return Value(node, self.type, lane_count)

    def store_value(self, index: Value | int, value: Value, aligned: bool = True) -> None:
        """Store `value` at `index`, which if `aligned` must be a multiple of its lane count."""
        align = min(self.type.size * value.lane_count, ROW_BYTES) if aligned else self.type.size
        get_current_trace().builder.store(value.ir, self._get_element_pointer(index), align=align)

    def update_atomically(self, operation: str, index: Value | int, value: Value) -> Value:
        """Atomically apply `operation` to the element at `index`, and return its previous value."""
        pointer, builder = self._get_element_pointer(index), get_current_trace().builder
        return Value(builder.atomic_rmw(operation, pointer, value.ir, "monotonic"), self.type)

    def atomic_add(self, index: Value | int, amount: Value) -> Value:
        return self.update_atomically("add", index, amount)

    def get_address(self) -> Value:
        return Value(get_current_trace().builder.ptrtoint(self.pointer, U64.to_llvm()), U64)


def precompute_value(value: Value) -> Value:
    """Return `value`. A kernel that has batches computes it in an earlier loop, and loads it."""
    buffer = get_current_trace().locate_precomputed(value)
    return buffer.load_value(0, value.lane_count) if buffer else value


@dataclass(frozen=True)
class ByteTable:
    """A constant table with one U32 entry for each value of a byte."""

    name: str
    entries: Sequence[int]

    def get_buffer(self) -> Buffer:
        content = np.array(self.entries, np.uint32).tobytes()
        address_space = get_current_trace().target.address_space
        return Buffer.declare_global(self.name, U32, content, address_space)

    def load_entry(self, word: Value, byte_index: int) -> Value:
        """Load the entry for byte `byte_index` of the scalar U32 `word`."""
        return self.get_buffer().load_value(word >> 8 * byte_index & 0xFF)


@dataclass(frozen=True)
class LookupTable:
    """A constant table of 16-byte rows, which any target can read with one load per lane."""

    name: str
    type: Type
    rows: Sequence[Sequence[float]]

    @property
    def column_count(self) -> int:
        return ROW_BYTES // self.type.size

    @property
    def byte_count(self) -> int:
        return len(self.rows) * ROW_BYTES

    def get_buffer(self) -> Buffer:
        if self.name in (module_globals := get_current_trace().function.module.globals):
            return Buffer(module_globals[self.name], self.type)
        content = np.array(self.rows, f"{self.type.kind}{self.type.size}").tobytes()
        return Buffer.declare_global(
            self.name, self.type, content, get_current_trace().target.address_space
        )

    def __getitem__(self, index: Value) -> list[Value]:
        """Look up each lane's row, and return one value per column."""
        if index.lane_count == 1 and get_current_trace().is_outlining:
            return self.load_row(index)
        return get_current_trace().target.look_up_rows(self, index)

    def load_row(self, index: Value) -> list[Value]:
        """Load the row at the scalar `index`, and return one scalar per column."""
        row = self.get_buffer().load_row(index * ROW_BYTES)
        return [extract_lane(row, column) for column in range(self.column_count)]
