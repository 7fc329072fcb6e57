"""The `block` pseudo-instruction, which computes one block of an engine.

Fragments contain it in place of the engine's code, so they serve every engine, and a header holds
that code once, as a macro.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import NoReturn

from llvmlite import ir

from isorand._core.dsl import U32, U64, Value, get_current_trace
from isorand._core.dsl.trace import emit_inline_assembly
from isorand._core.dsl.vectors import concatenate_lanes
from isorand._core.engines.block_engine import BlockEngine, use_engine
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations.device_code.fragment import (
    Fragment,
    Operand,
    Table,
    compile_fragment,
)

_OPCODE = "block"
_OUTPUTS = tuple(Operand(f"word{i}", U32) for i in range(4))
_INPUTS = tuple(Operand(name, U32) for name in ("c0", "c1", "c2", "c3", "k0", "k1"))


def _emit_block(inputs: Sequence[Value]) -> list[Value]:
    words = [x.convert_to(U32).ir for x in inputs]
    text = f"{_OPCODE} {{$0, $1, $2, $3}}, $4, $5, $6, $7, $8, $9;"
    block_type = ir.LiteralStructType([U32.to_llvm()] * 4)
    block = emit_inline_assembly(text, block_type, "=r,=r,=r,=r,r,r,r,r,r,r", words)
    return [Value(get_current_trace().builder.extract_value(block, i), U32) for i in range(4)]


def _reject_word_run(key: Value) -> NoReturn:
    raise TypeError("a fragment computes one block at a time; word runs are for CPU loops")


PLACEHOLDER_ENGINE = BlockEngine(
    "placeholder",
    "placeholder",
    lambda inputs: [word.convert_to(U64) for word in _emit_block(inputs)],
    _emit_block,
    lambda inputs, _: concatenate_lanes(_emit_block(inputs)),
    _reject_word_run,
)


def _emit_engine(engine: str, *inputs: Value) -> list[Value]:
    with use_engine(ENGINES[engine]):
        return ENGINES[engine].compute_blocks([x.convert_to(U64) for x in inputs])


@cache
def compile_block(engine: str) -> Fragment:
    """Return the fragment that replaces the pseudo-instruction for `engine`."""
    return compile_fragment(partial(_emit_engine, engine), _OUTPUTS, _INPUTS)


def format_block(engine: str, operand_texts: Sequence[str]) -> list[str]:
    """Return the lines of one block. Its registers have a prefix, so they shadow no operand."""
    return compile_block(engine).format_scope(operand_texts, register_prefix="e")


def parse_block_operands(line: str) -> list[str] | None:
    """Return the operands of `line` if it is the pseudo-instruction, and otherwise None."""
    opcode, _, operands = line.partition(" ")
    if opcode != _OPCODE:
        return None
    return operands.replace("{", "").replace("}", "").rstrip(";").split(",")


def list_tables(fragment: Fragment, engine: str) -> tuple[Table, ...]:
    """Return the tables that `fragment` reads, including those of the engine."""
    has_block = any(map(parse_block_operands, fragment.statements))
    return fragment.tables + (compile_block(engine).tables if has_block else ())
