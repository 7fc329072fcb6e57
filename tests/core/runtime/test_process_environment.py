"""Interpreter shutdown, floating-point modes and missing dependencies."""

import pytest
from helpers.subprocesses import run_python
from llvmlite import ir

from isorand._core.backends.cpu.functions import call_function, define_function, emit_return
from isorand._core.backends.cpu.native import link_function


def test_threaded_draw_during_interpreter_exit():
    code = """
import atexit, isorand
atexit.register(lambda: print(isorand.default_rng(0, threads=4).bits(2**21)[0]))
"""
    assert int(run_python(code)) == 0x6627E8D5


def test_flush_to_zero_does_not_affect_validation_or_scalars():
    code = """
import isorand, numpy as np, torch
subnormal, calls = np.float32(1e-40), [
    ("wald", 0, 0), ("normal", 0, -1e-320), ("geometric", 1e-320), ("exponential", 1e-40)
]
def collect_results():
    results = []
    for name, *parameters in 2 * [*calls, ("normal", subnormal, 0)]:
        try:
            results.append(getattr(isorand.default_rng(1, dtype="float32"), name)(*parameters))
        except ValueError as error:
            results.append(str(error)[:20])
    return results
expected = collect_results()
torch.set_flush_denormal(True)
flushed = collect_results()
torch.set_flush_denormal(False)
print(expected == flushed, sum(isinstance(x, str) for x in expected), all(expected))
"""
    assert run_python(code, timeout=120) == "True 6 True"


@pytest.mark.parametrize(
    ("preamble", "message"),
    [("import sys; sys.modules['cuda'] = None", "[cuda] extra"), ("", "NVIDIA")],
)
def test_cuda_error_names_missing_dependency(preamble, message):
    code = f"""{preamble}
import isorand
assert isorand.default_rng(0).bits() == 0x6627E8D5
try:
    isorand.default_rng(0, device="cuda")
except isorand.DeviceError as error:
    print(error)
"""
    assert message in run_python(code, CUDA_VISIBLE_DEVICES="")


def test_import_loads_no_optional_library():
    optional = {"torch", "cupy", "cuda.bindings", "scipy", "jax", "dask"}
    assert run_python(f"import isorand, sys; print({optional} & set(sys.modules))") == "set()"


def test_missing_symbol_raises():
    module = ir.Module()
    with define_function(module, "run", 0):
        emit_return(call_function("no_such_function"))
    with pytest.raises(RuntimeError, match=r"Failed to materialize|no_such_function"):
        link_function(lambda: module)
