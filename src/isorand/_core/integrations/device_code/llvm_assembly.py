"""Fragments as LLVM inline assembly."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from isorand._core.integrations.device_code import blocks
from isorand._core.integrations.device_code.fragment import Fragment, Operand, Table


class InlineAssembly(NamedTuple):
    """A pure `asm` call. Its operands are named, so that a sequence of calls can share values."""

    text: str
    outputs: tuple[Operand, ...]
    inputs: tuple[Operand, ...]

    @property
    def constraints(self) -> str:
        outputs = (f"={x.constraint}" for x in self.outputs)
        return ",".join([*outputs, *(x.constraint for x in self.inputs)])


def _define_table(table: Table) -> InlineAssembly:
    """Return assembly that defines `table` in a local scope, and gives its address."""
    words = table.words
    definition = f".global .align 128 .b64 table[{len(words)}] = {{{','.join(map(hex, words))}}};"
    return InlineAssembly(f"{{\n{definition}\nmov.u64 $0,table;\n}}", (table.operand,), ())


def convert_fragment(fragment: Fragment, engine: str) -> InlineAssembly:
    """Return the call that runs `fragment`. Its last inputs are the addresses of its tables."""
    tables, lines = blocks.list_tables(fragment, engine), []
    for line in fragment.format_assembly(tables, "$"):
        block_operands = blocks.parse_block_operands(line)
        lines += blocks.format_block(engine, block_operands) if block_operands else [line]
    inputs = (*fragment.inputs, *(x.operand for x in tables))
    return InlineAssembly("\n".join(lines), fragment.outputs, inputs)


def generate_standalone_calls(
    fragments: Iterable[Fragment], engine: str
) -> Iterator[InlineAssembly]:
    """Yield calls that run `fragments` in order, and need no definition in the enclosing module."""
    for fragment in fragments:
        yield from map(_define_table, blocks.list_tables(fragment, engine))
        yield convert_fragment(fragment, engine)
