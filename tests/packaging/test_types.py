"""The result types that mypy and pyright infer, and the generated stubs that declare them."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import isorand
from isorand import curand, qmc

PROGRAM_DIRECTORY = Path(__file__).with_name("typed_programs")
CHECKER_ARGUMENTS = {
    "mypy": ["--config-file=mypy.ini", f"--cache-dir={os.devnull}", "generators.py"],
    "pyright": ["--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKER_ARGUMENTS)
def test_inferred_types(checker, project_root):
    pytest.importorskip(checker)
    # The second variable disables pyright's check for a newer release.
    variables = {"MYPYPATH": str(project_root / "src"), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    result = subprocess.run(
        [sys.executable, "-m", checker, *CHECKER_ARGUMENTS[checker]],
        cwd=PROGRAM_DIRECTORY,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_stubs_are_current(project_root):
    tool = runpy.run_path(str(project_root / "tools" / "generate_stubs.py"))
    stale = [path for path, x in tool["generate_stubs"]().items() if path.read_text("utf-8") != x]
    assert stale == [], "run `python tools/generate_stubs.py`"


@pytest.mark.parametrize("generic_class", [isorand.Generator, curand.Generator, qmc.Sobol])
def test_subscript_at_run_time(generic_class):
    assert get_args(generic_class[np.ndarray]) == (np.ndarray,)
