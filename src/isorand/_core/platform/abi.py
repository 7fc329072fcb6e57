"""What the compiler, the JIT linker and the C export need to know of each operating system.

A system is selected by an LLVM target triple, so that any host can compile for all of them.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

_VERSION_SCRIPT = "{ global: isorand_*; local: *; };"
_RTLD_NOW = 2
_AT_HWCAP, _HWCAP_AES = 16, 1 << 3
_PF_ARM_V8_CRYPTO = 30


class FeatureQuery(NamedTuple):
    """The CPU has the feature if `function(argument) & mask` is nonzero."""

    function: str
    argument: int
    mask: int


class SystemAbi(NamedTuple):
    """Each `_function` is the name of a C function, and none of them is variadic."""

    uses_jit_link: bool  # otherwise LLVM's older JIT linker, RuntimeDyld
    yield_function: str
    lock_function: str  # takes the address of a mutex whose initial state is all zeros
    unlock_function: str
    open_library_function: str  # takes a file name, and then `open_library_flags`
    open_library_flags: tuple[int, ...]
    find_symbol_function: str
    cuda_driver_name: str
    aarch64_aes_query: FeatureQuery | None  # None if every AArch64 CPU of the system has AES
    default_c_compiler: str
    library_name: str  # of the exported shared library
    # Flags of GCC and Clang. `{version_script}` is the path of a file that lists the exports.
    shared_library_flags: tuple[str, ...]
    system_libraries: tuple[str, ...]  # the flags that any link of the exported objects needs

    def create_link_arguments(self, build_directory: Path, object_paths: list[Path]) -> list[str]:
        """Return the C compiler's arguments that link `build_directory / library_name`.

        A linker script that they name is written to `build_directory`.
        """
        script_path = build_directory / "symbols.map"
        script_path.write_text(_VERSION_SCRIPT, "ascii")
        flags = [flag.format(version_script=script_path) for flag in self.shared_library_flags]
        paths = build_directory / self.library_name, *object_paths
        return [*flags, "-o", *map(str, paths), *self.system_libraries]


_GNU_LINKER_FLAGS = "-shared", "-Xlinker", "--version-script={version_script}"
LINUX = SystemAbi(
    # RuntimeDyld maps each section separately. With the small code model, it aborts if other
    # mappings, such as CUDA's, leave two sections more than 2 GiB apart.
    uses_jit_link=True,
    yield_function="sched_yield",
    lock_function="pthread_mutex_lock",
    unlock_function="pthread_mutex_unlock",
    open_library_function="dlopen",
    open_library_flags=(_RTLD_NOW,),
    find_symbol_function="dlsym",
    cuda_driver_name="libcuda.so.1",
    aarch64_aes_query=FeatureQuery("getauxval", _AT_HWCAP, _HWCAP_AES),
    default_c_compiler="cc",
    library_name="libisorand.so",
    shared_library_flags=(*_GNU_LINKER_FLAGS, "-Wl,-soname,libisorand.so"),
    system_libraries=("-lm", "-ldl", "-pthread"),
)
MACOS = LINUX._replace(
    lock_function="os_unfair_lock_lock",  # a pthread_mutex_t has a nonzero initial state
    unlock_function="os_unfair_lock_unlock",
    cuda_driver_name="libcuda.dylib",
    aarch64_aes_query=None,
    library_name="libisorand.dylib",
    shared_library_flags=(
        "-dynamiclib",
        "-Wl,-exported_symbol,_isorand_*",
        "-Wl,-install_name,@rpath/libisorand.dylib",
    ),
    system_libraries=(),
)
WINDOWS = SystemAbi(
    uses_jit_link=False,  # llvmlite refuses it
    yield_function="SwitchToThread",
    lock_function="AcquireSRWLockExclusive",
    unlock_function="ReleaseSRWLockExclusive",
    open_library_function="LoadLibraryA",
    open_library_flags=(),
    find_symbol_function="GetProcAddress",
    cuda_driver_name="nvcuda.dll",
    aarch64_aes_query=FeatureQuery("IsProcessorFeaturePresent", _PF_ARM_V8_CRYPTO, 1),
    default_c_compiler="gcc",  # MinGW-w64
    library_name="isorand.dll",
    shared_library_flags=(*_GNU_LINKER_FLAGS, "-static-libgcc"),
    system_libraries=(),
)
HOST_ABI = {"win32": WINDOWS, "darwin": MACOS}.get(sys.platform, LINUX)


def get_system_abi(triple: str) -> SystemAbi:
    return WINDOWS if "-windows" in triple else MACOS if "-apple" in triple else LINUX


def get_jit_triple(triple: str) -> str:
    """Return the triple of code that is linked into a process of `triple`.

    RuntimeDyld aborts on COFF objects whose sections are mapped out of order. So code for Windows
    has that system's calling convention and stack probes, in ELF objects.
    """
    return f"{triple}-elf" if get_system_abi(triple) is WINDOWS else triple


def get_export_triple(jit_triple: str) -> str:
    """Return the triple of objects for the C compiler's linker, which is MinGW-w64's on Windows."""
    return re.sub("-pc-windows-.*", "-w64-windows-gnu", jit_triple)


def get_code_model(triple: str) -> str:
    """Return "large" for RuntimeDyld's code, whose sections may be at any distance."""
    return "large" if triple.endswith("-elf") else "small"
