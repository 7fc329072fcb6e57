"""The runtime's native functions, compiled on first use and linked into this process."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from isorand._core.backends.compiler import memoize_compilation
from isorand._core.backends.cpu.native import link_functions
from isorand._core.engines.registry import ENGINES
from isorand._core.runtime import offsets
from isorand._core.runtime.executor import emit_execute_plan
from isorand._core.runtime.python_api import BuiltinFunction


class RuntimeLibrary(NamedTuple):
    """Every argument and result is a 64-bit word."""

    execute_plan: Callable[[int, int, int, int, int], int]
    reserve_offsets: Callable[[int, int], int]
    rollback_offsets: Callable[[int, int], int]
    store_state: Callable[[int, int, int, int, int], int]


def emit_runtime_module() -> ir.Module:
    module = ir.Module()
    emit_execute_plan(module)
    offsets.emit_offset_functions(module)
    return module


@memoize_compilation
def get_runtime_symbols() -> dict[str, int]:
    """Return each function's address, for other emitted modules to import."""
    return link_functions(emit_runtime_module, RuntimeLibrary._fields, offsets.IMPORTS)


@memoize_compilation
def load_runtime() -> RuntimeLibrary:
    """Return the functions for Python, unoptimized because ctypes costs far more than they do."""
    names = RuntimeLibrary._fields
    addresses = link_functions(emit_runtime_module, names, offsets.IMPORTS, is_optimized=False)

    def wrap_function(name: str, argument_count: int, prototype: Any = ctypes.PYFUNCTYPE) -> Any:
        return prototype(*[ctypes.c_uint64] * (1 + argument_count))(addresses[name])

    return RuntimeLibrary(
        wrap_function("execute_plan", 5, ctypes.CFUNCTYPE),  # releases the GIL
        wrap_function("reserve_offsets", 2),
        wrap_function("rollback_offsets", 2),
        wrap_function("store_state", 5),
    )


def emit_derivation_module(engine: str) -> ir.Module:
    module = ir.Module()
    offsets.emit_derive_state(module, ENGINES[engine])
    return module


@memoize_compilation
def load_state_deriver(engine: str) -> Callable[[Any, Any, int, int], None]:
    """Return `derive_state`. `fold_in` calls it for each draw, so ctypes would be too slow."""
    emit_module = partial(emit_derivation_module, engine)
    builtin = BuiltinFunction(b"derive_state", emit_module, imports=offsets.IMPORTS)
    return builtin.bind_object(None)
