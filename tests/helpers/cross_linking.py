"""Compiling host code for other systems, and linking it against only the symbols that they have.

JITLink, the linker that isorand uses on macOS, accepts another system's objects on Linux.

As a pytest plugin (`-p helpers.cross_linking`), this module compiles and links for macOS each
module that the tests load. On AArch64, the tests then run that Mach-O code.
"""

import ctypes
import itertools
import re
import struct
import sysconfig
from functools import cache
from pathlib import Path

from llvmlite import binding

from isorand._core.arrays import output_cache
from isorand._core.backends.compiler import create_target_machine
from isorand._core.backends.cpu import native
from isorand._core.backends.cpu.host import CpuSpec, get_host_cpu, use_target_cpu
from isorand._core.runtime import library

MACOS_CPU = CpuSpec("arm64-apple-darwin", "generic", "", 128, True).enable_aes()
WINDOWS_CPU = CpuSpec("x86_64-pc-windows-msvc-elf", "x86-64-v3", "", 256, True).enable_aes(True)
MUSL_CPU = CpuSpec("x86_64-unknown-linux-musl", "x86-64", "", 128, False)
# C99 functions. Code for a CPU without SSE4.1 and FMA calls the mathematical ones.
C_FUNCTIONS = [
    *("free", "malloc", "memcpy", "memmove", "memset"),
    *(name + suffix for name in ("ceil", "floor", "fma", "rint", "trunc") for suffix in ("", "f")),
]
SYSTEM_FUNCTIONS = {
    MACOS_CPU.triple: ["bzero", "sched_yield"],
    WINDOWS_CPU.triple: ["SwitchToThread", "__chkstk"],
    MUSL_CPU.triple: ["aligned_alloc", "calloc", "madvise", "realloc", "sched_yield"],
}
# The symbols that `link_functions` receives as `imports`.
_IMPORT_PATTERN = re.compile(
    rf"isorand_\w+|refill_words|cu[A-Z]\w+|{'|'.join(library.RuntimeLibrary._fields)}"
)
_PLACEHOLDER_ADDRESS = 2**46
_MACHO_HEADER_SIZE, _LC_SYMTAB = 32, 2
_library_ids = itertools.count()


@cache
def list_portable_python_functions():
    """Return the functions of Python's C API that are not variadic and use no `long`.

    Apple's ABI passes variadic arguments on the stack, and `long` has 32 bits on Windows.
    """
    paths = Path(sysconfig.get_path("include")).rglob("*.h")
    text = "".join(path.read_text("utf-8") for path in paths).replace("long long", "int64_t")
    prototypes = re.finditer(r"PyAPI_FUNC\([^)]*\)\s*(\w+)\s*\([^;]*;", text)
    names = {x[1] for x in prototypes if not re.search(r"\.\.\.|\blong\b", x[0])}
    # Emitted code uses only the low 32 bits of these functions' values.
    return names | {"PyBool_FromLong", "PyThread_get_thread_ident", "PyType_GetFlags"}


@cache
def _get_jit():
    llvm_machine = create_target_machine(*get_host_cpu()[:3])
    return native.make_immortal(binding.create_lljit_compiler(llvm_machine, use_jit_link=True))


def _find_address(name):
    function = getattr(ctypes.pythonapi, name, None)
    return ctypes.cast(function, ctypes.c_void_p).value or _PLACEHOLDER_ADDRESS


def _list_undefined_symbols(code):
    """Read the symbol table of a 64-bit ELF or Mach-O object file."""
    if code.startswith(b"\x7fELF"):
        sections = {x.name(): x.data() for x in binding.ObjectFileRef.from_data(code).sections()}
        strings = sections[b".strtab"]
        symbols = struct.iter_unpack("<I2xH16x", sections[b".symtab"])  # st_name, st_shndx
        offsets = [offset for offset, section in symbols if offset and not section]
    else:
        start = _MACHO_HEADER_SIZE
        while (command := struct.unpack_from("<6I", code, start))[0] != _LC_SYMTAB:
            start += command[1]
        _, _, symbol_offset, symbol_count, string_offset, _ = command
        strings, table = code[string_offset:], code[symbol_offset:][: 16 * symbol_count]
        symbols = struct.iter_unpack("<IxB10x", table)  # n_strx, n_sect
        offsets = [offset + len("_") for offset, section in symbols if not section]
    return {strings[offset : strings.index(0, offset)].decode() for offset in offsets}


def link_for_system(emit_module, cpu, imports=None):
    """Link `emit_module()` for `cpu`, and return the address of each function that it exports.

    Raise `LookupError` if the system lacks a symbol, including one that LLVM has introduced.
    """
    with use_target_cpu(cpu):
        module = emit_module()
    code = native.load_object_code(lambda: module, cpu)
    available = {*C_FUNCTIONS, *SYSTEM_FUNCTIONS[cpu.triple], *list_portable_python_functions()}
    undefined = _list_undefined_symbols(code) - {"_GLOBAL_OFFSET_TABLE_", *(imports or ())}
    if missing := [x for x in undefined - available if not _IMPORT_PATTERN.fullmatch(x)]:
        raise LookupError(f"{cpu.triple} has unresolved symbols: {missing}")
    addresses = {name: _find_address(name) for name in undefined}
    defined_names = [x.name for x in module.functions if not (x.is_declaration or x.linkage)]
    prefix = "_" if cpu.triple == MACOS_CPU.triple else ""
    linker = binding.JITLibraryBuilder().add_object_img(code)
    for name, address in {**addresses, **(imports or {})}.items():
        linker.import_symbol(prefix + name, address)
    for name in defined_names:
        linker.export_symbol(prefix + name)
    linked = native.make_immortal(linker.link(_get_jit(), f"foreign{next(_library_ids)}"))
    return {name: linked[prefix + name] for name in defined_names}


def pytest_configure():
    link_host_functions = native.link_functions

    def link_functions(emit_module, names, imports=None, is_optimized=True):
        cpu = MACOS_CPU._replace(is_optimized=is_optimized)
        addresses = link_for_system(emit_module, cpu, imports)
        if get_host_cpu().is_x86:
            return link_host_functions(emit_module, names, imports, is_optimized)
        return {name: addresses[name] for name in names}

    native.link_functions = library.link_functions = link_functions
    output_cache.HAS_LINUX_MADVISE = False
