"""Compilation of host code, and linking it into this process."""

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from llvmlite import binding, ir

from isorand._core.backends import kernel_cache
from isorand._core.backends.compiler import (
    create_target_machine,
    memoize_compilation,
    optimize_module,
    parse_module,
)
from isorand._core.backends.cpu.host import CpuSpec, get_host_cpu, get_portable_cpus, use_target_cpu
from isorand._core.platform import C_RUNTIME_SYMBOLS

_library_ids = itertools.count()


def make_immortal(instance: Any) -> Any:
    """Leak a reference to `instance`, which threads may still use during interpreter shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))
    return instance


@memoize_compilation
def _get_target_machine(cpu: CpuSpec) -> Any:
    return create_target_machine(*cpu[:3], cpu.is_optimized)


@memoize_compilation
def _get_jit() -> Any:
    host = get_host_cpu()
    llvm_machine, uses_jit_link = create_target_machine(*host[:3]), host.abi.uses_jit_link
    return make_immortal(binding.create_lljit_compiler(llvm_machine, use_jit_link=uses_jit_link))


def compile_object_code(module: ir.Module, cpu: CpuSpec | None = None) -> bytes:
    """Compile `module` to an object file for `cpu` (default: the host), without the cache."""
    llvm_machine = _get_target_machine(cpu := cpu or get_host_cpu())
    prepare_module = optimize_module if cpu.is_optimized else parse_module
    return bytes(llvm_machine.emit_object(prepare_module(module, llvm_machine)))


def compile_assembly(module: ir.Module) -> str:
    """Return the assembly text of `module` for this CPU."""
    llvm_machine = _get_target_machine(get_host_cpu())
    return str(llvm_machine.emit_assembly(optimize_module(module, llvm_machine)))


def load_object_code(emit_module: Callable[[], ir.Module], cpu: CpuSpec | None = None) -> bytes:
    """Return the object code of `emit_module()` for `cpu`, through the kernel cache."""
    cpu = cpu or get_host_cpu()
    with use_target_cpu(cpu):
        return kernel_cache.load_or_compile(emit_module, cpu, partial(compile_object_code, cpu=cpu))


def find_object_code(
    emit_module: Callable[[], ir.Module], is_optimized: bool = True
) -> bytes | None:
    """Return cached code for this CPU, or else for a generic one, as `isorand compile` writes."""
    for cpu in dict.fromkeys((get_host_cpu(), *get_portable_cpus())):
        if code := kernel_cache.find_code(emit_module, cpu._replace(is_optimized=is_optimized)):
            return code
    return None


def link_functions(
    emit_module: Callable[[], ir.Module],
    names: Sequence[str],
    imports: Mapping[str, int] | None = None,
    is_optimized: bool = True,
) -> dict[str, int]:
    """Link `emit_module()` into this process, and return the addresses of functions `names`."""
    cpu = get_host_cpu()._replace(is_optimized=is_optimized)
    code = find_object_code(emit_module, is_optimized) or load_object_code(emit_module, cpu)
    linker = binding.JITLibraryBuilder().add_current_process()
    linker.add_object_img(code)
    for name in names:
        linker.export_symbol(name)
    for name, address in {**C_RUNTIME_SYMBOLS, **(imports or {})}.items():
        linker.import_symbol(name, address)
    library = make_immortal(linker.link(_get_jit(), f"isorand{next(_library_ids)}"))
    return {name: library[name] for name in names}


def link_function(
    emit_module: Callable[[], ir.Module],
    imports: Mapping[str, int] | None = None,
    is_optimized: bool = True,
) -> int:
    """Return the address of the module's function `run`."""
    return link_functions(emit_module, ["run"], imports, is_optimized)["run"]
