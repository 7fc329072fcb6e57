"""An embedded DSL: typed values whose Python operators emit LLVM IR.

A `Value` is a vector, with one element per SIMD lane, or a scalar that all lanes share. Every
operation is exactly specified by IEEE 754 and gives the same result on every target.
"""

from isorand._core.dsl.control import (
    Variable,
    apply_mask,
    emit_if,
    emit_if_else,
    emit_loop,
    emit_range_loop,
    select_branch,
    update_masked_lanes,
)
from isorand._core.dsl.trace import get_current_trace
from isorand._core.dsl.types import BOOL, F16, F32, F64, I32, I64, I128, U8, U16, U32, U64, Type
from isorand._core.dsl.values import (
    Operand,
    Value,
    apply_sign,
    clamp,
    constant,
    fma,
    maximum,
    minimum,
    multiply_wide,
    sqrt,
    where,
)

__all__ = [
    "BOOL",
    "F16",
    "F32",
    "F64",
    "I32",
    "I64",
    "I128",
    "U8",
    "U16",
    "U32",
    "U64",
    "Operand",
    "Type",
    "Value",
    "Variable",
    "apply_mask",
    "apply_sign",
    "clamp",
    "constant",
    "emit_if",
    "emit_if_else",
    "emit_loop",
    "emit_range_loop",
    "fma",
    "get_current_trace",
    "maximum",
    "minimum",
    "multiply_wide",
    "select_branch",
    "sqrt",
    "update_masked_lanes",
    "where",
]
