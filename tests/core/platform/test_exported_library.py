"""The exported library gives the pinned digests in a C program, with this system's libc or musl."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from helpers.sampler_cases import CASES, OFFSET, SEED, SIZE, compute_digest, load_pinned_digests

import isorand
from isorand._core.backends.cpu.host import get_host_cpu
from isorand._core.distributions.registry import DISTRIBUTIONS
from isorand._core.dtypes import resolve_dtype
from isorand._core.integrations.c_export.abi import get_dtype_suffix
from isorand._core.platform.abi import HOST_ABI
from isorand.cli import main

PROGRAM_TEMPLATE = """
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include "isorand.h"

static uint64_t out[{size}];

int main(void) {{
    FILE *file = fopen("samples.bin", "wb");
    {statements}
    size_t bytes;
    if (isorand_cpu_permutation_i64_workspace_size({size}, &bytes)) return 1;
    char *memory = malloc(bytes + 256), *workspace = memory + -(uintptr_t)memory % 256;
    if (isorand_cpu_permutation_i64_run({size}, 1, 0, out, workspace, bytes, NULL)) return 1;
    fwrite(out, 8, {size}, file);
    return fclose(file);
}}
"""


def format_number(number):
    if isinstance(number, int) and abs(number) < 2**63:
        return f"{number}LL"
    return float(number).hex().replace("inf", "INFINITY")


def format_statement(case):
    symbol = f"isorand_cpu_{case.method}_{get_dtype_suffix(resolve_dtype(case.dtype))}"
    arguments = [SIZE, *map(format_number, case.parameters), f"{SEED}ULL", f"{OFFSET}ULL"]
    call = f"{symbol}_run({', '.join(map(str, arguments))}, out, NULL, 0, NULL)"
    return f"if ({call}) return 1; fwrite(out, 8, {SIZE}, file);"


def check_digests(directory, compiler, names, dtypes, *export_options):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    options = ["--target", "cpu", "--cc", compiler, *export_options, "--dtype", *dtypes]
    assert main(["export", str(directory), *names, "permutation", *options]) == 0
    cases = [
        case
        for case in CASES
        if case.method in names and case.dtype in dtypes and not case.options
        if case.method != "integers" or all(abs(x) < 2**63 for x in case.parameters)
    ]
    assert {case.method for case in cases} == set(names)
    statements = "\n".join(map(format_statement, cases))
    (directory / "main.c").write_text(PROGRAM_TEMPLATE.format(size=SIZE, statements=statements))
    # Windows searches the program's directory for libraries.
    search_flags = [] if os.name == "nt" else [f"-Wl,-rpath,{directory}"]
    command = [compiler, "main.c", "-o", "main.exe", "-L.", "-lisorand", *search_flags]
    subprocess.run(command, cwd=directory, check=True)
    subprocess.run([directory / "main.exe"], cwd=directory, check=True)
    *rows, permutation = np.fromfile(directory / "samples.bin", "u8").reshape(-1, SIZE)
    # Its plan divides 128-bit integers, which calls the C compiler's runtime.
    assert np.array_equal(permutation, isorand.default_rng(1).permutation(SIZE))
    expected = load_pinned_digests()
    for case, row in zip(cases, rows, strict=True):
        samples = row.view(f"u{resolve_dtype(case.dtype).itemsize}")[:SIZE]
        assert compute_digest(samples) == expected[str(case)], case


def test_default_compiler(tmp_path):
    check_digests(tmp_path, HOST_ABI.default_c_compiler, ["poisson"], ["int64"])


@pytest.mark.deep
@pytest.mark.skipif(not get_host_cpu().is_x86, reason="selects a level of x86-64")
def test_musl(tmp_path):
    """Baseline code calls musl's `fma`, `floor` and `rint`."""
    dtypes = ["float64", "float32", "int64"]
    names = sorted({x.method for x in CASES if x.dtype in dtypes} & set(DISTRIBUTIONS))
    check_digests(tmp_path, "musl-gcc", names, dtypes, "--cpu", "baseline")
