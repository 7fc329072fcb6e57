"""Helpers that emit the library's static data and early returns."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from isorand._core.backends.cpu.functions import emit_return
from isorand._core.dsl import U64, Value, emit_if
from isorand._core.dsl.memory import Buffer
from isorand._core.integrations.c_export.abi import Status


def return_unless(condition: Value, status: Status) -> None:
    with emit_if(~condition, likely=False):
        emit_return(status)


def return_if_failed(status: Value) -> None:
    with emit_if(status != Status.SUCCESS.value, likely=False):
        emit_return(status)


def mark_for_inlining(function: Any) -> None:
    """Make a result of `define_function` private, and inline it into all callers."""
    function.linkage = "internal"
    function.attributes.remove("noinline")
    function.attributes.add("alwaysinline")


def get_static_words(name: str, word_count: int) -> Buffer:
    """Return the writable, zero-initialized global `name`, defining it on first use."""
    buffer = Buffer.declare_global(name, U64, 8 * word_count, 0)
    buffer.pointer.initializer = buffer.pointer.value_type(None)
    return buffer


def declare_function(module: Any, name: str) -> Any:
    """Declare a kernel or launcher that another object file defines."""
    return ir.Function(module, ir.FunctionType(U64.to_llvm(), [U64.to_llvm()] * 3), name)


def define_global(module: Any, name: str, initializer: Any, is_constant: bool = True) -> Any:
    """Define a global with internal linkage. `name` gets a suffix if the module already has it."""
    variable = ir.GlobalVariable(module, initializer.type, module.get_unique_name(name))
    variable.initializer, variable.linkage = initializer, "internal"
    variable.global_constant = is_constant
    return variable


def define_words(module: Any, name: str, words: Sequence[Any], is_constant: bool = True) -> Any:
    """Define an array of integers and addresses of globals, which the dynamic loader relocates."""
    word_type = U64.to_llvm()
    elements = [
        word_type(x % 2**64) if isinstance(x, int) else x.ptrtoint(word_type) for x in words
    ]
    return define_global(module, name, ir.ArrayType(word_type, len(words))(elements), is_constant)
