"""`isorand compile`."""

import argparse
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from functools import partial
from itertools import chain
from typing import Any

from tqdm import tqdm

from isorand._core.backends import cache_files
from isorand._core.backends.cpu.host import X86_LEVELS, select_portable_cpus
from isorand._core.backends.cuda.target import select_ptx_architecture
from isorand._core.dtypes import FLOAT32, DType
from isorand._core.engines.registry import DEFAULT_ENGINE, ENGINES
from isorand._core.integrations import precompilation
from isorand._core.integrations.precompilation import METHOD_NAMES, Selection
from isorand._core.operations.registry import resolve_method_name
from isorand._core.platform import get_cpu_count
from isorand._core.validation import validate_choice, validate_integer
from isorand.cli._parsing import parse_dtype, parse_nonnegative_integer
from isorand.errors import UnsupportedError

_CAPABILITY_PATTERN = re.compile(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)[af]?")
_MIN_CAPABILITY, _ALL_CAPABILITIES = 50, ("50", "80")


def configure_parser(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compile kernels into the cache, so that first calls need no compilation. "
        "It needs neither a GPU nor the selected CPUs."
    )
    parser.epilog = f"Lists take spaces or commas, or 'all'. Methods: {', '.join(METHOD_NAMES)}"
    parser.set_defaults(handler=run_command)
    add_argument = parser.add_argument
    list_options: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    add_argument("names", nargs="*", default=[], metavar="METHOD", help="by default all")
    for flag, metavar, help_text in [
        ("--dtype", "DTYPE", "by default each method's own, and float32 if that is a float"),
        ("--engine", "ENGINE", f"{', '.join(ENGINES)}; by default {DEFAULT_ENGINE}"),
        ("--cpu", "LEVEL", f"{', '.join(X86_LEVELS)}; by default this CPU's"),
        ("--cuda", "ARCHITECTURE", "also compile PTX for these GPUs, such as sm_90 or 8.6"),
    ]:
        add_argument(flag, metavar=metavar, help=help_text, **list_options)
    add_argument(
        "--arrays",
        action="store_true",
        help="also each combination of scalar and contiguous array parameters",
    )
    add_argument("--no-cpu-kernels", action="store_true", help="for draws only on the GPU")
    add_argument(
        "-j",
        "--jobs",
        type=parse_nonnegative_integer,
        metavar="N",
        help="the number of processes; by default one for each CPU",
    )


def _split_list(texts: Sequence[str], all_items: Sequence[str]) -> list[str]:
    items = " ".join(texts).lower().replace(",", " ").split()
    return [x for item in items for x in (all_items if item == "all" else [item])]


def _parse_choices(texts: Sequence[str], choices: Sequence[str], flag: str) -> list[str]:
    return [validate_choice(x, flag, tuple(choices)) for x in _split_list(texts, choices)]


def _parse_architecture(text: str) -> int:
    match = _CAPABILITY_PATTERN.fullmatch(text)
    if not match or (capability := int(match[1] + match[2])) < _MIN_CAPABILITY:
        raise ValueError(
            f"--cuda takes compute capabilities from 5.0, such as sm_90, 90 or 9.0; got {text!r}"
        )
    return select_ptx_architecture(capability)


def _select_dtypes(name_texts: list[str], dtype_texts: list[str]) -> dict[str, Sequence[DType]]:
    names = [resolve_method_name(x, METHOD_NAMES) for x in _split_list(name_texts, METHOD_NAMES)]
    dtype_texts = _split_list(dtype_texts, ["all"])
    requested = [parse_dtype(text) for text in dtype_texts if text != "all"]
    dtypes_by_method: dict[str, Sequence[DType]] = {}
    for name in names or METHOD_NAMES:
        supported = precompilation.get_supported_dtypes(name)
        defaults = [supported[0], *[FLOAT32] * (supported[0].kind == "f")]
        selected = [x for x in supported if "all" in dtype_texts or x in (requested or defaults)]
        # With `--dtype float32`, a method that returns integers by default keeps that dtype too.
        if all((x.kind == "f") != (supported[0].kind == "f") for x in selected):
            selected.append(supported[0])
        dtypes_by_method[name] = selected
    for dtype in requested:
        if dtype not in chain.from_iterable(dtypes_by_method.values()):
            raise UnsupportedError(f"none of the selected methods supports the dtype {dtype}")
    return dtypes_by_method


def _select_jobs(options: argparse.Namespace) -> list[precompilation.CompilationJob]:
    dtypes_by_method = _select_dtypes(options.names, options.dtype)
    levels = _parse_choices(options.cpu, list(X86_LEVELS), "--cpu")
    architectures = {_parse_architecture(x) for x in _split_list(options.cuda, _ALL_CAPABILITIES)}
    if options.no_cpu_kernels and not architectures:
        raise ValueError("--no-cpu-kernels needs --cuda, or there is no kernel to compile")
    selections = [
        Selection(
            dtypes_by_method,
            engine,
            select_portable_cpus(levels, ENGINES[engine].uses_aes),
            sorted(architectures),
            not options.no_cpu_kernels,
            options.arrays,
        )
        for engine in _parse_choices(options.engine, list(ENGINES), "--engine") or [DEFAULT_ENGINE]
    ]
    jobs = chain.from_iterable(map(precompilation.generate_jobs, selections))
    return precompilation.remove_duplicate_jobs(jobs)


def _require_writable_cache() -> None:
    directory = cache_files.get_cache_directory()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(
            f"cannot write the cache directory {directory}: {error.strerror}; set ISORAND_CACHE_DIR"
        ) from None
    if not cache_files.get_size_limit():
        raise ValueError(f"{cache_files.SIZE_VARIABLE} is 0, so the cache can hold no kernel")


def run_command(options: argparse.Namespace) -> None:
    process_count = get_cpu_count() if options.jobs is None else options.jobs
    validate_integer(process_count, "--jobs", 1)
    _require_writable_cache()
    jobs = precompilation.JobList(partial(_select_jobs, options))
    directory = cache_files.get_cache_directory()
    tqdm.monitor_interval = 0  # its thread would be running during the forks
    with tqdm(total=len(jobs), unit=" modules", disable=None, leave=False) as progress_bar:
        try:
            keys = precompilation.run_jobs(jobs, process_count, progress_bar.update)
        except BrokenExecutor:
            raise OSError("a compiler process was killed; if for memory, lower --jobs") from None
    cache_files.evict_entries()  # each process has counted only its own writes
    if missing_count := sum(cache_files.read_entry(key) is None for key in keys):
        raise OSError(
            f"{directory} lacks {missing_count} of the {len(keys)} files written: free some disk "
            f"space, or raise {cache_files.SIZE_VARIABLE}"
        )
    if path := cache_files.publish_entries():
        print(
            f"isorand: warning: only root can use this cache, because {path} is closed to other "
            "users or writable by them",
            file=sys.stderr,
        )
    size = cache_files.measure_cache_size() / 2**20
    print(f"{len(jobs)} modules are cached in {directory}, which holds {size:.1f} MiB")
