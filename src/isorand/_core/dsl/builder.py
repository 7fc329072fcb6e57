"""An IR builder that formats the most frequent instructions as text when they are created.

llvmlite validates, names and later prints each instruction through a dozen Python calls. `Value`
has already checked the operand types, and LLVM verifies the module.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from isorand._core.dsl.types import BOOL

_PREDICATES = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


class TextValue(ir.Value):
    """A constant that is stored as IR text. A splat is then printed once instead of per lane."""

    def __init__(self, type: Any, text: str) -> None:
        self.type, self._text = type, text

    def get_reference(self) -> str:
        return self._text

    def __str__(self) -> str:
        return f"{self.type} {self._text}"


class _TextInstruction(ir.Value):
    """An immutable instruction. `sources` are the operands of a cast or a binary operator."""

    def __init__(self, type: Any, opname: str, name: str, text: str, *sources: Any) -> None:
        self.type, self.opname, self.sources = type, opname, sources
        self._name, self._text = name, text

    @property
    def function_type(self) -> Any:
        """The signature that `IRBuilder.call` reads from the pointer of an indirect call."""
        return self.type.pointee

    def get_reference(self) -> str:
        return self._name

    def __str__(self) -> str:
        return self._text


def _define_binary_method(opname: str) -> Callable[..., Any]:
    def emit_binary(self: "TextBuilder", a: Any, b: Any) -> Any:
        operands = f"{a.type} {a.get_reference()}, {b.get_reference()}"
        return self._append_instruction(a.type, opname, operands, a, b)

    return emit_binary


def _define_cast_method(opname: str) -> Callable[..., Any]:
    def emit_cast(self: "TextBuilder", value: Any, type: Any) -> Any:
        if value.type is type or value.type == type:
            return value
        operands = f"{value.type} {value.get_reference()} to {type}"
        return self._append_instruction(type, opname, operands, value)

    return emit_cast


def _define_comparison_method(opname: str, prefix: str) -> Callable[..., Any]:
    def emit_comparison(self: "TextBuilder", symbol: str, a: Any, b: Any) -> Any:
        is_signless = opname == "icmp" and symbol in ("==", "!=")
        predicate = ("" if is_signless else prefix) + _PREDICATES[symbol]
        operands = f"{predicate} {a.type} {a.get_reference()}, {b.get_reference()}"
        mask_type = BOOL.to_llvm(getattr(a.type, "count", 1))
        return self._append_instruction(mask_type, opname, operands, a, b)

    return emit_comparison


def _format_operands(*operands: Any) -> str:
    return ", ".join([f"{x.type} {x.get_reference()}" for x in operands])


def _format_alignment(align: int | None) -> str:
    return "" if align is None else f", align {align}"


class TextBuilder(ir.IRBuilder):
    """All builders of one function must share `value_ids`, which numbers its values."""

    def __init__(self, block: Any = None, value_ids: Iterator[int] | None = None) -> None:
        super().__init__(block)
        self.value_ids = value_ids or itertools.count()

    def _append_instruction(self, type: Any, opname: str, operands: str, *sources: Any) -> Any:
        name = f"%v{next(self.value_ids)}"
        instruction = _TextInstruction(
            type, opname, name, f"{name} = {opname} {operands}", *sources
        )
        self._insert(instruction)
        return instruction

    add, sub, mul, udiv, urem = map(_define_binary_method, ("add", "sub", "mul", "udiv", "urem"))
    fadd, fsub, fmul, fdiv = map(_define_binary_method, ("fadd", "fsub", "fmul", "fdiv"))
    and_, or_, xor = map(_define_binary_method, ("and", "or", "xor"))
    shl, lshr, ashr = map(_define_binary_method, ("shl", "lshr", "ashr"))
    trunc, zext, sext, bitcast = map(_define_cast_method, ("trunc", "zext", "sext", "bitcast"))
    fptrunc, fpext = map(_define_cast_method, ("fptrunc", "fpext"))
    sitofp, uitofp, inttoptr = map(_define_cast_method, ("sitofp", "uitofp", "inttoptr"))
    icmp_signed = _define_comparison_method("icmp", "s")
    icmp_unsigned = _define_comparison_method("icmp", "u")
    fcmp_ordered = _define_comparison_method("fcmp", "o")
    fcmp_unordered = _define_comparison_method("fcmp", "u")

    def select(self, mask: Any, a: Any, b: Any) -> Any:  # type: ignore[override]
        return self._append_instruction(a.type, "select", _format_operands(mask, a, b))

    def load(  # type: ignore[override]
        self, pointer: Any, typ: Any = None, align: int | None = None, volatile: bool = False
    ) -> Any:
        """`typ` defaults to the type that `pointer` points to."""
        type = pointer.type.pointee if typ is None else typ
        operands = f"{type}, {pointer.type} {pointer.get_reference()}{_format_alignment(align)}"
        return self._append_instruction(type, "load", "volatile " * volatile + operands)

    def store(self, value: Any, pointer: Any, align: int | None = None) -> None:
        text = f"store {_format_operands(value, pointer)}{_format_alignment(align)}"
        self._insert(_TextInstruction(None, "store", "", text))

    def call_intrinsic(self, callee: Any, return_type: Any, arguments: Sequence[Any]) -> Any:
        """Emit a call without attributes to the `ir.Function` `callee`, which returns a value."""
        operands = f"{return_type} {callee.get_reference()}({_format_operands(*arguments)})"
        instruction = self._append_instruction(return_type, "call", operands)
        instruction.callee = callee
        return instruction
