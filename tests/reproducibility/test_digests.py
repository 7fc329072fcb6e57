"""Outputs match digests.json for every device, vector width, thread count and float mode."""

import json

import pytest
from helpers.devices import Device
from helpers.float_modes import FLOAT_MODES, use_float_modes
from helpers.sampler_cases import (
    CASES,
    CUSTOM_KERNEL_CASES,
    compute_all_digests,
    compute_digest,
    draw_layout_cases,
    draw_pinned_case,
    load_pinned_digests,
)
from helpers.subprocesses import run_python
from llvmlite.binding import get_host_cpu_features

from isorand._core.backends.cpu.host import X86_LEVELS, get_host_cpu

EXPECTED_DIGESTS = load_pinned_digests()
PRINT_DIGESTS_CODE = "import runpy; runpy.run_module('helpers.sampler_cases', run_name='__main__')"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_regime_digest(device, case):
    assert compute_digest(draw_pinned_case(case, device)) == EXPECTED_DIGESTS[str(case)]


@pytest.mark.parametrize("name", CUSTOM_KERNEL_CASES)
def test_custom_kernel_digest(device, name):
    assert compute_digest(CUSTOM_KERNEL_CASES[name](device)) == EXPECTED_DIGESTS[name]


def test_general_layouts(device):
    actual = {name: compute_digest(array) for name, array in draw_layout_cases(device).items()}
    assert actual == {name: EXPECTED_DIGESTS[name] for name in actual}


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_thread_counts(threads):
    for case in CASES[::5]:
        assert (
            compute_digest(draw_pinned_case(case, Device("cpu"), threads=threads))
            == EXPECTED_DIGESTS[str(case)]
        )


@pytest.mark.parametrize("level", X86_LEVELS)
def test_vector_widths(level):
    if not get_host_cpu_features().get(X86_LEVELS[level][1]):
        pytest.skip(f"this CPU cannot run {level} code")
    if X86_LEVELS[level][0] == get_host_cpu().cpu:
        pytest.skip("the other tests run at this level")
    assert json.loads(run_python(PRINT_DIGESTS_CODE, ISORAND_CPU=level)) == EXPECTED_DIGESTS


def test_half_casts_without_f16c(project_root):
    test_path = f"{project_root}/tests/core/math/test_accuracy.py"
    code = "import pytest, sys; sys.exit(pytest.main(sys.argv[1:]))"
    assert "2 passed" in run_python(
        code, test_path, "-k", "half_casts and cpu", ISORAND_CPU="baseline"
    )


@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_float_mode_is_preserved_and_keeps_digests(mode):
    with use_float_modes(mode):
        actual = compute_all_digests(Device("cpu"))
    assert actual == EXPECTED_DIGESTS


def test_importing_and_tracing_in_other_float_modes(tmp_path):
    """The bytecode cache is empty, so Python parses float literals in the modified mode."""
    names = ["gamma(7.5,0.3):float64", "vonmises(10,4):float64", "normal(0,1e-39):float32"]
    code = f"""
import numpy
from helpers.float_modes import use_float_modes
with use_float_modes("flush", "upward"):
    import isorand.curand, isorand.qmc
from helpers import sampler_cases as cases
cpu, by_name = cases.Device("cpu"), {{str(case): case for case in cases.CASES}}
with use_float_modes("flush", "upward"):
    print(*(cases.compute_digest(cases.draw_pinned_case(by_name[name], cpu)) for name in {names}))
    subnormals = cpu.draw_samples("exponential", 5e-324, size=100)
print(subnormals.min())
"""
    *actual, minimum = run_python(
        code, ISORAND_CACHE_DIR=tmp_path, PYTHONPYCACHEPREFIX=tmp_path
    ).split()
    assert actual == [EXPECTED_DIGESTS[name] for name in names]
    assert minimum == "5e-324"
