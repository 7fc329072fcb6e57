"""Helpers that define host functions in LLVM IR and emit calls. Pointers are passed as U64."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.backends.cpu.host import CpuSpec, get_target_cpu
from isorand._core.dsl import U8, U64, Type, Value, constant, get_current_trace
from isorand._core.dsl.memory import Buffer, load_value, store_value
from isorand._core.dsl.trace import trace_function


@contextmanager
def define_function(
    module: ir.Module,
    name: str,
    argument_types: int | Sequence[Type],
    result_type: Type = U64,
    cpu: CpuSpec | None = None,
) -> Iterator[Sequence[Value]]:
    """Trace the `with` block as function `name` of `module`, and yield the function's arguments.

    An integer `argument_types` means that many U64 arguments. The block must call `emit_return`.
    """
    types = [U64] * argument_types if isinstance(argument_types, int) else argument_types
    signature = ir.FunctionType(result_type.to_llvm(), [t.to_llvm() for t in types])
    definition = ir.Function(module, signature, name)
    definition.attributes.add("noinline")
    definition.attributes.add("nounwind")
    with trace_function(definition, (cpu or get_target_cpu()).create_target()):
        yield [Value(argument, type) for argument, type in zip(definition.args, types, strict=True)]


def emit_return(result: Value | int) -> None:
    """Emit a return of `result`, converted to the current function's integer return type."""
    type = Type("u", get_current_trace().function.return_value.type.width)
    value = constant(result, type) if isinstance(result, int) else result.convert_to(type)
    get_current_trace().builder.ret(value.ir)


def call_function(name: str, *arguments: Value) -> Value:
    """Emit a call to the symbol `name`, and return its result as U64."""
    return Value(
        get_current_trace().call_function(
            name, U64.to_llvm(), [argument.ir for argument in arguments]
        ),
        U64,
    )


def call_address(address: Value, *arguments: Value) -> Value:
    """Emit an indirect call to the function at `address`, and return its result as U64."""
    builder = get_current_trace().builder
    signature = ir.FunctionType(U64.to_llvm(), [argument.ir.type for argument in arguments])
    pointer = builder.inttoptr(address.ir, signature.as_pointer())
    return Value(builder.call(pointer, [argument.ir for argument in arguments]), U64)


def load_words(address: Value, word_count: int) -> list[Value]:
    """Load `word_count` consecutive U64 values from `address`."""
    return [load_value(address + 8 * i, U64) for i in range(word_count)]


def store_words(address: Value, words: Sequence[Value]) -> None:
    for index, word in enumerate(words):
        store_value(address + 8 * index, word)


def copy_to_stack(words: Sequence[Value]) -> Value:
    """Copy the U64 `words` to the stack, and return the address of the copy."""
    address = Buffer.allocate_on_stack(U64, len(words)).get_address()
    store_words(address, words)
    return address


def get_symbol_address(name: str) -> Value:
    """Return the address of the data symbol `name`, which the linker resolves."""
    module = get_current_trace().function.module
    if name not in module.globals:
        ir.GlobalVariable(module, ir.IntType(8), name)
    return Buffer(module.globals[name], U64).get_address()


def get_string_address(text: str) -> Value:
    """Return the address of the null-terminated constant `text`, defining it on first use."""
    return Buffer.declare_global(f"string {text}", U8, text.encode() + b"\0", 0).get_address()


class StructView(NamedTuple):
    """Emits accesses to the U64 fields of a ctypes structure at `address`."""

    layout: Any
    address: Value

    def get_address(self, name: str) -> Value:
        return self.address + int(getattr(self.layout, name).offset)

    def __getitem__(self, name: str) -> Value:  # type: ignore[override]
        return load_value(self.get_address(name), U64, align=8)

    def __setitem__(self, name: str, value: Value | int) -> None:
        word = constant(value, U64) if isinstance(value, int) else value.convert_to(U64)
        store_value(self.get_address(name), word, align=8)
