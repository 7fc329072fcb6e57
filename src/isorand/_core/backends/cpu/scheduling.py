"""A barrier for LLVM's instruction scheduler on x86-64."""

from collections.abc import Sequence

from llvmlite import ir

from isorand._core.dsl import Value, get_current_trace
from isorand._core.dsl.trace import emit_inline_assembly

MAX_BARRIER_REGISTERS = 8  # half of AVX2's registers


def insert_register_barrier(registers: Sequence[Value]) -> list[Value]:
    """Return `registers`, forcing all of them to be computed before any is used.

    The barrier is empty inline assembly that has each vector register as an operand.
    """
    count, builder = len(registers), get_current_trace().builder
    constraints = ",".join(["=v"] * count + [str(i) for i in range(count)])
    result_type = ir.LiteralStructType([x.ir.type for x in registers])
    outputs = emit_inline_assembly("", result_type, constraints, [x.ir for x in registers])
    return [
        Value(builder.extract_value(outputs, i), x.type, x.lane_count)
        for i, x in enumerate(registers)
    ]
