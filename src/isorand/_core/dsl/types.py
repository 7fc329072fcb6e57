"""The element types of DSL values."""

from functools import cache
from typing import NamedTuple

from llvmlite import ir


class Type(NamedTuple):
    """A scalar element type. Unlike an LLVM integer type, it records signedness."""

    kind: str  # "f" float, "i" signed, "u" unsigned, "b" mask
    bits: int

    @property
    def size(self) -> int:
        """The size of one element in bytes."""
        return self.bits // 8

    @property
    def signed(self) -> "Type":
        return Type("i", self.bits)

    @property
    def unsigned(self) -> "Type":
        return Type("u", self.bits)

    @property
    def mantissa_bits(self) -> int:
        """The number of explicitly stored mantissa bits of a float type."""
        return {16: 10, 32: 23, 64: 52}[self.bits]

    @property
    def exponent_bias(self) -> int:
        """The exponent bias of a float type."""
        return (1 << (self.bits - self.mantissa_bits - 2)) - 1

    def to_llvm(self, lane_count: int = 1) -> ir.Type:
        return _get_llvm_type(self, lane_count)

    def get_intrinsic_suffix(self, lane_count: int = 1) -> str:
        """Return the type's suffix in the names of overloaded LLVM intrinsics, such as "v8f32"."""
        element = f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return element if lane_count == 1 else f"v{lane_count}{element}"


_LLVM_FLOAT_TYPES = {16: ir.HalfType(), 32: ir.FloatType(), 64: ir.DoubleType()}


@cache  # each instance also caches its text
def _get_llvm_type(type: Type, lane_count: int) -> ir.Type:
    element = _LLVM_FLOAT_TYPES[type.bits] if type.kind == "f" else ir.IntType(type.bits)
    return element if lane_count == 1 else ir.VectorType(element, lane_count)


BOOL = Type("b", 1)
F16, F32, F64 = Type("f", 16), Type("f", 32), Type("f", 64)
I32, I64, I128 = Type("i", 32), Type("i", 64), Type("i", 128)
U8, U16, U32, U64 = Type("u", 8), Type("u", 16), Type("u", 32), Type("u", 64)
