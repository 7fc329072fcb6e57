"""Fuzzed arguments cause no crash, hang or out-of-bounds write."""

import pytest
from helpers import fuzzer
from helpers.subprocesses import run_in_subprocess


def count_successful_calls(*arguments):
    return int(run_in_subprocess(fuzzer.main, *arguments, timeout=3000))


def test_fuzzed_arguments_with_kernel_subset(device):
    # On a CPU, about 50 calls allocate nothing, and would succeed even with a broken allocator.
    min_count = 80 if device.name == "cpu" else 50
    assert count_successful_calls(device.xp.__name__, "quick", 0, 400) > min_count


@pytest.mark.deep
@pytest.mark.parametrize("library", ["numpy", "torch", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_fuzzed_arguments_with_all_methods(library):
    assert count_successful_calls(library, "wide", 0, 2000) > 300
