"""Checking a kernel's PTX and assembling it with ptxas. No GPU is needed."""

import re
import shutil
import subprocess
import sysconfig

from isorand._core.backends.cuda.ptx import compile_ptx
from isorand._core.backends.cuda.target import select_ptx_architecture

PTXAS = shutil.which("ptxas", path=f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin") or "ptxas"


def list_inexact_instructions(ptx):
    """Return the instructions of `ptx` that could round differently or flush subnormals."""
    # Approximate reciprocals are initial guesses for Newton's method, or have a known error bound.
    ptx = re.sub(r"(?:rcp|rsqrt)\.approx\.ftz", "", ptx)
    # Without `.rn` the assembler may fuse or approximate an operation, which changes its bits.
    return re.findall(r"\b(?:add|sub|mul|mad|div|sqrt|rcp)\.(?!rn\.f)[\w.]*f(?:32|64)|ftz", ptx)


def list_implicit_truncations(ptx):
    """Return the stores from a wider register, which the assembler may treat as conversions."""
    return re.findall(r"\bst\.\S*(?:\D(?:8|16)\s[^;]*%rd?\d+|32\s[^;]*%rd\d+)}?;", ptx)


def assemble_ptx(ptx, directory, *options, architecture="sm_90"):
    """Assert that ptxas accepts `ptx`, and return its stderr, which has the report of `-v`."""
    (directory / "kernel.ptx").write_text(ptx, encoding="utf-8")
    command = [PTXAS, f"-arch={architecture}", *options, "kernel.ptx"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stderr


def assemble_kernel(spec, directory, architecture="sm_90"):
    ptx = compile_ptx(spec, select_ptx_architecture(int(architecture[3:]))).decode()
    assert not list_inexact_instructions(ptx)
    assert not list_implicit_truncations(ptx)
    assemble_ptx(ptx, directory, architecture=architecture)
