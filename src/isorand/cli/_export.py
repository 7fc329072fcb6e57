"""`isorand export`."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqdm import tqdm

from isorand import __version__
from isorand._core.backends.cpu.host import X86_LEVELS
from isorand._core.dtypes import DType
from isorand._core.files import write_file_atomically
from isorand._core.integrations.c_export import FILE_NAMES, build_library
from isorand._core.integrations.c_export.abi import LIBRARY_NAME, TARGETS, Export
from isorand._core.integrations.c_export.signatures import EXPORTABLE_DTYPES
from isorand._core.integrations.device_code.header import DEVICE_HEADER_NAME, format_device_header
from isorand._core.operations.registry import resolve_method_name
from isorand._core.platform.abi import HOST_ABI
from isorand.cli._parsing import add_engine_option, parse_dtype
from isorand.errors import UnsupportedError

_DEVICE_TARGET = "device"  # only the header for users' own CUDA kernels


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        f"Write {', '.join(FILE_NAMES)} and {DEVICE_HEADER_NAME}, which need no Python."
    )
    parser.epilog = f"distributions: {', '.join(EXPORTABLE_DTYPES)}"
    parser.set_defaults(handler=run_command)
    add_argument = parser.add_argument
    list_options: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    add_argument(
        "output_directory", type=Path, metavar="DIR", help="output directory; created if missing"
    )
    add_argument("names", nargs="*", default=[], metavar="DISTRIBUTION", help="by default all")
    for flag, choices, help_text in [
        ("--dtype", None, "such as float32 or f32; by default all that each distribution has"),
        (
            "--target",
            (*TARGETS, _DEVICE_TARGET),
            f"by default cpu and cuda; device is only {DEVICE_HEADER_NAME}",
        ),
        ("--cpu", X86_LEVELS, "x86 levels, of which the widest usable runs; by default this CPU's"),
    ]:
        add_argument(flag, type=str.lower, choices=choices, help=help_text, **list_options)
    add_argument(
        "--no-arrays",
        dest="has_array_form",
        action="store_false",
        help="omit the entry points with array parameters, which take over half of the time",
    )
    add_engine_option(add_argument)
    add_argument("--cc", metavar="COMMAND", help="the C compiler that links; by default $CC, or cc")


def _select_exports(
    names: list[str], dtypes: list[DType], engine: str, has_array_form: bool
) -> list[Export]:
    requested_names = {resolve_method_name(name, EXPORTABLE_DTYPES) for name in names}
    exports = []
    for name in sorted(requested_names or EXPORTABLE_DTYPES):
        supported_dtypes = EXPORTABLE_DTYPES[name]
        selected = [
            Export(name, dtype.name, engine, has_array_form)
            for dtype in supported_dtypes
            if dtype in (dtypes or supported_dtypes)
        ]
        if requested_names and not selected:
            supported = ", ".join(map(str, supported_dtypes))
            raise UnsupportedError(f"{name} supports only the dtypes {supported}")
        exports += selected
    return exports


def _select_device_entries(exports: list[Export], targets: list[str]) -> list[tuple[str, DType]]:
    entries = [(export.name, export.dtype) for export in exports if export.is_elementwise]
    if not entries and targets == [_DEVICE_TARGET]:
        names = ", ".join(dict.fromkeys(export.name for export in exports))
        raise UnsupportedError(f"{DEVICE_HEADER_NAME} has only elementwise methods; got {names}")
    return entries


def _show_progress(file_name: str, sampler_count: int) -> Any:
    """With `disable` None, the bar is shown on a terminal only."""
    return tqdm(desc=file_name, total=sampler_count, unit="sampler", disable=None, leave=False)


def run_command(options: argparse.Namespace) -> None:
    dtypes, engine = [parse_dtype(text) for text in options.dtype], options.engine
    exports = _select_exports(options.names, dtypes, engine, options.has_array_form)
    targets = options.target or [*TARGETS]
    library_targets = tuple(target for target in TARGETS if target in targets)
    has_device_header = "cuda" in targets or _DEVICE_TARGET in targets
    device_entries = _select_device_entries(exports, targets) if has_device_header else []
    names = [*FILE_NAMES] * bool(library_targets) + [DEVICE_HEADER_NAME] * has_device_header
    compiler = options.cc or os.environ.get("CC") or HOST_ABI.default_c_compiler
    (directory := options.output_directory).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # Existing files are replaced only once all new ones are complete.
        files = {x: stack.enter_context(write_file_atomically(directory / x)) for x in names}
        if library_targets:
            with _show_progress(LIBRARY_NAME, len(exports)) as bar:
                arguments = exports, library_targets, options.cpu, compiler, __version__, bar.update
                for name, content in build_library(*arguments).items():
                    files[name].write(content)
        if has_device_header:
            with _show_progress(DEVICE_HEADER_NAME, len(device_entries)) as bar:
                header = format_device_header(device_entries, engine, __version__, bar.update)
            files[DEVICE_HEADER_NAME].write(header.encode())
    print(f"wrote {', '.join(names)} to {directory}")
