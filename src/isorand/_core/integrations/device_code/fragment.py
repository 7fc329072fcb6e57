"""Compilation of a DSL function to a fragment: PTX statements for use as inline assembly."""

import re
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.backends.compiler import compile_lock
from isorand._core.backends.cuda.ptx import load_module_ptx
from isorand._core.backends.cuda.target import CudaTarget, select_ptx_architecture
from isorand._core.dsl import F32, F64, U32, U64, Type, Value
from isorand._core.dsl.memory import LookupTable
from isorand._core.dsl.trace import emit_inline_assembly, trace_function
from isorand._core.dsl.vectors import concatenate_lanes, split_lanes

# The user's compiler selects the GPU, so fragments use only the instructions that every GPU has.
_ARCHITECTURE = select_ptx_architecture(0)
_CONSTRAINTS = {U32: "r", U64: "l", F32: "f", F64: "d"}
# LLVM's register classes. Without LLVM's % prefix, they cannot shadow an operand's register.
REGISTER_TYPES = {"p": "pred", "rs": "b16", "r": "b32", "rd": "b64", "rf": "b32", "rfd": "b64"}
REGISTER_PATTERN = re.compile(r"\b(p|rs|rd|r|rf|rfd)(\d+)\b")
_END_LABEL = "END"
# ptxas confuses a predicate or a label with a global symbol of the same name, such as a user's
# variable `S1`. C++ reserves the global names that start with an underscore.
_CLASHING_NAME_PATTERN = re.compile(rf"\b(?=p[\d<]|[LS]\d|{_END_LABEL}\b)")


class Operand(NamedTuple):
    """An input or an output of a fragment. Statements refer to it by `name`."""

    name: str
    type: Type  # U32, U64, F32 or F64

    @property
    def constraint(self) -> str:
        """The operand's letter in an inline assembly constraint."""
        return _CONSTRAINTS[self.type]


class Table(NamedTuple):
    """A constant array in global memory. A fragment receives its address as an operand."""

    name: str
    content: bytes

    @property
    def operand(self) -> Operand:
        return Operand(self.name, U64)

    @property
    def words(self) -> list[int]:
        """The content as 64-bit words."""
        return [word for (word,) in struct.iter_unpack("<Q", self.content)]


class Fragment(NamedTuple):
    """A pure function as PTX statements, which have no semicolons. A label ends with a colon."""

    outputs: tuple[Operand, ...]
    inputs: tuple[Operand, ...]
    statements: tuple[str, ...]
    tables: tuple[Table, ...] = ()

    def format_scope(self, operand_texts: Sequence[str], register_prefix: str = "") -> list[str]:
        """Return the lines of a PTX scope, given the text of each output and then of each input.

        An enclosing scope must declare a register for each table.
        """
        text = "\n".join(x if x.endswith((":", ";}")) else f"{x};" for x in self.statements)
        counts: dict[str, int] = {}
        for name, number in REGISTER_PATTERN.findall(text):
            counts[name] = max(counts.get(name, 0), int(number) + 1)
        declarations = [
            f".reg .{REGISTER_TYPES[name]} {register_prefix}{name}<{count}>;"
            for name, count in counts.items()
        ]
        if register_prefix:
            text = REGISTER_PATTERN.sub(rf"{register_prefix}\g<0>", text)
        text = _CLASHING_NAME_PATTERN.sub("_", "\n".join([*declarations, text]))
        texts = dict(zip((x.name for x in self.outputs + self.inputs), operand_texts, strict=True))
        text = re.sub(rf"\b(?:{'|'.join(texts)})\b", lambda match: texts[match[0]], text)
        return ["{", *text.splitlines(), "}"]

    def format_assembly(self, tables: Sequence[Table], sigil: str) -> list[str]:
        """Return the lines of an inline assembly template, with `sigil` before operand numbers.

        The operands are the outputs, the inputs, and then the address of each of `tables`.
        """
        count = len(self.outputs) + len(self.inputs)
        moves = [
            f".reg .b64 {x.name};mov.b64 {x.name},{sigil}{count + i};" for i, x in enumerate(tables)
        ]
        scope = self.format_scope([f"{sigil}{i}" for i in range(count)])
        return ["{", *moves, *scope, "}"] if tables else scope


class _FragmentTarget(CudaTarget):
    """A fragment runs in divergent code of any block size, so it cannot use shared memory."""

    def look_up_rows(self, table: LookupTable, index: Value) -> list[Value]:
        rows = [table.load_row(x) for x in split_lanes(index, index.lane_count)]
        return [concatenate_lanes(column) for column in zip(*rows, strict=True)]


def _emit_module(
    emit_body: Callable[..., Sequence[Value]], outputs: Sequence[Operand], inputs: Sequence[Operand]
) -> Any:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), []), "fragment")
    with trace_function(function, _FragmentTarget(_ARCHITECTURE)) as trace:
        arguments = []
        for x in inputs:
            text = f"mov.b{x.type.bits} $0, {x.name};"
            node = emit_inline_assembly(text, x.type.to_llvm(), f"={x.constraint}", [])
            arguments.append(Value(node, x.type))
        results = [x.ir for x in emit_body(*arguments)]
        # One statement writes all outputs, so LLVM cannot move the read of an input after it.
        text = "".join(f"mov.b{x.type.bits} {x.name}, ${i};" for i, x in enumerate(outputs))
        signature = ir.FunctionType(ir.VoidType(), [x.type.to_llvm() for x in outputs])
        trace.builder.asm(signature, text, ",".join(x.constraint for x in outputs), results, True)
        trace.builder.ret_void()
    return module


def _parse_statements(ptx: str) -> tuple[str, ...]:
    """Return the statements of the only function in `ptx`, without declarations or whitespace."""
    body = re.sub(r"//.*", "", ptx[ptx.index("\n{\n") + 3 : ptx.rindex("\n}")])
    body = re.sub(r"^\s*\.(?:reg|pragma)\s.*", "", body, flags=re.MULTILINE)
    body = re.sub(r"%(?=fd?\d)", "%r", body)  # LLVM 20's float registers: f32 is also a type
    body = re.sub(r"\$L__BB\d+_(\d+)", r"L\1", body).replace("%", "")
    body = re.sub(r"\bret;", f"bra {_END_LABEL};", body)
    # LLVM unpacks an unused half into a temporary register, for toolkits older than CUDA 11.1.
    body = re.sub(r"\{ \.reg \.b\d+ tmp; (.*)tmp(.*;) \}", r"\1_\2", body)
    # A nested scope, which declares its own temporary register, stays one statement.
    statements = re.findall(r"\{\s*\.reg[^\n]*\}|\w+:|[^;\s][^;]*", body)
    return (*(re.sub(r"\s+", " ", x).replace(", ", ",") for x in statements), f"{_END_LABEL}:")


def _parse_tables(ptx: str) -> tuple[Table, ...]:
    return tuple(
        Table(name, bytes(map(int, numbers.split(","))).ljust(int(size), b"\0"))
        for name, size, numbers in re.findall(r"\.global .* (\w+)\[(\d+)\] = \{(.*)\}", ptx)
    )


def compile_fragment(
    emit_body: Callable[..., Sequence[Value]], outputs: Sequence[Operand], inputs: Sequence[Operand]
) -> Fragment:
    """Compile `emit_body`, which maps the values of `inputs` to those of `outputs`."""
    emit_module = partial(_emit_module, emit_body, tuple(outputs), tuple(inputs))
    with compile_lock:
        ptx = load_module_ptx(emit_module, _ARCHITECTURE).decode()
    return Fragment(tuple(outputs), tuple(inputs), _parse_statements(ptx), _parse_tables(ptx))
