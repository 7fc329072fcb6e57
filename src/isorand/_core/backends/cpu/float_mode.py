"""The rounding and flush-to-zero controls, which must have IEEE 754's defaults in host kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llvmlite import ir

from isorand._core.backends.cpu.functions import call_function, define_function, emit_return
from isorand._core.backends.cpu.host import CpuSpec, get_target_cpu
from isorand._core.dsl import U32, U64, Type, Value, constant, emit_if, get_current_trace
from isorand._core.dsl.memory import Buffer

_MXCSR_EXCEPTION_FLAGS = 0x3F


def _read_float_mode() -> Value:
    if not get_target_cpu().is_x86:
        return call_function("llvm.aarch64.get.fpcr")
    mxcsr = Buffer.allocate_on_stack(U32, 1)
    get_current_trace().call_function("llvm.x86.sse.stmxcsr", ir.VoidType(), [mxcsr.pointer])
    return mxcsr.load_value(0).convert_to(U64)


def _write_float_mode(mode: Value) -> None:
    trace, void = get_current_trace(), ir.VoidType()
    if not get_target_cpu().is_x86:
        trace.call_function("llvm.aarch64.set.fpcr", void, [mode.ir])
        return
    mxcsr = Buffer.allocate_on_stack(U32, 1)
    mxcsr.store_value(0, mode.convert_to(U32))
    trace.call_function("llvm.x86.sse.ldmxcsr", void, [mxcsr.pointer])


def _is_default_mode(mode: Value) -> Value:
    """The sticky exception flags affect no result."""
    ignored_bits = _MXCSR_EXCEPTION_FLAGS if get_target_cpu().is_x86 else 0
    return mode & ~ignored_bits == get_target_cpu().default_float_mode


def is_default_float_mode() -> Value:
    return _is_default_mode(_read_float_mode())


def _set_default_float_mode() -> Value:
    """Set MXCSR or FPCR to the IEEE default. Return the previous value."""
    previous_mode, default_mode = _read_float_mode(), get_target_cpu().default_float_mode
    with emit_if(~_is_default_mode(previous_mode), likely=False):  # a write takes nanoseconds
        _write_float_mode(constant(default_mode, U64))
    return previous_mode


def get_body_name(name: str) -> str:
    """Return the variant of IEEE-mode function `name` for callers that have set the mode."""
    return f"body_of_{name}"


@contextmanager
def define_ieee_mode_function(
    module: ir.Module,
    argument_types: int | Sequence[Type],
    name: str = "run",
    cpu: CpuSpec | None = None,
) -> Iterator[Sequence[Value]]:
    """Like `define_function`, but set the IEEE default float mode and then restore the caller's."""
    with define_function(module, get_body_name(name), argument_types, cpu=cpu) as arguments:
        yield arguments
    with define_function(module, name, argument_types) as arguments:
        # LLVM does not model the float mode, so only a call to a separate function keeps the
        # arithmetic between the two mode changes.
        caller_mode = _set_default_float_mode()
        result = call_function(get_body_name(name), *arguments)
        _write_float_mode(caller_mode)
        emit_return(result)
