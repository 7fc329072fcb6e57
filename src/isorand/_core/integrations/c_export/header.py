"""The text of `isorand.h` and of its pkg-config file."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from isorand._core.dtypes import FLOAT32, FLOAT64, INT64
from isorand._core.integrations.c_export.abi import ABI_VERSION, STATUS_MESSAGES, Export
from isorand._core.integrations.c_export.signatures import (
    Argument,
    ArgumentKind,
    Signature,
    list_signatures,
)
from isorand._core.runtime.launch_plan import WORKSPACE_ALIGNMENT

_PROLOGUE = """\
/* Written by `isorand export`, version {version}. CPU entries run on: {cpus}.
 *
 * A `_run` entry writes to `out` the samples of isorand.default_rng(seed, engine="{engine}")
 * that start at `offset`, and a `_run_stream` entry those of `stream`. To continue, add the number
 * of elements in `out` to `offset`. Entries are stateless and thread-safe.
 *
 * cpu   runs on the calling thread, and ignores `cuda_stream`.
 * cuda  enqueues kernels on `cuda_stream`, or on the legacy default stream if that is NULL, and
 *       does not synchronize. Arrays and `workspace` must be memory that a GPU can access.
 *
 * Arrays are in C order, and aligned to their element size: f16 and bf16 take two bytes each, and
 * bool one. In an `_arrays` entry, sample i has the parameters x[i * x_stride]. `workspace` needs
 * the bytes that `_workspace_size` returns, aligned to {alignment}, and may be NULL if that is 0.
 * `out` and `workspace` must overlap neither each other nor a parameter.
 *
 * For an invalid element or row of an array, a cpu entry returns ISORAND_INVALID_ELEMENT and leaves
 * `out` unspecified. A cuda entry succeeds, and writes NaN, -1 or false for the affected samples.
 */
#ifndef ISORAND_H
#define ISORAND_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define ISORAND_ABI_VERSION {abi}
#define ISORAND_ENGINE "{engine}"

enum {{
{statuses}
}};

/* The library's ISORAND_ABI_VERSION. */
int isorand_abi_version(void);
/* A static string for any `status`; never NULL. */
const char *isorand_status_text(int status);

/* The stream of a seed is {{seed, 0}}. */
typedef struct isorand_stream {{
    uint64_t key;
    uint32_t c3;
}} isorand_stream;

/* The stream of parent.fold_in(number). `child` may equal `parent`. */
int isorand_stream_fold_in(const isorand_stream *parent, uint64_t number, isorand_stream *child);
/* The stream of parent.spawn(index + 1)[index], for a parent that has not spawned before. */
int isorand_stream_spawn(const isorand_stream *parent, uint64_t index, isorand_stream *child);
"""
_EPILOGUE = """
#ifdef __cplusplus
}
#endif

#endif
"""
# The paths are relative to the file, so the directory can be moved.
_PKG_CONFIG = """\
prefix=${{pcfiledir}}
includedir=${{prefix}}
libdir=${{prefix}}

Name: isorand
Description: Random sampling with the same bits on CPUs and GPUs
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -lisorand
"""
_TRAILING_PARAMETERS = "void *out, void *workspace, size_t workspace_bytes, void *cuda_stream"
_C_TYPES = {FLOAT64: "double", FLOAT32: "float", INT64: "int64_t"}


def _format_parameters(arguments: Iterable[Argument]) -> str:
    return ", ".join(
        f"const {_C_TYPES.get(x.dtype, 'void')} *{x.name}"
        if x.kind is ArgumentKind.ARRAY
        else f"{_C_TYPES[x.dtype]} {x.name}"
        for x in arguments
    )


def _format_declarations(signature: Signature, target: str) -> Iterator[str]:
    prefix, parameters = (
        signature.get_symbol_prefix(target),
        _format_parameters(signature.arguments),
    )
    for suffix, stream in ("run", "uint64_t seed"), ("run_stream", "const isorand_stream *stream"):
        leading_parameters = f"{parameters}, {stream}, uint64_t offset"
        yield f"int {prefix}_{suffix}(\n    {leading_parameters},\n    {_TRAILING_PARAMETERS});"
    lengths = _format_parameters(signature.list_arguments(ArgumentKind.LENGTH))
    yield f"int {prefix}_workspace_size({lengths}, size_t *bytes);"


def _format_comment(signature: Signature) -> str:
    arrays = *signature.list_arguments(ArgumentKind.ARRAY), signature.out
    notes = [f"{x.name} has shape ({', '.join(x.shape)})" for x in arrays if len(x.shape) > 1]
    notes += signature.notes
    lines = "".join(f"\n *   {note}" for note in notes)
    return f"/* {signature.summary}{lines}\n */" if notes else f"/* {signature.summary} */"


def format_header(
    exports: Sequence[Export],
    targets: Sequence[str],
    cpu_names: Sequence[str],
    version: str,
    engine: str,
) -> str:
    statuses = ",\n".join(
        f"    ISORAND_{status.name} = {status.value} /* {message} */"
        for status, message in STATUS_MESSAGES.items()
    )
    lines = [
        _PROLOGUE.format(
            version=version,
            cpus=", ".join(cpu_names),
            abi=ABI_VERSION,
            statuses=statuses,
            engine=engine,
            alignment=WORKSPACE_ALIGNMENT,
        )
    ]
    signatures = (signature for export in exports for signature in list_signatures(export))
    for comment, group in groupby(signatures, _format_comment):
        lines.append(comment)
        lines += [
            line for x in group for target in targets for line in _format_declarations(x, target)
        ]
        lines.append("")
    return "\n".join(lines).rstrip() + "\n" + _EPILOGUE


def format_pkg_config(version: str) -> str:
    return _PKG_CONFIG.format(version=version)
