"""Export of a shared library with its C header and Rust module, for programs without Python."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from isorand._core.backends.cpu.native import load_object_code
from isorand._core.engines.registry import ENGINES
from isorand._core.integrations.c_export.abi import (
    HEADER_NAME,
    LIBRARY_NAME,
    PKG_CONFIG_NAME,
    RUST_MODULE_NAME,
    Export,
)
from isorand._core.integrations.c_export.cpu_dispatch import (
    add_aes_variants,
    get_baseline_cpu,
    select_cpus,
)
from isorand._core.integrations.c_export.entries import compile_export
from isorand._core.integrations.c_export.header import format_header, format_pkg_config
from isorand._core.integrations.c_export.runtime import emit_runtime_module
from isorand._core.integrations.c_export.rust import format_rust_module
from isorand._core.platform import split_command
from isorand._core.platform.abi import HOST_ABI
from isorand._core.platform.processes import map_in_processes

FILE_NAMES = LIBRARY_NAME, HEADER_NAME, RUST_MODULE_NAME, PKG_CONFIG_NAME


def build_library(
    exports: Sequence[Export],
    targets: tuple[str, ...],
    cpu_levels: Sequence[str],
    compiler: str,
    version: str,
    report_progress: Callable[[], object],
) -> dict[str, bytes]:
    """Return the content of each of `FILE_NAMES`.

    `version` is the package version that the files name. `report_progress` is called after each
    export is compiled.
    """
    command, cpus = split_command(compiler), select_cpus(cpu_levels)
    engine, cpu_names = exports[0].engine, [cpu.cpu for cpu in cpus]
    if not (command and (executable := shutil.which(command[0]))):
        raise FileNotFoundError(f"linking needs a C compiler, and {compiler!r} was not found")
    command[0] = os.path.abspath(executable)
    emit_runtime = partial(emit_runtime_module, "cuda" in targets, engine)
    objects = {"runtime": load_object_code(emit_runtime, get_baseline_cpu())}
    variants = add_aes_variants(cpus) if ENGINES[engine].uses_aes else cpus
    compile_objects = partial(compile_export, targets=targets, cpus=variants)
    for export_objects in map_in_processes(compile_objects, exports):  # tracing holds the GIL
        objects |= export_objects
        report_progress()
    with tempfile.TemporaryDirectory() as build_directory:
        library = _link_library(command, list(objects.values()), Path(build_directory))
    return {
        LIBRARY_NAME: library,
        HEADER_NAME: format_header(exports, targets, cpu_names, version, engine).encode(),
        RUST_MODULE_NAME: format_rust_module(exports, targets, version, engine).encode(),
        PKG_CONFIG_NAME: format_pkg_config(version).encode(),
    }


def _link_library(command: list[str], objects: Sequence[bytes], build_directory: Path) -> bytes:
    object_paths = [build_directory / f"{index}.o" for index in range(len(objects))]
    for path, object_code in zip(object_paths, objects, strict=True):
        path.write_bytes(object_code)
    arguments = HOST_ABI.create_link_arguments(build_directory, object_paths)
    process = subprocess.run([*command, *arguments], capture_output=True, text=True)
    if process.returncode:
        message = process.stderr.strip()
        raise ChildProcessError(f"{command[0]} could not link the library: {message}")
    return (build_directory / LIBRARY_NAME).read_bytes()
