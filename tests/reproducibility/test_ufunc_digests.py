"""The ufuncs of user-defined samplers match ufunc_digests.json on every device and vector width."""

import json
from pathlib import Path

import pytest
from helpers.subprocesses import run_python
from helpers.ufunc_cases import ACCURACY_CASES, FLOAT_DTYPES, compute_ufunc_digest
from llvmlite.binding import get_host_cpu_features

from isorand._core.backends.cpu.host import X86_LEVELS

EXPECTED_DIGESTS = json.loads(Path(__file__).with_name("ufunc_digests.json").read_text())


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("name", ACCURACY_CASES)
def test_ufunc_digest(device, name, dtype):
    assert compute_ufunc_digest(device, name, dtype) == EXPECTED_DIGESTS[f"{name}:{dtype}"]


@pytest.mark.deep
@pytest.mark.parametrize("level", X86_LEVELS)
def test_vector_widths(level):
    if not get_host_cpu_features().get(X86_LEVELS[level][1]):
        pytest.skip(f"this CPU cannot run {level} code")
    code = "import runpy; runpy.run_module('helpers.ufunc_cases', run_name='__main__')"
    assert json.loads(run_python(code, ISORAND_CPU=level)) == EXPECTED_DIGESTS
