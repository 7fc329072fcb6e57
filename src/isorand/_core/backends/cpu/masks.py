"""Packing a mask of float comparisons into a bit set, on AVX2.

LLVM narrows each comparison in the mask to bytes, with a slow permutation after every pack
instruction. Combining them at full width, and then taking each register's sign bits, is faster.
"""

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

from isorand._core.dsl import F32, F64, U32, U64, Type, Value
from isorand._core.dsl.trace import emit_inline_assembly
from isorand._core.dsl.vectors import insert_arithmetic_fence, split_lanes

_REGISTER_BITS = 256
_MIN_LANE_COUNT = 16
_LOGICAL_OPERATORS: dict[str, Callable[[Value, Value], Value]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def find_compared_float_type(mask: Value) -> Type | None:
    """Return the float type of all comparisons in `mask`, if `pack_float_mask` should pack it."""
    if not _MIN_LANE_COUNT <= mask.lane_count <= U64.bits:
        return None
    types = set(_list_compared_types(mask.ir))
    return next((x for x in (F32, F64) if types == {x.to_llvm(mask.lane_count)}), None)


def pack_float_mask(mask: Value, type: Type) -> Value:
    """Implement `TargetIntrinsics.pack_mask`, for the result of `find_compared_float_type`."""
    # LLVM would merge pairs of the intrinsic into pack instructions again.
    instruction = f"vmovmskp{'d' if type == F64 else 's'} $1, ${{0:k}}"

    def get_sign_bits(register: Value) -> Value:
        return Value(emit_inline_assembly(instruction, U64.to_llvm(), "=r,x", [register.ir]), U64)

    def extend_mask(node: Any) -> Value:
        """Return the mask `node` as integer lanes of 0 or -1."""
        opname = getattr(node, "opname", "")
        if opname in _LOGICAL_OPERATORS:
            return _LOGICAL_OPERATORS[opname](*map(extend_mask, node.sources))
        extended = Value(node, Type("i", 1), mask.lane_count).convert_to(type.signed)
        # The fence keeps LLVM from moving the logical operators before the extension.
        return insert_arithmetic_fence(extended) if opname == "fcmp" else extended

    lane_count = _REGISTER_BITS // type.bits
    registers = split_lanes(extend_mask(mask.ir), mask.lane_count // lane_count)
    return reduce(
        operator.or_, (get_sign_bits(x) << i * lane_count for i, x in enumerate(registers))
    )


def compares_integers(mask: Value) -> bool:
    return U32.to_llvm(mask.lane_count) in _list_compared_types(mask.ir)


def _list_compared_types(node: Any) -> Iterator[Any]:
    opname = getattr(node, "opname", "")
    if opname in _LOGICAL_OPERATORS:
        for source in node.sources:
            yield from _list_compared_types(source)
    elif opname in ("fcmp", "icmp"):
        yield node.sources[0].type
