"""Lookups in short float32 tables with AVX-512's permutes, which need no load for each lane."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from isorand._core.dsl import BOOL, F32, U32, Value, constant, get_current_trace
from isorand._core.dsl.memory import Buffer, LookupTable
from isorand._core.dsl.trace import emit_inline_assembly
from isorand._core.dsl.vectors import make_constant_vector

LANE_COUNT = 16
_BLOCK_LENGTH = 2 * LANE_COUNT  # the entries among which one permute selects
MAX_ROW_COUNT = 2 * _BLOCK_LENGTH  # loading each lane's row is faster for longer tables
_COLUMN_COUNT = 4


def look_up_rows(table: LookupTable, index: Value) -> list[Value]:
    """Look up `LANE_COUNT` rows, at `index` modulo the row count.

    The row count must be `MAX_ROW_COUNT` or half of it.
    """
    if len(table.rows) == _BLOCK_LENGTH:
        return [_permute_entries(column, index) for column in zip(*table.rows, strict=True)]
    assert len(table.rows) == MAX_ROW_COUNT, f"{table.name} has {len(table.rows)} rows"
    return _permute_two_blocks(table, index)


def _permute_entries(entries: Sequence[float], index: Value) -> Value:
    low, high = (make_constant_vector(entries[i : i + LANE_COUNT], F32).ir for i in (0, LANE_COUNT))
    name = "llvm.x86.avx512.vpermi2var.ps.512"
    node = get_current_trace().call_function(name, low.type, [low, index.ir, high])
    return Value(node, F32, LANE_COUNT)


def _permute_two_blocks(table: LookupTable, index: Value) -> list[Value]:
    """Implement `look_up_rows` for `MAX_ROW_COUNT` rows.

    A lane holds its index until the masked permute of its block replaces it. From an intrinsic and
    a select, LLVM would emit an unmasked permute and a blend.
    """
    content = np.array(table.rows, np.float32).T.tobytes()
    columns = Buffer.declare_global(f"{table.name}_columns", F32, content, 0)
    # Outputs: $0 to $3 are the columns, $4 a temporary, and $5 and $6 the blocks' masks.
    # Inputs: $7 is `index`, $8 `block_bit`, and $9 the address of `columns`.
    instructions = ["vptestmd $8, $7, $6", "knotw $6, $5"]
    for column in range(_COLUMN_COUNT):
        instructions.append(f"vmovaps $7, ${column}")
        for block, mask in enumerate(("{$5}", "{$6}")):
            offset = (column * MAX_ROW_COUNT + block * _BLOCK_LENGTH) * F32.size
            instructions += [
                f"vmovaps {offset}($9), $4",
                f"vpermi2ps {offset + LANE_COUNT * F32.size}($9), $4, ${column} {mask}",
            ]
    output_types = [F32.to_llvm(LANE_COUNT)] * (_COLUMN_COUNT + 1) + [BOOL.to_llvm(LANE_COUNT)] * 2
    block_bit = constant(_BLOCK_LENGTH, U32).broadcast_lanes(LANE_COUNT)
    outputs = emit_inline_assembly(
        "\n".join(instructions),
        ir.LiteralStructType(output_types),
        "=&v,=&v,=&v,=&v,=&v,=&^Yk,=&^Yk,v,v,r",
        [index.ir, block_bit.ir, columns.pointer],
    )
    builder = get_current_trace().builder
    return [Value(builder.extract_value(outputs, i), F32, LANE_COUNT) for i in range(_COLUMN_COUNT)]
